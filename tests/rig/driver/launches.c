/* Modules, tensor maps and launches. kernels.py reads and runs the code. */
#include "mock.h"

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  struct CUmod_st fresh;
  TRY(outside_capture(__func__));
  TRY(current_context(__func__, &fresh.context));
  REQUIRE(python.load, CUDA_ERROR_NOT_INITIALIZED, "nothing has called rig.driver.kernels.attach()");
  REQUIRE((uintptr_t)image % 8 == 0, CUDA_ERROR_INVALID_IMAGE, "the image is not aligned");
  TRY(python.load(image, fresh.context->capability, driver_version, &fresh.number));
  *module = NEW(struct CUmod_st, fresh.context, fresh.number);
  return note("load", 0, NULL);
}

CUresult cuModuleLoadFatBinary(CUmodule *module, const void *image) { return cuModuleLoadData(module, image); }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  TRY(outside_capture(__func__)); /* A driver that loads lazily does so here. */
  CUfunction fresh = *function = NEW(struct CUfunc_st, module, strdup(name), .shared_limit = 48 << 10);
  return python.describe(module->number, name, &fresh->parameter_count, fresh->parameter_sizes);
}

/* Each call gives a new copy, which serves XLA: it passes its constants to kernels as arguments. */
CUresult cuModuleGetGlobal(CUdeviceptr *address, size_t *size, CUmodule module, const char *name) {
  TRY(python.read_global(module->number, name, size, NULL));
  TRY(cuMemAlloc(address, *size));
  return python.read_global(module->number, name, size, (void *)*address);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, CUDA_ERROR_NOT_SUPPORTED,
          "setting function attribute %d is not modelled", attribute);
  int most = most_shared_bytes(function->module->context);
  REQUIRE(value <= most, CUDA_ERROR_INVALID_VALUE, "%d bytes of shared memory, on a device with %d", value, most);
  function->shared_limit = value;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_NUM_REGS: *value = 32; break;
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: *value = 0; break;
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: *value = function->shared_limit; break;
    default: return refuse(CUDA_ERROR_NOT_SUPPORTED, "function attribute %d is not modelled", attribute);
  }
  return CUDA_SUCCESS;
}

/* Tensor maps. */

/* kernels.py reads this. Bit 21 of `flags` is bit 85 of the map. */
typedef struct {
  char magic[8];
  uint64_t flags, address;
  uint8_t element_bytes, rank, swizzle, unused[5];
  uint64_t sizes[5], strides[4];
  uint16_t box[5];
} tensor_map;

_Static_assert(sizeof(tensor_map) <= sizeof(CUtensorMap), "A tensor map has 128 bytes");

static unsigned element_bytes(CUtensorMapDataType type) {
  switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT8: return 1;
    case CU_TENSOR_MAP_DATA_TYPE_UINT16: case CU_TENSOR_MAP_DATA_TYPE_FLOAT16: case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16:
      return 2;
    case CU_TENSOR_MAP_DATA_TYPE_UINT32: case CU_TENSOR_MAP_DATA_TYPE_INT32: case CU_TENSOR_MAP_DATA_TYPE_FLOAT32:
      return 4;
    case CU_TENSOR_MAP_DATA_TYPE_UINT64: case CU_TENSOR_MAP_DATA_TYPE_INT64: case CU_TENSOR_MAP_DATA_TYPE_FLOAT64:
      return 8;
    default: return 0; /* The others change the values that they copy. */
  }
}

/* It keeps the rules that cuda.h documents. */
CUresult cuTensorMapEncodeTiled(CUtensorMap *out, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
#define RULE(condition) REQUIRE(condition, CUDA_ERROR_INVALID_VALUE, "a tensor map needs %s", #condition)
  CUcontext context;
  TRY(current_context(__func__, &context));
  unsigned bytes = element_bytes(type);
  REQUIRE(bytes && !interleave && !fill && swizzle <= CU_TENSOR_MAP_SWIZZLE_128B, CUDA_ERROR_NOT_SUPPORTED,
          "this kind of tensor map is not modelled");
  RULE(context->capability >= 90);
  RULE(rank >= 1 && rank <= 5);
  RULE((uintptr_t)out % 64 == 0 && (uintptr_t)address % 16 == 0);
  RULE(box[0] * bytes % 16 == 0);
  RULE(!swizzle || box[0] * bytes <= 16u << swizzle);
  tensor_map map = {"MOCK MAP", 0, (uintptr_t)address, bytes, rank, swizzle};
  for (unsigned axis = 0; axis < rank; axis++) {
    RULE(sizes[axis] >= 1 && sizes[axis] <= 1ull << 32);
    RULE(box[axis] >= 1 && box[axis] <= 256);
    RULE(steps[axis] == 1);
    map.sizes[axis] = sizes[axis];
    map.box[axis] = box[axis];
  }
  for (unsigned axis = 0; axis + 1 < rank; axis++) {
    RULE(strides[axis] % 16 == 0 && strides[axis] < 1ull << 40);
    map.strides[axis] = strides[axis];
  }
  /* Triton and CUTLASS clear this bit for small arrays on these drivers. kernels.py insists on that. */
  if (driver_version <= 13010) map.flags = 1 << 21;
  memcpy(memset(out, 0, sizeof *out), &map, sizeof map);
  return note("map", 0, NULL);
}

