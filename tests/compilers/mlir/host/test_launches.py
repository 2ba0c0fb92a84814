"""What a program with `@main` may give to the device."""

import re

import numpy as np
import pytest

from tests import support
from tests.compilers.mlir.helpers import has_type, indices, launch, save

pytestmark = pytest.mark.slow


def program(folder, body, symbols=""):
    text = f"""module attributes {{gpu.container_module}} {{ {symbols}
        func.func @main() {{ {indices(*range(9))}\n{body}\nreturn }} }}"""
    return save(folder, text)


@pytest.fixture
def run(driver, tmp_path):
    """Gives every number that the program prints, and what it says on standard error."""

    def run(body, *flags, symbols="", env=None):
        result = support.vkrun(program(tmp_path, body, symbols), *flags, env=env)
        assert result.returncode == 0, result.stderr
        return [float(x) for x in re.findall(r"-?\d+(?:\.\d+)?", result.stdout)], result.stderr

    return run


def show(name, type_, *shape):
    element, zeros = re.search(r"[if]\d+", type_)[0], ", ".join(["%c0"] * len(shape))
    vector = f"vector<{'x'.join(map(str, shape))}x{element}>"
    return f"""%{name}_pad = ub.poison : {element}
        %{name}_all = vector.transfer_read %{name}[{zeros}], %{name}_pad : {type_}, {vector}
        vector.print %{name}_all : {vector}"""


def test_one_launch_with_several_shapes_and_workgroup_sizes(run, device_name):
    kernel = """
        %height = memref.dim %table, %c0 : memref<?x?xi32>
        %all = gpu.all_reduce add %one uniform {} : (i32) -> i32
        %place = affine.apply affine_map<(r, c)[h, w] -> (h * 100 + r * w + c)>
          (%block, %i)[%height, %threads]
        %narrow = arith.index_cast %place : index to i32
        %value = arith.muli %narrow, %all : i32
        memref.store %value, %table[%block, %i] : memref<?x?xi32>"""
    body = f"""
        %one = arith.constant 1 : i32
        scf.for %columns = %c1 to %c8 step %c3 {{
          %rows = arith.subi %c8, %columns : index
          %table = memref.alloc(%rows, %columns) : memref<?x?xi32>
          {launch(kernel, "%rows", "%columns")}
          %last_row = arith.subi %rows, %c1 : index
          %last_column = arith.subi %columns, %c1 : index
          %last = memref.load %table[%last_row, %last_column] : memref<?x?xi32>
          vector.print %last : i32
        }}"""
    expected = [((8 - n) * 100 + (8 - n) * n - 1) * n for n in (1, 4, 7)]
    assert run(body, "--device", device_name) == (expected, "")


@pytest.mark.parametrize("memory", ["memref", "gpu"])
def test_views_with_dynamic_offsets_and_strides(run, memory):
    symbols = """
        memref.global "private" @start : memref<2x4xi32> = dense<[[1, 2, 3, 4], [5, 6, 7, 8]]>
        gpu.module @m {
          gpu.func @negate(%x: memref<?xi32, strided<[?], offset: ?>>, %by: vector<2xi32>) kernel
              attributes {spirv.entry_point_abi = #spirv.entry_point_abi<>} {
            %i = gpu.thread_id x
            %old = memref.load %x[%i] : memref<?xi32, strided<[?], offset: ?>>
            %factor = vector.extract %by[%i] : i32 from vector<2xi32>
            %new = arith.muli %old, %factor : i32
            memref.store %new, %x[%i] : memref<?xi32, strided<[?], offset: ?>>
            gpu.return
          }
        }"""
    body = f"""
        %host = memref.get_global @start : memref<2x4xi32>
        %by = vector.load %host[%c0, %c1] : memref<2x4xi32>, vector<2xi32>
        %x = {memory}.alloc() : memref<2x4xi32>
        gpu.memcpy %x, %host : memref<2x4xi32>, memref<2x4xi32>
        scf.for %n = %c1 to %c4 step %c2 {{
          %column = memref.subview %x[0, %n] [2, 1] [1, 1]
            : memref<2x4xi32> to memref<2xi32, strided<[4], offset: ?>>
          %any = memref.cast %column
            : memref<2xi32, strided<[4], offset: ?>> to memref<?xi32, strided<[?], offset: ?>>
          gpu.launch_func @m::@negate blocks in (%c1, %c1, %c1) threads in (%c2, %c1, %c1)
            args(%any : memref<?xi32, strided<[?], offset: ?>>, %by : vector<2xi32>)
        }}
        %from = memref.subview %x[0, 1] [2, 3] [1, 1]
          : memref<2x4xi32> to memref<2x3xi32, strided<[4, 1], offset: 1>>
        %out = memref.alloc() : memref<2x3xi32>
        gpu.memcpy %out, %from : memref<2x3xi32>, memref<2x3xi32, strided<[4, 1], offset: 1>>
        {show("out", "memref<2x3xi32>", 2, 3)}"""
    assert run(body, symbols=symbols) == ([4, 3, 8, 18, 7, 24], "")


