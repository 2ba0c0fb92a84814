"""HLSL's wave intrinsics and atomics, in each type, against NumPy."""

import functools
import operator

import numpy as np
import pytest

import vkrun
from tests.compilers.shaders.hlsl.intrinsics import TYPES, need_time_for

pytestmark = [pytest.mark.usefixtures("in_empty_folder", "slang_for_hlsl"), pytest.mark.slow]
LANES = np.arange(4)  # One quad, which fits in a wave on every driver.
ACTIVE = [0, 1, 3]


def prefix(function, first):
    """The result over the active lanes before this one."""
    return lambda x, lane: functools.reduce(
        function, x[[n for n in ACTIVE if n < lane]], first + 0 * x[0]
    )


def reduced(ufunc):
    return lambda x, lane: ufunc.reduce(x[ACTIVE], dtype=x.dtype)


# Lane 2 sits these out.
DIVERGENT = {
    "WaveActiveSum(x)": reduced(np.add),
    "WaveActiveProduct(x)": reduced(np.multiply),
    "WaveActiveMin(x)": reduced(np.minimum),
    "WaveActiveMax(x)": reduced(np.maximum),
    "WavePrefixSum(x)": prefix(operator.add, 0),
    "WavePrefixProduct(x)": prefix(operator.mul, 1),
    "WaveReadLaneFirst(x)": lambda x, lane: x[0],
    "WaveReadLaneAt(x, 3)": lambda x, lane: x[3],
    "WaveReadLaneAt(x, t < 2 ? 1 - t : 0)": lambda x, lane: x[int(lane == 0)],
}
BITWISE = {
    "WaveActiveBitAnd(x)": reduced(np.bitwise_and),
    "WaveActiveBitOr(x)": reduced(np.bitwise_or),
    "WaveActiveBitXor(x)": reduced(np.bitwise_xor),
}
QUADS = {
    "QuadReadAcrossX(x)": lambda x, lane: x[lane ^ 1],
    "QuadReadAcrossY(x)": lambda x, lane: x[lane ^ 2],
    "QuadReadAcrossDiagonal(x)": lambda x, lane: x[lane ^ 3],
    "QuadReadLaneAt(x, 2)": lambda x, lane: x[2],
}


@pytest.mark.parametrize("name", ["f2", "f8", "i4", "u2", "u8"])
def test_values_cross_lanes(device, name):
    need_time_for(device, name, "i4")
    scalar, cases = TYPES[name], DIVERGENT | QUADS | (BITWISE if name[0] == "u" else {})
    given = np.array([[3, 1, -2, 7], [5, 1, 4, 2], [9, 1, 6, 8], [-1, 1, 3, 5]]).astype(name)
    lines, wanted = [], []
    for shape in (), (3,), (2, 2):
        kind, size = scalar + "x".join(map(str, shape)), int(np.prod(shape))
        lines.append(f"{{ {kind} x = {kind}({', '.join(f'a[t][{n}]' for n in range(size))}), r;")
        for code, meaning in cases.items():
            lanes = LANES if code in QUADS else ACTIVE
            results = [meaning(given[:, :size], n) * (n in lanes) for n in LANES]
            lines.append(f"if ({'true' if code in QUADS else 't != 2'}) {{ r = {code};")
            for n, index in enumerate(np.ndindex(shape)):
                lines.append(f"y[{len(wanted)} * 4 + t] = r{''.join(f'[{i}]' for i in index)};")
                wanted.append((f"{code} of {kind}", [each[n] for each in results]))
            lines.append("}")
        lines.append("}")
    source = f"""
        StructuredBuffer<{scalar}4> a; RWStructuredBuffer<{scalar}> y;
        [numthreads(4, 1, 1)] void main(uint t : SV_GroupIndex) {{ {" ".join(lines)} }}"""
    y = np.zeros((len(wanted), 4), name)
    vkrun.loads(source, language="hlsl", device=device)(given, y.reshape(-1), grid=1)
    assert [(title, got) for (title, _), got in zip(wanted, y.tolist(), strict=True)] == wanted


