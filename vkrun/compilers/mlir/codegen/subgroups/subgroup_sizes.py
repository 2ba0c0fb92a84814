"""Choosing the size of a kernel's subgroups, and whether the device's own can serve.

Each choice but the one in force has the kernel generated again.
"""

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.converter import Converter, has_collectives
from vkrun.compilers.mlir.codegen.core.interface import StaleKernelError
from vkrun.compilers.mlir.codegen.subgroups import emulation
from vkrun.compilers.mlir.codegen.subgroups.emulation import WARP

_MOST_LANES = 128
_IDS = "gpu.lane_id", "gpu.subgroup_id", "gpu.num_subgroups"


def start(c: Converter, kernel: Operation, stated: int | None) -> None:
    """Set up a kernel that the user has written, with the size that is stated for it, if any."""
    c.interface.subgroup_size = stated
    c.interface.reconverges = has_collectives(kernel)
    if _has_no_device(c):
        return
    if stated:
        _resize(c, stated)
    if not c.target.reconverges and _has_collectives_in_branches(kernel):
        emulation.begin(c, emulation.lanes_of(c))
    if c.target.misnumbers_subgroups and _has_subgroups_across_rows(c, kernel):
        emulation.begin(c, emulation.lanes_of(c))


def fit_exchange(c: Converter, width: int) -> None:
    """Choose subgroups that suit an exchange across so many lanes, unless their size is stated."""
    if not c.interface.subgroup_size and width <= _MOST_LANES:
        c.interface.widest_exchange = max(c.interface.widest_exchange, width)
        if width > emulation.lanes_of(c):
            _resize(c, 1 << (width - 1).bit_length())
        elif width > WARP // 2 and c.interface.most_invocations > WARP:
            narrow_to_warps(c)
    if width > 1 and not c.target.fills_subgroups:
        emulation.begin(c, emulation.lanes_of(c))


def narrow_to_warps(c: Converter) -> None:
    """Give code that is written for warps 32 lanes, on a device such as AMD's that has more."""
    is_free = not (c.interface.subgroup_size or c.interface.emulated_lanes or _has_no_device(c))
    if is_free and c.interface.widest_exchange <= WARP < c.target.subgroup_size:
        _resize(c, WARP)


def _has_no_device(c: Converter) -> bool:
    return not c.target.is_a_device


def _resize(c: Converter, lanes: int) -> None:
    """Require so many lanes from the driver if it offers them, and else emulate them."""
    if lanes == emulation.lanes_of(c):
        return
    if c.interface.emulated_lanes or not _can_require(c, lanes):
        emulation.begin(c, lanes)
    else:
        c.interface.required_lanes = lanes
        raise StaleKernelError


def _can_require(c: Converter, lanes: int) -> bool:
    width = c.interface.local_size[0]
    is_made_of_them = isinstance(width, int) and width % lanes == 0
    fits = c.interface.most_invocations <= lanes * c.target.max_sized_subgroups
    return lanes in c.target.subgroup_sizes and is_made_of_them and fits


def _has_subgroups_across_rows(c: Converter, kernel: Operation) -> bool:
    """Whether the kernel uses subgroups, and one may span two rows of its workgroup."""
    width, *others = c.interface.local_size
    if others == [1, 1] or (isinstance(width, int) and width % c.target.subgroup_size == 0):
        return False
    return has_collectives(kernel) or any(ir.name_of(op) in _IDS for op in ir.reached(kernel))


def _has_collectives_in_branches(kernel: Operation) -> bool:
    """Whether lanes meet in a place that only a part of the workgroup may reach."""

    def may_diverge(op: Operation) -> bool:
        if ir.name_of(op) == "scf.for":
            return any(ir.constant_of(bound) is None for bound in op.operands[:3])
        return bool(op.regions) and ir.name_of(op).startswith("scf.")

    return any(may_diverge(op) and has_collectives(op) for op in ir.reached(kernel))