def test_launches_in_async_regions_and_while_loops(run):
    double = """
        %old = memref.load %y[%i] : memref<?xi32>
        %new = arith.addi %old, %old : i32
        memref.store %new, %y[%i] : memref<?xi32>"""
    body = f"""
        %three = arith.constant 3 : i32
        %limit = arith.constant 20 : i32
        %x = memref.alloc(%c2) : memref<?xi32>
        %filled, %value = async.execute -> !async.value<memref<?xi32>> {{
          %made = gpu.alloc(%c2) : memref<?xi32>
          gpu.memset %made, %three : memref<?xi32>, i32
          async.yield %made : memref<?xi32>
        }}
        %done = async.execute [%filled] (%value as %y : !async.value<memref<?xi32>>) {{
          scf.while : () -> () {{
            gpu.memcpy %x, %y : memref<?xi32>, memref<?xi32>
            %first = memref.load %x[%c0] : memref<?xi32>
            %small = arith.cmpi slt, %first, %limit : i32
            scf.condition(%small)
          }} do {{
            {launch(double, threads="%c2")}
            scf.yield
          }}
          async.yield
        }}
        async.await %done : !async.token
        {show("x", "memref<?xi32>", 2)}"""
    assert run(body) == ([24, 24], "")


def test_the_helpers_of_other_runners(run):
    symbols = """
        func.func private @fillI32Buffer(memref<?xi32>, i32)
        func.func private @fillF32Buffer3D(memref<?x?x?xf32>, f32)
        func.func private @mgpuMemGetDeviceMemRef1dInt32(memref<?xi32>) -> memref<?xi32>"""
    body = f"""
        %seven = arith.constant 7 : i32
        %nine = arith.constant 9 : i32
        %half = arith.constant 0.5 : f32
        %x = memref.alloc(%c3) : memref<?xi32>
        %y = memref.alloc(%c2, %c1, %c2) : memref<?x?x?xf32>
        call @fillI32Buffer(%x, %seven) : (memref<?xi32>, i32) -> ()
        call @fillF32Buffer3D(%y, %half) : (memref<?x?x?xf32>, f32) -> ()
        %seen = call @mgpuMemGetDeviceMemRef1dInt32(%x) : (memref<?xi32>) -> memref<?xi32>
        {launch("memref.store %nine, %seen[%c1] : memref<?xi32>")}
        {show("x", "memref<?xi32>", 3)}
        {show("y", "memref<?x?x?xf32>", 2, 1, 2)}"""
    assert run(body, symbols=symbols) == ([7, 9, 7, *[0.5] * 4], "")


@pytest.mark.parametrize("element", ["f32", "f64"])
def test_linalg_on_tensors_runs_on_the_device_or_warns(run, device, tmp_path, element):
    a, x, y = (f"tensor<{shape}x{element}>" for shape in ("2x3", 3, 2))
    body = f"""
        %a = arith.constant dense<[[1.0, 2.0, 3.0], [-4.0, 0.5, 6.0]]> : {a}
        %x = arith.constant dense<[2.0, -8.0, 0.25]> : {x}
        %bias = arith.constant dense<[100.0, 200.0]> : {y}
        %y = linalg.matvec ins(%a, %x : {a}, {x}) outs(%bias : {y}) -> {y}
        {show("y", y, 2)}
        {show("bias", y, 2)}"""
    printed, said = run(body, "--device", device.name, env={"VKRUN_CAPTURE": tmp_path / "seen"})
    product = np.array([[1, 2, 3], [-4, 0.5, 6]]) @ [2, -8, 0.25] + [100, 200]
    assert printed == [*product, 100, 200]
    assert bool(list(tmp_path.glob("seen/*.toml"))) == has_type(device, element)
    assert bool(re.search(r"mlir:7: .* stays on the host", said)) != has_type(device, element)


