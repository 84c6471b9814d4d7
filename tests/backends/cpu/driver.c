/* Runs a kernel as a program of its own, so that it can be emulated or sanitized.
   Standard input holds each buffer's size and bytes, and standard output gets the bytes back. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernel_abi.h"

extern const tx_kernel_info tx_kernel;

static char *arena(int64_t size) {
  void *memory = NULL;
  if (posix_memalign(&memory, TX_ARENA_ALIGNMENT, size)) abort();
  return memset(memory, 0xff, size);
}

/* Backwards, so that a loop which is not really parallel gives a wrong answer. */
static int parallel(tx_call *call, tx_task *task, const void *closure, int64_t count, int64_t cost) {
  char *scratch = arena(tx_kernel.task_bytes);
  int failed = 0;
  while (count-- && !failed) failed = task(call, closure, count, scratch);
  free(scratch);
  return failed;
}

static int fail(tx_call *call, const char *report) { return fputs(report, stderr), 1; }
static void print(tx_call *call, const char *text, size_t size) { fprintf(stderr, "%.*s\n", (int)size, text); }

#ifdef GUARD_PAGES
/* Moves each buffer so that its start or its end touches a page that faults. Sanitizers do not see into `asm`. */
static void guard(void **moved, void **buffers, const int64_t *sizes, int count, int at_end) {
  int64_t page = sysconf(_SC_PAGESIZE);
  for (int n = 0; n < count; n++) {
    int first = 0;
    while (buffers[first] != buffers[n]) first++;
    int64_t room = (sizes[n] + page - 1) / page * page;
    char *start = (char *)mmap(NULL, room + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + page;
    if (mprotect(start, room, PROT_READ | PROT_WRITE)) abort();
    moved[n] = first < n ? moved[first] : memcpy(start + at_end * (room - sizes[n]), buffers[n], sizes[n]);
  }
}
#endif

int main(void) {
  static void *buffers[1024];
  static int64_t sizes[1024];
  int count = 0;
  for (int64_t size; fread(&size, sizeof size, 1, stdin); count++) {
    if (size < 0) { /* An alias of an earlier buffer. */
      buffers[count] = buffers[-size - 1], sizes[count] = sizes[-size - 1];
      continue;
    }
    buffers[count] = malloc(sizes[count] = size);
    if (size && !fread(buffers[count], size, 1, stdin)) abort();
  }
  char *scratch = arena(tx_kernel.main_bytes);
  tx_call call = {buffers, parallel, fail, print};
#ifdef GUARD_PAGES
  static void *moved[1024];
  call.buffers = moved;
  guard(moved, buffers, sizes, count, 0);
  tx_kernel.main(&call, scratch);
  guard(moved, buffers, sizes, count, 1);
#endif
  int failed = tx_kernel.main(&call, scratch);
  free(scratch);
  if (failed) return 3;
  for (int n = 0; n < count; n++) fwrite(call.buffers[n], sizes[n], 1, stdout);
  return 0;
}
