"""Tidying the loops and branches that MLIR has just serialised, which SwiftShader takes badly.

A model file may come to run there, so this is done for every target.
"""

import itertools

from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.module import Instruction, make


def forward_loop_values(builder: ModuleBuilder) -> None:
    """Carry each value of a loop in one phi.

    MLIR gives it a second phi in the body, and stores it to a variable in each iteration for the
    code after the loop. SwiftShader keeps those, and each costs it two multiply-adds.
    """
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


def drop_empty_arms(builder: ModuleBuilder) -> None:
    """Have each selection with an empty `else` branch straight to its end, which has no phis.

    SwiftShader searches a loop's blocks breadth first, and visits each once for every shortest path
    to it. So its time doubles with each selection that has two arms.
    """
    code, dropped = builder.code, set[int]()
    empty = {
        label.result: branch.target_label
        for label, branch in itertools.pairwise(code)
        if label.opcode == Op.Label and branch.opcode == Op.Branch
    }
    builder.code = code[:1]
    for before, each in itertools.pairwise(code):
        is_selection = before.opcode == Op.SelectionMerge and each.opcode == Op.BranchConditional
        if is_selection and empty.get(each.false_label) == before.merge_block:
            dropped.add(each.false_label)
            builder.code.append(each.replace(false_label=before.merge_block))
        elif not any(x.opcode == Op.Label and x.result in dropped for x in (before, each)):
            builder.code.append(each)
