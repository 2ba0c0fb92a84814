"""Functions of linalg ops and launches, which choose their own grids."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import vkrun
from tests.compilers.mlir.helpers import compile_to_spirv, load, random, save, shaped
from vkrun.compilers.cached import is_host_program


def tensor(*shape):
    return shaped("tensor", shape, "f32")


def filled(name, type_):
    return (
        f"%{name}_value = arith.constant 0.0 : f32\n%{name}_empty = tensor.empty() : {type_}\n"
        f"%{name} = linalg.fill ins(%{name}_value : f32) outs(%{name}_empty : {type_}) -> {type_}"
    )


def dispatches(folder, text, device):
    return len(compile_to_spirv(save(folder, text), device))


def dense_layer(m, k, n):
    a, b, bias, out = tensor(m, k), tensor(k, n), tensor(n), tensor(m, n)
    return f"""
    func.func @layer(%a: {a}, %b: {b}, %bias: {bias}, %c: {out}) -> {out} {{
      %zero = arith.constant 0.0 : f32
      %zeros = linalg.fill ins(%zero : f32) outs(%c : {out}) -> {out}
      %product = linalg.matmul ins(%a, %b : {a}, {b}) outs(%zeros : {out}) -> {out}
      %result = linalg.generic {{
        indexing_maps = [affine_map<(i, j) -> (j)>, affine_map<(i, j) -> (i, j)>],
        iterator_types = ["parallel", "parallel"]
      }} ins(%bias : {bias}) outs(%product : {out}) {{
      ^body(%offset: f32, %sum: f32):
        %shifted = arith.addf %sum, %offset : f32
        %positive = arith.maximumf %shifted, %zero : f32
        linalg.yield %positive : f32
      }} -> {out}
      return %result : {out}
    }}"""


@pytest.mark.parametrize(
    ("declared", "shapes"),
    [
        ((72, 20, 44), [(72, 20, 44)]),
        ((3, 600, 5), [(3, 600, 5)]),
        (("?", "?", "?"), [(37, 5, 70), (1, 1, 1), (9, 0, 2), (0, 3, 3)]),
    ],
)
def test_a_matmul_fuses_with_its_fill_and_its_consumer(device, tmp_path, declared, shapes):
    layer = load(tmp_path, dense_layer(*declared), device)
    assert dispatches(tmp_path, dense_layer(*declared), device) == 1
    for m, k, n in shapes:
        a, b, bias, c = random(m, k), random(k, n), random(n), random(m, n)
        layer(a, b, bias, c)
        assert_allclose(c, np.maximum(a.astype(float) @ b + bias, 0), atol=1e-4)


def test_dynamic_sizes_must_agree(device, tmp_path):
    layer, c = load(tmp_path, dense_layer("?", "?", "?"), device), random(4, 6)
    with pytest.raises(vkrun.InputError, match=r'line 5: dimension 0 of "b" is 3, .* make it 5'):
        layer(random(4, 5), random(3, 6), random(6), c)
    assert_array_equal(c, random(4, 6))
    with pytest.raises(vkrun.InputError, match="chooses its own grid"):
        layer(random(4, 5), random(5, 6), random(6), c, grid=1)


def test_a_dynamic_result_must_have_the_size_that_the_function_gives_it(device, tmp_path):
    text = """
    func.func @f(%n: index, %x: f32) -> tensor<?xf32> {
      %empty = tensor.empty(%n) : tensor<?xf32>
      %full = linalg.fill ins(%x : f32) outs(%empty : tensor<?xf32>) -> tensor<?xf32>
      return %full : tensor<?xf32>
    }"""
    fill, out = load(tmp_path, text, device), random(5)
    with pytest.raises(vkrun.InputError, match='the result of "f" is 9xf32'):
        fill(9, 2.0, out)
    fill(5, 2.0, out)
    assert out.tolist() == [2] * 5


def test_a_tiled_forall_runs_one_tile_in_each_invocation(device, tmp_path):
    whole, tile = tensor(6, 10), tensor(2, 5)
    text = f"""
    func.func @f(%a: {whole}, %b: {whole}) -> {whole} {{
      %sum = scf.forall (%i, %j) = (0, 0) to (6, 10) step (2, 5) shared_outs(%o = %b) -> {whole} {{
        %x = tensor.extract_slice %a[%i, %j] [2, 5] [1, 1] : {whole} to {tile}
        %y = tensor.extract_slice %o[%i, %j] [2, 5] [1, 1] : {whole} to {tile}
        %z = linalg.sub ins(%x, %y : {tile}, {tile}) outs(%y : {tile}) -> {tile}
        scf.forall.in_parallel {{
          tensor.parallel_insert_slice %z into %o[%i, %j] [2, 5] [1, 1] : {tile} into {whole}
        }}
      }}
      return %sum : {whole}
    }}"""
    a, b = random(2, 6, 10)
    assert_array_equal(load(tmp_path, text, device)(a, b), a - b)


def test_a_launch_with_affine_ops_and_memory_of_its_own(device, tmp_path):
    text = """
    func.func @f(%a: memref<4x4xf32>, %b: memref<4x4xf32>) {
      %c1 = arith.constant 1 : index
      %c4 = arith.constant 4 : index
      gpu.launch blocks(%i, %j, %k) in (%gx = %c1, %gy = %c1, %gz = %c1)
                 threads(%x, %y, %z) in (%sx = %c4, %sy = %c4, %sz = %c1)
                 workgroup(%shared: memref<16xf32, 3>) private(%own: memref<1xf32, 5>) {
        %flat = affine.linearize_index [%y, %x] by (4, 4) : index
        %mirrored = affine.apply affine_map<(i, j) -> (15 - i * 4 - j)>(%x, %y)
        %given = memref.load %a[%y, %x] : memref<4x4xf32>
        memref.store %given, %shared[%flat] : memref<16xf32, 3>
        gpu.barrier
        %taken = memref.load %shared[%mirrored] : memref<16xf32, 3>
        memref.store %taken, %own[%k] : memref<1xf32, 5>
        %kept = memref.load %own[%k] : memref<1xf32, 5>
        memref.store %kept, %b[%y, %x] : memref<4x4xf32>
        gpu.terminator
      }
      return
    }"""
    a, b = random(2, 4, 4)
    load(tmp_path, text, device)(a, b)
    assert_array_equal(b, a[::-1, ::-1].T)


def convolve(image, filters):
    windows = np.lib.stride_tricks.sliding_window_view(image, (3, 2), (1, 2))[:, ::2, ::2]
    return np.einsum("nhwcij,ijcf->nhwf", windows, filters)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


STRIDES = "{strides = dense<2> : tensor<2xi64>, dilations = dense<1> : tensor<2xi64>}"
# The op, the shapes of its inputs %0 and %1, and what it computes. $0, $1 and $R are the types.
OPS = [
    (
        "linalg.batch_matmul ins(%0, %1 : $0, $1) outs(%out : $R) -> $R",
        [(3, 5, 7), (3, 7, 9)],
        np.matmul,
    ),
    ("linalg.matvec ins(%0, %1 : $0, $1) outs(%out : $R) -> $R", [(70, 260), (260,)], np.matmul),
    ("linalg.dot ins(%0, %1 : $0, $1) outs(%out : $R) -> $R", [(300_001,), (300_001,)], np.dot),
    (
        f"linalg.conv_2d_nhwc_hwcf {STRIDES} ins(%0, %1 : $0, $1) outs(%out : $R) -> $R",
        [(2, 9, 8, 3), (3, 2, 3, 5)],
        convolve,
    ),
    (
        "linalg.transpose ins(%0 : $0) outs(%out : $R) permutation = [2, 0, 1]",
        [(3, 5, 6)],
        lambda x: x.transpose(2, 0, 1),
    ),
    (
        "linalg.broadcast ins(%0 : $0) outs(%out : $R) dimensions = [1]",
        [(7,)],
        lambda x: np.repeat(x[:, None], 3, 1),
    ),
    (
        "linalg.reduce { arith.addf } ins(%0 : $0) outs(%out : $R) dimensions = [0]",
        [(200, 66)],
        lambda x: x.sum(0),
    ),
    (
        "linalg.reduce { arith.maximumf } ins(%0 : $0) outs(%out : $R) dimensions = [0]",
        [(70_001, 64)],
        lambda x: x.max(0),
    ),
    (
        "linalg.reduce { arith.maximumf } ins(%0 : $0) outs(%out : $R) dimensions = [0, 2]",
        [(150, 2, 3)],
        lambda x: x.max((0, 2)),
    ),
    (
        "linalg.map { arith.mulf } ins(%0, %1 : $0, $1) outs(%out : $R)",
        [(2, 1, 3, 5)] * 2,
        np.multiply,
    ),
    ("linalg.softmax dimension(1) ins(%0 : $0) outs(%out : $R) -> $R", [(5, 300)], softmax),
    ("linalg.softmax dimension(1) ins(%0 : $0) outs(%out : $R) -> $R", [(2, 7, 3)], softmax),
    (
        "linalg.pack %0 inner_dims_pos = [0] inner_tiles = [2] into %out : $0 -> $R",
        [(6, 5)],
        lambda x: x.reshape(3, 2, 5).transpose(0, 2, 1),
    ),
    ("tensor.concat dim(1) %0, %1 : ($0, $1) -> $R", [(3, 2), (3, 5)], lambda *x: np.hstack(x)),
    (
        "tensor.pad %0 low[1, 0] high[0, 2] {\n^body(%i: index, %j: index):\n"
        "tensor.yield %out_value : f32\n} : $0 to $R",
        [(3, 5)],
        lambda x: np.pad(x, [(1, 0), (0, 2)]),
    ),
    ("tensor.extract_slice %0[1, 1] [2, 3] [3, 2] : $0 to $R", [(6, 7)], lambda x: x[1::3, 1::2]),
    ("tensor.collapse_shape %0 [[0, 1], [2]] : $0 into $R", [(2, 3, 4)], lambda x: x.reshape(6, 4)),
    ("arith.subf %0, %1 : $R", [(5, 3), (5, 3)], np.subtract),
]


@pytest.mark.parametrize(
    ("op", "shapes", "function"), OPS, ids=[each[0].split()[0] for each in OPS]
)
def test_one_op(device, tmp_path, op, shapes, function):
    inputs = [random(*shape) + np.float32(n / 8) for n, shape in enumerate(shapes)]
    expected = function(*(each.astype(float) for each in inputs))
    result = tensor(*expected.shape)
    arguments = ", ".join(f"%{n}: ${n}" for n in range(len(shapes)))
    text = f"func.func @f({arguments}) -> $R {{\n{filled('out', result)}\n"
    text += f"%r = {op}\nreturn %r : $R\n}}"
    for mark, type_ in [("R", result), *enumerate(tensor(*shape) for shape in shapes)]:
        text = text.replace(f"${mark}", type_)
    out, given = np.full(expected.shape, 99, np.float32), [each.copy() for each in inputs]
    load(tmp_path, text, device)(*given, out)
    assert_allclose(out, expected, rtol=2e-5, atol=2e-5)
    for before, after in zip(inputs, given, strict=True):
        assert_array_equal(after, before)


def test_results_go_to_their_own_arguments_or_to_new_ones(device, tmp_path):
    square = tensor(6, 6)
    text = f"""
    func.func private @flip(%x: {square}, %into: {square}) -> {square} {{
      %y = linalg.transpose ins(%x : {square}) outs(%into : {square}) permutation = [1, 0]
      return %y : {square}
    }}
    func.func @f(%a: {square}, %b: {square}) -> ({square}, f32, {square}) {{
      %c1 = arith.constant 1 : index
      %sum = linalg.matmul ins(%a, %a : {square}, {square}) outs(%b : {square}) -> {square}
      %flipped = func.call @flip(%sum, %a) : ({square}, {square}) -> {square}
      %one = tensor.extract %sum[%c1, %c1] : {square}
      return %flipped, %one, %a : {square}, f32, {square}
    }}"""
    function = load(tmp_path, text, device)
    assert [each.name for each in function.parameters] == ["a", "b", *(f"result{n}" for n in "012")]
    assert [each.written for each in function.parameters] == [False, False, True, True, True]
    (a, b, old), one = random(3, 6, 6), np.zeros((), np.float32)
    first, second, _ = random(3, 6, 6).astype(float)
    function(a, b, a, one, old)
    assert_allclose(a, (first @ first + second).T, atol=1e-5)
    assert_allclose(one, (first @ first + second)[1, 1], atol=1e-5)
    assert_array_equal([b, old], [second, first])


CHAIN = f"""
func.func @chain(%x: {tensor(9, 9)}, %steps: index) -> {tensor(9, 9)} {{
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %weights = arith.constant dense<{np.eye(9, k=1).tolist()}> : {tensor(9, 9)}
  %last = scf.for %i = %c0 to %steps step %c1 iter_args(%y = %x) -> {tensor(9, 9)} {{
    {filled("zeros", tensor(9, 9))}
    %moved = linalg.matmul ins(%y, %weights : {tensor(9, 9)}, {tensor(9, 9)})
      outs(%zeros : {tensor(9, 9)}) -> {tensor(9, 9)}
    %next = linalg.transpose ins(%moved : {tensor(9, 9)}) outs(%y : {tensor(9, 9)})
      permutation = [1, 0]
    scf.yield %next : {tensor(9, 9)}
  }}
  return %last : {tensor(9, 9)}
}}"""


def test_a_loop_of_dispatches_stays_on_the_device(device, tmp_path):
    chain, expected = load(tmp_path, CHAIN, device), random(9, 9)
    x = device.buffer(expected)
    chain(x, 0, x)
    assert_array_equal(x.numpy(), expected)
    chain(x, 3, x)
    with device.record() as graph:  # Which refuses a launch on host memory.
        chain(x, 3, x)
    graph()
    for _ in range(6):
        expected = (expected @ np.eye(9, k=1)).T
    assert_array_equal(x.numpy(), expected)


def test_temporaries_work_on_every_backend(each_device, tmp_path):
    x = random(9, 9)
    load(tmp_path, CHAIN, each_device)(x, 1, x)
    assert_array_equal(x, (random(9, 9) @ np.eye(9, k=1)).T)


def test_a_body_may_index_gather_and_branch(device, tmp_path):
    text = """
    #same = affine_map<(i) -> (i)>
    #all = affine_map<(i) -> ()>
    func.func @f(%table: memref<?xf32>, %out: memref<?xf32>, %best: memref<f32>, %at: memref<i32>) {
      %c3 = arith.constant 3 : index
      linalg.generic {indexing_maps = [#same], iterator_types = ["parallel"]}
          outs(%out : memref<?xf32>) {
      ^body(%unused: f32):
        %i = linalg.index 0 : index
        %j = arith.muli %i, %c3 : index
        %x = memref.load %table[%j] : memref<?xf32>
        linalg.yield %x : f32
      }
      linalg.generic {indexing_maps = [#same, #all, #all], iterator_types = ["reduction"]}
          ins(%out : memref<?xf32>) outs(%best, %at : memref<f32>, memref<i32>) {
      ^body(%x: f32, %largest: f32, %place: i32):
        %larger = arith.cmpf ogt, %x, %largest : f32
        %i = linalg.index 0 : index
        %next:2 = scf.if %larger -> (f32, i32) {
          %here = arith.index_cast %i : index to i32
          scf.yield %x, %here : f32, i32
        } else {
          scf.yield %largest, %place : f32, i32
        }
        linalg.yield %next#0, %next#1 : f32, i32
      }
      return
    }"""
    table, out, best, at = random(601), random(201), np.array(-9, "f4"), np.array(-1, "i4")
    load(tmp_path, text, device)(table, out, best, at)
    assert_array_equal(out, table[::3])
    assert (best, at) == (out.max(), out.argmax())


def test_a_consumer_of_other_elements_waits_for_the_next_dispatch(device, tmp_path):
    text = """
    func.func @f(%x: memref<300xf32>, %out: memref<300xf32>) {
      linalg.add ins(%x, %x : memref<300xf32>, memref<300xf32>) outs(%x : memref<300xf32>)
      linalg.generic {
        indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> ((i * 7) mod 300)>,
                         affine_map<(i) -> (i)>],
        iterator_types = ["parallel"]
      } ins(%x, %x : memref<300xf32>, memref<300xf32>) outs(%out : memref<300xf32>) {
      ^body(%a: f32, %b: f32, %unused: f32):
        %c = arith.subf %a, %b : f32
        linalg.yield %c : f32
      }
      return
    }"""
    x, out = random(300), random(300)
    load(tmp_path, text, device)(x, out)
    assert_array_equal(out, x - x[np.arange(300) * 7 % 300])
    assert dispatches(tmp_path, text, device) == 2


def test_launches_take_the_arguments_of_the_function_in_its_order(device, tmp_path):
    text = """
    module attributes {gpu.container_module} {
    gpu.module @m {
      gpu.func @add(%to: memref<?xf32>, %n: f32) kernel {
        %i = gpu.block_id x
        %x = memref.load %to[%i] : memref<?xf32>
        %y = arith.addf %x, %n : f32
        memref.store %y, %to[%i] : memref<?xf32>
        gpu.return
      }
    }
    func.func @main(%out: memref<?xf32>, %scale: f32, %x: memref<?xf32>, %shifts: i1) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %n = memref.dim %x, %c0 : memref<?xf32>
      %scaled = memref.alloc(%n) : memref<?xf32>
      gpu.launch blocks(%i, %j, %k) in (%gx = %n, %gy = %c1, %gz = %c1)
                 threads(%t, %u, %v) in (%sx = %c1, %sy = %c1, %sz = %c1) {
        %a = memref.load %x[%i] : memref<?xf32>
        %b = arith.mulf %a, %scale : f32
        memref.store %b, %scaled[%i] : memref<?xf32>
        gpu.terminator
      }
      %first = memref.load %scaled[%c0] : memref<?xf32>
      scf.if %shifts {
        gpu.launch_func @m::@add blocks in (%n, %c1, %c1) threads in (%c1, %c1, %c1)
          args(%scaled : memref<?xf32>, %first : f32)
      }
      scf.parallel (%i) = (%c1) to (%n) step (%c1) {
        %a = memref.load %scaled[%i] : memref<?xf32>
        memref.store %a, %out[%i] : memref<?xf32>
      }
      memref.dealloc %scaled : memref<?xf32>
      return
    }}"""
    function = load(tmp_path, text, device)
    assert not is_host_program(tmp_path / "kernel.mlir")
    for size, shifts in (70, True), (9, False):
        x, out = random(size), np.zeros(size, np.float32)
        function(out, 2, x, shifts)
        assert_array_equal(out, [0, *(2 * x[1:] + 2 * x[0] * shifts)])


@pytest.mark.skipif("TESTS_CHECK" in os.environ, reason="its shadow is larger than any buffer")
def test_more_workgroups_than_one_axis_of_the_grid_holds(device, tmp_path):
    text = """
    func.func @f(%x: memref<?xi8>) {
      %one = arith.constant 1 : i8
      linalg.fill ins(%one : i8) outs(%x : memref<?xi8>)
      return
    }"""
    x = np.zeros(65_536 * 256 + 3, np.int8)
    load(tmp_path, text, device)(x)
    assert x.all()


def test_a_destination_may_share_memory_with_an_input(device, tmp_path):
    text = """!t = tensor<4x4xf32>
    func.func @f(%a: !t, %b: !t, %c: !t) -> !t {
      %r = linalg.matmul ins(%a, %b : !t, !t) outs(%c : !t) -> !t
      return %r : !t
    }"""
    function, rows = load(tmp_path, text, device), np.ones((8, 4), np.float32)
    a, buffer = rows[:4], device.buffer(rows[:4])
    for first, written in (
        (a, a),
        (a, rows[3:7]),
        (a.T, memoryview(a)),
        (vkrun.MemRef(a.ctypes.data, a.nbytes), a),
        (buffer, buffer),
    ):
        function(first, np.ones((4, 4), np.float32), written)
        assert (np.asarray(written) == 5).all()
        rows[:] = 1
    function(rows[::2], rows[::2], rows[1::2])  # Inputs may be one, and these rows only interleave.
    assert rows[:, 0].tolist() == [1, 5] * 4


def test_a_slice_must_lie_inside_its_tensor(device, tmp_path):
    text = """func.func @f(%a: tensor<?xf32>, %first: index, %n: index) -> tensor<?xf32> {
      %r = tensor.extract_slice %a[%first][%n][2] : tensor<?xf32> to tensor<?xf32>
      return %r : tensor<?xf32>
    }"""
    function, a, result = load(tmp_path, text, device), random(10), np.zeros(3, np.float32)
    function(a, 5, 3, result)
    function(a, 10, 0, result[:0])
    for first, reached in (6, 10), (-2, -2):
        message = f'line 2: a slice reaches index {reached}, but dimension 0 of "a" is 10'
        with pytest.raises(vkrun.InputError, match=message):
            function(a, first, 3, result)
    assert_array_equal(result, a[5::2])


def test_a_slice_may_start_at_a_loaded_offset(device, tmp_path):
    text = """func.func @f(%a: tensor<10xf32>, %at: tensor<index>) -> tensor<3xf32> {
      %first = tensor.extract %at[] : tensor<index>
      %r = tensor.extract_slice %a[%first][3][1] : tensor<10xf32> to tensor<3xf32>
      return %r : tensor<3xf32>
    }"""
    a, result = random(10), np.zeros(3, np.float32)
    load(tmp_path, text, device)(a, np.array(4, np.int32), result)
    assert_array_equal(result, a[4:7])


@pytest.mark.parametrize("size", ["5", "?"])
@pytest.mark.parametrize("updates", [False, True])
def test_one_tensor_may_be_returned_twice(device, tmp_path, size, updates):
    op = "linalg.add ins(%a, %a : !t, !t) outs(%a : !t) ->" if updates else "arith.addf %a, %a :"
    text = f"""!t = tensor<{size}xf32>
    func.func @f(%a: !t) -> (!t, !t) {{
      %r = {op} !t
      return %r, %r : !t, !t
    }}"""
    arrays = [random(5), *np.zeros((2, 5), np.float32)]
    load(tmp_path, text, device)(*arrays)
    assert_array_equal(arrays[-2:], [2 * random(5)] * 2)
    assert (arrays[0] == random(5)).all()


def test_the_host_works_out_a_signed_remainder(device, tmp_path):
    text = """func.func @f(%n: i32, %d: i32, %expected: i32) {
      %r = arith.remsi %n, %d : i32
      %same = arith.cmpi eq, %r, %expected : i32
      cf.assert %same, "differs"
      return
    }"""
    function = load(tmp_path, text, device)
    for operands in (-(2**31), 3, -2), (7, -4, 3), (-7, -(2**31), -7):
        function(*operands)
    with pytest.raises(vkrun.InputError, match="differs"):
        function(-(2**31), 3, 2)


@pytest.mark.parametrize(("first", "second"), [("0, i", "3, i"), ("0, i", "i, 0")])
def test_an_op_may_write_one_memref_through_two_maps(device, tmp_path, first, second):
    text = f"""
    func.func @f(%x: memref<4xf32>, %y: memref<4x4xf32>) {{
      linalg.generic {{
        indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> ({first})>,
                         affine_map<(i) -> ({second})>],
        iterator_types = ["parallel"]
      }} ins(%x : memref<4xf32>) outs(%y, %y : memref<4x4xf32>, memref<4x4xf32>) {{
      ^body(%own: f32, %old: f32, %other: f32):
        %square = arith.mulf %own, %own : f32
        linalg.yield %own, %square : f32, f32
      }}
      return
    }}"""
    x, expected = np.float32([1, 2, 3, 4]), np.zeros((4, 4), np.float32)
    expected[0] = x
    expected[np.s_[3] if second == "3, i" else np.s_[:, 0]] = x * x
    load(tmp_path, text, device)(x, y := np.zeros_like(expected))
    assert_array_equal(y, expected)
