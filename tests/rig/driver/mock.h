/* What the parts of the mock driver share. cuda.h gives each function its real signature and versioned name. */
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda.h"

enum { MAX_DEVICES = 8, MAX_PARAMETERS = 1024, HOST = -1 };

/* Fails a call, and says why on standard error. `cuGetErrorString` then gives the same text. */
__attribute__((format(printf, 2, 3))) CUresult refuse(CUresult status, const char *format, ...);
CUresult unmodelled(const char *name);

#define REQUIRE(condition, status, ...) \
  if (!(condition)) return refuse(status, __VA_ARGS__)

#define TRY(call)              \
  do {                         \
    CUresult status = (call);  \
    if (status) return status; \
  } while (0)

#define NEW(type, ...) ((type *)memcpy(malloc(sizeof(type)), &(type){__VA_ARGS__}, sizeof(type)))

/* Devices. Each has one context. */

struct CUctx_st {
  int device, capability;
};

extern int device_count, driver_version;
extern struct CUctx_st contexts[MAX_DEVICES];
CUresult current_context(const char *caller, CUcontext *context);
int most_shared_bytes(CUcontext context);

/* Memory. */

typedef struct {
  int64_t address, size, device; /* Pinned memory has the device HOST. */
} allocation;

bool find_allocation(const void *address, size_t size, allocation *found);
allocation *list_allocations(int *count); /* The caller frees it. */

/* Code. */

struct CUmod_st {
  CUcontext context;
  int number; /* Among those that kernels.py has read. */
};

struct CUfunc_st {
  CUmodule module;
  char *name;
  int shared_limit, parameter_count, parameter_sizes[MAX_PARAMETERS];
};

/* Work, which a stream either does at once or adds to the graph that it is capturing. */

typedef struct CUgraphNode_st {
  enum { NOTHING, LAUNCH, COPY, FILL, GRAPH } kind;
  CUgraphNode origin; /* In a copy of a graph, the node that this one was copied from. */
  union {
    struct {
      CUfunction function;
      unsigned sizes[7]; /* Of the grid, of a block, and of shared memory. */
      bool cooperative;
      char *arguments; /* End to end. */
    } launch;
    struct {
      void *to;
      const void *from;
      size_t bytes;
    } copy;
    struct {
      char *to;
      size_t count, element_bytes;
      unsigned value;
    } fill;
    CUgraph graph;
  };
} work;

struct CUgraph_st {
  size_t count;
  CUgraphNode *nodes;
};

struct CUstream_st {
  CUcontext context;
  CUgraph capture;
  bool is_spoiled; /* A refused call invalidates the capture. */
};

CUresult submit(const char *caller, CUstream stream, work what);
CUresult perform(const work *what, CUstream stream);
CUresult perform_launch(const work *what, CUstream stream);
CUresult describe_launch(const CUDA_KERNEL_NODE_PARAMS *parameters, bool cooperative, work *what);
CUgraphNode add_node(CUgraph graph, work what);
CUresult outside_capture(const char *caller); /* Refuses while this thread is capturing. */

/* What kernels.py fills in. `note` is set only while a test records the calls. */

typedef struct {
  CUresult (*load)(const void *image, int capability, int driver_version, int *module);
  CUresult (*describe)(int module, const char *name, int *count, int *sizes);
  CUresult (*read_global)(int module, const char *name, size_t *size, void *to);
  CUresult (*execute)(int module, const char *name, const unsigned *sizes, bool cooperative, const char *arguments,
                      CUstream stream, int device, const allocation *allocations, int count);
  CUresult (*note)(const char *call, size_t bytes, CUstream stream);
} python_hooks;

extern python_hooks python;

static inline CUresult note(const char *call, size_t bytes, CUstream stream) {
  return python.note ? python.note(call, bytes, stream) : CUDA_SUCCESS;
}
