/* The application's pipeline barriers and events. A barrier that waits for no event has 0 for it. */
#include "channel.h"

/* These take a barrier of either generation, whose fields have the same names. */
#define REPORT_GLOBAL(x, from, to)                                                                 \
  REPORT(device, "barrier", ID(commands), event, from, (x).srcAccessMask, to)
#define REPORT_BUFFER(x, from, to)                                                                 \
  REPORT(device, "buffer_barrier", ID(commands), event, from, (x).srcAccessMask, to, (x).buffer,   \
         (x).offset, (x).size)
#define REPORT_IMAGE(x, from, to)                                                                  \
  REPORT(device, "image_barrier", ID(commands), event, from, (x).srcAccessMask, to, (x).image,     \
         (x).subresourceRange.baseMipLevel, (x).subresourceRange.levelCount,                       \
         (x).subresourceRange.baseArrayLayer, (x).subresourceRange.layerCount)

static void report_barriers(Device *device, VkCommandBuffer commands, VkEvent event,
                            VkPipelineStageFlags from, VkPipelineStageFlags to, uint32_t global_count,
                            const VkMemoryBarrier *globals, uint32_t buffer_count,
                            const VkBufferMemoryBarrier *buffers, uint32_t image_count,
                            const VkImageMemoryBarrier *images) {
  if (!(global_count || buffer_count || image_count)) /* It still orders execution. */
    REPORT_GLOBAL((VkMemoryBarrier){0}, from, to);
  for (uint32_t i = 0; i < global_count; i++)
    REPORT_GLOBAL(globals[i], from, to);
  for (uint32_t i = 0; i < buffer_count; i++)
    REPORT_BUFFER(buffers[i], from, to);
  for (uint32_t i = 0; i < image_count; i++)
    REPORT_IMAGE(images[i], from, to);
}

static void report_dependency(Device *device, VkCommandBuffer commands, VkEvent event,
                              const VkDependencyInfo *info) {
  const VkMemoryBarrier2 *globals = info->pMemoryBarriers;
  const VkBufferMemoryBarrier2 *buffers = info->pBufferMemoryBarriers;
  const VkImageMemoryBarrier2 *images = info->pImageMemoryBarriers;
  for (uint32_t i = 0; i < info->memoryBarrierCount; i++)
    REPORT_GLOBAL(globals[i], globals[i].srcStageMask, globals[i].dstStageMask);
  for (uint32_t i = 0; i < info->bufferMemoryBarrierCount; i++)
    REPORT_BUFFER(buffers[i], buffers[i].srcStageMask, buffers[i].dstStageMask);
  for (uint32_t i = 0; i < info->imageMemoryBarrierCount; i++)
    REPORT_IMAGE(images[i], images[i].srcStageMask, images[i].dstStageMask);
}

static void CmdPipelineBarrier(VkCommandBuffer commands, VkPipelineStageFlags from, VkPipelineStageFlags to,
                               VkDependencyFlags flags, uint32_t global_count, const VkMemoryBarrier *globals,
                               uint32_t buffer_count, const VkBufferMemoryBarrier *buffers,
                               uint32_t image_count, const VkImageMemoryBarrier *images) {
  Device *device = device_of(commands);
  report_barriers(device, commands, 0, from, to, global_count, globals, buffer_count, buffers,
                  image_count, images);
  device->CmdPipelineBarrier(commands, from, to, flags, global_count, globals, buffer_count, buffers,
                             image_count, images);
}

static void CmdPipelineBarrier2(VkCommandBuffer commands, const VkDependencyInfo *info) {
  Device *device = device_of(commands);
  report_dependency(device, commands, 0, info);
  device->CmdPipelineBarrier2(commands, info);
}

static void CmdSetEvent(VkCommandBuffer commands, VkEvent event, VkPipelineStageFlags stages) {
  Device *device = device_of(commands);
  REPORT(device, "set_event", ID(commands), event);
  device->CmdSetEvent(commands, event, stages);
}

static void CmdSetEvent2(VkCommandBuffer commands, VkEvent event, const VkDependencyInfo *info) {
  Device *device = device_of(commands);
  REPORT(device, "set_event", ID(commands), event);
  device->CmdSetEvent2(commands, event, info);
}

static void CmdWaitEvents(VkCommandBuffer commands, uint32_t count, const VkEvent *events,
                          VkPipelineStageFlags from, VkPipelineStageFlags to, uint32_t global_count,
                          const VkMemoryBarrier *globals, uint32_t buffer_count,
                          const VkBufferMemoryBarrier *buffers, uint32_t image_count,
                          const VkImageMemoryBarrier *images) {
  Device *device = device_of(commands);
  for (uint32_t i = 0; i < count; i++)
    report_barriers(device, commands, events[i], from, to, global_count, globals, buffer_count,
                    buffers, image_count, images);
  device->CmdWaitEvents(commands, count, events, from, to, global_count, globals, buffer_count,
                        buffers, image_count, images);
}

static void CmdWaitEvents2(VkCommandBuffer commands, uint32_t count, const VkEvent *events,
                           const VkDependencyInfo *infos) {
  Device *device = device_of(commands);
  for (uint32_t i = 0; i < count; i++)
    report_dependency(device, commands, events[i], &infos[i]);
  device->CmdWaitEvents2(commands, count, events, infos);
}

const Hook barrier_hooks[] = {
    HOOK(CmdPipelineBarrier, TAKES_SNAPSHOTS),
    HOOK(CmdPipelineBarrier2, TAKES_SNAPSHOTS),
    HOOK(CmdSetEvent, TAKES_SNAPSHOTS),
    HOOK(CmdSetEvent2, TAKES_SNAPSHOTS),
    HOOK(CmdWaitEvents, TAKES_SNAPSHOTS),
    HOOK(CmdWaitEvents2, TAKES_SNAPSHOTS),
    {0},
};
