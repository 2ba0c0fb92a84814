"""`gpu.warp_execute_on_lane_0`. Its operands and results pass through workgroup memory."""

import math
from collections.abc import Sequence
from typing import Any

from xdsl.ir import Operation, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen import memory
from vkrun.compilers.mlir.codegen.converter import Converter, pattern
from vkrun.compilers.mlir.codegen.core.vector import Vector, index, iota
from vkrun.compilers.mlir.codegen.subgroups import collectives, emulation, lockstep


class _Passage:
    """One value, which lane 0 has whole, and of which each lane has a part."""

    def __init__(self, c: Converter, op: Operation, whole: SSAValue, part: SSAValue) -> None:
        if ir.is_memref(whole):
            raise c.refusal("a memref cannot be chosen or carried at run time")
        self._c, self._whole, self._part = c, ir.shape_of(whole.type), ir.shape_of(part.type)
        size, lanes = math.prod(self._whole), ir.get(op, "warp_size")
        count, element = size * emulation.count_of(c, lanes), ir.element_of(whole.type)
        self._buffer = c.interface.buffer(part, "warp", element, count, "Workgroup")
        self._start = emulation.position(c) // lanes * size

    def _addresses(self, lane: Vector | None) -> Vector:
        """Return the addresses of a lane's part, or with None those of the whole."""
        shape, stride = self._part if lane else self._whole, 1
        addresses: Vector = self._start.broadcast(shape)
        for axis in reversed(range(len(shape))):
            along, sharers = iota(self._c, shape, axis), self._whole[axis] // shape[axis]
            if lane and sharers > 1:
                along, lane = along + lane % sharers * shape[axis], lane // sharers
            addresses, stride = addresses + along * stride, stride * self._whole[axis]
        return addresses

    def put(self, value: Vector, lane: Vector | None) -> None:
        self._c.indices.check_fit(value, "passed to other invocations")
        memory.write(self._c, self._buffer, self._addresses(lane), value, self._c.active)

    def get(self, lane: Vector | None) -> Vector:
        return memory.read(self._c, self._buffer, self._addresses(lane))


@pattern("gpu.warp_execute_on_lane_0")
def on_lane_0(c: Converter, op: Operation, lane: Vector, *operands: Any) -> Sequence[Vector]:
    body, lanes = ir.body_of(op), ir.get(op, "warp_size")
    *_, end = ir.children_of(op)
    collectives.require_lanes(c, index(c, lanes))
    inward = {
        number: _Passage(c, op, whole, part)
        for number, (whole, part) in enumerate(zip(body.args, op.operands[1:], strict=True))
        if whole.type != part.type
    }
    outward = [_Passage(c, op, *pair) for pair in zip(end.operands, op.results, strict=True)]
    for number, passage in inward.items():
        passage.put(operands[number], lane)
    if inward:
        c.barrier()

    def alone() -> None:
        given = [inward[n].get(None) if n in inward else x for n, x in enumerate(operands)]
        for passage, result in zip(outward, c.run(body, given), strict=True):
            passage.put(result, None)

    if any(map(c.needs_lockstep, body.ops)):
        lockstep.Lockstep(c).branch(lane.equals(0), alone)
    else:
        c.where(lane.equals(0), alone)
    if not (inward or outward):
        return []
    c.barrier()
    parts = c.where(None, lambda: [passage.get(lane) for passage in outward])
    c.barrier(orders_buffers=False)  # A loop may come back and write the results again.
    return parts
