// out = x - rowsum(x) * g, as linalg on tensors. The three ops fuse into one dispatch, in which a
// workgroup sums a row and then reads it again. The result is a trailing argument.
//
//   vkrun shaders/rowsum.mlir --args 128x384xf32=5 128xf32=0.5 _

!rows = tensor<128x384xf32>
!column = tensor<128xf32>
#element = affine_map<(i, j) -> (i, j)>
#row = affine_map<(i, j) -> (i)>

func.func @rowsum(%x: !rows, %g: !column) -> !rows {
  %zero = arith.constant 0.0 : f32
  %no_sums = tensor.empty() : !column
  %zeros = linalg.fill ins(%zero : f32) outs(%no_sums : !column) -> !column
  %sums = linalg.reduce { arith.addf } ins(%x : !rows) outs(%zeros : !column) dimensions = [1]

  %no_result = tensor.empty() : !rows
  %result = linalg.generic {
    indexing_maps = [#element, #row, #row, #element],
    iterator_types = ["parallel", "parallel"]
  } ins(%x, %sums, %g : !rows, !column, !column) outs(%no_result : !rows) {
  ^bb0(%value: f32, %sum: f32, %gain: f32, %unused: f32):
    %scaled = arith.mulf %sum, %gain : f32
    %difference = arith.subf %value, %scaled : f32
    linalg.yield %difference : f32
  } -> !rows
  return %result : !rows
}
