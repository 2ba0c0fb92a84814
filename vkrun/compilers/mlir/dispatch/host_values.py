"""What the host can work out at each call: integers, and the layouts of memrefs."""

from collections.abc import Callable, Sequence

from xdsl.ir import Operation, OpResult, SSAValue

from vkrun.base import integers
from vkrun.base.errors import InputError
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch import layouts
from vkrun.compilers.mlir.dispatch.layouts import StridedLayout
from vkrun.compilers.mlir.dispatch.linalg.nests import Nest
from vkrun.compilers.mlir.dispatch.roots import BufferRoot, Roots, ScalarRoot, from_roots
from vkrun.executable.sizes import Size, apply

_SIGNED_CASTS = "arith.extsi", "arith.trunci", "arith.index_cast", "index.casts"
_UNSIGNED_CASTS = "arith.extui", "arith.index_castui", "index.castu"


class HostValues:
    """Gives the values of a function as expressions of its roots. It evaluates each op once."""

    def __init__(self, roots: Roots) -> None:
        self.roots = roots
        self._known: dict[SSAValue, Size | StridedLayout | None] = {}

    def find(self, value: SSAValue) -> Size | None:
        """Return an integer's expression, or None if only the device can compute it."""
        found = self._evaluate(value)
        return None if isinstance(found, StridedLayout) else found

    def knows(self, *values: SSAValue) -> bool:
        """Return whether the host can work out all these integers."""
        return all(self.find(value) is not None for value in values)

    def size(self, op: Operation, value: SSAValue) -> Size:
        """Return an integer's expression, or refuse the op that needs it."""
        return _required(op, self.find(value))

    def layout(self, memref: SSAValue) -> StridedLayout:
        """Return the offset, the sizes and the strides of a memref."""
        found = self._evaluate(memref)
        assert isinstance(found, StridedLayout)
        return found

    def dimension(self, op: Operation, memref: SSAValue, axis: int) -> Size:
        """Return a memref's size along an axis, or refuse the op that needs it."""
        return _required(op, self.layout(memref).sizes[axis])

    def extent(self, nest: Nest, loop: int) -> Size:
        """Return how many steps one loop of a nest makes."""
        static = nest.extents[loop]
        return self.dimension(nest.op, *nest.places[loop][0]) if static is None else static

    def _evaluate(self, wanted: SSAValue) -> Size | StridedLayout | None:
        for value in from_roots([wanted], self.roots, self._known):
            self._known[value] = self._from_inputs(value)
        return self._known[wanted]

    def _from_inputs(self, value: SSAValue) -> Size | StridedLayout | None:
        root = self.roots.get(value)
        if ir.is_memref(value):
            if isinstance(root, BufferRoot):
                return layouts.of_allocation(value.type, root.dynamic_sizes)
            return layouts.of_view(value, self.layout, self.find)
        if isinstance(root, ScalarRoot):
            return root.value
        if root or not isinstance(value, OpResult) or not _is_integer(value):
            return None
        if any(map(ir.is_memref, value.op.operands)):
            return layouts.query(value, self.layout, self.find)
        return _of_result(value, self.find)


def not_on_host(op: Operation) -> InputError:
    """Return the error for an op that needs the host to know what only the device does."""
    return ir.refusal(
        op, "its sizes and bounds must follow from integer arguments and shapes alone"
    )


def _required(op: Operation, size: Size | None) -> Size:
    if size is None:
        raise not_on_host(op)
    return size


def _is_integer(value: SSAValue) -> bool:
    return ir.spelled(value.type).startswith("i")


def bits_of(value: SSAValue) -> int:
    """Return the width of an integer on the host, where an index has 64 bits."""
    type_ = ir.spelled(value.type)
    return 64 if type_ == "index" else ir.bits_of(type_)


def extended(size: Size, bits: int, is_signed: bool) -> Size:
    """Return an integer of some width, extended to 64 bits.

    An expression gives the signed value of its bits, except that a boolean is 0 or 1.
    """
    if is_signed and bits > 1:
        return size
    return apply("signed" if is_signed else "unsigned", size, bits)


def truncated(size: Size, bits: int) -> Size:
    """Return the integer of some width that has the same low bits."""
    return size if bits == 64 else apply("signed" if bits > 1 else "unsigned", size, bits)


def _of_result(value: OpResult, find: Callable[[SSAValue], Size | None]) -> Size | None:
    """Return the result of an op on integers, at the width and the sign that the op states."""
    op, name = value.op, _operator_of(value.op)
    if name in ("arith.constant", "index.bool.constant", "index.constant"):
        return integers.wrap(int(ir.get(op, "value")), bits_of(value))
    if name == "index.sizeof":
        return bits_of(value)
    inputs: Sequence[SSAValue] = op.operands
    if name == "scf.if":
        ends = ([*ir.body_of(op, arm).ops][-1] for arm in range(2))
        name, inputs = "arith.select", [*inputs, *(end.operands[value.index] for end in ends)]
    is_cast = name in _SIGNED_CASTS or name in _UNSIGNED_CASTS
    if not (is_cast or name in integers.OPERATIONS):
        return None
    is_signed = name not in _UNSIGNED_CASTS and name not in integers.UNSIGNED
    operands = []
    for each in inputs:
        if (size := find(each)) is None:
            return None
        operands.append(
            size if name == "arith.select" else extended(size, bits_of(each), is_signed)
        )
    return truncated(operands[0] if is_cast else apply(name, *operands), bits_of(value))


def _operator_of(op: Operation) -> str:
    """Return the name that `base.integers` has for an op of `arith` or `index`."""
    name = ir.name_of(op)
    if name == "arith.cmpi":
        return f"cmpi.{ir.INTEGER_PREDICATES[ir.get(op, 'predicate')]}"
    if name == "index.cmp":
        return f"cmpi.{ir.get(op, 'pred')}"
    in_arith = f"{name.replace('index.', 'arith.')}i"
    return in_arith if name.startswith("index.") and in_arith in integers.OPERATIONS else name
