"""The kernels of host.c, and ways to run it under vkrun and to look at what that has saved."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests import support
from vkrun.cases import casefile
from vkrun.values.parser import ValueContext, parse_value

HERE = Path(__file__).parent
A = np.arange(64)
FRAME = """\
#version 450
#extension GL_KHR_shader_subgroup_basic : enable
#extension GL_EXT_buffer_reference_uvec2 : enable
layout(local_size_x_id = 0) in;
layout(buffer_reference, buffer_reference_align = 4) buffer Words {{ uint at[]; }};
{declarations}
shared uint s[32];
void main() {{ uint t = gl_LocalInvocationID.x, i = gl_GlobalInvocationID.x;
{body}
}}
"""
BODY_LINE = 9
Y = "layout(binding = 1) buffer Y { uint y[]; }; "
N = "layout(push_constant) uniform P { uint n; };"
BUFFERS = f"layout(binding = 0) readonly buffer X {{ uint x[]; }}; {Y}{N}"
POINTERS = "layout(push_constant) uniform P { uint n; Words x, y; };"
IMAGES = "layout(binding = 0) uniform sampler2D x; layout(binding = 1, rgba8) uniform image2D y;"
KERNELS = {
    "plus": "y[i] = x[i] + n;",
    "mirror": "s[t] = x[i]; barrier(); y[i] = s[31 - t];",
    "part": "y[n + t] = x[t] + 1;",
    "half": "y[t] = x[n + t];",
    "stripe": "y[2 * t + n] = x[t];",
    "count": "atomicAdd(y[0], x[i]);",
    "size": "if (i < 3) y[i] = i == 0 ? n : 1;",
    "racing": "s[t] = x[i]; y[i] = s[31 - t];",
    "overrun": "y[i] = x[i + n];",
    "unset": "if (t > 0) s[t] = x[i]; barrier(); y[i] = s[31 - t];",
    "uneven": "if (t < 5) barrier(); y[i] = x[i];",
    "root": "y[i] = floatBitsToUint(sqrt(float(x[i]) - float(n)));",
    "lanes": "y[i] = x[i] + gl_SubgroupSize;",
    "census": "y[i] = x[i] + gl_NumSubgroups;",
    "heavy": "uint v = i; for (uint k = 0; k < n; k++) v = v * v + k; if (v != x[0]) y[t] = v;",
    "endless": "while (x[1] > 0) atomicXor(y[t], 1u);",
    "pointers": (POINTERS, "y.at[i] = x.at[i] + n;"),
    "wild": (POINTERS, "Words far = Words(uvec2(8, 0)); y.at[i] = x.at[i] + far.at[i];"),
    "linked": (
        f"layout(binding = 0) readonly buffer X {{ Words x; }}; {Y}{N}",
        "y[i] = x.at[i] + n;",
    ),
    "shift": (
        IMAGES,
        "ivec2 at = ivec2(i % 8, i / 8); imageStore(y, at, texture(x, (at + vec2(1.5, 0.5)) / 8));",
    ),
}
DRAWING = {
    "vert": "void main() { int n = gl_VertexIndex; "
    "gl_Position = vec4(n % 2 * 4, n / 2 * 4, 1, 2) - 1; }",
    "frag": "layout(location = 0) out uint c; "
    "void main() { c = uint(gl_FragCoord.x) + 8 * uint(gl_FragCoord.y); }",
}


def build(folder):
    """Compile the host and its kernels into a folder."""
    command = support.tool("cc"), "-O1", HERE / "host.c", "-o", "host", "-lvulkan", "-pthread"
    jobs = [subprocess.Popen(command, cwd=folder)]
    sources = {f"{name}.{name}": f"#version 450\n{text}" for name, text in DRAWING.items()}
    for name, text in KERNELS.items():
        declarations, body = (BUFFERS, text) if isinstance(text, str) else text
        sources[f"{name}.comp"] = FRAME.format(declarations=declarations, body=body)
    for name, text in sources.items():
        (folder / name).write_text(text)
        flags = "-g", "--target-env", "vulkan1.2", "-o", Path(name).with_suffix(".spv")
        jobs.append(subprocess.Popen([support.tool("glslangValidator"), name, *flags], cwd=folder))
    assert not any(job.wait() for job in jobs)


def host(script):
    return "--", "./host", *script.split()


def under(*words, status=0, says=(), **options):
    """Run vkrun, and skip the test if the host says that the driver lacks something."""
    result = support.vkrun(*words, **options)
    if result.returncode == 77:
        pytest.skip(result.stderr.splitlines()[0])
    support.assert_fails(result, status, *says)
    return result


def report(*words, **options):
    """Return the JSON that vkrun prints after the program's own output."""
    first, *others = words
    return json.loads(under(first, "--json", *others, **options).stdout.splitlines()[-1])


def line(values):
    return " ".join(str(int(each)) for each in values) + "\n"


def case_paths(folder="cases"):
    return sorted(Path(folder).glob("*.vkrun.toml"))


def words_of(text, case):
    """Return the words in the file that a value of a case names."""
    value = parse_value("u32=@" + text.partition("@")[2], ValueContext(folder=case.folder))
    return value.array.tolist()


def expected_words(path):
    """Return what a case expects of its first output."""
    [case] = casefile.read_cases(path)
    return words_of(case.steps[0].expect[0], case)


def assert_replays(outputs, folder="cases"):
    """The folder has a case for each of these contents of Y, in this order, and they all pass."""
    assert [expected_words(x) for x in case_paths(folder)] == [list(x) for x in outputs]
    assert f"{len(outputs)} passed, 0 failed\n" in support.cli("test", folder).stdout
