/* A C host: c = a + b, with b kept on the device.
 *
 *   glslangValidator -V shaders/add.comp -o add.spv
 *   cc runtime_c/example.c $(vkrun config --cflags --ldflags) -o example && ./example add.spv
 */
#include <stdio.h>
#include <vkrun_mgpu.h>

enum { COUNT = 4, GROUP = 64 };

int main(int argc, char **argv) {
  static uint32_t code[4096];
  FILE *file = argc == 2 ? fopen(argv[1], "rb") : NULL;
  if (!file) {
    fprintf(stderr, "usage: example add.spv\n");
    return 2;
  }
  void *module = mgpuModuleLoad(code, fread(code, 1, sizeof code, file));
  fclose(file);
  void *add = mgpuModuleGetFunction(module, "main");
  void *stream = mgpuStreamCreate();

  float a[COUNT] = {1, 2, 3, 4}, tens[COUNT] = {10, 20, 30, 40}, c[COUNT] = {0};
  size_t bytes = sizeof a;
  void *b = mgpuMemAlloc(bytes, stream, 0);
  mgpuMemcpy(b, tens, bytes, stream);

  void *a_pointer = a, *c_pointer = c;
  void *params[] = {&a_pointer, &bytes, &b, &bytes, &c_pointer, &bytes};
  mgpuLaunchKernel(add, 1, 1, 1, GROUP, 1, 1, 0, stream, params, NULL, 6);
  mgpuStreamSynchronize(stream);
  printf("%g %g %g %g\n", c[0], c[1], c[2], c[3]);

  mgpuMemFree(b, stream);
  mgpuStreamDestroy(stream);
  mgpuModuleUnload(module);
  return 0;
}
