/* The twin of worker.py, with the same commands, data and checks, for contestants written in C.
 *
 * usage: PROGRAM WAY KERNEL_FOLDER [first]
 * With `first`, it prints the seconds from before the device is opened to the first result. */
#define _GNU_SOURCE
#include "worker.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { MAX_TASKS = 8, ROW_GROUPS = 32768, PAGE = 4096, HELD_ARRAYS = 3 * 2048 };
static const double SLOW_LAUNCH = 0.05;

typedef struct {
  char work[16];
  Job job;
  long launches, turns;
  int factor;
  double latest;
} Task;

static Task tasks[MAX_TASKS];
static int task_count;
static const char *kernel_folder;

_Noreturn void fail(const char *message) {
  fprintf(stderr, "%s\n", message);
  exit(1);
}

const uint32_t *read_kernel(const Job *job, int kernel, size_t *bytes) {
  static uint32_t words[4096];
  char path[4096];
  if (job->is_chain)
    snprintf(path, sizeof path, "%s/accumulate.spv", kernel_folder);
  else
    snprintf(path, sizeof path, "%s/add%d.spv", kernel_folder, kernel + 1);
  FILE *file = fopen(path, "rb");
  if (!file) fail("cannot open a kernel");
  *bytes = fread(words, 1, sizeof words, file);
  fclose(file);
  return words;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

static float *new_array(size_t bytes) {
  void *array;
  size_t alignment = contestant_alignment();
  if (posix_memalign(&array, alignment, (bytes + alignment - 1) / alignment * alignment))
    fail("out of memory");
  /* NumPy asks for huge pages from this size on, which would put C at a disadvantage. */
  if (bytes >= 4 << 20) madvise((void *)((uintptr_t)array / PAGE * PAGE), bytes, MADV_HUGEPAGE);
  return array;
}

/* The old array is held for a while, or the allocator would hand out its address again. */
static void renew(float **array, size_t bytes) {
  static float *held[HELD_ARRAYS];
  static int oldest;
  float *copy = memcpy(new_array(bytes), *array, bytes);
  free(held[oldest]);
  held[oldest] = *array;
  oldest = (oldest + 1) % HELD_ARRAYS;
  *array = copy;
}

static Task *task_for(const char *work, size_t floats) {
  for (Task *task = tasks; task < tasks + task_count; task++)
    if (!strcmp(task->work, work) && task->job.bytes == floats * 4) return task;
  if (task_count == MAX_TASKS) fail("too many tasks");
  Task *task = &tasks[task_count++];
  size_t bytes = floats * 4, groups = floats / 256;
  uint32_t grid_x = groups < ROW_GROUPS ? groups : ROW_GROUPS;
  *task = (Task){.job = {.is_chain = !strcmp(work, "chain"),
                         .kernel_count = strcmp(work, "kernels") ? 1 : KERNELS_IN_TURN,
                         .bytes = bytes, .grid_x = grid_x, .grid_y = groups / grid_x,
                         .a = new_array(bytes), .b = new_array(bytes), .c = new_array(bytes)}};
  strcpy(task->work, work);
  for (size_t i = 0; i < floats; i++) task->job.a[i] = i % 1009;
  contestant_prepare(&task->job);
  return task;
}

static void check(const Task *task, size_t from, size_t to) {
  const Job *job = &task->job;
  int wrong = 0;
  for (size_t i = from; i < to; i++) wrong |= job->c[i] != job->a[i] + task->factor * job->b[i];
  if (wrong) fail("wrong result");
}

static double launch(Task *task) {
  Job *job = &task->job;
  size_t floats = job->bytes / 4;
  int kernel = task->launches++ % job->kernel_count;
  if (!strcmp(task->work, "fresh")) {
    renew(&job->a, job->bytes);
    renew(&job->b, job->bytes);
    renew(&job->c, job->bytes);
  }
  job->a[0] = job->a[floats - 1] = task->launches % 4096;
  double start = now();
  contestant_launch(job, kernel);
  task->latest = now() - start;
  task->factor = job->is_chain ? CHAIN_LAUNCHES : kernel + 1;
  check(task, 0, 1);
  check(task, floats - 1, floats);
  return task->latest;
}

static void change_inputs(Task *task) {
  float value = ++task->turns % 7 + 1;
  for (size_t i = 0; i < task->job.bytes / 4; i++) task->job.b[i] = value;
}

static void take_turn(Task *task, double seconds) {
  static double times[1 << 16];
  size_t count = 0;
  change_inputs(task);
  while (task->launches < task->job.kernel_count) launch(task);
  for (double end = now() + seconds / 2; task->latest < SLOW_LAUNCH && now() < end;) launch(task);
  double end = now() + seconds;
  do times[count++] = launch(task);
  while (now() < end && count < sizeof times / sizeof *times);
  check(task, 0, task->job.bytes / 4);
  for (size_t i = 0; i < count; i++) printf("%.9f ", times[i]);
  puts("");
}

static void drop_tasks(void) {
  while (task_count) {
    Job *job = &tasks[--task_count].job;
    contestant_drop(job);
    free(job->a);
    free(job->b);
    free(job->c);
  }
}

int main(int count, char **words) {
  if (count < 3) fail("usage: PROGRAM WAY KERNEL_FOLDER [first]");
  kernel_folder = words[2];
  double start = now();
  const char *device = contestant_open(words[1]);
  if (count > 3) {
    Task *task = task_for("repeat", 256);
    change_inputs(task);
    launch(task);
    check(task, 0, 256);
    printf("%.9f\n", now() - start);
    return 0;
  }
  puts(device);
  char line[128], work[16];
  while (!fflush(stdout) && fgets(line, sizeof line, stdin)) {
    size_t floats;
    double seconds;
    if (sscanf(line, "turn %15s %zu %lf", work, &floats, &seconds) == 3) {
      take_turn(task_for(work, floats), seconds);
    } else {
      drop_tasks();
      puts("");
    }
  }
  drop_tasks();
}
