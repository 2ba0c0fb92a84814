// y = a * x + y, at any length. Each invocation takes eight elements.
// The transfers are not marked in_bounds, so they pad and clip at the end of the arrays.
//
//   vkrun shaders/saxpy.mlir --args 2.0 10xf32=iota 10xf32=1 --threads 2

gpu.module @gallery {
  gpu.func @saxpy(%a: f32, %x: memref<?xf32>, %y: memref<?xf32>) kernel
      attributes {known_block_size = array<i32: 64, 1, 1>} {
    %c8 = arith.constant 8 : index
    %zero = arith.constant 0.0 : f32
    %id = gpu.global_id x
    %first = arith.muli %id, %c8 : index
    %xs = vector.transfer_read %x[%first], %zero : memref<?xf32>, vector<8xf32>
    %ys = vector.transfer_read %y[%first], %zero : memref<?xf32>, vector<8xf32>
    %as = vector.broadcast %a : f32 to vector<8xf32>
    %result = vector.fma %as, %xs, %ys : vector<8xf32>
    vector.transfer_write %result, %y[%first] : vector<8xf32>, memref<?xf32>
    gpu.return
  }
}
