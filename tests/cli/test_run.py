"""run, inspect and devices, as processes."""

import json
import os
import resource
import shlex
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from tests.support import (
    ADD,
    SCALE,
    VKRUN,
    assert_fails,
    compiled,
    glsl,
    glsl_text,
    need_module,
    run,
    tool,
    vkrun,
)

pytestmark = pytest.mark.usefixtures("driver")
ARGS = "--args", "4xf32=1,2,3,4", "4xf32=10", "4xf32"
ENDLESS = (
    "layout(binding = 0) volatile buffer O { uint o; }; void main() { while (o != 7) o += 2; }"
)
STRUCTS = """
struct Item { int id; vec2 at; };
layout(binding = 0) uniform P { int n; float scale; } p;
layout(binding = 1) buffer O { uint count; Item items[]; } o;
void main() { o.count = p.n; o.items[1].at = vec2(p.scale, -1); }"""


@pytest.fixture
def add(tmp_path):
    (tmp_path / "my ädd.spv").write_bytes(compiled(ADD))
    return tmp_path / "my ädd.spv"


def saved(tmp_path, code):
    (tmp_path / "k.spv").write_bytes(code)
    return tmp_path / "k.spv"


@pytest.mark.parametrize("backend", ["kompute", "vulkan"])
def test_the_main_job(add, device_name, backend):
    need_module("kp")
    flags = "--grid", "1", "--device", device_name, "--backend", backend, "--json"
    result = vkrun(add, *ARGS, "--expect", "2:11,12,13,14", *flags)
    report = json.loads(result.stdout)
    assert (result.returncode, report["backend"], report["device"]) == (0, backend, device_name)
    assert report["outputs"][0]["values"] == [11, 12, 13, 14]


def test_names_negative_values_and_a_guessed_grid(add):
    result = vkrun("run", add, "--args", "0.2:100xf32", "-1,2", "--args", "B:-inf,0.5")
    assert result.stdout.startswith("2:100xf32=-inf,2.5,0,0,0,0,0,0,...,0,")
    assert "2 workgroups of 64 to cover the 100 elements" in result.stderr


def test_a_mismatch_still_saves(add, tmp_path):
    result = vkrun(add, *ARGS, "--expect", "c:11,12,13,15", "--out", f"c:@{tmp_path}/c.npy")
    assert_fails(result, 1, "1 of 4 elements differ", "[3]: got 14, expected 15", "ULP")
    assert np.load(tmp_path / "c.npy").tolist() == [11, 12, 13, 14]
    assert vkrun(add, *ARGS, "--expect", "c:11,12,13,15", "--atol", "1").returncode == 0


def test_struct_output_can_be_pasted_back(tmp_path):
    words = (
        saved(tmp_path, glsl(STRUCTS)),
        "--args",
        '{"n": 3, "scale": 2.5}',
        '{"count": 0, "items": [[1, [0, 0]], [2, [0, 0]]]}',
    )
    line = vkrun(*words).stdout.strip()
    assert line == '1:{"count":3,"items":[{"id":1,"at":[0.0,0.0]},{"id":2,"at":[2.5,-1.0]}]}'
    assert vkrun(*words, "--expect", line).returncode == 0
    assert_fails(vkrun(*words, "--expect", line.replace("2.5", "3")), 1, ".items.at", "[1, 0]")


def test_sources_with_a_byte_order_mark_and_crlf(tmp_path, add):
    assembly = run([tool("spirv-dis"), add]).stdout
    for name, text in ("k.spvasm", assembly), ("k.GLSL", ADD.read_text()):
        (tmp_path / name).write_text(text, "utf-8-sig", newline="\r\n")
        assert vkrun(tmp_path / name, *ARGS).stdout == "2:4xf32=11,12,13,14\n"
    (tmp_path / "bad.comp").write_text(glsl_text("void main() { oops; }", 1))
    assert_fails(vkrun(tmp_path / "bad.comp"), 2, "bad.comp:3:", "oops")


def test_reinterpret_and_seed(add):
    words = add, "--args", "1xu32=0x3f800000", "2", "1xf32"
    assert_fails(vkrun(*words), 2, "holds u32", "--reinterpret")
    assert vkrun(*words, "--reinterpret").stdout == "2:1xf32=3\n"
    first, again, other = (
        vkrun(add, "--args", "2xf32=random", "0,0", "2xf32", "--seed", s).stdout for s in "112"
    )
    assert first == again != other


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (ARGS[:-1], 2, "takes 3 arguments (a, b, c), but got 2"),
        ((*ARGS, "--expect", "d:1"), 2, 'no argument "d"'),
        ((*ARGS, "--expect", "2:1,2"), 2, "it is 2xf32; the buffer is 4xf32"),
        ((*ARGS, "--entry", "nope"), 2, 'no entry point "nope"'),
        ((*ARGS, "--push", "n=1"), 2, "no push constants"),
        ((*ARGS, "--out", "2:@no/such/folder.npy"), 2, "cannot write"),
        ((*ARGS, "--grid", "-1"), 2, "not negative"),
        ((*ARGS, "--grid", "99999999999"), 3, "workgroups along x"),
        (("--args", "1", "1", "99999999999xf32"), 3, "limit"),
        ((*ARGS, "--device", "99"), 3, "no device matches"),
    ],
)
def test_errors(add, words, status, message):
    result = vkrun(add, *words)
    assert_fails(result, status, message)
    assert not result.stdout


