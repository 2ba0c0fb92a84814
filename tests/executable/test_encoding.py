"""Storing an `Executable`, and reading it back."""

import io
import zipfile

import pytest

from vkrun.executable import encoding, sizes
from vkrun.executable.function import (
    Argument,
    Executable,
    Global,
    GlobalPart,
    Resource,
    Result,
    Signature,
)
from vkrun.executable.steps import Allocate, Dispatch, If, Loop, PushConstant, Require

ROWS, STEP = sizes.dimension(0, 0), sizes.variable("i0")
LAUNCH = Dispatch(0, (0, 2, 3), (ROWS, 1, 1), (PushConstant("i32", STEP * ROWS),))
EXECUTABLE = Executable(
    "f",
    Signature(
        (Argument("x", "f32", (None, 4), True), Argument("y", "f32", (None,), True)),
        (Result(1, None, (ROWS,)),),
    ),
    modules=(b"\x03\x02#\x07",),
    steps=(
        Require("cmpi.sle", ROWS, 99, "{0} rows"),
        Allocate(2, ROWS * 16),
        Loop(STEP, 0, ROWS, 2, (If(STEP, (LAUNCH,)),)),
    ),
    globals=(
        Global((GlobalPart(3, 8), GlobalPart(4, 8)), Resource("w")),
        Global((GlobalPart(5, 2),), b"ab", True),
    ),
)


def test_an_executable_comes_back_equal():
    assert encoding.decode(encoding.encode(EXECUTABLE)) == EXECUTABLE


def test_another_version_is_refused_by_its_number():
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("version", "99")
    with pytest.raises(ValueError, match="has format 99"):
        encoding.decode(data.getvalue())
