/* A Vulkan program that knows nothing of vkrun, and does what its arguments say, in order.
 *
 * A buffer is a letter, and holds 64 words. a to d share an allocation: a holds 0 to 63, and the others zeros. B is a
 * second buffer on b's memory, v is local to the device, and w has 4 MiB. Only c and d may be copied.
 * KERNEL:XY:N:GRID dispatches KERNEL.spv on X and Y, and pushes N and their addresses. GRID is a number, or the
 * buffer that holds it. `interpret` has the other words. Status 77 says that the driver lacks something. */
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include <vulkan/vulkan.h>

#define INFO(Type, TYPE, ...) &(Vk##Type){.sType = VK_STRUCTURE_TYPE_##TYPE, __VA_ARGS__}
#define MUST(call) do { if (call) fprintf(stderr, "failed: %s\n", #call), exit(99); } while (0)
#define NEED(condition) do { if (!(condition)) fprintf(stderr, "lacks: %s\n", #condition), exit(77); } while (0)
#define FIND(name) ((PFN_##name)vkGetDeviceProcAddr(device, #name))
#define IS(text) (!strcmp(verb, text))
#define COMPUTE VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
#define TRANSFER VK_PIPELINE_STAGE_TRANSFER_BIT
#define STAGE VK_SHADER_STAGE_COMPUTE_BIT
#define POINT VK_PIPELINE_BIND_POINT_COMPUTE
#define STORAGE VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
enum { BYTES = 256, LARGE = 4 << 20, WRITE = VK_ACCESS_SHADER_WRITE_BIT, ANY = WRITE | VK_ACCESS_SHADER_READ_BIT };

/* VK_EXT_shader_object, which the system's headers may be too old for. */
typedef struct { VkStructureType type; void *next; VkBool32 is_on; } ShaderObjectFeatures;
typedef struct {
    VkStructureType type; const void *next; VkFlags flags, stage, next_stage; int code_type; size_t size;
    const void *code; const char *name; uint32_t set_count; const VkDescriptorSetLayout *sets; uint32_t range_count;
    const VkPushConstantRange *ranges; const VkSpecializationInfo *constants;
} ShaderInfo;
typedef VkResult (*PFN_vkCreateShadersEXT_)(VkDevice, uint32_t, const ShaderInfo *, const void *, void **);
typedef void (*PFN_vkCmdBindShadersEXT_)(VkCommandBuffer, uint32_t, const VkFlags *, void *const *);

/* The ways to bind, which `bind:NAME` chooses among. */
typedef enum { SETS, TEMPLATE, COPIED, DYNAMIC, PUSHED, PUSHED_TEMPLATE, LATE, TEXTURES, WAYS } Way;
static const char *const way_names[] = {"sets", "template", "copied", "dynamic", "pushed", "pushed_template", "late"};
typedef struct { uint32_t n; VkDeviceAddress x, y; } Constants;
static const VkPushConstantRange constants_range = {STAGE, 0, sizeof(Constants)};

static VkInstance instance;
static VkPhysicalDevice adapter;
static VkDevice device;
static VkQueue queues[2];
static VkDescriptorSetLayout set_layouts[WAYS];
static VkPipelineLayout layouts[WAYS];
static VkSemaphore gate, link_between_queues;
static VkBuffer buffers[128];
static VkDeviceAddress addresses[128];
static uint32_t *words[128];
static bool has_pushes, has_shader_objects, has_late_updates;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* What one thread is recording, and how. */
typedef struct {
    VkCommandPool commands;
    VkDescriptorPool sets;
    VkCommandBuffer list, outer, last, secondary;
    VkDescriptorSet set;
    VkEvent event;
    VkFence fence;
    VkFlags usage;
    Way way;
    bool uses_shader_objects, uses_submit2;
    int queue;
    uint64_t opened, awaited, signalled, signals, waits;
} Script;

static VkDeviceMemory allocate(VkDeviceSize size, VkMemoryPropertyFlags wanted) {
    VkPhysicalDeviceMemoryProperties all;
    VkDeviceMemory memory;
    uint32_t type = 0;
    vkGetPhysicalDeviceMemoryProperties(adapter, &all);
    while ((all.memoryTypes[type].propertyFlags & wanted) != wanted) type++;
    MUST(vkAllocateMemory(device, INFO(MemoryAllocateInfo, MEMORY_ALLOCATE_INFO, .allocationSize = size, .memoryTypeIndex = type,
        .pNext = INFO(MemoryAllocateFlagsInfo, MEMORY_ALLOCATE_FLAGS_INFO, .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)),
        NULL, &memory));
    return memory;
}

