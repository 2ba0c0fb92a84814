"""A slice that leaves its source fails the call and writes nothing, wherever it stands."""

import numpy as np
import pytest

import vkrun
from tests.compilers.mlir.helpers import i32, indices, kernel, load

ROW = "memref<2xi32, strided<[1], offset: ?>>"
SOME = "memref<?x2xi32, strided<[2, 1]>>"
LEAVES = "a slice leaves dimension 0 of its source"


def test_a_slice_at_an_offset_from_memory_is_checked(device, tmp_path):
    """The cache is the middle of a larger array, which shows any write outside it."""
    text = f"""
        !cache = memref<4x2xi32, strided<[2, 1], offset: 2>>
        func.func @f(%all: memref<6x2xi32>, %row: memref<2xi32>, %position: memref<2xi32>) {{
          {indices(0, 1)}
          %cache = memref.subview %all[1, 0] [4, 2] [1, 1] : memref<6x2xi32> to !cache
          %a = memref.load %position[%c0] : memref<2xi32>
          %b = memref.load %position[%c1] : memref<2xi32>
          %step = arith.index_cast %a : i32 to index
          %count = arith.index_cast %b : i32 to index
          %at = arith.muli %step, %count : index
          %place = memref.subview %cache[%at, 0] [1, 2] [1, 1] : !cache to {ROW}
          memref.copy %row, %place : memref<2xi32> to {ROW}
          return
        }}"""
    append, memory = load(tmp_path, text, device), np.zeros((6, 2), np.int32)
    append(memory, i32(7, 8), i32(3, 1))
    for position in (4, 1), (-1, 1), (65_536, 65_536):
        with pytest.raises(vkrun.CheckError, match=f"mlir:11: assertion failed.*{LEAVES}"):
            append(memory, i32(5, 5), i32(*position))
    assert memory.tolist() == [[0, 0]] * 4 + [[7, 8], [0, 0]]


def test_a_slice_in_a_loop_of_one_invocation_is_checked(device, tmp_path):
    text = f"""
        !x = tensor<4x2xi32>
        func.func @f(%x: !x, %n: index) -> i32 {{
          {indices(0, 1)}
          %zero = arith.constant 0 : i32
          %total = scf.for %i = %c0 to %n step %c1 iter_args(%sum = %zero) -> i32 {{
            %row = tensor.extract_slice %x[%i, 0] [1, 2] [1, 1] : !x to tensor<2xi32>
            %last = tensor.extract %row[%c1] : tensor<2xi32>
            %next = arith.addi %sum, %last : i32
            scf.yield %next : i32
          }}
          return %total : i32
        }}"""
    add_up, x = load(tmp_path, text, device), np.arange(8, dtype=np.int32).reshape(4, 2)
    add_up(x, 4, total := np.array(0, np.int32))
    assert total == 16
    with pytest.raises(vkrun.CheckError, match=LEAVES):
        add_up(x, 5, total)


def test_a_single_element_of_a_tensor_is_checked(device, tmp_path):
    text = """
        func.func @f(%x: tensor<3xi32>, %from: index) -> tensor<3xi32> {
          %element = tensor.extract %x[%from] : tensor<3xi32>
          %to = arith.index_cast %element : i32 to index
          %new = tensor.insert %element into %x[%to] : tensor<3xi32>
          return %new : tensor<3xi32>
        }"""
    move = load(tmp_path, text, device)
    assert move(i32(2, 3, 0), 0).tolist() == [2, 3, 2]
    for position, error in (1, vkrun.CheckError), (3, vkrun.InputError):
        with pytest.raises(error, match="an index leaves dimension 0 of its tensor"):
            move(i32(2, 3, 0), position)


def test_the_indices_of_a_gather_and_of_a_scatter_are_checked(device, tmp_path):
    text = """
        !at = tensor<2x1xi32>
        func.func @f(%x: tensor<3xi32>, %from: !at, %to: !at) -> tensor<3xi32> {
          %some = tensor.gather %x[%from] gather_dims([0]) : (tensor<3xi32>, !at) -> tensor<2xi32>
          %new = tensor.scatter %some into %x[%to] scatter_dims([0]) unique
              : (tensor<2xi32>, tensor<3xi32>, !at) -> tensor<3xi32>
          return %new : tensor<3xi32>
        }"""
    move = load(tmp_path, text, device)
    assert move(i32(7, 8, 9), i32(0, 2), i32(2, 1)).tolist() == [7, 9, 7]
    for sources, targets in ((0, 3), (2, 1)), ((0, 2), (-1, 1)):
        with pytest.raises(vkrun.CheckError, match="an index leaves dimension 0"):
            move(i32(7, 8, 9), i32(*sources), i32(*targets))


