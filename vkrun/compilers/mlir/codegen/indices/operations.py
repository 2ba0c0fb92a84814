"""The ops on indices, by their names in the index dialect, as operations of `base.intervals`."""

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir

# The low bits of the result of these depend only on the low bits of their operands.
LOW_BITS_SUFFICE = {
    **{name: name for name in ("add", "sub", "mul", "shl", "and", "or")},
    "xor": "or",
    **dict.fromkeys(["select", "broadcast", "splat", "shape_cast", "transpose"], "either"),
    **dict.fromkeys(["from_elements", "to_elements", "interleave", "deinterleave"], "either"),
    **dict.fromkeys(["extract_strided_slice", "insert_strided_slice"], "either"),
    **dict.fromkeys(["shuffle", "extract", "insert"], "either"),
}
SIGNED = {
    "divs": "div",
    "ceildivs": "ceildiv",
    "floordivs": "floordiv",
    "rems": "rem",
    "shrs": "shr",
    "mins": "min",
    "maxs": "max",
    "minu": "either",  # Extending the sign keeps the order of unsigned numbers too.
    "maxu": "either",
}
UNSIGNED = {"divu": "div", "ceildivu": "ceildiv", "remu": "rem", "shru": "shr"}
CASTS = "index_cast", "index_castu", "casts", "castu"
VALUE_DIALECTS = "arith.", "index.", "math.", "vector."


def short_name(op: Operation) -> str:
    """Return an op's name without its dialect, as the index dialect spells it: "add", "divs"."""
    dialect, _, name = ir.name_of(op).partition(".")
    return name.removesuffix("i") if dialect == "arith" else name