static void open_device(void) {
    const char *utils = VK_EXT_DEBUG_UTILS_EXTENSION_NAME, *names[2];
    MUST(vkCreateInstance(INFO(InstanceCreateInfo, INSTANCE_CREATE_INFO, .enabledExtensionCount = 1, .ppEnabledExtensionNames = &utils,
        .pApplicationInfo = INFO(ApplicationInfo, APPLICATION_INFO, .apiVersion = VK_API_VERSION_1_3)), NULL, &instance));
    VkPhysicalDevice all[8];
    uint32_t count = 8, name_count = 0;
    MUST(vkEnumeratePhysicalDevices(instance, &count, all) < 0);
    for (uint32_t i = count; i--;) { /* HOST_DEVICE is a part of its name. */
        VkPhysicalDeviceProperties properties;
        vkGetPhysicalDeviceProperties(all[i], &properties);
        if (strstr(properties.deviceName, getenv("HOST_DEVICE") ?: "")) adapter = all[i];
    }
    MUST(!adapter);
    static VkExtensionProperties offered[1024];
    count = 1024;
    MUST(vkEnumerateDeviceExtensionProperties(adapter, NULL, &count, offered));
    for (uint32_t i = 0; i < count; i++) {
        const char *verb = offered[i].extensionName;
        if (IS("VK_KHR_push_descriptor")) has_pushes = true, names[name_count++] = verb;
        if (IS("VK_EXT_shader_object")) has_shader_objects = true, names[name_count++] = verb;
    }
    VkPhysicalDeviceVulkan12Features *has = INFO(PhysicalDeviceVulkan12Features, PHYSICAL_DEVICE_VULKAN_1_2_FEATURES);
    vkGetPhysicalDeviceFeatures2(adapter, INFO(PhysicalDeviceFeatures2, PHYSICAL_DEVICE_FEATURES_2, .pNext = has));
    has_late_updates = has->descriptorBindingStorageBufferUpdateAfterBind;
    VkQueueFamilyProperties family;
    vkGetPhysicalDeviceQueueFamilyProperties(adapter, &(uint32_t){1}, &family);
    uint32_t queue_count = family.queueCount > 1 ? 2 : 1;
    MUST(vkCreateDevice(adapter, INFO(DeviceCreateInfo, DEVICE_CREATE_INFO, .queueCreateInfoCount = 1,
        .pEnabledFeatures = &(VkPhysicalDeviceFeatures){.robustBufferAccess = !!getenv("HOST_ROBUST")},
        .enabledExtensionCount = name_count, .ppEnabledExtensionNames = names,
        .pNext = INFO(PhysicalDeviceVulkan12Features, PHYSICAL_DEVICE_VULKAN_1_2_FEATURES, .timelineSemaphore = 1,
            .bufferDeviceAddress = 1, .descriptorBindingStorageBufferUpdateAfterBind = has_late_updates,
            .pNext = INFO(PhysicalDeviceVulkan13Features, PHYSICAL_DEVICE_VULKAN_1_3_FEATURES, .synchronization2 = 1,
                .dynamicRendering = 1, .pNext = has_shader_objects ? &(ShaderObjectFeatures){1000482000, NULL, 1} : NULL)),
        .pQueueCreateInfos = INFO(DeviceQueueCreateInfo, DEVICE_QUEUE_CREATE_INFO, .queueCount = queue_count,
                                  .pQueuePriorities = (float[]){1, 1})), NULL, &device));
    for (uint32_t i = 0; i < queue_count; i++) vkGetDeviceQueue(device, 0, i, queues + i);
}

static void make_buffers(void) {
    VkDeviceMemory shared = allocate(2 * LARGE, VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT);
    VkDeviceMemory local = allocate(1 << 16, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT);
    char *mapped;
    MUST(vkMapMemory(device, shared, 0, VK_WHOLE_SIZE, 0, (void **)&mapped));
    memset(mapped, 0, LARGE);
    for (const char *each = "abcdBvw"; *each; each++) {
        int name = *each, offset = name == 'v' ? 0 : name == 'w' ? LARGE : name % 32 * 4096;
        VkFlags usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_INDIRECT_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT;
        if (strchr("cd", name)) usage |= VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT;
        MUST(vkCreateBuffer(device, INFO(BufferCreateInfo, BUFFER_CREATE_INFO, .size = name == 'w' ? LARGE : BYTES, .usage = usage),
                            NULL, buffers + name));
        MUST(vkBindBufferMemory(device, buffers[name], name == 'v' ? local : shared, offset));
        words[name] = (uint32_t *)(mapped + offset);
        if (strchr("abcd", name))
            addresses[name] = vkGetBufferDeviceAddress(device, INFO(BufferDeviceAddressInfo, BUFFER_DEVICE_ADDRESS_INFO, .buffer = buffers[name]));
    }
    for (int i = 0; i < 64; i++) words['a'][i] = i;
    for (int i = 0; i < LARGE / 4; i++) words['w'][i] = i;
}

