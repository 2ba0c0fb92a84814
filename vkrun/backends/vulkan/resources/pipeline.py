"""Compiling a shader into a compute pipeline."""

import contextlib
from collections.abc import Iterator

from vkrun.backends.protocol import Shader
from vkrun.backends.vulkan.driver import generated_constants as vk
from vkrun.backends.vulkan.driver.api import NULL, Handle, check, ffi, new
from vkrun.backends.vulkan.driver.device import LogicalDevice
from vkrun.backends.vulkan.resources.descriptors import SetLayout
from vkrun.base import cache

_FULL_SUBGROUPS = vk.PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
_EMPTY_CACHE_BYTES = 32
_OFF = vk.PIPELINE_ROBUSTNESS_BUFFER_BEHAVIOR_DISABLED
# SwiftShader checks every buffer unless vertex inputs are exempt too.
_UNCHECKED = new(
    "PipelineRobustnessCreateInfo", storageBuffers=_OFF, uniformBuffers=_OFF, vertexInputs=_OFF
)


class ComputePipeline:
    """A compute pipeline, with its layouts."""

    def __init__(self, device: LogicalDevice, shader: Shader) -> None:
        with contextlib.ExitStack() as owned:
            stage = vk.SHADER_STAGE_COMPUTE_BIT
            self.uses_addresses, self.addressed = shader.uses_addresses, shader.addressed
            self.push_bytes = shader.push_bytes
            self.workload = None
            if not device.adapter.quirks.is_dependable:  # It has a watchdog.
                from vkrun.backends.vulkan.resources.workload import Workload

                self.workload = Workload(shader.code)
            self.set_layout = SetLayout(device, shader.slots)
            owned.callback(self.set_layout.close)
            self.layout = device.create(
                "PipelineLayout",
                setLayoutCount=1,
                pSetLayouts=ffi.new("VkDescriptorSetLayout *", self.set_layout.handle),
                pushConstantRangeCount=1 if shader.push_bytes else 0,
                pPushConstantRanges=new(
                    "PushConstantRange", stageFlags=stage, size=shader.push_bytes
                ),
            )
            owned.callback(device.destroy, "PipelineLayout", self.layout)
            self.handle = _compile(device, shader, self.layout)
            owned.callback(device.destroy, "Pipeline", self.handle)
            self._owned = owned.pop_all()

    def close(self) -> None:
        self._owned.close()


def _compile(device: LogicalDevice, shader: Shader, layout: Handle) -> Handle:
    code = shader.code
    module = device.create(
        "ShaderModule", codeSize=len(code), pCode=ffi.from_buffer("uint32_t[]", code)
    )
    try:
        name = ffi.new("char[]", b"main")
        size = NULL
        if shader.subgroup_size:
            kind = "PipelineShaderStageRequiredSubgroupSizeCreateInfo"
            size = new(kind, requiredSubgroupSize=shader.subgroup_size)
        stage = new(
            "PipelineShaderStageCreateInfo",
            pNext=size,
            flags=_FULL_SUBGROUPS * shader.full_subgroups,
            stage=vk.SHADER_STAGE_COMPUTE_BIT,
            module=module,
            pName=name,
        )
        robustness = _UNCHECKED if shader.stays_in_bounds else NULL
        info = new("ComputePipelineCreateInfo", pNext=robustness, stage=stage[0], layout=layout)
        handle = ffi.new("VkPipeline *")
        with _stored_cache(device, code) as stored:
            result = device.call.CreateComputePipelines(
                device.handle, stored, 1, info, NULL, handle
            )
            check(result, "compile the kernel")
        return handle[0]
    finally:
        device.destroy("ShaderModule", module)


@contextlib.contextmanager
def _stored_cache(device: LogicalDevice, code: bytes) -> Iterator[Handle]:
    """Yield a pipeline cache, which is kept on disk if the driver puts anything in it."""
    section = f"pipelines-{bytes(device.adapter.properties.pipelineCacheUUID).hex()}"
    known = cache.fetch(section, code) or b""
    handle = device.create(
        "PipelineCache", initialDataSize=len(known), pInitialData=ffi.from_buffer(known)
    )
    try:
        yield handle
        size = ffi.new("size_t *")
        device.call.GetPipelineCacheData(device.handle, handle, size, NULL)
        if size[0] > max(len(known), _EMPTY_CACHE_BYTES):
            data = ffi.new("char[]", size[0])
            if device.call.GetPipelineCacheData(device.handle, handle, size, data) == vk.SUCCESS:
                cache.store(section, code, ffi.unpack(data, size[0]))
    finally:
        device.destroy("PipelineCache", handle)
