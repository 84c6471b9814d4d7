/* Calls an FFI handler as XLA would, for tests that hand it what XLA never does. */
#include <string.h>

#include "xla/ffi/api/c_api.h"

enum { MAX_BUFFERS = 16 };

static XLA_FFI_Error *create_error(XLA_FFI_Error_Create_Args *args) { return (XLA_FFI_Error *)strdup(args->message); }

static XLA_FFI_Error *get_stream(XLA_FFI_Stream_Get_Args *args) {
  args->stream = args->ctx;
  return NULL;
}

/* Each row of `arrays` has an address, XLA's number for a type, and a length. Returns the handler's error, if any. */
const char *call(XLA_FFI_Handler *handler, int only_initialize, const char *payload, size_t size, void *stream,
                 int inputs, int results, int64_t (*arrays)[3]) {
  XLA_FFI_Api api = {.XLA_FFI_Error_Create = create_error, .XLA_FFI_Stream_Get = get_stream};
  XLA_FFI_Buffer buffers[MAX_BUFFERS];
  void *list[MAX_BUFFERS];
  for (int i = 0; i < inputs + results; i++) {
    buffers[i] = (XLA_FFI_Buffer){.data = (void *)arrays[i][0], .dtype = arrays[i][1], .rank = 1, .dims = &arrays[i][2]};
    list[i] = &buffers[i];
  }
  XLA_FFI_ByteSpan name = {"kernel", 6}, value = {payload, size}, *names = &name;
  XLA_FFI_AttrType type = XLA_FFI_AttrType_STRING;
  void *values = &value;
  XLA_FFI_CallFrame frame = {
      .api = &api,
      .ctx = stream,
      .stage = only_initialize ? XLA_FFI_ExecutionStage_INITIALIZE : XLA_FFI_ExecutionStage_EXECUTE,
      .args = {.size = inputs, .args = list},
      .rets = {.size = results, .rets = list + inputs},
      .attrs = {.size = 1, .types = &type, .names = &names, .attrs = &values}};
  return (const char *)handler(&frame);
}
