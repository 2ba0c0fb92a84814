"""Inputs that MLIR 22 itself gets wrong, and that both we and the reference steer round."""

import numpy as np

from tests.compilers.mlir.helpers import f32, i32, kernel


def test_a_masked_read_that_is_written_out_keeps_its_padding(load):
    """A masked transfer_read and a whole transfer_write are not a copy of the source."""
    pad = load("""
        func.func @pad(%x: tensor<4xf32>, %n: index, %out: tensor<4xf32>) -> tensor<4xf32> {
          %c0 = arith.constant 0 : index
          %filler = arith.constant -1.0 : f32
          %mask = vector.create_mask %n : vector<4xi1>
          %v = vector.transfer_read %x[%c0], %filler, %mask {in_bounds = [true]}
              : tensor<4xf32>, vector<4xf32>
          %r = vector.transfer_write %v, %out[%c0] {in_bounds = [true]}
              : vector<4xf32>, tensor<4xf32>
          return %r : tensor<4xf32>
        }""")
    out = f32(0, 0, 0, 0)
    pad(f32(1, 2, 3, 4), 2, out, out)
    assert out.tolist() == [1, 2, -1, -1]


def test_a_while_loop_may_forward_one_value_twice(load):
    """Both copies of an scf.if result that scf.condition forwards reach the loop's body."""
    grow = load("""
        func.func @grow(%cell: memref<i32>) {
          %limit = arith.constant 100 : i32
          %one = arith.constant 1 : i32
          %unused = arith.constant 5000 : i32
          %start = memref.load %cell[] : memref<i32>
          %end:3 = scf.while (%n = %start) : (i32) -> (i32, i32, i32) {
            %small = arith.cmpi slt, %n, %limit : i32
            %bumped = scf.if %small -> i32 {
              %sum = arith.addi %n, %one : i32
              scf.yield %sum : i32
            } else {
              scf.yield %unused : i32
            }
            scf.condition(%small) %n, %bumped, %bumped : i32, i32, i32
          } do {
          ^body(%old: i32, %left: i32, %right: i32):
            %square = arith.muli %left, %right : i32
            scf.yield %square : i32
          }
          memref.store %end#0, %cell[] : memref<i32>
          return
        }""")
    cell = np.array(1, np.int32)
    grow(cell)
    assert cell == 676  # 1, 4, 25, 676.


def test_an_index_cast_through_i8_truncates(load):
    """index to i8 to index keeps the low byte, with its sign."""
    low_byte = load("""
        func.func @low_byte(%n: index, %out: memref<1xindex>) {
          %c0 = arith.constant 0 : index
          %byte = arith.index_cast %n : index to i8
          %wide = arith.index_cast %byte : i8 to index
          memref.store %wide, %out[%c0] : memref<1xindex>
          return
        }""")
    out = i32(0)
    low_byte(1000, out)
    assert out[0] == -24


def test_an_unsigned_comparison_of_a_difference_with_zero(load):
    """a - b is above zero, read without a sign, whenever a and b differ."""
    differ = load("""
        func.func @differ(%a: index, %b: index, %out: memref<1xi32>) {
          %c0 = index.constant 0
          %gap = index.sub %a, %b
          %above = index.cmp ugt(%gap, %c0)
          %flag = arith.extui %above : i1 to i32
          memref.store %flag, %out[%c0] : memref<1xi32>
          return
        }""")
    out = i32(7)
    differ(3, 5, out)
    assert out[0] == 1


def test_a_loop_may_span_more_than_half_of_its_type(load):
    """From -2e9 to 2e9 in steps of 1e9 is four steps, though the distance does not fit in i32."""
    steps = load("""
        func.func @steps(%count: memref<i32>) {
          %first = arith.constant -2000000000 : i32
          %end = arith.constant 2000000000 : i32
          %step = arith.constant 1000000000 : i32
          %one = arith.constant 1 : i32
          %start = memref.load %count[] : memref<i32>
          %total = scf.for %i = %first to %end step %step iter_args(%sum = %start) -> i32 : i32 {
            %next = arith.addi %sum, %one : i32
            scf.yield %next : i32
          }
          memref.store %total, %count[] : memref<i32>
          return
        }""")
    count = np.array(0, np.int32)
    steps(count)
    assert count == 4


def test_an_element_of_a_shuffle_of_rank_zero(load):
    """A vector.extract from a vector.shuffle of two vector<f32> compiles, and picks the right
    one.
    """
    pick = load("""
        func.func @pick(%a: memref<f32>, %b: memref<f32>, %out: memref<f32>) {
          %first = vector.load %a[] : memref<f32>, vector<f32>
          %second = vector.load %b[] : memref<f32>, vector<f32>
          %swapped = vector.shuffle %first, %second [1, 0] : vector<f32>, vector<f32>
          %front = vector.extract %swapped[0] : f32 from vector<2xf32>
          memref.store %front, %out[] : memref<f32>
          return
        }""")
    a, b, out = (np.array(value, np.float32) for value in (1, 2, 0))
    pick(a, b, out)
    assert out == 2


