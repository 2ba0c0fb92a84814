"""Running an MLIR file that has a `@main`, for `run` and `check`."""

import argparse
import os

from vkrun.base.errors import InputError
from vkrun.cases.case import Case, Step
from vkrun.cli import console, options
from vkrun.compilers import shaders
from vkrun.devtools.process.isolation import on_the_device

# Starting OpenBLAS's threads takes long. NumPy would add the other two itself, and changing the
# environment can crash a driver that is reading it.
FOR_NUMPY = dict.fromkeys(["OPENBLAS_NUM_THREADS", "OPENBLAS_MAIN_FREE", "GOTOBLAS_MAIN_FREE"], "1")


def is_chosen(arguments: argparse.Namespace) -> bool:
    arguments.kernel = options.kernel_from(arguments, arguments.kernel)
    if not shaders.is_mlir(arguments.kernel) or arguments.entry not in (None, "main"):
        return False
    from vkrun.api.compiling import is_host_program

    return is_host_program(arguments.kernel)


def run(case: Case, arguments: argparse.Namespace, check: str = "") -> int:
    """`check` is a value for VKRUN_CHECK."""
    from vkrun.api.compiling import compile_mlir
    from vkrun.mgpu import library, runner

    lowering = {
        key: getattr(case.steps[0], key) for key in ("fast_math", "pipeline", "subgroup_size")
    }
    if (
        case.steps[0] != Step(arguments.kernel, arguments.entry, **lowering)
        or arguments.out
        or getattr(arguments, "save_case", None)
        or arguments.json
        or options.tuning_of(arguments)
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
    device = options.open_device(arguments)
    with on_the_device(arguments.timeout):
        mgpu_library = library.path()
        executable = compile_mlir(arguments.kernel, device, dump_ir=arguments.dump_ir, **lowering)
        for note in executable.notes if arguments.verbose else ():
            console.note(note)
        return runner.run(executable, mgpu_library, environment)
