"""Atomics, subgroup ops, workgroup reductions and cooperative matrices."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import vkrun
from tests.compilers.mlir.helpers import DTYPES, kernel, load, need_type, random, save

INTEGER_UPDATES = {
    "addi": np.add,
    "muli": np.multiply,
    "maxs": np.maximum,
    "mins": np.minimum,
    "andi": np.bitwise_and,
    "ori": np.bitwise_or,
    "xori": np.bitwise_xor,
    "maxu": lambda a, b: max(a, b, key=lambda x: int(x) % 2**64),
    "minu": lambda a, b: min(a, b, key=lambda x: int(x) % 2**64),
}
FLOAT_UPDATES = {
    "addf": np.add,
    "mulf": np.multiply,
    "maximumf": np.maximum,
    "minimumf": np.minimum,
    "maxnumf": np.fmax,
    "minnumf": np.fmin,
}


@pytest.mark.parametrize("element", ["i8", "i32", "i64", "f16", "f32"])
def test_atomics_lose_no_update(device, tmp_path, element):
    need_type(device, element)
    updates, memref = (
        INTEGER_UPDATES if element[0] == "i" else FLOAT_UPDATES,
        f"memref<?x{element}>",
    )
    lines = ["%i = gpu.global_id x", f"%x = memref.load %values[%i] : {memref}"]
    for n, kind in enumerate(updates):
        lines.append(f"%c{n} = arith.constant {n} : index")
        lines.append(
            f"memref.atomic_rmw {kind} %x, %totals[%c{n}] : ({element}, {memref}) -> {element}"
        )
    text = kernel(f"%values: {memref}, %totals: {memref}", "\n".join(lines), "16, 1, 1")
    if element == "i64" and "Int64Atomics" not in device.engine.target.capabilities:
        with pytest.raises(vkrun.UnsupportedError, match="Int64Atomics"):
            load(tmp_path, text, device)
        return
    values = np.array([3, -5, *[1] * 40, *[-1] * 21, 7]).astype(DTYPES[element])
    totals = np.full(len(updates), 3, DTYPES[element])
    load(tmp_path, text, device)(values, totals, grid=4)
    expected = [
        np.frompyfunc(x, 2, 1).reduce(values.astype(object), initial=3) for x in updates.values()
    ]
    assert_array_equal(totals, np.array(expected).astype(totals.dtype))


def test_an_atomic_gives_the_old_value(device, tmp_path):
    shared = "memref<f32, #gpu.address_space<workgroup>>"
    body = f"""
      %i = gpu.thread_id x
      %c0 = arith.constant 0 : index
      %zero = arith.constant 0.0 : f32
      %one = arith.constant 1.0 : f32
      memref.store %zero, %counter[] : {shared}
      gpu.barrier
      %ticket = memref.atomic_rmw addf %one, %counter[] : (f32, {shared}) -> f32
      memref.store %ticket, %tickets[%i] : memref<16xf32>
      memref.generic_atomic_rmw %power[%c0] : memref<1xf32> {{
      ^body(%old: f32):
        %doubled = arith.addf %old, %old : f32
        memref.atomic_yield %doubled : f32
      }}
    """
    arguments = "%tickets: memref<16xf32>, %power: memref<1xf32>"
    function = load(
        tmp_path, kernel(arguments, body, "16, 1, 1", f"workgroup(%counter: {shared})"), device
    )
    tickets, power = np.zeros(16, np.float32), device.buffer(np.ones(1, np.float32))
    function(tickets, power, grid=1)
    assert sorted(tickets) == list(range(16))
    assert power.numpy() == 2**16


def per_invocation(device, folder, ops, values, threads):
    """Each op's %r for each invocation, whose %x is one of `values`."""
    size = f"{values.size}x"
    lines = [
        *(f"%{axis} = gpu.thread_id {axis[1]}" for axis in ("tx", "ty")),
        "%width = gpu.block_dim x\n%row = arith.muli %ty, %width : index",
        "%i = arith.addi %row, %tx : index",
        f"%x = memref.load %values[%i] : memref<{size}f32>",
        "%n = arith.fptosi %x : f32 to i32\n%one = arith.constant 1 : i32",
        "%four = arith.constant 4 : i32",
    ]
    for n, op in enumerate(ops):
        lines.append(f"%c{n} = arith.constant {n} : index\n" + op.replace("%r", f"%r{n}_"))
        lines.append(f"memref.store %r{n}_, %out[%c{n}, %i] : memref<?x{size}f32>")
    text = kernel(
        f"%values: memref<{size}f32>, %out: memref<?x{size}f32>", "\n".join(lines), threads
    )
    out = np.zeros((len(ops), values.size), np.float32)
    load(folder, text, device)(values, out, grid=1)
    return out


