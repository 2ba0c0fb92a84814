"""The flags that the launching subcommands share."""

import argparse
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vkrun.base import files
from vkrun.base.errors import InputError, quoted
from vkrun.cases.case import Case, Step, is_case_file, push_assignments
from vkrun.cli import console, numbers, overwrite_guard
from vkrun.compilers import languages
from vkrun.compilers.options import Options

if TYPE_CHECKING:
    from vkrun.api.device import Device
    from vkrun.runtime.device.plain_device import PlainDevice

KERNEL_HELP = (
    "a .spv, .spvasm, .comp, .glsl, .hlsl, .slang, .mlir, .onnx or .vkrun file, "
    "or - for standard input"
)
VALUES_HELP = """\
values:
  2x2xf32=1,2,3,4       a shape, a type (i8-i64, u8-u64, f16, bf16, f32, f64) and the numbers
  1024xf32              zeros; also =0.5 (a fill), =iota and =random
  1,2,3   2.5   _       typed by the kernel; _ is zeros of the kernel's own size
  @a.npy  8xf32=@a.bin  a file: .npy, .csv, .tsv, .txt, .json, .png, or raw bytes in .bin
  '{"n": 3}'            a struct block
ARG is a position, a name from the kernel, or SET.BINDING."""


def _sizes(text: str) -> tuple[int, ...]:
    parts = text.lower().replace("x", ",").split(",")
    if len(parts) > 3:
        raise argparse.ArgumentTypeError(f"{text.strip()!r} has more than three sizes")
    return tuple(map(numbers.whole, parts))


