/* The XLA custom call that runs a generated kernel, and gives it the services of kernel_abi.h.

   A parallel loop is shared between the calling thread and helpers on XLA's pool. The caller takes iterations too, and
   waits only for helpers that are already running, never for one that is queued. So a busy pool cannot block it. */
#include <sched.h>
#include <time.h>

#include "cpu_loader.h"
#include "cpu_memory.h"
#include "cpu_sampler.h"

enum {
  CYCLES_PER_THREAD = 150000, /* The least work that repays waking a thread. */
  CYCLES_PER_CLAIM = 20000,   /* Enough work to hide a contended atomic addition. */
  CLAIMS_PER_THREAD = 8,      /* The fewest that still balance the load. */
  SHARES_PER_THREAD = 3,      /* A claim takes up to one share of what is left. */
  MOST_CYCLES_PER_CLAIM = 1000000, /* Bounds the wait where only the first programs have work. */
  SPIN_MICROSECONDS = 200,    /* How long the caller polls for its helpers before it sleeps. */
};

static atomic_int thread_limit = 1;

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t greatest(int64_t a, int64_t b) { return a > b ? a : b; }

/* XLA computes with subnormals flushed to zero, rounding to nearest. Every thread that runs kernel code is put in that
   mode, whatever it was in, so that results cannot depend on which thread took which iteration. */
#if defined(__x86_64__)
#define XLA_FLOAT_MODE 0x9fc0 /* MXCSR: flush to zero, denormals are zero, exceptions masked. */
static uint64_t swap_float_mode(uint64_t mode) {
  uint32_t old, new = mode;
  __asm__ volatile("stmxcsr %0\n\tldmxcsr %1" : "=m"(old) : "m"(new) : "memory");
  return old;
}
#elif defined(__aarch64__)
#define XLA_FLOAT_MODE (1 << 24) /* FPCR: flush to zero. */
static uint64_t swap_float_mode(uint64_t mode) {
  uint64_t old;
  __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(old) : "r"(mode) : "memory");
  return old;
}
#else
#define XLA_FLOAT_MODE 0
static uint64_t swap_float_mode(uint64_t mode) { return mode; }
#endif

/* One thread's part in one call. Kernel code sees the first field. */
typedef struct {
  tx_call call;
  const XLA_FFI_CallFrame *frame; /* NULL in a team, whose members keep to their own threads. */
  const tx_kernel_info *kernel;
  char *report; /* Owned. */
  XLA_FFI_Error_Code code;
} runner;

/* A helper may start long after its loop has ended. So the loop is counted and on the heap, and a helper follows
   none of its pointers until it has claimed an iteration. */
typedef struct {
  runner prototype;
  tx_task *task;
  const void *closure;
  int64_t count, least_claim, most_claim, shares, task_bytes;
  atomic_int references, running_helpers;
  _Atomic int64_t next;
  _Atomic int64_t first_fault; /* `count` while there is none. Written under `lock`, with `report`. */
  char *report;
  pthread_mutex_t lock;
  pthread_cond_t helpers_done;
} shared_loop;

static int fail(tx_call *call, const char *report) {
  runner *self = (runner *)call;
  if (!self->report) self->report = strdup(report);
  return 1;
}

static int fail_for_memory(runner *self, int64_t bytes) {
  char report[256];
  snprintf(report, sizeof report,
           "Tilax is out of memory.\nCause: a thread needs %lld bytes of scratch for this kernel.\n"
           "Fix: use smaller blocks or less scratch.",
           (long long)bytes);
  self->code = XLA_FFI_Error_Code_RESOURCE_EXHAUSTED;
  return fail(&self->call, report);
}

static void print(tx_call *call, const char *text, size_t size) {
  flockfile(stdout);
  fwrite(text, 1, size, stdout);
  fputc('\n', stdout);
  fflush(stdout);
  funlockfile(stdout);
}

static void record_fault(shared_loop *loop, int64_t iteration, char *report) {
  pthread_mutex_lock(&loop->lock);
  bool is_first = iteration < atomic_load(&loop->first_fault);
  free(is_first ? loop->report : report);
  if (is_first) {
    loop->report = report;
    atomic_store(&loop->first_fault, iteration);
  }
  pthread_mutex_unlock(&loop->lock);
  /* All earlier iterations have been claimed, and will still run. */
  atomic_store(&loop->next, loop->count);
}

