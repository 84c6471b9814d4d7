/* The contract between a generated CPU kernel and the handler that runs it. */
#include <stddef.h>
#include <stdint.h>

#define TX_ABI_VERSION 1
#define TX_ARENA_ALIGNMENT 4096

typedef struct tx_call tx_call;

/* One iteration of a parallel loop. `arena` is the running thread's own scratch. Returns nonzero after `fail`. */
typedef int tx_task(tx_call *call, const void *closure, int64_t iteration, char *arena);

struct tx_call {
  /* The inputs, then the outputs. An aliased output repeats its input's address. */
  void *const *buffers;
  /* Runs iterations 0 to count - 1, which threads take in rising order, and returns nonzero if any failed.
     `cost` estimates the cycles of one iteration: a loop too small to repay a wake-up stays on this thread.
     Tasks never call it. */
  int (*parallel)(tx_call *call, tx_task *task, const void *closure, int64_t count, int64_t cost);
  /* Records the report of a fault, and returns 1. Among a loop's faults, the lowest iteration's is kept. */
  int (*fail)(tx_call *call, const char *report);
  /* Writes one whole line to standard output. */
  void (*print)(tx_call *call, const char *text, size_t size);
  /* Only a team has the rest. `wait` returns nonzero if any member has failed. `site` says where it is, or is empty. */
  void (*signal)(tx_call *call, int32_t *count, int32_t amount);
  int (*wait)(tx_call *call, int32_t *count, int32_t needed, int32_t taken, const char *site);
  void *(*peer)(tx_call *call, int32_t device, int64_t slot); /* `buffers[slot]` of that device. */
};

/* What a kernel's library exports, under the name `tx_kernel`. */
typedef struct {
  int64_t abi_version;
  int64_t main_bytes; /* Scratch for `main`. It is apart from every task's, and tasks may be given pointers into it. */
  int64_t task_bytes;
  int (*main)(tx_call *call, char *arena);
  /* Unless `cores` is 0, `main` runs that many times at once on each device. The int32 in `buffers[rank_slot]` is
     `device * cores` when XLA passes it, and each run sees its core added. */
  int64_t cores, devices, rank_slot;
} tx_kernel_info;

/* A library may also export `const char tx_signature[]`, which ffi_buffers.h describes. Those of 0.1.0 do not. */
