"""HLSL's intrinsics with their meanings in NumPy, and one kernel that tries many in one type."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import vkrun

TYPES = {"f2": "half", "f4": "float", "f8": "double", "i2": "int16_t", "i4": "int"}
TYPES |= {"i8": "int64_t", "u2": "uint16_t", "u4": "uint", "u8": "uint64_t"}
FLOATS, SIGNED, UNSIGNED = "f2 f4 f8", "i2 i4 i8", "u2 u4 u8"
NARROW_FLOATS, INTEGERS, NUMBERS = "f2 f4", f"{SIGNED} {UNSIGNED}", " ".join(TYPES)
SCALAR, VECTORS, THIN = [()], [(2,), (3,), (4,)], [(1, 3), (4, 1)]
MATRICES, SQUARES = [(2, 3), (4, 2), *THIN], [(2, 2), (3, 3), (4, 4)]
ANY_SHAPE = SCALAR + VECTORS + MATRICES
NO_ROW = [shape for shape in ANY_SHAPE if shape != (1, 3)]  # Through Slang, a few refuse a row.
THREADS = 16  # Each starts at another place in the operands, so every value meets every lane.


class Case(NamedTuple):
    """An expression of a, b and c, which all have the type T in each of these shapes."""

    code: str
    meaning: Callable
    types: str
    shapes: list = ANY_SHAPE
    operands: str = "plain"
    returns: str = "T"  # Or another scalar type.
    ulps: int = 0  # The error that is allowed, in units of the last place of 1 or the result.


def values(dtype, kind):
    """Sixteen numbers for each of a, b and c."""
    random = np.random.default_rng(7)
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        edges = np.array([0, 1, 2, high, high - 1, high // 2 + 1, low + 1, low + 8], dtype)
        wide = random.integers(low, high, (3, 8), dtype) | 1
        rows = np.array([random.permutation([*edges, *each]) for each in wide], dtype)
        return rows | 1 if kind == "odd" else rows
    if kind == "special":
        edges = [np.nan, np.inf, -np.inf, 0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, 10.5, -3, 7, 1, 0, 99]
        return np.array([random.permutation(edges) for _ in range(3)], dtype)
    low, high = {"plain": (-4, 4), "odd": (0.3, 4), "unit": (-0.95, 0.95)}[kind]
    return random.uniform(low, high, (3, 16)).astype(dtype)


def each_bit_pattern(function):
    """Apply a function of a Python integer and its width to each element."""
    return lambda a, b, c: np.vectorize(lambda x: function(int(x), a.itemsize * 8), "O")(a)


def reversed_bits(value, width):
    return int(f"{value % 2**width:0{width}b}"[::-1], 2)


def remainder(a, b, c):
    return np.fmod(a, b)


def smoothstep(a, b, c):
    t = np.clip((c - (a - 4)) / (b + 4 - (a - 4)), 0, 1)
    return t * t * (3 - 2 * t)


def refract(a, b, c):
    cosine = np.dot(a, b)
    k = 1 - 0.25 * (1 - cosine**2)
    return 0.5 * a - (0.5 * cosine + np.sqrt(k)) * b


def unary(name, function, operands="plain", types=NARROW_FLOATS, ulps=8, **more):
    return Case(
        f"{name}(a)", lambda a, b, c: function(a), types, operands=operands, ulps=ulps, **more
    )


# Vulkan allows its trigonometry an absolute error of 2^-11, and more to the functions made of it.
ROUGH = {"ulps": 8192}
CASES = [
    unary("abs", np.abs, types=NUMBERS, ulps=0),
    unary("sign", np.sign, types=NUMBERS, ulps=0, returns="int", shapes=NO_ROW),
    Case("min(a, b)", lambda a, b, c: np.fmin(a, b), NUMBERS, operands="special"),
    Case("max(a, b)", lambda a, b, c: np.fmax(a, b), NUMBERS, operands="special"),
    Case("clamp(a, min(b, c), max(b, c))", lambda *x: np.sort(x, axis=0)[1], NUMBERS),
    Case("mad(a, b, c)", lambda a, b, c: a * b + c, NUMBERS, ulps=16),
    Case("fma(a, b, c)", lambda a, b, c: a * b + c, "f8", ulps=16),
    Case("a * b - c", lambda a, b, c: a * b - c, NUMBERS, ulps=16),
    Case("a % b", remainder, NUMBERS, operands="odd", ulps=16),
    Case("a < b", lambda a, b, c: a < b, NUMBERS, operands="special", returns="bool"),
    Case("a != b", lambda a, b, c: a != b, NUMBERS, operands="special", returns="bool"),
    Case("select(a < b, b, c)", lambda a, b, c: np.where(a < b, b, c), NUMBERS),
    Case("and(a < b, b < c)", lambda a, b, c: (a < b) & (b < c), "f4 i4", returns="bool"),
    Case("or(a < b, b < c)", lambda a, b, c: (a < b) | (b < c), "f4 i4", returns="bool"),
    unary("all", np.all, "special", NUMBERS, 0, returns="bool"),
    unary("any", np.any, "special", NUMBERS, 0, returns="bool"),
    Case(
        "any(a == b)", lambda a, b, c: np.any(a == b), "f4 i4", operands="special", returns="bool"
    ),
    # Rounding, and the parts of a float.
    *(
        unary(name, function, "special", FLOATS, 0)
        for name, function in [
            ("floor", np.floor),
            ("ceil", np.ceil),
            ("trunc", np.trunc),
            ("round", np.rint),
            ("saturate", lambda a: np.fmin(np.fmax(a, 0), 1)),
        ]
    ),
    *(
        unary(name, getattr(np, name), "special", FLOATS, 0, returns="bool")
        for name in ("isnan", "isinf", "isfinite")
    ),
    unary("frac", lambda a: a - np.floor(a), types=FLOATS, ulps=1),
    Case("fmod(-a, b)", lambda a, b, c: np.fmod(-a, b), NARROW_FLOATS, operands="odd", ulps=16),
    Case("modf(a, c)", lambda a, b, c: np.modf(a)[0], NARROW_FLOATS, NO_ROW),
    Case("(modf(a, c), c)", lambda a, b, c: np.modf(a)[1], NARROW_FLOATS, NO_ROW),
    Case("frexp(a, c)", lambda a, b, c: np.frexp(a)[0], NARROW_FLOATS, NO_ROW, operands="odd"),
    Case("(frexp(a, c), c)", lambda a, b, c: np.frexp(a)[1], NARROW_FLOATS, NO_ROW, operands="odd"),
    Case("ldexp(a, b)", lambda a, b, c: a * 2**b, NARROW_FLOATS, ulps=32),
    Case("step(a, b)", lambda a, b, c: b >= a, NARROW_FLOATS),
    Case("lerp(a, b, c)", lambda a, b, c: a + (b - a) * c, NARROW_FLOATS, operands="unit", ulps=4),
    Case("smoothstep(a - 4, b + 4, c)", smoothstep, NARROW_FLOATS, operands="unit", ulps=8),
    # Elementary functions.
    unary("sqrt", np.sqrt, "odd", FLOATS),
    unary("rsqrt", lambda a: a**-0.5, "odd"),
    unary("rcp", lambda a: 1 / a, "odd", FLOATS),
    unary("exp", np.exp, ulps=16),
    unary("exp2", np.exp2, ulps=16),
    unary("log", np.log, "odd"),
    unary("log2", np.log2, "odd"),
    unary("log10", np.log10, "odd"),
    unary("degrees", np.degrees),
    unary("radians", np.radians),
    Case("pow(a, b)", lambda a, b, c: a**b, NARROW_FLOATS, operands="odd", ulps=64),
    *(
        unary(x, getattr(np, x), "unit", **ROUGH)
        for x in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]
    ),
    *(unary(f"a{x}", getattr(np, f"arc{x}"), "unit", **ROUGH) for x in ["sin", "cos", "tan"]),
    Case("atan2(a, b)", lambda a, b, c: np.arctan2(a, b), NARROW_FLOATS, **ROUGH),
    Case("(sincos(a, b, c), b - c)", lambda a, b, c: np.sin(a) - np.cos(a), "f4", NO_ROW, **ROUGH),
    # Geometry.
    Case(
        "dot(a, b)",
        lambda a, b, c: np.sum(a * b, dtype=a.dtype),
        NUMBERS,
        SCALAR + VECTORS,
        ulps=32,
    ),
    unary("length", np.linalg.norm, shapes=SCALAR + VECTORS),
    unary("normalize", lambda a: a / np.linalg.norm(a), shapes=SCALAR + VECTORS),
    Case(
        "distance(a, b)",
        lambda a, b, c: np.linalg.norm(a - b),
        NARROW_FLOATS,
        SCALAR + VECTORS,
        ulps=8,
    ),
    Case("cross(a, b)", lambda a, b, c: np.cross(a, b), NARROW_FLOATS, [(3,)], ulps=16),
    Case(
        "reflect(a, b)",
        lambda a, b, c: a - 2 * np.dot(a, b) * b,
        NARROW_FLOATS,
        SCALAR + VECTORS,
        "unit",
        ulps=8,
    ),
    Case("refract(a, b, (T)0.5)", refract, NARROW_FLOATS, SCALAR + VECTORS, "unit", ulps=8),
    Case(
        "faceforward(a, b, c)",
        lambda a, b, c: -a * np.sign(np.dot(b, c)),
        NARROW_FLOATS,
        SCALAR + VECTORS,
    ),
    Case(
        "dst(a, b)",
        lambda a, b, c: np.array([1, a[1] * b[1], a[2], b[3]], a.dtype),
        NUMBERS,
        [(4,)],
        ulps=1,
    ),
    Case("lit(a, b, c)", lambda a, b, c: [1, a, b**c, 1], NARROW_FLOATS, SCALAR, "odd", ulps=64),
    Case("lit(-a, b, c)", lambda a, b, c: [1, 0, 0, 1], NARROW_FLOATS, SCALAR, "odd"),
    Case(
        "dot2add(a * 200, b * 200, 1)",
        lambda a, b, c: np.dot(*np.float32(np.float16([a * 200, b * 200]))) + 1,
        "f2",
        [(2,)],
        returns="float",
        ulps=8,
    ),
    # Matrices.
    unary("transpose", np.transpose, types=NUMBERS, ulps=0, shapes=MATRICES + SQUARES),
    unary("determinant", np.linalg.det, "unit", NARROW_FLOATS, shapes=SQUARES),
    Case("mul(a, transpose(b))", lambda a, b, c: a @ b.T, NUMBERS, MATRICES + SQUARES, ulps=32),
    Case("transpose(a < b)", lambda a, b, c: (a < b).T, "f4 i4", MATRICES, returns="bool"),
    Case("mul(a, b[0])", lambda a, b, c: a @ b[0], NUMBERS, MATRICES, ulps=32),
    Case("mul(transpose(a)[0], b)", lambda a, b, c: a.T[0] @ b, NUMBERS, MATRICES, ulps=32),
    Case(
        "mul(a, b)",
        lambda a, b, c: np.sum(a * b, dtype=a.dtype),
        NUMBERS,
        SCALAR + VECTORS,
        ulps=32,
    ),
    Case("mul(first, b)", lambda a, b, c: a.flat[0] * b, NUMBERS, ulps=1),
    Case("mul(b, first)", lambda a, b, c: a.flat[0] * b, NUMBERS, ulps=1),
    # Bits.
    Case("(a & b) ^ ~c", lambda a, b, c: (a & b) ^ ~c, INTEGERS),
    Case("a << b", lambda a, b, c: a << (b & (a.itemsize * 8 - 1)), INTEGERS),
    Case("a >> b", lambda a, b, c: a >> (b & (a.itemsize * 8 - 1)), INTEGERS),
    *(
        Case(f"{name}(a)", each_bit_pattern(function), INTEGERS, NO_ROW, returns=returns)
        for name, function, returns in [
            ("countbits", lambda x, width: (x % 2**width).bit_count(), "uint"),
            ("firstbitlow", lambda x, _: (x & -x).bit_length() - 1, "uint"),
            ("firstbithigh", lambda x, _: max(x, ~x).bit_length() - 1, "uint"),
            ("reversebits", reversed_bits, "T"),
        ]
    ),
    *(
        unary(
            name,
            lambda a, to=to: a.view(to),
            types=types,
            ulps=0,
            returns=TYPES[to],
            shapes=NO_ROW if "2" in to else ANY_SHAPE,
        )
        for name, to, types in [
            ("asuint", "u4", "f4 i4 u4"),
            ("asint", "i4", "f4 i4 u4"),
            ("asuint16", "u2", "f2 i2 u2"),
            ("asint16", "i2", "f2 i2 u2"),
        ]
    ),
    Case("asfloat(asuint(a))", lambda a, b, c: a, "f4"),
    Case("asfloat(asint(asfloat(a)))", lambda a, b, c: a, "f4"),
    Case("asfloat16(asuint16(a))", lambda a, b, c: a, "f2", NO_ROW),
    Case("f16tof32(f32tof16(ceil(a) / 8))", lambda a, b, c: np.ceil(a) / 8, "f4", NO_ROW),
    Case(
        "AddUint64(a, b)",
        lambda a, b, c: (a.view("u8") + b.view("u8")).view("u4"),
        "u4",
        [(2,), (4,)],
    ),
]


def need_type(device, name):
    optional = f"{'Float' if name[0] == 'f' else 'Int'}{8 * int(name[1])}"
    if name[1] != "4" and optional not in device.engine.target.capabilities:
        pytest.skip(f"the device has no {optional}")


def need_time_for(device, name, quick_type):
    """The tests run on three CPU drivers, and only the current lavapipe takes every type."""
    (info,) = (each for each in vkrun.devices() if each.name == device.name)
    if name != quick_type and info.kind == "cpu" and info.vulkan_version < (1, 4):
        pytest.skip("left to the current lavapipe")
    need_type(device, name)


def suffix(shape):
    return "x".join(map(str, shape))


def lanes(shape):
    return ["".join(f"[{n}]" for n in index) for index in np.ndindex(shape)]


def expected(case, shape, dtype):
    """Return the result in each thread."""
    operands, results = values(dtype, case.operands), []
    for thread in range(THREADS):
        taken = np.roll(operands, -thread, axis=1)[:, : np.prod(shape, dtype=int)]
        is_exact = dtype.kind != "f" or case.returns != "T"
        taken = taken if is_exact else taken.astype("f8")
        with np.errstate(all="ignore"):
            results.append(np.asarray(case.meaning(*(x.copy().reshape(shape) for x in taken))))
    return np.array(results)


def failures(name, trials, device=None, language="hlsl"):
    """Run each case in its shape, all in one kernel, and describe those that are wrong."""
    dtype, kinds = np.dtype(name), ["plain", "odd", "unit", "special"]
    wanted = [expected(case, shape, dtype) for case, shape in trials]
    returned = {"T": name, "bool": "u4"} | {hlsl: short for short, hlsl in TYPES.items()}
    outputs = {returned[case.returns]: 0 for case, _ in trials}
    lines = [f"typedef {TYPES[name]} T;", "StructuredBuffer<T> operands;"]
    lines += [f"RWStructuredBuffer<{TYPES[each]}> out_{each};" for each in outputs]
    lines.append(f"[numthreads({THREADS}, 1, 1)] void main(uint t : SV_GroupIndex) {{")
    for kind, shape in dict.fromkeys((case.operands, shape) for case, shape in trials):
        for row, operand in enumerate("abc"):
            start, type_ = (kinds.index(kind) * 3 + row) * 16, TYPES[name] + suffix(shape)
            parts = (f"operands[{start} + (t + {n}) % 16]" for n in range(len(lanes(shape))))
            lines.append(f"{type_} {kind}_{operand}{suffix(shape)} = {type_}({', '.join(parts)});")
    places = []
    for (case, shape), result in zip(trials, wanted, strict=True):
        output, scalar = returned[case.returns], case.returns.replace("T", TYPES[name])
        places.append((output, outputs[output]))
        given = ", ".join(f"{x} = {case.operands}_{x}{suffix(shape)}" for x in "abc")
        line = f"{{ {TYPES[name]}{suffix(shape)} {given}; T first = a{lanes(shape)[0]}; "
        line += f"{scalar}{suffix(result.shape[1:])} r = {case.code};"
        for lane in lanes(result.shape[1:]):
            line += f" out_{output}[{outputs[output] * THREADS} + t] = r{lane};"
            outputs[output] += 1
        lines.append(line + " }")
    results = {each: np.zeros((count, THREADS), each) for each, count in outputs.items()}
    operands = np.concatenate([values(dtype, kind).ravel() for kind in kinds])
    kernel = vkrun.loads("\n".join([*lines, "}"]), language=language, device=device)
    kernel(operands, *(each.reshape(-1) for each in results.values()), grid=1)
    wrong = []
    for (case, shape), result, (output, start) in zip(trials, wanted, places, strict=True):
        result = result.reshape(THREADS, -1)
        got = results[output][start : start + result.shape[1]].T
        if got.dtype.kind == "f":
            error = min(case.ulps, 8 if output == "f2" else case.ulps) * np.finfo(output).eps
            agrees = np.isclose(got, result.astype(output), error, error, equal_nan=True)
        else:
            agrees = (
                got == (result.astype("O") % 2 ** (8 * got.itemsize)).astype("u8").astype(output)
                if result.dtype.kind != "f"
                else got == result
            )
        if not agrees.all():
            pair = f"{got[~agrees][0]}, not {result[~agrees][0]}"
            wrong.append(f"{case.code} of {TYPES[name]}{suffix(shape)} gives {pair}")
    return wrong
