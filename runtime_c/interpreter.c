/* Finds or starts Python. Nothing is linked to it, so that a host's own Python can serve. */
#include <Python.h>

#include "forks.h"
#include "interpreter.h"
#include "preload.h"
#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <unistd.h>

#define TEXT(x) #x
#define VERSION(major, minor) TEXT(major) "." TEXT(minor)
#define PYTHON "python" VERSION(PY_MAJOR_VERSION, PY_MINOR_VERSION)
#define LIBPYTHON "lib" PYTHON ".so.1.0"

/* All are looked up at once: while the drivers preload, dlsym would wait for them. */
// clang-format off
#define API(EACH)                                                                                  \
  EACH(Py_IsInitialized) EACH(PyPreConfig_InitIsolatedConfig) EACH(Py_PreInitialize)               \
  EACH(PyConfig_InitIsolatedConfig) EACH(PyConfig_SetBytesString) EACH(PyConfig_Clear)             \
  EACH(Py_InitializeFromConfig) EACH(PyStatus_Exception) EACH(PyGC_Disable) EACH(PyGC_Enable)      \
  EACH(PyEval_SaveThread) EACH(PyGILState_Ensure) EACH(PyGILState_Release) EACH(Py_DecRef)         \
  EACH(PyImport_ImportModule) EACH(PySys_GetObject) EACH(PyList_Append) EACH(PyObject_CallMethod)  \
  EACH(PyUnicode_DecodeFSDefault) EACH(PyUnicode_AsUTF8) EACH(PyObject_Str) EACH(PyErr_Fetch)      \
  EACH(PyErr_Clear) EACH(PyGILState_Check) EACH(PyOS_BeforeFork) EACH(PyOS_AfterFork_Parent)       \
  EACH(PyOS_AfterFork_Child)
// clang-format on
#define POINTER(name) __typeof__(&name) name;
#define LOOK_UP(name) py.name = dlsym(library, #name);
#define BRIDGE "vkrun.mgpu.bridge"

static struct {
  API(POINTER)
} py;
static _Atomic bool usable;
static bool embedded;
static char packages[PATH_MAX]; /* The folder that holds the vkrun package. */
static char problem[2 * PATH_MAX];

static bool format(char path[PATH_MAX], const char *pattern, ...) {
  va_list arguments;
  va_start(arguments, pattern);
  int length = vsnprintf(path, PATH_MAX, pattern, arguments);
  va_end(arguments);
  return length < PATH_MAX;
}

static bool go_up(char *path, int levels) {
  for (char *slash; levels && (slash = strrchr(path, '/')); levels--)
    *slash = 0;
  return !levels;
}

/* At load time, before the host can change its folder: the path may be relative. */
__attribute__((constructor)) static void locate_package(void) {
  Dl_info library;
  if (!dladdr((void *)locate_package, &library) || !realpath(library.dli_fname, packages) ||
      !go_up(packages, 3))
    packages[0] = 0;
}

static bool is_python_in(const char *folder, const char *bin, char executable[PATH_MAX]) {
  return format(executable, "%s%s/" PYTHON, folder, bin) && !access(executable, X_OK);
}

static bool find_executable(char executable[PATH_MAX]) {
  const char *chosen = getenv("VKRUN_PYTHON");
#ifdef VKRUN_EDITABLE_PYTHON /* An editable install lies outside its environment. */
  chosen = chosen && *chosen ? chosen : VKRUN_EDITABLE_PYTHON;
#endif
  if (chosen && *chosen)
    return format(executable, "%s", chosen) && !access(executable, X_OK);
  char folder[PATH_MAX];
  for (strcpy(folder, packages); go_up(folder, 1) && *folder;)
    if (is_python_in(folder, "/bin", executable))
      return true;
  /* `pip install --user` puts the package under no interpreter. */
  format(folder, "%s", getenv("PATH") ? getenv("PATH") : "/usr/bin");
  for (char *rest = folder, *entry; (entry = strsep(&rest, ":"));)
    if (*entry == '/' && is_python_in(entry, "", executable))
      return true;
  return false;
}

static void *open_beside(const char *bin) {
  char path[PATH_MAX];
  void *library = NULL;
  for (int wide = 0; wide < 2 && !library; wide++)
    if (format(path, "%s/../lib%s/" LIBPYTHON, bin, wide ? "64" : ""))
      library = dlopen(path, RTLD_NOW | RTLD_GLOBAL);
  return library;
}

/* Global, because extension modules find Python's symbols in the process. */
static void *open_libpython(const char *executable) {
  char path[PATH_MAX], line[PATH_MAX];
  void *library = realpath(executable, path) && go_up(path, 1) ? open_beside(path) : NULL;
  strcpy(line, executable);
  FILE *environment = go_up(line, 2) && format(path, "%s/pyvenv.cfg", line) ? fopen(path, "r") : NULL;
  while (!library && environment && fgets(line, sizeof line, environment))
    if (!strncmp(line, "home = ", 7))
      library = open_beside(strsep(&(char *){line + 7}, "\r\n"));
  if (environment)
    fclose(environment);
  return library ? library : dlopen(LIBPYTHON, RTLD_NOW | RTLD_GLOBAL);
}

