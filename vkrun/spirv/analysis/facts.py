"""The facts about a module that reflection, proofs, passes and checks share."""

from vkrun.spirv.analysis import structure
from vkrun.spirv.analysis.constants import Constants, decode
from vkrun.spirv.analysis.layouts import Layout, Layouts
from vkrun.spirv.analysis.pointers import Pointers
from vkrun.spirv.analysis.usage import Usage
from vkrun.spirv.generated_grammar import BuiltIn, Decoration, Op
from vkrun.spirv.interface import SpecConstant
from vkrun.spirv.module import Module

_SPEC_CONSTANT_OPS = Op.SpecConstant, Op.SpecConstantTrue, Op.SpecConstantFalse


class Analysis:
    """A module whose structure has been checked. Each fact about it is worked out once."""

    def __init__(self, module: Module) -> None:
        structure.check(module)
        self.module = module
        self.constants = Constants(module)
        self.layouts = Layouts(module, self.constants)
        self.pointers = Pointers(module, self.constants)
        self._usages: dict[int, Usage] = {}
        # The constants that set the local size through the WorkgroupSize built-in.
        self.size_constants = [
            each.target
            for each in module.find(Op.Decorate)
            if (each.decoration, *each.parameters) == (Decoration.BuiltIn, BuiltIn.WorkgroupSize)
            and module.define(each.target).opcode != Op.Variable
        ]

    def usage(self, entry_function: int) -> Usage:
        if entry_function not in self._usages:
            self._usages[entry_function] = Usage(self.module, entry_function)
        return self._usages[entry_function]

    def spec_constants(self) -> dict[int, SpecConstant]:
        """Return every specialization constant, by the id of the instruction that declares it."""
        found = {}
        for target, instruction in self.module.definitions.items():
            if instruction.opcode in _SPEC_CONSTANT_OPS:
                spec_id = self.module.decoration(target, Decoration.SpecId)
                if spec_id is not None:
                    scalar = self.layouts.scalar(instruction.result_type)
                    value = decode(self.constants.integer(target), scalar.name)
                    found[target] = SpecConstant(spec_id, self.module.name(target), scalar, value)
        return found

    def distinct_spec_constants(self) -> list[SpecConstant]:
        """Return one constant for each SpecId. glslang declares a local size twice."""
        unnamed_first = sorted(self.spec_constants().values(), key=lambda c: (c.id, bool(c.name)))
        return list({constant.id: constant for constant in unnamed_first}.values())

    def descriptor_type(self, variable: int) -> tuple[int, int | None]:
        """Return the type of one descriptor of a resource variable, and how many there are."""
        pointee = self.module.define(self.module.pointee(variable))
        if pointee.opcode == Op.TypeArray:
            return pointee.element_type, self.constants.integer(pointee.length)
        if pointee.opcode == Op.TypeRuntimeArray:
            return pointee.element_type, None
        return pointee.result, 1

    def block_layout(self, variable: int) -> Layout:
        descriptor, _ = self.descriptor_type(variable)
        return self.layouts.layout(self.module.define(descriptor, Op.TypeStruct).result)
