"""Every candidate schedule, those for GPUs too, against NumPy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import vkrun
from tests.compilers.mlir.helpers import DTYPES, each_schedule, load, random, save, small_integers
from tests.compilers.mlir.models import ModelWriter
from vkrun.api.compilation import compile_mlir
from vkrun.compilers.mlir.strategies import gpu
from vkrun.spirv.generated_grammar import Op, StorageClass
from vkrun.spirv.parsing import parse


def product(spec, sizes, element="f32", total="f32", dynamic=""):
    """An einsum that adds to its last argument, and then has a bias and a ReLU."""
    w = ModelWriter()
    inputs, result = spec.split("->")

    def argument(letters, type_):
        return w.argument(["?" if x in dynamic else sizes[x] for x in letters], type_)

    a, b = (argument(letters, element) for letters in inputs.split(","))
    bias, out = argument(result[-1], total), argument(result, total)
    summed = w.contract(spec, a, b, out)
    relu = """%s = arith.addf %x0, %x1 : {t}
        %z = arith.constant 0.0 : {t}
        %y = arith.maximumf %s, %z : {t}"""
    return w.text(w.generic(f"{result},{result[-1]}->{result}", [summed, bias], summed, relu))


@pytest.mark.parametrize(
    ("spec", "sizes", "options"),
    [
        ("mk,kn->mn", {"m": 72, "k": 50, "n": 68}, {}),
        ("km,nk->mn", {"m": 37, "k": 19, "n": 75}, {}),
        ("bmk,bnk->bnm", {"b": 2, "m": 40, "k": 36, "n": 32}, {"element": "f16"}),
        ("mk,kn->mn", {"m": 35, "k": 21, "n": 9}, {"dynamic": "mkn"}),
        ("nk,k->n", {"n": 16, "k": 1001}, {}),
    ],
    ids=["plain", "transposed-odd", "batched-f16", "dynamic", "matrix-vector"],
)
def test_a_contraction_is_exact_with_each_schedule(family, tmp_path, spec, sizes, options):
    (first, second), result = spec.split("->")[0].split(","), spec.split("->")[1]
    dtype = DTYPES[options.get("element", "f32")]
    a, b, bias, start = (
        small_integers(seed, [sizes[x] for x in letters], type_)
        for seed, (letters, type_) in enumerate(
            [(first, dtype), (second, dtype), (result[-1], "f4"), (result, "f4")]
        )
    )
    expected = np.maximum(np.einsum(spec, a, b, dtype=float) + start + bias, 0)
    for function in each_schedule(save(tmp_path, product(spec, sizes, **options)), family):
        function(a, b, bias, out := start.copy())
        assert_array_equal(out, expected, err_msg=str(function.runner.executable.schedules))


@pytest.mark.parametrize(("groups", "stride", "side"), [(1, 1, 14), (2, 2, 11)])
def test_a_convolution_is_exact_with_each_schedule(family, tmp_path, groups, stride, side):
    x = small_integers(0, (2, groups, 3, side, side), "f4")
    filters = small_integers(1, (groups, 12, 3, 3, 3), "f4")
    windows = sliding_window_view(x, (3, 3), (3, 4))[:, :, :, ::stride, ::stride]
    expected = np.einsum("ngcyxij,gfcij->ngfyx", windows, filters)
    w = ModelWriter()
    operands = w.argument(x.shape), w.argument(filters.shape), w.filled(expected.shape, 0.0)
    spec = f"n;g;c;y * {stride} + i;x * {stride} + j,gfcij->ngfyx"
    for function in each_schedule(save(tmp_path, w.text(w.contract(spec, *operands))), family):
        function(x, filters, out := np.empty_like(expected))
        assert_array_equal(out, expected, err_msg=str(function.runner.executable.schedules))


def test_a_window_of_one_row_over_one_vector(device, tmp_path):
    w, x, taps = ModelWriter(), small_integers(0, (1, 10), "f4"), small_integers(1, (1, 3), "f4")
    operands = w.argument(x.shape), w.argument(taps.shape), w.filled([8], 0.0)
    function = load(tmp_path, w.text(w.contract("c;x + i,ci->x", *operands)), device)
    assert_array_equal(function(x, taps), np.correlate(x[0], taps[0]))


def test_gpus_get_workgroup_memory_and_the_matrices_that_they_have(device, tmp_path, monkeypatch):
    selection = device.engine.selection
    monkeypatch.setattr(selection, "quirks", selection.quirks._replace(runs_on_the_cpu=False))
    path = save(tmp_path, product("mk,kn->mn", dict.fromkeys("mkn", 64), "f16"))
    [code] = compile_mlir(path, device).modules
    [entry] = vkrun.reflect(code).entry_points
    assert entry.workgroup_bytes > 0
    assert bool(entry.cooperative_matrices) == bool(device.engine.target.cooperative_matrices)


@pytest.mark.parametrize("element", ["f32", "f16"])
def test_the_largest_blocks_are_exact(device, tmp_path, monkeypatch, element):
    selection = device.engine.selection
    monkeypatch.setattr(selection, "quirks", selection.quirks._replace(runs_on_the_cpu=False))
    if device.engine.quirks.lacks_scalar_code:
        pytest.skip("this driver takes long to compile them")
    monkeypatch.setattr(gpu, "_WIDE_SUBGROUP", 0)
    monkeypatch.setattr(gpu, "_SHAPES", gpu._SHAPES[:1])
    a, b = (small_integers(n, x, DTYPES[element]) for n, x in enumerate([(130, 40), (40, 136)]))
    function = load(tmp_path, product("mk,kn->mn", {"m": 130, "k": 40, "n": 136}, element), device)
    function(a, b, np.zeros(136, "f4"), out := np.ones((130, 136), "f4"))
    assert_array_equal(out, np.maximum(a.astype(float) @ b + 1, 0))
    assert "128x128" in function.runner.executable.schedules[0]


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


@pytest.mark.parametrize("shape", [(20, 256), (17, 131), (70, 12)])
def test_softmax_is_one_dispatch_with_no_temporary(family, tmp_path, shape):
    w, x = ModelWriter(), random(*shape) * 9
    path = save(tmp_path, w.text(w.softmax(w.argument(shape))))
    for function in each_schedule(path, family):
        function(x, out := np.empty_like(x))
        assert_allclose(out, softmax(x.astype(float)), rtol=2e-5)
        assert (
            len(function.runner.executable.modules),
            function.runner.planner.temporaries.nbytes,
        ) == (1, 0)


@pytest.mark.parametrize("op", ["softmax", "layernorm"])
def test_a_row_is_reduced_in_one_subgroup_with_no_barrier(family, tmp_path, op):
    w = ModelWriter()
    rows = w.argument((64, 384))
    text = w.text(w.softmax(rows) if op == "softmax" else w.layernorm(rows, statistics="f32"))
    [code] = compile_mlir(save(tmp_path, text), family).modules
    assert not any(parse(code).find(Op.ControlBarrier))
    assert vkrun.reflect(code).entry_points[0].local_size == (
        family.engine.target.subgroup_size,
        1,
        1,
    )


def test_a_loop_carries_each_value_in_one_phi(device, tmp_path):
    path = save(tmp_path, product("mk,kn->mn", {"m": 4, "k": 4096, "n": 8}))
    modules = [*map(parse, compile_mlir(path, device).modules)]
    assert {len(phi.incoming) for module in modules for phi in module.find(Op.Phi)} == {2}
    classes = {x.storage_class for module in modules for x in module.find(Op.Variable)}
    assert StorageClass.Function not in classes


def test_an_expensive_producer_is_not_recomputed_inside_a_matmul(device, tmp_path):
    w = ModelWriter()
    x, weights = w.argument((32, 48)), w.argument((40, 48))
    executable = compile_mlir(save(tmp_path, w.text(w.linear(w.gelu(x), weights))), device)
    has_loops = [any(parse(code).find(Op.LoopMerge)) for code in executable.modules]
    assert has_loops == [False, True]  # The transposed weights get no dispatch of their own.


def test_each_schedule_takes_the_terms_that_unrolling_leaves_once(device, tmp_path):
    w, matrix, vector = ModelWriter(), small_integers(0, (8, 10), "f4"), small_integers(1, 10, "f4")
    text = w.text(w.contract("nk,k->n", w.argument((8, 10)), w.argument([10]), w.filled([8], 0.0)))
    for function in each_schedule(save(tmp_path, text), device, count=4):
        function(matrix, vector, out := np.empty(8, np.float32))
        assert_array_equal(out, matrix @ vector, err_msg=str(function.runner.executable.schedules))


@pytest.mark.parametrize("length", [1001, 1004])
def test_the_last_tile_of_a_call_in_place_reads_only_its_own(family, tmp_path, length):
    text = f"""
    !m = memref<{length}xf32>
    func.func @f(%x: !m, %y: !m) {{
      linalg.map ins(%x : !m) outs(%y : !m) (%a: f32, %old: f32) {{
        %zero = arith.constant 0.0 : f32
        %is_positive = arith.cmpf ogt, %a, %zero : f32
        cf.assert %is_positive, "it was read after it was written"
        %b = arith.negf %a : f32
        linalg.yield %b : f32
      }}
      return
    }}"""
    load(tmp_path, text, family)(x := np.ones(length, np.float32), x)
    assert (x == -1).all()


def test_loops_that_are_unrolled_differently_wait_for_each_other(device_name, tmp_path):
    text = """
    !x = memref<64x256xf32>
    !y = memref<64x?xf32>
    !sums = memref<64xf32>
    #all = affine_map<(i, j) -> (i, j)>
    func.func @f(%x: !x, %first: !sums, %y: !y, %second: !sums) {
      linalg.reduce {arith.addf} ins(%x : !x) outs(%first : !sums) dimensions = [1]
      linalg.generic {indexing_maps = [#all, affine_map<(i, j) -> (i)>, #all],
          iterator_types = ["parallel", "parallel"]} ins(%x, %first : !x, !sums) outs(%y : !y) {
      ^body(%a: f32, %sum: f32, %old: f32):
        %b = arith.addf %a, %sum : f32
        linalg.yield %b : f32
      }
      linalg.reduce {arith.addf} ins(%y : !y) outs(%second : !sums) dimensions = [1]
      return
    }"""
    (x, y), (first, second) = np.ones((2, 64, 256), "f4"), np.zeros((2, 64), "f4")
    with vkrun.Device(device_name, check=True) as device:
        load(tmp_path, text, device)(x, first, y, second)
    assert (second == 257 * 256).all()


def test_an_op_with_an_effect_is_not_repeated_for_its_users(device, tmp_path):
    w = ModelWriter()
    x = w.argument((4, 4))
    counting = """%one = arith.constant 1 : i32
        %old = memref.atomic_rmw addi %one, %count[] : (i32, memref<i32>) -> i32
        %y = arith.negf %x0 : f32"""
    counted = w.each(counting, x)
    text = w.text(w.binary("addf", w.with_number("mulf", counted, 2), counted))
    function = load(tmp_path, text.replace("@main(", "@main(%count: memref<i32>, "), device)
    function(count := np.zeros((), np.int32), random(4, 4), np.empty((4, 4), np.float32))
    assert count == 16


def test_a_transposition_moves_whole_vectors_on_both_sides(family, tmp_path):
    w, x = ModelWriter(), random(360, 520)
    function = load(tmp_path, w.text(w.transposed(w.argument(x.shape))), family)
    function(x, out := np.empty((520, 360), np.float32))
    assert_array_equal(out, x.T)
    assert family.backend == "vulkan"  # Kompute would copy both arrays.
    [entry] = vkrun.reflect(function.runner.executable.modules[0]).entry_points
    quirks = family.engine.quirks
    if not (quirks.runs_on_the_cpu and quirks.merges_loads):  # There the lanes are the vector.
        assert [str(each.block).count("4xf32") for each in entry.bindings] == [1, 1]
