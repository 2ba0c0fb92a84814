"""Barriers that only a part of a workgroup reaches."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vkrun.instruments.findings import Finding
from vkrun.instruments.sanitizer.check import Check, CheckedDispatch, LogWords
from vkrun.instruments.sanitizer.checked_code import CheckedCode
from vkrun.instruments.sanitizer.ordering import is_workgroup_barrier
from vkrun.spirv.analysis.accesses import Located, SourceLine
from vkrun.spirv.analysis.flow import ControlFlow
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.module import Instruction
from vkrun.spirv.words import Register, Word


class _Barrier(NamedTuple):
    """The barriers of one source line."""

    source: SourceLine
    passes: Register  # The sum of a hash for each time that the invocation has passed one.
    sum_word: int  # In the slab.
    saved_word: int  # It keeps the verdict of the earlier batches.

    def first_divergent(self, dispatch: CheckedDispatch, log: LogWords) -> int:
        """Return 1 more than the first workgroup that has diverged here, or 0 if none has."""
        first, slabs = dispatch.slabs(log)
        uneven = np.flatnonzero(slabs[:, self.sum_word])
        return int(log[self.saved_word]) or (first + int(uneven[0]) + 1 if uneven.size else 0)


class BarrierCheck(Check):
    """Reports a barrier that the invocations of a workgroup do not all reach together.

    Each invocation has a weight, and the weights of a workgroup add up to 0. At a barrier it sums
    a hash of the calls and the iterations that it is in. At its end it adds that sum, times its
    weight, to the barrier's word. So the word ends at 0 if all of them came, and came together.
    """

    def __init__(self, code: CheckedCode) -> None:
        self._code = code
        self._barriers: dict[SourceLine, _Barrier] = {}
        self._callers: dict[int, Register] = {}  # The hash at the call, by the function called.
        self._iterations: dict[int, tuple[int, set[int], Register]] = {}  # By the loop's header.
        self._function = self._block = self._count = 0
        for function in code.usage.functions if code.invocations > 1 else ():
            flow = ControlFlow(code.module, function)
            waiting = {x for x, block in flow.blocks.items() if any(map(self._may_wait, block))}
            if waiting:
                self._callers[function] = Register(code)
                for header, (merge, blocks) in flow.loops().items():
                    if blocks & waiting:
                        self._iterations[header] = merge, blocks, Register(code)

    def _may_wait(self, instruction: Instruction) -> bool:
        if instruction.opcode == Op.FunctionCall:
            return instruction.function in self._callers
        return is_workgroup_barrier(self._code, instruction)

    def at_function(self, function: int) -> None:
        self._function = function
        for header, (_, _, count) in self._iterations.items():
            if self._code.module.define(header) in self._code.module.functions[function]:
                count.store(0)  # The last call may have returned from inside the loop.

    def at_block(self, label: int) -> None:
        self._block = label
        for header, (merge, _, count) in self._iterations.items():
            if label in (header, merge):
                count.store(count.value + 1 if label == header else 0)

    def before(self, place: Located) -> None:
        code, instruction = self._code, place.instruction
        if not (self._callers and self._may_wait(instruction)):
            return
        history = self._callers[self._function].value
        for _, blocks, count in self._iterations.values():
            if self._block in blocks:
                history = (history + count.value).hashed()
        if instruction.opcode == Op.FunctionCall:
            self._callers[instruction.function].store((history + instruction.result).hashed())
        else:
            if place.source not in self._barriers:
                words = code.reserve_in_slab(1), code.reserve(1)
                self._barriers[place.source] = _Barrier(place.source, Register(code), *words)
            passes, self._count = self._barriers[place.source].passes, self._count + 1
            passes.store(passes.value + ((history + code.word(self._count).hashed()).hashed() | 1))

    def at_end(self) -> None:
        code = self._code
        for each in self._barriers.values():
            share = code.computed_once("weight", self._weight) * each.passes.value
            code.log_atomically(Op.AtomicIAdd, code.slab + each.sum_word, share)

    def _weight(self) -> Word:
        lane = self._code.lane
        return ((lane + 1) % self._code.invocations).hashed() - lane.hashed()

    def end_batch(self, dispatch: CheckedDispatch, log: LogWords) -> None:
        for barrier in self._barriers.values():
            log[barrier.saved_word] = barrier.first_divergent(dispatch, log)

    def decode(self, dispatch: CheckedDispatch, log: LogWords) -> Iterator[Finding]:
        for barrier in self._barriers.values():
            if number := barrier.first_divergent(dispatch, log):
                workgroup = dispatch.workgroup_id(number - 1)
                yield dispatch.finding(
                    "divergent_barrier",
                    barrier.source,
                    f"divergent barrier: the invocations of workgroup {workgroup} do not all "
                    "reach it together",
                    workgroup=workgroup,
                )
