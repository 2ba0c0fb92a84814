/* Command buffers: their lives, their dispatches, and the other commands that write buffers. */
#include "requests.h"

static VkResult AllocateCommandBuffers(VkDevice handle, const VkCommandBufferAllocateInfo *info,
                                       VkCommandBuffer *out) {
  Device *device = device_of(handle);
  VkResult result = device->AllocateCommandBuffers(handle, info, out);
  for (uint32_t i = 0; !result && i < info->commandBufferCount; i++)
    REPORT(device, "command_buffer", ID(out[i]), info->commandPool);
  return result;
}

static void FreeCommandBuffers(VkDevice handle, VkCommandPool pool, uint32_t count,
                               const VkCommandBuffer *buffers) {
  Device *device = device_of(handle);
  for (uint32_t i = 0; i < count; i++)
    REPORT(device, "free_commands", ID(buffers[i]), pool);
  device->FreeCommandBuffers(handle, pool, count, buffers);
}

/* A reset is reported once it is done, since vkrun may then destroy what the commands have used. */
static VkResult ResetCommandBuffer(VkCommandBuffer commands, VkCommandBufferResetFlags flags) {
  Device *device = device_of(commands);
  VkResult result = device->ResetCommandBuffer(commands, flags);
  REPORT(device, "reset_commands", ID(commands));
  return result;
}

static VkResult ResetCommandPool(VkDevice handle, VkCommandPool pool, VkCommandPoolResetFlags flags) {
  Device *device = device_of(handle);
  VkResult result = device->ResetCommandPool(handle, pool, flags);
  REPORT(device, "reset_command_pool", pool, false);
  return result;
}

static void DestroyCommandPool(VkDevice handle, VkCommandPool pool, const VkAllocationCallbacks *host) {
  Device *device = device_of(handle);
  REPORT(device, "reset_command_pool", pool, true);
  device->DestroyCommandPool(handle, pool, host);
}

static VkResult BeginCommandBuffer(VkCommandBuffer commands, const VkCommandBufferBeginInfo *info) {
  Device *device = device_of(commands);
  VkResult result = device->BeginCommandBuffer(commands, info);
  REPORT(device, "begin_commands", ID(commands), info->flags);
  return result;
}

/* Records the rest of an answer, which comes after the application's own command. */
static void finish_answer(Device *device, VkCommandBuffer commands, Answer *answer) {
  record_commands(device, commands, answer);
  free(answer->words);
}

static VkResult EndCommandBuffer(VkCommandBuffer commands) {
  Device *device = device_of(commands);
  Answer answer = ASK(device, "end_commands", ID(commands));
  finish_answer(device, commands, &answer);
  return device->EndCommandBuffer(commands);
}

/* What the layer has yet to record after a dispatch. */
typedef struct {
  Answer answer;
  VkQueryPool query_pool;
  uint32_t query;
} OpenDispatch;

/* Timestamps need no answer. vkrun lends a whole pool of them, and is told which ones were used. */
static OpenDispatch start_timing(Device *device, VkCommandBuffer commands) {
  pthread_mutex_lock(&device->channel.lock);
  if (device->next_query == device->query_count) {
    Answer answer = ask(device, "lend_queries", NULL, 0);
    device->query_pool = take(&answer), device->query_count = take(&answer), device->next_query = 0;
    free(answer.words);
  }
  OpenDispatch open = {.query_pool = device->query_pool, .query = device->next_query};
  device->next_query += open.query_pool ? 2 : 0;
  REPORT(device, "timed_dispatch", ID(commands), open.query_pool, open.query);
  pthread_mutex_unlock(&device->channel.lock);
  if (open.query_pool) {
    device->CmdResetQueryPool(commands, open.query_pool, open.query, 2);
    device->CmdWriteTimestamp(commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, open.query_pool, open.query);
  }
  return open;
}

/* `words` are the command buffer and the grid, as the message of this name has them. */
static OpenDispatch open_dispatch(Device *device, VkCommandBuffer commands, const char *name,
                                  const uint64_t *words, size_t count) {
  if (device->mode == TAKES_TIMES)
    return start_timing(device, commands);
  OpenDispatch open = {.answer = ask(device, name, words, count)};
  record_commands(device, commands, &open.answer);
  return open;
}

static void close_dispatch(Device *device, VkCommandBuffer commands, OpenDispatch *open) {
  if (open->query_pool)
    device->CmdWriteTimestamp(commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, open->query_pool,
                              open->query + 1);
  finish_answer(device, commands, &open->answer);
}

