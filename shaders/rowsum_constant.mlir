// out = 5 - rowsum(x) * g: rowsum.mlir with the constant 5.0 in place of its second read of x.
// With x all 5.0 the two must agree.
//
//   vkrun shaders/rowsum_constant.mlir --args 128x384xf32=5 128xf32=0.5 _

!rows = tensor<128x384xf32>
!column = tensor<128xf32>
#element = affine_map<(i, j) -> (i, j)>
#row = affine_map<(i, j) -> (i)>

func.func @rowsum_constant(%x: !rows, %g: !column) -> !rows {
  %zero = arith.constant 0.0 : f32
  %five = arith.constant 5.0 : f32
  %no_sums = tensor.empty() : !column
  %zeros = linalg.fill ins(%zero : f32) outs(%no_sums : !column) -> !column
  %sums = linalg.reduce { arith.addf } ins(%x : !rows) outs(%zeros : !column) dimensions = [1]

  %no_result = tensor.empty() : !rows
  %result = linalg.generic {
    indexing_maps = [#row, #row, #element],
    iterator_types = ["parallel", "parallel"]
  } ins(%sums, %g : !column, !column) outs(%no_result : !rows) {
  ^bb0(%sum: f32, %gain: f32, %unused: f32):
    %scaled = arith.mulf %sum, %gain : f32
    %difference = arith.subf %five, %scaled : f32
    linalg.yield %difference : f32
  } -> !rows
  return %result : !rows
}
