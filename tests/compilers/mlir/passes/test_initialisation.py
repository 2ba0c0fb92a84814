"""No call sees what an earlier one left in a temporary."""

import numpy as np
import pytest

import vkrun
from tests.compilers.mlir import helpers
from tests.compilers.mlir.helpers import f32, indices
from vkrun.compilers.mlir import foreign_dialects, ir
from vkrun.compilers.mlir.passes.manager import CompilationUnit
from vkrun.compilers.mlir.passes.safety import zero_fill
from vkrun.compilers.mlir.source import Source
from vkrun.compilers.mlir.target import ANY_DEVICE
from vkrun.compilers.mlir.tools import Tools
from vkrun.compilers.options import Options

T, ROW, M = "tensor<4x6xf32>", "tensor<1x6xf32>", "memref<4x6xf32>"


def rows(*numbers):
    """Insertions of %row into %t0, the last of which gives %y."""
    names = [*(f"%t{n}" for n in range(len(numbers))), "%y"]
    return "\n".join(
        f"{new} = tensor.insert_slice %row into {old}[{at}, 0] [1, 6] [1, 1] : {ROW} into {T}"
        for old, new, at in zip(names, names[1:], numbers, strict=False)
    )


def tiles(bounds, at="%i, %j", work="linalg.fill ins(%one : f32)"):
    tile, where = "tensor<2x2xf32>", f"%all[{at}] [2, 2] [1, 1]"
    return f"""%y = scf.forall (%i, %j) = (0, 0) to ({bounds}) step (2, 2)
        shared_outs(%all = %t0) -> {T} {{
      %old = tensor.extract_slice {where} : {T} to {tile}
      %new = {work} outs(%old : {tile}) -> {tile}
      scf.forall.in_parallel {{ tensor.parallel_insert_slice %new into {where} : {tile} into {T} }}
    }}"""


def loop(end, more=""):
    return f"""%y = scf.for %i = %c0 to {end} step %c1 iter_args(%t = %t0) -> {T} {{
      {more}
      %next = tensor.insert_slice %row into %t[%i, 0] [1, 6] [1, 1] : {ROW} into {T}
      scf.yield %next : {T}
    }}"""


def allocated(first):
    return f"""%m = memref.alloc() : {M}
    {first}
    %y = bufferization.to_tensor %m restrict : {M} to {T}"""


STORE = f"memref.store %one, %m[%c0, %c0] : {M}"
MEMREF_FILL = f"linalg.fill ins(%one : f32) outs(%m : {M})"
OVERWRITTEN = {
    "fill": f"%y = linalg.fill ins(%one : f32) outs(%t0 : {T}) -> {T}",
    "rows": rows(2, 0, 3, 1),
    "tiles": tiles("4, 6"),
    "loop": loop("%c4"),
    "memref": allocated(MEMREF_FILL),
    "memref_of_a_loop": f"""%m = memref.alloc() : {M}
        scf.for %i = %c0 to %n step %c1 {{ {MEMREF_FILL} %e = memref.load %m[%c0, %c0] : {M} }}
        %y = linalg.fill ins(%one : f32) outs(%t0 : {T}) -> {T}""",
}
READ = {
    "returned": f"%y = tensor.cast %t0 : {T} to {T}",
    "missing_row": rows(0, 1, 3, 1),
    "missing_tiles": tiles("4, 4"),
    "diagonal_tiles": tiles("4, 6", at="%i, %i"),
    "sums_in_tiles": tiles(
        "4, 6", work="linalg.matmul ins(%a, %a : tensor<2x2xf32>, tensor<2x2xf32>)"
    ),
    "short_loop": loop("%c3"),
    "unknown_loop": loop("%n"),
    "loop_that_reads": loop("%c4", f"%e = tensor.extract %t[%c3, %c0] : {T}"),
    "memref_in_part": allocated(STORE),
    "memref_in_a_branch": allocated(f"scf.for %i = %c0 to %n step %c1 {{ {MEMREF_FILL} }}"),
}


