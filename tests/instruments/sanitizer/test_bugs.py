"""Each bug is found at its line, and no correct kernel is accused."""

import json

import numpy as np
import pytest

import vkrun
from tests.instruments.sanitizer.helpers import (
    assert_blames,
    assert_clean,
    case_for,
    case_of,
    checked,
    need,
)
from tests.instruments.sanitizer.kernels import BUGS, CORRECT, FENCE, A, Example, write_kernel
from tests.kernel_files import write
from tests.support import glsl_text
from vkrun.compilers import shaders
from vkrun.instruments.sanitizer import instrument, layout
from vkrun.instruments.sanitizer.shadow import batching
from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.module import make
from vkrun.spirv.parsing import parse


@pytest.fixture(params=["direct", "queued"])
def each_way(request, monkeypatch, device):
    """Checks each access at once, as in a short kernel, or through the queue, as in a long one.

    Lavapipe 22.3 queues nothing inside a loop, and is the slowest to compile.
    """
    if request.param == "queued" and device.engine.quirks.may_stop_loops:
        pytest.skip("the test of a long kernel covers this driver's queue")
    limit = 1 << 20 if request.param == "direct" else 0
    monkeypatch.setattr(batching, "_MAX_DIRECT_IN_KERNEL", limit)
    monkeypatch.setattr(batching, "_MAX_DIRECT_IN_LOOP", limit)


@pytest.mark.parametrize("name", BUGS)
def test_a_bug_is_found_and_its_repair_is_clean(device, each_way, name):
    kind, wrong, right, example = BUGS[name]
    assert_blames(device, case_of(example, wrong), kind)
    assert_clean(device, case_of(example, right))


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_kernel_is_clean(device, each_way, name):
    if name == "uneven_loop_whose_barrier_never_runs" and "LLVM 15" in device.name:
        pytest.skip(
            "lavapipe 22.3 stops at a barrier that no lane reaches, and ends the loop early"
        )
    assert_clean(device, case_of(CORRECT[name]))


def test_a_race_names_both_accesses(device, each_way):
    body = "if (i == 5) o[3] = 1;  // here\nif (i == 70) o[0] = o[3];  // here"
    [race] = assert_blames(device, case_of(Example(body, [0] * 4)), "race")
    sides = race.to_json(), race.details["other"]
    assert {(x["access"], x["line"], x["invocation"]) for x in sides} == {
        ("write", 10, (5, 0, 0)),
        ("read", 11, (70, 0, 0)),
    }
    assert (race.details["argument"], race.details["index"]) == (1, 3)


def test_two_updates_race_even_if_they_store_the_same(device):
    assert_blames(device, case_of(Example("if (t == 0) o[0] |= 1;  // here", [1])), "race")


def test_a_race_between_two_lines_is_one_finding(device):
    body = "s[t] = a[i]; barrier();\nint x = s[63 - t];  // here\ns[t] = x + 1; o[i] = x;  // here"
    assert len(assert_blames(device, case_of(Example(body, A)), "race")) == 1


