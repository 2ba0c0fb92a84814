"""Check that costs grow linearly with the input, and that of a launch not with the buffers.

Time is the least processor time of a few runs, with that of the programs that they start. Memory
is the peak that Python and NumPy allocate. The exit status is 1 if ten times the input costs over
30 times as much: squared would be 100. It is also 1 if a launch in a loop over 100 to 2,000 buffers
varies by more than a factor of 2.
"""

import os
import statistics
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np
from harness import building
from harness.results import duration, size_name

import vkrun
from vkrun.values.parser import ValueContext, parse_value

SCALES = (1, 10, 100)
MOST_GROWTH = 30
BUFFER_COUNTS = (100, 250, 260, 500, 1000, 2000)
MOST_LAUNCH_SPREAD = 2
_USUAL_BRANCHES, _USUAL_NUMBERS, _USUAL_LAYERS = 100, 10_000, 4
_LAUNCHES_TIMED = 30_000
# The bytes of an input, a call that reads it, and whether what it returned is right.
Case = tuple[int, Callable[[], object], Callable[..., bool]]


def module(scale: int, folder: Path) -> bytes:
    branches = "\n".join(
        f"  if (a[i] > {number}.5) b[i + {number}] += a[i];"
        for number in range(_USUAL_BRANCHES * scale)
    )
    source = folder / "branches.comp"
    source.write_text(
        "#version 450\nlayout(binding = 0) buffer A { float a[]; };\n"
        "layout(binding = 1) buffer B { float b[]; };\n"
        f"void main() {{\n  uint i = gl_GlobalInvocationID.x;\n{branches}\n}}\n"
    )
    return building.compile_glsl(source, folder / "branches.spv")


def reflecting(scale: int, folder: Path) -> Case:
    code = module(scale, folder)
    return len(code), lambda: vkrun.reflect(code), lambda r: len(r.entry_points[0].bindings) == 2


def loading(scale: int, folder: Path) -> Case:
    code, device = module(scale, folder), vkrun.Device(backend="vulkan")
    return (
        len(code),
        lambda: vkrun.load(code, device=device),
        lambda kernel: [parameter.written for parameter in kernel.parameters] == [False, True],
    )


def model(scale: int, folder: Path) -> Case:
    """Each layer is a softmax of a product, which keeps the sum of a row at 1."""
    count = _USUAL_LAYERS * scale
    layers = "".join(
        f"  %p{n} = linalg.matmul ins(%x{n}, %w : !t, !t) outs(%zeros : !t) -> !t\n"
        f"  %x{n + 1} = linalg.softmax dimension(1) ins(%p{n} : !t) outs(%empty : !t) -> !t\n"
        for n in range(count)
    )
    text = (
        "!t = tensor<64x64xf32>\nfunc.func @main(%x0: !t, %w: !t) -> !t {\n"
        "  %zero = arith.constant 0.0 : f32\n  %empty = tensor.empty() : !t\n"
        "  %zeros = linalg.fill ins(%zero : f32) outs(%empty : !t) -> !t\n"
        f"{layers}  return %x{count} : !t\n}}\n"
    )
    device = vkrun.Device(backend="vulkan")

    def first_result() -> np.ndarray:
        os.environ["VKRUN_CACHE_DIR"] = tempfile.mkdtemp(dir=folder)
        x, w, result = np.random.default_rng(0).random((3, 64, 64), np.float32)
        vkrun.loads(text, device=device)(x, w, result)
        return result

    return len(text), first_result, lambda result: np.allclose(result.sum(1), 1)


def numbers(scale: int) -> np.ndarray:
    return np.random.default_rng(0).random((_USUAL_NUMBERS * scale // 10, 10), np.float32)


def parsing(text: str, size: int, expected: np.ndarray) -> Case:
    context = ValueContext(element="f32")
    return size, lambda: parse_value(text, context), lambda v: np.array_equal(v.array, expected)


def literal(scale: int, folder: Path) -> Case:
    values = numbers(scale).ravel()
    text = f"{values.size}xf32=" + ",".join(f"{value:.8e}" for value in values.tolist())
    return parsing(text, len(text), values)


def csv_file(scale: int, folder: Path) -> Case:
    values, path = numbers(scale), folder / "table.csv"
    np.savetxt(path, values, "%.8e", ",")
    return parsing(f"@{path}", path.stat().st_size, values)


def processor_seconds() -> float:
    spent = os.times()
    return time.process_time() + spent.children_user + spent.children_system


def cost(case: Case) -> tuple[float, int]:
    _, read, is_right = case
    times: list[float] = []
    while len(times) < 2 or sum(times) < 0.3:
        start = processor_seconds()
        result = read()
        times.append(processor_seconds() - start)
        if not is_right(result):
            sys.exit("wrong result")
    tracemalloc.start()
    read()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(times), peak


def launch_seconds(count: int, code: bytes) -> float:
    """The time of one launch in a loop over this many buffers, waited for at the loop's end."""
    with vkrun.Device(backend="vulkan") as device:
        accumulate, one = vkrun.load(code, device=device), device.buffer(np.ones(256, np.float32))
        totals = [device.buffer(np.zeros(256, np.float32)) for _ in range(count)]
        times = []
        for _ in range(_LAUNCHES_TIMED // count):
            start = time.perf_counter()
            for total in totals:
                accumulate(total, one, grid=1)
            device.synchronize()
            times.append((time.perf_counter() - start) / count)
        if any((total.numpy() != len(times)).any() for total in totals):
            sys.exit("wrong result")
    return statistics.median(times)


def launches_cost_alike(folder: Path) -> bool:
    source = Path(__file__).with_name("kernels") / "accumulate.comp"
    code = building.compile_glsl(source, folder / "accumulate.spv")
    seconds = {count: launch_seconds(count, code) for count in BUFFER_COUNTS}
    print("\n| Buffers | Time of a launch |\n|--:|--:|")
    for count, each in seconds.items():
        print(f"| {count:,} | {duration(each)} |")
    return max(seconds.values()) <= MOST_LAUNCH_SPREAD * min(seconds.values())


def main() -> int:
    cases = {
        "reflect": reflecting,
        "load": loading,
        "literal": literal,
        "CSV": csv_file,
        "model": model,
    }
    print("| Work | Input | Time | Growth | Peak memory | Growth |\n|---|--:|--:|--:|--:|--:|")
    is_linear = True
    with tempfile.TemporaryDirectory() as folder:
        for name, make in cases.items():
            before = None
            for scale in SCALES:
                case = make(scale, Path(folder))
                seconds, peak = cost(case)
                growths = [seconds / before[0], peak / before[1]] if before else []
                is_linear &= all(growth <= MOST_GROWTH for growth in growths)
                slower, larger = [f"{growth:.1f}" for growth in growths] or ["", ""]
                cells = name, size_name(case[0]), duration(seconds), slower, size_name(peak), larger
                print(f"| {' | '.join(cells)} |", flush=True)
                before = seconds, peak
        has_no_cliff = launches_cost_alike(Path(folder))
    return int(not (is_linear and has_no_cliff))


if __name__ == "__main__":
    sys.exit(main())
