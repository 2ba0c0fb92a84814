"""Sources with includes and flags, in each language, from files and from text."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import vkrun
from tests import support
from tests.kernel_files import ONE_INT, STORE_K, write
from tests.support import cli, glsl_text

pytestmark = pytest.mark.usefixtures("in_empty_folder")

INCLUDES_K = glsl_text('#include "k.h"\n' + STORE_K)
ASKS_AND_INCLUDES_K = glsl_text(
    '#extension GL_GOOGLE_include_directive : require\n#include "k.h"\n' + STORE_K
)


def test_include_needs_no_extension_line():
    """A header may include another, which is looked for beside that header."""
    write("src/k.comp", glsl_text('#include "lib/outer.h"\n' + STORE_K))
    write("src/lib/outer.h", '#include "inner.h"\n#define K (INNER + 1)\n')
    write("src/lib/inner.h", "#define INNER 41\n")
    cli("src/k.comp", *ONE_INT, "--expect", "y:42")


def test_include_is_never_taken_from_the_working_directory():
    """A header of the same name there neither hides the right one nor stands in for it."""
    write("src/k.comp", ASKS_AND_INCLUDES_K)
    write("k.h", "#define K 1\n")
    beside = write("src/k.h", "#define K 2\n")
    cli("src/k.comp", *ONE_INT, "--expect", "y:2")
    beside.unlink()
    cli("src/k.comp", *ONE_INT, status=2, says=["k.h"])


def test_include_folders_come_after_the_files_own():
    """-I is searched only for a header that is not beside the including file."""
    write("src/k.comp", INCLUDES_K)
    write("headers/k.h", "#define K 3\n")
    cli("src/k.comp", "-I", "headers", *ONE_INT, "--expect", "y:3")
    write("src/k.h", "#define K 2\n")
    cli("src/k.comp", "-I", "headers", *ONE_INT, "--expect", "y:2")


def test_compile_errors_keep_their_file_and_line():
    """Neither a header nor a define moves the line that an error names."""
    write("k.comp", INCLUDES_K)
    write("k.h", "// Nothing defines K.\n\n\n")
    cli("k.comp", "-D", "OTHER=1", *ONE_INT, status=2, says=["k.comp:4"])
    write("k.h", "#define K 1\nint broken = missing;\n")
    cli("k.comp", *ONE_INT, status=2, says=["k.h:2"])


def test_defines_choose_types_and_code():
    """One file gives a different kernel for each set of defines."""
    write(
        "k.comp",
        glsl_text("""
        layout(binding = 0) buffer Data { TYPE x[]; };
        void main() {
            x[gl_GlobalInvocationID.x] *= TYPE(FACTOR);
        #ifdef NEGATE
            x[gl_GlobalInvocationID.x] *= TYPE(-1);
        #endif
        }
    """),
    )
    flags = "-D", "TYPE=int", "-DFACTOR=3", "-D", "NEGATE"
    cli("k.comp", *flags, "--args", "2xi32=1,2", "--grid", 2, "--expect", "x:-3,-6")
    for factor in 2, 5:
        x = np.float32([0.5, 1.5])
        vkrun.load("k.comp", defines={"TYPE": "float", "FACTOR": factor})(x, grid=2)
        assert_array_equal(x, np.float32([0.5, 1.5]) * factor)


def test_target_env_sets_the_spirv_version():
    """The module that runs, as a capture shows it, is the SPIR-V 1.5 of Vulkan 1.2."""
    write("k.comp", glsl_text("#define K 7\n" + STORE_K))
    cli(
        "k.comp",
        "--target-env",
        "vulkan1.2",
        *ONE_INT,
        "--expect",
        "y:7",
        env={"VKRUN_CAPTURE": "captured"},
    )
    assert [vkrun.reflect(path).version for path in Path("captured").rglob("*.spv")] == [(1, 5)]


def test_compile_flags_are_keys_of_a_case_file():
    """Include folders are relative to the case file, and a saved case keeps the flags of its
    run.
    """
    write("src/k.comp", INCLUDES_K)
    write("headers/k.h", "#define K (BASE * 2)\n")
    write(
        "cases/written.vkrun.toml",
        """
        version = 1
        kernel = "../src/k.comp"
        include_dirs = ["../headers"]
        defines = { BASE = 4 }
        target_env = "vulkan1.2"
        args = ["1xi32"]
        grid = 1
        expect = ["y:8"]
    """,
    )
    cli(
        "src/k.comp",
        "-I",
        "headers",
        "-D",
        "BASE=5",
        *ONE_INT,
        "--save-case",
        "cases/saved.vkrun.toml",
    )
    cli("test", "cases", says=["2 passed, 0 failed"])


def test_hlsl():
    """An HLSL file takes --entry, defines, a header and push constants."""
    support.need_module("slangpy")
    write("src/knobs.hlsli", "struct Knobs { uint count; float gain; };\n")
    write(
        "src/k.hlsl",
        """
        #include "knobs.hlsli"
        [[vk::push_constant]] ConstantBuffer<Knobs> knobs;
        [[vk::binding(0)]] StructuredBuffer<float> x;
        [[vk::binding(1)]] RWStructuredBuffer<float> y;

        [numthreads(4, 1, 1)]
        void amplify(uint3 id : SV_DispatchThreadID) {
            if (id.x < knobs.count) y[id.x] = x[id.x] * knobs.gain + BIAS;
        }
    """,
    )
    cli(
        "src/k.hlsl",
        "--entry",
        "amplify",
        "-D",
        "BIAS=10",
        "--args",
        "1,2,3,4",
        "4xf32",
        "--threads",
        4,
        "--push",
        "count=3",
        "--push",
        "gain=2",
        "--expect",
        "y:12,14,16,0",
    )


def test_slang():
    """A Slang file imports a module beside it, and `entry` picks one of its functions."""
    support.need_module("slangpy")
    write("src/powers.slang", "public float cube(float v) { return v * v * v; }\n")
    write(
        "src/k.slang",
        """
        import powers;
        RWStructuredBuffer<float> x;

        [shader("compute")] [numthreads(4, 1, 1)]
        void cubes(uint3 id : SV_DispatchThreadID) { x[id.x] = cube(x[id.x]); }

        [shader("compute")] [numthreads(2, 1, 1)]
        void halves(uint3 id : SV_DispatchThreadID) { x[id.x] *= 0.5; }
    """,
    )
    cli(
        "src/k.slang",
        "--entry",
        "cubes",
        "--args",
        "1,2,3,4",
        "--threads",
        4,
        "--expect",
        "x:1,8,27,64",
    )
    x = np.float32([2, 4, 6, 8])
    vkrun.load("src/k.slang", entry="halves")(x, threads=4)
    assert_array_equal(x, [1, 2, 3, 4])


def test_source_from_stdin_or_a_string():
    """GLSL needs no file, and SPIR-V on stdin needs no --language."""
    source = glsl_text("#define K 9\n" + STORE_K)
    cli("run", "-", "--language", "glsl", *ONE_INT, "--expect", "y:9", input=source)
    y = np.zeros(1, np.int32)
    vkrun.loads(source, language="glsl")(y, grid=1)
    assert y[0] == 9
    subprocess.run(["glslangValidator", "-V", write("k.comp", source), "-o", "k.spv"], check=True)
    with open("k.spv", "rb") as module:
        subprocess.run(
            [support.VKRUN, "run", "-", *map(str, ONE_INT), "--expect", "y:9"],
            stdin=module,
            check=True,
        )


@pytest.mark.parametrize("suffix", ["hlsl", "slang"])
def test_registers_of_different_kinds_are_kept_apart(suffix):
    support.need_module("slangpy")
    write(
        f"k.{suffix}",
        """
        StructuredBuffer<int> x : register(t0);
        RWStructuredBuffer<int> y : register(u0);
        [numthreads(1, 1, 1)] void main() { y[0] = x[0] + 1; }
    """,
    )
    cli(f"k.{suffix}", "--args", "x:1xi32=4", "y:1xi32", "--grid", 1, "--expect", "y:5")
    cli(f"k.{suffix}", "--entry", "other", status=2, says=["other"])
    write(f"k.{suffix}", "\n[numthreads(1, 1, 1)] void main() {\n  missing = 1;\n}")
    cli(f"k.{suffix}", status=2, says=[f"k.{suffix}:2", "missing"])


@pytest.mark.parametrize(
    ("suffix", "name"), [("wgsl", "WGSL"), ("metal", "Metal"), ("cl", "OpenCL C"), ("cu", "CUDA")]
)
def test_other_languages_are_refused_by_name(suffix, name):
    with pytest.raises(vkrun.InputError, match=name):
        vkrun.load(write(f"k.{suffix}", "kernel"))
    with pytest.raises(vkrun.InputError, match=name):
        vkrun.loads("kernel", language=suffix)


def test_a_define_can_be_swept():
    """Only a comma outside brackets parts two values."""
    write("k.comp", glsl_text(STORE_K))
    words = "bench", "k.comp", *ONE_INT, "--repeats", 1, "--expect", "y:2", "--json"
    results = json.loads(cli(*words, "-D", "K=max(1,2),3", status=1).stdout)["results"]
    assert [(x["spec"]["K"], x["outcome"]) for x in results] == [("max(1,2)", "ok"), (3, "wrong")]
    y = np.zeros(1, np.int32)
    trials = vkrun.sweep("k.comp", y, defines={"K": [3, 2]}, grid=1, expect={0: 2}, repeats=1)
    assert [(x.spec["K"], x.outcome) for x in trials] == [(2, "ok"), (3, "wrong")]


def test_config_flags_survive_spaces_in_the_install_path():
    """A shell, or make, splits the output into whole flags."""
    shutil.copytree(Path(vkrun.__file__).parent, "my tools/vkrun")
    command = [sys.executable, "-m", "vkrun", "config", "--cflags", "--ldflags"]
    flags = shlex.split(subprocess.check_output(command, cwd="my tools", text=True))
    assert all(flag.startswith("-") for flag in flags), flags
    assert any(
        Path(flag[2:], "libvkrun_mgpu.so").exists() for flag in flags if flag.startswith("-L")
    )


def test_install_hints_name_packages_that_exist():
    """vkrun is not on PyPI, so no hint tells pip to fetch it by name."""
    site = write(
        "site/sitecustomize.py", "import sys\nsys.modules['xdsl'] = sys.modules['kp'] = None\n"
    ).parent
    write("k.mlir", "func.func @nothing(%x: memref<4xf32>) {\n  return\n}\n")
    path = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    env = {"PYTHONPATH": path, "VKRUN_CACHE_DIR": str(Path("cache").resolve())}
    hints = cli("k.mlir", "--args", "_", status=3, env=env).stderr + cli("devices", env=env).stdout
    assert "xdsl" in hints.lower()
    assert not re.search(r"pip install ['\"]?vkrun\[\w+\](?! ?@)", hints), hints


def test_a_define_without_a_value_is_one():
    cli(write("k.comp", glsl_text(STORE_K)), "-D", "K", *ONE_INT, "--expect", "y:1")


def test_hlsl_push_constants_as_a_plain_struct():
    support.need_module("slangpy")
    source = """
        struct Settings { int value; };
        [[vk::push_constant]] Settings settings;
        RWStructuredBuffer<int> y;
        [numthreads(1, 1, 1)] void main() { y[0] = settings.value; }
    """
    cli(write("k.hlsl", source), *ONE_INT, "--push", "value=4", "--expect", "0:4")


def test_slang_lays_matrices_out_as_slangc_does():
    support.need_module("slangpy")
    source = """
        StructuredBuffer<float2x2> m;
        RWStructuredBuffer<float> y;
        [shader("compute")] [numthreads(1, 1, 1)] void main() { y[0] = m[0][0][1]; }
    """
    cli(write("k.slang", source), "--args", "4xf32=iota", "1xf32", "--grid", 1, "--expect", "1:2")
