"""Moving what depends on weights alone to the steps at load, and dropping what nothing reads."""

import dataclasses
from collections.abc import Mapping

from xdsl.ir import SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch import editing
from vkrun.compilers.mlir.dispatch.graph import AtLoad, DispatchGraph, Step
from vkrun.compilers.mlir.dispatch.linalg import fusion, nests
from vkrun.compilers.mlir.dispatch.regions import LinalgRegion
from vkrun.compilers.mlir.dispatch.roots import BufferRoot
from vkrun.executable.function import Global, GlobalPart
from vkrun.executable.sizes import Size
from vkrun.executable.steps import Allocate

_SMALL_BYTES = 64 << 10  # A larger result is kept only if its inputs were as large.


def fold(graph: DispatchGraph) -> DispatchGraph:
    """Return the graph in which each region of constants runs once, and writes globals."""
    constants = {
        x.buffer: x.nbytes for each in graph.globals if not each.is_mutable for x in each.parts
    }
    temporaries = {x.buffer: x.nbytes for x in graph.steps if isinstance(x, Allocate)}
    steps, folded = list[Step](), dict[int, int]()
    for step in graph.steps:
        results = _results_of(step, graph, temporaries) if isinstance(step, LinalgRegion) else None
        if results is None or not isinstance(step, LinalgRegion):
            steps.append(step)
        elif not any(_is_read(value) for value in results):
            if any(ir.find(op, "cf.assert") for op in step.ops):
                steps.append(step)
        else:
            own = {root.number: nbytes for root, nbytes in results.values()}
            inputs = _constant_bytes(step, constants)
            if inputs is not None and sum(own.values()) <= max(inputs, _SMALL_BYTES):
                # A strategy may part the ops, and then needs the temporaries between them.
                numbers = (x.number for x in _written_roots(step, graph) if x.number not in own)
                inner = [Allocate(number, temporaries[number]) for number in numbers]
                constants, folded, step = constants | own, folded | own, AtLoad([*inner, step])
            steps.append(step)
    steps = [x for x in steps if not (isinstance(x, Allocate) and x.buffer in folded)]
    added = (Global([GlobalPart(*each)], None) for each in folded.items())
    return dataclasses.replace(graph, steps=steps, globals=[*graph.globals, *added])


def _written(region: LinalgRegion) -> list[SSAValue]:
    touched = (each for member in region.group for each in member.nest.touched)
    return [*dict.fromkeys(value for value, _, writes in touched if writes)]


def _written_roots(region: LinalgRegion, graph: DispatchGraph) -> list[BufferRoot]:
    return [x for x in map(graph.roots.get, _written(region)) if isinstance(x, BufferRoot)]


def _results_of(
    region: LinalgRegion, graph: DispatchGraph, temporaries: Mapping[int, Size]
) -> dict[SSAValue, tuple[BufferRoot, int]] | None:
    """Return what a region stores, if those are static temporaries that nothing else writes."""
    stored, found = fusion.stored_buffers(region.group), {}
    if not all(member.nest.vectorises for member in region.group):
        return None
    for value in _written(region):
        root = graph.roots.get(value)
        nbytes = temporaries.get(root.number) if isinstance(root, BufferRoot) else None
        if not (isinstance(root, BufferRoot) and isinstance(nbytes, int) and nbytes):
            return None
        others = (op for op in editing.users_of(value) if op not in region.ops)
        if any(editing.may_write(op, value) for op in others):
            return None
        if value in stored:
            found[value] = root, nbytes
    return found or None


def _is_read(temporary: SSAValue) -> bool:
    """Return whether an op needs its elements. A pooling takes only the shape of its window."""
    return any(
        ir.name_of(op) not in nests.NAMES
        or any(root is temporary and (not x or x.reads) for root, x, _ in nests.nest_of(op).touched)
        for op in editing.users_of(temporary)
    )


def _constant_bytes(region: LinalgRegion, constants: Mapping[int, int]) -> int | None:
    """Return the size of all that a region reads, or None unless that is constant."""
    written, total = _written(region), 0
    for value, root in region.fingerprint.roots.items():
        if not isinstance(root, BufferRoot):
            return None
        if value not in written:
            if root.number not in constants:
                return None
            total += constants[root.number]
    return total
