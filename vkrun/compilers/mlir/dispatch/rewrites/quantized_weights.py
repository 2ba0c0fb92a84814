"""Unpacking and scaling quantized weights inside the product that reads them.

Exporters spell that as elementwise ops, reshapes and concatenations, which MLIR cannot all fuse.
The wide weights would be written and read again in every call. Here the product's loops are split
until each piece goes along one loop of each of those ops, and their bodies move into its own.
"""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from xdsl.dialects import builtin
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineMap
from xdsl.rewriter import Rewriter

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch import editing
from vkrun.compilers.mlir.dispatch.host_values import HostValues
from vkrun.compilers.mlir.dispatch.linalg import nests
from vkrun.compilers.mlir.dispatch.linalg.nests import Nest, NestAccess

_LARGE = 4 << 10  # A temporary of fewer elements stays in the cache, and is left alone.
# How many rows may share a weight. For more, unpacking it once beats doing so for each tile.
_MOST_ROWS_ON_A_CPU, _MOST_ROWS_ON_A_GPU = 64, 8
_MOST_PARTS = 8


class _Digit(NamedTuple):
    """A piece of one of the reader's loops, whose counter is `loop // unit % size`."""

    loop: int
    unit: int
    size: int


_Index = Mapping[_Digit, int]  # A sum of digits, each with its factor.


class _Stored(NamedTuple):
    """An element that stays in memory."""

    root: SSAValue
    offset: int
    position: _Index


class _Computed(NamedTuple):
    """An element of a temporary: for each op that writes a part of that, the op's inputs."""

    root: SSAValue
    part: _Index
    writers: Sequence[tuple[Nest, Sequence["_Source"]]]


_Source = _Stored | _Computed | SSAValue


class _TooCoarseError(Exception):
    """A digit goes along two loops of a producer."""

    def __init__(self, digit: _Digit, low: int) -> None:
        self.digit, self.low = digit, low


def fuse(block: Block, host: HostValues, is_cpu: bool, may_alias: Container[SSAValue]) -> None:
    """Fuse what widens an operand into each reduction of a block that has few rows to share it."""
    order = {op: number for number, op in enumerate(block.ops)}
    arrays = {x for op in order for x in op.operands if ir.is_memref(x)}
    if not any(_is_narrow(x) and _bytes_of(x) >= _LARGE for x in arrays):
        return
    most_rows = _MOST_ROWS_ON_A_CPU if is_cpu else _MOST_ROWS_ON_A_GPU
    for op in [op for op in order if ir.name_of(op) == "linalg.generic"]:
        nest = nests.nest_of(op) if "reduction" in ir.get(op, "iterator_types") else None
        for access in nest.inputs if nest and nest.combiners and nest.vectorises else ():
            assert nest
            rows = (n or math.inf for x, n in enumerate(nest.extents) if x not in access.used_loops)
            is_shared = math.prod(rows) > most_rows
            if not is_shared and _Unpacker(nest, access, host, order, may_alias).run():
                break


