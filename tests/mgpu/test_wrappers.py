"""The wrappers, called from Python."""

import ctypes

import numpy as np
import pytest

import vkrun
from tests.support import ADD, compiled, glsl
from vkrun import mgpu
from vkrun.mgpu import devices


@pytest.fixture
def add(vulkan, monkeypatch):
    monkeypatch.setitem(devices.opened, 0, vulkan)
    monkeypatch.setattr(devices, "queueing", set())
    module = mgpu.mgpuModuleLoad(compiled(ADD), len(compiled(ADD)))
    yield mgpu.mgpuModuleGetFunction(module, "main")
    mgpu.mgpuModuleUnload(module)


def launch(function, *words, grid=1, block=64, stream=0):
    cells = [ctypes.c_size_t(word) for word in words]
    params = (ctypes.c_void_p * len(cells))(*map(ctypes.addressof, cells))
    mgpu.mgpuLaunchKernel(
        function, grid, 1, 1, block, 1, 1, 0, stream, ctypes.addressof(params), 0, len(cells)
    )


def download(pointer, count, dtype=np.float32):
    array = np.empty(count, dtype)
    mgpu.mgpuMemcpy(array.ctypes.data, pointer, array.nbytes, 0)
    return array.tolist()


def test_pointers_inside_an_allocation(add):
    data, base = np.arange(12, dtype=np.float32), mgpu.mgpuMemAlloc(48, 0, 0)
    mgpu.mgpuMemcpy(base, data.ctypes.data, 48, 0)
    launch(add, base + 4, 12, base + 20, 12, base + 36, 12)
    assert download(base, 12) == [*range(9), 6, 8, 10]
    launch(add, base + 4, 8, base + 8, 8, base + 4, 4)
    mgpu.mgpuMemcpy(base + 4, base, 12, 0)
    assert download(base, 5) == [0, 0, 3, 2, 4]
    with pytest.raises(
        vkrun.InputError, match=r"argument 2 .* 16 bytes from offset 36 of an allocation of 48"
    ):
        launch(add, base, 4, base, 4, base + 36, 16)
    mgpu.mgpuMemFree(base, 0)
    for use in (
        lambda: launch(add, base + 4, 8, base + 8, 8, base + 4, 4),
        lambda: mgpu.mgpuMemFree(base, 0),
    ):
        with pytest.raises(vkrun.InputError, match="stale"):
            use()


@pytest.mark.parametrize("place", ["host", "shared", "device"])
def test_fills_keep_to_their_range(add, place):
    on_host = np.zeros(8, np.uint16)
    base = on_host.ctypes.data if place == "host" else mgpu.mgpuMemAlloc(16, 0, place == "shared")
    mgpu.mgpuMemset32(base, 0x00020001, 4, 0)
    mgpu.mgpuMemset16(base + 2, 0xABCD, 4, 0)
    assert download(base, 8, np.uint16) == [1, *[0xABCD] * 4, 2, 1, 2]
    mgpu.mgpuMemFree(0 if place == "host" else base, 0)


def test_failures_name_their_cause(add):
    x = np.zeros(4, np.float32)
    pair = x.ctypes.data, 16
    with pytest.raises(
        vkrun.InputError, match=r'argument 2 \("c".* of kernel "main" is missing.* 2 memrefs'
    ):
        launch(add, *pair * 2)
    with pytest.raises(vkrun.InputError, match="intersperse-sizes"):
        launch(add, *pair * 2, 0)
    with pytest.raises(vkrun.UnsupportedError, match="workgroups along x"):
        launch(add, *pair * 3, grid=1 << 40)
    with pytest.raises(vkrun.InputError, match="not a live function"):
        launch(add + 1000, *pair * 3)
    with pytest.raises(vkrun.InputError, match="not a live stream"):
        launch(add, *pair * 3, stream=add)
    with pytest.raises(vkrun.UnsupportedError, match="no size"):
        mgpu.mgpuModuleLoadJIT(1, 2)
    with pytest.raises(vkrun.UnsupportedError, match="no count"):
        mgpu.mgpuLaunchClusterKernel(*[1] * 14)
    with pytest.raises(vkrun.UnsupportedError, match="no device 99"):
        mgpu.mgpuSetDefaultDevice(99)


