"""Our parsers as functions of bytes. Each returns whether it accepts them, and must not raise."""

import functools
import mmap
import random
import struct
import tempfile
from collections.abc import Callable

import numpy as np

import vkrun
from tests import support
from vkrun.cases import casefile
from vkrun.devtools.applications.capture import ApplicationCapture
from vkrun.devtools.applications.census import Census
from vkrun.devtools.applications.timings import ApplicationTimes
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


class _FakeLayer:
    """A `LayerChannel` whose device has finished all that it is given, with junk for results."""

    def __init__(self) -> None:
        self._blocks: list[mmap.mmap] = []

    def request(self, kind: int, *operands: int, files: tuple[int, ...] = ()) -> None:
        self._blocks += [mmap.mmap(each, 0) for each in files]

    def receive_words(self, count: int) -> tuple[int, ...]:
        return (len(self._blocks) + 1,) * count

    def read_host_memory(self, address: int, destination: memoryview) -> None:
        pass

    def answer(self, words: object = ()) -> None:
        for block in self._blocks:
            block[:4096] = b"\1" * 4096


def _sessions(folder: str) -> list:
    census = Census()
    capture = ApplicationCapture(folder, census, 1 << 20, seeks_barriers=True)
    return [each.new_session(_FakeLayer(), 1) for each in (capture, ApplicationTimes(census, None))]


@accepts
def layer_stream(data: bytes) -> None:
    with tempfile.TemporaryDirectory() as folder:
        _sessions(folder)[0].receive(data)


_NUMBERS = 0, 1, 1, 1, 2, 2, 3, 7, 9, 19, 64, 0x800, 2**32 - 1, 2**63, 2**64 - 1


@accepts
def layer_calls(data: bytes) -> int:
    """Change a right program's calls as the bytes say. Return how many dispatches are captured."""
    code = support.glsl("layout(binding = 0) buffer X { uint x; }; void main() { x++; }")
    calls = [
        ("module", [1], code),
        ("kernel", [19, 1, 1, 0], b"main"),
        ("buffer", [1, 64, 1], b""),
        ("bind_buffer", [1, 1, 0], b""),
        ("set_layout", [1], b""),
        ("set_layout_binding", [1, 0, 7, 1, 0], b""),
        ("descriptor_set", [1, 1, 1], b""),
        ("write_descriptors", [1, 0, 0, 7], struct.pack("=3Q", 1, 0, 64)),
        ("begin_commands", [1, 4], b""),
        ("bind_kernel", [1, 19, 1], b""),
        ("bind_sets", [1, 0], struct.pack("=Q", 1)),
        ("lend_queries", [], b""),
        ("timed_dispatch", [1, 1, 0], b""),
        ("dispatch", [1, 1, 1, 1, 0], b""),
        ("end_commands", [1], b""),
        ("submit_commands", [1, 1, 1], b""),
        ("submit", [1, 1], b""),
        ("close", [], b""),
    ]
    with tempfile.TemporaryDirectory() as folder:
        sessions = _sessions(folder)
        routes = sorted((sessions[0].router.routes | sessions[1].router.routes).items())
        for kind, place, which, seed in zip(*[iter(data)] * 4, strict=False):
            place, choose = place % len(calls), random.Random(which * 256 + seed).choice
            if kind % 4 == 0 and (words := calls[place][1]):
                words[which % len(words)] = choose(_NUMBERS)
            elif kind % 4 == 1:
                calls.insert(which % len(calls), calls[place])
            else:
                name, (_, count, _) = routes[which % len(routes)]
                array = struct.pack("=3Q", *(choose(_NUMBERS) for _ in range(3)))
                words = [choose(_NUMBERS) for _ in range(count)]
                calls.insert(place, (name, words, array[: choose([0, 5, 24, 24])]))
        for session in reversed(sessions):
            session.census.saved = 0
            for name, words, array in calls:
                if name in session.router.routes:
                    session.router.deliver((name, words, array))
            session.finish(None)
        return sessions[0].census.saved
