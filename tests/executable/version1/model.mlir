// The source of model.vkrun, which has each kind of step. Neither file may ever change.
func.func @project(%x: tensor<?x2xf32>) -> tensor<?x2xf32> {
  %w = arith.constant dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>
  %first = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %rows = tensor.dim %x, %first : tensor<?x2xf32>
  %empty = tensor.empty(%rows) : tensor<?x2xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<?x2xf32>) -> tensor<?x2xf32>
  %h = linalg.matmul ins(%x, %w : tensor<?x2xf32>, tensor<2x2xf32>)
      outs(%zeros : tensor<?x2xf32>) -> tensor<?x2xf32>
  %y = linalg.matmul ins(%h, %w : tensor<?x2xf32>, tensor<2x2xf32>)
      outs(%zeros : tensor<?x2xf32>) -> tensor<?x2xf32>
  return %y : tensor<?x2xf32>
}

func.func @accumulate(%x: memref<?x?xf32>, %sum: memref<?x?xf32>, %times: index, %factor: f32) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %times step %c1 {
    %is_later = arith.cmpi ne, %i, %c0 : index
    scf.if %is_later {
      linalg.generic {
          indexing_maps = [affine_map<(i, j) -> (i, j + 1)>, affine_map<(i, j) -> (i, j)>],
          iterator_types = ["parallel", "parallel"]}
          ins(%x : memref<?x?xf32>) outs(%sum : memref<?x?xf32>) {
      ^body(%a: f32, %old: f32):
        %scaled = arith.mulf %a, %factor : f32
        %new = arith.addf %old, %scaled : f32
        linalg.yield %new : f32
      }
    }
  }
  return
}