def test_an_indexing_map_keeps_its_meaning_between_stages(load):
    """MLIR reads this map rightly as written, so no stage may respell it as the form that MLIR
    misreads.
    """
    gather = load("""
        #spread = affine_map<(i) -> (i - (1 - (i floordiv 4) * 4) + 1)>
        func.func @gather(%x: memref<?xi32>, %out: memref<8xi32>) {
          linalg.generic {indexing_maps = [#spread, affine_map<(i) -> (i)>],
              iterator_types = ["parallel"]}
              ins(%x : memref<?xi32>) outs(%out : memref<8xi32>) {
          ^body(%a: i32, %old: i32):
            linalg.yield %a : i32
          }
          return
        }""")
    out = np.zeros(8, np.int32)
    gather(np.arange(12, dtype=np.int32), out)
    assert out.tolist() == [0, 1, 2, 3, 8, 9, 10, 11]


def test_a_generic_without_outs(load):
    """A linalg.generic may have only inputs, and do its work in its body."""
    scatter = load("""
        func.func @scatter(%places: memref<4xindex>, %out: memref<4xindex>) {
          linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
              ins(%places : memref<4xindex>) {
          ^body(%place: index):
            %i = linalg.index 0 : index
            memref.store %i, %out[%place] : memref<4xindex>
            linalg.yield
          }
          return
        }""")
    out = i32(9, 9, 9, 9)
    scatter(i32(2, 0, 3, 1), out)
    assert out.tolist() == [1, 3, 0, 2]


def test_a_loop_may_swap_its_tensors(load):
    """Two iter_args that change places three times end up exchanged."""
    swap = load("""
        !pair = tensor<2xi32>
        func.func @swap(%first: !pair, %second: !pair, %n: index, %out: memref<2xi32>) {
          %c0 = arith.constant 0 : index
          %c1 = arith.constant 1 : index
          %end:2 = scf.for %i = %c0 to %n step %c1 iter_args(%a = %first, %b = %second)
              -> (!pair, !pair) {
            scf.yield %b, %a : !pair, !pair
          }
          %gap = arith.subi %end#0, %end#1 : !pair
          bufferization.materialize_in_destination %gap in writable %out
              : (!pair, memref<2xi32>) -> ()
          return
        }""")
    out = i32(0, 0)
    swap(i32(1, 2), i32(10, 20), 3, out)
    assert out.tolist() == [9, 18]


def test_a_while_loop_may_yield_a_fresh_tensor(load):
    """The next tensor of an scf.while need not be an update of the last one."""
    turn = load("""
        !square = tensor<2x2xi32>
        func.func @turn(%x: !square, %n: i32, %out: memref<2x2xi32>) {
          %zero = arith.constant 0 : i32
          %one = arith.constant 1 : i32
          %end:2 = scf.while (%i = %zero, %t = %x) : (i32, !square) -> (i32, !square) {
            %more = arith.cmpi slt, %i, %n : i32
            scf.condition(%more) %i, %t : i32, !square
          } do {
          ^body(%i: i32, %t: !square):
            %c0 = arith.constant 0 : index
            %c1 = arith.constant 1 : index
            %a = tensor.extract %t[%c0, %c0] : !square
            %b = tensor.extract %t[%c0, %c1] : !square
            %c = tensor.extract %t[%c1, %c0] : !square
            %d = tensor.extract %t[%c1, %c1] : !square
            %turned = tensor.from_elements %c, %a, %d, %b : !square
            %next = arith.addi %i, %one : i32
            scf.yield %next, %turned : i32, !square
          }
          bufferization.materialize_in_destination %end#1 in writable %out
              : (!square, memref<2x2xi32>) -> ()
          return
        }""")
    x, out = i32([1, 2], [3, 4]), i32([0, 0], [0, 0])
    turn(x, 3, out)
    assert out.tolist() == np.rot90(i32([1, 2], [3, 4]), -3).tolist()


def test_an_affine_sum_is_not_taken_for_a_remainder(load):
    body = """%id = gpu.thread_id x
        %value = affine.apply affine_map<(i) -> (i + ((i floordiv 4) * 4 - 1))>(%id)
        memref.store %value, %out[%id] : memref<6xindex>"""
    out = np.zeros(6, np.int32)
    load(kernel("%out: memref<6xindex>", body, "6, 1, 1"))(out, grid=1)
    assert out.tolist() == [-1, 0, 1, 2, 7, 8]


def test_a_masked_write_leaves_its_tensor_as_it_was(load):
    patch = load("""
        func.func @patch(%x: tensor<4xi32>, %n: index, %out: memref<4xi32>) {
          %c0 = arith.constant 0 : index
          %nines = arith.constant dense<9> : vector<4xi32>
          %mask = vector.create_mask %n : vector<4xi1>
          %new = vector.transfer_write %nines, %x[%c0], %mask : vector<4xi32>, tensor<4xi32>
          %sum = arith.addi %new, %x : tensor<4xi32>
          bufferization.materialize_in_destination %sum in writable %out
            : (tensor<4xi32>, memref<4xi32>) -> ()
          return
        }""")
    out = i32(0, 0, 0, 0)
    patch(i32(1, 2, 3, 4), 2, out)
    assert out.tolist() == [10, 11, 6, 8]
