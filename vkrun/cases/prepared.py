"""A case made ready on a device: its kernels loaded, and all its text parsed before any launch."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from vkrun.base.errors import InputError, about, counted, printable, quoted
from vkrun.cases import grids, migration
from vkrun.cases.argument_names import (
    assignments,
    find_argument,
    in_order,
    split_prefix,
    with_results,
    without_dropped,
)
from vkrun.cases.block_pointers import Way, take_pointers
from vkrun.cases.case import Case, Step
from vkrun.compilers.options import Options
from vkrun.executable.function import Executable
from vkrun.executable.steps import Dispatch
from vkrun.runtime.arguments.element_types import DeclaredTypes
from vkrun.runtime.arguments.parameters import label, parameters_for
from vkrun.runtime.functions.mlir_function import MlirFunction
from vkrun.runtime.kernels.complete_call import placeholder
from vkrun.runtime.kernels.kernel import Kernel
from vkrun.runtime.kernels.launchable import Runnable
from vkrun.runtime.launch import checks
from vkrun.runtime.launch.program import Program
from vkrun.spirv.interface import Binding, Type
from vkrun.spirv.packing import unpack
from vkrun.values.comparison import Mismatch, Tolerance, compare_values
from vkrun.values.dtypes import convert, name_of, type_text
from vkrun.values.numbers import parse_constant
from vkrun.values.parser import ValueContext, can_stand_for, fit_to_shape, parse_value, split_type
from vkrun.values.value import Value

_REFERENCE = re.compile(r"\$([\w-]+)(?:\[([0-9]{1,19}):([0-9]{1,19})\])?")
Loader = Callable[[str, Options], Runnable]  # Loads the kernel at a path.


class Expectation(NamedTuple):
    """What one buffer must hold after a launch."""

    what: str
    actual: Value  # It will hold the result.
    expected: Value


class ReadyStep:
    """One launch of a case, with its arguments and expectations as arrays."""

    def __init__(self, owner: "ReadyCase", step: Step, kernel: Runnable) -> None:
        if isinstance(kernel, MlirFunction):
            step = migration.with_shared_results(owner.case, step, kernel._signature.results)
        elif isinstance(kernel, Kernel):
            owner.needs_version_1 |= migration.has_split_defaults(kernel.program)
        self.step = step
        self.kernel = kernel
        self._owner = owner
        self.tolerance = Tolerance(step.rtol, step.atol, step.ulp)
        self.tolerance.validate()
        texts = self._texts()
        self.labels = [label(index, parameter) for index, parameter in enumerate(self.parameters)]
        self.values: list[Value] = []
        for index, text in enumerate(texts):  # A result's shape may follow from the inputs.
            self.values.append(self._value(index, text))
        given: list[Any] = [self._argument(index) for index in range(len(self.values))]
        self.push = self._push(given)
        self.arguments = given[: sum(not each.is_pointer for each in self.parameters)]
        self.guess: str | None = None  # Why this grid, if the user gave none.
        self.grid = self._grid()
        self.expectations = [self._expectation(text) for text in step.expect]

    @property
    def written(self) -> list[int]:
        return [index for index, parameter in enumerate(self.parameters) if parameter.written]

    @property
    def lowering(self) -> Executable:
        """What the MLIR compiler has made of the kernel. For any other, it is empty."""
        return getattr(self.kernel, "_executable", Executable(""))

    def launch(self) -> None:
        self.kernel(*self.arguments, grid=self.grid, push=self.push)

    def verify(self) -> list[Mismatch]:
        return [
            mismatch
            for expectation in self.expectations
            for mismatch in compare_values(*expectation, self.tolerance)
        ]

    def _texts(self) -> list[str | None]:
        """The text of each parameter, which this also settles. A pointer's is in `push`."""
        kernel, layout = self.kernel, self.kernel.push_constants
        bound = [each for each in kernel.parameters if not each.is_pointer]
        args = without_dropped(self.step.args, bound)
        if isinstance(kernel, MlirFunction):
            args = with_results(args, bound, kernel._signature.input_count)
        are_named = any(split_prefix(text)[0] for text in args)
        used = sum(each.is_used for each in bound)
        lacks_only_the_end = not any(each.is_used for each in bound[len(args) :])
        if not (len(args) < len(bound) and (are_named or len(args) == used or lacks_only_the_end)):
            bound = parameters_for(kernel.name, bound, len(args))
        names = {str(n): key for n, key in enumerate(layout.keys)} if layout else {}
        self._pushed = {
            names.get(k, k): x for k, x in assignments(self.step.push, "--push").items()
        }
        pointers = [x for x in kernel.parameters if x.is_pointer and x.name in self._pushed]
        self.parameters = bound + pointers
        texts = [*in_order(args, bound), *(self._pushed.pop(x.name or "") for x in pointers)]
        # For each pointer inside something else: the block that holds it, or None for the push
        # constants, and the way to it from there.
        self._nested: dict[int, tuple[int | None, Way]] = {}

        def take(holder: int | None, inner: Type, text: str, way: Way = ()) -> str:
            rest, inside = take_pointers(kernel, inner, text, way)
            for pointer in inside:
                self._nested[len(texts)] = holder, pointer.way
                self.parameters.append(pointer.parameter)
                texts.append(pointer.text)
            return rest

        for index, parameter in enumerate(bound):
            if (text := texts[index]) and parameter.binding and parameter.binding.block:
                texts[index] = take(index, parameter.binding.block, text)
        for key, member in zip(layout.keys, layout.members, strict=True) if layout else ():
            if key in self._pushed:
                self._pushed[key] = take(None, member.type, self._pushed[key], (key,))
        return texts

    def _context(self, index: int) -> ValueContext:
        parameter, case = self.parameters[index], self._owner.case
        block, shape = parameter.binding.block if parameter.binding else None, parameter.shape
        if block and shape and None in shape:
            shape = (None,)  # An array of vectors is written as a plain list.
        # This only bounds the parsing. The launch checks the exact limit of each kind of buffer.
        limit = self._owner.context.max_bytes
        image = parameter.binding.image if parameter.binding else None
        channels = 4 if (parameter.shape or ())[1:] == (4,) else None
        if image:  # A sampled image of one channel would show as red.
            is_sampled = parameter.binding and "sample" in parameter.binding.kind
            channels = image.format.channels if image.format else 4 if is_sampled else None
        return ValueContext(
            parameter.element, shape, block, case.folder, (case.seed, index), limit, channels
        )

    def _value(self, index: int, text: str | None) -> Value:
        if text is None:
            binding = self.parameters[index].binding
            assert binding is not None
            return Value(placeholder(binding))
        with about(self.labels[index]):
            stated, body = split_type(text)
        is_sized = (
            stated or text.strip().startswith(("%", "$")) or not self._is_dynamic_result(index)
        )
        shape = None if is_sized else self._result_shapes[index]
        with about(self.labels[index]):
            if text.strip().startswith("%"):
                return self._earlier_value(text.strip()[1:])
            if not (body or "").startswith("$"):
                context = self._context(index)
                return self._owner.parse(text, context._replace(shape=shape or context.shape))
            value = self._owner.shared(body or "", self._context(index))
            if stated is None:
                block, mixed = self._context(index).block, self.parameters[index].element is None
                fits = block and value.array.dtype == np.uint8 and value.array.size >= block.size
                return Value(value.raw, block) if mixed and fits else value
            if value.array.nbytes % stated.dtype.itemsize:
                raise InputError(f"its bytes are no whole number of {name_of(stated.dtype)}")
            return Value(fit_to_shape(value.raw.view(stated.dtype), stated, self._context(index)))

    def _earlier_value(self, key: str) -> Value:
        """Return the value that `%ARG` stands for: the very memory of that argument."""
        if (index := find_argument(key, self.parameters)) >= len(self.values):
            raise InputError(f"%{printable(key)} must name an earlier argument")
        return self.values[index]

    def _is_dynamic_result(self, index: int) -> bool:
        kernel = self.kernel
        is_result = isinstance(kernel, MlirFunction) and index >= kernel._signature.input_count
        return is_result and None in (self.parameters[index].shape or ())

    @functools.cached_property
    def _result_shapes(self) -> dict[int, tuple[int, ...]]:
        assert isinstance(self.kernel, MlirFunction)
        inputs = range(self.kernel._signature.input_count)
        return self.kernel._result_shapes([*map(self._argument, inputs)])

    def _argument(self, index: int) -> object:
        """Return a value as the kernel is to get it: as an array, or as untyped bytes."""
        value, parameter, case = self.values[index], self.parameters[index], self._owner.case
        if parameter.binding and parameter.binding.image:
            return value.array  # The launch checks its format.
        if self._is_scalar(index) and value.array.dtype.kind in "iu":
            return value.array  # The call converts an integer of any width.
        from_mlir = not isinstance(self.kernel, Kernel) or self.kernel.program.from_mlir
        declared = DeclaredTypes.of(parameter, from_mlir)
        is_taken = declared.take(name_of(value.array.dtype))
        # An MLIR function needs the shape of an array, so that keeps its type if it can.
        if case.reinterpret and (parameter.binding or not is_taken):
            return value.raw.data
        if migration.means_bytes(case, value, parameter, declared):
            self._owner.needs_version_1 = True
            return value.raw.data
        if value.records is not None:
            return value.records
        if value.layout:
            return value.raw.data
        if is_taken:
            return value.array
        wanted = parameter.element or str(parameter.binding and parameter.binding.block)
        way = "put that type in front to convert the values"
        raise InputError(
            f"{self.labels[index]} holds {name_of(value.array.dtype)}; kernel "
            f"{quoted(self.kernel.name)} declares {wanted}: "
            f"{'give its members in JSON' if declared.are_mixed else way}, or pass --reinterpret "
            "to use the same bytes"
        )

    def _is_scalar(self, index: int) -> bool:
        kernel = self.kernel
        return isinstance(kernel, MlirFunction) and kernel._signature.is_scalar(index)

    def _push(self, given: list[Any]) -> dict[str, Any] | None:
        """The push constants. Each pointer's value is put in its place, there or in `given`."""
        push = constants([f"{name}={text}" for name, text in self._pushed.items()], "--push")
        for index, parameter in enumerate(self.parameters):
            if parameter.is_pointer:
                holder, way = self._nested.get(index, (None, (parameter.name or "",)))
                if holder is not None and not isinstance(given[holder], dict):
                    block = self.values[holder]
                    assert block.layout is not None
                    given[holder] = unpack(block.layout, block.raw.tobytes(), 0)
                outer: Any = push if holder is None else given[holder]
                for key in way[:-1]:
                    outer = outer[key]
                outer[way[-1]] = given[index]
        return push or None

    def _grid(self) -> tuple[int, int, int] | None:
        step, size = self.step, self.kernel.local_size
        if step.grid is not None and step.threads is not None:
            raise InputError("give either --grid or --threads, not both")
        if size is None:
            if step.grid is not None or step.threads is not None:
                raise InputError(
                    f"{quoted(self.kernel.name)} has its own grid: leave out --grid and --threads"
                )
            return None
        if step.threads is not None:
            return checks.grid_for(step.threads, size)
        if step.grid is not None:
            return checks.as_triple(step.grid, "grid")
        if self.kernel.reads_yz:
            raise InputError(
                f"kernel {quoted(self.kernel.name)} reads the y or z of its position, so its grid "
                "cannot be guessed: give --grid or --threads"
            )
        program, bindings = self._bindings()
        arrays = [
            grids.BoundArray(self.labels[n], self.parameters[n], binding, self.values[n].array)
            for n, binding in bindings.items()
        ]
        if migration.keeps_its_guessed_grid(self._owner.case):
            groups, self.guess = grids.for_largest_output(arrays, size[0])
        else:
            groups, self.guess = grids.guess(program, arrays)
        return groups, 1, 1

    def _bindings(self) -> tuple[Program, dict[int, Binding]]:
        """Return the one kernel that is launched, and the binding of each argument that has one."""
        kernel: Any = self.kernel
        if not isinstance(kernel, MlirFunction):
            pairs = enumerate(self.parameters)
            return kernel.program, {n: x.binding for n, x in pairs if x.binding}
        [dispatch] = [step for step in self.lowering.steps if isinstance(step, Dispatch)]
        [program] = self.kernel._programs  # type: ignore[attr-defined]
        return program, dict(zip(dispatch.buffers, program.entry.bindings, strict=True))

    def _expectation(self, text: str) -> Expectation:
        key, body = split_prefix(text)
        if key is None:
            raise InputError(f"an expectation is ARG:VALUE, as in 2:1,2,3; got {quoted(text[:40])}")
        if key.startswith("$"):
            context = self._owner.context
            what, actual = f"buffer {printable(key)}", self._owner.shared(key, context)
        else:
            index = find_argument(key, self.parameters)
            what, actual, context = self.labels[index], self.values[index], self._context(index)
        with about(f"the expectation for {what}"):
            return Expectation(what, *_expected(actual, body, context, self._owner))


