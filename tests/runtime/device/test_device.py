"""Device memory, queued work, recording, features and lifetimes."""

import copy
import gc
import itertools
import signal

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import vkrun
from tests.support import ADD, SCALE, compiled, glsl, need_module
from vkrun.backends import kompute
from vkrun.runtime.launch import plan_cache

UNIFORM = """
layout(binding = 0) uniform U { int n; float scale; };
layout(binding = 1) buffer O { float o[]; };
void main() { o[n] = scale; }"""
HALF = """
layout(binding = 0) buffer H { float16_t h[]; };
void main() { h[h.length() - 1] = h[0] * float16_t(2); }"""
HALF_EXTENSIONS = "EXT_shader_explicit_arithmetic_types EXT_shader_16bit_storage"


def test_dependent_launches_are_queued_in_order(vulkan):
    add = vkrun.load(compiled(ADD), device=vulkan)
    ones = vulkan.buffer(np.ones((10, 10), np.float32))
    x, y = vulkan.buffer(np.zeros((10, 10), np.float32)), vulkan.buffer(400)
    for _ in range(350):
        add(x, ones, y, grid=2)
        add(y, ones, x, grid=2)
    on_host = np.zeros(100, np.float32)
    add(x, ones, on_host, grid=2)
    assert_array_equal(x.numpy(), np.full((10, 10), 700, np.float32), strict=True)
    assert (on_host == 701).all()


def test_buffers_are_written_and_read(vulkan):
    data = np.arange(6).astype(ml_dtypes.bfloat16).reshape(2, 3)
    buffer = vulkan.buffer(data.T)
    assert_array_equal(buffer.numpy().view("u2"), data.T.view("u2"))
    assert buffer.numpy().dtype == data.dtype
    buffer = vulkan.buffer(np.zeros(3, np.int8))
    buffer.write(np.array([1, 2, 3], np.int8))
    out = np.zeros(6, np.int8)
    buffer.read_into(out[::2])
    assert out.tolist() == [1, 0, 2, 0, 3, 0]
    assert vulkan.buffer(np.int64(5)).numpy().tolist() == [0] * 5
    assert vulkan.buffer(b"").numpy().size == 0
    with pytest.raises(vkrun.InputError, match="4 bytes; the buffer has 3"):
        buffer.write(np.zeros(4, np.int8))
    with pytest.raises(vkrun.UnsupportedError, match="past the limit"):
        vulkan.buffer(1 << 40)


def test_dropped_buffers_do_not_disturb_queued_work(vulkan):
    add = vkrun.load(compiled(ADD), device=vulkan)
    total = vulkan.buffer(np.zeros(64, np.float32))
    for step in range(100):
        add(total, vulkan.buffer(np.full(64, step, np.float32)), total, grid=1)
    assert (total.numpy() == 4950).all()
    assert len(vulkan.engine.memory.storages) == 1


def test_many_buffers_share_few_allocations(vulkan):
    buffers = [vulkan.buffer(1000) for _ in range(5000)]
    assert len({buffer.span.storage.block for buffer in buffers}) < 16
    buffers[0].write(bytes([1]) * 1000)
    assert not buffers[1].numpy().any()


def test_a_graph_replays_what_was_recorded(vulkan):
    x = vulkan.buffer(np.ones(64, np.float32))
    with vulkan.record() as graph:
        scale = vkrun.load(compiled(SCALE), device=vulkan)
        for factor in 2, 3:
            scale(x, grid=1, push={"factor": factor})
        vkrun.load(compiled(ADD), device=vulkan)(
            x, vulkan.buffer(np.ones(64, np.float32)), x, grid=1
        )
    del scale
    gc.collect()
    assert (x.numpy() == 1).all()
    graph()
    graph()
    assert (x.numpy() == 43).all()


def test_what_cannot_be_recorded(vulkan):
    scale, x = vkrun.load(compiled(SCALE), device=vulkan), np.ones(4, np.float32)
    scale(x, grid=1, push={"factor": 2})
    with pytest.raises(vkrun.InputError, match="host memory"), vulkan.record() as graph:
        scale(x, grid=1, push={"factor": 2})
    with pytest.raises(vkrun.InputError, match="has ended well"):
        graph()
    with pytest.raises(vkrun.InputError, match="while recording"), vulkan.record():
        vulkan.buffer(x).numpy()
    assert (x == 2).all()


def test_uniform_buffers(vulkan):
    out = np.zeros(3, np.float32)
    vkrun.load(glsl(UNIFORM), device=vulkan)({"n": 2, "scale": 1.5}, out, grid=1)
    assert out.tolist() == [0, 0, 1.5]


