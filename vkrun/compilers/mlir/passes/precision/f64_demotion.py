"""The f64 that exporters leave in models of f32, for devices that have none."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.rewriter import Rewriter

from vkrun.base.errors import MissingFeatureError
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.passes.manager import CompilationUnit
from vkrun.compilers.mlir.target import CompileTarget


def demote(unit: CompilationUnit) -> None:
    """Compute and store in f32 all that is in f64, if `--fast-math` is given on such a device."""
    if unit.options.fast_math and _can_demote(function := unit.entry_point(), unit.target):
        _retype(function)


@contextlib.contextmanager
def suggesting_fast_math(function: Operation, target: CompileTarget) -> Iterator[None]:
    """Add the way out to an error about f64, if `demote` would have avoided that error."""
    try:
        yield
    except MissingFeatureError as error:
        if "Float64" in str(error) and _can_demote(function, target):
            raise MissingFeatureError(f"{error}: --fast-math computes f64 in f32 there") from None
        raise


def _can_demote(function: Operation, target: CompileTarget) -> bool:
    """Return whether the device lacks f64, and no caller or bitcast would see that it is gone."""
    if "Float64" in target.capabilities:
        return False
    seen: list[SSAValue] = [*ir.body_of(function).args]
    for op in ir.reached(function):
        if ir.name_of(op).endswith(("bitcast", "memref.view", "memref.get_global")):
            seen += *op.operands, *op.results
    return all(ir.element_of(value.type) != "f64" for value in seen)


def _retype(function: Operation) -> None:
    """Change each f64 to f32, in the function and in all that it calls or launches."""
    called = [ir.lookup(x, ir.get(x, "kernel")) for x in ir.find(function, "gpu.launch_func")]
    for op in dict.fromkeys(x for root in (function, *called) for x in ir.reached(root)):
        arguments = (x for region in op.regions for block in region.blocks for x in block.args)
        for value in [*op.results, *arguments]:
            if ir.element_of(value.type) == "f64":
                Rewriter.replace_value_with_new_type(value, _demoted(value.type))
                if ir.name_of(op) == "arith.constant":
                    op.properties["value"] = _demoted_constant(ir.get(op, "value"))
        if ir.name_of(op) in ("arith.extf", "arith.truncf") and op.operand_types == op.result_types:
            Rewriter.replace_op(op, [], op.operands)


def _demoted(type_: Attribute) -> Attribute:
    return ir.attribute(str(type_).replace("f64", "f32"))


def _demoted_constant(value: Any) -> Attribute:
    if isinstance(value, ir.Dense):
        digits = value.values().astype(np.float32).tobytes().hex()
        return ir.Dense((f'"0x{digits}"', _demoted(value.data[1])))
    return ir.rounded_float(value, "f32")
