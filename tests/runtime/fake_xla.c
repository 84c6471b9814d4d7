/* Calls the CPU handler as XLA would, with each kind of thread pool that XLA's interface allows. */
#include "cpu_handler.c"

enum { POOL_SIZE = 8 };
enum { BUSY, INLINE, THREADS, ABSENT };

typedef struct {
  int kind, scheduled;
  XLA_FFI_ThreadPool_Schedule_Args queue[POOL_SIZE];
  pthread_t threads[POOL_SIZE];
} fake_pool;

static XLA_FFI_Error *create_error(XLA_FFI_Error_Create_Args *args) { return (XLA_FFI_Error *)strdup(args->message); }
static void destroy_error(XLA_FFI_Error_Destroy_Args *args) { free(args->error); }

static XLA_FFI_Error *count_threads(XLA_FFI_ThreadPool_NumThreads_Args *args) {
  *args->num_threads = POOL_SIZE;
  return ((fake_pool *)args->ctx)->kind == ABSENT ? (XLA_FFI_Error *)strdup("no pool") : NULL;
}

static void *run_queued(void *queued) {
  XLA_FFI_ThreadPool_Schedule_Args *args = queued;
  args->task(args->data);
  return NULL;
}

static XLA_FFI_Error *schedule(XLA_FFI_ThreadPool_Schedule_Args *args) {
  fake_pool *pool = (fake_pool *)args->ctx;
  int n = pool->scheduled++;
  pool->queue[n] = *args;
  if (pool->kind == INLINE) run_queued(&pool->queue[n]);
  if (pool->kind == THREADS) pthread_create(&pool->threads[n], NULL, run_queued, &pool->queue[n]);
  return NULL;
}

/* Runs a kernel that has one parallel loop. Returns how many helpers it asked for, or -1 if it failed. */
int call_with_pool(int kind, const char *payload, int payload_bytes, int32_t *input, int32_t *output) {
  XLA_FFI_Api api = {.XLA_FFI_Error_Create = create_error,
                     .XLA_FFI_Error_Destroy = destroy_error,
                     .XLA_FFI_ThreadPool_Schedule = schedule,
                     .XLA_FFI_ThreadPool_NumThreads = count_threads};
  fake_pool pool = {.kind = kind};
  XLA_FFI_CallFrame frame = {
      .api = &api,
      .ctx = (void *)&pool,
      .args = {.size = 1, .args = (void *[]){&(XLA_FFI_Buffer){.data = input}}},
      .rets = {.size = 1, .rets = (void *[]){&(XLA_FFI_Buffer){.data = output}}},
      .attrs = {.size = 1,
                .types = (XLA_FFI_AttrType[]){XLA_FFI_AttrType_STRING},
                .names = (XLA_FFI_ByteSpan *[]){&(XLA_FFI_ByteSpan){"kernel", 6}},
                .attrs = (void *[]){&(XLA_FFI_ByteSpan){payload, payload_bytes}}},
  };
  XLA_FFI_Error *error = tx_cpu_handler(&frame);
  int result = error ? -1 : pool.scheduled;
  free(error);
  for (int n = 0; n < pool.scheduled; n++) {
    if (kind == BUSY) run_queued(&pool.queue[n]); /* A busy pool gets to its queue only after the call. */
    if (kind == THREADS) pthread_join(pool.threads[n], NULL);
  }
  return result;
}