def test_linalg_past_a_limit_of_the_device_stays_on_the_host(run, device):
    count = device.engine.target.max_storage_bytes + 64
    view = "memref<2xi8, strided<[?]>>"
    body = f"""
        %far = arith.constant {count} : index
        %room = arith.addi %far, %c1 : index
        %five = arith.constant 5 : i8
        %x = memref.alloc(%room) : memref<?xi8>
        %ends = memref.reinterpret_cast %x to offset: [0], sizes: [2], strides: [%far]
          : memref<?xi8> to {view}
        linalg.fill ins(%five : i8) outs(%ends : {view})
        %last = memref.load %x[%far] : memref<?xi8>
        vector.print %last : i8"""
    printed, said = run(body, "--device", device.name)
    assert printed == [5] and "stays on the host" in said


def test_both_sides_print_in_order(run):
    kernel = r"""
        %n = arith.index_cast %i : index to i32
        %spread = vector.broadcast %n : i32 to vector<2xi32>
        gpu.printf "thread %d has ", %i : index
        vector.print %spread : vector<2xi32>"""
    body = f"vector.print %c7 : index\n{launch(kernel, threads='%c2')}\nvector.print %c8 : index"
    assert run(body) == ([7, 0, 0, 0, 1, 1, 1, 8], "")


def test_a_function_that_only_kernels_call_is_left_out_of_the_host(run):
    symbols = """
        func.func @own() -> index {
          %i = gpu.thread_id x
          return %i : index
        }"""
    kernel = "%own = func.call @own() : () -> index\nvector.print %own : index"
    assert run(launch(kernel, threads="%c3"), symbols=symbols) == ([0, 1, 2], "")


ONE_LOOP = "indexing_maps = [affine_map<(i) -> (i)>], iterator_types"


def test_linalg_whose_steps_depend_on_each_other_keeps_their_order(run):
    body = f"""
        %one = arith.constant 1 : i32
        %x = memref.alloc() : memref<9xi32>
        linalg.fill ins(%one : i32) outs(%x : memref<9xi32>)
        %rest = memref.subview %x[1] [8] [1] : memref<9xi32> to !rest
        linalg.generic {{{ONE_LOOP} = ["reduction"]}} outs(%rest : !rest) {{
        ^bb0(%own: i32):
          %i = linalg.index 0 : index
          %before = memref.load %x[%i] : memref<9xi32>
          %sum = arith.addi %own, %before : i32
          linalg.yield %sum : i32
        }}
        linalg.generic {{{ONE_LOOP} = ["parallel"]}} outs(%rest : !rest) {{
        ^bb0(%own: i32):
          %count = memref.load %x[%c0] : memref<9xi32>
          %more = arith.addi %count, %one : i32
          memref.store %more, %x[%c0] : memref<9xi32>
          linalg.yield %own : i32
        }}
        {show("x", "memref<9xi32>", 9)}"""
    printed, said = run(body.replace("!rest", "memref<8xi32, strided<[1], offset: 1>>"))
    assert printed == [9, *range(2, 10)] and said.count("stays on the host") == 1


def test_a_loop_that_the_driver_would_cut_short_gives_the_right_result(run, device_name):
    body = f"""
        %steps = arith.constant 100000 : index
        %three = arith.constant 3 : i32
        %x = memref.alloc() : memref<2xi32>
        linalg.fill ins(%three : i32) outs(%x : memref<2xi32>)
        linalg.generic {{{ONE_LOOP} = ["parallel"]}} outs(%x : memref<2xi32>) {{
        ^bb0(%own: i32):
          %power = scf.for %n = %c0 to %steps step %c1 iter_args(%so_far = %own) -> i32 {{
            %next = arith.muli %so_far, %own : i32
            scf.yield %next : i32
          }}
          linalg.yield %power : i32
        }}
        {show("x", "memref<2xi32>", 2)}"""
    printed, _ = run(body, "--device", device_name)
    assert [int(each) % 2**32 for each in printed] == [pow(3, 100_001, 2**32)] * 2


FILL = """%one = arith.constant 1 : i32
    %x = memref.alloc() : memref<2xi32>
    linalg.fill ins(%one : i32) outs(%x : memref<2xi32>)"""


def test_an_earlier_cut_is_no_reason_to_leave_an_op_to_the_host(device, tmp_path):
    body = f"""
        %steps = arith.constant 100000 : i32
        %step = arith.constant 1 : i32
        %t0 = gpu.wait async
        %far, %t1 = gpu.alloc async [%t0] () : memref<1xi32>
        %t2 = gpu.launch async [%t1] blocks(%a, %b, %c) in (%d = %c1, %e = %c1, %f = %c1)
            threads(%g, %h, %i) in (%j = %c1, %k = %c1, %l = %c1) {{
          scf.for %n = %step to %steps step %step : i32 {{
            memref.store %n, %far[%c0] : memref<1xi32>
          }}
          gpu.terminator
        }}
        {FILL}
        %last = memref.alloc() : memref<1xi32>
        %t3 = gpu.memcpy async [%t2] %last, %far : memref<1xi32>, memref<1xi32>
        gpu.wait [%t3]
        {show("last", "memref<1xi32>", 1)}"""
    result = support.vkrun(program(tmp_path, body), "--device", device.name)
    if result.returncode:
        support.assert_fails(result, 3, "65,535")
    else:
        assert "99999" in result.stdout


