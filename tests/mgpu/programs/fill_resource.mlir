// prints: 2.5 7 -3
module {
  func.func private @fillResource1DFloat(memref<?xf32>, f32) attributes {llvm.emit_c_interface}
  func.func private @fillResource2DInt(memref<?x?xi32>, i32) attributes {llvm.emit_c_interface}
  func.func private @fillResource3DInt8(memref<?x?x?xi8>, i8) attributes {llvm.emit_c_interface}
  func.func @main() {
    %c2 = arith.constant 2 : index
    %float = arith.constant 2.5 : f32
    %int = arith.constant 7 : i32
    %byte = arith.constant -3 : i8
    %c3 = arith.addi %c2, %c2 : index
    %a = memref.alloc(%c3) : memref<?xf32>
    %b = memref.alloc(%c3, %c3) : memref<?x?xi32>
    %c = memref.alloc(%c3, %c3, %c3) : memref<?x?x?xi8>
    call @fillResource1DFloat(%a, %float) : (memref<?xf32>, f32) -> ()
    call @fillResource2DInt(%b, %int) : (memref<?x?xi32>, i32) -> ()
    call @fillResource3DInt8(%c, %byte) : (memref<?x?x?xi8>, i8) -> ()
    %x = memref.load %a[%c2] : memref<?xf32>
    %y = memref.load %b[%c2, %c2] : memref<?x?xi32>
    %z = memref.load %c[%c2, %c2, %c2] : memref<?x?x?xi8>
    vector.print %x : f32
    vector.print %y : i32
    vector.print %z : i8
    return
  }
}