@pytest.mark.parametrize(("threads", "count"), [("37, 1, 1", 37), ("5, 3, 1", 15)])
def test_all_reduce(device, tmp_path, threads, count):
    x = np.random.default_rng(0).permutation(count).astype(np.float32) - 4
    custom = "{\n^body(%p: f32, %q: f32):\n%m = arith.minimumf %p, %q : f32\ngpu.yield %m : f32\n}"
    ops = {
        "%r = gpu.all_reduce add %x uniform {} : (f32) -> f32": x.sum(),
        "%r = gpu.all_reduce maxnumf %x uniform {} : (f32) -> f32": x.max(),
        f"%r = gpu.all_reduce %x uniform {custom} : (f32) -> f32": x.min(),
        "%ri = gpu.all_reduce maxui %n uniform {} : (i32) -> i32\n"
        "%r = arith.sitofp %ri : i32 to f32": -1,
        "%rq = arith.divf %x, %x : f32\n"
        "%r = gpu.all_reduce maximumf %rq uniform {} : (f32) -> f32": np.nan,
    }
    found = per_invocation(device, tmp_path, ops, x, threads)
    assert_array_equal(found, np.transpose([list(ops.values())] * count))


def test_subgroup_ops(device, tmp_path):
    size = device.engine.target.subgroup_size
    x = np.random.default_rng(0).permutation(2 * size).astype(np.float32).reshape(2, size)
    lane = np.arange(size)
    shuffle = (
        "%rs, %rok = gpu.shuffle {} %x, %one, %four : f32\n%r = arith.select %rok, %rs, %x : f32"
    )
    ops = {
        "%r = gpu.subgroup_reduce add %x : (f32) -> f32": x.sum(1, keepdims=True),
        "%r = gpu.subgroup_reduce add %x cluster(size = 2, stride = 2) : (f32) -> f32": x
        + x[:, lane ^ 2],
        "%rh = arith.truncf %x : f32 to f16\n%rv = vector.broadcast %rh : f16 to vector<5xf16>\n"
        "%rm = gpu.subgroup_reduce minnumf %rv : (vector<5xf16>) -> vector<5xf16>\n"
        "%re = vector.extract %rm[3] : f16 from vector<5xf16>\n"
        "%r = arith.extf %re : f16 to f32": x.min(1, keepdims=True),
        shuffle.format("xor"): x[:, np.where(lane < 4, lane ^ 1, lane)],
        shuffle.format("down"): x[:, np.where(lane < 3, lane + 1, lane)],
        shuffle.format("up"): x[:, np.where((lane > 0) & (lane < 5), lane - 1, lane)],
        shuffle.format("idx"): x[:, [1]],
        "%r, %rok = gpu.rotate %x, 1, 4 : f32": x[:, lane // 4 * 4 + (lane + 1) % 4],
        "%r = gpu.subgroup_broadcast %x, first_active_lane : f32": x[:, [0]],
        "%rl = gpu.lane_id\n%ri = arith.index_cast %rl : index to i32\n"
        "%r = arith.sitofp %ri : i32 to f32": lane,
    }
    found = per_invocation(device, tmp_path, ops, x.ravel(), f"{x.size}, 1, 1")
    for result, (op, expected) in zip(found, ops.items(), strict=True):
        assert_array_equal(result.reshape(x.shape), np.broadcast_to(expected, x.shape), op)


def product(operand, total, threads=8, size=8):
    """c = -(a * transpose(b) + c), with b passing through workgroup memory."""
    a, b, c = (
        f'!gpu.mma_matrix<{size}x{size}x{x}, "{use}Op">'
        for x, use in zip((operand, operand, total), "ABC", strict=True)
    )
    source, target = (f"memref<{size}x{size}x{x.lstrip('s')}>" for x in (operand, total))
    shared, lead = (
        f"{source[:-1]}, #gpu.address_space<workgroup>>",
        f"leadDimension = {size} : index",
    )
    integer = total[0] == "i"
    body = f"""
      %c0 = arith.constant 0 : index
      %x = gpu.subgroup_mma_load_matrix %a[%c0, %c0] {{{lead}}} : {source} -> {a}
      memref.copy %b, %tile : {source} to {shared}
      gpu.barrier
      %y = gpu.subgroup_mma_load_matrix %tile[%c0, %c0] {{{lead}, transpose}} : {shared} -> {b}
      %start = gpu.subgroup_mma_load_matrix %c[%c0, %c0] {{{lead}}} : {target} -> {c}
      %sum = gpu.subgroup_mma_compute %x, %y, %start : {a}, {b} -> {c}
      %z = gpu.subgroup_mma_elementwise negate{"s" if integer else "f"} %sum : ({c}) -> {c}
      gpu.subgroup_mma_store_matrix %z, %c[%c0, %c0] {{{lead}}} : {c}, {target}
    """
    return kernel(
        f"%a: {source}, %b: {source}, %c: {target}",
        body,
        f"{threads}, 1, 1",
        f"workgroup(%tile: {shared})",
    )


@pytest.mark.parametrize(("operand", "total"), [("f16", "f32"), ("si8", "i32")])
def test_cooperative_matrices(device, tmp_path, operand, total):
    element = operand.lstrip("s")
    if (8, 8, 8, element, element, total, total) not in device.engine.target.cooperative_matrices:
        pytest.skip(f"{device.name} has no such cooperative matrices")
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 8, 8))
    c = np.ones((8, 8), DTYPES[total])
    function = load(tmp_path, product(operand, total, device.engine.target.subgroup_size), device)
    function(a.astype(DTYPES[element]), b.astype(DTYPES[element]), c, grid=1)
    assert_array_equal(c, -(a @ b.T + 1))


