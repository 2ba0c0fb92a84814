"""Checking an `Executable` that comes from a file, before anything relies on it.

Its expressions and steps are interpreted, and never run as code. Here, each field is held against
its type, and each number against what it refers to.
"""

import functools
import math
import string
import types
import typing
from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any

from vkrun.base import integers, intervals
from vkrun.executable import sizes, steps
from vkrun.executable.function import EIGHT_BIT_FLOATS, Executable, Signature
from vkrun.executable.sizes import Operation, Size, Variable
from vkrun.executable.steps import Dispatch, HostStep

_ELEMENTS = {"index", "i1", "f16", "bf16", "f32", "f64", "i8", "i16", "i32", "i64"}
_ENCODINGS = {f"i{bits}": [f"ui{bits}"] for bits in (8, 16, 32, 64)}
_ENCODINGS["i8"] += EIGHT_BIT_FLOATS
_PUSHED = "i32", "i64", "f32", "f64"
_AFFINE = "arith.addi", "arith.muli", "arith.floordivsi", "arith.ceildivsi", "affine.mod"
_MAX_RANK = 32  # NumPy's limit.


def verify(executable: object) -> Executable:
    """Return an executable, or raise a ValueError that says what is wrong with it."""
    _require(test_for(Executable)(executable), "a field has the wrong type")
    assert isinstance(executable, Executable)
    _Verifier(executable).verify()
    return executable


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


