// softmax(x * transpose(weights)), with its weights in the file, as an exporter writes them.
//
//   vkrun shaders/classifier.mlir --args 2x4xf32=1,0,0,0,0,0,1,0 _

!scores = tensor<2x3xf32>

func.func @main(%x: tensor<2x4xf32>) -> !scores {
  %weights = arith.constant dense_resource<weights> : tensor<3x4xf32>
  %turned = tensor.empty() : tensor<4x3xf32>
  %columns = linalg.transpose ins(%weights : tensor<3x4xf32>) outs(%turned : tensor<4x3xf32>)
      permutation = [1, 0]

  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : !scores
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : !scores) -> !scores
  %scores = linalg.matmul ins(%x, %columns : tensor<2x4xf32>, tensor<4x3xf32>)
      outs(%zeros : !scores) -> !scores

  %shares = linalg.softmax dimension(1) ins(%scores : !scores) outs(%empty : !scores) -> !scores
  return %shares : !scores
}

{-#
  dialect_resources: {
    builtin: {
      weights: "0x04000000000000400000000000000000000000000000000000000040000000000000000000000000000000000000004000000040"
    }
  }
#-}
