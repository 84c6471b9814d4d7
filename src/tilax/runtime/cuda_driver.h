/* NVIDIA's driver, opened at run time, and what code it can load. Every call into it returns 0 for success. */
#include <dlfcn.h>
#include <elf.h>
#include <pthread.h>
#include <stdint.h>

#include "ffi_support.h"

/* A version of CUDA is 1000 * major + 10 * minor. */
#define MAJOR_AND_MINOR(version) (version) / 1000, (version) % 1000 / 10

enum { SM_COUNT = 16, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, MOST_SHARED_BYTES = 97 };
enum { MAX_DYNAMIC_SHARED_BYTES = 8, PREFER_SHARED = 1, L2_PROMOTION_128_BYTES = 2 };
enum { TYPE_UINT8 = 0, TYPE_UINT16 = 1, TYPE_UINT32 = 2, TYPE_UINT64 = 4 };
enum { OUT_OF_MEMORY = 2 };

typedef struct {
  _Alignas(128) uint64_t opaque[16];
} tensor_map;

#define DRIVER_FUNCTIONS(X)                                                                                       \
  X(cuDriverGetVersion, int *)                                                                                    \
  X(cuGetErrorString, int, const char **)                                                                         \
  X(cuStreamIsCapturing, void *, int *)                                                                           \
  X(cuCtxGetCurrent, void **)                                                                                     \
  X(cuStreamGetCtx, void *, void **)                                                                              \
  X(cuCtxPushCurrent_v2, void *)                                                                                  \
  X(cuCtxPopCurrent_v2, void **)                                                                                  \
  X(cuCtxGetDevice, int *)                                                                                        \
  X(cuDeviceGetAttribute, int *, int, int)                                                                        \
  X(cuModuleLoadData, void **, const void *)                                                                      \
  X(cuModuleGetFunction, void **, void *, const char *)                                                           \
  X(cuFuncSetCacheConfig, void *, int)                                                                            \
  X(cuFuncSetAttribute, void *, int, int)                                                                         \
  X(cuTensorMapEncodeTiled, tensor_map *, int, uint32_t, void *, const uint64_t *, const uint64_t *,              \
    const uint32_t *, const uint32_t *, int, int, int, int)                                                       \
  X(cuLaunchKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, \
    void **)                                                                                                      \
  X(cuLaunchCooperativeKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, \
    void **)                                                                                                      \
  X(cuMemsetD8Async, void *, unsigned char, size_t, void *)                                                       \
  X(cuMemcpyDtoHAsync_v2, void *, void *, size_t, void *)                                                         \
  X(cuMemcpyHtoDAsync_v2, void *, void *, size_t, void *)                                                         \
  X(cuStreamSynchronize, void *)

#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
static struct {
  DRIVER_FUNCTIONS(DECLARE)
  int version;
  char problem[512]; /* Empty once the driver is open. */
} driver;

static void open_driver(void) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
#define FIND(name, ...) &&(*(void **)&driver.name = dlsym(library, #name))
  if (!(library DRIVER_FUNCTIONS(FIND))) snprintf(driver.problem, sizeof driver.problem, "%s", dlerror());
  if (driver.cuDriverGetVersion) driver.cuDriverGetVersion(&driver.version);
}

static XLA_FFI_Error *require_driver(const XLA_FFI_CallFrame *frame) {
  static pthread_once_t opened = PTHREAD_ONCE_INIT;
  pthread_once(&opened, open_driver);
  if (!*driver.problem) return NULL;
  char age[64] = "";
  if (driver.version) snprintf(age, sizeof age, ", which is for CUDA %d.%d", MAJOR_AND_MINOR(driver.version));
  return tx_error(frame, XLA_FFI_Error_Code_FAILED_PRECONDITION,
                  "tilax.SetupError: Tilax could not use NVIDIA's driver%s.\nCause: %s\n"
                  "Fix: Install a driver for CUDA 12 or later, with libcuda.so.1 on the library path.",
                  age, driver.problem);
}

static const char *error_text(int status) {
  const char *text = NULL;
  driver.cuGetErrorString(status, &text);
  return text ? text : "unknown";
}

static XLA_FFI_Error *driver_error(const XLA_FFI_CallFrame *frame, const char *call, int status) {
  return tx_error(frame, XLA_FFI_Error_Code_INTERNAL, "Tilax's call to %s failed with CUDA error %d: %s.", call,
                  status, error_text(status));
}

