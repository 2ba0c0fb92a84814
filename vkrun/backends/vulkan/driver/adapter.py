"""A physical device: what it is, and what kernels it can run."""

import functools
from typing import Any, NamedTuple

from vkrun.backends.quirks import quirks_of
from vkrun.backends.target import Target
from vkrun.backends.vulkan.driver import generated_constants as vk
from vkrun.backends.vulkan.driver.api import NULL, Handle, enumerate_all, ffi, keep_alive, new, text
from vkrun.backends.vulkan.driver.generated_features import (
    CORE_FEATURES,
    EXTENSIONS,
    FEATURE_STRUCTS,
    REQUIREMENTS,
    WANTED_FEATURES,
)
from vkrun.backends.vulkan.driver.instance import API_VERSION, NO_DRIVER, Instance
from vkrun.base.errors import UnsupportedError
from vkrun.spirv.interface import CooperativeMatrix

# The kinds of device, in order of preference.
KINDS = {
    vk.PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "discrete",
    vk.PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: "integrated",
    vk.PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU: "virtual",
    vk.PHYSICAL_DEVICE_TYPE_CPU: "cpu",
    vk.PHYSICAL_DEVICE_TYPE_OTHER: "other",
}
_COMPONENTS = {
    **dict(enumerate(["f16", "f32", "f64", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64"])),
    vk.COMPONENT_TYPE_BFLOAT16_KHR: "bf16",
}
_FLOAT_CONTROLS = [
    f"shader{control}Float{width}"
    for control in ("SignedZeroInfNanPreserve", "RoundingModeRTE")
    for width in (16, 32, 64)
]
_MATRIX_ALIGNMENT = 16  # The most that a cooperative matrix asks of its address.
_SPIRV_VERSIONS = {(1, 0): (1, 0), (1, 1): (1, 3), (1, 2): (1, 5)}
_CHAIN_HEADER = ffi.sizeof("VkPhysicalDeviceProperties2") - ffi.sizeof("VkPhysicalDeviceProperties")


def find_adapters(instance: Instance) -> list["Adapter"]:
    count = ffi.new("uint32_t *")
    if instance.call.EnumeratePhysicalDevices(instance.handle, count, NULL) < 0 or not count[0]:
        raise UnsupportedError(NO_DRIVER)
    handles = enumerate_all(
        "PhysicalDevice", instance.call.EnumeratePhysicalDevices, instance.handle
    )
    return [Adapter(instance, index, handle) for index, handle in enumerate(handles)]


def _what_enables(capability: str) -> str:
    """Return the feature or extension to name when a device lacks a SPIR-V capability."""
    conditions = REQUIREMENTS[capability]
    kind, value = conditions[-1] if conditions[0][0] == "version" else conditions[0]
    names = {"subgroup": f"subgroup support for {capability}", "version": "a later Vulkan version"}
    return names.get(kind, str(value))


class MemoryType(NamedTuple):
    """One of a device's kinds of memory, and the heap that it comes from."""

    number: int
    flags: int
    heap: int
    heap_bytes: int


class FeatureChain:
    """VkPhysicalDeviceFeatures2 and the structs of the given extensions, as flags by name."""

    def __init__(self, extensions: frozenset[str]) -> None:
        self.head: Any = NULL
        self._flags: dict[str, Any] = {}
        structs = [FEATURE_STRUCTS[name] for name in FEATURE_STRUCTS if name in extensions]
        core = vk.STRUCTURE_TYPES["VkPhysicalDeviceFeatures2"], CORE_FEATURES
        for structure_type, names in [*structs, core]:
            memory = ffi.new("char[]", _CHAIN_HEADER + 4 * len(names) + 4)
            struct = ffi.cast("VkPhysicalDeviceFeatures2 *", memory)
            struct.sType, struct.pNext = structure_type, self.head
            flags = ffi.cast("VkBool32 *", memory + _CHAIN_HEADER)
            self._flags |= {name: flags + index for index, name in enumerate(names)}
            self.head = keep_alive(struct, (memory, self.head))

    def enabled(self) -> frozenset[str]:
        return frozenset(name for name, flag in self._flags.items() if flag[0])

    def enable(self, names: frozenset[str]) -> None:
        for name in names:
            self._flags[name][0] = 1


class Adapter:
    """One physical device. Each fact about it is asked for when it is first needed."""

    def __init__(self, instance: Instance, index: int, handle: Handle) -> None:
        self.instance = instance
        self.index = index
        self.handle = handle
        self.properties = new("PhysicalDeviceProperties")
        instance.call.GetPhysicalDeviceProperties(handle, self.properties)
        self.name = text(self.properties.deviceName)
        self.kind = KINDS.get(self.properties.deviceType, "other")
        self.quirks = quirks_of(self.kind, self.name, self.properties.driverVersion >> 22)
        version = self.properties.apiVersion
        self.version = min((version >> 22 & 0x7F, version >> 12 & 0x3FF), API_VERSION)

    @functools.cached_property
    def offered_extensions(self) -> frozenset[str]:
        """The extensions that vkrun uses and the driver lists."""
        command = self.instance.call.EnumerateDeviceExtensionProperties
        offered = enumerate_all("ExtensionProperties", command, self.handle, NULL)
        return frozenset(text(e.extensionName) for e in offered).intersection(EXTENSIONS)

    @functools.cached_property
    def extensions(self) -> frozenset[str]:
        """The offered extensions, and those that are core in the Vulkan version."""
        core = {name for name, version in EXTENSIONS.items() if version and version <= self.version}
        return self.offered_extensions | core

    @functools.cached_property
    def features(self) -> frozenset[str]:
        """The features that vkrun uses and the device has."""
        if self.version < (1, 1):
            raise UnsupportedError(f"{self.name} has only Vulkan 1.0; vkrun needs 1.1")
        chain = FeatureChain(self.extensions)
        self.instance.call.GetPhysicalDeviceFeatures2(self.handle, chain.head)
        return chain.enabled() & WANTED_FEATURES

    @functools.cached_property
    def memory_types(self) -> list[MemoryType]:
        memory = new("PhysicalDeviceMemoryProperties")
        self.instance.call.GetPhysicalDeviceMemoryProperties(self.handle, memory)
        return [
            MemoryType(n, x.propertyFlags, x.heapIndex, memory.memoryHeaps[x.heapIndex].size)
            for n, x in enumerate(memory.memoryTypes[0 : memory.memoryTypeCount])
        ]

    def _max_subgroups(self, size: int) -> int:
        """Return how many subgroups a workgroup may have if it requires this size, or else 0."""
        control = self.query("SubgroupSizeControlProperties", "VK_EXT_subgroup_size_control")
        can_require = control.requiredSubgroupSizeStages & vk.SHADER_STAGE_COMPUTE_BIT
        is_offered = can_require and control.minSubgroupSize <= size <= control.maxSubgroupSize
        return int(control.maxComputeWorkgroupSubgroups) if is_offered else 0

    def query(self, name: str, extension: str | None = None) -> Any:
        """Return VkPhysicalDevice`name`, all zeros if the device lacks the extension for it."""
        struct = new(f"PhysicalDevice{name}")
        if self.version >= (1, 1) and (extension is None or extension in self.extensions):
            chain = new("PhysicalDeviceProperties2", pNext=struct)
            self.instance.call.GetPhysicalDeviceProperties2(self.handle, chain)
        return struct

    @functools.cached_property
    def driver(self) -> str:
        driver = self.query("DriverProperties", "VK_KHR_driver_properties")
        return f"{text(driver.driverName)} {text(driver.driverInfo)}".strip()

    @functools.cached_property
    def target(self) -> Target:
        """The target with every feature on, since a device opens before its kernels are known."""
        return self._target(self.version, self.extensions, self.features)

    @functools.cached_property
    def featureless_target(self) -> Target:
        """The target with no feature on, which is how Kompute opens a device."""
        return self._target((1, 1), frozenset(), frozenset())

    def _target(
        self, version: tuple[int, int], extensions: frozenset[str], features: frozenset[str]
    ) -> Target:
        limits, subgroups = self.properties.limits, self.query("SubgroupProperties")
        floats = self.query("FloatControlsProperties", "VK_KHR_shader_float_controls")
        in_compute = subgroups.supportedStages & vk.SHADER_STAGE_COMPUTE_BIT

        def holds(kind: str, value: Any) -> bool:
            if kind == "version":
                return bool(value <= version)
            if kind == "subgroup":
                return bool(in_compute and subgroups.supportedOperations & value)
            if kind == "property":
                return "VK_KHR_shader_float_controls" in extensions and bool(getattr(floats, value))
            return value in features or value in extensions

        offered = {name for name, ways in REQUIREMENTS.items() if any(holds(*way) for way in ways)}
        by_extension = (1, 4) if "VK_KHR_spirv_1_4" in extensions else (1, 0)
        return Target(
            spirv_version=max(_SPIRV_VERSIONS.get(version, (1, 6)), by_extension),
            capabilities=frozenset(offered),
            lacking={
                n: _what_enables(n) for n, ways in REQUIREMENTS.items() if ways and n not in offered
            },
            features=features | {name for name in _FLOAT_CONTROLS if holds("property", name)},
            cooperative_matrices=self._matrices() if "cooperativeMatrix" in features else (),
            emulates=bool(features),
            waits_at_fences=self.quirks.waits_at_fences,
            widens_subgroup_barriers=self.quirks.widens_subgroup_barriers,
            subgroup_size=subgroups.subgroupSize,
            subgroup_sizes=tuple(
                size
                for size in (1 << n for n in range(8))
                if "subgroupSizeControl" in features and self._max_subgroups(size)
            ),
            max_sized_subgroups=("subgroupSizeControl" in features)
            and self._max_subgroups(subgroups.subgroupSize),
            max_grid=tuple(limits.maxComputeWorkGroupCount),
            max_local_size=tuple(limits.maxComputeWorkGroupSize),
            max_invocations=limits.maxComputeWorkGroupInvocations,
            max_workgroup_bytes=limits.maxComputeSharedMemorySize,
            max_push_bytes=limits.maxPushConstantsSize,
            max_storage_buffers=min(
                limits.maxPerStageDescriptorStorageBuffers, limits.maxDescriptorSetStorageBuffers
            ),
            max_storage_bytes=limits.maxStorageBufferRange,
            max_uniform_buffers=min(
                limits.maxPerStageDescriptorUniformBuffers, limits.maxDescriptorSetUniformBuffers
            ),
            max_uniform_bytes=limits.maxUniformBufferRange,
            max_textures={
                name: getattr(limits, f"maxPerStageDescriptor{name}")
                for name in ("Samplers", "SampledImages", "StorageImages")
            },
            max_allocation_bytes=self.query("Maintenance3Properties").maxMemoryAllocationSize,
            offset_alignment=max(
                limits.minStorageBufferOffsetAlignment,
                limits.minUniformBufferOffsetAlignment,
                _MATRIX_ALIGNMENT if "cooperativeMatrix" in features else 1,
            ),
        )

    def _matrices(self) -> tuple[CooperativeMatrix, ...]:
        command = self.instance.call.GetPhysicalDeviceCooperativeMatrixPropertiesKHR
        found = []
        for matrix in enumerate_all("CooperativeMatrixPropertiesKHR", command, self.handle):
            kinds = matrix.AType, matrix.BType, matrix.CType, matrix.ResultType
            if matrix.scope == vk.SCOPE_SUBGROUP_KHR and all(kind in _COMPONENTS for kind in kinds):
                names = (_COMPONENTS[kind] for kind in kinds)
                found.append(CooperativeMatrix(matrix.MSize, matrix.NSize, matrix.KSize, *names))
        return tuple(dict.fromkeys(found))