def _expected(
    actual: Value, text: str, context: ValueContext, owner: "ReadyCase"
) -> tuple[Value, Value]:
    """Both sides, with one type and shape."""
    array = actual.array
    if actual.layout:
        own = context._replace(element=None, shape=None, block=actual.layout)
    else:
        channels = array.shape[-1] if array.ndim == 3 else 1 if array.ndim == 2 else None
        own = context._replace(element=name_of(array.dtype), shape=array.shape, channels=channels)
    expected = owner.parse(text, own._replace(max_bytes=context.max_bytes * 8))
    if actual.layout or expected.layout:
        if expected.array.nbytes != array.nbytes:
            raise InputError(
                f"it has {expected.array.nbytes:,} bytes; the buffer has {array.nbytes:,}"
            )
        if expected.layout:
            return Value(actual.raw, expected.layout), expected
        return Value(actual.raw.view(expected.array.dtype).reshape(expected.array.shape)), expected
    if not can_stand_for(expected.array.shape, array.shape):
        raise InputError(f"it is {type_text(expected.array)}; the buffer is {type_text(array)}")
    return actual, Value(convert(expected.array, array.dtype).reshape(array.shape))


def constants(texts: Sequence[str], flag: str) -> dict[str, Any]:
    values = {}
    for name, text in assignments(texts, flag).items():
        with about(f"{flag} {printable(name)}"):
            values[name] = parse_constant(text)
    return values


