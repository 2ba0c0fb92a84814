"""The mgpu calls that launch a kernel on {pointer, size} pairs."""

import operator

from vkrun.api.device import Device
from vkrun.backends.host import CHAR_POINTER, ffi
from vkrun.backends.protocol import Pointer
from vkrun.backends.target import Triple
from vkrun.base.errors import InputError, UnsupportedError, counted, printable, quoted
from vkrun.base.integers import round_up
from vkrun.mgpu import devices, memory, modules, streams
from vkrun.runtime.arguments.memref import ON_DEVICE, Span, SpanKey, host_span_key
from vkrun.runtime.kernels.kernel import Kernel
from vkrun.runtime.launch.checks import TooSmallError
from vkrun.runtime.launch.program import Program

_cast, _unpack, _pointee = ffi.cast, ffi.unpack, operator.itemgetter(0)
_PARAMETERS = ffi.typeof("uintptr_t **")
_MAX_PARAMETERS = 1 << 16
_MIN_ADDRESS = 1 << 40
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
    """Launch a kernel on {pointer, size} pairs.

    Args:
        function: What `mgpuModuleGetFunction` has returned.
        grid_x, grid_y, grid_z: How many workgroups to launch along each axis.
        block_x, block_y, block_z: The workgroup size. It must be the kernel's own, unless
            specialization constants set that.
        shared_bytes: Not used by Vulkan.
        stream: A stream, or 0 for the default one.
        params: The address of an array that alternates the address of a pointer and the address of
            its size in bytes. Pair i is binding i of set 0, and later pairs are the push constants.
        extra: Not used by Vulkan.
        count: Twice the number of pairs.
    """
    target = modules.functions.get(function)
    if target is None:
        raise streams.stale("function", function)
    streams.check(stream)
    if count % 2 or not 0 <= count <= _MAX_PARAMETERS or (count and not params):
        raise _other_convention(target.program, count)
    try:
        words = [*map(_pointee, _unpack(_cast(_PARAMETERS, params), count))] if count else []
    except RuntimeError:  # One of the parameters is a null pointer.
        raise _other_convention(target.program, count) from None
    device = devices.current()
    setting = device, memory.heap.changes, block_x, block_y, block_z
    last_words, last_setting, program, span_keys, pointers = target.last_launch
    if words != last_words or setting != last_setting:
        span_keys, pointers = _arguments(target, words)
        if setting != last_setting:
            program = _load_program(target, device, (block_x, block_y, block_z))
        target.last_launch = words, setting, program, span_keys, pointers
    push = _push_constants(target, words[2 * target.first_pushed :]) if target.pushed else b""
    try:
        key = program, span_keys, (grid_x, grid_y, grid_z)
        device.engine.queue.launch(key, pointers, push, None)
    except TooSmallError as error:
        raise InputError(
            f"{error}. A subview is the likely cause: MLIR passes its base pointer without the "
            "offset, and only the size of the view. Pass the whole memref, or a copy of the view"
        ) from None


def mgpuLaunchKernelCooperative(
    function: int,
    grid_x: int,
    grid_y: int,
    grid_z: int,
    cluster_x: int,
    cluster_y: int,
    cluster_z: int,
    block_x: int,
    block_y: int,
    block_z: int,
    shared_bytes: int,
    stream: int,
    params: int,
    extra: int,
) -> None:
    """Launch a kernel. There is no count, so its interface says how many pairs there are.

    Args:
        function: What `mgpuModuleGetFunction` has returned.
        grid_x, grid_y, grid_z: How many workgroups to launch along each axis.
        cluster_x, cluster_y, cluster_z: 0 or 1, since Vulkan has no clusters.
        block_x, block_y, block_z: The workgroup size. It must be the kernel's own, unless
            specialization constants set that.
        shared_bytes: Not used by Vulkan.
        stream: A stream, or 0 for the default one.
        params: The address of an array that alternates the address of a pointer and the address of
            its size in bytes. Pair i is binding i of set 0, and later pairs are the push constants.
        extra: Not used by Vulkan.
    """
    target = modules.functions.get(function)
    if target is None:
        raise streams.stale("function", function)
    if max(cluster_x, cluster_y, cluster_z) > 1:
        raise UnsupportedError("Vulkan has no clusters: launch without `clusters in`")
    count = 2 * (target.first_pushed + (len(target.pushed.members) if target.pushed else 0))
    sizes = grid_x, grid_y, grid_z, block_x, block_y, block_z
    mgpuLaunchKernel(function, *sizes, shared_bytes, stream, params, extra, count)


