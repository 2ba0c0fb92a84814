"""The reference runs the same IR on the CPU. The other tests of this folder use it too."""

import numpy as np
import pytest

import vkrun
from tests import support
from tests.compilers.mlir.helpers import i32, kernel, save
from tests.compilers.mlir.random_programs.numpy_programs import Program

pytestmark = pytest.mark.usefixtures("mlir_tools")

PREFIX_SUMS = """
    !shared = memref<8xi32, #gpu.address_space<workgroup>>
    gpu.module @m {
      gpu.func @prefix_sums(%x: memref<?xi32>, %out: memref<?xi32>) workgroup(%sums: !shared) kernel
          attributes {known_block_size = array<i32: 8, 1, 1>} {
        %c0 = arith.constant 0 : index
        %c1 = arith.constant 1 : index
        %c3 = arith.constant 3 : index
        %zero = arith.constant 0 : i32
        %thread = gpu.thread_id x
        %id = gpu.global_id x
        %own = memref.load %x[%id] : memref<?xi32>
        %total = scf.for %level = %c0 to %c3 step %c1 iter_args(%sum = %own) -> i32 {
          memref.store %sum, %sums[%thread] : !shared
          gpu.barrier
          %distance = arith.shli %c1, %level : index
          %reaches = arith.cmpi uge, %thread, %distance : index
          %earlier = scf.if %reaches -> i32 {
            %partner = arith.subi %thread, %distance : index
            %found = memref.load %sums[%partner] : !shared
            scf.yield %found : i32
          } else {
            scf.yield %zero : i32
          }
          gpu.barrier
          %next = arith.addi %sum, %earlier : i32
          scf.yield %next : i32
        }
        memref.store %total, %out[%id] : memref<?xi32>
        gpu.return
      }
    }"""

LAYER = """
    func.func @layer(%x: tensor<?x3xf32>, %w: tensor<3x2xf32>) -> tensor<?x2xf32> {
      %c0 = arith.constant 0 : index
      %zero = arith.constant 0.0 : f32
      %rows = tensor.dim %x, %c0 : tensor<?x3xf32>
      %empty = tensor.empty(%rows) : tensor<?x2xf32>
      %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<?x2xf32>) -> tensor<?x2xf32>
      %product = linalg.matmul ins(%x, %w : tensor<?x3xf32>, tensor<3x2xf32>)
          outs(%zeros : tensor<?x2xf32>) -> tensor<?x2xf32>
      %r = linalg.max ins(%product, %zeros : tensor<?x2xf32>, tensor<?x2xf32>)
          outs(%empty : tensor<?x2xf32>) -> tensor<?x2xf32>
      return %r : tensor<?x2xf32>
    }"""


@pytest.fixture(autouse=True)
def c_compiler():
    support.tool("cc")


def test_a_kernel_with_barriers_and_workgroup_memory(tmp_path):
    """Each workgroup has its own memory, and its invocations meet at a barrier inside a loop."""
    x, out = np.arange(24, dtype=np.int32) ** 2, np.zeros(24, np.int32)
    vkrun.reference(save(tmp_path, PREFIX_SUMS))(x, out, grid=3)
    assert out.tolist() == x.reshape(3, 8).cumsum(axis=1).ravel().tolist()


def test_a_linalg_function_on_tensors(tmp_path):
    """The result is a trailing argument, and the arrays give the dynamic sizes."""
    x, w = (
        np.arange(-6, 9, dtype=np.float32).reshape(5, 3),
        np.array([[1, -1], [2, 0], [3, -2]], np.float32),
    )
    out = np.full((5, 2), 77, np.float32)
    vkrun.reference(save(tmp_path, LAYER))(x, w, out)
    assert out.tolist() == np.maximum(x @ w, 0).tolist()


def test_it_is_right_where_canonicalize_is_wrong(tmp_path):
    """The function that `entry=` names keeps its cast through i8, which MLIR 22's canonicalize
    drops.
    """
    path = save(
        tmp_path,
        """
        func.func @low_byte(%n: index, %out: memref<1xindex>) {
          %c0 = arith.constant 0 : index
          %byte = arith.index_cast %n : index to i8
          %wide = arith.index_cast %byte : i8 to index
          memref.store %wide, %out[%c0] : memref<1xindex>
          return
        }
        func.func @whole(%n: index, %out: memref<1xindex>) {
          %c0 = arith.constant 0 : index
          memref.store %n, %out[%c0] : memref<1xindex>
          return
        }""",
    )
    out = np.zeros(1, np.int32)
    vkrun.reference(path, entry="whole")(1000, out)
    assert out[0] == 1000
    vkrun.reference(path, entry="low_byte")(1000, out)
    assert out[0] == -24


