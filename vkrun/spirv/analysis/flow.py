"""The control-flow graph of a function, and its loops."""

from collections.abc import Sequence

from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.module import Instruction, Module


class ControlFlow:
    """The graph of one function. Blocks go by their labels, and the first is the entry."""

    def __init__(self, module: Module, function: int) -> None:
        self.blocks: dict[int, list[Instruction]] = {}
        self.successors: dict[int, Sequence[int]] = {}
        label = 0
        for instruction in module.functions[function]:
            if instruction.opcode == Op.Label:
                self.blocks[label := instruction.result] = []
                self.successors[label] = ()
            elif label:
                self.blocks[label].append(instruction)
                self.successors[label] = self.successors[label] or _targets(module, instruction)

    def loops(self) -> dict[int, tuple[int, set[int]]]:
        """Return the merge block of each loop and the blocks inside it, by its header."""
        return {
            header: (each.merge_block, self.reached(header, each.merge_block))
            for header, block in self.blocks.items()
            for each in block
            if each.opcode == Op.LoopMerge
        }

    def reached(self, start: int, without: int) -> set[int]:
        """Return a block, and those that it leads to on paths that avoid another."""
        seen, pending = {start}, [start]
        while pending:
            fresh = set(self.successors[pending.pop()]) - seen - {without}
            pending += fresh
            seen |= fresh
        return seen


def _targets(module: Module, instruction: Instruction) -> Sequence[int]:
    if instruction.opcode == Op.Branch:
        return [instruction.target_label]
    if instruction.opcode == Op.BranchConditional:
        return instruction.true_label, instruction.false_label
    if instruction.opcode == Op.Switch:
        selector, default, *cases = instruction.operands
        literal_words = -(-module.type_of(selector).width // 32)
        return default, *cases[literal_words :: literal_words + 1]
    return ()
