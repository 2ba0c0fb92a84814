"""A strategy from outside the package, which splits a sum into two dispatches."""

from dataclasses import dataclass

import numpy as np
import pytest

import vkrun
from tests.compilers.mlir.helpers import save, small_integers
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch import partitioner
from vkrun.compilers.mlir.strategies import registry
from vkrun.devtools.timing import tuning
from vkrun.executable.steps import dispatches_in

LENGTH = 4096
SUM = f"""func.func @f(%x: memref<{LENGTH}xf32>, %total: memref<f32>) {{
  linalg.reduce {{arith.addf}} ins(%x : memref<{LENGTH}xf32>) outs(%total : memref<f32>)
      dimensions = [0]
  return
}}"""


@dataclass(frozen=True)
class SplitSum:
    """Sums each of some parts into a temporary, and then sums those."""

    parts: int
    is_preferred: bool = True

    def apply(self, region, graph):
        [op] = region.ops
        (x, total), shape = op.operands, [self.parts, LENGTH // self.parts]
        rows = ir.create(
            "memref.expand_shape",
            [x],
            [f"memref<{shape[0]}x{shape[1]}xf32>"],
            {"reassociation": "[[0, 1]]", "static_output_shape": ir.array("i64", shape)},
        )
        no_sizes = {"operandSegmentSizes": "array<i32: 0, 0>"}
        sums = ir.create("memref.alloc", (), [f"memref<{self.parts}xf32>"], no_sizes)
        zero = ir.create("arith.constant", (), ["f32"], {"value": "0.0 : f32"})
        clear = ir.create("gpu.memset", [*sums.results, *zero.results])
        first, second = op.clone(), op.clone()
        first.operands, second.operands = [*rows.results, *sums.results], [*sums.results, total]
        maps = "[affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>]"
        kinds = "[#linalg.iterator_type<parallel>, #linalg.iterator_type<reduction>]"
        first.properties.update(
            indexing_maps=ir.attribute(maps), iterator_types=ir.attribute(kinds)
        )
        ops = rows, sums, zero, clear, first, second
        ir.insert_before(op, *ops)
        partitioner.add_ops(graph, ops)


@pytest.fixture
def load_sum(device, tmp_path):
    def split_sums(region, graph):
        return [SplitSum(16), SplitSum(64)] if region.group[0].nest.extents == [LENGTH] else []

    with registry.registered(split_sums):
        yield lambda **options: vkrun.load(save(tmp_path, SUM), device=device, **options)


def total_of(function):
    function(small_integers(0, LENGTH, "f4"), total := np.array(5, "f4"))
    return total


def test_it_makes_two_dispatches_that_match_the_reference(load_sum, tmp_path):
    function = load_sum()
    assert len(dispatches_in(function.runner.executable.steps)) == 2
    expected = total_of(vkrun.reference(save(tmp_path, SUM)))
    assert total_of(function) == expected == 5 + small_integers(0, LENGTH, "f4").sum()


@pytest.mark.slow
def test_tuning_can_choose_its_other_candidate(load_sum, monkeypatch):
    verdicts = iter([True])  # The first rival wins, and no other: a test must not time anything.
    monkeypatch.setattr(tuning, "_is_faster", lambda new, old: next(verdicts, False))
    function = load_sum(tune=True)
    assert total_of(function) == 5 + small_integers(0, LENGTH, "f4").sum()
    assert function.runner.executable.steps[0].nbytes == 64 * 4
