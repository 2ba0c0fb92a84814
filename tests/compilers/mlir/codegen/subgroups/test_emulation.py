"""Kernels for wider subgroups, or for matrices that the device lacks."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import vkrun
from tests import support
from tests.compilers.mlir import helpers
from tests.compilers.mlir.helpers import DTYPES, indices, kernel, need_type, save, small_integers


def declaring(text, lanes):
    abi = f"spirv.entry_point_abi = #spirv.entry_point_abi<subgroup_size = {lanes}>"
    return text.replace("attributes {", f"attributes {{{abi}, ")


def test_a_shuffle_asks_for_its_width(load):
    body = f"""{indices(0)}
        %last = arith.constant 31 : i32
        %width = arith.constant 32 : i32
        %i = gpu.thread_id x
        %subgroup = gpu.subgroup_id : index
        %lane = gpu.lane_id
        %count = gpu.num_subgroups : index
        %own = arith.index_cast %i : index to i32
        %other, %valid = gpu.shuffle xor %own, %last, %width : i32
        %from = arith.index_cast %other : i32 to index
        %row = vector.from_elements %from, %subgroup, %lane, %count : vector<4xindex>
        vector.store %row, %out[%i, %c0] : memref<64x4xindex>, vector<4xindex>"""
    load(kernel("%out: memref<64x4xindex>", body, "64, 1, 1"))(
        out := np.zeros((64, 4), "i4"), grid=1
    )
    thread = np.arange(64)
    assert_array_equal(out.T, [thread ^ 31, thread // 32, thread % 32, [2] * 64])


# Subgroup n sums its lanes n times, and then the odd lanes of every subgroup sum theirs.
UNEVEN = kernel(
    "%x: memref<160xi32>",
    f"""{indices(0, 1)}
    %i = gpu.thread_id x
    %subgroup = gpu.subgroup_id : index
    %start = memref.load %x[%i] : memref<160xi32>
    %rounds = scf.for %n = %c0 to %subgroup step %c1 iter_args(%value = %start) -> i32 {{
      %sum = gpu.subgroup_reduce add %value : (i32) -> i32
      %next = arith.xori %sum, %start : i32
      scf.yield %next : i32
    }}
    memref.store %rounds, %x[%i] : memref<160xi32>
    %is_odd = arith.index_cast %i : index to i1
    scf.if %is_odd {{
      %sum = gpu.subgroup_reduce add %rounds : (i32) -> i32
      memref.store %sum, %x[%i] : memref<160xi32>
    }}""",
    "160, 1, 1",
)


def uneven(x, lanes):
    for number, first in enumerate(range(0, len(x), lanes)):
        start = value = x[first : first + lanes].copy()
        for _ in range(number):
            value = value.sum(dtype="i4") ^ start
        value[1::2] = value[1::2].sum(dtype="i4")
        yield from value


@pytest.mark.parametrize("lanes", [32, 64])
def test_subgroups_and_lanes_that_go_different_ways(load, lanes):
    x = small_integers(0, 160, "i4")
    expected = list(uneven(x, lanes))
    load(declaring(UNEVEN, lanes))(x, grid=1)
    assert x.tolist() == expected


def test_the_user_chooses_the_size_and_diff_follows(device, tmp_path):
    x = small_integers(0, 160, "i4")
    expected = list(uneven(x, 16))
    helpers.load(tmp_path, declaring(UNEVEN, 32), device, subgroup_size=16)(x, grid=1)
    assert x.tolist() == expected
    flags = "--reference", "--args", "160xi32=iota", "--grid", 1, "--device", device.name
    result = support.vkrun("diff", tmp_path / "kernel.mlir", *flags)
    assert result.returncode == 0 and "subgroups of 32" in result.stdout


def test_a_shuffle_past_a_stated_size_is_refused(device, tmp_path):
    body = "%n = arith.constant 32 : i32\n%other, %valid = gpu.shuffle idx %n, %n, %n : i32"
    with pytest.raises(vkrun.UnsupportedError, match="spans 32 invocations, and subgroups have 16"):
        helpers.load(tmp_path, declaring(kernel("", body, "64, 1, 1"), 16), device)


def test_lane_0_gets_whole_vectors_and_hands_out_parts(load):
    body = f"""{indices(0)}
        %i = gpu.thread_id x
        %lane = gpu.lane_id
        %own = vector.load %x[%i, %c0] : memref<64x2xi32>, vector<2xi32>
        %part, %sum = gpu.warp_execute_on_lane_0(%lane)[32] args(%own : vector<2xi32>)
            -> (vector<2xi32>, i32) {{
        ^bb0(%all: vector<64xi32>):
          %turned = vector.shuffle %all, %all {[*range(63, -1, -1)]}
            : vector<64xi32>, vector<64xi32>
          %total = vector.reduction <add>, %all : vector<64xi32> into i32
          gpu.yield %turned, %total : vector<64xi32>, i32
        }}
        %sums = vector.broadcast %sum : i32 to vector<2xi32>
        %new = arith.addi %part, %sums : vector<2xi32>
        vector.store %new, %x[%i, %c0] : memref<64x2xi32>, vector<2xi32>"""
    warps = (x := np.arange(128, dtype="i4")).reshape(2, 64).copy()
    load(kernel("%x: memref<64x2xi32>", body, "64, 1, 1"))(x, grid=1)
    assert_array_equal(x.reshape(2, 64), warps[:, ::-1] + warps.sum(1, keepdims=True))


def product(m, n, k, narrow, wide, more="%last = gpu.subgroup_mma_elementwise addf %new, %new"):
    """Each of two warps adds a @ b.T to its own part of c."""
    stored = narrow.lstrip("su")
    a, b, c = f"memref<{m}x{k}x{stored}>", f"memref<{n}x{k}x{stored}>", f"memref<2x{m}x{n}x{wide}>"
    left, right, total = (
        f'!gpu.mma_matrix<{shape}, "{use}Op">'
        for shape, use in zip((f"{m}x{k}x{narrow}", f"{k}x{n}x{narrow}", f"{m}x{n}x{wide}"), "ABC")  # noqa: B905
    )
    by_k, by_n = (f"leadDimension = {size} : index" for size in (k, n))
    body = f"""{indices(0, 32)}
        %i = gpu.thread_id x
        %warp = arith.divui %i, %c32 : index
        %left = gpu.subgroup_mma_load_matrix %a[%c0, %c0] {{{by_k}}} : {a} -> {left}
        %right = gpu.subgroup_mma_load_matrix %b[%c0, %c0] {{{by_k}, transpose}} : {b} -> {right}
        %old = gpu.subgroup_mma_load_matrix %c[%warp, %c0, %c0] {{{by_n}}} : {c} -> !sum
        %new = gpu.subgroup_mma_compute %left, %right, %old {{b_transpose}}
          : {left}, {right} -> !sum
        {more} : (!sum, !sum) -> !sum
        gpu.subgroup_mma_store_matrix %last, %c[%warp, %c0, %c0] {{{by_n}}} : !sum, {c}"""
    return f"!sum = {total}\n" + kernel(f"%a: {a}, %b: {b}, %c: {c}", body, "64, 1, 1")


@pytest.mark.parametrize(
    ("m", "n", "k", "narrow", "wide"),
    [
        (16, 16, 16, "f16", "f16"),
        (32, 8, 16, "f16", "f32"),
        (8, 8, 4, "f64", "f64"),
        (16, 16, 16, "si8", "i32"),
        (5, 7, 3, "ui8", "i32"),
    ],
)
def test_a_product_of_any_shape_and_type(load, device, m, n, k, narrow, wide):
    need_type(device, wide)
    a, b = (small_integers(x, (x, k), DTYPES[narrow.lstrip("su")]) for x in (m, n))
    c = small_integers(2, (2, m, n), DTYPES[wide])
    c += 2.0**-40 if wide == "f64" else 0  # A sum in f32 would lose this.
    left, right = (x.view("u1") if narrow == "ui8" else x for x in (a, b))
    expected = 2 * (left.astype(float) @ right.T + c)
    load(product(m, n, k, narrow, wide).replace("addf", f"add{wide[0]}"))(a, b, c, grid=1)
    assert_array_equal(c, expected)


def test_each_lane_holds_a_run_of_a_matrix(load):
    more = f"""{indices(1, 7)}
        %second = gpu.subgroup_mma_extract_thread_local %new[%c1] : !sum -> f32
        %moved = gpu.subgroup_mma_insert_thread_local %second, %new[%c7] : f32, !sum -> !sum
        %last = gpu.subgroup_mma_elementwise maxf %moved, %old"""
    (a, b), c = small_integers(0, (2, 16, 16), "f2"), small_integers(1, (2, 16, 16), "f4")
    runs = (a.astype("f4") @ b.T + c).reshape(-1, 8)
    runs[:, 7] = runs[:, 1]
    expected = np.maximum(runs.reshape(c.shape), c)
    load(product(16, 16, 16, "f16", "f32", more))(a, b, c, grid=1)
    assert_array_equal(c, expected)


def test_verbose_says_how_a_product_is_taken(device, tmp_path):
    path = save(tmp_path, product(16, 16, 16, "f16", "f32"))
    flags = "--args", "=1", "=1", "_", "--grid", 1, "--expect", "c:32", "--device", device.name
    result = support.vkrun(path, *flags, "-v")
    has_tiles = (8, 8, 8, "f16", "f16", "f32", "f32") in device.engine.target.cooperative_matrices
    how = "tiled from cooperative matrices of 8x8x8" if has_tiles else "plain arithmetic"
    assert result.returncode == 0 and f"16x16x16 product of f16 is {how}" in result.stderr


CLUSTERS = f"""func.func @f(%size: index, %out: memref<6x4xindex>) {{ {indices(0, 1, 6)}
    gpu.launch clusters(%cluster, %cy, %cz) in (%blocks = %size, %ny = %c1, %nz = %c1)
               blocks(%x, %y, %z) in (%gx = %c6, %gy = %c1, %gz = %c1)
               threads(%i, %j, %k) in (%sx = %c1, %sy = %c1, %sz = %c1) {{
      %inside = gpu.cluster_block_id x
      %clusters = gpu.cluster_dim x
      %row = vector.from_elements %cluster, %inside, %clusters, %blocks : vector<4xindex>
      vector.store %row, %out[%x, %c0] : memref<6x4xindex>, vector<4xindex>
      gpu.terminator
    }}
    return
  }}"""


def test_cluster_ids_follow_from_the_grid(load):
    (call := load(CLUSTERS))(3, out := np.zeros((6, 4), "i4"))
    assert out.tolist() == [[x // 3, x % 3, 2, 3] for x in range(6)]
    with pytest.raises(vkrun.InputError, match=r"line 2: along x, .* no whole number of clusters"):
        call(4, out)


def test_amds_buffer_accesses_stop_at_the_end(device, tmp_path):
    body = """%at = arith.constant 1 : i32
        %read = amdgpu.raw_buffer_load {indexOffset = 1 : i32} %x[%at]
          : memref<?xf32>, i32 -> vector<2xf32>
        amdgpu.raw_buffer_store %read -> %y[%at] : vector<2xf32> -> memref<?xf32>, i32"""
    copy = helpers.load(tmp_path, kernel("%x: memref<?xf32>, %y: memref<?xf32>", body), device)
    x, y = helpers.f32(1, 2, 3, 4), helpers.f32(9, 9, 9, 9)
    copy(x[:3], y, grid=1)
    assert y.tolist() == [9, 3, 0, 9]
    copy(x, y[2:], grid=1)
    assert y.tolist() == [9, 3, 0, 3]


def test_a_lane_that_is_an_argument_must_exist(device, tmp_path):
    body = "%other = gpu.subgroup_broadcast %lane, specific_lane %lane : i32"
    call = helpers.load(tmp_path, kernel("%lane: i32", body, "64, 1, 1"), device)
    call(1, grid=1)
    with pytest.raises(vkrun.UnsupportedError, match="it reads lane 200"):
        call(200, grid=1)
