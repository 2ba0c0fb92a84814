"""vkrun's Python API. The ways are the two backends, and "copying": `vulkan` without imports."""

import math

import numpy as np

import vkrun
from contestants.job import CHAIN_LAUNCHES, Array, Job, Launch
from vkrun.backends.vulkan import backend


class Contestant:
    def __init__(self, way: str) -> None:
        if way == "copying":
            # No setting does this: VKRUN_MEMORY=staged adds the copies of a discrete GPU.
            del backend.IMPORT_THRESHOLD  # Fails if it has moved.
            backend.IMPORT_THRESHOLD = math.inf
        self._device = vkrun.Device(backend="kompute" if way == "kompute" else "vulkan")
        self.device_name = self._device.name

    def prepare(self, job: Job) -> Launch:
        if job.is_chain:
            return self._prepare_chain(job)
        kernels = [vkrun.load(code, device=self._device) for code in job.read_kernels()]
        grid = job.grid

        def launch(a: Array, b: Array, c: Array, kernel: int) -> None:
            kernels[kernel](a, b, c, grid=grid)

        return launch

    def _prepare_chain(self, job: Job) -> Launch:
        accumulate, grid = vkrun.load(job.read_kernels()[0], device=self._device), job.grid
        total, step = (self._device.buffer(np.zeros(job.floats, np.float32)) for _ in range(2))

        def enqueue() -> None:
            for _ in range(CHAIN_LAUNCHES):
                accumulate(total, step, grid=grid)

        run = enqueue
        if job.work == "replay":
            with self._device.record() as run:
                enqueue()

        def launch(a: Array, b: Array, c: Array, kernel: int) -> None:
            total.write(a)
            step.write(b)
            run()
            total.read_into(c)

        return launch
