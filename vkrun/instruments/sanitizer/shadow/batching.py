"""Choosing which accesses wait in a queue for their check, and where that queue is drained.

The check of one access takes a CPU's driver fifty times as long to compile as the access itself.
So a long kernel only notes its accesses, and a loop checks them all with one copy of that code.
"""

import dataclasses
import functools
import graphlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from vkrun.instruments.sanitizer.checked_code import CheckedCode
from vkrun.spirv.analysis.accesses import Located
from vkrun.spirv.analysis.flow import ControlFlow
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.module import Instruction

_MAX_DIRECT_IN_KERNEL, _MAX_DIRECT_IN_LOOP = 12, 8  # So few checks are compiled quickly enough.
_USUAL_CAPACITY = 64  # A longer array slows LLVM 15 more than one more drain does.


class Pending(NamedTuple):
    """The most entries that the queue may hold, and a bit for each form that they may have."""

    entries: int = 0
    forms: int = 0

    def then(self, more: "Pending") -> "Pending":
        return Pending(self.entries + more.entries, self.forms | more.forms)

    def or_else(self, other: "Pending") -> "Pending":
        return Pending(max(self.entries, other.entries), self.forms | other.forms)


@dataclasses.dataclass
class _Summary:
    """What a call of one function does to the queue."""

    checks: int = 0  # With those of its callees, since drivers inline them all.
    orders: bool = False
    peak: int = 0
    left: Pending = dataclasses.field(default_factory=Pending)


class BatchPlan:
    """Says for each place whether its accesses are queued, and which forms to drain there.

    The queue is empty wherever the order of accesses changes, at the start of each iteration of a
    loop that fills it, and while accesses are checked directly.
    """

    def __init__(
        self,
        code: CheckedCode,
        entries_of: Callable[[Located], Pending],
        orders: Callable[[Instruction], bool],
        may_add_iterations: bool,
    ) -> None:
        """Plan a kernel. Unless `may_add_iterations`, nothing is queued inside its loops."""
        self._code, self._orders = code, orders
        places = (place for each in code.places.values() for place in each if place.accesses)
        self._added = {id(place.instruction): entries_of(place) for place in places}
        every = functools.reduce(Pending.or_else, self._added.values(), Pending())
        self._all_forms = Pending(0, every.forms)
        self._flows = {f: ControlFlow(code.module, f) for f in code.usage.functions}
        self._summaries: dict[int, _Summary] = {}
        for function in code.usage.functions:
            self._summaries[function] = self._summarise(code.module.functions[function])
        # By the `id` of an instruction: where its entries start, from its function's base.
        self.positions: dict[int, int] = {}
        # The forms to drain, with a bit for each, in front of an instruction.
        self.before: dict[int, int] = {}
        self.at_start: dict[int, int] = {}  # The same at either end of a block, by its label.
        self.at_exit: dict[int, int] = {}
        self._direct: set[int] = set()  # Functions and blocks.
        whole = self._summaries[code.entry.function]
        if whole.checks > _MAX_DIRECT_IN_KERNEL:
            for function in reversed(code.usage.functions):
                self._choose_direct(function, may_add_iterations)
            for function in code.usage.functions:
                if function not in self._direct:
                    self._plan(function)
        self.capacity, self.at_end = whole.peak, whole.left.forms

    def _summarise(self, instructions: list[Instruction]) -> _Summary:
        summary = _Summary()
        for each in instructions:
            if each.opcode == Op.FunctionCall:
                summary.checks += self._summaries[each.function].checks
                summary.orders |= self._summaries[each.function].orders
            summary.checks += self._added.get(id(each), Pending()).entries
            summary.orders |= self._orders(each)
        return summary

    def _loops(self, function: int) -> Iterator[tuple[int, set[int], _Summary]]:
        """Yield the header, the blocks and the summary of each loop that has checks."""
        flow = self._flows[function]
        for header, (_, blocks) in flow.loops().items():
            summary = self._summarise([x for label in blocks for x in flow.blocks[label]])
            if summary.checks:
                yield header, blocks, summary

    def _choose_direct(self, function: int, may_add_iterations: bool) -> None:
        flow = self._flows[function]
        if function in self._direct:
            self._direct.update(flow.blocks)
        elif not may_add_iterations:
            self._direct.update(x for _, blocks in flow.loops().values() for x in blocks)
        for _, blocks, summary in self._loops(function):
            has_calls = any(self._checked_calls(flow.blocks[label]) for label in blocks)
            if summary.checks <= _MAX_DIRECT_IN_LOOP and not has_calls:
                self._direct.update(blocks)
        for label in self._direct.intersection(flow.blocks):
            self._direct.update(self._checked_calls(flow.blocks[label]))

    def _checked_calls(self, block: list[Instruction]) -> list[int]:
        called = (each.function for each in block if each.opcode == Op.FunctionCall)
        return [x for x in called if self._summaries[x].checks or self._summaries[x].orders]

    def _plan(self, function: int) -> None:
        flow, summary = self._flows[function], self._summaries[function]
        loops, filling = flow.loops(), {header for header, _, _ in self._loops(function)}
        order = graphlib.TopologicalSorter[int](dict.fromkeys(flow.blocks, ()))
        for label, following in flow.successors.items():
            for each in following:
                if not (each in loops and label in loops[each][1]):
                    order.add(each, label)
        arriving = dict.fromkeys(flow.blocks, Pending())
        if function != self._code.entry.function:
            arriving[next(iter(flow.blocks))] = self._all_forms
        for label in order.static_order():
            pending = Pending() if label in filling else arriving[label]
            if label not in self._direct:
                pending = self._plan_block(flow.blocks[label], pending, summary)
                if self._direct.intersection(flow.successors[label]):
                    self.at_exit[label], pending = pending.forms, Pending()
            for each in flow.successors[label]:
                arriving[each] = arriving[each].or_else(pending)
            if not flow.successors[label]:
                summary.left = summary.left.or_else(pending)
        self.at_start |= {header: arriving[header].forms for header in filling}

    def _plan_block(self, block: list[Instruction], pending: Pending, summary: _Summary) -> Pending:
        for each in block:
            added, must_drain = self._added.get(id(each), Pending()), self._orders(each)
            peak = added.entries
            if each.opcode == Op.FunctionCall and self._checked_calls([each]):
                callee = self._summaries[each.function]
                added, peak, must_drain = callee.left, callee.peak, each.function in self._direct
            elif must_drain:
                added, peak = Pending(), 0  # An atomic that orders is checked directly.
            is_full = peak and pending.entries + peak > _USUAL_CAPACITY
            if pending.forms and (must_drain or is_full):
                self.before[id(each)], pending = pending.forms, Pending()
            if peak:
                self.positions[id(each)] = pending.entries
            summary.peak = max(summary.peak, pending.entries + peak)
            pending = pending.then(added)
        return pending
