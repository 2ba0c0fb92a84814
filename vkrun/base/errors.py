"""Everything that vkrun raises: one class for each exit status from 1 to 4."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any


class Error(Exception):
    """The base of every vkrun error."""

    exit_status: int


class CheckError(Error):
    """The sanitizer has found faults in a kernel, or an assertion in one has failed."""

    exit_status = 1

    def __init__(self, message: str, findings: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.findings = list(findings)


class InputError(Error):
    """A bad kernel, argument or file."""

    exit_status = 2


class NoReferenceError(InputError):
    """The reference cannot compile a file."""


class UndefinedResultError(InputError):
    """The reference has met undefined behaviour, such as an access out of bounds."""


class UnsupportedError(Error):
    """This machine cannot do it: no driver, a missing feature or tool, or past a device limit."""

    exit_status = 3


class MissingFeatureError(UnsupportedError):
    """The kernel needs what this device or backend does not have. Test runners skip it."""


class OutOfMemoryError(UnsupportedError):
    """The device is out of memory. Dropping caches may make room."""


class LoopLimitError(UnsupportedError):
    """The driver has stopped a kernel's loops early, so its result is wrong."""


class IncompleteError(UnsupportedError):
    """A launch may have run, but its capture, check or printing is lacking. It is never retried."""


class UncheckedError(IncompleteError):
    """The sanitizer has found nothing, but could not check everything."""


class DeviceError(Error):
    """A timeout, a lost device or a fault in the driver."""

    exit_status = 4


class KernelWarning(UserWarning):
    """Something that its author may not have meant, and that cannot change the result."""


def as_error(failure: BaseException) -> Error:
    """For the front ends that must end with a message and a status, whatever went wrong."""
    if isinstance(failure, Error):
        return failure
    if isinstance(failure, MemoryError):
        return UnsupportedError("the host is out of memory")
    if isinstance(failure, KeyboardInterrupt):
        return DeviceError("interrupted")
    return DeviceError(f"internal error, please report it: {type(failure).__name__}: {failure}")


@contextlib.contextmanager
def about(what: str | None) -> Iterator[None]:
    """Say in front of an error what it is about."""
    try:
        yield
    except Error as error:
        if what is None:
            raise
        raise type(error)(f"{what}: {error}") from None


def printable(text: str) -> str:
    """`text` with control characters escaped, for names that come from a file."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def quoted(name: str) -> str:
    return f'"{printable(name)}"'


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