static void make_layouts(void) {
    for (Way way = 0; way < WAYS; way++) {
        bool is_pushed = way == PUSHED || way == PUSHED_TEMPLATE;
        if ((is_pushed && !has_pushes) || (way == LATE && !has_late_updates)) continue;
        VkDescriptorType type = way == DYNAMIC ? VK_DESCRIPTOR_TYPE_STORAGE_BUFFER_DYNAMIC : STORAGE;
        VkDescriptorSetLayoutBinding two[] = {{0, type, 1, STAGE}, {1, type, 1, STAGE}};
        if (way == TEXTURES)
            two[0].descriptorType = VK_DESCRIPTOR_TYPE_COMBINED_IMAGE_SAMPLER, two[1].descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_IMAGE;
        VkFlags late[] = {VK_DESCRIPTOR_BINDING_UPDATE_AFTER_BIND_BIT, VK_DESCRIPTOR_BINDING_UPDATE_AFTER_BIND_BIT};
        MUST(vkCreateDescriptorSetLayout(device, INFO(DescriptorSetLayoutCreateInfo, DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
            .bindingCount = 2, .pBindings = two,
            .flags = is_pushed ? VK_DESCRIPTOR_SET_LAYOUT_CREATE_PUSH_DESCRIPTOR_BIT_KHR
                   : way == LATE ? VK_DESCRIPTOR_SET_LAYOUT_CREATE_UPDATE_AFTER_BIND_POOL_BIT : 0,
            .pNext = way != LATE ? NULL : INFO(DescriptorSetLayoutBindingFlagsCreateInfo,
                DESCRIPTOR_SET_LAYOUT_BINDING_FLAGS_CREATE_INFO, .bindingCount = 2, .pBindingFlags = late)), NULL, set_layouts + way));
        MUST(vkCreatePipelineLayout(device, INFO(PipelineLayoutCreateInfo, PIPELINE_LAYOUT_CREATE_INFO, .setLayoutCount = 1,
            .pSetLayouts = set_layouts + way, .pushConstantRangeCount = 1, .pPushConstantRanges = &constants_range), NULL, layouts + way));
    }
}

static VkSemaphore timeline(void) {
    VkSemaphore semaphore;
    MUST(vkCreateSemaphore(device, INFO(SemaphoreCreateInfo, SEMAPHORE_CREATE_INFO, .pNext = INFO(SemaphoreTypeCreateInfo,
        SEMAPHORE_TYPE_CREATE_INFO, .semaphoreType = VK_SEMAPHORE_TYPE_TIMELINE)), NULL, &semaphore));
    return semaphore;
}

static uint32_t code[1 << 16];

static size_t read_code(const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s.spv", getenv("HOST_KERNELS") ?: ".", name);
    FILE *file = fopen(path, "rb");
    MUST(!file);
    size_t size = fread(code, 1, sizeof code, file);
    fclose(file);
    return size;
}

static VkShaderModule module_of(const char *name) {
    VkShaderModule module;
    MUST(vkCreateShaderModule(device, INFO(ShaderModuleCreateInfo, SHADER_MODULE_CREATE_INFO, .codeSize = read_code(name),
                                           .pCode = code), NULL, &module));
    return module;
}

/* Constant 0 is 32, and no module has constant 7. A module is gone before its pipeline is used. A pipeline is named
 * for its file, and a shader object has no name. */
static void bind_kernel(Script *script, const char *name, Way way) {
    static struct { const char *name; Way way; bool is_object; void *handle; } made[128], *kernel;
    VkSpecializationInfo width = {2, (VkSpecializationMapEntry[]){{0, 0, 4}, {7, 0, 4}}, 4, &(uint32_t){32}};
    bool is_object = script->uses_shader_objects;
    pthread_mutex_lock(&lock);
    for (kernel = made; kernel->name && (strcmp(kernel->name, name) || kernel->way != way || kernel->is_object != is_object);) kernel++;
    if (!kernel->name && is_object) {
        ShaderInfo info = {1000482002, .stage = STAGE, .code_type = 1, read_code(name), code, "main", 1, set_layouts + way, 1, &constants_range, &width};
        MUST(((PFN_vkCreateShadersEXT_)vkGetDeviceProcAddr(device, "vkCreateShadersEXT"))(device, 1, &info, NULL, &kernel->handle));
    } else if (!kernel->name) {
        VkShaderModule module = module_of(name);
        MUST(vkCreateComputePipelines(device, NULL, 1, INFO(ComputePipelineCreateInfo, COMPUTE_PIPELINE_CREATE_INFO,
            .flags = VK_PIPELINE_CREATE_DISPATCH_BASE_BIT, .layout = layouts[way], .stage = *INFO(PipelineShaderStageCreateInfo,
            PIPELINE_SHADER_STAGE_CREATE_INFO, .module = module, .stage = STAGE, .pName = "main", .pSpecializationInfo = &width)),
            NULL, (VkPipeline *)&kernel->handle));
        vkDestroyShaderModule(device, module, NULL);
        ((PFN_vkSetDebugUtilsObjectNameEXT)vkGetInstanceProcAddr(instance, "vkSetDebugUtilsObjectNameEXT"))(device,
            INFO(DebugUtilsObjectNameInfoEXT, DEBUG_UTILS_OBJECT_NAME_INFO_EXT, .objectType = VK_OBJECT_TYPE_PIPELINE,
                 .objectHandle = (uint64_t)kernel->handle, .pObjectName = getenv("HOST_NAME") ?: name));
    }
    kernel->name = kernel->name ?: strdup(name), kernel->way = way, kernel->is_object = is_object;
    if (is_object) ((PFN_vkCmdBindShadersEXT_)vkGetDeviceProcAddr(device, "vkCmdBindShadersEXT"))(script->list, 1, &(VkFlags){STAGE}, &kernel->handle);
    else vkCmdBindPipeline(script->list, POINT, kernel->handle);
    pthread_mutex_unlock(&lock);
}

