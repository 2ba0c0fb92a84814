"""A rough count of the instructions that one invocation runs, to keep a GPU's submits short."""

import math
from collections import Counter
from typing import NamedTuple

from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.analysis.flow import ControlFlow
from vkrun.spirv.generated_grammar import Decoration, Op, StorageClass
from vkrun.spirv.module import Instruction

_COMPARISONS = Op.SLessThan, Op.ULessThan, Op.SLessThanEqual, Op.ULessThanEqual
_CASTS = Op.Bitcast, Op.SConvert, Op.UConvert


class _TripCount(NamedTuple):
    """How often a loop runs. Its end is a constant, or a push constant, or else unknown."""

    end: int | None = None
    push_offset: int | None = None
    step: int = 1

    def of(self, push: bytes) -> int | None:
        end, offset = self.end, self.push_offset
        if offset is not None:
            end = int.from_bytes(push[offset : offset + 4], "little", signed=True)
        return None if end is None else max(end // self.step, 1)


class InstructionCount:
    """The instructions of a module's one entry point, by the loops that stand around them.

    Both arms of every branch count, and every loop is taken to start at 0.
    """

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        [entry] = analysis.module.find(Op.EntryPoint)
        counts: dict[int, Counter[tuple[_TripCount, ...]]] = {}
        for function in analysis.usage(entry.entry_point).functions:  # Callees come first.
            counts[function] = self._count(function, counts)
        self._counts = counts[entry.entry_point]

    def instructions(self, push: bytes, unknown_trips: int) -> int:
        """Return the count. `unknown_trips` is the guess for loops whose ends are not known."""
        total = 0
        for loops, instructions in self._counts.items():
            trips = [loop.of(push) for loop in loops]
            guess = unknown_trips if None in trips else 1
            total += instructions * math.prod(filter(None, trips)) * guess
        return total

    def _count(
        self, function: int, of_callees: dict[int, Counter[tuple[_TripCount, ...]]]
    ) -> Counter[tuple[_TripCount, ...]]:
        flow = ControlFlow(self._analysis.module, function)
        counts = Counter[tuple[_TripCount, ...]]()
        loops = [(self._trips(flow, *loop), loop[1]) for loop in flow.loops().values()]
        for label, block in flow.blocks.items():
            around = tuple(trips for trips, inside in loops if label in inside)
            counts[around] += sum(each.opcode != Op.Line for each in block)
            for call in (each for each in block if each.opcode == Op.FunctionCall):
                counts.update({around + x: n for x, n in of_callees[call.function].items()})
        return counts

    def _trips(self, flow: ControlFlow, merge: int, inside: set[int]) -> _TripCount:
        """Recognise `for (i = 0; i < end; i += step)` by the first branch that leaves the loop."""
        module = self._analysis.module
        exits = (x for label in flow.blocks if label in inside for x in flow.blocks[label])
        branch = next(
            (x for x in exits if x.opcode == Op.BranchConditional and x.false_label == merge), None
        )
        if not branch or (test := module.define(branch.condition)).opcode not in _COMPARISONS:
            return _TripCount()
        end = module.define(test.operand_2)
        while end.opcode in _CASTS:
            end = module.define(*end.operands)
        constant = self._analysis.constants.bits(end.result)
        return _TripCount(
            constant, self._push_offset(end), self._step(module.define(test.operand_1))
        )

    def _push_offset(self, value: Instruction) -> int | None:
        module = self._analysis.module
        path = self._analysis.pointers.trace(value.pointer) if value.opcode == Op.Load else None
        if not path or module.storage_class(path.variable) != StorageClass.PushConstant:
            return None
        member, *deeper = path.subscripts
        offset = module.decoration(member.composite.result, Decoration.Offset, member.value)
        return None if deeper else offset

    def _step(self, counter: Instruction) -> int:
        incoming = counter.incoming if counter.opcode == Op.Phi else []
        sources = (self._analysis.module.define(value) for value, _ in incoming)
        sums = (each for each in sources if each.opcode == Op.IAdd)
        return max((self._analysis.constants.bits(x.operand_2) or 1 for x in sums), default=1)
