"""A kernel's printf: the log that it writes to, and the text that comes of that."""

import ctypes
import os
import re
import struct
import sys
import weakref
from collections.abc import Iterator, Sequence

from vkrun.backends import host
from vkrun.backends.protocol import Backend
from vkrun.backends.target import Triple
from vkrun.base.errors import CheckError, IncompleteError, printable
from vkrun.base.integers import wrap
from vkrun.instruments.findings import Finding, report
from vkrun.instruments.printf.rewrite import (
    COUNT_WORD,
    FAILED_WORD,
    FIRST_RECORD_WORD,
    PrintSite,
    with_printing,
)
from vkrun.runtime.arguments.memref import Span
from vkrun.runtime.launch.interception import Launch
from vkrun.runtime.launch.program import Program
from vkrun.spirv.messages import FAIL, PRINT_LINE

LOG_BYTES, _ASSERTION_LOG_BYTES = 4 << 20, 16 << 10
# A vector's length may stand before or after the precision.
_IN_C = (
    r"%%|%(?:v[234])?([-+ #0]*(?:\*|\d{0,3})(?:\.(?:\*|\d{0,3}))?)(?:v[234])?"
    r"(hh?|ll?|[zjt])?([a-zA-Z])"
)
_IN_GLSL = _IN_C + r"(?:(?<=[ux])l)?"  # There a long may also be "%ul".
_NARROWED = {"hh": 8, "h": 16}
_CODES = {"f32": "f", "f64": "d", "i32": "i", "i64": "q", "u32": "I", "u64": "Q"}
_instrumented: "weakref.WeakKeyDictionary[Program, tuple[Program, list[PrintSite]]]"
_instrumented = weakref.WeakKeyDictionary()


def printing_twin(program: Program) -> Program | None:
    """The program that runs in the place of this one, if one has been made."""
    return _instrumented[program][0] if program in _instrumented else None