static VkCommandBuffer begin(Script *script, VkCommandBufferLevel level) {
    VkCommandBuffer list;
    MUST(vkAllocateCommandBuffers(device, INFO(CommandBufferAllocateInfo, COMMAND_BUFFER_ALLOCATE_INFO,
        .commandPool = script->commands, .level = level, .commandBufferCount = 1), &list));
    MUST(vkBeginCommandBuffer(list, INFO(CommandBufferBeginInfo, COMMAND_BUFFER_BEGIN_INFO, .flags = script->usage,
        .pInheritanceInfo = INFO(CommandBufferInheritanceInfo, COMMAND_BUFFER_INHERITANCE_INFO))));
    return list;
}

static void barrier(VkCommandBuffer list, VkFlags from, VkFlags made, VkFlags to, VkFlags access) {
    vkCmdPipelineBarrier(list, from, to, 0, 1, INFO(MemoryBarrier, MEMORY_BARRIER, .srcAccessMask = made, .dstAccessMask = access), 0, NULL, 0, NULL);
}

static VkDescriptorSet new_set(Script *script, Way way) {
    VkDescriptorSet set;
    MUST(vkAllocateDescriptorSets(device, INFO(DescriptorSetAllocateInfo, DESCRIPTOR_SET_ALLOCATE_INFO,
        .descriptorPool = script->sets, .descriptorSetCount = 1, .pSetLayouts = set_layouts + way), &set));
    return set;
}

/* One write runs on from the first binding into the second. A dynamic X is the 64 words of w from word 64 * N. */
static void bind_buffers(Script *script, const char *names, uint32_t n, bool only_updates) {
    Way way = script->way;
    NEED(layouts[way]);
    bool is_pushed = way == PUSHED || way == PUSHED_TEMPLATE;
    VkDescriptorBufferInfo two[] = {{buffers[+names[0]], 0, VK_WHOLE_SIZE}, {buffers[+names[1]], 0, VK_WHOLE_SIZE}};
    if (way == DYNAMIC) two[0].range = two[1].range = BYTES;
    VkDescriptorSet set = script->set = is_pushed || only_updates ? script->set : new_set(script, way);
    VkWriteDescriptorSet *write = INFO(WriteDescriptorSet, WRITE_DESCRIPTOR_SET, .dstSet = set, .descriptorCount = 2,
        .descriptorType = way == DYNAMIC ? VK_DESCRIPTOR_TYPE_STORAGE_BUFFER_DYNAMIC : STORAGE, .pBufferInfo = two,
        .pImageInfo = (void *)1 /* It must be ignored. */);
    VkDescriptorUpdateTemplate template;
    VkDescriptorUpdateTemplateEntry entries[] = {{1, 0, 1, STORAGE, sizeof *two, 0}, {0, 0, 1, STORAGE, 0, 0}};
    if (way == TEMPLATE || way == PUSHED_TEMPLATE)
        MUST(vkCreateDescriptorUpdateTemplate(device, INFO(DescriptorUpdateTemplateCreateInfo, DESCRIPTOR_UPDATE_TEMPLATE_CREATE_INFO,
            .descriptorUpdateEntryCount = 2, .pDescriptorUpdateEntries = entries, .templateType = is_pushed,
            .descriptorSetLayout = set_layouts[way], .pipelineBindPoint = POINT, .pipelineLayout = layouts[way]), NULL, &template));
    if (way == TEMPLATE) vkUpdateDescriptorSetWithTemplate(device, set, template, two);
    else if (way == PUSHED_TEMPLATE) FIND(vkCmdPushDescriptorSetWithTemplateKHR)(script->list, template, layouts[way], 0, two);
    else if (way == PUSHED)
        for (write->descriptorCount = 1; write->dstBinding < 2; write->dstBinding++, write->pBufferInfo++)
            FIND(vkCmdPushDescriptorSetKHR)(script->list, POINT, layouts[way], 0, 1, write);
    else vkUpdateDescriptorSets(device, 1, write, 0, NULL);
    for (uint32_t i = 0; way == COPIED && i < 2; i++)
        vkUpdateDescriptorSets(device, 0, NULL, 1, INFO(CopyDescriptorSet, COPY_DESCRIPTOR_SET, .srcSet = script->set, .srcBinding = i,
            .dstSet = set = i ? set : new_set(script, way), .dstBinding = i, .descriptorCount = 1));
    if (!is_pushed && !only_updates)
        vkCmdBindDescriptorSets(script->list, POINT, layouts[way], 0, 1, &set, way == DYNAMIC ? 2 : 0, (uint32_t[]){n * BYTES, 0});
}

