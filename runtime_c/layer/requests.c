/* The objects that the layer makes for vkrun: blocks of memory, query pools and command buffers. */
#include "requests.h"

#include <signal.h>
#include <sys/mman.h>
#include <time.h>

enum { POLL_STEP_MS = 10, STEPS_PER_POLL = 25 };

/* A buffer that takes snapshots. If it is shared, its memory is a file that vkrun has mapped too,
 * and so outlives the process. */
typedef struct Block {
  struct Block *next;
  VkBuffer buffer;
  VkDeviceMemory memory;
  void *mapping;
  size_t size;
  bool is_shared;
} Block;

/* vkrun can read a block that is not shared only while the layer waits for an answer. This thread
 * asks now and then, so that the inputs of a dispatch are saved even if that never ends. */
static void *poll_until_stopped(void *argument) {
  Device *device = argument;
  for (unsigned step = 1; device->is_polling; step++) {
    nanosleep(&(struct timespec){.tv_nsec = POLL_STEP_MS * 1000000}, NULL);
    if (step % STEPS_PER_POLL == 0)
      free(ask(device, "poll", NULL, 0).words);
  }
  return NULL;
}

static void start_polling(Device *device) {
  if (device->is_polling)
    return;
  sigset_t all, before; /* The application's signals are for its own threads. */
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  device->is_polling = true;
  if (pthread_create(&device->poller, NULL, poll_until_stopped, device))
    device->is_polling = false;
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void stop_polling(Device *device) {
  if (device->is_polling) {
    device->is_polling = false;
    pthread_join(device->poller, NULL);
  }
}

/* Returns the allowed type of coherent memory that the host reads fastest, or -1. */
static int readable_memory_type(Device *device, uint32_t allowed) {
  VkPhysicalDeviceMemoryProperties all;
  device->instance->GetPhysicalDeviceMemoryProperties(device->adapter, &all);
  VkFlags needed = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  for (int pass = 0; pass < 2; pass++) {
    VkFlags wanted = pass ? needed : needed | VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
    for (uint32_t i = 0; i < all.memoryTypeCount; i++)
      if (allowed >> i & 1 && (all.memoryTypes[i].propertyFlags & wanted) == wanted)
        return i;
  }
  return -1;
}

static void release_block(Device *device, Block *block) {
  device->DestroyBuffer(device->handle, block->buffer, NULL);
  device->FreeMemory(device->handle, block->memory, NULL);
  if (block->is_shared)
    munmap(block->mapping, block->size);
  *block = (Block){.size = block->size};
}

/* Gives a block its buffer and its memory, and returns whether it could. */
static bool fill_block(Device *device, Block *block) {
  VkFlags kind = VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT;
  VkExternalMemoryBufferCreateInfo external = {VK_STRUCTURE_TYPE_EXTERNAL_MEMORY_BUFFER_CREATE_INFO,
                                               .handleTypes = kind};
  VkBufferCreateInfo info = {
      VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, block->is_shared ? &external : NULL, .size = block->size,
      .usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT};
  VkBuffer buffer;
  if (device->CreateBuffer(device->handle, &info, NULL, &buffer))
    return false;
  block->buffer = buffer;
  VkMemoryRequirements needs;
  device->GetBufferMemoryRequirements(device->handle, buffer, &needs);
  VkMemoryHostPointerPropertiesEXT host = {VK_STRUCTURE_TYPE_MEMORY_HOST_POINTER_PROPERTIES_EXT,
                                           .memoryTypeBits = ~0u};
  if (block->is_shared &&
      (needs.size > block->size ||
       device->GetMemoryHostPointerPropertiesEXT(device->handle, kind, block->mapping, &host)))
    return false;
  int type = readable_memory_type(device, needs.memoryTypeBits & host.memoryTypeBits);
  VkImportMemoryHostPointerInfoEXT import = {VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT,
                                             NULL, kind, block->mapping};
  VkMemoryAllocateInfo allocation = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
                                     block->is_shared ? &import : NULL, needs.size, type};
  VkDeviceMemory memory;
  if (type < 0 || device->AllocateMemory(device->handle, &allocation, NULL, &memory))
    return false;
  block->memory = memory;
  return !device->BindBufferMemory(device->handle, buffer, memory, 0) &&
         (block->is_shared ||
          !device->MapMemory(device->handle, memory, 0, VK_WHOLE_SIZE, 0, &block->mapping));
}

