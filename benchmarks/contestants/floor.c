/* Plain Vulkan with no checks: what the driver itself costs.
 *
 * "staged" copies through mapped buffers, and submits commands that were recorded once.
 * "imported" lends the host's pages to the device, and so records again, at each launch.
 * Both sleep on a fence, unless a way of waiting follows the name: "+fence" polls the fence, and
 * "+event" polls an event that the commands set, with a fence only now and then. */
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <vulkan/vulkan.h>

#include "worker.h"

#define MUST(call) ((call) < VK_SUCCESS ? fail("failed: " #call) : (void)0)
#define TYPE(name) .sType = VK_STRUCTURE_TYPE_##name
#define HOST_PAGES VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT
#define STORAGE VK_DESCRIPTOR_TYPE_STORAGE_BUFFER

typedef struct {
  VkBuffer buffers[3];
  VkDeviceMemory memories[3];
  void *mapped[3];
  VkDescriptorPool pool;
  VkDescriptorSet set;
  VkPipeline pipelines[KERNELS_IN_TURN];
  VkCommandBuffer commands[KERNELS_IN_TURN];
} State;

enum { RUNS_BETWEEN_FENCES = 1024, LARGE_COPY = 4 << 20, COPY_THREADS = 4 };

static int imports, polls_fence, polls_event;
static size_t alignment = 16;
static uint32_t memory_type;
static VkDevice device;
static VkQueue queue;
static VkFence fence;
static VkEvent event;
static VkCommandPool command_pool;
static VkDescriptorSetLayout set_layout;
static VkPipelineLayout pipeline_layout;

static void create_shared_objects(void) {
  VkDescriptorSetLayoutBinding bindings[3];
  for (uint32_t i = 0; i < 3; i++)
    bindings[i] = (VkDescriptorSetLayoutBinding){i, STORAGE, 1, VK_SHADER_STAGE_COMPUTE_BIT, NULL};
  VkDescriptorSetLayoutCreateInfo set = {TYPE(DESCRIPTOR_SET_LAYOUT_CREATE_INFO),
                                         .bindingCount = 3, .pBindings = bindings};
  MUST(vkCreateDescriptorSetLayout(device, &set, NULL, &set_layout));
  VkPipelineLayoutCreateInfo layout = {TYPE(PIPELINE_LAYOUT_CREATE_INFO), .setLayoutCount = 1,
                                       .pSetLayouts = &set_layout};
  MUST(vkCreatePipelineLayout(device, &layout, NULL, &pipeline_layout));
  VkCommandPoolCreateInfo pool = {TYPE(COMMAND_POOL_CREATE_INFO),
                                  .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT};
  MUST(vkCreateCommandPool(device, &pool, NULL, &command_pool));
  VkFenceCreateInfo unsignalled = {TYPE(FENCE_CREATE_INFO)};
  MUST(vkCreateFence(device, &unsignalled, NULL, &fence));
  VkEventCreateInfo unset = {TYPE(EVENT_CREATE_INFO)};
  MUST(vkCreateEvent(device, &unset, NULL, &event));
}

const char *contestant_open(const char *way) {
  imports = strstr(way, "imported") != NULL;
  polls_fence = strstr(way, "+fence") != NULL;
  polls_event = strstr(way, "+event") != NULL;
  VkApplicationInfo application = {TYPE(APPLICATION_INFO), .apiVersion = VK_API_VERSION_1_1};
  VkInstanceCreateInfo instance_info = {TYPE(INSTANCE_CREATE_INFO),
                                        .pApplicationInfo = &application};
  VkInstance instance;
  MUST(vkCreateInstance(&instance_info, NULL, &instance));
  VkPhysicalDevice adapter;
  uint32_t count = 1;
  MUST(vkEnumeratePhysicalDevices(instance, &count, &adapter));
  if (!count) fail("no device");

  VkPhysicalDeviceExternalMemoryHostPropertiesEXT import_limits = {
      TYPE(PHYSICAL_DEVICE_EXTERNAL_MEMORY_HOST_PROPERTIES_EXT)};
  static VkPhysicalDeviceProperties2 about = {TYPE(PHYSICAL_DEVICE_PROPERTIES_2)};
  about.pNext = imports ? &import_limits : NULL;
  vkGetPhysicalDeviceProperties2(adapter, &about);
  if (imports) alignment = import_limits.minImportedHostPointerAlignment;

  VkPhysicalDeviceMemoryProperties memory;
  vkGetPhysicalDeviceMemoryProperties(adapter, &memory);
  VkFlags wanted = VK_MEMORY_PROPERTY_HOST_COHERENT_BIT | VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
  while (~memory.memoryTypes[memory_type].propertyFlags & wanted)
    if (++memory_type == memory.memoryTypeCount) fail("no coherent, cached memory");

  float priority = 1;
  const char *extension = VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME;
  VkDeviceQueueCreateInfo queue_info = {TYPE(DEVICE_QUEUE_CREATE_INFO), .queueCount = 1,
                                        .pQueuePriorities = &priority};
  VkDeviceCreateInfo device_info = {TYPE(DEVICE_CREATE_INFO), .queueCreateInfoCount = 1,
                                    .pQueueCreateInfos = &queue_info,
                                    .enabledExtensionCount = imports,
                                    .ppEnabledExtensionNames = &extension};
  MUST(vkCreateDevice(adapter, &device_info, NULL, &device));
  vkGetDeviceQueue(device, 0, 0, &queue);
  create_shared_objects();
  return about.properties.deviceName;
}

