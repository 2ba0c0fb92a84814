"""A WebGPU program that knows nothing of vkrun. It reverses eight numbers, and lacks a barrier."""

import numpy as np
from wgpu.utils.compute import compute_with_buffers

SHADER = """
@group(0) @binding(0) var<storage, read> x: array<i32>;
@group(0) @binding(1) var<storage, read_write> y: array<i32>;
var<workgroup> tile: array<i32, 8>;

@compute @workgroup_size(8)
fn main(@builtin(local_invocation_index) i: u32) {
    tile[i] = x[i];
    y[i] = tile[7 - i];
}
"""
results = compute_with_buffers({0: np.arange(8, dtype=np.int32)}, {1: (8, "i")}, SHADER, n=1)
print(results[1].tolist())
