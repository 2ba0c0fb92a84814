/* The child of a fork has only the thread that forked, and every lock that another thread held stays
 * locked in it. So a fork first gives the calls under way some time to end, and then lets Python
 * take part in it. If either fails, the child leaves Python alone. */
#include "forks.h"

#include "interpreter.h"
#include <pthread.h>
#include <stdatomic.h>
#include <time.h>

/* The first calls load the drivers, under a lock that the Vulkan loader's destructor takes too, so a
 * child made meanwhile would hang in exit(). Later calls are long only if they wait for a kernel. */
enum { WAIT_FOR_LOADING_MS = 10000, WAIT_FOR_CALLS_MS = 100 };

static const char DURING_A_CALL[] =
    "this process was forked while a thread was in an mgpu function, so the child cannot use "
    "vkrun: fork before the first launch, or exec in the child";
static const char WITHOUT_PYTHON[] =
    "this process was forked without telling its Python, so the child cannot use vkrun: fork with "
    "os.fork, or call PyOS_AfterFork_Child in the child";

static const char *refusal;
static atomic_bool has_device;
static atomic_int threads_in_calls;
static _Thread_local int depth; /* An error handler may make calls of its own, or fork. */

/* While a thread forks, it holds the mutex, and new calls wait for that. */
static pthread_mutex_t fork_lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool is_forking;
static bool is_between_calls, holds_python;

const char *forks_enter(void) {
  if (refusal || depth++)
    return refusal;
  for (threads_in_calls++; is_forking; threads_in_calls++) {
    threads_in_calls--;
    pthread_mutex_lock(&fork_lock);
    pthread_mutex_unlock(&fork_lock);
  }
  return NULL;
}

void forks_leave(void) {
  if (!--depth)
    threads_in_calls--;
}

void forks_resume(void) {
  if (refusal == WITHOUT_PYTHON)
    refusal = NULL;
}

void forks_note_device(void) { has_device = true; }

/* Returns whether all calls have ended. None can, while this thread is in one or has the GIL. */
static bool wait_for_calls(void) {
  bool can_end = !depth && !interpreter_is_locked_by_caller();
  for (int waited = 0; threads_in_calls; waited++) {
    if (!can_end || waited >= (has_device ? WAIT_FOR_CALLS_MS : WAIT_FOR_LOADING_MS))
      return false;
    nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
  }
  return true;
}

static void before_fork(void) {
  pthread_mutex_lock(&fork_lock);
  is_forking = true;
  is_between_calls = !refusal && wait_for_calls();
  holds_python = is_between_calls && interpreter_before_fork();
}

static void end_fork(bool is_child) {
  if (holds_python)
    interpreter_after_fork(is_child);
  is_forking = false;
  pthread_mutex_unlock(&fork_lock);
}

static void in_parent(void) { end_fork(false); }

static void in_child(void) {
  threads_in_calls = depth > 0;
  if (!refusal && !is_between_calls)
    refusal = DURING_A_CALL;
  else if (!refusal && interpreter_is_running())
    refusal = WITHOUT_PYTHON;
  end_fork(true);
}

__attribute__((constructor)) static void watch_forks(void) {
  pthread_atfork(before_fork, in_parent, in_child);
}
