"""Atomics and barriers order memory as they do in MLIR's own lowerings."""

import numpy as np
import pytest

import vkrun
from tests import support
from tests.compilers.mlir import helpers
from tests.compilers.mlir.helpers import indices, kernel
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.generated_grammar import ATOMIC_OPS, Decoration, MemorySemantics, Op
from vkrun.spirv.parsing import parse

ORDERS_ALL = (
    MemorySemantics.AcquireRelease | MemorySemantics.UniformMemory | MemorySemantics.WorkgroupMemory
)
LAST_ONE_SUMS = kernel(
    "%parts: memref<32xi32>, %done: memref<TYPE>, %total: memref<i32>",
    f"""{indices(0, 1, 32)}
    %block = gpu.block_id x
    %own = arith.index_cast %block : index to i32
    memref.store %own, %parts[%block] : memref<32xi32>
    %one = arith.constant 1 : TYPE
    %others = arith.constant 31 : TYPE
    %before = memref.atomic_rmw addi %one, %done[] : (TYPE, memref<TYPE>) -> TYPE
    %is_last = arith.cmpi eq, %before, %others : TYPE
    scf.if %is_last {{
      %zero = arith.constant 0 : i32
      %sum = scf.for %n = %c0 to %c32 step %c1 iter_args(%so_far = %zero) -> i32 {{
        %part = memref.load %parts[%n] : memref<32xi32>
        %next = arith.addi %so_far, %part : i32
        scf.yield %next : i32
      }}
      memref.store %sum, %total[] : memref<i32>
    }}""",
)


def ordering_of(folder, text):
    """The semantics of a kernel's atomics, and the names of its coherent buffers."""
    [code] = helpers.compile_to_spirv(helpers.save(folder, text), None)
    support.assert_valid(code)
    module = parse(code)
    semantics = {
        Analysis(module).constants.integer(
            each.equal if opcode == Op.AtomicCompareExchange else each.semantics
        )
        for opcode in ATOMIC_OPS
        for each in module.find(opcode)
    }
    variables = (each.result for each in module.find(Op.Variable))
    return semantics, {module.name(x) for x in variables if module.has(x, Decoration.Coherent)}


@pytest.mark.parametrize("element", ["i32", "i16"])  # One instruction, and a compare-and-swap.
def test_the_last_workgroup_sees_what_the_others_stored(
    device_name, tmp_path, monkeypatch, element
):
    text = LAST_ONE_SUMS.replace("TYPE", element)
    semantics, coherent = ordering_of(tmp_path, text)
    assert max(semantics) == ORDERS_ALL and coherent == {"parts", "done", "total"}
    monkeypatch.setenv("VKRUN_CHECK", "1")
    done, total = np.zeros((), helpers.DTYPES[element]), np.zeros((), "i4")
    with vkrun.Device(device_name) as device:
        helpers.load(tmp_path, text, device)(np.zeros(32, "i4"), done, total, grid=32)
    assert total == sum(range(32))


def test_a_barrier_hands_over_written_buffers_and_a_blind_atomic_nothing(tmp_path):
    body = """%value = memref.load %x[] : memref<i32>
        %unused = memref.atomic_rmw addi %value, %y[] : (i32, memref<i32>) -> i32"""
    arguments, relaxed = "%x: memref<i32>, %y: memref<i32>", {MemorySemantics.Relaxed}
    assert ordering_of(tmp_path, kernel(arguments, body)) == (relaxed, set())
    assert ordering_of(tmp_path, kernel(arguments, body + "\ngpu.barrier")) == (relaxed, {"y"})


def test_an_atomic_in_an_uneven_loop_is_no_barrier(device, tmp_path):
    """Lavapipe 22.3 would wait at it."""
    body = f"""{indices(0, 1)}
        %i = gpu.thread_id x
        %one = arith.constant 1 : i32
        scf.for %n = %c0 to %i step %c1 {{
          %ticket = memref.atomic_rmw addi %one, %count[] : (i32, memref<i32>) -> i32
          %place = arith.index_cast %ticket : i32 to index
          memref.store %one, %taken[%place] : memref<2016xi32>
        }}
        gpu.barrier"""
    text = kernel("%count: memref<i32>, %taken: memref<2016xi32>", body, "64, 1, 1")
    count, taken = np.zeros((), "i4"), np.zeros(2016, "i4")
    helpers.load(tmp_path, text, device)(count, taken, grid=1)
    assert count == 2016 and taken.all()
