"""Launches with {pointer, size} pairs."""

from vkrun.backends.host import ffi
from vkrun.backends.protocol import Triple
from vkrun.errors import InputError, KernelWarning, UnsupportedError, counted
from vkrun.mgpu import devices, memory, modules, streams
from vkrun.runtime.checks import TooSmallError
from vkrun.runtime.kernel import Kernel
from vkrun.runtime.launchable import label
from vkrun.runtime.memref import Span
from vkrun.runtime.program import Program

_PARAMETERS = ffi.typeof("uintptr_t **")
_MAX_PARAMETERS = 1 << 16
_LIKE_AN_ADDRESS = 1 << 40
_CONVENTION = "gpu-to-llvm{use-bare-pointers-for-kernels=true intersperse-sizes-for-kernels=true}"


def mgpuLaunchKernel(
    function: int,
    grid_x: int,
    grid_y: int,
    grid_z: int,
    block_x: int,
    block_y: int,
    block_z: int,
    shared_bytes: int,
    stream: int,
    params: int,
    extra: int,
    count: int,
) -> None:
    target = modules.functions.get(function)
    if target is None:
        raise streams.stale("function", function)
    streams.check(stream)
    program = target.program
    if count % 2 or not 0 <= count <= _MAX_PARAMETERS or (count and not params):
        raise _other_convention(program, count)
    try:
        words = (
            [word[0] for word in ffi.unpack(ffi.cast(_PARAMETERS, params), count)] if count else []
        )
    except RuntimeError:  # A null pointer among them.
        raise _other_convention(program, count) from None
    device = devices.current()
    device._engine.refuse_after_fork()  # Python does not hear of a fork that C makes.
    last_words, last_device, changes, spans = target.last_launch
    if words != last_words or device is not last_device or changes != memory.heap.changes:
        changes, spans = memory.heap.changes, _spans(program, words)
        if device not in target.kernels:
            target.kernels.setdefault(device, Kernel(program, device))
        target.last_launch = words, device, changes, spans
    if (block_x, block_y, block_z) not in target.accepted_blocks:
        _warn_of_block(target, (block_x, block_y, block_z))
    try:
        device._engine.launch(program, spans, (grid_x, grid_y, grid_z), b"", None)
    except TooSmallError as error:
        raise InputError(
            f"{error}. A subview is the likely cause: MLIR passes its base pointer without the "
            "offset, and only the size of the view. Pass the whole memref, or a copy of the view"
        ) from None


def mgpuLaunchClusterKernel(*arguments: int) -> None:
    raise UnsupportedError(
        "mgpuLaunchClusterKernel gives no count of its parameters, and Vulkan has no clusters: "
        "launch without `clusters in`"
    )


def _spans(program: Program, words: list[int]) -> tuple[Span, ...]:
    pairs = list(zip(words[::2], words[1::2], strict=True))
    # Under the other conventions a second pointer stands where the size belongs.
    if any(
        size >= _LIKE_AN_ADDRESS or (size > 0xFFFF and 0 <= size - at < 4096) for at, size in pairs
    ):
        raise _other_convention(program, len(words))
    spans: list[Span] = []
    for index, parameter in enumerate(program.parameters):
        assert parameter.binding is not None
        what = f"{label(index, parameter)} of {program.title}"
        if parameter.binding.binding >= len(pairs):
            needed = program.entry.bindings[-1].binding + 1
            raise InputError(
                f"{what} is missing: the launch has {counted(len(pairs), 'memref')}, "
                f"and needs {needed}"
            )
        pointer, size = pairs[parameter.binding.binding]
        allocation, start = memory.locate(pointer, size, what)
        spans.append((allocation.storage if allocation else None, start, size, "", False))
    return tuple(spans)


def _other_convention(program: Program, count: int) -> InputError:
    return InputError(
        f"the {counted(count, 'parameter')} of {program.title} are not pairs of a pointer and a "
        f"size: lower the host with {_CONVENTION}"
    )


def _warn_of_block(function: modules.Function, block: Triple) -> None:
    import warnings

    program = function.program
    if len(function.accepted_blocks) == 1:
        function.accepted_blocks.add(block)
        given, own = ("x".join(map(str, size)) for size in (block, program.entry.local_size))
        warnings.warn(
            f"{program.title} is launched with a block size of {given}, but runs with its own "
            f"local size of {own}, which Vulkan fixes in the module",
            KernelWarning,
            stacklevel=3,
        )
