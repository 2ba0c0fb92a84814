"""Kernels whose capabilities are not enough: each also needs a feature of the device or a format.

The validation layer sees it if one runs without that.
"""

import numpy as np
import pytest

import vkrun
from tests import support

pytestmark = pytest.mark.usefixtures("in_empty_folder")


def loaded(device, feature, body, extensions=""):
    """The kernel, if the device has the feature. Otherwise the device must refuse it by name."""
    code = support.glsl(body, 1, extensions)
    if feature in device.engine.target.features:
        return vkrun.load(code, device=device)
    with pytest.raises(vkrun.UnsupportedError, match=f"{feature}|shader_clock"):
        vkrun.load(code, device=device)
    pytest.skip(f"{device.name} has no {feature}")


@pytest.mark.parametrize(
    ("feature", "extension", "clock"),
    [
        ("shaderSubgroupClock", "ARB_shader_clock", "clock2x32ARB"),
        ("shaderDeviceClock", "EXT_shader_realtime_clock", "clockRealtime2x32EXT"),
    ],
)
def test_a_clock(device, feature, extension, clock):
    body = f"layout(binding = 0) buffer T {{ uvec2 ticks; }}; void main() {{ ticks = {clock}(); }}"
    loaded(device, feature, body, extension)(ticks := np.zeros(2, "u4"), grid=1)
    assert ticks.any()


def test_an_atomic_exchange_in_an_image_of_floats(device):
    body = """layout(binding = 0, r32f) uniform image2D picture;
        void main() { imageAtomicExchange(picture, ivec2(1, 0), 2.5); }"""
    assert ("shaderImageFloat32Atomics" in device.engine.target.features) == (
        "llvmpipe" in device.name
    )
    loaded(device, "shaderImageFloat32Atomics", body)(picture := np.ones((1, 2), "f4"), grid=1)
    assert picture.tolist() == [[1, 2.5]]


@pytest.mark.parametrize(
    ("kind", "place", "shape"), [("image2D", "ivec2(1, 0)", (1, 2)), ("imageBuffer", "1", (2,))]
)
def test_reading_images_whose_formats_are_not_declared(device, kind, place, shape):
    """Two share a type in the module, and not a format. SwiftShader crashes on such a type."""
    body = f"""layout(binding = 0) readonly uniform {kind} singles;
        layout(binding = 1) readonly uniform {kind} halves[2];
        layout(binding = 2, r32f) writeonly uniform {kind} sum;
        void main() {{
          imageStore(sum, {place}, imageLoad(singles, {place}) + imageLoad(halves[1], {place}));
        }}"""
    add = vkrun.load(support.glsl(body, 1, "EXT_shader_image_load_formatted"), device=device)
    singles, total = np.array([3, 4], "f4").reshape(shape), np.zeros(shape, "f4")
    halves = np.full((*shape, 4), 0.5, "f2")
    add(singles, halves * 0, halves, total, grid=1)
    assert total.ravel().tolist() == [0, 4.5]
