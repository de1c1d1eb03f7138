/* As much of Windows as processor_groups.c uses, over a machine that a test describes. A core has two CPUs. */
#include <stdint.h>

typedef uint16_t USHORT;
typedef uint32_t DWORD;
typedef uint64_t DWORD_PTR, KAFFINITY;
typedef void *HANDLE, *SRWLOCK, *CONDITION_VARIABLE;
typedef struct {
  KAFFINITY Mask;
  USHORT Group, Reserved[3];
} GROUP_AFFINITY;
typedef struct {
  DWORD Relationship, Size;
  struct {
    GROUP_AFFINITY GroupMask[1];
  } Processor;
} SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX;
enum { RelationProcessorCore };

int64_t group_count, cores_per_group, process_groups /* a bit for each */, process_mask, caller_group;

#define GetCurrentProcess() NULL
#define GetCurrentThread() NULL

static int GetProcessGroupAffinity(HANDLE process, USHORT *count, USHORT *numbers) {
  if (!process_groups) return 0;
  *count = 0;
  for (int group = 0; group < group_count; group++)
    if (process_groups >> group & 1) numbers[(*count)++] = group;
  return 1;
}

static int GetProcessAffinityMask(HANDLE process, DWORD_PTR *own, DWORD_PTR *all) {
  *own = *all = process_mask;
  return 1;
}

static int GetLogicalProcessorInformationEx(int kind, SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX *records, DWORD *nbytes) {
  DWORD room = *nbytes;
  *nbytes = group_count * cores_per_group * sizeof *records;
  if (room < *nbytes) return 0;
  for (int at = 0; at < group_count * cores_per_group; at++) {
    records[at].Size = sizeof *records;
    records[at].Processor.GroupMask[0] = (GROUP_AFFINITY){3ull << 2 * (at % cores_per_group), at / cores_per_group};
  }
  return 1;
}

static int GetThreadGroupAffinity(HANDLE thread, GROUP_AFFINITY *place) {
  *place = (GROUP_AFFINITY){1, caller_group};
  return 1;
}

/* A thread's handle is the address of its affinity. */
static int SetThreadGroupAffinity(HANDLE thread, const GROUP_AFFINITY *place, GROUP_AFFINITY *before) {
  *(GROUP_AFFINITY *)thread = *place;
  return 1;
}
