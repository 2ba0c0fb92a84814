"""What `vkrun bench` and `vkrun capture` cost on real applications, and whether all is captured.

Install the applications in a folder first, and name a current lavapipe in VK_ICD_FILENAMES:

  python3 -m venv DIR/apps && DIR/apps/bin/pip install -r benchmarks/applications/requirements.txt
  micromamba create -y -p DIR/ffmpeg -c conda-forge 'ffmpeg=9.0.2=gpl*'
  micromamba create -y -p DIR/ggml -c conda-forge 'llama.cpp=9222=cpu_mkl*'
  ln -s libggml-cpu.so DIR/ggml/lib/libggml-cpu-x64.so

The plain run and the two tools take turns, after one run that fills the driver's shader cache. Each
time is the least of the rounds. It fails if a dispatch is missing or does not replay.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

PROGRAMS = Path(__file__).parent / "programs"
VKRUN = sys.executable, "-m", "vkrun"
NAMES = "ffmpeg", "ggml", "iree", "ncnn", "slangpy", "wgpu", "llama", "llama-q4"
COLUMNS = "dispatches", "plain s", "bench", "(cpu)", "capture", "(cpu)", "MiB", "peak MiB", "test s"


class Cost(NamedTuple):
    """Of one command, with its children."""

    seconds: float
    processor_seconds: float
    peak_mib: float  # Of its largest process.
    output: str


def command_of(name: str, folder: Path) -> list[object]:
    python = folder / "apps/bin/python"
    if not name.startswith("llama"):
        extra = {"ffmpeg": [folder / "ffmpeg/bin/ffmpeg"], "ggml": [folder / "ggml/lib"]}
        return [python, PROGRAMS / f"with_{name}.py", *extra.get(name, [])]
    if not (model := folder / "smol.gguf").exists():
        subprocess.run([python, PROGRAMS / "write_model.py", model], check=True)
    if name == "llama-q4" and not (model := folder / "smol-q4.gguf").exists():
        measure(folder / "ggml/bin/llama-quantize", folder / "smol.gguf", model, "Q4_0")
    return [folder / "ggml/bin/llama-bench", "-m", model, "-p", 0, "-n", 20, "-r", 1, "-ngl", 99]


def measure(*command: object, statuses: tuple[int, ...] = (0,)) -> Cost:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        child = subprocess.Popen([*map(str, command)], stdout=output, stderr=errors)
        _, status, usage = os.wait4(child.pid, 0)
        seconds, child.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        output.seek(0), errors.seek(0)
        if child.returncode not in statuses:
            sys.exit(f"{command} failed:\n{output.read()[-2000:]}{errors.read()[-2000:]}")
        return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, output.read())


def report_of(cost: Cost) -> dict:
    return json.loads(cost.output.splitlines()[-1])


def race(command: list[object], rounds: int, cases: Path) -> list[str]:
    """Return the columns for one application, and leave its capture in `cases`."""
    tools = [], [*VKRUN, "bench", "--"], [*VKRUN, "capture", cases, "--json", "--"]
    measure(*command)
    costs = []
    for _ in range(rounds):
        shutil.rmtree(cases, ignore_errors=True)
        costs.append([measure(*tool, *command) for tool in tools])
    plain, *others = (
        [min(x[n] for x in each) for n in range(2)] for each in zip(*costs, strict=True)
    )
    capture, replay = costs[-1][-1], measure(*VKRUN, "test", cases)
    count = report_of(capture)["submitted"]
    if not replay.output.endswith(f"\n{count} passed, 0 failed\n"):
        sys.exit(f"not all of {count} dispatches have replayed:\n{replay.output[-2000:]}")
    stored = sum(path.stat().st_size for path in cases.rglob("*")) / 2**20
    ratios = [f"{each[n] / plain[n]:.2f}" for each in others for n in range(2)]
    sizes = f"{stored:,.1f}", f"{capture.peak_mib:,.0f}"
    return [f"{count:,}", f"{plain[0]:.2f}", *ratios, *sizes, f"{replay.seconds:.1f}"]


def check(name: str, command: list[object], cases: Path) -> None:
    """Print what `vkrun check` finds, and fail on any missing barrier but FFmpeg's true one."""
    cost = measure(*VKRUN, "check", "--json", "--cases", cases, "--", *command, statuses=(0, 1, 3))
    report = report_of(cost)
    kinds = [each["kind"] for each in report["findings"]]
    print(f"  checked {report['checked']} in {cost.seconds:.0f} s: {kinds}, {report['unchecked']}")
    if kinds.count("missing_barrier") != (name == "ffmpeg"):
        sys.exit(f"wrong missing barriers: {report['findings']}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--check", action="store_true", help="also run `vkrun check`")
    options = parser.parse_args()
    os.environ["GGML_VK_VISIBLE_DEVICES"] = "0"  # Else ggml passes over a CPU device.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    print(f"{'':8}", *(f"{each:>10}" for each in COLUMNS))
    for name in options.only:
        with tempfile.TemporaryDirectory() as scratch:
            command = command_of(name, options.folder.resolve())
            if options.rounds:
                columns = race(command, options.rounds, Path(scratch, "cases"))
                print(f"{name:8}", *(f"{each:>10}" for each in columns), flush=True)
            if options.check:
                check(name, command, Path(scratch, "found"))


if __name__ == "__main__":
    main()
