/* What the runtime needs of the operating system. posix.c and windows.c each implement it. */
#ifndef FW_SYSTEM_H
#define FW_SYSTEM_H

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
typedef SRWLOCK fw_mutex;
typedef CONDITION_VARIABLE fw_condition;
typedef HANDLE fw_thread;
#define FW_MUTEX_INITIALISER SRWLOCK_INIT
#else
#include <pthread.h>
typedef pthread_mutex_t fw_mutex;
typedef pthread_cond_t fw_condition;
typedef pthread_t fw_thread;
#define FW_MUTEX_INITIALISER PTHREAD_MUTEX_INITIALIZER
#endif

#define FW_CACHE_LINE 64
#define FW_THREAD_STACK_BYTES (8 << 20)

void fw_mutex_init(fw_mutex *mutex);
void fw_lock(fw_mutex *mutex);
void fw_unlock(fw_mutex *mutex);
void fw_condition_init(fw_condition *condition);
void fw_wait(fw_condition *condition, fw_mutex *mutex);
void fw_signal(fw_condition *condition);

/* Starts a thread that runs fw_work(worker), and takes none of the program's signals. The caller counts as number 0. */
bool fw_start_thread(fw_thread *thread, void *worker, unsigned number);
void fw_work(void *worker);
void fw_join_thread(fw_thread thread);
void fw_yield(void);
int64_t fw_nanoseconds(void);

/* Bits that no other process and no other call gets. It is safe in a forked child. */
uint64_t fw_entropy(void);

/* Counts the cores among those that the process may run on. Two threads on one core multiply no faster than one. */
int fw_core_count(void);

/* Linux only, in cgroup.c: the least quota that binds the process, in whole CPUs, or LONG_MAX if there is none. `root`
 * is the folder that holds proc and sys, with no slash at its end. */
long fw_cpu_quota(const char *root);

/* Windows only, in processor_groups.c: deals threads out to the process's groups, one for each core. Before Windows 11,
 * all would stay in one. */
void fw_place_thread(fw_thread thread, unsigned number);

/* Registers handlers for a fork. The last runs in the child. Where there is no fork, none ever runs. */
void fw_at_fork(void (*before)(void), void (*after)(void), void (*in_child)(void));

/* A pointer for each thread, which is passed to free() when the thread ends. */
void *fw_thread_value(void);
bool fw_set_thread_value(void *value);

/* As vsnprintf. */
int fw_vformat(char *text, size_t capacity, const char *format, va_list values);

/* Memory that is aligned to a cache line, or NULL. */
void *fw_aligned_alloc(size_t nbytes);
void fw_aligned_free(void *memory);

/* Maps a file for reading. Returns NULL, or why it failed. An empty file maps to NULL. */
const char *fw_map_file(const char *path, const char **data, size_t *nbytes);
void fw_unmap_file(const char *data, size_t nbytes);

/* Takes the pages of a part of a mapped file out of the process's resident memory, until they are next read. */
void fw_release_pages(const char *data, size_t nbytes);

/* The path of a file in this library's folder. The caller frees it. */
char *fw_path_beside_library(const char *file_name);

#endif
