/* Each thread's scratch, and huge pages. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
  HUGE_PAGE_BYTES = 2 << 20,
  HUGE_OUTPUT_BYTES = 4 << 20,
  KEPT_ARENA_BYTES = 64 << 20, /* A larger arena goes back to the system after each use. */
};

typedef struct {
  char *start;
  size_t bytes;
  void *mapping; /* Surrounds the arena with pages that fault. */
  size_t mapping_bytes;
} arena;

/* A thread that runs a kernel's `main` also runs tasks, while `main`'s scratch is live. */
typedef struct {
  arena main, task;
} thread_arenas;

static atomic_bool use_huge_pages;
static _Thread_local thread_arenas own_arenas;
static pthread_key_t thread_exit_key;

static size_t round_up(size_t n, size_t multiple) { return (n + multiple - 1) / multiple * multiple; }

/* Fresh memory costs a page fault for each page, which can take longer than the kernel that fills it. */
static void ask_for_huge_pages(void *start, size_t bytes) {
#ifdef MADV_HUGEPAGE
  size_t skipped = round_up((uintptr_t)start, sysconf(_SC_PAGESIZE)) - (uintptr_t)start;
  if (atomic_load(&use_huge_pages)) madvise((char *)start + skipped, bytes - skipped, MADV_HUGEPAGE);
#endif
}

static void release_arena(arena *a) {
  if (a->mapping) munmap(a->mapping, a->mapping_bytes);
  *a = (arena){0};
}

static void release_thread_arenas(void *arenas) {
  release_arena(&((thread_arenas *)arenas)->main);
  release_arena(&((thread_arenas *)arenas)->task);
}

__attribute__((constructor)) static void create_thread_exit_key(void) {
  pthread_key_create(&thread_exit_key, release_thread_arenas);
}

/* Grows one of `own_arenas` to hold `bytes`, losing its contents. Returns false when memory has run out. */
static bool reserve_arena(arena *a, size_t bytes) {
  if (bytes <= a->bytes) return true;
  if (bytes > SIZE_MAX / 2) return false;
  release_arena(a);
  bool huge = bytes >= HUGE_PAGE_BYTES;
  size_t alignment = huge ? HUGE_PAGE_BYTES : sysconf(_SC_PAGESIZE);
  bytes = round_up(bytes, alignment);
  size_t mapping_bytes = bytes + 2 * alignment;
  void *mapping = mmap(NULL, mapping_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return false;
  *a = (arena){(char *)round_up((uintptr_t)mapping + 1, alignment), bytes, mapping, mapping_bytes};
  if (mprotect(a->start, bytes, PROT_READ | PROT_WRITE)) {
    release_arena(a);
    return false;
  }
  if (huge) ask_for_huge_pages(a->start, bytes);
  pthread_setspecific(thread_exit_key, &own_arenas);
  return true;
}

static void trim_arena(arena *a) {
  if (a->bytes > KEPT_ARENA_BYTES) release_arena(a);
}
