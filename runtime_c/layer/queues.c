/* Submits, semaphores, and the host's waits. The layer itself never waits for the device, since the
 * host may be about to signal what the work waits for. */
#include "channel.h"

static void GetDeviceQueue(VkDevice handle, uint32_t family, uint32_t index, VkQueue *out) {
  Device *device = device_of(handle);
  device->GetDeviceQueue(handle, family, index, out);
  REPORT(device, "queue", ID(*out), family);
}

static void GetDeviceQueue2(VkDevice handle, const VkDeviceQueueInfo2 *info, VkQueue *out) {
  Device *device = device_of(handle);
  device->GetDeviceQueue2(handle, info, out);
  REPORT(device, "queue", ID(*out), info->queueFamilyIndex);
}

/* Lets vkrun read what has finished before the application goes on, and perhaps dies. vkrun reads
 * shared blocks whenever it likes, so a wait that has succeeded seldom needs this. */
static VkResult after_wait(Device *device, VkResult result, bool has_finished) {
  if (result == VK_ERROR_DEVICE_LOST)
    free(ask(device, "device_lost", NULL, 0).words);
  else if (has_finished && device->is_polling)
    free(ask(device, "poll", NULL, 0).words);
  return result;
}

static VkResult after_submit(Device *device, VkQueue queue, VkResult result) {
  if (result && result != VK_ERROR_DEVICE_LOST)
    free(ASK(device, "submit_failed", ID(queue)).words);
  return after_wait(device, result, false);
}

/* Reports the semaphores that a batch of vkQueueSubmit or vkQueueBindSparse waits for. */
static void report_waits(Device *device, VkQueue queue, const void *batch, uint32_t count,
                         const VkSemaphore *semaphores, const VkPipelineStageFlags *stages) {
  const VkTimelineSemaphoreSubmitInfo *values =
      find_structure(batch, VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO);
  for (uint32_t i = 0; i < count; i++)
    REPORT(device, "submit_wait", ID(queue), semaphores[i],
           values && values->pWaitSemaphoreValues && i < values->waitSemaphoreValueCount
               ? values->pWaitSemaphoreValues[i] : 0,
           stages ? stages[i] : VK_PIPELINE_STAGE_ALL_COMMANDS_BIT);
}

static void report_signals(Device *device, VkQueue queue, const void *batch, uint32_t count,
                           const VkSemaphore *semaphores) {
  const VkTimelineSemaphoreSubmitInfo *values =
      find_structure(batch, VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO);
  for (uint32_t i = 0; i < count; i++)
    REPORT(device, "submit_signal", ID(queue), semaphores[i],
           values && values->pSignalSemaphoreValues && i < values->signalSemaphoreValueCount
               ? values->pSignalSemaphoreValues[i] : 0);
}

/* The answer to a submit is empty, or has a word for each command buffer: 0, or one of the layer's
 * own that must follow it. Returns room for `count` batches and both kinds of buffers, or NULL. */
static void *room_for_batches(const Answer *answer, size_t batches_size, size_t item_size) {
  size_t items = 2 * (answer->count - answer->taken);
  return items ? malloc(batches_size + items * item_size) : NULL;
}

static VkResult QueueSubmit(VkQueue queue, uint32_t count, const VkSubmitInfo *batches, VkFence fence) {
  Device *device = device_of(queue);
  for (const VkSubmitInfo *x = batches; x < batches + count; x++) {
    report_waits(device, queue, x, x->waitSemaphoreCount, x->pWaitSemaphores, x->pWaitDstStageMask);
    /* A device group has a mask for each command buffer, so none can be added. */
    bool can_grow = !find_structure(x, VK_STRUCTURE_TYPE_DEVICE_GROUP_SUBMIT_INFO);
    for (uint32_t i = 0; i < x->commandBufferCount; i++)
      REPORT(device, "submit_commands", ID(queue), ID(x->pCommandBuffers[i]), can_grow);
    report_signals(device, queue, x, x->signalSemaphoreCount, x->pSignalSemaphores);
  }
  Answer answer = ASK(device, "submit", ID(queue), fence);
  VkSubmitInfo *changed = room_for_batches(&answer, count * sizeof *batches, sizeof(VkCommandBuffer));
  VkCommandBuffer *next = changed ? (VkCommandBuffer *)(changed + count) : NULL;
  for (uint32_t b = 0; changed && b < count; b++) {
    changed[b] = batches[b];
    changed[b].pCommandBuffers = next;
    for (uint32_t i = 0; i < batches[b].commandBufferCount; i++) {
      *next++ = batches[b].pCommandBuffers[i];
      VkCommandBuffer own = (VkCommandBuffer)(uintptr_t)take(&answer);
      if (own)
        *next++ = own, changed[b].commandBufferCount++;
    }
  }
  VkResult result = device->QueueSubmit(queue, count, changed ?: batches, fence);
  free(changed), free(answer.words);
  return after_submit(device, queue, result);
}

