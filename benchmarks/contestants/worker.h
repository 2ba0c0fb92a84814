/* What a contestant written in C gives to worker.c, and gets from it. */
#ifndef WORKER_H
#define WORKER_H

#include <stddef.h>
#include <stdint.h>

enum { CHAIN_LAUNCHES = 1000, KERNELS_IN_TURN = 100 };

typedef struct {
  int is_chain;     /* CHAIN_LAUNCHES of accumulate.spv, in place of one add. */
  int kernel_count; /* Kernel k computes a + (k + 1) * b. */
  size_t bytes;
  uint32_t grid_x, grid_y;
  float *a, *b, *c;
  void *state; /* The contestant's own. */
} Job;

/* Returns the device's name, or "" if the contestant cannot know it. */
const char *contestant_open(const char *way);
size_t contestant_alignment(void);
void contestant_prepare(Job *job);
/* Returns once job->c is up to date. */
void contestant_launch(Job *job, int kernel);
void contestant_drop(Job *job);

/* The SPIR-V of one of a job's kernels, valid until the next call. */
const uint32_t *read_kernel(const Job *job, int kernel, size_t *bytes);
_Noreturn void fail(const char *message);

#endif
