"""An application's compute pipelines and shader objects, and what to call them."""

import dataclasses
import functools
import hashlib
import itertools
import os
import struct

from vkrun.base.errors import printable
from vkrun.devtools.applications import generated_vulkan as vk
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.host_features import HOST_FEATURES, ROBUST_IMAGES, ROBUST_READS, ROBUST_WRITES

_HEADER_BYTES = 20
_MAX_NAME_LENGTH = 120
_OF_BUFFERS = {
    vk.PIPELINE_ROBUSTNESS_BUFFER_BEHAVIOR_ROBUST_BUFFER_ACCESS: [ROBUST_READS],
    vk.PIPELINE_ROBUSTNESS_BUFFER_BEHAVIOR_ROBUST_BUFFER_ACCESS_2: [ROBUST_READS, ROBUST_WRITES],
}


@dataclasses.dataclass(eq=False)
class AppKernel:
    """A pipeline or a shader object. A shader module is one that has only code."""

    code: bytes = b""  # Empty if the application gave the driver's own binary.
    entry: str = ""
    subgroup_size: int = 0
    constants: dict[int, bytes] = dataclasses.field(default_factory=dict)
    debug_name: str = ""
    module_name: str = ""
    host_features: frozenset[str] = frozenset()

    @functools.cached_property
    def digest(self) -> str:
        """A hash of all that makes it the kernel that it is."""
        settings = self.entry, self.subgroup_size, sorted(self.constants.items())
        return hashlib.sha256(self.code + repr(settings).encode()).hexdigest()

    @property
    def name(self) -> str:
        """The application's name for it. Else a hash tells apart the many that are called main."""
        return self.debug_name or self._derived_name

    @functools.cached_property
    def _derived_name(self) -> str:
        parts = [self.module_name or _source_file(self.code), self.entry]
        stem = ":".join(x for x in parts if x and x != "main") or "main"
        return f"{_as_name(stem)}#{self.digest[:6]}"


def _as_name(text: str) -> str:
    return printable(text)[:_MAX_NAME_LENGTH]


def _source_file(code: bytes) -> str:
    """Return the name of the file that a module was compiled from, without parsing all of it."""
    strings, position = {}, _HEADER_BYTES
    while position + 16 <= len(code):
        opcode, length, first, _, third = struct.unpack_from("=HHIII", code, position)
        if opcode == Op.String:
            strings[first] = code[position + 8 : position + 4 * length].partition(b"\0")[0]
        elif opcode == Op.Source and length > 3:
            return os.path.basename(strings.get(third, b"").decode(errors="replace"))
        elif opcode in (Op.Name, Op.Decorate, Op.Function) or not length:
            break
        position += 4 * length
    return ""


class AppKernelTable:
    """The live modules, pipelines and shader objects of one device, by their types and handles."""

    def __init__(self) -> None:
        self._kernels: dict[tuple[int, int], AppKernel] = {}
        self._features = frozenset[str]()  # Those of the device.

    def find(self, kind: int, handle: int) -> AppKernel:
        """Return an object. One that the layer has not seen made has no code."""
        return self._kernels.get((kind, handle)) or AppKernel()

    def destroy(self, kind: int, handle: int) -> None:
        self._kernels.pop((kind, handle), None)

    def on_module(self, handle: int, *, data: bytes) -> None:
        self._kernels[vk.OBJECT_TYPE_SHADER_MODULE, handle] = AppKernel(data)

    def on_kernel(
        self, kind: int, handle: int, module_handle: int, subgroup_size: int, *, data: bytes
    ) -> None:
        module = self.find(vk.OBJECT_TYPE_SHADER_MODULE, module_handle)
        entry = data.decode(errors="replace")
        kernel = AppKernel(module.code, entry, subgroup_size, module_name=module.debug_name)
        kernel.host_features = self._features
        self._kernels[kind, handle] = kernel

    def on_features(self, robust: int, robust2: int, robust_images: int, maintenance8: int) -> None:
        enabled = robust or robust2, robust2, robust_images, maintenance8
        self._features = frozenset(itertools.compress(HOST_FEATURES, enabled))

    def on_kernel_robustness(self, kind: int, handle: int, storage: int, images: int) -> None:
        """Apply what a pipeline or its stage has chosen in the place of the device's features."""
        kernel = self.find(kind, handle)
        features = set(kernel.host_features)
        if storage != vk.PIPELINE_ROBUSTNESS_BUFFER_BEHAVIOR_DEVICE_DEFAULT:
            features = features - {ROBUST_READS, ROBUST_WRITES} | {*_OF_BUFFERS.get(storage, ())}
        if images == vk.PIPELINE_ROBUSTNESS_IMAGE_BEHAVIOR_DISABLED:
            features.discard(ROBUST_IMAGES)
        elif images != vk.PIPELINE_ROBUSTNESS_IMAGE_BEHAVIOR_DEVICE_DEFAULT:
            features.add(ROBUST_IMAGES)
        kernel.host_features = frozenset(features)

    def on_kernel_code(self, kind: int, handle: int, *, data: bytes) -> None:
        self.find(kind, handle).code = data

    def on_kernel_constant(self, kind: int, handle: int, constant: int, *, data: bytes) -> None:
        self.find(kind, handle).constants[constant] = data

    def on_name(self, kind: int, handle: int, *, data: bytes) -> None:
        self.find(kind, handle).debug_name = _as_name(data.decode(errors="replace"))
