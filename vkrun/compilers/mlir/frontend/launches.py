"""Reading kernels and their launches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from xdsl.dialects.builtin import DictionaryAttr
from xdsl.ir import Operation, OpResult, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.frontend import memrefs

# The only ops of the gpu dialect that mean something outside a kernel.
_ON_THE_HOST = (
    *("gpu.launch", "gpu.launch_func", "gpu.alloc", "gpu.dealloc", "gpu.memcpy", "gpu.memset"),
    *("gpu.wait", "gpu.host_register", "gpu.host_unregister"),
)


def declared_size(function: Operation) -> list[int] | None:
    """The workgroup size in a `gpu.func`'s attributes."""
    given: list[int] | None = _in_abi(function, "workgroup_size")
    given = given or ir.get(function, "known_block_size")
    return given and [*given, 1, 1][:3]


def sizes_of(launch: Operation) -> tuple[list[SSAValue], list[SSAValue]]:
    """The grid and the workgroup size of a `gpu.launch` or a `gpu.launch_func`."""
    groups = ir.segments(launch, launch.operands)
    if groups[7]:
        raise ir.refusal(launch, "Vulkan has no clusters")
    return [each for [each] in groups[1:4]], [each for [each] in groups[4:7]]


def arguments_of(launch: Operation) -> list[SSAValue]:
    return ir.segments(launch, launch.operands)[11]


def launched_size(launch: Operation, found: Sequence[object]) -> list[int]:
    size = [each for each in found if isinstance(each, int) and each > 0]
    if len(size) < 3:
        raise ir.refusal(launch, "the workgroup size must be positive constants")
    declared = (
        None if launch.regions else declared_size(ir.lookup(launch, ir.get(launch, "kernel")))
    )
    if declared not in (None, size):
        raise ir.refusal(
            launch, f"it has the workgroup size {size}, and its kernel declares {declared}"
        )
    return size


class Launched(NamedTuple):
    """A kernel at one workgroup size, which SPIR-V fixes."""

    function: Operation
    local_size: tuple[int, ...]


def find_launches(module: Operation) -> dict[Launched, list[Operation]]:
    found: dict[Launched, list[Operation]] = {}
    for op in module.walk():
        if ir.name_of(op) == "gpu.launch_func":
            block = [_constant(size) for size in sizes_of(op)[1]]
            function = ir.lookup(op, ir.get(op, "kernel"))
            size = launched_size(op, block)
            found.setdefault(Launched(function, tuple(size)), []).append(op)
    return found


def _constant(value: SSAValue) -> object:
    return ir.get(value.op, "value") if isinstance(value, OpResult) else None


def _in_abi(function: Operation, key: str) -> Any:
    abi = ir.attribute(f"{{{ir.get(function, 'spirv.entry_point_abi', '')}}}")
    assert isinstance(abi, DictionaryAttr)
    return ir.plain(abi.data.get(key))


def declared_subgroup_size(function: Operation) -> int | None:
    size: int | None = _in_abi(function, "subgroup_size")
    return size


def local_size_of(kernel: Operation, module: Operation) -> Sequence[int]:
    """The workgroup size of a `gpu.func` that is run on its own."""
    if size := declared_size(kernel):
        return size
    launched = [each.local_size for each in find_launches(module) if each.function is kernel]
    if len(launched) != 1:
        example = "attributes {known_block_size = array<i32: 64, 1, 1>}"
        raise ir.refusal(kernel, f"it needs a workgroup size, such as `{example}`")
    return launched[0]


def refuse_ids_outside_launches(function: Operation) -> None:
    """Outside a launch vkrun chooses the invocations, so nothing may depend on its choice."""
    seen, waiting = {function}, [function] * (ir.name_of(function) == "func.func")
    while waiting:
        op = waiting.pop()
        name = ir.name_of(op)
        if name.startswith("gpu.") and name not in _ON_THE_HOST:
            raise ir.refusal(op, f"it is in no gpu.launch{_about_mappings(op)}")
        if name.startswith("gpu.launch"):
            _refuse_local_memory(op)
        elif name == "func.call" and (callee := ir.lookup(op, ir.get(op, "callee"))) not in seen:
            seen.add(callee)
            waiting.append(callee)
        else:
            waiting += [
                inner for region in op.regions for block in region.blocks for inner in block.ops
            ]


def _about_mappings(op: Operation | None) -> str:
    while op and ir.get(op, "mapping") is None:
        op = op.parent_op()
    return (
        f", and vkrun does not follow the mapping of {ir.name_of(op)}: lower it first" if op else ""
    )


def _refuse_local_memory(launch: Operation) -> None:
    """One buffer would stand for the memory of every workgroup or every invocation."""
    for value in filter(ir.is_memref, ir.free_values(launch)):
        if memrefs.is_workgroup(value.type) or memrefs.is_private(value.type):
            reason = f"workgroup and private memory must be made inside it, and {value.type} is not"
            raise ir.refusal(launch, reason)
