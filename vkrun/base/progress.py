"""Showing on a terminal how far some long work has come."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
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

    @contextlib.contextmanager
    def waiting(self, text: str) -> Iterator[None]:
        """Show how long the `with` block has taken, for work that cannot say how far it is."""
        if not self._has_terminal:
            yield
            return
        start, has_ended = time.monotonic(), threading.Event()

        def tick() -> None:
            while not has_ended.wait(1):
                self._is_shown = True
                _overwrite_line(f"{text}: {time.monotonic() - start:.0f} s")

        (thread := threading.Thread(target=tick, daemon=True)).start()
        try:
            yield
        finally:
            has_ended.set()
            thread.join()
            self.__exit__()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        if self._is_shown:
            _overwrite_line("")


def _overwrite_line(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
