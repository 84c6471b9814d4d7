/* float32 exponentials and logarithms, and the functions that are made of them. */

/* log(2), and its split into a part whose small multiples are exact and the rest. */
#define LN2 0x1.62e43p-1f
#define LN2_HIGH 0x1.62e4p-1f
#define LN2_LOW 0x1.7f7d1cp-20f
#define LOG2_E 0x1.715476p0f

/* The integer nearest to x / log(2). */
INLINE vf32 doublings(vf32 x) { return affine(x, LOG2_E, ROUNDER_32) - ROUNDER_32; }

/* x - n log(2). */
INLINE vf32 minus_doublings(vf32 x, vf32 n) {
  return fma_vf32(n, splat_f32(-LN2_LOW), fma_vf32(n, splat_f32(-LN2_HIGH), x));
}

/* exp(r), for |r| <= log(2) / 2. The degree is even, so that it is positive for any r. */
INLINE vf32 exp_near_zero(vf32 r) {
  return fma_vf32(fma_vf32(HORNER(vf32, EXP_TAIL, r), r, splat_f32(1)), r, splat_f32(1));
}

INLINE vf32 expm1_near_zero(vf32 r) { return fma_vf32(POLYNOMIAL(EXP_TAIL, r), r * r, r); }

/* exp(r) * 2^n - 1, for such an r and |n| < 127. */
INLINE vf32 expm1_reduced(vf32 r, vf32 n) {
  vf32 power = two_to(n);
  return fma_vf32(power, expm1_near_zero(r), power - 1);
}

/* exp(x) - 1 for |x| < 88, where the caller's result flattens as |x| grows, so that one part of log(2) is enough. */
INLINE vf32 expm1_saturating(vf32 x) {
  vf32 n = doublings(x);
  return expm1_reduced(fma_vf32(n, splat_f32(-LN2), x), n);
}

#ifdef HAS_AVX512
INLINE vf32 exp_vf32(vf32 x) {
  x = not_below(x, -110);
  vf32 n = doublings(x);
  return times_two_to(exp_near_zero(minus_doublings(x, n)), n);
}

INLINE vf32 logistic_vf32(vf32 x) { return 1 / (1 + exp_vf32(-x)); }
#else
/* The sum that rounds n also adds the bias of an exponent, here twice, as 2^n takes two factors. */
INLINE vf32 exp_vf32(vf32 x) {
  x = not_above(not_below(x, -110), 110);
  vf32 biased = affine(x, LOG2_E, ROUNDER_32 + 2 * 127), n = biased - (ROUNDER_32 + 2 * 127);
  vu32 first = (vu32)biased >> 1 << 23, second = ((vu32)biased << 23) - first;
  return fma_vf32(expm1_near_zero(minus_doublings(x, n)), (vf32)first, (vf32)first) * (vf32)second;
}

/* One factor is enough here. It is infinite only where the result is subnormal. */
INLINE vf32 logistic_vf32(vf32 x) {
  x = not_above(not_below(-x, -30), 88.7f);
  vf32 biased = affine(x, LOG2_E, ROUNDER_32 + 127), n = biased - (ROUNDER_32 + 127);
  return 1 / fma_vf32(1 + expm1_near_zero(minus_doublings(x, n)), (vf32)((vu32)biased << 23), splat_f32(1));
}
#endif

INLINE vf32 exp2_vf32(vf32 x) {
#ifndef HAS_AVX512
  x = not_above(not_below(x, -160), 160);
#endif
  vf32 n = round_even_vf32(x), r = x - n;
  return times_two_to(fma_vf32(HORNER(vf32, EXP2_TAIL, r), r, splat_f32(1)), n);
}

OUTLINE vf32 expm1_vf32(vf32 x) {
  vf32 bounded = not_above(not_below(x, -20), 110), n = doublings(bounded);
  vf32 most = not_above(n, 64); /* 2^n may overflow where the result does not. By then the 1 is lost anyway. */
  return select_vf32(x == 0, x, expm1_reduced(minus_doublings(bounded, n), most) * two_to(n - most));
}

