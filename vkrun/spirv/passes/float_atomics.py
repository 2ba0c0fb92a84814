"""Atomic additions of f32 as loops of compare-and-swap, for devices that have no such addition.

Only integers can be swapped, so each variable gets an alias with u32s for f32s. A buffer and its
alias share their binding. Workgroup memory cannot be shared, so there the alias takes all accesses.
"""

from vkrun.base.errors import MissingFeatureError
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.analysis.pointers import PointerPath
from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import (
    Capability,
    Decoration,
    FunctionControl,
    LoopControl,
    MemorySemantics,
    Op,
    StorageClass,
)
from vkrun.spirv.module import Instruction, make

_EXTENSION = "SPV_EXT_shader_atomic_float_add"


def without_float_additions(analysis: Analysis) -> bytes:
    """Return the module with a loop for each atomic addition, or raise if it cannot have one."""
    return _CompareAndSwapRewriter(analysis).run()


class _CompareAndSwapRewriter(ModuleBuilder):
    """Declares the integer aliases, and a function for each addition."""

    def __init__(self, analysis: Analysis) -> None:
        super().__init__(analysis.module)
        self._analysis = analysis
        self._aliases: dict[int, int] = {}  # For types and for variables.
        self._functions: list[Instruction] = []

    def run(self) -> bytes:
        module = self.module
        additions = list(module.find(Op.AtomicFAddEXT))
        if any(module.define(each.result_type).width != 32 for each in additions):
            raise MissingFeatureError("it also adds floats of another width")
        for addition in additions:
            self._alias_of_variable(self._path(addition.pointer).variable)
        self.rewrite_code(self._rewritten)
        self.code += self._functions
        self.remove_capability(Capability.AtomicFloat32AddEXT)
        self.extensions = [each for each in self.extensions if each.name != _EXTENSION]
        return self.finish().to_bytes()

    def _path(self, pointer: int) -> PointerPath:
        path = self._analysis.pointers.trace(pointer)
        if path is None:
            raise MissingFeatureError("it adds through a pointer that is chosen at run time")
        return path

    def _alias_of_type(self, type_: int) -> int:
        if type_ not in self._aliases:
            old, alias = self.module.define(type_), type_
            if old.opcode == Op.TypeFloat and old.width == 32:
                alias = self.uint
            elif old.opcode == Op.TypeVector:
                alias = self.declare(
                    Op.TypeVector, self._alias_of_type(old.component_type), old.component_count
                )
            elif old.opcode == Op.TypeStruct:
                alias = self.declare(Op.TypeStruct, *map(self._alias_of_type, old.member_types))
                self._copy_decorations(type_, alias)
            elif old.opcode in (Op.TypeArray, Op.TypeRuntimeArray):
                _, *length = old.operands
                alias = self.declare(old.opcode, self._alias_of_type(old.element_type), *length)
                self._copy_decorations(type_, alias)
            elif old.opcode == Op.TypeMatrix:
                raise MissingFeatureError("it adds in memory that also holds matrices")
            self._aliases[type_] = alias
        return self._aliases[type_]

    def _alias_of_variable(self, variable: int) -> None:
        if variable in self._aliases:
            return
        module, storage = self.module, self.module.storage_class(variable)
        if storage == StorageClass.Workgroup and len(module.define(variable).operands) > 1:
            raise MissingFeatureError("it adds in workgroup memory that has an initializer")
        alias = self.variable(storage, self._alias_of_type(module.pointee(variable)))
        self._aliases[variable] = alias
        if storage != StorageClass.Workgroup:
            restriction = make(Op.Decorate, variable, Decoration.Restrict)
            self.annotations = [each for each in self.annotations if each != restriction]
            if not module.has(variable, Decoration.Aliased):
                self.decorate(variable, Decoration.Aliased)
            self._copy_decorations(variable, alias)
        self.share_entry_points(variable, alias)

    def _copy_decorations(self, old: int, new: int) -> None:
        for each in list(self.annotations):
            if each.opcode == Op.Decorate and each.target == old:
                self.annotations.append(each.replace(target=new))
            elif each.opcode == Op.MemberDecorate and each.structure_type == old:
                self.annotations.append(each.replace(structure_type=new))

    def _into_alias(self, pointer: int, indices: list[int]) -> int:
        pointee, path = self._alias_of_type(self.module.pointee(pointer)), self._path(pointer)
        type_ = self.declare(Op.TypePointer, self.module.storage_class(pointer), pointee)
        return self.chain(type_, path, indices, self._aliases[path.variable])

    def _rewritten(self, instruction: Instruction) -> Instruction:
        if instruction.opcode == Op.AtomicFAddEXT:
            path = self._path(instruction.pointer)
            arguments = [*(x.id for x in path.subscripts if x.value is None), instruction.value]
            function = self._add_function(instruction, path, arguments)
            return make(
                Op.FunctionCall, instruction.result_type, instruction.result, function, *arguments
            )
        for pointer in self._shared_pointers_in(instruction):
            return self._through_alias(instruction, pointer)
        return instruction

    def _shared_pointers_in(self, instruction: Instruction) -> list[int]:
        """Return the pointers by which it accesses workgroup memory that has an alias."""
        entry = next(self.module.find(Op.EntryPoint)).entry_point
        pointers = [each for each, _ in self._analysis.usage(entry).pointers_of(instruction)]
        return [
            each
            for each in pointers
            if self.module.storage_class(each) == StorageClass.Workgroup
            and self._path(each).variable in self._aliases
        ]

    def _through_alias(self, access: Instruction, pointer: int) -> Instruction:
        type_ = self.module.pointee(pointer)
        alias_type = self._alias_of_type(type_)
        access = access.replace_id(pointer, self._into_alias(pointer, self._path(pointer).indices))
        if alias_type == type_:
            return access
        is_plain = self.module.define(type_).opcode in (Op.TypeFloat, Op.TypeVector)
        if is_plain and access.opcode == Op.Store:
            return access.replace(object=self.emit(Op.Bitcast, alias_type, access.object))
        if is_plain and access.opcode == Op.Load:
            return make(
                Op.Bitcast, type_, access.result, self.emit(Op.Load, alias_type, *access.operands)
            )
        raise MissingFeatureError("it adds in workgroup memory that it also uses in other ways")

    def _add_function(self, addition: Instruction, path: PointerPath, arguments: list[int]) -> int:
        """Emit a function with the loop. In place, it would split a block that phis name."""
        outer, self.code, real = self.code, self._functions, addition.result_type
        types = [self.module.define(each).result_type for each in arguments]
        signature = self.declare(Op.TypeFunction, real, *types)
        function = self.emit(Op.Function, real, FunctionControl.None_, signature)
        *dynamic, value = (self.emit(Op.FunctionParameter, each) for each in types)
        start, loop, end, found = (self.new_id() for _ in range(4))
        self.add(Op.Label, start)
        indices = [dynamic.pop(0) if x.value is None else x.id for x in path.subscripts]
        place = self._into_alias(addition.pointer, indices)
        self.add(Op.Branch, loop)
        self.add(Op.Label, loop)
        expected = self.emit_uint(Op.Phi, self.constant(0), start, found, loop)
        old = self.emit(Op.Bitcast, real, expected)
        new = self.emit_uint(Op.Bitcast, self.emit(Op.FAdd, real, old, value))
        order = addition.memory, addition.semantics, self.constant(MemorySemantics.Relaxed)
        self.add(Op.AtomicCompareExchange, self.uint, found, place, *order, new, expected)
        has_lost = self.emit_bool(Op.INotEqual, found, expected)
        self.add(Op.LoopMerge, end, loop, LoopControl.None_)
        self.add(Op.BranchConditional, has_lost, loop, end)
        self.add(Op.Label, end)
        self.add(Op.ReturnValue, old)
        self.add(Op.FunctionEnd)
        self.code = outer
        return function
