"""Counting the instructions of a kernel's main loop, in what Mesa's AMD compiler prints.

These are counts, and not times. They catch a loop that has become worse, and see nothing of caches,
of bank conflicts or of other vendors.
"""

import re
from typing import NamedTuple

_BITS = re.compile(r"_[bui](\d+)")
_MULTIPLY_ADD = re.compile(r"v_(?:dual_)?fma(?:c|ak|mk)?_f32")


class Loop(NamedTuple):
    """What one lane does in one iteration."""

    multiply_adds: int
    matrix_ops: int
    shared_loads: int
    shared_floats: float  # How many words those load from workgroup memory.
    global_floats: float
    other_vector_ops: int


def main_loop(listing):
    """Return the loop with the most multiplications. One runs from a label to a branch back."""
    lines = [line.partition(";")[0].strip() for line in listing.splitlines()]
    labels, loops = {}, []
    for number, line in enumerate(lines):
        if re.fullmatch(r"BB\d+:", line):
            labels[line[:-1]] = number
        elif line.startswith(("s_branch", "s_cbranch")) and line.split()[-1] in labels:
            loops.append(_counted(lines[labels[line.split()[-1]] : number]))
    return max(loops, key=lambda loop: (loop.matrix_ops, loop.multiply_adds))


def _counted(lines):
    names = [half.split()[0] for line in lines for half in line.split("::") if half.strip()]
    vector = [name for name in names if name.startswith("v_")]
    shared = [name for name in names if name.startswith("ds_load")]
    loads = [name for name in names if name.startswith(("buffer_load", "global_load"))]
    multiply_adds = sum(bool(_MULTIPLY_ADD.match(name)) for name in vector)
    matrix_ops = sum(name.startswith("v_wmma") for name in vector)
    others = len(vector) - multiply_adds - matrix_ops
    return Loop(multiply_adds, matrix_ops, len(shared), _words(shared), _words(loads), others)


def _words(loads):
    return sum(int(_BITS.search(name)[1]) / 32 * (1 + ("2addr" in name)) for name in loads)
