"""The arith and math ops, on each element type."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.compilers.mlir.helpers import DTYPES, has_type, kernel, load, need_type

LANES = 5  # A whole piece, and a scalar.


def apply(device, folder, element, operands, ops):
    """Run each op, which defines %r from %a and %b. `ops` gives its result's element type."""
    elements = sorted(set(ops.values()))
    memrefs = {each: f"memref<?x?x{each}>" for each in (element, *elements)}
    lines = [
        "%id = gpu.global_id x",
        f"%n = arith.constant {LANES} : index",
        "%i = arith.muli %id, %n : index",
    ]
    lines += [f"%c{n} = arith.constant {n} : index" for n in range(len(ops) + 2)]
    vector = f"vector<{LANES}x{element}>"
    lines += [
        f"%{x} = vector.load %in[%c{n}, %i] : {memrefs[element]}, {vector}"
        for n, x in enumerate("ab")
    ]
    for n, (op, result) in enumerate(ops.items()):
        typed = op.replace("$T", vector).replace("$R", f"vector<{LANES}x{result}>")
        lines.append(typed.replace("%r", f"%r{n}_").replace("%t", f"%t{n}_"))
        lines.append(
            f"vector.store %r{n}_, %{result}[%c{n}, %i] "
            f": {memrefs[result]}, vector<{LANES}x{result}>"
        )
    arguments = ", ".join([f"%in: {memrefs[element]}", *(f"%{x}: {memrefs[x]}" for x in elements)])
    count = len(operands[0])
    padded = np.stack([np.resize(each, -(-count // LANES) * LANES) for each in operands])
    outputs = {each: np.zeros((len(ops), padded.shape[1]), DTYPES[each]) for each in elements}
    function = load(folder, kernel(arguments, "\n".join(lines)), device)
    function(padded, *outputs.values(), grid=padded.shape[1] // LANES)
    return {op: outputs[result][n, :count] for n, (op, result) in enumerate(ops.items())}


def pairs(values, dtype):
    return [each.ravel().astype(dtype) for each in np.meshgrid(values, values)]


@pytest.mark.parametrize("element", ["i8", "i16", "i32", "i64"])
def test_integer_ops(device, tmp_path, element):
    need_type(device, element)
    bits = int(element[1:])
    top = (1 << bits - 1) - 1
    operands = pairs([-top - 1, -top, -100, -7, -1, 1, 2, 3, 96, top], DTYPES[element])
    operands[1][(operands[0] == -top - 1) & (operands[1] == -1)] = -2  # That quotient is undefined.

    def unsigned(x):
        return x % (1 << bits)

    def quotient(a, b):
        return abs(a) // abs(b) * (1 if a * b > 0 else -1)

    binary = {
        "addi": lambda a, b: a + b,
        "subi": lambda a, b: a - b,
        "muli": lambda a, b: a * b,
        "divsi": quotient,
        "remsi": lambda a, b: a - b * quotient(a, b),
        "floordivsi": lambda a, b: a // b,
        "ceildivsi": lambda a, b: -(-a // b),
        "divui": lambda a, b: unsigned(a) // unsigned(b),
        "remui": lambda a, b: unsigned(a) % unsigned(b),
        "ceildivui": lambda a, b: -(-unsigned(a) // unsigned(b)),
        "minui": lambda a, b: min(a, b, key=unsigned),
        "maxsi": max,
        "xori": lambda a, b: a ^ b,
    }
    ops = {f"%r = arith.{name} %a, %b : $T": (element, x) for name, x in binary.items()}
    seven = "%t = arith.constant dense<7> : $T\n%tn = arith.andi %b, %t : $T\n"
    ops |= {
        seven + "%r = arith.shli %a, %tn : $T": (element, lambda a, b: a << (b & 7)),
        seven + "%r = arith.shrsi %a, %tn : $T": (element, lambda a, b: a >> (b & 7)),
        seven + "%r = arith.shrui %a, %tn : $T": (element, lambda a, b: unsigned(a) >> (b & 7)),
        seven + "%r = math.ipowi %a, %tn : $T": (element, lambda a, b: a ** (b & 7)),
        "%t, %r = arith.mulsi_extended %a, %b : $T": (element, lambda a, b: a * b >> bits),
        "%t, %r = arith.mului_extended %a, %b : $T": (
            element,
            lambda a, b: unsigned(a) * unsigned(b) >> bits,
        ),
        "%t, %r = arith.addui_extended %a, %b : $T, $R": (
            "i1",
            lambda a, b: unsigned(a) + unsigned(b) >> bits,
        ),
        "%r = arith.cmpi ult, %a, %b : $T": ("i1", lambda a, b: unsigned(a) < unsigned(b)),
        "%r = arith.cmpi sge, %a, %b : $T": ("i1", lambda a, b: a >= b),
        "%r = arith.trunci %a : $T to $R": ("i1", lambda a, b: a & 1),
        "%r = math.absi %a : $T": (element, lambda a, b: abs(a)),
        "%r = math.ctpop %a : $T": (element, lambda a, b: unsigned(a).bit_count()),
        "%r = math.ctlz %a : $T": (element, lambda a, b: bits - unsigned(a).bit_length()),
        "%r = math.cttz %a : $T": (element, lambda a, b: (a & -a).bit_length() - 1),
        "%r = arith.sitofp %a : $T to $R": ("f32", lambda a, b: a),
        "%r = arith.uitofp %a : $T to $R": ("f32", lambda a, b: unsigned(a)),
    }
    if bits < 32:
        ops["%r = arith.extsi %a : $T to $R"] = "i32", lambda a, b: a
        ops["%r = arith.extui %a : $T to $R"] = "i32", lambda a, b: unsigned(a)
    if bits > 8:
        ops["%r = arith.trunci %a : $T to $R"] = "i8", lambda a, b: a
    found = apply(device, tmp_path, element, operands, {op: x for op, (x, _) in ops.items()})
    for op, (result, function) in ops.items():
        exact = list(map(function, *(each.tolist() for each in operands)))
        if result == "f32":
            assert_allclose(found[op], np.array(exact, float), rtol=2e-7, err_msg=op)
        else:
            wrapped = np.array([each % 2**64 for each in exact], np.uint64).astype(DTYPES[result])
            assert_array_equal(found[op], wrapped, op)


def test_booleans_are_one_bit_integers(device, tmp_path):
    a, b = operands = pairs([0, 1], bool)
    ops = {
        "%r = arith.addi %a, %b : $T": ("i1", a ^ b),
        "%r = arith.muli %a, %b : $T": ("i1", a & b),
        "%r = arith.xori %a, %b : $T": ("i1", a ^ b),
        "%r = arith.maxsi %a, %b : $T": ("i1", a & b),
        "%r = arith.cmpi slt, %a, %b : $T": ("i1", a & ~b),
        "%r = arith.cmpi ult, %a, %b : $T": ("i1", ~a & b),
        "%r = arith.extsi %a : $T to $R": ("i32", -1 * a),
        "%r = arith.uitofp %a : $T to $R": ("f32", 1.0 * a),
    }
    found = apply(device, tmp_path, "i1", operands, {op: x for op, (x, _) in ops.items()})
    for op, (_, expected) in ops.items():
        assert_array_equal(found[op], expected, op)


@pytest.mark.parametrize(
    ("element", "error"), [("f16", 1e-3), ("bf16", 0), ("f32", 3e-7), ("f64", 1e-15)]
)
def test_float_ops(device, tmp_path, element, error):
    need_type(device, element)
    values = [-np.inf, -101.5, -2.5, -0.3, 0.5, 1, 1.5, 3.14159, 77, np.inf, np.nan]
    operands = pairs(values, DTYPES[element])
    a, b = (each.astype(float) for each in operands)
    integer = f"i{element.lstrip('bf')}"
    with np.errstate(all="ignore"):
        results = {
            "arith.addf %a, %b": a + b,
            "arith.mulf %a, %b": a * b,
            "arith.divf %a, %b": a / b,
            "arith.negf %a": -a,
            "arith.maximumf %a, %b": np.maximum(a, b),
            "arith.minimumf %a, %b": np.minimum(a, b),
            "arith.maxnumf %a, %b": np.fmax(a, b),
            "arith.minnumf %a, %b": np.fmin(a, b),
            "math.absf %a": abs(a),
            "math.floor %a": np.floor(a),
            "math.ceil %a": np.ceil(a),
            "math.trunc %a": np.trunc(a),
            "math.roundeven %a": np.rint(a),
            "math.round %a": np.trunc(a + np.copysign(0.5, a)),
            "math.copysign %a, %b": np.copysign(a, b),
        }
        ops = {f"%r = {op} : $T": (element, x.astype(DTYPES[element])) for op, x in results.items()}
    special = np.array([-np.inf, 1, np.nan, 2, np.inf])
    patterns = [hex(x) for x in special.astype(DTYPES[element]).view(f"u{operands[0].itemsize}")]
    ops |= {
        f"%r = arith.constant dense<[{', '.join(patterns)}]> : $T": (
            element,
            np.resize(special, a.size),
        ),
        "%r = arith.cmpf olt, %a, %b : $T": ("i1", a < b),
        "%r = arith.cmpf uge, %a, %b : $T": ("i1", ~(a < b)),
        "%r = arith.cmpf one, %a, %b : $T": ("i1", (a < b) | (a > b)),
        "%r = arith.cmpf uno, %a, %b : $T": ("i1", np.isnan(a) | np.isnan(b)),
        "%r = math.isfinite %a : $T": ("i1", np.isfinite(a)),
    }
    if element != "f32":
        cast = "truncf" if element == "f64" else "extf"
        ops[f"%r = arith.{cast} %a : $T to $R"] = "f32", a.astype(np.float32)
    types = {op: x for op, (x, _) in ops.items()}
    to_integer = """%tf = math.isfinite %a : $T
        %t0 = arith.constant dense<0.0> : $T
        %tx = arith.select %tf, %a, %t0 : vector<5xi1>, $T
        %r = arith.fptosi %tx : $T to $R"""
    to_bits = "%r = arith.bitcast %a : $T to $R"
    types |= {to_integer: "i8", to_bits: integer if has_type(device, integer) else element}
    found = apply(device, tmp_path, element, operands, types)
    for op, (_, expected) in ops.items():
        assert_allclose(found[op].astype(float), expected.astype(float), rtol=error, err_msg=op)
    assert_array_equal(found[to_integer][np.isfinite(a)], np.trunc(a[np.isfinite(a)]))
    assert found[to_bits][~np.isnan(a)].tobytes() == operands[0][~np.isnan(a)].tobytes()


# The function, and the relative error. The driver's own trigonometry is only absolutely accurate.
FUNCTIONS = {
    **{
        name: (getattr(np, name), 1e-5) for name in ("exp", "exp2", "expm1", "sqrt", "cbrt", "tanh")
    },
    **{name: (getattr(np, name), 1e-5) for name in ("log", "log2", "log10", "log1p", "cosh")},
    **{name: (getattr(np, name), None) for name in ("sin", "cos", "tan", "sinh")},
    **{f"a{x}": (getattr(np, f"arc{x}"), None) for x in ("sin", "cos", "tan", "cosh", "tanh")},
    "asinh": (np.arcsinh, 1e-5),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 1e-5),
    "erf": (np.vectorize(math.erf), 1e-5),
    "erfc": (np.vectorize(math.erfc), 1e-4),
}


@pytest.mark.parametrize("element", ["f16", "f32", "f64"])
def test_math_functions(device, tmp_path, element):
    need_type(device, element)
    sizes = [1e-4, 0.01, 0.3, 0.49, 0.51, 0.9, 1.01, 1.3, 2, 3, 6, 9]
    operands = pairs([*sizes, 0, *np.negative(sizes)], DTYPES[element])
    a, b = (each.astype(float) for each in operands)
    with np.errstate(all="ignore"):
        ops = {f"%r = math.{name} %a : $T": (x(a), error) for name, (x, error) in FUNCTIONS.items()}
        ops["%r = math.powf %a, %b : $T"] = a**b, 1e-4
        ops["%r = math.atan2 %a, %b : $T"] = np.arctan2(a, b), None
        ops["%t, %r = math.sincos %a : $T"] = np.cos(a), None
        whole = f"%t = arith.constant dense<-3> : vector<{LANES}xi32>\n"
        ops[f"{whole}%r = math.fpowi %a, %t : $T, vector<{LANES}xi32>"] = a**-3, 1e-5
    found = apply(device, tmp_path, element, operands, dict.fromkeys(ops, element))
    limits = np.finfo(DTYPES[element])
    for op, (expected, error) in ops.items():
        defined = abs(expected) < float(limits.max) / 2
        rtol = max(error or 1e-3, 2 * float(limits.eps))
        atol = float(limits.tiny) + (1e-3 if error is None else 0)
        if element == "f64":
            rtol, atol = 1e-13, 1e-13 * (error is None)
        assert_allclose(found[op][defined].astype(float), expected[defined], rtol, atol, err_msg=op)
    assert np.isnan(found["%r = math.powf %a, %b : $T"][(a < 0) & (b % 1 != 0)]).all()


@pytest.mark.parametrize("element", ["f16", "f32", "f64"])
def test_math_functions_at_the_edges_of_their_domains(device, tmp_path, element):
    need_type(device, element)
    a = np.array([np.nan, -np.inf, np.inf, -8, -1, -0.0, 0, 0.5, 1, 2], DTYPES[element])
    ops = {f"%r = math.{name} %a : $T": x for name, (x, _) in FUNCTIONS.items()}
    found = apply(device, tmp_path, element, [a, a], dict.fromkeys(ops, element))
    if element != "f64" and "SwiftShader" in device.name:
        found["%r = math.exp %a : $T"][0] = np.nan  # The docs state this exception.
    with np.errstate(all="ignore"):
        wrong = {
            op: found[op].tolist()
            for op, function in ops.items()
            if not np.allclose(found[op], function(a.astype(float)), 5e-3, 2e-3, equal_nan=True)
        }
    assert wrong == {}


@pytest.mark.parametrize("element", ["f16", "bf16", "f32", "f64"])
def test_the_remainder_of_floats_is_exact(device, tmp_path, element):
    need_type(device, element)
    dtype, op = DTYPES[element], "%r = arith.remf %a, %b : $T"
    sizes = [0, 0.1, 0.3, 3, 5.5, 7, 1000, 2**24, 1e8, 1e10, 1e-40, 1e-310, np.inf, np.nan]
    patterns = np.random.default_rng(0).integers(0, 256, (2, 8000), np.uint8).view(dtype)
    with np.errstate(all="ignore"):
        a, b = np.concatenate([pairs([*sizes, *np.negative(sizes)], dtype), patterns], axis=1)
        expected = np.fmod(a.astype(float), b.astype(float))
        found = apply(device, tmp_path, element, [a, b], {op: element})[op].astype(float)
    assert_array_equal(found, expected)
    assert_array_equal(np.signbit(found[expected == 0]), np.signbit(expected[expected == 0]))


def test_bitcast_between_widths(device, tmp_path):
    body = """
      %c0 = arith.constant 0 : index
      %x = vector.load %a[%c0, %c0] : memref<2x3xf32>, vector<2x3xf32>
      %bytes = vector.bitcast %x : vector<2x3xf32> to vector<2x12xi8>
      %halves = vector.bitcast %bytes : vector<2x12xi8> to vector<2x6xi16>
      vector.store %bytes, %b[%c0, %c0] : memref<2x12xi8>, vector<2x12xi8>
      vector.store %halves, %c[%c0, %c0] : memref<2x6xi16>, vector<2x6xi16>
    """
    a = np.array([[1, -2.7, 3e9], [-1e-7, 0.1, 77]], np.float32)
    b, c = np.zeros((2, 12), np.int8), np.zeros((2, 6), np.int16)
    arguments = "%a: memref<2x3xf32>, %b: memref<2x12xi8>, %c: memref<2x6xi16>"
    load(tmp_path, kernel(arguments, body), device)(a, b, c, grid=1)
    assert a.tobytes() == b.tobytes() == c.tobytes()


@pytest.mark.parametrize("element", ["f16", "bf16"])
def test_every_short_float_widens_and_narrows_exactly(device, tmp_path, element):
    every = np.arange(1 << 16).astype(np.uint16).view(DTYPES[element])
    wide = every.astype(np.float32)
    # A driver may flush the subnormals of an f32, which those of a bf16 are.
    kept = ~(abs(wide) < np.finfo(np.float32).tiny)
    widen, narrow = "%r = arith.extf %a : $T to $R", "%r = arith.truncf %a : $T to $R"
    found = apply(device, tmp_path, element, [every[kept]] * 2, {widen: "f32"})
    assert_array_equal(found[widen], wide[kept])
    found = apply(device, tmp_path, "f32", [wide[kept]] * 2, {narrow: element})
    assert_array_equal(found[narrow].astype(np.float32), wide[kept])
