"""Loops that the driver has cut short."""

from collections.abc import Iterator

from vkrun.devtools.sanitizer.check import Check, Finding, Inspection
from vkrun.runtime.loop_guard import LIMIT
from vkrun.runtime.loop_probe import loop_limit
from vkrun.spirv.generated_grammar import Op, StorageClass
from vkrun.spirv.module import Instruction
from vkrun.spirv.passes.instrument import Instrumenter


class LoopCheck(Check):
    """Each invocation counts its iterations, and the log keeps the largest count."""

    def at_start(self, code: Instrumenter) -> None:
        self._word = code.reserve(self, 1)
        self._counter = code.variable(StorageClass.Private, code.uint, code.constant(0))

    def at_instruction(self, code: Instrumenter, instruction: Instruction) -> None:
        if instruction.opcode == Op.LoopMerge:
            count = code.emit_uint(Op.Load, self._counter)
            code.add(Op.Store, self._counter, code.emit_uint(Op.IAdd, count, code.constant(1)))
        elif instruction.opcode == Op.Return and code.function == code.entry.function:
            count = code.emit_uint(Op.Load, self._counter)
            code.log_atomically(Op.AtomicUMax, code.constant(self._word), count)

    def read(self, inspection: Inspection) -> Iterator[Finding]:
        [(_, [iterations])] = inspection.records(self)
        if iterations >= LIMIT - 1 and loop_limit(inspection.engine):
            message = (
                f"the loops of {inspection.launch.program.title} reached {LIMIT:,} "
                f"iterations, where {inspection.engine.info.name} silently stops them: its result "
                "is wrong on this driver"
            )
            yield Finding("loop_limit", message, {"limit": LIMIT})
