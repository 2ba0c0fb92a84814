"""Which values and blocks of a function may differ between the invocations of a workgroup."""

from collections.abc import Iterable

from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.analysis.flow import ControlFlow
from vkrun.spirv.analysis.pointers import CHAINS
from vkrun.spirv.generated_grammar import ATOMIC_OPS, BuiltIn, Decoration, Op, StorageClass
from vkrun.spirv.module import Instruction, names_of

_UNIFORM_BUILT_INS = BuiltIn.WorkgroupId, BuiltIn.NumWorkgroups, BuiltIn.SubgroupSize
_OWN_MEMORY = StorageClass.Function, StorageClass.Private
_DIVERGENT_OPS = {*ATOMIC_OPS, Op.FunctionCall} | {
    opcode for opcode, name in names_of(Op).items() if name.startswith("Group")
}


class Divergence:
    """The divergent ids and blocks of an entry point. Its callees are not looked into.

    A value is divergent if it follows from the invocation's position. So is all that happens in a
    block which only some invocations may reach.
    """

    def __init__(self, analysis: Analysis, function: int) -> None:
        self._module, self._users = analysis.module, analysis.usage(function).users
        self.flow = ControlFlow(self._module, function)
        self._labels = {x: label for label, block in self.flow.blocks.items() for x in block[-2:]}
        self.values: set[int] = set()
        self.blocks: set[int] = set()
        self._pending: list[int] = []
        self._add(
            each.result for each in self._module.definitions.values() if self._is_source(each)
        )
        while self._pending:
            for user in self._users.get(value := self._pending.pop(), ()):
                if user.opcode in (Op.BranchConditional, Op.Switch):
                    self._add_blocks(self._blocks_ruled_by(user))
                elif user.opcode != Op.Store or value != self._root_of(user.pointer):
                    self._add_effect_of(user)

    def _is_source(self, instruction: Instruction) -> bool:
        if instruction.opcode == Op.Variable and instruction.storage_class == StorageClass.Input:
            built_in = self._module.decoration(instruction.result, Decoration.BuiltIn)
            return built_in not in _UNIFORM_BUILT_INS
        if instruction.opcode == Op.Variable:  # A callee may write it.
            users = self._users.get(instruction.result, ())
            is_passed = any(user.opcode == Op.FunctionCall for user in users)
            return is_passed or instruction.storage_class == StorageClass.Private
        return instruction.opcode in _DIVERGENT_OPS

    def _add(self, values: Iterable[int]) -> None:
        fresh = set(values) - self.values
        self.values |= fresh
        self._pending += fresh

    def _add_effect_of(self, instruction: Instruction) -> None:
        """Mark an instruction's result, or the variable of the invocation's own that it writes."""
        if instruction.result:
            self._add([instruction.result])
        elif instruction.opcode == Op.Store:
            root = self._root_of(instruction.pointer)
            self._add([root] * (self._module.storage_class(root) in _OWN_MEMORY))

    def _root_of(self, pointer: int) -> int:
        source = self._module.define(pointer)
        return self._root_of(source.base) if source.opcode in CHAINS else pointer

    def _add_blocks(self, labels: set[int]) -> None:
        """Mark blocks with all that they do. Their labels mark the phis that merge them."""
        for label in labels - self.blocks:
            self.blocks.add(label)
            self._add([label])
            for each in self.flow.blocks[label]:
                self._add_effect_of(each)

    def _blocks_ruled_by(self, branch: Instruction) -> set[int]:
        """Return the arms of a selection, or the whole loop that a branch may leave."""
        label = self._labels.get(branch, 0)
        for each in self.flow.blocks[label][-3:] if label else ():
            if each.opcode == Op.SelectionMerge:
                arms = self.flow.reached(label, each.merge_block) - {label}
                rejoins = all(self.flow.successors[arm] for arm in arms)  # No break, and no return.
                return arms if rejoins else set(self.flow.blocks)
        loops = (blocks for _, blocks in self.flow.loops().values() if label in blocks)
        return min(loops, key=len, default=set(self.flow.blocks) if label else set())
