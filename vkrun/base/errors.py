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
    """A limit of this machine: no driver, a missing feature or tool, or a limit of the device."""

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
    """A warning of something that a kernel's author may not have meant. The result stands."""


def as_error(failure: BaseException) -> Error:
    """Return any exception as a vkrun error, so that a front end has a message and a status."""
    if isinstance(failure, Error):
        return failure
    if isinstance(failure, MemoryError):
        return UnsupportedError("the host is out of memory")
    if isinstance(failure, KeyboardInterrupt):
        return DeviceError("interrupted")
    return DeviceError(f"internal error, please report it: {type(failure).__name__}: {failure}")


@contextlib.contextmanager
def about(what: str | None) -> Iterator[None]:
    """Put `what` in front of the message of any vkrun error that the block raises."""
    try:
        yield
    except Error as error:
        if what is None:
            raise
        raise type(error)(f"{what}: {error}") from None


def printable(text: str) -> str:
    """Return the text with control characters escaped, for names that come from a file."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def quoted(name: str) -> str:
    return f'"{printable(name)}"'


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
