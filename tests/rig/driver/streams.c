/* Streams, which do their work at once unless they are capturing it, and events. */
#include <time.h>

#include "mock.h"

static __thread CUstream capturing; /* The stream whose capture this thread began, unless that is a relaxed one. */

static CUresult spoil(const char *caller, CUstream stream) {
  stream->is_spoiled = true;
  return refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "%s during a capture", caller);
}

CUresult outside_capture(const char *caller) { return capturing ? spoil(caller, capturing) : CUDA_SUCCESS; }

static CUresult not_capturing(const char *caller, CUstream stream) {
  if (!stream) return outside_capture(caller);
  return stream->capture ? spoil(caller, stream) : CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  CUcontext context;
  TRY(current_context(__func__, &context));
  *stream = NEW(struct CUstream_st, context);
  return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
  return cuStreamCreate(stream, flags);
}

/* NVIDIA documents no such limit, but JAX's own launcher works around a driver that has it. */
CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
  TRY(not_capturing(__func__, stream));
  if (!stream) return current_context(__func__, context);
  *context = stream->context;
  return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) { return not_capturing(__func__, stream); }

CUresult cuStreamSynchronize(CUstream stream) {
  TRY(not_capturing(__func__, stream));
  return note("synchronize", 0, stream);
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *data) {
  TRY(not_capturing(__func__, stream));
  function(data);
  return CUDA_SUCCESS;
}

CUresult submit(const char *caller, CUstream stream, work what) {
  if (!stream) TRY(outside_capture(caller));
  if (!stream || !stream->capture) return perform(&what, stream);
  add_node(stream->capture, what);
  return CUDA_SUCCESS;
}

CUresult perform(const work *what, CUstream stream) {
  switch (what->kind) {
    case NOTHING: break;
    case LAUNCH: return perform_launch(what, stream);
    case COPY: memmove(what->copy.to, what->copy.from, what->copy.bytes); break;
    case FILL:
      for (size_t i = 0; i < what->fill.count; i++)
        memcpy(what->fill.to + i * what->fill.element_bytes, &what->fill.value, what->fill.element_bytes);
      break;
    case GRAPH: /* A node is added after those that it depends on. */
      for (size_t i = 0; i < what->graph->count; i++) TRY(perform(what->graph->nodes[i], stream));
  }
  return CUDA_SUCCESS;
}

/* Capture. */

CUresult cuStreamBeginCaptureToGraph(CUstream stream, CUgraph graph, const CUgraphNode *dependencies,
                                     const CUgraphEdgeData *edges, size_t count, CUstreamCaptureMode mode) {
  REQUIRE(stream && !stream->capture, CUDA_ERROR_ILLEGAL_STATE, "this stream cannot begin a capture");
  stream->capture = graph;
  stream->is_spoiled = false;
  if (mode != CU_STREAM_CAPTURE_MODE_RELAXED) capturing = stream;
  return note("capture", 0, stream);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return cuStreamBeginCaptureToGraph(stream, NEW(struct CUgraph_st, 0), NULL, NULL, 0, mode);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
  REQUIRE(stream && stream->capture, CUDA_ERROR_ILLEGAL_STATE, "this stream is not capturing");
  *graph = stream->capture;
  stream->capture = NULL;
  capturing = NULL;
  REQUIRE(!stream->is_spoiled, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "an earlier error invalidated the capture");
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  *status = stream && stream->capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

/* Events. The time between two is the emulator's, and says nothing of a GPU. */

struct CUevent_st {
  struct timespec time;
};

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  *event = NEW(struct CUevent_st, {0});
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  clock_gettime(CLOCK_MONOTONIC, &event->time);
  return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
  *milliseconds = 1e3 * (end->time.tv_sec - start->time.tv_sec) + 1e-6 * (end->time.tv_nsec - start->time.tv_nsec);
  return CUDA_SUCCESS;
}
