/* A Vulkan layer that makes lavapipe look, and fail, like a GPU. It reads these variables:
 *
 *   SIM_GPU      nvidia (RTX 4070), amd (RX 6600), intel (Iris Xe) or mali. Limits and features follow public
 *                reports of those devices, and memory is a typical layout for each vendor.
 *   SIM_LOSE_AT  The process's Nth submit succeeds but never runs, and that device is lost. A new one works.
 *   SIM_VRAM_MB  All the device-local memory of the process together.
 *   SIM_LANES    The device reports subgroups of 64, as AMD's do, and offers all sizes from this one up. Those of
 *                lavapipe still run, so only the log is of use for a kernel with subgroup instructions.
 *   SIM_QUEUES   With 2, the family has a second queue. Lavapipe's own does the work of both, in turn.
 *   SIM_MODULES  A folder that gets each module that the driver is given, as 0.spv, 1.spv and so on.
 *   SIM_LOG      A file that gets a line for each allocation, mapping, flush, submit and recorded command.
 *                `flags`, `from` and `to` are memory property bits. Misuse is logged as `invalid`.
 *
 * New memory holds junk, memory that is not coherent is a second copy, and read-only pages cannot be imported.
 * Speed, overlapping work and matrix shapes are not simulated. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vk_layer.h>

#define MIB(n) ((VkDeviceSize)(n) << 20)
#define ANY UINT32_MAX /* A limit that is no stricter than lavapipe's. */
#define ATOM 64        /* All these devices have this nonCoherentAtomSize. */
#define JUNK 0xCD      /* New memory holds this, since a GPU does not promise zeros. */
#define LOWER(field, limit) ((field) = (field) < (limit) ? (field) : (limit))
#define RAISE(field, limit) ((field) = (field) > (limit) ? (field) : (limit))
#define TYPE(name) VK_STRUCTURE_TYPE_##name
#define NOTE(format, ...) (log_file < 0 ? 0 : dprintf(log_file, format "\n", ##__VA_ARGS__))

/* ---- The devices ---- */

enum { LOCAL = 1, VISIBLE = 2, COHERENT = 4, CACHED = 8, MAPPABLE = VISIBLE | COHERENT }; /* Vulkan's own bits. */

typedef struct {
    const char *name;
    VkPhysicalDeviceType kind;
    uint32_t vendor;
    VkDriverId driver;
    uint32_t heap_count, type_count;
    VkMemoryHeap heaps[3];
    VkMemoryType types[5];
    uint32_t storage_alignment, uniform_alignment, uniform_bytes, storage_buffers, invocations, depth, allocations;
    bool has_f64, has_buffer_float_add;
    const char *hidden; /* The extensions that it lacks, each followed by a space. */
} Profile;

static const Profile profiles[] = {
    {"nvidia", VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU, 0x10DE, VK_DRIVER_ID_NVIDIA_PROPRIETARY, 3, 5,
     {{MIB(8192), LOCAL}, {MIB(12288), 0}, {MIB(246), LOCAL}},
     {{0, 1}, {LOCAL, 0}, {MAPPABLE, 1}, {MAPPABLE | CACHED, 1}, {LOCAL | MAPPABLE, 2}},
     16, 64, 65536, ANY, 1024, 64, 4096, true, true, "VK_EXT_shader_atomic_float2 "},
    {"amd", VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU, 0x1002, VK_DRIVER_ID_MESA_RADV, 3, 4,
     {{MIB(7936), LOCAL}, {MIB(8192), 0}, {MIB(256), LOCAL}},
     {{LOCAL, 0}, {MAPPABLE, 1}, {LOCAL | MAPPABLE, 2}, {MAPPABLE | CACHED, 1}},
     4, 4, ANY, ANY, 1024, 1024, ANY, true, false, "VK_KHR_cooperative_matrix "},
    {"intel", VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU, 0x8086, VK_DRIVER_ID_INTEL_OPEN_SOURCE_MESA, 1, 1,
     {{MIB(2048), LOCAL}},
     {{LOCAL | MAPPABLE | CACHED, 0}},
     4, 64, ANY, ANY, 1024, 1024, ANY, false, false, "VK_KHR_cooperative_matrix "},
    {"mali", VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU, 0x13B5, VK_DRIVER_ID_ARM_PROPRIETARY, 1, 2,
     {{MIB(3648), LOCAL}},
     {{LOCAL | MAPPABLE, 0}, {LOCAL | VISIBLE | CACHED, 0}},
     64, 16, 65536, 35, 512, 512, ANY, false, false,
     "VK_KHR_cooperative_matrix VK_EXT_external_memory_host VK_EXT_robustness2 VK_KHR_robustness2 "
     "VK_EXT_shader_atomic_float VK_EXT_shader_atomic_float2 "},
};

/* ---- State ---- */

