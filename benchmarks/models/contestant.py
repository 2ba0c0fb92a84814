"""One contestant on one workload. `race.py` starts this under the contestant's own Python."""

import json
import os
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
# A call, the array that it fills, the seconds to compile, and what gives the bytes of temporaries.
Prepared = tuple[Callable[[], object], Array, float, Callable[[], int]]
ROUND_SECONDS = 0.2


def prepare_vkrun(job: dict[str, Any], inputs: list[Array], expected: Array) -> Prepared:
    import vkrun

    output, device = np.empty_like(expected), vkrun.Device(job["device"])
    start = perf_counter()
    function = vkrun.load(job["source"], device=device)
    seconds = perf_counter() - start
    return (
        lambda: function(*inputs, output),
        output,
        seconds,
        lambda: function.runner.planner.temporaries.nbytes,
    )


def prepare_numpy(job: dict[str, Any], inputs: list[Array], expected: Array) -> Prepared:
    output = np.empty_like(expected)
    return lambda: np.matmul(*inputs, output), output, 0, int


def prepare_iree(job: dict[str, Any], inputs: list[Array], expected: Array) -> Prepared:
    from iree import compiler
    from iree import runtime as rt

    module, start = Path(job["module"]), perf_counter()
    if job["is_final"] or not module.exists():  # A time from another day would not be comparable.
        compiler.compile_file(job["source"], output_file=str(module), extra_args=job["flags"])
    compile_seconds = perf_counter() - start
    device = rt.get_driver("vulkan").create_device_by_uri(
        f"vulkan://{job['uuid']}", allocators=["caching"]
    )
    config = rt.Config(device=device)
    start = perf_counter()
    function = rt.load_vm_module(rt.VmModule.mmap(config.vm_instance, str(module)), config).main
    seconds = perf_counter() - start + compile_seconds

    def mapped(like: Array) -> tuple[Any, Array]:
        memory = rt.MemoryType.DEVICE_LOCAL | rt.MemoryType.HOST_VISIBLE
        tensor = rt.asdevicearray(device, like, memory_type=memory, allowed_usage=usage)
        return tensor, tensor.to_host()

    usage = rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING
    tensors, views = zip(*map(mapped, inputs), strict=True)
    landing, output = mapped(expected)

    def call() -> None:
        for view, array in zip(views, inputs, strict=True):
            np.copyto(view, array)
        result, done = function(*tensors), rt.HalFence.create_at(device.create_semaphore(0), 1)
        device.queue_copy(
            result._buffer_view.get_buffer(), landing._buffer_view.get_buffer(), [], done
        )
        done.wait()

    def temporary_bytes() -> int:
        """Its statistics count the result among the transient memory."""
        with tempfile.NamedTemporaryFile("r") as report:
            flags = "--compile-to=stream", "--iree-scheduling-dump-statistics-format=json"
            flags += (f"--iree-scheduling-dump-statistics-file={report.name}",)
            compiler.compile_file(
                job["source"], output_file=os.devnull, extra_args=[*job["flags"], *flags]
            )
            [size] = re.findall(r'"transient-memory-size": (\d+)', report.read())[:1]
        return max(int(size) - expected.nbytes, 0)

    return call, output, seconds, temporary_bytes if job["is_final"] else int


def check(output: Array, expected: Array) -> None:
    """A float may be off by a small part of its own size plus the typical size."""
    tolerance = {"float16": 2e-2, "float32": 1e-3}.get(expected.dtype.name, 0)
    wanted = expected.astype(np.float64)
    close = np.isclose(output, wanted, rtol=tolerance, atol=tolerance * np.sqrt(np.mean(wanted**2)))
    if not close.all():
        raise ValueError(
            f"{close.size - close.sum():,} of {close.size:,} results differ from PyTorch's"
        )


def serve(job: dict[str, Any]) -> None:
    """It gives the seconds to the first result, its temporaries, and a median for each line."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    try:
        inputs = dict(np.load(Path(job["source"]).with_suffix(".npz")))
        expected = inputs.pop("output")
        prepare = {"vkrun": prepare_vkrun, "iree": prepare_iree, "numpy": prepare_numpy}[job["who"]]
        call, output, compile_seconds, temporary_bytes = prepare(
            job, list(inputs.values()), expected
        )

        def timed(calls: int, seconds: float) -> float:
            output.view(np.uint8).fill(0xFF)  # An element that is never written stays NaN, or -1.
            samples: list[float] = []
            while len(samples) < calls or sum(samples) < seconds:
                start = perf_counter()
                call()
                samples.append(perf_counter() - start)
            check(output, expected)
            return median(samples)

        print(json.dumps(compile_seconds + timed(1, 0)), file=replies)
        print(json.dumps(temporary_bytes()), file=replies)
        for _ in sys.stdin:
            print(json.dumps(timed(1, ROUND_SECONDS)), file=replies)
    except Exception as error:
        lines = [line for line in str(error).splitlines() if line.strip()] or [""]
        reason = next((line for line in lines if "error:" in line), lines[0])
        print(json.dumps(f"{type(error).__name__}: {reason}"), file=replies)


if __name__ == "__main__":
    serve(json.loads(sys.argv[1]))
