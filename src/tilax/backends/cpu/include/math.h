/* Rounding, square roots, and the steps that the other math headers are built from. All that differs between
   instruction sets is here. docs/numerics.md gives the error bounds.

   The thread may or may not flush subnormals, so no normal result may depend on a subnormal intermediate. */

#define INFINITE __builtin_inff()
#define NOT_A_NUMBER __builtin_nanf("")

/* Adding one of these rounds a small number to an integer, and leaves that integer in the low bits. */
#define ROUNDER_32 0x1.8p23f
#define ROUNDER_64 0x1.8p52

#define HORNER(T, coefficients, x)                                                \
  ({                                                                              \
    enum { last = sizeof coefficients / sizeof *coefficients - 1 };               \
    T at = (x), sum = coefficients[last] - (T){0};                                \
    _Pragma("GCC unroll 16") for (int k = last - 1; k >= 0; k--)                  \
      sum = fma_##T(sum, at, coefficients[k] - (T){0});                           \
    sum;                                                                          \
  })

/* The same in pairs of terms, which halves the chain of dependent steps. With only 8 lanes or fewer to an instruction,
   that chain fills a core's scheduler before its multipliers are busy. */
#ifdef HAS_AVX512
#define POLYNOMIAL(coefficients, x) HORNER(vf32, coefficients, x)
#else
#define TERM_PAIR(coefficients, k, last) \
  (k < last ? affine(at, coefficients[k + (k < last)], coefficients[k]) : splat_f32(coefficients[k]))
#define POLYNOMIAL(coefficients, x)                                                         \
  ({                                                                                        \
    enum { last = sizeof coefficients / sizeof *coefficients - 1, top = last / 2 * 2 };     \
    vf32 at = (x), square = at * at, sum = TERM_PAIR(coefficients, top, last);              \
    _Pragma("GCC unroll 8") for (int k = top - 2; k >= 0; k -= 2)                           \
      sum = fma_vf32(sum, square, TERM_PAIR(coefficients, k, last));                        \
    sum;                                                                                    \
  })
#endif

/* x * factor + addend. */
INLINE vf32 affine(vf32 x, f32 factor, f32 addend) { return fma_vf32(x, splat_f32(factor), splat_f32(addend)); }

/* `magnitude`, whose sign bit is clear, with the sign of x. */
INLINE vf32 with_sign(vf32 magnitude, vf32 x) { return (vf32)((vi32)magnitude | ((vi32)x & INT32_MIN)); }
INLINE vf32 negate_if(vmask m, vf32 x) { return (vf32)((vi32)x ^ (m & INT32_MIN)); }
INLINE vmask sign_is_set(vf32 x) { return (vi32)x >> 31; }
INLINE hf64 select_hf64(hi64 m, hf64 a, hf64 b) { return (hf64)((m & (hi64)a) | (~m & (hi64)b)); }

/* Defines name_vf64 from name_hf64. */
#define DEFINE_BY_HALVES(LINKAGE, name)                               \
  LINKAGE vf64 name##_vf64(vf64 x) {                                  \
    union { vf64 whole; hf64 half[2]; } y = {x};                      \
    y.half[0] = name##_hf64(y.half[0]);                               \
    y.half[1] = name##_hf64(y.half[1]);                               \
    return y.whole;                                                   \
  }

#if defined(HAS_AVX512)
#define FLOAT_REGISTER "v"
#define ROUND_INSTRUCTION "vrndscale"
#elif defined(__aarch64__)
#define FLOAT_REGISTER "w"
#else
#define FLOAT_REGISTER "x"
#define ROUND_INSTRUCTION "vround"
#endif
#define INSTRUCTION_1(text, a) \
  ({ __typeof__(a) out; __asm__(text : "=" FLOAT_REGISTER(out) : FLOAT_REGISTER(a)); out; })
#define INSTRUCTION_2(text, a, b) \
  ({ __typeof__(a) out; __asm__(text : "=" FLOAT_REGISTER(out) : FLOAT_REGISTER(a), FLOAT_REGISTER(b)); out; })