def test_a_capture_that_stops_leaves_no_op_to_the_host(driver, tmp_path):
    env = {"VKRUN_CAPTURE": tmp_path / "seen", "VKRUN_CAPTURE_LIMIT": "0.001"}
    support.assert_fails(support.vkrun(program(tmp_path, FILL), env=env), 3, "VKRUN_CAPTURE_LIMIT")


def test_ops_that_vkrun_splits_run_in_main(run):
    maps = ", ".join(
        f"affine_map<(m, d, t, n) -> ({loops})>" for loops in ("m, d", "t, d", "t, n", "", "m, n")
    )
    body = f"""
        %x = arith.constant dense<[[0.0, 0.0], [100.0, -100.0]]> : !t
        %signs = math.erf %x : !t
        %scale = arith.constant 0.0 : f32
        %empty = tensor.empty() : !t
        %mean = iree_linalg_ext.attention {{indexing_maps = [{maps}]}}
          ins(%x, %x, %signs, %scale : !t, !t, !t, f32) outs(%empty : !t) -> !t
        %room = tensor.empty() : tensor<2x2x1xf32>
        %turned = linalg.pack %mean outer_dims_perm = [1, 0] inner_dims_pos = [0] inner_tiles = [1]
          into %room : !t -> tensor<2x2x1xf32>
        {show("turned", "tensor<2x2x1xf32>", 2, 2, 1)}"""
    assert run(body.replace("!t", "tensor<2x2xf32>")) == ([0.5, 0.5, -0.5, -0.5], "")


def test_a_function_that_both_sides_use_and_a_vector_of_rank_0(run):
    symbols = "func.func @same(%x: i32) -> i32 { return %x : i32 }"
    kernel = """
        %scalar = vector.extract %boxed[] : i32 from vector<i32>
        %again = func.call @same(%scalar) : (i32) -> i32
        vector.print %again : i32"""
    body = f"""
        %four = arith.constant 4 : i32
        %pointer = func.constant @same : (i32) -> i32
        %cell = memref.alloca() : memref<i32>
        memref.store %four, %cell[] : memref<i32>
        %boxed = vector.transfer_read %cell[], %four : memref<i32>, vector<i32>
        {launch(kernel)}
        %chosen = scf.execute_region -> ((i32) -> i32) {{ scf.yield %pointer : (i32) -> i32 }}
        %found = func.call_indirect %chosen(%four) : (i32) -> i32
        vector.print %found : i32"""
    assert run(body, symbols=symbols) == ([4, 4], "")


def test_check_takes_a_program_and_entry_takes_one_of_its_functions(driver, tmp_path):
    fill = launch("memref.store %one, %x[%i] : memref<3xi32>", threads="%c4")
    text = f"""func.func @twice(%x: tensor<2xi32>) -> tensor<2xi32> {{
          %sum = arith.addi %x, %x : tensor<2xi32>
          return %sum : tensor<2xi32>
        }}
        func.func @main() {{ {indices(1, 4)}
          %ones = arith.constant dense<1> : tensor<2xi32>
          %twos = call @twice(%ones) : (tensor<2xi32>) -> tensor<2xi32>
          %one = tensor.extract %twos[%c1] : tensor<2xi32>
          %x = memref.alloc() : memref<3xi32>
          {fill}
          return
        }}"""
    path = save(tmp_path, text)
    support.assert_fails(support.vkrun("check", path), 1, "kernel.mlir:11: out-of-bounds write")
    assert support.vkrun(path, "--entry", "twice", "--args", "3,4", "_").stdout == "1:2xi32=6,8\n"


def test_linalg_on_device_memory_cannot_fall_back(driver, tmp_path):
    text = f"""func.func private @outside() -> f32
        func.func @main() {{
          %x = gpu.alloc() : memref<2xf32>
          linalg.generic {{{ONE_LOOP} = ["parallel"]}} outs(%x : memref<2xf32>) {{
          ^bb0(%own: f32):
            %new = func.call @outside() : () -> f32
            linalg.yield %new : f32
          }}
          return
        }}"""
    support.assert_fails(support.vkrun(save(tmp_path, text)), 2, "mlir:6: cannot lower func.call")