def mgpuLaunchClusterKernel(*arguments: int) -> None:
    """Refuse the launch, since Vulkan has no clusters.

    Args:
        *arguments: Whatever MLIR passes.
    """
    raise UnsupportedError(
        "mgpuLaunchClusterKernel gives no count of its parameters, and Vulkan has no clusters: "
        "launch without `clusters in`"
    )


def _arguments(
    function: modules.ModuleFunction, words: list[int]
) -> tuple[tuple[SpanKey, ...], list[Pointer]]:
    addresses, sizes = words[::2], words[1::2]
    # Under the other conventions a second pointer stands where the size belongs.
    for address, size in zip(addresses, sizes, strict=True):
        if size > 0xFFFF and (size >= _MIN_ADDRESS or 0 <= size - address < 4096):
            raise _other_convention(function.program, len(words))
    span_keys: list[SpanKey] = []
    pointers = []
    for pair, what in function.memrefs:
        if pair >= len(sizes):
            raise InputError(
                f"{what} is missing: the launch has {counted(len(sizes), 'memref')}, "
                f"and needs {function.memrefs[-1][0] + 1}"
            )
        allocation, start = memory.locate(addresses[pair], sizes[pair], what)
        if allocation:
            span_keys.append(Span(allocation.storage, start, sizes[pair]))
            pointers.append(ON_DEVICE)
        else:
            span_keys.append(host_span_key(sizes[pair], "", False))
            pointers.append(_cast(CHAR_POINTER, start))
    return tuple(span_keys), pointers


def _push_constants(function: modules.ModuleFunction, words: list[int]) -> bytes:
    """Return the block of push constants, from a pair for each member or one for them all."""
    block, title = function.pushed, function.program.title
    assert block is not None
    pairs = [*zip(words[::2], words[1::2], strict=True)]
    data = bytearray(round_up(function.program.entry.push_constant_bytes, 4))
    if (
        len(pairs) == 1
        and block.members[1:]
        and block.size <= pairs[0][1] <= round_up(len(data), 16)
    ):
        whole = memory.host_bytes(pairs[0][0], block.size, f"the push constants of {title}")
        return whole.ljust(len(data), b"\0")
    if len(pairs) != len(block.members):
        names = printable(", ".join(block.keys))
        raise InputError(
            f"{title} takes a pair for each of its push constants ({names})"
            f" after its {counted(function.first_pushed, 'memref')}, but got {len(pairs)}"
        )
    for key, member, (pointer, size) in zip(block.keys, block.members, pairs, strict=True):
        what = f"the push constant {quoted(key)} of {title}"
        if size != member.type.size:
            has = f"{member.type} has {member.type.size}"
            raise InputError(f"{what} is given {counted(size, 'byte')}; its type {has}")
        data[member.offset : member.offset + size] = memory.host_bytes(pointer, size, what)
    return bytes(data)


def _other_convention(program: Program, count: int) -> InputError:
    return InputError(
        f"the {counted(count, 'parameter')} of {program.title} are not pairs of a pointer and a "
        f"size: lower the host with {_CONVENTION}"
    )


def _load_program(function: modules.ModuleFunction, device: Device, block: Triple) -> Program:
    """Return the program that runs with this block size, loaded on the device."""
    program = function.with_local_size(block)
    if (device, block) not in function.kernels:
        function.kernels.setdefault((device, block), Kernel(program, device))
    if not function.memrefs:  # With no host memory to wait for, its launches are queued.
        devices.queueing.add(device.engine)
    return program
