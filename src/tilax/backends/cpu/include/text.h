/* The text of prints and of faults. Each is one call with a format, as a kernel may have hundreds. */
#include <stdarg.h>

int snprintf(char *, size_t, const char *, ...);
int vasprintf(char **, const char *, va_list);
double strtod(const char *, char **);
void *realloc(void *, size_t);
void free(void *);

#define UNLIKELY(x) __builtin_expect((x) != 0, 0)
#define COLD static __attribute__((noinline, cold, unused))

INLINE int first_lane(vmask m) {
  int l = 0;
  while (!m[l]) l++;
  return l;
}

/* The fewest digits that read back as `x`, laid out as NumPy does. */
enum { FLOAT_TEXT_BYTES = 40 };
#define FLOAT_TEXT(x, single) float_text((char[FLOAT_TEXT_BYTES]){0}, x, single)
COLD const char *float_text(char *digits, f64 x, int single) {
  if (x - x != 0) return x != x ? "nan" : x < 0 ? "-inf" : "inf";
  int decimals = 0;
  for (; decimals < 17; decimals++) {
    snprintf(digits, FLOAT_TEXT_BYTES, "%.*e", decimals, x);
    f64 back = strtod(digits, 0);
    if ((single ? (f32)back : back) == x) break;
  }
  if (x == 0 || (abs_f64(x) >= 1e-4 && abs_f64(x) < (single ? 1e6 : 1e16))) {
    decimals -= (int)strtod(__builtin_strchr(digits, 'e') + 1, 0);
    snprintf(digits, FLOAT_TEXT_BYTES, "%.*f", decimals > 0 ? decimals : 1, x);
  }
  return digits;
}

COLD void fail(tx_call *call, const char *format, ...) {
  char *report;
  va_list values;
  va_start(values, format);
  if (vasprintf(&report, format, values) < 0) report = 0;
  va_end(values);
  call->fail(call, report ? report : "The kernel failed, and there is no memory left for its report.");
  free(report);
}

/* A line that is being printed. If memory runs out, it lacks parts. */
typedef struct {
  char *data;
  size_t size, room;
} text;

COLD void put(text *t, const char *format, ...) {
  char *part;
  va_list values;
  va_start(values, format);
  int size = vasprintf(&part, format, values);
  va_end(values);
  if (size < 0) return;
  size_t needed = t->size + size;
  char *grown = needed > t->room ? realloc(t->data, 2 * needed) : 0;
  if (grown) t->data = grown, t->room = 2 * needed;
  if (size && needed <= t->room) __builtin_memcpy(t->data + t->size, part, size), t->size = needed;
  free(part);
}

COLD void print_text(tx_call *call, text *t) {
  call->print(call, t->data ? t->data : "", t->size);
  free(t->data);
}