/* The commands that the layer replaces. Each is a function of the same name below. */
#define INSTANCE_COMMANDS(X) \
    X(DestroyInstance) X(EnumerateDeviceExtensionProperties) X(GetPhysicalDeviceProperties) \
    X(GetPhysicalDeviceProperties2) X(GetPhysicalDeviceFeatures) X(GetPhysicalDeviceFeatures2) \
    X(GetPhysicalDeviceMemoryProperties) X(GetPhysicalDeviceMemoryProperties2) \
    X(GetPhysicalDeviceQueueFamilyProperties) X(GetPhysicalDeviceQueueFamilyProperties2)
#define DEVICE_COMMANDS(X) \
    X(DestroyDevice) X(GetDeviceQueue) X(AllocateMemory) X(FreeMemory) X(MapMemory) X(UnmapMemory) X(FlushMappedMemoryRanges) \
    X(InvalidateMappedMemoryRanges) X(GetMemoryHostPointerPropertiesEXT) X(GetBufferMemoryRequirements) \
    X(GetBufferMemoryRequirements2) X(GetImageMemoryRequirements) X(GetImageMemoryRequirements2) \
    X(BindBufferMemory) X(BindBufferMemory2) X(DestroyBuffer) X(QueueSubmit) X(QueueSubmit2) X(QueueWaitIdle) \
    X(DeviceWaitIdle) X(WaitForFences) X(GetFenceStatus) X(GetEventStatus) X(WaitSemaphores) \
    X(GetSemaphoreCounterValue) X(GetQueryPoolResults) X(CreateShaderModule) X(CreateComputePipelines) \
    X(BeginCommandBuffer) X(CmdDispatch) X(CmdCopyBuffer) X(CmdPipelineBarrier) X(CmdPipelineBarrier2)

/* What the layer knows of one Vulkan object. Every kind of record starts with this. */
typedef struct Record { struct Record *next; const void *key; } Record;

/* An instance or a device, with the commands of the next layer down. */
typedef struct {
    Record record;
    VkInstance instance;
    PFN_vkGetInstanceProcAddr find_in_instance;
    PFN_vkGetDeviceProcAddr find_in_device;
    _Atomic bool lost;
    _Atomic uint32_t allocations;
    VkQueue queue; /* Lavapipe's, once a second has been asked for. */
    const void *second_queue;
#define X(name) PFN_vk##name name;
    INSTANCE_COMMANDS(X) DEVICE_COMMANDS(X)
#undef X
} Chain;

/* The device works on `real`. Where memory is not coherent, the host gets `shadow` instead. */
typedef struct { Record record; VkDeviceSize size, mapped_end; VkMemoryType type; char *real, *shadow; } Memory;
typedef struct { Record record; VkMemoryPropertyFlags flags; } Buffer;
typedef struct { Record record; unsigned dispatches; } Commands;

static Profile gpu;
static int log_file = -1;
static unsigned long lose_at, fewest_lanes, queue_count;
static _Atomic unsigned long submits;
static VkDeviceSize vram;
static _Atomic VkDeviceSize vram_used, heap_used[3];
static Record *chains, *memories, *buffers, *command_buffers;
static pthread_mutex_t lists_lock = PTHREAD_MUTEX_INITIALIZER;

static void *remember(Record **list, const void *key, size_t size) {
    Record *record = calloc(1, size);
    pthread_mutex_lock(&lists_lock);
    *record = (Record){*list, key};
    *list = record;
    pthread_mutex_unlock(&lists_lock);
    return record;
}

static void *recall(Record **list, const void *key, bool unlink) {
    pthread_mutex_lock(&lists_lock);
    while (*list && (*list)->key != key) list = &(*list)->next;
    Record *record = *list;
    if (record && unlink) *list = record->next;
    pthread_mutex_unlock(&lists_lock);
    return record;
}

/* The loader starts an instance or a device, and all their children, with the same pointer. */
static const void *family_of(const void *handle) { return *(void *const *)handle; }
static Chain *below(const void *handle) { return recall(&chains, family_of(handle), false); }

static void *find_struct(const void *head, VkStructureType type) {
    const VkBaseInStructure *item = head;
    while (item && item->sType != type) item = item->pNext;
    return (void *)item;
}

static unsigned long number_in(const char *variable) { return strtoul(getenv(variable) ?: "0", NULL, 10); }

static void read_settings(void) {
    const char *name = getenv("SIM_GPU") ?: "nvidia", *path = getenv("SIM_LOG");
    for (size_t i = 0; i < sizeof profiles / sizeof *profiles; i++)
        if (!strcmp(name, profiles[i].name)) gpu = profiles[i];
    if (!gpu.name) fprintf(stderr, "SIM_GPU is \"%s\"; it must be nvidia, amd, intel or mali\n", name);
    if (path) log_file = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
    lose_at = number_in("SIM_LOSE_AT");
    fewest_lanes = number_in("SIM_LANES");
    queue_count = number_in("SIM_QUEUES") ?: 1;
    vram = MIB(number_in("SIM_VRAM_MB")) ?: UINT64_MAX;
    for (uint32_t i = 0; i < gpu.heap_count; i++)
        if (gpu.heaps[i].flags & LOCAL) LOWER(gpu.heaps[i].size, vram);
}

