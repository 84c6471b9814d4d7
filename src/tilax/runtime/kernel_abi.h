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
};

/* What a kernel's library exports, under the name `tx_kernel`. */
typedef struct {
  int64_t abi_version;
  int64_t main_bytes; /* Scratch for `main`. It is apart from every task's, and tasks may be given pointers into it. */
  int64_t task_bytes;
  int (*main)(tx_call *call, char *arena);
} tx_kernel_info;
