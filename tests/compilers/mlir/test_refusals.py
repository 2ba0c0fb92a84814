"""What cannot be lowered is refused with the op and its line. None of this needs a device."""

import sys

import pytest

import vkrun
from tests.compilers.mlir.helpers import compile_to_spirv, kernel, save

ARGUMENTS = "%a: memref<8xf32>, %b: memref<8xf32>, %x: f64, %n: index, %c: i1"
CONTRACT = (
    "%v = arith.constant dense<1.0> : vector<64x64xf32>\n%r = vector.contract {indexing_maps = "
    "[affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (k, n)>, "
    "affine_map<(m, n, k) -> (m, n)>], "
    'iterator_types = ["parallel", "parallel", "reduction"]} %v, %v, %v '
    ": vector<64x64xf32>, vector<64x64xf32> into vector<64x64xf32>"
)


def compile_text(folder, text, **options):
    return compile_to_spirv(save(folder, text), None, **options)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("\nnvvm.barrier0", "4: cannot lower nvvm.barrier0"),
        ('nvvm.barrier0 loc("other.py":9:1 to 9:7)', "3: cannot lower nvvm.barrier0"),
        ("\n\n%r = arith.addf %x, %nothing : f64", "5:.*undeclared SSA value"),
        ("%r = arith.truncf %x upward : f64 to f32", "3: cannot lower arith.truncf: .*rounding"),
        ("%r = arith.constant 1.0 : f80", "3: cannot lower arith.constant: the type f80"),
        ("%r = arith.select %c, %a, %b : memref<8xf32>", "3: .*arith.select: a memref cannot"),
        ("%r = memref.alloca(%n) : memref<?xf32>", "3: .*memref.alloca: .*static size"),
        ("%r = arith.constant dense<1> : tensor<2xi32>", "3: .*cannot hold a tensor"),
        ("%r = arith.constant dense<1> : vector<[4]xi32>", "3: .*scalable"),
        ("%r = arith.constant dense<1> : vector<99999x99999xi32>", "3: .*the limit is 65,536"),
        (CONTRACT, "4: cannot lower vector.contract: it unrolls to 262,144 elements"),
    ],
)
def test_a_refusal_names_the_op_and_its_line(tmp_path, body, message):
    with pytest.raises(vkrun.InputError, match=f"^{tmp_path}/kernel.mlir:{message}"):
        compile_text(tmp_path, kernel(ARGUMENTS, body))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("module {}", "has no gpu.func kernel and no func.func"),
        ("gpu.module @m { gpu.func @k() kernel { gpu.return } }", "1: .*needs a workgroup size"),
        (
            "!t = tensor<?xindex>\nfunc.func @f(%a: !t) -> !t {\n"
            "%r = shape.shape_of %a : !t -> !t\nreturn %r : !t }",
            "3: cannot lower shape.shape_of: convert its dialect to linalg first",
        ),
        (kernel("%a: memref<*xf32>", ""), "2: .*%a cannot have the type"),
        (kernel("%a: memref<4xf4E2M1FN>", ""), "2: .*%a cannot have the type"),
        (
            "func.func @f(%a: memref<1xindex>, %i: index) {\n"
            "%n = memref.load %a[%i] : memref<1xindex>\n"
            "%t = memref.alloc(%n) : memref<?xindex>\n"
            "linalg.fill ins(%i : index) outs(%t : memref<?xindex>)\n"
            "%x = memref.load %t[%n] : memref<?xindex>\n"
            "memref.store %x, %a[%i] : memref<1xindex>\nreturn }",
            "3: cannot lower memref.alloc: its sizes",
        ),
    ],
)
def test_a_file_that_cannot_be_run(tmp_path, text, message):
    with pytest.raises(vkrun.InputError, match=message):
        compile_text(tmp_path, text)


def test_an_entry_point_must_be_chosen_among_several(tmp_path):
    text = kernel("", "") + kernel("", "").replace("@m", "@n").replace("@k", "@other")
    with pytest.raises(vkrun.InputError, match='entry points "k", "other": choose one'):
        compile_text(tmp_path, text)
    with pytest.raises(vkrun.InputError, match='no entry point "third"; it has "k", "other"'):
        compile_text(tmp_path, text, entry="third")
    [code] = compile_text(tmp_path, text, entry="other")
    assert [each.name for each in vkrun.reflect(code).entry_points] == ["other"]


def test_missing_tools_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("VKRUN_CACHE_DIR", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "vkrun.compilers.mlir.source", raising=False)
        patch.setitem(sys.modules, "xdsl.ir", None)
        with pytest.raises(vkrun.UnsupportedError, match=r"pip install 'xdsl"):
            compile_text(tmp_path, kernel("", ""))
    monkeypatch.setenv("VKRUN_MLIR_OPT", str(tmp_path / "absent"))
    with pytest.raises(vkrun.UnsupportedError, match="VKRUN_MLIR_OPT"):
        compile_text(tmp_path, kernel("", ""))
    monkeypatch.delenv("VKRUN_MLIR_OPT")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(vkrun.UnsupportedError, match="mlir-22-tools"):
        compile_text(tmp_path, kernel("", ""))


def test_a_module_that_spirv_val_rejects_is_never_returned(tmp_path, monkeypatch):
    validator = tmp_path / "spirv-val"
    validator.write_text("#!/bin/sh\necho 'error: line 1: planted' >&2\nexit 1\n")
    validator.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("VKRUN_CACHE_DIR", str(tmp_path))
    with pytest.raises(vkrun.InputError, match=r"spirv-val rejects .*planted"):
        compile_text(tmp_path, kernel("", ""))