size_t contestant_alignment(void) { return alignment; }

static void bind_buffers(const Job *job, State *state) {
  float *arrays[] = {job->a, job->b, job->c};
  VkDescriptorBufferInfo ranges[3];
  for (int i = 0; i < 3; i++) {
    VkExternalMemoryBufferCreateInfo external = {TYPE(EXTERNAL_MEMORY_BUFFER_CREATE_INFO),
                                                 .handleTypes = HOST_PAGES};
    VkBufferCreateInfo buffer = {TYPE(BUFFER_CREATE_INFO), .pNext = imports ? &external : NULL,
                                 .size = job->bytes, .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT};
    MUST(vkCreateBuffer(device, &buffer, NULL, &state->buffers[i]));
    VkImportMemoryHostPointerInfoEXT pages = {TYPE(IMPORT_MEMORY_HOST_POINTER_INFO_EXT),
                                              .handleType = HOST_PAGES, .pHostPointer = arrays[i]};
    VkMemoryAllocateInfo memory = {
        TYPE(MEMORY_ALLOCATE_INFO), .pNext = imports ? &pages : NULL,
        .allocationSize = (job->bytes + alignment - 1) / alignment * alignment,
        .memoryTypeIndex = memory_type};
    MUST(vkAllocateMemory(device, &memory, NULL, &state->memories[i]));
    MUST(vkBindBufferMemory(device, state->buffers[i], state->memories[i], 0));
    if (!imports)
      MUST(vkMapMemory(device, state->memories[i], 0, VK_WHOLE_SIZE, 0, &state->mapped[i]));
    ranges[i] = (VkDescriptorBufferInfo){state->buffers[i], 0, job->bytes};
  }
  VkWriteDescriptorSet write = {TYPE(WRITE_DESCRIPTOR_SET), .dstSet = state->set,
                                .descriptorCount = 3, .descriptorType = STORAGE,
                                .pBufferInfo = ranges};
  vkUpdateDescriptorSets(device, 1, &write, 0, NULL);
}

static void free_buffers(State *state) {
  for (int i = 0; i < 3; i++) {
    vkDestroyBuffer(device, state->buffers[i], NULL);
    vkFreeMemory(device, state->memories[i], NULL);
  }
}

static void record(const Job *job, State *state, int kernel) {
  VkCommandBuffer commands = state->commands[kernel];
  VkCommandBufferBeginInfo begin = {TYPE(COMMAND_BUFFER_BEGIN_INFO)};
  if (polls_event) begin.flags = VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT;
  MUST(vkBeginCommandBuffer(commands, &begin));
  vkCmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, state->pipelines[kernel]);
  vkCmdBindDescriptorSets(commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline_layout, 0, 1,
                          &state->set, 0, NULL);
  for (int left = job->is_chain ? CHAIN_LAUNCHES : 1; left--;) {
    vkCmdDispatch(commands, job->grid_x, job->grid_y, 1);
    VkMemoryBarrier barrier = {
        TYPE(MEMORY_BARRIER), .srcAccessMask = VK_ACCESS_SHADER_WRITE_BIT,
        .dstAccessMask = left ? VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT
                              : VK_ACCESS_HOST_READ_BIT};
    VkFlags next = left ? VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT : VK_PIPELINE_STAGE_HOST_BIT;
    vkCmdPipelineBarrier(commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, next, 0, 1, &barrier, 0,
                         NULL, 0, NULL);
  }
  if (polls_event) vkCmdSetEvent(commands, event, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT);
  MUST(vkEndCommandBuffer(commands));
}

static VkPipeline compile(const Job *job, int kernel) {
  VkShaderModuleCreateInfo code = {TYPE(SHADER_MODULE_CREATE_INFO)};
  code.pCode = read_kernel(job, kernel, &code.codeSize);
  VkComputePipelineCreateInfo info = {
      TYPE(COMPUTE_PIPELINE_CREATE_INFO), .layout = pipeline_layout,
      .stage = {TYPE(PIPELINE_SHADER_STAGE_CREATE_INFO), .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                .pName = "main"}};
  MUST(vkCreateShaderModule(device, &code, NULL, &info.stage.module));
  VkPipeline pipeline;
  MUST(vkCreateComputePipelines(device, VK_NULL_HANDLE, 1, &info, NULL, &pipeline));
  vkDestroyShaderModule(device, info.stage.module, NULL);
  return pipeline;
}

