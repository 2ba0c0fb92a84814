"""What the kernels of inference engines, video filters and WebGPU programs use."""

from pathlib import Path

import numpy as np
import pytest

import vkrun
from tests import support
from tests.kernel_files import write
from tests.support import cli, glsl_text

pytestmark = pytest.mark.usefixtures("in_empty_folder", "on_each_device")
REFERENCE = "layout(buffer_reference, buffer_reference_align = 4) buffer Cell { uint value; };"
INTEGERS = "EXT_buffer_reference EXT_shader_explicit_arithmetic_types_int64"


def kernel(body, local_size=1, extensions=""):
    write("k.comp", glsl_text(body, local_size, extensions))
    try:
        return vkrun.load("k.comp")
    except vkrun.UnsupportedError as error:
        pytest.skip(str(error))


def test_several_arrays_without_a_size():
    add = kernel(
        """layout(binding = 0) readonly buffer A { uint x; } a[];
        layout(binding = 1) writeonly buffer B { uint y; } b[];
        layout(push_constant) uniform P { uint inputs; };
        void main() { uint i = gl_WorkGroupID.x; b[i].y = a[i % inputs].x + i; }""",
        extensions="EXT_nonuniform_qualifier",
    )
    for inputs, expected in ([10, 20], [10, 21, 12]), ([5], [5, 6]), ([7, 8], [7]):
        results = [np.zeros(1, "u4") for _ in expected]
        add(
            [np.uint32([x]) for x in inputs],
            results,
            grid=len(results),
            push={"inputs": len(inputs)},
        )
        assert np.concatenate(results).tolist() == expected
    launch = "--push", "inputs=2", "--grid", 3, "--expect", "2:10", "3:21", "4:12"
    cli("k.comp", "--args", "a:10", "b:0", "a:20", "b:0", "0.1:0", *launch)
    cli("k.comp", "--args", 10, 20, 0, 0, 0, *launch, status=2, says=["name each item"])


def test_an_address_in_a_64_bit_integer_takes_a_buffer_and_an_offset_stays_a_number():
    fill = kernel(
        f"""{REFERENCE} layout(push_constant) uniform P {{ uint64_t target, offset, value; }};
        struct Writer {{ uint64_t at; uint count; }};
        void put(inout Writer w) {{ Cell(w.at).value = uint(value) + w.count++; w.at += 4; }}
        void main() {{ Writer w = Writer(target + offset, 0); put(w); put(w); }}""",
        extensions=INTEGERS,
    )
    assert [each.name for each in fill.parameters] == ["target", "offset"]
    pushed = "target=4xu32", "offset=4", "value=5"
    cli("check", "k.comp", "--push", *pushed, "--grid", 1, "--expect", "target:0,5,6,0")
    cli(
        "check",
        "k.comp",
        "--push",
        *pushed[::2],
        "offset=12",
        "--grid",
        1,
        status=1,
        says=["out-of-bounds write"],
    )


def test_a_case_moves_the_addresses_in_its_data_to_where_its_buffers_are():
    """The kernel follows a list from its push constant, and stores the address of the last node."""
    kernel(
        """layout(buffer_reference) buffer Node;
        layout(buffer_reference, buffer_reference_align = 8) buffer Node { Node next; uint value; };
        layout(push_constant) uniform P { Node first; };
        layout(binding = 0) buffer Out { Node last; uint sum; };
        void main() { last = first.next.next;
                      sum = first.value + first.next.value + last.value; }""",
        extensions="EXT_buffer_reference",
    )
    case = """version = 2\nkernel = "k.comp"\ngrid = 1\nreinterpret = true\nargs = ["4xu32"]
        buffers = {{ a = "8xu32=0,9,1,0,0,0,100,0", b = "4xu32=16,7,10,0" }}
        addresses = {{ 0x700000000 = "$a", {} = "$b" }}\npush = ["first=&0x700000000"]
        expect = ["0:16,7,111,0", "$b:16,7,10,0"]"""
    write("k.vkrun.toml", case.format("0x900000000"))
    cli("check", "k.vkrun.toml")
    write("k.vkrun.toml", case.format("nine"))
    cli("k.vkrun.toml", status=2, says=["nine", "64 bits"])


def test_the_id_of_a_constant_that_the_module_lacks_is_ignored_with_a_warning():
    kernel("""layout(constant_id = 2) const uint THIRD = 0;
        layout(binding = 0) buffer X { uint x; }; void main() { x = THIRD; }""")
    launch = "k.comp", "--args", "1xu32", "--grid", 1, "--spec", "2=3"
    cli(*launch, "--spec", "SECOND=7", status=2)
    cli(*launch, "--spec", "1=7", "--expect", "x:3", says=["warning", "constant 1"])


def test_a_required_subgroup_size_needs_no_full_subgroups():
    body = "layout(binding = 0) buffer X { uint x[]; }; void main() { x[0] = gl_SubgroupSize; }"
    kernel(body, 3, "KHR_shader_subgroup_basic")(size := np.zeros(1, "u4"), grid=1)
    launch = "k.comp", "--args", "1xu32", "--grid", 1, "--expect", f"x:{size[0]}"
    cli(*launch, "--subgroup-size", size[0])


def test_derivatives_run_where_the_driver_lists_them(device_name):
    Path("k.spv").write_bytes(support.assemble("""
        OpCapability Shader
        OpCapability ComputeDerivativeGroupLinearNV
        OpExtension "SPV_KHR_compute_shader_derivatives"
        OpMemoryModel Logical GLSL450
        OpEntryPoint GLCompute %main "main" %lane
        OpExecutionMode %main LocalSize 4 1 1
        OpExecutionMode %main DerivativeGroupLinearNV
        OpDecorate %lane BuiltIn LocalInvocationIndex
        OpDecorate %floats ArrayStride 4
        OpDecorate %Block Block
        OpMemberDecorate %Block 0 Offset 0
        OpDecorate %x DescriptorSet 0
        OpDecorate %x Binding 0
        %void = OpTypeVoid
        %signature = OpTypeFunction %void
        %uint = OpTypeInt 32 0
        %float = OpTypeFloat 32
        %floats = OpTypeRuntimeArray %float
        %Block = OpTypeStruct %floats
        %to_block = OpTypePointer StorageBuffer %Block
        %to_float = OpTypePointer StorageBuffer %float
        %to_input = OpTypePointer Input %uint
        %x = OpVariable %to_block StorageBuffer
        %lane = OpVariable %to_input Input
        %zero = OpConstant %uint 0
        %main = OpFunction %void None %signature
        %start = OpLabel
        %i = OpLoad %uint %lane
        %at = OpAccessChain %to_float %x %zero %i
        %value = OpLoad %float %at
        %slope = OpDPdx %float %value
        OpStore %at %slope
        OpReturn
        OpFunctionEnd"""))  # fmt: skip
    [driver] = [each.driver for each in vkrun.devices() if each.name == device_name]
    is_old = "SwiftShader" in driver or "Mesa 22" in driver
    launch = "--args", "1,4,11,14", "--grid", 1, "--expect", "0:3"
    cli("k.spv", *launch, status=3 * is_old, says=["computeDerivativeGroupLinear"] * is_old)
