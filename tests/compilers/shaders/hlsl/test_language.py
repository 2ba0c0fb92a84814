"""What HLSL's statements, literals and types mean, and which compiler it goes through."""

import importlib.util
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import vkrun
from tests import support
from tests.compilers.shaders.hlsl.intrinsics import need_type
from tests.kernel_files import ONE_INT, write
from tests.support import cli
from vkrun.compilers import shaders
from vkrun.spirv.generated_grammar import Decoration, Op
from vkrun.spirv.parsing import parse

pytestmark = [pytest.mark.usefixtures("in_empty_folder"), pytest.mark.slow]

MAIN = "[numthreads(1, 1, 1)] void main()"
HEAD = """
    enum Colour { Red, Green = 5, Blue };
    class Counter {
        int n;
        void twice() { add(n); }
        void add(int x) { n += x; }
        int get() { return n; }
    };
    struct Pair { int a; float2 b; };
    static int total = 1;
    int overwrite(inout int x) { x = 5; return total; }
    void bump_both(inout int x, inout int y) { x += 1; y += 2; }
    float rcp(float x) { return 7; }
"""
# Each sets r. The compiler cannot know that `one` is 1.
MEANINGS = {
    "r = -5 * one % 3;": -2,
    "r = one << 33 * one;": 2,
    "r = 3 * one; r *= 0.5;": 1,
    "uint2 v = 5 * one; v /= 2.5; r = v.y;": 2,
    "unsigned int x = -one; dword2 v = x >> 30; r = v.y;": 3,
    "min16float x = 2049 * one; r = x;": 2049,
    "int2x2 m = 6 * one; m *= 0.5; r = transpose(bool2x3(m[0], 0, 0, 0, 0))[1][0] + m._22;": 4,
    "r = sizeof(bool2);": 8,
    "int i = 7; for (int i = 0; i < 2; i++) {} r = i;": 7,
    "Colour c = Colour::Blue; r = c + Red;": 6,
    "Counter c = (Counter)0; c.add(2 * one); c.twice(); r = c.get();": 4,
    "Pair p = {1, 2, 3}, q = (Pair)p; r = q.b.y;": 3,
    "r = overwrite(total) * 10; r += total;": 15,
    "bump_both(r, r);": 2,
    "r = rcp(1.0 * one);": 7,
    "float3 v = float4(1, 2, 3, 4) * one; v += float4(4, 5, 6, 7); r = v.z + (float)v;": 14,
    "float2x2 m = float3x3(1, 2, 3, 4, 5, 6, 7, 8, one); r = m[1][0];": 4,
    "int3x2 m = int3x2(int3(1, 2, 3), int3(4, 5, one)); r = m[1][0];": 3,
    "int2x2 s = {1, 2, 3, 4}; int3x1 c = {5, 6, 7}; int2x4 m = {s, c, one}; r = m[1][2];": 7,
    "uint2x2 m = 0; m += one; r = m._m11;": 1,
    "float2x3 m = float2x3(1, 2, 3, 4, 5, 6) * one; r = any(m * 2 == 8) + 2 * all(3 < m);": 1,
    "matrix<float, 1, 3> m = {1, 2, one}; m._12 = 9; r = transpose(m)[1][0];": 9,
    "r = msad4(0x01000203 * one, uint2(0x04030201, 9), 10).y;": 20,
    "r = D3DCOLORtoUBYTE4(float4(0, 1, 0.5, 0) * one).x;": 127,
    "uint before; InterlockedAdd(y[0], 0u, before); r = before;": -2,
    "Barrier(ALL_MEMORY, GROUP_SYNC | DEVICE_SCOPE); r = __HLSL_VERSION;": 2021,
}
WIDE_MEANINGS = {
    "r = unpack_s8s32(pack_clamp_s8(int4(-300, 2, 3, 4) * one)).x;": -128,
    "r = (1L << 40) >> 38;": 4,
    "double x = 1.0 / 3.0; r = x * one == 1.0L / 3.0L;": 1,
    "r = (double)one * 0.1 == 0.1L;": 1,
    "r = (double)one * 0.7f == 0.7L;": 0,
    "r = (double)one * 1e300 / 1e299 + 0.5;": 10,
    "uint2 low, high; asuint(double2(1, 2.5) * one, low, high); r = asdouble(low, high).y * 2;": 5,
}


def hlsl(source, **options):
    return vkrun.loads(source, language="hlsl", **options)


@pytest.mark.usefixtures("slang_for_hlsl")
@pytest.mark.parametrize(("meanings", "widest"), [(MEANINGS, "i4"), (WIDE_MEANINGS, "f8")])
def test_statements_mean_what_hlsl_says(device, meanings, widest):
    need_type(device, widest)
    body = "\n".join(f"{{ int r = 0;\n{code}\ny[{n}] = r; }}" for n, code in enumerate(meanings))
    source = f"{HEAD} RWStructuredBuffer<int> y;\n{MAIN} {{ int one = y[0];\n{body} }}"
    y = np.ones(len(meanings), "i4")
    hlsl(source, device=device)(y, grid=1)
    assert dict(zip(meanings, y.tolist(), strict=True)) == meanings


