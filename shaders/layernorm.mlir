// out = (x - mean) / sqrt(variance + 1e-5) * gamma + beta, over each row of 128x384 floats.
// A workgroup takes a row, and each invocation keeps twelve elements of it in registers.
//
//   vkrun shaders/layernorm.mlir --args 128x384xf32=random 384xf32=1 384xf32=0 _ --grid 128

!rows = memref<128x384xf32>
!part = vector<12xf32>

gpu.module @gallery {
  gpu.func @layernorm(%x: !rows, %gamma: memref<384xf32>, %beta: memref<384xf32>, %out: !rows)
      kernel attributes {known_block_size = array<i32: 32, 1, 1>} {
    %c12 = arith.constant 12 : index
    %length = arith.constant 384.0 : f32
    %epsilon = arith.constant 1.0e-5 : f32
    %row = gpu.block_id x
    %thread = gpu.thread_id x
    %column = arith.muli %thread, %c12 : index
    %values = vector.load %x[%row, %column] : !rows, !part

    %own_sum = vector.reduction <add>, %values : !part into f32
    %sum = gpu.all_reduce add %own_sum uniform {} : (f32) -> f32
    %mean = arith.divf %sum, %length : f32
    %means = vector.broadcast %mean : f32 to !part
    %centred = arith.subf %values, %means : !part

    %squares = arith.mulf %centred, %centred : !part
    %own_spread = vector.reduction <add>, %squares : !part into f32
    %spread = gpu.all_reduce add %own_spread uniform {} : (f32) -> f32
    %variance = arith.divf %spread, %length : f32
    %padded = arith.addf %variance, %epsilon : f32
    %scale = math.rsqrt %padded : f32
    %scales = vector.broadcast %scale : f32 to !part
    %normal = arith.mulf %centred, %scales : !part

    %gain = vector.load %gamma[%column] : memref<384xf32>, !part
    %bias = vector.load %beta[%column] : memref<384xf32>, !part
    %result = vector.fma %normal, %gain, %bias : !part
    vector.store %result, %out[%row, %column] : !rows, !part
    gpu.return
  }
}
