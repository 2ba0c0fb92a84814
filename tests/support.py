"""What the tests share: tools, kernels from source text, and the command line."""

import contextlib
import functools
import gc
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
import warnings
from pathlib import Path
from unittest import mock

import pytest

from vkrun.base.errors import Error
from vkrun.cli import main
from vkrun.compilers import shaders
from vkrun.compilers.shaders.validation import verdict_on
from vkrun.devtools.process import children, isolation, workers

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


def glsl_text(body, local_size=0, extensions=""):
    """Return a whole shader. With no `local_size`, the body starts on line 2."""
    lines = ["#version 450", *(f"#extension GL_{name} : require" for name in extensions.split())]
    if local_size:
        lines.append(f"layout(local_size_x = {local_size}) in;")
    return "\n".join([*lines, textwrap.dedent(body).strip("\n"), ""])


@functools.cache
def glsl(body, local_size=1, extensions="", flags="--target-env vulkan1.1"):
    """Return `glsl_text` as SPIR-V, compiled without vkrun."""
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
    assert verdict_on(code) is None


def run(command, env=None, timeout=120, **options):
    """`env` is added to the environment; a value of None takes a variable out."""
    merged = {k: str(v) for k, v in {**os.environ, **(env or {})}.items() if v is not None}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    words = list(map(str, command))
    result = subprocess.run(words, env=merged, text=True, timeout=timeout, **options)
    result.stdout = result.stdout and _without_layer_notes(result.stdout)
    return result


def _without_layer_notes(text):
    """Drop the line in which a current validation layer says where its log goes."""
    return re.sub(r"Validation Layer Info - Logging .*\n", "", text)


def vkrun(*words, cwd=".", new_process=False, **options):
    """Run the command line, and return its status and its output as `subprocess.run` does.

    It runs in this process, which saves starting Python and importing NumPy and xDSL. It gets a
    process of its own with `new_process`, which a test of a crash needs, with --timeout, with a
    program after --, and with any option of `run`.
    """
    words = list(map(str, words))
    if new_process or options or {"--timeout", "--"} & {*words}:
        result = run([VKRUN, *words], cwd=cwd, **options)
    else:
        with contextlib.chdir(cwd):
            result = _in_this_process(words)
    assert "Traceback" not in result.stderr and "internal error" not in result.stderr, result.stderr
    return result


def _in_this_process(words):
    def without_a_child(serve, work):  # A process that has opened Vulkan must not fork.
        return 0, isolation.answer_of(work)

    def without_workers(work, tasks, jobs, timeout):
        for task in tasks:
            try:
                yield (
                    task,
                    isolation.result_of(
                        *without_a_child(None, functools.partial(work, task)), None
                    ),
                )
            except Error as error:
                yield task, error

    with (
        _captured("stdout", 1) as stdout,
        _captured("stderr", 2) as stderr,
        mock.patch.object(children, "run", without_a_child),
        mock.patch.object(workers, "run_tasks", without_workers),
        mock.patch.object(gc, "freeze"),
        mock.patch.dict(os.environ),
        warnings.catch_warnings(action="default"),
    ):
        try:
            status = main(words)
        except SystemExit as exit_:  # From argparse.
            status = exit_.code
        gc.enable()
        out, err = (_without_layer_notes(read()) for read in (stdout, stderr))
    return subprocess.CompletedProcess(words, status, out, err)


@contextlib.contextmanager
def _captured(name, descriptor):
    """Send a standard stream to a file, also for C code and children. Yield what reads it."""
    with tempfile.TemporaryFile("a+", buffering=1) as file, mock.patch.object(sys, name, file):
        original = os.dup(descriptor)
        os.dup2(file.fileno(), descriptor)

        def read():
            file.seek(0)
            return file.read()

        try:
            yield read
        finally:
            os.dup2(original, descriptor)
            os.close(original)


def cli(*words, status=0, says=(), **options):
    """Run `vkrun`, and assert its status and that its output holds each of `says`."""
    result = vkrun(*words, **options)
    text = result.stdout + result.stderr
    assert result.returncode == status and all(word in text for word in says), text[-2000:]
    return result


def python(script, *words, **options):
    return run([sys.executable, "-c", script, *words], **options)


def assert_fails(result, status, *words):
    assert result.returncode == status, result.stderr
    for word in words:
        assert word in result.stderr
