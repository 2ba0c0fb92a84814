"""Measure what a launch costs in vkrun, beside plain C and the peers, on one driver.

VKRUN_DEVICE or VK_ICD_FILENAMES chooses it. The exit status is 1 if a contestant failed or gave a
wrong result. A missed bar is only reported.
"""

import argparse
import contextlib
import dataclasses
import json
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from harness import building, machine, processes, results
from harness.launches import Launches
from harness.workers import Pool

ROWS = ("small", "large", "chain", "fresh", "kernels", "curve", "cli", "runner", "memory")


def kibibytes(text: str) -> int:
    if int(text) < 1 or int(text).bit_count() != 1:
        raise argparse.ArgumentTypeError(f"{text} is not a power of two")
    return int(text) << 10


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ROWS, metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--sizes", nargs="+", type=kibibytes, metavar="KIB", help="of the curve")
    parser.add_argument("--effort", type=float, default=1, help="scales the time given to each row")
    parser.add_argument(
        "--json", type=Path, help="a full run defaults to build/benchmarks/results/"
    )
    return parser.parse_args()


def measure(arguments: argparse.Namespace, launches: Launches) -> Iterator[tuple[str, results.Row]]:
    for name in arguments.only or ROWS:
        if name == "curve":
            yield from ((f"curve {row.size}", row) for row in launches.curve(arguments.sizes))
        elif name == "cli":
            yield name, processes.command_line(arguments.effort)
        elif name == "runner":
            yield name, processes.mlir_runner(arguments.effort)
        else:
            yield name, getattr(launches, name)()


def main() -> int:
    arguments, start = parse_arguments(), time.monotonic()
    machine.forget_settings()
    about = machine.describe()
    print(f"{about['label']}: {about['device']}, {about['cores']} cores of {about['processor']}")
    rows = {}
    with contextlib.closing(Pool(about["device"])) as pool:
        launches = Launches(pool, arguments.effort, about["largest_buffer"])
        for name, row in measure(arguments, launches):
            rows[name] = row
            print(f"\n[{time.monotonic() - start:.0f} s] {results.describe(row)}", flush=True)
    if arguments.json or not arguments.only:
        stem = re.sub(r"[^\w.]+", "-", about["label"].lower())
        path = arguments.json or building.BUILD / "results" / f"{stem}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        saved = {name: dataclasses.asdict(row) for name, row in rows.items()}
        path.write_text(json.dumps({"machine": about, "rows": saved}))
        print(f"\nsaved {path}")
    return int(any(row.failed for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
