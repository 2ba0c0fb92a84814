/* The mgpu* wrappers that MLIR's gpu-to-llvm pass calls, implemented by vkrun on Vulkan.
 *
 * Compile with `vkrun config --cflags` and link with `vkrun config --ldflags`.
 *
 * Any thread may call any function, also from a global constructor or destructor. The first call
 * starts Python, unless the process is already running one.
 * On lavapipe, no kernel can run until dlopen has returned from the constructors that it calls.
 *
 * A forked child can always exec or exit, and release what its parent made. It can launch only if
 * the parent had not yet used a device.
 *
 * No function returns a status. A failure prints one message and ends the process with status 2
 * (bad input), 3 (this device cannot) or 4 (a device fault), unless there is an error handler.
 */
#ifndef VKRUN_MGPU_H
#define VKRUN_MGPU_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* Called on the failing thread, with the exit status and a message that lives until it returns.
 * The failed function then returns, with NULL if it returns anything. A handler must return: it
 * may not throw or longjmp. Pass NULL to restore the default. */
typedef void (*vkrun_error_handler)(int status, const char *message, void *user_data);
void vkrunSetErrorHandler(vkrun_error_handler handler, void *user_data);

/* Modules. `data` is SPIR-V, and is copied. A function is valid until its module is unloaded. */
void *mgpuModuleLoad(const void *data, size_t bytes);
void mgpuModuleUnload(void *module);
void *mgpuModuleGetFunction(void *module, const char *name);

/* `params` alternates the address of a pointer and the address of its size in bytes (a size_t), and
 * `count` is twice the number of pairs. Pair i is set 0, binding i. A pointer is to host memory, or
 * anywhere inside a block from mgpuMemAlloc. The block size must be the kernel's local size, unless
 * specialization constants set that. Vulkan has no use for `shared_bytes` or `extra`.
 *
 * The pairs after the last binding point to the push constants, on the host: one for each member of
 * the block, in order, or one for the whole block. */
void mgpuLaunchKernel(void *function, intptr_t grid_x, intptr_t grid_y, intptr_t grid_z,
                      intptr_t block_x, intptr_t block_y, intptr_t block_z, int32_t shared_bytes,
                      void *stream, void **params, void **extra, size_t count);

/* Model files, from `vkrun compile -o FILE.vkrun`. `entry` may be NULL if the file has one function.
 * It is loaded on this thread's device, where all functions share their equal weights. */
typedef struct {
  void *pointer; /* Host memory, or anywhere inside a block from mgpuMemAlloc. */
  size_t size;   /* In bytes. */
} vkrun_memref;
void *vkrunModelLoad(const char *path, const char *entry);
void vkrunModelUnload(void *model);

/* `arguments` has the inputs, and then room for the results. A scalar is a pair that points to it on
 * the host. An input and a result may be the same memory. `sizes` has every dynamic size of the
 * inputs, in order, or is NULL if no input has more than one. */
void vkrunModelCall(void *model, const vkrun_memref *arguments, size_t count, const int64_t *sizes,
                    void *stream);

/* Streams and events. A stream may be NULL. Host memory is up to date after a synchronize. */
void *mgpuStreamCreate(void);
void mgpuStreamDestroy(void *stream);
void mgpuStreamSynchronize(void *stream);
void mgpuStreamWaitEvent(void *stream, void *event);
void *mgpuEventCreate(void);
void mgpuEventDestroy(void *event);
void mgpuEventSynchronize(void *event);
void mgpuEventRecord(void *event, void *stream);

/* Device memory, with undefined contents. The host may read and write through the pointer only if
 * `host_shared` is set. Either end of a copy or a fill may be host or device memory. */
void *mgpuMemAlloc(uint64_t bytes, void *stream, uint8_t host_shared);
void mgpuMemFree(void *pointer, void *stream);
void mgpuMemcpy(void *to, const void *from, size_t bytes, void *stream);
void mgpuMemset32(void *to, uint32_t value, size_t elements, void *stream);
void mgpuMemset16(void *to, uint16_t value, size_t elements, void *stream);

