"""Reflection, against spirv-cross and against what the instructions plainly do."""

import json
import struct
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vkrun
from tests import fuzz_targets
from tests.support import SCALE, assemble, assert_valid, compiled, glsl, run, tool
from vkrun.instruments.sanitizer.checked_code import CheckedCode
from vkrun.instruments.sanitizer.checks.bounds import BoundsCheck
from vkrun.instruments.sanitizer.checks.local_variables import LocalCheck
from vkrun.instruments.sanitizer.checks.nans import NanCheck
from vkrun.instruments.sanitizer.checks.races import RaceCheck
from vkrun.instruments.sanitizer.shadow.memory import Aliasing, Shadows
from vkrun.runtime.launch.program import Program
from vkrun.spirv.interface import Array
from vkrun.spirv.module import MalformedError
from vkrun.spirv.passes import normalization

RICH = """
layout(constant_id = 4) const int N = 3;
layout(constant_id = 9) const float GAIN = 0.5;
layout(local_size_x = 8, local_size_y = 2) in;
struct Particle { vec3 position; float mass; ivec2 cell; };
layout(set = 1, binding = 3) buffer Particles { uint count; Particle all[]; } particles;
layout(set = 0, binding = 2) uniform Settings {
  mat3 turn; layout(row_major) mat2x4 skew; float weights[3];
} settings;
layout(set = 0, binding = 0) buffer Table { dvec2 table[5]; } tables[2];
layout(push_constant) uniform Push { float a; layout(offset = 16) uvec3 b; } push;
shared vec3 tile[N * 2 + 1];
void main() {
  uint i = gl_GlobalInvocationID.x;
  tile[i] = settings.turn * particles.all[i].position * GAIN * push.a;
  tables[1].table[i] = dvec2(tile[push.b.x].xy) + particles.all.length();
}"""
HEAD = """
OpCapability Shader
OpCapability VariablePointersStorageBuffer
OpMemoryModel Logical GLSL450
OpEntryPoint GLCompute %main "main"
OpExecutionMode %main LocalSize 1 1 1
OpDecorate %block Block
OpMemberDecorate %block 0 Offset 0
OpDecorate %a Binding 0
OpDecorate %b Binding 1
%void = OpTypeVoid
%fn = OpTypeFunction %void
%uint = OpTypeInt 32 0
%bool = OpTypeBool
%true = OpConstantTrue %bool
%zero = OpConstant %uint 0
%one = OpConstant %uint 1
%block = OpTypeStruct %uint
%block_ptr = OpTypePointer StorageBuffer %block
%ptr = OpTypePointer StorageBuffer %uint
%ptr_ptr = OpTypePointer Function %ptr
%takes = OpTypeFunction %ptr %ptr %ptr
%a = OpVariable %block_ptr StorageBuffer
%b = OpVariable %block_ptr StorageBuffer
%helper = OpFunction %ptr None %takes
%first = OpFunctionParameter %ptr
%second = OpFunctionParameter %ptr
%helper_start = OpLabel
%loaded = OpLoad %uint %first
OpReturnValue %second
OpFunctionEnd
%main = OpFunction %void None %fn
%start = OpLabel
%slot = OpVariable %ptr_ptr Function
%pa = OpAccessChain %ptr %a %zero
%pb = OpAccessChain %ptr %b %zero
"""


def entry_of(code):
    (entry,) = vkrun.reflect(code).entry_points
    return entry


def module_with(body):
    return assemble(f"{HEAD}{body}\nOpReturn\nOpFunctionEnd")


@pytest.mark.parametrize("target", ["vulkan1.0", "vulkan1.1", "vulkan1.2"])
def test_agrees_with_spirv_cross(tmp_path, target):
    code = glsl(RICH, 0, flags=f"--target-env {target}")
    (tmp_path / "k.spv").write_bytes(code)
    theirs = json.loads(run([tool("spirv-cross"), tmp_path / "k.spv", "--reflect"]).stdout)
    entry = entry_of(code)

    def check_members(block, type_id):
        members = theirs["types"][type_id]["members"]
        assert [m[:2] for m in block.members] == [(m["name"], m["offset"]) for m in members]
        for ours, other in zip(block.members, members, strict=True):
            if "array_stride" in other:
                assert (ours.type.stride, ours.type.length or 0) == (
                    other["array_stride"],
                    *other["array"],
                )
            if other["type"] in theirs["types"]:
                check_members(ours.type.element, other["type"])

    declared = [(r, "storage") for r in theirs["ssbos"]] + [(r, "uniform") for r in theirs["ubos"]]
    declared.sort(key=lambda pair: (pair[0]["set"], pair[0]["binding"]))
    for binding, (resource, kind) in zip(entry.bindings, declared, strict=True):
        assert (binding.set, binding.binding, binding.kind) == (
            resource["set"],
            resource["binding"],
            kind,
        )
        assert resource["name"] in binding.names
        assert binding.array_size == resource.get("array", [1])[0]
        assert 0 <= resource["block_size"] - binding.min_size < 16  # It counts the last padding.
        check_members(binding.block, resource["type"])
    check_members(entry.push_constants, theirs["push_constants"][0]["type"])
    assert list(entry.local_size) == theirs["entryPoints"][0]["workgroup_size"]
    constants = {c["id"]: c["default_value"] for c in theirs["specialization_constants"]}
    assert {c.id: c.value for c in vkrun.reflect(code).spec_constants} == constants


