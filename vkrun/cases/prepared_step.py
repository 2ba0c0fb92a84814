"""One launch of a case, with its text parsed into arrays."""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from vkrun.base.errors import InputError, about, printable, quoted
from vkrun.cases import grids, migration
from vkrun.cases.argument_names import find_argument, split_prefix
from vkrun.cases.argument_texts import ArgumentTexts, is_function, sized_for
from vkrun.cases.case import Step
from vkrun.cases.case_values import CaseValues, parse_constants
from vkrun.cases.expectations import Expectation, parse_expectation
from vkrun.runtime.arguments.element_types import DeclaredTypes
from vkrun.runtime.arguments.parameters import label
from vkrun.runtime.kernels.complete_call import placeholder
from vkrun.runtime.kernels.kernel import Kernel
from vkrun.runtime.kernels.launchable import Runnable
from vkrun.runtime.launch.program import Program
from vkrun.spirv.interface import Binding
from vkrun.spirv.packing import unpack
from vkrun.values.comparison import Mismatch, Tolerance, compare_values
from vkrun.values.dtypes import name_of
from vkrun.values.parser import ValueContext, fit_to_shape, split_type
from vkrun.values.value import Value

if TYPE_CHECKING:
    from vkrun.executable.function import Executable


class PreparedStep:
    """One launch of a case: its kernel, arguments, grid and expectations."""

    def __init__(self, step: Step, kernel: Runnable, case_values: CaseValues) -> None:
        if is_function(kernel):
            step = migration.with_shared_results(
                case_values.case, step, kernel.runner.convention.results
            )
        elif isinstance(kernel, Kernel):
            case_values.needs_version_1 |= migration.has_split_defaults(kernel.program)
        kernel = sized_for(kernel, step.args)
        self.step, self.kernel, self._case_values = step, kernel, case_values
        self.tolerance = Tolerance(step.rtol, step.atol, step.ulp)
        self.tolerance.validate()
        texts = ArgumentTexts(step, kernel)
        self.parameters = texts.parameters
        self.labels = [label(index, parameter) for index, parameter in enumerate(self.parameters)]
        self.values: list[Value] = []
        for index, text in enumerate(texts.texts):  # A result's shape may follow from the inputs.
            self.values.append(self._value(index, text))
        given: list[Any] = [self._argument(index) for index in range(len(self.values))]
        self.push = self._push(texts, given)
        self.arguments = given[: sum(not each.is_pointer for each in self.parameters)]
        self.grid_note: str | None = None  # Why this grid, if the user gave none.
        self.grid = grids.stated_grid(step, kernel)
        if self.grid is None and kernel.local_size:
            self.grid, self.grid_note = self._guess_grid(kernel.local_size[0])
        self.relocation = None
        if step.addresses:
            from vkrun.cases.relocation import Relocation

            if not isinstance(kernel, Kernel):
                raise InputError("addresses are only for a SPIR-V kernel")
            self.relocation = Relocation(step.addresses, kernel, case_values)
        self.expectations = [self._expectation(text) for text in step.expect]

    @property
    def written(self) -> list[int]:
        """The positions of the arguments that the kernel writes."""
        return [index for index, parameter in enumerate(self.parameters) if parameter.written]

    @property
    def lowering(self) -> "Executable":
        """What the MLIR compiler has made of the kernel. For any other, it is empty."""
        from vkrun.executable.function import Executable

        return getattr(getattr(self.kernel, "runner", None), "executable", Executable(""))

    def launch(self) -> None:
        if self.relocation:
            memory = self.values, self.parameters
            self.relocation.launch(*memory, self.arguments, self.grid, self.push)
        else:
            self.kernel(*self.arguments, grid=self.grid, push=self.push)

    def verify(self) -> list[Mismatch]:
        """Return the mismatches between the buffers, as they are now, and the expectations."""
        return [
            mismatch
            for expectation in self.expectations
            for mismatch in compare_values(*expectation, self.tolerance)
        ]

    def _context(self, index: int) -> ValueContext:
        """Return what the kernel says about an argument's type and shape, for the parser."""
        parameter, case = self.parameters[index], self._case_values.case
        block, shape = parameter.binding.block if parameter.binding else None, parameter.shape
        if block and shape and None in shape:
            shape = (None,)  # An array of vectors is written as a plain list.
        # This only bounds the parsing. The launch checks the exact limit of each kind of buffer.
        limit = self._case_values.context.max_bytes
        image = parameter.binding.image if parameter.binding else None
        channels = 4 if (parameter.shape or ())[1:] == (4,) else None
        if image:  # A sampled image of one channel would show as red.
            is_sampled = parameter.binding and "sample" in parameter.binding.kind
            channels = image.format.channels if image.format else 4 if is_sampled else None
        return ValueContext(
            parameter.element, shape, block, case.folder, (case.seed, index), limit, channels
        )

    def _value(self, index: int, text: str | None) -> Value:
        """Parse an argument: a literal or a file, `%ARG`, `$BUFFER`, or None for an unused one."""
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
                return self._case_values.parse(text, context._replace(shape=shape or context.shape))
            value = self._case_values.shared(body or "", self._context(index))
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
        is_result = is_function(kernel) and index >= kernel.runner.convention.input_count
        return is_result and None in (self.parameters[index].shape or ())

    @functools.cached_property
    def _result_shapes(self) -> dict[int, tuple[int, ...]]:
        assert is_function(self.kernel)
        inputs = range(self.kernel.runner.convention.input_count)
        return self.kernel.runner.result_shapes([*map(self._argument, inputs)])

    def _argument(self, index: int) -> object:
        """Return a value as the kernel is to get it: as an array, or as untyped bytes."""
        value, parameter, case = self.values[index], self.parameters[index], self._case_values.case
        if parameter.binding and parameter.binding.image:
            return value.array  # The launch checks its format.
        if self._is_scalar(index) and value.array.dtype.kind in "iu":
            return value.array  # The call converts an integer of any width.
        from_mlir = not isinstance(self.kernel, Kernel) or self.kernel.program.from_mlir
        declared = DeclaredTypes.of(parameter, from_mlir)
        is_accepted = declared.accepts(name_of(value.array.dtype))
        # An MLIR function needs the shape of an array, so that keeps its type if it can.
        if case.reinterpret and (parameter.binding or not is_accepted):
            return value.raw.data
        if migration.means_bytes(case, value, parameter, declared):
            self._case_values.needs_version_1 = True
            return value.raw.data
        if value.records is not None:
            return value.records
        if value.layout:
            return value.raw.data
        if is_accepted:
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
        return is_function(kernel) and kernel.runner.convention.is_scalar(index)

    def _push(self, texts: ArgumentTexts, given: list[Any]) -> dict[str, Any] | None:
        """Return the push constants, and put each pointer's target there or in its block."""
        push = parse_constants(texts.push, "--push")
        for index, parameter in enumerate(self.parameters):
            if parameter.is_pointer:
                holder, path = texts.nested.get(index, (None, (parameter.name or "",)))
                if holder is not None and not isinstance(given[holder], dict):
                    block = self.values[holder]
                    assert block.layout is not None
                    given[holder] = unpack(block.layout, block.raw.tobytes(), 0)
                outer: Any = push if holder is None else given[holder]
                for key in path[:-1]:
                    outer = outer[key]
                outer[path[-1]] = given[index]
        return push or None

    def _guess_grid(self, width: int) -> tuple[tuple[int, int, int], str]:
        """Return a grid of workgroups this wide that covers the outputs, and a note on it."""
        program, bindings = self._bindings()
        arrays = [
            grids.BoundArray(self.labels[n], self.parameters[n], binding, self.values[n].array)
            for n, binding in bindings.items()
        ]
        if migration.keeps_its_guessed_grid(self._case_values.case):
            groups, note = grids.for_largest_output(arrays, width)
        else:
            groups, note = grids.guess(program, arrays)
        return (groups, 1, 1), note

    def _bindings(self) -> tuple[Program, dict[int, Binding]]:
        """Return the one kernel that is launched, and the binding of each argument that has one."""
        kernel: Any = self.kernel
        if isinstance(kernel, Kernel):
            pairs = enumerate(self.parameters)
            return kernel.program, {n: x.binding for n, x in pairs if x.binding}
        from vkrun.executable.steps import Dispatch

        [dispatch] = [step for step in self.lowering.steps if isinstance(step, Dispatch)]
        program = kernel.runner.kernels.program(dispatch.module)
        return program, dict(zip(dispatch.buffers, program.entry.bindings, strict=True))

    def _expectation(self, text: str) -> Expectation:
        key, body = split_prefix(text)
        if key is None:
            raise InputError(f"an expectation is ARG:VALUE, as in 2:1,2,3; got {quoted(text[:40])}")
        if key.startswith("$"):
            context = self._case_values.context
            what, actual = f"buffer {printable(key)}", self._case_values.shared(key)
        else:
            index = find_argument(key, self.parameters)
            what, actual, context = self.labels[index], self.values[index], self._context(index)
        with about(f"the expectation for {what}"):
            return parse_expectation(what, actual, body, context, self._case_values)
