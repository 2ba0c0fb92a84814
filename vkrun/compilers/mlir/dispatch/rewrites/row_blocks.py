"""Running a chain of linalg ops on one block of rows after another.

Attention makes a score for each query and each key, takes a softmax, and sums the scores away
again. No op of that chain mixes two queries. So it can run for a block of queries at a time, and
the scores of the whole never exist. Any chain with a temporary that dwarfs its operands gains so.
"""

import math
from collections.abc import Container, Iterator

from xdsl.dialects import builtin
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.rewriter import Rewriter

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch import editing
from vkrun.compilers.mlir.dispatch.editing import Number
from vkrun.compilers.mlir.dispatch.linalg import nests
from vkrun.compilers.mlir.dispatch.linalg.nests import NestAccess
from vkrun.compilers.mlir.dispatch.rewrites.matching import MismatchError, require, require_can_wait
from vkrun.compilers.mlir.ir import assertions
from vkrun.compilers.mlir.target import CompileTarget

# A block's temporary should stay in a cache, and still have work for every core.
_BYTES_ON_A_CPU, _BYTES_ON_A_GPU = 2 << 20, 16 << 20
_FEWEST_ROWS, _DYNAMIC_ROWS = 32, 256
_DWARFS = 4  # By this factor.
_DONE = "vkrun.row_block"  # The attribute of a temporary whose dynamic size is that of one block.


def split(block: Block, target: CompileTarget, fused: Container[Operation]) -> None:
    """Put a loop around each such chain in a block. No two of its memrefs may overlap.

    The `fused` ops will store nothing between them, and are left alone.
    """
    budget = _BYTES_ON_A_CPU if target.is_cpu else _BYTES_ON_A_GPU
    for op in [op for op in block.ops if ir.name_of(op) == "memref.alloc"]:
        [temporary] = op.results
        dynamic_axes, nbytes = _size_of(temporary)
        if op.parent is not block or _DONE in op.attributes:
            continue
        if any(user in fused for user in editing.users_of(temporary)):
            continue
        for axis in range(len(ir.shape_of(temporary.type))):
            if (dynamic_axes > 1 or nbytes > 2 * budget) and (
                rows := _rows(temporary, axis, budget)
            ):
                try:
                    chain = _Chain(temporary, axis)
                except MismatchError:
                    continue
                if chain.is_worth_it or nbytes > target.max_buffer_bytes:
                    chain.run_in_blocks(rows)
                    break


