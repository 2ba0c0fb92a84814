"""Check that memory stays flat over many launches and loads, and that no Vulkan object leaks.

Each phase has a process of its own, so that none can grow into what another has freed. The exit
status is 1 if any phase fails.
"""

import argparse
import multiprocessing
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

import numpy as np
from harness import building, machine
from harness.workers import Worker, memory_of

import vkrun

CHECKPOINTS = 10
SETTLED = 1  # The checkpoint, at 20%, by which the bounded caches should be full.
Result = TypeVar("Result")
Step = Callable[[int], None]


def read_kernel(name: str) -> bytes:
    return (building.kernel_folder() / f"{name}.spv").read_bytes()


def check(result: np.ndarray, expected: int) -> None:
    if not (result == expected).all():
        raise AssertionError(f"wrong result: {result} for {expected}")


def launching(device: vkrun.Device) -> Step:
    """Every fourth launch has new arrays, of one of 16 sizes. On `vulkan` another is queued."""
    add = vkrun.load(read_kernel("add1"), device=device)
    usual = [np.ones(256, np.float32) for _ in range(3)]
    resident = [device.buffer(array) for array in usual] if device.backend == "vulkan" else None
    held: deque[object] = deque(maxlen=64)  # So that the addresses vary.

    def step(number: int) -> None:
        arrays, groups = usual, 1
        if number % 4 == 0:
            groups = 1 + number // 4 % 16
            held.append(arrays := [np.ones(256 * groups, np.float32) for _ in range(3)])
        arrays[0].fill(number % 1000)
        if resident and number % 4 == 1:
            resident[0].write(arrays[0])
            add(*resident, grid=1)
            resident[2].read_into(arrays[2])
        else:
            add(*arrays, grid=groups)
        check(arrays[2], number % 1000 + 1)

    return step


def loading(device: vkrun.Device) -> Step:
    """Load, launch and drop. On `vulkan`, also buffers, a recording and imported arrays."""
    codes = [read_kernel(f"add{factor}") for factor in range(1, 11)]

    def step(number: int) -> None:
        add, expected = vkrun.load(codes[number % 10], device=device), 2 + number % 10
        groups = 2048 if number % 100 == 0 else 1
        arrays = [np.ones(256 * groups, np.float32) for _ in range(3)]
        if device.backend == "vulkan":
            buffers = [device.buffer(array) for array in arrays]
            with device.record() as graph:
                add(*buffers, grid=groups)
            graph()
            check(buffers[2].numpy(), expected)
        add(*arrays, grid=groups)
        check(arrays[2], expected)

    return step


def watch(work: Callable[[vkrun.Device], Step], backend: str, count: int) -> list[int]:
    """DeviceArray bytes at each checkpoint."""
    resident = []
    with vkrun.Device(backend=backend) as device:
        step = work(device)
        for part in range(CHECKPOINTS):
            for number in range(count * part // CHECKPOINTS, count * (part + 1) // CHECKPOINTS):
                step(number)
            resident.append(memory_of(os.getpid(), "VmRSS"))
    return resident


def watch_mgpu(count: int) -> list[int]:
    """Warm-up launches are not counted, so it makes more than `count`."""
    resident, done = [], 0
    with Worker("mgpu") as worker:
        for part in range(1, CHECKPOINTS + 1):
            while done < count * part // CHECKPOINTS:
                done += len(worker.turn("repeat", 256, 0.01))
            resident.append(worker.memory("VmRSS"))
    return resident


def validation_report(count: int, leak: bool) -> str:
    """What the layer says, up to the device's end. `leak` leaves it one fence to find."""
    device = vkrun.Device(backend="vulkan", validate=True)
    try:
        with device:
            for work in (launching, loading):
                step = work(device)
                for number in range(count):
                    step(number)
            if leak:
                device.engine.backends.launcher.device.create("Fence")
    except vkrun.Error as error:
        return str(error)
    return ""


def isolated(function: Callable[..., Result], *arguments: object) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=1_000_000, help="on each backend")
    parser.add_argument("--loads", type=int, default=10_000, help="on each backend")
    parser.add_argument("--mgpu", type=int, default=100_000, help="launches from a C host")
    parser.add_argument("--validated", type=int, default=1000, help="launches, and as many loads")
    parser.add_argument("--growth", type=float, default=1, help="MiB allowed after the first 20%%")
    parser.add_argument("--backends", nargs="+", default=["vulkan", "kompute"])
    arguments = parser.parse_args()
    machine.forget_settings()
    building.kernel_folder()
    print(f"{machine.describe()['label']}; resident MiB after each tenth of a phase")
    phases = [
        (f"{count:,} {what}, {backend}", count, (watch, work, backend))
        for what, work, count in (
            ("launches", launching, arguments.launches),
            ("loads and drops", loading, arguments.loads),
        )
        for backend in arguments.backends
    ]
    phases.append((f"{arguments.mgpu:,} launches, mgpu", arguments.mgpu, (watch_mgpu,)))
    passed = True
    for title, count, call in (phase for phase in phases if phase[1]):
        start = time.monotonic()
        resident = [size / 2**20 for size in isolated(*call, count)]
        growth = max(resident[SETTLED:]) - resident[SETTLED]
        passed &= (flat := growth <= arguments.growth)
        print(f"{title}: {'flat' if flat else 'GROWS'}, {growth:+.2f} MiB", end=" ")
        print(f"({time.monotonic() - start:.0f} s)\n ", *(f"{r:.1f}" for r in resident), flush=True)
    if arguments.validated:
        report = isolated(validation_report, arguments.validated, False)
        sees_leaks = "VkFence" in isolated(validation_report, 1, True)
        print(f"{arguments.validated:,} launches and loads, validated: {report or 'no message'}")
        print(f"a fence leaked on purpose: {'reported' if sees_leaks else 'NOT REPORTED'}")
        passed &= sees_leaks and not report
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
