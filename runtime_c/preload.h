/* Loading the Vulkan drivers on another thread while Python starts. Private to the library. */
#ifndef VKRUN_PRELOAD_H
#define VKRUN_PRELOAD_H

/* Between the two, dlopen and dlsym may have to wait for that thread. */
void preload_begin(void);
void preload_end(void);

#endif
