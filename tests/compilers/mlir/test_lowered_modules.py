"""Files whose kernels are SPIR-V already, as MLIR's own passes leave them."""

import numpy as np
import pytest

import vkrun
from tests import support
from tests.compilers.mlir.helpers import i32, indices, save
from vkrun.compilers.mlir.tools import find_mlir_opt

TARGET = (
    "#spirv.target_env<#spirv.vce<v1.0, [Shader], [SPV_KHR_storage_buffer_storage_class]>, "
    "#spirv.resource_limits<>>"
)
ARRAY = "memref<4xi32>"
KERNEL = f"""gpu.module @m {{
    gpu.func @scale(%x: {ARRAY}, %by: memref<1xi32>) kernel attributes {{
        spirv.entry_point_abi = #spirv.entry_point_abi<workgroup_size = [4, 1, 1]>}} {{
      {indices(0)}
      %i = gpu.thread_id x
      %old = memref.load %x[%i] : {ARRAY}
      %factor = memref.load %by[%c0] : memref<1xi32>
      %new = arith.muli %old, %factor : i32
      memref.store %new, %x[%i] : {ARRAY}
      gpu.return
    }}
  }}"""
LAUNCH = f"""{indices(0, 1, 4)}
    gpu.launch_func @m::@scale blocks in (%c1, %c1, %c1) threads in (%c4, %c1, %c1)
      args(%x : {ARRAY}, %by : memref<1xi32>)"""
MAIN = f"""
    memref.global "private" @x : {ARRAY} = dense<[3, 1, 4, 15]>
    memref.global "private" @by : memref<1xi32> = dense<-7>
    func.func @main() {{
      %x = memref.get_global @x : {ARRAY}
      %by = memref.get_global @by : memref<1xi32>
      {LAUNCH}
      %all = vector.load %x[%c0] : {ARRAY}, vector<4xi32>
      vector.print %all : vector<4xi32>
      return
    }}"""
TO_DIALECT = "convert-gpu-to-spirv"
TO_BINARY = (
    "test-convert-to-spirv{convert-gpu-modules=true nest-in-gpu-module=true},"
    "spirv-attach-target{caps=Shader exts=SPV_KHR_storage_buffer_storage_class},"
    "gpu.module(spirv.module(spirv-lower-abi-attrs,spirv-update-vce)),gpu-module-to-binary"
)
TO_LLVM = (
    f"{TO_BINARY},convert-vector-to-scf,convert-scf-to-cf,convert-vector-to-llvm,"
    "gpu-to-llvm{use-bare-pointers-for-kernels=true intersperse-sizes-for-kernels=true},"
    "reconcile-unrealized-casts"
)


def lowered(folder, host, passes):
    attributes = f"gpu.container_module, spirv.target_env = {TARGET}"
    text = f"module attributes {{{attributes}}} {{{KERNEL}{host}}}"
    result = support.run([find_mlir_opt(), f"--pass-pipeline=builtin.module({passes})"], input=text)
    assert result.returncode == 0, result.stderr
    # Only the SPIR-V multiplies now, so a result shows which of the two has run.
    return save(folder, result.stdout.replace("arith.muli", "arith.addi"))


@pytest.mark.parametrize("passes", [TO_DIALECT, TO_BINARY], ids=["dialect", "binary"])
def test_a_kernel_on_its_own_and_in_a_function(device, tmp_path, passes):
    x, path = i32(3, 1, 4, 15), lowered(tmp_path, "", passes)
    vkrun.load(path, device=device)(x, i32(2), grid=1)
    with pytest.raises(vkrun.InputError, match="has SPIR-V in it"):
        vkrun.reference(path)
    with pytest.raises(vkrun.InputError, match='no entry point "other"; it has "scale"'):
        vkrun.load(path, entry="other", device=device)
    function = f"func.func @f(%by: memref<1xi32>, %x: {ARRAY}) {{ {LAUNCH}\nreturn }}"
    vkrun.load(lowered(tmp_path, function, passes), device=device)(i32(-5), x)
    np.testing.assert_array_equal(x, i32(3, 1, 4, 15) * -10)
    narrow = lowered(tmp_path, function.replace("threads in (%c4", "threads in (%c1"), passes)
    with pytest.raises(vkrun.InputError, match="1 invocations along x, and its SPIR-V has 4"):
        vkrun.load(narrow, device=device)(i32(-5), x)


@pytest.mark.parametrize(
    "passes", [TO_DIALECT, TO_BINARY, TO_LLVM], ids=["dialect", "binary", "llvm"]
)
def test_a_host_program(driver, tmp_path, passes):
    result = support.vkrun(lowered(tmp_path, MAIN, passes))
    assert (result.returncode, result.stdout, result.stderr) == (0, "( -21, -7, -28, -105 )\n", "")


def test_a_binary_for_another_kind_of_device_is_refused(driver, tmp_path):
    path = save(tmp_path, 'gpu.binary @m [#gpu.object<#nvvm.target, "PTX">]')
    with pytest.raises(vkrun.InputError, match=r"mlir:1: .*none of its objects is SPIR-V"):
        vkrun.load(path)


def test_spirv_is_not_emulated_and_other_targets_are_refused(device, tmp_path):
    function = f"func.func @f(%by: memref<1xi32>, %x: {ARRAY}) {{ {LAUNCH}\nreturn }}"
    with pytest.raises(vkrun.UnsupportedError, match="no subgroups of 1, and SPIR-V cannot"):
        vkrun.load(lowered(tmp_path, function, TO_DIALECT), device=device, subgroup_size=1)
    with pytest.raises(vkrun.InputError, match="lowered for another target"):
        vkrun.load(lowered(tmp_path, function, "gpu.module(convert-gpu-to-nvvm)"), device=device)


def test_what_mlir_has_packed_takes_narrow_integers(device_name, tmp_path, monkeypatch):
    """Without Int8 and Int16, MLIR's own conversion keeps them in 32-bit words.

    It reads a word plainly while a neighbour updates its other half, which the sanitizer reports.
    """
    monkeypatch.delenv("VKRUN_CHECK", raising=False)
    device = vkrun.Device(device_name)
    kernel = KERNEL.replace("1xi32", "1xi16").replace("xi32", "xi16").replace(": i32", ": i16")
    text = f"module attributes {{gpu.container_module, spirv.target_env = {TARGET}}} {{{kernel}}}"
    passes = f"--pass-pipeline=builtin.module({TO_DIALECT})"
    path = save(tmp_path, support.run([find_mlir_opt(), passes], input=text).stdout)
    assert support.vkrun("compile", path, "-o", tmp_path / "k.spv").returncode == 0
    scale, x = vkrun.load(tmp_path / "k.spv", device=device), np.int16([3, -1, 4, 15])
    assert [each.element for each in scale.parameters] == ["u32", "u32"]
    scale(x, np.int16([2]), grid=1)
    assert x.tolist() == [6, -2, 8, 30]