/* ---- What the device says of itself ---- */

/* Lavapipe still does the work, so a limit only ever becomes stricter. */
static void disguise(VkPhysicalDeviceProperties *properties) {
    VkPhysicalDeviceLimits *limits = &properties->limits;
    snprintf(properties->deviceName, sizeof properties->deviceName, "Simulated %s GPU", gpu.name);
    properties->deviceType = gpu.kind;
    properties->vendorID = gpu.vendor;
    limits->nonCoherentAtomSize = ATOM;
    RAISE(limits->minStorageBufferOffsetAlignment, gpu.storage_alignment);
    RAISE(limits->minUniformBufferOffsetAlignment, gpu.uniform_alignment);
    LOWER(limits->maxUniformBufferRange, gpu.uniform_bytes);
    LOWER(limits->maxPerStageDescriptorStorageBuffers, gpu.storage_buffers);
    LOWER(limits->maxMemoryAllocationCount, gpu.allocations);
    LOWER(limits->maxComputeWorkGroupInvocations, gpu.invocations);
    for (int i = 0; i < 3; i++) LOWER(limits->maxComputeWorkGroupSize[i], i < 2 ? gpu.invocations : gpu.depth);
}

static void GetPhysicalDeviceProperties(VkPhysicalDevice adapter, VkPhysicalDeviceProperties *out) {
    below(adapter)->GetPhysicalDeviceProperties(adapter, out);
    disguise(out);
}

static void GetPhysicalDeviceProperties2(VkPhysicalDevice adapter, VkPhysicalDeviceProperties2 *out) {
    below(adapter)->GetPhysicalDeviceProperties2(adapter, out);
    disguise(&out->properties);
    VkPhysicalDeviceDriverProperties *driver = find_struct(out, TYPE(PHYSICAL_DEVICE_DRIVER_PROPERTIES));
    VkPhysicalDeviceVulkan12Properties *core = find_struct(out, TYPE(PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES));
    if (driver) driver->driverID = gpu.driver, strcpy(driver->driverName, "simulated");
    if (core) core->driverID = gpu.driver, strcpy(core->driverName, "simulated");
    if (!fewest_lanes) return;
    VkPhysicalDeviceSubgroupProperties *subgroups = find_struct(out, TYPE(PHYSICAL_DEVICE_SUBGROUP_PROPERTIES));
    VkPhysicalDeviceSubgroupSizeControlProperties *control =
        find_struct(out, TYPE(PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES));
    VkPhysicalDeviceVulkan13Properties *later = find_struct(out, TYPE(PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES));
    if (subgroups) subgroups->subgroupSize = 64;
    if (control) control->minSubgroupSize = fewest_lanes, control->maxSubgroupSize = 64;
    if (later) later->minSubgroupSize = fewest_lanes, later->maxSubgroupSize = 64;
}

static void GetPhysicalDeviceFeatures(VkPhysicalDevice adapter, VkPhysicalDeviceFeatures *out) {
    below(adapter)->GetPhysicalDeviceFeatures(adapter, out);
    out->shaderFloat64 &= gpu.has_f64;
}

static void GetPhysicalDeviceFeatures2(VkPhysicalDevice adapter, VkPhysicalDeviceFeatures2 *out) {
    below(adapter)->GetPhysicalDeviceFeatures2(adapter, out);
    out->features.shaderFloat64 &= gpu.has_f64;
    VkPhysicalDeviceShaderAtomicFloatFeaturesEXT *atomics =
        find_struct(out, TYPE(PHYSICAL_DEVICE_SHADER_ATOMIC_FLOAT_FEATURES_EXT));
    if (atomics) atomics->shaderBufferFloat32AtomicAdd &= gpu.has_buffer_float_add;
}

static bool is_hidden(const char *extension) {
    char word[VK_MAX_EXTENSION_NAME_SIZE + 1];
    snprintf(word, sizeof word, "%s ", extension);
    return strstr(gpu.hidden, word);
}

static VkResult EnumerateDeviceExtensionProperties(VkPhysicalDevice adapter, const char *layer, uint32_t *count,
                                                   VkExtensionProperties *out) {
    uint32_t total = 1024, shown = 0;
    VkExtensionProperties *all = calloc(total, sizeof *all);
    VkResult result = below(adapter)->EnumerateDeviceExtensionProperties(adapter, layer, &total, all);
    for (uint32_t i = 0; result == VK_SUCCESS && i < total; i++) {
        if (is_hidden(all[i].extensionName)) continue;
        if (out && shown == *count) result = VK_INCOMPLETE;
        else if (out) out[shown++] = all[i];
        else shown++;
    }
    free(all);
    *count = shown;
    return result;
}

