"""--out: buffers saved to files."""

import os
from collections.abc import Sequence

from vkrun.base import files
from vkrun.base.errors import InputError, quoted
from vkrun.cases.naming import find_argument, split_prefix
from vkrun.cases.running import ReadyCase
from vkrun.cli.options import kernels_of
from vkrun.values.formatting import check_savable, file_contents
from vkrun.values.value import Value


class Outputs:
    """The buffers to save. It is made before the launch, so that a bad flag fails early."""

    def __init__(self, texts: Sequence[str], ready: ReadyCase) -> None:
        step = ready.steps[-1]
        kernels = [os.path.realpath(path) for path in kernels_of(ready.case)]
        self._values: dict[str, Value] = {}
        for text in texts:
            key, target = split_prefix(text)
            path = os.path.expanduser(target.removeprefix("@"))
            if key is None or not path:
                raise InputError(f"--out takes ARG:@FILE, as in 2:@result.npy; got {quoted(text)}")
            if os.path.realpath(path) in map(os.path.realpath, self._values):
                raise InputError(f"--out names {files.shown(path)} twice")
            if os.path.realpath(path) in kernels:
                raise InputError(f"--out would overwrite the kernel, {files.shown(path)}")
            if os.path.isdir(path) or not os.path.isdir(os.path.dirname(path) or "."):
                raise InputError(f"cannot write {files.shown(path)}: it is a folder, or is in none")
            self._values[path] = step.values[find_argument(key, step.parameters)]
            check_savable(self._values[path], path)

    @property
    def paths(self) -> list[str]:
        return list(self._values)

    def save(self) -> None:
        files.write_all_atomically(
            {path: file_contents(value, path) for path, value in self._values.items()}
        )
