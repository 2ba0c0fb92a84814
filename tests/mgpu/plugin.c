/* With PLUGIN, a library that loads a module in its constructor, and launches it there unless IDLE.
 * Without, a host that opens one. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef PLUGIN
#include <vkrun_mgpu.h>

static void *module;

__attribute__((destructor)) static void unload(void) { mgpuModuleUnload(module); }

__attribute__((constructor)) static void launch(void) {
  static uint32_t code[4096];
  module = mgpuModuleLoad(code, fread(code, 1, sizeof code, fopen(getenv("KERNEL"), "rb")));
#ifndef IDLE
  float x = 21, *pointer = &x;
  size_t bytes = sizeof x;
  void *params[] = {&pointer, &bytes, &pointer, &bytes, &pointer, &bytes};
  mgpuLaunchKernel(mgpuModuleGetFunction(module, "main"), 1, 1, 1, 64, 1, 1, 0, 0, params, 0, 6);
  mgpuStreamSynchronize(NULL);
  printf("%g\n", x);
#endif
}
#else
int main(int count, char **words) { return !dlopen(words[1], RTLD_NOW); }
#endif