static void GetPhysicalDeviceMemoryProperties(VkPhysicalDevice adapter, VkPhysicalDeviceMemoryProperties *out) {
    (void)adapter;
    *out = (VkPhysicalDeviceMemoryProperties){.memoryTypeCount = gpu.type_count, .memoryHeapCount = gpu.heap_count};
    memcpy(out->memoryTypes, gpu.types, sizeof gpu.types);
    memcpy(out->memoryHeaps, gpu.heaps, sizeof gpu.heaps);
}

static void GetPhysicalDeviceMemoryProperties2(VkPhysicalDevice adapter, VkPhysicalDeviceMemoryProperties2 *out) {
    GetPhysicalDeviceMemoryProperties(adapter, &out->memoryProperties);
    VkPhysicalDeviceMemoryBudgetPropertiesEXT *budget =
        find_struct(out, TYPE(PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT));
    for (uint32_t i = 0; budget && i < VK_MAX_MEMORY_HEAPS; i++) {
        budget->heapBudget[i] = out->memoryProperties.memoryHeaps[i].size;
        budget->heapUsage[i] = i < gpu.heap_count ? heap_used[i] : 0;
    }
}

static void GetPhysicalDeviceQueueFamilyProperties(VkPhysicalDevice adapter, uint32_t *count, VkQueueFamilyProperties *out) {
    below(adapter)->GetPhysicalDeviceQueueFamilyProperties(adapter, count, out);
    if (out) out->queueCount = queue_count;
}

static void GetPhysicalDeviceQueueFamilyProperties2(VkPhysicalDevice adapter, uint32_t *count, VkQueueFamilyProperties2 *out) {
    below(adapter)->GetPhysicalDeviceQueueFamilyProperties2(adapter, count, out);
    if (out) out->queueFamilyProperties.queueCount = queue_count;
}

/* ---- Memory ---- */

static uint32_t types_with(VkMemoryPropertyFlags flags) {
    uint32_t bits = 0;
    for (uint32_t i = 0; i < gpu.type_count; i++) bits |= ((gpu.types[i].propertyFlags & flags) == flags) << i;
    return bits;
}

/* Any memory type can back any buffer or image. */
#define REQUIREMENTS(name, Subject, Answer, bits) \
    static void name(VkDevice device, Subject subject, Answer *out) { \
        below(device)->name(device, subject, out); \
        out->bits = types_with(0); \
    }
REQUIREMENTS(GetBufferMemoryRequirements, VkBuffer, VkMemoryRequirements, memoryTypeBits)
REQUIREMENTS(GetImageMemoryRequirements, VkImage, VkMemoryRequirements, memoryTypeBits)
REQUIREMENTS(GetBufferMemoryRequirements2, const VkBufferMemoryRequirementsInfo2 *, VkMemoryRequirements2,
             memoryRequirements.memoryTypeBits)
REQUIREMENTS(GetImageMemoryRequirements2, const VkImageMemoryRequirementsInfo2 *, VkMemoryRequirements2,
             memoryRequirements.memoryTypeBits)

static VkResult GetMemoryHostPointerPropertiesEXT(VkDevice device, VkExternalMemoryHandleTypeFlagBits kind,
                                                  const void *pointer, VkMemoryHostPointerPropertiesEXT *out) {
    VkResult result = below(device)->GetMemoryHostPointerPropertiesEXT(device, kind, pointer, out);
    out->memoryTypeBits = types_with(MAPPABLE | CACHED);
    return result;
}

static bool is_writable(const void *pointer, size_t size) {
    FILE *maps = fopen("/proc/self/maps", "re");
    uintptr_t first = (uintptr_t)pointer, start, end;
    char rights[5];
    bool writable = true;
    while (maps && fscanf(maps, "%lx-%lx %4s%*[^\n]", &start, &end, rights) == 3)
        if (start < first + size && first < end && rights[1] != 'w') writable = false;
    if (maps) fclose(maps);
    return writable;
}

/* Counts bytes as used, or as free again, and says whether all that is used fits. */
static bool charge(VkMemoryType type, int64_t bytes) {
    bool fits = (heap_used[type.heapIndex] += bytes) <= gpu.heaps[type.heapIndex].size;
    return (!(type.propertyFlags & LOCAL) || (vram_used += bytes) <= vram) && fits;
}

