// The product that matmul.comp computes, with the tiling left to vkrun.
!matrix = tensor<512x512xf32>

func.func @linalg_matmul(%a: !matrix, %b: !matrix) -> !matrix {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : !matrix
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : !matrix) -> !matrix
  %c = linalg.matmul ins(%a, %b : !matrix, !matrix) outs(%zeros : !matrix) -> !matrix
  return %c : !matrix
}