def add_device_flags(parser: argparse.ArgumentParser, several: bool = False) -> None:
    add = parser.add_argument_group("device").add_argument
    if several:
        add(
            "--device", action="append", metavar="INDEX|NAME", help="repeatable; the default is all"
        )
    else:
        add("--device", metavar="INDEX|NAME", help="also VKRUN_DEVICE; see `vkrun devices`")
    add("--backend", choices=["auto", "kompute", "vulkan"], help="also VKRUN_BACKEND")
    add("--validate", action="store_true", help="run under the Khronos validation layer")
    add(
        "--timeout", type=numbers.seconds, metavar="S", help="give up on the device after S seconds"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("-v", "--verbose", action="store_true", help="say more on standard error")


def add_mlir_flags(add: Callable[..., object]) -> None:
    add("--fast-math", action="store_true", help="let MLIR's floats depart from IEEE 754")
    add("--pipeline", metavar="PASSES", help="MLIR passes to run first, as mlir-opt takes them")
    add("--dump-ir", metavar="DIR", help="keep each stage of lowering MLIR")


def add_tuning_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("tuning").add_argument
    add("--tune", action="store_true", help="search the schedules of linalg ops, and keep the best")
    add(
        "--tune-seconds",
        type=numbers.seconds,
        metavar="S",
        help="--tune, for this long (default: 60)",
    )


def add_source_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("source").add_argument
    add("-D", dest="defines", action="append", metavar="NAME[=V]", help="a macro; repeatable")
    add("-I", dest="include_dirs", action="append", metavar="DIR", help="a folder for #include")
    add(
        "--target-env", metavar="vulkan1.N", help="the default is the oldest that will do, from 1.1"
    )
    add("--language", metavar="L", help=f"of the kernel `-`: {', '.join(languages.LANGUAGES)}")


def kernel_from(arguments: argparse.Namespace, path: str) -> str:
    """Return the kernel's path, or for `-` all of standard input."""
    if path != "-":
        if arguments.language and "-" not in (arguments.kernel, getattr(arguments, "other", None)):
            raise InputError("--language is for the kernel `-`: a file's suffix tells its own")
        return path
    if not hasattr(arguments, "standard_input"):
        if sys.stdin is None:
            raise InputError("the kernel is `-`, but there is no standard input")
        from vkrun.compilers import weights

        limits = weights.MOST_IR_BYTES, weights.limit_for
        arguments.standard_input = bytes(files.read_stream(sys.stdin.buffer, "<stdin>", *limits))
    return languages.inline("<stdin>", arguments.standard_input, arguments.language or "mlir")


def add_launch_flags(parser: argparse.ArgumentParser, several_devices: bool = False) -> None:
    parser.add_argument("kernel", help=f"{KERNEL_HELP}, or a case file")
    add_source_flags(parser)
    add = parser.add_argument_group("launch").add_argument
    many: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    add("--args", **many, metavar="[ARG:]VALUE", help="one for each binding, in order")
    add("--grid", type=_sizes, metavar="X[,Y[,Z]]", help="how many workgroups")
    add("--threads", type=_sizes, metavar="X[,Y[,Z]]", help="how many invocations, rounded up")
    add("--entry", metavar="NAME", help="the entry point, if there are several")
    add("--push", **many, metavar="NAME=V", help="a push constant, or all of them in JSON")
    add("--spec", **many, metavar="NAME|ID=V", help="a specialization constant")
    add(
        "--sampler",
        dest="samplers",
        action="append",
        metavar="[ARG:]FILTER[,ADDRESS]",
        help="nearest or linear; clamp, repeat, mirror or border",
    )
    add(
        "--subgroup-size",
        type=numbers.count,
        metavar="N",
        help="require this size; MLIR emulates it",
    )
    add("--seed", type=numbers.seed, metavar="N", help="for =random (default: 0)")
    add("--reinterpret", action="store_true", help="pass values of another type as their bytes")
    add("--case", metavar="NAME", help="which case of a case file")
    add_mlir_flags(add)
    add = parser.add_argument_group("results").add_argument
    add("--expect", **many, metavar="ARG:VALUE", help="compare a buffer after the run")
    numbers.add_tolerance_flags(add)
    add("--out", **many, metavar="ARG:@FILE", help="save a buffer")
    add_device_flags(parser, several_devices)


def _settings_from(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the settings of a step that were given as flags. A flag is named as its setting is."""
    given: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value
        for key in Step("").settings().keys() - {"kernel"}
        if (value := getattr(arguments, key, None)) is not False and value not in (None, [])
    }
    if "push" in given:
        given["push"] = push_assignments(given["push"])
    if limit := getattr(arguments, "tune_seconds", None):
        given["tune"] = limit
    return given


def options_from(arguments: argparse.Namespace) -> Options:
    """Return the options that the flags give, for a command that takes no case file."""
    return Step("").updated(**_settings_from(arguments)).options


def case_from(arguments: argparse.Namespace, kernel: str | None = None) -> Case:
    """Return the case that the flags give. With a case file, they override its settings.

    This also refuses output flags that would overwrite a file of the case.
    """
    kernel = kernel_from(arguments, kernel or arguments.kernel)
    given = _settings_from(arguments)
    if not is_case_file(kernel):
        if arguments.case:
            raise InputError("--case is for a case file")
        case = Case(os.path.basename(kernel), (Step(kernel).updated(**given),), {})
    else:
        from vkrun.cases import casefile

        if fixed := sorted(given.keys() & {"args", "expect"}):
            raise InputError(
                f"a case file has its own arguments and expectations: leave out --{fixed[0]}"
            )
        case = _chosen(casefile.read_cases(kernel), arguments.case)
        steps = (_without_replaced(case, step, given) for step in case.steps)
        case = case._replace(steps=tuple(casefile.overridden(step, given) for step in steps))
    overwrite_guard.check_outputs(arguments, case, kernel)
    seed = case.seed if arguments.seed is None else arguments.seed
    return case._replace(seed=seed, reinterpret=case.reinterpret or arguments.reinterpret)


def _without_replaced(case: Case, step: Step, given: dict[str, Any]) -> Step:
    """Return the step without the constants that the flags override, by name or by id."""
    if not (step.spec and given.get("spec")) or languages.has_functions(step.kernel):
        return step
    from vkrun.api.reflection import reflect_source
    from vkrun.cases import casefile

    merged = casefile.overridden(step, given)
    module = reflect_source(case.path_of(step), case.options_of(merged))
    ids = {constant.name: str(constant.id) for constant in module.spec_constants}

    def id_of(text: str) -> str:
        return ids.get(name := text.partition("=")[0].strip(), name)

    replaced = set(map(id_of, given["spec"]))
    return step._replace(spec=tuple(text for text in step.spec if id_of(text) not in replaced))


def _chosen(cases: list[Case], name: str | None) -> Case:
    matches = [case for case in cases if name in (None, case.name)]
    if len(matches) != 1:
        known = ", ".join(quoted(case.name) for case in cases)
        raise InputError(f"choose a case with --case; the file has: {known}")
    return matches[0]


def kernels_of(case: Case) -> list[str]:
    return [case.path_of(step) for step in case.steps]


def open_device(
    arguments: argparse.Namespace, choice: int | str | None = None, check: bool | None = None
) -> "Device":
    from vkrun.api.device import Device

    wanted = arguments.device if choice is None else choice
    device = Device(wanted, backend=arguments.backend, validate=arguments.validate, check=check)
    if arguments.verbose:
        console.note(f"device: {device.name}")
    return device


def describe_device(arguments: argparse.Namespace) -> dict[str, str]:
    """Open the chosen device, and return its name and its backend for a JSON report."""
    return device_json(open_device(arguments))


def device_json(device: "PlainDevice") -> dict[str, str]:
    return {"backend": device.backend, "device": device.name}
