"""Reflection: finding a module's entry points, bindings and constants."""

from collections import defaultdict
from collections.abc import Iterator

from vkrun.base.errors import InputError, UnsupportedError, quoted
from vkrun.base.integers import round_up
from vkrun.spirv.analysis import addresses, images
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.analysis.usage import MEASURE, READ, WRITE, Usage
from vkrun.spirv.analysis.wrappers import without_wrappers
from vkrun.spirv.generated_grammar import (
    ATOMIC_OPS,
    BuiltIn,
    Capability,
    CooperativeMatrixOperands,
    Decoration,
    Dim,
    ExecutionMode,
    ExecutionModel,
    Op,
    Scope,
    StorageClass,
)
from vkrun.spirv.interface import (
    Binding,
    CooperativeMatrix,
    EntryPoint,
    ImageType,
    Reflection,
    Struct,
)
from vkrun.spirv.module import Instruction, malformed, names_of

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
_SIGNED_MATRICES = [
    getattr(CooperativeMatrixOperands, f"Matrix{name}SignedComponentsKHR")
    for name in ("A", "B", "C", "Result")
]
_ATOMIC_PLACES = {StorageClass.Workgroup: "Shared", StorageClass.Image: "Image"}


def reflect(analysis: Analysis) -> Reflection:
    module = analysis.module
    entries = list(module.find(Op.EntryPoint))
    stages = [names_of(ExecutionModel).get(entry.execution_model, "unknown") for entry in entries]
    if not stages:
        raise malformed("it has no entry point; it may be truncated, or a library")
    if "GLCompute" not in stages:
        raise InputError(f"this is a {stages[0]} shader, not a compute kernel")
    capabilities = (each.capability for each in module.find(Op.Capability))
    reflector = _Reflector(analysis, has_one_entry=len(entries) == 1)
    return Reflection(
        module.version,
        tuple(names_of(Capability).get(number, f"#{number}") for number in capabilities),
        tuple(each.name for each in module.find(Op.Extension)),
        tuple(analysis.distinct_spec_constants()),
        tuple(
            reflector.entry_point(entry)
            for entry, stage in zip(entries, stages, strict=True)
            if stage == "GLCompute"
        ),
    )


