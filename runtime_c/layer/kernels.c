/* Shader modules, compute pipelines and shader objects, their names, and which one is bound. */
#include "channel.h"

static VkResult CreateShaderModule(VkDevice handle, const VkShaderModuleCreateInfo *info,
                                   const VkAllocationCallbacks *host, VkShaderModule *out) {
  Device *device = device_of(handle);
  VkResult result = device->CreateShaderModule(handle, info, host, out);
  if (!result)
    REPORT_DATA(device, "module", info->pCode, info->codeSize, *out);
  return result;
}

/* Reports a pipeline or a shader object. `chain` may require a size of subgroups. */
static void report_kernel(Device *device, VkObjectType type, uint64_t kernel, VkShaderModule module,
                          const char *entry, const VkSpecializationInfo *constants,
                          const void *chain) {
  const VkPipelineShaderStageRequiredSubgroupSizeCreateInfo *subgroups =
      find_structure(chain, VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO);
  REPORT_DATA(device, "kernel", entry, entry ? strlen(entry) : 0, type, kernel, module,
              subgroups ? subgroups->requiredSubgroupSize : 0);
  for (uint32_t i = 0; constants && i < constants->mapEntryCount; i++) {
    VkSpecializationMapEntry each = constants->pMapEntries[i];
    if (each.offset <= constants->dataSize && each.size <= constants->dataSize - each.offset)
      REPORT_DATA(device, "kernel_constant", (const char *)constants->pData + each.offset,
                  each.size, type, kernel, each.constantID);
  }
}

static VkResult CreateComputePipelines(VkDevice handle, VkPipelineCache cache, uint32_t count,
                                       const VkComputePipelineCreateInfo *infos,
                                       const VkAllocationCallbacks *host, VkPipeline *out) {
  Device *device = device_of(handle);
  VkResult result = device->CreateComputePipelines(handle, cache, count, infos, host, out);
  for (uint32_t i = 0; i < count; i++) {
    if (!out[i]) /* Some may have been made even if the call has failed. */
      continue;
    const VkPipelineShaderStageCreateInfo *stage = &infos[i].stage;
    report_kernel(device, VK_OBJECT_TYPE_PIPELINE, out[i], stage->module, stage->pName,
                  stage->pSpecializationInfo, stage->pNext);
    const VkStructureType chosen = VK_STRUCTURE_TYPE_PIPELINE_ROBUSTNESS_CREATE_INFO;
    const VkPipelineRobustnessCreateInfo *robustness = find_structure(stage->pNext, chosen);
    if (robustness || (robustness = find_structure(infos[i].pNext, chosen)))
      REPORT(device, "kernel_robustness", VK_OBJECT_TYPE_PIPELINE, out[i],
             robustness->storageBuffers, robustness->images);
    const VkShaderModuleCreateInfo *module =
        find_structure(stage->pNext, VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO);
    if (module && !stage->module)
      REPORT_DATA(device, "kernel_code", module->pCode, module->codeSize, VK_OBJECT_TYPE_PIPELINE,
                  out[i]);
  }
  return result;
}

static VkResult CreateShadersEXT(VkDevice handle, uint32_t count, const VkShaderCreateInfoEXT *infos,
                                 const VkAllocationCallbacks *host, VkShaderEXT *out) {
  Device *device = device_of(handle);
  VkResult result = device->CreateShadersEXT(handle, count, infos, host, out);
  for (uint32_t i = 0; i < count; i++) {
    const VkShaderCreateInfoEXT *info = &infos[i];
    if (!out[i] || info->stage != VK_SHADER_STAGE_COMPUTE_BIT)
      continue;
    report_kernel(device, VK_OBJECT_TYPE_SHADER_EXT, out[i], 0, info->pName,
                  info->pSpecializationInfo, info->pNext);
    if (info->codeType == VK_SHADER_CODE_TYPE_SPIRV_EXT)
      REPORT_DATA(device, "kernel_code", info->pCode, info->codeSize, VK_OBJECT_TYPE_SHADER_EXT,
                  out[i]);
  }
  return result;
}

static void report_name(Device *device, VkObjectType type, uint64_t object, const char *name) {
  if (type == VK_OBJECT_TYPE_PIPELINE || type == VK_OBJECT_TYPE_SHADER_EXT ||
      type == VK_OBJECT_TYPE_SHADER_MODULE)
    REPORT_DATA(device, "name", name, name ? strlen(name) : 0, type, object);
}

static VkResult SetDebugUtilsObjectNameEXT(VkDevice handle,
                                           const VkDebugUtilsObjectNameInfoEXT *info) {
  Device *device = device_of(handle);
  if (device->mode)
    report_name(device, info->objectType, info->objectHandle, info->pObjectName);
  return device->SetDebugUtilsObjectNameEXT ? device->SetDebugUtilsObjectNameEXT(handle, info)
                                            : VK_SUCCESS;
}

static VkResult DebugMarkerSetObjectNameEXT(VkDevice handle,
                                            const VkDebugMarkerObjectNameInfoEXT *info) {
  Device *device = device_of(handle);
  /* The two extensions number the types of Vulkan 1.0 alike. */
  report_name(device, info->objectType, info->object, info->pObjectName);
  return device->DebugMarkerSetObjectNameEXT(handle, info);
}

static void CmdBindPipeline(VkCommandBuffer commands, VkPipelineBindPoint point,
                            VkPipeline pipeline) {
  Device *device = device_of(commands);
  if (point == VK_PIPELINE_BIND_POINT_COMPUTE)
    REPORT(device, "bind_kernel", ID(commands), VK_OBJECT_TYPE_PIPELINE, pipeline);
  device->CmdBindPipeline(commands, point, pipeline);
}

static void CmdBindShadersEXT(VkCommandBuffer commands, uint32_t count,
                              const VkShaderStageFlagBits *stages, const VkShaderEXT *shaders) {
  Device *device = device_of(commands);
  for (uint32_t i = 0; i < count; i++)
    if (stages[i] == VK_SHADER_STAGE_COMPUTE_BIT)
      REPORT(device, "bind_kernel", ID(commands), VK_OBJECT_TYPE_SHADER_EXT, shaders ? shaders[i] : 0);
  device->CmdBindShadersEXT(commands, count, stages, shaders);
}

DESTROY_HOOK(ShaderModule, VK_OBJECT_TYPE_SHADER_MODULE)
DESTROY_HOOK(Pipeline, VK_OBJECT_TYPE_PIPELINE)
DESTROY_HOOK(ShaderEXT, VK_OBJECT_TYPE_SHADER_EXT)

const Hook kernel_hooks[] = {
    HOOK(CreateShaderModule, ANY_MODE),
    HOOK(DestroyShaderModule, ANY_MODE),
    HOOK(CreateComputePipelines, ANY_MODE),
    HOOK(DestroyPipeline, ANY_MODE),
    HOOK(CreateShadersEXT, ANY_MODE),
    HOOK(DestroyShaderEXT, ANY_MODE),
    HOOK(SetDebugUtilsObjectNameEXT, ANY_MODE),
    HOOK(DebugMarkerSetObjectNameEXT, ANY_MODE),
    HOOK(CmdBindPipeline, ANY_MODE),
    HOOK(CmdBindShadersEXT, ANY_MODE),
    {0},
};
