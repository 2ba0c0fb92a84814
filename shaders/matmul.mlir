// c = a * b on 512x512 floats, tiled twice. A workgroup of 8x8 computes 32x32 of c from tiles in
// workgroup memory, and each invocation keeps 4x4 of that in registers.
//
//   vkrun shaders/matmul.mlir --args 512x512xf32=1 512x512xf32=0.5 _ --grid 16,16

!matrix = memref<512x512xf32>
!tile = memref<32x32xf32, #gpu.address_space<workgroup>>
!block = vector<4x4xf32>
#product = {
  indexing_maps = [
    affine_map<(m, n, k) -> (m, k)>,
    affine_map<(m, n, k) -> (k, n)>,
    affine_map<(m, n, k) -> (m, n)>
  ],
  iterator_types = ["parallel", "parallel", "reduction"]
}

gpu.module @gallery {
  gpu.func @matmul(%a: !matrix, %b: !matrix, %c: !matrix)
      workgroup(%a_tile: !tile, %b_tile: !tile) kernel
      attributes {known_block_size = array<i32: 8, 8, 1>} {
    %c0 = arith.constant 0 : index
    %c4 = arith.constant 4 : index
    %c32 = arith.constant 32 : index
    %c512 = arith.constant 512 : index
    %zeros = arith.constant dense<0.0> : !block

    // Where this invocation's block lies: in the tile, and in c.
    %thread_x = gpu.thread_id x
    %thread_y = gpu.thread_id y
    %global_x = gpu.global_id x
    %global_y = gpu.global_id y
    %x = arith.muli %thread_x, %c4 : index
    %y = arith.muli %thread_y, %c4 : index
    %column = arith.muli %global_x, %c4 : index
    %row = arith.muli %global_y, %c4 : index

    %result = scf.for %start = %c0 to %c512 step %c32 iter_args(%outer = %zeros) -> !block {
      // Each invocation copies one block of each tile.
      %a_column = arith.addi %start, %x : index
      %b_row = arith.addi %start, %y : index
      %from_a = vector.load %a[%row, %a_column] : !matrix, !block
      %from_b = vector.load %b[%b_row, %column] : !matrix, !block
      vector.store %from_a, %a_tile[%y, %x] : !tile, !block
      vector.store %from_b, %b_tile[%y, %x] : !tile, !block
      gpu.barrier

      %sum = scf.for %k = %c0 to %c32 step %c4 iter_args(%inner = %outer) -> !block {
        %left = vector.load %a_tile[%y, %k] : !tile, !block
        %right = vector.load %b_tile[%k, %x] : !tile, !block
        %next = vector.contract #product %left, %right, %inner : !block, !block into !block
        scf.yield %next : !block
      }
      gpu.barrier
      scf.yield %sum : !block
    }
    vector.store %result, %c[%row, %column] : !matrix, !block
    gpu.return
  }
}
