/* Makes forks safe, and knows whether a child can still use Python. Private to the library. */
#ifndef VKRUN_FORKS_H
#define VKRUN_FORKS_H

/* These bracket each use of Python. forks_enter returns NULL, or why this process, the child of a
 * fork, cannot use it. Call forks_leave only after NULL. */
const char *forks_enter(void);
void forks_leave(void);

/* Python calls this in the child, once it has repaired its own state there. */
void forks_resume(void);

/* Python calls this when it has opened a device. From then on, a call may wait for a kernel. */
void forks_note_device(void);

#endif
