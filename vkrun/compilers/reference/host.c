// What a reference program is linked with: main(), the invocations of a workgroup as coroutines,
// and the few functions that LLVM's code calls and the C library lacks.
#define _GNU_SOURCE
#include <math.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <ucontext.h>
#include <unistd.h>

enum { MAX_INVOCATIONS = 4096, STACK_BYTES = 8 << 20 };

// The numbers that vkrun_id gives. `collectives.py` has the same order.
static struct { int64_t thread[3], block[3], block_size[3], grid[3], flat, subgroup_size; } ids;

typedef enum { READY, AT_SUBGROUP, AT_WORKGROUP, DONE } State;

static struct Invocation {
  ucontext_t context;
  char *stack;
  State state;
  int64_t site, offered;           // Where it waits, and the bits that it brings there.
  int64_t to_subgroup, to_workgroup; // What it gave to the last collective of each kind.
  bool took_part;                  // Whether it was at its subgroup's last collective.
} invocations[MAX_INVOCATIONS];

static ucontext_t scheduler;
static void (*kernel)(void);

static void fail(const char *message) {
  puts(message);
  abort();
}

int64_t vkrun_id(int64_t which) { return ((int64_t *)&ids)[which]; }

static void become(int64_t flat) {
  ids.flat = flat;
  for (int axis = 0; axis < 3; flat /= ids.block_size[axis++])
    ids.thread[axis] = flat % ids.block_size[axis];
}

static void wait_at(State state, int64_t site, int64_t bits) {
  struct Invocation *self = &invocations[ids.flat];
  self->state = state, self->site = site, self->offered = bits;
  swapcontext(&self->context, &scheduler);
}

void vkrun_barrier_subgroup(int64_t site, int64_t bits) { wait_at(AT_SUBGROUP, site, bits); }
void vkrun_barrier_workgroup(int64_t site, int64_t bits) { wait_at(AT_WORKGROUP, site, bits); }
int64_t vkrun_from_invocation(int64_t flat) { return invocations[flat].to_workgroup; }

static int64_t workgroup_size(void) {
  return ids.block_size[0] * ids.block_size[1] * ids.block_size[2];
}

static struct Invocation *lane_of(int64_t lane) {
  int64_t flat = ids.flat - ids.flat % ids.subgroup_size + lane;
  bool exists = 0 <= lane && lane < ids.subgroup_size && flat < workgroup_size();
  return exists && invocations[flat].took_part ? &invocations[flat] : NULL;
}

int64_t vkrun_is_active(int64_t lane) { return lane_of(lane) != NULL; }

// A lane that is not active gives an undefined value, for which the caller's own will do.
int64_t vkrun_from_lane(int64_t lane) {
  return (lane_of(lane) ? lane_of(lane) : &invocations[ids.flat])->to_subgroup;
}

static void invoke(void) {
  kernel();
  invocations[ids.flat].state = DONE;
}

// Sites are numbered in program order, and each loop that has one ends with one. So the lanes at
// the lowest site are those that the others wait for, and they go on first.
static void run_subgroup(int64_t first, int64_t end) {
  for (int64_t site = 0; site != INT64_MAX;) {
    site = INT64_MAX;
    for (int64_t flat = first; flat < end; flat++) {
      struct Invocation *each = &invocations[flat];
      if (each->state == READY) become(flat), swapcontext(&scheduler, &each->context);
      if (each->state == AT_SUBGROUP && each->site < site) site = each->site;
    }
    for (struct Invocation *each = invocations + first; each < invocations + end; each++) {
      each->took_part = each->state == AT_SUBGROUP && each->site == site;
      if (each->took_part) each->state = READY, each->to_subgroup = each->offered;
    }
  }
}