static VkResult AllocateMemory(VkDevice device, const VkMemoryAllocateInfo *info, const VkAllocationCallbacks *host,
                               VkDeviceMemory *out) {
    Chain *chain = below(device);
    const VkImportMemoryHostPointerInfoEXT *import = find_struct(info, TYPE(IMPORT_MEMORY_HOST_POINTER_INFO_EXT));
    if (info->memoryTypeIndex >= gpu.type_count) return NOTE("invalid rule=no_such_memory_type"), VK_ERROR_UNKNOWN;
    VkMemoryType type = gpu.types[info->memoryTypeIndex];
    VkDeviceSize size = info->allocationSize;
    VkMemoryAllocateInfo plain = *info;
    plain.memoryTypeIndex = 0; /* Lavapipe has just this one. */
    if (size > gpu.heaps[type.heapIndex].size) NOTE("invalid rule=larger_than_its_heap");
    VkResult result = !charge(type, size)                                  ? VK_ERROR_OUT_OF_DEVICE_MEMORY
                      : chain->allocations >= gpu.allocations              ? VK_ERROR_TOO_MANY_OBJECTS
                      : import && !is_writable(import->pHostPointer, size) ? VK_ERROR_INVALID_EXTERNAL_HANDLE
                                                                           : VK_SUCCESS;
    result = result ?: chain->AllocateMemory(device, &plain, host, out);
    NOTE("%s bytes=%lu flags=%u result=%d", import ? "import" : "allocate", size, type.propertyFlags, result);
    if (result) return charge(type, -size), result;
    chain->allocations++;
    Memory *memory = remember(&memories, *out, sizeof *memory);
    memory->size = size, memory->type = type;
    chain->MapMemory(device, *out, 0, VK_WHOLE_SIZE, 0, (void **)&memory->real); /* For as long as it lives. */
    if (!import) memset(memory->real, JUNK, size);
    if ((type.propertyFlags & MAPPABLE) == VISIBLE)
        memory->shadow = memset(aligned_alloc(4096, (size + 4095) / 4096 * 4096), JUNK, size);
    return VK_SUCCESS;
}

static void FreeMemory(VkDevice device, VkDeviceMemory handle, const VkAllocationCallbacks *host) {
    Memory *memory = recall(&memories, handle, true);
    if (!memory) return;
    NOTE("free bytes=%lu", memory->size);
    charge(memory->type, -memory->size);
    below(device)->allocations--;
    below(device)->FreeMemory(device, handle, host);
    free(memory->shadow), free(memory);
}

static VkResult MapMemory(VkDevice device, VkDeviceMemory handle, VkDeviceSize offset, VkDeviceSize size,
                          VkMemoryMapFlags flags, void **out) {
    (void)device, (void)flags;
    Memory *memory = recall(&memories, handle, false);
    if (!memory || !(memory->type.propertyFlags & VISIBLE))
        return NOTE("invalid rule=not_host_visible"), VK_ERROR_MEMORY_MAP_FAILED;
    memory->mapped_end = size == VK_WHOLE_SIZE ? memory->size : offset + size;
    NOTE("map bytes=%lu flags=%u", memory->mapped_end - offset, memory->type.propertyFlags);
    *out = (memory->shadow ?: memory->real) + offset;
    return VK_SUCCESS;
}

static void UnmapMemory(VkDevice device, VkDeviceMemory handle) {
    (void)device;
    Memory *memory = recall(&memories, handle, false);
    if (memory) memory->mapped_end = 0;
}

/* Nothing else ever carries bytes between a shadow and the device. */
static VkResult carry(uint32_t count, const VkMappedMemoryRange *ranges, bool to_device) {
    for (const VkMappedMemoryRange *range = ranges; range < ranges + count; range++) {
        Memory *memory = recall(&memories, range->memory, false);
        if (!memory) continue;
        VkDeviceSize start = range->offset;
        VkDeviceSize end = range->size == VK_WHOLE_SIZE ? memory->mapped_end : start + range->size;
        if (start > end || end > memory->mapped_end || start % ATOM || (end % ATOM && end != memory->size)) {
            NOTE("invalid rule=not_whole_mapped_atoms");
        } else if (memory->shadow) {
            char *to = to_device ? memory->real : memory->shadow, *from = to_device ? memory->shadow : memory->real;
            memcpy(to + start, from + start, end - start);
            NOTE("%s bytes=%lu", to_device ? "flush" : "invalidate", end - start);
        }
    }
    return VK_SUCCESS;
}

static VkResult FlushMappedMemoryRanges(VkDevice device, uint32_t count, const VkMappedMemoryRange *ranges) {
    return (void)device, carry(count, ranges, true);
}

static VkResult InvalidateMappedMemoryRanges(VkDevice device, uint32_t count, const VkMappedMemoryRange *ranges) {
    return (void)device, carry(count, ranges, false);
}

/* A buffer's kind of memory is kept only so that the log can say where a copy goes. */
static void note_binding(VkBuffer buffer, VkDeviceMemory handle) {
    Memory *memory = recall(&memories, handle, false);
    if (memory) ((Buffer *)remember(&buffers, buffer, sizeof(Buffer)))->flags = memory->type.propertyFlags;
    else NOTE("invalid rule=no_such_memory");
}

