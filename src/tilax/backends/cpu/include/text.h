/* The text of prints and of faults. */

int snprintf(char *, size_t, const char *, ...);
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

/* If memory runs out, the text ends early. */
typedef struct {
  char *data;
  size_t size, room;
} text;

COLD void put_string(text *t, const char *s) {
  size_t size = __builtin_strlen(s);
  if (t->size + size >= t->room) {
    char *grown = realloc(t->data, 2 * (t->size + size) + 64);
    if (!grown) return;
    t->data = grown, t->room = 2 * (t->size + size) + 64;
  }
  __builtin_memcpy(t->data + t->size, s, size + 1);
  t->size += size;
}

#define DEFINE_PUT(name, T, format)           \
  COLD void put_##name(text *t, T x) {        \
    char digits[32];                          \
    snprintf(digits, sizeof digits, format, x); \
    put_string(t, digits);                    \
  }
DEFINE_PUT(signed, long long, "%lld") DEFINE_PUT(unsigned, unsigned long long, "%llu")
INLINE void put_bool(text *t, mask x) { put_string(t, x ? "True" : "False"); }

/* The fewest digits that read back as `x`, laid out as NumPy does. */
COLD void put_float(text *t, f64 x, int single) {
  if (x - x != 0) return put_string(t, x != x ? "nan" : x < 0 ? "-inf" : "inf");
  char digits[40];
  int decimals = 0;
  for (; decimals < 17; decimals++) {
    snprintf(digits, sizeof digits, "%.*e", decimals, x);
    f64 back = strtod(digits, 0);
    if ((single ? (f32)back : back) == x) break;
  }
  if (x == 0 || (abs_f64(x) >= 1e-4 && abs_f64(x) < (single ? 1e6 : 1e16))) {
    decimals -= (int)strtod(__builtin_strchr(digits, 'e') + 1, 0);
    snprintf(digits, sizeof digits, "%.*f", decimals > 0 ? decimals : 1, x);
  }
  put_string(t, digits);
}

COLD void print_text(tx_call *call, text *t) {
  call->print(call, t->data ? t->data : "", t->size);
  free(t->data);
}

COLD int fail_with(tx_call *call, text *t) {
  call->fail(call, t->data ? t->data : "The kernel failed, and there is no memory left for its report.");
  free(t->data);
  return 1;
}