def _size_of(memref: SSAValue) -> tuple[int, int]:
    """Return how many dynamic sizes a memref has, and its bytes if each of those is 1."""
    shape = ir.shape_of(memref.type)
    itemsize = max(ir.bits_of(ir.element_of(memref.type)) // 8, 1)
    return shape.count(ir.DYNAMIC), math.prod(n for n in shape if n != ir.DYNAMIC) * itemsize


def _rows(temporary: SSAValue, axis: int, budget: int) -> int:
    """Return how many steps along an axis a block should have, or 0 if there would be one block."""
    shape, (dynamic_axes, nbytes) = ir.shape_of(temporary.type), _size_of(temporary)
    if dynamic_axes:
        return _DYNAMIC_ROWS if shape[axis] == ir.DYNAMIC and axis >= len(shape) - 2 else 0
    rows = max(budget * shape[axis] // nbytes, 1 if axis < len(shape) - 2 else _FEWEST_ROWS)
    rows -= rows % _FEWEST_ROWS if rows > _FEWEST_ROWS else 0
    even = next((n for n in range(rows, rows // 2, -1) if shape[axis] % n == 0), rows)
    return even if even < shape[axis] else 0


class _Chain:
    """The ops that must run together for a temporary to hold only a block of its rows."""

    def __init__(self, temporary: SSAValue, axis: int) -> None:
        assert isinstance(temporary, OpResult) and temporary.op.parent
        self._temporary, self._axis = temporary, axis
        self._order = {op: number for number, op in enumerate(temporary.op.parent.ops)}
        self._axes: dict[SSAValue, int] = {}  # For what the chain writes, where its rows lie.
        self._loops: dict[Operation, int] = {}  # The loop of each op that goes along the rows.
        self._end = 0  # The position of the last op that must be in the chain.
        self._follow(temporary, axis)
        while waiting := [x for x in self._users() if x[0] not in self._loops]:
            self._add(*waiting[0])
        self._ops = sorted(self._loops, key=self._order.__getitem__)
        self._inner = [
            value
            for value in self._axes
            if _name_of(value) == "memref.alloc"
            and all(op in self._loops for op in editing.users_of(value))
        ]
        self._check_the_others()

    @property
    def is_worth_it(self) -> bool:
        """Whether the temporary is far larger than all that goes into the chain or comes out."""
        dynamic_axes, nbytes = _size_of(self._temporary)
        operands = {x for op in self._ops for x in op.operands if ir.is_memref(x)}
        outer = [_size_of(x) for x in operands if nests.root_of(x) not in self._inner]
        if dynamic_axes:
            return max(outer, default=(0, 0)) < (dynamic_axes, nbytes / _DWARFS)
        return all(own * _DWARFS <= nbytes for _, own in outer)

    def _follow(self, value: SSAValue, axis: int) -> None:
        """Note where the rows of a memref lie, in it and in each reshape of it or to it."""
        if value in self._axes:
            require(self._axes[value] == axis)
            return
        self._axes[value] = axis
        if _name_of(value) == "memref.alloc" and self._is_large(value):
            users = [self._order.get(op, len(self._order)) for op in editing.users_of(value)]
            self._end = max([self._end, *users])
        owners = [value.op] if isinstance(value, OpResult) else []
        for op in *owners, *(use.operation for use in value.uses):
            if ir.name_of(op) in nests.RESHAPES and (found := _across(op, value, axis)):
                self._follow(*found)

    def _is_large(self, memref: SSAValue) -> bool:
        dynamic_axes, nbytes = _size_of(self._temporary)
        return _size_of(memref) > (dynamic_axes, nbytes / _DWARFS)

    def _users(self) -> Iterator[tuple[Operation, SSAValue]]:
        for value in self._axes:
            for op in (use.operation for use in value.uses):
                if ir.name_of(op) in nests.NAMES and self._order.get(op, math.inf) <= self._end:
                    yield op, value

    def _add(self, op: Operation, through: SSAValue) -> None:
        require(not ir.name_of(op).startswith("gpu."))
        nest = nests.nest_of(op)
        own = [x.loops[self._axes[through]] for x in nest.accesses if x.value is through]
        loop = own[0] if own else None
        require(loop is not None and loop not in nest.reduced and nest.vectorises)
        assert loop is not None
        self._loops[op] = loop
        for access in nest.accesses:
            axis = _axis_along(access, loop)
            if access in nest.outputs or (
                ir.is_memref(access.value)
                and self._is_large(access.value)
                and _name_of(nests.root_of(access.value)) == "memref.alloc"
            ):
                require(axis is not None)
                self._follow(access.value, axis or 0)

    def _check_the_others(self) -> None:
        """Refuse the chain unless it can run after all other ops in its span, block by block."""
        require(self._temporary in self._inner)
        written = {nests.root_of(value) for value in self._axes}
        require_can_wait(self._loops, self._order)
        for op, loop in self._loops.items():
            for root, access, _ in nests.nest_of(op).touched:
                if root in written:
                    axis = self._axes.get(access.value) if access else None
                    require(access and axis is not None and access.loops[axis] == loop)
        views = [x for x in self._axes if _name_of(x) not in nests.RESHAPES]
        require(len(views) == len(written))  # Two slices of one buffer may have other rows.

    def run_in_blocks(self, rows: int) -> None:
        """Replace the ops by a loop over whole blocks, and by one more block for what is left."""
        last, type_ = self._ops[-1], builtin.IndexType()
        shape = ir.shape_of(self._temporary.type)
        extent: Number = shape[self._axis]
        if extent == ir.DYNAMIC:
            extent = self._temporary.op.operands[shape[: self._axis].count(ir.DYNAMIC)]
        self._assert_rows(extent)
        whole = extent // rows * rows if isinstance(extent, int) else extent
        body = Block([end := ir.create("scf.yield", location=last.location)], arg_types=[type_])
        bounds = [ir.index_before(last, each) for each in (0, whole, rows)]
        ir.insert_before(last, ir.create("scf.for", bounds, blocks=[body]))
        [start] = body.args
        if isinstance(extent, int) and isinstance(whole, int):
            self._copy(end, start, rows)
            if whole < extent:
                self._copy(last, whole, extent - whole)
        else:
            left = ir.arith_before(end, "subi", extent, start)
            self._copy(end, start, ir.arith_before(end, "minsi", left, rows))
        for op in self._ops:
            Rewriter.erase_op(op)
        for value in self._inner:
            editing.erase_if_unused(value)

    def _assert_rows(self, extent: Number) -> None:
        """Assert that each operand has so many rows. The ops of a block see only slices of it."""
        last = self._ops[-1]
        for op, loop in self._loops.items():
            for access in nests.nest_of(op).accesses:
                axis = _axis_along(access, loop)
                if axis is None or nests.root_of(access.value) in self._inner:
                    continue
                if (size := editing.size_before(last, access.value, axis)) != extent:
                    equal = ir.compare_before(last, "eq", size, extent)
                    said = {"msg": builtin.StringAttr(assertions.OPERANDS_DISAGREE)}
                    ir.insert_before(
                        last, ir.create("cf.assert", [equal], (), said, location=op.location)
                    )

    def _copy(self, place: Operation, start: Number, length: Number) -> None:
        """Insert the ops for one block of rows."""
        blocks: dict[tuple[SSAValue, int], SSAValue] = {}

        def block_of(value: SSAValue, axis: int) -> SSAValue:
            if (value, axis) in blocks:
                return blocks[value, axis]
            if nests.root_of(value) not in self._inner:
                found = editing.slice_before(place, value, axis, start, length)
            else:
                assert isinstance(value, OpResult)
                sources = [block_of(x, self._axes[x]) for x in value.op.operands if ir.is_memref(x)]
                found = _resized(place, value, sources, axis, length)
            return blocks.setdefault((value, axis), found)

        for op in self._ops:
            loop, operands = self._loops[op], list[SSAValue]()
            for access in nests.nest_of(op).accesses:
                axis = _axis_along(access, loop)
                operands.append(access.value if axis is None else block_of(access.value, axis))
            copy = editing.copy_before(place, op, {})
            copy.operands = operands
            for position in ir.find(copy, "linalg.index"):
                if ir.get(position, "dim") == loop:
                    editing.offset_index(position, start)


def _name_of(value: SSAValue) -> str:
    return ir.name_of(value.op) if isinstance(value, OpResult) else ""


def _axis_along(access: NestAccess, loop: int) -> int | None:
    """Return the axis that a loop indexes. It must index no other, and nothing else that one."""
    axes = [axis for axis, factors in enumerate(access.factors) if loop in factors]
    require([access.loops[axis] for axis in axes] in ([], [loop]))
    return axes[0] if axes else None


def _across(reshape: Operation, value: SSAValue, axis: int) -> tuple[SSAValue, int] | None:
    """Return the other side of a reshape and the same axis there, if that is still whole."""
    ends = reshape.operands[0], reshape.results[0]
    narrow, wide = ends if ir.name_of(reshape) == "memref.expand_shape" else ends[::-1]
    for number, group in enumerate(ir.get(reshape, "reassociation")):
        long = [each for each in group if ir.shape_of(wide.type)[each] != 1]
        if value is narrow and number == axis and len(long) == 1:
            return wide, long[0]
        if value is wide and long == [axis]:
            return narrow, number
    return None


def _resized(
    place: Operation, value: OpResult, sources: list[SSAValue], axis: int, length: Number
) -> SSAValue:
    """Insert an allocation or a reshape again, with another size along one axis."""
    name, shape = ir.name_of(value.op), [*ir.shape_of(value.type)]
    own = iter(x for x in value.op.operands if not ir.is_memref(x))
    sizes = [next(own, n) if n == ir.DYNAMIC else n for n in shape]
    sizes[axis], shape[axis] = length, length if isinstance(length, int) else ir.DYNAMIC
    dynamic = [x for x in sizes if not isinstance(x, int) and name != "memref.collapse_shape"]
    attributes = {**value.op.properties, **value.op.attributes}
    if name == "memref.alloc":
        attributes["operandSegmentSizes"] = ir.array("i32", [len(dynamic), 0])
        attributes |= {_DONE: builtin.UnitAttr()} if dynamic else {}
    elif name == "memref.expand_shape":
        attributes["static_output_shape"] = ir.array("i64", shape)
    type_ = builtin.MemRefType(value.type.element_type, shape)  # type: ignore[attr-defined]
    return ir.value_before(place, name, [*sources, *dynamic], type_, attributes)
