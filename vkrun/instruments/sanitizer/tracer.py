"""An instrument that records the footprints of a dispatch, with a bit for each byte or texel."""

import math
import weakref
from collections.abc import Hashable, Iterator

import numpy as np
from numpy.typing import NDArray

from vkrun.base.collector import collector_paused
from vkrun.base.integers import round_up
from vkrun.instruments.footprint import READS, WRITES, AccessSite, Footprint
from vkrun.instruments.protocol import LogLayout, Report
from vkrun.instruments.sanitizer.check import Check, CheckedDispatch, LogWords
from vkrun.instruments.sanitizer.checked_code import ROW, CheckedCode, VisitedAccess
from vkrun.instruments.sanitizer.checks.addresses import AddressCheck
from vkrun.instruments.sanitizer.checks.bounds import BoundsCheck
from vkrun.instruments.sanitizer.checks.promises import DescriptorIndexCheck
from vkrun.instruments.sanitizer.checks.texels import TexelCheck
from vkrun.instruments.sanitizer.extents import MAX_SCALARS, extent_of
from vkrun.instruments.sanitizer.instrument import MAX_LOG_BYTES, SanitizerOptions
from vkrun.instruments.settings import DispatchSettings, KernelMemory
from vkrun.spirv.analysis.accesses import Access
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.kernel import KernelModule
from vkrun.spirv.module import Module
from vkrun.spirv.words import ALL_ONES, Word

_KINDS = *READS, *WRITES  # Their words of bits alternate in the log.
_SAMPLING = Op.ImageSampleExplicitLod, Op.ImageSampleImplicitLod, Op.ImageGather


def _kind_of(access: Access) -> str:
    return "atomic" if access.kind == "merge" else access.kind


def _units_of(memory: KernelMemory) -> int:
    """Return how many bits stand for some memory."""
    image = memory.binding and memory.binding.image
    return math.prod(memory.shape[: len(image.axes)]) if image else memory.size


