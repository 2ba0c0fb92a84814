"""Pads, concatenations and casts give the sizes that they state, or the call fails."""

import numpy as np
import pytest

import vkrun
from tests import support
from tests.compilers.mlir.helpers import i32, save

pytestmark = pytest.mark.slow


def pad(source, low, high, types, filler="%nine"):
    return f"""tensor.pad {source} low[{low}] high[{high}] {{
        ^body(%i: index, %j: index):
          %column = arith.index_cast %j : index to i32
          tensor.yield {filler} : i32
        }} : {types}"""


def padded(x, low, high):
    """Pad generously, and then cut out the window that the amounts give."""
    window = (slice(20 - a, 20 + n + b) for a, n, b in zip(low, x.shape, high, strict=True))
    return np.pad(x, 20, constant_values=9)[*window]


def ramp(*shape):
    return np.arange(100, 100 + np.prod(shape), dtype=np.int32).reshape(shape)


def test_a_pad_may_crop_or_shift(load):
    """The first has the type of its source, so MLIR takes it for no pad at all."""
    pads = load(f"""
        !x = tensor<3x4xi32>
        func.func @f(%x: !x, %by: memref<index>) -> (!x, tensor<2x5xi32>, !x, !x) {{
          %nine = arith.constant 9 : i32
          %c0 = arith.constant 0 : index
          %shifted = {pad("%x", "1, -2", "-1, 2", "!x to !x")}
          %cropped = {pad("%x", "-1, 2", "0, -1", "!x to tensor<2x5xi32>", "%column")}
          %gone = {pad("%x", "0, 6", "0, -6", "!x to !x")}
          %forth = memref.load %by[] : memref<index>
          %back = arith.subi %c0, %forth : index
          %moved = {pad("%x", "0, %forth", "0, %back", "!x to !x")}
          return %shifted, %cropped, %gone, %moved : !x, tensor<2x5xi32>, !x, !x
        }}""")
    x, results = ramp(3, 4), [ramp(3, 4), ramp(2, 5), ramp(3, 4), ramp(3, 4)]
    for by in 1, -3:
        pads(x, np.array(by, np.int32), *results)
        shifted, cropped, gone, moved = results
        assert (shifted == padded(x, (1, -2), (-1, 2))).all()
        assert cropped.tolist() == [[0, 1, 104, 105, 106], [0, 1, 108, 109, 110]]
        assert (gone == 9).all()
        assert (moved == padded(x, (0, by), (0, -by))).all()


def test_the_amounts_of_a_pad_may_be_arguments(load):
    pads = load(f"""
        !x = tensor<?x?xi32>
        func.func @f(%x: !x, %low: index, %high: index) -> !x {{
          %nine = arith.constant 9 : i32
          %padded = {pad("%x", "%low, -1", "%high, 2", "!x to !x")}
          return %padded : !x
        }}""")
    for rows, low, high in (3, 1, 2), (3, -1, 1), (3, 2, -4), (3, -2, -1), (0, 1, 1):
        expected = padded(x := ramp(rows, 3), (low, -1), (high, 2))
        pads(x, low, high, found := np.zeros_like(expected))
        assert (found == expected).all()
    with pytest.raises(vkrun.InputError, match="removes more than all of dimension 0"):
        pads(ramp(3, 3), -2, -2, ramp(0, 4))


def test_any_part_of_a_concatenation_may_be_empty(load):
    join = load("""
        !none = tensor<0xi32>
        !any = tensor<?xi32>
        func.func @f(%x: tensor<2xi32>, %y: !any, %z: !any, %empty: !any)
            -> (tensor<2xi32>, !any) {
          %none = tensor.empty() : !none
          %nothing = tensor.concat dim(0) %none, %none : (!none, !none) -> !none
          %same = tensor.concat dim(0) %none, %x, %nothing, %empty
              : (!none, tensor<2xi32>, !none, !any) -> tensor<2xi32>
          %twice = arith.addi %same, %same : tensor<2xi32>
          %all = tensor.concat dim(0) %y, %x, %z, %none : (!any, tensor<2xi32>, !any, !none) -> !any
          return %twice, %all : tensor<2xi32>, !any
        }""")
    for y, z in ([], [7]), ([7], []), ([], []):
        twice, joined = i32(0, 0), np.zeros(2 + len(y + z), np.int32)
        join(i32(1, 2), i32(*y), i32(*z), i32(), twice, joined)
        assert (twice.tolist(), joined.tolist()) == ([2, 4], [*y, 1, 2, *z])