static VkImage image_of(VkFormat format, VkImageUsageFlags usage, VkImageView *view) {
    VkImage image;
    MUST(vkCreateImage(device, INFO(ImageCreateInfo, IMAGE_CREATE_INFO, .imageType = VK_IMAGE_TYPE_2D, .format = format,
        .extent = {8, 8, 1}, .mipLevels = 1, .arrayLayers = 1, .samples = 1, .usage = usage), NULL, &image));
    MUST(vkBindImageMemory(device, image, allocate(1 << 20, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT), 0));
    MUST(vkCreateImageView(device, INFO(ImageViewCreateInfo, IMAGE_VIEW_CREATE_INFO, .image = image, .viewType = VK_IMAGE_VIEW_TYPE_2D,
        .format = format, .subresourceRange = {VK_IMAGE_ASPECT_COLOR_BIT, 0, 1, 0, 1}), NULL, view));
    return image;
}

static void change_layout(VkCommandBuffer list, VkImage image, VkImageLayout from, VkImageLayout to) {
    vkCmdPipelineBarrier(list, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT, 0, 0, NULL, 0, NULL, 1,
        INFO(ImageMemoryBarrier, IMAGE_MEMORY_BARRIER, .srcAccessMask = VK_ACCESS_MEMORY_WRITE_BIT, .oldLayout = from, .newLayout = to,
             .dstAccessMask = VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT, .image = image,
             .subresourceRange = {VK_IMAGE_ASPECT_COLOR_BIT, 0, 1, 0, 1}));
}

static const VkBufferImageCopy whole_image = {.imageSubresource = {VK_IMAGE_ASPECT_COLOR_BIT, 0, 0, 1}, .imageExtent = {8, 8, 1}};

/* Runs a kernel `times` from c, as a sampled BGRA image that cannot be copied, to an RGBA image that then goes to d.
 * With `is_ordered`, a barrier on that image follows each dispatch. */
static void filter(Script *script, const char *kernel, int times, bool is_ordered) {
    VkDescriptorImageInfo in = {.imageLayout = VK_IMAGE_LAYOUT_SHADER_READ_ONLY_OPTIMAL}, out = {.imageLayout = VK_IMAGE_LAYOUT_GENERAL};
    VkImage source = image_of(VK_FORMAT_B8G8R8A8_UNORM, VK_IMAGE_USAGE_SAMPLED_BIT | VK_IMAGE_USAGE_TRANSFER_DST_BIT, &in.imageView);
    VkImage result = image_of(VK_FORMAT_R8G8B8A8_UNORM, VK_IMAGE_USAGE_STORAGE_BIT | VK_IMAGE_USAGE_TRANSFER_SRC_BIT, &out.imageView);
    MUST(vkCreateSampler(device, INFO(SamplerCreateInfo, SAMPLER_CREATE_INFO), NULL, &in.sampler)); /* Nearest, and repeating. */
    VkDescriptorSet set = new_set(script, TEXTURES);
    for (uint32_t i = 0; i < 2; i++)
        vkUpdateDescriptorSets(device, 1, INFO(WriteDescriptorSet, WRITE_DESCRIPTOR_SET, .dstSet = set, .dstBinding = i, .descriptorCount = 1,
            .descriptorType = i ? VK_DESCRIPTOR_TYPE_STORAGE_IMAGE : VK_DESCRIPTOR_TYPE_COMBINED_IMAGE_SAMPLER, .pImageInfo = i ? &out : &in), 0, NULL);
    barrier(script->list, COMPUTE, WRITE, TRANSFER, VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_TRANSFER_WRITE_BIT);
    change_layout(script->list, source, VK_IMAGE_LAYOUT_UNDEFINED, VK_IMAGE_LAYOUT_TRANSFER_DST_OPTIMAL);
    vkCmdCopyBufferToImage(script->list, buffers['c'], source, VK_IMAGE_LAYOUT_TRANSFER_DST_OPTIMAL, 1, &whole_image);
    change_layout(script->list, source, VK_IMAGE_LAYOUT_TRANSFER_DST_OPTIMAL, in.imageLayout);
    change_layout(script->list, result, VK_IMAGE_LAYOUT_UNDEFINED, out.imageLayout);
    bind_kernel(script, kernel, TEXTURES);
    vkCmdBindDescriptorSets(script->list, POINT, layouts[TEXTURES], 0, 1, &set, 0, NULL);
    while (times--) {
        vkCmdDispatch(script->list, 2, 1, 1);
        if (is_ordered || !times) change_layout(script->list, result, out.imageLayout, out.imageLayout);
    }
    vkCmdCopyImageToBuffer(script->list, result, out.imageLayout, buffers['d'], 1, &whole_image);
    barrier(script->list, TRANSFER, VK_ACCESS_TRANSFER_WRITE_BIT, COMPUTE | VK_PIPELINE_STAGE_HOST_BIT, ANY | VK_ACCESS_HOST_READ_BIT);
}

