"""Compiling MLIR, unless the cache on disk has the result. Only a miss imports xDSL."""

import contextlib
import functools
import importlib.machinery
import os
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import vkrun
from vkrun.base import cache, external, files
from vkrun.base.collector import collector_paused
from vkrun.base.errors import InputError, UnsupportedError
from vkrun.compilers import weights
from vkrun.compilers.mlir import tools
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.compilers.options import DEFAULT_OPTIONS, Options
from vkrun.executable import encoding
from vkrun.executable.function import Executable
from vkrun.executable.programs import Compiled, HostProgram, ReferenceProgram

if TYPE_CHECKING:
    from vkrun.compilers.mlir.source import Source

_MAIN_ON_TENSORS = re.compile(r"^ *func\.func @main\(%\w+: tensor<", re.MULTILINE)
_LIBRARIES = "xdsl", "numpy", "ml_dtypes"
_OWN_FOLDERS = "base", "compilers", "executable", "spirv"  # All that a compiler may import.


def read(path: files.Path) -> tuple[str, weights.Weights]:
    """Bytecode becomes the text that mlir-opt prints for it."""
    data = weights.read(path)
    if data.startswith(weights.BYTECODE):
        key = _key(cache.digest(data))
        if (text := cache.fetch("mlir", key)) is None:
            text = tools.Tools(path, None, allows_other_dialects=True).text_of(data)
            cache.store("mlir", key, text)
        data = text
    return weights.split(path, data)


def compile_file(
    path: files.Path, text: str, target: CompileTarget, options: Options = DEFAULT_OPTIONS
) -> Compiled:
    def compile_(source: "Source") -> Compiled:
        from vkrun.compilers.mlir.compiler import Compiler

        return Compiler(source).compile(target, options)

    compiled: Compiled = _cached(path, text, options, compile_, target, follows_schedule=True)
    return compiled


def compile_reference(path: files.Path, options: Options) -> ReferenceProgram:
    """It leaves a transform schedule out, so that it can judge that too."""
    from vkrun.compilers.reference import linking

    def compile_(source: "Source") -> ReferenceProgram:
        from vkrun.compilers.reference import compiler

        return compiler.compile_reference(source, options.entry, blobs)

    machine = [tools.version_of(x) for x in (linking.c_compiler(), tools.companion("mlir-runner"))]
    text, blobs = read(path)
    digests = {name: cache.digest(blob) for name, blob in blobs.blobs.items()}
    inputs = machine, linking.processor(), digests
    compiled: ReferenceProgram = _cached(path, text, options, compile_, *inputs)
    return compiled


def is_host_program(path: files.Path) -> bool:
    def find_main(source: "Source") -> bool:
        from vkrun.compilers.mlir.analysis import signature

        return signature.host_main(source.module) is not None

    text, _ = read(path)
    if _MAIN_ON_TENSORS.search(text) and len(re.findall(r"@main\b", text)) == 1:
        return False  # That is how a model starts, and parsing one takes long.
    return ("@main" in text or '"main"' in text) and _cached(
        path, text, DEFAULT_OPTIONS, find_main, "main"
    )


def has_schedule(path: files.Path) -> bool:
    text, _ = read(path)
    return "__transform_main" in text and _cached(
        path, text, DEFAULT_OPTIONS, lambda source: source.has_schedule, "schedule"
    )


def text_after(path: files.Path, pipeline: str | None) -> str:
    """The IR as a user would read it."""
    text, blobs = read(path)
    source = _source(path, text, None)
    after = source.tools.users_passes("", source.as_written, pipeline or "", is_generic=False)
    return blobs.appended_to(after)


def _source(path: files.Path, *settings: Any) -> "Source":
    try:
        from vkrun.compilers.mlir.source import Source
    except ModuleNotFoundError as error:
        needed = "pip install 'xdsl>=0.75,<0.76'"
        raise UnsupportedError(f"compiling MLIR needs the package {error.name}: {needed}") from None
    return Source(path, *settings)


def _cached(
    path: files.Path,
    text: str,
    options: Options,
    make: Callable[["Source"], encoding.Storable | bool],
    *inputs: object,
    follows_schedule: bool = False,
) -> Any:
    dump_ir, pipeline = options.dump_ir, options.pipeline
    source = functools.cache(lambda: _source(path, text, dump_ir, pipeline, follows_schedule))
    try:
        with collector_paused():
            # A pass may read other files, so a pipeline always runs, and its result is in the key.
            piped = None if pipeline is None else (source().text, source().has_schedule)
            key = _key(text, piped, os.path.basename(path), options.cache_key(), *inputs)
            with_path = key + ascii(files.shown(path)).encode()
            for each in (key, with_path) if dump_ir is None else ():
                if (stored := cache.fetch("mlir", each)) is not None:
                    return stored == b"\1" if len(stored) == 1 else encoding.decode(stored)
            result = make(source())
    except RecursionError:
        raise InputError(f"{files.shown(path)} nests its ops or its calls too deeply") from None
    data = bytes([result]) if isinstance(result, bool) else encoding.encode(result)
    cache.store("mlir", with_path if _may_name_its_path(result) else key, data)
    return result


def _may_name_its_path(result: object) -> bool:
    """Return whether a result holds messages. Any other serves equal files in every folder."""
    return isinstance(result, HostProgram) or (
        isinstance(result, Executable) and bool(result.warnings)
    )


def _key(*inputs: object) -> bytes:
    """The inputs, and the version of every program and every line of code that handles them."""
    programs = [tools.require_mlir_opt(), external.find("spirv-val")]
    with contextlib.suppress(UnsupportedError):  # The step that needs it will say so.
        programs.append(tools.companion("mlir-translate"))
    versions = [tools.version_of(os.path.realpath(path)) for path in programs if path]
    return ascii((versions, _code_versions(), inputs)).encode()


@functools.cache
def _code_versions() -> list[tuple[str, int, int]]:
    return sorted(map(tools.version_of, _code_files()))


def _code_files() -> Iterator[str]:

    for top in _OWN_FOLDERS:
        for folder, _, names in os.walk(os.path.join(vkrun.__path__[0], top)):
            yield from (
                os.path.join(folder, name) for name in names if name.endswith((".py", ".c"))
            )
    for library in _LIBRARIES:
        if (found := importlib.machinery.PathFinder.find_spec(library)) and found.origin:
            yield found.origin
