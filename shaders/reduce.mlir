// sums[w] = the sum of the w-th 1024 elements of x, by a tree in workgroup memory.
//
//   vkrun shaders/reduce.mlir --args 2048xf32=1 2xf32 --grid 2

!shared = memref<64xf32, #gpu.address_space<workgroup>>

gpu.module @gallery {
  gpu.func @reduce(%x: memref<?xf32>, %sums: memref<?xf32>) workgroup(%partials: !shared) kernel
      attributes {known_block_size = array<i32: 64, 1, 1>} {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c6 = arith.constant 6 : index
    %c16 = arith.constant 16 : index
    %c32 = arith.constant 32 : index
    %zero = arith.constant 0.0 : f32
    %thread = gpu.thread_id x
    %id = gpu.global_id x

    // Each invocation sums sixteen elements. Those past the end count as zero.
    %first = arith.muli %id, %c16 : index
    %values = vector.transfer_read %x[%first], %zero : memref<?xf32>, vector<16xf32>
    %own = vector.reduction <add>, %values : vector<16xf32> into f32
    memref.store %own, %partials[%thread] : !shared
    gpu.barrier

    // Each level folds the upper half of the partial sums onto the lower half.
    scf.for %level = %c0 to %c6 step %c1 {
      %half = arith.shrui %c32, %level : index
      %active = arith.cmpi ult, %thread, %half : index
      scf.if %active {
        %partner = arith.addi %thread, %half : index
        %low = memref.load %partials[%thread] : !shared
        %high = memref.load %partials[%partner] : !shared
        %sum = arith.addf %low, %high : f32
        memref.store %sum, %partials[%thread] : !shared
      }
      gpu.barrier
    }

    %leads = arith.cmpi eq, %thread, %c0 : index
    scf.if %leads {
      %group = gpu.block_id x
      %total = memref.load %partials[%c0] : !shared
      memref.store %total, %sums[%group] : memref<?xf32>
    }
    gpu.return
  }
}
