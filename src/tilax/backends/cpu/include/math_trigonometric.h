/* float32 trigonometric functions and their inverses. */

/* The float nearest to pi / 2, and what it lacks. */
#define HALF_PI 0x1.921fb6p0f
#define HALF_PI_LOW -0x1.777a5cp-25f

/* x + x^3 P(x^2). */
#define ODD_POLYNOMIAL(tail, x) fma_vf32(HORNER(vf32, tail, (x) * (x)) * ((x) * (x)), x, x)

/* |x| as quarters * pi / 2 + rest, with |rest| <= pi / 4. It holds for |x| <= 2^24: the first part of pi / 2 has 29
   bits, so its multiples are exact. */
typedef struct { vf32 rest; vi32 quarters; } angle;
INLINE angle reduce_angle(vf32 x) {
  vf64 a = CONVERT(not_above(abs_vf32(x), 0x1p24f), vf64), n = a * 0x1.45f306dc9c883p-1 + ROUNDER_64 - ROUNDER_64;
  return (angle){CONVERT(a - n * 0x1.921fb54p0 - n * 0x1.10b4611a62633p-30, vf32), CONVERT(n, vi32)};
}

/* Returns `result`, with the C library's answer in the lanes that reduce_angle does not cover. */
#define RETURN_CHECKED(name, x, result)                                                \
  vf32 y = (result);                                                                   \
  vmask huge = abs_vf32(x) > 0x1p24f;                                                  \
  if (any_lane(huge)) FOR_LANES(l) if (huge[l]) y[l] = (f32)__builtin_##name(x[l]);    \
  return y

INLINE vf32 sine_of(vf32 rest, vi32 quarters) {
  vf32 square = rest * rest, cosine = fma_vf32(HORNER(vf32, COS_TAIL, square), square, splat_f32(1));
  return negate_if((quarters & 2) != 0, select_vf32((quarters & 1) != 0, cosine, ODD_POLYNOMIAL(SIN_TAIL, rest)));
}

OUTLINE vf32 sin_vf32(vf32 x) {
  angle a = reduce_angle(x);
  RETURN_CHECKED(sin, x, negate_if(sign_is_set(x), sine_of(a.rest, a.quarters)));
}

OUTLINE vf32 cos_vf32(vf32 x) {
  angle a = reduce_angle(x);
  RETURN_CHECKED(cos, x, sine_of(a.rest, a.quarters + 1));
}

OUTLINE vf32 tan_vf32(vf32 x) {
  angle a = reduce_angle(x);
  vf32 tangent = ODD_POLYNOMIAL(TAN_TAIL, a.rest);
  RETURN_CHECKED(tan, x, negate_if(sign_is_set(x), select_vf32((a.quarters & 1) != 0, -1 / tangent, tangent)));
}

/* quarters * pi / 2 - x, for 1 or 2 quarters. */
INLINE vf32 complement(f32 quarters, vf32 x) { return quarters * HALF_PI - (x - quarters * HALF_PI_LOW); }

/* asin(a) for a up to 1/2, and acos(a) above it. */
INLINE vf32 asin_or_acos(vf32 a) {
  vmask steep = a > 0.5f;
  vf32 square = select_vf32(steep, affine(a, -0.5f, 0.5f), a * a), sine = select_vf32(steep, sqrt_vf32(square), a);
  vf32 y = fma_vf32(HORNER(vf32, ASIN_TAIL, square) * square, sine, sine);
  return select_vf32(steep, y + y, y);
}

OUTLINE vf32 asin_vf32(vf32 x) {
  vf32 a = abs_vf32(x), y = asin_or_acos(a);
  return with_sign(select_vf32(a > 0.5f, complement(1, y), y), x);
}

OUTLINE vf32 acos_vf32(vf32 x) {
  vf32 a = abs_vf32(x), y = asin_or_acos(a);
  return select_vf32(a > 0.5f, select_vf32(x < 0, complement(2, y), y), complement(1, with_sign(y, x)));
}

OUTLINE vf32 atan2_vf32(vf32 y, vf32 x) {
  vf32 rise = abs_vf32(y), run = abs_vf32(x);
  vmask steep = rise > run;
  vf32 ratio = select_vf32(steep, run, rise) / select_vf32(steep, rise, run);
  /* 0 / 0 counts as 0, and infinity / infinity as 1. */
  ratio = select_vf32(rise == run, select_vf32(run == 0, splat_f32(0), splat_f32(1)), ratio);
  vf32 acute = ODD_POLYNOMIAL(ATAN_TAIL, ratio);
  acute = select_vf32(steep, complement(1, acute), acute);
  return with_sign(select_vf32(sign_is_set(x), complement(2, acute), acute), y);
}

INLINE vf32 atan_vf32(vf32 x) { return atan2_vf32(x, splat_f32(1)); }
