"""Decompositions of the ops that torch-mlir lowers wrongly for some values, or not at all.

Each gives `NotImplemented` where the op is right as it is.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
REPAIRS: dict[Any, Callable[..., Any]] = {}
_Repair = Callable[..., Any]


def _repairs(*ops: Any) -> Callable[[_Repair], _Repair]:
    """Register a function for some overloads. It takes the overload, and then its arguments."""

    def register(function: _Repair) -> _Repair:
        REPAIRS.update({op: functools.partial(function, op) for op in ops})
        return function

    return register


def _promoted(a: Any, b: Any) -> list[Tensor]:
    dtype = torch.result_type(a, b)
    return [
        x.to(dtype) if isinstance(x, Tensor) else torch.full((), x, dtype=dtype) for x in (a, b)
    ]


def widened_bytes(x: Any) -> Any:
    """Return a uint8 tensor in a wider type. torch-mlir reads its bits with a sign."""
    return x.to(torch.int32) & 0xFF if isinstance(x, Tensor) and x.dtype == torch.uint8 else x


def _has_bytes(*values: Any) -> bool:
    return any(isinstance(x, Tensor) and x.dtype == torch.uint8 for x in values)


@_repairs(aten.maximum.default, aten.minimum.default)
def _extreme(op: Any, a: Any, b: Any) -> Tensor:
    """Keep a NaN on either side."""
    a, b = _promoted(a, b)
    wins = a > b if op is aten.maximum.default else a < b
    return torch.where(wins | (a != a) if a.is_floating_point() else wins, a, b)


@_repairs(aten.clamp.default, aten.clamp.Tensor)
def _clamp(op: Any, x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else _extreme(aten.maximum.default, x, min)
    return x if max is None else _extreme(aten.minimum.default, x, max)


@_repairs(aten.hardtanh.default)
def _hardtanh(op: Any, x: Tensor, min_val: float = -1, max_val: float = 1) -> Tensor:
    return _clamp(op, x, min_val, max_val).to(x.dtype)


@_repairs(aten.reciprocal.default)
def _reciprocal(op: Any, x: Tensor) -> Tensor:
    """Give infinity for 0, where torch-mlir has an assertion."""
    return torch.ones_like(x) / x


@_repairs(
    *(getattr(aten, x).Tensor for x in ("lt", "le", "gt", "ge", "eq", "ne")),
    *(getattr(aten, x).Scalar for x in ("lt", "le", "gt", "ge", "eq", "ne")),
    aten.argmax.default,
    aten.argmin.default,
)
def _comparison(op: Any, *arguments: Any, **options: Any) -> Any:
    return (
        op(*map(widened_bytes, arguments), **options) if _has_bytes(*arguments) else NotImplemented
    )


@_repairs(
    aten.amax.default, aten.amin.default, aten.max.default, aten.min.default, aten.abs.default
)
def _selection(op: Any, x: Tensor, *arguments: Any, **options: Any) -> Any:
    return (
        op(widened_bytes(x), *arguments, **options).to(x.dtype) if _has_bytes(x) else NotImplemented
    )


@_repairs(aten.max.dim, aten.min.dim, aten.sort.default, aten.sort.stable, aten.topk.default)
def _selection_with_indices(op: Any, x: Tensor, *arguments: Any, **options: Any) -> Any:
    if op is aten.sort.stable:  # vkrun's sort always is.
        return torch.sort(x, options.get("dim", -1), options.get("descending", False))
    if not _has_bytes(x):
        return NotImplemented
    values, indices = op(widened_bytes(x), *arguments, **options)
    return values.to(x.dtype), indices


@_repairs(aten.sum.dim_IntList, aten.mean.dim, aten.mean.default, aten.cumsum.default)
def _sum(op: Any, x: Tensor, *arguments: Any, dtype: Any = None, **options: Any) -> Any:
    """Add up floats of 16 bits in 32, as PyTorch does."""
    if _has_bytes(x):
        return op(widened_bytes(x), *arguments, dtype=dtype, **options)
    if (dtype or x.dtype) not in (torch.float16, torch.bfloat16):
        return NotImplemented
    return op(x.float(), *arguments, **options).to(dtype or x.dtype)


@_repairs(aten.floor_divide.default, aten.div.Tensor_mode, aten.div.Scalar_mode)
def _division(op: Any, a: Any, b: Any, rounding_mode: str | None = "floor") -> Any:
    """Divide integers as integers, where torch-mlir goes through f64."""
    dtype = torch.result_type(a, b)
    if dtype.is_floating_point or not rounding_mode:
        is_plain = op is not aten.floor_divide.default
        return NotImplemented if is_plain else torch.div(a, b, rounding_mode="floor")
    if rounding_mode == "trunc" and dtype != torch.uint8:
        return NotImplemented
    a, b = map(widened_bytes, _promoted(a, b))
    quotient = torch.div(a, b, rounding_mode="trunc")
    is_above = (quotient * b != a) & ((a < 0) ^ (b < 0))
    return torch.where(is_above, quotient - 1, quotient).to(dtype)


@_repairs(aten.remainder.Tensor, aten.remainder.Scalar, aten.fmod.Tensor, aten.fmod.Scalar)
def _remainder(op: Any, a: Tensor, b: Any) -> Any:
    return (
        op(widened_bytes(a), widened_bytes(b)).to(torch.result_type(a, b))
        if _has_bytes(a, b)
        else NotImplemented
    )


@_repairs(aten.__lshift__.Tensor, aten.__lshift__.Scalar)
def _left_shift(op: Any, a: Tensor, b: Any) -> Tensor:
    return torch.bitwise_left_shift(*_promoted(a, b))


@_repairs(aten.__rshift__.Tensor, aten.__rshift__.Scalar)
def _right_shift(op: Any, a: Tensor, b: Any) -> Tensor:
    return torch.bitwise_right_shift(*map(widened_bytes, _promoted(a, b))).to(
        torch.result_type(a, b)
    )


@_repairs(aten.index.Tensor)
def _index(op: Any, x: Tensor, indices: Sequence[Any]) -> Any:
    """Turn each mask into positions. On a mask, torch-mlir's patterns never come to an end."""
    masks = [each is not None and each.dtype == torch.bool for each in indices]
    if not any(masks):
        return NotImplemented
    pairs = zip(indices, masks, strict=True)
    return op(x, [z for y, is_mask in pairs for z in (y.nonzero().unbind(1) if is_mask else [y])])


@_repairs(aten.constant_pad_nd.default)
def _pad(op: Any, x: Tensor, amounts: Sequence[int], value: float = 0) -> Any:
    """Crop by slicing. torch-mlir drops a pad that shifts a tensor and keeps its shape."""
    if min(amounts, default=0) >= 0:
        return NotImplemented
    x = op(x, [max(each, 0) for each in amounts], value)
    for axis, ends in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
        start, end = (max(-each, 0) for each in ends)
        x = x.narrow(-axis, start, x.shape[-axis] - start - end)
    return x.clone()