static VkMemoryPropertyFlags flags_of(VkBuffer handle) {
    Buffer *buffer = recall(&buffers, handle, false);
    return buffer ? buffer->flags : 0;
}

static VkResult BindBufferMemory(VkDevice device, VkBuffer buffer, VkDeviceMemory memory, VkDeviceSize offset) {
    note_binding(buffer, memory);
    return below(device)->BindBufferMemory(device, buffer, memory, offset);
}

static VkResult BindBufferMemory2(VkDevice device, uint32_t count, const VkBindBufferMemoryInfo *infos) {
    for (uint32_t i = 0; i < count; i++) note_binding(infos[i].buffer, infos[i].memory);
    return below(device)->BindBufferMemory2(device, count, infos);
}

static void DestroyBuffer(VkDevice device, VkBuffer buffer, const VkAllocationCallbacks *host) {
    free(recall(&buffers, buffer, true));
    below(device)->DestroyBuffer(device, buffer, host);
}

/* ---- Submitting, and losing the device ---- */

static Commands *record_of(VkCommandBuffer handle) {
    return recall(&command_buffers, handle, false) ?: remember(&command_buffers, handle, sizeof(Commands));
}

static void GetDeviceQueue(VkDevice device, uint32_t family, uint32_t index, VkQueue *out) {
    Chain *chain = below(device);
    chain->GetDeviceQueue(device, family, 0, out);
    if (index) chain->queue = *out, chain->second_queue = family_of(device), *out = (VkQueue)&chain->second_queue;
}

/* Two threads may submit at once, to what they take for different queues. */
static pthread_mutex_t queue_lock = PTHREAD_MUTEX_INITIALIZER;
#define ON_THE_QUEUE(name, owner, ...) ({ \
    pthread_mutex_lock(&queue_lock); \
    VkResult result = below(owner)->name(below(owner)->queue ?: owner, __VA_ARGS__); \
    pthread_mutex_unlock(&queue_lock); \
    result; })

/* As after a real fault, the fatal submit itself succeeds. Its work never runs, and all later calls tell of it. */
#define SUBMIT(name, Info, parts, part) \
    static VkResult name(VkQueue queue, uint32_t count, const Info *infos, VkFence fence) { \
        Chain *chain = below(queue); \
        if (chain->lost) return VK_ERROR_DEVICE_LOST; \
        unsigned long number = ++submits; \
        unsigned dispatches = 0; \
        for (const Info *info = infos; info < infos + count; info++) \
            for (uint32_t i = 0; i < info->parts; i++) dispatches += record_of(info->part)->dispatches; \
        NOTE("submit number=%lu dispatches=%u", number, dispatches); \
        if (number != lose_at) return ON_THE_QUEUE(name, queue, count, infos, fence); \
        chain->QueueWaitIdle(queue); /* A program may now destroy what earlier work uses. */ \
        chain->lost = true; \
        return NOTE("lost"), VK_SUCCESS; \
    }
SUBMIT(QueueSubmit, VkSubmitInfo, commandBufferCount, pCommandBuffers[i])
SUBMIT(QueueSubmit2, VkSubmitInfo2, commandBufferInfoCount, pCommandBufferInfos[i].commandBuffer)

static VkResult QueueWaitIdle(VkQueue queue) {
    return below(queue)->lost ? VK_ERROR_DEVICE_LOST : below(queue)->QueueWaitIdle(below(queue)->queue ?: queue);
}