@pytest.mark.parametrize("size", ["3", ""])
def test_arrays_of_buffers(vulkan, size):
    code = glsl(
        f"""layout(binding = 0) buffer P {{ uint v[]; }} parts[{size}];
        layout(binding = 1) buffer O {{ uint o[]; }};
        void main() {{ o[gl_WorkGroupID.x] = parts[gl_WorkGroupID.x].v[1]; }}""",
        extensions="EXT_nonuniform_qualifier",
    )
    if not size and "RuntimeDescriptorArray" not in vulkan.engine.target.capabilities:
        with pytest.raises(vkrun.UnsupportedError, match="runtimeDescriptorArray"):
            vkrun.load(code, device=vulkan)
        return
    kernel, parts = (
        vkrun.load(code, device=vulkan),
        [np.array([0, n], np.uint32) for n in (4, 5, 6)],
    )
    for arguments in [parts], parts:
        out = np.zeros(3, np.uint32)
        kernel(*arguments, out, grid=3)
        assert out.tolist() == [4, 5, 6]


def test_a_feature_is_enabled_or_named(vulkan):
    code, h = glsl(HALF, extensions=HALF_EXTENSIONS), np.array([3, 0, 0], np.float16)
    if "Float16" not in vulkan.engine.target.capabilities:
        with pytest.raises(vkrun.UnsupportedError, match="shaderFloat16"):
            vkrun.load(code, device=vulkan)
        return
    kernel, on_device = vkrun.load(code, device=vulkan), vulkan.buffer(h)
    kernel(h, grid=1)
    kernel(on_device, grid=1)
    assert h.tolist() == on_device.numpy().tolist() == [3, 0, 6]


@pytest.mark.parametrize("target", ["vulkan1.0", "vulkan1.2", "vulkan1.3"])
def test_every_version_of_spirv(device, target):
    body = """layout(local_size_x_id = 0) in; layout(binding = 0) buffer O { uint o[]; };
    void main() { o[gl_LocalInvocationIndex] = 1; }"""
    out = np.zeros(4, np.uint32)
    vkrun.load(glsl(body, 0, flags=f"--target-env {target}"), spec={0: 3}, device=device)(
        out, grid=1
    )
    assert out.tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize(
    "need",
    [
        lambda device: vkrun.load(glsl(UNIFORM), device=device),
        lambda device: vkrun.load(
            glsl("void main() {}", flags="--target-env vulkan1.2"), device=device
        ),
        lambda device: device.buffer(4),
    ],
)
def test_auto_leaves_kompute_for_good_and_an_explicit_choice_refuses(driver, need):
    need_module("kp")
    with vkrun.Device() as device:
        add, c = vkrun.load(compiled(ADD), device=device), np.zeros(1, np.float32)
        add(1, 2, c, grid=1)
        assert (device.backend, c[0]) == ("kompute", 3)
        need(device)
        add(c, 2, c, grid=1)
        assert (device.backend, c[0]) == ("vulkan", 5)
    with vkrun.Device(backend="kompute") as device:
        with pytest.raises(
            vkrun.UnsupportedError,
            match=r"Kompute cannot be used: .*(uniform|SPIR-V 1.5|device memory)",
        ):
            need(device)
        assert device.backend == "kompute"


