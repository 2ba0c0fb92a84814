"""The sanitizer's log for one dispatch: laying it out, filling its header, and decoding it."""

from collections.abc import Iterator, Sequence

import numpy as np

from vkrun.base.overlaps import OverlapGroup
from vkrun.instruments.findings import Finding
from vkrun.instruments.protocol import Report
from vkrun.instruments.sanitizer.check import Check, CheckedDispatch, LogWords
from vkrun.instruments.sanitizer.checked_code import CheckedCode
from vkrun.instruments.sanitizer.shadow.memory import Shadows

_MAX_SLABS_BYTES = 32 << 20


class SanitizerLayout:
    """The `LogLayout` of one checked dispatch.

    Each workgroup has a part of the log to itself, its slab. If not all slabs would fit, the
    dispatch runs several times, and each run checks one batch of the workgroups.
    """

    is_shared = False

    def __init__(
        self,
        dispatch: CheckedDispatch,
        code: CheckedCode,
        checks: Sequence[Check],
        shadows: Shadows,
        groups: Sequence[OverlapGroup[object]],
    ) -> None:
        self._dispatch, self._code, self._checks, self._shadows = dispatch, code, checks, shadows
        for check in checks:
            check.lay_out(dispatch)
        fitting = _MAX_SLABS_BYTES // 4 // code.slab_words if code.slab_words else np.inf
        self._batch = max(int(min(fitting, dispatch.workgroups)), 1)
        dispatch.parameters["batch"] = self._batch
        dispatch.parameters["slabs"] = dispatch.extend(self._batch * code.slab_words)
        dispatch.parameters["slab words"] = code.slab_words
        shadows.lay_out(dispatch, groups)
        self.nbytes, self.runs = 4 * dispatch.words, -(-dispatch.workgroups // self._batch)

    def prepare(self, words: memoryview, run: int) -> None:
        dispatch, log = self._dispatch, np.frombuffer(words, np.uint32)
        start = dispatch.parameters["rows"]
        end = start + dispatch.rows.size
        if run:
            for check in self._checks:
                check.end_batch(dispatch, log)
            dispatch.slabs(log)[1][:] = 0
        elif log[:end].any():  # A new log is left alone, so that its pages stay untouched.
            log[:] = 0
        log[start:end] = dispatch.rows.ravel()
        parameters = dispatch.parameters | {"first workgroup": run * self._batch}
        for name, word in self._code.parameter_words.items():
            log[word] = parameters[name]

    def decode(self, words: memoryview) -> Report:
        dispatch, log = self._dispatch, np.frombuffer(words, np.uint32)
        findings = [found for check in self._checks for found in check.decode(dispatch, log)]
        findings += self._writes_past_the_end(log)
        undecided = [text for check in self._checks for text in check.unchecked(dispatch, log)]
        unchecked = [f"{dispatch.kernel.title} {x}" for x in (*dispatch.unchecked, *undecided)]
        written = {} if self._code.misses_writes else dict(self._written_bytes(log))
        return Report(_without_consequences(findings), unchecked, written=written)

    def _write_stamps(self, log: LogWords) -> Iterator[tuple[int, LogWords, int]]:
        """Yield each shadowed buffer's row, its stamps of writes, and the bytes that one covers."""
        for row, memory in enumerate(self._dispatch.memory):
            shadow = self._shadows.of_row(row)
            (start, cells, *_) = self._dispatch.rows[row].tolist()
            is_buffer = memory.binding and not memory.binding.image
            if is_buffer and cells and shadow and "write" in shadow.words:
                step = shadow.cell_words
                yield row, log[start : start + cells * step : step], shadow.granule

    def _written_bytes(self, log: LogWords) -> Iterator[tuple[int, LogWords]]:
        for row, stamps, granule in self._write_stamps(log):
            if len(stamps) * granule >= self._dispatch.memory[row].size:
                yield row, np.broadcast_to(stamps[:, None], (len(stamps), granule))

    def _writes_past_the_end(self, log: LogWords) -> Iterator[Finding]:
        """Find writes of an element that is only partly there, which an array's length counts."""
        for row, stamps, granule in self._write_stamps(log):
            _, _, size, (position, what), binding, *_ = self._dispatch.memory[row]
            if binding and binding.written:
                last, remainder = divmod(binding.usable_size(size), granule)
                if remainder and stamps[last : last + 1].any():
                    text = f"out-of-bounds write of {what}: it ends inside an element"
                    yield self._dispatch.finding(
                        "out_of_bounds", None, text, access="write", argument=position
                    )


def _without_consequences(findings: list[Finding]) -> list[Finding]:
    """Drop what may follow from a divergent barrier, after which no two clocks agree."""
    barriers = {(x.file, x.line): x for x in reversed(findings) if x.kind == "divergent_barrier"}
    consequences = ("divergent_barrier", "race", "uninitialised") if barriers else ()
    return [*barriers.values(), *(each for each in findings if each.kind not in consequences)]
