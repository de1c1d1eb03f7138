/* system.h for Linux and macOS. */
#define _GNU_SOURCE
#include "system.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#ifdef __APPLE__
#include <dlfcn.h>
#include <sys/sysctl.h>
#else
#include <link.h>
#endif

#define HUGE_PAGE (2 << 20)

void fw_mutex_init(fw_mutex *mutex) { pthread_mutex_init(mutex, NULL); }
void fw_lock(fw_mutex *mutex) { pthread_mutex_lock(mutex); }
void fw_unlock(fw_mutex *mutex) { pthread_mutex_unlock(mutex); }
void fw_condition_init(fw_condition *condition) { pthread_cond_init(condition, NULL); }
void fw_wait(fw_condition *condition, fw_mutex *mutex) { pthread_cond_wait(condition, mutex); }
void fw_signal(fw_condition *condition) { pthread_cond_signal(condition); }
void fw_join_thread(fw_thread thread) { pthread_join(thread, NULL); }
void fw_yield(void) { sched_yield(); }

int fw_vformat(char *text, size_t capacity, const char *format, va_list values) {
  return vsnprintf(text, capacity, format, values);
}

static void *thread_main(void *worker) {
  fw_work(worker);
  return NULL;
}

bool fw_start_thread(fw_thread *thread, void *worker, unsigned number) {
  (void)number;
  pthread_attr_t attributes;
  if (pthread_attr_init(&attributes)) return false;
  pthread_attr_setstacksize(&attributes, FW_THREAD_STACK_BYTES);
  sigset_t all, own;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &own);
  bool has_started = pthread_create(thread, &attributes, thread_main, worker) == 0;
  pthread_sigmask(SIG_SETMASK, &own, NULL);
  pthread_attr_destroy(&attributes);
  return has_started;
}

int64_t fw_nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

uint64_t fw_entropy(void) {
  uint64_t bits;
  if (getentropy(&bits, sizeof bits) == 0) return bits;
  /* A sandbox may forbid it. */
  return (uint64_t)fw_nanoseconds() ^ (uint64_t)getpid() << 40;
}

void fw_at_fork(void (*before)(void), void (*after)(void), void (*in_child)(void)) {
#ifdef __APPLE__
  /* The handlers cannot be taken back, so the library must stay loaded. On Linux, the linker sees to that. */
  Dl_info own;
  if (dladdr((void *)fw_at_fork, &own)) dlopen(own.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
#endif
  pthread_atfork(before, after, in_child);
}

void *fw_aligned_alloc(size_t nbytes) {
  void *memory;
  bool is_large = nbytes >= HUGE_PAGE;
  if (posix_memalign(&memory, is_large ? HUGE_PAGE : FW_CACHE_LINE, nbytes ? nbytes : 1)) return NULL;
#ifdef MADV_HUGEPAGE
  if (is_large) madvise(memory, nbytes & ~(size_t)(HUGE_PAGE - 1), MADV_HUGEPAGE);
#endif
  return memory;
}

void fw_aligned_free(void *memory) { free(memory); }

static const char *map_open_file(int file, const char **data, size_t *nbytes) {
  struct stat facts;
  if (fstat(file, &facts)) return strerror(errno);
  if (!S_ISREG(facts.st_mode)) return "it is not a file";
  *nbytes = (size_t)facts.st_size;
  void *mapped = *nbytes ? mmap(NULL, *nbytes, PROT_READ, MAP_SHARED, file, 0) : NULL;
  if (mapped == MAP_FAILED) return strerror(errno);
  *data = mapped;
  return NULL;
}

const char *fw_map_file(const char *path, const char **data, size_t *nbytes) {
  int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a pipe would block */
  if (file < 0) return strerror(errno);
  const char *problem = map_open_file(file, data, nbytes);
  close(file);
  return problem;
}

void fw_unmap_file(const char *data, size_t nbytes) {
  if (data) munmap((void *)data, nbytes);
}

void fw_release_pages(const char *data, size_t nbytes) {
  size_t into_page = (uintptr_t)data % (size_t)sysconf(_SC_PAGESIZE);
  madvise((void *)(data - into_page), into_page + nbytes, MADV_DONTNEED);
}

#ifdef __APPLE__

int fw_core_count(void) {
  int count = 1;
  size_t size = sizeof count;
  if (sysctlbyname("hw.perflevel0.physicalcpu", &count, &size, NULL, 0))
    sysctlbyname("hw.physicalcpu", &count, &size, NULL, 0);
  return count;
}

static const char *path_as_loaded(void) {
  Dl_info found;
  return dladdr((void *)path_as_loaded, &found) ? found.dli_fname : "";
}

#else

/* The first of the CPUs that share its core. */
static long first_sibling(long cpu) {
  char path[96];
  snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%ld/topology/thread_siblings_list", cpu);
  FILE *file = fopen(path, "re");
  if (!file) return cpu;
  long sibling;
  bool is_known = fscanf(file, "%ld", &sibling) == 1;
  fclose(file);
  return is_known ? sibling : cpu;
}

static long allowed_cores(void) {
  cpu_set_t allowed, cores;
  if (sched_getaffinity(0, sizeof allowed, &allowed)) return sysconf(_SC_NPROCESSORS_ONLN);
  CPU_ZERO(&cores);
  for (long cpu = 0; cpu < CPU_SETSIZE; cpu++)
    if (CPU_ISSET(cpu, &allowed)) CPU_SET(first_sibling(cpu), &cores);
  return CPU_COUNT(&cores);
}

/* In a container, threads beyond its share of the CPUs would only wait for each other. */
int fw_core_count(void) {
  long cores = allowed_cores(), quota = fw_cpu_quota("");
  return (int)(quota < cores ? quota : cores);
}

static int note_if_own(struct dl_phdr_info *library, size_t size, void *path) {
  (void)size;
  for (int at = 0; at < library->dlpi_phnum; at++) {
    const ElfW(Phdr) *segment = &library->dlpi_phdr[at];
    if (segment->p_type == PT_LOAD && (uintptr_t)note_if_own - library->dlpi_addr - segment->p_vaddr < segment->p_memsz) {
      *(const char **)path = library->dlpi_name;
      return 1;
    }
  }
  return 0;
}

/* dladdr would need libdl, where glibc is older than 2.34. */
static const char *path_as_loaded(void) {
  const char *path = "";
  dl_iterate_phdr(note_if_own, &path);
  return path;
}

#endif

static pthread_key_t key;
static bool has_key;
static char *library_folder;

/* The path may be relative to a working directory that the program goes on to leave. */
__attribute__((constructor)) static void on_load(void) {
  has_key = pthread_key_create(&key, free) == 0;
  library_folder = NULL;
  char *path = strdup(path_as_loaded());
  char *slash = path ? strrchr(path, '/') : NULL;
  if (slash) slash[1] = 0;
  if (path) library_folder = realpath(slash ? path : ".", NULL);
  free(path);
}

__attribute__((destructor)) static void on_unload(void) {
  free(library_folder);
  library_folder = NULL;
  if (!has_key) return;
  has_key = false;
  free(pthread_getspecific(key));
  pthread_key_delete(key);
}

void *fw_thread_value(void) { return has_key ? pthread_getspecific(key) : NULL; }
bool fw_set_thread_value(void *value) { return has_key && pthread_setspecific(key, value) == 0; }

char *fw_path_beside_library(const char *file_name) {
  char *path;
  return asprintf(&path, "%s/%s", library_folder ? library_folder : ".", file_name) < 0 ? NULL : path;
}