static void start(struct Invocation *each) {
  if (!each->stack) {
    each->stack = mmap(NULL, STACK_BYTES, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (each->stack == MAP_FAILED) fail("there is no memory for the stacks of a workgroup");
    mprotect(each->stack, getpagesize(), PROT_NONE);
  }
  getcontext(&each->context);
  each->context.uc_stack = (stack_t){.ss_sp = each->stack, .ss_size = STACK_BYTES};
  each->context.uc_link = &scheduler;
  makecontext(&each->context, invoke, 0);
  each->state = READY;
}

static void run_workgroup(int64_t count) {
  if (count > MAX_INVOCATIONS) fail("a workgroup has more than 4,096 invocations");
  for (int64_t flat = 0; flat < count; flat++) start(&invocations[flat]);
  for (State state = READY; state != DONE;) {
    for (int64_t first = 0, size = ids.subgroup_size; first < count; first += size)
      run_subgroup(first, first + size < count ? first + size : count);
    state = invocations[0].state;
    for (struct Invocation *each = invocations; each < invocations + count; each++) {
      if (each->state != state || (state != DONE && each->site != invocations[0].site))
        fail("only a part of a workgroup reaches a barrier or a gpu.all_reduce");
      each->state = READY, each->to_workgroup = each->offered;
    }
  }
}

// Workgroups run one after another. Invocations without collectives need no coroutines.
void vkrun_launch(void (*body)(void), int64_t has_collectives, int64_t x, int64_t y, int64_t z,
                  int64_t size_x, int64_t size_y, int64_t size_z) {
  if (x < 0 || y < 0 || z < 0 || size_x < 1 || size_y < 1 || size_z < 1)
    fail("a launch has a negative grid, or an empty workgroup");
  kernel = body;
  memcpy(ids.grid, (int64_t[]){x, y, z}, sizeof ids.grid);
  memcpy(ids.block_size, (int64_t[]){size_x, size_y, size_z}, sizeof ids.block_size);
  for (int64_t block = 0; block < x * y * z; block++) {
    memcpy(ids.block, (int64_t[]){block % x, block / x % y, block / x / y}, sizeof ids.block);
    if (has_collectives) run_workgroup(workgroup_size());
    else for (int64_t flat = 0; flat < workgroup_size(); flat++) become(flat), kernel();
  }
}

// LLVM expects a bf16 in the low half of a float's register.
float __truncdfbf2(double value) {
  int exponent = value == 0 || !isfinite(value) || ilogb(value) < -126 ? -126 : ilogb(value);
  float rounded = ldexp(nearbyint(ldexp(value, 7 - exponent)), exponent - 7);
  uint32_t bits;
  memcpy(&bits, &rounded, sizeof bits);
  bits = isnan(value) ? 0x7FC0 : bits >> 16;
  memcpy(&rounded, &bits, sizeof bits);
  return rounded;
}

float __truncsfbf2(float value) { return __truncdfbf2(value); }

typedef struct { char *allocated, *data; int64_t offset, sizes_and_strides[]; } Memref;
typedef struct { int64_t rank; Memref *memref; } UnrankedMemref;

void memrefCopy(int64_t item, UnrankedMemref *source, UnrankedMemref *target) {
  int64_t rank = source->rank, count = 1;
  const Memref *from = source->memref, *to = target->memref;
  for (int64_t axis = 0; axis < rank; axis++) count *= from->sizes_and_strides[axis];
  for (int64_t number = 0; number < count; number++) {
    int64_t rest = number, read = from->offset, write = to->offset;
    for (int64_t axis = rank; axis--; rest /= from->sizes_and_strides[axis]) {
      read += rest % from->sizes_and_strides[axis] * from->sizes_and_strides[rank + axis];
      write += rest % from->sizes_and_strides[axis] * to->sizes_and_strides[rank + axis];
    }
    memmove(to->data + write * item, from->data + read * item, item);
  }
}

#ifdef WITH_MAIN
void vkrun_entry(char *allocated, char *data, int64_t offset, int64_t size, int64_t stride);

// usage: PROGRAM SUBGROUP_SIZE [OFFSET...] < ARENA
// The arena is a file with every argument in it. The page at each offset is made unreadable.
int main(int count, char **words) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  prctl(PR_SET_DUMPABLE, 0); // A failed check aborts, which should leave no core file.
  setvbuf(stdout, NULL, _IONBF, 0);
  int64_t size = lseek(STDIN_FILENO, 0, SEEK_END);
  char *arena = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, STDIN_FILENO, 0);
  if (arena == MAP_FAILED) fail("there is no memory for the arguments");
  ids.subgroup_size = atoll(words[1]);
  for (int n = 2; n < count; n++) mprotect(arena + atoll(words[n]), getpagesize(), PROT_NONE);
  vkrun_entry(arena, arena, 0, size, 1);
  return 0;
}
#endif
