"""Whole cases under the sanitizer: stray indices, unwritten elements, and the gallery."""

import contextlib
import json

import pytest

from tests.support import SHADERS, glsl_text, tool, vkrun
from vkrun.api.cases import prepare_case
from vkrun.api.reflection import reflect
from vkrun.base.errors import LoopLimitError
from vkrun.cases import casefile
from vkrun.cases.case import Case, Step
from vkrun.devtools.check.checked_case import CheckedCase

GLSL = """layout(binding = 0) buffer A {{ int a[]; }};
layout(binding = 1) buffer O {{ int o[]; }};
shared int tile[8];
void main() {{
  uint i = gl_GlobalInvocationID.x;
  {}
}}"""
MLIR = """module attributes {{gpu.container_module}} {{
  gpu.module @m {{
    gpu.func @k(%a: memref<8xi32>, %o: memref<8xi32>) kernel
        attributes {{known_block_size = array<i32: 8, 1, 1>}} {{
      %i = gpu.thread_id x
      %c1 = arith.constant 1 : index
      %next = arith.addi %i, %c1 : index
      %even = arith.andi %i, %c1 : index
      %x = memref.load %a[%{}] : memref<8xi32>
      memref.store %x, %o[%{}] : memref<8xi32>
      gpu.return
    }}
  }}
}}"""
GALLERY = sorted(SHADERS.glob("*.vkrun.toml"))


def findings(device, path, args=("8xi32=iota", "8xi32"), grid=1, **settings):
    case = Case("", (Step(str(path), args=args, grid=(grid,)),), {}, **settings)
    sanitizer = CheckedCase(
        prepare_case(case.with_settings(source_lines=True), device), device.engine
    )
    sanitizer.run()
    return [
        {"kind": each.kind, **each.details, **({"line": each.line} if each.line else {})}
        for each in sanitizer.findings
    ]


def stray(access, argument, index, x, line=8):
    place = {"index": index, "length": 8, "invocation": (x, 0, 0), "line": line}
    return [{"kind": "out_of_bounds", "access": access, "argument": argument, **place}]


def unwritten(name, *ranges):
    return [{"kind": "unwritten", "what": name, "ranges": list(ranges)}]


@pytest.fixture
def kernel(tmp_path):
    def write(statement, local_size=8):
        (tmp_path / "k.comp").write_text(glsl_text(GLSL.format(statement), local_size))
        return tmp_path / "k.comp"

    return write


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("o[i] = a[i];", []),
        ("o[i] = i < 7 ? a[i + 1] : 0;", []),
        ("o[i] = a[i + 1];", stray("read", 0, 8, 7)),
        ("o[i == 3 ? 1u << 30 : i] = 1;", stray("write", 1, 1 << 30, 3)),
        ("atomicAdd(o[int(i) - 1], 1);", stray("write", 1, 2**32 - 1, 0)),
        ("tile[i] = a[i]; barrier(); o[i] = tile[7 - i];", []),
        ("tile[i + 1] = a[i]; barrier(); o[i] = tile[1];", stray("write", None, 8, 7)),
        (
            "if (i != 2 && i < 5) o[i] = 0;",
            unwritten('argument 1 ("o", set 0 binding 1)', (2, 2), (5, 7)),
        ),
        ("o[i] += 0;", []),
        ("frexp(2.0, o[i + 1]);", stray("write", 1, 8, 7)),
    ],
)
def test_glsl(device, kernel, statement, expected):
    assert findings(device, kernel(statement)) == expected


@pytest.mark.parametrize(
    ("load", "store", "expected"),
    [
        ("i", "i", []),
        ("next", "i", stray("read", 0, 8, 7, line=9)),
        ("i", "next", stray("write", 1, 8, 7, line=10)),
        ("even", "even", unwritten('argument 1 ("o")', (2, 7))),
    ],
)
def test_mlir(device, tmp_path, load, store, expected):
    tool("mlir-opt-22")
    (tmp_path / "k.mlir").write_text(MLIR.format(load, store))
    assert findings(device, tmp_path / "k.mlir") == expected


