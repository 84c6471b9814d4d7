/* A sampling profiler for one kernel at a time. sampling.py drives it.

   Each thread that runs the kernel gets a timer, whose signal records the thread's stack. The timers count wall time,
   as those of CPU time only fire at the scheduler's tick. A thread that is not scheduled takes one signal when it
   resumes, so a busy machine adds few samples. */
#if defined(__linux__) && defined(__GLIBC__)
#include <execinfo.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>

/* Its default action is none, so one that arrives after sampling has stopped is harmless. */
#define SAMPLE_SIGNAL SIGURG

enum { SAMPLE_FRAMES = 14, MOST_SAMPLED_THREADS = 1024 };

typedef struct {
  int64_t running, started; /* The threads in the kernel now, and the most that have been since there were none. */
  int64_t is_page_fault;
  void *frames[SAMPLE_FRAMES]; /* Each follows an instruction that was running: a call, or the last to finish. */
} sample;

typedef struct {
  pthread_t id;
  int timer;
  atomic_int depth; /* XLA may run a helper on the thread that asked for it. */
} sampled_thread;

static struct {
  const tx_kernel_info *_Atomic kernel; /* NULL unless sampling. */
  known_kernel *held;
  pthread_mutex_t lock;
  struct sigaction before;
  struct itimerspec period;
  sampled_thread threads[MOST_SAMPLED_THREADS];
  int thread_count;
  atomic_int running, started, writers;
  sample *samples;
  int64_t room, since, nanoseconds;
  _Atomic int64_t count;
} sampler = {.lock = PTHREAD_MUTEX_INITIALIZER};

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* A signal that waits for a page fault to end finds the thread before the access, and not after. An x86 processor then
   has its resume flag set, as it also has within a string instruction. */
static void allow_for_page_fault(sample *taken, const ucontext_t *context) {
#ifdef __x86_64__
  enum { RESUME_FLAG = 1 << 16, REPEAT_PREFIX = 0xf3 };
  unsigned char *next = (unsigned char *)context->uc_mcontext.gregs[REG_RIP];
  if (!(context->uc_mcontext.gregs[REG_EFL] & RESUME_FLAG) || *next == REPEAT_PREFIX) return;
  taken->is_page_fault = true;
  for (int n = 0; n < SAMPLE_FRAMES; n++)
    if (taken->frames[n] == next) taken->frames[n] = next + 1;
#endif
}

/* `backtrace` may take the loader's lock. It only interrupts a kernel, which never holds that. */
static void take_sample(int number, siginfo_t *info, void *context) {
  sampled_thread *thread = info->si_value.sival_ptr;
  if (info->si_code != SI_TIMER || thread < sampler.threads || thread >= sampler.threads + MOST_SAMPLED_THREADS) return;
  int saved = errno;
  sampler.writers++;
  int64_t slot = sampler.kernel && thread->depth ? sampler.count++ : INT64_MAX;
  if (slot < sampler.room) {
    sample *taken = &sampler.samples[slot];
    taken->running = sampler.running, taken->started = sampler.started;
    backtrace(taken->frames, SAMPLE_FRAMES);
    allow_for_page_fault(taken, context);
  }
  sampler.writers--;
  errno = saved;
}

/* Returns NULL if the thread can have no timer. The system calls are direct, as an older C library would need -lrt. */
static sampled_thread *own_sampled_thread(void) {
  sampled_thread *thread = sampler.threads;
  for (; thread < sampler.threads + sampler.thread_count; thread++)
    if (pthread_equal(thread->id, pthread_self())) return thread;
  if (sampler.thread_count == MOST_SAMPLED_THREADS) return NULL;
  struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SAMPLE_SIGNAL};
  event.sigev_value.sival_ptr = thread, event._sigev_un._tid = syscall(SYS_gettid);
  thread->id = pthread_self(), thread->depth = 0;
  if (syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &thread->timer)) return NULL;
  syscall(SYS_timer_settime, thread->timer, 0, &sampler.period, NULL);
  sampler.thread_count++;
  return thread;
}

/* This thread starts to run `kernel` if `change` is 1, and stops if it is -1. */
static void mark_running(const tx_kernel_info *kernel, int change) {
  if (kernel != sampler.kernel) return;
  pthread_mutex_lock(&sampler.lock);
  sampled_thread *thread = kernel == sampler.kernel ? own_sampled_thread() : NULL;
  if (thread && thread->depth + change >= 0) {
    if (change > 0 && !thread->depth) {
      if (!sampler.running++) sampler.since = nanoseconds(), sampler.started = 0;
      if (sampler.running > sampler.started) sampler.started = sampler.running;
    }
    thread->depth += change;
    if (!thread->depth && !--sampler.running) sampler.nanoseconds += nanoseconds() - sampler.since;
  }
  pthread_mutex_unlock(&sampler.lock);
}

/* Sample the loaded kernel of this payload into zeroed `samples`. Returns the address of its `tx_kernel`, or NULL. */
const void *tx_cpu_start_sampling(const payload_header *payload, int64_t period, sample *samples, int64_t room) {
  pthread_mutex_lock(&loader_lock);
  known_kernel *kernel = *link_to(payload->digest);
  bool is_loaded = kernel && kernel->library;
  if (is_loaded) kernel->users++;
  pthread_mutex_unlock(&loader_lock);
  if (!is_loaded) return NULL;
  void *frame;
  backtrace(&frame, 1); /* The first call loads the unwinder, which a signal handler must not do. */
  struct sigaction action = {.sa_sigaction = take_sample, .sa_flags = SA_SIGINFO | SA_RESTART};
  sigaction(SAMPLE_SIGNAL, &action, &sampler.before);
  sampler.period = (struct itimerspec){.it_interval.tv_nsec = period, .it_value.tv_nsec = period};
  sampler.held = kernel, sampler.samples = samples, sampler.room = room;
  sampler.count = 0;
  sampler.running = 0;
  sampler.nanoseconds = 0;
  sampler.kernel = kernel->info;
  return kernel->info;
}

/* Returns for how many nanoseconds some thread ran the kernel. */
int64_t tx_cpu_stop_sampling(void) {
  pthread_mutex_lock(&sampler.lock);
  sampler.kernel = NULL;
  while (sampler.thread_count) syscall(SYS_timer_delete, sampler.threads[--sampler.thread_count].timer);
  pthread_mutex_unlock(&sampler.lock);
  while (sampler.writers) sched_yield();
  sigaction(SAMPLE_SIGNAL, &sampler.before, NULL);
  remove_user(sampler.held);
  return sampler.nanoseconds;
}
#else
static void mark_running(const tx_kernel_info *kernel, int change) {}
#endif
