"""Views of bytes, branches, reductions of parallel loops, complex numbers, and packing."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import vkrun
from tests import support
from tests.compilers.mlir import helpers
from tests.compilers.mlir.helpers import (
    DTYPES,
    i32,
    indices,
    kernel,
    launch,
    need_type,
    random,
    save,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("element", ["i16", "f16", "f32", "f64"])
def test_a_view_reads_and_writes_the_bytes(load, device, element):
    need_type(device, element)
    view = f"memref<2x?x{element}>"
    text = f"""func.func @f(%bytes: memref<?xi8>, %shift: index, %n: index, %out: {view}) {{
        %view = memref.view %bytes[%shift][%n] : memref<?xi8> to {view}
        memref.copy %view, %out : {view} to {view}
        linalg.add ins(%out, %out : {view}, {view}) outs(%view : {view})
        return
      }}"""
    values = np.arange(1, 11).astype(DTYPES[element])
    out = np.zeros((2, 3), values.dtype)
    load(text)(values.view("i1"), values.itemsize, 3, out)
    assert out.tolist() == [[2, 3, 4], [5, 6, 7]]
    assert values.tolist() == [1, 4, 6, 8, 10, 12, 14, 8, 9, 10]


def test_a_view_that_is_not_aligned_fails(device, tmp_path):
    body = """%view = memref.view %bytes[%shift][] : memref<16xi8> to memref<i32>
        %x = memref.load %view[] : memref<i32>"""
    text = kernel("%bytes: memref<16xi8>, %shift: index", body)
    with pytest.raises(vkrun.CheckError, match="must start at a multiple of 4 bytes"):
        helpers.load(tmp_path, text, device)(np.zeros(16, "i1"), 2, grid=1)


def test_dynamic_workgroup_memory_of_a_size_that_changes(load):
    shared = "#gpu.address_space<workgroup>"
    body = f"""
        %raw = gpu.dynamic_shared_memory : memref<?xi8, {shared}>
        %words = memref.view %raw[%c0][%threads] : memref<?xi8, {shared}> to memref<?xi32, {shared}>
        %own = memref.load %x[%i] : memref<?xi32>
        memref.store %own, %words[%i] : memref<?xi32, {shared}>
        gpu.barrier
        %size = memref.dim %raw, %c0 : memref<?xi8, {shared}>
        %from = affine.apply affine_map<(i)[size] -> (size - 1 - i)>(%i)[%size]
        %byte = memref.load %raw[%from] : memref<?xi8, {shared}>
        %wide = arith.extui %byte : i8 to i32
        memref.store %wide, %x[%i] : memref<?xi32>"""
    mirror = load(f"""func.func @f(%x: memref<?xi32>, %bytes: i32) {{ {indices(0, 1)}
        %n = memref.dim %x, %c0 : memref<?xi32>
        {launch(body, threads="%n", more="dynamic_shared_memory_size %bytes")}
        return
      }}""")
    for count in 3, 70:
        x = np.random.default_rng(0).integers(0, 2**31, count, "i4")
        expected = x.view("u1")[::-1][:count].tolist()
        mirror(x, 4 * count)
        assert x.tolist() == expected
    with pytest.raises(vkrun.InputError, match="2,000 invocations; the limit is 1,024"):
        mirror(np.zeros(2000, "i4"), 8000)


def test_branches_with_a_loop_and_an_early_return(load):
    body = """%one = arith.constant 1 : i32
        %i = gpu.thread_id x
        %start = memref.load %x[%i] : memref<4xi32>
        %skip = arith.cmpi slt, %start, %one : i32
        cf.cond_br %skip, ^out, ^loop(%start, %one : i32, i32)
      ^out:
        gpu.return
      ^loop(%n: i32, %so_far: i32):
        %product = arith.muli %so_far, %n : i32
        %less = arith.subi %n, %one : i32
        %more = arith.cmpi sgt, %n, %one : i32
        cf.cond_br %more, ^loop(%less, %product : i32, i32), ^done
      ^done:
        memref.store %product, %x[%i] : memref<4xi32>"""
    load(kernel("%x: memref<4xi32>", body, "4, 1, 1"))(x := i32(5, -2, 1, 3), grid=1)
    assert x.tolist() == [120, -2, 1, 6]


def test_a_copy_in_a_loop_of_branches(load):
    slot = "memref<4xi32, strided<[1], offset: ?>>"
    repeat = load(f"""func.func @f(%row: memref<4xi32>, %count: index, %table: memref<5x4xi32>) {{
        {indices(0, 1)}
        cf.br ^head(%c0 : index)
      ^head(%n: index):
        %more = arith.cmpi slt, %n, %count : index
        cf.cond_br %more, ^body, ^done
      ^body:
        %slot = memref.subview %table[%n, 0] [1, 4] [1, 1] : memref<5x4xi32> to {slot}
        memref.copy %row, %slot : memref<4xi32> to {slot}
        %next = arith.addi %n, %c1 : index
        cf.br ^head(%next : index)
      ^done:
        return
      }}""")
    repeat(row := i32(7, 1, 8, 2), 3, table := np.zeros((5, 4), "i4"))
    assert_array_equal(table, np.outer(np.arange(5) < 3, row))


@pytest.mark.parametrize("is_in_a_kernel", [False, True])
def test_a_parallel_loop_with_two_reductions(load, is_in_a_kernel):
    body = f"""{indices(0, 2)}
        %ten = arith.constant 10 : i32
        %rows = memref.dim %x, %c0 : memref<?x2xi32>
        %sum, %most = scf.parallel (%r, %c) = (%c1, %c0) to (%rows, %c2) step (%c2, %c1)
            init (%ten, %ten) -> (i32, i32) {{
          %term = memref.load %x[%r, %c] : memref<?x2xi32>
          scf.reduce(%term, %term : i32, i32) {{
          ^bb0(%a: i32, %b: i32):
            %both = arith.addi %a, %b : i32
            scf.reduce.return %both : i32
          }}, {{
          ^bb0(%a: i32, %b: i32):
            %both = arith.maxsi %a, %b : i32
            scf.reduce.return %both : i32
          }}
        }}
        memref.store %sum, %out[%c0] : memref<2xi32>
        memref.store %most, %out[%c1] : memref<2xi32>"""
    body = launch(body) if is_in_a_kernel else body
    reduce = load(
        f"func.func @f(%x: memref<?x2xi32>, %out: memref<2xi32>) {{ {indices(1)}\n{body}\nreturn }}"
    )
    for rows in 0, 1001:
        reduce(x := np.arange(2 * rows, dtype="i4").reshape(-1, 2), out := i32(0, 0))
        assert out.tolist() == [10 + x[1::2].sum(), x[1::2].max(initial=10)]


COMPLEX = """
    !matrix = tensor<3x3xcomplex<f32>>
    func.func @f(%a: !matrix, %by: complex<f32>, %c: !matrix) -> (!matrix, tensor<3x3xf32>) {
      %b = arith.constant dense<(0.5, -2.0)> : !matrix
      %sum = linalg.matmul ins(%a, %b : !matrix, !matrix) outs(%c : !matrix) -> !matrix
      %empty = tensor.empty() : tensor<3x3xf32>
      %sizes = linalg.map ins(%sum : !matrix) outs(%empty : tensor<3x3xf32>)
          (%z: complex<f32>, %old: f32) {
        %i = complex.constant [0.0 : f32, 1.0 : f32] : complex<f32>
        %quotient = complex.div %z, %by : complex<f32>
        %power = complex.exp %quotient : complex<f32>
        %moved = complex.add %power, %i : complex<f32>
        %size = complex.abs %moved : complex<f32>
        linalg.yield %size : f32
      }
      return %sum, %sizes : !matrix, tensor<3x3xf32>
    }"""


def test_complex_numbers(device, tmp_path):
    support.tool("cc")
    path, a = save(tmp_path, COMPLEX), random(3, 6).view("c8")
    total = a @ np.full((3, 3), 0.5 - 2j) + 1j
    for function in vkrun.load(path, device=device), vkrun.reference(path):
        function(a, 3 + 4j, c := np.full((3, 3), 1j, "c8"), sizes := np.zeros((3, 3), "f4"))
        assert_allclose(c, total, atol=1e-5)
        assert_allclose(sizes, abs(np.exp(total / (3 + 4j)) + 1j), atol=2e-3)


def test_packing_with_a_tile_that_is_an_argument(load):
    plain, packed = "tensor<?x6xf32>", "tensor<3x?x?x2xf32>"
    how = "outer_dims_perm = [1, 0] inner_dims_pos = [0, 1] inner_tiles = [%tile, 2]"
    there_and_back = load(f"""
      func.func @f(%x: {plain}, %tile: index, %y: {packed}, %z: {plain}) -> ({packed}, {plain}) {{
        %pad = arith.constant -1.0 : f32
        %tiles = linalg.pack %x padding_value(%pad : f32) {how} into %y : {plain} -> {packed}
        %back = linalg.unpack %tiles {how} into %z : {packed} -> {plain}
        return %tiles, %back : {packed}, {plain}
      }}""")
    x, y = random(10, 6), np.zeros((3, 3, 4, 2), "f4")
    there_and_back(x, 4, y, z := np.zeros_like(x))
    padded = np.pad(x, ((0, 2), (0, 0)), constant_values=-1)
    assert_array_equal(y, padded.reshape(3, 4, 3, 2).transpose(2, 0, 1, 3))
    assert_array_equal(z, x)
    with pytest.raises(vkrun.InputError, match="line 4: dimension 1 of the packed tensor"):
        there_and_back(x, 5, y, z)


def test_a_view_past_its_memory_is_refused(device, tmp_path):
    body = f"{indices(8)}\n%view = memref.view %bytes[%c8][] : memref<16xi8> to memref<3xi32>"
    with pytest.raises(vkrun.InputError, match="it ends at byte 20, and its memory at 16"):
        helpers.load(tmp_path, kernel("%bytes: memref<16xi8>", body), device)


def test_a_switch_with_a_negative_case(load):
    body = """%i = gpu.thread_id x
        %own = memref.load %x[%i] : memref<3xi32>
        %five = arith.constant 5 : i32
        %six = arith.constant 6 : i32
        cf.switch %own : i32, [
          default: ^end(%own : i32), -1: ^end(%five : i32), 2: ^end(%six : i32)]
      ^end(%new: i32):
        memref.store %new, %x[%i] : memref<3xi32>"""
    load(kernel("%x: memref<3xi32>", body, "3, 1, 1"))(x := i32(-1, 2, -3), grid=1)
    assert x.tolist() == [5, 6, -3]


def test_tensors_are_reshaped_cast_gathered_and_scattered(load):
    move = load("""
      func.func @f(%x: tensor<?x6xf32>, %n: index, %at: tensor<2x1xi32>, %y: tensor<4x3xi32>)
          -> (tensor<4x3xi32>, tensor<2x1x3xi32>) {
        %c3 = arith.constant 3 : index
        %shape = tensor.from_elements %n, %c3 : tensor<2xindex>
        %rows = tensor.reshape %x(%shape) : (tensor<?x6xf32>, tensor<2xindex>) -> tensor<?x3xf32>
        %bits = tensor.bitcast %rows : tensor<?x3xf32> to tensor<?x3xi32>
        %two = tensor.gather %bits[%at] gather_dims([0])
          : (tensor<?x3xi32>, tensor<2x1xi32>) -> tensor<2x1x3xi32>
        %put = tensor.scatter %two into %y[%at] scatter_dims([0]) unique
          : (tensor<2x1x3xi32>, tensor<4x3xi32>, tensor<2x1xi32>) -> tensor<4x3xi32>
        return %put, %two : tensor<4x3xi32>, tensor<2x1x3xi32>
      }""")
    x, at, y, two = random(2, 6), i32([3], [1]), np.ones((4, 3), "i4"), np.zeros((2, 1, 3), "i4")
    move(x, 4, at, y, y, two)
    bits = x.view("i4").reshape(4, 3)
    assert_array_equal(two[:, 0], bits[[3, 1]])
    assert_array_equal(y, np.where(np.arange(4)[:, None] % 2, bits, 1))
    with pytest.raises(vkrun.InputError, match="line 6: a reshape cannot change the number"):
        move(x, 5, at, y, y, two)
