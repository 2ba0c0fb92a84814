"""Turning launches and kernels into plain functions, which host.c calls for each invocation."""

import itertools
from collections.abc import Sequence

from xdsl.dialects import builtin
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.host.definitions.functions import Definitions
from vkrun.compilers.mlir.ir import launches, memrefs
from vkrun.compilers.reference import collectives, warps

_SUBGROUP_COLLECTIVES = collectives.SUBGROUP_COLLECTIVES | warps.COLLECTIVES
_COLLECTIVES = _SUBGROUP_COLLECTIVES | collectives.WORKGROUP_COLLECTIVES
_IN_KERNELS = (
    collectives.IDS | collectives.SUBGROUP_IDS | collectives.MATRIX_ARITHMETIC | _COLLECTIVES
)
_DYNAMIC_ROOM = builtin.MemRefType(builtin.i8, [256 << 10])  # More than any GPU has.
_INDEX = builtin.IndexType()
_NO_OPERANDS = {"operandSegmentSizes": "array<i32: 0, 0>"}


class Launches:
    """Replaces the launches of one flat module."""

    def __init__(self, module: Operation, definitions: Definitions) -> None:
        self._top, self._definitions = ir.body_of(module), definitions
        self._numbers = itertools.count()
        self.added: list[Operation] = []  # The functions and globals that have been made.
        self.uses_subgroups = False

    def replace(self, launch: Operation) -> None:
        grid, block, cluster, dynamic = launches.sizes_of(launch)
        if launch.regions:
            inside = (value for op in ir.children_of(launch) for value in ir.free_values(op))
            kernel, given = (
                launch,
                [*dict.fromkeys(x for x in inside if not launch.is_ancestor(x.owner))],
            )
        else:
            kernel, given = (
                launches.kernel_of(launch),
                launches.arguments_of(launch),
            )
        cluster = cluster or [ir.index_before(launch, x) for x in launches.declared_cluster(kernel)]
        dynamic = dynamic or [ir.index_before(launch, 0)]
        self._launch(launch, kernel, given, [*grid, *block, *cluster, *dynamic])
        Rewriter.erase_op(launch, safe_erase=False)  # Nothing will be left that uses its token.

    def launcher(self, kernel: Operation, local_size: Sequence[int]) -> Operation:
        """Return a function that launches the kernel, given a grid and its arguments."""
        end = ir.create("func.return")
        body = Block([end], arg_types=[_INDEX] * 3 + [*ir.get(kernel, "function_type").inputs])
        numbers = *local_size, *launches.declared_cluster(kernel), launches.DEFAULT_DYNAMIC_BYTES
        sizes = [ir.index_before(end, size) for size in numbers]
        self._launch(end, kernel, body.args[3:], [*body.args[:3], *sizes])
        return self._function(body)

    def _launch(
        self, place: Operation, kernel: Operation, given: Sequence[SSAValue], sizes: list[SSAValue]
    ) -> None:
        """Replace a launch by a call that runs its invocations as coroutines.

        A coroutine takes no arguments, so each value reaches the kernel through a global. `sizes`
        has those of the grid, a workgroup, a cluster and the dynamic memory.
        """
        sizes = [
            x if x.type == _INDEX else ir.value_before(place, "arith.index_cast", [x], _INDEX)
            for x in sizes
        ]
        start = ir.create("func.return", location=kernel.location)
        body, received = Block([start]), []
        for value in (*given, *sizes[6:]):
            if ir.is_tensor(value):
                raise ir.refusal(place, "a kernel cannot hold a tensor")
            slot = self._global(builtin.MemRefType(value.type, []))
            ir.insert_before(place, ir.create("memref.store", [value, self._address(slot, place)]))
            received.append(
                ir.value_before(start, "memref.load", [self._address(slot, start)], value.type)
            )
        arguments, outside, (*cluster, dynamic_bytes) = received[:-4], {}, received[-4:]
        if ir.name_of(kernel) == "gpu.launch":
            ir.insert_before(start, *(ids := launches.ids_of(kernel)))
            outside = dict(zip(given, arguments, strict=True))
            arguments = [op.results[0] for op in ids]
        shared = ir.get(kernel, "workgroup_attributions", 0)
        own = ir.body_of(kernel).args[len(arguments) :]
        memory = [self._memory(x.type, n < shared, start) for n, x in enumerate(own)]
        _inline(kernel, [*arguments, *memory], start, outside)
        for op in ir.find(body, *collectives.CLUSTER_IDS):
            op.operands = [cluster["xyz".index(ir.get(op, "dimension"))]]
        if dynamic := ir.find(body, "gpu.dynamic_shared_memory"):
            room = self._global(_DYNAMIC_ROOM)
            for op in dynamic:
                op.operands = [self._address(room, op), dynamic_bytes]
        has_collectives = self._lower_kernel(body)
        name = {"value": f"@{ir.get(self._function(body), 'sym_name')}"}
        pointer = ir.value_before(place, "func.constant", (), "() -> ()", name)
        operands = [pointer, ir.index_before(place, has_collectives), *sizes[:6]]
        ir.insert_before(place, ir.create("func.call", operands, (), {"callee": "@vkrun_launch"}))

    def _lower_kernel(self, body: Block) -> bool:
        """Replace a kernel's gpu ops and local memory, and return whether it has any collective."""
        first = body.first_op
        assert first is not None
        for op in ir.find(body, "memref.alloc", "memref.alloca"):
            if op.operands:
                raise ir.refusal(op, "memory inside a kernel needs a static size")
            type_ = op.results[0].type
            Rewriter.replace_op(op, [], [self._memory(type_, memrefs.is_workgroup(type_), first)])
        for op in ir.find(body, "gpu.warp_execute_on_lane_0"):
            warps.replace_warp_region(op)
        for op in ir.find(body, "gpu.all_reduce"):
            if op.regions[0].blocks:
                combiner = self._function(op.regions[0].detach_block(0))
                op.attributes["vkrun.combiner"] = combiner.attributes["sym_name"]
        for loop in ir.find(
            body, "scf.for", "scf.while", "scf.parallel", "scf.forall", "linalg.generic"
        ):
            if ir.find(loop, *_SUBGROUP_COLLECTIVES):
                end = ir.body_of(loop, len(loop.regions) - 1).last_op
                ir.insert_before(end, ir.create("vkrun.reconverge"))
        sites = ir.find(body, *_COLLECTIVES)
        for site, op in enumerate(sites):
            op.attributes[collectives.SITE] = builtin.IntegerAttr(site, 64)
        self.uses_subgroups |= bool(
            ir.find(body, *collectives.SUBGROUP_IDS, *_SUBGROUP_COLLECTIVES)
        )
        for op in ir.find(body, *_IN_KERNELS):
            self._definitions.replace(op, _IN_KERNELS[ir.name_of(op)])
        return bool(sites)

    def _memory(self, type_: object, is_shared: bool, place: Operation) -> SSAValue:
        """Return a kernel's local memory.

        Workgroups run in turn, so one global can serve them all.
        """
        assert isinstance(type_, builtin.MemRefType)
        if is_shared:
            return self._address(self._global(type_), place)
        return ir.value_before(place, "memref.alloca", (), type_, _NO_OPERANDS)

    def _global(self, type_: builtin.MemRefType) -> Operation:
        attributes = {
            "type": type_,
            "sym_visibility": '"private"',
            "initial_value": "unit",
            "alignment": "64",
        }
        return self._add(ir.create("memref.global", attributes=attributes))  # type: ignore[arg-type]

    def _address(self, variable: Operation, place: Operation) -> SSAValue:
        name = {"name": f"@{ir.get(variable, 'sym_name')}"}
        return ir.value_before(place, "memref.get_global", (), ir.get(variable, "type"), name)

    def _function(self, body: Block) -> Operation:
        end = body.last_op
        assert end is not None
        type_ = builtin.FunctionType.from_lists(body.arg_types, end.operand_types)
        Rewriter.replace_op(end, ir.create("func.return", end.operands))
        function = ir.create("func.func", attributes={"function_type": type_})
        function.add_region(Region(body))
        return self._add(function)

    def _add(self, symbol: Operation) -> Operation:
        symbol.attributes["sym_name"] = builtin.StringAttr(f"vkrun_added{next(self._numbers)}")
        self._top.add_op(symbol)
        self.added.append(symbol)
        return symbol


def _inline(
    owner: Operation,
    arguments: Sequence[SSAValue],
    place: Operation,
    outside: dict[SSAValue, SSAValue],
    callers: Sequence[Operation] = (),
) -> Sequence[SSAValue]:
    """Copy a body in front of an op, with all that it calls, and give its results."""
    if owner in callers:
        raise ir.refusal(place, "a kernel cannot be recursive")
    source = ir.body_of(owner)
    values = outside | dict(zip(source.args, arguments, strict=True))
    copy = Block([op.clone(values) for op in source.ops])
    for call in ir.find(copy, "func.call"):
        callee = ir.lookup(owner, ir.get(call, "callee"))
        Rewriter.replace_op(call, [], _inline(callee, call.operands, call, {}, [*callers, owner]))
    end = copy.last_op
    assert end is not None
    results = list(end.operands)
    Rewriter.erase_op(end)
    Rewriter.inline_block(copy, InsertPoint.before(place))
    return results