/* Draws 0 to 63 into an image, and copies that to d. */
static void draw(VkCommandBuffer list) {
    VkFormat format = VK_FORMAT_R32_UINT;
    VkImageView view;
    VkImage image = image_of(format, VK_IMAGE_USAGE_COLOR_ATTACHMENT_BIT | VK_IMAGE_USAGE_TRANSFER_SRC_BIT, &view);
    VkPipelineShaderStageCreateInfo stages[] = {
        *INFO(PipelineShaderStageCreateInfo, PIPELINE_SHADER_STAGE_CREATE_INFO, .stage = VK_SHADER_STAGE_VERTEX_BIT, .module = module_of("vert"), .pName = "main"),
        *INFO(PipelineShaderStageCreateInfo, PIPELINE_SHADER_STAGE_CREATE_INFO, .stage = VK_SHADER_STAGE_FRAGMENT_BIT, .module = module_of("frag"), .pName = "main")};
    VkRect2D area = {.extent = {8, 8}};
    VkPipeline pipeline;
    MUST(vkCreateGraphicsPipelines(device, NULL, 1, INFO(GraphicsPipelineCreateInfo, GRAPHICS_PIPELINE_CREATE_INFO, .stageCount = 2,
        .pNext = INFO(PipelineRenderingCreateInfo, PIPELINE_RENDERING_CREATE_INFO, .colorAttachmentCount = 1, .pColorAttachmentFormats = &format),
        .pStages = stages, .layout = layouts[SETS],
        .pVertexInputState = INFO(PipelineVertexInputStateCreateInfo, PIPELINE_VERTEX_INPUT_STATE_CREATE_INFO),
        .pInputAssemblyState = INFO(PipelineInputAssemblyStateCreateInfo, PIPELINE_INPUT_ASSEMBLY_STATE_CREATE_INFO,
                                    .topology = VK_PRIMITIVE_TOPOLOGY_TRIANGLE_LIST),
        .pViewportState = INFO(PipelineViewportStateCreateInfo, PIPELINE_VIEWPORT_STATE_CREATE_INFO, .viewportCount = 1, .scissorCount = 1,
                               .pViewports = &(VkViewport){0, 0, 8, 8, 0, 1}, .pScissors = &area),
        .pRasterizationState = INFO(PipelineRasterizationStateCreateInfo, PIPELINE_RASTERIZATION_STATE_CREATE_INFO, .lineWidth = 1),
        .pMultisampleState = INFO(PipelineMultisampleStateCreateInfo, PIPELINE_MULTISAMPLE_STATE_CREATE_INFO, .rasterizationSamples = 1),
        .pColorBlendState = INFO(PipelineColorBlendStateCreateInfo, PIPELINE_COLOR_BLEND_STATE_CREATE_INFO, .attachmentCount = 1,
                                 .pAttachments = &(VkPipelineColorBlendAttachmentState){.colorWriteMask = 15})), NULL, &pipeline));
    change_layout(list, image, VK_IMAGE_LAYOUT_UNDEFINED, VK_IMAGE_LAYOUT_GENERAL);
    vkCmdBeginRendering(list, INFO(RenderingInfo, RENDERING_INFO, .renderArea = area, .layerCount = 1, .colorAttachmentCount = 1,
        .pColorAttachments = INFO(RenderingAttachmentInfo, RENDERING_ATTACHMENT_INFO, .imageView = view,
                                  .imageLayout = VK_IMAGE_LAYOUT_GENERAL, .loadOp = VK_ATTACHMENT_LOAD_OP_CLEAR)));
    vkCmdBindPipeline(list, VK_PIPELINE_BIND_POINT_GRAPHICS, pipeline);
    vkCmdDraw(list, 3, 1, 0, 0);
    vkCmdEndRendering(list);
    change_layout(list, image, VK_IMAGE_LAYOUT_GENERAL, VK_IMAGE_LAYOUT_GENERAL);
    barrier(list, COMPUTE, WRITE, TRANSFER, VK_ACCESS_TRANSFER_WRITE_BIT);
    vkCmdCopyImageToBuffer(list, image, VK_IMAGE_LAYOUT_GENERAL, buffers['d'], 1, &whole_image);
    barrier(list, TRANSFER, VK_ACCESS_TRANSFER_WRITE_BIT, COMPUTE, ANY);
}

static void submit(Script *script) {
    VkSemaphore awaited = script->waits ? link_between_queues : gate;
    uint64_t value = script->waits ?: script->awaited;
    bool waits = script->waits || script->awaited > script->opened, signals = script->signals;
    VkQueue queue = queues[script->queue];
    pthread_mutex_lock(&lock);
    if (script->uses_submit2)
        MUST(vkQueueSubmit2(queue, 1, INFO(SubmitInfo2, SUBMIT_INFO_2, .commandBufferInfoCount = 1,
            .pCommandBufferInfos = INFO(CommandBufferSubmitInfo, COMMAND_BUFFER_SUBMIT_INFO, .commandBuffer = script->last),
            .waitSemaphoreInfoCount = waits, .pWaitSemaphoreInfos = INFO(SemaphoreSubmitInfo, SEMAPHORE_SUBMIT_INFO,
                .semaphore = awaited, .value = value, .stageMask = VK_PIPELINE_STAGE_ALL_COMMANDS_BIT),
            .signalSemaphoreInfoCount = signals, .pSignalSemaphoreInfos = INFO(SemaphoreSubmitInfo, SEMAPHORE_SUBMIT_INFO,
                .semaphore = link_between_queues, .value = script->signals, .stageMask = VK_PIPELINE_STAGE_ALL_COMMANDS_BIT)), NULL));
    else
        MUST(vkQueueSubmit(queue, 1, INFO(SubmitInfo, SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &script->last,
            .waitSemaphoreCount = waits, .pWaitSemaphores = &awaited, .pWaitDstStageMask = &(VkFlags){VK_PIPELINE_STAGE_ALL_COMMANDS_BIT},
            .signalSemaphoreCount = signals, .pSignalSemaphores = &link_between_queues,
            .pNext = INFO(TimelineSemaphoreSubmitInfo, TIMELINE_SEMAPHORE_SUBMIT_INFO, .waitSemaphoreValueCount = waits,
                .pWaitSemaphoreValues = &value, .signalSemaphoreValueCount = signals, .pSignalSemaphoreValues = &script->signals)), NULL));
    pthread_mutex_unlock(&lock);
    script->waits = script->signals = 0;
}