CLAIMS = f"""
    !any = tensor<?x?xi32>
    !x = tensor<2x2xi32>
    !loose = memref<?x?xi32, strided<[?, 1]>>
    func.func @f(%cast: !any, %flat: tensor<?xi32>, %short: !any, %part: !any,
                 %memory: memref<?x?xi32>, %rows: index, %columns: index) -> !x {{
      %nine = arith.constant 9 : i32
      %a = tensor.cast %cast : !any to !x
      %square = tensor.expand_shape %flat [[0, 1]] output_shape [%rows, 2]
          : tensor<?xi32> into tensor<?x2xi32>
      %b = tensor.extract_slice %square[0, 0] [2, 2] [1, 1] : tensor<?x2xi32> to !x
      %c = {pad("%short", "0, 0", "1, 0", "!any to !x")}
      %d = tensor.concat dim(0) %part, %part : (!any, !any) -> !x
      %known = memref.cast %memory : memref<?x?xi32> to memref<2x?xi32>
      %left = memref.subview %memory[0, 0] [%rows, %columns] [1, 1] : memref<?x?xi32> to !loose
      %line = memref.collapse_shape %left [[0, 1]] : !loose into memref<?xi32, strided<[?]>>
      memref.store %nine, %line[%rows] : memref<?xi32, strided<[?]>>
      %ab = arith.addi %a, %b : !x
      %cd = arith.addi %c, %d : !x
      %sum = arith.addi %ab, %cd : !x
      return %sum : !x
    }}"""


def test_a_size_that_an_op_states_is_checked(device, tmp_path):
    path = save(tmp_path, CLAIMS)
    good = [ramp(2, 2), ramp(4), ramp(1, 2), ramp(1, 2), ramp(2, 2), 2, 2]
    for function in vkrun.load(path, device=device), vkrun.reference(path):
        function(*good, total := ramp(2, 2))
        assert total.tolist() == [[400, 404], [313, 316]]
        for position, bad, message in [
            (0, ramp(2, 3), "a cast says that dimension 1 is 2"),
            (1, ramp(6), "dimension 0 is expanded into do not multiply"),
            (2, ramp(0, 2), "dimension 0 of a tensor.pad is 2 by its type"),
            (3, ramp(2, 2), "dimension 0 of a tensor.concat is 2 by its type"),
            (4, ramp(3, 2), "a cast says that dimension 0 is 2"),
            (4, ramp(2, 3), "dimension 0 is merged with one that it does not adjoin"),
        ]:
            with pytest.raises(vkrun.Error, match=message):
                function(*good[:position], bad, *good[position + 1 :], total)


