"""A wgpu program: dynamic offsets into one uniform buffer, then an indirect grid."""

import os

os.environ.setdefault("WGPU_BACKEND_TYPE", "Vulkan")
import numpy as np
import wgpu

SOURCE = """
@group(0) @binding(0) var<storage, read_write> values: array<u32>;
@group(0) @binding(1) var<uniform> step: vec4<u32>;
@group(1) @binding(0) var<storage, read_write> out: array<u32>;

@compute @workgroup_size(64) fn advance(@builtin(global_invocation_id) id: vec3<u32>) {
    values[id.x] = values[id.x] * step.x + step.y;
    if (id.x == 0u) { out[0] = 2u; out[1] = 1u; out[2] = 1u; }
}
@compute @workgroup_size(64) fn fold(@builtin(global_invocation_id) id: vec3<u32>) {
    out[id.x] = values[id.x] + values[255u - id.x] * 3u;
}
"""
wanted = os.environ.get("HOST_DEVICE", "")
adapter = next(x for x in wgpu.gpu.enumerate_adapters_sync() if wanted in x.info["device"])
device = adapter.request_device_sync()
start, steps = np.arange(256, dtype=np.uint32), np.zeros((2, 64), np.uint32)
steps[:, :2] = [2, 1], [3, 5]
values = device.create_buffer_with_data(data=start, usage="STORAGE")
uniforms = device.create_buffer_with_data(data=steps, usage="UNIFORM")
grid = device.create_buffer(size=12, usage="STORAGE|INDIRECT")
folded = device.create_buffer(size=512, usage="STORAGE|COPY_SRC")

storage, dynamic = {"type": "storage"}, {"type": "uniform", "has_dynamic_offset": True}
layouts = [
    device.create_bind_group_layout(
        entries=[{"binding": n, "visibility": "COMPUTE", "buffer": x} for n, x in enumerate(kinds)]
    )
    for kinds in ([storage, dynamic], [storage])
]
layout = device.create_pipeline_layout(bind_group_layouts=layouts)
module = device.create_shader_module(code=SOURCE)


def pipeline(entry):
    compute = {"module": module, "entry_point": entry}
    return device.create_compute_pipeline(layout=layout, compute=compute)


def group(number, *ranges):
    entries = [
        {"binding": n, "resource": {"buffer": buffer, "offset": 0, "size": size}}
        for n, (buffer, size) in enumerate(ranges)
    ]
    return device.create_bind_group(layout=layouts[number], entries=entries)


encoder = device.create_command_encoder()
work, shared = encoder.begin_compute_pass(), group(0, (values, 1024), (uniforms, 16))
work.set_pipeline(pipeline("advance"))
work.set_bind_group(1, group(1, (grid, 12)))
for number in range(2):
    work.set_bind_group(0, shared, [256 * number])
    work.dispatch_workgroups(4)
work.set_pipeline(pipeline("fold"))
work.set_bind_group(1, group(1, (folded, 512)))
work.dispatch_workgroups_indirect(grid, 0)
work.end()
device.queue.submit([encoder.finish()])
print(*np.frombuffer(device.queue.read_buffer(folded), np.uint32))
