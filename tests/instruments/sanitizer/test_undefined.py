"""Operations that are undefined for their operands, and where their results may go."""

import re

import numpy as np
import pytest

from tests import support
from tests.instruments.sanitizer.helpers import assert_blames, assert_clean, case_for, checked, need
from tests.kernel_files import write

EXTENSIONS = (
    *(f"KHR_shader_subgroup_{x}" for x in ("arithmetic", "ballot", "quad", "shuffle", "vote")),
    "KHR_shader_subgroup_shuffle_relative",
    "EXT_shader_explicit_arithmetic_types",
)
FRAME = """#version 450
{extensions}
layout(local_size_x = 4) in;
layout(binding = 0) readonly buffer A {{ {type} a[]; }};
layout(binding = 1) buffer O {{ float o[]; }};
{declarations}
void main() {{
  uint t = gl_LocalInvocationID.x;
  {type} v = a[t];
  float r = o[t];
  {body}
  o[t] = r;
}}
"""
LEAST = -(2**31)
# An expression of `v`, the nearest values for which the specifications define it and do not, and
# the operands that the finding then has. A float as the value makes `v` one.
EDGES = [
    ("7u / uint(v)", 1, 0, [7, 0]),
    ("7u % uint(v)", -1, 0, [7, 0]),
    ("v / -1", LEAST + 1, LEAST, [LEAST, -1]),
    ("v % 5", 0, -1, [-1, 5]),
    ("7 % v", 1, -2, [7, -2]),
    ("(ivec3(8) / ivec3(1, v, 2)).y", -1, 0, [8, 0]),
    ("1u << v", 31, 32, [1, 32]),
    ("-8 >> v", 0, -1, [2**32 - 8, 2**32 - 1]),
    ("int16_t(1) << v", 15, 16, [1, 16]),
    ("int64_t(1) << v", 63, 64, [1, 64]),
    ("(int64_t(v) << 32) / int64_t(-1)", LEAST + 1, LEAST, [-(2**63), -1]),
    ("bitfieldExtract(5, v, 8)", 24, 25, [25, 8]),
    ("bitfieldInsert(5u, 1u, 4, v)", 28, -1, [4, 2**32 - 1]),
    ("(vec3(1, 2, 3) * r)[v]", 2, 3, [3]),
    ("uint(v)", -0.99, -1.0, [-1]),
    ("uint(v)", 4294967040.0, 2.0**32, [2**32]),
    ("int(v)", float(LEAST), LEAST - 256.0, [LEAST - 256]),
    ("int(v)", 2.0**31 - 128, np.nan, [np.nan]),
    ("int(double(v) - 0.5 - 2147483648.0lf)", 0.0, -0.5, [LEAST - 1]),
    ("uint8_t(v)", 255.5, 256.0, [256]),
    ("int16_t(float16_t(v))", -32768.0, 32768.0, [32768]),
    ("mod(7.0, v)", 0.5, 0.0, [7, 0]),
    ("pow(v, 2.0)", 0.0, -3.0, [-3, 2]),
    ("pow(0.0, v)", 0.5, 0.0, [0, 0]),
    ("atan(v, 0.0)", 1.0, 0.0, [0, 0]),
    ("clamp(0.5, v, 1.0)", 1.0, 1.5, [0.5, 1.5, 1]),
    ("clamp(0, -2, v)", -2, -3, [0, -2, -3]),
    ("clamp(0u, uint(v), 9u)", 9, -1, [0, 2**32 - 1, 9]),
    ("smoothstep(v, 1.0, 0.5)", 0.75, 1.0, [1, 1, 0.5]),
    ("ldexp(0.25, v)", 128, 129, [0.25, 129]),
    ("ldexp(v, 127)", 1.5, 2.0, [2, 127]),
    ("frexp(v, exponent)", 3e38, np.inf, [np.inf]),
    ("inverse(mat2(1, 2, 2, v))[0][0]", 5.0, 4.0, [0]),
    ("subgroupShuffle(r, v)", 3, 200, [200, 2]),
    ("subgroupShuffleXor(r, v)", 1, 4, [6, 2]),
    ("subgroupShuffleUp(r, v)", 0, 3, [-1, 2]),
    ("subgroupShuffleDown(r, v)", 0, 2, [4, 2]),
    ("subgroupBallotBitExtract(uvec4(1), v)", 3, 128, None),
    ("subgroupBallotFindLSB(uvec4(v, 0, 0, 0))", 8, 0, []),
]
NEEDS = {
    "int8": "Int8",
    "int16": "Int16",
    "int64": "Int64",
    "float16": "Float16",
    "double": "Float64",
}