/* Launches. */

CUresult describe_launch(const CUDA_KERNEL_NODE_PARAMS *p, bool cooperative, work *what) {
  CUfunction function = p->func;
  REQUIRE(function && !p->extra, CUDA_ERROR_NOT_SUPPORTED, "this kind of launch is not modelled");
  uint64_t programs = (uint64_t)p->gridDimX * p->gridDimY * p->gridDimZ;
  uint64_t threads = (uint64_t)p->blockDimX * p->blockDimY * p->blockDimZ;
  REQUIRE(programs && p->gridDimX <= INT32_MAX && p->gridDimY <= 65535 && p->gridDimZ <= 65535,
          CUDA_ERROR_INVALID_VALUE, "a grid of %u x %u x %u", p->gridDimX, p->gridDimY, p->gridDimZ);
  REQUIRE(threads && threads <= 1024, CUDA_ERROR_INVALID_VALUE, "a block of %lu threads", threads);
  REQUIRE(p->sharedMemBytes <= (unsigned)function->shared_limit, CUDA_ERROR_INVALID_VALUE,
          "%u bytes of shared memory, for a function that is allowed %d", p->sharedMemBytes, function->shared_limit);
  int sms; /* Only one program for each is sure to be resident. */
  TRY(cuDeviceGetAttribute(&sms, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, function->module->context->device));
  REQUIRE(!cooperative || programs <= (unsigned)sms, CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE,
          "a cooperative launch of %lu programs", programs);

  char *arguments;
  size_t size;
  FILE *packed = open_memstream(&arguments, &size);
  for (int i = 0; i < function->parameter_count; i++)
    fwrite(p->kernelParams[i], function->parameter_sizes[i], 1, packed);
  fclose(packed);
  *what = (work){LAUNCH, .launch = {function,
                                    {p->gridDimX, p->gridDimY, p->gridDimZ, p->blockDimX, p->blockDimY, p->blockDimZ,
                                     p->sharedMemBytes},
                                    cooperative,
                                    arguments}};
  return CUDA_SUCCESS;
}

static CUresult check_context(CUfunction function, CUcontext context, const char *whose) {
  CUcontext own = function->module->context;
  REQUIRE(own == context, CUDA_ERROR_INVALID_HANDLE, "%s was loaded on device %d, and %s is that of device %d",
          function->name, own->device, whose, context->device);
  return CUDA_SUCCESS;
}

CUresult perform_launch(const work *what, CUstream stream) {
  CUfunction function = what->launch.function;
  if (stream) TRY(check_context(function, stream->context, "the stream"));
  int count;
  allocation *allocations = list_allocations(&count);
  CUmodule module = function->module;
  CUresult status = python.execute(module->number, function->name, what->launch.sizes, what->launch.cooperative,
                                   what->launch.arguments, stream, module->context->device, allocations, count);
  free(allocations);
  return status;
}

static CUresult launch(CUDA_KERNEL_NODE_PARAMS parameters, bool cooperative, CUstream stream) {
  CUcontext context;
  work what;
  TRY(describe_launch(&parameters, cooperative, &what));
  TRY(current_context("a launch", &context));
  TRY(check_context(parameters.func, context, "the current context"));
  if (stream) TRY(check_context(parameters.func, stream->context, "the stream"));
  return submit("a launch", stream, what);
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
                        unsigned block_z, unsigned shared, CUstream stream, void **arguments, void **extra) {
  CUDA_KERNEL_NODE_PARAMS parameters = {function, x, y, z, block_x, block_y, block_z, shared, arguments, extra};
  return launch(parameters, false, stream);
}

CUresult cuLaunchCooperativeKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned block_x,
                                   unsigned block_y, unsigned block_z, unsigned shared, CUstream stream,
                                   void **arguments) {
  CUDA_KERNEL_NODE_PARAMS parameters = {function, x, y, z, block_x, block_y, block_z, shared, arguments};
  return launch(parameters, true, stream);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **arguments, void **extra) {
  for (unsigned i = 0; i < c->numAttrs; i++) /* That one only lets a kernel start early. */
    REQUIRE(c->attrs[i].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, CUDA_ERROR_NOT_SUPPORTED,
            "launch attribute %d is not modelled", c->attrs[i].id);
  return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ,
                        c->sharedMemBytes, c->hStream, arguments, extra);
}
