/* Forwards each function of the header to its namesake in the Python package vkrun.mgpu. */
#include "forks.h"
#include "interpreter.h"
/* The header lets callers leave out the size. In registers the two forms are alike. */
#define VKRUN_JIT_SIZE size_t bytes
#include "vkrun_mgpu.h"
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* RETURNS: gives a pointer. DOES: gives nothing. RELEASES: gives nothing, and is skipped once
 * Python has gone or a fork has cut it off, since all that it would release is out of reach too. */
// clang-format off
#define FUNCTIONS(RETURNS, DOES, RELEASES)                                                         \
  RETURNS(mgpuModuleLoad, (const void *a, size_t b), (a, b))                                       \
  RETURNS(mgpuModuleLoadJIT, (void *a, int32_t b, size_t c), (a, b, c))                            \
  RETURNS(mgpuModuleGetFunction, (void *a, const char *b), (a, b))                                 \
  RETURNS(mgpuStreamCreate, (void), ())                                                            \
  RETURNS(mgpuEventCreate, (void), ())                                                             \
  RETURNS(mgpuMemAlloc, (uint64_t a, void *b, uint8_t c), (a, b, c))                               \
  RETURNS(_vkrun_call, (const void *a, size_t b, const int64_t *c), (a, b, c))                     \
  RETURNS(vkrunModelLoad, (const char *a, const char *b), (a, b))                                  \
  RELEASES(vkrunModelUnload, (void *a), (a))                                                       \
  DOES(vkrunModelCall, (void *a, const vkrun_memref *b, size_t c, const int64_t *d, void *e),      \
       (a, b, c, d, e))                                                                            \
  RELEASES(mgpuModuleUnload, (void *a), (a))                                                       \
  RELEASES(mgpuStreamDestroy, (void *a), (a))                                                      \
  RELEASES(mgpuEventDestroy, (void *a), (a))                                                       \
  RELEASES(mgpuMemFree, (void *a, void *b), (a, b))                                                \
  RELEASES(mgpuMemHostUnregisterMemRef, (int64_t a, void *b, int64_t c), (a, b, c))                \
  DOES(mgpuLaunchKernel,                                                                           \
       (void *a, intptr_t b, intptr_t c, intptr_t d, intptr_t e, intptr_t f, intptr_t g,           \
        int32_t h, void *i, void **j, void **k, size_t l),                                         \
       (a, b, c, d, e, f, g, h, i, j, k, l))                                                       \
  DOES(mgpuLaunchClusterKernel,                                                                    \
       (void *a, intptr_t b, intptr_t c, intptr_t d, intptr_t e, intptr_t f, intptr_t g,           \
        intptr_t h, intptr_t i, intptr_t j, int32_t k, void *l, void **m, void **n),               \
       (a, b, c, d, e, f, g, h, i, j, k, l, m, n))                                                 \
  DOES(mgpuLaunchKernelCooperative,                                                                \
       (void *a, intptr_t b, intptr_t c, intptr_t d, intptr_t e, intptr_t f, intptr_t g,           \
        intptr_t h, intptr_t i, intptr_t j, int32_t k, void *l, void **m, void **n),               \
       (a, b, c, d, e, f, g, h, i, j, k, l, m, n))                                                 \
  DOES(mgpuStreamSynchronize, (void *a), (a))                                                      \
  DOES(mgpuStreamWaitEvent, (void *a, void *b), (a, b))                                            \
  DOES(mgpuEventSynchronize, (void *a), (a))                                                       \
  DOES(mgpuEventRecord, (void *a, void *b), (a, b))                                                \
  DOES(mgpuMemcpy, (void *a, const void *b, size_t c, void *d), (a, b, c, d))                      \
  DOES(mgpuMemset32, (void *a, uint32_t b, size_t c, void *d), (a, b, c, d))                       \
  DOES(mgpuMemset16, (void *a, uint16_t b, size_t c, void *d), (a, b, c, d))                       \
  DOES(mgpuMemHostRegisterMemRef, (int64_t a, void *b, int64_t c), (a, b, c))                      \
  DOES(mgpuSetDefaultDevice, (int32_t a), (a))                                                     \
  DOES(_mlir_ciface_fillI32Buffer, (void *a, int32_t b), (a, b))                                   \
  DOES(_mlir_ciface_fillF32Buffer1D, (void *a, float b), (a, b))                                   \
  DOES(_mlir_ciface_fillF32Buffer2D, (void *a, float b), (a, b))                                   \
  DOES(_mlir_ciface_fillF32Buffer3D, (void *a, float b), (a, b))                                   \
  FILLS(DOES, Float, float) FILLS(DOES, Int, int32_t) FILLS(DOES, Int8, int8_t)
