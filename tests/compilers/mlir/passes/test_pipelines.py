"""Each pass on IR alone: no device, and no code generation."""

import re
from typing import NamedTuple

import pytest

import vkrun
from tests.compilers.mlir.helpers import compile_to_spirv, indices, kernel, save
from vkrun.compilers.mlir import foreign_dialects, ir
from vkrun.compilers.mlir.passes.manager import CompilationUnit, Pipeline, run_passes
from vkrun.compilers.mlir.passes.pipelines import PASSES, passes_of
from vkrun.compilers.mlir.source import Source
from vkrun.compilers.mlir.target import ANY_DEVICE
from vkrun.compilers.mlir.tools import Tools
from vkrun.compilers.options import Options

NO_F64 = ANY_DEVICE._replace(capabilities=("Int64",))
T, M = "tensor<4xf32>", "memref<4xf32>"


class Rewrite(NamedTuple):
    """A pass changes how often a pattern occurs in the module's generic form."""

    text: str
    pattern: str
    before: int
    after: int


def function(body, arguments=f"%x: {T}", result=T, name="f"):
    """Return a function that gives %y, or nothing if it has no result type."""
    end = f"return %y : {result}" if result else "return"
    return f"func.func @{name}({arguments}) -> ({result}) {{\n{indices(0, 1, 4)}\n{body}\n{end}\n}}"


def main(body):
    return function(body, "", "", "main") + f"\nfunc.func private @use({T})"


def mapped(result, op, source, out="%e"):
    return f"{result} = linalg.{op} ins({source} : {T}) outs({out} : {T}) -> {T}\n"


EMPTY = f"%e = tensor.empty() : {T}\n"
EXP = function(EMPTY + mapped("%y", "exp", "%x"))
EXP_OF_ABS = function(EMPTY + mapped("%a", "abs", "%x") + mapped("%y", "exp", "%a"))
BRANCHES = kernel(
    f"%c: i1, %m: {M}, %v: f32",
    f"{indices(0)} cf.cond_br %c, ^a, ^b\n^a: memref.store %v, %m[%c0] : {M}\ncf.br ^b\n^b:",
)
LOOP = function(
    f"""%y = scf.for %i = %c0 to %c4 step %c1 iter_args(%t = %x) -> {T} {{
      {EMPTY} {mapped("%new", "exp", "%t")} scf.yield %new : {T}
    }}"""
)
TRUNCATED = function(
    f"""%wide = arith.constant 0.1 : f64
    %v = arith.truncf %wide : f64 to f32
    memref.store %v, %m[%c0] : {M}""",
    f"%m: {M}",
    "",
)
SQUARE = "tensor<4x4xf32>"
CONCAT = f"%y = tensor.concat dim(0) %x, %z : ({T}, tensor<Nxf32>) -> tensor<Sxf32>"
SCATTER = function(
    f"""%y = tm_tensor.scatter {{dimension_map = array<i64: 0>}} unique_indices(true)
        ins(%v, %at : tensor<2xf32>, tensor<2x1xi32>) outs(%x : {T}) {{
    ^body(%new: f32, %old: f32):
      tm_tensor.yield %new : f32
    }} -> {T}""",
    f"%x: {T}, %at: tensor<2x1xi32>, %v: tensor<2xf32>",
)
COUNTER = f"ml_program.global private mutable @g : {T}\n" + function(
    f"%y = ml_program.global_load @g : {T}\nml_program.global_store @g = %x : {T}"
)