class _Reflector:
    """Describes the entry points of one module."""

    def __init__(self, analysis: Analysis, has_one_entry: bool) -> None:
        self._analysis = analysis
        self._module = analysis.module
        self._constants = analysis.constants
        self._has_one_entry = has_one_entry
        variables = self._module.find(Op.Variable)
        self._globals = [v for v in variables if v.storage_class != StorageClass.Function]
        self._modes = [*self._module.find(Op.ExecutionMode), *self._module.find(Op.ExecutionModeId)]

    def entry_point(self, entry: Instruction) -> EntryPoint:
        function, name, interface = entry.entry_point, entry.name, set(entry.interface)
        usage = self._analysis.usage(function)
        used = [v for v in self._globals if v.result in usage.users]
        own = [
            variable
            for variable in self._globals
            if self._has_one_entry
            or variable.result in usage.users
            or variable.result in interface
            # In MLIR's modules, only its name says which kernel an unused argument belongs to.
            or (self._module.name(variable.result) or "").startswith(f"{name}_arg_")
        ]
        pushed = [v.result for v in used + own if v.storage_class == StorageClass.PushConstant]
        push = self._analysis.block_layout(pushed[0]).type if pushed else None
        assert push is None or isinstance(push, Struct)
        push = without_wrappers(push) if push else None
        shared = [v for v in used if v.storage_class == StorageClass.Workgroup]
        blocks = (StorageClass.StorageBuffer, StorageClass.Uniform, StorageClass.PushConstant)
        features = {
            "scalarBlockLayout": any(
                not self._analysis.block_layout(v.result).standard
                for v in own
                if v.storage_class in blocks
            ),
            "shaderZeroInitializeWorkgroupMemory": any(v.initializer for v in shared),
        }
        return EntryPoint(
            name,
            function,
            self._local_size(function, name),
            tuple(self._bindings([v for v in own if v.storage_class in _RESOURCES], usage)),
            push,
            self._workgroup_bytes(shared),
            any(
                self._module.decoration(variable.result, Decoration.BuiltIn) in _GRID_BUILT_INS
                and usage.reads_past_x(variable.result, self._constants)
                for variable in used
            ),
            frozenset([*filter(features.get, features), *self._features_of_code(usage)]),
            tuple(dict.fromkeys(self._matrix_products(usage))),
            tuple(addresses.pointers_in(self._analysis, pushed[0], usage)) if pushed else (),
        )

    def _features_of_code(self, usage: Usage) -> Iterator[str]:
        """Yield the features that instructions need, beyond those of their capabilities."""
        yield from self._atomic_features(usage)
        for each in usage.instructions():
            if each.opcode == Op.ReadClockKHR:
                is_local = self._constants.integer(each.scope) == Scope.Subgroup
                yield "shaderSubgroupClock" if is_local else "shaderDeviceClock"

    def _atomic_features(self, usage: Usage) -> Iterator[str]:
        """Yield the features of its atomics, which differ for buffers and workgroup memory."""
        for atomic in usage.instructions():
            if atomic.opcode in ATOMIC_OPS:
                place = _ATOMIC_PLACES.get(self._module.storage_class(atomic.pointer), "Buffer")
                kind = self._module.define(self._module.pointee(atomic.pointer))
                if kind.opcode == Op.TypeFloat:
                    operation = _FLOAT_ATOMICS.get(atomic.opcode, "Atomics")
                    yield f"shader{place}Float{kind.width}{operation}"
                elif kind.opcode == Op.TypeInt and kind.width == 64:
                    yield f"shader{place}Int64Atomics"

    def _local_size(self, function: int, name: str) -> tuple[int, int, int]:
        size = self._built_in_size()  # The built-in overrides any execution mode.
        for each in self._modes:
            if each.entry_point == function and not size:
                if each.mode == ExecutionMode.LocalSize:
                    size = list(each.parameters)
                elif each.mode == ExecutionMode.LocalSizeId:
                    size = [self._constants.integer(operand) for operand in each.parameters]
        if len(size) != 3:
            raise malformed(f"the entry point {quoted(name)} has no local size")
        return size[0], size[1], size[2]

    def _built_in_size(self) -> list[int]:
        """Return the WorkgroupSize built-in, or [] if there is none or each kernel has its own."""
        constants = self._analysis.size_constants
        sizes = [self._constants.parts(constant) for constant in constants]
        if all(size and size == sizes[0] for size in sizes):
            return sizes[0] if sizes else []
        if any(self._module.define(c).opcode != Op.ConstantComposite for c in constants):
            raise UnsupportedError(
                "the module's WorkgroupSize is an expression, or is several that can be "
                "specialized: give it as one vector of constants"
            )
        return []

    def _bindings(self, variables: list[Instruction], usage: Usage) -> Iterator[Binding]:
        slots = defaultdict(list)
        for variable in variables:
            binding = self._module.decoration(variable.result, Decoration.Binding)
            if binding is not None:
                group = self._module.decoration(variable.result, Decoration.DescriptorSet) or 0
                slots[group, binding].append(self._binding(variable, group, binding, usage))
            elif variable.result in usage.users:
                raise malformed(f"the resource %{variable.result} has no Binding decoration")
        for _, views in sorted(slots.items()):
            yield views[0] if len(views) == 1 else _merged(views)

    def _binding(self, variable: Instruction, group: int, binding: int, usage: Usage) -> Binding:
        target = variable.result
        descriptor, count = self._analysis.descriptor_type(target)
        names, block, scalars = [self._module.name(target)], None, frozenset[str]()
        image = None
        if variable.storage_class == StorageClass.UniformConstant:
            image = images.image_type(self._analysis, self._module.define(descriptor))
            kind = _opaque_kind(self._module.define(descriptor), image)
            scalars = frozenset([image.format.element] if image and image.format else [])
        else:
            legacy = self._module.has(descriptor, Decoration.BufferBlock)
            is_storage = legacy or variable.storage_class == StorageClass.StorageBuffer
            kind = "storage" if is_storage else "uniform"
            layout = self._analysis.block_layout(target)
            assert isinstance(layout.type, Struct)
            block = without_wrappers(layout.type)
            scalars = frozenset(scalar.name for scalar in layout.scalars)
            names += [block.members[0].name if len(block.members) == 1 else None, block.name]
        is_stored_image = image and kind.startswith("storage")
        access = images.storage_access(usage, target) if is_stored_image else usage.access(target)
        if image and not access and image.dimension in ("other", "multisampled"):
            image = image._replace(dimension="2D")  # Nothing looks at it, so any image will do.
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
            image=image,
        )

    def _workgroup_bytes(self, variables: list[Instruction]) -> int:
        total = 0
        for variable in variables:
            pointee = self._module.pointee(variable.result)
            layout = self._analysis.layouts.layout(pointee)
            size = round_up(layout.type.size, layout.alignment)
            if self._module.has(pointee, Decoration.Block):  # Explicit layouts share their memory.
                total = max(total, size)
            else:
                total = round_up(total, layout.alignment) + size
        return total

    def _matrix_products(self, usage: Usage) -> Iterator[CooperativeMatrix]:
        for product in usage.instructions():
            if product.opcode == Op.CooperativeMatrixMulAddKHR:
                a, b, c, result = (
                    self._module.type_of(value, Op.TypeCooperativeMatrixKHR)
                    for value in (product.a, product.b, product.c, product.result)
                )
                m, n, k = map(self._constants.integer, (a.rows, b.columns, a.columns))
                elements = (matrix.component_type for matrix in (a, b, c, result))
                names = [self._analysis.layouts.scalar(element).name for element in elements]
                # The instruction says which integers are signed, whatever their types say.
                signs = product.cooperative_matrix_operands or 0
                for index, name in enumerate(names):
                    if name[0] in "iu":
                        names[index] = ("i" if signs & _SIGNED_MATRICES[index] else "u") + name[1:]
                yield CooperativeMatrix(m, n, k, *names)