#define DEFINE_INSTRUCTION(name, text_32, text_64)                       \
  INLINE vf32 name##_vf32(vf32 x) { return INSTRUCTION_1(text_32, x); }  \
  INLINE hf64 name##_hf64(hf64 x) { return INSTRUCTION_1(text_64, x); }

/* round_even, floor and ceil. */

#if defined(__AVX__)
#define DEFINE_ROUNDING(name, mode) \
  DEFINE_INSTRUCTION(name, ROUND_INSTRUCTION "ps $" #mode ", %1, %0", ROUND_INSTRUCTION "pd $" #mode ", %1, %0")
DEFINE_ROUNDING(round_even, 8) DEFINE_ROUNDING(floor, 9) DEFINE_ROUNDING(ceil, 10)
#elif defined(__aarch64__)
#define DEFINE_ROUNDING(name, text) DEFINE_INSTRUCTION(name, text " %0.4s, %1.4s", text " %0.2d, %1.2d")
DEFINE_ROUNDING(round_even, "frintn") DEFINE_ROUNDING(floor, "frintm") DEFINE_ROUNDING(ceil, "frintp")
#else
#define DEFINE_ROUNDINGS(T, I, SIGN, WHOLE) /* Floats from WHOLE up are integers. */ \
  INLINE T round_even_##T(T x) {                                                     \
    T a = (T)((I)x & ~SIGN), shift = (T)((I)(a < WHOLE) & (I)((T){0} + WHOLE));      \
    return (T)((I)(a + shift - shift) | ((I)x & SIGN));                              \
  }                                                                                  \
  INLINE T floor_##T(T x) {                                                          \
    T nearest = round_even_##T(x);                                                   \
    return nearest - (T)((I)(nearest > x) & (I)((T){0} + 1));                        \
  }                                                                                  \
  INLINE T ceil_##T(T x) { return -floor_##T(-x); }
DEFINE_ROUNDINGS(vf32, vi32, INT32_MIN, 0x1p23f) DEFINE_ROUNDINGS(hf64, hi64, INT64_MIN, 0x1p52)
#endif
DEFINE_BY_HALVES(INLINE, round_even) DEFINE_BY_HALVES(INLINE, floor) DEFINE_BY_HALVES(INLINE, ceil)

/* sqrt, and the clamps not_below and not_above, which keep a NaN in x. */

#if defined(__AVX__)
DEFINE_INSTRUCTION(sqrt, "vsqrtps %1, %0", "vsqrtpd %1, %0")
INLINE vf32 not_below(vf32 x, f32 bound) { return INSTRUCTION_2("vmaxps %1, %2, %0", x, splat_f32(bound)); }
INLINE vf32 not_above(vf32 x, f32 bound) { return INSTRUCTION_2("vminps %1, %2, %0", x, splat_f32(bound)); }
#elif defined(__aarch64__)
DEFINE_INSTRUCTION(sqrt, "fsqrt %0.4s, %1.4s", "fsqrt %0.2d, %1.2d")
INLINE vf32 not_below(vf32 x, f32 bound) { return INSTRUCTION_2("fmax %0.4s, %1.4s, %2.4s", x, splat_f32(bound)); }
INLINE vf32 not_above(vf32 x, f32 bound) { return INSTRUCTION_2("fmin %0.4s, %1.4s, %2.4s", x, splat_f32(bound)); }
#elif defined(__SSE2__)
DEFINE_INSTRUCTION(sqrt, "sqrtps %1, %0", "sqrtpd %1, %0")
INLINE vf32 not_below(vf32 x, f32 bound) { return __builtin_ia32_maxps(splat_f32(bound), x); }
INLINE vf32 not_above(vf32 x, f32 bound) { return __builtin_ia32_minps(splat_f32(bound), x); }
#else
INLINE vf32 sqrt_vf32(vf32 x) { FOR_LANES(l) x[l] = __builtin_sqrtf(x[l]); return x; }
INLINE hf64 sqrt_hf64(hf64 x) { for (int l = 0; l < LANES / 2; l++) x[l] = __builtin_sqrt(x[l]); return x; }
INLINE vf32 not_below(vf32 x, f32 bound) { return select_vf32(x < bound, splat_f32(bound), x); }
INLINE vf32 not_above(vf32 x, f32 bound) { return select_vf32(x > bound, splat_f32(bound), x); }
#endif
DEFINE_BY_HALVES(INLINE, sqrt)
INLINE vf64 rsqrt_vf64(vf64 x) { return 1 / sqrt_vf64(x); }

