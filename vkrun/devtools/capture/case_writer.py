"""Saving the records of dispatches as case files that stand alone."""

import contextlib
import hashlib
import itertools
import json
import os
import re
from collections.abc import Callable

from vkrun.base import files
from vkrun.base.errors import Error, IncompleteError, InputError, quoted
from vkrun.cases import casefile
from vkrun.cases.case import CASE_SUFFIX, Case, Step
from vkrun.compilers.options import Options
from vkrun.devtools.capture.record import DispatchRecord
from vkrun.instruments.settings import KernelMemory, may_leave_arguments
from vkrun.runtime.arguments.memref import element_of
from vkrun.spirv.interface import NO_SET, scalar_bytes
from vkrun.spirv.packing import unpack

DEFAULT_LIMIT_MIB = 1024
_UNFINISHED = b"# This launch never finished, so its expectations are only its inputs.\n"
_BLOBS = "blobs"
_MIN_FILE_BYTES = 4096  # What even a small file takes on a disk.


class CaseWriter:
    """Writes dispatches into one folder, up to VKRUN_CAPTURE_LIMIT. Equal data is stored once."""

    def __init__(self, folder: str) -> None:
        limit = os.environ.get("VKRUN_CAPTURE_LIMIT") or str(DEFAULT_LIMIT_MIB)
        if not re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", limit):
            raise InputError(f"VKRUN_CAPTURE_LIMIT is {quoted(limit)}; it must be a number of MiB")
        files.make_directory(os.path.join(folder, _BLOBS))
        self._folder, self._limit = folder, limit
        self._room = float(limit) * (1 << 20)
        self._ending: str | None = None  # Why it has stopped, once it has.
        self._numbers = itertools.count(1)

    def next_path(self, kernel: str) -> str:
        """Return an unused path for a dispatch of a kernel. Processes may share a folder."""
        name = re.sub(r"[^A-Za-z0-9_]", "_", kernel)[:40]
        paths = (
            os.path.join(self._folder, f"{os.getpid()}-{number:06}-{name}{CASE_SUFFIX}")
            for number in self._numbers
        )
        return next(path for path in paths if not os.path.exists(path))

    def save(self, path: str, record: DispatchRecord) -> None:
        """Write a record, or replace it once it has finished.

        If that fails, the file says so, and this and every later call raise `IncompleteError`.
        """
        if self._ending is None:
            try:
                return self._write(path, record)
            except Error as error:
                self._ending = f"the capture has stopped early: {error}"
            with contextlib.suppress(OSError):
                os.unlink(path)
            with contextlib.suppress(Error):  # The disk may be full.
                files.write_atomically(path, casefile.format_incomplete(self._ending))
        raise IncompleteError(self._ending)

    def _write(self, path: str, record: DispatchRecord) -> None:
        if may_leave_arguments(record.kernel, record.settings):
            reason = (
                f"{record.kernel.title} may use addresses that a capture cannot replay: give each "
                "as a push constant, with a Buffer"
            )
            files.write_atomically(path, casefile.format_incomplete(reason))
            return
        contents: dict[files.Path, bytes | memoryview] = {}

        def store(data: bytes | memoryview, suffix: str) -> str:
            name = f"{_BLOBS}/{hashlib.sha256(data).hexdigest()[:32]}{suffix}"
            if not os.path.exists(os.path.join(self._folder, name)):
                contents[os.path.join(self._folder, name)] = data
            return name

        text = casefile.format_case(case_of(record, store))
        self._room -= sum(max(len(data), _MIN_FILE_BYTES) for data in contents.values())
        self._room -= 0 if os.path.exists(path) else max(len(text), _MIN_FILE_BYTES)
        contents[path] = text if record.after else _UNFINISHED + text
        if self._room < 0:
            raise InputError(f"it has reached its cap of {self._limit} MiB (VKRUN_CAPTURE_LIMIT)")
        files.write_all_atomically(contents)


def case_of(record: DispatchRecord, store: Callable[[bytes | memoryview, str], str]) -> Case:
    """Return a case that replays a dispatch. `store(data, suffix)` gives a file's name for data."""
    kernel, settings, samplers, before, after = record
    buffers, args, expect, pointed = {}, [], [], {}
    for index, memory in enumerate(settings.arguments):
        kind, (region, offset) = _type_prefix(memory), before.places[index]
        if len(before.groups[region].members) == 1:
            args.append(f"{kind}@{store(before.argument(index), '.bin')}")
        else:
            shared = before.regions[region]
            buffers[f"m{region}"] = f"{len(shared)}xu8=@{store(shared, '.bin')}"
            args.append(f"{kind}$m{region}[{offset}:{offset + memory.size}]")
        if memory.binding and memory.binding.set == NO_SET:
            pointed[memory.binding.name] = args.pop()
        if memory.is_written:
            expect.append(f"{index}:{kind}@{store((after or before).argument(index), '.bin')}")
    layout = kernel.entry.push_constants
    members = zip(layout.keys, layout.members, strict=True) if layout else ()
    step = Step(
        store(kernel.analysis.module.to_bytes(), ".spv"),
        Options(entry=kernel.name, subgroup_size=kernel.subgroup_size),
        args=tuple(args),
        grid=settings.grid,
        push=tuple(
            f"{n}={pointed.get(key) or json.dumps(unpack(each.type, settings.push, each.offset))}"
            for n, (key, each) in enumerate(members)
        ),
        expect=tuple(expect),
        samplers=tuple(f"{s}.{b}:{','.join(modes)}" for (s, b), modes in samplers.items()),
    )
    # The launch may have been given untyped bytes, which need not fill whole elements.
    return Case("", (step,), buffers, reinterpret=True)


def _type_prefix(memory: KernelMemory) -> str:
    """Return the type to put in front of a raw file. The kernel types a struct block."""
    given, declared = element_of(memory.format, ""), memory.binding and memory.binding.element
    if memory.shape:
        return "x".join([*map(str, memory.shape), given or "u8"]) + "="
    if not declared:
        return ""
    element = given or declared
    count, remainder = divmod(memory.size, scalar_bytes(element))
    return f"{memory.size}xu8=" if remainder or element == "bool" else f"{count}x{element}="
