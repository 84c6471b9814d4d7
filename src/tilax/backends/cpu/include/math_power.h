/* float32 powers and remainders. They work in float64, so a result that a float32 can hold exactly is exact. */

INLINE hf64 pow_log2_hf64(hf64 mantissa) {
  hf64 s = (mantissa - 1) / (mantissa + 1);
  return s * HORNER(hf64, POW_LOG2, s * s);
}
INLINE hf64 pow_exp2_hf64(hf64 r) { return fma_hf64(HORNER(hf64, POW_EXP2, r), r, (hf64){0} + 1); }
DEFINE_BY_HALVES(INLINE, pow_log2) DEFINE_BY_HALVES(INLINE, pow_exp2)

/* 2^(y log2 |x|). */
INLINE vf32 power_of_magnitude(vf32 x, vf64 y) {
  decomposed parts = decompose(abs_vf32(x));
  vf64 t = y * (pow_log2_vf64(CONVERT(parts.mantissa, vf64)) + CONVERT(parts.exponent, vf64));
  vf32 n = round_even_vf32(not_above(not_below(CONVERT(t, vf32), -160), 160));
  vf32 fraction = CONVERT(pow_exp2_vf64(t - CONVERT(n, vf64)), vf32);
  return times_two_to(select_vf32(abs_vf32(n) == 160, splat_f32(1), fraction), n);
}

OUTLINE vf32 cbrt_vf32(vf32 x) { return with_sign(power_of_magnitude(x, splat_f64(1.0 / 3)), x); }

OUTLINE vf32 pow_vf32(vf32 x, vf32 y) {
  vmask whole = floor_vf32(y) == y, odd = whole & (floor_vf32(0.5f * y) != 0.5f * y);
  vmask one = (y == 0) | (x == 1) | ((x == -1) & (abs_vf32(y) == INFINITE));
  vmask imaginary = (x < 0) & (x > -INFINITE) & ~whole;
  vf32 power = negate_if(odd & sign_is_set(x), power_of_magnitude(x, CONVERT(y, vf64)));
  return select_vf32(one, splat_f32(1), select_vf32(imaginary, splat_f32(NOT_A_NUMBER), power));
}

OUTLINE vf32 rem_vf32(vf32 x, vf32 y) {
  vf32 a = abs_vf32(x), b = abs_vf32(y);
  vf64 dividend = CONVERT(a, vf64), divisor = CONVERT(b, vf64);
  vf32 rest = with_sign(CONVERT(dividend - floor_vf64(dividend / divisor) * divisor, vf32), x);
  /* A quotient of up to 24 bits is found exactly, and so is its product with the divisor. */
  vmask hard = (a >= b * 0x1p24f) | (b == INFINITE);
  if (any_lane(hard)) FOR_LANES(l) if (hard[l]) rest[l] = (f32)__builtin_fmod(x[l], y[l]);
  return rest;
}
