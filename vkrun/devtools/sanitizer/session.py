"""`vkrun check`: each launch is also run instrumented, and run again, on copies of its memory."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from vkrun.backends import host
from vkrun.base.errors import counted, printable, quoted
from vkrun.cases.naming import find_argument
from vkrun.cases.running import ReadyCase
from vkrun.devtools.snapshot import Snapshot
from vkrun.runtime import loops
from vkrun.runtime.engine import Engine, Launch
from vkrun.runtime.launchable import label
from vkrun.runtime.memref import element_of
from vkrun.runtime.program import Program
from vkrun.spirv.analysis.reflect import Reflector
from vkrun.spirv.passes import instrument
from vkrun.values.dtypes import Array, dtype_named
from vkrun.values.value import Value

_RANGES_SHOWN = 8


class Finding(NamedTuple):
    kind: str  # "out_of_bounds", "unwritten", "race", "loop_limit" or "mismatch".
    message: str
    details: dict[str, Any]


class Sanitizer:
    def __init__(self, ready: ReadyCase, runs: int) -> None:
        self._ready, self._runs = ready, runs
        self._step = ready.steps[0]
        self._instrumented: dict[tuple[Program, int], tuple[Program, instrument.Instrumented]] = {}
        # By the address of a written argument: its name, its value, and a flag for each byte.
        self._maps: dict[int, tuple[str, Value, Array]] = {}
        self._exempt: set[int] = set()
        self.findings: list[Finding] = []
        self.notes: list[str] = []

    def run(self) -> None:
        engine = self._ready.device._engine
        self._exempt = {host.address_of(value.raw) for value in self._allowed()}
        mismatches = []
        previous = engine.intercept(self._launch)
        try:
            for step in self._ready.steps:
                self._step = step
                step.launch()
                mismatches += step.verify()
        finally:
            engine.intercept(previous)
        if not self.findings:  # After a stray index, the map says little.
            self.findings += self._unwritten()
            self.findings += [Finding("mismatch", m.report(), m.to_json()) for m in mismatches]

    def _allowed(self) -> Iterator[Value]:
        last = self._ready.steps[-1]
        for key in self._ready.case.allow_unwritten:
            if key.startswith("$"):
                yield self._ready.shared(key, self._ready.context)
            else:
                yield last.values[find_argument(key, last.parameters)]

    def _launch(self, engine: Engine, launch: Launch) -> None:
        engine.check(launch)
        found = list(self._run_instrumented(engine, launch))
        self.findings += found
        if any(finding.kind == "out_of_bounds" for finding in found):
            return  # Out of bounds in workgroup memory, the real kernel could crash the driver.
        first = Snapshot(engine, launch)
        for run in range(self._runs):
            copy = first if run == 0 else Snapshot(engine, launch)
            engine.execute(launch._replace(spans=copy.spans()))
            if races := list(self._races(launch, first, copy)):
                self.findings += races
                break
        engine.execute(launch)

    def _run_instrumented(self, engine: Engine, launch: Launch) -> Iterator[Finding]:
        copy = Snapshot(engine, launch)
        program, result = self._instrument(launch.program, copy)
        records = instrument.ARGUMENTS + len(launch.spans)
        end = records + len(instrument.RECORD) * len(result.sites)
        # A kernel may write to the end of a padded element, so each map has room to spare.
        sizes = [
            (span[2] + parameter.binding.stride) // 32 + 2
            if parameter.written and parameter.binding
            else 0
            for span, parameter in zip(launch.spans, copy.parameters, strict=True)
        ]
        starts = end + np.cumsum([0, *sizes])
        log = np.zeros(starts[-1], np.uint32)
        log[instrument.ARGUMENTS : records] = starts[:-1]
        spans = (*copy.spans(), (None, host.address_of(log), log.nbytes, "", False))
        engine.execute(Launch(program, spans, launch.grid, launch.push))
        seen = set()
        for site, words in zip(
            result.sites, log[records:end].reshape(-1, len(instrument.RECORD)), strict=True
        ):
            if words[0] and site not in seen:
                seen.add(site)
                yield self._out_of_bounds(
                    launch, copy, site, dict(zip(instrument.RECORD, words.tolist(), strict=True))
                )
        if log[instrument.LOOP_ITERATIONS] >= loops.LIMIT - 1 and loops.loop_limit(engine):
            message = (
                f"the loops of {launch.program.title} reached {loops.LIMIT:,} iterations, where "
                f"{engine.info.name} silently stops them: its result is wrong on this driver"
            )
            yield Finding("loop_limit", message, {"limit": loops.LIMIT})
        for index, size in enumerate(sizes):
            if size:
                bits = np.unpackbits(
                    log[starts[index] : starts[index + 1]].view(np.uint8), bitorder="little"
                )
                if bits[launch.spans[index][2] :].any():
                    argument, what = self._name(launch, copy, index)
                    message = f"out-of-bounds write of {what}: it ends inside an element"
                    yield Finding(
                        "out_of_bounds", message, {"access": "write", "argument": argument}
                    )
                self._add_to_map(launch, copy, index, bits, index in result.unmapped)

    def _instrument(
        self, program: Program, copy: Snapshot
    ) -> tuple[Program, instrument.Instrumented]:
        key = program, len(copy.parameters)
        if key not in self._instrumented:
            counts = [
                sum(p.binding is binding for p in copy.parameters)
                for binding in program.entry.bindings
            ]
            result = instrument.instrument(program.reflector, program.entry, counts)
            self._instrumented[key] = Program(Reflector(result.module), program.name), result
            if result.unchecked:
                self.notes.append(
                    f"{program.title} has {counted(result.unchecked, 'load or store')} through a "
                    "pointer chosen at run time, which could not be checked"
                )
        return self._instrumented[key]

    def _own_index(self, launch: Launch, index: int) -> int | None:
        """Which argument of the step this one is. Lowering may reorder them, or add some."""
        storage, address = launch.spans[index][:2]
        matches = [
            i
            for i, v in enumerate(self._step.values)
            if storage is None and host.address_of(v.raw) == address
        ]
        return index if index in matches else next(iter(matches), None)

    def _name(self, launch: Launch, copy: Snapshot, index: int) -> tuple[int, str]:
        own = self._own_index(launch, index)
        if own is None:
            return index, f"{label(index, copy.parameters[index])} of {launch.program.title}"
        return own, self._step.labels[own]

    def _out_of_bounds(
        self, launch: Launch, copy: Snapshot, site: instrument.Site, record: dict[str, int]
    ) -> Finding:
        if site.argument is None:
            argument, what = (
                None,
                "workgroup memory" + (f" {quoted(site.name)}" if site.name else ""),
            )
        else:
            argument, what = self._name(launch, copy, site.argument + record["descriptor"])
        index = record["index"]
        shown = f"{index} ({index - (1 << 32)} if signed)" if index >= 1 << 31 else str(index)
        invocation = record["x"], record["y"], record["z"]
        access = "write" if site.writes else "read"
        place = ""
        if site.source:
            file = self._step.step.kernel if site.source[0] in ("", "stdin") else site.source[0]
            place = f"{printable(file)}:{site.source[1]}: "
        message = (
            f"{place}out-of-bounds {access} of {what}: index {shown}, length {record['length']}, "
            f"in invocation {invocation} ({counted(record['count'], 'time')} in all)"
        )
        details = {
            "access": access,
            "argument": argument,
            "index": index,
            "length": record["length"],
        }
        line = site.source[1] if site.source else None
        return Finding("out_of_bounds", message, details | {"invocation": invocation, "line": line})

    def _races(self, launch: Launch, first: Snapshot, later: Snapshot) -> Iterator[Finding]:
        for index, parameter in enumerate(first.parameters):
            if parameter.written:
                a, b = (np.frombuffer(copy.argument(index), np.uint8) for copy in (first, later))
                element = element_of(launch.spans[index][3], "") or parameter.element
                width = dtype_named(element).itemsize if element else 1
                changed = np.unique(np.flatnonzero(a != b) // width)
                if changed.size:
                    argument, what = self._name(launch, first, index)
                    message = (
                        f"{what} changes between identical runs, which is a sign of a race: "
                        f"{_ranges_text(changed, 'element' if element else 'byte')}"
                    )
                    yield Finding(
                        "race", message, {"argument": argument, "ranges": _ranges(changed)}
                    )

    def _add_to_map(
        self, launch: Launch, copy: Snapshot, index: int, bits: Array, unmapped: bool
    ) -> None:
        """Over all launches together: one may write what another leaves."""
        storage, address, size = launch.spans[index][:3]
        binding = copy.parameters[index].binding
        assert binding and binding.block
        own = self._own_index(launch, index)
        if own is None or storage is not None or not size:
            return  # A temporary of the compiler's.
        if unmapped:
            self._exempt.add(address)
            self.notes.append(
                f"{self._step.labels[own]} could not be checked for unwritten elements"
            )
        value = self._step.values[own]
        missing = np.zeros(len(bits), np.uint8)
        for _, field in Value(missing[:size], binding.block).fields():
            # Each scalar's bit stands at its first byte. Spread the absence over all its bytes.
            start = field.ctypes.data - missing.ctypes.data
            flags: Array = np.ndarray(field.shape, np.uint8, bits.data, start, field.strides)
            np.ndarray(
                (*field.shape, field.itemsize), np.uint8, missing.data, start, (*field.strides, 1)
            )[...] = 1 - flags[..., None]
        earlier = self._maps.get(address)
        if earlier and len(earlier[2]) == size:
            missing[:size] &= earlier[2]
        self._maps[address] = self._step.labels[own], value, missing[:size]

    def _unwritten(self) -> Iterator[Finding]:
        for address, (what, value, missing) in self._maps.items():
            if address not in self._exempt and missing.any():
                noun = "byte" if value.layout else "element"
                positions = np.unique(np.flatnonzero(missing) // value.array.itemsize)
                message = (
                    f"{what} has {noun}s that were never written: {_ranges_text(positions, noun)}"
                )
                yield Finding("unwritten", message, {"what": what, "ranges": _ranges(positions)})


def _ranges(positions: Array) -> list[tuple[int, int]]:
    """The first and last of each run."""
    breaks = np.flatnonzero(np.diff(positions) > 1)
    firsts, lasts = positions[np.r_[0, breaks + 1]], positions[np.r_[breaks, -1]]
    return list(zip(firsts.tolist(), lasts.tolist(), strict=True))


def _ranges_text(positions: Array, noun: str) -> str:
    ranges = _ranges(positions)
    shown = [
        str(first) if first == last else f"{first}-{last}" for first, last in ranges[:_RANGES_SHOWN]
    ]
    more = (
        f" and {counted(len(ranges) - _RANGES_SHOWN, 'more range')}"
        if len(ranges) > _RANGES_SHOWN
        else ""
    )
    return f"{', '.join(shown)}{more} ({counted(positions.size, noun)})"
