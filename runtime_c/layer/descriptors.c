/* Descriptor sets, push descriptors and push constants. Every way to write descriptors is reported
 * as the same message. */
#include "channel.h"

/* An update template, which is kept because the data of an update cannot be read without it. */
typedef struct Template {
  struct Template *next;
  VkDescriptorUpdateTemplate handle;
  VkPipelineBindPoint point;
  uint32_t count;
  VkDescriptorUpdateTemplateEntry entries[];
} Template;

/* Where descriptors go: to a set, or pushed to a command buffer as the set of this number. */
typedef struct {
  VkDescriptorSet set;
  VkCommandBuffer commands;
  VkPipelineLayout layout;
  uint32_t number;
} Destination;

static bool is_buffer(VkDescriptorType type) {
  return VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER <= type && type <= VK_DESCRIPTOR_TYPE_STORAGE_BUFFER_DYNAMIC;
}

static bool is_texel_buffer(VkDescriptorType type) {
  return type == VK_DESCRIPTOR_TYPE_UNIFORM_TEXEL_BUFFER || type == VK_DESCRIPTOR_TYPE_STORAGE_TEXEL_BUFFER;
}

static bool is_image_or_sampler(VkDescriptorType type) {
  return VK_DESCRIPTOR_TYPE_SAMPLER <= type && type <= VK_DESCRIPTOR_TYPE_STORAGE_IMAGE;
}

/* Reports the descriptors that an entry finds in `data`, as three words each. Those of an inline
 * uniform block are its bytes. */
static void report_write(Device *device, Destination to, VkDescriptorUpdateTemplateEntry entry,
                         const void *data) {
  VkDescriptorType type = entry.descriptorType;
  const char *item = (const char *)data + entry.offset;
  bool is_inline = type == VK_DESCRIPTOR_TYPE_INLINE_UNIFORM_BLOCK;
  uint64_t(*words)[3] = is_inline ? NULL : calloc(entry.descriptorCount, sizeof *words);
  for (uint32_t i = 0; words && i < entry.descriptorCount; i++, item += entry.stride) {
    if (is_buffer(type)) {
      memcpy(words[i], item, sizeof(VkDescriptorBufferInfo));
    } else if (is_texel_buffer(type)) {
      memcpy(words[i], item, sizeof(VkBufferView));
    } else if (is_image_or_sampler(type)) {
      VkDescriptorImageInfo image;
      memcpy(&image, item, sizeof image);
      words[i][0] = image.sampler, words[i][1] = image.imageView, words[i][2] = image.imageLayout;
    }
  }
  const void *bytes = is_inline ? (const void *)item : words;
  size_t size = is_inline ? entry.descriptorCount : words ? entry.descriptorCount * sizeof *words : 0;
  if (to.commands)
    REPORT_DATA(device, "push_descriptors", bytes, size, ID(to.commands), to.layout, to.number,
                entry.dstBinding, entry.dstArrayElement, type);
  else
    REPORT_DATA(device, "write_descriptors", bytes, size, to.set, entry.dstBinding,
                entry.dstArrayElement, type);
  free(words);
}

static void report_writes(Device *device, Destination to, uint32_t count,
                          const VkWriteDescriptorSet *writes) {
  for (const VkWriteDescriptorSet *write = writes; write < writes + count; write++) {
    VkDescriptorType type = write->descriptorType;
    VkDescriptorUpdateTemplateEntry entry = {write->dstBinding, write->dstArrayElement,
                                             write->descriptorCount, .descriptorType = type};
    const VkWriteDescriptorSetInlineUniformBlock *block =
        find_structure(write, VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET_INLINE_UNIFORM_BLOCK);
    const void *data = block ? block->pData : NULL;
    if (is_buffer(type))
      data = write->pBufferInfo, entry.stride = sizeof *write->pBufferInfo;
    else if (is_texel_buffer(type))
      data = write->pTexelBufferView, entry.stride = sizeof *write->pTexelBufferView;
    else if (is_image_or_sampler(type))
      data = write->pImageInfo, entry.stride = sizeof *write->pImageInfo;
    to.set = write->dstSet;
    if (data)
      report_write(device, to, entry, data);
  }
}

static Template **link_to(Device *device, VkDescriptorUpdateTemplate handle) {
  Template **link = &device->templates;
  while (*link && (*link)->handle != handle)
    link = &(*link)->next;
  return link;
}

