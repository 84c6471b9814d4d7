/* Stands in for NVIDIA's driver and for XLA. It has the real headers' types, and prints each call as a line of JSON. */
#include <stdio.h>
#include <string.h>

#include "cuda.h"
#include "xla/ffi/api/c_api.h"

int capability;
int parameter_count, parameter_bytes[64];
const char *log_contents; /* What a launch leaves at the start of the log. */
size_t log_size;
static int depth;

#define SAY(...) (printf(__VA_ARGS__), puts(""), fflush(stdout), CUDA_SUCCESS)

CUresult cuGetErrorString(CUresult error, const char **text) { return *text = "mock failure", CUDA_SUCCESS; }
CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) { return *context = (CUcontext)stream, CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { return *version = 13040, CUDA_SUCCESS; }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) { return *status = 0, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { return CUDA_ERROR_INVALID_VALUE; }
CUresult cuCtxPushCurrent(CUcontext context) { return depth++, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext *context) { return depth--, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *device) { return *device = 0, CUDA_SUCCESS; }
CUresult cuStreamSynchronize(CUstream stream) { return SAY("{\"call\": \"synchronize\"}"); }
CUresult cuMemsetD8Async(CUdeviceptr at, unsigned char x, size_t n, CUstream s) { return SAY("{\"call\": \"clear\"}"); }

/* For `call_with_arrays`, an address on the device is a host address with this bit set, so that only copies can use it. */
#define ON_DEVICE ((CUdeviceptr)1 << 62)
int failing_copy; /* Counts down to the copy that fails. */

static CUresult copy(const char *name, void *to, const void *from, size_t n, CUstream stream) {
  if (depth != 1 || !--failing_copy) return CUDA_ERROR_INVALID_VALUE;
  memcpy(to, from, n);
  return SAY("{\"call\": \"%s\", \"bytes\": %zu, \"stream\": %zu}", name, n, (size_t)stream);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t n, CUstream stream) {
  return copy("to device", (void *)(to ^ ON_DEVICE), from, n, stream);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t n, CUstream stream) {
  if (from & ON_DEVICE) return copy("to host", to, (void *)(from ^ ON_DEVICE), n, stream);
  memcpy(memset(to, 0, n), log_contents, log_size);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
  if (which == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) return *value = 227 << 10, CUDA_SUCCESS;
  if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return *value = capability / 10, CUDA_SUCCESS;
  if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) return *value = capability % 10, CUDA_SUCCESS;
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  return memcmp(image, "\177ELF", 4) || (size_t)image % 8 ? CUDA_ERROR_INVALID_IMAGE : CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = (CUfunction)strdup(name);
  return SAY("{\"call\": \"load\", \"name\": \"%s\"}", name);
}

static int shared_limit;

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  shared_limit = value > shared_limit ? value : shared_limit;
  return which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

#ifndef OLD_DRIVER
/* Keeps the rules that cuda.h documents, and leaves the array's address as the map's first word. */
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  unsigned bytes = type == CU_TENSOR_MAP_DATA_TYPE_UINT16 ? 2 : type == CU_TENSOR_MAP_DATA_TYPE_UINT32 ? 4 : 0;
  int bad = !bytes || (size_t)map % 64 || box[0] * bytes % 16 || (swizzle && box[0] * bytes > 16u << swizzle);
  bad |= interleave != CU_TENSOR_MAP_INTERLEAVE_NONE || fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
  for (unsigned i = 0; i < rank; i++) bad |= box[i] > 256 || steps[i] != 1 || (i && strides[i - 1] % 16);
  if (bad) return CUDA_ERROR_INVALID_VALUE;
  memcpy(memset(map, 0, sizeof *map), &address, sizeof address);
  printf("{\"call\": \"map\", \"axes\": [");
  for (unsigned i = 0; i < rank; i++) printf("%s[%lu, %lu]", i ? ", " : "", sizes[i], i ? strides[i - 1] : bytes);
  return SAY("]}");
}
#endif

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned rows,
                        unsigned layers, unsigned shared, CUstream stream, void **parameters, void **extra) {
  if (depth != 1 || (int)shared > shared_limit) return CUDA_ERROR_INVALID_VALUE;
  printf("{\"call\": \"launch\", \"name\": \"%s\", \"programs\": %u, \"threads\": %u, \"stream\": %zu, \"words\": [",
         (char *)function, x * y * z, threads * rows * layers, (size_t)stream);
  for (int i = 0; i < parameter_count; i++) {
    long word = 0;
    memcpy(&word, parameters[i], parameter_bytes[i] < 8 ? parameter_bytes[i] : 8);
    printf("%s%ld", i ? ", " : "", word);
  }
  return SAY("]}");
}

CUresult cuLaunchCooperativeKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads,
                                   unsigned rows, unsigned layers, unsigned shared, CUstream stream, void **parameters) {
  return cuLaunchKernel(function, x, y, z, threads, rows, layers, shared, stream, parameters, NULL);
}

static XLA_FFI_Error *create_error(XLA_FFI_Error_Create_Args *args) { return (XLA_FFI_Error *)strdup(args->message); }
static XLA_FFI_Error *get_stream(XLA_FFI_Stream_Get_Args *args) { return args->stream = args->ctx, NULL; }

static XLA_FFI_Buffer buffers[16];

static const char *call_as_xla(XLA_FFI_Handler *handler, const char *payload, size_t size, int inputs, int results,
                               size_t stream) {
  XLA_FFI_Api api = {.XLA_FFI_Error_Create = create_error, .XLA_FFI_Stream_Get = get_stream};
  void *list[16];
  for (size_t i = 0; i < 16; i++) list[i] = &buffers[i];
  XLA_FFI_ByteSpan name = {"kernel", 6}, value = {payload, size}, *names = &name;
  XLA_FFI_AttrType type = XLA_FFI_AttrType_STRING;
  void *values = &value;
  XLA_FFI_CallFrame frame = {.api = &api,
                             .ctx = (XLA_FFI_ExecutionContext *)stream,
                             .stage = XLA_FFI_ExecutionStage_EXECUTE,
                             .args = {.size = inputs, .args = list},
                             .rets = {.size = results, .rets = list + inputs},
                             .attrs = {.size = 1, .types = &type, .names = &names, .attrs = &values}};
  const char *error = (const char *)handler(&frame);
  return depth ? "the context was left pushed" : error;
}

/* Calls a handler with buffer i at address 4096 * (i + 1). Returns its error, if any. */
const char *call(XLA_FFI_Handler *handler, const char *payload, size_t size, int inputs, int results, size_t stream) {
  for (size_t i = 0; i < 16; i++) buffers[i].data = (void *)(4096 * (i + 1));
  return call_as_xla(handler, payload, size, inputs, results, stream);
}

/* Calls a handler on arrays of float32 or int32. */
const char *call_with_arrays(XLA_FFI_Handler *handler, const char *payload, size_t size, int inputs, int results,
                             size_t stream, const CUdeviceptr *addresses, int64_t *lengths, const int64_t *is_integer) {
  for (int i = 0; i < inputs + results; i++)
    buffers[i] = (XLA_FFI_Buffer){.dtype = is_integer[i] ? XLA_FFI_DataType_S32 : XLA_FFI_DataType_F32,
                                  .data = (void *)(addresses[i] | ON_DEVICE),
                                  .rank = 1,
                                  .dims = &lengths[i]};
  return call_as_xla(handler, payload, size, inputs, results, stream);
}
