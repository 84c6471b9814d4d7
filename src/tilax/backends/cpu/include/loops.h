/* What the printed loops need besides arithmetic and accesses. */

#define EXCHANGE(a, b) ({ __typeof__(a) held = a; a = b; b = held; })
