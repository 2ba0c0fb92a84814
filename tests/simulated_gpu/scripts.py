"""Programs for a simulated GPU, which each need a new process, and the layer's log of them."""

import functools
import re
import textwrap
from pathlib import Path

from tests import support
from vkrun.spirv.parsing import parse

BACKENDS = "auto", "kompute", "vulkan"
PROMPTLY = 30  # Seconds, with room for a busy machine.
STEP = """
    #version 450
    layout(local_size_x = 256) in;
    layout(binding = 0) readonly buffer X { float x[]; };
    layout(binding = 1) buffer Y { float y[]; };
    void main() {
      uint i = gl_GlobalInvocationID.x;
      if (i < y.length()) y[i] = x[i] + 1;
    }
"""
PRELUDE = """
import os, time
import numpy as np, vkrun

def step(x, y, device=None, kernels={}):
    if device not in kernels:
        kernels[device] = vkrun.load("step.comp", device=device)
    kernels[device](x, y, threads=y.shape[0])

def ramp(n, start=0):
    return np.arange(start, start + n, dtype=np.float32)

def mark():
    with open(os.environ["SIM_LOG"], "a") as log:
        log.write("mark\\n")

def raises(kind, call, *arguments):
    try:
        call(*arguments)
    except kind:
        return True
    return False
"""
SMALL_RUN = "step.comp", "--args", "3xf32=1,2,3", "3xf32", "--grid", 1
# Only a new process sees the simulated GPU, and a timeout gets it one.
cli = functools.partial(support.cli, timeout=PROMPTLY)


def python(*parts, timeout=60):
    """Run PRELUDE and these parts in a new process, which must end well."""
    result = support.python(PRELUDE + "".join(map(textwrap.dedent, parts)), timeout=timeout)
    assert result.returncode == 0, result.stderr


def modules():
    """The modules that the last process has given to the driver, in their order."""
    paths = sorted(Path().glob("[0-9]*.spv"), key=lambda path: int(path.stem))
    return [parse(path.read_bytes()) for path in paths]


def calls(*names):
    """The log's lines of these names, as dicts: only those between two marks, if there are any."""
    whole, *marked = Path("log").read_text().split("mark\n")
    lines = [line.split() for line in (marked[0] if marked else whole).splitlines()]
    return [
        {"name": name, **{key: int(n) for key, n in re.findall(r"(\w+)=(-?\d+)", " ".join(rest))}}
        for name, *rest in lines
        if name in names
    ]
