/* The layer's place in the loader's chains: creating instances and devices, and finding commands. */
#include "requests.h"

#include <stdio.h>
#include <unistd.h>

/* The structures of the loader's interface, which are not in Vulkan's registry. */
typedef struct Link {
  struct Link *next;
  PFN_vkGetInstanceProcAddr find_in_instance;
  PFN_vkGetDeviceProcAddr find_in_device; /* Only in the chain of a device. */
} Link;

typedef struct {
  VkStructureType sType;
  const void *pNext;
  enum { NEXT_LINK, ADOPTER } content;
  union {
    Link *link;
    VkResult (*adopt)(VkDevice, void *);
  };
} LoaderInfo;

typedef struct {
  int type;
  void *next;
  uint32_t version;
  PFN_vkGetInstanceProcAddr find_in_instance;
  PFN_vkGetDeviceProcAddr find_in_device;
  void *find_in_physical_device;
} Negotiation;

static LoaderInfo *loader_info(const void *chain, VkStructureType type, unsigned content) {
  LoaderInfo *info = (LoaderInfo *)find_structure(chain, type);
  while (info && info->content != content)
    info = (LoaderInfo *)find_structure(info->pNext, type);
  return info;
}

static Entry *instances, *devices;
static pthread_mutex_t lists_lock = PTHREAD_MUTEX_INITIALIZER;

static void insert(Entry **list, Entry *entry, const void *handle) {
  pthread_mutex_lock(&lists_lock);
  *entry = (Entry){*list, *(void *const *)handle};
  *list = entry;
  pthread_mutex_unlock(&lists_lock);
}

static void *look_up(Entry **list, const void *handle, bool removes) {
  pthread_mutex_lock(&lists_lock);
  while (*list && (*list)->key != *(void *const *)handle)
    list = &(*list)->next;
  Entry *entry = *list;
  if (entry && removes)
    *list = entry->next;
  pthread_mutex_unlock(&lists_lock);
  return entry;
}

Device *device_of(const void *handle) { return look_up(&devices, handle, false); }

static void lock_lists(void) { pthread_mutex_lock(&lists_lock); }
static void unlock_lists(void) { pthread_mutex_unlock(&lists_lock); }

/* The child of a fork must not write to its parent's channels, nor keep them open. */
static void leave_parents_channels(void) {
  for (Entry *entry = devices; entry; entry = entry->next) {
    Device *device = (Device *)entry;
    device->channel.lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    device->is_polling = false;
    channel_close(&device->channel);
  }
  unlock_lists();
}

__attribute__((constructor)) static void watch_forks(void) {
  pthread_atfork(lock_lists, unlock_lists, leave_parents_channels);
}

static VkResult CreateInstance(const VkInstanceCreateInfo *info, const VkAllocationCallbacks *host,
                               VkInstance *out) {
  LoaderInfo *chain = loader_info(info, VK_STRUCTURE_TYPE_LOADER_INSTANCE_CREATE_INFO, NEXT_LINK);
  Instance *instance = chain ? calloc(1, sizeof *instance) : NULL;
  if (!instance)
    return VK_ERROR_INITIALIZATION_FAILED;
  instance->find = chain->link->find_in_instance;
  chain->link = chain->link->next;
  VkResult result = ((PFN_vkCreateInstance)instance->find(NULL, "vkCreateInstance"))(info, host, out);
  if (result) {
    free(instance);
    return result;
  }
  instance->handle = *out;
  instance->version = info->pApplicationInfo ? info->pApplicationInfo->apiVersion : 0;
#define LOAD(name) instance->name = (PFN_vk##name)instance->find(*out, "vk" #name);
  INSTANCE_COMMANDS(LOAD)
#undef LOAD
  insert(&instances, &instance->entry, *out);
  return VK_SUCCESS;
}

static void DestroyInstance(VkInstance handle, const VkAllocationCallbacks *host) {
  Instance *instance = handle ? look_up(&instances, handle, true) : NULL;
  if (instance)
    instance->DestroyInstance(handle, host);
  free(instance);
}

static const char HOST_MEMORY_EXTENSION[] = "VK_EXT_external_memory_host";

/* Returns whether the driver can use any pages of the host's as memory of the device. */
static bool can_import_host_memory(Device *device, uint32_t device_version) {
  const uint32_t vulkan_1_1 = 1 << 22 | 1 << 12;
  Instance *instance = device->instance;
  if (instance->version < vulkan_1_1 || device_version < vulkan_1_1)
    return false;
  uint32_t count = 0;
  instance->EnumerateDeviceExtensionProperties(device->adapter, NULL, &count, NULL);
  VkExtensionProperties *offered = calloc(count, sizeof *offered);
  bool is_offered = false;
  if (offered && !instance->EnumerateDeviceExtensionProperties(device->adapter, NULL, &count, offered))
    for (uint32_t i = 0; i < count; i++)
      is_offered |= !strcmp(offered[i].extensionName, HOST_MEMORY_EXTENSION);
  free(offered);
  VkPhysicalDeviceExternalMemoryHostPropertiesEXT host = {
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_EXTERNAL_MEMORY_HOST_PROPERTIES_EXT};
  VkPhysicalDeviceProperties2 all = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, .pNext = &host};
  if (is_offered)
    instance->GetPhysicalDeviceProperties2(device->adapter, &all);
  return is_offered && host.minImportedHostPointerAlignment <= (size_t)sysconf(_SC_PAGESIZE);
}

