/* Threads for work that may block, or to which XLA lends no pool. Each is kept, with its scratch, for the next job. */
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>

enum { THREAD_STACK_BYTES = 8 << 20 };

typedef struct own_thread {
  struct own_thread *next_idle;
  pthread_cond_t has_job;
  void (*job)(void *);
  void *argument;
} own_thread;

static pthread_mutex_t idle_lock = PTHREAD_MUTEX_INITIALIZER;
static own_thread *idle_threads;

static void *serve(void *data) {
  for (own_thread *self = data;;) {
    self->job(self->argument);
    pthread_mutex_lock(&idle_lock);
    self->job = NULL;
    self->next_idle = idle_threads;
    idle_threads = self;
    while (!self->job) pthread_cond_wait(&self->has_job, &idle_lock);
    pthread_mutex_unlock(&idle_lock);
  }
  return NULL;
}

/* Returns false if the system has no thread to give. */
static bool start_on_own_thread(void (*job)(void *), void *argument) {
  pthread_mutex_lock(&idle_lock);
  own_thread *thread = idle_threads;
  if (thread) {
    idle_threads = thread->next_idle;
    thread->job = job, thread->argument = argument;
    pthread_cond_signal(&thread->has_job);
  }
  pthread_mutex_unlock(&idle_lock);
  if (thread) return true;
  if (!(thread = malloc(sizeof *thread))) return false;
  *thread = (own_thread){NULL, PTHREAD_COND_INITIALIZER, job, argument};
  pthread_t id;
  pthread_attr_t options;
  pthread_attr_init(&options);
  pthread_attr_setdetachstate(&options, PTHREAD_CREATE_DETACHED);
  pthread_attr_setstacksize(&options, THREAD_STACK_BYTES);
  bool started = !pthread_create(&id, &options, serve, thread);
  pthread_attr_destroy(&options);
  if (!started) free(thread);
  return started;
}