def test_a_host_program_pads_masks_and_checks_its_slices(driver, tmp_path):
    text = f"""
        !x = tensor<2x4xi32>
        !v = vector<2x4xi32>
        !m = vector<2x4xi1>
        func.func @main() {{
          %c0 = arith.constant 0 : index
          %c3 = arith.constant 3 : index
          %nine = arith.constant 9 : i32
          %x = arith.constant dense<[[1, 2, 3, 4], [5, 6, 7, 8]]> : !x
          %y = {pad("%x", "0, -1", "0, 1", "!x to !x")}
          %all = vector.transfer_read %y[%c0, %c0], %nine : !x, !v
          vector.print %all : !v
          %m = vector.create_mask %c3, %c3 : !m
          %some = vector.mask %m {{ vector.transfer_read %x[%c0, %c0], %nine : !x, !v }} : !m -> !v
          vector.print %some : !v
          %z = vector.mask %m {{ vector.transfer_write %all, %x[%c0, %c0] : !v, !x }} : !m -> !x
          %mixed = vector.transfer_read %z[%c0, %c0], %nine : !x, !v
          vector.print %mixed : !v
          %zeros = arith.constant dense<0> : vector<2xi32>
          %sums = vector.mask %m {{ vector.multi_reduction <add>, %all, %zeros [1]
              : !v to vector<2xi32> }} : !m -> vector<2xi32>
          vector.print %sums : vector<2xi32>
          %ones = arith.constant dense<1> : vector<4xi32>
          %dots = vector.mask %m {{ vector.contract {{iterator_types = ["parallel", "reduction"],
              indexing_maps = [affine_map<(i, k) -> (i, k)>, affine_map<(i, k) -> (k)>,
                               affine_map<(i, k) -> (i)>]}} %some, %ones, %zeros
              : !v, vector<4xi32> into vector<2xi32> }} : !m -> vector<2xi32>
          vector.print %dots : vector<2xi32>
          %first = vector.extract %some[0] : vector<4xi32> from !v
          %negated = arith.subi %ones, %first : vector<4xi32>
          %floats = arith.sitofp %negated : vector<4xi32> to vector<4xf32>
          %later = arith.constant dense<[false, true, true, false]> : vector<4xi1>
          %most = vector.mask %later {{ vector.reduction <maximumf>, %floats
              : vector<4xf32> into f32 }} : vector<4xi1> -> f32
          vector.print %most : f32
          %tiny = arith.constant 1.0e-10 : f32
          %log = math.log1p %tiny : f32
          %back = math.expm1 %log : f32
          vector.print %back : f32
          %two = tensor.extract %y[%c0, %c0] : !x
          %row = arith.index_cast %two : i32 to index
          %past = tensor.extract_slice %x[%row, 0] [1, 4] [1, 1] : !x to tensor<4xi32>
          %stray = tensor.extract %past[%c0] : tensor<4xi32>
          vector.print %stray : i32
          return
        }}"""
    result = support.vkrun(save(tmp_path, text))
    assert result.stdout.splitlines() == [
        "( ( 2, 3, 4, 9 ), ( 6, 7, 8, 9 ) )",
        "( ( 1, 2, 3, 9 ), ( 5, 6, 7, 9 ) )",
        "( ( 2, 3, 4, 4 ), ( 6, 7, 8, 8 ) )",
        "( 9, 21 )",
        "( 6, 18 )",
        "-1",
        "1e-10",
    ], result.stderr
    assert result.returncode == 1
    assert "a slice leaves dimension 0 of its source" in result.stderr


def test_sizes_that_disagree_in_a_host_program_are_no_reason_to_stay_on_the_host(driver, tmp_path):
    text = """
        func.func @main() {
          %c2 = arith.constant 2 : index
          %c3 = arith.constant 3 : index
          %a = memref.alloc(%c2) : memref<?xf32>
          %b = memref.alloc(%c3) : memref<?xf32>
          linalg.copy ins(%b : memref<?xf32>) outs(%a : memref<?xf32>)
          return
        }"""
    support.assert_fails(support.vkrun(save(tmp_path, text)), 2, "but the other sizes make it")


def test_a_layout_may_be_a_map_with_a_symbolic_stride(load):
    text = """
        !rows = memref<2x3xi32, affine_map<(i, j)[s] -> (i * s + j)>>
        !columns = memref<2x3xi32, affine_map<(i, j) -> (j * 2 + i + 1)>>
        func.func @f(%rows: !rows, %columns: !columns) {
          linalg.copy ins(%rows : !rows) outs(%columns : !columns)
          return
        }"""
    load(text)(ramp(2, 3), columns := np.zeros(7, np.int32))
    assert columns.tolist() == [0, 100, 103, 101, 104, 102, 105]
    with pytest.raises(vkrun.InputError, match="does not tell the dynamic strides"):
        load(text.replace("i * s + j", "j * s + i"))
    with pytest.raises(vkrun.InputError, match="cannot be written as strides"):
        load(text.replace("i * s + j", "i floordiv s + j"))


def test_a_reshape_of_a_memref_keeps_its_number_of_elements(tmp_path):
    text = """
        func.func @f(%x: memref<?xi32>, %shape: memref<2xi32>) -> index {
          %c1 = arith.constant 1 : index
          %rows = memref.reshape %x(%shape) : (memref<?xi32>, memref<2xi32>) -> memref<?x?xi32>
          %columns = memref.dim %rows, %c1 : memref<?x?xi32>
          return %columns : index
        }"""
    support.tool("cc")
    count_columns = vkrun.reference(save(tmp_path, text))
    assert count_columns(ramp(6), i32(2, 3)) == 3
    with pytest.raises(vkrun.InputError, match="cannot change the number of elements"):
        count_columns(ramp(6), i32(2, 4))
