"""Writing small MLIR files for the tests, and running them."""

import functools

import ml_dtypes
import numpy as np
import pytest

import vkrun
from vkrun.api.compilation import compile_mlir, compiler_of
from vkrun.compilers.options import Options
from vkrun.executable.steps import dispatches_in
from vkrun.runtime.functions.compiled_function import CompiledFunction
from vkrun.runtime.functions.executor import Executor

DTYPES = {
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "i1": np.dtype(bool),
}


def shaped(kind, shape, element):
    return f"{kind}<{'x'.join([*map(str, shape), element])}>"


def kernel(arguments, body, threads="1, 1, 1", memory=""):
    """A `gpu.func` whose body starts on line 3."""
    size = f"known_block_size = array<i32: {threads}>"
    return (
        f"gpu.module @m {{\ngpu.func @k({arguments}) {memory} kernel attributes {{{size}}} {{\n"
        f"{body}\ngpu.return\n}}\n}}\n"
    )


def save(folder, text):
    path = folder / "kernel.mlir"
    path.write_text(text)
    return path


def load(folder, text, device, **options):
    return vkrun.load(save(folder, text), device=device, **options)


def each_schedule(path, device, count=None, **changes):
    """The default, and some of those that `tune` would try."""
    compile_ = functools.partial(compiler_of(path, device, Options())[0], **changes)
    counts = dict(compile_().candidate_counts)
    count = count or (1 if device.engine.quirks.lacks_scalar_code else 2)
    for step in range(min(count, max(counts.values()))):
        indices = {key: -step % n for key, n in counts.items()}
        executable = compile_(schedule_indices=indices) if step else compile_()
        yield CompiledFunction(Executor(executable, device))


def dispatches_of(function):
    return [*dispatches_in(function.runner.executable.steps)]


def temporary_bytes(function):
    """What the calls so far have needed."""
    return function.runner.planner.temporaries.nbytes


def compile_to_spirv(path, device, **options):
    return compile_mlir(path, device, Options(is_exported=True, **options)).modules


def has_type(device, element):
    """Only f64 is never emulated."""
    return element != "f64" or "Float64" in device.engine.target.capabilities


def need_type(device, element):
    if not has_type(device, element):
        pytest.skip(f"{device.name} has no {element}")


def f32(*values):
    return np.array(values, np.float32)


def i32(*values):
    return np.array(values, np.int32)


def random(*shape, dtype=np.float32):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(dtype)


def small_integers(seed, shape, dtype):
    """Values whose sums and products are exact, in any order."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def indices(*numbers):
    """The lines that define %c0, %c1 and so on."""
    return " ".join(f"%c{number} = arith.constant {number} : index" for number in numbers)


def launch(body, blocks="%c1", threads="%c1", more=""):
    """A `gpu.launch` along x, with the ids %block and %i, and the sizes %blocks and %threads."""
    return (
        f"gpu.launch blocks(%block, %by, %bz) in (%blocks = {blocks}, %gy = %c1, %gz = %c1) "
        f"threads(%i, %ty, %tz) in (%threads = {threads}, %sy = %c1, %sz = %c1) {more} {{\n"
        f"{body}\ngpu.terminator\n}}"
    )