static void wait_for_fence(Script *script) {
    pthread_mutex_lock(&lock);
    MUST(vkQueueSubmit(queues[script->queue], 0, NULL, script->fence));
    pthread_mutex_unlock(&lock);
    MUST(vkWaitForFences(device, 1, &script->fence, 1, UINT64_MAX));
    MUST(vkResetFences(device, 1, &script->fence));
}

static void *run_script(void *text);

static void interpret(Script *script, const char *verb, const char *what, const char *number, const char *grid) {
    static pthread_t threads[8], *next_thread = threads;
    VkCommandBuffer list = script->list;
    uint32_t n = atoi(number);
    VkMemoryBarrier *all = INFO(MemoryBarrier, MEMORY_BARRIER, .srcAccessMask = WRITE, .dstAccessMask = ANY);
    if (IS("barrier") && *what) /* On a buffer's first `grid` half or halves. */
        vkCmdPipelineBarrier(list, COMPUTE, COMPUTE, 0, 0, NULL, 1, INFO(BufferMemoryBarrier, BUFFER_MEMORY_BARRIER,
            .srcAccessMask = WRITE, .dstAccessMask = ANY, .buffer = buffers[+*what], .size = BYTES / 2 * atoi(grid)), 0, NULL);
    else if (IS("barrier")) barrier(list, COMPUTE, WRITE, COMPUTE | VK_PIPELINE_STAGE_DRAW_INDIRECT_BIT, ANY | VK_ACCESS_INDIRECT_COMMAND_READ_BIT);
    else if (IS("barrier2"))
        vkCmdPipelineBarrier2(list, INFO(DependencyInfo, DEPENDENCY_INFO, .memoryBarrierCount = 1, .pMemoryBarriers = INFO(MemoryBarrier2,
            MEMORY_BARRIER_2, .srcStageMask = COMPUTE, .srcAccessMask = VK_ACCESS_2_SHADER_STORAGE_WRITE_BIT, .dstStageMask = COMPUTE, .dstAccessMask = ANY)));
    else if (IS("order")) vkCmdPipelineBarrier(list, COMPUTE, COMPUTE, 0, 0, NULL, 0, NULL, 0, NULL);
    else if (IS("set_event")) {
        MUST(vkCreateEvent(device, INFO(EventCreateInfo, EVENT_CREATE_INFO), NULL, &script->event));
        vkCmdSetEvent(list, script->event, COMPUTE);
    } else if (IS("wait_event")) vkCmdWaitEvents(list, 1, &script->event, COMPUTE, COMPUTE, 1, all, 0, NULL, 0, NULL);
    else if (IS("copy")) { /* With a barrier on each side. */
        barrier(list, COMPUTE, WRITE, TRANSFER, VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_TRANSFER_WRITE_BIT);
        vkCmdCopyBuffer(list, buffers[+what[0]], buffers[+what[1]], 1, &(VkBufferCopy){0, 0, BYTES});
        barrier(list, TRANSFER, VK_ACCESS_TRANSFER_WRITE_BIT, COMPUTE, ANY);
    } else if (IS("filter")) filter(script, what, n, atoi(grid));
    else if (IS("draw")) draw(list);
    else if (IS("[")) script->outer = list, script->list = begin(script, VK_COMMAND_BUFFER_LEVEL_SECONDARY);
    else if (IS("]") || IS("]again")) {
        if (IS("]")) {
            MUST(vkEndCommandBuffer(script->secondary = list));
            script->list = script->outer;
        }
        vkCmdExecuteCommands(script->list, 1, &script->secondary);
    } else if (IS("usage")) { /* For this command buffer, which must be empty, and the later ones. */
        script->usage = *what == 'o' ? VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT : *what == 's' ? VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT : 0;
        script->list = begin(script, VK_COMMAND_BUFFER_LEVEL_PRIMARY);
    } else if (IS("reset")) {
        MUST(vkResetCommandPool(device, script->commands, 0));
        script->list = begin(script, VK_COMMAND_BUFFER_LEVEL_PRIMARY);
    } else if (IS("submit")) {
        barrier(list, COMPUTE, WRITE, VK_PIPELINE_STAGE_HOST_BIT, VK_ACCESS_HOST_READ_BIT);
        MUST(vkEndCommandBuffer(script->last = list));
        script->list = begin(script, VK_COMMAND_BUFFER_LEVEL_PRIMARY);
        submit(script);
    } else if (IS("again")) submit(script);
    else if (IS("submit2")) script->uses_submit2 = true;
    else if (IS("queue")) NEED(queues[script->queue = atoi(what)]);
    else if (IS("signals")) script->signals = ++script->signalled; /* The next submit does, and then `waits` for that. */
    else if (IS("waits")) script->waits = script->signalled;
    else if (IS("close")) script->awaited++; /* What is submitted now cannot start before `open`. */
    else if (IS("open")) MUST(vkSignalSemaphore(device, INFO(SemaphoreSignalInfo, SEMAPHORE_SIGNAL_INFO, .semaphore = gate, .value = ++script->opened)));
    else if (IS("wait") && *what == 'f') wait_for_fence(script);
    else if (IS("wait") && *what == 's')
        MUST(vkWaitSemaphores(device, INFO(SemaphoreWaitInfo, SEMAPHORE_WAIT_INFO, .semaphoreCount = 1, .pSemaphores = &link_between_queues,
                                           .pValues = &script->signalled), UINT64_MAX));
    else if (IS("wait")) MUST(vkDeviceWaitIdle(device));
    else if (IS("bind")) for (script->way = 0; strcmp(way_names[script->way], what);) script->way++;
    else if (IS("update")) bind_buffers(script, what, 0, true);
    else if (IS("objects")) NEED(script->uses_shader_objects = has_shader_objects);
    else if (IS("repeat")) vkCmdDispatch(list, 2, 1, 1);
    else if (IS("offset")) vkCmdDispatchBase(list, 1, 0, 0, 1, 1, 1);
    else if (IS("fill")) for (int i = 0; i < 64; i++) words[+*what][i] = n;
    else if (IS("point")) memcpy(words[+what[0]], addresses + what[1], sizeof *addresses);
    else if (IS("destroy")) vkDestroyBuffer(device, buffers[+*what], NULL);
    else if (IS("print")) for (int i = 0; i < 64; i++) printf("%u%c", words[+*what][i], i < 63 ? ' ' : '\n');
    else if (IS("say")) fprintf(stderr, "%s\n", what);
    else if (IS("pause")) pause();
    else if (IS("read")) getchar();
    else if (IS("exit")) _exit(atoi(what));
    else if (IS("raise")) raise(atoi(what));
    else if (IS("fork")) { if (!fork()) _exit(0); else wait(NULL); }
    else if (IS("thread")) pthread_create(next_thread++, NULL, run_script, strdup(what)); /* Its words have , and . for space and : */
    else if (IS("join")) while (next_thread > threads) pthread_join(*--next_thread, NULL);
    else {
        bind_buffers(script, what, n, false);
        bind_kernel(script, verb, script->way);
        vkCmdPushConstants(list, layouts[script->way], STAGE, 0, sizeof(Constants), &(Constants){n, addresses[+what[0]], addresses[+what[1]]});
        if (*grid <= '9') vkCmdDispatch(list, atoi(grid), 1, 1);
        else vkCmdDispatchIndirect(list, buffers[+*grid], 0);
    }
}