def case_with(body, values, declarations="", **settings):
    is_float = isinstance(values[0], float)
    extensions = "\n".join(f"#extension GL_{name} : enable" for name in EXTENSIONS)
    parts = {"type": "float" if is_float else "int", "declarations": declarations, "body": body}
    np.save("a.npy", np.array(values, "f4" if is_float else "i4"))
    kernel = write("k.comp", FRAME.format(extensions=extensions, **parts))
    return case_for(kernel, "@a.npy", "4xf32=1", **settings)


@pytest.mark.parametrize(("expression", "good", "bad", "operands"), EDGES, ids=str)
def test_each_rule_at_its_edge(device, expression, good, bad, operands):
    for word in filter(expression.__contains__, NEEDS):
        need(device, NEEDS[word])
    body = f"int exponent; r = float({expression});  // here"
    assert_clean(device, case_with(body, [good] * 4))
    [found] = assert_blames(device, case_with(body, [good, good, bad, good]), "undefined")
    assert found.details["invocation"] == (2, 0, 0)
    if operands is not None:
        np.testing.assert_equal(found.details["operands"], operands)


HELPERS = """struct Pair { int kept[2]; int other; };
    int same(int x) { return x; }
    void set(out int y, int x) { y = x; }
    int global;"""
# `q` is undefined in invocation 2. Each pair of bodies uses it there, and then does not.
ROUTES = {
    "select": ("r = t > 1 ? q : 1;", "r = mix(1, q, v != 0);"),
    "branch": ("if (q > 3) r = 2;", "if (v != 0 && q > 3) r = 2;"),
    "mask": ("r = q & int(t);", "r = q & -int(v != 0);"),
    "or": ("r = q | int(t);", "r = q | -int(v == 0);"),
    "carry": (
        "uvec2 c; r = uaddCarry(uvec2(v, q), uvec2(1), c).y;",
        "uvec2 c; r = uaddCarry(uvec2(v, q), uvec2(1), c).x;",
    ),
    "modf": ("modf(q * 0.5, r);", "float w; modf(q * 0.5, w); r = v;"),
    "vote": (
        "bool x = subgroupAny(q > 3); if (t == 0 && x) r = 2;",
        "bool x = subgroupAny(v != 0 && q > 3); if (t == 0 && x) r = 2;",
    ),
    "product": ("r = q * int(t);", "r = q * int(v != 0);"),
    "index": ("r = a[q & 3];", "r = a[v == 0 ? 0 : q & 3];"),
    "overwritten": ("if (t < 2) q = 1; r = q;", "if (t > 1) q = 1; r = q;"),
    "lane": ("r = ivec3(1, q, 2).yx[t / 3];", "r = ivec3(1, q, 2).yx[t / 2];"),
    "array": (
        "int x[4] = {0, 0, 0, 0}; x[t] = q; r = x[2];",
        "int x[4] = {0, 0, 0, 0}; x[t] = q; r = x[1];",
    ),
    "struct": (
        "Pair p = {{1, q}, 2}, c = p; r = c.kept[1];",
        "Pair p = {{1, q}, 2}, c = p; r = c.kept[0] + c.other + v;",
    ),
    "return": ("r = same(q);", "same(q); r = same(v);"),
    "out": ("set(global, q); r = global;", "set(global, q); set(global, v); r = global;"),
    "loop": (
        "int x = 0, y = q; for (uint n = 0; n <= t; n++) { int z = x; x = y; y = z; } r = x;",
        "int x = 0, y = q; for (uint n = 0; n < t; n++) { int z = x; x = y; y = z; } r = x;",
    ),
    "shuffle": (
        "int x = subgroupShuffleXor(q, 2); if (t == 0) r = x;",
        "int x = subgroupShuffleXor(q, 2); if (t != 0) r = x;",
    ),
    "scan": (
        "int x = subgroupInclusiveAdd(q); if (t == 3) r = x;",
        "int x = subgroupInclusiveAdd(q); if (t < 2) r = x;",
    ),
}