static void take_iterations(shared_loop *loop) {
  runner self = loop->prototype;
  tx_task *task = loop->task;
  const void *closure = loop->closure;
  char *scratch = own_arenas.task.start;
  for (;;) {
    /* Guided scheduling. Long claims keep threads on different huge pages, which each would otherwise clear. */
    int64_t share = (loop->count - atomic_load(&loop->next)) / loop->shares;
    int64_t size = greatest(loop->least_claim, least(share, loop->most_claim));
    int64_t start = atomic_fetch_add(&loop->next, size);
    if (start >= loop->count) return;
    for (int64_t i = start, end = least(start + size, atomic_load(&loop->first_fault)); i < end; i++) {
      if (task(&self.call, closure, i, scratch)) {
        record_fault(loop, i, self.report);
        return;
      }
    }
  }
}

static void release_loop(shared_loop *loop) {
  if (atomic_fetch_sub(&loop->references, 1) > 1) return;
  pthread_mutex_destroy(&loop->lock);
  pthread_cond_destroy(&loop->helpers_done);
  free(loop);
}

/* A helper that cannot get scratch leaves the work to the others. */
static void help(void *data) {
  shared_loop *loop = data;
  if (atomic_load(&loop->next) < loop->count && reserve_arena(&own_arenas.task, loop->task_bytes)) {
    uint64_t mode = swap_float_mode(XLA_FLOAT_MODE);
    atomic_fetch_add(&loop->running_helpers, 1);
    mark_running(loop->prototype.kernel, 1);
    take_iterations(loop);
    mark_running(loop->prototype.kernel, -1);
    if (atomic_fetch_sub(&loop->running_helpers, 1) == 1) {
      pthread_mutex_lock(&loop->lock);
      pthread_cond_signal(&loop->helpers_done);
      pthread_mutex_unlock(&loop->lock);
    }
    swap_float_mode(mode);
    trim_arena(&own_arenas.task);
  }
  release_loop(loop);
}

static int64_t microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * INT64_C(1000000) + now.tv_nsec / 1000;
}

static void wait_for_helpers(shared_loop *loop) {
  int64_t deadline = microseconds() + SPIN_MICROSECONDS;
  while (atomic_load(&loop->running_helpers) && microseconds() < deadline) sched_yield();
  pthread_mutex_lock(&loop->lock);
  while (atomic_load(&loop->running_helpers)) pthread_cond_wait(&loop->helpers_done, &loop->lock);
  pthread_mutex_unlock(&loop->lock);
}

static void start_helpers(const XLA_FFI_CallFrame *frame, shared_loop *loop, int64_t helpers) {
  XLA_FFI_ThreadPool_Schedule_Args args = {
      .struct_size = XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, .ctx = frame->ctx, .task = help, .data = loop};
  while (helpers--) {
    atomic_fetch_add(&loop->references, 1);
    if (!tx_succeeded(frame, frame->api->XLA_FFI_ThreadPool_Schedule(&args))) atomic_fetch_sub(&loop->references, 1);
  }
}

static int64_t useful_threads(const XLA_FFI_CallFrame *frame, int64_t count, int64_t cost) {
  int64_t cycles, pool = 1;
  if (__builtin_mul_overflow(count, cost, &cycles)) cycles = INT64_MAX;
  int64_t wanted = least(least(count, cycles / CYCLES_PER_THREAD), atomic_load(&thread_limit));
  XLA_FFI_ThreadPool_NumThreads_Args args = {
      .struct_size = XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE, .ctx = frame->ctx, .num_threads = &pool};
  return wanted > 1 && tx_succeeded(frame, frame->api->XLA_FFI_ThreadPool_NumThreads(&args)) ? least(wanted, pool) : 1;
}

