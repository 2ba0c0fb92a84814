"""The selector of an `scf.index_switch`, of which MLIR 22 compares only the low 32 bits."""

from xdsl.ir import Operation, SSAValue

from vkrun.base import integers
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.passes.manager import CompilationUnit


def clamp(unit: CompilationUnit) -> None:
    """Clamp each selector to just outside the range of its cases, where 32 bits tell enough."""
    for switch in ir.find(unit.module, "scf.index_switch"):
        cast = switch.operands[0].owner
        if isinstance(cast, Operation) and ir.name_of(cast) == "arith.index_castui":
            _select_with_sign(switch, cast.operands[0])
        cases = ir.get(switch, "cases") or [0]
        if max(map(abs, cases)) >= (1 << 31) - 1:
            raise ir.refusal(switch, "its cases must fit in 32 bits")
        above = ir.arith_before(switch, "maxsi", switch.operands[0], min(cases) - 1)
        switch.operands[0] = ir.arith_before(switch, "minsi", above, max(cases) + 1)


def _select_with_sign(switch: Operation, selector: SSAValue) -> None:
    """Make the selector and the cases signed.

    A `cf.switch` is lifted without signs, so its case -1 is the largest number of its width.
    """
    bits, cases = ir.bits_of(str(selector.type)), ir.get(switch, "cases")
    if bits >= 32 and cases and all(0 <= each < 1 << bits for each in cases):
        switch.properties["cases"] = ir.array("i64", (integers.wrap(each, bits) for each in cases))
        switch.operands[0] = ir.value_before(switch, "arith.index_cast", [selector], "index")
