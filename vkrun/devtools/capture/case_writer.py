"""Saving the records of dispatches as case files that stand alone."""

import contextlib
import functools
import itertools
import json
import os
import re
from collections.abc import Iterator

from vkrun.base import files
from vkrun.base.errors import Error, IncompleteError, InputError
from vkrun.base.overlaps import OverlapGroup
from vkrun.cases import casefile
from vkrun.cases.case import ADDRESS_MARK, CASE_SUFFIX, Case, Step
from vkrun.compilers.options import Options
from vkrun.devtools.capture.blobs import BlobStore
from vkrun.devtools.capture.limit import capture_limit_mib
from vkrun.devtools.capture.record import DispatchRecord
from vkrun.instruments.settings import KernelMemory
from vkrun.runtime.arguments.memref import element_of
from vkrun.spirv.host_features import ROBUST_READS
from vkrun.spirv.interface import NO_SET, Scalar, Struct, scalar_bytes
from vkrun.spirv.module import Module
from vkrun.spirv.packing import unpack

DEFAULT_LIMIT_MIB = 1024
_UNFINISHED = b"# This launch never finished, so its expectations are only its inputs.\n"
_MIN_FILE_BYTES = 4096  # What even a small file takes on a disk.


class CaseWriter:
    """Writes dispatches into one folder, up to VKRUN_CAPTURE_LIMIT. Equal data is stored once."""

    def __init__(self, folder: str, default_limit_mib: int = DEFAULT_LIMIT_MIB) -> None:
        limit = capture_limit_mib() or str(default_limit_mib)
        self.blobs = BlobStore(folder)
        self._folder, self._limit = folder, limit
        self._room = float(limit) * (1 << 20)
        self._ending: str | None = None  # Why it has stopped, once it has.
        self._numbers = itertools.count(1)

    def next_path(self, kernel: str) -> str:
        """Return an unused path for a dispatch of a kernel. Processes may share a folder."""
        name = plain_name(kernel)
        paths = (
            os.path.join(self._folder, f"{os.getpid()}-{number:06}-{name}{CASE_SUFFIX}")
            for number in self._numbers
        )
        return next(path for path in paths if not os.path.exists(path))

    def save(self, path: str, record: DispatchRecord, *, may_write_parts: bool = False) -> None:
        """Write a record, or replace it once it has finished.

        With `may_write_parts`, the case allows its outputs to be partly unwritten. If saving fails,
        the file says so, and this and every later call raise `IncompleteError`.
        """
        if self._ending is None:
            try:
                return self._write(path, record, may_write_parts)
            except Error as error:
                self._ending = f"the capture has stopped early: {error}"
            with contextlib.suppress(OSError):
                os.unlink(path)
            with contextlib.suppress(Error):  # The disk may be full.
                files.write_atomically(path, casefile.format_incomplete(self._ending))
        raise IncompleteError(self._ending)

    def _write(self, path: str, record: DispatchRecord, may_write_parts: bool) -> None:
        case = case_of(record, self.blobs)
        if may_write_parts:
            outputs = (text.partition(":")[0] for text in case.steps[0].expect)
            case = case._replace(allow_unwritten=tuple(filter(str.isdecimal, outputs)))
        text, contents = casefile.format_case(case), self.blobs.take_unwritten()
        self._room -= sum(max(len(data), _MIN_FILE_BYTES) for data in contents.values())
        self._room -= 0 if os.path.exists(path) else max(len(text), _MIN_FILE_BYTES)
        contents[path] = text if record.after else _UNFINISHED + text
        if self._room < 0:
            raise InputError(f"it has reached its cap of {self._limit} MiB (VKRUN_CAPTURE_LIMIT)")
        files.write_all_atomically(contents)


def plain_name(kernel: str) -> str:
    """Return a kernel's name as a part of a file's."""
    return re.sub(r"[^A-Za-z0-9_]", "_", kernel)[:40]


def case_of(record: DispatchRecord, blobs: BlobStore) -> Case:
    """Return a case that replays a dispatch, and add its data to a store."""
    kernel, settings, samplers, before, after = record
    buffers, pointed = dict[str, str](), dict[str | None, str]()
    args, expect, addresses = list[str](), list[str](), list[str]()
    addressed = settings.address_space.buffers
    memories = [*settings.arguments, *addressed.values()]
    # A case must expect something, if only that nothing changes.
    are_outputs = [each.is_written for each in memories]
    are_outputs = are_outputs if any(are_outputs) else [True] * len(memories)

    def stored(data: memoryview, place: KernelMemory | OverlapGroup[object]) -> str:
        return f"@{blobs.add(data, storage=place.storage, start=place.start)}"

    def in_shared_buffer(index: int) -> str:
        region, offset = before.places[index]
        if (name := f"m{region}") not in buffers:
            data = before.regions[region]
            buffers[name] = f"{len(data)}xu8={stored(data, before.groups[region])}"
        return f"${name}[{offset}:{offset + memories[index].size}]"

    for index, memory in enumerate(settings.arguments):
        is_pointer = memory.binding and memory.binding.set == NO_SET
        if is_pointer and not memory.size:
            continue  # It stays the number that it was.
        kind, position = _type_prefix(memory), len(args) + len(pointed)
        is_alone = len(before.groups[before.places[index][0]].members) == 1
        text = kind + (
            stored(before.argument(index), memory) if is_alone else in_shared_buffer(index)
        )
        if memory.binding and is_pointer:
            pointed[memory.binding.name] = text
        else:
            args.append(text)
        if are_outputs[index]:
            expect.append(f"{position}:{kind}{stored((after or before).argument(index), memory)}")
    for index, address in enumerate(addressed, len(settings.arguments)):
        addresses.append(f"{address:#x}={in_shared_buffer(index)}")
        result = stored((after or before).argument(index), memories[index])
        expect.append(f"{in_shared_buffer(index)}:{result}")
    step = Step(
        blobs.add(_code_of(kernel.analysis.module), ".spv"),
        Options(
            entry=kernel.name,
            subgroup_size=kernel.subgroup_size,
            robust=ROBUST_READS in kernel.host_features,
            host_features=tuple(sorted(kernel.host_features - {ROBUST_READS})),
        ),
        args=tuple(args),
        grid=settings.grid,
        push=tuple(_push_texts(kernel.entry.push_constants, settings.push, pointed)),
        expect=tuple(expect),
        samplers=tuple(f"{s}.{b}:{','.join(modes)}" for (s, b), modes in samplers.items()),
        addresses=tuple(addresses),
    )
    # The launch may have been given untyped bytes, which need not fill whole elements.
    return Case("", (step,), buffers, reinterpret=True)


_code_of = functools.lru_cache(maxsize=64)(Module.to_bytes)


def _push_texts(
    layout: Struct | None, push: bytes, pointed: dict[str | None, str]
) -> Iterator[str]:
    """Yield each push constant by its position. `pointed` has the targets of pointers, by name."""
    members = zip(layout.keys, layout.members, strict=True) if layout else ()
    for number, (key, (_, offset, kind)) in enumerate(members):
        mark = ADDRESS_MARK if isinstance(kind, Scalar) and kind.pointee else ""
        yield f"{number}={pointed.get(key) or mark + json.dumps(unpack(kind, push, offset))}"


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
