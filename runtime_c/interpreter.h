/* What the shim needs of Python. Private to the library. */
#ifndef VKRUN_INTERPRETER_H
#define VKRUN_INTERPRETER_H

#include <stdbool.h>

/* Calls vkrun.mgpu.bridge.install(functions, table, fail, at_exit, embedded), in the process's
 * Python or in one started for it. `caller` is an address in the host's code.
 * Returns NULL, or why it could not. */
const char *interpreter_install(const char *functions, void *table, void *fail, void *at_exit,
                                const void *caller);

/* False before the first call, and once the host has shut its own Python down. */
bool interpreter_is_running(void);

/* Whether this thread holds the GIL. */
bool interpreter_is_locked_by_caller(void);

/* Lets a Python that this library started take part in a fork of the host's. If the first returns
 * true, the second must follow, in the parent and in the child. No call may be under way. */
bool interpreter_before_fork(void);
void interpreter_after_fork(bool is_child);

#endif
