"""Reading kernels and their launches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from xdsl.dialects.builtin import DictionaryAttr
from xdsl.ir import Operation, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.ir import memrefs

NAMES = "gpu.launch", "gpu.launch_func"
DEFAULT_DYNAMIC_BYTES = 16 << 10  # The dynamic workgroup memory of a kernel that is run on its own.
# The only ops of the gpu dialect that mean something outside a kernel.
_ON_THE_HOST = (
    *("gpu.launch", "gpu.launch_func", "gpu.alloc", "gpu.dealloc", "gpu.memcpy", "gpu.memset"),
    *("gpu.wait", "gpu.host_register", "gpu.host_unregister", "gpu.printf"),
)


def declared_size(function: Operation) -> list[int] | None:
    """Return the workgroup size in a `gpu.func`'s attributes."""
    given: list[int] | None = _in_abi(function, "workgroup_size")
    given = given or ir.get(function, "known_block_size")
    return given and [*given, 1, 1][:3]


def declared_cluster(kernel: Operation) -> list[int]:
    size: list[int] = ir.get(kernel, "known_cluster_size", [1, 1, 1])
    return size


class LaunchSizes(NamedTuple):
    """The operands of a `gpu.launch` or a `gpu.launch_func`. The last two may be empty."""

    grid: list[SSAValue]
    block: list[SSAValue]
    cluster: list[SSAValue]
    dynamic_bytes: list[SSAValue]


def sizes_of(launch: Operation) -> LaunchSizes:
    groups = ir.segments(launch, launch.operands)
    grid, block, cluster = ([x for each in groups[n : n + 3] for x in each] for n in (1, 4, 7))
    return LaunchSizes(grid, block, cluster, groups[10])


def kernel_of(launch: Operation) -> Operation:
    """Return the op that has a launch's body: the launch itself, or its `gpu.func`."""
    kernel = launch if launch.regions else ir.lookup(launch, ir.get(launch, "kernel"))
    if ir.name_of(kernel) not in ("gpu.launch", "gpu.func"):
        raise ir.refusal(launch, "its kernel has been lowered for another target than Vulkan")
    return kernel


def ids_of(launch: Operation) -> list[Operation]:
    """Return new ops that give the first arguments of a `gpu.launch`'s body."""
    names = ["block_id", "thread_id", "grid_dim", "block_dim"]
    names += ["cluster_id", "cluster_dim_blocks"] * bool(sizes_of(launch).cluster)
    return [
        ir.create(
            f"gpu.{name}", (), ["index"], {"dimension": f"#gpu<dim {axis}>"}, (), launch.location
        )
        for name in names
        for axis in "xyz"
    ]


def arguments_of(launch: Operation) -> list[SSAValue]:
    return ir.segments(launch, launch.operands)[11]


def launched_size(launch: Operation, found: Sequence[object]) -> list[int]:
    size = [each for each in found if isinstance(each, int) and each > 0]
    if len(size) < 3:
        raise ir.refusal(launch, "the workgroup size must be positive")
    declared = (
        None if launch.regions else declared_size(ir.lookup(launch, ir.get(launch, "kernel")))
    )
    if declared not in (None, size):
        raise ir.refusal(
            launch, f"it has the workgroup size {size}, and its kernel declares {declared}"
        )
    return size


def _in_abi(function: Operation, key: str) -> Any:
    abi = ir.attribute(f"{{{ir.get(function, 'spirv.entry_point_abi', '')}}}")
    assert isinstance(abi, DictionaryAttr)
    return ir.plain(abi.data.get(key))


def declared_subgroup_size(function: Operation) -> int | None:
    size: int | None = _in_abi(function, "subgroup_size")
    return size


def local_size_of(kernel: Operation) -> Sequence[int]:
    """Return the workgroup size of a `gpu.func` that is run on its own."""
    size: list[int] | None = declared_size(kernel) or ir.get(kernel, "gpu.known_block_size")
    if size:
        return size
    module = kernel.get_toplevel_object()
    launched = {
        tuple(map(ir.constant_of, sizes_of(op).block))
        for op in ir.find(module, "gpu.launch_func")
        if ir.get(op, "kernel")[-1] == ir.get(kernel, "sym_name")
        and ir.lookup(op, ir.get(op, "kernel")) is kernel
    }
    if len(launched) != 1 or not all(each and each > 0 for each in min(launched)):
        example = "attributes {known_block_size = array<i32: 64, 1, 1>}"
        raise ir.refusal(kernel, f"it needs a workgroup size, such as `{example}`")
    return min(launched)


def refuse_ids_outside_launches(function: Operation) -> None:
    """Refuse ids and barriers outside a launch, where vkrun chooses the invocations."""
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
    return f", and the mapping of {ir.name_of(op)} gives no ids: use its counters" if op else ""


def _refuse_local_memory(launch: Operation) -> None:
    """Refuse local memory from outside a launch. One buffer would stand for every workgroup's."""
    for value in filter(ir.is_memref, ir.free_values(launch)):
        if memrefs.is_workgroup(value.type) or memrefs.is_private(value.type):
            reason = f"workgroup and private memory must be made inside it, and {value.type} is not"
            raise ir.refusal(launch, reason)
