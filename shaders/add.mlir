// c = a + b, on any number of rows of four floats.
// Each invocation adds one row, with two 16-byte loads and one 16-byte store.
//
//   vkrun shaders/add.mlir --args 2x4xf32=iota 2x4xf32=10 2x4xf32 --threads 2

gpu.module @gallery {
  gpu.func @add(%a: memref<?x4xf32>, %b: memref<?x4xf32>, %c: memref<?x4xf32>) kernel
      attributes {known_block_size = array<i32: 64, 1, 1>} {
    %c0 = arith.constant 0 : index
    %row = gpu.global_id x
    // The size comes from the array that the caller passes.
    %rows = memref.dim %c, %c0 : memref<?x4xf32>
    %inside = arith.cmpi ult, %row, %rows : index
    scf.if %inside {
      %x = vector.load %a[%row, %c0] : memref<?x4xf32>, vector<4xf32>
      %y = vector.load %b[%row, %c0] : memref<?x4xf32>, vector<4xf32>
      %sum = arith.addf %x, %y : vector<4xf32>
      vector.store %sum, %c[%row, %c0] : memref<?x4xf32>, vector<4xf32>
    }
    gpu.return
  }
}
