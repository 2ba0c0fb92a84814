"""Kernels in files, as their authors keep them."""

import textwrap
from pathlib import Path

from tests import support


def glsl(body):
    return "#version 450\n" + textwrap.dedent(body).lstrip("\n")


def write(name, text):
    path = Path(name).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    return path


def cli(*words, status=0, says=(), stdin=None, **options):
    """Run vkrun, and assert its status and that its output holds each of `says`."""
    result = support.vkrun(*words, input=stdin, **options)
    text = result.stdout + result.stderr
    assert result.returncode == status and all(word in text for word in says), text[-2000:]
    return result


STORE_K = "layout(binding = 0) buffer Out { int y[]; };\nvoid main() { y[0] = K; }\n"
ONE_INT = "--args", "1xi32", "--grid", 1
