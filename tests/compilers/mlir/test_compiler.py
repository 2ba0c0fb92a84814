"""Source files, the cache, stages and `vkrun compile`."""

import concurrent.futures
import os

import numpy as np
import pytest

import vkrun
from tests import support
from tests.compilers.mlir.helpers import compile_to_spirv, kernel, save
from vkrun import cli
from vkrun.base import external
from vkrun.compilers.cached import is_host_program
from vkrun.compilers.mlir.tools import companion, find_mlir_opt
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.parsing import parse

SCALE = kernel(
    "%unused: memref<2xi32>, %out: memref<4xf32>, %factor: f32, %x: memref<4xf32>",
    """%i = gpu.thread_id x
    %a = memref.load %x[%i] : memref<4xf32>
    %b = arith.mulf %a, %factor : f32
    memref.store %b, %out[%i] : memref<4xf32>""",
    "4, 1, 1",
)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VKRUN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def started(monkeypatch):
    """The programs that the compiler has run."""
    commands, run = [], external.run
    monkeypatch.setattr(external, "run", lambda *given: commands.append(given[0]) or run(*given))
    return commands


def test_a_second_compile_starts_nothing_until_the_source_or_the_tool_changes(
    tmp_path, cache, started, monkeypatch
):
    tool = tmp_path / "mlir-opt"
    tool.write_text(f'#!/bin/sh\nexec {find_mlir_opt()} "$@"\n')
    tool.chmod(0o755)
    monkeypatch.setenv("VKRUN_MLIR_OPT", str(tool))

    def compiles(text):
        started.clear()
        path = save(tmp_path, text + "// @main")
        assert not is_host_program(path)
        assert compile_to_spirv(path, None)
        return bool(started)

    assert [compiles(SCALE), compiles(SCALE), compiles(SCALE.replace("mulf", "addf"))] == [
        True,
        False,
        True,
    ]
    os.utime(tool, (0, 0))
    assert compiles(SCALE)


def test_the_key_covers_all_the_code_that_a_compilation_loads(tmp_path, cache):
    script = """
import sys
from vkrun.compilers import cached
from vkrun.compilers.cache_entries import Entry
from vkrun.compilers.mlir import target
cached.compile_file(sys.argv[1], cached.read(sys.argv[1])[0], target.ANY_DEVICE)
names = [name for name in sys.modules if name.startswith("vkrun.")] + ["xdsl", "numpy"]
keyed = b"".join([Entry().key, *Entry().versions]).decode()
print(len(names) > 30, *[n for n in names if ascii(sys.modules[n].__file__) not in keyed])"""
    assert support.python(script, save(tmp_path, SCALE)).stdout == "True\n"


@pytest.mark.parametrize("name", ["mlir-translate", "spirv-val"])
def test_another_tool_means_another_compile(tmp_path, cache, started, monkeypatch, name):
    tools = {"mlir-opt": find_mlir_opt(), "mlir-translate": companion("mlir-translate")}
    for each, real in {**tools, "spirv-val": support.tool("spirv-val")}.items():
        (tmp_path / each).write_text(f'#!/bin/sh\nexec {real} "$@"\n')
        (tmp_path / each).chmod(0o755)
    monkeypatch.setenv("VKRUN_MLIR_OPT", str(tmp_path / "mlir-opt"))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    compile_to_spirv(save(tmp_path, SCALE), None)
    started.clear()
    os.utime(tmp_path / name, (0, 0))
    compile_to_spirv(save(tmp_path, SCALE), None)
    assert started


def test_a_cached_warning_names_the_file_that_was_loaded(tmp_path, cache):
    text = """
        func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {
          %nothing = tensor.empty() : tensor<4xf32>
          %sum = linalg.add ins(%x, %nothing : tensor<4xf32>, tensor<4xf32>)
              outs(%nothing : tensor<4xf32>) -> tensor<4xf32>
          return %sum : tensor<4xf32>
        }"""
    for name in "old", "new":
        (tmp_path / name).mkdir()
        with pytest.warns(vkrun.KernelWarning, match=f"{name}.kernel.mlir:4: "):
            compile_to_spirv(save(tmp_path / name, text), None)


def test_a_cached_kernel_does_not_import_xdsl(tmp_path, cache):
    path = save(tmp_path, SCALE)
    compile_to_spirv(path, None)
    script = "import sys, vkrun; vkrun.reflect(sys.argv[1]); print('xdsl' in sys.modules)"
    assert support.python(script, path).stdout == "False\n"


