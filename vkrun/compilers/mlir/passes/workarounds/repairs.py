"""Respelling the inputs that MLIR 22 gets wrong, as others that mean the same."""

import re
from typing import Any

from xdsl.dialects import builtin
from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.rewriter import Rewriter

from vkrun.base import integers
from vkrun.compilers.mlir import ir

_STRING_OR_COMMENT = r'"(?:\\.|[^"\\])*"|//[^\n]*'
_FLOOR_DIVISION = re.compile(
    rf"{_STRING_OR_COMMENT}|(?<![\w%#@$^!.])floordiv\b(?P<divisor>[\s-]*(?:%[\w$.#-]+|\w*))"
)
_PAD = re.compile(r'"tensor\.pad"\([^()]*\) <\{(?!nofold)')
_TRANSFERS = "vector.transfer_read", "vector.transfer_write"


def without_floor_divisions(text: str) -> str:
    """MLIR takes `e + ((e floordiv q) * q - 1)` for `e mod q`, wherever such a sum arises.

    So `e floordiv q` becomes `e * -1 ceildiv q * -1`, before the parser sees it.
    """
    pieces: list[str] = []
    done = 0
    for found in _FLOOR_DIVISION.finditer(text) if "floordiv" in text else ():
        if found["divisor"] is not None and found.start() >= done:
            end = _after_parentheses(text, found.end())
            divisor = without_floor_divisions(text[found.start("divisor") : end])
            pieces += text[done : found.start()], f"* -1 ceildiv{divisor} * -1"
            done = end
    return "".join([*pieces, text[done:]])


def _after_parentheses(text: str, start: int) -> int:
    depth = 0
    for position in range(start, len(text)):
        if not depth and text[position] != "(":
            return position
        depth += (text[position] == "(") - (text[position] == ")")
    return start


def with_unfoldable_pads(generic_text: str) -> str:
    """Mark each pad `nofold`, since MLIR deletes one that shifts and keeps its type."""
    return _PAD.sub(r"\g<0>nofold, ", generic_text)


def drop_empty_abis(module: Operation) -> None:
    """They say nothing, and xDSL would print them without their brackets."""
    for op in module.walk():
        if ir.get(op, "spirv.entry_point_abi") == "":
            del op.attributes["spirv.entry_point_abi"]


def repair(module: Operation) -> None:
    for op in ir.find(module, "vector.mask"):
        _move_mask_into_write(op)
    for number, op in enumerate(ir.find(module, *_TRANSFERS)):
        _hide_masked_transfer(op, number)
    for op in ir.find(module, "vector.shuffle"):
        if not ir.shape_of(op.operands[0].type):
            _shuffle_scalars(op)
    for op in ir.find(module, "scf.index_switch"):
        _clamp_selector(op)
    for op in ir.find(module, "bufferization.to_tensor"):
        _mark_if_alone(op)
    for op in ir.find(module, "gpu.subgroup_mma_compute"):
        _check_transposes(op)


def _mark_if_alone(op: Operation) -> None:
    """Bufferisation that spares a function's boundary leaves this op, and cannot take it again."""
    [memory] = op.operands
    is_fresh = isinstance(memory, OpResult) and ir.name_of(memory.op) == "memref.alloc"
    if is_fresh and [ir.name_of(x.operation) for x in memory.uses].count(ir.name_of(op)) == 1:
        op.properties["restrict"] = builtin.UnitAttr()


def _check_transposes(product: Operation) -> None:
    """Its flags only repeat those of the loads. Where they disagree, so do MLIR's lowerings."""
    for flag, matrix in zip(("a_transpose", "b_transpose"), product.operands, strict=False):
        load = matrix.owner
        is_loaded = isinstance(load, Operation) and ir.name_of(load).endswith("load_matrix")
        if ir.get(product, flag) and is_loaded and not ir.get(load, "transpose"):  # type: ignore[arg-type]
            raise ir.refusal(
                product, f"with {flag}, the op that loads the matrix needs `transpose`"
            )


def _clamp_selector(switch: Operation) -> None:
    """MLIR's lowering compares only the low 32 bits. Just outside the cases, those tell enough."""
    cast: Any = switch.operands[0].owner
    if isinstance(cast, Operation) and ir.name_of(cast) == "arith.index_castui":
        _read_with_a_sign(switch, cast.operands[0])
    cases = ir.get(switch, "cases") or [0]
    if max(map(abs, cases)) >= (1 << 31) - 1:
        raise ir.refusal(switch, "its cases must fit in 32 bits")
    for name, end in ("arith.maxsi", min(cases) - 1), ("arith.minsi", max(cases) + 1):
        operands = [switch.operands[0], ir.index_before(switch, end)]
        switch.operands[0] = ir.value_before(switch, name, operands, "index")


def _read_with_a_sign(switch: Operation, selector: SSAValue) -> None:
    """A `cf.switch` arrives without signs, so its case -1 is the largest number of its width."""
    bits, cases = ir.bits_of(str(selector.type)), ir.get(switch, "cases")
    if bits >= 32 and cases and all(0 <= each < 1 << bits for each in cases):
        signed = ", ".join(str(integers.wrap(each, bits)) for each in cases)
        switch.properties["cases"] = ir.attribute(f"array<i64: {signed}>")
        switch.operands[0] = ir.value_before(switch, "arith.index_cast", [selector], "index")


def _move_mask_into_write(mask: Operation) -> None:
    """Bufferisation refuses to copy the tensor of a write that stands in a `vector.mask`."""
    write, *_ = ir.children_of(mask)
    if ir.name_of(write) == "vector.transfer_write" and write.results:
        ir.detach(write)
        *counts, _ = ir.get(write, "operandSegmentSizes")
        write.operands = [*write.operands, mask.operands[0]]
        sizes = ", ".join(map(str, [*counts, 1]))
        write.properties["operandSegmentSizes"] = ir.attribute(f"array<i32: {sizes}>")
        Rewriter.replace_op(mask, write)


def _hide_masked_transfer(op: Operation, number: int) -> None:
    """Folds and bufferisation overlook the mask of a transfer that seems to cover its tensor.

    They need constant indices to think so, and here each index gains a zero that cannot be folded.
    """
    *_, indices, masks = groups = ir.segments(op, range(len(op.operands)))
    indices = groups[1] if ir.name_of(op) == "vector.transfer_read" else indices
    parent = op.parent_op()
    place = parent if parent and ir.name_of(parent) == "vector.mask" else op
    if (masks or place is not op) and any(map(ir.is_tensor, op.operands)):
        bits = ir.value_before(place, "index.sizeof", (), "index", {"vkrun.unique": str(number)})
        zero = ir.value_before(place, "arith.shrui", [bits, ir.index_before(place, 16)], "index")
        for each in indices:
            op.operands[each] = ir.value_before(
                place, "arith.addi", [op.operands[each], zero], "index"
            )


def _shuffle_scalars(op: Operation) -> None:
    """Folding an extract from a shuffle of vectors of rank 0 crashes."""
    type_ = op.results[0].type
    assert isinstance(type_, builtin.VectorType)
    whole = {"static_position": "array<i64>"}
    scalars: list[SSAValue] = [
        ir.value_before(op, "vector.extract", [each], type_.element_type, whole)
        for each in op.operands
    ]
    chosen = [scalars[position] for position in ir.get(op, "mask")]
    Rewriter.replace_op(op, [], [ir.value_before(op, "vector.from_elements", chosen, type_)])
