"""What it costs to read a long column of numbers, in each form that people save one.

usage: python benchmarks/reading.py [ROWS]

Each file is read in a new process. The memory is its peak, less that of reading ten rows.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

BAR = 10  # Bytes of memory for each byte of the file.
# The name of the file, and its start, a row, and its end.
FORMS = [
    ("plain.csv", "", "0.123456\n", ""),
    ("windows.csv", "\ufeffLevel (\N{GREEK CAPITAL LETTER OMEGA})\r\n", "0.123456\r\n", ""),
    ("quoted.csv", '"level"\n', '"0.123456"\n', ""),
    ("commas.tsv", "level\n", "0,123456\n", ""),
    ("list.json", "[", "0.123456, ", "0]"),
]
READ = """
import resource, sys, time
from vkrun.values.parser import ValueContext, parse_value

start = time.perf_counter()
size = parse_value(f"@{sys.argv[1]}", ValueContext("f32")).array.size
print(size, time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def cost(path: Path, start: str, row: str, end: str, rows: int) -> tuple[float, int]:
    """Return the seconds and the peak bytes of a process that reads such a file."""
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(start)
        file.writelines(row for _ in range(rows))  # A child starts with its parent's peak.
        file.write(end)
    size, seconds, kib = subprocess.check_output([sys.executable, "-c", READ, path]).split()
    assert int(size) == rows + bool(end)
    return float(seconds), int(kib) << 10


def main() -> None:
    rows, ratios = int(sys.argv[1]) if sys.argv[1:] else 2_000_000, []
    print(f"{'':14}{'file MiB':>10}{'memory MiB':>12}{'ratio':>8}{'seconds':>9}")
    with tempfile.TemporaryDirectory() as folder:
        for name, *form in FORMS:
            path = Path(folder, name)
            (_, idle), (seconds, peak) = cost(path, *form, 10), cost(path, *form, rows)
            size, used = path.stat().st_size / 2**20, (peak - idle) / 2**20
            ratios.append(used / size)
            print(f"{name:14}{size:10.1f}{used:12.1f}{used / size:8.1f}{seconds:9.2f}")
    if max(ratios) > BAR:
        sys.exit(f"reading a column takes more than {BAR} times the size of its file")


if __name__ == "__main__":
    main()