#define TRY(name, ...)                                     \
  do {                                                     \
    int status = driver.name(__VA_ARGS__);                 \
    if (status) return driver_error(frame, #name, status); \
  } while (0)

/* The context of `stream`. Some drivers refuse to tell during a capture, when XLA has made it the current one. */
static XLA_FFI_Error *context_of(const XLA_FFI_CallFrame *frame, void *stream, void **context) {
  int is_capturing;
  TRY(cuStreamIsCapturing, stream, &is_capturing);
  if (is_capturing) TRY(cuCtxGetCurrent, context);
  else TRY(cuStreamGetCtx, stream, context);
  return NULL;
}

static XLA_FFI_Error *device_attribute(const XLA_FFI_CallFrame *frame, int attribute, int *value) {
  int device;
  TRY(cuCtxGetDevice, &device);
  TRY(cuDeviceGetAttribute, value, attribute, device);
  return NULL;
}

#define COMPILE_AGAIN                                                                                               \
  "Fix: Trace or export the program again on the kind of GPU that will run it. On a machine with several kinds, " \
  "choose one with CUDA_VISIBLE_DEVICES or jax.default_device."

/* Whether the current GPU can run code for the capability `code`. */
static XLA_FFI_Error *check_capability(const XLA_FFI_CallFrame *frame, int code) {
  int major, minor;
  XLA_FFI_Error *error = device_attribute(frame, CAPABILITY_MAJOR, &major);
  if (error || (error = device_attribute(frame, CAPABILITY_MINOR, &minor))) return error;
  /* From 9.0 on, Triton uses instructions that only that one architecture has. */
  if (major * 10 + minor == code || (code < 90 && major == code / 10 && minor > code % 10)) return NULL;
  if (major < 8)
    return tx_error(frame, XLA_FFI_Error_Code_FAILED_PRECONDITION,
                    "tilax.SetupError: This GPU, of compute capability %d.%d, is too old for Tilax.\n"
                    "Fix: Use one of capability 8.0 (Ampere) or later, or set JAX_PLATFORMS=cpu.",
                    major, minor);
  return tx_error(frame, XLA_FFI_Error_Code_FAILED_PRECONDITION,
                  "tilax.SetupError: This kernel was compiled for compute capability %d.%d, and this GPU has %d.%d.\n"
                  COMPILE_AGAIN, code / 10, code % 10, major, minor);
}

/* A GPU that has the right instructions may still be smaller than the one that a kernel was compiled for. */
static XLA_FFI_Error *check_room(const XLA_FFI_CallFrame *frame, int attribute, int64_t needed, const char *what) {
  int available;
  XLA_FFI_Error *error = device_attribute(frame, attribute, &available);
  if (error || needed <= available) return error;
  return tx_error(frame, XLA_FFI_Error_Code_FAILED_PRECONDITION,
                  "tilax.SetupError: This kernel was compiled to use %lld %s, and this GPU has %d.\n" COMPILE_AGAIN,
                  (long long)needed, what, available);
}

/* The version of CUDA whose assembler made a cubin, or 0 if it does not say. */
static int toolkit_of(const char *cubin, size_t size) {
  Elf64_Ehdr head;
  if (size < sizeof head || memcmp(cubin, ELFMAG, SELFMAG)) return 0;
  memcpy(&head, cubin, sizeof head);
  if (head.e_ident[EI_ABIVERSION] < 8) return head.e_version / 10 * 1000 + head.e_version % 10 * 10;
  /* Later formats have a note with the assembler's banner. */
  if (head.e_shoff > size || head.e_shnum > (size - head.e_shoff) / sizeof(Elf64_Shdr)) return 0;
  for (int i = 0; i < head.e_shnum; i++) {
    Elf64_Shdr note;
    memcpy(&note, cubin + head.e_shoff + i * sizeof note, sizeof note);
    if (note.sh_type != SHT_NOTE || note.sh_offset > size || note.sh_size > size - note.sh_offset) continue;
    const char *start = cubin + note.sh_offset, *banner = memmem(start, note.sh_size, "release ", 8);
    bool is_terminated = banner && memchr(banner, 0, start + note.sh_size - banner);
    int major, minor;
    if (is_terminated && sscanf(banner, "release %3d.%2d", &major, &minor) == 2) return 1000 * major + 10 * minor;
  }
  return 0;
}

/* A driver loads the code of any toolkit up to its own major version, unless that code uses a later feature. */
static XLA_FFI_Error *load_module(const XLA_FFI_CallFrame *frame, const char *cubin, size_t size, void **module) {
  int toolkit = toolkit_of(cubin, size);
  if (toolkit / 1000 > driver.version / 1000)
    return tx_error(frame, XLA_FFI_Error_Code_FAILED_PRECONDITION,
                    "tilax.SetupError: NVIDIA's driver is too old for this kernel.\n"
                    "Cause: The driver is for CUDA %d.%d, and Triton built the kernel with CUDA %d.%d.\n"
                    "Fix: Install a driver for CUDA %d or later. Or install Triton 3.6, which builds with CUDA 12, "
                    "and trace or export the program again.",
                    MAJOR_AND_MINOR(driver.version), MAJOR_AND_MINOR(toolkit), toolkit / 1000);
  void *aligned = malloc(size);
  if (!aligned) return tx_error(frame, XLA_FFI_Error_Code_RESOURCE_EXHAUSTED, "Tilax ran out of memory.");
  int status = driver.cuModuleLoadData(module, memcpy(aligned, cubin, size));
  free(aligned);
  if (!status) return NULL;
  if (toolkit <= driver.version || status == OUT_OF_MEMORY) return driver_error(frame, "cuModuleLoadData", status);
  return tx_error(frame, XLA_FFI_Error_Code_FAILED_PRECONDITION,
                  "tilax.SetupError: NVIDIA's driver could not load this kernel, with CUDA error %d: %s.\n"
                  "Cause: It may be too old. It is for CUDA %d.%d, and Triton built the kernel with CUDA %d.%d.\n"
                  "Fix: Install a driver for CUDA %d.%d or later.",
                  status, error_text(status), MAJOR_AND_MINOR(driver.version), MAJOR_AND_MINOR(toolkit),
                  MAJOR_AND_MINOR(toolkit));
}
