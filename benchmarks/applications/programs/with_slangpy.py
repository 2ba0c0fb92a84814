"""SlangPy: an element-wise call on tensors, its derivative, and a write to a texture."""

import numpy as np
import slangpy as spy

SOURCE = """
[Differentiable] float cubic(float x) { return x * x * x + 2 * x; }
float4 flipped(float4 colour) { return 1 - colour; }
"""
device = spy.create_device(spy.DeviceType.vulkan)
module = spy.Module.load_from_source(device, "example", SOURCE)
values = np.linspace(-1, 1, 100, dtype=np.float32)
x = spy.Tensor.from_numpy(device, values).with_grads(zero=True)
y = module.cubic(x).with_grads()
np.testing.assert_allclose(y.to_numpy(), values**3 + 2 * values, atol=1e-5)
y.grad.storage.copy_from_numpy(np.ones(100, np.float32))
module.cubic.bwds(x, _result=y)
np.testing.assert_allclose(x.grad.to_numpy(), 3 * values**2 + 2, atol=1e-5)

pixels = np.random.default_rng(0).random((9, 12, 4), np.float32)
usage = spy.TextureUsage.shader_resource | spy.TextureUsage.unordered_access
before, after = (
    device.create_texture(
        width=12, height=9, format=spy.Format.rgba32_float, usage=usage, data=pixels
    )
    for _ in "ab"
)
module.flipped(before, _result=after)
np.testing.assert_allclose(after.to_numpy(), 1 - pixels, atol=1e-6)
device.close()
print("ok")
