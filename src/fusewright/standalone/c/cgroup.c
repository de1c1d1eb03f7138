/* How many CPUs' worth of time Linux's control groups give the process. A container's limit is set this way.
 *
 * /proc/self/cgroup names the process's group in each hierarchy, and /proc/self/mountinfo says where a hierarchy can be
 * seen, and from which group down. A quota on any group above the process's own binds it too.
 */
#define _GNU_SOURCE
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "system.h"

typedef struct {
  const char *root; /* in front of every path */
  bool is_v1;       /* version 1 has a hierarchy for each controller, and version 2 one for all */
  const char *group;
} hierarchy;

static long least_of(long first, long second) { return first < second ? first : second; }

static FILE *open_in(const char *folder, const char *name) {
  char path[PATH_MAX];
  return snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path ? fopen(path, "re") : NULL;
}

/* Reads the numbers that a file starts with. Any that it lacks stay as they are. */
static void read_two(const char *folder, const char *name, long *first, long *second) {
  FILE *file = open_in(folder, name);
  if (!file) return;
  if (fscanf(file, "%ld", first) == 1) (void)!fscanf(file, "%ld", second);
  fclose(file);
}

/* The quota of one group, rounded up. Version 1 writes -1 for no quota, and version 2 "max". */
static long quota_in(const char *folder, bool is_v1) {
  long quota = 0, period = 0, unused;
  if (is_v1) {
    read_two(folder, "cpu.cfs_quota_us", &quota, &unused);
    read_two(folder, "cpu.cfs_period_us", &period, &unused);
  } else {
    read_two(folder, "cpu.max", &quota, &period);
  }
  return quota > 0 && period > 0 ? (quota - 1) / period + 1 : LONG_MAX;
}

/* The least quota from the process's group up to `top`, which is the group that is mounted at `point`. */
static long quota_in_mount(const hierarchy *own, const char *top, const char *point) {
  size_t shared = strcmp(top, "/") ? strlen(top) : 0;
  if (strncmp(own->group, top, shared)) return LONG_MAX;
  const char *below = own->group + shared;
  bool is_outside = !strncmp(below, "/..", 3) && (below[3] == '/' || !below[3]);
  if (is_outside || (*below && *below != '/')) return LONG_MAX;
  char folder[PATH_MAX];
  if (snprintf(folder, sizeof folder, "%s%s%s/", own->root, point, below) >= (int)sizeof folder) return LONG_MAX;
  char *rest = folder + strlen(own->root) + strlen(point);
  long least = LONG_MAX;
  for (char *slash; (slash = strrchr(rest, '/'));) {
    *slash = 0;
    least = least_of(least, quota_in(folder, own->is_v1));
  }
  return least;
}

/* Whether a list such as "cpu,cpuacct" has the controller of CPU time, which "cpuset" is not. */
static bool lists_cpu(char *list) {
  while (list)
    if (!strcmp(strsep(&list, ",\n"), "cpu")) return true;
  return false;
}

/* Undoes a path's escapes in place. The kernel writes a space in a path as \040. */
static char *unescaped(char *path) {
  char *to = path;
  for (const char *from = path; *from; from++) {
    bool is_escape = *from == '\\' && strspn(from + 1, "01234567") >= 3;
    *to++ = is_escape ? (char)((from[1] - '0') * 64 + (from[2] - '0') * 8 + (from[3] - '0')) : *from;
    from += is_escape ? 3 : 0;
  }
  *to = 0;
  return path;
}

/* A line of mountinfo is "id parent device top point options [tags] - type source controllers". */
static long quota_in_line(const hierarchy *own, char *line) {
  char *after = strstr(line, " - ");
  if (!after) return LONG_MAX;
  *after = 0;
  after += strlen(" - ");
  const char *type = strsep(&after, " ");
  strsep(&after, " ");
  if (own->is_v1 ? strcmp(type, "cgroup") || !lists_cpu(after) : strcmp(type, "cgroup2")) return LONG_MAX;
  for (int field = 0; field < 3; field++) strsep(&line, " ");
  char *top = strsep(&line, " ");
  char *point = strsep(&line, " ");
  return point ? quota_in_mount(own, unescaped(top), unescaped(point)) : LONG_MAX;
}

static long quota_in_hierarchy(const char *root, bool is_v1, const char *group) {
  hierarchy own = {root, is_v1, group};
  /* A sandbox may show the groups in their usual place and hide the list of mounts. */
  long least = quota_in_mount(&own, "/", is_v1 ? "/sys/fs/cgroup/cpu" : "/sys/fs/cgroup");
  FILE *mounts = open_in(root, "proc/self/mountinfo");
  if (!mounts) return least;
  char *line = NULL;
  for (size_t room = 0; getline(&line, &room, mounts) > 0;) least = least_of(least, quota_in_line(&own, line));
  free(line);
  fclose(mounts);
  return least;
}

long fw_cpu_quota(const char *root) {
  FILE *groups = open_in(root, "proc/self/cgroup");
  if (!groups) return least_of(quota_in_hierarchy(root, true, "/"), quota_in_hierarchy(root, false, "/"));
  long least = LONG_MAX;
  char *line = NULL;
  /* A line is "id:controllers:group", with no controllers in version 2. */
  for (size_t room = 0; getline(&line, &room, groups) > 0;) {
    char *rest = line;
    strsep(&rest, ":");
    char *controllers = strsep(&rest, ":");
    const char *group = strsep(&rest, "\n");
    if (!group) continue;
    bool is_v1 = *controllers;
    if (!is_v1 || lists_cpu(controllers)) least = least_of(least, quota_in_hierarchy(root, is_v1, group));
  }
  free(line);
  fclose(groups);
  return least;
}
