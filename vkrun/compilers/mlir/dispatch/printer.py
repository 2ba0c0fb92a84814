"""A `DispatchGraph` as text, for `--dump-ir` and for tests."""

from collections.abc import Iterable, Iterator, Sequence

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch import regions
from vkrun.compilers.mlir.dispatch.graph import (
    AtLoad,
    DispatchGraph,
    HostIf,
    HostLoop,
    RegionDispatch,
    Step,
)
from vkrun.compilers.mlir.dispatch.regions import (
    LinalgRegion,
    MergedRegion,
    Region,
    ScheduledRegion,
)
from vkrun.compilers.mlir.dispatch.roots import BufferRoot
from vkrun.executable.steps import Allocate, Read, Require, RequireInside


def to_text(graph: DispatchGraph) -> str:
    """Return a line for each buffer and each step."""
    buffers = (
        f"buffer {root.number} {root.name}: {ir.spelled(value.type)}"
        for value, root in graph.roots.items()
        if isinstance(root, BufferRoot)
    )
    lines = _indented([*buffers, *_lines_of(graph.steps)])
    return "\n".join([f"graph @{graph.name}:", *lines, ""])


def _lines_of(steps: Sequence[Step]) -> Iterator[str]:
    for step in steps:
        match step:
            case Allocate(buffer, nbytes):
                yield f"allocate buffer {buffer}: {nbytes} bytes"
            case Read(variable, buffer):
                yield f"read {variable} from buffer {buffer}"
            case Require(comparison, left, right, message):
                yield f"require {comparison}({left}, {right}): {message}"
            case RequireInside(position, extents, size, subject):
                yield f"require {position} < {size} over [{_listed(extents)}]: {subject}"
            case LinalgRegion():
                yield _describe(step)
            case RegionDispatch(region, grid, workgroup_size):
                groups = "the caller's grid" if grid is None else f"[{_listed(grid)}]"
                yield f"dispatch {groups} x [{_listed(workgroup_size)}]: {_describe(region)}"
            case HostIf(condition, then, otherwise):
                yield from (f"if {condition}:", *_indented(_lines_of(then)))
                yield from ("else:", *_indented(_lines_of(otherwise))) if otherwise else ()
            case HostLoop(variable, start, stop, stride, body):
                yield f"for {variable} in range({start}, {stop}, {stride}):"
                yield from _indented(_lines_of(body))
            case AtLoad(body):
                yield from ("at load:", *_indented(_lines_of(body)))


def _describe(region: Region | LinalgRegion) -> str:
    if isinstance(region, ScheduledRegion):
        windows = (f"d{loop} from {start} to {stop}" for loop, start, stop in region.windows)
        assumed = [f"assuming {region.assumption}"] if region.assumption != 1 else []
        return _listed([_describe(region.linalg), region.schedule, *windows, *assumed])
    if isinstance(region, MergedRegion):
        return "; then ".join(map(_describe, region.parts))
    lines = f"lines [{_listed(regions.lines_of(region))}]"
    if not isinstance(region, LinalgRegion):
        return f"{ir.name_of(region.op)} of {lines}"
    digest, roots, *_ = region.fingerprint
    buffers = (root.number for root in roots.values() if isinstance(root, BufferRoot))
    return f"linalg {digest[:8]} of {lines} on buffers [{_listed(buffers)}]"


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]
