"""Making a kernel say whether the driver has cut its loops short.

Some versions of lavapipe allow an invocation 65,535 iterations for all its loops together. After
that every loop ends after one iteration, which a last loop of three iterations can notice.
"""

from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.interface import EntryPoint
from vkrun.spirv.module import Module
from vkrun.spirv.passes.instrument import Instrumenter
from vkrun.spirv.words import Word

# The words of the one buffer that is added. The count comes from there, so it cannot be unrolled.
_CULPRIT_WORD, _COUNT_WORD = 0, 1
COUNT = 3


def has_loops(analysis: Analysis, entry: EntryPoint) -> bool:
    reached = analysis.usage(entry.function).instructions()
    return any(instruction.opcode == Op.LoopMerge for instruction in reached)


def with_sentinel(analysis: Analysis, entry: EntryPoint, number: int) -> Module:
    """The entry point becomes a function that calls the old one, and stores `number` if cut."""
    code = Instrumenter(analysis, entry)
    old = analysis.module.define(entry.function)
    main, start, loop, after, following = (code.new_id() for _ in range(5))
    code.add(Op.Function, old.result_type, main, 0, old.function_type)
    code.add(Op.Label, start)
    code.emit(Op.FunctionCall, old.result_type, entry.function)
    count = code.read_log(_COUNT_WORD).id
    code.add(Op.Branch, loop)
    code.add(Op.Label, loop)
    done = code.emit_uint(Op.Phi, code.constant(0), start, following, loop)
    code.add(Op.IAdd, code.uint, following, done, code.constant(1))
    goes_on = code.emit_bool(Op.ULessThan, following, count)
    code.add(Op.LoopMerge, after, loop, 0)
    code.add(Op.BranchConditional, goes_on, loop, after)
    code.add(Op.Label, after)
    with code.only_if(Word(code, done) < COUNT - 1):
        code.write_log(_CULPRIT_WORD, number)
    code.add(Op.Return)
    code.add(Op.FunctionEnd)
    return code.finish_as(main)