def optimised(case):
    """Return the same case with phis and composites in the place of variables and calls."""
    [step] = case.steps
    flags = "-V", "-g", "--target-env", "vulkan1.2", "-o", "k.spv"
    assert support.run([support.tool("glslangValidator"), *flags, step.kernel]).returncode == 0
    assert support.run([support.tool("spirv-opt"), "-O", "k.spv", "-o", "k.spv"]).returncode == 0
    return case._replace(steps=(step._replace(kernel="k.spv"),))


@pytest.mark.parametrize("compiled", [lambda case: case, optimised], ids=["plain", "optimised"])
@pytest.mark.parametrize("route", ROUTES)
def test_only_a_result_that_is_used_is_a_finding(device, route, compiled):
    def findings(body):
        case = case_with(f"int q = 12 / v;\n{body}", [1, 2, 0, 3], HELPERS)
        return [
            (x.kind, x.details.get("operands")) for x in checked(device, compiled(case)).findings
        ]

    assert [*map(findings, ROUTES[route])] == [[("undefined", [12, 0])], []]


def test_two_faults_are_two_findings_and_a_consequence_is_none(device):
    body = "int q = 1 / v;  // here\nuint s = 1u << (v + 32);  // here\nr = 5 / q + s;"
    found = assert_blames(device, case_with(body, [-1, -1, 0, -1]), "undefined")
    assert [each.details["operation"] for each in found] == ["1 / 0", "1 << 32"]


@pytest.mark.parametrize(("bits", "is_guarded"), [(31, False), (32, False), (32, True)])
def test_a_specialization_constant(device, bits, is_guarded):
    mask = "N < 32 ? (1u << N) - 1 : ~0u" if is_guarded else "(1u << N) - 1"
    declarations = f"layout(constant_id = 0) const uint N = 1; const uint MASK = {mask};"
    case = case_with("r = MASK + v;", [0] * 4, declarations, spec=(f"N={bits}",))
    operands = [each.details["operands"] for each in checked(device, case).findings]
    assert operands == [[1, 32]] * (bits == 32 and not is_guarded)


def test_a_shuffle_from_a_lane_that_sits_out(device):
    body = "if (t != 3) r = subgroupShuffleXor(v, 1);  // here"
    [found] = assert_blames(device, case_with(body, [1] * 4), "undefined")
    assert "from lane 3 to lane 2" in found.message


def test_what_is_defined_as_nan_is_no_finding(device):
    assert_clean(device, case_with("r = sqrt(v) + log(v) + asin(v) + 1 / (v + 2);", [-2.0] * 4))


def test_a_host_may_define_negative_remainders(device):
    assert_clean(device, case_with("r = v % 5;", [-1] * 4, host_features=("maintenance8",)))


def test_a_variable_that_an_optimiser_has_left_undefined(device):
    body = "ivec2 x; x.x = 1; if (v != 0) x.y = 2; r = x[t / 2];"
    [found] = checked(device, optimised(case_with(body, [1, 1, 0, 1]))).findings
    assert (found.kind, found.details["invocation"]) == ("uninitialised", (2, 0, 0))
    assert_clean(device, optimised(case_with(body, [0, 0, 1, 1])))


@pytest.mark.parametrize(
    ("opcode", "promise", "operand", "good", "bad"),
    [
        ("IAdd", "NoSignedWrap", 5, 2**31 - 6, 2**31 - 5),
        ("IAdd", "NoSignedWrap NoUnsignedWrap", 5, 2**31 - 6, 2**31 - 5),
        ("IAdd", "NoUnsignedWrap", 5, -6, -5),
        ("ISub", "NoSignedWrap", 5, LEAST + 5, LEAST + 4),
        ("ISub", "NoUnsignedWrap", 5, 5, 4),
        ("IMul", "NoSignedWrap", 65536, -32768, 32768),
        ("IMul", "NoSignedWrap", -1, LEAST + 1, LEAST),
        ("IMul", "NoUnsignedWrap", 65536, 65535, 65536),
    ],
)
def test_a_promise_not_to_wrap(device, opcode, promise, operand, good, bad):
    def findings(value):
        case = optimised(case_with(f"r = v ^ {operand};", [value] * 4))
        text = support.run([support.tool("spirv-dis"), "k.spv"]).stdout
        [result] = re.findall(r"(%\w+) = OpBitwiseXor", text)
        for each in promise.split():
            text = text.replace("OpDecorate", f"OpDecorate {result} {each}\nOpDecorate", 1)
        write("k.spv", "").write_bytes(support.assemble(text.replace("BitwiseXor", opcode), "1.5"))
        return [each.kind for each in checked(device, case).findings]

    assert (findings(good), findings(bad)) == ([], ["undefined"])


