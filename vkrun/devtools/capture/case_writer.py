"""VKRUN_CAPTURE: every launch of a process, saved as a case file that stands alone."""

import contextlib
import functools
import hashlib
import itertools
import json
import os
import re
import threading

from vkrun.base import files
from vkrun.base.errors import Error, IncompleteError, InputError, quoted
from vkrun.cases import casefile
from vkrun.cases.case import CASE_SUFFIX, Case, Step
from vkrun.compilers.options import Options
from vkrun.devtools.capture.snapshot import Snapshot, has_other_addresses
from vkrun.runtime.arguments.memref import element_of
from vkrun.runtime.device.engine import Engine
from vkrun.runtime.launch.interception import Launch, Link
from vkrun.spirv.interface import scalar_bytes
from vkrun.spirv.packing import unpack

DEFAULT_LIMIT_MIB = 1024
_UNFINISHED = b"# This launch never finished, so its expectations are only its inputs.\n"
_BLOBS = "blobs"
_LEAST_FILE_BYTES = 4096  # What even a small file takes on a disk.


def attach(engine: Engine, folder: str) -> None:
    capture = _capture_into(os.path.abspath(folder))
    engine.queue.intercept(functools.partial(capture.intercept, engine))


class _Capture:
    """Writes the launches of every device of this process into one folder."""

    def __init__(self, folder: str) -> None:
        limit = os.environ.get("VKRUN_CAPTURE_LIMIT") or str(DEFAULT_LIMIT_MIB)
        if not re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", limit):
            raise InputError(f"VKRUN_CAPTURE_LIMIT is {quoted(limit)}; it must be a number of MiB")
        files.make_directory(os.path.join(folder, _BLOBS))
        self._folder, self._limit = folder, limit
        self._room = float(limit) * (1 << 20)
        self._ending: str | None = None  # Why it has stopped, once it has.
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()

    def intercept(self, engine: Engine, launch: Launch, proceed: Link) -> bool:
        if 0 in launch.grid or not any(each.written for each in launch.program.parameters):
            return proceed(launch)
        engine.queue.check(launch)  # A bad pointer must be refused before it is read.
        with self._lock:
            before = Snapshot(engine, launch)
            path = self._next_path(launch.program.name)
            # It is saved before it runs too, since a launch that crashes is the one most wanted.
            self._save_or_end(path, launch, before, None)
            if has_run := proceed(launch):
                self._save_or_end(path, launch, before, Snapshot(engine, launch))
        return has_run

    def _save_or_end(
        self, path: str, launch: Launch, before: Snapshot, after: Snapshot | None
    ) -> None:
        """If the launch cannot be saved, fail it and every later one, and say so in the folder."""
        if self._ending is None:
            try:
                return self._save(path, launch, before, after)
            except Error as error:
                self._ending = f"the capture has stopped early: {error}"
            with contextlib.suppress(OSError):
                os.unlink(path)
            with contextlib.suppress(Error):  # The disk may be full.
                files.write_atomically(path, casefile.format_incomplete(self._ending))
        raise IncompleteError(self._ending)

    def _save(self, path: str, launch: Launch, before: Snapshot, after: Snapshot | None) -> None:
        if has_other_addresses(launch):
            reason = (
                f"{launch.program.title} may use addresses that a capture cannot replay: give each "
                "as a push constant, with a Buffer"
            )
            files.write_atomically(path, casefile.format_incomplete(reason))
            return
        contents: dict[files.Path, bytes | memoryview] = {}

        def blob(data: bytes | memoryview, suffix: str = ".bin") -> str:
            name = f"{_BLOBS}/{hashlib.sha256(data).hexdigest()[:32]}{suffix}"
            if not os.path.exists(os.path.join(self._folder, name)):
                contents[os.path.join(self._folder, name)] = data
            return name

        buffers, args, expect, pointed = {}, [], [], {}
        for index, parameter in enumerate(before.parameters):
            size, form = launch.spans[index].size, launch.spans[index].format
            kind = _type_text(
                element_of(form, "") or parameter.element, size, parameter.element is None
            )
            if shape := launch.spans[index].shape:
                kind = "x".join([*map(str, shape), element_of(form, "") or "u8"]) + "="
            region, offset = before.places[index]
            if len(before.groups[region].members) == 1:
                args.append(f"{kind}@{blob(before.argument(index))}")
            else:
                shared = memoryview(before.regions[region])
                buffers[f"m{region}"] = f"{len(shared)}xu8=@{blob(shared)}"
                args.append(f"{kind}$m{region}[{offset}:{offset + size}]")
            if parameter.is_pointer:
                pointed[parameter.name] = args.pop()
            if parameter.written:
                expect.append(f"{index}:{kind}@{blob((after or before).argument(index))}")
        program = launch.program
        layout = program.entry.push_constants
        members = layout.members if layout else ()
        push = [
            f"{i}={pointed.get(key) or json.dumps(unpack(m.type, launch.push, m.offset))}"
            for i, (key, m) in enumerate(zip(layout.keys if layout else (), members, strict=True))
        ]
        samplers = tuple(
            f"{s}.{b}:{x.filter},{x.address}" for (s, b), x in program.samplers.items()
        )
        kernel = blob(program.analysis.module.to_bytes(), ".spv")
        step = Step(
            kernel,
            Options(entry=program.name, subgroup_size=program.subgroup_size),
            args=tuple(args),
            grid=launch.grid,
            push=tuple(push),
            expect=tuple(expect),
            samplers=samplers,
        )
        # The launch may have been given untyped bytes, which need not fill whole elements.
        text = casefile.format_case(Case("", (step,), buffers, reinterpret=True))
        self._room -= sum(max(len(data), _LEAST_FILE_BYTES) for data in contents.values())
        self._room -= 0 if after else max(len(text), _LEAST_FILE_BYTES)
        contents[path] = text if after else _UNFINISHED + text
        if self._room < 0:
            raise InputError(f"it has reached its cap of {self._limit} MiB (VKRUN_CAPTURE_LIMIT)")
        files.write_all_atomically(contents)

    def _next_path(self, kernel: str) -> str:
        """Processes may share a folder, and a later one may get the same process id."""
        name = re.sub(r"[^A-Za-z0-9_]", "_", kernel)[:40]
        paths = (
            os.path.join(self._folder, f"{os.getpid()}-{number:06}-{name}{CASE_SUFFIX}")
            for number in self._numbers
        )
        return next(path for path in paths if not os.path.exists(path))


_capture_into = functools.cache(_Capture)


def _type_text(element: str | None, size: int, is_struct: bool) -> str:
    """What stands in front of a raw file. A struct block is typed by the kernel instead."""
    if is_struct or element is None:
        return ""
    width = scalar_bytes(element)
    return f"{size}xu8=" if size % width or element == "bool" else f"{size // width}x{element}="
