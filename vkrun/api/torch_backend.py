"""The backend of `torch.compile(model, backend="vkrun")`, an entry point for PyTorch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import _disable_current_modes

from vkrun.api.loader import loads
from vkrun.base.errors import InputError
from vkrun.compilers.importers import fx_graphs
from vkrun.compilers.importers.torch_rewrites import RewritingInterpreter

_OPTIONS = "device", "fast_math", "tune"


def backend(
    graph: torch.fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Any:
    """Return a callable that runs a graph, and its backward pass, on a Vulkan device.

    Args:
        graph: What PyTorch has traced.
        inputs: Examples of its inputs.
        options: Those of `torch.compile`: `device`, `fast_math` and `tune`, as for `vkrun.load`.
    """
    settings = dict(options or {})
    if unknown := [*settings.keys() - _OPTIONS]:
        raise InputError(f"vkrun has no option {unknown[0]!r}; it has {', '.join(_OPTIONS)}")

    def compile_(functional: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        versions: dict[object, _Specialization] = {}

        def run(arguments: list[Any]) -> list[Any]:
            key = tuple(
                (x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else repr(x)
                for x in arguments
            )
            if key not in versions:
                with _disable_current_modes():  # PyTorch watches a first call through one.
                    versions[key] = _Specialization(functional, arguments, settings)
            return versions[key].run(arguments)

        run.__dict__["_boxed_call"] = True  # It tells PyTorch to pass one list.
        return run

    # The fused ops that PyTorch would choose for a CPU have no lowering.
    with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        return aot_autograd(fw_compiler=compile_, bw_compiler=compile_)(graph, inputs)


class _Specialization:
    """A graph that is compiled for the shapes and the plain numbers of some arguments."""

    def __init__(
        self, graph: torch.fx.GraphModule, arguments: Sequence[Any], settings: Mapping[str, Any]
    ) -> None:
        # Each output is a number, None, or the layout of a tensor.
        self._outputs: list[Any] = []

        def on_tensors(*tensors: Tensor) -> list[Tensor]:
            given = iter(tensors)
            inputs = (next(given) if isinstance(x, Tensor) else x for x in arguments)
            outputs = RewritingInterpreter(graph).run(*inputs)
            self._outputs = [_OutputLayout(x) if isinstance(x, Tensor) else x for x in outputs]
            return [each for each in outputs if isinstance(each, Tensor)]

        tensors = [x.detach() for x in arguments if isinstance(x, Tensor)]
        for each in tensors:
            if each.device.type != "cpu":
                raise InputError(f"vkrun takes tensors from the CPU, and one is on {each.device}")
        text, self._takes_seed = fx_graphs.text_of(on_tensors, tensors)
        has_work = any(isinstance(each, _OutputLayout) for each in self._outputs)
        self._function = loads(text, **settings) if has_work else None

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        """Return the graph's outputs."""
        if self._function is None:
            return [*self._outputs]
        seed = [torch.randint(1 << 62, ())] if self._takes_seed else []
        inputs = [_as_array(x) for x in (*seed, *arguments) if isinstance(x, Tensor)]
        found = self._function(*inputs)
        arrays = iter(found if isinstance(found, tuple) else [found])
        return [
            x.tensor_of(next(arrays)) if isinstance(x, _OutputLayout) else x for x in self._outputs
        ]


class _OutputLayout:
    """The type and the strides that PyTorch expects of an output. Its views rely on them."""

    def __init__(self, traced: Tensor) -> None:
        self._dtype = traced.dtype
        self._order = sorted(range(traced.ndim), key=lambda axis: -_hint(traced.stride(axis)))

    def tensor_of(self, array: Any) -> Tensor:
        """Return an array as such a tensor."""
        flat = torch.from_numpy(array.reshape(-1).view(np.uint8))
        shape = array.shape[: len(self._order)]  # A complex number was a last dimension.
        tensor = (
            flat.view(self._dtype).view(shape)
            if array.size
            else torch.empty(shape, dtype=self._dtype)
        )
        if self._order == sorted(self._order):
            return tensor
        return torch.empty_permuted(shape, self._order, dtype=self._dtype).copy_(tensor)


def _hint(stride: Any) -> int:
    """Return a stride as a number. One that depends on data counts as large."""
    return stride if isinstance(stride, int) else 1 << 62


def _as_array(tensor: Tensor) -> NDArray[Any]:
    """Return a tensor's elements in row-major order, with no copy if they lie so."""
    plain = tensor.detach().resolve_conj().resolve_neg().contiguous()
    if plain.dtype == torch.bfloat16:
        from ml_dtypes import bfloat16

        return plain.view(torch.int16).numpy().view(bfloat16)  # type: ignore[no-any-return]
    is_narrow = plain.is_floating_point() and plain.element_size() == 1
    return (plain.view(torch.uint8) if is_narrow else plain).numpy()  # type: ignore[no-any-return]
