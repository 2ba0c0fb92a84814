/* A driver that links LLVM takes as long to load as Python does to start. This only saves time: if
 * anything fails, Python meets the same failure later, and explains it. */
#include "preload.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

static pthread_t thread;
static bool started;
/* Set by the thread if it goes on to the drivers, or by preload_end to forbid that. */
static atomic_flag decided = ATOMIC_FLAG_INIT;

static void *load_drivers(void *unused) {
  /* If the host calls from a constructor that dlopen runs, this waits until after preload_end. It
   * must not wait inside the Vulkan loader, whose lock the host's launches would then wait for. */
  void *loader = dlopen("libvulkan.so.1", RTLD_NOW);
  int (*list_extensions)(const char *, uint32_t *, void *) =
      loader ? dlsym(loader, "vkEnumerateInstanceExtensionProperties") : NULL;
  uint32_t count;
  if (list_extensions && !atomic_flag_test_and_set(&decided))
    list_extensions(NULL, &count, NULL); /* The loader keeps the drivers that it asks. */
  return unused;
}

void preload_begin(void) {
  sigset_t all, before; /* The host's signals are not for this thread. */
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  started = !pthread_create(&thread, NULL, load_drivers, NULL);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void preload_end(void) {
  if (started && atomic_flag_test_and_set(&decided))
    pthread_join(thread, NULL);
  else if (started)
    pthread_detach(thread);
}
