"""Test and time the default device, or VKRUN_DEVICE, and write one page about it.

Each part has a time limit, and together those are under ten minutes. Nothing is downloaded or sent.
The exit status is 1 if a part has failed or was cut short. The page is written all the same.
"""

import argparse
import os
import platform
import shlex
import subprocess
import sys
import time
from pathlib import Path

import vkrun

ROOT = Path(__file__).resolve().parents[1]
PYTEST = "-m pytest -q -n 2 -m device --tb=line --show-capture=no -p no:cacheprovider"
COMPILER = "tests/compilers/mlir"
# The title of each part, its seconds, and the arguments of Python.
PARTS = [
    ("Devices", 10, "-m vkrun devices"),
    ("Conformance of the runtime", 90, f"{PYTEST} tests/backends/test_conformance.py"),
    (
        "Conformance of the compiler",
        180,
        f"{PYTEST} -k 'not cpu-' {COMPILER}/test_gallery.py {COMPILER}/codegen/math/test_floats.py "
        f"{COMPILER}/strategies/test_schedules.py {COMPILER}/strategies/test_split_reduction.py",
    ),
    ("Ops against NumPy", 110, "benchmarks/ops.py"),
    ("Kernels from MLIR against GLSL", 60, "benchmarks/gallery.py 11"),
    ("Launches against plain C", 110, "benchmarks/launch.py --only small large chain --effort 0.3"),
]
TIMED_OUT = 124, 137, -9
MOST_LINES = 80


def run(seconds: int, words: str, device: str) -> tuple[str, str]:
    """Return how a part has ended, and the end of what it has printed."""
    # An interrupt lets pytest say how far it has come.
    limit = "timeout", "--signal=INT", "--kill-after=4", str(seconds)
    result = subprocess.run(
        [*limit, sys.executable, "-u", *shlex.split(words)],
        cwd=ROOT,
        env=os.environ | {"VKRUN_DEVICE": device, "TESTS_DEVICE": device, "PYTHONPATH": str(ROOT)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    text = result.stdout.replace(f"{ROOT}/", "").replace(f"{Path.home()}/", "~/")
    failure = "cut short" if result.returncode in TIMED_OUT else "FAILED"
    return failure if result.returncode else "passed", "\n".join(text.splitlines()[-MOST_LINES:])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path, help="the Markdown file to write")
    page = parser.parse_args().page
    try:
        with vkrun.Device(backend="vulkan") as device:
            name = device.name
    except vkrun.Error as error:
        sys.exit(str(error))
    system = f"{platform.platform()}, Python {platform.python_version()}, {os.cpu_count()} cores"
    head = [f"# vkrun {vkrun.__version__} on {name}\n", f"{system}, {time.strftime('%F')}.\n"]
    head += ["| Part | Outcome | Seconds |", "|---|---|--:|"]
    sections, status = [], 0
    for title, seconds, words in PARTS:
        start = time.monotonic()
        outcome, text = run(seconds, words, name)
        print(f"{title}: {outcome}", flush=True)
        head.append(f"| {title} | {outcome} | {time.monotonic() - start:.0f} |")
        sections.append(f"\n## {title}\n\n````text\n{text}\n````")
        status |= outcome != "passed"
        page.write_text("\n".join([*head, *sections, ""]), "utf-8")
    print(f"The report is in {page}.")
    return status


if __name__ == "__main__":
    sys.exit(main())
