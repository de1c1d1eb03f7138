/* The cores that a process may use on Windows, which divides a machine's CPUs into groups of at most 64. */
#include <stdlib.h>

#include "system.h"

#define MOST_GROUPS 64

typedef struct {
  int cores;
  KAFFINITY cpus; /* of those cores */
} group;

/* For each group, the CPUs that the process may have. Only a process within one group has a mask of its own. */
static void find_allowed(KAFFINITY allowed[MOST_GROUPS]) {
  USHORT count = MOST_GROUPS;
  _Alignas(DWORD) USHORT numbers[MOST_GROUPS] = {0};
  DWORD_PTR own, all;
  if (!GetProcessGroupAffinity(GetCurrentProcess(), &count, numbers)) count = 1; /* Wine, which has group 0 */
  bool has_mask = count == 1 && GetProcessAffinityMask(GetCurrentProcess(), &own, &all) && own;
  for (int at = 0; at < count; at++)
    if (numbers[at] < MOST_GROUPS) allowed[numbers[at]] = has_mask ? own : ~(KAFFINITY)0;
}

/* Fills in the groups, which start as zeros, and returns the number of cores in all. */
static int survey(group groups[MOST_GROUPS]) {
  KAFFINITY allowed[MOST_GROUPS] = {0};
  find_allowed(allowed);
  DWORD nbytes = 0;
  GetLogicalProcessorInformationEx(RelationProcessorCore, NULL, &nbytes);
  char *records = malloc(nbytes);
  if (!records || !GetLogicalProcessorInformationEx(RelationProcessorCore, (void *)records, &nbytes)) nbytes = 0;
  int total = 0;
  for (DWORD offset = 0; offset < nbytes;) {
    const SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX *record = (const void *)(records + offset);
    const GROUP_AFFINITY *core = record->Processor.GroupMask;
    offset += record->Size;
    if (core->Group >= MOST_GROUPS || !(core->Mask & allowed[core->Group])) continue;
    groups[core->Group].cores++;
    groups[core->Group].cpus |= core->Mask;
    total++;
  }
  free(records);
  return total;
}

int fw_core_count(void) {
  group groups[MOST_GROUPS] = {0};
  return survey(groups);
}

void fw_place_thread(fw_thread thread, unsigned number) {
  group groups[MOST_GROUPS] = {0};
  int total = survey(groups);
  GROUP_AFFINITY place = {0};
  if (!total || !GetThreadGroupAffinity(GetCurrentThread(), &place) || place.Group >= MOST_GROUPS) return;
  if (groups[place.Group].cores == total) return;
  /* The caller's group fills first, so that a call with few threads stays near its memory. */
  for (int core = (int)(number % (unsigned)total); core >= groups[place.Group].cores;) {
    core -= groups[place.Group].cores;
    place.Group = (place.Group + 1) % MOST_GROUPS;
  }
  place.Mask = groups[place.Group].cpus;
  SetThreadGroupAffinity(thread, &place, NULL);
}