static void report_template(Device *device, Destination to, VkDescriptorUpdateTemplate handle,
                            const void *data) {
  pthread_mutex_lock(&device->channel.lock);
  const Template *template = *link_to(device, handle);
  if (template && (!to.commands || template->point == VK_PIPELINE_BIND_POINT_COMPUTE))
    for (uint32_t i = 0; i < template->count; i++)
      report_write(device, to, template->entries[i], data);
  pthread_mutex_unlock(&device->channel.lock);
}

static VkResult CreateDescriptorUpdateTemplate(VkDevice handle,
                                               const VkDescriptorUpdateTemplateCreateInfo *info,
                                               const VkAllocationCallbacks *host,
                                               VkDescriptorUpdateTemplate *out) {
  Device *device = device_of(handle);
  size_t size = info->descriptorUpdateEntryCount * sizeof *info->pDescriptorUpdateEntries;
  Template *template = malloc(sizeof *template + size);
  VkResult result = template ? device->CreateDescriptorUpdateTemplate(handle, info, host, out)
                             : VK_ERROR_OUT_OF_HOST_MEMORY;
  if (result) {
    free(template);
    return result;
  }
  pthread_mutex_lock(&device->channel.lock);
  *template = (Template){device->templates, *out, info->pipelineBindPoint, info->descriptorUpdateEntryCount};
  if (size)
    memcpy(template->entries, info->pDescriptorUpdateEntries, size);
  device->templates = template;
  pthread_mutex_unlock(&device->channel.lock);
  return VK_SUCCESS;
}

static void DestroyDescriptorUpdateTemplate(VkDevice handle, VkDescriptorUpdateTemplate object,
                                            const VkAllocationCallbacks *host) {
  Device *device = device_of(handle);
  pthread_mutex_lock(&device->channel.lock);
  Template **link = link_to(device, object), *template = *link;
  if (template)
    *link = template->next;
  pthread_mutex_unlock(&device->channel.lock);
  free(template);
  device->DestroyDescriptorUpdateTemplate(handle, object, host);
}

static VkResult CreateDescriptorSetLayout(VkDevice handle, const VkDescriptorSetLayoutCreateInfo *info,
                                          const VkAllocationCallbacks *host, VkDescriptorSetLayout *out) {
  Device *device = device_of(handle);
  VkResult result = device->CreateDescriptorSetLayout(handle, info, host, out);
  if (result)
    return result;
  REPORT(device, "set_layout", *out);
  const VkDescriptorSetLayoutBindingFlagsCreateInfo *flags =
      find_structure(info, VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_BINDING_FLAGS_CREATE_INFO);
  for (uint32_t i = 0; i < info->bindingCount; i++) {
    VkDescriptorSetLayoutBinding each = info->pBindings[i];
    bool has_samplers = each.pImmutableSamplers && (each.descriptorType == VK_DESCRIPTOR_TYPE_SAMPLER ||
                         each.descriptorType == VK_DESCRIPTOR_TYPE_COMBINED_IMAGE_SAMPLER);
    REPORT_DATA(device, "set_layout_binding", each.pImmutableSamplers,
                has_samplers ? each.descriptorCount * sizeof(VkSampler) : 0, *out, each.binding,
                each.descriptorType, each.descriptorCount,
                flags && i < flags->bindingCount ? flags->pBindingFlags[i] : 0);
  }
  return VK_SUCCESS;
}

static VkResult CreatePipelineLayout(VkDevice handle, const VkPipelineLayoutCreateInfo *info,
                                     const VkAllocationCallbacks *host, VkPipelineLayout *out) {
  Device *device = device_of(handle);
  VkResult result = device->CreatePipelineLayout(handle, info, host, out);
  if (!result)
    REPORT_DATA(device, "pipeline_layout", info->pSetLayouts,
                info->setLayoutCount * sizeof *info->pSetLayouts, *out);
  return result;
}

static VkResult AllocateDescriptorSets(VkDevice handle, const VkDescriptorSetAllocateInfo *info,
                                       VkDescriptorSet *out) {
  Device *device = device_of(handle);
  VkResult result = device->AllocateDescriptorSets(handle, info, out);
  for (uint32_t i = 0; !result && i < info->descriptorSetCount; i++)
    REPORT(device, "descriptor_set", out[i], info->descriptorPool, info->pSetLayouts[i]);
  return result;
}

static VkResult FreeDescriptorSets(VkDevice handle, VkDescriptorPool pool, uint32_t count,
                                   const VkDescriptorSet *sets) {
  Device *device = device_of(handle);
  REPORT_DATA(device, "free_descriptor_sets", sets, count * sizeof *sets, pool);
  return device->FreeDescriptorSets(handle, pool, count, sets);
}

