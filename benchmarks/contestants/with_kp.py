"""Kompute's own package. "plain" builds everything at each call; "best" builds it once."""

import kp
import numpy as np

from contestants.job import CHAIN_LAUNCHES, Array, Job, Launch


class Contestant:
    def __init__(self, way: str) -> None:
        self._manager = kp.Manager()
        self.device_name = self._manager.get_device_properties()["device_name"]
        self.prepare = self._prepare_plain if way == "plain" else self._prepare_best

    def _prepare_plain(self, job: Job) -> Launch:
        manager, codes, grid = self._manager, job.read_kernels(), job.grid

        def launch(a: Array, b: Array, c: Array, kernel: int) -> None:
            tensors = [manager.tensor(array) for array in (a, b, c)]
            sequence = manager.sequence()
            sequence.record(kp.OpTensorSyncDevice(tensors[:2]))
            sequence.record(kp.OpAlgoDispatch(manager.algorithm(tensors, codes[kernel], grid)))
            sequence.record(kp.OpTensorSyncLocal(tensors[2:]))
            sequence.eval()
            c[:] = tensors[2].data()

        return launch

    def _prepare_best(self, job: Job) -> Launch:
        manager, zeros = self._manager, np.zeros(job.floats, np.float32)
        count = 2 if job.is_chain else 3
        tensors = [manager.tensor_t(zeros, kp.TensorTypes.host) for _ in range(count)]
        first, second, result = (tensors[i].data() for i in (0, 1, 0 if job.is_chain else 2))
        sequences = [
            manager.sequence().record(kp.OpAlgoDispatch(manager.algorithm(tensors, code, job.grid)))
            for code in job.read_kernels()
        ]
        # kp has no barrier between dispatches, so a dependent one needs a submit of its own.
        submits = range(CHAIN_LAUNCHES if job.is_chain else 1)

        def launch(a: Array, b: Array, c: Array, kernel: int) -> None:
            first[:] = a
            second[:] = b
            for _ in submits:
                sequences[kernel].eval()
            c[:] = result

        return launch