#define FILLS(DOES, suffix, type)                                                                  \
  DOES(_mlir_ciface_fillResource1D##suffix, (void *a, type b), (a, b))                             \
  DOES(_mlir_ciface_fillResource2D##suffix, (void *a, type b), (a, b))                             \
  DOES(_mlir_ciface_fillResource3D##suffix, (void *a, type b), (a, b))
// clang-format on

#define SLOT(name, parameters, arguments) __typeof__(&name) name;
#define RETURNING(name, parameters, arguments) "void* " #name #parameters "\n"
#define VOID(name, parameters, arguments) "void " #name #parameters "\n"
static struct {
  FUNCTIONS(SLOT, SLOT, SLOT)
} table;
static const char declarations[] = FUNCTIONS(RETURNING, VOID, VOID);

enum { UNSUPPORTED = 3, DEVICE_FAULT = 4 };
static pthread_mutex_t handler_lock = PTHREAD_MUTEX_INITIALIZER;
static vkrun_error_handler handler;
static void *handler_data;

void vkrunSetErrorHandler(vkrun_error_handler new_handler, void *user_data) {
  pthread_mutex_lock(&handler_lock);
  handler = new_handler;
  handler_data = user_data;
  pthread_mutex_unlock(&handler_lock);
}

static void fail(int status, const char *message) {
  pthread_mutex_lock(&handler_lock);
  vkrun_error_handler call = handler;
  void *user_data = handler_data;
  if (!call) { /* Still locked, so that two failing threads print one message. */
    fflush(stdout);
    fprintf(stderr, "vkrun: error: %s\n", message);
    fflush(NULL);
    _exit(status); /* exit() would run the host's destructors, which call back in. */
  }
  pthread_mutex_unlock(&handler_lock);
  call(status, message, user_data);
}

/* Another thread may hold the lock at a fork. */
static void renew_handler_lock(void) { handler_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER; }
__attribute__((constructor)) static void watch_forks(void) {
  pthread_atfork(NULL, NULL, renew_handler_lock);
}

static void (*_Atomic prepare_for_exit)(void);

static void before_exit(void) {
  if (forks_enter())
    return;
  prepare_for_exit();
  forks_leave();
}

/* Python's atexit: a child that cannot use Python must not call back into it as it exits. */
static int at_exit(void (*callback)(void)) {
  prepare_for_exit = callback;
  return atexit(before_exit);
}

/* Returns whether the call can go to Python, and then forks_leave must follow it. */
static bool enter(bool needed, const void *caller) {
  static atomic_bool installed;
  const char *problem = forks_enter();
  if (problem) {
    if (needed)
      fail(DEVICE_FAULT, problem);
    return false;
  }
  if (!installed && !(problem = interpreter_install(declarations, &table, fail, at_exit, caller)))
    installed = true;
  if (!problem && interpreter_is_running())
    return true;
  forks_leave();
  if (problem || needed)
    fail(UNSUPPORTED, problem ? problem : "an mgpu function was called after Python had ended");
  return false;
}

#define ENTER(needed) enter(needed, __builtin_return_address(0))
#define RETURNS(name, parameters, arguments)                                                       \
  void *name parameters {                                                                          \
    if (!ENTER(true))                                                                              \
      return NULL;                                                                                 \
    void *result = table.name arguments;                                                           \
    forks_leave();                                                                                 \
    return result;                                                                                 \
  }
#define FORWARD(name, parameters, arguments, needed)                                               \
  void name parameters {                                                                           \
    if (!ENTER(needed))                                                                            \
      return;                                                                                      \
    table.name arguments;                                                                          \
    forks_leave();                                                                                 \
  }
#define DOES(name, parameters, arguments) FORWARD(name, parameters, arguments, true)
#define RELEASES(name, parameters, arguments) FORWARD(name, parameters, arguments, false)
FUNCTIONS(RETURNS, DOES, RELEASES)

/* A kernel can use any host memory, so these have nothing to register or to translate. */
void mgpuMemHostRegister(void *pointer, uint64_t bytes) { (void)pointer, (void)bytes; }
void mgpuMemHostUnregister(void *pointer) { (void)pointer; }
#define SAME_MEMREF(name)                                                                          \
  vkrun_memref_1d name(void *allocated, void *aligned, int64_t offset, int64_t size,               \
                       int64_t stride) {                                                           \
    return (vkrun_memref_1d){allocated, aligned, offset, size, stride};                            \
  }
SAME_MEMREF(mgpuMemGetDeviceMemRef1dFloat)
SAME_MEMREF(mgpuMemGetDeviceMemRef1dInt32)
