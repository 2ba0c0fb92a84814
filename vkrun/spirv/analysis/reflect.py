"""From a module to its interface."""

import functools
from collections import defaultdict
from collections.abc import Iterator

from vkrun.base.errors import InputError, UnsupportedError, quoted
from vkrun.spirv.analysis import structure
from vkrun.spirv.analysis.constants import Constants, decode
from vkrun.spirv.analysis.layouts import Layout, Types, round_up
from vkrun.spirv.analysis.usage import MEASURE, READ, WRITE, Usage
from vkrun.spirv.generated_grammar import (
    ATOMIC_OPS,
    CAPABILITY_NAMES,
    EXECUTION_MODEL_NAMES,
    BuiltIn,
    Decoration,
    ExecutionMode,
    Op,
    StorageClass,
)
from vkrun.spirv.interface import (
    Binding,
    CooperativeMatrix,
    EntryPoint,
    Reflection,
    SpecConstant,
    Struct,
)
from vkrun.spirv.module import Instruction, Module, decode_string, malformed, parse, type_of

SPEC_CONSTANT_OPS = (Op.SpecConstant, Op.SpecConstantTrue, Op.SpecConstantFalse)
_RESOURCES = (StorageClass.StorageBuffer, StorageClass.Uniform, StorageClass.UniformConstant)
_GRID_BUILT_INS = (
    BuiltIn.GlobalInvocationId,
    BuiltIn.LocalInvocationId,
    BuiltIn.WorkgroupId,
    BuiltIn.NumWorkgroups,
)
_OPAQUE_KINDS = {
    Op.TypeSampler: "sampler",
    Op.TypeSampledImage: "combined_image_sampler",
    Op.TypeAccelerationStructureKHR: "acceleration_structure",
}
_FLOAT_ATOMICS = {
    Op.AtomicFAddEXT: "AtomicAdd",
    Op.AtomicFMinEXT: "AtomicMinMax",
    Op.AtomicFMaxEXT: "AtomicMinMax",
}
_BUFFER_DIMENSION, _USED_AS_STORAGE = 5, 2  # Operands of OpTypeImage.


def reflect(code: bytes) -> Reflection:
    return Reflector(parse(code)).reflection


