"""The Vulkan instance, with the validation layer if asked for."""

import os
from typing import Any

from vkrun.backends.vulkan.driver import generated_constants as vk
from vkrun.backends.vulkan.driver.api import (
    NULL,
    Commands,
    check,
    enumerate_all,
    ffi,
    loader,
    new,
    strings,
    text,
)
from vkrun.base.errors import InputError, UnsupportedError

API_VERSION = (1, 4)
NO_DRIVER = (
    "no Vulkan driver was found: install one (Debian: mesa-vulkan-drivers, which includes the CPU "
    "driver lavapipe), and check VK_ICD_FILENAMES and VK_DRIVER_FILES if they are set"
)
_VALIDATION_LAYER = "VK_LAYER_KHRONOS_validation"
_LAYER_VARIABLES = "VK_INSTANCE_LAYERS", "VK_LOADER_LAYERS_ENABLE"
_PORTABILITY = "VK_KHR_portability_enumeration"
_UNKNOWN_TO_THE_LAYER = "unknown VkStructureType"
_MAX_MESSAGES = 10


class Instance:
    """A VkInstance. It collects the validation layer's messages until they are raised."""

    def __init__(self, validate: bool, sees_portability: bool = True) -> None:
        self._sees_portability = sees_portability
        look_up = loader().vkGetInstanceProcAddr
        self.validates = validate
        self.has_layers = validate or any(map(os.environ.get, _LAYER_VARIABLES))
        self._messages: list[str] = []
        self._messenger = 0
        self.handle = self._create(Commands(look_up, NULL))
        self.call = Commands(look_up, self.handle)
        if validate:
            self._listen()

    def _create(self, call: Commands) -> Any:
        offered = enumerate_all(
            "ExtensionProperties", call.EnumerateInstanceExtensionProperties, NULL
        )
        names = {text(each.extensionName) for each in offered}
        extensions = [_PORTABILITY] * (self._sees_portability and _PORTABILITY in names)
        flags = vk.INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if extensions else 0
        layers, chain = [], NULL
        if self.validates:
            layers = [_VALIDATION_LAYER]
            extensions += ["VK_EXT_debug_utils", "VK_EXT_validation_features"]
            synchronization = vk.VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT
            chain = new(
                "ValidationFeaturesEXT",
                enabledValidationFeatureCount=1,
                pEnabledValidationFeatures=ffi.new("int32_t *", synchronization),
            )
        info = new(
            "InstanceCreateInfo",
            pNext=chain,
            flags=flags,
            pApplicationInfo=new(
                "ApplicationInfo", apiVersion=API_VERSION[0] << 22 | API_VERSION[1] << 12
            ),
            enabledLayerCount=len(layers),
            ppEnabledLayerNames=strings(layers),
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=strings(extensions),
        )
        handle = ffi.new("VkInstance *")
        result = call.CreateInstance(info, NULL, handle)
        if result == vk.ERROR_LAYER_NOT_PRESENT and self.validates:
            raise UnsupportedError(
                "validation needs the Khronos layer: install it (Debian: vulkan-validationlayers)"
            )
        if result in (vk.ERROR_INCOMPATIBLE_DRIVER, vk.ERROR_INITIALIZATION_FAILED):
            raise UnsupportedError(NO_DRIVER)
        check(result, "start Vulkan")
        return handle[0]

    def _listen(self) -> None:
        messages = self._messages

        def receive(severity: int, kinds: int, data: Any, user_data: Any) -> bool:
            if len(messages) < _MAX_MESSAGES:
                messages.append(text(data.pMessage))
            # True makes the layer skip the call, so that an invalid one cannot crash the driver.
            return severity >= vk.DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT

        self._callback = ffi.callback("PFN_vkDebugUtilsMessengerCallbackEXT", receive)
        info = new(
            "DebugUtilsMessengerCreateInfoEXT",
            messageSeverity=vk.DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
            | vk.DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
            messageType=vk.DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
            pfnUserCallback=self._callback,
        )
        handle = ffi.new("VkDebugUtilsMessengerEXT *")
        check(self.call.CreateDebugUtilsMessengerEXT(self.handle, info, NULL, handle), "listen")
        self._messenger = handle[0]

    def raise_messages(self) -> None:
        if self._messages:
            report = "\n".join(self._messages)
            self._messages.clear()
            if _UNKNOWN_TO_THE_LAYER in report:
                raise UnsupportedError(
                    "the validation layer is too old for this driver, whose features it does not "
                    "know: install a newer one (conda-forge: vulkan-validation-layers), and name "
                    "its folder in VK_LAYER_PATH"
                ) from None
            raise InputError(f"the validation layer reports:\n{report}")

    def close(self) -> None:
        if self._messenger:
            self.call.DestroyDebugUtilsMessengerEXT(self.handle, self._messenger, NULL)
        self.call.DestroyInstance(self.handle, NULL)