LOOKUP = """
    func.func @f(%table: tensor<3x2xi32>, %ids: tensor<2xi32>) -> tensor<2xi32> {
      %empty = tensor.empty() : tensor<2xi32>
      %found = linalg.map ins(%ids : tensor<2xi32>) outs(%empty : tensor<2xi32>)
        (%id: i32, %old: i32) {
          %row = linalg.index 0 : index
          %column = arith.index_cast %id : i32 to index
          %element = tensor.extract %table[%row, %column] : tensor<3x2xi32>
          %two = arith.constant 2 : i32
          %is_inside = arith.cmpi ult, %id, %two : i32
          %masked = arith.select %is_inside, %element, %two : i32
          linalg.yield RESULT : i32
        }
      return %found : tensor<2xi32>
    }"""
TABLE = i32(10, 11, 12, 13, 14, 15).reshape(3, 2)


def test_a_lookup_in_a_linalg_op_is_checked(device, tmp_path):
    look_up = load(tmp_path, LOOKUP.replace("RESULT", "%element"), device)
    assert look_up(TABLE, i32(1, 0)).tolist() == [11, 12]
    for ids in (2, 0), (0, -1):
        with pytest.raises(vkrun.CheckError, match="an index leaves dimension 1 of its tensor"):
            look_up(TABLE, i32(*ids))


def test_a_lookup_that_a_mask_discards_may_leave_its_row(device, tmp_path):
    look_up = load(tmp_path, LOOKUP.replace("RESULT", "%masked"), device)
    assert look_up(TABLE, i32(3, 1)).tolist() == [2, 13]


ROWS = kernel(
    "%all: memref<8x2xi32>, %rows: index, %n: index",
    f"""{indices(0)}
    %x = memref.subview %all[0, 0] [%rows, 2] [1, 1] : memref<8x2xi32> to {SOME}
    %id = gpu.global_id x
    %row = memref.subview %x[%id, 0] [1, 2] [1, 1] : {SOME} to {ROW}
    %is_wanted = arith.cmpi slt, %id, %n : index
    scf.if %is_wanted {{
      %ones = arith.constant dense<1> : vector<2xi32>
      vector.store %ones, %row[%c0] : {ROW}, vector<2xi32>
    }}""",
    "4, 1, 1",
)


def test_a_slice_in_a_kernel_fails_only_where_it_is_used(device, tmp_path):
    fill = load(tmp_path, ROWS, device)
    for rows, n in (8, 8), (5, 5):
        fill(memory := np.zeros((8, 2), np.int32), rows, n, grid=2)
        assert memory.sum() == 2 * n
    with pytest.raises(vkrun.CheckError, match=rf"invocation \(5, 0, 0\) and 1 more: {LEAVES}"):
        fill(memory := np.zeros((8, 2), np.int32), 5, 7, grid=2)
    assert memory[:, 0].tolist() == [1] * 5 + [0] * 3


TILED = """
    !x = tensor<?x?xi32>
    func.func @f(%x: !x, %y: !x, %out: !x) -> !x {
      %sum = linalg.add ins(%x, %y : !x, !x) outs(%out : !x) -> !x
      return %sum : !x
    }
    module attributes {transform.with_named_sequence} {
      transform.named_sequence @__transform_main(%root: !transform.any_op) {
        %add = transform.structured.match ops{["linalg.add"]} in %root
            : (!transform.any_op) -> !transform.any_op
        %tile, %outer = transform.structured.tile_using_forall %add tile_sizes [8, 6]
            : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
        %part, %a, %b = transform.structured.tile_using_for %tile tile_sizes [3, 4]
            : (!transform.any_op) -> (!transform.any_op, !transform.any_op, !transform.any_op)
        transform.yield
      }
    }"""


def test_tiles_that_are_inside_cost_no_check(device, tmp_path):
    """The host proves it, also for the smaller tiles at the edges."""
    add, x = load(tmp_path, TILED, device), np.arange(19 * 14, dtype=np.int32).reshape(19, 14)
    add(x, x, out := np.zeros_like(x))
    assert (out == 2 * x).all()
    assert not any(program.has_messages for program in add.runner.kernels.programs.values())
    assert add.runner.planner.plan((x, x, out), None, {}, {}) is not None
    with pytest.raises(vkrun.CheckError, match="a slice leaves dimension 1"):
        add(x, x[:, :13].copy(), out)
