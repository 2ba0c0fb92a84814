/* Memory, buffers, images and samplers. Those that a kernel can reach are made so that they can be
 * copied. */
#include "channel.h"

/* A snapshot may have more than its dispatch uses, and the application is free to destroy that. vkrun
 * then puts the destruction off until the copy can no longer run. */
#define DEFERRABLE_HOOK(Name, Handle, object_type)                                                 \
  static void Name(VkDevice handle, Handle object, const VkAllocationCallbacks *host) {            \
    Device *device = device_of(handle);                                                            \
    Answer answer = ASK(device, "may_destroy", object_type, object, !host);                        \
    if (!take(&answer))                                                                            \
      device->Name(handle, object, host);                                                          \
    free(answer.words);                                                                            \
  }

DEFERRABLE_HOOK(FreeMemory, VkDeviceMemory, VK_OBJECT_TYPE_DEVICE_MEMORY)
DEFERRABLE_HOOK(DestroyBuffer, VkBuffer, VK_OBJECT_TYPE_BUFFER)
DEFERRABLE_HOOK(DestroyImage, VkImage, VK_OBJECT_TYPE_IMAGE)

static VkResult MapMemory(VkDevice handle, VkDeviceMemory memory, VkDeviceSize offset,
                          VkDeviceSize size, VkMemoryMapFlags flags, void **out) {
  Device *device = device_of(handle);
  VkResult result = device->MapMemory(handle, memory, offset, size, flags, out);
  if (!result)
    REPORT(device, "map_memory", memory, offset, size, ID(*out));
  return result;
}

static VkResult MapMemory2(VkDevice handle, const VkMemoryMapInfo *info, void **out) {
  Device *device = device_of(handle);
  VkResult result = device->MapMemory2(handle, info, out);
  if (!result)
    REPORT(device, "map_memory", info->memory, info->offset, info->size, ID(*out));
  return result;
}

static void UnmapMemory(VkDevice handle, VkDeviceMemory memory) {
  Device *device = device_of(handle);
  REPORT(device, "map_memory", memory, 0, 0, 0);
  device->UnmapMemory(handle, memory);
}

static VkResult UnmapMemory2(VkDevice handle, const VkMemoryUnmapInfo *info) {
  Device *device = device_of(handle);
  REPORT(device, "map_memory", info->memory, 0, 0, 0);
  return device->UnmapMemory2(handle, info);
}

/* The description of a buffer, with room for a changed copy of its wide usage flags. */
typedef struct {
  VkBufferCreateInfo info;
  VkBufferUsageFlags2CreateInfo wide;
} BufferDescription;

/* Describes the same buffer as one that can be copied, and returns whether it then can. */
static bool make_buffer_copyable(const VkBufferCreateInfo *info, BufferDescription *out) {
  const VkFlags reachable =
      VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT |
      VK_BUFFER_USAGE_STORAGE_TEXEL_BUFFER_BIT | VK_BUFFER_USAGE_UNIFORM_TEXEL_BUFFER_BIT |
      VK_BUFFER_USAGE_INDIRECT_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT;
  const VkFlags source = VK_BUFFER_USAGE_TRANSFER_SRC_BIT;
  const VkBufferUsageFlags2CreateInfo *wide =
      find_structure(info, VK_STRUCTURE_TYPE_BUFFER_USAGE_FLAGS_2_CREATE_INFO);
  uint64_t usage = wide ? wide->usage : info->usage;
  out->info = *info;
  if (info->flags & VK_BUFFER_CREATE_PROTECTED_BIT)
    return false;
  /* The chain is the application's, so only its first structure can be replaced. */
  if (!(usage & reachable) || (wide && wide != info->pNext))
    return usage & source;
  if (wide) {
    out->wide = *wide;
    out->wide.usage |= source;
    out->info.pNext = &out->wide;
  } else {
    out->info.usage |= source;
  }
  return true;
}

static VkResult CreateBuffer(VkDevice handle, const VkBufferCreateInfo *info,
                             const VkAllocationCallbacks *host, VkBuffer *out) {
  Device *device = device_of(handle);
  BufferDescription changed;
  bool is_copyable = make_buffer_copyable(info, &changed);
  VkResult result = device->CreateBuffer(handle, &changed.info, host, out);
  if (!result)
    REPORT(device, "buffer", *out, info->size, is_copyable);
  return result;
}