class _Unpacker:
    """Follows one operand of a reduction back to the narrow buffers that it is made from."""

    def __init__(
        self,
        nest: Nest,
        access: NestAccess,
        host: HostValues,
        order: Mapping[Operation, int],
        may_alias: Container[SSAValue],
    ) -> None:
        self._nest, self._access, self._host = nest, access, host
        self._order, self._may_alias = order, may_alias
        self._digits = [_Digit(loop, 1, n or 0) for loop, n in enumerate(nest.extents)]
        self._loops: dict[_Digit, int] = {}  # The loop that each digit becomes.
        self._added: dict[object, tuple[NestAccess, SSAValue]] = {}  # With its body's argument.
        self._start = ir.children_of(nest.op)[0]  # New ops of the body go in front of this.

    def run(self) -> bool:
        """Rewrite the reduction if it then reads less, and return whether that was so."""
        access = self._access
        if not (access.reads and ir.is_memref(access.value) and self._writers_of(access.value)):
            return False
        while True:
            loops = range(len(self._nest.extents))
            point = [
                {x: x.unit for x in self._digits if x.loop == n and x.size != 1} for n in loops
            ]
            try:
                source = self._source_of(access, point)
                break
            except _TooCoarseError as error:
                if not self._split(error.digit, error.low):
                    return False
        leaves = {each.root for each in _walk(source) if isinstance(each, _Stored)}
        if not isinstance(source, _Computed) or not all(map(self._stays, leaves)):
            return False
        if sum(map(_bytes_of, leaves)) >= _bytes_of(source.root):
            return False
        self._rewrite(source)
        return True

    def _split(self, digit: _Digit, low: int) -> bool:
        """Make two digits of one, if the reader's loop can be split there."""
        nest, loop = self._nest, digit.loop
        asked = {ir.get(op, "dim") for op in ir.find(nest.op, "linalg.index")}
        is_direct = all(
            x.loops.count(loop) == sum(loop in each for each in x.factors) < 2
            for x in nest.accesses
        )
        if loop not in nest.reduced or loop in asked or digit.size % low or not is_direct:
            return False
        place = self._digits.index(digit)
        high = _Digit(loop, digit.unit * low, digit.size // low)
        self._digits[place : place + 1] = high, digit._replace(size=low)
        return True

    def _strides_of(self, access: NestAccess) -> tuple[int, dict[int, int]] | None:
        """Return an access's offset in its buffer and each loop's stride, if all are static."""
        layout, strides = self._host.layout(access.value), dict[int, int]()
        axes = zip(access.loops, access.shape, layout.strides, strict=True)
        for loop, size, stride in axes:
            if size != 1:
                if loop is None or not isinstance(stride, int) or size <= 0 or loop in strides:
                    return None
                strides[loop] = stride
        is_plain = not ir.lanes_of(access.value.type) and not access.is_padded
        return (layout.offset, strides) if isinstance(layout.offset, int) and is_plain else None

    def _writers_of(self, memref: SSAValue) -> list[Nest]:
        """Return the ops that make a large temporary, if they are all cheap and elementwise."""
        root, end = nests.root_of(memref), self._order[self._nest.op]
        is_temporary = isinstance(root, OpResult) and ir.name_of(root.op) == "memref.alloc"
        if not is_temporary or not _LARGE <= _length_of(root) < math.inf:
            return []
        ops = [op for op in editing.users_of(root) if editing.may_write(op, root)]
        names = "linalg.generic", "memref.copy"
        if not all(ir.name_of(op) in names and self._order.get(op, end) < end for op in ops):
            return []
        writers = [*map(nests.nest_of, ops)]
        return writers if len(ops) <= _MOST_PARTS and all(map(_is_cheap, writers)) else []

    def _source_of(self, access: NestAccess, point: Sequence[_Index]) -> _Source | None:
        """Return where an operand's element comes from, given the counter of each loop."""
        if not ir.is_memref(access.value):
            return access.value
        if (found := self._strides_of(access)) is None:
            return None
        position = {
            x: n * stride for loop, stride in found[1].items() for x, n in point[loop].items()
        }
        stored = _Stored(nests.root_of(access.value), found[0], position)
        return self._computed(stored) or stored

    def _computed(self, element: _Stored) -> _Computed | None:
        writers = self._writers_of(element.root)
        outputs = [self._strides_of(each.outputs[0]) for each in writers]
        places = sorted(
            ((x, nest) for x, nest in zip(outputs, writers, strict=True) if x),
            key=lambda x: x[0][0],
        )
        if element.offset or not writers or len(places) < len(writers):
            return None
        ranges = [
            {stride: nest.extents[x] or 0 for x, stride in own.items()} for (_, own), nest in places
        ]
        offsets = [offset for (offset, _), _ in places]
        step = offsets[1] if offsets[1:] else 0
        spans = ranges[0] | ({step: len(places)} if step else {})
        is_even = offsets == [step * n for n in range(len(places))] and ranges.count(
            ranges[0]
        ) == len(ranges)
        whole = math.prod(ir.shape_of(element.root.type))
        own = {factor: digit.size for digit, factor in element.position.items()}
        if not (
            is_even and _tile(spans, whole) and len(spans) == len(ranges[0]) + bool(offsets[1:])
        ):
            return None
        if len(own) < len(element.position) or not _tile(own, whole):
            return None
        counters = {stride: _counter(element.position, stride, n) for stride, n in spans.items()}
        computed = []
        for (_, strides), nest in places:
            point = [counters[strides[x]] if x in strides else {} for x in range(len(nest.extents))]
            inputs = [self._source_of(x, point) for x in nest.inputs]
            if any(each is None for each in inputs):
                return None
            computed.append((nest, [each for each in inputs if each is not None]))
        return _Computed(element.root, counters.get(step, {}), computed)

    def _stays(self, root: SSAValue) -> bool:
        """Return whether a buffer is a constant, a tensor argument, or written by one op alone."""
        writers = [op for op in editing.users_of(root) if editing.may_write(op, root)]
        first = min((self._order.get(op, -1) for op in editing.users_of(root)), default=0)
        is_settled = all(self._order.get(op) == first for op in writers)
        return is_settled and root not in self._may_alias

    def _rewrite(self, source: _Computed) -> None:
        nest, op, body = self._nest, self._nest.op, ir.body_of(self._nest.op)
        # The shortest pieces come last, where they are unrolled, and choosing a part costs nothing.
        split = [x for x in self._digits if sum(y.loop == x.loop for y in self._digits) > 1]
        split.sort(key=lambda digit: -digit.size)
        free = [*sorted({x.loop for x in split}), *range(len(nest.extents), len(self._digits))]
        self._loops = {x: x.loop for x in self._digits} | dict(zip(split, free, strict=True))
        old = body.args[nest.inputs.index(self._access)]
        old.replace_all_uses_with(self._value_of(source))
        kept = [self._in_digits(x) for x in nest.inputs if x is not self._access]
        inputs = [*kept, *(access for access, _ in self._added.values())]
        body.erase_arg(old)
        editing.set_operands(op, inputs, [*map(self._in_digits, nest.outputs)])
        kinds = range(len(self._digits))
        editing.set_reductions(op, [n in nest.reduced or n >= len(nest.extents) for n in kinds])
        for each in _walk(source):
            if isinstance(each, _Computed):
                _erase_if_unread(each.root)

    def _in_digits(self, access: NestAccess) -> NestAccess:
        """Return one of the reader's own operands, with an axis for each piece of a split loop."""
        value, results = access.value, [*access.map.results]
        for axis, loop in reversed([*enumerate(access.loops)]):
            digits = [x for x in self._digits if x.loop == loop]
            for number, digit in enumerate(digits[:-1]):
                value = editing.split_before(
                    self._nest.op, value, axis + number, digit.size, digit.unit
                )
            if digits:
                results[axis : axis + 1] = (AffineDimExpr(self._loops[x]) for x in digits)
        return NestAccess(value, AffineMap(len(self._digits), 0, tuple(results)), access.reads)

    def _value_of(self, source: _Source) -> SSAValue:
        """Insert the ops that compute an element into the reader's body, and return that."""
        if isinstance(source, _Stored):
            return self._argument_for(source)
        if not isinstance(source, _Computed):
            return source
        values = []
        for nest, inputs in source.writers:
            given = [*map(self._value_of, inputs)]
            if nest.body:
                copies = dict[SSAValue, SSAValue](zip(nest.body.args, given, strict=False))
                *steps, end = nest.body.ops
                for step in steps:
                    editing.copy_before(self._start, step, copies)
                given = [copies.get(x, x) for x in end.operands]
            values.append(given[0])
        start, (result, *others), part = self._start, values, ir.index_before(self._start, 0)
        for digit, factor in source.part.items():
            dim = {"dim": f"{self._loops[digit]} : i64"}
            counter = ir.value_before(start, "linalg.index", (), "index", dim)
            part = ir.arith_before(
                start, "addi", part, ir.arith_before(start, "muli", counter, factor)
            )
        for number, value in enumerate(others, 1):
            choice = [ir.compare_before(start, "eq", part, number), value, result]
            result = ir.value_before(start, "arith.select", choice, value.type)
        return result

    def _argument_for(self, element: _Stored) -> SSAValue:
        """Give the reader an operand for an element in memory, and return its body's argument."""
        terms = sorted(element.position.items(), key=lambda term: -term[1])
        if (key := (element.root, element.offset, *terms)) not in self._added:
            sizes, strides = [x.size for x, _ in terms], [factor for _, factor in terms]
            view = editing.strided_before(
                self._nest.op, element.root, element.offset, sizes, strides
            )
            results = tuple(AffineDimExpr(self._loops[digit]) for digit, _ in terms)
            place = len(self._nest.inputs) + len(self._added)
            type_: builtin.MemRefType = view.type  # type: ignore[assignment]
            argument = ir.body_of(self._nest.op).insert_arg(type_.element_type, place)
            self._added[key] = (
                NestAccess(view, AffineMap(len(self._digits), 0, results), True),
                argument,
            )
        return self._added[key][1]


def _length_of(memref: SSAValue) -> float:
    return math.prod(math.inf if n == ir.DYNAMIC else n for n in ir.shape_of(memref.type))


def _bytes_of(memref: SSAValue) -> float:
    return _length_of(memref) * ir.dtype_of(ir.element_of(memref.type)).itemsize


def _is_narrow(memref: SSAValue) -> bool:
    """Return whether a memref may hold quantized numbers, alone or packed into words."""
    element = ir.element_of(memref.type)
    return element.startswith(("i", "f8")) and element not in ("i1", "i64", "index")


def _is_cheap(nest: Nest) -> bool:
    """Return whether a nest only computes each element of one output, with plain arithmetic."""
    steps = [*nest.body.ops][:-1] if nest.body else []
    is_elementwise = len(nest.outputs) == 1 and not (nest.reduced or nest.outputs[0].reads)
    return is_elementwise and all(ir.name_of(op).startswith("arith.") for op in steps)


def _tile(spans: Mapping[int, int], whole: int) -> bool:
    """Return whether some loops, as strides with their extents, go over each element once."""
    reach = 1
    for stride, extent in sorted(spans.items()):
        reach = reach * extent if stride == reach else 0
    return reach == whole


def _counter(position: _Index, stride: int, extent: int) -> _Index:
    """Return the counter of a loop with this stride and extent, at a position in its buffer."""
    found = {}
    for digit, factor in position.items():
        for edge in stride, stride * extent:
            if factor < edge < factor * digit.size:
                raise _TooCoarseError(
                    digit, edge // factor if edge % factor == 0 else digit.size + 1
                )
        if stride <= factor < stride * extent:
            found[digit] = factor // stride
    return found


def _walk(source: _Source | None) -> Iterator[_Source | None]:
    yield source
    for _, inputs in source.writers if isinstance(source, _Computed) else ():
        for each in inputs:
            yield from _walk(each)


def _erase_if_unread(temporary: SSAValue) -> None:
    users = [*editing.users_of(temporary)]
    if all(editing.may_write(op, temporary) for op in users):
        for op in users:
            Rewriter.erase_op(op)
        editing.erase_if_unused(temporary)