static VkResult QueueSubmit2(VkQueue queue, uint32_t count, const VkSubmitInfo2 *batches, VkFence fence) {
  Device *device = device_of(queue);
  for (const VkSubmitInfo2 *x = batches; x < batches + count; x++) {
    const VkSemaphoreSubmitInfo *waits = x->pWaitSemaphoreInfos, *signals = x->pSignalSemaphoreInfos;
    for (uint32_t i = 0; i < x->waitSemaphoreInfoCount; i++)
      REPORT(device, "submit_wait", ID(queue), waits[i].semaphore, waits[i].value, waits[i].stageMask);
    for (uint32_t i = 0; i < x->commandBufferInfoCount; i++)
      REPORT(device, "submit_commands", ID(queue), ID(x->pCommandBufferInfos[i].commandBuffer), true);
    for (uint32_t i = 0; i < x->signalSemaphoreInfoCount; i++)
      REPORT(device, "submit_signal", ID(queue), signals[i].semaphore, signals[i].value);
  }
  Answer answer = ASK(device, "submit", ID(queue), fence);
  VkSubmitInfo2 *changed =
      room_for_batches(&answer, count * sizeof *batches, sizeof(VkCommandBufferSubmitInfo));
  VkCommandBufferSubmitInfo *next = changed ? (VkCommandBufferSubmitInfo *)(changed + count) : NULL;
  for (uint32_t b = 0; changed && b < count; b++) {
    changed[b] = batches[b];
    changed[b].pCommandBufferInfos = next;
    for (uint32_t i = 0; i < batches[b].commandBufferInfoCount; i++) {
      VkCommandBufferSubmitInfo own = *next++ = batches[b].pCommandBufferInfos[i];
      own.pNext = NULL, own.commandBuffer = (VkCommandBuffer)(uintptr_t)take(&answer);
      if (own.commandBuffer)
        *next++ = own, changed[b].commandBufferInfoCount++;
    }
  }
  VkResult result = device->QueueSubmit2(queue, count, changed ?: batches, fence);
  free(changed), free(answer.words);
  return after_submit(device, queue, result);
}

static VkResult QueueBindSparse(VkQueue queue, uint32_t count, const VkBindSparseInfo *batches,
                                VkFence fence) {
  Device *device = device_of(queue);
  for (const VkBindSparseInfo *x = batches; x < batches + count; x++) {
    report_waits(device, queue, x, x->waitSemaphoreCount, x->pWaitSemaphores, NULL);
    report_signals(device, queue, x, x->signalSemaphoreCount, x->pSignalSemaphores);
  }
  free(ASK(device, "submit", ID(queue), fence).words);
  return after_submit(device, queue, device->QueueBindSparse(queue, count, batches, fence));
}

static VkResult CreateSemaphore(VkDevice handle, const VkSemaphoreCreateInfo *info,
                                const VkAllocationCallbacks *host, VkSemaphore *out) {
  Device *device = device_of(handle);
  VkResult result = device->CreateSemaphore(handle, info, host, out);
  const VkSemaphoreTypeCreateInfo *type = find_structure(info, VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO);
  if (!result)
    REPORT(device, "semaphore", *out, type && type->semaphoreType == VK_SEMAPHORE_TYPE_TIMELINE,
           type ? type->initialValue : 0);
  return result;
}

static VkResult SignalSemaphore(VkDevice handle, const VkSemaphoreSignalInfo *info) {
  Device *device = device_of(handle);
  REPORT(device, "host_signal", info->semaphore, info->value);
  return device->SignalSemaphore(handle, info);
}

