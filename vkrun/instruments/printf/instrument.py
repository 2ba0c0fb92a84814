"""The printf instrument, and the decoding of its log into text and failed assertions."""

import os
import struct
import weakref
from collections.abc import Iterator
from typing import Any

from vkrun.base import integers
from vkrun.base.errors import IncompleteError, printable
from vkrun.instruments.findings import Finding
from vkrun.instruments.printf.formats import format_message
from vkrun.instruments.printf.rewrite import (
    COUNT_WORD,
    FAILED_WORD,
    FIRST_RECORD_WORD,
    PrintSite,
    with_logged_messages,
)
from vkrun.instruments.protocol import NOTHING_TO_REPORT, LogLayout, Report
from vkrun.instruments.settings import DispatchSettings
from vkrun.spirv.kernel import KernelModule
from vkrun.spirv.messages import FAIL, PRINT_LINE
from vkrun.spirv.module import Module

_TEXT_LOG_BYTES, _ASSERTION_LOG_BYTES = 4 << 20, 16 << 10
_CODES = {"f32": "f", "f64": "d", "i32": "i", "i64": "q", "u32": "I", "u64": "Q"}
_Values = list[tuple[int, tuple[Any, ...]]]  # The size of each argument's scalars, and those.
_Invocation = tuple[int, int, int]


class Printf:
    """The `Instrument` for kernels that print or assert."""

    def __init__(self) -> None:
        self._rewrites = weakref.WeakKeyDictionary[KernelModule, tuple[Module, LogLayout]]()

    def instrument(
        self, kernel: KernelModule, settings: DispatchSettings
    ) -> tuple[Module, LogLayout] | None:
        if kernel.has_messages and kernel not in self._rewrites:
            nbytes = _TEXT_LOG_BYTES if kernel.prints_text else _ASSERTION_LOG_BYTES
            module, sites = with_logged_messages(kernel, nbytes // 4)
            self._rewrites[kernel] = module, _PrintfLayout(kernel, sites, nbytes)
        return self._rewrites.get(kernel)


PRINTF = Printf()  # It has no options, so one serves every device.


class _PrintfLayout:
    """The `LogLayout` of one kernel's messages."""

    runs, passes, is_shared = 1, 1, False

    def __init__(self, kernel: KernelModule, sites: list[PrintSite], nbytes: int) -> None:
        self.nbytes, self._sites = nbytes, sites
        self._title, self._origin = kernel.title, kernel.origin

    def prepare(self, words: memoryview, run: int) -> None:
        if words[COUNT_WORD]:
            used = words[: FIRST_RECORD_WORD + words[COUNT_WORD]].cast("B")
            used[:] = bytes(len(used))

    def decode(self, words: memoryview) -> Report:
        """Return the text in the order of the invocations, and a finding for each assertion."""
        if not words[COUNT_WORD]:
            return NOTHING_TO_REPORT
        end = FIRST_RECORD_WORD + words[COUNT_WORD]
        records = sorted(self._records(words[:end].tobytes()), key=lambda each: each[0][::-1])
        texts, failures, stopped = [], dict[tuple[int, int], list[_Invocation]](), None
        for invocation, site, values in records:
            if invocation == stopped:
                continue  # It could not be stopped at its failed assertion, but it says no more.
            if self._sites[site - 1].instruction == FAIL:
                shift = (
                    integers.wrap(values[0][1][0], 32) if values else 0
                )  # Of a shared kernel's line.
                failures.setdefault((shift, site), []).append(stopped := invocation)
            else:
                texts.append(_text_of(self._sites[site - 1], values))
        output, is_cut = "".join(texts), end > len(words)
        if 0 < (failed := words[FAILED_WORD]) <= len(self._sites):
            places = sorted((failures or {(0, failed): []}).items(), key=lambda each: each[0][0])
            findings = [self._finding(*place, who, is_cut) for place, who in places]
            return Report(findings, output=output)
        if not is_cut:
            return Report(output=output)
        error = IncompleteError(
            f"the output of {self._title} was cut after {len(texts):,} lines: the limit for a "
            f"launch is {_TEXT_LOG_BYTES >> 20} MiB of arguments, so print from fewer invocations"
        )
        return Report(output=output, error=error)

    def _finding(
        self, shift: int, number: int, invocations: list[_Invocation], is_cut: bool
    ) -> Finding:
        site, origin = self._sites[number - 1], self._origin
        site = site._replace(line=site.line and site.line + shift)
        file = origin if origin is None or isinstance(origin, str) else os.fspath(origin)
        where = f"{printable(file)}:{site.line}" if file else f"{self._title}, line {site.line}"
        who = f" in invocation {invocations[0]}" if invocations else ""
        if others := invocations[1:]:
            who += f" and {'at least ' * is_cut}{len(others):,} more"
        message = f"{where}: assertion failed{who}: {printable(site.format)}"
        return Finding("assertion", message, {"invocations": invocations[:1]}, file, site.line)

    def _records(self, data: bytes) -> Iterator[tuple[_Invocation, int, _Values]]:
        """Yield the invocation, the number of the site, and the arguments of each record."""
        offset = 4 * FIRST_RECORD_WORD
        while offset + 16 <= len(data):
            number, x, y, z = struct.unpack_from("4I", data, offset)
            if not 0 < number <= len(self._sites):
                return
            site, offset, values = self._sites[number - 1], offset + 16, []
            for scalar, count in site.arguments:
                lanes = struct.unpack_from(f"={count}{_CODES[scalar.name]}", data, offset)
                values.append((scalar.size, lanes))
                offset += count * scalar.size
            yield (x, y, z), number, values


def _text_of(site: PrintSite, values: _Values) -> str:
    ends_line = site.instruction == PRINT_LINE
    text = format_message(site.format, values, is_glsl=ends_line)
    return text.removesuffix("\n") + "\n" if ends_line else text
