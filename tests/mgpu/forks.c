/* A host that forks again and again, and prints how each child ended. The first argument says what
 * happens meanwhile: another thread is "starting" vkrun or is "launching" or is "stuck" in a call, work
 * is "queued" with no call under way, or only a module is "loaded". The second is the number of
 * children. They take turns to exit, to exec and to launch, and all that exit run the destructor. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include <vkrun_mgpu.h>

static void *_Atomic module, *_Atomic memory;
static atomic_bool has_begun, done;

static void load(void) {
  static uint32_t code[4096];
  int size = fread(code, 1, sizeof code, fopen(getenv("KERNEL"), "rb"));
  module = mgpuModuleLoad(code, size);
}

static void double_in_place(void *pointer) {
  size_t bytes = sizeof(float);
  void *params[] = {&pointer, &bytes, &pointer, &bytes, &pointer, &bytes};
  mgpuLaunchKernel(mgpuModuleGetFunction(module, "main"), 1, 1, 1, 64, 1, 1, 0, 0, params, 0, 6);
}

static int launches_rightly(void) {
  float x = 21;
  if (!module)
    load();
  double_in_place(&x);
  return x == 42;
}

static void queue(void) {
  if (!memory)
    memory = mgpuMemAlloc(sizeof(float), NULL, 0);
  for (int i = 0; i < 20; i++)
    double_in_place(memory);
}

static void stall(int status, const char *message, void *unused) {
  vkrunSetErrorHandler(NULL, NULL);
  for (has_begun = 1; !done;)
    usleep(1000);
}

static void *stick(void *unused) {
  launches_rightly();
  vkrunSetErrorHandler(stall, NULL);
  return mgpuModuleGetFunction(module, "none");
}

static void *work(void *unused) {
  while (!done) {
    if (!launches_rightly())
      abort();
    queue();
    has_begun = 1;
  }
  return unused;
}

__attribute__((destructor)) static void release(void) {
  if (memory)
    mgpuMemFree(memory, NULL);
  if (module)
    mgpuModuleUnload(module);
}

int main(int count, char **words) {
  const char *state = words[1], *deeds[] = {"exit", "exec", "launch"};
  int is_threaded = strcmp(state, "queued") && strcmp(state, "loaded");
  pthread_t worker;
  if (is_threaded)
    pthread_create(&worker, NULL, strcmp(state, "stuck") ? work : stick, NULL);
  else
    load();
  while (is_threaded && strcmp(state, "starting") && !has_begun)
    usleep(1000);
  for (int round = 0; round < atoi(words[2]); round++) {
    if (!strcmp(state, "queued"))
      queue();
    usleep(round % 7 * 500);
    fflush(stdout);
    if (!fork()) {
      alarm(20);
      if (round % 3 == 1)
        execlp("true", "true", NULL);
      exit(round % 3 == 2 && !launches_rightly());
    }
    int status;
    wait(&status);
    printf("%s %d\n", deeds[round % 3], WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status));
  }
  done = 1;
  if (is_threaded)
    pthread_join(worker, NULL);
  return !launches_rightly();
}