static VkResult ResetDescriptorPool(VkDevice handle, VkDescriptorPool pool,
                                    VkDescriptorPoolResetFlags flags) {
  Device *device = device_of(handle);
  REPORT(device, "reset_descriptor_pool", pool);
  return device->ResetDescriptorPool(handle, pool, flags);
}

static void DestroyDescriptorPool(VkDevice handle, VkDescriptorPool pool,
                                  const VkAllocationCallbacks *host) {
  Device *device = device_of(handle);
  REPORT(device, "reset_descriptor_pool", pool);
  device->DestroyDescriptorPool(handle, pool, host);
}

static void UpdateDescriptorSets(VkDevice handle, uint32_t write_count,
                                 const VkWriteDescriptorSet *writes, uint32_t copy_count,
                                 const VkCopyDescriptorSet *copies) {
  Device *device = device_of(handle);
  report_writes(device, (Destination){0}, write_count, writes);
  for (const VkCopyDescriptorSet *x = copies; x < copies + copy_count; x++)
    REPORT(device, "copy_descriptors", x->srcSet, x->srcBinding, x->srcArrayElement, x->dstSet,
           x->dstBinding, x->dstArrayElement, x->descriptorCount);
  device->UpdateDescriptorSets(handle, write_count, writes, copy_count, copies);
}

static void UpdateDescriptorSetWithTemplate(VkDevice handle, VkDescriptorSet set,
                                            VkDescriptorUpdateTemplate template, const void *data) {
  Device *device = device_of(handle);
  report_template(device, (Destination){.set = set}, template, data);
  device->UpdateDescriptorSetWithTemplate(handle, set, template, data);
}

static void report_sets(Device *device, VkCommandBuffer commands, uint32_t first, uint32_t count,
                        const VkDescriptorSet *sets, uint32_t offset_count, const uint32_t *offsets) {
  if (offset_count)
    REPORT_DATA(device, "dynamic_offsets", offsets, offset_count * sizeof *offsets, ID(commands));
  REPORT_DATA(device, "bind_sets", sets, count * sizeof *sets, ID(commands), first);
}

static void CmdBindDescriptorSets(VkCommandBuffer commands, VkPipelineBindPoint point,
                                  VkPipelineLayout layout, uint32_t first, uint32_t count,
                                  const VkDescriptorSet *sets, uint32_t offset_count,
                                  const uint32_t *offsets) {
  Device *device = device_of(commands);
  if (point == VK_PIPELINE_BIND_POINT_COMPUTE)
    report_sets(device, commands, first, count, sets, offset_count, offsets);
  device->CmdBindDescriptorSets(commands, point, layout, first, count, sets, offset_count, offsets);
}

static void CmdBindDescriptorSets2(VkCommandBuffer commands, const VkBindDescriptorSetsInfo *info) {
  Device *device = device_of(commands);
  if (info->stageFlags & VK_SHADER_STAGE_COMPUTE_BIT)
    report_sets(device, commands, info->firstSet, info->descriptorSetCount, info->pDescriptorSets,
                info->dynamicOffsetCount, info->pDynamicOffsets);
  device->CmdBindDescriptorSets2(commands, info);
}

static void CmdPushDescriptorSet(VkCommandBuffer commands, VkPipelineBindPoint point,
                                 VkPipelineLayout layout, uint32_t number, uint32_t count,
                                 const VkWriteDescriptorSet *writes) {
  Device *device = device_of(commands);
  if (point == VK_PIPELINE_BIND_POINT_COMPUTE)
    report_writes(device, (Destination){0, commands, layout, number}, count, writes);
  device->CmdPushDescriptorSet(commands, point, layout, number, count, writes);
}

static void CmdPushDescriptorSet2(VkCommandBuffer commands, const VkPushDescriptorSetInfo *info) {
  Device *device = device_of(commands);
  if (info->stageFlags & VK_SHADER_STAGE_COMPUTE_BIT)
    report_writes(device, (Destination){0, commands, info->layout, info->set},
                  info->descriptorWriteCount, info->pDescriptorWrites);
  device->CmdPushDescriptorSet2(commands, info);
}

static void CmdPushDescriptorSetWithTemplate(VkCommandBuffer commands, VkDescriptorUpdateTemplate template,
                                             VkPipelineLayout layout, uint32_t number, const void *data) {
  Device *device = device_of(commands);
  report_template(device, (Destination){0, commands, layout, number}, template, data);
  device->CmdPushDescriptorSetWithTemplate(commands, template, layout, number, data);
}

