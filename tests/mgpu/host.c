/* A demanding host: threads, a constructor, a destructor, signals, a locale, a fork and a handler. */
#include <locale.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>
#include <vkrun_mgpu.h>

static void *module;

static float twice(float x) {
  float *pointer = &x;
  size_t bytes = sizeof x;
  void *params[] = {&pointer, &bytes, &pointer, &bytes, &pointer, &bytes};
  void *stream = mgpuStreamCreate();
  mgpuLaunchKernel(mgpuModuleGetFunction(module, "main"), 1, 1, 1, 64, 1, 1, 0, stream, params, 0, 6);
  mgpuStreamSynchronize(stream);
  mgpuStreamDestroy(stream);
  return x;
}

__attribute__((constructor)) static void before(void) {
  static uint32_t code[4096];
  module = mgpuModuleLoad(code, fread(code, 1, sizeof code, fopen(getenv("KERNEL"), "rb")));
}

__attribute__((destructor)) static void after(void) {
  printf("destructor %g\n", twice(4));
  mgpuModuleUnload(module);
}

static void *work(void *wrong) {
  for (int i = 0; i < 50; i++)
    *(int *)wrong += twice(i) != 2 * i;
  return NULL;
}

static void handle(int status, const char *message, void *label) {
  printf("%s %d %s\n", (char *)label, status, message);
}

static int is_default(int number) {
  struct sigaction action;
  sigaction(number, NULL, &action);
  return action.sa_handler == SIG_DFL;
}

int main(void) {
  if (getenv("IDLE")) /* The destructor makes the first launch. */
    return 0;
  pthread_t threads[8];
  int wrong[8] = {0}, total = 0;
  for (int i = 0; i < 8; i++)
    pthread_create(&threads[i], NULL, work, &wrong[i]);
  for (int i = 0; i < 8; i++) {
    pthread_join(threads[i], NULL);
    total += wrong[i];
  }
  printf("wrong %d\n", total);
  printf("signals %d %d, locale %s\n", is_default(SIGINT), is_default(SIGPIPE), setlocale(LC_ALL, 0));
  vkrunSetErrorHandler(handle, "handled");
  printf("null %d\n", !mgpuModuleGetFunction(module, "nope"));
  fflush(stdout);
  for (int forked = 0; forked < 2; forked++) { /* The child repeats a launch of its parent. */
    pid_t child = forked ? fork() : -1;
    if (child > 0)
      waitpid(child, NULL, 0);
    printf("%s %g\n", child ? "parent" : "child", twice(1));
    fflush(stdout);
    if (!child)
      _exit(0);
  }
}
