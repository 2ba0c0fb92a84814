"""wgpu-py, with its pipelines, bind groups and buffers made once."""

import numpy as np
import wgpu

from contestants.job import CHAIN_LAUNCHES, ROW_GROUPS, Array, Job, Launch

_ADD = """
@group(0) @binding(0) var<storage, read> a: array<vec4f>;
@group(0) @binding(1) var<storage, read> b: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> c: array<vec4f>;
@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
  let i = id.y * %du + id.x;
  c[i] = a[i] + %d.0 * b[i];
}"""
_ACCUMULATE = """
@group(0) @binding(0) var<storage, read_write> a: array<vec4f>;
@group(0) @binding(1) var<storage, read> b: array<vec4f>;
@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) { a[id.x] += b[id.x]; }"""


class Contestant:
    def __init__(self, way: str) -> None:
        adapter = wgpu.gpu.request_adapter_sync(power_preference="high-performance")
        self._device = adapter.request_device_sync()
        self.device_name = adapter.info["device"]

    def prepare(self, job: Job) -> Launch:
        device, usage, size, grid = self._device, wgpu.BufferUsage, job.bytes, job.grid
        buffers = [
            device.create_buffer(size=size, usage=usage.STORAGE | usage.COPY_SRC | usage.COPY_DST)
            for _ in range(2 if job.is_chain else 3)
        ]
        result = buffers[0 if job.is_chain else 2]
        # Keeping this saves the allocation, the submit and the copy of `queue.read_buffer`.
        readback = device.create_buffer(size=size, usage=usage.MAP_READ | usage.COPY_DST)
        sources = [
            _ACCUMULATE if job.is_chain else _ADD % (ROW_GROUPS * 64, f) for f in job.factors
        ]
        kernels = [self._compile(source, buffers) for source in sources]
        dispatches = range(CHAIN_LAUNCHES if job.is_chain else 1)

        def launch(a: Array, b: Array, c: Array, kernel: int) -> None:
            pipeline, group = kernels[kernel]
            device.queue.write_buffer(buffers[0], 0, a)
            device.queue.write_buffer(buffers[1], 0, b)
            encoder = device.create_command_encoder()
            compute = encoder.begin_compute_pass()
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, group)
            for _ in dispatches:
                compute.dispatch_workgroups(*grid)
            compute.end()
            encoder.copy_buffer_to_buffer(result, 0, readback, 0, size)
            device.queue.submit([encoder.finish()])
            readback.map_sync(wgpu.MapMode.READ)
            c[:] = np.frombuffer(readback.read_mapped(copy=False), np.float32)
            readback.unmap()

        return launch

    def _compile(
        self, source: str, buffers: list[wgpu.GPUBuffer]
    ) -> tuple[wgpu.GPUComputePipeline, wgpu.GPUBindGroup]:
        stage = {"module": self._device.create_shader_module(code=source), "entry_point": "main"}
        pipeline = self._device.create_compute_pipeline(layout="auto", compute=stage)
        entries = [{"binding": i, "resource": {"buffer": each}} for i, each in enumerate(buffers)]
        layout = pipeline.get_bind_group_layout(0)
        return pipeline, self._device.create_bind_group(layout=layout, entries=entries)
