"""Definitions of arithmetic on floats of 8 bits, which LLVM can only store.

An op is computed in f64. Its operands and its result are looked up in a table of all the values.
"""

import numpy as np
from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.host.definitions.functions import DEFINITION_PREFIX, Definitions
from vkrun.compilers.mlir.ir.printer import NAME_KEY
from vkrun.compilers.mlir.ir.writer import FunctionWriter, Term, listed
from vkrun.executable.function import EIGHT_BIT_FLOATS

_ON_BITS = "arith.constant", "arith.select", "arith.bitcast"


def users_in(module: Operation) -> list[Operation]:
    """Return the ops that compute with such floats, outside the definitions."""
    functions = ir.find(module, "func.func")
    own = (x for x in functions if not ir.get(x, "sym_name").startswith(DEFINITION_PREFIX))
    return [
        op
        for op in (op for function in own for op in function.walk())
        if ir.name_of(op).startswith(("arith.", "math.")) and ir.name_of(op) not in _ON_BITS
        if any(ir.element_of(x.type) in EIGHT_BIT_FLOATS for x in (*op.operands, *op.results))
    ]


def define(module: Operation, definitions: Definitions) -> None:
    """Replace those of them that work on scalars or on vectors."""
    for op in users_in(module):
        if not any(map(ir.is_tensor, op.operands)):
            definitions.replace(op, _in_f64)


def _in_f64(f: FunctionWriter, op: Operation, *operands: Term) -> Term:
    name, element = ir.name_of(op), ir.element_of(op.results[0].type)
    entries = {**op.attributes, **op.properties}.items()
    attributes = listed([f"{key} = {value}" for key, value in entries if key != NAME_KEY])

    def compute(*scalars: Term) -> Term:
        wide = [_decoded(f, x) if ir.is_float(x.type) else x for x in scalars]
        result, type_ = wide[0], "f64" if ir.is_float(element) else element
        if name not in ("arith.extf", "arith.truncf"):
            types = f"({listed([each.type for each in wide])}) -> {type_}"
            result = f.let(f'"{name}"({listed(wide)}) {{{attributes}}} : {types}', type_)
        if element in EIGHT_BIT_FLOATS:
            return _encoded(f, result, element)
        return f.cast("truncf", result, element)

    return f.lanewise(operands, operands[0].like(element), compute)


def _values_of(element: str) -> list[float]:
    values: list[float] = (
        np.arange(256, dtype="u1").view(ir.dtype_of(element)).astype(float).tolist()
    )
    return values


def _table(f: FunctionWriter, numbers: list[float]) -> Term:
    return f.constant(
        f'dense<"0x{np.array(numbers).tobytes().hex()}">', f"tensor<{len(numbers)}xf64>"
    )


def _decoded(f: FunctionWriter, value: Term) -> Term:
    if value.type not in EIGHT_BIT_FLOATS:
        return f.cast("extf", value, "f64")
    code = f.cast("index_castui", f.cast("bitcast", value, "i8"), "index")
    return f.load(_table(f, _values_of(value.type)), [code])


def _encoded(f: FunctionWriter, value: Term, element: str) -> Term:
    """Return the nearest float. Its code is the number of midpoints that are below the value."""
    values = _values_of(element)
    sizes = [each for each in values[:128] if np.isfinite(each)]
    sizes.append(2 * sizes[-1] - sizes[-2])  # What rounds to this has overflowed.
    # A tie goes to the even code, so the midpoint above an odd one counts as a little lower.
    middles = [
        np.nextafter(x, 0) if n % 2 else x
        for n, x in enumerate(np.convolve(sizes, [0.5, 0.5], "valid"))
    ]
    size, table, code = (
        f.let(f"math.absf {value} : f64", "f64"),
        _table(f, middles),
        f.variable("i8"),
    )
    f.store(f.constant(0, "i8"), code)
    with f.loops([len(middles)]) as [n]:
        is_above = f.let(f"arith.cmpf ugt, {size}, {f.load(table, [n])} : f64", "i1")
        f.store(f.arith("addi", f.load(code), f.cast("extui", is_above, "i8")), code)
    nan = f.constant(max(n for n in range(129) if np.isnan(values[n])), "i8")
    result = f.select(f.let(f"math.isnan {value} : f64", "i1"), nan, f.load(code))
    is_negative = f.compare("slt", f.cast("bitcast", value, "i64"), 0)
    if np.isnan(values[128]):  # There is no -0.0.
        is_negative = f.arith("andi", is_negative, f.compare("ne", result, 0))
    return f.cast("bitcast", f.select(is_negative, f.arith("ori", result, -128), result), element)
