"""A kernel's variables (buffers, push constants, built-ins), and the `gpu.module` around it."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from xdsl.dialects.builtin import StringAttr, SymbolRefAttr
from xdsl.ir import Attribute, Block, Operation, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.core.builder import Builder, type_of
from vkrun.compilers.mlir.codegen.core.spec import BufferUses, KernelSpec
from vkrun.executable.sizes import Size
from vkrun.executable.steps import push_format

_EXTENSIONS = [
    *("SPV_KHR_storage_buffer_storage_class", "SPV_KHR_8bit_storage", "SPV_KHR_16bit_storage"),
    *("SPV_EXT_shader_atomic_float_add", "SPV_KHR_cooperative_matrix"),
]


@dataclass
class Declaration:
    """The variable of a buffer. It is declared last, once all its accesses are known."""

    placeholder: SSAValue  # The code uses this for the variable until then.
    words: bool  # Whether it holds plain integers, for atomics or for views.
    is_viewed: bool  # Whether its bytes are also seen as other types.
    # The lanes of one array element: those of the narrowest access, and None before the first.
    width: int | None
    # For each access to a whole vector, how to split it, should a later one need single elements.
    splits: list[Callable[[], None]] = field(default_factory=list)


@dataclass(eq=False)
class KernelBuffer:
    """An array that a kernel addresses: in a storage buffer, or in memory of its own."""

    name: str
    element: str
    count: int | None  # How many scalars it holds, or None if that is dynamic.
    storage_class: str
    layout: Declaration
    key: object  # The caller's own identifier for it.
    used: bool = False
    base: "KernelBuffer | None" = None  # The buffer of bytes that it shows as another type.
    parts: Sequence["KernelBuffer"] = ()  # The bindings that hold it, if one is too small.

    @property
    def holds_register_types(self) -> bool:
        """Whether elements lie in it as they do in registers, since nothing sees their bytes."""
        return self.storage_class != "StorageBuffer" and not self.layout.is_viewed

    def stored(self, builder: Builder) -> tuple[str, int]:
        """Return the scalar type in memory, and how many elements are packed into one."""
        register_type = builder.register_type(self.element)
        if register_type == ir.WIDE:  # `memory` addresses each word of a pair.
            return "i32", 1
        if self.holds_register_types:
            register_type = "i32" if register_type == "i1" else register_type
            if not self.layout.words:
                return register_type, 1
            return f"i{max(ir.bits_of(register_type), 32)}", 1
        bits = 8 * ir.dtype_of(self.element).itemsize
        if self.layout.words:
            return f"i{max(bits, 32)}", max(32 // bits, 1)
        if register_type == self.element != "i1":
            return register_type, 1
        integer = builder.register_type(f"i{bits}")
        return integer, ir.bits_of(integer) // bits

    def array_type(self, builder: Builder) -> str:
        """Return the type of the buffer's variable."""
        (stored, packed), width = self.stored(builder), self.layout.width or 1
        count = (self.count or 0) * (2 if builder.register_type(self.element) == ir.WIDE else 1)
        item, length = type_of(stored, width), -(-count // (packed * width))
        if self.storage_class != "StorageBuffer":
            return f"!spirv.array<{max(length, 1)} x {item}>"
        item += f", stride={width * ir.bits_of(stored) // 8}"
        array = f"!spirv.array<{length} x {item}>" if length else f"!spirv.rtarray<{item}>"
        return f"!spirv.struct<({array} [0]), Block>"


class PushedScalar(NamedTuple):
    """A scalar that the host works out for each dispatch."""

    name: str
    type: str
    source: Size
    value: SSAValue  # A placeholder, until it is known which ones the kernel uses.


class Interface:
    """The variables of one kernel."""

    def __init__(self, spec: KernelSpec, uses: BufferUses) -> None:
        self._spec, self._uses = spec, uses
        self.buffers: list[KernelBuffer] = []
        self.buffers_by_key: dict[object, KernelBuffer] = {}
        self.push_constants: list[PushedScalar] = []
        # The axes of the local size that are not constant, and "NAME.length" for such a variable.
        self.spec_constants: dict[str, Size] = {
            axis: x
            for axis, x in zip("xyz", spec.local_size, strict=False)
            if not isinstance(x, int)
        }
        self._names = {spec.name}
        self._built_ins: dict[str, Operation] = {}
        self._placeholders = Block()

    def buffer(
        self, key: object, name: str, element: str, count: int | None, storage_class: str
    ) -> KernelBuffer:
        """Add a buffer. Its key is the memref that it holds, or any object for scratch memory."""
        is_viewed = key in self._uses.viewed
        words = is_viewed or (key in self._uses.swapped and storage_class != "Function")
        layout = Declaration(self._placeholder("none"), words, is_viewed, 1 if words else None)
        self.buffers.append(
            KernelBuffer(self._unique(name), element, count, storage_class, layout, key)
        )
        self.buffers_by_key.setdefault(key, self.buffers[-1])
        return self.buffers[-1]

    def address(self, buffer: KernelBuffer, width: int) -> SSAValue:
        """Return a buffer's variable, for an access to so many adjacent elements."""
        (buffer.base or buffer).used = True
        buffer.layout.width = min(buffer.layout.width or width, width)
        return buffer.layout.placeholder

    def built_in(self, builder: Builder, name: str, type_: str) -> SSAValue:
        pointer = f"!spirv.ptr<{type_}, Input>"
        if name not in self._built_ins:
            self._built_ins[name] = _variable(self._unique(name), pointer, built_in=f'"{name}"')
        return _address_of(builder, ir.get(self._built_ins[name], "sym_name"), pointer)

    def push_constant(self, name: str, type_: str, source: Size) -> SSAValue:
        self.push_constants.append(PushedScalar(name, type_, source, self._placeholder(type_)))
        return self.push_constants[-1].value

    def _placeholder(self, type_: str) -> SSAValue:
        return self._placeholders.insert_arg(ir.attribute(type_), len(self._placeholders.args))

    def finish(self, builder: Builder, bound: Sequence[KernelBuffer]) -> Operation:
        """Declare the variables, and return the `gpu.module`. It binds `bound`, in that order."""
        for buffer in self.buffers:
            for split in buffer.layout.splits if buffer.layout.width == 1 else ():
                split()
        variables = list(self._built_ins.values())
        for binding, buffer in enumerate(bound):
            place = {"descriptor_set": "0 : i32", "binding": f"{binding} : i32"}
            variables += _declare(builder, buffer, **place)
        for buffer in self.buffers:
            if buffer.used and buffer.storage_class != "StorageBuffer":
                variables += _declare(builder, buffer)
        builder.emit("gpu.return")
        body = builder.block
        with builder.nested() as loads:
            variables += self._load_push_constants(builder)
        for block in (loads, body):
            builder.prologue.add_ops([block.detach_op(op) for op in list(block.ops)])
        size = [each if isinstance(each, int) else 1 for each in self._spec.local_size]
        attributes: dict[str, str | Attribute] = {
            "sym_name": StringAttr(self._spec.name),
            "function_type": "() -> ()",
            "gpu.kernel": "unit",
            "spirv.entry_point_abi": f"#spirv.entry_point_abi<workgroup_size = {size}>",
        }
        function = ir.create(
            "gpu.func", (), (), attributes, [builder.prologue], builder.op.location
        )
        contents = Block([*variables, function])
        # Past 1.3, MLIR lists an entry point's variables in a way that older versions forbid.
        version = "v1.6" if builder.requirements.has_matrices else "v1.3"
        capabilities = ", ".join(["Shader", *builder.target.capabilities])
        allowed = f"#spirv.vce<{version}, [{capabilities}], [{', '.join(_EXTENSIONS)}]>"
        attributes = {"spirv.target_env": f"#spirv.target_env<{allowed}, #spirv.resource_limits<>>"}
        return ir.create("gpu.module", (), (), attributes, [contents])

    def _load_push_constants(self, builder: Builder) -> list[Operation]:
        self.push_constants = [each for each in self.push_constants if each.value.first_use]
        if not self.push_constants:
            return []
        types = [each.type for each in self.push_constants]
        members = [
            f"{each} [{struct.calcsize(push_format(types[: n + 1])) - ir.bits_of(each) // 8}]"
            for n, each in enumerate(types)
        ]
        pointer = f"!spirv.ptr<!spirv.struct<({', '.join(members)}), Block>, PushConstant>"
        name = self._unique("push")
        for number, each in enumerate(self.push_constants):
            path = [_address_of(builder, name, pointer), member(builder, number)]
            field = builder.emit(
                "spirv.AccessChain", path, [f"!spirv.ptr<{each.type}, PushConstant>"]
            )
            each.value.replace_all_uses_with(builder.emit("spirv.Load", field, [each.type])[0])
        return [_variable(name, pointer)]

    def _unique(self, name: str) -> str:
        if name in self._names:
            return self._unique(f"{name}_{len(self._names)}")
        self._names.add(name)
        return name


def member(builder: Builder, number: int) -> SSAValue:
    """Return an index into a struct, which MLIR wants to be a SPIR-V constant already."""
    return builder.declare("spirv.Constant", "i32", value=f"{number} : i32")


def _declare(builder: Builder, buffer: KernelBuffer, **place: str) -> list[Operation]:
    """Give a buffer's accesses its variable. Return that if it is a global one."""
    array, placeholder = buffer.array_type(builder), buffer.layout.placeholder
    if buffer.storage_class == "Function":
        placeholder.replace_all_uses_with(builder.variable(array, buffer))
        return []
    pointer = f"!spirv.ptr<{array}, {buffer.storage_class}>"
    if buffer.used:
        placeholder.replace_all_uses_with(_address_of(builder, buffer.name, pointer))
    return [_variable(buffer.name, pointer, **place)]


def _address_of(builder: Builder, name: str, pointer: str) -> SSAValue:
    return builder.declare("spirv.mlir.addressof", pointer, variable=str(SymbolRefAttr(name)))


def _variable(name: str, pointer: str, **attributes: str) -> Operation:
    named: dict[str, str | Attribute] = {"sym_name": StringAttr(name), "type": pointer}
    return ir.create("spirv.GlobalVariable", attributes={**named, **attributes})
