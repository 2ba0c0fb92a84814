"""The logical device, opened with every feature that a kernel could ask for."""

from typing import Any

from vkrun.backends.vulkan.driver import generated_constants as vk
from vkrun.backends.vulkan.driver.adapter import Adapter, FeatureChain
from vkrun.backends.vulkan.driver.api import (
    NULL,
    Commands,
    Handle,
    check,
    enumerate_all,
    ffi,
    new,
    strings,
)
from vkrun.backends.vulkan.driver.generated_features import EXTENSIONS
from vkrun.backends.vulkan.driver.worker_threads import WorkerThreads
from vkrun.base.errors import UnsupportedError


class LogicalDevice:
    """A VkDevice with one compute queue."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        call = adapter.instance.call
        families = enumerate_all(
            "QueueFamilyProperties", call.GetPhysicalDeviceQueueFamilyProperties, adapter.handle
        )
        computing = [i for i, f in enumerate(families) if f.queueFlags & vk.QUEUE_COMPUTE_BIT]
        if not computing:
            raise UnsupportedError(f"{adapter.name} has no compute queue")
        self.family = computing[0]
        self.timestamp_bits: int = families[self.family].timestampValidBits
        features = FeatureChain(adapter.extensions)
        features.enable(adapter.features)
        # Enabling an extension that is core would oblige us to its graphics features too.
        extensions = [
            name
            for name, core in EXTENSIONS.items()
            if name in adapter.offered_extensions and not (core and core <= adapter.version)
        ]
        queue = new(
            "DeviceQueueCreateInfo",
            queueFamilyIndex=self.family,
            queueCount=1,
            pQueuePriorities=ffi.new("float *", 1),
        )
        info = new(
            "DeviceCreateInfo",
            pNext=features.head,
            queueCreateInfoCount=1,
            pQueueCreateInfos=queue,
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=strings(extensions),
        )
        handle = ffi.new("VkDevice *")
        self.threads = WorkerThreads(adapter.quirks.deals_work_to_threads)
        with self.threads.starting():
            check(call.CreateDevice(adapter.handle, info, NULL, handle), f"open {adapter.name}")
        self.handle = handle[0]
        self.call = Commands(call.GetDeviceProcAddr, self.handle)

    def create(self, kind: str, **fields: Any) -> Handle:
        """Call vkCreate`kind` with these fields in its create info, and return the handle."""
        handle = ffi.new(f"Vk{kind} *")
        info = new(f"{kind}CreateInfo", **fields)
        check(
            getattr(self.call, f"Create{kind}")(self.handle, info, NULL, handle), f"create a {kind}"
        )
        return handle[0]

    def destroy(self, kind: str, handle: Handle) -> None:
        getattr(self.call, f"Destroy{kind}")(self.handle, handle, NULL)

    def address_of(self, buffer: Handle) -> int:
        """Return the device address of a buffer that was created to have one."""
        name = "GetBufferDeviceAddress" + "KHR" * (self.adapter.version < (1, 2))
        info = new("BufferDeviceAddressInfo", buffer=buffer)
        return int(getattr(self.call, name)(self.handle, info))

    def close(self) -> None:
        self.call.DestroyDevice(self.handle, NULL)