void contestant_prepare(Job *job) {
  State *state = job->state = calloc(1, sizeof *state);
  VkDescriptorPoolSize room = {STORAGE, 3};
  VkDescriptorPoolCreateInfo pool = {TYPE(DESCRIPTOR_POOL_CREATE_INFO), .maxSets = 1,
                                     .poolSizeCount = 1, .pPoolSizes = &room};
  MUST(vkCreateDescriptorPool(device, &pool, NULL, &state->pool));
  VkDescriptorSetAllocateInfo set = {TYPE(DESCRIPTOR_SET_ALLOCATE_INFO),
                                     .descriptorPool = state->pool, .descriptorSetCount = 1,
                                     .pSetLayouts = &set_layout};
  MUST(vkAllocateDescriptorSets(device, &set, &state->set));
  VkCommandBufferAllocateInfo commands = {TYPE(COMMAND_BUFFER_ALLOCATE_INFO),
                                          .commandPool = command_pool,
                                          .commandBufferCount = job->kernel_count};
  MUST(vkAllocateCommandBuffers(device, &commands, state->commands));
  if (!imports) bind_buffers(job, state);
  for (int kernel = 0; kernel < job->kernel_count; kernel++) {
    state->pipelines[kernel] = compile(job, kernel);
    if (!imports) record(job, state, kernel);
  }
}

static void submit_and_wait(const VkCommandBuffer *commands) {
  VkSubmitInfo submit = {TYPE(SUBMIT_INFO), .commandBufferCount = 1, .pCommandBuffers = commands};
  static unsigned runs;
  if (polls_event && ++runs % RUNS_BETWEEN_FENCES) {
    MUST(vkResetEvent(device, event));
    MUST(vkQueueSubmit(queue, 1, &submit, VK_NULL_HANDLE));
    do sched_yield();
    while (vkGetEventStatus(device, event) == VK_EVENT_RESET);
    return;
  }
  MUST(vkQueueSubmit(queue, 1, &submit, fence));
  while (polls_fence && vkWaitForFences(device, 1, &fence, VK_TRUE, 0) == VK_TIMEOUT) sched_yield();
  MUST(vkWaitForFences(device, 1, &fence, VK_TRUE, UINT64_MAX));
  MUST(vkResetFences(device, 1, &fence));
}

typedef struct { char *to; const char *from; size_t bytes; } Share;

static void *copy_share(void *data) {
  Share *share = data;
  return memcpy(share->to, share->from, share->bytes);
}

/* One core cannot fill the memory bus. */
static void copy(void *to, const void *from, size_t bytes) {
  long helpers = bytes < LARGE_COPY ? 0 : sysconf(_SC_NPROCESSORS_ONLN) - 1;
  if (helpers >= COPY_THREADS) helpers = COPY_THREADS - 1;
  pthread_t threads[COPY_THREADS];
  Share shares[COPY_THREADS];
  size_t each = bytes / (helpers + 1), done = 0;
  for (long i = 0; i < helpers; i++, done += each) {
    shares[i] = (Share){(char *)to + done, (const char *)from + done, each};
    if (pthread_create(&threads[i], NULL, copy_share, &shares[i])) fail("no thread");
  }
  memcpy((char *)to + done, (const char *)from + done, bytes - done);
  for (long i = 0; i < helpers; i++) pthread_join(threads[i], NULL);
}

void contestant_launch(Job *job, int kernel) {
  State *state = job->state;
  if (imports) {
    bind_buffers(job, state);
    record(job, state, kernel);
    submit_and_wait(&state->commands[kernel]);
    free_buffers(state);
  } else {
    copy(state->mapped[0], job->a, job->bytes);
    copy(state->mapped[1], job->b, job->bytes);
    submit_and_wait(&state->commands[kernel]);
    copy(job->c, state->mapped[job->is_chain ? 0 : 2], job->bytes);
  }
}

void contestant_drop(Job *job) {
  State *state = job->state;
  MUST(vkQueueWaitIdle(queue));
  vkFreeCommandBuffers(device, command_pool, job->kernel_count, state->commands);
  for (int kernel = 0; kernel < job->kernel_count; kernel++)
    vkDestroyPipeline(device, state->pipelines[kernel], NULL);
  vkDestroyDescriptorPool(device, state->pool, NULL);
  if (!imports) free_buffers(state);
  free(state);
}