def test_sizes_follow_specialization():
    code = glsl(RICH, 0)
    assert [Program(code, spec=spec).entry.workgroup_bytes for spec in (None, {"N": 10})] == [
        112,
        336,
    ]
    assert entry_of(code).push_constant_bytes == 28
    skew = entry_of(code).bindings[1].block.members[1].type
    assert isinstance(skew, Array) and (skew.length, skew.stride, skew.element.stride) == (2, 4, 16)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("", ["none", "none"]),
        ("OpCopyMemory %pa %pb", ["write", "read"]),
        ("%c = OpCopyObject %ptr %pb\nOpStore %c %one", ["none", "write"]),
        ("%old = OpAtomicIAdd %uint %pa %one %zero %one", ["read_write", "none"]),
        (
            "%old = OpAtomicLoad %uint %pa %one %zero\nOpAtomicStore %pb %one %zero %old",
            ["read", "write"],
        ),
        ("%p = OpFunctionCall %ptr %helper %pa %pb\nOpStore %p %one", ["read", "write"]),
        ("%p = OpSelect %ptr %true %pa %pb\nOpStore %p %one", ["write", "write"]),
        ("OpStore %slot %pb", ["none", "read_write"]),
    ],
)
def test_access_comes_from_the_instructions(body, expected):
    assert [binding.access for binding in entry_of(module_with(body)).bindings] == expected


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("gl_GlobalInvocationID.x", False),
        ("id.x", False),
        ("id.z", True),
        ("gl_WorkGroupID.y", True),
    ],
)
def test_whether_y_or_z_is_read(expression, expected):
    body = f"""layout(binding = 0) buffer O {{ uint o; }};
    void main() {{ uvec3 id = gl_GlobalInvocationID; o = {expression}; }}"""
    assert entry_of(glsl(body)).reads_yz == expected


def test_hlsl_through_glslang(tmp_path):
    (tmp_path / "k.hlsl").write_text(
        "StructuredBuffer<float4> a : register(t0); RWByteAddressBuffer b : register(u1);\n"
        "[numthreads(4, 2, 1)] void go(uint3 id : SV_DispatchThreadID)"
        "{ b.Store(id.x, asuint(a[id.x].y)); }"
    )
    run(
        [tool("glslangValidator"), "-V", "-D", "-S", "comp", "-e", "go", "k.hlsl", "-o", "k.spv"],
        cwd=tmp_path,
    )
    entry = entry_of(tmp_path / "k.spv")
    assert (entry.name, entry.local_size) == ("go", (4, 2, 1))
    assert [(b.name, b.element, b.access) for b in entry.bindings] == [
        ("a", "f32", "read"),
        ("b", "u32", "write"),
    ]


def test_every_truncation_is_refused():
    code = compiled(SCALE)
    for length in range(0, len(code), 2):
        with pytest.raises(vkrun.InputError, match="not valid SPIR-V"):
            vkrun.reflect(code[:length])


def test_other_kinds_of_module_are_named():
    fragment = HEAD.replace("GLCompute", "Fragment") + "OpReturn\nOpFunctionEnd"
    with pytest.raises(vkrun.InputError, match="a Fragment shader, not a compute kernel"):
        vkrun.reflect(assemble(fragment))
    with pytest.raises(vkrun.InputError, match="OpenCL SPIR-V"):
        vkrun.reflect(assemble("OpCapability Kernel\nOpMemoryModel Physical64 OpenCL"))


@pytest.mark.parametrize(
    ("levels", "copies", "message"), [(70, 1, "nested deeper"), (40, 2, "more members")]
)
def test_limits_on_types(levels, copies, message):
    nested = [f"%s{i + 1} = OpTypeStruct {f'%s{i} ' * copies}" for i in range(levels)]
    types = "\n".join(
        ["%s0 = OpTypeStruct %uint", *nested, f"%block = OpTypeStruct %uint %s{levels}"]
    )
    with pytest.raises(vkrun.InputError, match=message):
        vkrun.reflect(
            assemble(HEAD.replace("%block = OpTypeStruct %uint", types) + "OpReturn\nOpFunctionEnd")
        )


def test_limits_on_size_and_bound():
    code = compiled(SCALE)
    with pytest.raises(vkrun.InputError, match="id bound is 4,294,967,295; the limit"):
        vkrun.reflect(code[:12] + b"\xff" * 4 + code[16:])
    with pytest.raises(vkrun.InputError, match="the limit is 67,108,864"):
        vkrun.reflect(code + bytes(64 << 20))


@pytest.mark.parametrize("target", ["vulkan1.0", "vulkan1.3"])
def test_rewritten_modules_are_valid(target):
    program = Program(glsl(RICH, 0, flags=f"--target-env {target}"), spec={"N": 5})
    adjust = normalization.Adjustment
    changes = adjust(limit=9), adjust(32, limit=9), adjust(16, 1, -1, aliased=True)
    assert_valid(normalization.normalize(program.analysis, program.entry, changes))
    code = CheckedCode(program, [2, 1, 1])
    shadows = Shadows(code, Aliasing(frozenset(range(4)), frozenset(), 16))
    checks = [
        BoundsCheck(code),
        RaceCheck(code, shadows, 8, True),
        LocalCheck(code),
        NanCheck(code),
    ]
    assert_valid(code.run(checks).to_bytes())


@pytest.mark.slow
@settings(max_examples=400)
@given(
    st.lists(
        st.tuples(st.integers(0, 2000), st.integers(0, 120) | st.integers(0, 2**32 - 1)),
        min_size=1,
        max_size=4,
    )
)
def test_damage_is_called_malformed_only_if_spirv_val_agrees(changes):
    code = bytearray(glsl(RICH, 0))
    for position, word in changes:
        struct.pack_into("<I", code, position * 4 % len(code), word)
    try:
        fuzz_targets.spirv.__wrapped__(bytes(code))
    except MalformedError:
        assert subprocess.run([tool("spirv-val"), "-"], input=code, capture_output=True).returncode
    except vkrun.Error as error:
        assert error.exit_status in (2, 3) and "internal error" not in str(error)
