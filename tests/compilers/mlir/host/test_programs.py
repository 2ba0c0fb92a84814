"""Programs with `@main`, under mlir-runner."""

import pytest

import vkrun
from tests import support
from tests.compilers.mlir.helpers import compile_to_spirv, save

PROGRAM = """
!array = memref<2x5xf32>
!block = vector<2x5xf32>
module attributes {gpu.container_module} {
  gpu.module @kernels {
    gpu.func @add(%x: !array, %step: index) kernel {
      %c0 = arith.constant 0 : index
      %integer = arith.index_cast %step : index to i32
      %float = arith.sitofp %integer : i32 to f32
      %steps = vector.broadcast %float : f32 to !block
      %old = vector.load %x[%c0, %c0] : !array, !block
      %new = arith.addf %old, %steps : !block
      vector.store %new, %x[%c0, %c0] : !array, !block
      gpu.return
    }
  }
  func.func private @printMemrefF32(memref<*xf32>)
  func.func private @fillResource2DFloat(memref<?x?xf32>, f32)
  func.func @main() {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c5 = arith.constant 5 : index
    %half = arith.constant 0.5 : f32
    %host = memref.alloc() : !array
    %dynamic = memref.cast %host : !array to memref<?x?xf32>
    func.call @fillResource2DFloat(%dynamic, %half) : (memref<?x?xf32>, f32) -> ()
    linalg.add ins(%host, %host : !array, !array) outs(%host : !array)
    %x = gpu.alloc() : !array
    gpu.memset %x, %half : !array, f32
    gpu.memcpy %x, %host : !array, !array
    scf.for %step = %c0 to %c5 step %c1 {
      gpu.launch_func @kernels::@add blocks in (%c1, %c1, %c1) threads in (%c1, %c1, %c1)
        args(%x : !array, %step : index)
    }
    gpu.launch blocks(%i, %j, %k) in (%gx = %c1, %gy = %c1, %gz = %c1)
               threads(%t, %u, %v) in (%sx = %c5, %sy = %c1, %sz = %c1) {
      memref.store %half, %x[%c1, %t] : !array
      gpu.terminator
    }
    gpu.memcpy %host, %x : !array, !array
    gpu.dealloc %x : !array
    %result = vector.transfer_read %host[%c0, %c0], %half : !array, !block
    vector.print %result : !block
    %unranked = memref.cast %host : !array to memref<*xf32>
    func.call @printMemrefF32(%unranked) : (memref<*xf32>) -> ()
    return
  }
}
"""


def test_host_loops_scalars_and_synchronous_device_memory(device, tmp_path):
    result = support.vkrun(save(tmp_path, PROGRAM), "--device", device.name)
    assert (result.returncode, result.stderr) == (0, "")
    assert "( ( 11, 11, 11, 11, 11 ), ( 0.5, 0.5, 0.5, 0.5, 0.5 ) )" in result.stdout.splitlines()
    assert "sizes = [2, 5]" in result.stdout
    with pytest.raises(vkrun.InputError, match="is a host program"):
        vkrun.load(tmp_path / "kernel.mlir", device=device)


def test_a_signal_is_status_4(driver, tmp_path):
    text = (
        "func.func private @abort()\nfunc.func @main() {\nfunc.call @abort() : () -> ()\nreturn\n}"
    )
    result = support.vkrun(save(tmp_path, text))
    support.assert_fails(result, 4, "the program ended with the signal SIGABRT")


def test_a_launch_must_agree_with_the_declared_workgroup_size(tmp_path):
    abi = "spirv.entry_point_abi = #spirv.entry_point_abi<workgroup_size = [8, 1, 1]>"
    text = PROGRAM.replace("kernel {", f"kernel attributes {{{abi}}} {{")
    with pytest.raises(vkrun.InputError, match=r"size \[1, 1, 1\], and its kernel declares \[8,"):
        compile_to_spirv(save(tmp_path, text), None)


def test_a_failed_assertion_keeps_its_message_and_the_output(driver, tmp_path):
    checks = """%zero = arith.constant 0.0 : f32
    %first = memref.load %host[%c0, %c0] : !array
    %above = arith.cmpf ogt, %first, %zero : f32
    %below = arith.cmpf olt, %first, %zero : f32
    cf.assert %above, "holds"
    cf.assert %below, "100% négatif"
    return
  }"""
    text = PROGRAM.replace("return\n  }", checks)
    line = text[: text.index("100%")].count("\n") + 1
    result = support.vkrun(save(tmp_path, text))
    assert result.stderr == f"vkrun: line {line}: assertion failed: 100% négatif\n"
    assert result.returncode == 1 and "sizes = [2, 5]" in result.stdout


def test_an_undefined_function_is_an_input_error(driver, tmp_path):
    result = support.vkrun(save(tmp_path, PROGRAM.replace("printMemrefF32", "printNothing")))
    support.assert_fails(result, 2, "@printNothing, which neither it nor a library defines")
    assert len(result.stderr.splitlines()) == 1


def test_a_running_program_has_no_file_to_leave_behind(driver, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setenv("JITDUMPDIR", str(tmp_path))  # For what LLVM itself writes, for perf.
    text = f"""llvm.mlir.global private constant @folder("{scratch}\\00")
    llvm.func @rmdir(!llvm.ptr) -> i32
    func.func @main() -> i32 {{
      %folder = llvm.mlir.addressof @folder : !llvm.ptr
      %status = llvm.call @rmdir(%folder) : (!llvm.ptr) -> i32
      return %status : i32
    }}"""
    assert support.vkrun(save(tmp_path, text)).stdout == "0\n"  # Only an empty folder is removed.
