"""Globals, integer signs, f8, i64, TOSA and IREE's functions, as exporters write them."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import vkrun
from tests import support
from tests.compilers.mlir.helpers import f32, i32, random, save

T = "tensor<2xf32>"
GLOBALS = f"""
ml_program.global private mutable @a(dense<[1.0, 2.0]> : {T}) : {T}
ml_program.global private mutable @b : {T}
ml_program.global private mutable @calls(7 : i32) : i32
ml_program.global private @ten(dense<10.0> : {T}) : {T}
"""


def test_globals_keep_their_values_and_a_store_changes_no_loaded_tensor(loads):
    function = loads(f"""{GLOBALS}
    func.func @f(%x: {T}) -> ({T}, {T}, i32) {{
      %a = ml_program.global_load @a : {T}
      %b = ml_program.global_load @b : {T}
      %sum = arith.addf %b, %x : {T}
      ml_program.global_store @a = %sum : {T}
      ml_program.global_store @b = %a : {T}
      %new = ml_program.global_load @a : {T}
      %n = ml_program.global_load @calls : i32
      %twice = arith.addi %n, %n : i32
      ml_program.global_store @calls = %twice : i32
      return %b, %new, %n : {T}, {T}, i32
    }}""")
    a, b, x = f32(1, 2), f32(0, 0), f32(10, 20)
    for calls in 7, 14, 28:
        assert [each.tolist() for each in function(x)] == [[*b], [*b + x], calls]
        a, b = b + x, a


def test_a_global_in_a_loop_and_in_a_call(loads):
    function = loads(f"""{GLOBALS}
    func.func private @grow() {{
      %a = ml_program.global_load @a : {T}
      %ten = ml_program.global_load_const @ten : {T}
      %new = arith.mulf %a, %ten : {T}
      ml_program.global_store @a = %new : {T}
      return
    }}
    func.func @f(%n: index) -> {T} {{
      %before = ml_program.global_load @a : {T}
      affine.for %i = 0 to %n {{ func.call @grow() : () -> () }}
      return %before : {T}
    }}""")
    assert [function(n).tolist() for n in (2, 0, 1, 0)] == [[1, 2], *[[100, 200]] * 2, [1000, 2000]]


def test_two_functions_share_a_cache_whose_new_row_takes_no_copy(device, tmp_path):
    path = save(
        tmp_path,
        f"""!c = tensor<3x2xf32>
        ml_program.global private mutable @cache(dense<0.0> : !c) : !c
        func.func @put(%row: {T}, %at: index) {{
          %old = ml_program.global_load @cache : !c
          %new = tensor.insert_slice %row into %old[%at, 0] [1, 2] [1, 1] : {T} into !c
          ml_program.global_store @cache = %new : !c
          return
        }}
        func.func @get() -> !c {{
          %all = ml_program.global_load @cache : !c
          return %all : !c
        }}""",
    )
    put, get = (vkrun.load(path, entry=name, device=device) for name in ("put", "get"))
    put(f32(1, 2), 2), put(f32(3, 4), 0)
    assert get().tolist() == [[3, 4], [0, 0], [1, 2]]
    assert len(put.runner.launchers([f32(0, 0), 0])) == 1


def test_signs_stay_in_the_signature(loads):
    function = loads("""
    util.func private @halve(%x: tensor<2xi32>) -> tensor<2xi32> {
      %k = arith.constant dense<[2, 4294967295]> : tensor<2xui32>
      %bits = builtin.unrealized_conversion_cast %k : tensor<2xui32> to tensor<2xi32>
      %y = arith.divui %x, %bits : tensor<2xi32>
      util.return %y : tensor<2xi32>
    }
    util.func public @main(%s: tensor<2xsi32>, %u: tensor<i8> {iree.abi.encoding = tensor<ui8>})
        -> (tensor<2xui32>, tensor<i8> {iree.abi.encoding = tensor<ui8>}) {
      %x = tensor.bitcast %s : tensor<2xsi32> to tensor<2xi32>
      %y = util.call @halve(%x) : (tensor<2xi32>) -> tensor<2xi32>
      %r = builtin.unrealized_conversion_cast %y : tensor<2xi32> to tensor<2xui32>
      %v = arith.addi %u, %u : tensor<i8>
      util.return %r, %v : tensor<2xui32>, tensor<i8>
    }""")
    assert str(function.signature) == "(s: 2xi32, u: ui8) -> (result0: 2xui32, result1: ui8)"
    quotients, doubled = function(i32(-2, -1), np.array(100, np.uint8))
    assert (quotients.tolist(), quotients.dtype, doubled.tolist()) == ([2**31 - 1, 1], "u4", 200)


@pytest.mark.parametrize("kind", ["E5M2", "E4M3FN", "E5M2FNUZ", "E4M3FNUZ", "E4M3B11FNUZ"])
def test_every_float_of_eight_bits_converts_both_ways(loads, kind):
    dtype, narrow = getattr(ml_dtypes, f"float8_{kind.lower()}"), f"tensor<?xf8{kind}>"
    function = loads(f"""
    func.func @f(%w: {narrow}, %x: tensor<?xf32>) -> (tensor<?xf32>, {narrow}) {{
      %wide = arith.extf %w : {narrow} to tensor<?xf32>
      %short = arith.truncf %x : tensor<?xf32> to {narrow}
      return %wide, %short : tensor<?xf32>, {narrow}
    }}""")
    codes = np.arange(256, dtype=np.uint8).view(dtype)
    values = codes.astype(np.float32)
    finite = np.unique(values[np.isfinite(values)])
    finite = np.hstack([finite, 2 * finite[-1] - finite[-2]])
    middles = (finite[1:] + finite[:-1]) / 2
    near = [np.nextafter(middles, side) for side in f32(-np.inf, np.inf)]
    x = np.hstack([values, middles, *near, f32(1e30, -np.inf, -1e-30)])
    wide, short = function(codes, x)
    for found, expected in (wide, values), (short.astype("f4"), x.astype(dtype).astype("f4")):
        assert_array_equal(found, expected)
        assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[found == 0]))
    with pytest.raises(vkrun.InputError, match="holds float8_e"):
        other = ml_dtypes.float8_e4m3fn if kind == "E5M2" else ml_dtypes.float8_e5m2
        function(codes.view(other), x)


def identity(element):
    kind = f"tensor<2x{element}>"
    return f"func.func @f(%x: {kind}) -> {kind} {{ return %x : {kind} }}"


@pytest.mark.parametrize(
    ("element", "right", "wrong"),
    [
        ("ui8", [0, 255], [[1.5, 0], [256, 0], [-1, 0]]),
        ("ui64", [2**64 - 1, 2**53 + 1], [[2**64, 0]]),
        ("f8E4M3FN", [448, -0.5], [[1000, 0], [np.inf, 0]]),
        ("bf16", [np.inf, 2], [[3.4e38, 0]]),
        ("f32", [3, 0], [3.0, [np.zeros((2, 2)), np.zeros((2, 3))]]),
    ],
)
def test_python_numbers_keep_their_values_or_are_refused(device, tmp_path, element, right, wrong):
    function = vkrun.load(save(tmp_path, identity(element)), device=device)
    assert function(right).tolist() == right
    for each in wrong:
        with pytest.raises(vkrun.InputError, match="argument 0"):
            function(each)


def test_a_real_number_is_a_complex_one(loads):
    function = loads("""func.func @f(%z: complex<f32>, %y: memref<complex<f32>>) {
      memref.store %z, %y[] : memref<complex<f32>>
      return
    }""")
    function(3, y := np.array(1j, "c8"))
    assert y == 3


def test_a_buffer_knows_its_float_of_eight_bits(vulkan, tmp_path):
    function = vkrun.load(save(tmp_path, identity("f8E4M3FN")), device=vulkan)
    other = np.array([1, 2], ml_dtypes.float8_e5m2)
    buffer = vulkan.buffer(other.astype(ml_dtypes.float8_e4m3fn))
    assert buffer.numpy().tolist() == function(buffer).numpy().tolist() == [1, 2]
    for misuse in lambda: function(vulkan.buffer(other)), lambda: buffer.write(other):
        with pytest.raises(vkrun.InputError, match="holds float8_e5m2"):
            misuse()


def test_i64_converts_to_and_from_floats_exactly(device):
    function = vkrun.loads(
        """!i = tensor<?xi64> !f = tensor<?xf32>
        func.func @f(%n: !i, %x: !f, %k: i64) -> (!f, !f, !i, i64) {
          %signed = arith.sitofp %n : !i to !f
          %unsigned = arith.uitofp %n : !i to !f
          %whole = arith.fptosi %x : !f to !i
          %square = arith.muli %k, %k : i64
          return %signed, %unsigned, %whole, %square : !f, !f, !i, i64
        }""",
        device=device,
    )
    ties = [
        ((1 << 24) + odd << shift) + d for odd in (1, 3) for shift in range(39) for d in (-1, 0, 1)
    ]
    n = np.array([0, 1, -(2**63), 2**63 - 1, *ties, *(-each for each in ties)])
    x = random(200) * np.logspace(-1, 18.9, 200, dtype=np.float32)
    signed, unsigned, whole, square = function(n[::-1], x, -3_000_000_001)
    assert_array_equal(signed[::-1], n.astype(np.float32))
    assert_array_equal(unsigned[::-1], n.view(np.uint64).astype(np.float32))
    assert_array_equal(whole, x.astype(np.int64))
    assert square == 3_000_000_001**2


def test_tosa_needs_no_pipeline(loads):
    function = loads("""
    func.func @main(%x: tensor<1x2x3xf32>, %w: tensor<1x3x4xf32>) -> tensor<2x1xf32> {
      %zero = "tosa.const"() <{values = dense<0.0> : tensor<1xf32>}> : () -> tensor<1xf32>
      %p = tosa.matmul %x, %w, %zero, %zero
        : (tensor<1x2x3xf32>, tensor<1x3x4xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<1x2x4xf32>
      %shape = tosa.const_shape {values = dense<[2, 4]> : tensor<2xindex>} : () -> !tosa.shape<2>
      %rows = tosa.reshape %p, %shape : (tensor<1x2x4xf32>, !tosa.shape<2>) -> tensor<2x4xf32>
      %y = tosa.reduce_max %rows {axis = 1 : i32} : (tensor<2x4xf32>) -> tensor<2x1xf32>
      return %y : tensor<2x1xf32>
    }""")
    x, w = random(1, 2, 3), random(1, 3, 4)
    assert np.allclose(function(x, w), (x @ w)[0].max(1, keepdims=True), atol=1e-6)


@pytest.mark.parametrize(
    "type_, op, command",
    [
        ("!torch.vtensor<[2],f32>", "torch.aten.tanh", "torch-mlir-opt 'a b.mlir' --torchdynamo-"),
        (T, "stablehlo.tanh", "iree-opt 'a b.mlir' --iree-stablehlo-input-transformation-pipeline"),
    ],
)
def test_a_dialect_of_another_project_gets_its_converting_command(
    driver, tmp_path, type_, op, command
):
    text = f"func.func @f(%x: {type_}) {{\n%y = {op} %x : {type_}\nreturn }}"
    (tmp_path / "a b.mlir").write_text(text)
    support.cli("a b.mlir", "--args", "2xf32", status=2, says=[command], cwd=tmp_path)


def test_comparing_with_a_constant_of_f64_needs_no_f64(device):
    tests = {"ogt": np.greater, "oge": np.greater_equal, "olt": np.less, "ole": np.less_equal}
    cases = [*((name, limit) for name in tests for limit in (0.1, 0.7, 0.5)), ("oeq", 0.5)]
    lines = [
        f"%k{n} = arith.constant {limit} : f64 %y{n} = arith.cmpf {name}, %w, %k{n} : f64"
        for n, (name, limit) in enumerate(cases)
    ]
    results, type_ = ", ".join(f"%y{n}" for n in range(len(cases))), f"tensor<{len(cases)}xi1>"
    function = vkrun.loads(
        f"""func.func @f(%x: f32) -> {type_} {{
          %w = arith.extf %x : f32 to f64 {" ".join(lines)}
          %all = tensor.from_elements {results} : {type_}
          return %all : {type_}
        }}""",
        device=device,
    )
    assert "Float64" not in function.runner.executable.features
    near = f32(0.1, 0.7, 0.5)
    for x in np.hstack([near, *(np.nextafter(near, side) for side in f32(0, 1))]).tolist():
        assert function(x).tolist() == [tests.get(name, np.equal)(x, k) for name, k in cases]
