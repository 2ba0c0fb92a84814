/* The Vulkan layer behind `vkrun capture|check|diff|bench -- COMMAND`.
 *
 * It reports an application's calls to vkrun, and records the copies and timestamps that vkrun
 * answers with. It knows no SPIR-V and keeps no descriptors: vkrun/devtools/applications decides
 * everything. This file has what all its parts share. */
#ifndef VKRUN_LAYER_H
#define VKRUN_LAYER_H

#define _GNU_SOURCE
#include "generated_vulkan.h"
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

/* The commands that the layer calls in the next layer down. */
#define INSTANCE_COMMANDS(X)                                                                       \
  X(DestroyInstance) X(EnumerateDeviceExtensionProperties) X(GetPhysicalDeviceProperties)          \
  X(GetPhysicalDeviceProperties2) X(GetPhysicalDeviceMemoryProperties)                             \
  X(GetPhysicalDeviceQueueFamilyProperties) X(GetPhysicalDeviceImageFormatProperties)
#define DEVICE_COMMANDS(X)                                                                         \
  X(DestroyDevice) X(GetDeviceQueue) X(GetDeviceQueue2) X(AllocateMemory) X(FreeMemory)            \
  X(MapMemory) X(MapMemory2) X(UnmapMemory) X(UnmapMemory2) X(GetMemoryHostPointerPropertiesEXT)   \
  X(CreateBuffer) X(DestroyBuffer) X(GetBufferMemoryRequirements) X(BindBufferMemory)              \
  X(BindBufferMemory2) X(GetBufferDeviceAddress) X(GetDeviceBufferMemoryRequirements)              \
  X(CreateBufferView) X(DestroyBufferView) X(CreateImage) X(DestroyImage) X(CreateImageView)       \
  X(DestroyImageView) X(GetDeviceImageMemoryRequirements) X(CreateSampler) X(DestroySampler)       \
  X(CreateShaderModule) X(DestroyShaderModule) X(CreateComputePipelines) X(DestroyPipeline)        \
  X(CreateShadersEXT) X(DestroyShaderEXT) X(SetDebugUtilsObjectNameEXT)                            \
  X(DebugMarkerSetObjectNameEXT) X(CmdBindPipeline) X(CmdBindShadersEXT)                           \
  X(CreateDescriptorSetLayout) X(DestroyDescriptorSetLayout) X(CreatePipelineLayout)               \
  X(DestroyPipelineLayout) X(AllocateDescriptorSets) X(FreeDescriptorSets) X(ResetDescriptorPool)  \
  X(DestroyDescriptorPool) X(UpdateDescriptorSets) X(CreateDescriptorUpdateTemplate)               \
  X(DestroyDescriptorUpdateTemplate) X(UpdateDescriptorSetWithTemplate) X(CmdBindDescriptorSets)   \
  X(CmdBindDescriptorSets2) X(CmdPushDescriptorSet) X(CmdPushDescriptorSet2)                       \
  X(CmdPushDescriptorSetWithTemplate) X(CmdPushDescriptorSetWithTemplate2) X(CmdPushConstants)     \
  X(CmdPushConstants2) X(CmdSetDescriptorBufferOffsetsEXT) X(CmdSetDescriptorBufferOffsets2EXT)    \
  X(CreateCommandPool) X(DestroyCommandPool) X(ResetCommandPool) X(AllocateCommandBuffers)         \
  X(FreeCommandBuffers) X(BeginCommandBuffer) X(EndCommandBuffer) X(ResetCommandBuffer)            \
  X(CmdDispatch) X(CmdDispatchBase) X(CmdDispatchIndirect) X(CmdExecuteCommands)                   \
  X(CmdBeginConditionalRenderingEXT) X(CmdEndConditionalRenderingEXT)                              \
  X(CmdExecuteGeneratedCommandsEXT) X(CmdExecuteGeneratedCommandsNV) X(CmdCopyBuffer)              \
  X(CmdCopyBuffer2) X(CmdFillBuffer) X(CmdUpdateBuffer) X(CmdCopyImageToBuffer)                    \
  X(CmdCopyImageToBuffer2) X(CmdCopyQueryPoolResults) X(CmdBeginRenderPass)                        \
  X(CmdBeginRenderPass2) X(CmdBeginRendering) X(CmdTraceRaysKHR) X(CmdTraceRaysIndirectKHR)        \
  X(CmdTraceRaysIndirect2KHR) X(CmdEncodeVideoKHR) X(CmdPipelineBarrier) X(CmdPipelineBarrier2)    \
  X(CmdSetEvent) X(CmdSetEvent2) X(CmdWaitEvents) X(CmdWaitEvents2) X(GetEventStatus)              \
  X(CreateSemaphore) X(DestroySemaphore) X(SignalSemaphore) X(WaitSemaphores)                      \
  X(GetSemaphoreCounterValue) X(QueueSubmit) X(QueueSubmit2) X(QueueBindSparse) X(QueueWaitIdle)   \
  X(DeviceWaitIdle) X(WaitForFences) X(GetFenceStatus) X(CreateQueryPool) X(DestroyQueryPool)      \
  X(GetQueryPoolResults) X(CmdResetQueryPool) X(CmdWriteTimestamp) X(BindImageMemory)             \
  X(BindImageMemory2)