static void GetDeviceBufferMemoryRequirements(VkDevice handle,
                                              const VkDeviceBufferMemoryRequirements *info,
                                              VkMemoryRequirements2 *out) {
  BufferDescription buffer;
  make_buffer_copyable(info->pCreateInfo, &buffer);
  VkDeviceBufferMemoryRequirements changed = *info;
  changed.pCreateInfo = &buffer.info;
  device_of(handle)->GetDeviceBufferMemoryRequirements(handle, &changed, out);
}

static VkResult BindBufferMemory(VkDevice handle, VkBuffer buffer, VkDeviceMemory memory,
                                 VkDeviceSize offset) {
  Device *device = device_of(handle);
  REPORT(device, "bind_buffer", buffer, memory, offset);
  return device->BindBufferMemory(handle, buffer, memory, offset);
}

static VkResult BindBufferMemory2(VkDevice handle, uint32_t count,
                                  const VkBindBufferMemoryInfo *infos) {
  Device *device = device_of(handle);
  for (uint32_t i = 0; i < count; i++)
    REPORT(device, "bind_buffer", infos[i].buffer, infos[i].memory, infos[i].memoryOffset);
  return device->BindBufferMemory2(handle, count, infos);
}

static VkDeviceAddress GetBufferDeviceAddress(VkDevice handle,
                                              const VkBufferDeviceAddressInfo *info) {
  Device *device = device_of(handle);
  VkDeviceAddress address = device->GetBufferDeviceAddress(handle, info);
  REPORT(device, "buffer_address", info->buffer, address);
  return address;
}

static VkResult CreateBufferView(VkDevice handle, const VkBufferViewCreateInfo *info,
                                 const VkAllocationCallbacks *host, VkBufferView *out) {
  Device *device = device_of(handle);
  VkResult result = device->CreateBufferView(handle, info, host, out);
  if (!result)
    REPORT(device, "buffer_view", *out, info->buffer, info->format, info->offset, info->range);
  return result;
}

/* Returns the description of the same image as one that can be copied, where that is harmless. */
static VkImageCreateInfo copyable_image(Device *device, const VkImageCreateInfo *info) {
  VkImageCreateInfo changed = *info;
  changed.usage |= VK_IMAGE_USAGE_TRANSFER_SRC_BIT;
  /* An imageless framebuffer states the usage of its attachments, which must then match. */
  VkFlags attachment = VK_IMAGE_USAGE_COLOR_ATTACHMENT_BIT |
                       VK_IMAGE_USAGE_DEPTH_STENCIL_ATTACHMENT_BIT |
                       VK_IMAGE_USAGE_INPUT_ATTACHMENT_BIT;
  VkImageFormatProperties limits;
  bool stays = !(info->usage & (VK_IMAGE_USAGE_STORAGE_BIT | VK_IMAGE_USAGE_SAMPLED_BIT)) ||
               (info->usage & attachment && device->has_imageless_framebuffers) ||
               info->tiling == VK_IMAGE_TILING_DRM_FORMAT_MODIFIER_EXT ||
               info->samples != VK_SAMPLE_COUNT_1_BIT || info->format == VK_FORMAT_UNDEFINED ||
               find_structure(info, VK_STRUCTURE_TYPE_IMAGE_SWAPCHAIN_CREATE_INFO_KHR) ||
               device->instance->GetPhysicalDeviceImageFormatProperties(
                   device->adapter, info->format, info->imageType, info->tiling, changed.usage,
                   info->flags, &limits);
  return stays ? *info : changed;
}

static VkResult CreateImage(VkDevice handle, const VkImageCreateInfo *info,
                            const VkAllocationCallbacks *host, VkImage *out) {
  Device *device = device_of(handle);
  VkImageCreateInfo changed = copyable_image(device, info);
  VkResult result = device->CreateImage(handle, &changed, host, out);
  bool is_copyable = changed.usage & VK_IMAGE_USAGE_TRANSFER_SRC_BIT &&
                     !(info->flags & VK_IMAGE_CREATE_PROTECTED_BIT) &&
                     info->samples == VK_SAMPLE_COUNT_1_BIT;
  if (!result)
    REPORT(device, "image", *out, info->format, info->extent.width, info->extent.height,
           info->extent.depth, info->mipLevels, info->arrayLayers, is_copyable);
  return result;
}

static VkResult BindImageMemory(VkDevice handle, VkImage image, VkDeviceMemory memory,
                                VkDeviceSize offset) {
  Device *device = device_of(handle);
  REPORT(device, "bind_image", image, memory);
  return device->BindImageMemory(handle, image, memory, offset);
}

