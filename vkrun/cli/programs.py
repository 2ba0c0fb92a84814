"""Running an MLIR file that has a `@main`, for `run` and `check`."""

import argparse
import os

from vkrun.base.errors import InputError
from vkrun.cases.case import Case, Step
from vkrun.cli import console, flags
from vkrun.compilers import shaders
from vkrun.devtools.process.isolation import on_the_device

# Starting OpenBLAS's threads takes long. NumPy would add the other two itself, and changing the
# environment can crash a driver that is reading it.
FOR_NUMPY = dict.fromkeys(["OPENBLAS_NUM_THREADS", "OPENBLAS_MAIN_FREE", "GOTOBLAS_MAIN_FREE"], "1")
# The only settings that a host program takes.
_SETTINGS = ("entry", "fast_math", "pipeline", "subgroup_size", "dump_ir")


def is_chosen(arguments: argparse.Namespace) -> bool:
    """Return whether the command runs a host program. It reads a kernel `-` into `arguments`."""
    arguments.kernel = flags.kernel_from(arguments, arguments.kernel)
    if not shaders.is_mlir(arguments.kernel) or arguments.entry not in (None, "main"):
        return False
    from vkrun.compilers.cached import is_host_program

    return is_host_program(arguments.kernel)


def run(case: Case, arguments: argparse.Namespace, check: str = "") -> int:
    """Compile and run a host program, and return its status. `check` sets VKRUN_CHECK."""
    from vkrun.api.compilation import compile_mlir
    from vkrun.executable.programs import HostProgram
    from vkrun.mgpu import library, runner

    (step,) = case.steps
    taken = {key: step.settings()[key] for key in _SETTINGS}
    if (
        step != Step(step.kernel).updated(**taken)
        or arguments.out
        or getattr(arguments, "save_case", None)
        or arguments.json
        or step.options.tune
    ):
        raise InputError(
            "a program with @main makes its own launches: it takes only the device flags, "
            "--pipeline, --subgroup-size, --fast-math and --dump-ir"
        )
    environment = FOR_NUMPY | dict(os.environ)
    settings = {
        "DEVICE": arguments.device,
        "BACKEND": arguments.backend,
        "CHECK": check,
        "VALIDATE": "1" * arguments.validate,
    }
    environment |= {f"VKRUN_{name}": value for name, value in settings.items() if value}
    device = flags.open_device(arguments)
    with on_the_device(arguments.timeout):
        mgpu_library = library.path()
        program = compile_mlir(arguments.kernel, device, step.options)
        assert isinstance(program, HostProgram)
        for note in program.notes if arguments.verbose else ():
            console.note(note)
        return runner.run(program, mgpu_library, environment)
