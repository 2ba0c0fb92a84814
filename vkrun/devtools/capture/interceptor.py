"""VKRUN_CAPTURE: making a record of every launch of this process, and saving it."""

import functools
import os
import threading

from vkrun.base import files
from vkrun.cases.casefile import format_incomplete
from vkrun.devtools import launch_memory
from vkrun.devtools.capture.case_writer import CaseWriter
from vkrun.devtools.capture.record import DispatchRecord, MemorySnapshot
from vkrun.instruments.settings import may_leave_arguments
from vkrun.runtime.device.engine import Engine
from vkrun.runtime.launch.interception import Link
from vkrun.runtime.launch.sequence import LaunchSequence

_writer_for = functools.cache(CaseWriter)  # All the devices of a process share one for a folder.
_lock = threading.Lock()


def attach(engine: Engine, folder: str) -> None:
    """Save every later launch on the device into a folder."""
    writer = _writer_for(os.path.abspath(folder))

    def intercept(sequence: LaunchSequence, proceed: Link) -> bool:
        # The memory is read between dispatches, so they run one by one.
        results = [_capture(engine, writer, each, proceed) for each in sequence.dispatches()]
        return all(results)

    engine.queue.intercept(intercept)


def _capture(engine: Engine, writer: CaseWriter, dispatch: LaunchSequence, proceed: Link) -> bool:
    [(program, _)], settings = dispatch.uses, dispatch.settings()
    if 0 in settings.grid or not any(each.is_written for each in settings.arguments):
        return proceed(dispatch)
    engine.queue.prepare(dispatch)  # A bad pointer must be refused before it is read.
    samplers = {place: (each.filter, each.address) for place, each in program.samplers.items()}
    snapshot = functools.partial(
        MemorySnapshot, settings.arguments, functools.partial(launch_memory.read, engine)
    )
    with _lock:
        if may_leave_arguments(program, settings):
            reason = (
                f"{program.title} may use addresses that a capture cannot replay: give each as a "
                "push constant, with a Buffer"
            )
            files.write_atomically(writer.next_path(program.name), format_incomplete(reason))
            return proceed(dispatch)
        record = DispatchRecord(program, settings, samplers, snapshot())
        path = writer.next_path(program.name)
        # It is saved before it runs too, since a launch that crashes is the one most wanted.
        writer.save(path, record)
        if has_run := proceed(dispatch):
            writer.save(path, record._replace(after=snapshot()))
    return has_run
