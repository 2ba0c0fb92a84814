"""The time of `vkrun test` on many small cases, beside pytest's on the same files.

usage: python benchmarks/many_cases.py [CASES]

Each time is the least of three. It fails if `vkrun test` is the slower.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

ADD = Path(__file__).parent.parent / "shaders/add.comp"
VKRUN = sys.executable, "-m", "vkrun"
COMMANDS = {
    "pytest": (
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:hypothesispytest",
        "--vk-device",
        "0",
    ),
    "vkrun test": (*VKRUN, "test", ".", "--device", "0"),
    "vkrun test --jobs 2": (*VKRUN, "test", ".", "--device", "0", "--jobs", "2"),
}


def seconds(command: tuple[str, ...], folder: str) -> float:
    start = time.perf_counter()
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*VKRUN, "compile", ADD, "-o", f"{folder}/add.spv"], check=True)
        for n in range(int(sys.argv[1]) if sys.argv[1:] else 300):
            Path(folder, f"{n:05}.vkrun.toml").write_text(
                f'version = 2\nkernel = "add.spv"\nargs = ["64xf32={n}", "64xf32=1", "64xf32"]\n'
                f'grid = 1\nexpect = ["2:{n + 1}"]\n'
            )
        rounds = [{name: seconds(x, folder) for name, x in COMMANDS.items()} for _ in range(3)]
    least = {name: min(each[name] for each in rounds) for name in COMMANDS}
    for name, taken in least.items():
        print(f"{name:20}{taken:6.2f} s")
    if least["vkrun test"] > least["pytest"]:
        sys.exit("vkrun test is slower than pytest")


if __name__ == "__main__":
    main()
