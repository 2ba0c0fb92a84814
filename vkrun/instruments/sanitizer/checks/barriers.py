"""Barriers that only a part of a workgroup reaches."""

from collections.abc import Iterator

import numpy as np

from vkrun.instruments.findings import Finding
from vkrun.instruments.sanitizer.check import Check, Inspection
from vkrun.instruments.sanitizer.code import CheckedCode
from vkrun.instruments.sanitizer.ordering import is_workgroup_barrier
from vkrun.spirv.analysis.accesses import Located, SourceLine
from vkrun.spirv.analysis.flow import ControlFlow
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.module import Instruction
from vkrun.spirv.words import Register, Word
from vkrun.values.dtypes import Array


class BarrierCheck(Check):
    """Each invocation has a weight, and the weights of a workgroup add up to 0.

    At a barrier it adds its weight, times a hash of the calls and the iterations that it is in, to
    that barrier's word. So the word ends at 0 if all of them came, and came together.
    """

    def __init__(self, code: CheckedCode) -> None:
        self._code = code
        self._sites: list[tuple[int, SourceLine]] = []
        self._callers: dict[int, Register] = {}  # The hash at the call, by the function called.
        self._iterations: dict[int, tuple[int, set[int], Register]] = {}  # By the loop's header.
        self._function = self._block = 0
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
                history = (history + count.value).scrambled()
        if instruction.opcode == Op.FunctionCall:
            self._callers[instruction.function].store((history + instruction.result).scrambled())
        else:
            self._sites.append((word := code.reserve_in_slab(1), place.source))
            share = code.kept("weight", self._weight) * (history * 2 + 1)
            code.log_atomically(Op.AtomicIAdd, code.slab + word, share)

    def _weight(self) -> Word:
        lane = self._code.lane
        return ((lane + 1) % self._code.invocations).scrambled() - lane.scrambled()

    def read_slabs(self, inspection: Inspection, slabs: Array, first: int) -> Iterator[Finding]:
        for word, source in self._sites:
            if (uneven := np.flatnonzero(slabs[:, word])).size:
                workgroup = inspection.workgroup_id(first + int(uneven[0]))
                yield inspection.finding(
                    "divergent_barrier",
                    source,
                    f"divergent barrier: the invocations of workgroup {workgroup} do not all "
                    "reach it together",
                    workgroup=workgroup,
                )