def _opaque_kind(descriptor: Instruction, image: ImageType | None) -> str:
    if descriptor.opcode == Op.TypeSampledImage and image and image.dimension == "buffer":
        return "uniform_texel_buffer"
    if descriptor.opcode != Op.TypeImage:
        return _OPAQUE_KINDS.get(descriptor.opcode, "opaque")
    stored = descriptor.sampled == images.USED_AS_STORAGE
    if descriptor.dim == Dim.Buffer:
        return "storage_texel_buffer" if stored else "uniform_texel_buffer"
    return "storage_image" if stored else "sampled_image"


def _merged(views: list[Binding]) -> Binding:
    """Return one binding for several variables that show one buffer as different types."""
    used = [view for view in views if view.is_used] or views
    if len({view.kind for view in used}) > 1 and any(view.block for view in used):
        raise malformed(f"set {used[0].set} binding {used[0].binding} has two descriptor types")
    if {view.kind for view in used} == {"sampler", "sampled_image"}:  # They may share a binding.
        used = [view._replace(kind="combined_image_sampler") for view in used]
        used.sort(key=lambda view: view.image is None)
    return max(used, key=lambda view: (view.min_size, view.measured, -view.stride))._replace(
        names=tuple(dict.fromkeys(name for view in used for name in view.names)),
        scalars=frozenset().union(*(view.scalars for view in used)),
        read=any(view.read for view in used),
        written=any(view.written for view in used),
        measured=any(view.measured for view in used),
        variables=tuple(view.variables[0] for view in used),
    )
