/* Running a CPU kernel inside a GPU program: its buffers go to the host, the CPU handler runs, and the results return.
   This is part of cuda_handler.c, and uses its driver. */
#include "cpu_threads.h"

enum { HOST_ALIGNMENT = 64 }; /* As XLA aligns a CPU's buffers. */

static XLA_FFI_Handler *cpu_handler;
static int64_t host_threads;

void tx_cuda_set_host(XLA_FFI_Handler *handler, int64_t threads) { cpu_handler = handler, host_threads = threads; }

/* XLA lends a GPU's handlers no thread pool, so each helper gets a thread. */

static XLA_FFI_Error *start_helper(XLA_FFI_ThreadPool_Schedule_Args *args) {
  if (!start_on_own_thread(args->task, args->data)) args->task(args->data);
  return NULL;
}

static XLA_FFI_Error *count_helpers(XLA_FFI_ThreadPool_NumThreads_Args *args) {
  *args->num_threads = host_threads;
  return NULL;
}

/* The first buffer that is the same memory as buffer `i`. An aliased result and its operand must be one on the host too. */
static int64_t first_alias(const XLA_FFI_CallFrame *frame, int64_t i) {
  const XLA_FFI_Buffer *buffer = tx_buffer(frame, i);
  int64_t first = 0;
  while (tx_buffer(frame, first)->data != buffer->data ||
         tx_buffer_bytes(tx_buffer(frame, first)) != tx_buffer_bytes(buffer))
    first++;
  return first;
}

static XLA_FFI_Error *fetch_operands(const XLA_FFI_CallFrame *frame, const XLA_FFI_Buffer *staged, void *stream) {
  for (int64_t i = 0; i < frame->args.size; i++) {
    size_t bytes = tx_buffer_bytes(&staged[i]);
    if (bytes && first_alias(frame, i) == i)
      TRY(cuMemcpyDtoHAsync_v2, staged[i].data, tx_buffer(frame, i)->data, bytes, stream);
  }
  return NULL;
}

static XLA_FFI_Error *return_results(const XLA_FFI_CallFrame *frame, const XLA_FFI_Buffer *staged, void *stream) {
  for (int64_t i = frame->args.size; i < tx_buffer_count(frame); i++) {
    size_t bytes = tx_buffer_bytes(&staged[i]);
    if (bytes) TRY(cuMemcpyHtoDAsync_v2, tx_buffer(frame, i)->data, staged[i].data, bytes, stream);
  }
  return NULL;
}

/* Waits even after an error, since copies that did start still use the host's buffers. */
static XLA_FFI_Error *finish_copies(const XLA_FFI_CallFrame *frame, XLA_FFI_Error *error, void *stream) {
  int status = driver.cuStreamSynchronize(stream);
  return error || !status ? error : driver_error(frame, "cuStreamSynchronize", status);
}

static XLA_FFI_Error *call_cpu_handler(const XLA_FFI_CallFrame *frame, XLA_FFI_Buffer *staged) {
  void *list[tx_buffer_count(frame) + 1];
  for (int64_t i = 0; i < tx_buffer_count(frame); i++) list[i] = &staged[i];
  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_ThreadPool_Schedule = start_helper;
  api.XLA_FFI_ThreadPool_NumThreads = count_helpers;
  XLA_FFI_CallFrame on_host = *frame;
  on_host.api = &api;
  on_host.args.args = list;
  on_host.rets.rets = list + frame->args.size;
  return cpu_handler(&on_host);
}

static XLA_FFI_Error *run_on_host(const XLA_FFI_CallFrame *frame, void *context, void *stream) {
  XLA_FFI_Buffer staged[tx_buffer_count(frame) + 1];
  XLA_FFI_Error *error = NULL;
  int64_t ready = 0;
  for (; ready < tx_buffer_count(frame); ready++) {
    staged[ready] = *tx_buffer(frame, ready);
    size_t bytes = tx_buffer_bytes(&staged[ready]);
    int64_t first = first_alias(frame, ready);
    if (first < ready) {
      staged[ready].data = staged[first].data;
    } else if (posix_memalign(&staged[ready].data, HOST_ALIGNMENT, bytes ? bytes : 1)) {
      error = tx_error(frame, XLA_FFI_Error_Code_RESOURCE_EXHAUSTED,
                       "Tilax is out of memory.\nCause: a kernel on the host needs a copy of an array of %zu bytes.\n"
                       "Fix: use smaller arrays, or move the kernel out of compute_on.",
                       bytes);
      break;
    }
  }
  if (!error) error = finish_copies(frame, fetch_operands(frame, staged, stream), stream);
  if (!error) error = call_cpu_handler(frame, staged);
  if (!error) error = finish_copies(frame, return_results(frame, staged, stream), stream);
  while (ready--)
    if (first_alias(frame, ready) == ready) free(staged[ready].data);
  return error;
}
