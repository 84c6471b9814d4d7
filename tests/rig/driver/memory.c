/* Allocations, copies and fills. Device memory is host memory, and no address is given out twice. */
#include <pthread.h>
#include <sys/mman.h>

#include "mock.h"

static const size_t ARENA_BYTES = 1ul << 40, DEVICE_BYTES = 16ul << 30, MOST_POISONED = 16 << 20;
enum { PAGE = 4096, GRANULARITY = 256, POISON = 0xcd };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static allocation *live;
static int live_count;

/* Whole pages, with an unused one before the next reservation. */
static CUresult reserve(size_t size, CUdeviceptr *address) {
  static char *arena;
  static size_t used;
  pthread_mutex_lock(&lock);
  if (!arena)
    arena = mmap(NULL, ARENA_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  bool fits = arena != MAP_FAILED && size <= DEVICE_BYTES && used + size < ARENA_BYTES;
  if (fits) {
    *address = (CUdeviceptr)arena + used;
    used += (size / PAGE + 2) * PAGE;
  }
  pthread_mutex_unlock(&lock);
  REQUIRE(fits, CUDA_ERROR_OUT_OF_MEMORY, "there is no room for %zu bytes", size);
  return CUDA_SUCCESS;
}

/* Fresh memory is not zero, so that a kernel cannot count on that. */
static CUresult begin_life(CUdeviceptr address, size_t size, int device) {
  memset((void *)address, POISON, size < MOST_POISONED ? size : MOST_POISONED);
  pthread_mutex_lock(&lock);
  live = realloc(live, (live_count + 1) * sizeof *live);
  live[live_count++] = (allocation){address, size, device};
  pthread_mutex_unlock(&lock);
  return CUDA_SUCCESS;
}

static CUresult end_life(CUdeviceptr address) {
  int64_t size = -1;
  pthread_mutex_lock(&lock);
  for (int i = 0; i < live_count && size < 0; i++)
    if (live[i].address == (int64_t)address) {
      size = live[i].size;
      live[i] = live[--live_count];
    }
  pthread_mutex_unlock(&lock);
  REQUIRE(size >= 0, CUDA_ERROR_INVALID_VALUE, "no allocation starts at %#llx", address);
  madvise((void *)address, size, MADV_DONTNEED);
  return CUDA_SUCCESS;
}

bool find_allocation(const void *address, size_t size, allocation *found) {
  int64_t start = (int64_t)address, end = start + size;
  bool is_found = false;
  pthread_mutex_lock(&lock);
  for (int i = 0; i < live_count && !is_found; i++) {
    *found = live[i];
    is_found = found->address <= start && end <= found->address + found->size;
  }
  pthread_mutex_unlock(&lock);
  return is_found;
}

allocation *list_allocations(int *count) {
  pthread_mutex_lock(&lock);
  *count = live_count;
  allocation *copy = memcpy(calloc(live_count + 1, sizeof *live), live, live_count * sizeof *live);
  pthread_mutex_unlock(&lock);
  return copy;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
  *bytes = DEVICE_BYTES;
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *available, size_t *total) {
  *available = *total = DEVICE_BYTES;
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
  CUcontext context;
  TRY(outside_capture(__func__));
  TRY(current_context(__func__, &context));
  TRY(reserve(size, address));
  return begin_life(*address, size, context->device);
}

CUresult cuMemFree(CUdeviceptr address) {
  TRY(outside_capture(__func__));
  return address ? end_life(address) : CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **address, size_t size, unsigned flags) {
  TRY(outside_capture(__func__));
  TRY(reserve(size, (CUdeviceptr *)address));
  return begin_life((CUdeviceptr)*address, size, HOST);
}

CUresult cuMemFreeHost(void *address) { return cuMemFree((CUdeviceptr)address); }

/* Virtual memory. A handle is the number of its device plus one, and can be mapped only once. */

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
  *bytes = GRANULARITY; /* Far finer than a real one, so that little lies between the end of an array and a fault. */
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr wish,
                             unsigned long long flags) {
  REQUIRE(alignment <= PAGE, CUDA_ERROR_NOT_SUPPORTED, "an alignment of %zu is not modelled", alignment);
  return reserve(size, address);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
  *handle = properties->location.id + 1;
  return outside_capture(__func__);
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
  return begin_life(address, size, handle - 1);
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) { return end_life(address); }

