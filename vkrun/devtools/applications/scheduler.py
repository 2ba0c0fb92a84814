"""Replaying many captured dispatches in child processes, and showing how far that has come."""

from collections.abc import Iterator, Sequence
from typing import Any

from vkrun.base.errors import Error
from vkrun.base.progress import Progress
from vkrun.devtools.applications.capture import SavedDispatch
from vkrun.devtools.applications.replay import Replayer, ReplayTask
from vkrun.devtools.process import workers
from vkrun.devtools.process.isolation import KernelTimeoutError


def replay_all(
    action: str,
    runs: Sequence[tuple[SavedDispatch, int]],
    replayer: Replayer,
    jobs: int,
    timeout: float,
) -> Iterator[tuple[SavedDispatch, int, Any]]:
    """Yield each dispatch with the index of its device, and the action's result or error.

    The dispatches of one kernel run together. Once one has timed out, the others are not tried.
    """
    by_number = {saved.number: saved for saved, _ in runs}
    groups: dict[tuple[str, int], list[SavedDispatch]] = {}
    for saved, device in runs:
        groups.setdefault((saved.kernel, device), []).append(saved)
    timed_out: dict[tuple[str, int], Error] = {}
    untried: list[tuple[SavedDispatch, int, Error]] = []

    def tasks() -> Iterator[ReplayTask]:
        for (kernel, device), group in groups.items():
            for saved in group:
                if error := timed_out.get((kernel, device)):
                    untried.append((saved, device, error))
                else:
                    progress.show(done + len(untried), len(runs), f"{action}: {kernel}")
                    yield ReplayTask(action, saved.number, saved.path, device)

    done = 0
    with Progress() as progress:
        for task, result in workers.run_tasks(replayer, tasks(), jobs, timeout):
            saved, done = by_number[task.number], done + 1
            if isinstance(result, KernelTimeoutError):
                result = KernelTimeoutError(f"it took over {timeout:g} s: raise --timeout")
                timed_out[saved.kernel, task.device] = result
            yield saved, task.device, result
    yield from untried
