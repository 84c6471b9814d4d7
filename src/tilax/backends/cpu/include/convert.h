/* Conversions that a C cast gets wrong or lacks. */

/* Truncates, clamps to [least, most], and turns NaN into 0. `beyond` is most + 1, which a float holds exactly. */
#define DEFINE_SATURATE(F, I)                                                            \
  INLINE v##I saturate_##F##_##I(v##F x, I least, I most, F beyond) {                    \
    vmask high = le_v##F(splat_##F(beyond), x), low = le_v##F(x, splat_##F((F)least));   \
    v##I inside = CONVERT(select_v##F(eq_v##F(x, x) & ~high & ~low, x, (v##F){0}), v##I); \
    return select_v##I(high, splat_##I(most), select_v##I(low, splat_##I(least), inside)); \
  }
#define DEFINE_SATURATES(F) DEFINE_SATURATE(F, i32) DEFINE_SATURATE(F, u32) DEFINE_SATURATE(F, i64) DEFINE_SATURATE(F, u64)
DEFINE_SATURATES(f32) DEFINE_SATURATES(f64)

/* The same from f32 to i32. */
INLINE vi32 truncate_vf32(vf32 x) {
#if defined(HAS_AVX512) || defined(HAS_AVX2) /* Whatever does not fit comes out as INT32_MIN. */
  return (UNARY("vcvttps2dq", , vi32, x) ^ (x >= 0x1p31f)) & (x == x);
#elif defined(UNARY)
  return UNARY(, "fcvtzs", vi32, x);
#else
  return saturate_f32_i32(x, INT32_MIN, INT32_MAX, 0x1p31f);
#endif
}

/* Rounds toward zero and marks an inexact result in the last bit, so that rounding again is not rounding twice. */
INLINE vf32 round_to_odd(vf64 x) {
  vf32 nearest = CONVERT(x, vf32);
  vf64 back = abs_vf64(CONVERT(nearest, vf64)), size = abs_vf64(x);
  vmask above = lt_vf64(size, back), inexact = above | lt_vf64(back, size);
  return (vf32)(((vi32)nearest + above) | (inexact & 1));
}

INLINE vu32 encode_bfloat16(vf32 x) {
  vu32 bits = (vu32)x;
  return select_vu32(x != x, bits | 0x400000, bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/* A small float: exponent and mantissa bits, under the bit `sign` unless that is 0. A code is -1 where there is none.
   A format whose `nan` is the sign bit has no negative zero. One with no NaN saturates. */
typedef struct {
  int width, mantissa, bias;
  i32 sign, largest, infinity, nan;
} float_format;

INLINE f32 power_of_two(int exponent) { return BITS_AS(f32, (u32)(exponent + 127) << 23); }

INLINE vf32 decode_float(vu32 code, float_format f) {
  vi32 size = (vi32)code & ~f.sign;
  vf32 normal = (vf32)((size << (23 - f.mantissa)) + ((127 - f.bias) << 23));
  /* Without an exponent, the value is the second. With one, that is no less than the first. */
  vf32 subnormal = fma_vf32(normal, splat_f32(2), splat_f32(-power_of_two(1 - f.bias)));
  vi32 x = min_vi32((vi32)normal, (vi32)subnormal);
  vmask is_special = f.nan == f.sign ? (vi32)code == f.nan : size > f.largest;
  vi32 special = f.infinity < 0 ? splat_i32(0x7fc00000) : 0x7f800000 | (~(size == f.infinity) & 0x400000);
  if (f.nan >= 0 || f.infinity >= 0) x = select_vi32(is_special, special, x);
  return (vf32)((vu32)x | (code & (u32)f.sign) << (32 - f.width));
}

INLINE vu32 encode_float(vf32 x, float_format f) {
  int dropped = 23 - f.mantissa;
  vi32 bits = (vi32)abs_vf32(x);
  vi32 normal = (bits - ((127 - f.bias) << 23) + ((1 << (dropped - 1)) - 1) + (bits >> dropped & 1)) >> dropped;
  /* Adding this number leaves the subnormal's code, rounded to even, in the low bits. */
  vf32 shifter = splat_f32(power_of_two(24 - f.bias - f.mantissa));
  vi32 size = select_vi32(abs_vf32(x) < power_of_two(1 - f.bias), (vi32)(abs_vf32(x) + shifter) - (vi32)shifter, normal);
  size = select_vi32(size > f.largest, splat_i32(f.infinity >= 0 ? f.infinity : f.nan >= 0 ? f.nan : f.largest), size);
  vmask negative = (vi32)x < 0;
  if (f.nan == f.sign) negative &= size != 0;
  vmask invalid = f.sign ? x != x : ~(x >= 0);
  return (vu32)(select_vi32(invalid, splat_i32(f.nan >= 0 ? f.nan : f.sign), size) | (negative & f.sign));
}

#if defined(__F16C__) && (defined(HAS_AVX512) || defined(HAS_AVX2))
INLINE vf32 decode_float16(vu32 code) {
  vf32 x;
  __asm__("vcvtph2ps %1, %0" : "=v"(x) : "v"(narrow_16(code)));
  return x;
}
INLINE vu32 encode_float16(vf32 x) {
  vu16 code;
  __asm__("vcvtps2ph $0, %1, %0" : "=v"(code) : "v"(x));
  return UNARY("vpmovzxwd", , vu32, code);
}
#elif defined(__aarch64__) && LANES == 4
INLINE vf32 decode_float16(vu32 code) {
  __asm__("xtn %0.4h, %0.4s\n\tfcvtl %0.4s, %0.4h" : "+w"(code));
  return (vf32)code;
}
INLINE vu32 encode_float16(vf32 x) {
  __asm__("fcvtn %0.4h, %0.4s\n\tuxtl %0.4s, %0.4h" : "+w"(x));
  return (vu32)x;
}
#else
#define FLOAT16 ((float_format){16, 10, 15, 0x8000, 0x7bff, 0x7c00, 0x7e00})
INLINE vf32 decode_float16(vu32 code) { return decode_float(code, FLOAT16); }
INLINE vu32 encode_float16(vf32 x) { return encode_float(x, FLOAT16); }
#endif

/* An exponent alone: no sign, zero or infinity. */
INLINE vf32 decode_float8_e8m0fnu(vu32 code) {
  return (vf32)(code << 23 | ((vu32)((code == 0) | (code == 255)) & 0x400000));
}
INLINE vu32 encode_float8_e8m0fnu(vf32 x) {
  return select_vu32((vi32)x > 0, min_vu32(((vu32)x + 0x400000) >> 23, splat_u32(255)), splat_u32(255));
}
