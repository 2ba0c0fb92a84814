"""The parts of the vulkan backend that a launch does not show, and the validation layer itself."""

import numpy as np
import pytest

import vkrun
from tests.support import ADD, assemble, compiled, missing
from vkrun.backends.vulkan.driver import api
from vkrun.backends.vulkan.resources import host_import
from vkrun.backends.vulkan.submission import commands, stopwatch

COUNT = 1 << 20


def page_aligned(value):
    whole = np.full(COUNT + 16384, value, np.float32)
    return whole[-whole.ctypes.data % 65536 // 4 :][:COUNT]


@pytest.mark.parametrize(("memory", "scratch"), [("", 0), ("staged", 6 * 4 * COUNT)])
def test_large_arrays_are_imported_unless_staging_is_forced(
    device_name, monkeypatch, memory, scratch
):
    monkeypatch.setenv("VKRUN_MEMORY", memory)
    with vkrun.Device(device_name, backend="vulkan") as device:
        if device.engine.info.kind != "cpu":
            pytest.skip("other devices choose for themselves")
        add, c = vkrun.load(compiled(ADD), device=device), page_aligned(0)
        add(page_aligned(1), page_aligned(2), c, threads=COUNT)
        assert (c == 3).all()
        plans = device.engine.queue.planner.plans._entries.values()
        assert [plan.scratch_bytes for plan, _ in plans] == [scratch]


def test_a_failed_import_falls_back_to_a_copy(device_name, monkeypatch):
    """CPU drivers import anything, so our own side turns the second argument down."""
    lend, b = host_import.Importer.import_range, page_aligned(2)
    refusals = []

    def choosy(self, address, size):
        return refusals.append(address) if address == b.ctypes.data else lend(self, address, size)

    monkeypatch.setattr(host_import.Importer, "import_range", choosy)
    monkeypatch.setenv("VKRUN_MEMORY", "import")
    with vkrun.Device(device_name, backend="vulkan") as device:
        c = page_aligned(0)
        vkrun.load(compiled(ADD), device=device)(page_aligned(1), b, c, threads=COUNT)
    assert refusals and (c == 3).all()


def test_a_missing_barrier_would_be_seen(device_name, validation_log, monkeypatch):
    validation_log or missing("the validation layer")
    monkeypatch.setattr(commands, "_TO_DEVICE", api.new("MemoryBarrier"))
    with vkrun.Device(device_name, backend="vulkan") as device:
        first, second = device.buffer(256), device.buffer(256)
        with device.engine.context.using_backend("copies") as backend:
            backend.copy(second.span.storage, 0, first.span.storage, 0, 256)
            backend.finish()
    assert "SYNC-HAZARD" in validation_log.take()


def test_a_leaked_object_would_be_seen(driver, validation_log):
    validation_log or missing("the validation layer")
    device = vkrun.Device(backend="vulkan", validate=True)
    device.engine.backends.launcher.device.create("Fence")
    with pytest.raises(vkrun.InputError, match=r"(?s)validation layer reports.*VkFence"):
        device.close()
    assert "VkFence" in validation_log.take()


def test_validate_turns_an_invalid_module_into_an_error(device_name, validation_log):
    validation_log or missing("the validation layer")
    code = assemble("""
        OpCapability Shader
        OpMemoryModel Logical GLSL450
        OpEntryPoint GLCompute %main "main"
        OpExecutionMode %main LocalSize 1 1 1
        %void = OpTypeVoid
        %fn = OpTypeFunction %void
        %float = OpTypeFloat 32
        %one = OpConstant %float 1
        %main = OpFunction %void None %fn
        %start = OpLabel
        %sum = OpIAdd %float %one %one
        OpReturn
        OpFunctionEnd""")
    with vkrun.Device(device_name, validate=True) as device:
        assert device.backend == "vulkan"
        with pytest.raises(vkrun.InputError, match=r"(?s)validation layer reports.*IAdd"):
            vkrun.load(code, device=device)(grid=1)
    assert validation_log.take()


def test_timestamps_honour_the_period_and_the_valid_bits():
    assert stopwatch.elapsed_seconds(2**36 - 10, 30, 36, 2.5) == pytest.approx(100e-9)