@pytest.mark.parametrize("racy", [None, 0, 13, 29])
def test_a_long_kernel_with_calls_and_branches(device, monkeypatch, racy):
    """Its queue fills up, and entries of callees and of branches not taken lie between others."""
    monkeypatch.setattr(batching, "_USUAL_CAPACITY", 16)
    helper = "void add(uint at) {\n  if (a[at % 128] > 64) o[at] += 1; else o[at] += 2;\n}"
    steps = (
        f"if (t % 3 != {n % 3}) add(i + {n} * 128); else o[{'iw'[n == racy]} + {n} * 128]++;"
        for n in range(30)
    )
    takes_call = np.arange(128) % 64 % 3 != np.arange(30)[:, None] % 3
    case = case_of(Example("\n".join(steps), np.where(takes_call & (A <= 64), 2, 1), helper))
    found = checked(device, case).findings
    assert {(x.kind, x.details["index"] // 128) for x in found} == {("race", racy)} - {
        ("race", None)
    }


FLAGS = """
    layout(binding = 0) QUALIFIER buffer Data { int data[]; };
    layout(binding = 1) buffer Flags { int flags[]; };
    void pass_on(uint w) { memoryBarrierBuffer(); atomicAdd(flags[w], 1); }
    bool sees(uint w) { int x = atomicAdd(flags[w], 0); memoryBarrierBuffer(); return x > 0; }
    void main() {
      uint w = gl_WorkGroupID.x;
      if (w == 0) { data[0] = 7; pass_on(0); }  // here
      if (w == 1 && (RELAYS)) pass_on(1);
      if (w == 2 && sees(1)) data[1] = data[0];  // here
    }
"""


@pytest.mark.parametrize(
    ("qualifier", "relays", "is_racy"),
    [("coherent", "sees(0)", False), ("coherent", "true", True), ("", "sees(0)", True)],
    ids=["through-two-atomics", "through-another-atomic", "not-coherent"],
)
def test_a_handoff_needs_a_chain_of_atomics_and_coherence(
    device, monkeypatch, qualifier, relays, is_racy
):
    """Each workgroup is a run of its own here, so they take their turns in order."""
    monkeypatch.setattr(layout, "_MAX_SLABS_BYTES", 0)
    text = FLAGS.replace("QUALIFIER", qualifier).replace("RELAYS", relays)
    text = text.replace("void main() {", "shared int slab;\nvoid main() { slab = 0;")
    case = case_for(
        write("k.comp", glsl_text(text, 1)), "2xi32", "2xi32", grid=3, expect=("0:7,7",)
    )
    if is_racy:
        [race] = assert_blames(device, case, "race")
        assert ("coherent" in race.message) == (not qualifier)
    else:
        assert_clean(device, case)


PRODUCERS = {
    "after-many-fences": (
        "for (int n = 0; n < 9; n++) { o[3] = n; FENCE } o[2] = 5; SET(0)",
        "race",
    ),
    "before-the-data": ("FENCE SET(0) o[2] = 5; FENCE SET(1)", "race"),
    "after-a-spin": (
        "o[2] = 5; for (int n = 0; n < 99; n++) { FENCE } o[3] = 1; FENCE SET(0)",
        None,
    ),
    "past-the-count": ("for (int n = 0; n < 20; n++) { o[2] = n; FENCE } SET(0)", "unchecked"),
    "through-the-workgroup": (
        "o[2 + t] = 5; groupMemoryBarrier();"
        "if (atomicAdd(s[0], 1) == 1) { memoryBarrier(); SET(0) }",
        None,
    ),
}


@pytest.mark.parametrize("name", PRODUCERS)
def test_a_release_covers_only_what_came_before_it(device, monkeypatch, name):
    monkeypatch.setattr(layout, "_MAX_SLABS_BYTES", 0)
    producer, verdict = PRODUCERS[name]
    macros = f"shared int s[1];\n#define FENCE {FENCE}\n#define SET(n) atomicExchange(o[n], 1);"
    body = f"""
        s[0] = 0; barrier();
        if (w == 0 && t < {1 + ("t]" in producer)}) {{ {producer} }}
        if (i == 64 && atomicAdd(o[0], 0) == 1) {{ FENCE o[4] = o[2] + 1; }}
    """
    run = checked(device, case_for(write_kernel(body, macros), "1xi32", "5xi32", grid=2))
    assert [x.kind for x in run.findings] + ["unchecked"] * len(run.unchecked) == [verdict][
        : bool(verdict)
    ]


ROBUST_CASES = {
    "o[i] = a[i + 1];": "robustBufferAccess",
    "o[i + 1] = 1; if (i == 0) o[0] = 1;": "robustBufferAccess2",
    "s[t + 1] = 1; o[i] = 1;": None,
}


@pytest.mark.parametrize("body", ROBUST_CASES)
def test_robust_access_spares_only_what_it_defines(device, body):
    case = case_for(write_kernel(body, "shared int s[64];"), "64xi32", "64xi32")
    for features, settings in [
        ((), {}),
        (["robustBufferAccess"], {"robust": True}),
        (["robustBufferAccess2"], {"host_features": ("robustBufferAccess2",)}),
    ]:
        kinds = [each.kind for each in checked(device, case.with_settings(**settings)).findings]
        assert kinds == ["out_of_bounds"] * (ROBUST_CASES[body] not in features)


def test_workgroup_memory_that_only_atomics_touch_has_a_value(device):
    body = """
        if (t == 0 && HOLE) atomicStore(s[0], 5, gl_ScopeWorkgroup, 0, 0);
        barrier();
        o[i] = atomicLoad(s[0], gl_ScopeWorkgroup, 0, 0);  // here
    """
    example = Example(
        body, [5] * 128, "#extension GL_KHR_memory_scope_semantics : require\nshared int s[1];"
    )
    assert_clean(device, case_of(example, "true"))
    assert_blames(device, case_of(example, "w == 0"), "uninitialised")


@pytest.mark.parametrize("second", [1, 0])
def test_a_vector_that_is_loaded_to_be_filled(device, second):
    """Slang loads the empty vector, and then replaces its lanes one by one."""
    kernel = write_kernel("ivec2 v; ivec2 c = v * 77; o[i] = c.x + c.y;")
    code = shaders.read_spirv(kernel)
    builder = ModuleBuilder(parse(code))

    def fill(each):
        if each.opcode != Op.IMul:
            return each
        seven = builder.declare(Op.Constant, builder.declare(Op.TypeInt, 32, 1), 7)
        half = builder.emit(Op.CompositeInsert, each.result_type, seven, each.operand_1, 0)
        return make(Op.CompositeInsert, each.result_type, each.result, seven, half, second)

    builder.rewrite_code(fill)
    write("k.spv", "").write_bytes(builder.finish().to_bytes())
    found = checked(device, case_for("k.spv", "1xi32", "64xi32", expect=("1:14",))).findings
    assert [each.kind for each in found] == ([] if second else ["uninitialised"])


def test_bugs_of_several_kinds_in_one_run(device):
    body = "int unset; s[t] = a[i + 1]; o[i] = s[t ^ 1] + unset;"
    found = checked(device, case_of(Example(body, A))).findings
    assert {each.kind for each in found} == {"out_of_bounds", "race", "uninitialised"}


@pytest.mark.parametrize(
    ("element", "short", "capability"), [("int8_t", "i8", "Int8"), ("float16_t", "f16", "Float16")]
)
def test_narrow_neighbours_do_not_race(device, element, short, capability):
    need(device, capability)
    kernel = write_kernel(
        "s[t] = a[i]; barrier(); o[i] = s[t ^ 1];", f"shared {element} s[64];", element
    )
    expect = (f"1:{(np.arange(128) ^ 1).tolist()}",)
    assert_clean(
        device, case_for(kernel, f"128x{short}=iota", f"128x{short}", grid=2, expect=expect)
    )


def test_a_wider_view_writes_all_its_bytes(device):
    need(device, "Int64")
    body = """
        if (w == 0) o[t] = a[t];
        else if (t < 32) pairs[32 + t] = pack64(ivec2(a[64 + 2 * t], a[65 + 2 * t]));
    """
    declaration = "layout(binding = 1) coherent buffer P { int64_t pairs[]; };"
    assert_clean(device, case_of(Example(body, A, declaration)))


def test_arguments_that_overlap_can_race(device_name):
    with vkrun.Device(device_name, check=True) as device:
        kernel, x = (
            vkrun.load(write_kernel("o[i] = a[i] + 1;"), device=device),
            np.zeros(132, np.int32),
        )
        kernel(x, x, grid=2)
        assert x[:128].tolist() == [1] * 128
        with pytest.raises(vkrun.CheckError, match="race"):
            kernel(x[4:], x[:128], grid=2)


@pytest.mark.parametrize("index", [0, 39])
def test_all_of_workgroup_memory_in_batches(device, monkeypatch, index):
    words = device.engine.target.max_workgroup_bytes // 4
    monkeypatch.setattr(layout, "_MAX_SLABS_BYTES", 7 * 16 * words)
    body = f"""
        s[{words} - 1 - t] = int(i);  // here
        if (w != HOLE) barrier();
        o[i] += s[{words} - 1 - (t ^ 1)];  // here
    """
    declaration, expect = f"shared int s[{words}];", (f"1:{(np.arange(2560) ^ 1).tolist()}",)

    def case(skipping):
        kernel = write_kernel(body.replace("HOLE", str(skipping)), declaration)
        return case_for(kernel, "1xi32", "2560xi32", grid=40, expect=expect)

    assert_clean(device, case(40))
    assert assert_blames(device, case(index), "race")[0].details["invocation"][0] // 64 == index


@pytest.mark.parametrize("victim", [None, 5, 40_000, 65_500])
def test_a_shadow_that_does_not_fit_is_checked_in_passes(device, monkeypatch, victim):
    """Each pass starts from the same memory, so the result is that of one launch."""
    monkeypatch.setattr(instrument, "MAX_LOG_BYTES", 256 << 10)
    body = "o[i] += 1;  // here\nif (i == 100 && a[0] > 0) o[a[0]] = 9;  // here"
    arguments = f"1xi32={victim or 0}", "65536xi32=2"
    case = case_for(write_kernel(body), *arguments, grid=1024, expect=("1:3",))
    if victim:
        assert {x.details["index"] for x in assert_blames(device, case, "race")} == {victim}
    else:
        assert_clean(device, case)


def test_passes_still_find_what_is_unwritten(device, monkeypatch):
    monkeypatch.setattr(instrument, "MAX_LOG_BYTES", 128 << 10)
    case = case_for(write_kernel("if (i != 50000) o[i] = 1;"), "1xi32", "65536xi32", grid=1024)
    [found] = checked(device, case).findings
    assert found.kind == "unwritten" and "50000" in found.message.replace(",", "")


IMAGES = """
    layout(local_size_x = 2) in;
    layout(binding = 0, r32i) uniform iimage2D picture;
    layout(binding = 1) uniform isampler2D photo;
    void main() {
        ivec2 at = ivec2(gl_GlobalInvocationID.xy);
        HOLE  // here
    }
"""


@pytest.mark.parametrize(
    ("kind", "statement"),
    [
        (None, "imageStore(picture, at, imageLoad(picture, at) + texelFetch(photo, at, 0));"),
        (None, "imageAtomicAdd(picture, ivec2(0), 1);"),
        ("out_of_bounds", "imageStore(picture, at + ivec2(0, 1), ivec4(1));"),
        ("out_of_bounds", "imageAtomicAdd(picture, at - 1, 1);"),
        ("out_of_bounds", "imageStore(picture, at, texelFetchOffset(photo, at, 0, ivec2(1, 0)));"),
        ("race", "imageStore(picture, at, imageLoad(picture, at ^ ivec2(1, 0)));"),
    ],
)
def test_images(device, kind, statement):
    kernel = write("k.comp", glsl_text(IMAGES.replace("HOLE", statement)))
    case = case_for(kernel, "3x2xi32", "3x2xi32=iota", grid=(1, 3))
    assert_blames(device, case, kind) if kind else assert_clean(device, case)


POINTERS = """
    #extension GL_EXT_buffer_reference : require
    layout(local_size_x = 4) in;
    layout(buffer_reference, buffer_reference_align = 4) buffer Ints { int at[]; };
    layout(push_constant) uniform Push { Ints y; };
    layout(binding = 0) readonly buffer Job { Ints x; int spare; };
    void main() {
        uint i = gl_GlobalInvocationID.x;
        HOLE  // here
    }
"""


@pytest.mark.parametrize(
    ("kind", "statement", "target"),
    [
        (None, "y.at[i] += x.at[i];", "4xi32"),
        ("out_of_bounds", "y.at[i + 1] = 1;", "4xi32"),
        ("out_of_bounds", "y.at[i] = x.at[int(i) - 1];", "4xi32"),
        ("out_of_bounds", "x.at[i] = 1;", 4096),
        ("race", "y.at[0] += x.at[i];", "4xi32"),
        ("race", "x.at[i] = x.at[i ^ 1];", "4xi32"),
    ],
)
def test_addresses(device, kind, statement, target):
    kernel = write("k.comp", glsl_text(POINTERS.replace("HOLE", statement)))
    case = case_for(kernel, json.dumps({"x": target, "spare": 0}), push=("y=4xi32",))
    assert_blames(device, case, kind) if kind else assert_clean(device, case)


def masked_softmax(floor):
    """One pair of scores is masked in full, and another in half."""
    body = f"""
        float top = max(max(a[i], a[i ^ 1]), {floor});
        float own = exp(a[i] - top), other = exp(a[i ^ 1] - top);  // here
        o[i] = own / max(own + other, 1.0);
    """
    scores = np.zeros(64, np.float32)
    scores[[10, 11, 20]] = -np.inf
    np.save("scores.npy", scores)
    return case_for(write_kernel(body, element="float"), "@scores.npy", "64xf32")


def test_the_first_nan_is_found_on_request(device):
    [found] = assert_blames(device, masked_softmax("a[i]"), "nan", seeks_nans=True)
    assert found.details["operands"] == [-np.inf, -np.inf]
    assert_clean(device, masked_softmax("a[i]"))
    assert_clean(device, masked_softmax("-1e30"), seeks_nans=True)


def test_a_finding_in_a_header_names_the_header(device):
    header = write("lib/copy.h", "void copy(uint i) {\n  o[i] = a[i + 1];\n}\n")
    kernel = write_kernel("copy(i);", '#include "lib/copy.h"')
    [found] = checked(device, case_for(kernel, "64xi32", "64xi32")).findings
    assert (found.file, found.line) == (str(header), 2)