/* `descriptor` is a ranked memref descriptor. Kernels can use host memory without these. */
void mgpuMemHostRegisterMemRef(int64_t rank, void *descriptor, int64_t element_bytes);
void mgpuMemHostUnregisterMemRef(int64_t rank, void *descriptor, int64_t element_bytes);

/* For this thread. 0 is the default device; the others follow in the order of `vkrun devices`. */
void mgpuSetDefaultDevice(int32_t device);

/* MLIR after 22 adds the size in bytes, a size_t, which may count a terminating zero. Without a
 * size this fails, since SPIR-V does not mark its own end. */
#ifndef VKRUN_JIT_SIZE
#define VKRUN_JIT_SIZE ...
#endif
void *mgpuModuleLoadJIT(void *data, int32_t level, VKRUN_JIT_SIZE);

/* As mgpuLaunchKernel, with a pair for each binding up to the kernel's last, and for each push
 * constant. The cluster sizes must be 0 or 1. Vulkan does not promise that all workgroups run at
 * once: none may wait for another. */
void mgpuLaunchKernelCooperative(void *function, intptr_t grid_x, intptr_t grid_y, intptr_t grid_z,
                                 intptr_t cluster_x, intptr_t cluster_y, intptr_t cluster_z,
                                 intptr_t block_x, intptr_t block_y, intptr_t block_z,
                                 int32_t shared_bytes, void *stream, void **params, void **extra);

/* This always fails: Vulkan has no clusters. */
void mgpuLaunchClusterKernel(void *function, intptr_t cluster_x, intptr_t cluster_y,
                             intptr_t cluster_z, intptr_t grid_x, intptr_t grid_y, intptr_t grid_z,
                             intptr_t block_x, intptr_t block_y, intptr_t block_z,
                             int32_t shared_bytes, void *stream, void **params, void **extra);

/* The helpers that LLVM's Vulkan tests call, to fill a memref of rank 1, 2 or 3. */
void _mlir_ciface_fillResource1DFloat(void *descriptor, float value);
void _mlir_ciface_fillResource2DFloat(void *descriptor, float value);
void _mlir_ciface_fillResource3DFloat(void *descriptor, float value);
void _mlir_ciface_fillResource1DInt(void *descriptor, int32_t value);
void _mlir_ciface_fillResource2DInt(void *descriptor, int32_t value);
void _mlir_ciface_fillResource3DInt(void *descriptor, int32_t value);
void _mlir_ciface_fillResource1DInt8(void *descriptor, int8_t value);
void _mlir_ciface_fillResource2DInt8(void *descriptor, int8_t value);
void _mlir_ciface_fillResource3DInt8(void *descriptor, int8_t value);

/* Those that its tests for other runners call. */
void _mlir_ciface_fillI32Buffer(void *descriptor, int32_t value);
void _mlir_ciface_fillF32Buffer1D(void *descriptor, float value);
void _mlir_ciface_fillF32Buffer2D(void *descriptor, float value);
void _mlir_ciface_fillF32Buffer3D(void *descriptor, float value);
void mgpuMemHostRegister(void *pointer, uint64_t bytes);
void mgpuMemHostUnregister(void *pointer);

/* These give the memref that they get, since a kernel can use host memory. */
typedef struct {
  void *allocated, *aligned;
  int64_t offset, size, stride;
} vkrun_memref_1d;
vkrun_memref_1d mgpuMemGetDeviceMemRef1dFloat(void *allocated, void *aligned, int64_t offset,
                                              int64_t size, int64_t stride);
vkrun_memref_1d mgpuMemGetDeviceMemRef1dInt32(void *allocated, void *aligned, int64_t offset,
                                              int64_t size, int64_t stride);

/* Private: only the host programs that this very version of vkrun lowers may call it. */
void *_vkrun_call(const void *code, size_t bytes, const int64_t *words);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
