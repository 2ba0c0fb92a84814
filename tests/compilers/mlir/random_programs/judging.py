"""Running random programs on devices and on the reference, and comparing the results."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import vkrun
from tests.compilers.mlir.helpers import DTYPES, has_type, save
from tests.compilers.mlir.random_programs import (
    arithmetic,
    arrays,
    composites,
    kernels,
    layers,
    subgroups,
)
from tests.compilers.mlir.random_programs.drafting import Batch, copies_of
from tests.compilers.mlir.random_programs.numpy_programs import Program


def _vector_program(seeds, wide):
    [seed], elements = seeds, ["f32", "i32", "f16", "bf16", "i8", "i16", *["f64", "i64"] * wide]
    program = Program(seed, elements[seed % len(elements)], steps=6)
    given = program.source, program.target * 0, np.zeros(len(program.log) + 1)
    return Batch(
        program.text(), copies_of([0, *(x.astype(DTYPES[program.element]) for x in given)]), 1
    )


class Family(NamedTuple):
    make: Callable[[range, bool], Batch]  # Takes a seed for each program, and `wide`.
    per_file: int


FAMILIES = {
    "arithmetic": Family(arithmetic.make, 24),
    "kernels": Family(kernels.make, 4),
    "tensors": Family(arrays.on_tensors, 3),
    "faults": Family(arrays.with_a_fault, 1),
    "memrefs": Family(arrays.on_memrefs, 3),
    "vectors": Family(_vector_program, 1),
    "subgroups": Family(subgroups.make, 3),
    "layers": Family(layers.make, 1),
    "composites": Family(composites.make, 3),
}


def has_wide_types(device):
    return has_type(device, "i64") and has_type(device, "f64")


def disagreement(batch, device, folder):
    """How the device differs from the reference, or None. An error counts, unless it is due."""
    path = save(folder, batch.text)
    try:
        size = batch.subgroup_size
        reference = vkrun.reference(path, subgroup_size=size or device.engine.target.subgroup_size)
        kernel = vkrun.load(path, device=device, subgroup_size=size)
        results = zip(batch.results, reference.runner.convention.results, strict=True)
        untied = [room for room, result in results if not result.is_in_place]
        outcomes = [[*batch.arguments(), *map(np.copy, untied)] for _ in range(2)]
        kernel(*outcomes[1], grid=batch.grid)
        if batch.failure:
            return f"it should fail with {batch.failure}, and has run"
        reference(*outcomes[0], grid=batch.grid)
    except vkrun.Error as error:
        is_expected = batch.failure and re.search(batch.failure, str(error))
        return None if is_expected else f"{type(error).__name__}: {error}"
    return batch.compare(*outcomes)