def test_lanes_vote(device):
    cases = {
        "WaveGetLaneIndex()": [0, 1, 3],
        "WaveIsFirstLane()": [1, 0, 0],
        "WaveActiveAllTrue(t != 2)": [1, 1, 1],
        "WaveActiveAllTrue(t)": [0, 0, 0],
        "WaveActiveAnyTrue(t == 2)": [0, 0, 0],
        "WaveActiveCountBits(t > 0)": [2, 2, 2],
        "WavePrefixCountBits(true)": [0, 1, 2],
        "WaveActiveBallot(t > 0).x": [10, 10, 10],
        "WaveActiveAllEqual(float2(t, 1)).x": [0, 0, 0],
        "WaveActiveAllEqual(float2(t, 1)).y": [1, 1, 1],
        "WaveActiveAllEqual(int2x2(t, 1, 2, 3))[0][1]": [1, 1, 1],
        "WaveActiveAllEqual(t < 9)": [1, 1, 1],
        "WaveReadLaneAt(t == 3, 3)": [1, 1, 1],
        "WaveReadLaneFirst(bool2(t, !t)).y": [1, 1, 1],
        "WaveMatch(t % 2).x": [1, 10, 10],
        "WaveMultiPrefixSum(t + 5, WaveMatch(t % 2))": [0, 0, 6],
        "WaveMultiPrefixProduct(float2(1, t + 5), WaveMatch(t % 2)).y": [1, 1, 6],
        "WaveMultiPrefixBitOr(t + 5, uint4(11, 0, 0, 0))": [0, 5, 7],
        "WaveMultiPrefixCountBits(true, WaveMatch(t % 2))": [0, 0, 1],
    }
    stores = (f"y[{n} * 4 + t] = {code};" for n, code in enumerate(cases))
    source = f"""
        RWStructuredBuffer<int> y;
        [numthreads(4, 1, 1)] void main(uint t : SV_GroupIndex) {{
            if (t != 2) {{ {" ".join(stores)} }}
        }}"""
    y = np.zeros((len(cases), 4), "i4")
    vkrun.loads(source, language="hlsl", device=device)(y.reshape(-1), grid=1)
    assert dict(zip(cases, y[:, ACTIVE].tolist(), strict=True)) == cases


def test_a_wave_size_is_honoured_or_refused(device):
    source = """
        RWBuffer<uint> y;
        [WaveSize(N)] [numthreads(8, 1, 1)] void main() { y[0] = WaveGetLaneCount(); }"""
    y, native = np.zeros(1, "u4"), device.engine.target.subgroup_size
    vkrun.loads(source, language="hlsl", defines={"N": native}, device=device)(y, grid=1)
    assert y[0] == native
    with pytest.raises(vkrun.UnsupportedError, match="128"):
        vkrun.loads(source, language="hlsl", defines={"N": 128}, device=device)(y, grid=1)


@pytest.mark.parametrize("name", ["i4", "u8"])
def test_atomics(device, name):
    """Each starts at 6, and is given -3."""
    need_time_for(device, name, "i4")
    start, operand = np.array([6, -3]).astype(name)
    cases = {
        "Add(P, x, r)": start + np.array([operand]),
        "Min(P, x, r)": min(start, operand),
        "Max(P, x, r)": max(start, operand),
        "And(P, x, r)": start & operand,
        "Or(P, x, r)": start | operand,
        "Xor(P, x, r)": start ^ operand,
        "Exchange(P, x, r)": operand,
        "CompareExchange(P, (T)6, x, r)": operand,
        "CompareExchange(P, (T)7, x, r)": start,
        "CompareStore(P, (T)6, x)": operand,
    }
    width, size = "64" * (name[1] == "8"), start.itemsize
    places = "local", "buffer[1]"
    lines = [
        f"{place} = 6; r = 6; Interlocked{code.replace('P', place)}; y[n++] = {place}; y[n++] = r;"
        for place in places
        for code in cases
    ]
    lines += [
        f"raw.Store<T>({size}, 6); r = 6; raw.Interlocked{code.replace('(P', f'{width}({size}')}; "
        f"y[n++] = raw.Load<T>({size}); y[n++] = r;"
        for code in cases
    ]
    source = f"""
        typedef {TYPES[name]} T;
        RWStructuredBuffer<T> buffer, y; RWByteAddressBuffer raw; groupshared T local;
        [numthreads(1, 1, 1)] void main() {{ T x = buffer[0], r; int n = 0; {" ".join(lines)} }}"""
    y = np.zeros((3, len(cases), 2), name)
    kernel = vkrun.loads(source, language="hlsl", device=device)
    kernel(np.array([operand, 0], name), y.reshape(-1), bytearray(16), grid=1)
    assert y.tolist() == [[[np.ravel(each)[0], 6] for each in cases.values()]] * 3
