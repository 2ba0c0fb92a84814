"""The cache on disk. It only saves time, so a damaged or unwritable entry is just a miss."""

import contextlib
import hashlib
import os

from vkrun import files
from vkrun.errors import InputError

_DIGEST_BYTES = hashlib.sha256().digest_size


def fetch(section: str, key: bytes) -> bytes | None:
    try:
        entry = files.read_bytes(_path(section, key))
    except InputError:
        return None
    digest, data = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return data if digest == hashlib.sha256(data).digest() else None


def store(section: str, key: bytes, data: bytes) -> None:
    path = _path(section, key)
    with contextlib.suppress(InputError):
        files.make_directory(os.path.dirname(path))
        files.write_atomically(path, hashlib.sha256(data).digest() + data)


def _path(section: str, key: bytes) -> str:
    user_caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("VKRUN_CACHE_DIR") or os.path.join(user_caches, "vkrun")
    return os.path.join(root, section, hashlib.sha256(key).hexdigest())
