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
)
from tests.instruments.sanitizer.kernels import BUGS, CORRECT, A, Example, write_kernel
from tests.kernel_files import write
from tests.support import glsl_text
from vkrun.instruments.sanitizer import instrument, layout


def need(device, capability):
    if capability not in device.engine.target.capabilities:
        pytest.skip(f"{device.name} lacks {capability}")


@pytest.mark.parametrize("name", BUGS)
def test_a_bug_is_found_and_its_repair_is_clean(device, name):
    kind, wrong, right, example = BUGS[name]
    assert_blames(device, case_of(example, wrong), kind)
    assert_clean(device, case_of(example, right))


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_kernel_is_clean(device, name):
    if name == "uneven_loop_whose_barrier_never_runs" and "LLVM 15" in device.name:
        pytest.skip(
            "lavapipe 22.3 stops at a barrier that no lane reaches, and ends the loop early"
        )
    assert_clean(device, case_of(CORRECT[name]))


def test_a_race_names_both_accesses(device):
    body = "if (i == 5) o[3] = 1;  // here\nif (i == 70) o[0] = o[3];  // here"
    [race] = assert_blames(device, case_of(Example(body, [0] * 4)), "race")
    sides = race.to_json(), race.details["other"]
    assert {(x["access"], x["line"], x["invocation"]) for x in sides} == {
        ("write", 10, (5, 0, 0)),
        ("read", 11, (70, 0, 0)),
    }
    assert (race.details["argument"], race.details["index"]) == (1, 3)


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


def test_what_cannot_be_checked_is_said(device, monkeypatch):
    monkeypatch.setattr(instrument, "MAX_LOG_BYTES", 64 << 10)
    run = checked(device, case_for(write_kernel("o[i] = 1;"), "1xi32", "65536xi32", grid=1024))
    assert not run.findings and "fits in the shadow" in run.unchecked[0]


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
