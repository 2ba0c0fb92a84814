"""Checking a launch against the kernel's interface and the device's limits."""

import math
import operator
from collections.abc import Container, Sequence
from typing import Any

from vkrun.backends.descriptors import DESCRIPTOR_KINDS
from vkrun.backends.protocol import IndirectGrid
from vkrun.backends.target import Target, Triple
from vkrun.base.errors import InputError, MissingFeatureError, UnsupportedError, counted, printable
from vkrun.runtime.arguments.element_types import DeclaredTypes
from vkrun.runtime.arguments.memref import Span
from vkrun.runtime.arguments.parameters import Parameter, label
from vkrun.runtime.arguments.textures import texture_of
from vkrun.runtime.launch.program import Program
from vkrun.runtime.launch.sequence import KernelUse, LaunchSequence
from vkrun.spirv.module import malformed

_FLOAT_ADDITION = frozenset(["shaderBufferFloat32AtomicAdd", "shaderSharedFloat32AtomicAdd"])


class TooSmallError(InputError):
    """An argument has fewer bytes than the kernel declares."""


def emulates_float_addition(program: Program, target: Target) -> bool:
    """Return whether the kernel's atomic additions of f32 must become loops here, and can."""
    is_needed = target.emulates and program.entry.features & _FLOAT_ADDITION - target.features
    return bool(is_needed) and program.can_add_by_swapping


def check_capabilities(title: str, needed: Sequence[str], target: Target, device: str) -> None:
    """Raise unless the device has these SPIR-V capabilities or extensions."""
    needs = [
        f"{feature} (for {name})" if (feature := target.lacking.get(name)) else printable(name)
        for name in needed
        if name not in target.capabilities
    ]
    if needs:
        raise MissingFeatureError(
            f"{title} needs {', '.join(needs)}, which {device} does not offer"
        )


def check_program(program: Program, target: Target, device: str) -> None:
    entry, reflection, title = program.entry, program.reflection, program.title
    if reflection.version > target.spirv_version:
        needed, offered = ("{}.{}".format(*v) for v in (reflection.version, target.spirv_version))
        raise MissingFeatureError(f"{title} is SPIR-V {needed}; {device} takes up to {offered}")
    capabilities, offered_features = target.capabilities, target.features
    if emulates_float_addition(program, target):
        capabilities |= {"AtomicFloat32AddEXT", "SPV_EXT_shader_atomic_float_add"}
        offered_features |= _FLOAT_ADDITION
    for declared in reflection.capabilities, reflection.extensions:
        check_capabilities(title, declared, target._replace(capabilities=capabilities), device)
    if features := sorted(entry.features - offered_features):
        raise MissingFeatureError(
            f"{title} needs {', '.join(features)}, which {device} does not offer"
        )
    if unknown := program.analysis.module.unknown_opcodes:
        raise malformed(f"it has an instruction with the unknown opcode {min(unknown)}")
    for matrix in entry.cooperative_matrices:
        if matrix not in target.cooperative_matrices:
            offered = ", ".join(map(str, target.cooperative_matrices)) or "none"
            raise MissingFeatureError(
                f"{title} multiplies cooperative matrices as {matrix}; {device} offers: {offered}"
            )
    lanes = program.subgroup_size or target.subgroup_size
    if program.uses_matrices and entry.local_size[0] % lanes:
        raise MissingFeatureError(
            f"{title} has cooperative matrices, so its local size along x ({entry.local_size[0]}) "
            f"must be a multiple of the subgroup size of {device} ({lanes})"
        )
    _check_subgroup_size(program, target, device)
    _check_counts(program, program.parameters, target, device)
    sizes = zip("xyz", entry.local_size, target.max_local_size, strict=True)
    amounts = [
        *((f"invocations along {axis} in a workgroup", size, most) for axis, size, most in sizes),
        ("invocations in a workgroup", math.prod(entry.local_size), target.max_invocations),
        ("bytes of workgroup memory", entry.workgroup_bytes, target.max_workgroup_bytes),
        ("bytes of push constants", entry.push_constant_bytes, target.max_push_bytes),
    ]
    _check_limits(program, amounts, device)


def _check_subgroup_size(program: Program, target: Target, device: str) -> None:
    size, (width, *_) = program.subgroup_size, program.entry.local_size
    if size is None:
        return
    if size not in target.subgroup_sizes:
        offered = ", ".join(map(str, target.subgroup_sizes))
        has = (
            f"has subgroups of {offered}"
            if offered
            else f"cannot promise any, and reports {target.subgroup_size}"
        )
        raise MissingFeatureError(f"{program.title} needs subgroups of {size}; {device} {has}")
    if width % size and program.requests.subgroup_size:  # Its compiler has counted on that.
        raise InputError(
            f"{program.title} has a local size of {width} along x, which cannot be made of full "
            f"subgroups of {size}"
        )
    most = size * target.max_sized_subgroups
    invocations = math.prod(program.entry.local_size)
    _check_limits(program, [(f"invocations in subgroups of {size}", invocations, most)], device)


