"""A kernel's variables (buffers, push constants, built-ins), and the `gpu.module` around it."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects.builtin import StringAttr, SymbolRefAttr
from xdsl.ir import Attribute, Block, Operation, SSAValue

from vkrun.base.intervals import Interval
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.core.builder import Builder, type_of
from vkrun.compilers.mlir.target import MOST_INVOCATIONS
from vkrun.executable.sizes import GRID, Size
from vkrun.executable.steps import push_format

RUN_TIME_LENGTH = (1 << 28) - 3  # `serialise.py` makes an array of this length a specialized one.
_EXTENSIONS = [
    *("SPV_KHR_storage_buffer_storage_class", "SPV_KHR_8bit_storage", "SPV_KHR_16bit_storage"),
    *("SPV_EXT_shader_atomic_float_add", "SPV_KHR_cooperative_matrix"),
]


class StaleKernelError(Exception):
    """The kernel must be generated again, and this attempt cannot even be finished."""


@dataclass
class Declaration:
    """How a buffer is declared. If an access narrows that, the kernel is generated again."""

    width: int | None = None  # The lanes of one array element; None until the first access.
    words: bool = False  # Atomics need it to hold plain integers.
    is_viewed: bool = False  # Whether its bytes are also seen as other types.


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

    @property
    def holds_carriers(self) -> bool:
        """Whether elements lie in it as they do in registers, since nothing sees their bytes."""
        return self.storage_class != "StorageBuffer" and not self.layout.is_viewed

    def stored(self, builder: Builder) -> tuple[str, int]:
        """The scalar type in memory, and how many elements are packed into one."""
        carrier = builder.carrier(self.element)
        if self.holds_carriers:
            carrier = "i32" if carrier == "i1" else carrier
            if not self.layout.words:
                return carrier, 1
            return f"i{max(ir.bits_of(carrier), 32)}", 1
        bits = 8 * ir.dtype_of(self.element).itemsize
        if self.layout.words:
            return f"i{max(bits, 32)}", max(32 // bits, 1)
        if carrier == self.element != "i1":
            return carrier, 1
        integer = builder.carrier(f"i{bits}")
        return integer, ir.bits_of(integer) // bits

    def pointer_type(self, builder: Builder) -> str:
        (stored, packed), width = self.stored(builder), self.layout.width or 1
        item, length = type_of(stored, width), -(-(self.count or 0) // (packed * width))
        if self.storage_class != "StorageBuffer":
            return f"!spirv.ptr<!spirv.array<{max(length, 1)} x {item}>, {self.storage_class}>"
        item += f", stride={width * ir.bits_of(stored) // 8}"
        array = f"!spirv.array<{length} x {item}>" if length else f"!spirv.rtarray<{item}>"
        return f"!spirv.ptr<!spirv.struct<({array} [0]), Block>, StorageBuffer>"


class PushConstant(NamedTuple):
    """A scalar that the host works out for each dispatch."""

    name: str
    type: str
    source: Size
    value: SSAValue  # A placeholder, until it is known which ones the kernel uses.


class Interface:
    """The variables of one kernel."""

    def __init__(
        self, name: str, local_size: Sequence[Size], earlier: "Interface | None" = None
    ) -> None:
        """`earlier` is the interface of the last attempt at the same kernel."""
        self.name = name
        self.local_size = local_size
        self.grid: Sequence[Size] = GRID
        self.cluster: Sequence[Size] = 1, 1, 1
        self.dynamic_bytes: Size = 0
        # The specialization constants: axes of the local size, and "words" of dynamic memory.
        self.run_time_sizes: dict[str, Size] = {
            axis: x for axis, x in zip("xyz", local_size, strict=False) if not isinstance(x, int)
        }
        self.subgroup_size: int | None = None  # The size that the kernel or the user states.
        self.emulated_lanes: int | None = earlier.emulated_lanes if earlier else None
        # The size that the driver must give its subgroups, in the place of its usual one.
        self.required_lanes: int | None = earlier.required_lanes if earlier else None
        self.widest_exchange: int = earlier.widest_exchange if earlier else 0  # In lanes.
        self.reconverges = False  # Whether lanes that part at a branch must meet again after it.
        self.orders_atomics: bool = earlier.orders_atomics if earlier else False
        self.messages: list[tuple[int, str]] = []  # Each print or assertion, and its text.
        self.notes: list[str] = []
        self.stale = False  # A layout changed after code that relies on it was emitted.
        # These are the capabilities that MLIR does not deduce by itself.
        self.capabilities: set[str] = earlier.capabilities if earlier else set()
        # Of the indices that loops and branches hand on: their bounds, and those that need 64 bits.
        self.carried_bounds: dict[object, Interval] = earlier.carried_bounds if earlier else {}
        self.wide_carried: set[object] = earlier.wide_carried if earlier else set()
        self.buffers: list[KernelBuffer] = []
        self.buffers_by_key: dict[object, KernelBuffer] = {}
        self.push_constants: list[PushConstant] = []
        self._layouts: dict[object, Declaration] = earlier._layouts if earlier else {}
        self._names = {name}
        self._built_ins: dict[str, Operation] = {}
        self._placeholders = Block()

    @property
    def most_invocations(self) -> int:
        sizes = [size for size in self.local_size if isinstance(size, int)]
        return math.prod(sizes) if len(sizes) == len(self.local_size) else MOST_INVOCATIONS

    @property
    def vulkan_memory_model(self) -> bool:
        return "VulkanMemoryModel" in self.capabilities

    def use_vulkan_memory_model(self) -> None:
        self.stale |= not self.vulkan_memory_model
        self.capabilities.add("VulkanMemoryModel")

    def buffer(
        self, key: object, name: str, element: str, count: int | None, storage_class: str
    ) -> KernelBuffer:
        layout = self._layouts.setdefault(key, Declaration())
        self.buffers.append(
            KernelBuffer(self._unique(name), element, count, storage_class, layout, key)
        )
        self.buffers_by_key.setdefault(key, self.buffers[-1])
        return self.buffers[-1]

    def view_as_bytes(self, buffer: KernelBuffer) -> None:
        """From here on it is an array of words, which any type can be read from."""
        layout = buffer.layout
        self.stale |= layout.width is not None and not layout.is_viewed
        layout.width, layout.words, layout.is_viewed = 1, True, True

    def address(self, builder: Builder, buffer: KernelBuffer, width: int, words: bool) -> SSAValue:
        """The buffer's variable, in a layout that allows such an access."""
        buffer, layout = buffer.base or buffer, buffer.layout
        narrowed = min(layout.width or width, width), layout.words or words
        self.stale |= layout.width is not None and narrowed != (layout.width, layout.words)
        layout.width, layout.words = narrowed
        buffer.used = True
        if buffer.storage_class == "Function":
            storage = "#spirv.storage_class<Function>"
            pointer = buffer.pointer_type(builder)
            return builder.declare("spirv.Variable", pointer, buffer, storage_class=storage)
        return _address_of(builder, buffer.name, buffer.pointer_type(builder))

    def built_in(self, builder: Builder, name: str, type_: str) -> SSAValue:
        pointer = f"!spirv.ptr<{type_}, Input>"
        if name not in self._built_ins:
            self._built_ins[name] = _variable(self._unique(name), pointer, built_in=f'"{name}"')
        return _address_of(builder, ir.get(self._built_ins[name], "sym_name"), pointer)

    def push_constant(self, name: str, type_: str, source: Size) -> SSAValue:
        value = self._placeholders.insert_arg(ir.attribute(type_), len(self._placeholders.args))
        self.push_constants.append(PushConstant(name, type_, source, value))
        return value

    def finish(
        self, builder: Builder, module_name: str, bound: Sequence[KernelBuffer]
    ) -> Operation:
        """The `gpu.module`, with the storage buffers `bound` in that order."""
        variables = list(self._built_ins.values())
        for binding, buffer in enumerate(bound):
            place = {"descriptor_set": "0 : i32", "binding": f"{binding} : i32"}
            variables.append(_variable(buffer.name, buffer.pointer_type(builder), **place))
        for buffer in self.buffers:
            if buffer.used and buffer.storage_class == "Workgroup":
                variables.append(_variable(buffer.name, buffer.pointer_type(builder)))
        builder.emit("gpu.return")
        body = builder.block
        with builder.nested() as loads:
            variables += self._load_push_constants(builder)
        for block in (loads, body):
            builder.prologue.add_ops([block.detach_op(op) for op in list(block.ops)])
        size = [each if isinstance(each, int) else 1 for each in self.local_size]
        attributes: dict[str, str | Attribute] = {
            "sym_name": StringAttr(self.name),
            "function_type": "() -> ()",
            "gpu.kernel": "unit",
            "spirv.entry_point_abi": f"#spirv.entry_point_abi<workgroup_size = {size}>",
        }
        function = ir.create(
            "gpu.func", (), (), attributes, [builder.prologue], builder.op.location
        )
        contents = Block([*variables, function])
        # Past 1.3, MLIR lists an entry point's variables in a way that older versions forbid.
        version = "v1.6" if self.vulkan_memory_model else "v1.3"
        capabilities = ", ".join(["Shader", *builder.target.capabilities])
        allowed = f"#spirv.vce<{version}, [{capabilities}], [{', '.join(_EXTENSIONS)}]>"
        attributes = {
            "sym_name": StringAttr(module_name),
            "spirv.target_env": f"#spirv.target_env<{allowed}, #spirv.resource_limits<>>",
        }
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
    """An index into a struct, which MLIR wants to be a SPIR-V constant already."""
    return builder.declare("spirv.Constant", "i32", value=f"{number} : i32")


def _address_of(builder: Builder, name: str, pointer: str) -> SSAValue:
    return builder.declare("spirv.mlir.addressof", pointer, variable=str(SymbolRefAttr(name)))


def _variable(name: str, pointer: str, **attributes: str) -> Operation:
    named: dict[str, str | Attribute] = {"sym_name": StringAttr(name), "type": pointer}
    return ir.create("spirv.GlobalVariable", attributes={**named, **attributes})