#define UNLESS_LOST(name, parameters, ...) \
    static VkResult name parameters { \
        return below(owner)->lost ? VK_ERROR_DEVICE_LOST : below(owner)->name(owner, ##__VA_ARGS__); \
    }
UNLESS_LOST(DeviceWaitIdle, (VkDevice owner))
UNLESS_LOST(GetFenceStatus, (VkDevice owner, VkFence fence), fence)
UNLESS_LOST(GetEventStatus, (VkDevice owner, VkEvent event), event)
UNLESS_LOST(GetSemaphoreCounterValue, (VkDevice owner, VkSemaphore semaphore, uint64_t *out), semaphore, out)
UNLESS_LOST(WaitSemaphores, (VkDevice owner, const VkSemaphoreWaitInfo *info, uint64_t ns), info, ns)
UNLESS_LOST(WaitForFences, (VkDevice owner, uint32_t n, const VkFence *fences, VkBool32 all, uint64_t ns),
            n, fences, all, ns)
UNLESS_LOST(GetQueryPoolResults, (VkDevice owner, VkQueryPool pool, uint32_t first, uint32_t n, size_t size, void *out,
                                  VkDeviceSize stride, VkQueryResultFlags flags),
            pool, first, n, size, out, stride, flags)

/* ---- Commands that are only logged ---- */

static void save_module(const char *folder, const VkShaderModuleCreateInfo *info) {
    static _Atomic unsigned saved;
    char path[4096];
    snprintf(path, sizeof path, "%s/%u.spv", folder, saved++);
    FILE *file = fopen(path, "wbe");
    if (file) fwrite(info->pCode, 1, info->codeSize, file), fclose(file);
}

static VkResult CreateShaderModule(VkDevice device, const VkShaderModuleCreateInfo *info,
                                   const VkAllocationCallbacks *host, VkShaderModule *out) {
    enum { HEADER_WORDS = 5, OP_ATOMIC_FADD = 6035 };
    unsigned adds = 0;
    for (size_t i = HEADER_WORDS; i < info->codeSize / 4; i += info->pCode[i] >> 16 ?: 1)
        adds += (info->pCode[i] & 0xFFFF) == OP_ATOMIC_FADD;
    NOTE("shader bytes=%zu float_atomic_adds=%u", info->codeSize, adds);
    if (getenv("SIM_MODULES")) save_module(getenv("SIM_MODULES"), info);
    return below(device)->CreateShaderModule(device, info, host, out);
}

static VkResult CreateComputePipelines(VkDevice device, VkPipelineCache cache, uint32_t count,
                                       const VkComputePipelineCreateInfo *infos, const VkAllocationCallbacks *host,
                                       VkPipeline *out) {
    VkComputePipelineCreateInfo given[count];
    for (uint32_t i = 0; i < count; i++) {
        given[i] = infos[i];
        if (fewest_lanes) given[i].stage.pNext = NULL; /* Lavapipe has only its own size. */
        const VkPipelineShaderStageRequiredSubgroupSizeCreateInfo *required =
            find_struct(&infos[i].stage, TYPE(PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO));
        bool full = infos[i].stage.flags & VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
        NOTE("pipeline full_subgroups=%d subgroup_size=%u", full, required ? required->requiredSubgroupSize : 0);
    }
    return below(device)->CreateComputePipelines(device, cache, count, given, host, out);
}

static VkResult BeginCommandBuffer(VkCommandBuffer commands, const VkCommandBufferBeginInfo *info) {
    record_of(commands)->dispatches = 0;
    return below(commands)->BeginCommandBuffer(commands, info);
}

static void CmdDispatch(VkCommandBuffer commands, uint32_t x, uint32_t y, uint32_t z) {
    record_of(commands)->dispatches++;
    NOTE("dispatch x=%u y=%u z=%u", x, y, z);
    below(commands)->CmdDispatch(commands, x, y, z);
}

static void CmdCopyBuffer(VkCommandBuffer commands, VkBuffer from, VkBuffer to, uint32_t count,
                          const VkBufferCopy *parts) {
    for (uint32_t i = 0; i < count; i++)
        NOTE("copy bytes=%lu from=%u to=%u", parts[i].size, flags_of(from), flags_of(to));
    below(commands)->CmdCopyBuffer(commands, from, to, count, parts);
}

static void CmdPipelineBarrier(VkCommandBuffer commands, VkPipelineStageFlags earlier, VkPipelineStageFlags later,
                               VkDependencyFlags flags, uint32_t m, const VkMemoryBarrier *memory, uint32_t b,
                               const VkBufferMemoryBarrier *buffer, uint32_t i, const VkImageMemoryBarrier *image) {
    NOTE("barrier earlier=%u later=%u", earlier, later);
    below(commands)->CmdPipelineBarrier(commands, earlier, later, flags, m, memory, b, buffer, i, image);
}

static void CmdPipelineBarrier2(VkCommandBuffer commands, const VkDependencyInfo *info) {
    NOTE("barrier");
    below(commands)->CmdPipelineBarrier2(commands, info);
}

/* ---- Joining the loader's chain ---- */

/* The loader's link to the next layer is the struct of this type whose `function` says so. */
static void *find_link(const void *head, VkStructureType type) {
    const VkLayerInstanceCreateInfo *item = find_struct(head, type);
    while (item->function != VK_LAYER_LINK_INFO) item = find_struct(item->pNext, type);
    return (void *)item;
}

static VkResult CreateInstance(const VkInstanceCreateInfo *info, const VkAllocationCallbacks *host, VkInstance *out) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_settings);
    if (!gpu.name) return VK_ERROR_INITIALIZATION_FAILED;
    VkLayerInstanceCreateInfo *link = find_link(info, TYPE(LOADER_INSTANCE_CREATE_INFO));
    PFN_vkGetInstanceProcAddr find = link->u.pLayerInfo->pfnNextGetInstanceProcAddr;
    link->u.pLayerInfo = link->u.pLayerInfo->pNext;
    VkResult result = ((PFN_vkCreateInstance)find(NULL, "vkCreateInstance"))(info, host, out);
    if (result) return result;
    Chain *chain = remember(&chains, family_of(*out), sizeof *chain);
    chain->instance = *out, chain->find_in_instance = find;
