"""An index computes as if it had 64 bits, on any device, or the call fails."""

import numpy as np
import pytest

import vkrun
from tests import support
from tests.compilers.mlir.helpers import compile_to_spirv, i32, indices, kernel, save
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.analysis.reflection import reflect
from vkrun.spirv.parsing import parse


def signed(number):
    return (number + 2**63) % 2**64 - 2**63


def unsigned(number):
    return number % 2**64


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def logging(bodies, threads=1):
    """A kernel in which each body makes the index %r, whose two words go to a row of %out.

    The bodies may use the argument %n, and %x and %y, which are loaded as i32.
    """
    lines = [indices(0, 1, 2, 7, 32, 63, 1000), "%id = gpu.thread_id x"]
    for name, column in ("x", "%c0"), ("y", "%c1"):
        lines.append(f"%{name}_word = memref.load %in[%id, {column}] : memref<?x2xi32>")
        lines.append(f"%{name} = arith.index_cast %{name}_word : i32 to index")
    for row, body in enumerate(bodies):
        lines.append(f"""scf.execute_region {{
          {body}
          %row = arith.constant {row} : index
          %upper = arith.shrui %r, %c32 : index
          %low = arith.index_cast %r : index to i32
          %high = arith.index_cast %upper : index to i32
          memref.store %low, %out[%id, %row, %c0] : !out
          memref.store %high, %out[%id, %row, %c1] : !out
          scf.yield
        }}""")
    text = kernel(
        "%in: memref<?x2xi32>, %n: index, %out: !out", "\n".join(lines), f"{threads}, 1, 1"
    )
    return f"!out = memref<{threads}x{len(bodies)}x2xi32> {text}"


def run(function, inputs, n, count):
    out = np.zeros((len(inputs), count, 2), np.int32)
    function(i32(*inputs), n, out, grid=1)
    return out.view(np.int64)[..., 0].tolist()


