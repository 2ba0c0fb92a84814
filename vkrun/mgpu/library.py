"""Where the C library and its header are."""

import os

from vkrun.base.errors import UnsupportedError

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_HEADER = "vkrun_mgpu.h"


def find() -> str | None:
    """Return the library's path, or None if it was not built."""
    library = os.path.join(_FOLDER, "libvkrun_mgpu.so")
    return library if os.path.exists(library) else None


def path() -> str:
    """Return the library's path, or raise an error that says how to build it."""
    library = find()
    if library is None:
        raise UnsupportedError(
            "libvkrun_mgpu.so was not built: it needs Linux, a C compiler and Python's headers "
            "(Debian: gcc and python3-dev). Install them, then install vkrun again"
        )
    return library


def include_folder() -> str:
    if os.path.exists(os.path.join(_FOLDER, _HEADER)):
        return _FOLDER
    return os.path.normpath(os.path.join(_FOLDER, "../../runtime_c"))  # An editable install.