@pytest.mark.parametrize("backend", ["vulkan", "kompute"])
def test_the_cache_of_plans_is_bounded(driver, backend, monkeypatch):
    need_module("kp")
    with vkrun.Device(backend=backend) as device:
        plans = device.engine.queue.planner.plans
        add, arrays = (
            vkrun.load(compiled(ADD), device=device),
            [np.ones(n, np.float32) for n in range(1, 8)],
        )
        add(*[np.ones(1, np.float32)] * 3, grid=1)
        monkeypatch.setattr(plan_cache, "MAX_BYTES", plans._bytes * 39 // 10)
        for x in arrays * 2:
            add(x, x, x, grid=1)
        assert all((x == 4).all() for x in arrays)
        assert len(plans) == 4
        del add
        assert not plans


def count_plans_built(device, monkeypatch):
    launcher, built = device.engine.backends.launcher, []
    prepare = launcher.prepare
    monkeypatch.setattr(launcher, "prepare", lambda *given: built.append(1) or prepare(*given))
    return built


def test_a_loop_over_many_buffers_builds_each_plan_once(vulkan, monkeypatch):
    add, built = vkrun.load(compiled(ADD), device=vulkan), count_plans_built(vulkan, monkeypatch)
    buffers = [vulkan.buffer(np.full(4, number, np.float32)) for number in range(1100)]
    for x in buffers * 2:
        add(x, x, x, grid=1)
    assert len(built) == len(buffers)
    assert [x.numpy()[0] for x in buffers] == [4 * number for number in range(1100)]


def test_a_loop_that_is_just_too_long_for_the_cache_rebuilds_few_plans(vulkan, monkeypatch):
    add, built = vkrun.load(compiled(ADD), device=vulkan), count_plans_built(vulkan, monkeypatch)
    buffers = [vulkan.buffer(np.ones(4, np.float32)) for _ in range(130)]
    for x in buffers[:125]:
        add(x, x, x, grid=1)
    monkeypatch.setattr(plan_cache, "MAX_BYTES", vulkan.engine.queue.planner.plans._bytes)
    for x in buffers[125:] + buffers * 5:
        add(x, x, x, grid=1)
    assert 0 < len(built) - 130 < 5 * 130 / 3
    assert all((x.numpy() == 64).all() for x in buffers)


def test_a_dropped_buffer_takes_only_its_own_plans_along(vulkan, monkeypatch):
    add, built = vkrun.load(compiled(ADD), device=vulkan), count_plans_built(vulkan, monkeypatch)
    kept = vulkan.buffer(np.ones(4, np.float32))
    for _ in range(5):
        add(kept, kept, kept, grid=1)
        add(kept, kept, vulkan.buffer(16), grid=1)
    vulkan.synchronize()  # A buffer that is dropped while the device is busy is freed later.
    assert (len(built), len(vulkan.engine.queue.planner.plans)) == (6, 1)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_objects_can_be_dropped_in_any_order(driver, order):
    device = vkrun.Device(backend="vulkan")
    objects = [
        device,
        vkrun.load(compiled(SCALE), device=device),
        device.buffer(np.ones(4, np.float32)),
    ]
    engine = device.engine
    objects[1](objects[2], grid=1, push={"factor": 2})
    result = objects[2].numpy()
    objects[1](objects[2], grid=1, push={"factor": 2})
    del device
    for index in order:
        assert not engine.context.lock.is_closed
        objects[index] = None
    assert engine.context.lock.is_closed
    assert result.tolist() == [2] * 4


def test_a_closed_device_and_a_foreign_buffer_are_errors(driver):
    with vkrun.Device() as one, vkrun.Device() as other:
        scale, x = vkrun.load(compiled(SCALE), device=one), np.ones(4, np.float32)
        scale(x, grid=1, push={"factor": 2})
        buffer = other.buffer(x)
        with pytest.raises(vkrun.InputError, match="another device"):
            scale(buffer, grid=1, push={"factor": 2})
    for use in buffer.numpy, one.synchronize, lambda: scale(x, grid=1, push={"factor": 2}):
        with pytest.raises(vkrun.InputError, match="closed"):
            use()


def test_kernels_outlive_kompute_s_manager(driver, monkeypatch):
    need_module("kp")
    monkeypatch.setattr(kompute, "_OBJECTS_PER_MANAGER", 6)
    with vkrun.Device(backend="kompute") as device:
        first = device.engine.backends.launcher.manager
        add, scale = (vkrun.load(compiled(path), device=device) for path in (ADD, SCALE))
        x = np.ones(4, np.float32)
        for factor in range(1, 6):
            add(x, x, x, grid=1)
            scale(x, grid=1, push={"factor": factor})
        assert device.engine.backends.launcher.manager is not first
        del first
    assert (x == 32 * 120).all()


def test_a_buffer_cannot_be_copied_into_a_second_owner(vulkan):
    with pytest.raises(vkrun.InputError, match="cannot be copied"):
        copy.copy(vulkan.buffer(4))


@pytest.mark.parametrize(("place", "feature"), [("a", "Buffer"), ("s", "Shared")])
def test_float_atomics_need_their_exact_feature(device, place, feature):
    code = glsl(
        f"""layout(binding = 0) buffer A {{ float a; }}; shared float s;
        void main() {{ s = a; a = atomicExchange({place}, 1.0) + 1; }}""",
        extensions="EXT_shader_atomic_float",
    )
    feature, a = f"shader{feature}Float32Atomics", np.full(1, 4, np.float32)
    assert vkrun.reflect(code).entry_points[0].features == {feature}
    if feature in device.engine.target.features:
        vkrun.load(code, device=device)(a, grid=1)
        assert (a[0], device.backend) == (5, "vulkan")
    else:
        with pytest.raises(vkrun.UnsupportedError, match=feature):
            vkrun.load(code, device=device)


@pytest.mark.slow
def test_an_interrupt_loses_no_queued_launch(driver):
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    with vkrun.Device(backend="vulkan") as device:
        add, ones = vkrun.load(compiled(ADD), device=device), device.buffer(np.ones(1, np.float32))
        x = device.buffer(np.zeros(1, np.float32))
        add(x, ones, x, grid=1)
        for attempt in range(60):
            before, returned = x.numpy()[0], 0
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-3 + attempt * 1e-4)
                while returned < 100_000:
                    add(x, ones, x, grid=1)
                    returned += 1
            except KeyboardInterrupt:
                assert x.numpy()[0] - before - returned in (0, 1)
    signal.signal(signal.SIGALRM, previous)
