"""Loads and stores that go by address on a current lavapipe, where the driver checks no bounds."""

import ctypes
import mmap

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

import vkrun
from tests.compilers.mlir.helpers import DTYPES, each_schedule, load, save, small_integers
from tests.compilers.mlir.models import ModelWriter
from vkrun.spirv.passes import lane_accesses

pytestmark = pytest.mark.usefixtures("rewrites")


@pytest.fixture
def importing(device_name, monkeypatch):
    monkeypatch.setenv("VKRUN_MEMORY", "import")
    with vkrun.Device(device_name, backend="vulkan", check=False) as device:
        if not device.engine.quirks.merges_loads:
            pytest.skip("this driver has no vector loads")
        yield device


@pytest.fixture
def rewrites(importing, monkeypatch):
    """Fails a test in which no module was rewritten."""
    rewrite, calls = lane_accesses.with_lane_accesses, []
    monkeypatch.setattr(
        lane_accesses, "with_lane_accesses", lambda *x: calls.append(x) or rewrite(*x)
    )
    yield calls
    assert calls


def fenced(array, at_the_end):
    """A copy that touches a page which cannot be read, so that a stray load is a crash."""
    page, size = mmap.PAGESIZE, -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for offset in 0, page + size:
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page + (size - array.nbytes) * at_the_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.parametrize(("stride", "border"), [(1, 1), (2, 1), (3, 0)])
def test_no_window_leaves_its_buffer(importing, tmp_path, stride, border):
    x, filters = small_integers(0, (2, 37, 45), "f4"), small_integers(1, (2, 3, 3), "f4")
    padded = np.pad(x, [(0, 0), *[(border, border)] * 2])
    windows = sliding_window_view(padded, (3, 3), (1, 2))[:, ::stride, ::stride]
    w, expected = ModelWriter(), np.einsum("cyxij,cij->cyx", windows, filters)
    image = w.padded(w.argument(x.shape), border) if border else w.argument(x.shape)
    spec = f"c;y * {stride} + i;x * {stride} + j,cij->cyx"
    text = w.text(w.contract(spec, image, w.argument(filters.shape), w.filled(expected.shape, 0.0)))
    for function in each_schedule(save(tmp_path, text), importing):
        for side in 0, 1:
            assert_array_equal(function(fenced(x, side), fenced(filters, side)), expected)


@pytest.mark.parametrize("spec", ["mk,kn->mn", "mk,nk->mn"])
def test_one_kernel_serves_sizes_below_a_vector_too(importing, tmp_path, spec):
    w = ModelWriter()
    operands = w.argument(("?", "?"), "f16"), w.argument(("?", "?"), "f16"), w.argument(("?", "?"))
    function = load(tmp_path, w.text(w.contract(spec, *operands)), importing)
    for m, k, n in (1, 1, 1), (3, 9, 7), (19, 70, 43):
        a, b = small_integers(0, (m, k), "f2"), small_integers(1, (k, n), "f2")
        function(fenced(a, 1), fenced(b.T if "nk" in spec else b, 1), out := np.ones((m, n), "f4"))
        assert_array_equal(out, a.astype(float) @ b + 1)


@pytest.mark.parametrize(("element", "width"), [("f32", 37), ("f16", 48)])
def test_paired_stores_stay_inside_and_in_order(importing, tmp_path, rewrites, element, width):
    w, x = ModelWriter(), small_integers(0, (41, width), DTYPES[element])
    rows = w.argument(x.shape, element)
    doubled = w.generic(
        "mn->mn", [rows], w.filled(x.shape, 0.0, element), "%y = arith.addf %x0, %x0 : {t}"
    )
    function = load(tmp_path, w.text(doubled), importing)
    for side in 0, 1:
        function(x, out := fenced(np.zeros_like(x), side))
        assert_array_equal(out, x * 2)
    function(out, out)
    assert_array_equal(out, x * 4)
    assert all(found.stores for _, found, _ in rewrites)


def test_two_stores_to_one_place_keep_their_own_values(importing, tmp_path):
    """A row of two vectors needs no loop, so both ops store in one block."""
    text = """
    func.func @f(%x: memref<1x16xf32>, %sum: memref<1xf32>) {
      linalg.reduce { arith.addf } ins(%x : memref<1x16xf32>) outs(%sum : memref<1xf32>)
          dimensions = [1]
      linalg.square ins(%x : memref<1x16xf32>) outs(%x : memref<1x16xf32>)
      linalg.negf ins(%x : memref<1x16xf32>) outs(%x : memref<1x16xf32>)
      return
    }"""
    load(tmp_path, text, importing)(x := np.arange(16, dtype="f4")[None], np.zeros(1, "f4"))
    assert_array_equal(x[0], -(np.arange(16) ** 2))


def test_a_view_of_a_buffer_is_read_from_its_own_start(importing, tmp_path):
    w, x = ModelWriter(), small_integers(0, (9, 37), "f4")
    function = load(tmp_path, w.text(w.row_sums(w.argument((8, 37)))), importing)
    buffer = importing.buffer(x)
    for rows in slice(8), slice(1, 9):
        assert_array_equal(function(buffer[rows]).numpy(), x[rows].sum(1, keepdims=True))