def test_a_cached_function_runs_with_no_compiler_in_reach(tmp_path, cache, on_each_device):
    """Overlapping arguments take the fallback steps, which must have been compiled ahead."""
    text = """
        func.func @f(%a: memref<8xf32>, %b: memref<8xf32>, %c: memref<8xf32>) {
          linalg.add ins(%a, %a : memref<8xf32>, memref<8xf32>) outs(%b : memref<8xf32>)
          linalg.mul ins(%a, %b : memref<8xf32>, memref<8xf32>) outs(%c : memref<8xf32>)
          return
        }"""
    script = """
import sys, numpy, vkrun
if sys.argv[2] == "bare":
    sys.modules["xdsl"] = None
a, c = numpy.full(8, 3, "f4"), numpy.zeros(8, "f4")
vkrun.load(sys.argv[1])(a, a if sys.argv[2] == "bare" else a.copy(), c)
print(c[7])"""
    path = save(tmp_path, text)
    assert support.python(script, path, "whole").stdout == "18.0\n"
    bare = support.python(script, path, "bare", env={"PATH": "", "VKRUN_MLIR_OPT": None})
    assert bare.stdout == "36.0\n", bare.stderr


def test_the_cache_survives_concurrent_writers_and_damage(tmp_path, cache, started):
    path = save(tmp_path, SCALE)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        first, *others = pool.map(lambda _: compile_to_spirv(path, None), range(3))
    assert others == [first, first]
    [entry] = (cache / "mlir").iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(whole[:-9])
    assert compile_to_spirv(path, None) == first
    assert entry.read_bytes() == whole


def test_any_line_ends_and_no_usable_cache(tmp_path, monkeypatch):
    expected = compile_to_spirv(save(tmp_path, SCALE), None)
    path = tmp_path / "déjà vu" / "kernel.mlir"
    path.parent.mkdir()
    path.write_bytes(SCALE.replace("\n", "\r\n").encode("utf-8-sig"))
    monkeypatch.setenv("VKRUN_CACHE_DIR", str(path / "not a folder"))
    assert compile_to_spirv(path, None) == expected


def test_ops_keep_their_source_lines(tmp_path):
    module = parse(*compile_to_spirv(save(tmp_path, SCALE), None))
    assert [each.string for each in module.find(Op.String)] == ["kernel.mlir"]
    line, lines = None, {}
    for each in module.instructions:
        line = each.line if each.opcode == Op.Line else line
        lines[each.opcode] = line  # That of the last instruction of each kind.
    assert [lines[opcode] for opcode in (Op.Load, Op.FMul, Op.Store)] == [4, 5, 6]


def test_the_signature_gives_the_command_line_its_types_and_sizes(driver, tmp_path):
    path = save(tmp_path, SCALE)
    result = support.vkrun(path, "--args", "_", "_", "3", "1,2,3,4", "--grid", "1")
    assert (result.returncode, result.stdout) == (0, "1:4xf32=3,6,9,12\n")
    result = support.vkrun(path, "--args", "_", "_", "3", "5xf32", "--grid", "1")
    support.assert_fails(result, 2, "5xf32", "4xf32")


def test_compile_writes_a_module_that_runs_on_its_own(device, tmp_path):
    output, x, out = tmp_path / "scale.spv", np.arange(4, dtype="f4"), np.zeros(4, "f4")
    assert cli.main(["compile", str(save(tmp_path, SCALE)), "-o", str(output)]) == 0
    vkrun.load(output, device=device)(np.zeros(2, "i4"), out, x, grid=1, push={"factor": 3})
    assert out.tolist() == [0, 3, 6, 9]


def test_compile_numbers_several_modules_and_keeps_each_stage(tmp_path, capfd):
    text = """
    func.func @f(%a: memref<9xf32>, %b: memref<7xf32>, %x: f32) {
      linalg.fill ins(%x : f32) outs(%a : memref<9xf32>)
      linalg.fill ins(%x : f32) outs(%b : memref<7xf32>)
      return
    }"""
    stages, command = tmp_path / "stages", ["compile", str(save(tmp_path, text)), "-o"]
    assert cli.main([*command, str(tmp_path / "f.spv"), "--dump-ir", str(stages)]) == 0
    assert "f.1.spv" in capfd.readouterr().err
    [kept] = stages.glob("*-kernel1.spv")
    assert kept.read_bytes() == (tmp_path / "f.1.spv").read_bytes()
    assert cli.main([*command, command[1]]) == 2
    assert (tmp_path / "kernel.mlir").read_text() == text


def test_no_program_outlives_a_compilation_that_fails(tmp_path):
    script = """if True:
        import os, sys, pytest, vkrun
        from vkrun.api.compilation import compile_mlir
        pytest.raises(vkrun.InputError, compile_mlir, sys.argv[1], None)
        pytest.raises(ChildProcessError, os.waitpid, -1, os.WNOHANG)
    """
    result = support.python(script, save(tmp_path, "func.func @f() { linalg.nothing }"))
    assert result.returncode == 0, result.stderr