#define DECLARE_COMMAND(name) PFN_vk##name name;

/* An entry of a list of instances or devices. The loader starts each, and all its children, with
 * the same pointer, which is the key. */
typedef struct Entry {
  struct Entry *next;
  const void *key;
} Entry;

typedef struct {
  Entry entry;
  VkInstance handle;
  uint32_t version;
  PFN_vkGetInstanceProcAddr find;
  INSTANCE_COMMANDS(DECLARE_COMMAND)
} Instance;

/* What vkrun wants of a device. A hook is installed for the modes that need it. */
typedef enum { PASSES_THROUGH = 0, TAKES_SNAPSHOTS = 1, TAKES_TIMES = 2, ANY_MODE = 3 } Mode;

/* A device's connection to vkrun. */
typedef struct {
  pthread_mutex_t lock; /* Recursive. */
  int socket;           /* -1 once vkrun has gone, and in the child of a fork. */
  size_t pending_bytes;
  char pending[1 << 16];
} Channel;

typedef struct {
  Entry entry;
  VkDevice handle;
  VkPhysicalDevice adapter;
  Instance *instance;
  Mode mode;
  bool imports_host_memory, has_imageless_framebuffers;
  PFN_vkGetDeviceProcAddr find;
  VkResult (*adopt)(VkDevice, void *); /* Tells the loader of a command buffer of our own. */
  DEVICE_COMMANDS(DECLARE_COMMAND)

  Channel channel; /* Its lock also guards all that follows. */
  struct Template *templates;
  struct Block *blocks;
  VkQueryPool query_pool; /* Where the next timestamps go. */
  uint32_t next_query, query_count;
  _Atomic bool is_polling; /* Whether `poller` runs. See requests.c. */
  pthread_t poller;
} Device;

typedef struct {
  const char *name; /* Without the suffix of an extension that has become core. */
  PFN_vkVoidFunction function;
  Mode modes;
} Hook;

/* The condition makes the compiler compare the function's type with Vulkan's. */
#define HOOK(name, modes) {"vk" #name, (PFN_vkVoidFunction)(1 ? name : (PFN_vk##name)0), modes}
extern const Hook resource_hooks[], kernel_hooks[], descriptor_hooks[], command_hooks[],
    barrier_hooks[], queue_hooks[];

/* Returns the device of a device, a queue or a command buffer. */
Device *device_of(const void *handle);

/* Returns the structure of this type in a pNext chain, or NULL. */
static inline const void *find_structure(const void *chain, VkStructureType type) {
  const VkBaseInStructure *item = chain;
  while (item && item->sType != type)
    item = item->pNext;
  return item;
}

#define ID(pointer) ((uint64_t)(uintptr_t)(pointer))

/* Defines the hook for vkDestroyNAME. It reports first, since the handle may then be reused. */
#define DESTROY_HOOK(Name, object_type)                                                            \
  static void Destroy##Name(VkDevice handle, Vk##Name object, const VkAllocationCallbacks *host) { \
    Device *device = device_of(handle);                                                            \
    REPORT(device, "destroy", object_type, object);                                                \
    device->Destroy##Name(handle, object, host);                                                   \
  }

#endif
