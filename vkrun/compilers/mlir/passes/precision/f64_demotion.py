"""The f64 that exporters leave in models of f32, for devices that have none."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from xdsl.dialects import builtin
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.rewriter import Rewriter

from vkrun.base.errors import MissingFeatureError
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.compilers.options import Options


@contextlib.contextmanager
def where_needed(function: Operation, target: CompileTarget, options: Options) -> Iterator[None]:
    """Around the lowering of a function, so that a refusal can name the way out."""
    _fold_constants(function)
    is_lacking = "Float64" not in target.capabilities
    if is_lacking and options.fast_math and _can_narrow(function):
        _narrow(function)
    try:
        yield
    except MissingFeatureError as error:
        if is_lacking and "Float64" in str(error) and _can_narrow(function):
            raise MissingFeatureError(f"{error}: --fast-math computes f64 in f32 there") from None
        raise


def _fold_constants(root: Operation) -> None:
    """Round each constant that is only narrowed. MLIR does that only where nothing is lost."""
    for op in ir.find(root, "arith.truncf"):
        value, element = ir.constant_of(op.operands[0]), str(op.results[0].type)
        if (
            isinstance(value, float)
            and element in ("f16", "f32")
            and not ir.get(op, "roundingmode")
        ):
            attributes = {"value": _rounded(value, element)}
            folded = ir.create("arith.constant", (), [element], attributes, (), op.location)
            Rewriter.replace_op(op, folded)


def _can_narrow(function: Operation) -> bool:
    """Not if callers or the bits of a value would show it."""
    seen: list[SSAValue] = [*ir.body_of(function).args]
    for op in ir.reached(function):
        if ir.name_of(op).endswith(("bitcast", "memref.view", "memref.get_global")):
            seen += *op.operands, *op.results
    return all(ir.element_of(value.type) != "f64" for value in seen)


def _narrow(function: Operation) -> None:
    """Compute and store in f32 whatever the function has in f64."""
    called = [ir.lookup(x, ir.get(x, "kernel")) for x in ir.find(function, "gpu.launch_func")]
    for op in dict.fromkeys(x for root in (function, *called) for x in ir.reached(root)):
        arguments = (x for region in op.regions for block in region.blocks for x in block.args)
        for value in [*op.results, *arguments]:
            if ir.element_of(value.type) == "f64":
                Rewriter.replace_value_with_new_type(value, _narrowed(value.type))
                if ir.name_of(op) == "arith.constant":
                    op.properties["value"] = _constant(ir.get(op, "value"))


def _narrowed(type_: Attribute) -> Attribute:
    return ir.attribute(str(type_).replace("f64", "f32"))


def _constant(value: Any) -> Attribute:
    if isinstance(value, ir.Dense):
        digits = value.values().astype(np.float32).tobytes().hex()
        return ir.Dense((f'"0x{digits}"', _narrowed(value.data[1])))
    return _rounded(value, "f32")


def _rounded(value: float, element: str) -> Attribute:
    number = float(np.array(value).astype(ir.dtype_of(element)))
    return builtin.FloatAttr(number, builtin.f16 if element == "f16" else builtin.f32)