@pytest.mark.parametrize("terminator", [b"", b"\0"])
def test_the_calls_of_a_later_mlir(add, terminator):
    code = ctypes.create_string_buffer(compiled(ADD) + terminator)
    address, size = ctypes.addressof(code), len(code) - 1
    for junk in 0, 7, size - 8, size + 8, 60 << 20, 1 << 63:
        with pytest.raises(vkrun.UnsupportedError, match="no size"):
            mgpu.mgpuModuleLoadJIT(address, 2, junk)
    function = mgpu.mgpuModuleGetFunction(mgpu.mgpuModuleLoadJIT(address, 2, size), "main")
    x = np.ones(4, np.float32)
    cells = [ctypes.c_size_t(word) for word in (x.ctypes.data, x.nbytes) * 3]
    params = (ctypes.c_void_p * 6)(*map(ctypes.addressof, cells))
    rest = 64, 1, 1, 0, 0, ctypes.addressof(params), 0
    mgpu.mgpuLaunchKernelCooperative(function, 1, 1, 1, 0, 0, 0, *rest)
    assert x.tolist() == [2] * 4
    with pytest.raises(vkrun.UnsupportedError, match="no clusters"):
        mgpu.mgpuLaunchKernelCooperative(function, 2, 1, 1, 2, 1, 1, *rest)


def test_another_block_size_is_refused(add):
    x = np.ones(4, np.float32)
    for block in 1, 128, 0:
        with pytest.raises(vkrun.InputError, match=f"size of {block}x1x1.*local size of 64x1x1"):
            launch(add, *(x.ctypes.data, 16) * 3, block=block)
    launch(add, *(x.ctypes.data, 16) * 3)
    assert x.tolist() == [2] * 4


def test_a_block_size_sets_the_constant_of_the_local_size(add):
    code = glsl(
        """layout(local_size_x_id = 3) in; layout(binding = 0) buffer X { uint x[]; };
        void main() { x[gl_GlobalInvocationID.x] = gl_WorkGroupSize.x; }""",
        0,
    )
    function = mgpu.mgpuModuleGetFunction(mgpu.mgpuModuleLoad(code, len(code)), "main")
    for block in 4, 1, 3:
        x = np.zeros(8, np.uint32)
        launch(function, x.ctypes.data, x.nbytes, grid=2, block=block)
        assert x.tolist() == [block] * 2 * block + [0] * (8 - 2 * block)


def test_a_module_is_compiled_once(add, vulkan):
    x = np.ones(4, np.float32)
    for _ in range(3):
        module = mgpu.mgpuModuleLoad(compiled(ADD), len(compiled(ADD)))
        assert mgpu.mgpuModuleGetFunction(module, "main") == mgpu.mgpuModuleGetFunction(
            module, b"main"
        )
        launch(mgpu.mgpuModuleGetFunction(module, "main"), *(x.ctypes.data, 16) * 3)
        mgpu.mgpuModuleUnload(module)
    assert [
        len(variants) for variants in vulkan.engine.queue.planner.pipelines._variants.values()
    ] == [1]


def test_the_pairs_after_the_last_binding_are_the_push_constants(add):
    code = glsl("""
        layout(binding = 1) buffer X { float x; };
        layout(push_constant) uniform P { float factor; vec2 steps; };
        void main() { x = x * factor + steps.y; }""")
    function = mgpu.mgpuModuleGetFunction(mgpu.mgpuModuleLoad(code, len(code)), "main")
    x, block = np.float32([3]), np.float32([2, 0, 0, 5])
    memrefs, start = (0, 0, x.ctypes.data, 4), block.ctypes.data
    launch(function, *memrefs, start, 4, start + 8, 8, block=1)
    block[0] = 10
    launch(function, *memrefs, start, 16, block=1)
    assert x[0] == (3 * 2 + 5) * 10 + 5
    for pushed, cause in [
        ((), r"each of its push constants \(factor, steps\) after its 2 memrefs, but got 0"),
        ((start, 8, start, 8), '"factor" of kernel "main" is given 8 bytes; its type f32 has 4'),
        ((mgpu.mgpuMemAlloc(4, 0, 0), 4, start, 8), "passed by value"),
    ]:
        with pytest.raises(vkrun.InputError, match=cause):
            launch(function, *memrefs, *pushed, block=1)
