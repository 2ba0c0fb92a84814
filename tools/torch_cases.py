"""PyTorch ops and small models, each with inputs, for `torch_sweep.py`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

INF, NAN = math.inf, math.nan


class Case(NamedTuple):
    """A callable and its inputs. Floats must agree to the tolerance, and all else exactly."""

    function: Callable[..., Any]
    inputs: tuple[Tensor, ...]
    tolerance: float = 2e-5
    has_gradients: bool = False  # If so, it must be traced before it can be exported.


def normal(*shape: int) -> Tensor:
    return torch.randn(shape)


def below(end: int, *shape: int) -> Tensor:
    return torch.randint(end, shape)


def edges() -> Tensor:
    """Return floats at which functions tend to go wrong, with both signs, and a NaN."""
    sizes = torch.tensor([0, 1e-30, 1e-7, 0.3, 0.5, 1, 1.5, 2.5, 7, 20, 90, 1e4, 1e20, 3e38, INF])
    return torch.cat([sizes, -sizes, torch.tensor([NAN])])


def moderate() -> Tensor:
    """Return the same without the numbers whose squares overflow."""
    return edges()[~(edges().abs() > 1e4)]


def longs() -> Tensor:
    """Return integers around the ends of 32 and 64 bits, and beyond what an f32 holds."""
    sizes = [1, 2, 7, 2**24 + 1, 2**31 - 1, 2**31, 2**32, 2**32 + 5, 2**53 + 1, 3**39, 2**63 - 1]
    return torch.tensor([*sizes, *(-each for each in sizes)])


def pairs(values: Tensor) -> tuple[Tensor, Tensor]:
    return values.repeat_interleave(len(values)), values.repeat(len(values))


def with_ties(*shape: int) -> Tensor:
    return below(9, *shape).float()


def of(function: Callable[..., Any], *inputs: Tensor, tolerance: float = 2e-5) -> Case:
    return Case(function, inputs, tolerance)


def layer(module: nn.Module, *inputs: Tensor) -> Case:
    return Case(module.eval(), inputs, 1e-4)


def training_step(tokens: Tensor, labels: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    """Return the loss of a small classifier, and its weights after one step of gradient descent."""

    def loss_of(table: Tensor, hidden: Tensor, output: Tensor) -> Tensor:
        features = F.layer_norm(F.embedding(tokens, table).mean(1), table.shape[1:])
        return F.cross_entropy(F.gelu(features @ hidden) @ output, labels)

    gradients, loss = torch.func.grad_and_value(loss_of, argnums=(0, 1, 2))(*weights)
    return loss, *(w - 0.1 * gradient for w, gradient in zip(weights, gradients, strict=True))


def convolution_gradients(x: Tensor, w: Tensor) -> tuple[Tensor, ...]:
    def loss_of(x: Tensor, w: Tensor) -> Tensor:
        return F.conv2d(x, w, padding=1).relu().square().mean()

    return tuple(torch.func.grad(loss_of, argnums=(0, 1))(x, w))


def assigned(x: Tensor, at: Any, value: Any) -> Tensor:
    y = x.clone()
    y[at] = value
    return y


_ON_EDGES = (
    "abs neg exp expm1 log log2 log10 log1p sqrt rsqrt reciprocal sin cos tan asin acos atan sinh "
    "cosh tanh asinh acosh atanh erf sigmoid floor ceil round trunc sign relu isnan isinf square"
)
_ACTIVATIONS = "gelu silu elu selu leaky_relu softplus mish hardswish hardsigmoid hardtanh relu6"
_ON_PAIRS = "add sub mul div maximum minimum atan2 eq ne lt ge logical_and logical_xor"
_ON_LONGS = "add sub mul maximum minimum bitwise_and bitwise_xor lt remainder"

# Each makes its case when it is called, which is after the generator has been seeded.
CASES: dict[str, Callable[[], Case]] = {
    **{x: lambda x=x: of(getattr(torch, x), edges()) for x in _ON_EDGES.split()},
    **{x: lambda x=x: of(getattr(F, x), moderate()) for x in _ACTIVATIONS.split()},
    **{x: lambda x=x: of(getattr(torch, x), *pairs(edges())) for x in _ON_PAIRS.split()},
    **{f"{x}_i64": lambda x=x: of(getattr(torch, x), *pairs(longs())) for x in _ON_LONGS.split()},
    "pow": lambda: of(torch.pow, *pairs(torch.tensor([0, 1, -1, 2, -3, 0.5, -2.5, INF, NAN]))),
    "fmod": lambda: of(torch.fmod, normal(50) * 9, normal(50)),
    "remainder": lambda: of(torch.remainder, normal(50) * 9, normal(50)),
    "clamp": lambda: of(lambda x: x.clamp(-1, 2), edges()),
    "where": lambda: of(lambda x, y: torch.where(x > y, x, y * 2), *pairs(edges())),
    "nan_to_num": lambda: of(torch.nan_to_num, edges()),
    "lerp": lambda: of(torch.lerp, normal(9), normal(9), normal(9)),
    # Integers and casts.
    "divide_i64": lambda: of(lambda a, b: a.div(b, rounding_mode="trunc"), *pairs(longs())),
    "floor_divide_i64": lambda: of(torch.floor_divide, *pairs(longs())),
    "shifts_i64": lambda: of(lambda x, n: (x << n, x >> n), longs(), below(64, 22)),
    "sum_i64": lambda: of(lambda x: x.sum(1), below(2**50, 3, 500)),
    "matmul_i64": lambda: of(torch.matmul, below(2**28, 9, 20), below(2**28, 20, 7)),
    "pow_i64": lambda: of(torch.pow, below(9, 20), below(19, 20)),
    "i64_to_float": lambda: of(lambda x: x.float(), longs(), tolerance=0),
    "float_to_i64": lambda: of(lambda x: x.long(), torch.tensor([0.9, -1.9, 3e9, -7e12, 9e18])),
    "narrow_integers": lambda: of(lambda x: (x.int(), x.short(), x.char(), x.bool()), longs()),
    "pixels": lambda: of(lambda x: x.float() / 255, torch.arange(256).byte()),
    "pixel_order": lambda: of(
        lambda x: (x > 99, x.amax(0), x.argmin(1), x.sum(1), x // 7, x % 7, x.sort().values),
        below(256, 4, 9).byte(),
    ),
    "promoted_pixels": lambda: of(
        lambda x, y: (
            x / 255,
            x - 127.5,
            x * y,
            x * y.long(),
            y.where(y > 0, x),
            torch.cat([x, y]),
        ),
        *(torch.tensor([200, 3, 255, 128]).byte(), normal(4) * 9),
    ),
    "pixels_against_floats": lambda: of(
        lambda x, y: (
            x > y,
            x.maximum(y),
            x.clamp(0.5, 200.5),
            x.sum(dtype=torch.float32),
            x.sum(),
        ),
        *(torch.tensor([200, 3, 255, 128]).byte(), normal(4) * 99),
    ),
    "half_sum": lambda: of(lambda x: x.sum(1), torch.ones(2, 5000).half()),
    "to_pixels": lambda: of(lambda x: (x * 255).byte(), torch.rand(64)),
    "half": lambda: of(lambda x: (x.half(), x.bfloat16().float()), edges(), tolerance=0),
    "f8_weights": lambda: of(
        (lambda w: lambda x: x @ w.float())(normal(8, 5).to(torch.float8_e4m3fn)), normal(3, 8)
    ),
    "f8_e5m2_weights": lambda: of(
        (lambda w: lambda x: x @ w.float())(normal(8, 5).to(torch.float8_e5m2)), normal(3, 8)
    ),
    "f8_round_trip": lambda: of(lambda x: x.to(torch.float8_e4m3fn).float(), normal(200) * 30),
    "int8_weights": lambda: of(
        lambda x, w, scale: x @ (w * scale), normal(3, 8), below(99, 8, 5).char(), normal(5)
    ),
    "fake_quantize": lambda: of(
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 3, 0, 255), normal(40)
    ),
    # Reductions.
    "sum": lambda: of(lambda x: x.sum((0, 2)), normal(4, 5, 60)),
    "mean": lambda: of(torch.mean, normal(40, 50)),
    "prod": lambda: of(lambda x: x.prod(1), normal(4, 9)),
    "amax": lambda: of(lambda x: (x.amax(1), x.amin(0)), edges()[1:].reshape(5, 6)),
    "argmax": lambda: of(lambda x: (x.argmax(1), x.argmin(0)), with_ties(7, 300)),
    "indices_of_nan": lambda: of(
        lambda x: (x.argmax(), x.argmin(1), *x.max(1), *x.min(0, keepdim=True)),
        torch.tensor([[1, NAN, 3, NAN], [4, 2, INF, 0]]),
    ),
    "max_with_indices": lambda: of(lambda x: tuple(x.max(1)), with_ties(7, 30)),
    "any_and_all": lambda: of(lambda x: (x.any(1), x.all(0)), below(2, 3, 4).bool()),
    "variance": lambda: of(lambda x: (x.var(1), x.std(0)), normal(6, 30)),
    "norm": lambda: of(lambda x: torch.linalg.vector_norm(x, dim=1), normal(6, 30)),
    "logsumexp": lambda: of(lambda x: x.logsumexp(1), normal(6, 30) * 50),
    "softmax": lambda: of(lambda x: (x.softmax(1), x.log_softmax(0)), normal(6, 30) * 50),
    "cumsum": lambda: of(lambda x: x.cumsum(1), normal(3, 40)),
    "cumsum_i64": lambda: of(lambda x: x.cumsum(0), below(2**40, 30, 2)),
    "cumprod": lambda: of(lambda x: x.cumprod(0), normal(9, 4)),
    "logcumsumexp": lambda: of(lambda x: x.logcumsumexp(1), normal(3, 9)),
    # Sorting.
    "sort": lambda: of(lambda x: tuple(x.sort()), normal(3, 100)),
    "sort_ties": lambda: of(lambda x: tuple(x.sort(0, descending=True)), with_ties(15, 3)),
    "sort_i64": lambda: of(lambda x: x.sort().values, longs()),
    "sort_infinities": lambda: of(lambda x: x.sort().values, edges()[:-1]),
    "argsort": lambda: of(lambda x: x.argsort(1), normal(2, 33, 3)),
    "topk": lambda: of(lambda x: tuple(x.topk(5)), normal(2, 5000)),
    "topk_smallest": lambda: of(lambda x: tuple(x.topk(3, 0, largest=False)), normal(20, 4)),
    "kthvalue": lambda: of(lambda x: tuple(x.kthvalue(4, 1)), normal(3, 11)),
    # Indexing.
    "embedding": lambda: of(F.embedding, below(20, 3, 4), normal(20, 6)),
    "embedding_bag": lambda: layer(
        nn.EmbeddingBag(20, 4, mode="sum"), below(20, 9), torch.tensor([0, 2, 7])
    ),
    "gather": lambda: of(lambda x, at: x.gather(1, at), normal(4, 9), below(9, 4, 5)),
    "index_select": lambda: of(lambda x, at: x.index_select(1, at), normal(4, 9), below(9, 5)),
    "index": lambda: of(lambda x, a, b: x[a, :, b], normal(4, 3, 9), below(4, 5), below(9, 5) - 9),
    "index_put": lambda: of(assigned, normal(9, 3), torch.tensor([7, 0, -1]), normal(3, 3)),
    "index_put_mask": lambda: of(lambda x: assigned(x, x < 0, 7.0), normal(4, 5)),
    "index_put_accumulate": lambda: of(
        lambda x, a, b, v: x.index_put((a, b), v, accumulate=True),
        *(normal(3, 4), below(3, 50), below(4, 50), normal(50)),
    ),
    "index_copy": lambda: of(
        lambda x, at, v: x.index_copy(2, at, v),
        *(normal(1, 2, 9, 4), torch.tensor([5, 2]), normal(1, 2, 2, 4)),
    ),
    "index_add": lambda: of(
        lambda x, at, v: x.index_add(0, at, v), normal(5, 3), below(5, 40), normal(40, 3)
    ),
    "index_fill": lambda: of(lambda x, at: x.index_fill(1, at, 2), normal(3, 7), below(7, 4)),
    "scatter": lambda: of(
        lambda x, at, v: x.scatter(1, at, v), normal(3, 5), below(5, 3, 4), normal(3, 4)
    ),
    "scatter_value": lambda: of(lambda x, at: x.scatter(0, at, 1.5), normal(5, 3), below(5, 2, 3)),
    "scatter_add": lambda: of(
        lambda x, at, v: x.scatter_add(1, at, v), normal(3, 5), below(5, 3, 40), normal(3, 40)
    ),
    **{
        f"scatter_{kind}": lambda kind=kind: of(
            lambda x, at, v: x.scatter_reduce(0, at, v, kind, include_self=kind != "amin"),
            *(normal(6), below(5, 12), normal(12)),
        )
        for kind in ("prod", "mean", "amax", "amin")
    },
    "scatter_add_i64": lambda: of(
        lambda x, at, v: x.scatter_add(0, at, v), below(9, 4), below(4, 50), below(2**40, 50)
    ),
    "one_hot": lambda: of(lambda x: F.one_hot(x, 6), below(6, 2, 4)),
    "masked_fill": lambda: of(lambda x: x.masked_fill(x > 0, -INF), normal(4, 5)),
    "slice_assignment": lambda: of(
        lambda x, v: assigned(x, slice(1, 8, 3), v), normal(9, 2), normal(3, 2)
    ),
    "nonzero": lambda: of(torch.nonzero, below(2, 4, 5)),
    "masked_select": lambda: of(lambda x: x[x > 0], normal(4, 5)),
    "bincount": lambda: of(torch.bincount, below(9, 30)),
    "bucketize": lambda: of(torch.bucketize, normal(20), torch.tensor([-1.0, 0, 0.5])),
    # Shapes.
    "permute": lambda: of(lambda x: x.permute(2, 0, 1).reshape(5, -1), normal(3, 4, 5)),
    "cat_and_stack": lambda: of(lambda x: torch.stack([torch.cat([x, -x], 1)] * 2), normal(3, 4)),
    "split": lambda: of(lambda x: x.split([2, 5], 1), normal(3, 7)),
    "strided_slice": lambda: of(lambda x: x[1::2, -3:], normal(7, 5)),
    "flip_and_roll": lambda: of(lambda x: x.flip(0).roll(2, 1), normal(3, 7)),
    "repeat": lambda: of(lambda x: x.repeat(2, 3).repeat_interleave(2, 0), normal(2, 3)),
    "triangles": lambda: of(lambda x: (x.tril(), x.triu(1)), normal(5, 6)),
    "diagonal": lambda: of(lambda x: torch.diag_embed(x.diagonal(1)), normal(5, 5)),
    "ranges": lambda: of(lambda x: x + torch.arange(6) * torch.linspace(0, 1, 6), normal(6)),
    "shifting_pad": lambda: of(lambda x: F.pad(x, (1, -1, -2, 1)), normal(4, 5)),
    "unfold": lambda: of(lambda x: x.unfold(1, 3, 2), normal(2, 9)),
    "pixel_shuffle": lambda: of(lambda x: F.pixel_shuffle(x, 2), normal(1, 8, 3, 3)),
    **{
        f"pad_{mode}": lambda mode=mode: of(
            lambda x: F.pad(x, (1, 2, 2, 0), mode), normal(1, 2, 4, 5)
        )
        for mode in ("constant", "reflect", "replicate", "circular")
    },
    **{
        f"resize_{mode}": lambda mode=mode: of(
            lambda x: F.interpolate(x, (7, 9), mode=mode), normal(1, 2, 4, 5)
        )
        for mode in ("nearest", "bilinear", "bicubic")
    },
    "grid_sample": lambda: of(
        lambda x, grid: F.grid_sample(x, grid, align_corners=False),
        *(normal(1, 2, 5, 6), normal(1, 3, 4, 2)),
    ),
    # Products and layers.
    "matmul": lambda: of(torch.matmul, normal(2, 1, 5, 7), normal(3, 7, 4)),
    "einsum": lambda: of(
        lambda a, b: torch.einsum("bij,bkj->ik", a, b), normal(2, 3, 4), normal(2, 5, 4)
    ),
    "outer": lambda: of(torch.outer, normal(4), normal(5)),
    "cross": lambda: of(torch.linalg.cross, normal(4, 3), normal(4, 3)),
    "determinant": lambda: of(torch.linalg.det, normal(2, 3, 3), tolerance=1e-4),
    "rfft": lambda: of(lambda x: torch.view_as_real(torch.fft.rfft(x)), normal(2, 16)),
    "conv1d": lambda: layer(nn.Conv1d(3, 4, 3, dilation=2), normal(2, 3, 12)),
    "conv2d": lambda: layer(nn.Conv2d(4, 6, 3, 2, 1, groups=2), normal(1, 4, 9, 8)),
    "conv3d": lambda: layer(nn.Conv3d(2, 3, 2), normal(1, 2, 4, 4, 4)),
    "conv_transpose": lambda: layer(nn.ConvTranspose2d(3, 2, 3, 2, 1), normal(1, 3, 4, 4)),
    "max_pool": lambda: layer(nn.MaxPool2d(3, 2, 1, ceil_mode=True), normal(1, 2, 8, 8)),
    "max_pool_of_nan": lambda: of(lambda x: F.max_pool2d(x, 2), edges()[-16:].view(1, 1, 4, 4)),
    "max_pool_indices": lambda: layer(nn.MaxPool2d(2, return_indices=True), normal(1, 2, 6, 6)),
    "average_pool": lambda: layer(
        nn.AvgPool2d(3, 2, 1, count_include_pad=False), normal(1, 2, 7, 7)
    ),
    "adaptive_average_pool": lambda: layer(nn.AdaptiveAvgPool2d((3, 2)), normal(1, 2, 7, 5)),
    "adaptive_max_pool": lambda: layer(nn.AdaptiveMaxPool2d((3, 2)), normal(1, 2, 7, 5)),
    "batch_norm": lambda: layer(nn.BatchNorm2d(3), normal(2, 3, 4, 4)),
    "layer_norm": lambda: layer(nn.LayerNorm(20), normal(3, 20)),
    "group_norm": lambda: layer(nn.GroupNorm(2, 4), normal(2, 4, 5)),
    "instance_norm": lambda: layer(nn.InstanceNorm2d(3), normal(2, 3, 4, 4)),
    "rms_norm": lambda: layer(nn.RMSNorm(20), normal(3, 20)),
    "attention": lambda: of(F.scaled_dot_product_attention, *normal(3, 1, 2, 6, 8)),
    "causal_attention": lambda: of(
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), *normal(3, 1, 2, 6, 8)
    ),
    "cross_entropy": lambda: of(F.cross_entropy, normal(6, 5), torch.tensor([0, 4, -100, 2, 2, 1])),
    "binary_cross_entropy": lambda: of(
        F.binary_cross_entropy_with_logits, normal(9) * 9, torch.rand(9)
    ),
    "cosine_similarity": lambda: of(F.cosine_similarity, normal(4, 9), normal(4, 9)),
    # Small models.
    "lstm": lambda: layer(nn.LSTM(4, 5), normal(3, 2, 4)),
    "gru": lambda: layer(nn.GRU(4, 5), normal(3, 2, 4)),
    "encoder_layer": lambda: layer(nn.TransformerEncoderLayer(16, 2, 32), normal(5, 2, 16)),
    "expert_routing": lambda: of(
        lambda x, gate: (
            torch.zeros(6, 4).scatter(1, (best := (x @ gate).topk(2)).indices, best.values) @ gate.T
        ),
        *(normal(6, 8), normal(8, 4)),
    ),
    "nucleus_filter": lambda: of(
        lambda x: x.scatter(
            1,
            (ranked := x.sort(descending=True)).indices,
            ranked.values.masked_fill(ranked.values.softmax(1).cumsum(1) > 0.9, -INF),
        ),
        normal(2, 300),
    ),
    "training_step": lambda: Case(
        training_step,
        (below(12, 6, 5), below(3, 6), normal(12, 8), normal(8, 16), normal(16, 3)),
        has_gradients=True,
    ),
    "convolution_gradients": lambda: Case(
        convolution_gradients, (normal(2, 2, 6, 6), normal(3, 2, 3, 3)), has_gradients=True
    ),
}
