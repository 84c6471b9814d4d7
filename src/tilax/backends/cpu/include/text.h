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

enum { FLOAT_TEXT_BYTES = 40 };

COLD int exponent_of(const char *scientific) { return (int)strtod(__builtin_strchr(scientific, 'e') + 1, 0); }

/* XLA's threads take a subnormal number for zero, so these go by bits. */
COLD u64 size_bits(f64 x) {
  u64 bits;
  __builtin_memcpy(&bits, &x, sizeof bits);
  return bits << 1;
}

COLD f64 widen_exactly(f32 x) {
  u32 bits;
  __builtin_memcpy(&bits, &x, sizeof bits);
  return bits & 0x7f800000 ? x : (bits & 0x7fffff) * (bits >> 31 ? -0x1p-149 : 0x1p-149);
}

COLD int reads_back(const char *digits, f64 x, int single) {
  f64 back = strtod(digits, 0);
  if (!single) return size_bits(back) == size_bits(x);
  return abs_f64(x) <= 0x1p-126 ? abs_f64(back - x) < 0x1p-150 : (f32)back == x;
}

/* Writes, as %e does, the fewest digits that read back as a finite `x`. Returns how many follow the point. */
COLD int shortest_digits(char *digits, f64 x, int single) {
  for (int decimals = 0;; decimals++) {
    snprintf(digits, FLOAT_TEXT_BYTES, "%.*e", decimals, x);
    if (decimals == 16 || reads_back(digits, x, single)) return decimals;
    /* Above a power of two floats lie twice as far apart, so the next decimal may do where the nearest does not. */
    char *last = __builtin_strchr(digits, 'e') - 1;
    if (*last != '9' && (++*last, reads_back(digits, x, single))) return decimals;
  }
}

/* Those digits, laid out as NumPy does. */
#define FLOAT_TEXT(x, single) float_text((char[FLOAT_TEXT_BYTES]){0}, x, single)
COLD const char *float_text(char *digits, f64 x, int single) {
  if (x - x != 0) return x != x ? "nan" : x < 0 ? "-inf" : "inf";
  int decimals = shortest_digits(digits, x, single);
  if (!size_bits(x) || (abs_f64(x) >= 1e-4 && abs_f64(x) < (single ? 1e6 : 1e16))) {
    decimals -= exponent_of(digits);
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

/* A format spec of Python's, as `Layout` in tilax/formats.py has it. A char that is absent is 0, and a precision -1. */
typedef struct {
  const char *fill;
  char align, sign, group, kind;
  int drops_sign_of_zero, is_alternate, width, precision;
} format_spec;

enum { NUMBER_TEXT_BYTES = 1400 }; /* The longest precision, after the digits of the largest float. */

COLD void put_fill(text *t, const format_spec *s, int count) {
  while (count-- > 0) put(t, "%s", s->fill);
}

/* Signs, groups and pads a number. The first `whole` characters of `body` are the digits before its point. */
COLD void put_number(text *t, const format_spec *s, int is_negative, const char *prefix, const char *body, int whole,
                     int group_size) {
  const char *sign = is_negative ? "-" : s->sign == '+' ? "+" : s->sign ? " " : "";
  int others = __builtin_strlen(sign) + __builtin_strlen(prefix) + __builtin_strlen(body) - whole;
  int is_grouped = s->group && whole, digits = whole;
  if (is_grouped && s->align == '=' && !__builtin_strcmp(s->fill, "0"))
    while (others + digits + (digits - 1) / group_size < s->width) digits++;
  int padding = s->width - others - digits - (is_grouped ? (digits - 1) / group_size : 0);
  int before = s->align == '>' ? padding : s->align == '^' ? padding / 2 : 0, within = s->align == '=' ? padding : 0;
  put_fill(t, s, before);
  put(t, "%s%s", sign, prefix);
  put_fill(t, s, within);
  for (int left = digits; left > 0; left--) {
    put(t, "%c", left > whole ? '0' : body[whole - left]);
    if (is_grouped && left > 1 && (left - 1) % group_size == 0) put(t, "%c", s->group);
  }
  put(t, "%s", body + whole);
  put_fill(t, s, padding - before - within);
}

COLD void put_integer(text *t, const format_spec *s, u64 bits, int is_signed) {
  int is_negative = is_signed && (i64)bits < 0;
  int base = s->kind == 'b' ? 2 : s->kind == 'o' ? 8 : s->kind == 'x' || s->kind == 'X' ? 16 : 10;
  char digits[65], *end = digits + 64, *first = end, prefix[] = {'0', s->kind, 0};
  u64 rest = is_negative ? -bits : bits;
  *end = 0;
  do *--first = (s->kind == 'X' ? "0123456789ABCDEF" : "0123456789abcdef")[rest % base];
  while (rest /= base);
  put_number(t, s, is_negative, s->is_alternate && base != 10 ? prefix : "", first, end - first, base == 10 ? 3 : 4);
}

/* The kinds e and g, and no kind at all, for a finite `x` that is not negative. */
COLD void significant_text(char *body, const format_spec *s, char kind, f64 x) {
  int is_shortest = !kind && s->precision < 0, precision = s->precision < 0 ? 6 : s->precision;
  int wanted = kind == 'e' ? precision + 1 : precision ? precision : 1;
  char digits[NUMBER_TEXT_BYTES];
  if (is_shortest) shortest_digits(digits, x, 0);
  else snprintf(digits, sizeof digits, "%.*e", wanted - 1, x);
  int exponent = exponent_of(digits), count = 0;
  for (char *c = digits; *c != 'e'; c++)
    if (*c >= '0' && *c <= '9') digits[count++] = *c;
  if (kind != 'e' && !s->is_alternate)
    while (count > 1 && digits[count - 1] == '0') count--;
  int is_scientific = kind == 'e' || exponent < -4 || exponent >= (is_shortest ? 16 : kind ? wanted : wanted - 1);
  int point = is_scientific ? 1 : exponent + 1; /* How many of the digits come before it. */
  int least = point + (!kind && !is_scientific), last = count > least ? count : least;
  for (int n = point > 0 ? 0 : point - 1; n < last; n++) {
    *body++ = n >= 0 && n < count ? digits[n] : '0';
    if (n + 1 == point && (n + 1 < last || s->is_alternate)) *body++ = '.';
  }
  *body = 0;
  if (is_scientific) snprintf(body, 16, "e%+03d", exponent);
}

COLD void put_float(text *t, const format_spec *s, f64 x) {
  int is_upper = s->kind >= 'A' && s->kind <= 'Z', is_negative = x == x && __builtin_signbit(x);
  char kind = is_upper ? s->kind - 'A' + 'a' : s->kind, body[NUMBER_TEXT_BYTES];
  x = abs_f64(kind == '%' ? x * 100 : x);
  if (x - x != 0) snprintf(body, sizeof body, "%s", x != x ? "nan" : "inf");
  else if (kind != 'f' && kind != '%') significant_text(body, s, kind, x);
  else snprintf(body, sizeof body, s->is_alternate ? "%#.*f" : "%.*f", s->precision < 0 ? 6 : s->precision, x);
  int whole = __builtin_strspn(body, "0123456789"), size = __builtin_strlen(body);
  char after_zeros = body[__builtin_strspn(body, "0.")];
  if (s->drops_sign_of_zero && (!after_zeros || after_zeros == 'e')) is_negative = 0;
  for (char *c = body; is_upper && *c; c++)
    if (*c >= 'a') *c += 'A' - 'a';
  if (kind == '%') body[size] = '%', body[size + 1] = 0;
  put_number(t, s, is_negative, "", body, whole, 3);
}
