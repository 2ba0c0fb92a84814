"""wgpu: dynamic offsets into one uniform buffer, then a grid that a dispatch has written."""

import os

os.environ.setdefault("WGPU_BACKEND_TYPE", "Vulkan")
import numpy as np
import wgpu

SOURCE = """
@group(0) @binding(0) var<storage, read_write> values: array<u32>;
@group(0) @binding(1) var<uniform> step: vec4<u32>;
@group(1) @binding(0) var<storage, read_write> out: array<u32>;
var<workgroup> total: atomic<u32>;

@compute @workgroup_size(64) fn advance(@builtin(global_invocation_id) id: vec3<u32>) {
    // The last workgroup leans on WebGPU's bounds checks.
    values[id.x] = values[id.x] * step.x + step.y;
    if (id.x == 0u) { out[0] = (arrayLength(&values) + 63u) / 64u; out[1] = 1u; out[2] = 1u; }
}
@compute @workgroup_size(64) fn sum(@builtin(global_invocation_id) id: vec3<u32>) {
    if (id.x % 64u == 0u) { atomicStore(&total, 0u); }
    workgroupBarrier();
    if (id.x < arrayLength(&values)) { atomicAdd(&total, values[id.x]); }
    workgroupBarrier();
    if (id.x % 64u == 0u) { out[id.x / 64u] = atomicLoad(&total); }
}
"""
device = wgpu.gpu.request_adapter_sync().request_device_sync()
start, steps = np.arange(250, dtype=np.uint32), np.zeros((3, 64), np.uint32)
steps[:, :2] = [2, 1], [3, 5], [1, 7]
values = device.create_buffer_with_data(data=start, usage="STORAGE")
uniforms = device.create_buffer_with_data(data=steps, usage="UNIFORM")
grid = device.create_buffer(size=12, usage="STORAGE|INDIRECT")
sums = device.create_buffer(size=16, usage="STORAGE|COPY_SRC")

storage, dynamic = {"type": "storage"}, {"type": "uniform", "has_dynamic_offset": True}
layouts = [
    device.create_bind_group_layout(
        entries=[
            {"binding": i, "visibility": "COMPUTE", "buffer": kind} for i, kind in enumerate(kinds)
        ]
    )
    for kinds in ([storage, dynamic], [storage])
]
layout, module = (
    device.create_pipeline_layout(bind_group_layouts=layouts),
    device.create_shader_module(code=SOURCE),
)


def group(number, *ranges):
    entries = [
        {"binding": i, "resource": {"buffer": b, "offset": 0, "size": n}}
        for i, (b, n) in enumerate(ranges)
    ]
    return device.create_bind_group(layout=layouts[number], entries=entries)


encoder = device.create_command_encoder()
work, shared = encoder.begin_compute_pass(), group(0, (values, 1000), (uniforms, 16))
work.set_pipeline(
    device.create_compute_pipeline(
        layout=layout, compute={"module": module, "entry_point": "advance"}
    )
)
work.set_bind_group(1, group(1, (grid, 12)))
for number in range(3):
    work.set_bind_group(0, shared, [256 * number])
    work.dispatch_workgroups(4)
work.set_pipeline(
    device.create_compute_pipeline(layout=layout, compute={"module": module, "entry_point": "sum"})
)
work.set_bind_group(1, group(1, (sums, 16)))
work.dispatch_workgroups_indirect(grid, 0)
work.end()
device.queue.submit([encoder.finish()])

expected = np.add.reduceat((start * 2 + 1) * 3 + 12, [0, 64, 128, 192])
np.testing.assert_array_equal(np.frombuffer(device.queue.read_buffer(sums), np.uint32), expected)
print("ok")
