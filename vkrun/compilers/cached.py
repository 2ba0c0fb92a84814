"""Compiling MLIR, unless the cache on disk has the result. Only a miss needs MLIR and xDSL."""

import contextlib
import functools
import io
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar, cast

from vkrun.base import cache, files
from vkrun.base.collector import collector_paused
from vkrun.base.errors import InputError, UnsupportedError
from vkrun.compilers import weights
from vkrun.compilers.cache_entries import Entry, Finder
from vkrun.compilers.mlir import foreign_dialects, tools
from vkrun.compilers.mlir.strategies import registry
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.compilers.options import DEFAULT_OPTIONS, Options
from vkrun.executable import encoding
from vkrun.executable.function import Executable
from vkrun.executable.programs import Compiled, HostProgram, ReferenceProgram
from vkrun.executable.steps import Fail

if TYPE_CHECKING:
    from vkrun.compilers.mlir.source import Source

_MAIN_ON_TENSORS = re.compile(r"^ *func\.func @main\(%\w+: tensor<", re.MULTILINE)
_Answer = TypeVar("_Answer", bool, list[str])
_Result = TypeVar("_Result", bound=encoding.Storable)


def read(path: files.Path) -> tuple[str, weights.Weights]:
    """Return a file's text and its weights. Bytecode becomes what mlir-opt prints for it."""
    if files.suffix_of(path) == ".onnx":
        from vkrun.compilers.importers import onnx_files

        return weights.split(path, io.BytesIO(onnx_files.text_of(path)))
    file = weights.open_file(path)
    if file.read(len(weights.BYTECODE)) == weights.BYTECODE:
        with file:
            data = weights.BYTECODE + file.read()
        entry = Entry(cache.digest(data))
        if (text := entry.fetch()) is None:
            text = tools.Tools(path, None, allows_other_dialects=True).text_of(data)
            entry.store(text)
        file = io.BytesIO(text)
    return weights.split(path, file)


def compile_file(
    path: files.Path, text: str, target: CompileTarget, options: Options = DEFAULT_OPTIONS
) -> Compiled:
    """Return what the text of a file compiles to for a target."""

    def compile_(source: "Source") -> Compiled:
        from vkrun.compilers.mlir.compiler import compile_source

        return compile_source(source, target, options)

    outside = registry.cache_key()
    return _cached(path, text, options, compile_, target, outside, follows_schedule=True)


def compile_reference(path: files.Path, options: Options) -> ReferenceProgram:
    """Return a program for the CPU. It leaves a transform schedule out, to judge that too."""
    from vkrun.compilers.reference import linker

    def compile_(source: "Source") -> ReferenceProgram:
        from vkrun.compilers.reference import compiler

        return compiler.compile_reference(source, options, blobs)

    text, blobs = read(path)
    more = linker.c_compiler, functools.partial(tools.companion, "mlir-runner")
    inputs = linker.processor(), blobs.digest()
    return _cached(path, text, options, compile_, *inputs, more_tools=more)


def is_host_program(path: files.Path) -> bool:
    """Return whether a file has a `@main` that makes its own launches."""

    def find_main(source: "Source") -> bool:
        from vkrun.compilers.mlir.analysis import signature

        return signature.host_main(source.module) is not None

    text, _ = read(path)
    if _MAIN_ON_TENSORS.search(text) and len(re.findall(r"@main\b", text)) == 1:
        return False  # That is how a model starts, and parsing one takes long.
    return ("@main" in text or '"main"' in text) and _ask(path, text, "main", find_main)


def entry_points(path: files.Path, text: str) -> list[str]:
    """Return the names of a file's public functions, or if it has none, those of its kernels."""

    def find_names(source: "Source") -> list[str]:
        from vkrun.compilers.mlir.analysis import signature

        return signature.public_names(source.module)

    return _ask(path, text, "entry points", find_names)


def has_schedule(path: files.Path) -> bool:
    """Return whether a file has a schedule in the transform dialect."""
    text, _ = read(path)
    return "__transform_main" in text and _ask(path, text, "schedule", lambda x: x.has_schedule)


def text_after(path: files.Path, pipeline: str | None) -> str:
    """Return a file's IR after a pipeline, in the form that a user would read."""
    text, blobs = read(path)
    source = _source(path, text, DEFAULT_OPTIONS)
    after = source.tools.users_passes("", source.as_written, pipeline or "", is_generic=False)
    return blobs.appended_to(after)


def _source(
    path: files.Path,
    text: str,
    options: Options,
    follows_schedule: bool = False,
    cleanup: contextlib.ExitStack | None = None,
) -> "Source":
    """Parse a file. With `cleanup`, MLIR's programs start ahead of their stages."""
    own = tools.Tools(path, options.dump_ir, foreign_dialects.are_in(text))
    if cleanup:
        cleanup.callback(own.close)
        own.start_parsers(text)
    try:
        from vkrun.compilers.mlir.source import Source
    except ModuleNotFoundError as error:
        needed = "pip install 'xdsl>=0.75,<0.76'"
        raise UnsupportedError(f"compiling MLIR needs the package {error.name}: {needed}") from None
    if cleanup:  # Any sooner, they would have taken the cores from that import.
        own.start_later_stages(text)
    return Source(path, text, own, options.pipeline, follows_schedule)


def _ask(
    path: files.Path, text: str, name: str, question: Callable[["Source"], _Answer]
) -> _Answer:
    """Return the answer to a question about a file, which is parsed only if none is cached."""
    entry = Entry(text, name)
    if (answer := entry.fetch()) is None:
        with _compiling(path):
            answer = json.dumps(question(_source(path, text, DEFAULT_OPTIONS))).encode()
        entry.store(answer)
    return cast(_Answer, json.loads(answer))


def _cached(
    path: files.Path,
    text: str,
    options: Options,
    make: Callable[["Source"], _Result],
    *inputs: object,
    follows_schedule: bool = False,
    more_tools: Sequence[Finder] = (),
) -> _Result:
    """Return what `make` gives for a file. `inputs` has all else that it depends on."""
    with _compiling(path), contextlib.ExitStack() as cleanup:
        for_a_device = cleanup if follows_schedule else None
        source = functools.cache(
            lambda: _source(path, text, options, follows_schedule, for_a_device)
        )
        # A pass may read other files, so a pipeline always runs, and its result is in the key.
        piped = None if options.pipeline is None else (source().text, source().has_schedule)
        inputs += text, piped, os.path.basename(path), options.cache_key()
        entry_for = functools.cache(lambda place: Entry(*inputs, place, more_tools=more_tools))
        for place in (None, files.shown(path)) if options.dump_ir is None else ():
            if (stored := entry_for(place).fetch()) is not None:
                return cast(_Result, encoding.decode(stored))
        result = make(source())
    stored = encoding.encode(result)
    entry_for(files.shown(path) if _has_messages(result) else None).store(stored)
    return cast(_Result, encoding.decode(stored))  # So that a miss gives just what a hit will.


def _has_messages(result: encoding.Storable) -> bool:
    """Return whether a result may name its file's path. Any other serves every equal file."""
    if isinstance(result, Executable):
        fails = any(isinstance(step, Fail) for step in result.fallback_steps or ())
        return fails or bool(result.warnings)
    return isinstance(result, HostProgram)


@contextlib.contextmanager
def _compiling(path: files.Path) -> Iterator[None]:
    try:
        with collector_paused():
            yield
    except RecursionError:
        raise InputError(f"{files.shown(path)} nests its ops or its calls too deeply") from None