static void CmdDispatch(VkCommandBuffer commands, uint32_t x, uint32_t y, uint32_t z) {
  Device *device = device_of(commands);
  OpenDispatch open = open_dispatch(device, commands, "dispatch", WORDS(ID(commands), x, y, z, false));
  device->CmdDispatch(commands, x, y, z);
  close_dispatch(device, commands, &open);
}

static void CmdDispatchBase(VkCommandBuffer commands, uint32_t base_x, uint32_t base_y,
                            uint32_t base_z, uint32_t x, uint32_t y, uint32_t z) {
  Device *device = device_of(commands);
  OpenDispatch open = open_dispatch(device, commands, "dispatch",
                                    WORDS(ID(commands), x, y, z, base_x || base_y || base_z));
  device->CmdDispatchBase(commands, base_x, base_y, base_z, x, y, z);
  close_dispatch(device, commands, &open);
}

static void CmdDispatchIndirect(VkCommandBuffer commands, VkBuffer buffer, VkDeviceSize offset) {
  Device *device = device_of(commands);
  OpenDispatch open =
      open_dispatch(device, commands, "dispatch_indirect", WORDS(ID(commands), buffer, offset));
  device->CmdDispatchIndirect(commands, buffer, offset);
  close_dispatch(device, commands, &open);
}

/* A secondary command buffer that may run again has its snapshots moved aside after each run, so
 * the call is cut where vkrun answers with commands. */
static void CmdExecuteCommands(VkCommandBuffer commands, uint32_t count, const VkCommandBuffer *secondary) {
  Device *device = device_of(commands);
  for (uint32_t first = 0, i = 0; i < count; i++) {
    Answer answer = ASK(device, "execute_commands", ID(commands), ID(secondary[i]));
    if (answer.taken < answer.count || i + 1 == count) {
      device->CmdExecuteCommands(commands, i + 1 - first, secondary + first);
      first = i + 1;
    }
    finish_answer(device, commands, &answer);
  }
}

