// c = a * b on 64x64 f16 matrices, as 8x8x8 cooperative matrices that accumulate in f16.
// A workgroup takes eight rows of c, and its subgroups share out the tiles along them.
//
//   vkrun shaders/coop_matmul_f16.mlir --args 64x64xf16=1 64x64xf16=0.5 _ --grid 8

!input = memref<64x64xf16>
!output = memref<64x64xf16>
!left = !gpu.mma_matrix<8x8xf16, "AOp">
!right = !gpu.mma_matrix<8x8xf16, "BOp">
!sum = !gpu.mma_matrix<8x8xf16, "COp">

gpu.module @gallery {
  gpu.func @coop_matmul_f16(%a: !input, %b: !input, %c: !output) kernel
      attributes {known_block_size = array<i32: 64, 1, 1>} {
    %c0 = arith.constant 0 : index
    %c8 = arith.constant 8 : index
    %c64 = arith.constant 64 : index
    %zero = arith.constant 0.0 : f16
    %zeros = gpu.subgroup_mma_constant_matrix %zero : !sum
    %group = gpu.block_id x
    %subgroup = gpu.subgroup_id : index
    %subgroups = gpu.num_subgroups : index
    %row = arith.muli %group, %c8 : index
    %first = arith.muli %subgroup, %c8 : index
    %stride = arith.muli %subgroups, %c8 : index

    scf.for %column = %first to %c64 step %stride {
      %tile = scf.for %k = %c0 to %c64 step %c8 iter_args(%sum = %zeros) -> !sum {
        %x = gpu.subgroup_mma_load_matrix %a[%row, %k] {leadDimension = 64 : index}
          : !input -> !left
        %y = gpu.subgroup_mma_load_matrix %b[%k, %column] {leadDimension = 64 : index}
          : !input -> !right
        %next = gpu.subgroup_mma_compute %x, %y, %sum : !left, !right -> !sum
        scf.yield %next : !sum
      }
      gpu.subgroup_mma_store_matrix %tile, %c[%row, %column] {leadDimension = 64 : index}
        : !sum, !output
    }
    gpu.return
  }
}
