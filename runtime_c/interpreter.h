/* What the shim needs of Python. Private to the library. */
#ifndef VKRUN_INTERPRETER_H
#define VKRUN_INTERPRETER_H

#include <stdbool.h>

/* Calls vkrun.mgpu.bridge.install(functions, table, fail, at_exit, embedded), in the process's
 * Python or in one started for it. `caller` is an address in the host's code.
 * Returns NULL, or why it could not. */
const char *interpreter_install(const char *functions, void *table, void *fail, void *at_exit,
                                const void *caller);

/* False once the host has shut its own Python down. */
bool interpreter_is_running(void);

#endif
