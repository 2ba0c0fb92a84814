"""HLSL in a case of version 1 has the layouts that glslang, its compiler then, gives it."""

import pytest

import vkrun
from tests import support
from tests.kernel_files import write
from vkrun.compilers import shaders
from vkrun.compilers.options import Options
from vkrun.spirv.interface import Array, Struct

pytestmark = pytest.mark.usefixtures("in_empty_folder", "slang_for_hlsl")

SOURCE = """
    struct P { float a; float3 b; float2 c; };
    struct Q { float3 p, v; float w[3]; float2x3 m; row_major float3x3 r; P inner; half h;
               double d; };
    struct Push { float s; float3 t; float u[2]; float3 v; P p; };
    [[vk::binding(0)]] StructuredBuffer<float3> a;
    [[vk::binding(1)]] StructuredBuffer<P> b;
    [[vk::binding(2)]] RWStructuredBuffer<Q> c;
    [[vk::binding(3)]] StructuredBuffer<float3x3> d;
    [[vk::binding(4)]] cbuffer K { float k; float3 v; float2 ks[2]; float l; float3x3 m; float n;
                                   P p; float z; }
    [[vk::binding(5)]] cbuffer L { float i : packoffset(c0); float stated : packoffset(c4.y); }
    [[vk::push_constant]] ConstantBuffer<Push> push;
    [numthreads(1, 1, 1)] void main() { c[0].p = a[0] + b[0].b + d[0][1] + push.v + z + stated; }
"""


def offsets(layout, start=0):
    """Where each scalar lies, with two elements of an array that has no length."""
    if isinstance(layout, Struct):
        return [x for each in layout.members for x in offsets(each.type, start + each.offset)]
    if isinstance(layout, Array):
        starts = (start + n * layout.stride for n in range(layout.length or 2))
        return [x for each in starts for x in offsets(layout.element, each)]
    return [start]


def layouts(code):
    [entry] = vkrun.reflect(code).entry_points
    return [offsets(x) for x in (*(each.block for each in entry.bindings), entry.push_constants)]


def test_every_scalar_lies_where_glslang_puts_it():
    path = write("k.hlsl", SOURCE)
    flags = "-D", "-V", "-e", "main", "-S", "comp", "-o", "k.spv"
    assert support.run([support.tool("glslangValidator"), *flags, path]).returncode == 0
    expected = layouts(path.with_suffix(".spv").read_bytes())
    stored = shaders.read_spirv(path, Options(is_for_version_1=True))
    support.assert_valid(stored)
    assert layouts(stored) == expected != layouts(shaders.read_spirv(path))
