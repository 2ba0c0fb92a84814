"""--out: buffers saved to files."""

import os
from collections.abc import Sequence

from vkrun.base import files
from vkrun.base.errors import InputError, about, quoted
from vkrun.cases.argument_names import find_argument, split_prefix
from vkrun.cases.prepared_case import PreparedCase
from vkrun.values.dtypes import name_of
from vkrun.values.formatter import check_savable, file_contents
from vkrun.values.parser import StatedType, fit_to_shape, split_type
from vkrun.values.value import Value


class Outputs:
    """The buffers to save. It is made before the launch, so that a bad flag fails early."""

    def __init__(self, texts: Sequence[str], ready: PreparedCase) -> None:
        step = ready.steps[-1]
        self._values: dict[str, tuple[Value, bool]] = {}  # With whether a type is in front.
        for text in texts:
            key, target = split_prefix(text)
            stated, body = split_type(target) if "@" in target else (None, None)
            if key is None or not body or not body.startswith("@") or body == "@":
                raise InputError(f"--out takes ARG:@FILE, as in 2:@result.npy; got {quoted(text)}")
            path = os.path.expanduser(body[1:])
            if os.path.realpath(path) in map(os.path.realpath, self._values):
                raise InputError(f"--out names {files.shown(path)} twice")
            files.check_writable(path)
            value = step.values[find_argument(key, step.parameters)]
            with about(f"--out {files.shown(path)}"):
                value = _described(value, stated, ready) if stated else value
                check_savable(value, path, has_type=bool(stated))
            self._values[path] = value, bool(stated)

    @property
    def paths(self) -> list[str]:
        return list(self._values)

    def save(self) -> None:
        contents: dict[files.Path, bytes | memoryview] = {}
        for path, (value, has_type) in self._values.items():
            with about(f"--out {files.shown(path)}"):
                contents[path] = file_contents(value, path, has_type)
        files.write_all_atomically(contents)


def _described(value: Value, stated: StatedType, ready: PreparedCase) -> Value:
    """Return a view of the value in the stated shape. The stated type must be the value's own."""
    if stated.dtype != value.array.dtype:
        raise InputError(
            f"the type in front is {name_of(stated.dtype)}, but the buffer holds "
            f"{name_of(value.array.dtype)}: give that type, since --out converts nothing"
        )
    return Value(fit_to_shape(value.array, stated, ready.values.context))