static VkResult QueueWaitIdle(VkQueue queue) {
  Device *device = device_of(queue);
  VkResult result = device->QueueWaitIdle(queue);
  if (!result)
    REPORT(device, "saw_idle", ID(queue));
  return after_wait(device, result, !result);
}

static VkResult DeviceWaitIdle(VkDevice handle) {
  Device *device = device_of(handle);
  VkResult result = device->DeviceWaitIdle(handle);
  if (!result)
    REPORT(device, "saw_idle", 0);
  return after_wait(device, result, !result);
}

static VkResult GetFenceStatus(VkDevice handle, VkFence fence) {
  Device *device = device_of(handle);
  VkResult result = device->GetFenceStatus(handle, fence);
  if (!result)
    REPORT(device, "saw_fence", fence);
  return after_wait(device, result, !result);
}

static VkResult WaitForFences(VkDevice handle, uint32_t count, const VkFence *fences,
                              VkBool32 waits_for_all, uint64_t timeout) {
  Device *device = device_of(handle);
  VkResult result = device->WaitForFences(handle, count, fences, waits_for_all, timeout);
  for (uint32_t i = 0; !result && i < count; i++)
    if (waits_for_all || !device->GetFenceStatus(handle, fences[i]))
      REPORT(device, "saw_fence", fences[i]);
  return after_wait(device, result, !result);
}

static VkResult GetSemaphoreCounterValue(VkDevice handle, VkSemaphore semaphore, uint64_t *out) {
  Device *device = device_of(handle);
  VkResult result = device->GetSemaphoreCounterValue(handle, semaphore, out);
  if (!result)
    REPORT(device, "saw_semaphore", semaphore, *out);
  return after_wait(device, result, !result);
}

static VkResult WaitSemaphores(VkDevice handle, const VkSemaphoreWaitInfo *info, uint64_t timeout) {
  Device *device = device_of(handle);
  VkResult result = device->WaitSemaphores(handle, info, timeout);
  for (uint32_t i = 0; !result && i < info->semaphoreCount; i++) {
    uint64_t value = info->pValues[i];
    if (!(info->flags & VK_SEMAPHORE_WAIT_ANY_BIT) ||
        !device->GetSemaphoreCounterValue(handle, info->pSemaphores[i], &value))
      REPORT(device, "saw_semaphore", info->pSemaphores[i], value);
  }
  return after_wait(device, result, !result);
}

static VkResult GetEventStatus(VkDevice handle, VkEvent event) {
  Device *device = device_of(handle);
  VkResult result = device->GetEventStatus(handle, event);
  if (result == VK_EVENT_SET)
    REPORT(device, "saw_event", event);
  return after_wait(device, result, result == VK_EVENT_SET);
}

static VkResult GetQueryPoolResults(VkDevice handle, VkQueryPool pool, uint32_t first, uint32_t count,
                                    size_t size, void *out, VkDeviceSize stride, VkQueryResultFlags flags) {
  Device *device = device_of(handle);
  VkResult result = device->GetQueryPoolResults(handle, pool, first, count, size, out, stride, flags);
  return after_wait(device, result, !result);
}

DESTROY_HOOK(Semaphore, VK_OBJECT_TYPE_SEMAPHORE)

const Hook queue_hooks[] = {
    HOOK(GetDeviceQueue, ANY_MODE),
    HOOK(GetDeviceQueue2, ANY_MODE),
    HOOK(QueueSubmit, ANY_MODE),
    HOOK(QueueSubmit2, ANY_MODE),
    HOOK(QueueBindSparse, TAKES_SNAPSHOTS),
    HOOK(CreateSemaphore, TAKES_SNAPSHOTS),
    HOOK(DestroySemaphore, TAKES_SNAPSHOTS),
    HOOK(SignalSemaphore, TAKES_SNAPSHOTS),
    HOOK(QueueWaitIdle, ANY_MODE),
    HOOK(DeviceWaitIdle, ANY_MODE),
    HOOK(GetFenceStatus, ANY_MODE),
    HOOK(WaitForFences, ANY_MODE),
    HOOK(GetSemaphoreCounterValue, ANY_MODE),
    HOOK(WaitSemaphores, ANY_MODE),
    HOOK(GetEventStatus, ANY_MODE),
    HOOK(GetQueryPoolResults, ANY_MODE),
    {0},
};