@pytest.mark.parametrize(
    ("update", "kinds"), [("o[0] += a[j & 7];", ["race"]), ("atomicAdd(o[0], a[j & 7]);", [])]
)
def test_races(device, kernel, update, kinds):
    path = kernel(f"for (int j = 0; j < 200; j++) {{ {update} memoryBarrierBuffer(); }}", 1)
    found = findings(device, path, ("8xi32=1", "1xi32"), 2000)
    assert sorted({finding["kind"] for finding in found}) == kinds


def test_a_loop_that_the_driver_cut_short(device, kernel):
    path = kernel("for (int j = 0; j < a[0]; j++) o[0] += 1;", 1)
    case = Case("", (Step(str(path), args=("70000", "0"), grid=(1,)),), {})
    ready = prepare_case(case, device)
    with contextlib.suppress(LoopLimitError):
        ready.run()
    was_cut = ready.steps[0].values[1].array[0] != 70000
    assert [found["kind"] for found in findings(device, path, ("70000", "0"))] == [
        "loop_limit"
    ] * int(was_cut)
    assert findings(device, path, ("60000", "0")) == []


def test_the_command(driver, kernel):
    words = "check", kernel("if (i < 4) o[i] = a[i];"), "--args", "8xi32", "8xi32"
    result = vkrun(*words)
    assert (result.returncode, "never written: 4-7" in result.stdout) == (1, True)
    assert json.loads(vkrun(*words, "--allow-unwritten", "o", "--json").stdout)["ok"]
    assert "k.comp:8: out-of-bounds read" in vkrun(*words[:3], "2xi32", "4xi32").stdout


def test_an_image_that_is_written_in_part(driver, tmp_path):
    source = """layout(binding = 0, rgba8) writeonly uniform image2D picture;
    void main() { imageStore(picture, ivec2(gl_GlobalInvocationID), vec4(1)); }"""
    (path := tmp_path / "k.comp").write_text(glsl_text(source, 1))
    words = "check", path, "--args", "2x3x4xu8", "--grid"
    assert "never written: 8-11, 20-23 (8 elements)" in vkrun(*words, "2,2").stdout
    assert vkrun(*words, "3,2").returncode == 0


@pytest.mark.parametrize("path", GALLERY, ids=lambda path: path.name)
def test_the_gallery_is_clean(device, path):
    tool("mlir-opt-22")
    case = casefile.read_cases(path)[0]
    sanitizer = CheckedCase(prepare_case(case, device), device.engine)
    sanitizer.run()
    # A device without 16-bit storage gets f16 as parts of words.
    notes = [note for note in sanitizer.unchecked if "parts of words" not in note]
    assert (sanitizer.findings, notes) == ([], [])


def test_a_buffer_that_ends_inside_an_element(device, tmp_path):
    (tmp_path / "k.comp").write_text(
        glsl_text("layout(binding = 0) buffer V { vec4 v[]; }; void main() { v[0] = vec4(1); }", 1)
    )
    assert findings(device, tmp_path / "k.comp", ("4xf32",)) == []
    assert [found["kind"] for found in findings(device, tmp_path / "k.comp", ("3xf32",))] == [
        "out_of_bounds"
    ]


@pytest.mark.parametrize(
    ("statement", "status"), [("o[i] = a[i] + 1;", 0), ("o[i] = a[i + 1];", 1)]
)
def test_a_capture_under_check_holds_the_user_s_own_kernel(
    driver, kernel, tmp_path, statement, status
):
    path, folder = kernel(statement), tmp_path / "captured"
    result = vkrun("check", path, "--args", "8xi32=iota", "8xi32", env={"VKRUN_CAPTURE": folder})
    assert result.returncode == status
    [case] = folder.glob("*.vkrun.toml")
    [module] = folder.glob("blobs/*.spv")
    assert [binding.name for binding in reflect(module).entry_points[0].bindings] == ["a", "o"]
    # A launch with a finding has no results to trust.
    assert ("never finished" in case.read_text()) == bool(status)
    if not status:
        assert vkrun(case).stdout == "1:8xi32=1,2,3,4,5,6,7,8\n"
