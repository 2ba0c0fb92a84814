"""MLIR's mgpu* wrappers, as in vkrun_mgpu.h. Pointers and handles are integers; failures raise."""

from vkrun.mgpu.devices import mgpuSetDefaultDevice
from vkrun.mgpu.launch import mgpuLaunchClusterKernel, mgpuLaunchKernel, mgpuLaunchKernelCooperative
from vkrun.mgpu.memory import (
    mgpuMemAlloc,
    mgpuMemcpy,
    mgpuMemFree,
    mgpuMemHostRegisterMemRef,
    mgpuMemHostUnregisterMemRef,
    mgpuMemset16,
    mgpuMemset32,
)
from vkrun.mgpu.models import vkrunModelCall, vkrunModelLoad, vkrunModelUnload
from vkrun.mgpu.modules import (
    mgpuModuleGetFunction,
    mgpuModuleLoad,
    mgpuModuleLoadJIT,
    mgpuModuleUnload,
)
from vkrun.mgpu.streams import (
    mgpuEventCreate,
    mgpuEventDestroy,
    mgpuEventRecord,
    mgpuEventSynchronize,
    mgpuStreamCreate,
    mgpuStreamDestroy,
    mgpuStreamSynchronize,
    mgpuStreamWaitEvent,
)

__all__ = [
    "mgpuEventCreate",
    "mgpuEventDestroy",
    "mgpuEventRecord",
    "mgpuEventSynchronize",
    "mgpuLaunchClusterKernel",
    "mgpuLaunchKernel",
    "mgpuLaunchKernelCooperative",
    "mgpuMemAlloc",
    "mgpuMemFree",
    "mgpuMemHostRegisterMemRef",
    "mgpuMemHostUnregisterMemRef",
    "mgpuMemcpy",
    "mgpuMemset16",
    "mgpuMemset32",
    "mgpuModuleGetFunction",
    "mgpuModuleLoad",
    "mgpuModuleLoadJIT",
    "mgpuModuleUnload",
    "mgpuSetDefaultDevice",
    "mgpuStreamCreate",
    "mgpuStreamDestroy",
    "mgpuStreamSynchronize",
    "mgpuStreamWaitEvent",
    "vkrunModelCall",
    "vkrunModelLoad",
    "vkrunModelUnload",
]