static Script new_script(void) {
    Script script = {.usage = VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT};
    VkDescriptorPoolSize sizes[] = {{STORAGE, 8192}, {VK_DESCRIPTOR_TYPE_STORAGE_BUFFER_DYNAMIC, 64},
                                    {VK_DESCRIPTOR_TYPE_COMBINED_IMAGE_SAMPLER, 8}, {VK_DESCRIPTOR_TYPE_STORAGE_IMAGE, 8}};
    MUST(vkCreateCommandPool(device, INFO(CommandPoolCreateInfo, COMMAND_POOL_CREATE_INFO), NULL, &script.commands));
    MUST(vkCreateDescriptorPool(device, INFO(DescriptorPoolCreateInfo, DESCRIPTOR_POOL_CREATE_INFO, .maxSets = 4096, .poolSizeCount = 4,
        .pPoolSizes = sizes, .flags = has_late_updates ? VK_DESCRIPTOR_POOL_CREATE_UPDATE_AFTER_BIND_BIT : 0), NULL, &script.sets));
    MUST(vkCreateFence(device, INFO(FenceCreateInfo, FENCE_CREATE_INFO), NULL, &script.fence));
    script.list = begin(&script, VK_COMMAND_BUFFER_LEVEL_PRIMARY);
    return script;
}

static void run_word(Script *script, char *word, const char *colon) {
    const char *verb = strsep(&word, colon), *what = strsep(&word, colon) ?: "", *number = strsep(&word, colon) ?: "1";
    interpret(script, verb, what, number, word ?: "2");
}

static void *run_script(void *text) {
    Script script = new_script();
    for (char *rest = text; rest;) run_word(&script, strsep(&rest, ","), ".");
    return NULL;
}

int main(int count, char **arguments) {
    setvbuf(stdout, NULL, _IONBF, 0);
    open_device(), make_buffers(), make_layouts();
    gate = timeline(), link_between_queues = timeline();
    Script script = new_script();
    for (int i = 1; i < count; i++) run_word(&script, arguments[i], ":");
    return 0; /* Like many programs, it destroys nothing. */
}
