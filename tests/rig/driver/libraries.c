/* The little that XLA needs of CUDA's runtime library, NVML and cuDNN. Its loader fails any other call. */
#include "mock.h"

int cudaRuntimeGetVersion(int *version) {
  *version = 13000;
  return 0;
}

int cudaDriverGetVersion(int *version) { return cuDriverGetVersion(version); }
int cudaGetDeviceCount(int *count) { return cuDeviceGetCount(count); }
int cudaGetDevice(int *device) { return cuCtxGetDevice(device); }
int cudaSetDevice(int device) { return cuCtxSetCurrent(&contexts[device]); }
int cudaGetLastError(void) { return 0; }
int cudaPeekAtLastError(void) { return 0; }
const char *cudaGetErrorString(int status) { return "the mock has no such function"; }
const char *cudaGetErrorName(int status) { return "cudaErrorOfTheMock"; }

int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int direction, CUstream stream) {
  return cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, bytes, stream);
}

int cudaStreamSynchronize(CUstream stream) { return cuStreamSynchronize(stream); }

/* The plugin registers its precompiled kernels as it loads. They hold no PTX, and cannot be launched. */
void *__cudaRegisterFatBinary(void *image) { return image; }
void __cudaRegisterFatBinaryEnd(void) {}
void __cudaUnregisterFatBinary(void) {}
void __cudaRegisterFunction(void) {}
void __cudaRegisterVar(void) {}

int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(int *count) { return cuDeviceGetCount(count); }
const char *nvmlErrorString(int status) { return cudaGetErrorString(status); }

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
  snprintf(text, size, "580.0.0");
  return 0;
}

/* JAX 0.10 compiles nothing until it has a handle of a recent cuDNN. */
int cudnnGetProperty(int part, int *value) {
  *value = (int[]){9, 99, 0}[part];
  return 0;
}

int cudnnCreate(void **handle) {
  *handle = malloc(1);
  return 0;
}

int cudnnDestroy(void *handle) {
  free(handle);
  return 0;
}
