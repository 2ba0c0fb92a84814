// out = softmax(query * transpose(key) * scale) * value, stored in f16 and computed in f32.
// An invocation takes one query. It goes over the keys for each half of the result, and rescales
// its running sums whenever it meets a larger score, so the scores are never stored.
//
//   vkrun shaders/attention.mlir --args 2x1024x128xf16=random 2x128x128xf16=random 2x128x64xf16=random 0.088 _ --grid 16,2

!queries = memref<2x1024x128xf16>
!keys = memref<2x128x128xf16>
!values = memref<2x128x64xf16>
!outputs = memref<2x1024x64xf16>
!row = vector<32xf32>

gpu.module @gallery {
  gpu.func @attention(%query: !queries, %key: !keys, %value: !values, %scale: f32, %out: !outputs)
      kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c16 = arith.constant 16 : index
    %c32 = arith.constant 32 : index
    %c64 = arith.constant 64 : index
    %c128 = arith.constant 128 : index
    %zero = arith.constant 0.0 : f32
    %lowest = arith.constant -3.0e38 : f32
    %zeros = arith.constant dense<0.0> : !row
    %position = gpu.global_id x
    %batch = gpu.block_id y

    // A GPU has too few registers for a whole query, or for a whole row of the result.
    scf.for %first = %c0 to %c64 step %c32 {
      %final:3 = scf.for %j = %c0 to %c128 step %c1
          iter_args(%max = %lowest, %total = %zero, %mix = %zeros) -> (f32, f32, !row) {
        %dot = scf.for %d = %c0 to %c128 step %c16 iter_args(%sum = %zero) -> f32 {
          %q_half = vector.load %query[%batch, %position, %d] : !queries, vector<16xf16>
          %k_half = vector.load %key[%batch, %j, %d] : !keys, vector<16xf16>
          %q = arith.extf %q_half : vector<16xf16> to vector<16xf32>
          %k = arith.extf %k_half : vector<16xf16> to vector<16xf32>
          %products = arith.mulf %q, %k : vector<16xf32>
          %more = vector.reduction <add>, %products, %sum : vector<16xf32> into f32
          scf.yield %more : f32
        }
        %score = arith.mulf %dot, %scale : f32

        // Weights are relative to the largest score so far.
        %new_max = arith.maxnumf %max, %score : f32
        %drop = arith.subf %max, %new_max : f32
        %gap = arith.subf %score, %new_max : f32
        %decay = math.exp %drop : f32
        %weight = math.exp %gap : f32
        %new_total = math.fma %total, %decay, %weight : f32

        %v_half = vector.load %value[%batch, %j, %first] : !values, vector<32xf16>
        %v = arith.extf %v_half : vector<32xf16> to !row
        %decayed = vector.outerproduct %mix, %decay : !row, f32
        %new_mix = vector.outerproduct %v, %weight, %decayed : !row, f32
        scf.yield %new_max, %new_total, %new_mix : f32, f32, !row
      }

      %totals = vector.broadcast %final#1 : f32 to !row
      %result = arith.divf %final#2, %totals fastmath<arcp> : !row
      %result_half = arith.truncf %result : !row to vector<32xf16>
      vector.store %result_half, %out[%batch, %position, %first] : !outputs, vector<32xf16>
    }
    gpu.return
  }
}