REWRITES = {
    "lower-tosa": Rewrite(function(f"%y = tosa.abs %x : ({T}) -> {T}"), '"linalg.generic"', 0, 1),
    "erase-integer-signs": Rewrite(
        function("%y = builtin.unrealized_conversion_cast %u : ui8 to i8", "%u: ui8", "i8"),
        "ui8",
        3,
        0,
    ),
    "declare-globals": Rewrite(COUNTER, '"memref.global"', 0, 1),
    "copy-host-globals": Rewrite(COUNTER, '"ml_program', 3, 0),
    "update-globals-in-place": Rewrite(COUNTER, '"ml_program.global_', 2, 0),
    "copy-globals": Rewrite(COUNTER.replace(T, "f32"), '"ml_program', 3, 0),
    "outline-kernel-branches": Rewrite(BRANCHES, '"func.call"', 0, 1),
    "lift-kernel-branches": Rewrite(BRANCHES, '"cf.cond_br"', 1, 0),
    "protect-masked-transfers": Rewrite(
        function(
            f"""%y = vector.mask %on {{
              vector.transfer_write %v, %x[%c0] : vector<4xf32>, {T}
            }} : vector<4xi1> -> {T}""",
            f"%x: {T}, %v: vector<4xf32>, %on: vector<4xi1>",
        ),
        '"vector.mask"',
        1,
        0,
    ),
    "expand-scalar-shuffles": Rewrite(
        function(
            "%y = vector.shuffle %v, %v [0, 1] : vector<f32>, vector<f32>",
            "%v: vector<f32>",
            "vector<2xf32>",
        ),
        '"vector.shuffle"',
        1,
        0,
    ),
    "clamp-switch-selectors": Rewrite(
        function("scf.index_switch %n case 2 { scf.yield } default {}", "%n: index", ""),
        '"arith.m(in|ax)si"',
        0,
        2,
    ),
    "restore-restrict-flags": Rewrite(
        function(f"%m = memref.alloc() : {M}\n%y = bufferization.to_tensor %m : {M} to {T}"),
        "restrict",
        0,
        1,
    ),
    "mark-destinations": Rewrite(
        function(mapped("%y", "exp", "%x", "%out"), f"%x: {T}, %out: {T}"),
        r"destinations = \[1 ",
        0,
        1,
    ),
    "zero-temporaries": Rewrite(
        function(f"%m = memref.alloc() : {M}\n%y = memref.load %m[%c1] : {M}", "", "f32"),
        '"linalg.generic"',
        0,
        1,
    ),
    "zero-empty-tensors": Rewrite(function(f"%y = tensor.empty() : {T}"), '"linalg.generic"', 0, 1),
    "zero-all-allocations": Rewrite(EXP, '"linalg.generic"', 0, 1),
    "insert-size-checks": Rewrite(
        function(f"%y = tensor.cast %x : tensor<?xf32> to {T}", "%x: tensor<?xf32>"),
        '"cf.assert"',
        0,
        1,
    ),
    "allow-empty-concat-parts": Rewrite(
        function(CONCAT.replace("N", "0").replace("S", "4"), f"%x: {T}, %z: tensor<0xf32>"),
        '"tensor.concat"',
        1,
        0,
    ),
    "parallelize-composites": Rewrite(
        function(
            f"""%last = arith.constant dense<0.0> : tensor<f32>
            %y, %z = "tm_tensor.scan"(%x, %x, %last) <{{dimension = 0 : i64, inclusive = true,
                operandSegmentSizes = array<i32: 1, 2>}}> ({{
            ^bb0(%a: f32, %b: f32):
              %sum = arith.addf %a, %b : f32
              "tm_tensor.yield"(%sum) : (f32) -> ()
            }}) : ({T}, {T}, tensor<f32>) -> ({T}, tensor<f32>)"""
        ),
        '"scf.forall"',
        0,
        1,
    ),
    "decompose-composites": Rewrite(
        function(f"%y = tensor.bitcast %x : tensor<4xi32> to {T}", "%x: tensor<4xi32>"),
        '"tensor.bitcast"',
        1,
        0,
    ),
    "decompose-softmax": Rewrite(
        function(EMPTY + mapped("%y", "softmax dimension(0)", "%x")), '"math.exp"', 0, 1
    ),
    "lower-complex": Rewrite(
        function("%y = complex.mul %z, %z : complex<f32>", "%z: complex<f32>", "complex<f32>"),
        '"complex.mul"',
        1,
        0,
    ),
    "generalize-named-ops": Rewrite(EXP, '"linalg.exp"', 1, 0),
    "bufferize-host": Rewrite(
        main(f"%t = arith.constant dense<1.0> : {T}\nfunc.call @use(%t) : ({T}) -> ()"),
        '"memref.get_global"',
        0,
        1,
    ),
    "lower-host-loops": Rewrite(
        main(
            f"""%m = memref.alloc() : {M} %v = arith.constant 1.0 : f32
            scf.forall (%i) in (4) {{ memref.store %v, %m[%i] : {M} }}"""
        ),
        '"scf.parallel"',
        0,
        1,
    ),
    "allow-fma-in-contractions": Rewrite(
        function(
            f"%y = linalg.matmul ins(%x, %x : {SQUARE}, {SQUARE}) outs(%z : {SQUARE}) -> {SQUARE}",
            f"%x: {SQUARE}, %z: {SQUARE}",
            SQUARE,
        ),
        "<contract>",
        0,
        2,
    ),
    "remove-dead-functions": Rewrite(EXP + EXP.replace("@f", "@unused"), '"func.func"', 2, 1),
    "read-outs-as-inputs": Rewrite(
        function(
            f"""%y = linalg.generic {{indexing_maps = [affine_map<(i) -> (i)>],
                iterator_types = ["parallel"]}} outs(%x : {T}) {{
            ^body(%old: f32):
              %new = arith.negf %old : f32
              linalg.yield %new : f32
            }} -> {T}"""
        ),
        "array<i32: 1, 1>",
        0,
        1,
    ),
    "results-to-out-params": Rewrite(EXP, "materialize_in_destination", 0, 1),
    "copy-results-to-out-params": Rewrite(EXP, "bufferization.alloc_tensor", 0, 1),
    "yield-in-place": Rewrite(LOOP, "materialize_in_destination", 1, 2),
    "spill-carried-tensors": Rewrite(LOOP, r'= "scf.for"', 1, 0),
    "rematerialize": Rewrite(
        function(
            f"""{EMPTY} {mapped("%a", "abs", "%x")} {mapped("%b", "exp", "%a")}
            %y = linalg.add ins(%a, %b : {T}, {T}) outs(%e : {T}) -> {T}"""
        ),
        '"math.absf"',
        1,
        2,
    ),
    "inline": Rewrite(
        function(f"%y = func.call @g(%x) : ({T}) -> {T}") + EXP.replace("@f", "private @g"),
        '"func.call"',
        1,
        0,
    ),
    "fuse-elementwise": Rewrite(EXP_OF_ABS, '"linalg.generic"', 2, 1),
    "bufferize": Rewrite(EXP, r"function_type = \(memref", 0, 1),
    "lower-loops": Rewrite(
        function(
            f"scf.forall (%i) in (4) {{ memref.store %v, %m[%i] : {M} }}", f"%m: {M}, %v: f32", ""
        ),
        '"scf.parallel"',
        0,
        1,
    ),
    "simplify-memrefs": Rewrite(
        function(
            f"""%y = scf.for %i = %c0 to %c4 step %c1 iter_args(%t = %x) -> {T} {{
              %new = tensor.insert %v into %t[%i] : {T}
              scf.yield %new : {T}
            }}""",
            f"%x: {T}, %v: f32",
        ),
        r'= "scf.for"',
        1,
        0,
    ),
    "restore-parallel-loops": Rewrite(SCATTER, '"scf.parallel"', 0, 1),
    "insert-result-copies": Rewrite(
        f"""func.func @f(%x: {T}) -> ({T}, {T}) {{
          {EMPTY} {mapped("%y", "exp", "%x")} return %y, %y : {T}, {T}
        }}""",
        '"memref.copy"',
        0,
        1,
    ),
    "eliminate-result-temporaries": Rewrite(
        function(
            f"%y = tensor.insert %v into %x[%c1] : {T}",
            f"%x: {T}, %v: f32",
        ),
        '"memref.alloc"',
        1,
        0,
    ),
    "fold-constant-truncations": Rewrite(TRUNCATED, '"arith.truncf"', 1, 0),
    "demote-f64": Rewrite(
        function(
            "%a = arith.extf %v : f32 to f64 %b = math.exp %a : f64\n"
            "%y = arith.truncf %b : f64 to f32",
            "%v: f32",
            "f32",
        ),
        r"\(f64\) -> f64",
        1,
        0,
    ),
}
FOREIGN_OP = f"%y = shape.shape_of %x : {T} -> tensor<1xindex>", f"%x: {T}", "tensor<1xindex>"
MATRIX = '!gpu.mma_matrix<16x16xf16, "{}Op">'.format
REFUSALS = {
    "verify-matrix-transposes": (
        kernel(
            "%m: memref<16x16xf16>",
            indices(0)
            + "".join(
                f"\n%{x} = gpu.subgroup_mma_load_matrix %m[%c0, %c0] {{leadDimension = 16 : index}}"
                f" : memref<16x16xf16> -> {MATRIX(x)}"
                for x in "ABC"
            )
            + "\n%D = gpu.subgroup_mma_compute %A, %B, %C {a_transpose}"
            f" : {MATRIX('A')}, {MATRIX('B')} -> {MATRIX('C')}"
            "\ngpu.subgroup_mma_store_matrix %D, %m[%c0, %c0] {leadDimension = 16 : index}"
            f" : {MATRIX('C')}, memref<16x16xf16>",
        ),
        "with a_transpose",
    ),
    "verify-foreign-ops": (SCATTER.replace("<2xf32>", "<3xf32>"), "its operands disagree"),
    "verify-gpu-ops": (function("%y = gpu.thread_id x", "", "index"), "it is in no gpu.launch"),
    "verify-tensor-ops": (function(*FOREIGN_OP), "shape.shape_of: convert its dialect"),
    "verify-host-tensor-ops": (main("") + function(*FOREIGN_OP), "shape.shape_of: convert"),
    "verify-no-carried-memrefs": (
        function(
            f"""%m = scf.if %c -> {M} {{
              memref.store %v, %a[%c0] : {M}
              scf.yield %a : {M}
            }} else {{ scf.yield %b : {M} }}
            memref.store %v, %m[%c1] : {M}""",
            f"%c: i1, %a: {M}, %b: {M}, %v: f32",
            "",
        ),
        "scf.if carries a memref",
    ),
}


