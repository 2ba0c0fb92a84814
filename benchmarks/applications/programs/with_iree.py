"""IREE: two dense layers, compiled for Vulkan and called twice."""

import ctypes as c
import uuid

import numpy as np
from iree import compiler, runtime

SOURCE = """
func.func @main(%x: tensor<32x64xf32>, %w: tensor<64x64xf32>) -> tensor<32x64xf32> {
  %zero = arith.constant dense<0.0> : tensor<32x64xf32>
  %y = linalg.matmul ins(%x, %w : tensor<32x64xf32>, tensor<64x64xf32>)
                     outs(%zero : tensor<32x64xf32>) -> tensor<32x64xf32>
  %h = math.sqrt %y : tensor<32x64xf32>
  %z = linalg.matmul ins(%h, %w : tensor<32x64xf32>, tensor<64x64xf32>)
                     outs(%zero : tensor<32x64xf32>) -> tensor<32x64xf32>
  return %z : tensor<32x64xf32>
}
"""


def first_device():
    """IREE hides a CPU device unless it is named by its UUID. Structures are 64-bit words here."""
    vulkan, instance, device = c.CDLL("libvulkan.so.1"), c.c_void_p(), c.c_void_p()
    application = (c.c_uint64 * 6)(0, 0, 0, 0, 0, 0x401000 << 32)
    assert not vulkan.vkCreateInstance(
        (c.c_uint64 * 8)(1, 0, 0, c.addressof(application)), None, c.byref(instance)
    )
    vulkan.vkEnumeratePhysicalDevices(instance, c.byref(c.c_uint32(1)), c.byref(device))
    identity = (c.c_uint64 * 8)(1000071004)
    vulkan.vkGetPhysicalDeviceProperties2(
        device, (c.c_uint64 * 128)(1000059001, c.addressof(identity))
    )
    vulkan.vkDestroyInstance(instance, None)
    return f"vulkan://{uuid.UUID(bytes=bytes(identity)[16:32])}"


config = runtime.Config(device=runtime.get_driver("vulkan").create_device_by_uri(first_device()))
compiled = compiler.compile_str(SOURCE, target_backends=["vulkan-spirv"])
module = runtime.load_vm_module(runtime.VmModule.copy_buffer(config.vm_instance, compiled), config)
rng = np.random.default_rng(0)
for _ in range(2):
    x, w = rng.random((32, 64), np.float32), rng.random((64, 64), np.float32)
    np.testing.assert_allclose(module.main(x, w).to_host(), np.sqrt(x @ w) @ w, rtol=1e-3)
print("ok")