def _check_counts(
    program: Program, parameters: Sequence[Parameter], target: Target, device: str
) -> None:
    kinds = [parameter.binding.kind for parameter in parameters if parameter.binding]
    amounts = [
        (f"{kind.noun}s", kinds.count(name), kind.max_count(target))
        for name, kind in DESCRIPTOR_KINDS.items()
    ]
    _check_limits(program, amounts, device)


def _check_limits(program: Program, amounts: list[tuple[str, int, int]], device: str) -> None:
    for what, amount, limit in amounts:
        if amount > limit:
            allowed = f"the limit of {device} is {limit:,}" if limit else f"{device} has none"
            raise UnsupportedError(f"{program.title} needs {what} ({amount:,}); {allowed}")


def as_triple(value: Any, what: str) -> Triple:
    try:
        sizes = [*map(operator.index, value if hasattr(value, "__len__") else [value])]
    except TypeError:
        sizes = []
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0:
        raise InputError(
            f"the {what} must be one to three whole numbers, none negative; got {value!r}"
        )
    x, y, z = *sizes, *[1] * (3 - len(sizes))
    return x, y, z


def chosen_grid(title: str, grid: object, threads: object, local_size: Triple) -> Triple:
    if (grid is None) == (threads is None):
        raise InputError(f"{title} needs either grid= (workgroups) or threads= (invocations)")
    return as_triple(grid, "grid") if threads is None else grid_for(threads, local_size)


def grid_for(threads: object, local_size: Triple) -> Triple:
    counts = as_triple(threads, "thread count")
    x, y, z = (-(-n // size) for n, size in zip(counts, local_size, strict=True))
    return x, y, z


def check_grids(sequence: LaunchSequence, target: Target, device: str) -> None:
    for stage, grid, _ in sequence.work:
        if isinstance(grid, IndirectGrid):
            continue
        for axis, size, limit in zip("xyz", grid, target.max_grid, strict=True):
            if size > limit:
                raise UnsupportedError(
                    f"the grid of {sequence.uses[stage].program.title} has {size:,} workgroups "
                    f"along {axis}; the limit of {device} is {limit:,}: use larger workgroups, or "
                    "more than one axis"
                )


def check_owner(sequence: LaunchSequence, storages: Container[object]) -> None:
    for _, grid, _ in sequence.work:
        if isinstance(grid, IndirectGrid) and grid.storage not in storages:
            raise InputError("the grid is a Buffer of another device")
    for use in sequence.uses:
        for index, span in enumerate(sequence.spans_of(use)):
            if span.storage is not None and span.storage not in storages:
                raise InputError(
                    f"argument {index} of {use.program.title} is a Buffer of another device: "
                    "load the kernel with the `device=` that made the buffer"
                )


def check_pointers(sequence: LaunchSequence) -> None:
    for use in sequence.uses:
        for index, span in enumerate(sequence.spans_of(use)):
            if span.size and not (span.storage or span.start):
                what = label(index, use.parameters[index])
                raise InputError(f"{what} of {use.program.title} is a null pointer")


def check_arguments(sequence: LaunchSequence, target: Target, device: str) -> None:
    for use in sequence.uses:
        _check_spans(use, sequence.spans_of(use), target, device)


def _check_spans(use: KernelUse, spans: Sequence[Span], target: Target, device: str) -> None:
    program, parameters = use.program, use.parameters
    _check_counts(program, parameters, target, device)
    for index, (parameter, span) in enumerate(zip(parameters, spans, strict=True)):
        binding, what = parameter.binding, label(index, parameter)
        assert binding is not None
        size, kind = span.size, DESCRIPTOR_KINDS[binding.kind]
        if parameter.is_pointer and not size:
            continue  # The caller has given an address.
        if binding.image:
            texture_of(binding.image, span, what)
        else:
            declared = DeclaredTypes.of(parameter, program.from_mlir)
            declared.check(span.format, what, f"{program.title} declares {binding.block}")
        if binding.usable_size(size) < binding.min_size:
            raise TooSmallError(
                f"{what} has {counted(size, 'byte')}; {program.title} needs "
                f"{binding.min_size:,} ({binding.block})"
            )
        if span.read_only and binding.written:
            raise InputError(
                f"{what} is read-only, but {program.title} writes it: pass a writable array"
            )
        limit = kind.max_bytes(target)
        if size > limit:
            raise UnsupportedError(
                f"{what} of {program.title} has {size:,} bytes; the limit of {device} for a "
                f"{kind.noun} is {limit:,}"
            )
