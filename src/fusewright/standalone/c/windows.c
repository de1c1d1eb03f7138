/* system.h for Windows. Paths are in UTF-8. */
#define _CRT_RAND_S
#include "system.h"

#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LONGEST_PATH 32768

void fw_mutex_init(fw_mutex *mutex) { InitializeSRWLock(mutex); }
void fw_lock(fw_mutex *mutex) { AcquireSRWLockExclusive(mutex); }
void fw_unlock(fw_mutex *mutex) { ReleaseSRWLockExclusive(mutex); }
void fw_condition_init(fw_condition *condition) { InitializeConditionVariable(condition); }
void fw_wait(fw_condition *condition, fw_mutex *mutex) { SleepConditionVariableSRW(condition, mutex, INFINITE, 0); }
void fw_signal(fw_condition *condition) { WakeConditionVariable(condition); }
void fw_yield(void) { SwitchToThread(); }
void *fw_aligned_alloc(size_t nbytes) { return _aligned_malloc(nbytes ? nbytes : 1, FW_CACHE_LINE); }
void fw_aligned_free(void *memory) { _aligned_free(memory); }

int fw_vformat(char *text, size_t capacity, const char *format, va_list values) {
  return __stdio_common_vsprintf(_CRT_INTERNAL_PRINTF_STANDARD_SNPRINTF_BEHAVIOR, text, capacity, format, NULL, values);
}

static DWORD WINAPI thread_main(void *worker) {
  fw_work(worker);
  return 0;
}

bool fw_start_thread(fw_thread *thread, void *worker, unsigned number) {
  *thread = CreateThread(NULL, FW_THREAD_STACK_BYTES, thread_main, worker, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
  if (*thread) fw_place_thread(*thread, number);
  return *thread != NULL;
}

void fw_join_thread(fw_thread thread) {
  WaitForSingleObject(thread, INFINITE);
  CloseHandle(thread);
}

int64_t fw_nanoseconds(void) {
  LARGE_INTEGER ticks, rate;
  QueryPerformanceCounter(&ticks);
  QueryPerformanceFrequency(&rate);
  return (int64_t)((double)ticks.QuadPart * 1e9 / (double)rate.QuadPart);
}

uint64_t fw_entropy(void) {
  unsigned low, high;
  if (rand_s(&low) == 0 && rand_s(&high) == 0) return (uint64_t)high << 32 | low;
  return (uint64_t)fw_nanoseconds() ^ (uint64_t)GetCurrentProcessId() << 40;
}

void fw_at_fork(void (*before)(void), void (*after)(void), void (*in_child)(void)) {
  (void)before, (void)after, (void)in_child;
}

static const char *last_problem(void) {
  switch (GetLastError()) {
  case ERROR_FILE_NOT_FOUND:
  case ERROR_PATH_NOT_FOUND: return "No such file or directory";
  case ERROR_ACCESS_DENIED: return "Permission denied";
  case ERROR_SHARING_VIOLATION: return "another program is writing to it";
  default: return "the system cannot map it";
  }
}

static const char *map_open_file(HANDLE file, const char **data, size_t *nbytes) {
  LARGE_INTEGER size;
  if (!GetFileSizeEx(file, &size)) return last_problem();
  *data = NULL;
  *nbytes = (size_t)size.QuadPart;
  if (!*nbytes) return NULL;
  HANDLE mapping = CreateFileMappingW(file, NULL, PAGE_READONLY, 0, 0, NULL);
  if (!mapping) return last_problem();
  *data = MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, 0);
  const char *problem = *data ? NULL : last_problem();
  CloseHandle(mapping);
  return problem;
}

const char *fw_map_file(const char *path, const char **data, size_t *nbytes) {
  WCHAR wide[LONGEST_PATH];
  if (!MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, wide, LONGEST_PATH)) return "the path is not UTF-8";
  HANDLE file = CreateFileW(wide, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, NULL, OPEN_EXISTING, 0, NULL);
  if (file == INVALID_HANDLE_VALUE) return last_problem();
  const char *problem = map_open_file(file, data, nbytes);
  CloseHandle(file);
  return problem;
}

void fw_unmap_file(const char *data, size_t nbytes) {
  (void)nbytes;
  if (data) UnmapViewOfFile(data);
}

/* Unlocking pages that are not locked takes them out of the working set. */
void fw_release_pages(const char *data, size_t nbytes) { VirtualUnlock((void *)data, nbytes); }

static DWORD key = FLS_OUT_OF_INDEXES;

static void WINAPI free_thread_value(void *value) { free(value); }

/* The library's entry point, in place of MinGW's: linker.py says why. */
BOOL WINAPI fw_on_event(HINSTANCE library, DWORD event, void *reserved) {
  (void)library, (void)reserved;
  if (event == DLL_PROCESS_ATTACH) key = FlsAlloc(free_thread_value);
  if (event == DLL_PROCESS_DETACH) FlsFree(key);
  return TRUE;
}

void *fw_thread_value(void) { return FlsGetValue(key); }
bool fw_set_thread_value(void *value) { return FlsSetValue(key, value); }

char *fw_path_beside_library(const char *file_name) {
  HMODULE library = NULL;
  WCHAR wide[LONGEST_PATH];
  DWORD how = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT;
  GetModuleHandleExW(how, (LPCWSTR)&key, &library);
  int length = (int)GetModuleFileNameW(library, wide, LONGEST_PATH);
  while (length && wide[length - 1] != L'\\') length--;
  int nbytes = WideCharToMultiByte(CP_UTF8, 0, wide, length, NULL, 0, NULL, NULL);
  char *path = malloc((size_t)nbytes + strlen(file_name) + 1);
  if (!path) return NULL;
  WideCharToMultiByte(CP_UTF8, 0, wide, length, path, nbytes, NULL, NULL);
  strcpy(path + nbytes, file_name);
  return path;
}
