"""Linear layers with int8 and int4 weights beside the same in f32, for `export.py --workloads`."""

import functools

import torch
from torch import nn

SIZE, GROUP = 4096, 32


def interleaved(packed):
    return torch.stack([packed & 15, packed >> 4], -1).float() - 8


def low_halves_first(packed):
    groups = packed.view(SIZE, -1, GROUP // 2)
    return torch.cat([groups & 15, groups >> 4], -1).float() - 8


class Quantized(nn.Module):
    """A layer that holds bytes, and a scale for each group of the numbers in them."""

    def __init__(self, dtype, per_byte, unpack):
        super().__init__()
        self.unpack = unpack
        self.register_buffer("packed", torch.randint(256, (SIZE, SIZE // per_byte)).to(dtype))
        self.register_buffer("scales", torch.rand(SIZE, SIZE // GROUP, 1) / 100)

    def forward(self, x):
        weights = self.unpack(self.packed).view(SIZE, -1, GROUP) * self.scales
        return nn.functional.linear(x, weights.view(SIZE, SIZE))


LAYERS = {
    "f32": lambda: nn.Linear(SIZE, SIZE, bias=False),
    "int8": lambda: Quantized(torch.int8, 1, torch.Tensor.float),
    "int4": lambda: Quantized(torch.uint8, 2, low_halves_first),
    "int4_interleaved": lambda: Quantized(torch.uint8, 2, interleaved),
}


def workload(layer, rows):
    return layer(), [torch.randn(rows, SIZE)]


WORKLOADS = {
    f"rows{rows}_{name}": functools.partial(workload, layer, rows)
    for rows in (1, 16)
    for name, layer in LAYERS.items()
}