#define X(name) chain->name = (PFN_vk##name)find(*out, "vk" #name);
    INSTANCE_COMMANDS(X)
#undef X
    return VK_SUCCESS;
}

static VkResult CreateDevice(VkPhysicalDevice adapter, const VkDeviceCreateInfo *info,
                             const VkAllocationCallbacks *host, VkDevice *out) {
    const VkPhysicalDeviceFeatures2 *features = find_struct(info, TYPE(PHYSICAL_DEVICE_FEATURES_2));
    const VkPhysicalDeviceFeatures *core = features ? &features->features : info->pEnabledFeatures;
    const VkPhysicalDeviceShaderAtomicFloatFeaturesEXT *atomics =
        find_struct(info, TYPE(PHYSICAL_DEVICE_SHADER_ATOMIC_FLOAT_FEATURES_EXT));
    if (core && core->shaderFloat64 && !gpu.has_f64) return VK_ERROR_FEATURE_NOT_PRESENT;
    if (atomics && atomics->shaderBufferFloat32AtomicAdd && !gpu.has_buffer_float_add)
        return VK_ERROR_FEATURE_NOT_PRESENT;
    for (uint32_t i = 0; i < info->enabledExtensionCount; i++)
        if (is_hidden(info->ppEnabledExtensionNames[i])) return VK_ERROR_EXTENSION_NOT_PRESENT;
    VkLayerDeviceCreateInfo *link = find_link(info, TYPE(LOADER_DEVICE_CREATE_INFO));
    VkLayerDeviceLink *next = link->u.pLayerInfo;
    link->u.pLayerInfo = next->pNext;
    PFN_vkVoidFunction create = next->pfnNextGetInstanceProcAddr(below(adapter)->instance, "vkCreateDevice");
    VkDeviceCreateInfo plain = *info;
    VkDeviceQueueCreateInfo one_queue = *info->pQueueCreateInfos;
    one_queue.queueCount = 1, plain.pQueueCreateInfos = &one_queue;
    VkResult result = ((PFN_vkCreateDevice)create)(adapter, &plain, host, out);
    if (result) return result;
    NOTE("open");
    Chain *chain = remember(&chains, family_of(*out), sizeof *chain);
    PFN_vkGetDeviceProcAddr find = chain->find_in_device = next->pfnNextGetDeviceProcAddr;
#define X(name) chain->name = (PFN_vk##name)(find(*out, "vk" #name) ?: find(*out, "vk" #name "KHR"));
    DEVICE_COMMANDS(X)
#undef X
    return VK_SUCCESS;
}

#define DESTROY(name, Handle) \
    static void name(Handle handle, const VkAllocationCallbacks *host) { \
        Chain *chain = recall(&chains, family_of(handle), true); \
        chain->name(handle, host); \
        free(chain); \
    }
DESTROY(DestroyInstance, VkInstance)
DESTROY(DestroyDevice, VkDevice)

/* The layer's own command of this name, or else `original`. What the driver lacks stays missing. */
static PFN_vkVoidFunction replace(const char *wanted, PFN_vkVoidFunction original) {
#define X(name) \
    if (original && !(strcmp(wanted, "vk" #name) && strcmp(wanted, "vk" #name "KHR"))) return (PFN_vkVoidFunction)name;
    INSTANCE_COMMANDS(X) DEVICE_COMMANDS(X)
#undef X
    return original;
}

static PFN_vkVoidFunction GetDeviceProcAddr(VkDevice device, const char *name) {
    if (!strcmp(name, "vkGetDeviceProcAddr")) return (PFN_vkVoidFunction)GetDeviceProcAddr;
    return replace(name, below(device)->find_in_device(device, name));
}

static PFN_vkVoidFunction GetInstanceProcAddr(VkInstance instance, const char *wanted) {
#define X(name) if (!strcmp(wanted, "vk" #name)) return (PFN_vkVoidFunction)name;
    X(GetInstanceProcAddr) X(GetDeviceProcAddr) X(CreateInstance) X(CreateDevice)
#undef X
    Chain *chain = instance ? below(instance) : NULL;
    return chain ? replace(wanted, chain->find_in_instance(instance, wanted)) : NULL;
}

VkResult vkNegotiateLoaderLayerInterfaceVersion(VkNegotiateLayerInterface *interface) {
    interface->loaderLayerInterfaceVersion = 2;
    interface->pfnGetInstanceProcAddr = GetInstanceProcAddr;
    interface->pfnGetDeviceProcAddr = GetDeviceProcAddr;
    interface->pfnGetPhysicalDeviceProcAddr = NULL;
    return VK_SUCCESS;
}
