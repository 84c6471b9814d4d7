/* What the printed loops need besides arithmetic and accesses. */

#define EXCHANGE(a, b) ({ __typeof__(a) held = a; a = b; b = held; })

/* For a routine whose vectors take turns. GCC otherwise keeps the order of the source on x86, and before version 12
   this attribute would also undo the flags that it was given. */
#if defined(__x86_64__) && !defined(__clang__) && __GNUC__ >= 12
#define SCHEDULED __attribute__((optimize("schedule-insns", "sched-pressure")))
#else
#define SCHEDULED
#endif