class Reflector:
    """Checks a module's structure, and describes it."""

    def __init__(self, module: Module) -> None:
        structure.check(module)
        self.module = module
        self.constants = Constants(module)
        self.types = Types(module, self.constants)
        self.variables = [v for v in module.find(Op.Variable) if v[3] != StorageClass.Function]
        self._entries = list(module.find(Op.EntryPoint))
        self._modes = [*module.find(Op.ExecutionMode), *module.find(Op.ExecutionModeId)]
        self.size_constants = [
            i[1]
            for i in module.find(Op.Decorate)
            if i[2:] == (Decoration.BuiltIn, BuiltIn.WorkgroupSize)
            and module.define(i[1])[0] != Op.Variable
        ]

    @functools.cached_property
    def reflection(self) -> Reflection:
        module = self.module
        stages = [EXECUTION_MODEL_NAMES.get(entry[1], "unknown") for entry in self._entries]
        if not stages:
            raise malformed("it has no entry point; it may be truncated, or a library")
        if "GLCompute" not in stages:
            raise InputError(f"this is a {stages[0]} shader, not a compute kernel")
        entries = zip(self._entries, stages, strict=True)
        return Reflection(
            module.version,
            tuple(CAPABILITY_NAMES.get(i[1], f"#{i[1]}") for i in module.find(Op.Capability)),
            tuple(decode_string(i[1:])[0] for i in module.find(Op.Extension)),
            tuple(self._distinct_spec_constants()),
            tuple(self._entry_point(entry) for entry, stage in entries if stage == "GLCompute"),
        )

    def spec_constants(self) -> dict[int, SpecConstant]:
        """By the id of the instruction."""
        found = {}
        for target, instruction in self.module.definitions.items():
            if instruction[0] in SPEC_CONSTANT_OPS:
                spec_id = self.module.decoration(target, Decoration.SpecId)
                if spec_id is not None:
                    scalar = self.types.scalar(instruction[1])
                    value = decode(self.constants.integer(target), scalar.name)
                    found[target] = SpecConstant(spec_id, self.module.name(target), scalar, value)
        return found

    def _distinct_spec_constants(self) -> list[SpecConstant]:
        """glslang declares one that sets the local size twice, once without its name."""
        unnamed_first = sorted(self.spec_constants().values(), key=lambda c: (c.id, bool(c.name)))
        return list({constant.id: constant for constant in unnamed_first}.values())

    def descriptor_type(self, variable: int) -> tuple[int, int | None]:
        """The type of one descriptor of a resource variable, and how many there are."""
        pointee = self.module.define(self.module.pointee(variable))
        if pointee[0] == Op.TypeArray:
            return pointee[2], self.constants.integer(pointee[3])
        if pointee[0] == Op.TypeRuntimeArray:
            return pointee[2], None
        return self.module.pointee(variable), 1

    def block_layout(self, variable: int) -> Layout:
        block = self.module.define(self.descriptor_type(variable)[0], Op.TypeStruct)
        return self.types.layout(block[1])

    def _entry_point(self, entry: Instruction) -> EntryPoint:
        function = entry[2]
        name, length = decode_string(entry[3:])
        usage = Usage(self.module, function)
        interface = set(entry[3 + length :])
        used = [v for v in self.variables if v[2] in usage.users]
        own = [
            variable
            for variable in self.variables
            if len(self._entries) == 1
            or variable[2] in usage.users
            or variable[2] in interface
            # MLIR's only trace of which kernel an unused argument belongs to.
            or (self.module.name(variable[2]) or "").startswith(f"{name}_arg_")
        ]
        pushed = [v[2] for v in used + own if v[3] == StorageClass.PushConstant]
        push = self.block_layout(pushed[0]).type if pushed else None
        assert push is None or isinstance(push, Struct)
        shared = [v for v in used if v[3] == StorageClass.Workgroup]
        blocks = (StorageClass.StorageBuffer, StorageClass.Uniform, StorageClass.PushConstant)
        features = {
            "scalarBlockLayout": any(
                not self.block_layout(v[2]).standard for v in own if v[3] in blocks
            ),
            "shaderZeroInitializeWorkgroupMemory": any(len(v) > 4 for v in shared),
        }
        return EntryPoint(
            name,
            function,
            self._local_size(function, name),
            tuple(self._bindings([v for v in own if v[3] in _RESOURCES], usage)),
            push,
            self._workgroup_bytes(shared),
            any(
                self.module.decoration(variable[2], Decoration.BuiltIn) in _GRID_BUILT_INS
                and usage.reads_past_x(variable[2], self.constants)
                for variable in used
            ),
            frozenset([*filter(features.get, features), *self._atomic_features(usage)]),
            tuple(dict.fromkeys(self._matrix_products(usage))),
        )

    def _atomic_features(self, usage: Usage) -> Iterator[str]:
        """One capability covers buffers and workgroup memory, but a device may have only one."""
        for atomic in usage.instructions():
            for position in usage.pointers_of(atomic) if atomic[0] in ATOMIC_OPS else ():
                pointer = self.module.define(
                    type_of(self.module.define(atomic[position])), Op.TypePointer
                )
                place = {StorageClass.Workgroup: "Shared", StorageClass.Image: ""}.get(
                    pointer[2], "Buffer"
                )
                kind = self.module.define(pointer[3])
                if place and kind[0] == Op.TypeFloat:
                    yield f"shader{place}Float{kind[2]}{_FLOAT_ATOMICS.get(atomic[0], 'Atomics')}"
                elif place and kind[0] == Op.TypeInt and kind[2] == 64:
                    yield f"shader{place}Int64Atomics"

    def _local_size(self, function: int, name: str) -> tuple[int, int, int]:
        size = self._built_in_size()  # It overrides any mode.
        for _, target, mode, *operands in self._modes:
            if target == function and not size:
                if mode == ExecutionMode.LocalSize:
                    size = operands
                elif mode == ExecutionMode.LocalSizeId:
                    size = [self.constants.integer(operand) for operand in operands]
        if len(size) != 3:
            raise malformed(f"the entry point {quoted(name)} has no local size")
        return size[0], size[1], size[2]

    def _built_in_size(self) -> list[int]:
        """Linked modules have one for each kernel, and then each kernel's own mode holds."""
        sizes = [self.constants.parts(constant) for constant in self.size_constants]
        if all(size and size == sizes[0] for size in sizes):
            return sizes[0] if sizes else []
        if any(self.module.define(c)[0] != Op.ConstantComposite for c in self.size_constants):
            raise UnsupportedError(
                "the module's WorkgroupSize is an expression, or is several that can be "
                "specialized: give it as one vector of constants"
            )
        return []

    def _bindings(self, variables: list[Instruction], usage: Usage) -> Iterator[Binding]:
        slots = defaultdict(list)
        for variable in variables:
            binding = self.module.decoration(variable[2], Decoration.Binding)
            if binding is not None:
                group = self.module.decoration(variable[2], Decoration.DescriptorSet) or 0
                slots[group, binding].append(self._binding(variable, group, binding, usage))
            elif variable[2] in usage.users:
                raise malformed(f"the resource %{variable[2]} has no Binding decoration")
        for _, views in sorted(slots.items()):
            yield views[0] if len(views) == 1 else _merged(views)

    def _binding(self, variable: Instruction, group: int, binding: int, usage: Usage) -> Binding:
        target = variable[2]
        descriptor, count = self.descriptor_type(target)
        names, block, scalars = [self.module.name(target)], None, frozenset[str]()
        if variable[3] == StorageClass.UniformConstant:
            kind = _opaque_kind(self.module.define(descriptor))
        else:
            legacy = self.module.has(descriptor, Decoration.BufferBlock)
            kind = "storage" if legacy or variable[3] == StorageClass.StorageBuffer else "uniform"
            layout = self.block_layout(target)
            assert isinstance(layout.type, Struct)
            block, scalars = layout.type, frozenset(scalar.name for scalar in layout.scalars)
            names += [block.members[0].name if len(block.members) == 1 else None, block.name]
        access = usage.access(target)
        written = bool(access & WRITE) and kind.startswith("storage")
        known_names = tuple(dict.fromkeys(filter(None, names)))
        return Binding(
            group,
            binding,
            known_names,
            kind,
            count,
            block,
            scalars,
            read=bool(access & READ),
            written=written,
            measured=bool(access & MEASURE),
            variables=(target,),
        )

    def _workgroup_bytes(self, variables: list[Instruction]) -> int:
        total = 0
        for variable in variables:
            pointee = self.module.pointee(variable[2])
            layout = self.types.layout(pointee)
            size = round_up(layout.type.size, layout.alignment)
            if self.module.has(pointee, Decoration.Block):  # Explicit layouts share their memory.
                total = max(total, size)
            else:
                total = round_up(total, layout.alignment) + size
        return total

    def _matrix_products(self, usage: Usage) -> Iterator[CooperativeMatrix]:
        for product in usage.instructions():
            if product[0] == Op.CooperativeMatrixMulAddKHR:
                kinds = [type_of(self.module.define(operand)) for operand in product[3:6]]
                a, b, c, result = (
                    self.module.define(kind, Op.TypeCooperativeMatrixKHR)
                    for kind in (*kinds, product[1])
                )
                m, n, k = map(self.constants.integer, (a[4], b[5], a[5]))
                names = [self.types.scalar(matrix[2]).name for matrix in (a, b, c, result)]
                signs = product[6] if len(product) > 6 else 0  # The types' own signs do not count.
                for index, name in enumerate(names):
                    if name[0] in "iu":
                        names[index] = "ui"[signs >> index & 1] + name[1:]
                yield CooperativeMatrix(m, n, k, *names)


def _opaque_kind(descriptor: Instruction) -> str:
    if descriptor[0] != Op.TypeImage:
        return _OPAQUE_KINDS.get(descriptor[0], "opaque")
    stored = descriptor[7] == _USED_AS_STORAGE
    if descriptor[3] == _BUFFER_DIMENSION:
        return "storage_texel_buffer" if stored else "uniform_texel_buffer"
    return "storage_image" if stored else "sampled_image"


def _merged(views: list[Binding]) -> Binding:
    """Several variables may show one buffer as different types."""
    used = [view for view in views if view.read or view.written or view.measured] or views
    if len({view.kind for view in used}) > 1 and any(view.block for view in used):
        raise malformed(f"set {used[0].set} binding {used[0].binding} has two descriptor types")
    return max(used, key=lambda view: (view.min_size, view.measured, -view.stride))._replace(
        names=tuple(dict.fromkeys(name for view in used for name in view.names)),
        scalars=frozenset().union(*(view.scalars for view in used)),
        read=any(view.read for view in used),
        written=any(view.written for view in used),
        measured=any(view.measured for view in used),
        variables=tuple(view.variables[0] for view in used),
    )
