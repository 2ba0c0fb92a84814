"""Seeded random chains of linalg ops against NumPy, for whatever fusion and tiling make of them."""

import os

import numpy as np
import pytest

from tests.compilers.mlir.helpers import load, shaped
from tests.compilers.mlir.random_programs.drafting import listed

SIZES = [1, 2, 3, 4, 8, 13, 16, 132]


def random_chain(seed):
    """A function, and its inputs and results. A value's dimensions are named by letters."""
    random = np.random.default_rng(seed)
    sizes = dict(zip("ijk", random.choice(SIZES, 3, replace=False).tolist(), strict=True))
    declared = {loop: "?" if random.random() < 0.3 else size for loop, size in sizes.items()}

    def type_of(loops):
        return shaped("tensor", [declared[loop] for loop in loops], "i32")

    values = {
        f"%{loops}": (loops, random.integers(-9, 9, [sizes[x] for x in loops], np.int32))
        for loops in ("ijk", "ij", "jk", "ki", "j")
    }
    inputs = dict(values)
    lines = ["%seven = arith.constant 7 : i32"]
    for axis, loop in enumerate("ijk"):
        lines.append(f"%c{axis} = arith.constant {axis} : index")
        lines.append(f"%size_{loop} = tensor.dim %ijk, %c{axis} : {type_of('ijk')}")
    for n in range(5):
        x, y = list(values)[-1], random.choice(list(values))
        (of_x, a), (of_y, b) = values[x], values[y]
        loops = sorted({*of_x, *of_y})
        kept = [loop for loop in random.permutation(loops) if random.random() < 0.75]
        kept, start = (
            "".join(kept),
            random.choice([k for k, v in values.items() if [*v[0]] == kept] + [""]),
        )
        if not start or start in inputs:
            start, dynamic = f"%start{n}", listed(f"%size_{x}" for x in kept if declared[x] == "?")
            result = type_of(kept)
            lines.append(f"%empty{n} = tensor.empty({dynamic}) : {result}")
            lines.append(
                f"{start} = linalg.fill ins(%seven : i32) outs(%empty{n} : {result}) -> {result}"
            )
        maps = listed(
            f"affine_map<({listed(loops)}) -> ({listed(each)})>" for each in (of_x, of_y, kept)
        )
        kinds = listed('"parallel"' if loop in kept else '"reduction"' for loop in loops)
        lines.append(f"""
          %v{n} = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}
            ins({x}, {y} : {type_of(of_x)}, {type_of(of_y)}) outs({start} : {type_of(kept)}) {{
          ^body(%a: i32, %b: i32, %old: i32):
            %product = arith.muli %a, %b : i32
            %new = arith.addi %old, %product : i32
            linalg.yield %new : i32
          }} -> {type_of(kept)}""")
        total = (
            np.einsum(f"{of_x},{of_y}->{kept}", a, b, dtype=np.int64) + values.get(start, (0, 7))[1]
        )
        values[f"%v{n}"] = kept, np.asarray(total).astype(np.int32)
    returned = ["%v4", f"%v{random.integers(4)}"]
    types = listed(type_of(values[name][0]) for name in returned)
    arguments = listed(f"{name}: {type_of(loops)}" for name, (loops, _) in inputs.items())
    lines = [
        f"func.func @f({arguments}) -> ({types}) {{",
        *lines,
        f"return {listed(returned)} : {types}",
        "}",
    ]
    return "\n".join(lines), [x for _, x in inputs.values()], [values[x][1] for x in returned]


@pytest.mark.parametrize("seed", range(15, 15 + int(os.environ.get("TESTS_SEEDS", 4))))
def test_a_random_chain_matches_numpy(device, tmp_path, seed):
    text, inputs, results = random_chain(seed)
    given = [*map(np.copy, inputs), *(np.full_like(result, 99) for result in results)]
    load(tmp_path, text, device)(*given)
    for found, expected in zip(given, inputs + results, strict=True):
        np.testing.assert_array_equal(found, expected)