@pytest.mark.usefixtures("slang_for_hlsl")
@pytest.mark.parametrize(
    ("code", "says"),
    [
        ("Pair p = (Pair)y[1]; y[0] = p.b.y;", "only 0 to a struct"),
        ("float2 list[2] = { float4(1, 2, 3, 4) }; y[0] = list[1].x;", "spread a vector"),
        ("row_major float1x3 m;", "no row-major float1x3"),
        ("[mystery] for (;;) {}", "mystery"),
    ],
)
def test_what_slang_would_get_wrong_is_refused(code, says):
    with pytest.raises(vkrun.InputError, match=f"<string>:3: .*{says}"):
        hlsl(f"struct Pair {{ int a; float2 b; }}; RWBuffer<int> y;\n{MAIN} {{\n{code} }}")


@pytest.mark.usefixtures("slang_for_hlsl")
def test_only_a_macro_changes_the_width_of_half():
    def element(head, **defines):
        path = write("k.hlsl", f"{head}\nRWStructuredBuffer<half2> y; {MAIN} {{ y[0] = 1.5h; }}")
        return vkrun.reflect(path, defines=defines).entry_points[0].bindings[0].element

    assert element("") == "f16"
    assert element("// Not float16_t.\ntypedef uint16_t Unused;", __HLSL_ENABLE_16_BIT=0) == "f32"


@pytest.mark.usefixtures("slang_for_hlsl")
def test_the_entry_point_is_found_after_preprocessing():
    source = """
        #define KERNEL(name, value) \\
            [RootSignature("UAV(u0)")] [numthreads(1, 1, 1)] void name##_kernel() { y[0] = value; }
        RWStructuredBuffer<int> y;
        KERNEL(
            first, 1
        )
        #ifdef BOTH
        KERNEL(second, 2)
        #endif
    """
    assert hlsl(source).name == "first_kernel"
    with pytest.raises(vkrun.InputError, match=r"\(first_kernel, second_kernel\): choose one"):
        hlsl(source, defines=["BOTH"])


@pytest.mark.usefixtures("slang_for_hlsl")
def test_precise_arithmetic_is_not_fused():
    source = (
        f"RWStructuredBuffer<float> y; {MAIN} {{ precise float x = y[0] * y[1] + y[2]; y[0] = x; }}"
    )
    module = parse(shaders.read_spirv(write("k.hlsl", source)))
    steps = [*module.find(Op.FMul), *module.find(Op.FAdd)]
    assert [module.has(each.result, Decoration.NoContraction) for each in steps] == [True, True]


@pytest.mark.usefixtures("slang_for_hlsl")
def test_printf_and_standard_input():
    source = f'{MAIN} {{ printf("Δt = %d µs; // {{\\n", 12); }}'
    cli("run", "-", "--language", "hlsl", "--grid", 1, input=source, says=["Δt = 12 µs; // {"])


def test_without_a_compiler_the_way_out_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(
        vkrun.UnsupportedError, match="dxc or slangc on PATH, or pip install slangpy"
    ):
        vkrun.reflect(write("k.hlsl", f"{MAIN} {{}}"))


STAND_IN_DXC = """
import json, shutil, sys
words = sys.argv[1:]
with open({folder!r} + "/calls.txt", "a") as calls:
    print(json.dumps(words), file=calls)
if "-DBROKEN=1" in words:
    sys.exit(words[-1] + ":3:5: error: use of undeclared identifier")
name = "apart" if "-fvk-u-shift" in words else "clashing"
shutil.copy(f"{folder}/{{name}}.spv", words[words.index("-Fo") + 1])
"""


def test_dxc_comes_first():
    """This is no real DXC: it records its arguments, and hands back a module from glslang."""
    dxc = write("bin/dxc", f"#!{sys.executable}" + STAND_IN_DXC.format(folder=os.getcwd()))
    dxc.chmod(0o755)
    for name, binding in ("clashing", 0), ("apart", 1000):
        body = f"""
            layout(binding = 0) buffer X {{ int n; }} x;
            layout(binding = {binding}) buffer Y {{ int n; }} y;
            void main() {{ y.n = x.n + 1; }}"""
        Path(f"{name}.spv").write_bytes(support.glsl(body))
    source = write(
        "src/k.hlsl", "// [numthreads(1, 1, 1)] void old()\n" + MAIN + " { min16int2 x; }"
    )
    env = {"PATH": f"{dxc.parent}{os.pathsep}{os.environ['PATH']}"}
    flags = "-D", "N=2", "-I", "bin", "--target-env", "vulkan1.2"
    cli(
        "check",
        "src/k.hlsl",
        *flags,
        "--args",
        "x:4",
        "y:0",
        "--grid",
        1,
        "--expect",
        "y:5",
        env=env,
    )
    first, second = (
        " ".join(json.loads(x)) for x in Path("calls.txt").read_text().splitlines()[-2:]
    )
    for words in (
        *("-spirv -T cs_6_6", "-E main", "-enable-16bit-types", "-fvk-use-dx-layout", "-DN=2"),
        *(f"-I{dxc.parent}", "-fspv-target-env=vulkan1.2", "-fspv-debug=line", "-Dmin16int2=int2"),
    ):
        assert words in first
    assert first.endswith(str(source)) and "-fvk-u-shift 1000 all" in second
    flags = "-D", "BROKEN", "-D", "__HLSL_ENABLE_16_BIT=0"
    cli("src/k.hlsl", *flags, *ONE_INT, status=2, says=["\nsrc/k.hlsl:3:5: error"], env=env)
    assert "16" not in " ".join(
        x
        for x in json.loads(Path("calls.txt").read_text().splitlines()[-1])
        if x.startswith(("-e", "-D_"))
    )
