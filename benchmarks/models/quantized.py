"""Time the layers of quantized_workloads.py in turns, from the folder that export.py wrote."""

import sys
import time
from pathlib import Path
from statistics import median

import numpy as np
from contestant import check

import vkrun


def main() -> None:
    calls = {}
    for source in sorted(Path(sys.argv[1]).glob("rows*.mlir")):
        function, arrays = vkrun.load(source), np.load(source.with_suffix(".npz"))
        check(function(arrays["input0"]), arrays["output"])
        calls[source.stem] = function, arrays["input0"]
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(100):
        for name, (function, x) in calls.items():
            start = time.perf_counter()
            function(x)
            seconds[name].append(time.perf_counter() - start)
    for name, samples in seconds.items():
        print(f"{name:26}{median(samples) * 1e3:6.1f} ms")


if __name__ == "__main__":
    main()