/* Returns a block, shared through `file` if the driver can import that, or else NULL. */
static Block *allocate_block(Device *device, size_t size, int file) {
  Block *block = calloc(1, sizeof *block);
  if (!block)
    return NULL;
  block->size = size;
  if (device->imports_host_memory) {
    block->mapping = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    block->is_shared = block->mapping != MAP_FAILED;
    if (block->is_shared && !fill_block(device, block))
      release_block(device, block);
  }
  if (!block->is_shared) {
    if (!fill_block(device, block)) {
      release_block(device, block);
      free(block);
      return NULL;
    }
    start_polling(device);
  }
  block->next = device->blocks;
  return device->blocks = block;
}

static void free_block(Device *device, VkBuffer buffer) {
  Block **link = &device->blocks;
  while (*link && (*link)->buffer != buffer)
    link = &(*link)->next;
  Block *block = *link;
  if (block) {
    *link = block->next;
    release_block(device, block);
    free(block);
  }
}

/* Returns a command buffer with these commands, in a new pool, or else NULL. */
static VkCommandBuffer record_command_buffer(Device *device, uint32_t family, Answer *commands,
                                             VkCommandPool *pool) {
  VkCommandPoolCreateInfo pool_info = {VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                       .queueFamilyIndex = family};
  if (device->CreateCommandPool(device->handle, &pool_info, NULL, pool))
    return NULL;
  VkCommandBufferAllocateInfo info = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, NULL, *pool,
                                      VK_COMMAND_BUFFER_LEVEL_PRIMARY, 1};
  VkCommandBufferBeginInfo begin = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO,
                                    .flags = VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT};
  VkCommandBuffer buffer;
  if (!device->AllocateCommandBuffers(device->handle, &info, &buffer) &&
      !device->adopt(device->handle, buffer) && !device->BeginCommandBuffer(buffer, &begin)) {
    record_commands(device, buffer, commands);
    if (!device->EndCommandBuffer(buffer))
      return buffer;
  }
  device->DestroyCommandPool(device->handle, *pool, NULL);
  return NULL;
}

static void destroy_object(Device *device, VkObjectType type, uint64_t object) {
  if (type == VK_OBJECT_TYPE_QUERY_POOL)
    device->DestroyQueryPool(device->handle, object, NULL);
  else if (type == VK_OBJECT_TYPE_COMMAND_POOL)
    device->DestroyCommandPool(device->handle, object, NULL);
  else if (type == VK_OBJECT_TYPE_BUFFER)
    device->DestroyBuffer(device->handle, object, NULL);
  else if (type == VK_OBJECT_TYPE_IMAGE)
    device->DestroyImage(device->handle, object, NULL);
  else if (type == VK_OBJECT_TYPE_DEVICE_MEMORY)
    device->FreeMemory(device->handle, object, NULL);
}

#define REPLY(...)                                                                                 \
  channel_send(&device->channel, (uint64_t[]){__VA_ARGS__}, sizeof((uint64_t[]){__VA_ARGS__}))

void serve_request(Device *device, Request request, Answer *operands, int file) {
  uint64_t first = take(operands);
  switch (request) {
  case ALLOCATE_BLOCK: {
    const Block *block = allocate_block(device, first, file) ?: &(Block){0};
    REPLY(block->buffer, ID(block->mapping), block->is_shared);
    break;
  }
  case FREE_BLOCK:
    free_block(device, first);
    break;
  case READ_HOST_MEMORY:
    channel_send(&device->channel, (void *)(uintptr_t)first, take(operands));
    break;
  case CLEAR_HOST_MEMORY:
    memset((void *)(uintptr_t)first, 0, take(operands));
    break;
  case CREATE_QUERY_POOL: {
    VkQueryPoolCreateInfo info = {VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                                  .queryType = VK_QUERY_TYPE_TIMESTAMP, .queryCount = first};
    VkQueryPool pool;
    bool has_failed = device->CreateQueryPool(device->handle, &info, NULL, &pool);
    REPLY(has_failed ? 0 : pool);
    break;
  }
  case RECORD_COMMAND_BUFFER: {
    VkCommandPool pool = 0;
    VkCommandBuffer buffer = record_command_buffer(device, first, operands, &pool);
    REPLY(ID(buffer), pool);
    break;
  }
  case DESTROY_OBJECT:
    destroy_object(device, first, take(operands));
    break;
  default:
    channel_close(&device->channel);
  }
}
