"""Export a pretrained decoder as MLIR, with two functions that share their weights.

    prefill(tokens, positions, *caches) -> (logits, *caches)    takes CHUNK tokens at once
    decode(tokens, positions, *caches) -> (logits, *caches)     takes one

Each writes its tokens' keys and values into the caches, at their positions, and gives the logits
of the last. It needs PyTorch, torch-mlir and transformers, and not vkrun.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch_mlir import fx, ir
from torch_mlir.dialects import torch as torch_dialect
from transformers import AutoModelForCausalLM, Cache

CHUNK = 8


class FixedCache(Cache):
    """Keys and values of a fixed capacity, which a call updates at some positions."""

    def __init__(self, tensors: list[Tensor], positions: Tensor) -> None:
        super().__init__(layers=[])
        self.tensors, self.positions = tensors, positions

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> Any:
        for index, rows in enumerate([keys, values], 2 * layer):
            self.tensors[index] = self.tensors[index].index_copy(2, self.positions, rows)
        return self.tensors[2 * layer], self.tensors[2 * layer + 1]


class Step(nn.Module):
    """A decoder as a function of tensors alone."""

    def __init__(self, model: Any, capacity: int) -> None:
        super().__init__()
        self.model, self.capacity = model, capacity

    def forward(self, tokens: Tensor, positions: Tensor, *caches: Tensor) -> tuple[Tensor, ...]:
        is_later = torch.arange(self.capacity) > positions[:, None]
        cache = FixedCache([*caches], positions)
        output = self.model(
            tokens[None],
            position_ids=positions[None],
            attention_mask=torch.where(is_later, -1e30, 0.0)[None, None],
            cache=cache,
            logits_to_keep=1,
        )
        return output.logits.flatten(), *cache.tensors


def pretrained(name: str) -> Any:
    """Return a model from Hugging Face or a folder, in f32."""
    return AutoModelForCausalLM.from_pretrained(
        name, attn_implementation="eager", dtype=torch.float32
    )


@torch.no_grad()
def export(model: Any, capacity: int, path: Path) -> None:
    """Write the two functions, for caches that hold so many tokens."""
    for owner in model.modules():
        for name, buffer in [*owner.named_buffers(recurse=False)]:
            owner.register_buffer(name, buffer, persistent=True)  # torch-mlir finds only these.
    layers = model(torch.zeros(1, 1, dtype=torch.int64)).cache.layers
    caches = [x.repeat(1, 1, capacity, 1) for each in layers for x in (each.keys, each.values)]
    torch_dialect.register_dialect(context := ir.Context())
    importer = fx.FxImporter(context=context)
    for name, count, form in ("prefill", CHUNK, "raw"), ("decode", 1, "linalg-on-tensors"):
        inputs = torch.arange(count), torch.arange(count), *caches
        module = fx.export_and_import(
            Step(model, capacity), *inputs, fx_importer=importer, func_name=name, output_type=form
        )
    with path.open("wb") as file:
        module.operation.print(file=file, binary=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="such as openai-community/gpt2")
    parser.add_argument("output", type=Path, help="a .mlir file")
    parser.add_argument("--capacity", type=int, default=128, help="of the caches, in tokens")
    given = parser.parse_args()
    export(pretrained(given.model), given.capacity, given.output)
