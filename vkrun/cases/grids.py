"""The grid of a step: the one that it states, or else a guess.

The guess is one invocation for each element of the largest written buffer. It is taken only where
the kernel's own indices show that it leaves no element out.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vkrun.base.errors import InputError, counted, quoted
from vkrun.cases.case import Step
from vkrun.runtime.arguments.parameters import Parameter
from vkrun.runtime.kernels.launchable import Runnable
from vkrun.runtime.launch import checks
from vkrun.runtime.launch.program import Program
from vkrun.spirv import interface
from vkrun.spirv.generated_grammar import BuiltIn, Decoration, Op
from vkrun.spirv.interface import Binding
from vkrun.values.dtypes import Array

# Through these, several invocations can arrive at one index.
_DIVISIONS = {
    *(Op.UDiv, Op.SDiv, Op.ShiftRightLogical, Op.ShiftRightArithmetic),
    *(Op.BitFieldUExtract, Op.ConvertFToU, Op.ConvertFToS),
}
_MAX_COMPONENTS = 4


class BoundArray(NamedTuple):
    """One argument of a launch, with the binding through which the kernel sees it."""

    label: str
    parameter: Parameter
    binding: Binding
    array: Array


def stated_grid(step: Step, kernel: Runnable) -> tuple[int, int, int] | None:
    """Return the grid that a step gives, or None if it needs none or one may be guessed."""
    name, size = quoted(kernel.name), kernel.local_size
    if step.grid is not None and step.threads is not None:
        raise InputError("give either --grid or --threads, not both")
    if size is None:
        if step.grid is not None or step.threads is not None:
            raise InputError(f"{name} has its own grid: leave out --grid and --threads")
        return None
    if step.threads is not None:
        return checks.grid_for(step.threads, size)
    if step.grid is not None:
        return checks.as_triple(step.grid, "grid")
    if kernel.reads_yz:
        raise InputError(
            f"kernel {name} reads the y or z of its position, so its grid cannot be guessed: "
            "give --grid or --threads"
        )
    return None


def for_largest_output(arrays: Sequence[BoundArray], width: int) -> tuple[int, str]:
    """Return enough workgroups of this width for the largest written buffer, and a note on it."""
    counts = {x.label: _element_count(x.parameter, x.array) for x in arrays if x.parameter.written}
    if not counts:
        return 1, "no grid given: using 1 workgroup, since the kernel writes no buffer"
    label = max(counts, key=counts.__getitem__)
    groups, elements = -(-counts[label] // width), counted(counts[label], "element")
    using = f"using {counted(groups, 'workgroup')} of {width}"
    return groups, f"no grid given: {using} to cover the {elements} of {label}"


def guess(program: Program, arrays: Sequence[BoundArray]) -> tuple[int, str]:
    """Return a number of workgroups and a note on it, or refuse if that may leave elements out."""
    module, width = program.analysis.module, program.entry.local_size[0]
    usage = program.analysis.usage(program.entry.function)
    built_ins = {module.decoration(each, Decoration.BuiltIn) for each in usage.users}
    if built_ins.isdisjoint([BuiltIn.GlobalInvocationId, BuiltIn.WorkgroupId]):
        return 1, "no grid given: using 1 workgroup, since all would do the same"
    if program.from_mlir:  # It packs bytes as it does other narrow integers, so each is an element.
        arrays = [x._replace(array=_signed(x.array)) for x in arrays]
    groups, note = for_largest_output(arrays, width)
    reach, further = (program.bounds.reach((x, 1, 1)) for x in (groups, groups + 1))
    arrays = [each for each in arrays if each.binding.read or each.binding.written]
    unknown, full = [], []  # In a full array, one more workgroup would go past the end.
    for each in arrays:
        variable = each.binding.variables[0] if len(each.binding.variables) == 1 else None
        if variable not in reach or variable not in further:
            unknown.append(each)
            continue
        for array, count in reach[variable].items():
            if step := further[variable][array] - count:  # What one more workgroup adds.
                if (array.length or _runtime_length(each)) - count >= math.ceil(step / width):
                    raise _refusal(program, groups, each, "would leave out some")
                full.append(each.label)
    outputs = [each.label for each in arrays if each.binding.written]
    if outputs and {*outputs} <= {*full}:  # No further workgroup could change the result.
        return groups, note
    # An unknown index is taken to advance with each invocation, unless several may share one.
    may_lag = BuiltIn.WorkgroupId in built_ins or (
        not full and any(each.opcode in _DIVISIONS for each in usage.instructions())
    )
    for each in unknown:
        count = max(_element_count(each.parameter, each.array), _longest(each.binding.block))
        if may_lag or count > groups * width:
            raise _refusal(program, groups, each, "might leave out some")
    return groups, note


def _signed(array: Array) -> Array:
    return array.view(np.int8) if array.dtype == np.uint8 else array


def _refusal(program: Program, groups: int, array: BoundArray, effect: str) -> InputError:
    size = f"{counted(groups, 'workgroup')} of {program.entry.local_size[0]}"
    return InputError(
        f"the grid of {program.title} cannot be guessed, since {size} {effect} elements of "
        f"{array.label}: give --grid or --threads"
    )


def _runtime_length(bound: BoundArray) -> int:
    """Return the length that a buffer's size gives to its last array."""
    assert bound.binding.block is not None
    return (bound.array.nbytes - bound.binding.block.members[-1].offset) // bound.binding.stride


def _longest(layout: interface.Type | None) -> int:
    """Return the length of the longest array of fixed size in a type. Vectors do not count."""
    if isinstance(layout, interface.Struct):
        return max((_longest(each.type) for each in layout.members), default=0)
    if isinstance(layout, interface.Array):
        length = layout.length or 0
        return max(length if length > _MAX_COMPONENTS else 0, _longest(layout.element))
    return 0


def _element_count(parameter: Parameter, array: Array) -> int:
    """Return how many invocations a buffer takes, at one element of its last array each."""
    binding = parameter.binding
    if binding is None:
        return array.size
    if binding.image:
        return array.shape[min(len(binding.image.axes), array.ndim) - 1] if array.ndim else 1
    last = binding.last_array
    if last is None or binding.block is None:
        return 1
    if binding.element in ("i32", "u32") and last.stride == 4 and array.dtype != np.uint8:
        return array.size if len(binding.block.members) == 1 else array.nbytes // 4
    return max(-((binding.block.members[-1].offset - array.nbytes) // last.stride), 0)
