"""The dispatch graph: it exists before any code does, and its sizes stay small."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import vkrun
from tests import support
from tests.compilers.mlir.helpers import indices, load
from vkrun.compilers.mlir import foreign_dialects, lowering
from vkrun.compilers.mlir.analysis import signature
from vkrun.compilers.mlir.codegen import converter
from vkrun.compilers.mlir.compiler import run_device_passes
from vkrun.compilers.mlir.dispatch import graph as graphs
from vkrun.compilers.mlir.dispatch import printer
from vkrun.compilers.mlir.passes.manager import CompilationUnit
from vkrun.compilers.mlir.source import Source
from vkrun.compilers.mlir.target import ANY_DEVICE
from vkrun.compilers.mlir.tools import Tools
from vkrun.compilers.options import Options
from vkrun.executable import sizes
from vkrun.executable.steps import Allocate

ROWS = "tensor<?x4xf32>"


@pytest.fixture
def graph_of(monkeypatch):
    """Gives the graph of some MLIR, while any attempt to emit code fails the test."""
    monkeypatch.setattr(converter.Converter, "__init__", lambda *_: pytest.fail("it emits code"))

    def graph_of(text):
        source, options = (
            Source(
                "f.mlir",
                text,
                Tools("f.mlir", None, foreign_dialects.are_in(text)),
                follows_schedule=True,
            ),
            Options(),
        )
        unit = CompilationUnit(source, ANY_DEVICE, options)
        function = run_device_passes(unit)
        arguments = signature.describe(function, unit.signature.names, unit.signature.types)
        return lowering.graph_of(source, function, arguments, ANY_DEVICE, options, {})

    return graph_of


@pytest.mark.parametrize("path", sorted(support.SHADERS.glob("*.mlir")), ids=lambda x: x.stem)
def test_the_gallery_has_graphs_without_an_emitter(graph_of, path):
    text = path.read_text()
    graph = graph_of(text)
    assert printer.to_text(graph).count("dispatch ") == len(graph.dispatches) > 0
    has_own_grid = "func.func" in text
    assert all((each.grid is not None) == has_own_grid for each in graph.dispatches)


def test_grids_and_temporaries_follow_the_sizes_of_the_arguments(graph_of):
    graph = graph_of("""
    func.func @f(%x: memref<?xf32>, %y: memref<?xf32>) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %n = memref.dim %x, %c0 : memref<?xf32>
      %t = memref.alloc(%n) : memref<?xf32>
      memref.copy %x, %t : memref<?xf32> to memref<?xf32>
      scf.parallel (%i) = (%c0) to (%n) step (%c1) {
        %v = memref.load %t[%i] : memref<?xf32>
        memref.store %v, %y[%i] : memref<?xf32>
      }
      return
    }""")
    scope = sizes.SizeScope({sizes.dimension(0, 0): 1000, sizes.dimension(1, 0): 1000})
    temporaries = [each for each in graphs.walk(graph.steps) if isinstance(each, Allocate)]
    assert [scope.evaluate(each.nbytes) for each in temporaries] == [4000]
    _, loop = graph.dispatches
    assert [*map(scope.evaluate, loop.grid)] == [-(-1000 // loop.workgroup_size[0]), 1, 1]


def reshapes(count):
    """Return a function that flattens its rows, negates and splits them again, many times over."""
    lines = [f"func.func @f(%t0: {ROWS}) -> {ROWS} {{", indices(0, 4)]
    for n in range(count):
        lines.append(f"""
        %flat{n} = tensor.collapse_shape %t{n} [[0, 1]] : {ROWS} into tensor<?xf32>
        %size{n} = tensor.dim %flat{n}, %c0 : tensor<?xf32>
        %e{n} = tensor.empty(%size{n}) : tensor<?xf32>
        %neg{n} = linalg.negf ins(%flat{n} : tensor<?xf32>) outs(%e{n} : tensor<?xf32>)
            -> tensor<?xf32>
        %rows{n} = arith.divsi %size{n}, %c4 : index
        %t{n + 1} = tensor.expand_shape %neg{n} [[0, 1]] output_shape [%rows{n}, 4]
            : tensor<?xf32> into {ROWS}""")
    return "\n".join([*lines, f"return %t{count} : {ROWS} }}"])


def test_the_sizes_of_a_chain_of_reshapes_grow_with_its_length(graph_of):
    def count_nodes(length):
        grids = (size for each in graph_of(reshapes(length)).dispatches for size in each.grid)
        return len([*sizes.walk(grids)])

    assert count_nodes(24) <= 2.1 * count_nodes(12)


def test_a_chain_of_reshapes_runs(device, tmp_path):
    x = np.arange(12, dtype="f4").reshape(3, 4)
    assert_array_equal(load(tmp_path, reshapes(25), device)(x), -x)


def test_a_thousand_chained_scalar_ops_give_a_size(device, tmp_path):
    steps = (
        f"%n{n + 1} = arith.{'subi' if n % 2 else 'addi'} %n{n}, %step : index" for n in range(1001)
    )
    text = f"""func.func @f(%n0: index, %step: index, %v: f32) -> tensor<?xf32> {{
      {" ".join(steps)}
      %e = tensor.empty(%n1001) : tensor<?xf32>
      %y = linalg.fill ins(%v : f32) outs(%e : tensor<?xf32>) -> tensor<?xf32>
      return %y : tensor<?xf32>
    }}"""
    assert load(tmp_path, text, device)(3, 2, 7.0).tolist() == [7.0] * 5


@pytest.mark.parametrize("failing", range(3))
def test_equal_loops_share_a_kernel_and_report_their_own_lines(device, tmp_path, failing):
    loops = (
        f"""scf.parallel (%i) = (%c0) to (%c4) step (%c1) {{
          %v = memref.load %m{n}[%i] : memref<4xi1>
          cf.assert %v, "it is false"
        }}
        """
        for n in range(3)
    )
    arguments = ", ".join(f"%m{n}: memref<4xi1>" for n in range(3))
    text = f"func.func @f({arguments}) {{ {indices(0, 1, 4)}\n{''.join(loops)} return }}"
    function, masks = load(tmp_path, text, device), np.ones((3, 4), bool)
    assert len(function.runner.executable.modules) == (3 if device.engine.is_checked else 1)
    function(*masks)
    masks[failing, 2] = False
    with pytest.raises(vkrun.CheckError, match=rf"mlir:{4 + 4 * failing}: assertion failed"):
        function(*masks)
