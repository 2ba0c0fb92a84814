"""The sanitizer's log for one dispatch: laying it out, filling its header, and decoding it."""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from vkrun.base.overlaps import OverlapGroup
from vkrun.instruments.findings import Finding
from vkrun.instruments.protocol import Report
from vkrun.instruments.sanitizer.check import Check, CheckedDispatch, LogWords
from vkrun.instruments.sanitizer.checked_code import CheckedCode
from vkrun.instruments.sanitizer.shadow.memory import Shadows, ShadowWindow

_MAX_SLABS_BYTES = 32 << 20


class SanitizerLayout:
    """The `LogLayout` of one checked dispatch.

    Each workgroup has a part of the log to itself, its slab. If not all slabs would fit, the
    dispatch runs several times, and each run checks one batch of the workgroups. If the shadows
    would not fit, all of that is repeated in several passes, each of which watches a part of them.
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
        self._dispatch, self._code, self._checks = dispatch, code, checks
        for check in checks:
            check.lay_out(dispatch)
        fitting = _MAX_SLABS_BYTES // 4 // code.slab_words if code.slab_words else np.inf
        self._batch = max(int(min(fitting, dispatch.workgroups)), 1)
        dispatch.parameters["batch"] = self._batch
        dispatch.parameters["slabs"] = dispatch.extend(self._batch * code.slab_words)
        dispatch.parameters["slab words"] = code.slab_words
        self.passes, self._windows = shadows.lay_out(dispatch, groups)
        self._earlier: list[Report] = []  # What the passes before the current one have found.
        self._were_written: list[list[LogWords]] = [[] for _ in self._windows]
        self.nbytes, self.runs = 4 * dispatch.words, -(-dispatch.workgroups // self._batch)

    def prepare(self, words: memoryview, run: int) -> None:
        dispatch, log = self._dispatch, np.frombuffer(words, np.uint32)
        start = dispatch.parameters["rows"]
        end = start + dispatch.rows.size
        number, batch = divmod(run, self.runs)
        if number and not batch:
            self._earlier.append(self._report_of_pass(log))
            for window, parts in zip(self._windows, self._were_written, strict=True):
                parts.append((_write_stamps_in(window, log) != 0).astype(np.uint8))
        for window in self._windows:
            window.move_to(dispatch, number)
        if batch:
            for check in self._checks:
                check.end_batch(dispatch, log)
            dispatch.slabs(log)[1][:] = 0
        elif log[:end].any():  # A new log is left alone, so that its pages stay untouched.
            log[:] = 0
        log[start:end] = dispatch.rows.ravel()
        parameters = dispatch.parameters | {"first workgroup": batch * self._batch}
        for name, word in self._code.parameter_words.items():
            log[word] = parameters[name]

    def decode(self, words: memoryview) -> Report:
        log = np.frombuffer(words, np.uint32)
        reports = [*self._earlier, self._report_of_pass(log)]
        unchecked = [*dict.fromkeys(text for each in reports for text in each.unchecked)]
        first_passes: dict[Hashable, Report] = {}
        findings = [
            finding
            for each in reports
            for finding in each.findings
            if first_passes.setdefault(_identity(finding), each) is each
        ]
        findings += self._writes_past_the_end(log)
        written = {} if self._code.misses_writes else dict(self._written_bytes(log))
        return Report(_without_consequences(findings), unchecked, written=written)

    def _report_of_pass(self, log: LogWords) -> Report:
        dispatch = self._dispatch
        findings = [found for check in self._checks for found in check.decode(dispatch, log)]
        undecided = [text for check in self._checks for text in check.unchecked(dispatch, log)]
        unchecked = [f"{dispatch.kernel.title} {x}" for x in (*dispatch.unchecked, *undecided)]
        return Report(findings, unchecked)

    def _write_stamps(self, log: LogWords) -> Iterator[tuple[int, LogWords, int]]:
        """Yield each shadowed buffer's row, its stamps of writes, and the bytes that one covers."""
        for window, parts in zip(self._windows, self._were_written, strict=True):
            if "write" in window.shadow.words:
                stamps = _write_stamps_in(window, log)
                stamps = np.concatenate([*parts, stamps != 0]) if parts else stamps
                for row, skipped in window.skipped.items():
                    if self._dispatch.memory[row].binding:
                        yield row, stamps[skipped:], window.shadow.granule

    def _written_bytes(self, log: LogWords) -> Iterator[tuple[int, LogWords]]:
        for row, stamps, granule in self._write_stamps(log):
            memory = self._dispatch.memory[row]
            if memory.binding and not memory.binding.block:
                yield row, stamps  # An image has one for each texel.
            elif len(stamps) * granule >= memory.size:
                yield row, np.broadcast_to(stamps[:, None], (len(stamps), granule))

    def _writes_past_the_end(self, log: LogWords) -> Iterator[Finding]:
        """Find writes of an element that is only partly there, which an array's length counts."""
        for row, stamps, granule in self._write_stamps(log):
            _, _, size, (position, what), binding, *_ = self._dispatch.memory[row]
            if binding and binding.written and binding.block:
                last, remainder = divmod(binding.usable_size(size), granule)
                if remainder and stamps[last : last + 1].any():
                    text = f"out-of-bounds write of {what}: it ends inside an element"
                    yield self._dispatch.finding(
                        "out_of_bounds", None, text, access="write", argument=position
                    )


def _write_stamps_in(window: ShadowWindow, log: LogWords) -> LogWords:
    step = window.shadow.cell_words
    return log[window.start : window.start + window.cells * step : step]


def _identity(finding: Finding) -> Hashable:
    """Return what a finding has in common with the same one from another pass."""
    lines = frozenset([finding.line, finding.details.get("other", {}).get("line")])
    return finding.kind, finding.file, lines, finding.details.get("argument")


def _without_consequences(findings: list[Finding]) -> list[Finding]:
    """Drop what may follow from a divergent barrier, after which no two clocks agree."""
    barriers = {(x.file, x.line): x for x in reversed(findings) if x.kind == "divergent_barrier"}
    consequences = ("divergent_barrier", "race", "uninitialised") if barriers else ()
    return [*barriers.values(), *(each for each in findings if each.kind not in consequences)]
