"""Partitioning keeps the meaning of aliases, maps, ids and memory spaces, or refuses them."""

import numpy as np
import pytest

import vkrun
from tests.compilers.mlir.helpers import i32, indices


def test_fusion_respects_arguments_that_are_one_memory(load):
    """The second op sees all that the first one wrote, also through another argument."""
    both = load("""
        !row = memref<64xf32>
        #same = affine_map<(i) -> (i)>
        #mirrored = affine_map<(i) -> (63 - i)>
        func.func @both(%x: !row, %doubled: !row, %other: !row, %out: !row) {
          linalg.add ins(%x, %x : !row, !row) outs(%doubled : !row)
          linalg.generic {indexing_maps = [#same, #mirrored, #same], iterator_types = ["parallel"]}
              ins(%doubled, %other : !row, !row) outs(%out : !row) {
          ^body(%a: f32, %b: f32, %old: f32):
            %sum = arith.addf %a, %b : f32
            linalg.yield %sum : f32
          }
          return
        }""")
    x, doubled, out = (
        np.arange(64, dtype=np.float32),
        np.zeros(64, np.float32),
        np.zeros(64, np.float32),
    )
    both(x, doubled, doubled, out)
    assert out.tolist() == [126] * 64


def test_a_reversed_map_has_its_size_checked(load):
    """Reading x[7 - i] for eight results needs eight elements, so four are an error."""
    reverse = load("""
        func.func @reverse(%x: memref<?xf32>, %out: memref<8xf32>) {
          linalg.generic {indexing_maps = [affine_map<(i) -> (7 - i)>, affine_map<(i) -> (i)>],
                          iterator_types = ["parallel"]}
                              ins(%x : memref<?xf32>) outs(%out : memref<8xf32>) {
          ^body(%a: f32, %old: f32):
            linalg.yield %a : f32
          }
          return
        }""")
    x, out = np.arange(8, dtype=np.float32), np.zeros(8, np.float32)
    reverse(x, out)
    assert out.tolist() == x[::-1].tolist()
    with pytest.raises(vkrun.InputError):
        reverse(x[:4], out)


def test_an_id_under_a_mapped_forall_is_refused(load):
    text = """
        func.func @ids(%out: memref<4xindex>) {
          scf.forall (%i) in (4) {
            %group = gpu.block_id x
            memref.store %group, %out[%i] : memref<4xindex>
          } {mapping = [#gpu.block<x>]}
          return
        }"""
    with pytest.raises(vkrun.InputError, match=r"4: .*the mapping of scf\.forall"):
        load(text)


def test_workgroup_memory_from_outside_a_launch_is_refused(load):
    text = """
        !tile = memref<16xindex, #gpu.address_space<workgroup>>
        func.func @mirror(%out: memref<64x16xindex>) {
          %c1 = arith.constant 1 : index
          %c15 = arith.constant 15 : index
          %c16 = arith.constant 16 : index
          %c64 = arith.constant 64 : index
          %tile = memref.alloc() : !tile
          gpu.launch blocks(%bx, %by, %bz) in (%gx = %c64, %gy = %c1, %gz = %c1)
                     threads(%tx, %ty, %tz) in (%sx = %c16, %sy = %c1, %sz = %c1) {
            %own = gpu.global_id x
            memref.store %own, %tile[%tx] : !tile
            gpu.barrier
            %opposite = arith.subi %c15, %tx : index
            %found = memref.load %tile[%opposite] : !tile
            memref.store %found, %out[%bx, %tx] : memref<64x16xindex>
            gpu.terminator
          }
          return
        }"""
    with pytest.raises(vkrun.InputError, match="workgroup and private memory must be made inside"):
        load(text)


def test_the_annotations_of_other_tools_are_harmless(load):
    fill = load("""
        func.func @fill(%out: memref<3xi32> {tool.name = "out"}) attributes {tool.version = 2} {
          %seven = arith.constant {tool.note = "floordiv 2"} 7 : i32
          linalg.fill {tool.tile = [8, 8]} ins(%seven : i32) outs(%out : memref<3xi32>)
          return
        }""")
    fill(out := i32(0, 0, 0))
    assert out.tolist() == [7, 7, 7]


def test_equal_regions_keep_their_own_values_when_those_become_sizes_later(loads):
    def stage(name):
        chain = (
            f"%{name}m{n} = arith.muli %{name}{n}, %c3 : index\n"
            f"%{name}{n + 1} = arith.remui %{name}m{n}, %c7 : index"
            for n in range(8)
        )
        return (
            "\n".join(chain)
            + f"""
        %{name}i = arith.index_cast %{name}8 : index to i32
        linalg.fill ins(%{name}i : i32) outs(%{name} : memref<2xi32>)
        memref.store %{name}i, %last[%c0] : memref<1xi32>"""
        )

    function = loads(f"""
    func.func @f(%a0: index, %b0: index, %a: memref<2xi32>, %b: memref<2xi32>,
                 %last: memref<1xi32>, %copy: memref<?xi32>) {{
      {indices(0, 3, 7)}
      {stage("a")}
      {stage("b")}
      %t = memref.alloc(%a8) : memref<?xi32>
      memref.copy %copy, %t : memref<?xi32> to memref<?xi32>
      %first = memref.load %t[%c0] : memref<?xi32>
      memref.store %first, %last[%c0] : memref<1xi32>
      return
    }}""")
    a, b, last = (np.zeros(size, "i4") for size in (2, 2, 1))
    function(1, 2, a, b, last, np.full(3**8 % 7, 9, "i4"))
    assert [a[0], b[0], last[0]] == [3**8 % 7, 2 * 3**8 % 7, 9]
