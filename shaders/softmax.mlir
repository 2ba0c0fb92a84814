// The softmax of each row of 256. A workgroup takes a row, and an invocation eight elements of it.
//
//   vkrun shaders/softmax.mlir --args 4x256xf32=random 4x256xf32 --grid 4

gpu.module @gallery {
  gpu.func @softmax(%x: memref<?x256xf32>, %out: memref<?x256xf32>) kernel
      attributes {known_block_size = array<i32: 32, 1, 1>} {
    %c8 = arith.constant 8 : index
    %row = gpu.block_id x
    %thread = gpu.thread_id x
    %column = arith.muli %thread, %c8 : index
    %values = vector.load %x[%row, %column] : memref<?x256xf32>, vector<8xf32>

    // Subtracting the row's maximum keeps exp from overflowing.
    %own_max = vector.reduction <maxnumf>, %values : vector<8xf32> into f32
    %max = gpu.all_reduce maxnumf %own_max uniform {} : (f32) -> f32
    %maxes = vector.broadcast %max : f32 to vector<8xf32>
    %shifted = arith.subf %values, %maxes : vector<8xf32>
    %weights = math.exp %shifted : vector<8xf32>

    %own_sum = vector.reduction <add>, %weights : vector<8xf32> into f32
    %sum = gpu.all_reduce add %own_sum uniform {} : (f32) -> f32
    %sums = vector.broadcast %sum : f32 to vector<8xf32>
    %result = arith.divf %weights, %sums : vector<8xf32>
    vector.store %result, %out[%row, %column] : memref<?x256xf32>, vector<8xf32>
    gpu.return
  }
}