@pytest.mark.parametrize("name", [*OVERWRITTEN, *READ])
def test_only_what_may_be_read_first_is_zeroed(name):
    text = f"""func.func @f(%row: {ROW}, %a: tensor<2x2xf32>, %n: index) -> {T} {{
      {indices(0, 1, 3, 4)} %one = arith.constant 1.0 : f32
      %t0 = tensor.empty() : {T}
      {(OVERWRITTEN | READ)[name]}
      return %y : {T}
    }}"""
    unit = CompilationUnit(
        Source("f.mlir", text, Tools("f.mlir", None, foreign_dialects.are_in(text))),
        ANY_DEVICE,
        Options(),
    )
    zero_fill.zero_temporaries(unit)
    zero_fill.zero_empty_tensors(unit)
    assert len(ir.find(unit.module, "linalg.generic")) == (name in READ)


def test_the_unfilled_part_of_a_tensor_holds_no_earlier_input(load):
    project = load("""
    func.func @project(%tokens: tensor<?xf32>, %weights: tensor<4x4xf32>) -> tensor<4xf32> {
      %c0 = arith.constant 0 : index
      %n = tensor.dim %tokens, %c0 : tensor<?xf32>
      %room = tensor.empty() : tensor<4xf32>
      %padded = tensor.insert_slice %tokens into %room[0] [%n] [1]
        : tensor<?xf32> into tensor<4xf32>
      %zeros = arith.constant dense<0.0> : tensor<4xf32>
      %y = linalg.matvec ins(%weights, %padded : tensor<4x4xf32>, tensor<4xf32>)
        outs(%zeros : tensor<4xf32>) -> tensor<4xf32>
      return %y : tensor<4xf32>
    }""")
    y = np.zeros(4, "f4")
    for tokens in f32(11, 22, 33, 44), f32(1):
        project(tokens, np.eye(4, dtype="f4"), y)
    assert y.tolist() == [1, 0, 0, 0]


def test_an_allocation_that_a_kernel_adds_to_starts_at_zero_in_each_call(load):
    add = """%old = memref.load %sums[%i] : memref<2xf32>
    %term = memref.load %x[%i] : memref<2xf32>
    %new = arith.addf %old, %term : f32
    memref.store %new, %sums[%i] : memref<2xf32>"""
    total = load(f"""func.func @total(%x: memref<2xf32>, %y: memref<2xf32>) {{
      {indices(1, 2)}
      %sums = memref.alloc() : memref<2xf32>
      {helpers.launch(add, threads="%c2")}
      memref.copy %sums, %y : memref<2xf32> to memref<2xf32>
      return
    }}""")
    y = np.zeros(2, "f4")
    for x in f32(5, 6), f32(1, 2):
        total(x, y)
    assert y.tolist() == [1, 2]


def test_a_function_that_a_kernel_calls_too_keeps_nothing_between_calls(load):
    call = "func.call @swap(%v, %y) : (f32, memref<f32>) -> ()"
    swap = load(f"""func.func private @swap(%v: f32, %y: memref<f32>) {{
      %kept = memref.alloc() : memref<f32>
      %old = memref.load %kept[] : memref<f32>
      memref.store %v, %kept[] : memref<f32>
      memref.store %old, %y[] : memref<f32>
      return
    }}
    func.func @twice(%v: f32, %y: memref<f32>) {{
      {indices(1)} {helpers.launch(call)} {call}
      return
    }}""")
    y = np.ones((), "f4")
    for secret in 5.0, 6.0:
        swap(secret, y)
    assert y == 0


def test_a_product_into_an_empty_tensor_does_not_add_to_the_old_result(device, tmp_path):
    square = "tensor<2x2xf32>"
    text = f"""func.func @square(%a: {square}) -> {square} {{
      %empty = tensor.empty() : {square}
      %y = linalg.matmul ins(%a, %a : {square}, {square}) outs(%empty : {square}) -> {square}
      return %y : {square}
    }}"""
    with pytest.warns(vkrun.KernelWarning, match="kernel.mlir:3: .* gives it zeros"):
        function = helpers.load(tmp_path, text, device)
    y = np.full((2, 2), 9, "f4")
    function(f32([1, 2], [3, 4]), y)
    assert y.tolist() == [[7, 10], [15, 22]]
