"""Showing on a terminal how far some long work has come."""

import contextlib
import sys
import time
from typing import Self

_WIDTH, _MOST_COLUMNS = 24, 44


class Progress:
    """A progress bar on standard error, if that is a terminal. Leaving a `with` erases it."""

    def __init__(self, delay: float = 0) -> None:
        """Start the clock. Work that ends within `delay` seconds shows nothing."""
        self._has_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._start, self._is_shown = time.monotonic() + delay, False

    def show(self, done: int, total: int, text: str) -> None:
        if self._has_terminal and time.monotonic() >= self._start:
            bar, self._is_shown = "#" * (_WIDTH * done // max(total, 1)), True
            _overwrite_line(f"[{bar:.<{_WIDTH}}] {done}/{total} {text[:_MOST_COLUMNS]}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        if self._is_shown:
            _overwrite_line("")


def _overwrite_line(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
