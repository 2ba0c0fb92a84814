"""Everything that vkrun raises: one class for each exit status from 2 to 4."""


class Error(Exception):
    """The base of every vkrun error."""

    exit_status: int


class InputError(Error):
    """A bad kernel, argument or file."""

    exit_status = 2


class UnsupportedError(Error):
    """This machine cannot do it: no driver, a missing feature or tool, or past a device limit."""

    exit_status = 3


class DeviceError(Error):
    """A timeout, a lost device or a fault in the driver."""

    exit_status = 4


class KernelWarning(UserWarning):
    """A launch goes ahead, but probably does not do what its author meant."""


def printable(text: str) -> str:
    """`text` with control characters escaped, for names that come from a file."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def quoted(name: str) -> str:
    return f'"{printable(name)}"'


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