def unit_before(name, text):
    """Return a pass, and a unit that has been through those before it in one of its pipelines."""
    [chosen] = [each for each in PASSES if each.name == name]
    is_kernel = "gpu.func" in text
    pipeline = next(x for x in chosen.pipelines if (x is Pipeline.KERNEL) == is_kernel)
    passes = passes_of(pipeline)
    options = Options(entry=None if is_kernel else "f", fast_math=True)
    unit = CompilationUnit(
        Source("f.mlir", text, Tools("f.mlir", None, foreign_dialects.are_in(text))),
        NO_F64,
        options,
    )
    run_passes(passes[: passes.index(chosen)], unit)
    return chosen, unit


def test_every_pass_has_a_test_here_and_a_name_of_its_own():
    assert sorted(x.name for x in PASSES) == sorted([*REWRITES, *REFUSALS, "read-signature"])


@pytest.mark.parametrize("name", REWRITES)
def test_a_pass_makes_its_change(name):
    text, pattern, *expected = REWRITES[name]
    chosen, unit = unit_before(name, text)
    before = ir.to_text(unit.module)
    run_passes([chosen], unit)
    after = ir.to_text(unit.module)
    assert [len(re.findall(pattern, each)) for each in (before, after)] == expected, before + after
    unit.source.run_mlir_opt(after, [])  # MLIR's verifier must still accept it.


@pytest.mark.parametrize("name", REFUSALS)
def test_a_verifier_names_the_cause(name):
    text, cause = REFUSALS[name]
    chosen, unit = unit_before(name, text)
    with pytest.raises(vkrun.InputError, match=rf"f.mlir:\d+: .*{cause}"):
        run_passes([chosen], unit)


def test_the_signature_gains_an_argument_for_a_result():
    chosen, unit = unit_before("read-signature", EXP)
    run_passes([chosen], unit)
    names, types, [result], _ = unit.signature
    assert (names[0], [*map(str, types)], result.argument) == ("x", [T, T], 1)


def test_dumping_shows_each_pass_in_order_and_changes_nothing(tmp_path):
    path, folder = save(tmp_path, EXP_OF_ABS), tmp_path / "stages"
    assert compile_to_spirv(path, None, dump_ir=folder) == compile_to_spirv(path, None)
    stages = [each.stem.partition("-")[2] for each in sorted(folder.iterdir())]
    passes = [each.name for each in passes_of(Pipeline.IN_PLACE)]
    later = ["partitioned", "scheduled", "legalised", "kernel0", "kernel0"]
    assert stages == ["parsed", *passes, *later]
