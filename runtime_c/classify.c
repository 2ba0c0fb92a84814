/* A C host that classifies two samples with a model file. It needs no MLIR.
 *
 *   vkrun compile shaders/classifier.mlir -o classifier.vkrun
 *   cc runtime_c/classify.c $(vkrun config --cflags --ldflags) -o classify
 *   ./classify classifier.vkrun
 */
#include <stdio.h>
#include <vkrun_mgpu.h>

enum { SAMPLES = 2, FEATURES = 4, CLASSES = 3 };

int main(int argc, char **argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: classify classifier.vkrun\n");
    return 2;
  }
  void *model = vkrunModelLoad(argv[1], NULL);

  float samples[SAMPLES][FEATURES] = {{1, 0, 0, 0}, {0, 0, 1, 0}}, shares[SAMPLES][CLASSES];
  vkrun_memref arguments[] = {{samples, sizeof samples}, {shares, sizeof shares}};
  vkrunModelCall(model, arguments, 2, NULL, NULL);
  mgpuStreamSynchronize(NULL);

  for (int sample = 0; sample < SAMPLES; sample++) {
    int best = 0;
    for (int other = 1; other < CLASSES; other++)
      if (shares[sample][other] > shares[sample][best])
        best = other;
    printf("sample %d: class %d (%.0f%%)\n", sample, best, 100 * shares[sample][best]);
  }
  vkrunModelUnload(model);
  return 0;
}
