"""Carrying each value of a loop in one phi.

MLIR gives it a second phi in the body, and stores it to a variable in each iteration for the code
after the loop. SwiftShader does not optimise those away, and each costs it two multiply-adds.
"""

from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.module import Instruction, make


def forward_loop_values(builder: ModuleBuilder) -> None:
    """Replace the needless phis and variables of a module that MLIR has just serialised."""
    results = _result_variables(builder)

    def forwarded(each: Instruction) -> Instruction:
        if each.opcode == Op.Phi and len(each.incoming) == 1:
            return make(Op.CopyObject, each.result_type, each.result, each.incoming[0][0])
        if each.opcode == Op.Load and each.pointer in results:
            return make(Op.CopyObject, each.result_type, each.result, results[each.pointer])
        return each

    builder.code = [
        forwarded(each)
        for each in builder.code
        if (each.pointer if each.opcode == Op.Store else each.result) not in results
    ]


def _result_variables(builder: ModuleBuilder) -> dict[int, int]:
    """Return the variables that a loop's header stores one of its phis to, each with that phi."""
    local = {each.result for each in builder.code if each.opcode == Op.Variable}
    found: dict[int, int] = {}
    phis, stored = set[int](), dict[int, int]()
    for each in builder.code:
        if each.opcode == Op.Label:
            phis, stored = set(), {}
        elif each.opcode == Op.Phi:
            phis.add(each.result)
        elif each.opcode == Op.Store and each.pointer in local and each.object in phis:
            stored[each.pointer] = each.object
        elif each.opcode == Op.LoopMerge:
            found |= stored
    return found
