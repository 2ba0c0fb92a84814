"""Compare every device with the reference on random MLIR, and print each program that fails.

From the repository's root: python -m tools.compare_random --minutes 10
"""

import argparse
import collections
import itertools
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path
from random import Random

import vkrun
from tests.compilers.mlir.random_programs.judging import FAMILIES, disagreement, has_wide_types
from vkrun.compilers.mlir.dispatch.rewrites import attention_chains, row_blocks
from vkrun.compilers.mlir.strategies import (
    cpu,
    cpu_vectors,
    merged_dispatches,
    packed_weights,
    schedules,
    split_reduction,
    transposed_operands,
)

_ROUND = [each for other in list(FAMILIES)[1:] for each in ("arithmetic", "arithmetic", other)]
_SEEDS_PER_FILE = 100


def failure(family, seeds, wide, device, folder):
    """The text and the complaint of the fewest programs that fail, as far as halving finds."""
    batch = FAMILIES[family].make(seeds, wide)
    try:
        found = disagreement(batch, device, folder)
    except Exception:  # A fault in the compiler must not end the run.
        found = traceback.format_exc(-3)
    if not found:
        return None
    halves = seeds[: len(seeds) // 2], seeds[len(seeds) // 2 :]
    smaller = (failure(family, half, wide, device, folder) for half in halves if len(seeds) > 1)
    return next(filter(None, smaller), (batch.text, found))


def shuffle_schedules(seed):
    """Give each kernel any of its candidates, for a CPU or for a GPU, with large tiles too."""
    random, candidates = Random(seed), schedules.candidates
    cpu._COMPILING, cpu_vectors._COMPILING = 0, 30
    # These programs are small, and would not meet the strategies for large ones.
    split_reduction._LONG_ON_A_CPU, split_reduction._SHORTEST_ON_A_CPU = 32, 8
    transposed_operands._LARGE_BYTES, transposed_operands._MANY_READS = 0, 16
    merged_dispatches._MANY_DISPATCHES = 4
    row_blocks._BYTES_ON_A_CPU, row_blocks._DWARFS = 2048, 1
    packed_weights._LARGE_BYTES, cpu_vectors._ENOUGH_WORKGROUPS = 0, 1
    attention_chains._FEWEST_QUERIES = attention_chains._FEWEST_IN_ALL = 2
    find = attention_chains.find
    attention_chains.find = lambda block, x: find(block, x._replace(is_cpu=bool(x.loop_budget)))

    def any_one(group, target, copies=1):
        return [random.choice(candidates(group, target._replace(is_cpu=random.random() < 0.5)))]

    schedules.candidates = any_one


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=float("inf"), help="stop after this time")
    parser.add_argument("--programs", type=int, default=sys.maxsize, help="or after this many")
    parser.add_argument("--first", type=int, default=0, help="the number of the first file")
    parser.add_argument("--family", choices=FAMILIES, help="leave out the other generators")
    parser.add_argument("--backend", choices=["auto", "kompute", "vulkan"], default="auto")
    parser.add_argument("--any-schedule", action="store_true", help="as --tune might choose")
    options = parser.parse_args()
    if options.any_schedule:
        shuffle_schedules(options.first)
    devices = [vkrun.Device(info.index, backend=options.backend) for info in vkrun.devices()]
    deadline = time.monotonic() + 60 * options.minutes
    counts, failed, in_a_row = collections.Counter(), 0, 0
    with tempfile.TemporaryDirectory() as folder:
        os.environ["VKRUN_CACHE_DIR"] = folder
        for number in itertools.count(options.first):
            if time.monotonic() > deadline or counts.total() >= options.programs:
                break
            family = options.family or _ROUND[number % len(_ROUND)]
            seeds = range(number * _SEEDS_PER_FILE, sys.maxsize)[: FAMILIES[family].per_file]
            counts[family] += len(seeds)
            in_a_row += len(seeds)
            for device in devices:
                wide = number % 5 < 2 and has_wide_types(device)
                if found := failure(family, seeds, wide, device, Path(folder)):
                    text, complaint = found
                    print(f"{text}\n// File {number} on {device.name}: {complaint}\n", flush=True)
                    failed, in_a_row = failed + 1, 0
    print(f"{counts.total():,} programs {dict(counts)} on {[each.name for each in devices]}:")
    print(f"{failed:,} failures, and the last {in_a_row:,} programs agree")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
