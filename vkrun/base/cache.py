"""The cache on disk. It only saves time, so a damaged or unwritable entry is just a miss.

A section is a folder. Sections whose names agree up to a "-" are one cache, and share its limits.
"""

import contextlib
import os

from vkrun.base import files
from vkrun.base.errors import InputError

MAX_BYTES, MAX_ENTRIES = 512 << 20, 4096  # For each cache.
_DIGEST_BYTES = 32


def fetch(section: str, key: bytes) -> bytes | None:
    """Return the data stored under `key`, or None if it is missing or damaged."""
    if not os.path.isdir(_folder(section)):
        return None
    path = os.path.join(_folder(section), digest(key).hex())
    try:
        entry = files.read_bytes(path)
    except InputError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # An entry's time of modification is the time of its last use.
    stored, data = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return data if stored == digest(data) else None


def store(section: str, key: bytes, data: bytes) -> None:
    """Store data under `key` if the disk allows it, and evict old entries to make room."""
    if _DIGEST_BYTES + len(data) > MAX_BYTES:
        return
    folder = _folder(section)
    with contextlib.suppress(InputError):
        files.make_directory(folder)
        files.write_atomically(os.path.join(folder, digest(key).hex()), digest(data) + data)
        _trim(section.partition("-")[0])


def _trim(cache: str) -> None:
    """Delete the entries that were used least recently, until the rest are within the limits."""
    import glob

    entries = []
    name = "[0-9a-f]" * 2 * _DIGEST_BYTES  # The folder may hold files that are not ours.
    for path in glob.glob(os.path.join(glob.escape(_folder(cache)) + "*", name)):
        with contextlib.suppress(OSError):  # Another process may have deleted it.
            status = os.stat(path)
            entries.append((status.st_mtime_ns, status.st_size, path))
    total = 0
    for count, (_, size, path) in enumerate(sorted(entries, reverse=True), 1):
        total += size
        if total > MAX_BYTES or count > MAX_ENTRIES:
            with contextlib.suppress(OSError):
                os.unlink(path)


def _folder(section: str) -> str:
    user_caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("VKRUN_CACHE_DIR") or os.path.join(user_caches, "vkrun")
    return os.path.join(root, section)


def digest(data: bytes | bytearray | memoryview) -> bytes:
    import hashlib  # It loads OpenSSL, which a run that caches nothing should not wait for.

    return hashlib.sha256(data).digest()
