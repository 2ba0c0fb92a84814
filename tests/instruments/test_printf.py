"""A kernel's printf."""

import re

import numpy as np
import pytest

import vkrun
from tests.kernel_files import write
from tests.support import cli, glsl_text

pytestmark = [pytest.mark.usefixtures("in_empty_folder", "on_each_device"), pytest.mark.slow]

PRINTS = glsl_text(r"""
    #extension GL_EXT_debug_printf : require
    layout(local_size_x = 4) in;
    layout(binding = 0) buffer Data { float x[]; };
    void main() {
        uint i = gl_GlobalInvocationID.x;
        debugPrintfEXT("item %u is %.2f, %d\n", i, x[i], -int(i));
        x[i] += 1;
    }
""")
PRINTED = [f"item {i} is {i:.2f}, {-i}" for i in range(12)]


def test_printf_goes_to_stderr_in_order():
    """Standard output keeps only the results, and a capture of the launch still replays."""
    write("k.comp", PRINTS)
    done = cli("k.comp", "--args", "12xf32=iota", "--grid", 3, env={"VKRUN_CAPTURE": "captured"})
    assert re.findall("item .*", done.stderr) == PRINTED
    assert done.stdout == "0:12xf32=1,2,3,4,5,6,7,8,9,10,11,12\n"
    cli("test", "captured", says=["1 passed, 0 failed"])


def test_printf_goes_to_sys_stdout_in_python(capsys):
    """Each call prints its own lines once."""
    kernel = vkrun.load(write("k.comp", PRINTS))
    for groups in 3, 1:
        kernel(np.arange(12, dtype=np.float32), grid=groups)
        assert re.findall("item .*", capsys.readouterr().out) == PRINTED[: 4 * groups]


def test_printf_takes_vectors_and_works_in_a_graph(device, capsys):
    body = """
        #extension GL_EXT_debug_printf : require
        layout(binding = 0) buffer Data { vec2 x; };
        void main() { debugPrintfEXT("%.1v2f 100%% %#x", x, 255u); x += 1; }
    """
    kernel, x = vkrun.loads(glsl_text(body), language="glsl", device=device), device.buffer(8)
    with device.record() as graph:
        kernel(x, grid=1)
    graph()
    graph()
    device.synchronize()
    assert capsys.readouterr().out == "0.0, 0.0 100% 0xff\n1.0, 1.0 100% 0xff\n"


def test_output_past_the_limit_is_a_failure(capsys):
    x = np.zeros(200_000, np.float32)
    with pytest.raises(vkrun.UnsupportedError, match=r"was cut after .* 4 MiB"):
        vkrun.load(write("k.comp", PRINTS))(x, threads=x.size)
    assert 100_000 < capsys.readouterr().out.count("\n") < x.size and (x == 1).all()


def test_every_specifier_takes_its_argument(capsys):
    source = glsl_text("""
        #extension GL_EXT_debug_printf : require
        void main() { debugPrintfEXT("%c %v2.1f %s %dl", 65, vec2(1, 2), 3, 4); }
    """)
    vkrun.load(write("k.comp", source))(grid=1)
    assert capsys.readouterr().out == "A 1.0, 2.0 3 4l\n"
