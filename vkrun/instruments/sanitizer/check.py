"""What a check is, and what it knows of the dispatch that it checks."""

import math
from collections.abc import Hashable, Iterable

import numpy as np
from numpy.typing import NDArray

from vkrun.base import files
from vkrun.base.errors import printable, quoted
from vkrun.instruments.findings import Finding
from vkrun.instruments.sanitizer.checked_code import ROW, CheckedCode, Hooks
from vkrun.instruments.settings import ArgumentLabel, DispatchSettings, KernelMemory
from vkrun.spirv.analysis.accesses import Access, SourceLine
from vkrun.spirv.kernel import KernelModule
from vkrun.spirv.origin import source_file

LogWords = NDArray[np.uint32]
_NOUNS = {"workgroup": "workgroup memory", "local": "the variable", "push": "the push constants"}


class CheckedDispatch:
    """Allots the words of one dispatch's log, and names what the findings are about."""

    def __init__(
        self,
        kernel: KernelModule,
        code: CheckedCode,
        settings: DispatchSettings,
        memory: list[KernelMemory],
        max_words: int,
    ) -> None:
        """Start a log. `memory` has the arguments, and then the buffers that addresses reach."""
        self.kernel, self.settings, self.memory, self._code = kernel, settings, memory, code
        self.workgroups = math.prod(settings.grid)
        self.unchecked = list(code.unchecked)  # Each text follows the kernel's title.
        self.rows = np.zeros((len(memory), len(ROW)), np.uint32)
        self.rows[:, ROW.size] = [each.size for each in memory]
        self.words, self._max_words = code.fixed_words, max_words
        # The values for `CheckedCode.parameter`.
        self.parameters: dict[Hashable, int] = {"rows": self.extend(self.rows.size), "zero": 0}

    @property
    def room(self) -> int:
        """How many more words the log may have."""
        return max(self._max_words - self.words, 0)

    def extend(self, words: int) -> int:
        """Add words to the log, and return the position of the first."""
        self.words += words
        return self.words - words

    def slabs(self, log: LogWords) -> tuple[int, LogWords]:
        """Return the first workgroup of the batch that has just run, and a row for each slab."""
        start, batch = self.parameters["slabs"], self.parameters["batch"]
        slabs = log[start : start + batch * self._code.slab_words].reshape(batch, -1)
        return int(log[self._code.parameter_words["first workgroup"]]), slabs

    def label_of(self, access: Access, row: int) -> ArgumentLabel:
        """Return what to call the memory that an access reaches. `row` is that of its argument."""
        if access.path.variable in self._code.arguments or access.space == "address":
            return self.memory[row].label
        name = self._code.module.name(access.path.variable)
        if name and access.space != "push":
            return ArgumentLabel(None, f"{_NOUNS.get(access.space, 'the image')} {quoted(name)}")
        noun = _NOUNS.get(access.space, "an image")
        return ArgumentLabel(None, noun.replace("the variable", "a variable"))

    def workgroup_id(self, number: int) -> tuple[int, ...]:
        return _coordinates(number, self.settings.grid)

    def invocation_id(self, workgroup: int, lane: int) -> tuple[int, ...]:
        """Return the global id of an invocation, given its number in its workgroup."""
        size = self.kernel.entry.local_size
        ids = zip(self.workgroup_id(workgroup), size, _coordinates(lane, size), strict=True)
        return tuple(group * width + local for group, width, local in ids)

    def file_and_line(self, source: SourceLine) -> tuple[str, int] | tuple[None, None]:
        """Return the user's file and line for a line of the module."""
        if source is None or not source[1]:
            return None, None
        (file, line), origin = source, self.kernel.origin
        if isinstance(origin, files.Inline):
            return origin, line
        return file if origin is None else source_file(file, origin), line

    def finding(self, kind: str, source: SourceLine, text: str, **details: object) -> Finding:
        """Return a finding whose message starts with its line, or else with the kernel's title."""
        file, line = self.file_and_line(source)
        where = f"{printable(file)}:{line}" if file else self.kernel.title
        return Finding(kind, f"{where}: {text}", details, file, line)


class Check(Hooks):
    """Looks for one kind of fault. Its hooks add code to the module, and then it reads the log."""

    def lay_out(self, dispatch: CheckedDispatch) -> None:
        """Allot the words that depend on the dispatch, and choose parameters."""

    def end_batch(self, dispatch: CheckedDispatch, log: LogWords) -> None:
        """Save what `decode` needs of the slabs, which are then cleared for the next batch."""

    def decode(self, dispatch: CheckedDispatch, log: LogWords) -> Iterable[Finding]:
        """Return the faults, once the whole dispatch has run."""
        return ()

    def unchecked(self, dispatch: CheckedDispatch, log: LogWords) -> Iterable[str]:
        """Return what the run has left undecided. Each text follows the kernel's title."""
        return ()


def _coordinates(number: int, sizes: tuple[int, int, int]) -> tuple[int, int, int]:
    width, height, _ = sizes
    return number % width, number // width % height, number // (width * height)