def _options_of(case: Case, step: Step) -> Options:
    """Return all the options of a step, with those that were text parsed."""
    return dataclasses.replace(
        case.options_of(step),
        spec=constants(step.spec, "--spec"),
        samplers=dict(map(split_prefix, step.samplers)),
    )


class ReadyCase:
    """The launches of a case, and the buffers that they share."""

    def __init__(self, case: Case, load: Loader, max_bytes: int) -> None:
        self.case = case
        self.context = ValueContext(folder=case.folder, max_bytes=max_bytes)
        self.needs_version_1 = False  # Whether a later version would read its values otherwise.
        self._shared: dict[str, Value] = {}
        self.steps: list[ReadyStep] = []
        kernels: dict[object, Runnable] = {}
        for number, step in enumerate(case.steps, 1):
            with about(f"launch {number}" if len(case.steps) > 1 else None):
                key = step._replace(args=(), grid=None, threads=None, push=(), expect=())
                if key not in kernels:
                    kernels[key] = load(case.path_of(step), _options_of(case, step))
                self.steps.append(ReadyStep(self, step, kernels[key]))

    def run(self) -> list[Mismatch]:
        mismatches = []
        for number, step in enumerate(self.steps, 1):
            step.launch()
            prefix = f"after launch {number}, " if len(self.steps) > 1 else ""
            mismatches += [found._replace(what=prefix + found.what) for found in step.verify()]
        return mismatches

    def parse(self, text: str, context: ValueContext) -> Value:
        """Return a value of this case, as the version of its file means it."""
        migrated = migration.context_for_files(self.case, text, context)
        self.needs_version_1 |= migrated != context
        return parse_value(text, migrated)

    def require_work(self) -> None:
        if all(step.grid and 0 in step.grid for step in self.steps):
            raise InputError("the grid is empty, so nothing would run")

    def shared(self, reference: str, context: ValueContext) -> Value:
        """`$NAME` or `$NAME[START:STOP]`. The first use gives an untyped buffer its type."""
        match = _REFERENCE.fullmatch(reference)
        names = list(self.case.buffers)
        if match is None or match[1] not in names:
            known = ", ".join(f"${printable(name)}" for name in names) or "none"
            raise InputError(
                f"{quoted(reference[:40])} is not $NAME or $NAME[A:B] for a buffer of: {known}"
            )
        name = match[1]
        if name not in self._shared:
            seed = self.case.seed, names.index(name), 1
            with about(f"buffer ${name}"):
                self._shared[name] = self.parse(
                    self.case.buffers[name], context._replace(seed=seed)
                )
        value = self._shared[name]
        if match[2] is None:
            return value
        start, stop = int(match[2]), int(match[3])
        if not start <= stop <= value.array.size:
            raise InputError(
                f"{reference} is outside the buffer's {counted(value.array.size, 'element')}"
            )
        return Value(value.array.reshape(-1)[start:stop])
