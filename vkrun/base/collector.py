"""Pausing Python's garbage collector."""

import contextlib
import gc
from collections.abc import Iterator

_MANY, _TOO_MANY = 50_000, 500_000


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the collector while building many objects that stay alive, which it scans in vain."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            # This counts them all as old. Garbage among so few can wait for a full collection.
            if _MANY < gc.get_count()[0] < _TOO_MANY and not gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()
            gc.enable()
