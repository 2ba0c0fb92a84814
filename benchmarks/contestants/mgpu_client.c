/* A host that makes the same calls to the mgpu library as the code that MLIR generates. */
#include <stdlib.h>
#include <vkrun_mgpu.h>

#include "worker.h"

typedef struct {
  void *modules[KERNELS_IN_TURN];
  void *total, *step; /* Device memory, for a chain. */
} State;

const char *contestant_open(const char *way) {
  (void)way;
  mgpuStreamDestroy(mgpuStreamCreate());
  return "";
}

/* That of malloc, which memref.alloc calls. */
size_t contestant_alignment(void) { return 16; }

void contestant_prepare(Job *job) {
  State *state = job->state = calloc(1, sizeof *state);
  for (int kernel = 0; kernel < job->kernel_count; kernel++) {
    size_t bytes;
    const uint32_t *code = read_kernel(job, kernel, &bytes);
    state->modules[kernel] = mgpuModuleLoad(code, bytes);
  }
  if (job->is_chain) {
    state->total = mgpuMemAlloc(job->bytes, NULL, 0);
    state->step = mgpuMemAlloc(job->bytes, NULL, 0);
  }
}

static void enqueue(const Job *job, void *module, void *stream, void **params, size_t count) {
  void *function = mgpuModuleGetFunction(module, "main");
  mgpuLaunchKernel(function, job->grid_x, job->grid_y, 1, 64, 1, 1, 0, stream, params, NULL, count);
}

void contestant_launch(Job *job, int kernel) {
  State *state = job->state;
  void *stream = mgpuStreamCreate();
  if (job->is_chain) {
    void *params[] = {&state->total, &job->bytes, &state->step, &job->bytes};
    mgpuMemcpy(state->total, job->a, job->bytes, stream);
    mgpuMemcpy(state->step, job->b, job->bytes, stream);
    for (int i = 0; i < CHAIN_LAUNCHES; i++) enqueue(job, state->modules[0], stream, params, 4);
    mgpuMemcpy(job->c, state->total, job->bytes, stream);
  } else {
    void *params[] = {&job->a, &job->bytes, &job->b, &job->bytes, &job->c, &job->bytes};
    enqueue(job, state->modules[kernel], stream, params, 6);
  }
  mgpuStreamSynchronize(stream);
  mgpuStreamDestroy(stream);
}

void contestant_drop(Job *job) {
  State *state = job->state;
  for (int kernel = 0; kernel < job->kernel_count; kernel++)
    mgpuModuleUnload(state->modules[kernel]);
  if (job->is_chain) {
    mgpuMemFree(state->total, NULL);
    mgpuMemFree(state->step, NULL);
  }
  free(state);
}
