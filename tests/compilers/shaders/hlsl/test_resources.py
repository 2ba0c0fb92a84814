"""HLSL's resources: their bindings, their layout in memory, and their counters."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import vkrun
from tests.kernel_files import write
from tests.support import cli

pytestmark = pytest.mark.usefixtures("in_empty_folder", "slang_for_hlsl")
MAIN = "[numthreads(1, 1, 1)] void main()"


def hlsl(source, **options):
    return vkrun.loads(source, language="hlsl", **options)


def places(source, suffix="hlsl", **options):
    (entry,) = vkrun.reflect(write(f"k.{suffix}", source), **options).entry_points
    return [(each.name, each.set, each.binding) for each in entry.bindings]


def test_resources_without_a_register_take_free_bindings_in_order():
    """One with a register keeps its position even if it is not used, and another is dropped."""
    source = f"""
        RWStructuredBuffer<int> y;
        StructuredBuffer<int> dropped;
        int loose;
        cbuffer Knobs {{ int gain; }};
        AppendStructuredBuffer<int> list;
        StructuredBuffer<int> x : register(t0), idle : register(t1, space2);
        RWByteAddressBuffer raw : register(RAW);
        {MAIN} {{ y[0] = x[0] * gain + loose; list.Append(1); raw.Store<float>(0, raw.Load(4)); }}
    """
    in_order = ["x", "y", "raw", "$Global", "Knobs", "list", "list.counter"]
    plain = [(name, 0, number) for number, name in enumerate(in_order)]
    assert places(source, defines={"RAW": "u2"}) == [*plain, ("idle", 2, 1)]
    moved = {"x": 0, "raw": 1000, "y": 1001, "list": 1002, "list.counter": 1003}
    moved |= {"$Global": 2000, "Knobs": 2001}
    apart = [(name, 0, number) for name, number in moved.items()]
    assert places(source, defines={"RAW": "u0"}) == [*apart, ("idle", 2, 1)]


@pytest.mark.parametrize("suffix", ["hlsl", "slang"])
def test_registers_in_a_header_stay_apart_beside_binding_attributes(suffix):
    """Two resources that attributes put in one place stay there."""
    write("io.h", "StructuredBuffer<int> a : register(t0);\nRWBuffer<int> b : register(u0);\n")
    source = f"""
        #include "io.h"
        #define AT(n) [[vk::binding(n)]]
        AT(5) RWStructuredBuffer<int> c : register(u1);
        AT(5) RWStructuredBuffer<float> same;
        {MAIN} {{ b[0] = a[0]; c[0] = 1; same[1] = 2; }}
    """
    assert [each[1:] for each in places(source, suffix)] == [(0, 0), (0, 5), (0, 1000)]


def test_constant_buffers_are_packed_as_in_direct3d():
    """Each member reads the index of the word that it lies in."""
    kernel = hlsl(f"""
        struct Base {{ int a; }};
        struct Derived : Base {{ int2 b; }};
        cbuffer Packed : register(b0) {{
            int first; int2 pair; int2 straddler; int list[2]; int tail;
            Derived both[2]; int after_struct;
            float2x3 columns; int after_matrix; row_major float2x3 rows;
            int2x2 whole; float1x3 row; float3x1 column; bool2 flags; int3 last;
        }};
        cbuffer Placed : register(b1) {{ int far : packoffset(c2.y); int near : packoffset(c0); }};
        RWStructuredBuffer<int> y : register(u2);
        {MAIN} {{
            int found[] = {{
                pair.x, straddler.x, list[0], list[1], tail, both[0].a, both[0].b.y, both[1].a,
                after_struct, asint(columns[1][2]), asint(rows[1][2]), after_matrix, whole[0][1],
                asint(row[0][2]), asint(column[2][0]), flags.y, last.x, far, near,
            }};
            for (int i = 0; i < 19; i++) y[i] = found[i];
        }}
    """)
    words, y = np.arange(80, dtype="i4").tobytes(), np.zeros(19, "i4")
    kernel(words, words, y, grid=1)
    assert y.tolist() == [1, 4, 8, 12, 13, 16, 18, 20, 23, 33, 42, 34, 48, 60, 63, 1, 68, 9, 0]


def test_structured_buffers_and_push_constants_have_no_padding():
    kernel = hlsl(f"""
        struct Item {{ int3 a; int b[2]; bool2 c; float2x3 m; row_major int2x3 n; }};
        StructuredBuffer<Item> items;
        [[vk::push_constant]] Item pushed;
        RWStructuredBuffer<int3> y;
        void report(int at, Item item) {{
            y[at] = int3(item.a.z, item.b[1], item.c.y);
            y[at + 1].xy = int2(asint(item.m[0][1]), item.n[1][0]);
        }}
        {MAIN} {{ report(0, items[1]); report(2, pushed); }}
    """)
    words, y = np.arange(38, dtype="i4"), np.full((4, 3), -1, "i4")
    kernel(words.view("u1"), y, grid=1, push=words[:19].tobytes())
    assert y.tolist() == [[21, 23, 1], [28, 35, -1], [2, 4, 1], [9, 16, -1]]


def test_arrays_and_matrices_in_blocks_are_given_as_plain_lists():
    """Slang wraps each in a struct, which users never see."""
    kernel = hlsl(f"""
        struct Knobs {{ int list[2]; int2x3 whole; float2x3 real; float1x2 row; }};
        ConstantBuffer<Knobs> knobs;
        [[vk::push_constant]] ConstantBuffer<Knobs> pushed;
        RWStructuredBuffer<int4> y;
        int4 picked(Knobs k) {{ return int4(k.list[1], k.whole[0][2], k.real[0][2], k.row[0][1]); }}
        {MAIN} {{ y[0] = picked(knobs); y[1] = picked(pushed); }}
    """)
    rows, y = [[1, 2, 3], [4, 5, 6]], np.zeros((2, 4), "i4")
    knobs = {"list": [7, 8], "whole": rows, "real": rows, "row": [0, 9]}
    kernel(knobs, y, grid=1, push=knobs)
    assert y.tolist() == [[8, 3, 3, 9]] * 2


def test_the_pragma_for_matrices_is_honoured_or_refused():
    body = f"StructuredBuffer<float2x2> m; RWBuffer<float> y; {MAIN} {{ y[0] = m[0][0][1]; }}"
    y = np.zeros(1, "f4")
    hlsl(f"#pragma pack_matrix(row_major)\n{body}")(np.arange(4, dtype="f4"), y, grid=1)
    assert y[0] == 1
    with pytest.raises(vkrun.InputError, match=r":2: .*before the first matrix"):
        hlsl(f"{body}\n#pragma pack_matrix(row_major)")


@pytest.mark.parametrize("language", ["hlsl", "slang"])
def test_a_byte_address_buffer_takes_any_type_at_any_word(language):
    source = f"""
        struct Mixed {{ float x; bool flag; int list[2]; uint3 three; }};
        ByteAddressBuffer from;
        RWByteAddressBuffer to;
        {MAIN} {{
            to.Store<bool3>(0, from.Load<bool3>(0));
            to.Store<bool2>(16, from.Load<bool2>(0));
            to.Store<Mixed>(28, from.Load<Mixed>(4));
            to.Store4(60, from.Load4(from.Load(4) * 4));
            to.Store<float>(76, 2.0);
            to.Store(80, to.Load(76));
            to.Store<float2>(84, to.Load<float2>(80).xx);
            uint before, size;
            to.InterlockedAdd(88, 1, before);
            from.GetDimensions(size);
            to.Store(12, size);
        }}
    """
    to, two = np.zeros(23, "u4"), np.float32(2).view("u4")
    vkrun.loads(source, language=language)(np.arange(9, dtype="u4"), to, grid=1)
    assert to[:19].tolist() == [0, 1, 1, 36, 0, 1, 0, 1, 1, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4]
    assert to[19:].tolist() == [two, two, two, two + 1]


@pytest.mark.parametrize(("language", "target"), [("hlsl", None), ("slang", "vulkan1.3")])
def test_a_buffer_has_a_counter(language, target):
    """An increment gives the old count, and a decrement the new one."""
    source = """
        RWStructuredBuffer<int> up, down[2];
        uint next(RWStructuredBuffer<int> list) { return list.IncrementCounter(); }
        [numthreads(4, 1, 1)] void main() {
            uint at = next(up);
            up[at] = at;
            at = down[1].DecrementCounter();
            down[1][at] = at;
        }
    """
    kernel = vkrun.loads(source, language=language, target_env=target)
    given = {"up": [np.zeros(6, "i4")], "down": [np.zeros(6, "i4"), np.zeros(6, "i4")]}
    given |= {"up.counter": [np.uint32([2])], "down.counter": [np.uint32([9]), np.uint32([5])]}
    unused = {name: iter(arrays) for name, arrays in given.items()}
    kernel(*(next(unused[each.name]) for each in kernel.parameters), grid=1)
    assert (given["up"][0].tolist(), given["down"][1].tolist()) == (
        [0, 0, 2, 3, 4, 5],
        [0, 1, 2, 3, 4, 0],
    )
    assert np.ravel([*given["up.counter"], *given["down.counter"]]).tolist() == [6, 9, 1]


@pytest.mark.parametrize("suffix", ["hlsl", "slang"])
def test_the_counters_of_append_and_consume_buffers_take_no_other_register(suffix):
    attribute = "[[vk::counter_binding(7)]]" * (suffix == "hlsl")
    source = f"""
        ConsumeStructuredBuffer<int> stack : register(u0);
        {attribute} AppendStructuredBuffer<int> list : register(u1);
        int offset;
        {MAIN} {{ list.Append(stack.Consume() + offset); }}
    """
    found = places(source, suffix)
    assert len({each[1:] for each in found}) == 5
    assert suffix == "slang" or ("list.counter", 0, 7) in found
    stack, items = (name for name, _, _ in found[:2])
    (uniforms,) = (name for name, _, _ in found if "lobal" in name)
    given = (
        f"{stack}:5,6,7",
        "stack.counter:2",
        f"{items}:2xi32",
        "list.counter:1",
        f"{uniforms}:10",
    )
    expected = f"{items}:0,16", "list.counter:2", "stack.counter:1"
    cli(f"k.{suffix}", "--args", *given, "--grid", 1, *(f"--expect={each}" for each in expected))


def test_a_storage_image_has_the_format_of_its_element(device):
    """So every driver can read it, and other data is refused."""
    kernel = hlsl(
        f"""
        RWTexture2D<float4> colour; RWBuffer<uint> counts; Texture2D<float> grey;
        {MAIN} {{
            uint3 id = 0;
            colour[id] += grey[id.xy];
            InterlockedAdd(counts[1], counts[0]);
        }}""",
        device=device,
    )
    colour, counts, grey = np.float32([[[1, 2, 3, 4]]]), np.uint32([5, 6]), np.uint8([[255]])
    kernel(colour, counts, grey, grid=1)
    assert_array_equal(colour, [[[2, 3, 4, 5]]])
    assert_array_equal(counts, [5, 11])
    with pytest.raises(vkrun.InputError, match="4 of f32"):
        kernel(colour.view("u1")[..., :4].copy(), counts, grey, grid=1)


def test_check_names_the_line_in_a_header():
    write(
        "lib/store.hlsli", "// It writes one too far.\nvoid store(int at) {\n  y[at + 1] = 1;\n}\n"
    )
    write(
        "k.hlsl",
        f"""
        RWStructuredBuffer<int> y;
        #include "lib/store.hlsli"
        {MAIN} {{
            store(0);
            y[sign((uint)y[0]) + 2] = 1;
        }}""",
    )
    cli(
        "check",
        "k.hlsl",
        "--args",
        "1xi32",
        "--grid",
        1,
        status=1,
        says=["lib/store.hlsli:3", "k.hlsl:5"],
    )


def test_a_stored_case_of_a_structured_buffer_keeps_its_result():
    """`--save-case` and `--out` have always written the buffer's array under the key `@data`."""
    source = "struct Item { int id; float x; }; RWStructuredBuffer<Item> items;"
    write("k.hlsl", f"{source} {MAIN} {{ items[0].id++; }}")
    case = """
        version = 1
        kernel = "k.hlsl"
        args = ['[{"id":4,"x":1}]']
        grid = 1
        expect = ['0:{"@data":[{"id":5,"x":1.0}]}']
    """
    cli(write("k.vkrun.toml", case), says=['0:{"@data":[{"id":5,"x":1.0}]}'])
