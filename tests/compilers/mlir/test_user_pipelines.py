"""The user's own passes, other forms of input, and finding the pass that changes a result."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

import vkrun
from tests import support
from tests.compilers.mlir.helpers import compile_to_spirv, i32, load, save, small_integers
from vkrun.compilers.mlir import user_pipeline
from vkrun.compilers.mlir.tools import find_mlir_opt

pytestmark = pytest.mark.slow

LARGER = """
    func.func @larger(%a: tensor<4xi32>, %b: tensor<4xi32>) -> tensor<4xi32> {
      %larger = tosa.maximum %a, %b : (tensor<4xi32>, tensor<4xi32>) -> tensor<4xi32>
      return %larger : tensor<4xi32>
    }"""
FROM_TOSA = "builtin.module(func.func(tosa-to-linalg))"
ARGUMENTS = "--args", "a:1,9,-3,4", "b:2,8,-5,4", "result:_"
SLIDE = (support.SHADERS / "slide.mlir").read_text()
JAM = "affine-loop-unroll-jam{unroll-jam-factor=2}"


def scheduled(payload, steps):
    return f"""module attributes {{transform.with_named_sequence}} {{ {payload}
      transform.named_sequence @__transform_main(%root: !op {{transform.readonly}}) {{
        {steps}
        transform.yield
      }} }}""".replace("!op", "!transform.any_op")


def test_a_pipeline_runs_first_from_every_front_end(driver, tmp_path):
    path, case = save(tmp_path, LARGER), tmp_path / "larger.vkrun.toml"
    flags = "--pipeline", FROM_TOSA, *ARGUMENTS, "--expect", "result:2,9,-3,4"
    assert support.vkrun(path, *flags, "--save-case", case).returncode == 0
    assert support.vkrun("test", case).returncode == 0
    vkrun.loads(LARGER, pipeline="func.func(tosa-to-linalg)")(
        i32(1, 9, 0, 0), i32(2, 8, 0, 0), out := i32(7, 7, 7, 7)
    )
    assert out.tolist() == [2, 9, 0, 0]
    support.assert_fails(support.vkrun(path, "--pipeline", "no-such", *ARGUMENTS), 2, "no-such")
    support.assert_fails(support.vkrun(support.ADD, "--pipeline", "cse"), 2, "a pipeline")


def test_a_file_that_a_pass_reads_is_never_stale(driver, tmp_path):
    path, library = save(tmp_path, SLIDE), tmp_path / "library.mlir"
    pipeline = (
        f"transform-preload-library{{transform-library-paths={library}}},{user_pipeline.SCHEDULE}"
    )
    results = []
    for name in "cse", "affine-loop-unroll-jam":
        steps = f"""%f = transform.structured.match ops{{["func.func"]}} in %root : (!op) -> !op
            transform.apply_registered_pass "{name}" to %f : (!op) -> !op"""
        library.write_text(scheduled("", steps))
        vkrun.load(path, pipeline=pipeline)(a := np.arange(25, dtype="i4"))
        results.append(a.tolist())
    assert results[0] != results[1]


@pytest.mark.parametrize("rows", [20, 23])
def test_a_schedule_keeps_its_tiles_its_fusion_and_its_mapping(device, tmp_path, rows):
    a, b, c = (f"tensor<{shape}xf32>" for shape in (f"{rows}x9", "9x21", f"{rows}x21"))
    payload = f"""func.func @f(%a: {a}, %b: {b}, %c: {c}) -> {c} {{
        %zero = arith.constant 0.0 : f32
        %empty = tensor.empty() : {c}
        %zeros = linalg.fill ins(%zero : f32) outs(%empty : {c}) -> {c}
        %product = linalg.matmul ins(%a, %b : {a}, {b}) outs(%zeros : {c}) -> {c}
        %negative = linalg.negf ins(%product : {c}) outs(%c : {c}) -> {c}
        return %negative : {c}
      }}"""
    steps = """
        %last = transform.structured.match ops{["linalg.negf"]} in %root : (!op) -> !op
        %others = transform.structured.match ops{["linalg.matmul", "linalg.fill"]} in %root
          : (!op) -> !op
        %tile, %blocks = transform.structured.tile_using_forall %last tile_sizes [10, 7]
          (mapping = [#gpu.block<y>, #gpu.block<x>]) : (!op) -> (!op, !op)
        %fused, %loop = transform.structured.fuse_into_containing_op %others into %blocks
          : (!op, !op) -> (!op, !op)
        %matmul = transform.structured.match ops{["linalg.matmul"]} in %loop : (!op) -> !op
        %part, %threads = transform.structured.tile_using_forall %matmul num_threads [5, 7]
          (mapping = [#gpu.thread<y>, #gpu.thread<x>]) : (!op) -> (!op, !op)"""
    function = load(tmp_path, scheduled(payload, steps), device)
    x, y = small_integers(0, (rows, 9), "f4"), small_integers(1, (9, 21), "f4")
    function(x, y, out := np.ones((rows, 21), "f4"))
    np.testing.assert_array_equal(out, -x @ y)
    [grid] = [[*step.grid] for step in function.runner.executable.steps if hasattr(step, "grid")]
    assert (grid, function.runner.kernels.program(0).entry.local_size) == (
        [3, -(-rows // 10), 1],
        (7, 5, 1),
    )


def diff(path, *flags):
    support.tool("cc")
    result = support.vkrun("diff", path, "--reference", "--device", 0, "--json", *flags)
    return result.returncode, json.loads(result.stdout).get("culprit")


def test_diff_names_the_first_pass_that_changes_the_result(driver, tmp_path):
    flags = save(tmp_path, SLIDE), "--args", "5x5xi32=iota", "--dump-ir", tmp_path, "--pipeline"
    assert diff(*flags, "func.func(cse,affine-loop-unroll{unroll-factor=2})") == (0, None)
    status, culprit = diff(*flags, f"builtin.module(func.func(cse,{JAM},lower-affine),cse)")
    assert (status, culprit["passes"]) == (1, [JAM])
    before, after = (Path(culprit[key]).read_text() for key in ("before", "after"))
    assert "step 2" in after and "step 2" not in before


def test_diff_blames_a_schedule_and_starts_where_the_reference_can(driver, tmp_path):
    steps = """%f = transform.structured.match ops{["func.func"]} in %root : (!op) -> !op
        transform.apply_registered_pass "affine-loop-unroll-jam" to %f : (!op) -> !op"""
    flags = "--args", "5x5xi32=iota", "--dump-ir", tmp_path
    status, culprit = diff(save(tmp_path, scheduled(SLIDE, steps)), *flags)
    assert (status, culprit["passes"]) == (1, ["the transform schedule"])
    assert diff(save(tmp_path, LARGER), "--pipeline", FROM_TOSA, *ARGUMENTS) == (0, None)


def test_diff_says_when_no_pass_is_to_blame(driver, tmp_path):
    text = """func.func @f(%x: tensor<64xf32>) -> tensor<64xf32> {
        %y = math.sin %x : tensor<64xf32>
        return %y : tensor<64xf32>
      }"""
    flags = "--args", "=iota", "_", "--ulp", 0, "--pipeline", "cse"
    status, culprit = diff(save(tmp_path, text), *flags)
    assert (status, culprit["passes"]) == (1, []) and "lowering or the driver" in culprit["report"]


def test_a_pipeline_splits_between_its_passes():
    assert list(user_pipeline.prefixes("a{x='},(' y={1,2}}, m( b, n(c) ),d")) == [
        ("a{x='},(' y={1,2}}", "builtin.module(a{x='},(' y={1,2}})"),
        ("b", "builtin.module(a{x='},(' y={1,2}}, m( b))"),
        ("c", "builtin.module(a{x='},(' y={1,2}}, m( b, n(c)))"),
        ("d", "builtin.module(a{x='},(' y={1,2}}, m( b, n(c) ),d)"),
    ]


def test_bytecode_from_a_file_and_from_a_pipe(driver, tmp_path):
    path, flags = tmp_path / "k.mlirbc", ["--args", "1,9,-3,4", "2,8,-5,4", "_"]
    command = find_mlir_opt(), save(tmp_path, LARGER), f"--pass-pipeline={FROM_TOSA}"
    subprocess.run([*command, "--emit-bytecode", "-o", path], check=True)
    with open(path, "rb") as pipe:
        results = support.vkrun(path, *flags), support.vkrun("-", *flags, stdin=pipe)
    assert [each.stdout for each in results] == ["2:4xi32=2,9,-3,4\n"] * 2
    path.write_bytes(path.read_bytes()[:40])
    support.assert_fails(support.vkrun(path, *flags), 2, "k.mlirbc")


def test_an_old_mlir_opt_is_named_with_both_versions(tmp_path, monkeypatch):
    (old := tmp_path / "mlir-opt").write_text("#!/bin/sh\necho LLVM version 19.1.7\nexit 1\n")
    old.chmod(0o755)
    monkeypatch.setenv("VKRUN_MLIR_OPT", str(old))
    with pytest.raises(vkrun.UnsupportedError, match=r"version 19\.1\.7; vkrun needs MLIR 22"):
        compile_to_spirv(save(tmp_path, LARGER), None)


ADD_TO_B = """
    !t = tensor<4xi32>
    func.func @f(%a: !t, %b: !t) -> (!t, !t) {
      %copy = linalg.copy ins(%a : !t) outs(%b : !t) -> !t
      %sum = arith.addi %a, %a : !t
      return %copy, %sum : !t, !t
    }"""


@pytest.mark.parametrize(
    "pipeline",
    [
        "convert-elementwise-to-linalg,linalg-generalize-named-ops,canonicalize",
        "convert-elementwise-to-linalg,one-shot-bufferize,convert-linalg-to-loops",
    ],
)
def test_results_go_where_they_went_before_the_passes(driver, pipeline):
    a, b, out = i32(1, 2, 3, 4), i32(10, 20, 30, 40), i32(0, 0, 0, 0)
    vkrun.loads(ADD_TO_B, pipeline=pipeline)(a, b, out)
    assert [a.tolist(), b.tolist(), out.tolist()] == [[1, 2, 3, 4]] * 2 + [[2, 4, 6, 8]]


def test_what_stands_between_mapped_loops_happens_once(device, tmp_path, capsys):
    text = """func.func @f(%x: memref<2x4xindex>) {
        scf.forall (%block) in (2) {
          gpu.printf "%d ", %block : index
          scf.forall (%i) in (4) {
            memref.store %i, %x[%block, %i] : memref<2x4xindex>
          } {mapping = [#gpu.thread<x>]}
        } {mapping = [#gpu.block<x>]}
        return
      }"""
    load(tmp_path, text, device)(x := np.zeros((2, 4), "i4"))
    assert (x.tolist(), capsys.readouterr().out) == ([[0, 1, 2, 3]] * 2, "0 1 ")
