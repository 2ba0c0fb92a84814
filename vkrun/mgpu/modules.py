"""The mgpu calls that load modules, and look up their functions."""

import contextlib
import functools
import itertools
from typing import Any

from vkrun.api.device import Device
from vkrun.backends import host
from vkrun.backends.target import Triple
from vkrun.base.errors import InputError, UnsupportedError
from vkrun.mgpu.streams import stale
from vkrun.runtime.arguments.parameters import label
from vkrun.runtime.kernels.kernel import Kernel
from vkrun.runtime.launch.program import Program
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.parsing import MAX_MODULE_BYTES, parse
from vkrun.spirv.passes.specialization import local_size_ids, with_one_default

_FUNCTION_END = (1 << 16 | Op.FunctionEnd).to_bytes(4, "little")  # How every module ends.


class ModuleFunction:
    """An entry point that a host has looked up, and its kernel on each device."""

    def __init__(self, program: Program) -> None:
        entry = program.entry
        if entry.pointers or any(b.set or b.array_size != 1 or not b.block for b in entry.bindings):
            raise InputError(
                f"{program.title} has a pushed pointer, an image, an array of buffers or a set "
                "other than 0; an mgpu launch gives only memref i as set 0 binding i"
            )
        self.program = program
        # For each parameter: which of a launch's pairs it takes, and how messages name it.
        self.memrefs = [
            (binding.binding, f"{label(index, parameter)} of {program.title}")
            for index, parameter in enumerate(program.parameters)
            if (binding := parameter.binding)
        ]
        # The pairs from this one on are the push constants.
        self.first_pushed = max((each.binding + 1 for each in entry.bindings), default=0)
        self.pushed = entry.push_constants
        self.kernels: dict[tuple[Device, Triple], Kernel] = {}
        self.last_launch: tuple[Any, ...] = (None,) * 5  # The next launch may reuse its arguments.
        self._programs = {entry.local_size: program}

    def with_local_size(self, block: Triple) -> Program:
        """Return the kernel with a launch's block size, if its module lets that be chosen."""
        if block not in self._programs:
            program = self.program
            ids = local_size_ids(program.analysis, program.entry)
            sizes = zip(ids, block, program.entry.local_size, strict=True)
            spec = {id_: size for id_, size, own in sizes if id_ is not None and size != own}
            resized = Program(program.analysis, program.name, spec) if min(block) > 0 else program
            if resized.entry.local_size != block:
                given, own = ("x".join(map(str, x)) for x in (block, program.entry.local_size))
                raise InputError(
                    f"{program.title} is launched with a block size of {given}, but its module "
                    f"fixes a local size of {own}: launch it with that, or compile it for {given}"
                )
            self._programs.setdefault(block, resized)
        return self._programs[block]


class _LoadedCode:
    """A module's bytes, which all their loads share so that they are compiled once."""

    def __init__(self, code: bytes) -> None:
        self.analysis = with_one_default(Analysis(parse(code)), None)
        self.functions: dict[bytes, ModuleFunction] = {}


_code_for = functools.lru_cache(maxsize=32)(_LoadedCode)
_cast, _string = host.ffi.cast, host.ffi.string
_handles = itertools.count(0x6 << 48)
_modules: dict[int, tuple[_LoadedCode, dict[bytes, int]]] = {}
functions: dict[int, ModuleFunction] = {}
# Unloading runs in global destructors, after the driver's own: freeing waits for the next load.
_unloaded: list[_LoadedCode] = []


def mgpuModuleLoad(data: int | bytes, size: int) -> int:
    """Copy a SPIR-V module, and return its handle.

    Args:
        data: Its address, or its bytes.
        size: Its size in bytes.
    """
    if not 0 <= size <= MAX_MODULE_BYTES:
        raise InputError(f"the module has {size:,} bytes; the limit is {MAX_MODULE_BYTES:,}")
    if data == 0:
        raise InputError("the module is a null pointer")
    code = host.ffi.unpack(host.pointer_to(data), size) if isinstance(data, int) else data[:size]
    _unloaded.clear()
    handle = next(_handles)
    _modules[handle] = _code_for(bytes(code)), {}
    return handle


def mgpuModuleLoadJIT(data: int | bytes, level: int, size: int = 0) -> int:
    """Load a SPIR-V module if `size` fits it, and return its handle.

    Args:
        data: Its address, or its bytes.
        level: The optimisation level, which Vulkan has no use for.
        size: Its size in bytes. MLIR 22 passes none, so from C it may be any number.
    """
    size -= size % 4 == 1  # MLIR counts a terminating zero.
    with contextlib.suppress(OSError, OverflowError, InputError):
        if 0 < size <= MAX_MODULE_BYTES:
            code = data[:size] if isinstance(data, bytes) else _read_safely(data, size)
            if len(code) == size and code.endswith(_FUNCTION_END):
                return mgpuModuleLoad(code, size)
    raise UnsupportedError(
        "mgpuModuleLoadJIT gives no size before MLIR 23, or what it gives is no SPIR-V: serialize "
        "the module as a binary (gpu-module-to-binary without format=isa), for mgpuModuleLoad"
    )


def _read_safely(address: int, size: int) -> bytes:
    """Read host memory, stopping at the end of its mapping, where a plain read would crash."""
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        memory.seek(address)
        return memory.read(size)


def mgpuModuleUnload(module: int) -> None:
    """Unload a module, with its functions.

    Args:
        module: Its handle.
    """
    loaded = _modules.pop(module, None)
    if loaded is None:
        raise stale("module", module)
    _unloaded.append(loaded[0])
    for handle in loaded[1].values():
        del functions[handle]


def mgpuModuleGetFunction(module: int, name: int | bytes | str) -> int:
    """Return the handle of an entry point.

    Args:
        module: The module's handle.
        name: The entry point's name, or the address of that as a C string.
    """
    loaded = _modules.get(module)
    if loaded is None:
        raise stale("module", module)
    if isinstance(name, int):
        if not name:
            raise InputError("the function's name is a null pointer")
        key = _string(_cast(host.CHAR_POINTER, name))
    else:
        key = name.encode() if isinstance(name, str) else name
    code, handles = loaded
    if key not in handles:
        if key not in code.functions:
            function = ModuleFunction(Program(code.analysis, key.decode(errors="replace")))
            code.functions.setdefault(key, function)
        handle = next(_handles)
        functions[handle] = code.functions[key]
        if handles.setdefault(key, handle) != handle:  # Another thread was first.
            del functions[handle]
    return handles[key]