OPERATIONS = {
    "arith.addi": lambda a, b: a + b,
    "arith.subi": lambda a, b: a - b,
    "arith.muli": lambda a, b: a * b,
    "arith.xori": lambda a, b: a ^ b,
    "arith.divsi": truncated,
    "arith.remsi": lambda a, b: a - b * truncated(a, b),
    "arith.floordivsi": lambda a, b: a // b,
    "arith.ceildivsi": lambda a, b: -(-a // b),
    "arith.divui": lambda a, b: unsigned(a) // unsigned(b),
    "arith.remui": lambda a, b: unsigned(a) % unsigned(b),
    "arith.ceildivui": lambda a, b: -(-unsigned(a) // unsigned(b)),
    "arith.minsi": min,
    "arith.maxui": lambda a, b: max(unsigned(a), unsigned(b)),
}
SHIFTS = {
    "arith.shli": lambda a, n: a << n,
    "arith.shrsi": lambda a, n: a >> n,
    "arith.shrui": lambda a, n: unsigned(a) >> n,
}


def test_arithmetic_on_indices_from_data_has_64_bits(load):
    """The operands are x * x * y and y * 7, so they are small in some rows and large in others."""
    made = """%square = arith.muli %x, %x : index
        %a = arith.muli %square, %y : index
        %b = arith.muli %y, %c7 : index
        %amount = arith.andi %y, %c63 : index\n"""
    bodies = [f"{made}%r = {name} %a, %b : index" for name in OPERATIONS]
    bodies += (f"{made}%r = {name} %a, %amount : index" for name in SHIFTS)
    inputs = [(3, 5), (4, -9), (100_000, 33), (-(2**31), 2**31 - 1), (2**31 - 1, -1), (77_777, 64)]
    inputs += (0, -(2**31)), (123_456_789, 987_654_368)
    found = run(load(logging(bodies, len(inputs))), inputs, 0, len(bodies))
    for (x, y), row in zip(inputs, found, strict=True):
        expected = [each(signed(x * x * y), y * 7) for each in OPERATIONS.values()]
        expected += (each(signed(x * x * y), y & 63) for each in SHIFTS.values())
        assert row == [*map(signed, expected)]


def loop(step, bounds="%c0 to %n step %c1", first="%c1"):
    return f"""%r = scf.for %i = {bounds} iter_args(%old = {first}) -> index {{
          {step}
          scf.yield %new : index
        }}"""


# With x = 2**30, y = -3 and n = 5.
PROGRAMS = {
    loop("%new = arith.addi %old, %x : index"): 1 + 5 * 2**30,
    loop("%new = arith.muli %old, %c1000 : index"): 1000**5,
    "%end = arith.muli %x, %c7 : index\n"
    + loop("%new = arith.addi %old, %i : index", "%c0 to %end step %x", "%c0"): 21 * 2**30,
    "%end = arith.constant 2147483647 : index\n"
    + loop("%new = arith.addi %old, %c1 : index", "%c1 to %end step %x", "%c0"): 2,
    """%r = scf.while (%old = %c1) : (index) -> index {
          %goes_on = arith.cmpi sle, %old, %x : index
          scf.condition(%goes_on) %old : index
        } do {
        ^body(%old: index):
          %new = arith.muli %old, %c1000 : index
          scf.yield %new : index
        }""": 1000**4,
    """%is_odd = arith.cmpi slt, %y, %c0 : index
        %r = scf.if %is_odd -> index {
          %square = arith.muli %x, %x : index
          scf.yield %square : index
        } else {
          scf.yield %c1 : index
        }""": 2**60,
    """%square = arith.muli %x, %x : index
        %r = scf.index_switch %square -> index
        case 0 { scf.yield %c1 : index }
        default { scf.yield %c1000 : index }""": 1000,
    """%lanes = vector.broadcast %x : index to vector<5xindex>
        %r = vector.reduction <add>, %lanes : vector<5xindex> into index""": 5 * 2**30,
    """%pair = vector.from_elements %y, %x : vector<2xindex>
        %squares = arith.muli %pair, %pair : vector<2xindex>
        %r = vector.extract %squares[%c1] : index from vector<2xindex>""": 2**60,
    """%far = arith.muli %x, %c32 : index
        %mask = vector.create_mask %far : vector<2xi1>
        %on = vector.extract %mask[1] : i1 from vector<2xi1>
        %r = arith.index_castui %on : i1 to index""": 1,
    """%far = arith.muli %x, %c32 : index
        %outside = arith.constant 9 : i32
        %read = vector.transfer_read %in[%c0, %far], %outside : memref<?x2xi32>, vector<2xi32>
        %first = vector.extract %read[0] : i32 from vector<2xi32>
        %r = arith.index_cast %first : i32 to index""": 9,
    "%r = math.ctlz %x : index": 33,
    "%r = arith.index_castui %y_word : i32 to index": 2**32 - 3,
    "%r = arith.divui %y, %c1000 : index": (2**64 - 3) // 1000,
    "%r = arith.constant -3000000000000 : index": -3 * 10**12,
    "%least = arith.muli %x, %c2 : index\n%r = math.absi %least : index": 2**31,
}


def test_control_flow_and_vectors_keep_the_high_bits_of_an_index(load):
    [found] = run(load(logging(PROGRAMS)), [(2**30, -3)], 5, len(PROGRAMS))
    assert dict(zip(PROGRAMS, found, strict=True)) == PROGRAMS


def test_a_call_that_breaks_an_assumption_gets_a_kernel_without_it(load):
    """The first call's bounds let 32 bits do, and the second one's do not."""
    bodies = [
        "%less = arith.subi %n, %c7 : index\n%r = arith.divui %less, %c1000 : index",
        "%small = arith.andi %x, %c63 : index\n%r = arith.muli %small, %n : index",
        "%amount = arith.andi %n, %c63 : index\n%r = arith.shli %c1, %amount : index",
    ]
    function = load(logging(bodies))
    for n in 4097, 2, 2**31 - 7:
        expected = [unsigned(n - 7) // 1000, 63 * n, 1 << n % 64]
        assert run(function, [(-1, 0)], n, len(bodies)) == [expected]


def test_a_size_that_is_computed_in_i32_is_bounded_by_the_host(device, tmp_path):
    text = f"""
        func.func @f(%n: i32, %out: memref<i32>) {{
          {indices(1000)}
          %twice = arith.addi %n, %n : i32
          %size = arith.index_cast %twice : i32 to index
          %square = arith.muli %size, %size : index
          %quotient = arith.divsi %square, %c1000 : index
          %narrow = arith.index_cast %quotient : index to i32
          memref.store %narrow, %out[] : memref<i32>
          return
        }}"""
    function, out = vkrun.load(save(tmp_path, text), device=device), np.array(0, np.int32)
    for n, modules in (500, [0]), (50_000, [0, 1]):
        function(n, out)
        assert (out, [*function.runner.kernels.programs]) == (4 * n * n // 1000, modules)


def test_an_index_goes_from_one_kernel_to_the_next_with_all_its_bits(load):
    millions = load(f"""
        func.func @f(%n: index, %out: memref<4xi32>) {{
          {indices(0, 1, 1000000)}
          %old = memref.load %out[%c0] : memref<4xi32>
          %part = arith.index_cast %old : i32 to index
          %total = scf.for %i = %c0 to %n step %c1 iter_args(%sum = %c0) -> index {{
            %next = arith.addi %sum, %part : index
            scf.yield %next : index
          }}
          %quotient = arith.divui %total, %c1000000 : index
          %narrow = arith.index_cast %quotient : index to i32
          linalg.fill ins(%narrow : i32) outs(%out : memref<4xi32>)
          return
        }}""")
    millions(3000, out := i32(1 << 20, 0, 0, 0))
    assert out.tolist() == [3145] * 4


@pytest.mark.parametrize("backend", ["vulkan", "kompute"])
def test_an_index_that_memory_cannot_hold_fails_the_call(driver, tmp_path, backend):
    text = """
        func.func @f(%parts: memref<?xindex>, %total: memref<index>) {
          linalg.reduce { arith.addi } ins(%parts : memref<?xindex>) outs(%total : memref<index>)
              dimensions = [0]
          return
        }"""
    support.need_module("kp")
    add_up = vkrun.load(save(tmp_path, text), device=vkrun.Device(backend=backend))
    add_up(np.full(256, 1 << 22, np.int32), total := np.array(0, np.int32))
    assert total == 1 << 30
    with pytest.raises(vkrun.CheckError, match="does not fit in the 32 bits"):
        add_up(np.full(256, 1 << 22, np.int32), total)


def test_a_table_of_indices_that_memory_cannot_hold_is_refused(load):
    with pytest.raises(vkrun.InputError, match="an index in memory has 32 bits"):
        load("""
            func.func @f(%i: index) -> index {
              %table = arith.constant dense<[1, 3000000000]> : tensor<2xindex>
              %entry = tensor.extract %table[%i] : tensor<2xindex>
              return %entry : index
            }""")


def test_an_index_from_arguments_is_checked_before_the_launch(load):
    bodies = ["%square = arith.muli %n, %n : index\n%r = arith.divsi %square, %c1000 : index"]
    bodies += ["%r = arith.divui %n, %c1000 : index"]
    function = load(logging(bodies))
    assert run(function, [(0, 0)], 40_000, 2) == [[1_600_000, 40]]
    with pytest.raises(vkrun.InputError, match="line 11: an index may reach 10,000,000,000"):
        run(function, [(0, 0)], 100_000, 2)
    with pytest.raises(vkrun.InputError, match="-1 is negative, and is read without a sign"):
        run(function, [(0, 0)], -1, 2)


def test_wide_indices_need_no_capability(tmp_path):
    body = "%square = arith.muli %x, %x : index\n%r = arith.remui %square, %c1000 : index"
    [code] = compile_to_spirv(save(tmp_path, logging([body])), None)
    assert "Int64" not in reflect(Analysis(parse(code))).capabilities


def test_a_large_index_of_a_host_program_is_right_or_refused(driver, tmp_path):
    text = """
        module attributes {gpu.container_module} {
          gpu.module @m {
            gpu.func @millions(%n: index, %out: memref<i32>) kernel {
              %million = arith.constant 1000000 : index
              %quotient = arith.divui %n, %million : index
              %narrow = arith.index_cast %quotient : index to i32
              memref.store %narrow, %out[] : memref<i32>
              gpu.return
            }
          }
          func.func @main() {
            %c1 = arith.constant 1 : index
            %n = arith.constant 5000000000 : index
            %out = memref.alloc() : memref<i32>
            gpu.launch_func @m::@millions blocks in (%c1, %c1, %c1) threads in (%c1, %c1, %c1)
                args(%n : index, %out : memref<i32>)
            %found = memref.load %out[] : memref<i32>
            vector.print %found : i32
            %count = arith.index_cast %found : i32 to index
            %square = arith.muli %count, %n : index
            gpu.launch_func @m::@millions blocks in (%c1, %c1, %c1) threads in (%c1, %c1, %c1)
                args(%square : index, %out : memref<i32>)
            return
          }
        }"""
    result = support.vkrun(save(tmp_path, text))
    assert (result.returncode, result.stdout) == (2, "5000\n")
    assert "25000000000000, which does not fit in index" in result.stderr