@pytest.mark.parametrize("alignment", [4, 8])
def test_an_address_must_be_as_aligned_as_its_access_says(device, alignment):
    text = f"""#extension GL_EXT_buffer_reference_uvec2 : require
        layout(buffer_reference, buffer_reference_align = {alignment}) buffer One {{ int x; }};
        layout(push_constant) uniform Push {{ One p; }};
        void main() {{ One(uvec2(p) + uvec2(4 * gl_LocalInvocationIndex, 0)).x = 1; }}  // here"""
    text = "#extension GL_EXT_buffer_reference : require\n" + text
    case = case_for(write("k.comp", support.glsl_text(text, 4)), push=("p=4xi32",))
    assert_clean(device, case) if alignment == 4 else assert_blames(device, case, "undefined")


@pytest.mark.parametrize("index", ["t", "nonuniformEXT(t)", "gl_WorkGroupID.x"])
@pytest.mark.parametrize("kind", ["buffer", "image"])
def test_a_descriptor_index_that_varies_must_say_so(device, kind, index):
    if "non" in index:
        need(device, f"Storage{kind.title()}ArrayNonUniformIndexing")
    declaration, read, value = {
        "buffer": ("buffer A { int x; }", f"a[{index}].x", "1xi32"),
        "image": ("uniform iimage2D", f"imageLoad(a[{index}], ivec2(0)).x", "1x1xi32"),
    }[kind]
    text = f"""#extension GL_EXT_nonuniform_qualifier : require
        layout(binding = 0{", r32i" * (kind == "image")}) readonly {declaration} a[2];
        layout(binding = 1) buffer O {{ int o[]; }};
        void main() {{ uint t = gl_LocalInvocationIndex; o[t] = {read}; }}  // here"""
    case = case_for(write("k.comp", support.glsl_text(text, 2)), value, value, "2xi32")
    assert_blames(device, case, "undefined") if index == "t" else assert_clean(device, case)


QUOTIENT = """func.func @f(%a: tensor<5xi32>, %b: tensor<5xi32>) -> tensor<5xi32> {
  %q = arith.OP %a, %b : tensor<5xi32>  // here
  return %q : tensor<5xi32>
}"""


@pytest.mark.parametrize("op", ["divsi", "remsi", "floordivsi"])
def test_mlir_is_blamed_for_its_data_and_not_for_idle_lanes(device, mlir_tools, op):
    kernel = write("k.mlir", QUOTIENT.replace("OP", op))
    assert_clean(device, case_for(kernel, "=12", "1,2,-3,4,6", "_", grid=None))
    assert_blames(device, case_for(kernel, "=12", "1,2,0,4,6", "_", grid=None), "undefined")


ROWS = """func.func @f(%x: memref<3x4xf32>, %y: memref<2xf32>, %column: index) {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %on = vector.constant_mask [1] : vector<2xi1>
  %others = arith.constant dense<0.0> : vector<2xf32>
  %v = ACCESS  // here
  vector.store %v, %y[%c0] : memref<2xf32>, vector<2xf32>
  return
}"""


@pytest.mark.parametrize(
    ("access", "last"),
    [
        ("vector.load %x[%c0, %column] : memref<3x4xf32>, vector<2xf32>", 2),
        (
            "vector.transfer_read %x[%c0, %column], %zero {in_bounds = [true]} "
            ": memref<3x4xf32>, vector<2xf32>",
            2,
        ),
        (
            "vector.maskedload %x[%c0, %column], %on, %others "
            ": memref<3x4xf32>, vector<2xi1>, vector<2xf32> into vector<2xf32>",
            3,
        ),
    ],
    ids=["load", "transfer", "masked"],
)
def test_an_index_of_a_memref_must_stay_in_its_own_dimension(device, mlir_tools, access, last):
    kernel = write("k.mlir", ROWS.replace("ACCESS", access))
    assert_clean(device, case_for(kernel, "_", "_", str(last), grid=None))
    case = case_for(kernel, "_", "_", str(last + 1), grid=None)
    [found] = assert_blames(device, case, "out_of_bounds")
    assert "index 4, length 4 in dimension 1" in found.message and found.details["argument"] == 0