/* Returns how many bits the timestamps of every queue that can dispatch have. */
static uint32_t timestamp_bits(Device *device) {
  VkQueueFamilyProperties families[32];
  uint32_t count = sizeof families / sizeof *families, bits = 64;
  device->instance->GetPhysicalDeviceQueueFamilyProperties(device->adapter, &count, NULL);
  count = count < 32 ? count : 32;
  memset(families, 0, sizeof families);
  device->instance->GetPhysicalDeviceQueueFamilyProperties(device->adapter, &count, families);
  for (uint32_t i = 0; i < count; i++)
    if (families[i].queueFlags & VK_QUEUE_COMPUTE_BIT && families[i].timestampValidBits < bits)
      bits = families[i].timestampValidBits;
  return bits;
}

/* Reports the features that define what would otherwise be a kernel's fault. */
static void report_features(Device *device, const VkDeviceCreateInfo *info) {
  const VkPhysicalDeviceFeatures2 *chained =
      find_structure(info, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2);
  const VkPhysicalDeviceFeatures *basic = chained ? &chained->features : info->pEnabledFeatures;
  const VkPhysicalDeviceRobustness2FeaturesKHR *second =
      find_structure(info, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_ROBUSTNESS_2_FEATURES_KHR);
  const VkPhysicalDeviceVulkan13Features *core =
      find_structure(info, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES);
  const VkPhysicalDeviceImageRobustnessFeatures *images =
      find_structure(info, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_IMAGE_ROBUSTNESS_FEATURES);
  const VkPhysicalDeviceMaintenance8FeaturesKHR *eighth =
      find_structure(info, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MAINTENANCE_8_FEATURES_KHR);
  REPORT(device, "features", basic && basic->robustBufferAccess,
         second && second->robustBufferAccess2,
         (second && second->robustImageAccess2) || (core && core->robustImageAccess) ||
             (images && images->robustImageAccess),
         eighth && eighth->maintenance8);
}

/* Tells vkrun of a device that is about to be made, and takes the mode that it answers with. */
static void introduce(Device *device, const VkDeviceCreateInfo *info) {
  VkPhysicalDeviceProperties properties;
  device->instance->GetPhysicalDeviceProperties(device->adapter, &properties);
  uint32_t period;
  memcpy(&period, &properties.limits.timestampPeriod, sizeof period);
  REPORT_DATA(device, "device", properties.deviceName, strlen(properties.deviceName), period,
              timestamp_bits(device));
  report_features(device, info);
  Answer answer = ask(device, "mode", NULL, 0);
  device->mode = take(&answer);
  free(answer.words);
  device->imports_host_memory = device->mode && can_import_host_memory(device, properties.apiVersion);

  const VkPhysicalDeviceVulkan12Features *core =
      find_structure(info, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES);
  const VkPhysicalDeviceImagelessFramebufferFeatures *own =
      find_structure(info, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_IMAGELESS_FRAMEBUFFER_FEATURES);
  device->has_imageless_framebuffers =
      (core && core->imagelessFramebuffer) || (own && own->imagelessFramebuffer);
}

/* Returns a command of the next layer. An extension's name comes first, since the core name may
 * belong to a later version of Vulkan than the application has asked for. */
static PFN_vkVoidFunction find_below(Device *device, const char *name) {
  static const char *const suffixes[] = {"KHR", "", "EXT"};
  PFN_vkVoidFunction found = NULL;
  for (size_t i = 0; !found && i < sizeof suffixes / sizeof *suffixes; i++) {
    char whole[128];
    snprintf(whole, sizeof whole, "%s%s", name, suffixes[i]);
    found = device->find(device->handle, whole);
  }
  return found;
}

