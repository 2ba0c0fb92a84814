"""A required size of subgroups."""

import re

import numpy as np
import pytest

import vkrun
from tests.kernel_files import write
from tests.support import cli, glsl_text

pytestmark = pytest.mark.usefixtures("in_empty_folder", "on_each_device")


def test_subgroup_size_is_required_or_refused():
    """The device's own size gives full subgroups; another is status 3 with the size that it has."""
    write(
        "k.comp",
        glsl_text("""
        #extension GL_KHR_shader_subgroup_arithmetic : require
        layout(local_size_x = 128) in;
        layout(binding = 0) buffer Out { uint lanes[]; };
        void main() { lanes[gl_GlobalInvocationID.x] = subgroupAdd(1u); }
    """),
    )
    lanes = np.zeros(128, np.uint32)
    vkrun.load("k.comp")(lanes, grid=1)
    size = int(lanes[0])
    launch = "k.comp", "--args", "128xu32", "--grid", 1
    cli(*launch, "--subgroup-size", size, "--expect", f"lanes:{size}")
    refusal = cli(*launch, "--subgroup-size", 2, status=3)
    assert re.search(rf"\b{size}\b", refusal.stderr)
    write(
        "k.vkrun.toml",
        """
        version = 1
        kernel = "k.comp"
        subgroup_size = 2
        args = ["128xu32"]
        grid = 1
        expect = ["lanes:2"]
    """,
    )
    cli("test", "k.vkrun.toml", status=3, says=["skipped"])