INLINE vf32 log_vf32(vf32 x) {
  decomposed parts = decompose(x);
  vf32 f = parts.mantissa - 1;
  return fma_vf32(parts.exponent, splat_f32(LN2), fma_vf32(HORNER(vf32, LOG_TAIL, f), f * f, f));
}

OUTLINE vf32 log1p_vf32(vf32 x) {
  vf32 sum = 1 + x, correction = (x - (sum - 1)) / sum;
  return with_sign(abs_vf32(log_vf32(sum) + (vf32)((vi32)correction & (correction == correction))), x);
}

/* The error function. */

INLINE vf32 erf_vf32(vf32 x) {
  vf32 a = not_above(abs_vf32(x), 4);
  return with_sign(abs_vf32(expm1_saturating(-times_one_plus(a, POLYNOMIAL(ERF_EXPONENT, a)))), x);
}

INLINE vf32 erfc_vf32(vf32 x) {
  vf32 a = not_above(abs_vf32(x), 10.5f), n = affine(a * a, -LOG2_E, ROUNDER_32) - ROUNDER_32;
  vf32 r = fma_vf32(n, splat_f32(-LN2_LOW), minus_square(n * -LN2_HIGH, a));
  vf32 slope = HORNER(vf32, ERFC_SLOPE, (a - 2) * reciprocal(a + 2));
  vf32 tail = times_two_to(exp_near_zero(r) / fma_vf32(a, slope, splat_f32(1)), n);
  return select_vf32(x < 0, 2 - tail, tail);
}

/* Hyperbolic functions. */

INLINE vf32 tanh_vf32(vf32 x) {
  vf32 a = not_above(abs_vf32(x), 10), e = expm1_saturating(a + a);
  return with_sign(e / (e + 2), x);
}

/* exp(a) / 2 for a >= 0, which is finite for longer than exp(a). */
INLINE vf32 half_exp(vf32 a) {
  vf32 bounded = not_above(a, 110), n = doublings(bounded);
  return times_two_to(exp_near_zero(minus_doublings(bounded, n)), n - 1);
}

OUTLINE vf32 cosh_vf32(vf32 x) {
  vf32 half = half_exp(abs_vf32(x));
  return half + 0.25f / half;
}

OUTLINE vf32 sinh_vf32(vf32 x) {
  vf32 a = abs_vf32(x), e = expm1_vf32(a);
  return with_sign(select_vf32(a > 16, half_exp(a), 0.5f * (e + e / (e + 1))), x);
}

/* log(1 + y), where y tends to 2 a and overflows on the way. */
INLINE vf32 log1p_of_double(vf32 y, vf32 a) {
  vmask huge = a > 0x1p30f;
  return log1p_vf32(select_vf32(huge, a, y)) + select_vf32(huge, splat_f32(LN2), splat_f32(0));
}

OUTLINE vf32 asinh_vf32(vf32 x) {
  vf32 a = abs_vf32(x);
  return with_sign(log1p_of_double(fma_vf32(a, a / (1 + sqrt_vf32(fma_vf32(a, a, splat_f32(1)))), a), a), x);
}

OUTLINE vf32 acosh_vf32(vf32 x) {
  vf32 t = x - 1;
  return select_vf32(x < 1, splat_f32(NOT_A_NUMBER), log1p_of_double(t + sqrt_vf32(fma_vf32(t, t, t + t)), x));
}

OUTLINE vf32 atanh_vf32(vf32 x) {
  vf32 a = abs_vf32(x), twice = a + a;
  vf32 ratio = select_vf32(a < 0.5f, fma_vf32(twice, a / (1 - a), twice), twice / (1 - a));
  return with_sign(0.5f * log1p_vf32(ratio), x);
}