/* The isolated configuration leaves the locale, the signals and C's streams as they are. */
static bool initialize(const char *executable) {
  PyPreConfig early;
  py.PyPreConfig_InitIsolatedConfig(&early);
  early.utf8_mode = 1;
  PyStatus status = py.Py_PreInitialize(&early);
  PyConfig config;
  py.PyConfig_InitIsolatedConfig(&config);
  config.isolated = 0;
  config.user_site_directory = 1;
  if (!py.PyStatus_Exception(status))
    status = py.PyConfig_SetBytesString(&config, &config.program_name, executable);
  if (!py.PyStatus_Exception(status))
    status = py.Py_InitializeFromConfig(&config);
  py.PyConfig_Clear(&config);
  if (py.PyStatus_Exception(status)) {
    snprintf(problem, sizeof problem, "%s does not start: %s", executable, status.err_msg);
    return false;
  }
  /* The first import of this module takes SIGINT, whatever the configuration says. */
  struct sigaction interrupt;
  sigaction(SIGINT, NULL, &interrupt);
  py.Py_DecRef(py.PyImport_ImportModule("_signal"));
  sigaction(SIGINT, &interrupt, NULL);
  PyObject *folder = py.PyUnicode_DecodeFSDefault(packages);
  py.PyList_Append(py.PySys_GetObject("path"), folder);
  py.Py_DecRef(folder);
  py.PyGC_Disable(); /* Imports make no garbage to look for. */
  py.Py_DecRef(py.PyImport_ImportModule(BRIDGE));
  py.PyErr_Clear(); /* interpreter_install meets it again. */
  py.PyGC_Enable();
  py.PyEval_SaveThread();
  return true;
}

static void look_up_python(void *library) { API(LOOK_UP) }

/* A driver that was loaded before exit() is gone by the time a linked host's destructors run, and
 * their launch may be its first. Code from a JIT, such as mlir-runner's, has ended by then. */
static const void *_Atomic first_caller;
static bool is_called_by_jit(void) { return !dladdr(first_caller, &(Dl_info){0}); }

static void start(void) {
  char executable[PATH_MAX] = "";
  void *library;
  look_up_python(RTLD_DEFAULT);
  if (py.Py_IsInitialized && py.Py_IsInitialized()) {
    usable = true;
  } else if (!find_executable(executable)) {
    snprintf(problem, sizeof problem,
             "no " PYTHON " was found for %s/vkrun: set VKRUN_PYTHON to its interpreter", packages);
  } else if (!(library = open_libpython(executable))) {
    snprintf(problem, sizeof problem,
             "%s has no " LIBPYTHON ": install it (Debian: lib" PYTHON ")", executable);
  } else {
    look_up_python(library);
    if (is_called_by_jit())
      preload_begin();
    usable = embedded = initialize(executable);
    preload_end();
  }
}

const char *interpreter_install(const char *functions, void *table, void *fail, void *at_exit,
                                const void *caller) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  first_caller = caller;
  pthread_once(&once, start);
  if (!usable)
    return problem;
  PyGILState_STATE lock = py.PyGILState_Ensure();
  PyObject *bridge = py.PyImport_ImportModule(BRIDGE);
  typedef unsigned long long Address;
  PyObject *result =
      bridge ? py.PyObject_CallMethod(bridge, "install", "sKKKi", functions, (Address)table,
                                      (Address)fail, (Address)at_exit, (int)embedded)
             : NULL;
  if (result) {
    py.Py_DecRef(result);
    result = py.PyObject_CallMethod(bridge, "inform_forks", "KK", (Address)forks_resume,
                                    (Address)forks_note_device);
  }
  if (!result) {
    PyObject *kind, *error, *trace;
    py.PyErr_Fetch(&kind, &error, &trace);
    PyObject *text = py.PyObject_Str(error);
    const char *cause = text ? py.PyUnicode_AsUTF8(text) : NULL;
    snprintf(problem, sizeof problem, "Python cannot import vkrun: %s", cause ? cause : "?");
    py.PyErr_Clear();
  }
  py.Py_DecRef(result);
  py.Py_DecRef(bridge);
  py.PyGILState_Release(lock);
  return result ? NULL : problem;
}

bool interpreter_is_running(void) { return usable && py.Py_IsInitialized(); }

bool interpreter_is_locked_by_caller(void) {
  return interpreter_is_running() && py.PyGILState_Check();
}

static PyGILState_STATE before_fork;

/* Between calls, only the thread that submits queued work runs in a Python of our own, so the wait
 * for the GIL is short. A thread that has the GIL already is in os.fork, which does all this. */
bool interpreter_before_fork(void) {
  if (!embedded || !interpreter_is_running() || py.PyGILState_Check())
    return false;
  before_fork = py.PyGILState_Ensure();
  py.PyOS_BeforeFork();
  return true;
}

void interpreter_after_fork(bool is_child) {
  if (is_child) {
    py.PyOS_AfterFork_Child();
    py.PyEval_SaveThread(); /* This is the last thread state, and Python 3.11 aborts without one. */
  } else {
    py.PyOS_AfterFork_Parent();
    py.PyGILState_Release(before_fork);
  }
}
