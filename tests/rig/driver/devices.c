/* Errors, devices and contexts. The environment says which devices there are. */
#include <stdarg.h>

#include "mock.h"

python_hooks python;
int device_count, driver_version;
struct CUctx_st contexts[MAX_DEVICES];

__attribute__((constructor)) static void read_environment(void) {
  driver_version = atoi(getenv("RIG_DRIVER_VERSION") ?: "0");
  for (char *next = getenv("RIG_CAPABILITIES"); next && *next && device_count < MAX_DEVICES; device_count++) {
    contexts[device_count] = (struct CUctx_st){device_count, strtol(next, &next, 10)};
    next += *next == ',';
  }
}

static __thread char reason[4096];

CUresult refuse(CUresult status, const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(reason, sizeof reason, format, values);
  va_end(values);
  fprintf(stderr, "The mock driver refuses: %s\n", reason);
  return status;
}

CUresult refuse_with_text(CUresult status, const char *text) { return refuse(status, "%s", text); }

CUresult unmodelled(const char *name) { return refuse(CUDA_ERROR_NOT_SUPPORTED, "%s is not modelled", name); }

CUresult cuGetErrorString(CUresult status, const char **text) {
  *text = reason;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult status, const char **text) {
  *text = "CUDA_ERROR_OF_THE_MOCK";
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
  *version = driver_version;
  return CUDA_SUCCESS;
}

/* Devices. */

static CUresult check_device(CUdevice device) {
  REQUIRE(device >= 0 && device < device_count, CUDA_ERROR_INVALID_DEVICE, "there is no device %d", device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
  *count = device_count;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  *device = ordinal;
  return check_device(ordinal);
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
  TRY(check_device(device));
  snprintf(name, size, "Mock sm_%d", contexts[device].capability);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *name, int size, CUdevice device) {
  snprintf(name, size, "0000:%02x:00.0", device);
  return check_device(device);
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
  memset(uuid, device + 1, sizeof *uuid);
  return check_device(device);
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer) {
  *can = 1;
  return check_device(peer);
}

int most_shared_bytes(CUcontext context) {
  switch (context->capability) {
    case 70: return 96 << 10;
    case 75: return 64 << 10;
    case 80: case 87: return 163 << 10;
    case 90: case 100: case 103: return 227 << 10;
    default: return 99 << 10;
  }
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  TRY(check_device(device));
  int capability = contexts[device].capability, shared = most_shared_bytes(&contexts[device]);
#define ANSWER(name, answer) \
  case CU_DEVICE_ATTRIBUTE_##name: *value = answer; return CUDA_SUCCESS
  switch (attribute) {
    ANSWER(COMPUTE_CAPABILITY_MAJOR, capability / 10);
    ANSWER(COMPUTE_CAPABILITY_MINOR, capability % 10);
    ANSWER(MULTIPROCESSOR_COUNT, capability >= 90 ? 132 : 108);
    ANSWER(WARP_SIZE, 32);
    ANSWER(MAX_THREADS_PER_BLOCK, 1024);
    ANSWER(MAX_THREADS_PER_MULTIPROCESSOR, 2048);
    ANSWER(MAX_BLOCKS_PER_MULTIPROCESSOR, 32);
    ANSWER(MAX_BLOCK_DIM_X, 1024);
    ANSWER(MAX_BLOCK_DIM_Y, 1024);
    ANSWER(MAX_BLOCK_DIM_Z, 64);
    ANSWER(MAX_GRID_DIM_X, INT32_MAX);
    ANSWER(MAX_GRID_DIM_Y, 65535);
    ANSWER(MAX_GRID_DIM_Z, 65535);
    ANSWER(MAX_REGISTERS_PER_BLOCK, 65536);
    ANSWER(MAX_REGISTERS_PER_MULTIPROCESSOR, 65536);
    ANSWER(MAX_SHARED_MEMORY_PER_BLOCK, 48 << 10);
    ANSWER(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, shared);
    ANSWER(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, shared + 1024);
    ANSWER(RESERVED_SHARED_MEMORY_PER_BLOCK, 1024);
    ANSWER(L2_CACHE_SIZE, 50 << 20);
    ANSWER(CLOCK_RATE, 1500000);
    ANSWER(MEMORY_CLOCK_RATE, 2000000);
    ANSWER(GLOBAL_MEMORY_BUS_WIDTH, 5120);
    ANSWER(ECC_ENABLED, 0);
    ANSWER(UNIFIED_ADDRESSING, 1);
    ANSWER(COOPERATIVE_LAUNCH, 1);
    ANSWER(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1);
    ANSWER(GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, 0);
    ANSWER(HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 0);
    ANSWER(HANDLE_TYPE_FABRIC_SUPPORTED, 0);
    ANSWER(MULTICAST_SUPPORTED, 0);
    default: return refuse(CUDA_ERROR_NOT_SUPPORTED, "device attribute %d is not modelled", attribute);
  }
}

/* Contexts. Each thread has a stack of them. */

enum { MAX_DEPTH = 16 };
static __thread CUcontext stack[MAX_DEPTH];
static __thread int depth;

CUresult current_context(const char *caller, CUcontext *context) {
  REQUIRE(*context = stack[depth], CUDA_ERROR_INVALID_CONTEXT, "%s needs a current context", caller);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  *context = &contexts[device];
  return check_device(device);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
  *flags = *is_active = 0;
  return check_device(device);
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = stack[depth];
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  stack[depth] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  REQUIRE(context && depth + 1 < MAX_DEPTH, CUDA_ERROR_INVALID_CONTEXT, "a null context, or too many, were pushed");
  stack[++depth] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  REQUIRE(depth, CUDA_ERROR_INVALID_CONTEXT, "no context was pushed");
  if (context) *context = stack[depth];
  depth--;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
  CUcontext context;
  TRY(current_context(__func__, &context));
  *device = context->device;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) { return outside_capture(__func__); }