static void CmdPushDescriptorSetWithTemplate2(VkCommandBuffer commands,
                                              const VkPushDescriptorSetWithTemplateInfo *info) {
  Device *device = device_of(commands);
  report_template(device, (Destination){0, commands, info->layout, info->set},
                  info->descriptorUpdateTemplate, info->pData);
  device->CmdPushDescriptorSetWithTemplate2(commands, info);
}

static void CmdSetDescriptorBufferOffsetsEXT(VkCommandBuffer commands, VkPipelineBindPoint point,
                                             VkPipelineLayout layout, uint32_t first, uint32_t count,
                                             const uint32_t *indices, const VkDeviceSize *offsets) {
  Device *device = device_of(commands);
  if (point == VK_PIPELINE_BIND_POINT_COMPUTE)
    REPORT(device, "bind_descriptor_buffers", ID(commands), first, count);
  device->CmdSetDescriptorBufferOffsetsEXT(commands, point, layout, first, count, indices, offsets);
}

static void CmdSetDescriptorBufferOffsets2EXT(VkCommandBuffer commands,
                                              const VkSetDescriptorBufferOffsetsInfoEXT *info) {
  Device *device = device_of(commands);
  if (info->stageFlags & VK_SHADER_STAGE_COMPUTE_BIT)
    REPORT(device, "bind_descriptor_buffers", ID(commands), info->firstSet, info->setCount);
  device->CmdSetDescriptorBufferOffsets2EXT(commands, info);
}

static void CmdPushConstants(VkCommandBuffer commands, VkPipelineLayout layout, VkShaderStageFlags stages,
                             uint32_t offset, uint32_t size, const void *values) {
  Device *device = device_of(commands);
  if (stages & VK_SHADER_STAGE_COMPUTE_BIT)
    REPORT_DATA(device, "push_constants", values, size, ID(commands), offset);
  device->CmdPushConstants(commands, layout, stages, offset, size, values);
}

static void CmdPushConstants2(VkCommandBuffer commands, const VkPushConstantsInfo *info) {
  Device *device = device_of(commands);
  if (info->stageFlags & VK_SHADER_STAGE_COMPUTE_BIT)
    REPORT_DATA(device, "push_constants", info->pValues, info->size, ID(commands), info->offset);
  device->CmdPushConstants2(commands, info);
}

DESTROY_HOOK(DescriptorSetLayout, VK_OBJECT_TYPE_DESCRIPTOR_SET_LAYOUT)
DESTROY_HOOK(PipelineLayout, VK_OBJECT_TYPE_PIPELINE_LAYOUT)

const Hook descriptor_hooks[] = {
    HOOK(CreateDescriptorUpdateTemplate, TAKES_SNAPSHOTS),
    HOOK(DestroyDescriptorUpdateTemplate, TAKES_SNAPSHOTS),
    HOOK(CreateDescriptorSetLayout, TAKES_SNAPSHOTS),
    HOOK(DestroyDescriptorSetLayout, TAKES_SNAPSHOTS),
    HOOK(CreatePipelineLayout, TAKES_SNAPSHOTS),
    HOOK(DestroyPipelineLayout, TAKES_SNAPSHOTS),
    HOOK(AllocateDescriptorSets, TAKES_SNAPSHOTS),
    HOOK(FreeDescriptorSets, TAKES_SNAPSHOTS),
    HOOK(ResetDescriptorPool, TAKES_SNAPSHOTS),
    HOOK(DestroyDescriptorPool, TAKES_SNAPSHOTS),
    HOOK(UpdateDescriptorSets, TAKES_SNAPSHOTS),
    HOOK(UpdateDescriptorSetWithTemplate, TAKES_SNAPSHOTS),
    HOOK(CmdBindDescriptorSets, TAKES_SNAPSHOTS),
    HOOK(CmdBindDescriptorSets2, TAKES_SNAPSHOTS),
    HOOK(CmdPushDescriptorSet, TAKES_SNAPSHOTS),
    HOOK(CmdPushDescriptorSet2, TAKES_SNAPSHOTS),
    HOOK(CmdPushDescriptorSetWithTemplate, TAKES_SNAPSHOTS),
    HOOK(CmdPushDescriptorSetWithTemplate2, TAKES_SNAPSHOTS),
    HOOK(CmdSetDescriptorBufferOffsetsEXT, TAKES_SNAPSHOTS),
    HOOK(CmdSetDescriptorBufferOffsets2EXT, TAKES_SNAPSHOTS),
    HOOK(CmdPushConstants, TAKES_SNAPSHOTS),
    HOOK(CmdPushConstants2, TAKES_SNAPSHOTS),
    {0},
};
