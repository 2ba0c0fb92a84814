// Each row takes the one above it, moved left by one. Unroll-and-jam does not look at that
// dependence, and breaks it: see "Finding the pass that broke it" in docs/reference/mlir.md.
//
//   vkrun shaders/slide.mlir --args 5x5xi32=iota

func.func @slide(%a: memref<5x5xi32>) {
  affine.for %i = 1 to 5 {
    affine.for %j = 0 to 4 {
      %above = affine.load %a[%i - 1, %j + 1] : memref<5x5xi32>
      affine.store %above, %a[%i, %j] : memref<5x5xi32>
    }
  }
  return
}
