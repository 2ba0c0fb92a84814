"""The dispatches of the launches that a user writes, with checks of the sizes that they state."""

from collections.abc import Container, Sequence

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch.builder import GraphBuilder
from vkrun.compilers.mlir.dispatch.graph import RegionDispatch
from vkrun.compilers.mlir.dispatch.regions import LaunchRegion, PrecompiledRegion
from vkrun.compilers.mlir.ir import launches
from vkrun.compilers.mlir.target import MOST_INVOCATIONS
from vkrun.executable.sizes import Size, apply, product

KernelNames = Container[tuple[str, str]]  # Each is the name of a module, and of a kernel in it.


def add_kernel(graph: GraphBuilder, kernel: Operation, argument_count: int) -> None:
    """Add the dispatch of a `gpu.func` that is run on its own, whose caller gives the grid."""
    arguments, cluster = ir.body_of(kernel).args[:argument_count], launches.declared_cluster(kernel)
    region = LaunchRegion(kernel, kernel, arguments, cluster, launches.DEFAULT_DYNAMIC_BYTES)
    graph.add(RegionDispatch(region, None, launches.local_size_of(kernel)))


def add_launch(graph: GraphBuilder, op: Operation, precompiled: KernelNames) -> None:
    """Add the dispatch of a `gpu.launch` or a `gpu.launch_func`."""
    grid, block, cluster, shared = (
        [graph.host.size(op, each) for each in values] for values in launches.sizes_of(op)
    )
    if not op.regions and tuple(ir.get(op, "kernel")) in precompiled:
        graph.add(RegionDispatch(PrecompiledRegion(op), grid, block))
        return
    kernel = launches.kernel_of(op)
    cluster = cluster or [*launches.declared_cluster(kernel)]
    _check_cluster(graph, op, grid, cluster)
    [dynamic_bytes] = shared or [0]
    graph.require(op, "cmpi.sge", dynamic_bytes, 0, "it asks for {0:,} bytes of workgroup memory")
    if op.regions:
        used = (x for inner in ir.body_of(op).ops for x in ir.free_values(inner))
        arguments = [each for each in used if not op.is_ancestor(each.owner)]
    else:
        arguments = launches.arguments_of(op)
    region = LaunchRegion(op, kernel, arguments, cluster, dynamic_bytes)
    graph.add(RegionDispatch(region, grid, _checked_workgroup_size(graph, op, kernel, block)))


def _checked_workgroup_size(
    graph: GraphBuilder, op: Operation, kernel: Operation, block: list[Size]
) -> Sequence[Size]:
    if all(isinstance(size, int) for size in block):
        return launches.launched_size(op, block)
    declared = launches.declared_size(kernel)
    for axis, size, stated in zip("xyz", block, declared or [0] * 3, strict=True):
        said = f"its workgroups have {{0:,}} invocations along {axis}"
        if declared:
            graph.require(op, "cmpi.eq", size, stated, said + ", and its kernel declares {1:,}")
        graph.require(op, "cmpi.sgt", size, 0, said)
    said = "its workgroups have {0:,} invocations; the limit is {1:,}"
    graph.require(op, "cmpi.sle", product(block), MOST_INVOCATIONS, said)
    return declared or block


def _check_cluster(
    graph: GraphBuilder, op: Operation, grid: list[Size], cluster: list[Size]
) -> None:
    for axis, groups, size in zip("xyz", grid, cluster, strict=True):
        if size != 1:
            graph.require(op, "cmpi.sgt", size, 0, f"a cluster has {{0:,}} blocks along {axis}")
            said = f"along {axis}, its grid is no whole number of clusters"
            graph.require(op, "cmpi.eq", apply("arith.remsi", groups, size), 0, said)
