"""What every check is, and what it is given of a launch."""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from vkrun.base import files
from vkrun.base.errors import printable, quoted
from vkrun.compilers.shaders.glslang import source_file
from vkrun.instruments.findings import Finding
from vkrun.instruments.sanitizer.code import ROW, CheckedCode, Probe
from vkrun.runtime.arguments.memref import Span
from vkrun.runtime.launch.interception import Launch
from vkrun.spirv.analysis.accesses import Access, SourceLine
from vkrun.values.dtypes import Array

# From a launch and one of its arguments to the position and the label that the user knows.
Namer = Callable[[Launch, int], tuple[int, str]]
_NOUNS = {"workgroup": "workgroup memory", "local": "the variable", "push": "the push constants"}


class Inspection:
    """One launch under the checks. They first lay out its log, and later read it."""

    def __init__(
        self, code: CheckedCode, launch: Launch, spans: list[Span], namer: Namer, most_words: int
    ) -> None:
        """`spans` has the arguments, and then the other buffers that an address may lead to."""
        self.launch, self.spans, self._code, self._namer = launch, spans, code, namer
        self.workgroups = math.prod(launch.grid)
        self.notes: list[str] = list(code.notes)
        self.rows = np.zeros((len(spans), len(ROW)), np.uint32)
        self.rows[:, ROW.size] = [span.size for span in spans]
        self.settings: dict[Hashable, int] = {}
        self.log: Array = np.zeros(0, np.uint32)
        self._words, self._most_words = code.fixed_words, most_words
        self.settings["rows"] = self.extend(self.rows.size)

    @property
    def room(self) -> int:
        """How many more words the log may have."""
        return max(self._most_words - self._words, 0)

    def extend(self, words: int) -> int:
        """Add words to the log, and give the position of the first."""
        self._words += words
        return self._words - words

    def open_log(self) -> None:
        self.log = np.zeros(self._words, np.uint32)
        self.log[self.settings["rows"] :][: self.rows.size] = self.rows.ravel()

    def write_settings(self) -> None:
        for name, word in self._code.settings.items():
            self.log[word] = self.settings[name]

    def argument(self, row: int) -> tuple[int | None, str]:
        if row >= len(self.launch.spans):
            return None, f"a Buffer of {self.spans[row].size:,} bytes"
        return self._namer(self.launch, row)

    def memory(self, access: Access, row: int) -> tuple[int | None, str]:
        """The argument that an access reaches, if any, and what to call that memory."""
        if access.path.variable in self._code.arguments or access.space == "address":
            return self.argument(row)
        name = self._code.module.name(access.path.variable)
        if name and access.space != "push":
            return None, f"{_NOUNS.get(access.space, 'the image')} {quoted(name)}"
        return None, _NOUNS.get(access.space, "an image").replace("the variable", "a variable")

    def workgroup_id(self, number: int) -> tuple[int, ...]:
        return _coordinates(number, self.launch.grid)

    def invocation(self, workgroup: int, lane: int) -> tuple[int, ...]:
        """Its global id."""
        size = self.launch.program.entry.local_size
        ids = zip(self.workgroup_id(workgroup), size, _coordinates(lane, size), strict=True)
        return tuple(group * width + local for group, width, local in ids)

    def place(self, source: SourceLine) -> tuple[str, int] | tuple[None, None]:
        if source is None or not source[1]:
            return None, None
        (file, line), origin = source, self.launch.program.origin
        if isinstance(origin, files.Inline):
            return origin, line
        return file if origin is None else source_file(file, origin), line

    def finding(self, kind: str, source: SourceLine, text: str, **details: Any) -> Finding:
        file, line = self.place(source)
        where = f"{printable(file)}:{line}" if file else self.launch.program.title
        return Finding(kind, f"{where}: {text}", details, file, line)


class Check(Probe):
    """Looks for one kind of fault. As a probe it adds to the module, and then it reads the log."""

    def prepare(self, inspection: Inspection) -> None:
        """Ask for words of the log, and choose settings."""

    def read_slabs(self, inspection: Inspection, slabs: Array, first: int) -> Iterable[Finding]:
        """The faults in a batch. Each row is the slab of a workgroup, from number `first` on."""
        return ()

    def read(self, inspection: Inspection) -> Iterable[Finding]:
        """The faults of the launch, once all of it has run."""
        return ()


def _coordinates(number: int, sizes: tuple[int, int, int]) -> tuple[int, int, int]:
    width, height, _ = sizes
    return number % width, number // width % height, number // (width * height)