def test_invocations_leave_a_loop_at_different_times(device, tmp_path):
    search = """
      %rone = arith.constant 1 : index
      %rlimit = arith.constant 7.0 : f32
      %rat, %r = scf.while (%j = %i) : (index) -> (index, f32) {
        %found = memref.load %values[%j] : memref<8xf32>
        %small = arith.cmpf olt, %found, %rlimit : f32
        scf.condition(%small) %j, %found : index, f32
      } do {
      ^body(%j: index, %found: f32):
        %next = arith.addi %j, %rone : index
        scf.yield %next : index
      }"""
    x = np.array([9, 1, 2, 8, 1, 7, 3, 11], np.float32)
    [found] = per_invocation(device, tmp_path, [search], x, "8, 1, 1")
    assert found.tolist() == [9, 8, 8, 8, 7, 7, 11, 11]


@pytest.mark.parametrize(("column", "stride"), [(0, 24), (3, 24), (0, 21)])
@pytest.mark.parametrize("transpose", ["", ", transpose"])
def test_a_matrix_may_lie_at_any_offset_and_stride(device, tmp_path, column, stride, transpose):
    """One that Vulkan would call misaligned goes through workgroup memory."""
    if (8, 8, 8, "f16", "f16", "f32", "f32") not in device.engine.target.cooperative_matrices:
        pytest.skip(f"{device.name} has no such cooperative matrix")
    memref, matrix = f"memref<16x{stride}xf32>", '!gpu.mma_matrix<8x8xf32, "COp">'
    body = f"""%c8 = arith.constant 8 : index
        %subgroup = gpu.subgroup_id : index
        %row = arith.muli %subgroup, %c8 : index
        %column = arith.constant {column} : index
        %m = gpu.subgroup_mma_load_matrix %x[%row, %column]
          {{leadDimension = {stride} : index{transpose}}} : {memref} -> {matrix}
        gpu.subgroup_mma_store_matrix %m, %y[%row, %column] {{leadDimension = {stride} : index}}
          : {matrix}, {memref}"""
    path = save(tmp_path, kernel(f"%x: {memref}, %y: {memref}", body, "16, 1, 1"))
    x, y = random(16, stride), np.zeros((16, stride), np.float32)
    vkrun.load(path, device=device)(x, y, grid=1)
    expected, tiles = np.zeros_like(y), x[:, column : column + 8].reshape(2, 8, 8)
    expected[:, column : column + 8] = (tiles.swapaxes(1, 2) if transpose else tiles).reshape(16, 8)
    np.testing.assert_array_equal(y, expected)
    [entry] = vkrun.reflect(path).entry_points
    assert bool(entry.workgroup_bytes) == ((column, stride) != (0, 24))


def test_a_subgroup_may_span_the_rows_of_its_workgroup(device, tmp_path):
    body = """%x = gpu.thread_id x
        %y = gpu.thread_id y
        %one = arith.constant 1 : i32
        %lanes = gpu.subgroup_reduce add %one : (i32) -> i32
        %id = gpu.subgroup_id : index
        memref.store %lanes, %sizes[%y, %x] : memref<8x6xi32>
        memref.store %id, %ids[%y, %x] : memref<8x6xindex>"""
    text = kernel("%sizes: memref<8x6xi32>, %ids: memref<8x6xindex>", body, "6, 8, 1")
    sizes, ids = np.zeros((2, 8, 6), np.int32)
    load(tmp_path, text, device)(sizes, ids, grid=1)
    assert_array_equal(np.bincount(ids.ravel())[ids], sizes)


def test_the_width_of_a_shuffle_is_traced_through_a_call(load):
    text = kernel(
        "%m: memref<32xi32>",
        """%i = gpu.thread_id x
        %width = arith.constant 32 : i32
        %own = memref.load %m[%i] : memref<32xi32>
        %other = func.call @swap(%own, %width) : (i32, i32) -> i32
        memref.store %other, %m[%i] : memref<32xi32>""",
        "32, 1, 1",
    )
    swap = """func.func @swap(%value: i32, %width: i32) -> i32 {
      %far = arith.constant 16 : i32
      %other, %valid = gpu.shuffle xor %value, %far, %width : i32
      return %other : i32
    }
    gpu.func"""
    load(text.replace("gpu.func", swap))(values := np.arange(32, dtype="i4"), grid=1)
    assert values.tolist() == [lane ^ 16 for lane in range(32)]
