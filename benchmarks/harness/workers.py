"""Starting the contestants' worker processes, and talking to them."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Self

from harness import building

PEERS = ("kp plain", "kp best", "wgpu-py", "SlangPy")
# The Python module or C program, its way, and its variables.
_CONTESTANTS: dict[str, tuple[str, str, dict[str, str]]] = {
    "C staged": ("floor", "staged", {}),
    "C polling a fence": ("floor", "staged+fence", {}),
    "C polling an event": ("floor", "staged+event", {}),
    "C imported and polling": ("floor", "imported+fence", {}),
    "C imported": ("floor", "imported", {}),
    "vulkan": ("with_vkrun", "vulkan", {}),
    "vulkan copying": ("with_vkrun", "copying", {}),
    "vulkan importing": ("with_vkrun", "vulkan", {"VKRUN_MEMORY": "import"}),
    "kompute": ("with_vkrun", "kompute", {}),
    "mgpu": ("mgpu_client", "-", {"VKRUN_BACKEND": "vulkan"}),
    "kp plain": ("with_kp", "plain", {}),
    "kp best": ("with_kp", "best", {}),
    "wgpu-py": ("with_wgpu", "-", {"WGPU_BACKEND_TYPE": "Vulkan"}),
    "SlangPy": ("with_slangpy", "-", {}),
}


class WorkerError(Exception):
    """A worker ended. The message is the last thing that it said."""


class UnavailableError(WorkerError):
    """An optional contestant is not installed, opens no device, or declines the work."""


def memory_of(process: int, field: str) -> int:
    """Bytes. "VmRSS" is resident memory, and "VmHWM" its peak."""
    return (
        int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0]) << 10
    )


class Worker:
    def __init__(self, name: str) -> None:
        program, way, variables = _CONTESTANTS[name]
        if program.startswith("with_"):
            command = [sys.executable, "-m", "contestants.worker", program]
        else:
            command = [str(building.c_program(program))]
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(
            [*command, way, building.kernel_folder()],
            cwd=building.BENCHMARKS,
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        try:
            self.device_name = self._reply()
        except WorkerError as error:
            if name not in PEERS:
                raise
            reason = "not installed" if "No module named" in str(error) else "opens no device"
            raise UnavailableError(f"{reason} ({error})") from None

    def turn(self, work: str, floats: int, seconds: float) -> list[float]:
        return [float(word) for word in self._ask(f"turn {work} {floats} {seconds}").split()]

    def drop(self) -> None:
        self._ask("drop")

    def memory(self, field: str) -> int:
        return memory_of(self._process.pid, field)

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
        self._process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def _ask(self, line: str) -> str:
        with contextlib.suppress(BrokenPipeError):  # The missing reply says more.
            print(line, file=self._process.stdin, flush=True)
        return self._reply()

    def _reply(self) -> str:
        if line := self._process.stdout.readline():
            return line.strip()
        status = self._process.wait()
        self._log.seek(0)
        last_words = self._log.read().strip().rpartition("\n")[2][:200]
        if "Kompute cannot be used" in last_words:
            raise UnavailableError(f"refuses ({last_words})")
        raise WorkerError(last_words or f"exit status {status}")


class Pool:
    """One worker for each contestant, started at its first turn and again after a failure."""

    def __init__(self, device_name: str) -> None:
        self._device_name = device_name
        self._workers: dict[str, Worker] = {}
        self._unavailable: dict[str, str] = {}

    def start(self, name: str) -> Worker:
        """A new worker, which the caller closes."""
        if name in self._unavailable:
            raise UnavailableError(self._unavailable[name])
        try:
            worker = Worker(name)
        except UnavailableError as error:
            self._unavailable[name] = str(error)
            raise
        if worker.device_name not in ("", self._device_name):
            worker.close()
            raise WorkerError(f"it chose {worker.device_name}: offer only one device")
        return worker

    def turn(self, name: str, work: str, floats: int, seconds: float) -> list[float]:
        worker = self._workers.pop(name, None) or self.start(name)
        times = worker.turn(work, floats, seconds)
        self._workers[name] = worker
        return times

    def drop(self) -> None:
        for worker in self._workers.values():
            worker.drop()

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].close()
