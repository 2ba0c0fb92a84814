"""xDSL's IR as the compiler uses it. Every op is generic: MLIR has verified it already.

The rest of the compiler says `ir.NAME` for what is gathered here.
"""

from vkrun.compilers.mlir.ir.builder import (
    INTEGER_PREDICATES,
    allocate_before,
    arith_before,
    array,
    collecting_before,
    compare_before,
    create,
    detach,
    drop_results,
    index_before,
    insert_before,
    replace_with_body,
    rounded_float,
    size_before,
    value_before,
)
from vkrun.compilers.mlir.ir.constants import Blob, Dense
from vkrun.compilers.mlir.ir.ops import (
    CONTROL_FLOW,
    body_of,
    children_of,
    constant_of,
    find,
    free_values,
    get,
    line_of,
    lookup,
    mixed,
    name_of,
    plain,
    reached,
    refusal,
    segments,
    terminator_of,
    where,
)
from vkrun.compilers.mlir.ir.parser import attribute, parse
from vkrun.compilers.mlir.ir.printer import spelled, to_text
from vkrun.compilers.mlir.ir.types import (
    DYNAMIC,
    NARROW_FLOATS,
    WIDE,
    bits_of,
    dimensions_of,
    dtype_of,
    element_of,
    is_array,
    is_float,
    is_memref,
    is_tensor,
    lanes_of,
    shape_of,
)
