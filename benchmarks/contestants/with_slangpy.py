"""SlangPy, with its kernels and buffers made once, and one command encoder for each call."""

import numpy as np
import slangpy

from contestants.job import CHAIN_LAUNCHES, ROW_GROUPS, Array, Job, Launch

_ADD = """
StructuredBuffer<float4> a, b;
RWStructuredBuffer<float4> c;
[shader("compute")] [numthreads(64, 1, 1)]
void main(uint3 id: SV_DispatchThreadID) {
  uint i = id.y * %d + id.x;
  c[i] = a[i] + %d.0 * b[i];
}"""
_ACCUMULATE = """
RWStructuredBuffer<float4> a;
StructuredBuffer<float4> b;
[shader("compute")] [numthreads(64, 1, 1)]
void main(uint3 id: SV_DispatchThreadID) { a[id.x] += b[id.x]; }"""


class Contestant:
    def __init__(self, way: str) -> None:
        self._device = slangpy.Device(type=slangpy.DeviceType.vulkan, enable_hot_reload=False)
        self.device_name = self._device.info.adapter_name

    def prepare(self, job: Job) -> Launch:
        device, grid = self._device, slangpy.uint3(*job.grid)
        usage = slangpy.BufferUsage.shader_resource | slangpy.BufferUsage.unordered_access
        names = "ab" if job.is_chain else "abc"
        buffers = {name: device.create_buffer(size=job.bytes, usage=usage) for name in names}
        result = buffers["a" if job.is_chain else "c"]
        sources = [
            _ACCUMULATE if job.is_chain else _ADD % (ROW_GROUPS * 64, f) for f in job.factors
        ]
        kernels = [self._compile(source, buffers) for source in sources]
        dispatches = range(CHAIN_LAUNCHES if job.is_chain else 1)

        def launch(a: Array, b: Array, c: Array, kernel: int) -> None:
            encoder = device.create_command_encoder()
            encoder.upload_buffer_data(buffers["a"], 0, a)
            encoder.upload_buffer_data(buffers["b"], 0, b)
            with encoder.begin_compute_pass() as compute:
                compute.bind_pipeline(*kernels[kernel])
                for _ in dispatches:
                    compute.dispatch_compute(grid)
            device.submit_command_buffer(encoder.finish())
            c[:] = result.to_numpy().view(np.float32)

        return launch

    def _compile(
        self, source: str, buffers: dict[str, slangpy.Buffer]
    ) -> tuple[slangpy.ComputePipeline, slangpy.ShaderObject]:
        module = self._device.load_module_from_source(f"kernel{abs(hash(source))}", source)
        program = self._device.link_program([module], [module.entry_point("main")])
        arguments = self._device.create_root_shader_object(program)
        cursor = slangpy.ShaderCursor(arguments)
        for name, buffer in buffers.items():
            cursor[name] = buffer
        return self._device.create_compute_pipeline(program), arguments
