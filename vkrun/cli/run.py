"""Run a kernel, print each buffer that it writes as ARG:VALUE, and check expectations."""

import argparse
import functools
import gc
import importlib
import os
import threading
from typing import TYPE_CHECKING

from vkrun.base.errors import counted
from vkrun.cases.case import Case
from vkrun.cli import console, flags, programs
from vkrun.devtools.process.isolation import isolated, on_the_device

if TYPE_CHECKING:
    from vkrun.api.device import Device
    from vkrun.cases.prepared_case import PreparedCase
    from vkrun.values.comparison import Mismatch

_EXAMPLES = """\
examples:
  vkrun add.spv --args 4xf32=1,2,3,4 4xf32=10 4xf32 --grid 4 --expect 2:11,12,13,14
  vkrun saxpy.comp --args @x.npy @y.npy --push a=2.5 --threads 1000 --out y:@result.npy
  vkrun matmul.mlir --args =random =random _ --save-case matmul.vkrun.toml"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"{flags.VALUES_HELP}\n\n{_EXAMPLES}"
    flags.add_launch_flags(parser)
    flags.add_tuning_flags(parser)
    parser.add_argument("--save-case", metavar="FILE", help="write this run as a case file")


def main(arguments: argparse.Namespace) -> int:
    case = flags.case_from(arguments)
    return isolated(
        functools.partial(_run, case, arguments), flags.kernels_of(case), arguments.timeout
    )


def _run(case: Case, arguments: argparse.Namespace) -> int:
    if programs.is_chosen(arguments):
        return programs.run(case, arguments)
    gc.disable()  # Imports make no garbage, and looking for it is a tenth of their time.
    device = _open_device_beside_numpy(arguments)
    from vkrun.api.cases import prepare_case
    from vkrun.cli.outputs import Outputs

    gc.freeze()
    gc.enable()
    ready = prepare_case(case, device)
    outputs = Outputs(arguments.out, ready)
    saver = None
    if arguments.save_case:
        from vkrun.cases.case_saver import CaseSaver

        saver = CaseSaver(ready, arguments.save_case, outputs.paths)
    for note in ready.grid_notes:
        console.note(note)
    with on_the_device(arguments.timeout):
        mismatches = ready.run()
        if arguments.validate:
            device.close()
    if arguments.verbose:
        for note in (x for step in ready.steps for x in step.lowering.notes):
            console.note(note)
        for step in ready.steps:
            for number, schedule in enumerate(step.lowering.schedules):
                if schedule:
                    console.note(f"kernel {number}: {schedule}")
        console.note(f"backend: {device.backend}")
    outputs.save()
    if saver and not mismatches:
        saver.save()
    _report(ready, device, mismatches, arguments.json)
    if saver and mismatches:
        console.note("no case was saved, since an expectation failed")
    return 1 if mismatches else 0


def _open_device_beside_numpy(arguments: argparse.Namespace) -> "Device":
    """Open the device while another thread imports NumPy, since each takes long."""
    # Two threads that both import slow each other, so ours is imported before the other starts.
    importlib.import_module("vkrun.api.cases")
    os.environ.update(programs.FOR_NUMPY | dict(os.environ))
    numpy_loading = threading.Thread(target=importlib.import_module, args=["numpy"])
    numpy_loading.start()
    try:
        return flags.open_device(arguments)
    finally:
        numpy_loading.join()


def _report(
    ready: "PreparedCase", device: "Device", mismatches: list["Mismatch"], as_json: bool
) -> None:
    from vkrun.values.dtypes import name_of
    from vkrun.values.formatter import format_value, strict_json, to_json

    last = ready.steps[-1]
    written = {index: last.values[index] for index in last.written}
    if as_json:
        outputs = [
            {
                "argument": index,
                "name": last.parameters[index].name,
                "type": "struct" if value.layout else name_of(value.array.dtype),
                "shape": [] if value.layout else value.array.shape,
                "values": to_json(value),
            }
            for index, value in written.items()
        ]
        console.emit_json(
            {
                "ok": not mismatches,
                "kernel": last.kernel.name,
                **flags.device_json(device),
                "grid": last.grid,
                "outputs": outputs,
                "mismatches": [strict_json(mismatch.to_json()) for mismatch in mismatches],
            }
        )
    else:
        for index, value in written.items():
            console.emit(f"{index}:{format_value(value)}")
    for mismatch in mismatches:
        console.note(f"mismatch: {mismatch.report()}")
    expected = sum(len(step.expectations) for step in ready.steps)
    if expected and not mismatches and not as_json:
        console.note(f"{counted(expected, 'expectation')} held")
