"""More workloads, for `export.py --workloads`: odd sizes, batch 1, other layouts and other ops."""

from collections.abc import Callable

import torch
from torch import Tensor, nn, randn
from torch.nn import functional as F
from workloads import Workload, affine, attention, layernorm, mlp, weight


def inverted_residuals() -> Workload:
    """Two blocks of a MobileNet, with random weights."""

    def block(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        wide = 4 * inputs
        return [
            *(nn.Conv2d(inputs, wide, 1, bias=False), nn.BatchNorm2d(wide), nn.Hardswish()),
            *(nn.Conv2d(wide, wide, 3, stride, 1, groups=wide), nn.BatchNorm2d(wide), nn.ReLU6()),
            nn.Conv2d(wide, outputs, 1),
        ]

    layers = *block(24, 40, 2), *block(40, 40, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers), [randn(1, 24, 54, 54)]


def rms_norm(x: Tensor, scale: Tensor) -> Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * scale


def swiglu(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def convolution(function: Callable[..., Tensor], x: Tensor, w: Tensor, **options: int) -> Workload:
    return lambda x, w, b: function(x, w, b, **options), [x, w, randn(len(w))]


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "matmul_odd": lambda: (torch.matmul, [randn(333, 517), weight(517, 259)]),
    "matmul_transposed": lambda: (lambda a, b: a.mT @ b.mT, [randn(384, 448), weight(320, 384)]),
    "matmul_tall": lambda: (torch.matmul, [randn(8192, 96), weight(96, 24)]),
    "linear_batch1": lambda: (F.linear, [randn(1, 2048), *affine(2048, 2048)]),
    "vecmat": lambda: (torch.matmul, [randn(1, 2048), weight(2048, 2048)]),
    "mlp_odd": lambda: (mlp, [randn(77, 250), *affine(1000, 250), *affine(250, 1000)]),
    "swiglu": lambda: (
        swiglu,
        [randn(32, 512), weight(1376, 512), weight(1376, 512), weight(512, 1376)],
    ),
    "attention_f32": lambda: (attention, [randn(6, 197, 64) for _ in "qkv"]),
    "conv_grouped": lambda: convolution(
        F.conv2d, randn(1, 128, 28, 28), weight(128, 16, 3, 3), padding=1, groups=8
    ),
    "conv_strided": lambda: convolution(
        F.conv2d, randn(2, 3, 125, 125), weight(48, 3, 5, 5), stride=2
    ),
    "conv_pointwise": lambda: convolution(F.conv2d, randn(1, 256, 14, 14), weight(512, 256, 1, 1)),
    "conv_1d": lambda: convolution(F.conv1d, randn(1, 80, 1000), weight(128, 80, 3), padding=1),
    "softmax_odd": lambda: (lambda x: x.softmax(-1), [randn(1531, 1001)]),
    "softmax_short": lambda: (lambda x: x.softmax(-1), [randn(32768, 48)]),
    "softmax_columns": lambda: (lambda x: x.softmax(0), [randn(512, 2048)]),
    "layernorm_odd": lambda: (layernorm, [randn(1500, 777), randn(777), randn(777)]),
    "rms_norm": lambda: (rms_norm, [randn(512, 2048), randn(2048)]),
    "sum_all": lambda: (lambda x: x.sum().reshape(1), [torch.rand(2048, 1024)]),
    "sum_columns": lambda: (lambda x: x.sum(0), [randn(2048, 1024)]),
    "add_odd": lambda: (lambda a, b: (a + b).tanh(), [randn(1021, 1023), randn(1023)]),
    "cumsum": lambda: (lambda x: x.cumsum(1), [torch.rand(512, 1024)]),
    "avgpool": lambda: (lambda x: F.avg_pool2d(x, 2), [randn(2, 64, 112, 112)]),
    "upsample": lambda: (lambda x: F.interpolate(x, scale_factor=2), [randn(1, 64, 56, 56)]),
    "concat": lambda: (lambda a, b: torch.cat([a, b], 1), [randn(1024, 512), randn(1024, 768)]),
    "inverted_residuals": inverted_residuals,
}