static VkResult BindImageMemory2(VkDevice handle, uint32_t count, const VkBindImageMemoryInfo *infos) {
  Device *device = device_of(handle);
  for (uint32_t i = 0; i < count; i++)
    REPORT(device, "bind_image", infos[i].image, infos[i].memory);
  return device->BindImageMemory2(handle, count, infos);
}

static void GetDeviceImageMemoryRequirements(VkDevice handle,
                                             const VkDeviceImageMemoryRequirements *info,
                                             VkMemoryRequirements2 *out) {
  Device *device = device_of(handle);
  VkImageCreateInfo image = copyable_image(device, info->pCreateInfo);
  VkDeviceImageMemoryRequirements changed = *info;
  changed.pCreateInfo = &image;
  device->GetDeviceImageMemoryRequirements(handle, &changed, out);
}

static VkResult CreateImageView(VkDevice handle, const VkImageViewCreateInfo *info,
                                const VkAllocationCallbacks *host, VkImageView *out) {
  Device *device = device_of(handle);
  VkResult result = device->CreateImageView(handle, info, host, out);
  VkImageSubresourceRange part = info->subresourceRange;
  VkComponentMapping swizzle = info->components;
  if (!result)
    REPORT(device, "image_view", *out, info->image, info->viewType, info->format, part.aspectMask,
           part.baseMipLevel, part.levelCount, part.baseArrayLayer, part.layerCount, swizzle.r,
           swizzle.g, swizzle.b, swizzle.a);
  return result;
}

static VkResult CreateSampler(VkDevice handle, const VkSamplerCreateInfo *info,
                              const VkAllocationCallbacks *host, VkSampler *out) {
  Device *device = device_of(handle);
  VkResult result = device->CreateSampler(handle, info, host, out);
  const VkSamplerReductionModeCreateInfo *reduction =
      find_structure(info, VK_STRUCTURE_TYPE_SAMPLER_REDUCTION_MODE_CREATE_INFO);
  bool is_special = info->compareEnable || (reduction && reduction->reductionMode) ||
                    find_structure(info, VK_STRUCTURE_TYPE_SAMPLER_YCBCR_CONVERSION_INFO);
  if (!result)
    REPORT(device, "sampler", *out, info->magFilter, info->addressModeU, info->addressModeV,
           info->addressModeW, info->borderColor, info->unnormalizedCoordinates, is_special);
  return result;
}

DESTROY_HOOK(BufferView, VK_OBJECT_TYPE_BUFFER_VIEW)
DESTROY_HOOK(ImageView, VK_OBJECT_TYPE_IMAGE_VIEW)
DESTROY_HOOK(Sampler, VK_OBJECT_TYPE_SAMPLER)

const Hook resource_hooks[] = {
    HOOK(FreeMemory, TAKES_SNAPSHOTS),
    HOOK(MapMemory, TAKES_SNAPSHOTS),
    HOOK(MapMemory2, TAKES_SNAPSHOTS),
    HOOK(UnmapMemory, TAKES_SNAPSHOTS),
    HOOK(UnmapMemory2, TAKES_SNAPSHOTS),
    HOOK(CreateBuffer, TAKES_SNAPSHOTS),
    HOOK(GetDeviceBufferMemoryRequirements, TAKES_SNAPSHOTS),
    HOOK(BindBufferMemory, TAKES_SNAPSHOTS),
    HOOK(BindBufferMemory2, TAKES_SNAPSHOTS),
    HOOK(GetBufferDeviceAddress, TAKES_SNAPSHOTS),
    HOOK(DestroyBuffer, TAKES_SNAPSHOTS),
    HOOK(CreateBufferView, TAKES_SNAPSHOTS),
    HOOK(DestroyBufferView, TAKES_SNAPSHOTS),
    HOOK(CreateImage, TAKES_SNAPSHOTS),
    HOOK(GetDeviceImageMemoryRequirements, TAKES_SNAPSHOTS),
    HOOK(BindImageMemory, TAKES_SNAPSHOTS),
    HOOK(BindImageMemory2, TAKES_SNAPSHOTS),
    HOOK(DestroyImage, TAKES_SNAPSHOTS),
    HOOK(CreateImageView, TAKES_SNAPSHOTS),
    HOOK(DestroyImageView, TAKES_SNAPSHOTS),
    HOOK(CreateSampler, TAKES_SNAPSHOTS),
    HOOK(DestroySampler, TAKES_SNAPSHOTS),
    {0},
};
