"""A kernel's signature, its buffers' layouts, and the memrefs inside it."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import vkrun
from tests.compilers.mlir.helpers import (
    DTYPES,
    compile_to_spirv,
    has_type,
    kernel,
    load,
    random,
    save,
)
from vkrun.api.compilation import compile_mlir


def test_scalars_of_every_type(device, tmp_path):
    given = {"i1": True, "i8": -3, "i16": 40_000, "i32": -7, "i64": 1 << 40}
    given |= {"f16": 1.5, "bf16": -2.0, "f32": np.float32(0.25), "f64": 0.1}
    given = {element: value for element, value in given.items() if has_type(device, element)}
    arguments = ", ".join(f"%{x}: {x}, %to_{x}: memref<{x}>" for x in given)
    body = "\n".join(f"memref.store %{x}, %to_{x}[] : memref<{x}>" for x in given)
    outputs = {element: np.zeros((), DTYPES[element]) for element in given}
    values = [each for element in given for each in (given[element], outputs[element])]
    load(tmp_path, kernel(arguments, body), device)(*values, grid=1)
    assert {x: found.item() for x, found in outputs.items()} == given | {"i16": 40_000 - 65_536}


SIZES = kernel(
    "%a: memref<?x3x?xf32>, %offset: i8, %sizes: memref<2x1xindex>",
    """
    %c0 = arith.constant 0 : index
    %axis = gpu.thread_id x
    %twice = arith.addi %axis, %axis : index
    %size = memref.dim %a, %twice : memref<?x3x?xf32>
    %wide = arith.index_cast %offset : i8 to index
    %sum = arith.addi %size, %wide : index
    memref.store %sum, %sizes[%axis, %c0] : memref<2x1xindex>
    """,
    "2, 1, 1",
)


def test_dynamic_sizes_come_from_the_arrays(device, tmp_path):
    function, sizes = load(tmp_path, SIZES, device), np.zeros(2, np.int32)
    described = [
        (each.name, each.element, each.shape, each.written) for each in function.parameters
    ]
    assert described == [
        ("a", "f32", (None, 3, None), False),
        ("offset", "i8", (), False),
        ("sizes", "i32", (2, 1), True),
    ]
    for a, offset in (
        (random(5, 3, 7), 0),
        (random(5, 3, 7), -1),
        (device.buffer(random(2, 3, 1)), -1),
    ):
        function(a, offset, sizes, grid=1)
        assert sizes.tolist() == [a.shape[0] + offset, a.shape[2] + offset]


def test_arguments_are_checked_against_the_signature(device, tmp_path):
    function, a, sizes = load(tmp_path, SIZES, device), random(2, 3, 4), np.zeros((2, 1), np.int32)
    function(a, 1, sizes, grid=1)
    for arguments, message in [
        ((a, 1), r"takes 3 arguments \(a, offset, sizes\), but got 2"),
        (
            (a.astype(float), 1, sizes),
            r'argument 0 \("a"\) holds f64; the signature has \?x3x\?xf32',
        ),
        ((a.reshape(2, 4, 3), 1, sizes), "has the type 2x4x3xf32"),
        ((a.ravel(), 1, sizes), "has the type 24xf32"),
        ((a, 1, sizes.T), "has the type 1x2xi32; the signature has 2x1xindex"),
        ((a, 1, bytearray(12)), "has 12 bytes"),
        ((a, 300, sizes), "is 300, which does not fit in i8"),
        ((a, 1.0, sizes), "must be an integer"),
        ((a, np.arange(2), sizes), r"takes one value \(i8\), but got 2"),
    ]:
        with pytest.raises(vkrun.InputError, match=message):
            function(*arguments, grid=1)


def test_only_buffers_whose_every_access_is_aligned_hold_16_byte_vectors(tmp_path):
    body = """
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c8 = arith.constant 8 : index
      %pad = arith.constant 0.0 : f32
      %id = gpu.global_id x
      %i = arith.muli %id, %c8 : index
      %a = vector.transfer_read %turned[%id, %i], %pad
        {permutation_map = affine_map<(i, j) -> (j, i)>} : memref<9x64xf32>, vector<4x2xf32>
      %flat = vector.shape_cast %a : vector<4x2xf32> to vector<8xf32>
      %b = vector.load %unaligned[%id] : memref<64xf32>, vector<8xf32>
      %sum = arith.addf %flat, %b : vector<8xf32>
      vector.store %sum, %aligned[%i] : memref<?xf32>, vector<8xf32>
      vector.store %sum, %mixed[%i] : memref<64xf32>, vector<8xf32>
      memref.store %pad, %mixed[%c1] : memref<64xf32>
    """
    arguments = "%turned: memref<9x64xf32>, %unaligned: memref<64xf32>, "
    arguments += "%aligned: memref<?xf32>, %mixed: memref<64xf32>"
    [code] = compile_to_spirv(save(tmp_path, kernel(arguments, body)), None)
    bindings = vkrun.reflect(code).entry_points[0].bindings
    strides = {each.name: each.block.members[0].type.stride for each in bindings}
    assert strides == {"turned": 16, "unaligned": 4, "aligned": 16, "mixed": 4}


def test_views_globals_and_private_memory(device, tmp_path):
    strided = "memref<2x3xf32, strided<[12, 2], offset: 7>>"
    body = f"""
      %c0 = arith.constant 0 : index
      %i = gpu.thread_id x
      %rows = memref.expand_shape %a [[0, 1]] output_shape [4, 6]
        : memref<24xf32> into memref<4x6xf32>
      %part = memref.subview %rows[1, 1] [2, 3] [2, 2] : memref<4x6xf32> to {strided}
      %turned = memref.transpose %part (i, j) -> (j, i)
        : {strided} to memref<3x2xf32, strided<[2, 12], offset: 7>>
      %own = memref.alloca() : memref<3x2xf32>
      memref.copy %turned, %own : memref<3x2xf32, strided<[2, 12], offset: 7>> to memref<3x2xf32>
      %flat = memref.collapse_shape %own [[0, 1]] : memref<3x2xf32> into memref<6xf32>
      %table = memref.get_global @table : memref<6xf32>
      %x = memref.load %flat[%i] : memref<6xf32>
      %y = memref.load %table[%i] : memref<6xf32>
      %z = func.call @larger(%x, %y) : (f32, f32) -> f32
      memref.store %z, %out[%i] : memref<6xf32, strided<[2], offset: 1>>
    """
    declarations = """
      memref.global "private" constant @table : memref<6xf32> = dense<[0., 0., 99., 0., 0., 0.]>
      func.func @larger(%x: f32, %y: f32) -> f32 {
        %first = arith.cmpf ogt, %x, %y : f32
        cf.cond_br %first, ^done(%x : f32), ^other
      ^other:
        cf.br ^done(%y : f32)
      ^done(%z: f32):
        return %z : f32
      }
      gpu.func"""
    text = kernel(
        "%a: memref<24xf32>, %out: memref<6xf32, strided<[2], offset: 1>>", body, "6, 1, 1"
    )
    a, out = np.arange(24, dtype=np.float32), np.zeros(12, np.float32)
    load(tmp_path, text.replace("gpu.func", declarations), device)(a, out, grid=1)
    assert_array_equal(out, [0, 7, 0, 19, 0, 99, 0, 21, 0, 11, 0, 23])


def test_any_byte_but_zero_is_true(device, tmp_path):
    text = """
        func.func @f(%mask: tensor<9xi1>) -> tensor<9xi32> {
          %numbers = arith.extui %mask : tensor<9xi1> to tensor<9xi32>
          return %numbers : tensor<9xi32>
        }"""
    mask = np.uint8([0, 1, 2, 0, 0, 128, 254, 255, 0])
    for function in load(tmp_path, text, device), vkrun.reference(save(tmp_path, text)):
        assert_array_equal(function(mask), mask != 0)


def test_large_constants_keep_their_values(device, tmp_path):
    """MLIR prints these in hex, and packs the booleans."""
    on, values = random(130) > 0, random(130).astype(DTYPES["bf16"])
    body = f"""
      %c0 = arith.constant 0 : index
      %on = arith.constant dense<{str(on.tolist()).lower()}> : vector<130xi1>
      %values = arith.constant dense<{values.astype(float).tolist()}> : vector<130xbf16>
      %lowest = arith.constant dense<0xFF80> : vector<130xbf16>
      %chosen = arith.select %on, %values, %lowest : vector<130xi1>, vector<130xbf16>
      vector.store %chosen, %out[%c0] : memref<130xbf16>, vector<130xbf16>
    """
    out = np.zeros_like(values)
    load(tmp_path, kernel("%out: memref<130xbf16>", body), device)(out, grid=1)
    assert_array_equal(out.astype(float), np.where(on, values.astype(float), -np.inf))


def test_switches_odd_widths_and_memrefs_of_vectors(device, tmp_path):
    window = "memref<2x2xi32, strided<[2, 1], offset: 4>>"
    body = f"""
      %c0 = index.constant 0
      %c2 = index.constant 2
      %thread = gpu.thread_id x
      %case = index.mul %thread, %c2
      %block = scf.index_switch %case -> vector<2x2xi32>
      case 2 {{
        %tail = memref.reinterpret_cast %a to offset: [4], sizes: [2, 2], strides: [2, 1]
          : memref<2x2x2xi32> to {window}
        %x = vector.load %tail[%c0, %c0] : {window}, vector<2x2xi32>
        scf.yield %x : vector<2x2xi32>
      }}
      default {{
        %whole = vector.type_cast %a : memref<2x2x2xi32> to memref<vector<2x2x2xi32>>
        %all = memref.load %whole[] : memref<vector<2x2x2xi32>>
        %x = vector.extract %all[0] : vector<2x2xi32> from vector<2x2x2xi32>
        scf.yield %x : vector<2x2xi32>
      }}
      %result = scf.execute_region -> vector<2x2xi32> {{
        %narrow = arith.trunci %block : vector<2x2xi32> to vector<2x2xi4>
        %square = arith.muli %narrow, %narrow : vector<2x2xi4>
        %wide = arith.extsi %square : vector<2x2xi4> to vector<2x2xi32>
        %first_column = vector.constant_mask [2, 1] : vector<2x2xi1>
        %x = arith.select %first_column, %block, %wide : vector<2x2xi1>, vector<2x2xi32>
        scf.yield %x : vector<2x2xi32>
      }}
      memref.store %result, %out[%thread] : memref<?xvector<2x2xi32>>
    """
    text = kernel("%a: memref<2x2x2xi32>, %out: memref<?xvector<2x2xi32>>", body, "2, 1, 1")
    out = np.zeros((2, 2, 2), np.int32)
    load(tmp_path, text, device)(np.arange(8, dtype=np.int32), out, grid=1)
    assert out.ravel().tolist() == [0, 1, 2, -7, 4, -7, 6, 1]


DOUBLE = """
    %i = gpu.block_id x
    %old = memref.load %x[%i] : memref<?xTYPE>
    %new = ADD %old, %old : TYPE
    memref.store %new, %x[%i] : memref<?xTYPE>"""


def doubling(element):
    add = "arith.addf" if element[0] == "f" else "arith.addi"
    return kernel("%x: memref<?xTYPE>", DOUBLE).replace("TYPE", element).replace("ADD", add)


@pytest.mark.parametrize("element", ["f32", "i32"])
def test_pixels_are_not_read_as_the_bits_of_wider_elements(device, tmp_path, element):
    function, pixels = load(tmp_path, doubling(element), device), np.full(8, 60, np.uint8)
    for each in function, vkrun.reference(tmp_path / "kernel.mlir"):
        for argument in pixels, device.buffer(pixels):
            with pytest.raises(vkrun.InputError, match=f"holds u8; .* has \\?x{element}"):
                each(argument, grid=2)
    x = np.array([1, 2], DTYPES[element])
    function(x.view(np.uint8).data, grid=2)
    assert x.tolist() == [2, 4]


def test_a_compiled_module_takes_the_narrow_integers_that_it_packs(device, tmp_path):
    """A device that lacks 8-bit storage gets them in 32-bit words."""
    (code,) = compile_mlir(save(tmp_path, doubling("i8")), device).modules
    double, x = vkrun.load(code, device=device), np.uint8([1, 2, 100, 4, 5])
    members = double.push_constants.keys if double.push_constants else ()
    double(x, grid=5, push=dict.fromkeys(members, 5))
    assert x.tolist() == [2, 4, 200, 8, 10]
