"""What the tests share: tools, kernels from source text, and the command line."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from vkrun.compilers import shaders

ROOT = Path(__file__).parent.parent
SHADERS = ROOT / "shaders"
ADD = SHADERS / "add.comp"
SCALE = SHADERS / "scale.comp"
SWIFTSHADER = ROOT / ".tools/swiftshader/vk_swiftshader_icd.json"
VKRUN = str(Path(sys.executable).with_name("vkrun"))


def missing(what):
    """A user may lack it; CI may not."""
    if os.environ.get("CI"):
        pytest.fail(f"CI needs {what}", pytrace=False)
    pytest.skip(f"needs {what}")


def tool(*names):
    return next(filter(None, map(shutil.which, names)), None) or missing(names[0])


def need_module(name):
    if importlib.util.find_spec(name) is None:
        missing(name)


def glsl_text(body, local_size=1, extensions=""):
    lines = ["#version 450", *(f"#extension GL_{name} : require" for name in extensions.split())]
    if local_size:
        lines.append(f"layout(local_size_x = {local_size}) in;")
    return "\n".join([*lines, body, ""])


@functools.cache
def glsl(body, local_size=1, extensions="", flags="--target-env vulkan1.1"):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "kernel.spv")
        command = [tool("glslangValidator"), "--stdin", "-S", "comp", *flags.split(), "-o", output]
        result = run(command, input=glsl_text(body, local_size, extensions))
        assert result.returncode == 0, result.stdout
        return output.read_bytes()


@functools.cache
def compiled(path):
    tool("glslangValidator")
    return shaders.read_spirv(path)


def assemble(text, version="1.3"):
    command = [tool("spirv-as"), "--target-env", f"spv{version}", "-o", "-", "-"]
    return subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout


def assert_valid(code):
    tool("spirv-val")
    assert shaders.validate(code) is None


def run(command, env=None, timeout=120, **options):
    """`env` is added to the environment; a value of None takes a variable out."""
    merged = {k: str(v) for k, v in {**os.environ, **(env or {})}.items() if v is not None}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    words = list(map(str, command))
    result = subprocess.run(words, env=merged, text=True, timeout=timeout, **options)
    if result.stdout:  # A current layer says there where its log goes.
        result.stdout = re.sub(r"Validation Layer Info - Logging .*\n", "", result.stdout)
    return result


def vkrun(*words, **options):
    result = run([VKRUN, *words], **options)
    assert "Traceback" not in result.stderr and "internal error" not in result.stderr, result.stderr
    return result


def python(script, *words, **options):
    return run([sys.executable, "-c", script, *words], **options)


def assert_fails(result, status, *words):
    assert result.returncode == status, result.stderr
    for word in words:
        assert word in result.stderr
