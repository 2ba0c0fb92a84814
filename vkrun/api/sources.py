"""What a caller may give as a kernel's source."""

import os

from vkrun.base import files

Source = files.Path | bytes | bytearray | memoryview


def name_of(source: Source) -> str | None:
    """Return how messages name a source. Bytes have no name."""
    return files.shown(source) if isinstance(source, (str, os.PathLike)) else None
