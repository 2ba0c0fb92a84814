"""Kernels in files, as their authors keep them."""

import textwrap
from pathlib import Path


def write(name, text):
    path = Path(name).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    return path


STORE_K = "layout(binding = 0) buffer Out { int y[]; };\nvoid main() { y[0] = K; }\n"
ONE_INT = "--args", "1xi32", "--grid", 1