@functools.cache
def test_for(hint: Any) -> Callable[[Any], bool]:
    """Return a test of whether a decoded value has the type of an annotation."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is int:
        return lambda x: type(x) is int and -(1 << 63) <= x < 1 << 64
    if origin in (types.UnionType, typing.Union):
        return lambda x: any(test_for(each)(x) for each in arguments)
    if origin is tuple or hasattr(hint, "_fields"):
        kind, fields = origin or hint, arguments or (*typing.get_type_hints(hint).values(),)
        return lambda x: (
            type(x) is kind
            and len(x) == len(fields)
            and all(test_for(each)(item) for each, item in zip(fields, x, strict=True))
        )
    if origin is not None:  # A sequence.
        return lambda x: type(x) is tuple and all(map(test_for(arguments[0]), x))
    return lambda x: isinstance(x, hint)


class _Verifier:
    """Walks the steps, and knows which buffers and variables each may use."""

    def __init__(self, executable: Executable) -> None:
        self._executable = executable
        self._floats: set[Size] = set()  # The scalar arguments that only a push constant may name.

    def verify(self) -> None:
        executable, signature = self._executable, self._executable.signature
        _require(len(executable.schedules) == len(executable.modules), "it lacks a schedule")
        variables = self._variables_of(signature)
        arrays = {n for n, each in enumerate(signature.arguments) if each.shape is not None}
        _require(all({*pair} <= arrays for pair in executable.no_alias_pairs), "a pair is unknown")
        lasting = self._buffers_of_globals()
        _require(not _reads_in(executable.load_steps), "a size is read at load")
        reads = _reads_in(executable.steps)
        _require({*_reads_in(executable.fallback_steps or ())} <= {*reads}, "a size is never read")
        self._verify_steps(executable.load_steps, {*lasting}, set())
        self._verify_steps(executable.fallback_steps or (), arrays | lasting, variables)
        at_end = self._verify_steps(executable.steps, arrays | lasting, variables)
        for result in signature.results:
            self._verify_sizes([x for x in result.sizes if x is not None], at_end)

    def _variables_of(self, signature: Signature) -> set[Variable]:
        """Verify the signature, and return the integers that a call gives."""
        arguments, variables = signature.arguments, set()
        for number, (_, element, shape, _, encoding, _) in enumerate(arguments):
            is_known = encoding in ("", *_ENCODINGS.get(element, ()))
            _require(element in _ELEMENTS and is_known, "an argument has an unknown type")
            known = [size for size in shape or () if size is not None]
            _require(len(shape or ()) <= _MAX_RANK and min(known, default=0) >= 0, "a shape is bad")
            if shape is None and element[0] != "i":
                self._floats.add(sizes.argument(number))
            else:
                variables.update(signature.variables_of(number))
        trailing = [each for each in signature.results if not each.is_in_place]
        places = [*range(signature.input_count, len(arguments))]
        _require(signature.input_count >= 0, "it has more results than arguments")
        _require([each.argument for each in trailing] == places, "a result is out of place")
        for each in signature.results:
            _require(0 <= each.argument < len(arguments), "a result has no argument")
            shape = arguments[each.argument].shape
            dynamic = 0 if each.is_in_place else [*(shape or ())].count(None)
            _require(shape is not None and len(each.sizes) == dynamic, "a result lacks its sizes")
        return variables

    def _buffers_of_globals(self) -> set[int]:
        numbers = []
        for each in self._executable.globals:
            _require(each.parts and min(x.nbytes for x in each.parts) > 0, "a global is empty")
            if isinstance(each.contents, bytes):
                _require(len(each.contents) == each.nbytes, "a global has the wrong size")
            if each.transposes:
                shape, order = each.transposes
                itemsize, rest = divmod(each.nbytes, max(math.prod(shape), 1))
                fits = min(shape, default=0) > 0 and not rest and itemsize in (1, 2, 4, 8)
                is_order = sorted(order) == [*range(min(len(shape), _MAX_RANK))]
                _require(fits and is_order and not each.parts[1:], "a global is no such array")
            numbers += [part.buffer for part in each.parts]
        self._reserved = {*numbers, *range(len(self._executable.signature.arguments))}
        count = len(numbers) + len(self._executable.signature.arguments)
        _require(len(self._reserved) == count, "two buffers have one number")
        return {*numbers}

    def _verify_steps(
        self, body: Sequence[HostStep], buffers: set[int], variables: Set[Variable]
    ) -> Set[Variable]:
        """Verify some steps, and return the variables that have values after them."""
        for step in body:
            used: Sequence[Size] = ()
            match step:
                case steps.Allocate(buffer, nbytes):
                    _require(buffer not in self._reserved, "two buffers have one number")
                    buffers.add(buffer)
                    used = [nbytes]
                case steps.Read(variable, buffer):
                    _require(buffer in buffers - self._reserved, "a size is read from no temporary")
                    _require(variable not in variables, "a size is read twice")
                    variables = {*variables, variable}
                case steps.Require(comparison, left, right, message):
                    is_known = comparison in integers.OPERATIONS and comparison[:4] == "cmpi"
                    _require(is_known, "a comparison is unknown")
                    _verify_message(message, "01")
                    used = left, right
                case steps.RequireInside(position, extents, size):
                    self._verify_sizes([position], {*map(sizes.loop_index, range(len(extents)))})
                    _verify_affine(position)
                    used = *extents, size
                case steps.If(condition, then, otherwise):
                    for arm in then, otherwise:
                        self._verify_steps(arm, {*buffers}, variables)
                    used = [condition]
                case steps.Loop(variable, start, stop, stride, inner):
                    _require(variable not in variables, "a loop's counter is not its own")
                    _require(not _reads_in(inner), "a size is read in a loop")
                    self._verify_steps(inner, {*buffers}, {*variables, variable})
                    used = start, stop, stride
                case Dispatch():
                    used = self._verify_dispatch(step, buffers, variables)
            self._verify_sizes(used, variables)
        return variables

    def _verify_dispatch(
        self, step: Dispatch, buffers: Set[int], variables: Set[Variable]
    ) -> list[Size]:
        """Verify a dispatch, and return the sizes that the caller has yet to verify."""
        _require(0 <= step.module < len(self._executable.modules), "a module is missing")
        are_known = all(each >= 0 and each in buffers for each in step.buffers)
        _require(are_known, "a dispatch binds an unknown buffer")
        _require(step.grid is None or len(step.grid) == 3, "a grid does not have three sizes")
        _require(all(each.type in _PUSHED for each in step.push), "a push constant is unknown")
        for number, each in enumerate(step.bounds):
            if isinstance(each, steps.Between):
                self._verify_sizes(each, {*variables, *sizes.GRID})
            else:
                is_earlier = 0 <= each.left < number and 0 <= each.right < number
                _require(is_earlier and each.operation in intervals.OPERATIONS, "a bound is bad")
        for limit in step.limits:
            _require(0 <= limit.bound < len(step.bounds), "a limit has no bound")
            _verify_message(limit.message, "0")
        pushed = [x.value for x in step.push if x.type[0] == "i" or x.value not in self._floats]
        return [*(step.grid or ()), *step.spec, *pushed]

    def _verify_sizes(self, roots: Iterable[Size], variables: Set[Variable]) -> None:
        for node in sizes.walk(roots):
            _require(isinstance(node, Operation) or node in variables, "a size has no value")


def _reads_in(body: Sequence[HostStep]) -> list[steps.Read]:
    return [step for step in steps.steps_in(body) if isinstance(step, steps.Read)]


def _verify_affine(position: Size) -> None:
    for node in sizes.walk([position]):
        if isinstance(node, Operation):
            divisor = node.operands[-1] if node.operator in _AFFINE[2:] else 1
            is_affine = node.operator in _AFFINE and isinstance(divisor, int) and divisor != 0
            _require(is_affine, "an index is not affine")


def _verify_message(message: str, fields: str) -> None:
    """Require that a message's only fields are numbers. `str.format` could do much more."""
    for _, field, form, conversion in string.Formatter().parse(message):
        is_plain = field in [*fields] and form in ("", ",") and conversion is None
        _require(field is None or is_plain, "a message has an unknown field")