CUresult cuPointerGetAttribute(void *answer, CUpointer_attribute attribute, CUdeviceptr address) {
  allocation found;
  if (!find_allocation((void *)address, 1, &found)) return CUDA_ERROR_INVALID_VALUE; /* How callers find that out. */
  int device = found.device == HOST ? 0 : found.device;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT: *(CUcontext *)answer = &contexts[device]; break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)answer = device; break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: *(CUdeviceptr *)answer = found.address; break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: *(size_t *)answer = found.size; break;
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: *(int *)answer = 0; break;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      *(int *)answer = found.device == HOST ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
      break;
    default: return refuse(CUDA_ERROR_NOT_SUPPORTED, "pointer attribute %d is not modelled", attribute);
  }
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **answers, CUdeviceptr address) {
  allocation found;
  bool is_allocated = find_allocation((void *)address, 1, &found);
  for (unsigned i = 0; i < count; i++)
    if (is_allocated) TRY(cuPointerGetAttribute(answers[i], attributes[i], address));
    else memset(answers[i], 0, attributes[i] == CU_POINTER_ATTRIBUTE_CONTEXT ? sizeof(CUcontext) : sizeof(int));
  return CUDA_SUCCESS;
}

/* Copies and fills. */

static CUresult check_allocated(const char *caller, CUdeviceptr address, size_t bytes) {
  allocation found;
  REQUIRE(!bytes || find_allocation((void *)address, bytes, &found), CUDA_ERROR_INVALID_VALUE,
          "%s: the %zu bytes at %#llx are not within an allocation", caller, bytes, address);
  return CUDA_SUCCESS;
}

static CUresult check_on_host(const char *caller, const void *address, CUstream stream) {
  allocation found;
  bool is_allocated = find_allocation(address, 1, &found);
  REQUIRE(!is_allocated || found.device == HOST, CUDA_ERROR_INVALID_VALUE, "%s: %p is on a device", caller, address);
  REQUIRE(is_allocated || !stream || !stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
          "%s of pageable memory during a capture", caller);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
  TRY(check_allocated(__func__, to, bytes));
  TRY(check_on_host(__func__, from, stream));
  TRY(note("to device", bytes, stream));
  return submit(__func__, stream, (work){COPY, .copy = {(void *)to, from, bytes}});
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
  TRY(check_allocated(__func__, from, bytes));
  TRY(check_on_host(__func__, to, stream));
  TRY(note("to host", bytes, stream));
  return submit(__func__, stream, (work){COPY, .copy = {to, (void *)from, bytes}});
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  TRY(check_allocated(__func__, to, bytes));
  TRY(check_allocated(__func__, from, bytes));
  return submit(__func__, stream, (work){COPY, .copy = {(void *)to, (void *)from, bytes}});
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return submit(__func__, stream, (work){COPY, .copy = {(void *)to, (void *)from, bytes}});
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context, size_t bytes,
                           CUstream stream) {
  return cuMemcpyDtoDAsync(to, from, bytes, stream);
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes) {
  return cuMemcpyHtoDAsync(to, from, bytes, NULL);
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) { return cuMemcpyDtoHAsync(to, from, bytes, NULL); }

static CUresult fill(const char *caller, CUdeviceptr to, unsigned value, size_t element_bytes, size_t count,
                     CUstream stream) {
  TRY(check_allocated(caller, to, count * element_bytes));
  TRY(note("fill", count * element_bytes, stream));
  return submit(caller, stream, (work){FILL, .fill = {(char *)to, count, element_bytes, value}});
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
  return fill(__func__, to, value, 1, count, stream);
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  return fill(__func__, to, value, 4, count, stream);
}