/* Defines the hook for a command that is only reported. `arguments` are its parameters' names. */
#define REPORTING_HOOK(Name, parameters, arguments, message, ...)                                  \
  static void Name parameters {                                                                    \
    Device *device = device_of(commands);                                                          \
    REPORT(device, message, ID(commands), ##__VA_ARGS__);                                          \
    device->Name arguments;                                                                        \
  }

REPORTING_HOOK(CmdBeginConditionalRenderingEXT,
               (VkCommandBuffer commands, const VkConditionalRenderingBeginInfoEXT *info),
               (commands, info), "condition", true)
REPORTING_HOOK(CmdEndConditionalRenderingEXT, (VkCommandBuffer commands), (commands), "condition", false)
REPORTING_HOOK(CmdExecuteGeneratedCommandsEXT,
               (VkCommandBuffer commands, VkBool32 is_ready, const VkGeneratedCommandsInfoEXT *info),
               (commands, is_ready, info), "generated_commands",
               info->shaderStages & VK_SHADER_STAGE_COMPUTE_BIT)
REPORTING_HOOK(CmdExecuteGeneratedCommandsNV,
               (VkCommandBuffer commands, VkBool32 is_ready, const VkGeneratedCommandsInfoNV *info),
               (commands, is_ready, info), "generated_commands",
               info->pipelineBindPoint == VK_PIPELINE_BIND_POINT_COMPUTE)

/* These write a buffer, or with 0 any buffer, so that an earlier snapshot no longer stands for it. */
REPORTING_HOOK(CmdCopyBuffer,
               (VkCommandBuffer commands, VkBuffer from, VkBuffer to, uint32_t count, const VkBufferCopy *regions),
               (commands, from, to, count, regions), "overwrite", to)
REPORTING_HOOK(CmdCopyBuffer2, (VkCommandBuffer commands, const VkCopyBufferInfo2 *info),
               (commands, info), "overwrite", info->dstBuffer)
REPORTING_HOOK(CmdFillBuffer,
               (VkCommandBuffer commands, VkBuffer to, VkDeviceSize offset, VkDeviceSize size, uint32_t value),
               (commands, to, offset, size, value), "overwrite", to)
REPORTING_HOOK(CmdUpdateBuffer,
               (VkCommandBuffer commands, VkBuffer to, VkDeviceSize offset, VkDeviceSize size, const void *data),
               (commands, to, offset, size, data), "overwrite", to)
REPORTING_HOOK(CmdCopyImageToBuffer,
               (VkCommandBuffer commands, VkImage from, VkImageLayout layout, VkBuffer to,
                uint32_t count, const VkBufferImageCopy *regions),
               (commands, from, layout, to, count, regions), "overwrite", to)
REPORTING_HOOK(CmdCopyImageToBuffer2, (VkCommandBuffer commands, const VkCopyImageToBufferInfo2 *info),
               (commands, info), "overwrite", info->dstBuffer)
REPORTING_HOOK(CmdCopyQueryPoolResults,
               (VkCommandBuffer commands, VkQueryPool pool, uint32_t first, uint32_t count,
                VkBuffer to, VkDeviceSize offset, VkDeviceSize stride, VkQueryResultFlags flags),
               (commands, pool, first, count, to, offset, stride, flags), "overwrite", to)
REPORTING_HOOK(CmdBeginRenderPass,
               (VkCommandBuffer commands, const VkRenderPassBeginInfo *info, VkSubpassContents contents),
               (commands, info, contents), "overwrite", 0)
REPORTING_HOOK(CmdBeginRenderPass2,
               (VkCommandBuffer commands, const VkRenderPassBeginInfo *info, const VkSubpassBeginInfo *subpass),
               (commands, info, subpass), "overwrite", 0)
REPORTING_HOOK(CmdBeginRendering, (VkCommandBuffer commands, const VkRenderingInfo *info),
               (commands, info), "overwrite", 0)
REPORTING_HOOK(CmdEncodeVideoKHR, (VkCommandBuffer commands, const VkVideoEncodeInfoKHR *info),
               (commands, info), "overwrite", info->dstBuffer)
typedef const VkStridedDeviceAddressRegionKHR *Table;
REPORTING_HOOK(CmdTraceRaysKHR,
               (VkCommandBuffer commands, Table a, Table b, Table c, Table d, uint32_t x, uint32_t y, uint32_t z),
               (commands, a, b, c, d, x, y, z), "overwrite", 0)
REPORTING_HOOK(CmdTraceRaysIndirectKHR,
               (VkCommandBuffer commands, Table a, Table b, Table c, Table d, VkDeviceAddress size),
               (commands, a, b, c, d, size), "overwrite", 0)
REPORTING_HOOK(CmdTraceRaysIndirect2KHR, (VkCommandBuffer commands, VkDeviceAddress launch),
               (commands, launch), "overwrite", 0)

const Hook command_hooks[] = {
    HOOK(AllocateCommandBuffers, ANY_MODE),
    HOOK(FreeCommandBuffers, ANY_MODE),
    HOOK(ResetCommandBuffer, ANY_MODE),
    HOOK(ResetCommandPool, ANY_MODE),
    HOOK(DestroyCommandPool, ANY_MODE),
    HOOK(BeginCommandBuffer, ANY_MODE),
    HOOK(EndCommandBuffer, TAKES_TIMES),
    HOOK(CmdDispatch, ANY_MODE),
    HOOK(CmdDispatchBase, ANY_MODE),
    HOOK(CmdDispatchIndirect, ANY_MODE),
    HOOK(CmdExecuteCommands, ANY_MODE),
    HOOK(CmdExecuteGeneratedCommandsEXT, ANY_MODE),
    HOOK(CmdExecuteGeneratedCommandsNV, ANY_MODE),
    HOOK(CmdBeginConditionalRenderingEXT, TAKES_SNAPSHOTS),
    HOOK(CmdEndConditionalRenderingEXT, TAKES_SNAPSHOTS),
    HOOK(CmdCopyBuffer, TAKES_SNAPSHOTS),
    HOOK(CmdCopyBuffer2, TAKES_SNAPSHOTS),
    HOOK(CmdFillBuffer, TAKES_SNAPSHOTS),
    HOOK(CmdUpdateBuffer, TAKES_SNAPSHOTS),
    HOOK(CmdCopyImageToBuffer, TAKES_SNAPSHOTS),
    HOOK(CmdCopyImageToBuffer2, TAKES_SNAPSHOTS),
    HOOK(CmdCopyQueryPoolResults, TAKES_SNAPSHOTS),
    HOOK(CmdBeginRenderPass, TAKES_SNAPSHOTS),
    HOOK(CmdBeginRenderPass2, TAKES_SNAPSHOTS),
    HOOK(CmdBeginRendering, TAKES_SNAPSHOTS),
    HOOK(CmdEncodeVideoKHR, TAKES_SNAPSHOTS),
    HOOK(CmdTraceRaysKHR, TAKES_SNAPSHOTS),
    HOOK(CmdTraceRaysIndirectKHR, TAKES_SNAPSHOTS),
    HOOK(CmdTraceRaysIndirect2KHR, TAKES_SNAPSHOTS),
    {0},
};
