/* driver LIBRARY WORD...
   Calls the library's `entry` with the words. "@n" is the address of n bytes that come from the standard input and go
   to the standard output afterwards. They end at a guard page. Any other word is an integer. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int count, char **arguments) {
  void *library = dlopen("libm.so.6", RTLD_LAZY | RTLD_GLOBAL) ? dlopen(arguments[1], RTLD_NOW) : NULL;
  if (!library) return fputs(dlerror(), stderr), 1;
  void (*entry)(int64_t *) = dlsym(library, "entry");
  int64_t words[count];
  size_t sizes[count], page = sysconf(_SC_PAGESIZE);
  for (int at = 2; at < count; at++) {
    sizes[at] = 0;
    if (arguments[at][0] != '@') {
      words[at] = atoll(arguments[at]);
      continue;
    }
    sizes[at] = atoll(arguments[at] + 1);
    size_t room = (sizes[at] + page - 1) / page * page;
    char *start = mmap(NULL, room + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start + room, page, PROT_NONE)) return 1;
    words[at] = (int64_t)(start + room - sizes[at]);
    if (fread((void *)words[at], 1, sizes[at], stdin) != sizes[at]) return 1;
  }
  entry(words + 2);
  for (int at = 2; at < count; at++)
    if (sizes[at]) fwrite((void *)words[at], 1, sizes[at], stdout);
  return 0;
}
