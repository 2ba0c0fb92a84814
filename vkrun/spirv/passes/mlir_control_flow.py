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


def lengthen_arms(builder: ModuleBuilder) -> None:
    """Put two empty blocks in front of the first arm of each selection whose other is one block.

    SwiftShader searches a loop's blocks breadth first, and visits each once for every short path to
    it. So its time would double with each selection whose arms are about as long as each other.
    No arm that MLIR writes starts with a phi, which would name the old predecessor.
    """
    code, label, targets = builder.code, 0, dict[int, int]()
    for each in code:
        label = each.result if each.opcode == Op.Label else label
        if each.opcode == Op.Branch:
            targets[label] = each.target_label
    builder.code = code[:1]
    for before, each in itertools.pairwise(code):
        is_selection = before.opcode == Op.SelectionMerge and each.opcode == Op.BranchConditional
        if is_selection and targets.get(each.false_label) == before.merge_block:
            path = builder.new_id(), builder.new_id(), each.true_label
            builder.code.append(each.replace(true_label=path[0]))
            for label, following in itertools.pairwise(path):
                builder.add(Op.Label, label)
                builder.add(Op.Branch, following)
        else:
            builder.code.append(each)
