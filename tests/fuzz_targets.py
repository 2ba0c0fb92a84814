"""Our parsers as functions of bytes. Each returns whether it accepts them, and must not raise."""

import functools
import tempfile
from collections.abc import Callable

import numpy as np

import vkrun
from vkrun.cases import casefile
from vkrun.executable.model_file import ModelFile
from vkrun.instruments.loop_limit import sentinel
from vkrun.runtime.launch.program import Program
from vkrun.spirv.interface import Array, Member, Scalar, Struct
from vkrun.spirv.passes import normalization
from vkrun.values import formatter, npy, parser, tables

_PAIR = Struct("P", (Member("n", 0, Scalar("i8", 1)), Member("v", 4, Scalar("f16", 2))), 6)
_BLOCK = Struct(
    "B", (Member("k", 0, Scalar("u32", 4)), Member("p", 8, Array(_PAIR, None, 8, 0))), 8
)
_CONTEXTS = [
    parser.ValueContext("f32", (None,)),
    parser.ValueContext("i8", (2, 2)),
    parser.ValueContext("u64", None),
    parser.ValueContext(None, None, _BLOCK),
]


def accepts(parse: Callable[[bytes], object]) -> Callable[[bytes], bool]:
    @functools.wraps(parse)
    def attempt(data: bytes) -> bool:
        try:
            parse(data)
        except vkrun.Error:
            return False
        return True

    return attempt


@accepts
def spirv(data: bytes) -> None:
    for entry in vkrun.reflect(data).entry_points:
        program = Program(data, entry.name)
        sentinel.with_sentinel(program, 1)
        program.bounds.hold((2, 1, 1), [64] * len(program.parameters))
        changes = (normalization.Adjustment(0, 1, -1, aliased=True),) * len(entry.bindings)
        normalization.normalize(program.analysis, program.entry, changes)


@accepts
def value(data: bytes) -> None:
    text = data.decode(errors="replace").replace("@", "")  # It must read no file.
    context = _CONTEXTS[len(data) % len(_CONTEXTS)]._replace(max_bytes=1 << 16)
    formatter.format_value(parser.parse_value(text, context))


@accepts
def table(data: bytes) -> None:
    dtype = np.dtype(["f4", "i2"][len(data) % 2])
    tables.read_table(data.decode(errors="replace"), dtype, tabs=len(data) % 3 == 0)


@accepts
def array_file(data: bytes) -> None:
    npy.read_npy(data)


@accepts
def case(data: bytes) -> None:
    casefile.parse_cases(data.decode(errors="replace"), "fuzz", "")


@accepts
def model(data: bytes) -> None:
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(data)
        with ModelFile(file.name) as opened:
            for variant in opened.variants:
                opened.executable_of(variant)
            opened.check_weights()