def test_a_grid_is_never_guessed_for_two_dimensions(tmp_path):
    code = glsl(
        "layout(binding = 0) buffer O { uint o[]; }; void main() { o[gl_WorkGroupID.y] = 1; }"
    )
    assert_fails(vkrun(saved(tmp_path, code), "--args", "4xu32"), 2, "cannot be guessed")


@pytest.mark.parametrize("backend", ["kompute", "vulkan"])
def test_no_driver(add, backend):
    result = vkrun(add, *ARGS, "--backend", backend, env={"VK_ICD_FILENAMES": "/nowhere.json"})
    assert_fails(result, 3, "mesa-vulkan-drivers")


def test_devices():
    report = json.loads(vkrun("devices", "--json").stdout)
    assert [device["default"] for device in report["devices"]].count(True) == 1
    assert report["optional"]["glslang"] == tool("glslangValidator")
    result = vkrun("devices", env={"VK_ICD_FILENAMES": "/nowhere.json"})
    assert_fails(result, 3, "mesa-vulkan-drivers")
    assert "Kompute: " in result.stdout


def test_inspect_ends_with_a_command_that_runs(tmp_path):
    for kernel in SCALE, saved(tmp_path, glsl(STRUCTS)):
        command = shlex.split(vkrun("inspect", kernel).stdout.splitlines()[-1])
        assert vkrun(*command[1:]).returncode == 0


def test_inspect_describes_what_cannot_run_and_escapes_names(tmp_path):
    code = glsl("""layout(binding = 1, r32f) uniform image2D picture;
    layout(push_constant) uniform P { float evilname; };
    void main() { imageStore(picture, ivec2(0), vec4(evilname)); }""")
    path = saved(tmp_path, code.replace(b"evilname", b"\x1b[2J;$(x"))
    (entry,) = json.loads(vkrun("inspect", path, "--json").stdout)["entry_points"]
    assert (entry["push_constant_bytes"], entry["bindings"][0]["kind"]) == (4, "storage_image")
    text = vkrun("inspect", path).stdout
    assert "\x1b" not in text and "\\x1b[2J" in text and "--push 0=1" in text.splitlines()[-1]


def test_an_output_file_survives_a_full_disk(add, tmp_path):
    (tmp_path / "c.npy").write_text("precious")
    result = vkrun(
        *(add, "--args", "1", "1", "9000xf32", "--out", f"2:@{tmp_path}/c.npy", "--device", "0"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)),
        env={"MESA_SHADER_CACHE_DISABLE": "true"},
    )
    assert_fails(result, 2, "cannot write")
    assert (tmp_path / "c.npy").read_text() == "precious" and len(list(tmp_path.iterdir())) == 2


def test_a_closed_pipe_is_quiet_and_keeps_the_status(add):
    reader, writer = os.pipe()
    os.close(reader)
    result = vkrun(add, *ARGS, "--grid", "1", stdout=writer)
    assert (result.returncode, result.stderr) == (0, "")
    assert vkrun(add, *ARGS, "--expect", "2:0", stdout=writer).returncode == 1
    os.close(writer)


def test_a_timeout(tmp_path, two_drivers):
    words = "--args", "_", "--grid", "1", "--device", "swiftshader", "--out", f"0:@{tmp_path}/o.npy"
    result = vkrun(saved(tmp_path, glsl(ENDLESS)), *words, "--timeout", "0.3")
    assert_fails(result, 4, "timeout of 0.3 s")
    assert not result.stdout and not (tmp_path / "o.npy").exists()


@pytest.mark.parametrize(
    ("victim", "number", "status"), [("parent", signal.SIGINT, 130), ("child", signal.SIGSEGV, 4)]
)
def test_an_interrupt_or_a_crash_leaves_nothing(tmp_path, two_drivers, victim, number, status):
    command = [VKRUN, saved(tmp_path, glsl(ENDLESS)), "--args", "_", "--device", "swiftshader"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert "no grid given" in process.stderr.readline()
        time.sleep(0.2)
        child = int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text())
        os.kill(process.pid if victim == "parent" else child, number)
        assert process.wait(60) == status
        assert (
            process.stderr.read()
            == "vkrun: error: the driver crashed (Segmentation fault)\n" * (status == 4)
        )
    assert not Path(f"/proc/{child}").exists()


def test_a_fault_comes_with_the_verdict_of_spirv_val(tmp_path, add, two_drivers):
    assembly = run([tool("spirv-dis"), add]).stdout
    (tmp_path / "k.spvasm").write_text(
        assembly.replace("OpFAdd %float", "OpCompositeExtract %float %uint_0 9 ;")
    )
    result = vkrun(
        tmp_path / "k.spvasm", *ARGS, "--backend", "vulkan", env={"VK_INSTANCE_LAYERS": None}
    )
    assert_fails(result, 4, "spirv-val finds the module invalid")
    assert not result.stdout


def test_help_is_as_wide_as_columns_says():
    narrow, wide = (vkrun("run", "--help", env={"COLUMNS": n}).stdout for n in (60, 200))
    assert len(narrow.splitlines()) > len(wide.splitlines())
