"""Reading users' files, and writing ours so that a failure loses nothing."""

import codecs
import contextlib
import io
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from typing import BinaryIO, TextIO

from vkrun.base.errors import InputError, printable

Path = str | os.PathLike[str]
Contents = bytes | memoryview | Callable[[BinaryIO], None]  # Or what writes them to a file.
WIDE_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
_PART_BYTES = 1 << 20


class Inline(str):
    """A path that stands for data in memory, such as standard input, wherever a file is read."""

    data: bytes
    suffix: str

    @classmethod
    def of(cls, name: str, data: bytes, suffix: str) -> "Inline":
        self = cls(name)
        self.data, self.suffix = data, suffix
        return self


def suffix_of(path: Path) -> str:
    return path.suffix if isinstance(path, Inline) else os.path.splitext(path)[1].lower()


def folder_of(path: Path) -> str | None:
    return None if isinstance(path, Inline) else os.path.dirname(os.path.abspath(path))


def identity_of(path: Path) -> tuple[int, int] | None:
    """Return what all the names of one file share, or None if there is no such plain file."""
    try:
        status = os.stat(0 if isinstance(path, Inline) else path)  # 0 is standard input.
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def shown(path: Path) -> str:
    """Return a path as messages show it."""
    return printable(os.fspath(path))


def read_bytes(path: Path, limit: int | None = None) -> bytes:
    """Return all of a file, which may be a pipe. A file over `limit` bytes is refused unread."""
    if isinstance(path, Inline):
        if len(path.data) > (limit or len(path.data)):
            raise InputError(f"{shown(path)} is larger than the limit of {limit:,} bytes")
        return path.data
    try:
        with open(path, "rb") as file:
            if limit is None:
                return file.read()
            status = os.fstat(file.fileno())
            if status.st_size <= limit:
                data = file.read() if stat.S_ISREG(status.st_mode) else file.read(limit + 1)
                if len(data) <= limit:
                    return data
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {shown(path)}: {_cause(error)}") from None
    raise InputError(f"{shown(path)} is larger than the limit of {limit:,} bytes")


def open_binary(path: Path, limit: int | None = None) -> BinaryIO:
    """Return a plain file, open for reading. One over `limit` bytes is refused."""
    try:
        if limit is not None and os.stat(path).st_size > limit:
            raise InputError(f"{shown(path)} is larger than the limit of {limit:,} bytes")
        return open(path, "rb")
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {shown(path)}: {_cause(error)}") from None


def read_growing(
    path: Path, first: int, limit_for: Callable[[bytes | bytearray], int]
) -> bytes | bytearray:
    """Return all of a file, whose size limit `limit_for` works out from its `first` bytes."""
    if isinstance(path, Inline):
        return read_bytes(path, limit_for(path.data[:first]))
    try:
        with open(path, "rb") as file:
            return read_stream(file, shown(path), first, limit_for)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {shown(path)}: {_cause(error)}") from None


def read_stream(
    file: BinaryIO, name: str, first: int, limit_for: Callable[[bytes | bytearray], int]
) -> bytearray:
    """Return all of an open file, under a size limit as in `read_growing`."""
    data = bytearray(file.read(first))
    limit = limit_for(data)
    size = 0 if isinstance(file, io.BytesIO) else os.fstat(file.fileno()).st_size
    while max(size, len(data)) <= limit:
        if not (more := file.read(_PART_BYTES)):
            return data
        data += more
    raise InputError(f"{name} is larger than the limit of {limit:,} bytes")


def read_text(path: Path, limit: int | None = None) -> str:
    """Return the text of a file in UTF-8 or marked UTF-16, without the mark, with Unix newlines."""
    data = read_bytes(path, limit)
    wide = data.startswith(WIDE_MARKS)
    # A byte of a legacy encoding is harmless in a comment or a title, and an error elsewhere.
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    if "\0" in text:
        raise InputError(f"{shown(path)} is not text: save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def check_writable(path: Path) -> None:
    """Refuse a path that plainly cannot be written, before the work whose result it is to hold."""
    if os.path.isdir(path) or not os.path.isdir(os.path.dirname(path) or "."):
        raise InputError(f"cannot write {shown(path)}: it is a folder, or is in none")


def check_folder_is_writable(path: Path) -> None:
    if not os.access(path, os.W_OK | os.X_OK):
        raise InputError(f"cannot write in the folder {shown(path)}")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """Yield a file for a long text, which takes the place of `path` if the block ends well."""
    check_writable(path)
    target = os.path.realpath(path)
    temporary = _name_beside(target)
    try:
        with open(temporary, "x", encoding="utf-8") as file:
            yield file
        os.replace(temporary, target)
    except OSError as error:
        raise InputError(f"cannot write {shown(path)}: {_cause(error)}") from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def _name_beside(path: str) -> str:
    return os.path.join(os.path.dirname(path), f".vkrun-{os.urandom(8).hex()}.tmp")


def write_atomically(path: Path, data: Contents) -> None:
    """Replace the file in one step, so that it is either whole or as it was."""
    write_all_atomically({path: data})


def write_all_atomically(contents: Mapping[Path, Contents]) -> None:
    """Replace several files. All are written aside first, so a full disk changes none of them."""
    staged: dict[str, tuple[Path, str]] = {}
    path: Path = ""
    try:
        for path, data in contents.items():
            if os.path.exists(path) and not os.path.isfile(path):
                with open(path, "wb") as stream:  # A pipe or a device cannot be replaced.
                    _write(stream, data)
                continue
            target = os.path.realpath(path)
            temporary = _name_beside(target)
            staged[temporary] = path, target
            with open(temporary, "xb") as file:
                _write(file, data)
                with contextlib.suppress(FileNotFoundError):
                    os.chmod(temporary, stat.S_IMODE(os.stat(target).st_mode))
        for temporary, (path, target) in staged.items():  # noqa: B007 (the error names `path`)
            os.replace(temporary, target)
    except BrokenPipeError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write {shown(path)}: {_cause(error)}") from None
    finally:
        for temporary in staged:
            with contextlib.suppress(OSError):
                os.unlink(temporary)


def _write(file: BinaryIO, contents: Contents) -> None:
    if callable(contents):
        contents(file)
    else:
        file.write(contents)


def make_directory(path: Path) -> None:
    try:
        os.makedirs(path, exist_ok=True)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot create the folder {shown(path)}: {_cause(error)}") from None


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