static int parallel(tx_call *call, tx_task *task, const void *closure, int64_t count, int64_t cost) {
  runner *self = (runner *)call;
  int64_t task_bytes = self->kernel->task_bytes;
  if (count <= 0) return 0;
  if (!reserve_arena(&own_arenas.task, task_bytes)) return fail_for_memory(self, task_bytes);
  cost = greatest(cost, 1);
  int64_t threads = self->frame ? useful_threads(self->frame, count, cost) : 1;
  shared_loop *loop = threads > 1 ? malloc(sizeof *loop) : NULL;
  if (!loop) {
    char *scratch = own_arenas.task.start;
    for (int64_t i = 0; i < count; i++)
      if (task(call, closure, i, scratch)) return 1;
    return 0;
  }

  *loop = (shared_loop){
      .prototype = {.call = *call, .kernel = self->kernel},
      .task = task,
      .closure = closure,
      .count = count,
      .least_claim = greatest(1, least(CYCLES_PER_CLAIM / cost, count / (threads * CLAIMS_PER_THREAD))),
      .most_claim = MOST_CYCLES_PER_CLAIM / cost,
      .shares = threads * SHARES_PER_THREAD,
      .task_bytes = task_bytes,
      .references = 1,
      .first_fault = count,
      .lock = PTHREAD_MUTEX_INITIALIZER,
      .helpers_done = PTHREAD_COND_INITIALIZER,
  };
  mark_running(self->kernel, -1); /* On a busy machine, waking a helper is where this thread loses its core. */
  start_helpers(self->frame, loop, threads - 1);
  mark_running(self->kernel, 1);
  /* XLA may have run a helper on this very thread, which then gave its arena back. */
  if (reserve_arena(&own_arenas.task, task_bytes)) take_iterations(loop);
  bool unfinished = atomic_exchange(&loop->next, count) < count;
  mark_running(self->kernel, -1);
  wait_for_helpers(loop);
  mark_running(self->kernel, 1);
  int failed = atomic_load(&loop->first_fault) < count;
  if (loop->report) fail(call, loop->report);
  free(loop->report);
  release_loop(loop);
  return unfinished && !failed ? fail_for_memory(self, task_bytes) : failed;
}

static int run_main(runner *self) {
  const tx_kernel_info *kernel = self->kernel;
  uint64_t mode = swap_float_mode(XLA_FLOAT_MODE);
  mark_running(kernel, 1);
  int failed = reserve_arena(&own_arenas.main, kernel->main_bytes) ? kernel->main(&self->call, own_arenas.main.start)
                                                                   : fail_for_memory(self, kernel->main_bytes);
  mark_running(kernel, -1);
  swap_float_mode(mode);
  trim_arena(&own_arenas.main);
  trim_arena(&own_arenas.task);
  return failed;
}

#include "cpu_team.h"
#include "cpu_verdict.h"

static XLA_FFI_Error *run_kernel(XLA_FFI_CallFrame *frame, known_kernel *loaded) {
  const tx_kernel_info *kernel = loaded->info;
  void *buffers[tx_buffer_count(frame) + 1];
  for (int64_t i = 0; i < tx_buffer_count(frame); i++) {
    buffers[i] = tx_buffer(frame, i)->data;
    size_t output_bytes = i < frame->args.size ? 0 : tx_buffer_bytes(tx_buffer(frame, i));
    if (output_bytes >= HUGE_OUTPUT_BYTES) ask_for_huge_pages(buffers[i], output_bytes);
  }
  if (kernel->cores) return run_team(frame, loaded, buffers);
  runner self = {{buffers, parallel, fail, print, NULL, NULL, NULL}, frame, kernel, NULL, XLA_FFI_Error_Code_ABORTED};
  int failed = run_main(&self);
  const char *report = !failed ? NULL : self.report ? self.report : "A kernel failed.";
  XLA_FFI_Error *error = shard_count(frame) > 1 ? share_verdict(frame, report)
                         : report               ? tx_error(frame, self.code, "%s", report)
                                                : NULL;
  free(self.report);
  return error;
}

XLA_FFI_Error *tx_cpu_handler(XLA_FFI_CallFrame *frame) {
  if (tx_answer_metadata(frame, 0)) return NULL;
  tx_count_call(frame);
  known_kernel *kernel = NULL;
  XLA_FFI_Error *error = use_kernel(frame, &kernel);
  if (!error) {
    error = tx_check_buffers(frame, kernel->signature, kernel->signature_bytes, true);
    if (!error) error = run_kernel(frame, kernel);
    remove_user(kernel);
  }
  if (error) note_failed_run(frame);
  return error;
}

/* XLA calls this once for each op, as it builds or loads an executable. */
XLA_FFI_Error *tx_cpu_instantiate(XLA_FFI_CallFrame *frame) {
  if (!tx_answer_metadata(frame, 0)) add_owner(frame);
  return NULL;
}

void tx_cpu_configure(const char *features, int threads, int huge_pages, int patience) {
  pthread_mutex_lock(&loader_lock);
  free(offered_features);
  if (asprintf(&offered_features, " %s ", features) < 0) offered_features = NULL;
  pthread_mutex_unlock(&loader_lock);
  atomic_store(&thread_limit, threads);
  atomic_store(&use_huge_pages, huge_pages);
  atomic_store(&patience_seconds, patience);
}