/* addend - x^2 without rounding the square first, and x + x * y even where the product alone would be flushed. */

#if (defined(__FMA__) && LANES >= 8) || defined(__aarch64__)
INLINE vf32 minus_square(vf32 addend, vf32 x) { return fma_vf32(-x, x, addend); }
INLINE vf32 times_one_plus(vf32 x, vf32 y) { return fma_vf32(x, y, x); }
#else
INLINE vf32 minus_square(vf32 addend, vf32 x) {
  vf32 high = (vf32)((vi32)x & ~0xfff);
  return addend - high * high - (x - high) * (x + high);
}
INLINE vf32 times_one_plus(vf32 x, vf32 y) { return x * (1 + y); }
#endif

/* rsqrt, and these:
     reciprocal(x)      1 / x to an ulp, for an x far from zero and infinity.
     two_to(n)          2^n, for a whole n in [-126, 127].
     times_two_to(x, n) x * 2^n, for a whole n in [-252, 254]. With AVX-512, n may be of any size, and an infinite n
                        gives 0 or infinity even if x is NaN.
     decompose(x)       x as mantissa * 2^exponent, with the mantissa in [0.75, 1.5). Where log(x) is not finite,
                        log(mantissa) + exponent is equal to it. */

typedef struct { vf32 mantissa, exponent; } decomposed;

#ifdef HAS_AVX512
INLINE vf32 rsqrt_vf32(vf32 x) {
  vf32 y = INSTRUCTION_1("vrsqrt14ps %1, %0", x), error = fma_vf32(-(x * y), y, splat_f32(1));
  /* At zero and infinity y is right and the error is NaN, which this order of operands drops. */
  return fma_vf32(0.5f * y, INSTRUCTION_2("vminps %2, %1, %0", error, splat_f32(1)), y);
}
INLINE vf32 reciprocal(vf32 x) {
  vf32 y = INSTRUCTION_1("vrcp14ps %1, %0", x);
  return fma_vf32(y, fma_vf32(-x, y, splat_f32(1)), y);
}
INLINE vf32 times_two_to(vf32 x, vf32 n) { return INSTRUCTION_2("vscalefps %2, %1, %0", x, n); }
INLINE vf32 two_to(vf32 n) { return times_two_to(splat_f32(1), n); }
INLINE decomposed decompose(vf32 x) {
  vf32 mantissa = INSTRUCTION_1("vgetmantps $15, %1, %0", x);
  return (decomposed){mantissa, INSTRUCTION_1("vgetexpps %1, %0", x) - INSTRUCTION_1("vgetexpps %1, %0", mantissa)};
}
#else
INLINE vf32 rsqrt_vf32(vf32 x) { return 1 / sqrt_vf32(x); }
INLINE vf32 reciprocal(vf32 x) { return 1 / x; }
INLINE vf32 times_two_to(vf32 x, vf32 n) {
  vu32 both = (vu32)(n + (ROUNDER_32 + 2 * 127)), first = both >> 1 << 23;
  return x * (vf32)first * (vf32)((both << 23) - first);
}
INLINE vf32 two_to(vf32 n) { return (vf32)((vu32)(n + (ROUNDER_32 + 127)) << 23); }
INLINE decomposed decompose(vf32 x) {
  vmask tiny = x < 0x1p-126f;
  x = select_vf32(tiny, x * 0x1p23f, x); /* Now normal, or zero if the thread flushes. */
  vi32 bits = (vi32)x, n = (bits - (vi32)splat_f32(0.75f)) >> 23;
  vf32 exponent = CONVERT(n - (tiny & 23), vf32);
  /* Zero gives -infinity, and the all-ones mask is a NaN. */
  vf32 special = select_vf32(x == 0, splat_f32(-INFINITE), (vf32)((vi32)x | (x < 0)));
  return (decomposed){(vf32)((vu32)bits - ((vu32)n << 23)), select_vf32((x > 0) & (x < INFINITE), exponent, special)};
}
#endif