static VkResult CreateDevice(VkPhysicalDevice adapter, const VkDeviceCreateInfo *info,
                             const VkAllocationCallbacks *host, VkDevice *out) {
  LoaderInfo *chain = loader_info(info, VK_STRUCTURE_TYPE_LOADER_DEVICE_CREATE_INFO, NEXT_LINK);
  LoaderInfo *adopter = loader_info(info, VK_STRUCTURE_TYPE_LOADER_DEVICE_CREATE_INFO, ADOPTER);
  Device *device = chain && adopter ? calloc(1, sizeof *device) : NULL;
  if (!device)
    return VK_ERROR_INITIALIZATION_FAILED;
  device->adapter = adapter, device->instance = look_up(&instances, adapter, false);
  device->find = chain->link->find_in_device, device->adopt = adopter->adopt;
  PFN_vkCreateDevice create =
      (PFN_vkCreateDevice)chain->link->find_in_instance(device->instance->handle, "vkCreateDevice");
  chain->link = chain->link->next;
  channel_open(&device->channel);
  if (device->channel.socket >= 0)
    introduce(device, info);

  VkDeviceCreateInfo changed = *info;
  const char *extensions[info->enabledExtensionCount + 1];
  bool adds_extension = device->imports_host_memory;
  for (uint32_t i = 0; i < info->enabledExtensionCount; i++)
    adds_extension &= !!strcmp(extensions[i] = info->ppEnabledExtensionNames[i], HOST_MEMORY_EXTENSION);
  if (adds_extension) {
    extensions[changed.enabledExtensionCount++] = HOST_MEMORY_EXTENSION;
    changed.ppEnabledExtensionNames = extensions;
  }
  VkResult result = create(adapter, &changed, host, out);
  if (result) {
    channel_close(&device->channel);
    free(device);
    return result;
  }
  device->handle = *out;
#define LOAD(name) device->name = (PFN_vk##name)find_below(device, "vk" #name);
  DEVICE_COMMANDS(LOAD)
#undef LOAD
  /* It belongs to an extension of the instance, and some loaders have it only there. */
  if (!device->SetDebugUtilsObjectNameEXT)
    device->SetDebugUtilsObjectNameEXT = (PFN_vkSetDebugUtilsObjectNameEXT)device->instance->find(
        device->instance->handle, "vkSetDebugUtilsObjectNameEXT");
  device->imports_host_memory &= device->GetMemoryHostPointerPropertiesEXT != NULL;
  insert(&devices, &device->entry, *out);
  return VK_SUCCESS;
}

static void DestroyDevice(VkDevice handle, const VkAllocationCallbacks *host) {
  Device *device = handle ? device_of(handle) : NULL;
  if (!device)
    return;
  stop_polling(device);
  free(ask(device, "close", NULL, 0).words); /* vkrun has the layer destroy its own objects. */
  look_up(&devices, handle, true);
  channel_close(&device->channel);
  device->DestroyDevice(handle, host);
  free(device);
}

static bool is_named(const char *name, const char *base) {
  size_t length = strlen(base);
  return !strncmp(name, base, length) &&
         (!name[length] || !strcmp(name + length, "KHR") || !strcmp(name + length, "EXT"));
}

/* Returns what to call in place of `below`, the next layer's command of this name. */
static PFN_vkVoidFunction hooked(const char *name, Mode mode, PFN_vkVoidFunction below) {
  const Hook *tables[] = {resource_hooks, kernel_hooks,  descriptor_hooks,
                          command_hooks,  barrier_hooks, queue_hooks};
  for (size_t i = 0; below && i < sizeof tables / sizeof *tables; i++)
    for (const Hook *hook = tables[i]; hook->name; hook++)
      if (hook->modes & mode && is_named(name, hook->name))
        return hook->function;
  return below;
}

static PFN_vkVoidFunction GetDeviceProcAddr(VkDevice handle, const char *name) {
  if (!strcmp(name, "vkGetDeviceProcAddr"))
    return (PFN_vkVoidFunction)GetDeviceProcAddr;
  if (!strcmp(name, "vkDestroyDevice"))
    return (PFN_vkVoidFunction)DestroyDevice;
  Device *device = device_of(handle);
  return hooked(name, device->mode, device->find(handle, name));
}

static PFN_vkVoidFunction GetInstanceProcAddr(VkInstance handle, const char *name) {
  static const Hook own[] = {HOOK(GetInstanceProcAddr, ANY_MODE), HOOK(CreateInstance, ANY_MODE),
                             HOOK(DestroyInstance, ANY_MODE), HOOK(CreateDevice, ANY_MODE),
                             HOOK(GetDeviceProcAddr, ANY_MODE)};
  for (size_t i = 0; i < sizeof own / sizeof *own; i++)
    if (!strcmp(name, own[i].name))
      return own[i].function;
  Instance *instance = handle ? look_up(&instances, handle, false) : NULL;
  PFN_vkVoidFunction below = instance ? instance->find(handle, name) : NULL;
  /* This is the one command of a device that the loader looks for here. */
  return strcmp(name, "vkSetDebugUtilsObjectNameEXT") ? below : hooked(name, ANY_MODE, below);
}

__attribute__((visibility("default"))) VkResult
vkNegotiateLoaderLayerInterfaceVersion(Negotiation *loader) {
  if (loader->version < 2)
    return VK_ERROR_INITIALIZATION_FAILED;
  loader->version = 2;
  loader->find_in_instance = GetInstanceProcAddr;
  loader->find_in_device = GetDeviceProcAddr;
  loader->find_in_physical_device = NULL;
  return VK_SUCCESS;
}
