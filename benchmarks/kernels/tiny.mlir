// Squares 7 on the device and prints the result.
module attributes {
  gpu.container_module,
  spirv.target_env = #spirv.target_env<
    #spirv.vce<v1.0, [Shader], [SPV_KHR_storage_buffer_storage_class]>, #spirv.resource_limits<>>
} {
  gpu.module @kernels {
    gpu.func @square(%cell: memref<1xf32>) kernel
        attributes {spirv.entry_point_abi = #spirv.entry_point_abi<workgroup_size = [1, 1, 1]>} {
      %index = gpu.block_id x
      %value = memref.load %cell[%index] : memref<1xf32>
      %square = arith.mulf %value, %value : f32
      memref.store %square, %cell[%index] : memref<1xf32>
      gpu.return
    }
  }
  func.func @main() {
    %zero = arith.constant 0 : index
    %one = arith.constant 1 : index
    %seven = arith.constant 7.0 : f32
    %cell = memref.alloc() : memref<1xf32>
    memref.store %seven, %cell[%zero] : memref<1xf32>
    gpu.launch_func @kernels::@square blocks in (%one, %one, %one) threads in (%one, %one, %one)
        args(%cell : memref<1xf32>)
    %result = memref.load %cell[%zero] : memref<1xf32>
    vector.print %result : f32
    return
  }
}