class _FootprintCheck(Check):
    """Sets the bits of each valid access, and keeps the range that each source line has reached."""

    def __init__(self, code: CheckedCode) -> None:
        self._code = code
        self._sites: dict[Hashable, tuple[Access, int]] = {}  # With its first word in the log.
        self._samples = any(each.opcode in _SAMPLING for each in code.usage.instructions())

    def at_access(self, visit: VisitedAccess) -> None:
        code, access = self._code, visit.access
        if access.space not in ("buffer", "address", "image"):
            return
        if visit.row is None or (access.space == "image" and visit.offset is None):
            code.note_unchecked("has accesses through a pointer or an image that is passed on")
            return
        bits = code.row_field(visit.row, ROW.shadow) + _KINDS.index(_kind_of(access))
        for start, length, may_straddle in self._runs(visit):
            is_valid = visit.is_valid & (start < code.row_field(visit.row, ROW.cells))
            mask, shift = is_valid.choose((1 << length) - 1, 0), start & 31
            word = is_valid.choose(bits + (start >> 5) * len(_KINDS), 0)
            code.log_atomically(Op.AtomicOr, word, mask << shift)
            if may_straddle:
                code.log_atomically(Op.AtomicOr, word + len(_KINDS), mask >> 1 >> (shift ^ 31))
            if access.source:
                key = access.source, access.path.variable * (access.space != "address"), access.kind
                if key not in self._sites:
                    self._sites[key] = access, code.reserve(2)
                _, first = self._sites[key]
                code.log_atomically(Op.AtomicUMax, first, is_valid.choose(~start, 0))
                code.log_atomically(Op.AtomicUMax, first + 1, is_valid.choose(start + length, 0))

    def _runs(self, visit: VisitedAccess) -> Iterator[tuple[Word, int, bool]]:
        """Yield the start and length of each run of up to 32 bits, and if it may span two words."""
        code, access = self._code, visit.access
        if access.space == "image":
            yield visit.offset or code.word(0), 1, False
            return
        extent = extent_of(code, access)
        start = visit.offset or extent.offset(code, visit)
        if extent.lines:
            stride = extent.stride_of_lines(code) * extent.layout.size
            for line in range(extent.lines.number):
                for first in range(0, extent.lines.nbytes, 32):
                    yield start + stride * line + first, min(extent.lines.nbytes - first, 32), True
            return
        if len(extent.scalars) > MAX_SCALARS:
            code.note_unchecked(f"copies more than {MAX_SCALARS:,} numbers at once")
        runs: list[list[int]] = []
        for offset, size in extent.scalars:
            if runs and sum(runs[-1]) == offset and runs[-1][1] + size <= 32:
                runs[-1][1] += size
            else:
                runs.append([offset, size])
        alignment = math.gcd(32, extent.granule) if access.space == "buffer" else 1
        yield from ((start + offset, size, size > alignment) for offset, size in runs)

    def lay_out(self, dispatch: CheckedDispatch) -> None:
        for row, memory in enumerate(dispatch.memory):
            words = (_units_of(memory) // 32 + 2) * len(_KINDS)
            if words > dispatch.room:
                dispatch.unchecked.append(f"has too much memory: {memory.label.text} is not traced")
            else:
                dispatch.rows[row, [ROW.shadow, ROW.cells]] = (
                    dispatch.extend(words),
                    _units_of(memory),
                )

    def footprint(self, dispatch: CheckedDispatch, log: LogWords, row: int) -> Footprint:
        memory, (start, units, *_) = dispatch.memory[row], dispatch.rows[row].tolist()
        binding, unit = memory.binding, memory.size // max(units, 1)
        bitmaps = log[start : start + (units + 31) // 32 * len(_KINDS)].reshape(-1, len(_KINDS))
        runs = {kind: _runs_of(bitmaps[:, n]) * unit for n, kind in enumerate(_KINDS)}
        if self._samples and binding and binding.is_used and "sample" in binding.kind:
            runs["read"] = np.array([[0, memory.size]])  # Only the sampler knows its texels.
        sites = []
        for access, first in self._sites.values():
            file, line = dispatch.file_and_line(access.source)
            _, rows = self._code.arguments.get(access.path.variable, (None, ()))
            is_pointed = access.space == "address" and row >= self._code.argument_count
            if file and line and (is_pointed or row in rows):
                low, high = ALL_ONES ^ int(log[first]), int(log[first + 1])
                sites.append(AccessSite(_kind_of(access), low * unit, high * unit, file, line))
        return Footprint({kind: each for kind, each in runs.items() if each.size}, sites)


def _runs_of(words: LogWords) -> NDArray[np.int64]:
    """Return the start and the end of each run of set bits."""
    words = np.append(words, np.uint32(0))
    edges = words ^ (words << 1 | np.roll(words, 1) >> 31)  # Each bit against the one before it.
    where = np.flatnonzero(edges)
    bits = np.flatnonzero(
        np.unpackbits(edges[where].astype("<u4").view(np.uint8), bitorder="little")
    )
    return (where[bits // 32] * 32 + bits % 32).astype(np.int64).reshape(-1, 2)


class _TraceLayout:
    """The `LogLayout` of one traced dispatch."""

    is_shared, runs, passes = False, 1, 1

    def __init__(
        self,
        dispatch: CheckedDispatch,
        code: CheckedCode,
        guards: list[Check],
        check: _FootprintCheck,
    ) -> None:
        self._dispatch, self._code, self._check = dispatch, code, check
        for each in *guards, check:
            each.lay_out(dispatch)
        self.nbytes = 4 * (dispatch.words + len(_KINDS))

    def prepare(self, words: memoryview, run: int) -> None:
        dispatch, log = self._dispatch, np.frombuffer(words, np.uint32)
        start = dispatch.parameters["rows"]
        log[start : start + dispatch.rows.size] = dispatch.rows.ravel()
        for name, word in self._code.parameter_words.items():
            log[word] = dispatch.parameters[name]

    def decode(self, words: memoryview) -> Report:
        dispatch, log = self._dispatch, np.frombuffer(words, np.uint32)
        touched = [
            (x, self._check.footprint(dispatch, log, n)) for n, x in enumerate(dispatch.memory)
        ]
        unchecked = [f"{dispatch.kernel.title} {text}" for text in dispatch.unchecked]
        return Report(unchecked=unchecked, touched=touched)


class Tracer:
    """The `Instrument` that fills `Report.touched`. It adds far less code than the sanitizer."""

    def __init__(self, options: SanitizerOptions) -> None:
        self._max_words = min(options.max_buffer_bytes, MAX_LOG_BYTES) // 4 - len(_KINDS)
        self._rewrites = weakref.WeakKeyDictionary[
            KernelModule, dict[Hashable, tuple[Module, CheckedCode, list[Check], _FootprintCheck]]
        ]()

    def instrument(
        self, kernel: KernelModule, settings: DispatchSettings
    ) -> tuple[Module, LogLayout]:
        buffers = settings.address_space.buffers if kernel.uses_addresses else {}
        search_steps = round_up(len(buffers).bit_length(), 4)
        rewrites = self._rewrites.setdefault(kernel, {})
        if (key := (len(settings.arguments), search_steps)) not in rewrites:
            counts = [
                sum(x.binding == y for x in settings.arguments) for y in kernel.entry.bindings
            ]
            with collector_paused():
                code = CheckedCode(kernel, counts, needs_fences=False)
                # These say where an access goes and if it is valid. Their findings are not read.
                guards = [BoundsCheck(code), TexelCheck(code), AddressCheck(code, search_steps)]
                guards.append(DescriptorIndexCheck(code))
                check = _FootprintCheck(code)
                rewrites[key] = code.run([*guards, check]), code, guards, check
        module, code, guards, check = rewrites[key]
        memory = [*settings.arguments, *(buffers[each] for each in sorted(buffers))]
        dispatch = CheckedDispatch(kernel, code, settings, memory, self._max_words)
        return module, _TraceLayout(dispatch, code, guards, check)
