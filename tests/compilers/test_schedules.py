"""Every candidate schedule, those for GPUs too, against NumPy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import vkrun
from tests.compilers.helpers import DTYPES, load, random, save, small_integers
from tests.compilers.models import ModelWriter
from vkrun.api import compile_mlir
from vkrun.compilers.mlir.schedule import cpu
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.parsing import parse


@pytest.fixture(params=["cpu", "gpu"])
def family(request, device, monkeypatch):
    """The device, with the schedules of either kind of device."""
    selection = device._engine.selection
    quirks = selection.quirks._replace(runs_on_the_cpu=request.param == "cpu")
    monkeypatch.setattr(selection, "quirks", quirks)
    monkeypatch.setattr(cpu, "_COMPILING", 0)  # Small problems would get only small tiles.
    return device


def each_schedule(path, device, count=2):
    """The default, and some of those that `tune` would try."""
    compile_, _ = vkrun.api._compiler_of(path, device, vkrun.api._Settings())
    counts = [n for _, n in compile_().schedules]
    for step in range(min(count, max(counts))):
        ranks = tuple(-step % n for n in counts)
        executable = compile_(ranks=ranks) if step else compile_()
        yield vkrun.runtime.function.CompiledFunction(executable, device, None)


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
        ("nk,k->n", {"n": 50, "k": 132}, {}),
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
        assert_array_equal(out, expected, err_msg=str(function._executable.schedules))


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
        assert_array_equal(out, expected, err_msg=str(function._executable.schedules))


def test_gpus_get_workgroup_memory_and_the_matrices_that_they_have(device, tmp_path, monkeypatch):
    selection = device._engine.selection
    monkeypatch.setattr(selection, "quirks", selection.quirks._replace(runs_on_the_cpu=False))
    path = save(tmp_path, product("mk,kn->mn", dict.fromkeys("mkn", 64), "f16"))
    [code] = compile_mlir(path, device).modules
    [entry] = vkrun.reflect(code).entry_points
    assert entry.workgroup_bytes > 0
    assert bool(entry.cooperative_matrices) == bool(device._target.cooperative_matrices)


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
        assert (len(function._executable.modules), function._own_memory.nbytes) == (1, 0)


@pytest.mark.parametrize("op", ["softmax", "layernorm"])
def test_a_row_is_reduced_in_one_subgroup_with_no_barrier(family, tmp_path, op):
    w = ModelWriter()
    rows = w.argument((64, 384))
    text = w.text(w.softmax(rows) if op == "softmax" else w.layernorm(rows, statistics="f32"))
    [code] = compile_mlir(save(tmp_path, text), family).modules
    assert not any(parse(code).find(Op.ControlBarrier))
    assert vkrun.reflect(code).entry_points[0].local_size == (family._target.subgroup_size, 1, 1)


def test_an_expensive_producer_is_not_recomputed_inside_a_matmul(device, tmp_path):
    w = ModelWriter()
    x, weights = w.argument((32, 48)), w.argument((40, 48))
    executable = compile_mlir(save(tmp_path, w.text(w.linear(w.gelu(x), weights))), device)
    has_loops = [any(parse(code).find(Op.LoopMerge)) for code in executable.modules]
    assert has_loops == [False, True]  # The transposed weights get no dispatch of their own.


def test_a_transposition_moves_whole_vectors_on_both_sides(family, tmp_path):
    w, x = ModelWriter(), random(360, 520)
    function = load(tmp_path, w.text(w.transposed(w.argument(x.shape))), family)
    function(x, out := np.empty((520, 360), np.float32))
    assert_array_equal(out, x.T)
    [entry] = vkrun.reflect(function._executable.modules[0]).entry_points
    assert [str(each.block).count("4xf32") for each in entry.bindings] == [1, 1]