def instrumented(program: Program) -> tuple[Program, list[PrintSite]]:
    """Return the program that writes a log in the place of this one, and the log's sites."""
    if program not in _instrumented:
        module, sites = with_printing(program.analysis, program.entry, _log_bytes(program) // 4)
        _instrumented[program] = program.derived(module), sites
    return _instrumented[program]


def _log_bytes(program: Program) -> int:
    return _ASSERTION_LOG_BYTES if program.only_asserts else LOG_BYTES


class PrintLog:
    """The log of one program. Its maker holds the device's lock, and its owner frees `storage`."""

    def __init__(self, backend: Backend | None, program: Program) -> None:
        """With no backend, as on Kompute, the log is in host memory."""
        self._program, self._title, self._origin = program, program.title, program.origin
        self._size = _log_bytes(program)
        self.twin, self._sites = instrumented(program)
        self.storage = backend.allocate(self._size, host_visible=True) if backend else None
        memory = (
            self.storage.pointer if self.storage else host.ffi.new("uint32_t[]", self._size // 4)
        )
        self.span = Span(self.storage, 0 if self.storage else host.address_of(memory), self._size)
        self._bytes = host.ffi.buffer(memory, self._size)
        self._bytes[:] = bytes(self._size)

    def added_to(self, launch: Launch) -> Launch:
        spans = self._program.with_log(launch.spans, self.span)
        return launch._replace(program=self.twin, spans=spans)

    def empty(self) -> bytes:
        """This gives what it held."""
        [count] = struct.unpack_from("I", self._bytes, 4 * COUNT_WORD)
        end = min(4 * (FIRST_RECORD_WORD + count), self._size)
        data: bytes = self._bytes[:end]
        self._bytes[:end] = bytes(end)
        return data

    def show(self, prints: bool = True) -> None:
        """Print what the launch has written, which must have ended, and empty the log.

        This raises if an assertion has failed, or if lines that it should print were lost.
        """
        data = self.empty()
        [count], [failed] = (
            struct.unpack_from("I", data, 4 * word) for word in (COUNT_WORD, FAILED_WORD)
        )
        is_cut = 4 * (FIRST_RECORD_WORD + count) > self._size
        texts, failures, stopped = [], dict[int, list[Triple]](), None
        for invocation, number, text in sorted(self._records(data), key=lambda x: x[0][::-1]):
            if invocation == stopped:
                continue  # It could not be stopped at its failed assertion, but it says no more.
            if self._sites[number - 1].instruction == FAIL:
                failures.setdefault(number, []).append(stopped := invocation)
            else:
                texts.append(text)
        if prints and texts and sys.stdout is not None:
            if os.name == "posix":
                ctypes.CDLL(None).fflush(None)  # What a host program has printed comes first.
            sys.stdout.write("".join(texts))
            sys.stdout.flush()
        if 0 < failed <= len(self._sites):
            findings = [self._finding(*each, is_cut) for each in (failures or {failed: []}).items()]
            raise CheckError(report(findings), findings)
        if is_cut and prints:
            raise IncompleteError(
                f"the output of {self._title} was cut after {len(texts):,} lines: the limit for a "
                f"launch is {LOG_BYTES >> 20} MiB of arguments, so print from fewer invocations"
            )

    def _finding(self, number: int, invocations: list[Triple], is_cut: bool) -> Finding:
        site, origin = self._sites[number - 1], self._origin
        file = origin if origin is None or isinstance(origin, str) else os.fspath(origin)
        where = f"{printable(file)}:{site.line}" if file else f"{self._title}, line {site.line}"
        who = f" in invocation {invocations[0]}" if invocations else ""
        who += (
            f" and {'at least ' * is_cut}{len(invocations) - 1:,} more" if invocations[1:] else ""
        )
        message = f"{where}: assertion failed{who}: {printable(site.format)}"
        return Finding("assertion", message, {"invocations": invocations[:1]}, file, site.line)

    def _records(self, data: bytes) -> Iterator[tuple[Triple, int, str]]:
        """The invocation, the number of the site, and the text."""
        offset = 4 * FIRST_RECORD_WORD
        while offset + 16 <= len(data):
            number, x, y, z = struct.unpack_from("4I", data, offset)
            if not 0 < number <= len(self._sites):
                return
            site, offset, values = self._sites[number - 1], offset + 16, []
            for scalar, lanes in site.arguments:
                values.append(
                    (
                        scalar.size,
                        struct.unpack_from(f"={lanes}{_CODES[scalar.name]}", data, offset),
                    )
                )
                offset += lanes * scalar.size
            ends_line = site.instruction == PRINT_LINE
            text = _formatted(_IN_GLSL if ends_line else _IN_C, site.format, values)
            yield (x, y, z), number, text.removesuffix("\n") + "\n" if ends_line else text


def _formatted(specifier: str, text: str, values: Sequence[tuple[int, Sequence[float]]]) -> str:
    remaining = iter(values)

    def replaced(found: re.Match[str]) -> str:
        if found[0] == "%%":
            return "%"
        flags = re.sub(r"\*", starred, found[1]).partition(".-")[0]
        size, lanes = next(remaining, (0, ()))
        bits = _NARROWED.get(found[2], 8 * size)
        return ", ".join(_number(flags, found[3], lane, bits) for lane in lanes) or found[0]

    def starred(star: re.Match[str]) -> str:
        """A width or a precision that is an argument."""
        [number, *_] = next(remaining, (0, [0]))[1]
        return str(max(-999, min(wrap(number, 32), 999))) if isinstance(number, int) else ""

    return re.sub(specifier, replaced, text)


def _number(flags: str, kind: str, value: float, bits: int) -> str:
    """A value of the wrong kind is shown as what it is, where C would misread its bits."""
    if kind in "aA":
        return float(value).hex()
    if kind in "eEfFgG" or isinstance(value, float):
        return f"%{flags}{kind if kind in 'eEfFgG' else 'g'}" % value
    unsigned = int(value) % (1 << bits)
    if kind == "c":
        return f"%{flags}c" % (unsigned % 256)
    if kind not in "uoxXp":
        return f"%{flags}d" % wrap(unsigned, bits)
    if "#" in flags and (kind == "o" or not unsigned):  # Python's prefixes are not C's here.
        plain = flags.replace("#", "").partition(".")[0]
        return f"%{plain}.{len(f'{unsigned:o}') + bool(unsigned)}o" % unsigned
    return f"%{flags}{'#x' if kind == 'p' else kind.replace('u', 'd')}" % unsigned
