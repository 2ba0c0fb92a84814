"""The cache on disk. It only saves time, so a damaged or unwritable entry is just a miss."""

import contextlib
import os

from vkrun.base import files
from vkrun.base.errors import InputError

_DIGEST_BYTES = 32


def fetch(section: str, key: bytes) -> bytes | None:
    if not os.path.isdir(_folder(section)):
        return None
    try:
        entry = files.read_bytes(os.path.join(_folder(section), _digest(key).hex()))
    except InputError:
        return None
    digest, data = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return data if digest == _digest(data) else None


def store(section: str, key: bytes, data: bytes) -> None:
    folder = _folder(section)
    with contextlib.suppress(InputError):
        files.make_directory(folder)
        files.write_atomically(os.path.join(folder, _digest(key).hex()), _digest(data) + data)


def _folder(section: str) -> str:
    user_caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("VKRUN_CACHE_DIR") or os.path.join(user_caches, "vkrun")
    return os.path.join(root, section)


def _digest(data: bytes) -> bytes:
    import hashlib  # It loads OpenSSL, which a run that caches nothing should not wait for.

    return hashlib.sha256(data).digest()
