"""Running a traced graph again, with other ops in the place of those that torch-mlir gets wrong.

Unlike those of `torch_repairs`, these need the type of an op's result, or call the op itself.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from vkrun.base.errors import InputError
from vkrun.compilers.importers.torch_repairs import aten, widened_bytes

_FIND_INDICES = aten.argmax.default, aten.argmin.default, aten.max.dim, aten.min.dim
_GROUPS = 9  # The position of that argument of `convolution_backward`.


class RewritingInterpreter(torch.fx.Interpreter):  # type: ignore[misc]
    """Calls the ops of a graph one by one, while another trace records them."""

    def run_node(self, node: Any) -> Any:
        op = node.target
        if not isinstance(op, torch._ops.OpOverload):  # noqa: SLF001
            return super().run_node(node)
        arguments, options = self.fetch_args_kwargs_from_env(node)
        if op is aten.convolution_backward.default and arguments[_GROUPS] != 1:
            raise InputError("torch-mlir cannot lower convolution_backward with groups")
        dtype = getattr(node.meta.get("val"), "dtype", torch.uint8)
        promotes = torch.Tag.pointwise in op.tags or op in (aten.cat.default, aten.stack.default)
        if promotes and dtype not in (torch.uint8, torch.bool):

            def promoted(x: Tensor) -> Tensor:
                return widened_bytes(x).to(dtype) if x.dtype == torch.uint8 else x

            arguments = tree_map_only(Tensor, promoted, arguments)
        result = op(*arguments, **options)
        if op in _FIND_INDICES and arguments[0].is_floating_point():
            return _with_first_nan(result, *arguments, **options)
        return result


def _with_first_nan(result: Any, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """Return the result of a search for an extreme, in which a NaN wins. torch-mlir skips it."""
    are_nans = (x != x).to(torch.int32)
    if dim is None:
        has_nan, first = are_nans.amax(), are_nans.argmax()
    else:
        has_nan, first = are_nans.max(dim, keepdim)
    if isinstance(result, Tensor):
        return torch.where(has_nan > 0, first, result)
    values, indices = result
    return values, torch.where(has_nan > 0, first, indices)