def test_it_needs_no_driver(tmp_path):
    script = """import sys, numpy, vkrun
out = numpy.zeros(16, "i4")
vkrun.reference(sys.argv[1])(numpy.ones(16, "i4"), out, threads=16)
print(*out)"""
    result = support.python(script, save(tmp_path, PREFIX_SUMS), env={"VK_ICD_FILENAMES": "none"})
    assert result.stdout.split() == list("1234567812345678"), result.stderr


@pytest.mark.parametrize(("seed", "element"), [*enumerate(["f32", "i8", "bf16", "i64"])])
def test_random_vector_programs_match_numpy(tmp_path, seed, element):
    program = Program(seed, element, steps=21)
    program.check(vkrun.reference(save(tmp_path, program.text())))


@pytest.mark.parametrize(("size", "sums"), [(2, [1, 1, 5, 5]), (None, [6] * 4)])
def test_the_size_of_a_subgroup_can_be_chosen(tmp_path, size, sums):
    body = """%i = gpu.thread_id x
        %own = memref.load %x[%i] : memref<4xi32>
        %sum = gpu.subgroup_reduce add %own : (i32) -> i32
        memref.store %sum, %x[%i] : memref<4xi32>"""
    path = save(tmp_path, kernel("%x: memref<4xi32>", body, "4, 1, 1"))
    vkrun.reference(path, subgroup_size=size)(x := i32(0, 1, 2, 3), grid=1)
    assert x.tolist() == sums


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("memref.store %n, %x[%n] : memref<4xindex>", "no defined result: out-of-bounds access"),
        (
            "%z = arith.cmpi eq, %i, %c0 : index\nscf.if %z { gpu.barrier }",
            "only a part of a workgroup",
        ),
        (
            "%y = arith.muli %n, %n : index\nmemref.store %y, %x[%i] : memref<4xindex>",
            "stores the index 10,000,000,000",
        ),
        ("nvvm.barrier0", "cannot lower nvvm.barrier0: the reference has no definition"),
    ],
)
def test_what_has_no_defined_result_is_an_error_and_changes_nothing(tmp_path, body, message):
    start = "%i = gpu.thread_id x\n%c0 = arith.constant 0 : index\n"
    start += "memref.store %n, %x[%i] : memref<4xindex>\n"
    path = save(tmp_path, kernel("%x: memref<4xindex>, %n: index", start + body, "4, 1, 1"))
    x = i32(1, 2, 3, 4)
    with pytest.raises(vkrun.InputError, match=message):
        vkrun.reference(path)(x, 100_000, grid=1)
    assert x.tolist() == [1, 2, 3, 4]


def test_a_second_load_starts_no_compiler(tmp_path, monkeypatch):
    vkrun.reference(path := save(tmp_path, LAYER))
    monkeypatch.setattr("vkrun.base.external.run", None)
    assert vkrun.reference(path).name == "layer"


def test_diff_needs_only_one_device(device_name, tmp_path):
    diff = "diff", save(tmp_path, PREFIX_SUMS), "--reference", "--device", device_name
    result = support.vkrun(*diff, "--args", "16xi32=random", "16xi32", "--grid", 2)
    assert result.returncode == 0 and "against the reference" in result.stdout


def test_diff_takes_a_case_file_and_draws_the_errors(driver, tmp_path):
    support.need_module("matplotlib")
    save(tmp_path, LAYER)
    case, plot = tmp_path / "layer.vkrun.toml", tmp_path / "errors.png"
    case.write_text(
        'version = 1\nkernel = "kernel.mlir"\nfast_math = true\nexpect = ["result:3"]\n'
        'args = ["4x3xf32=1", "3x2xf32=1", "4x2xf32"]'
    )
    assert support.vkrun("diff", case, "--reference", "--plot", plot).returncode == 0
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_diff_reports_what_is_past_the_tolerance(driver, tmp_path):
    """A driver's sine is near the CPU's and not equal to it."""
    text = """
        func.func @sine(%x: tensor<1024xf32>) -> tensor<1024xf32> {
          %r = math.sin %x : tensor<1024xf32>
          return %r : tensor<1024xf32>
        }"""
    diff = "diff", save(tmp_path, text), "--reference", "--args", "=random", "_"
    assert support.vkrun(*diff, "--atol", "1e-3").returncode == 0
    exact = support.vkrun(*diff, "--rtol", 0)
    assert exact.returncode == 1 and "result" in exact.stdout


def test_only_mlir_has_a_reference(driver):
    result = support.vkrun("diff", support.ADD, "--reference", "--args", 1, 2, 0)
    support.assert_fails(result, 2, "only .mlir files")
