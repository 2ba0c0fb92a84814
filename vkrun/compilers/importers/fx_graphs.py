"""Graphs of PyTorch, through torch-mlir's importer."""

import functools
import io
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vkrun.base.errors import InputError
from vkrun.compilers.importers import torch_dialect, torch_repairs

_SUBJECT = "this graph"
_SEED = "@global_seed"
_HEAD = re.compile(r"(func\.func @main\()(.*\{\n)")


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """Return how to split PyTorch's ops into those that torch-mlir lowers rightly."""
    try:
        from torch_mlir.extras.fx_decomp_util import get_decomposition_table
    except ModuleNotFoundError as error:
        raise torch_dialect.missing(error.name, "torch") from None
    return {**get_decomposition_table(), **torch_repairs.REPAIRS}


class _Call(torch.nn.Module):  # type: ignore[misc]
    """A function as a module, which is what `torch.export` takes."""

    def __init__(self, function: Callable[..., Sequence[Tensor]]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self.function(*inputs)


def text_of(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]
) -> tuple[str, bool]:
    """Return a function of tensors as linalg, for these shapes, and whether it takes a seed.

    torch-mlir starts its random numbers from 0. Here they start from a first argument, an i64.
    """
    table = decompositions()
    from torch_mlir import fx

    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            module = fx.export_and_import(_Call(function), *inputs, decomposition_table=table)
    except InputError as error:  # PyTorch has added its graph to the message.
        raise InputError(str(error).partition("\n")[0]) from None
    except Exception as error:  # Neither library has a common class for its errors.
        cause = torch_dialect.cause_of(error)
        raise InputError(f"torch-mlir cannot import {_SUBJECT}: {cause}") from error
    module.operation.write_bytecode(bytecode := io.BytesIO())
    text = torch_dialect.to_linalg(bytecode.getvalue(), torch_dialect.FROM_FX, _SUBJECT).decode()
    if f"global_load {_SEED}" not in text:
        return text, False
    store = f"ml_program.global_store {_SEED} = %seed : tensor<i64>\n"
    return _HEAD.sub(rf"\1%seed: tensor<i64>{', ' * bool(inputs)}\2{store}", text, count=1), True
