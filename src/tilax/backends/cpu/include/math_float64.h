/* float64 functions. exp and log are vector code, and the others call the C library for each lane. */

/* log(2), split into a part whose small multiples are exact and the rest. */
#define LN2_HIGH_64 0x1.62e42fefap-1
#define LN2_LOW_64 0x1.cf79abc9e3b3ap-40

INLINE hf64 splat_hf64(f64 x) { return x - (hf64){0}; }

INLINE hf64 exp_hf64(hf64 x) {
  x = select_hf64((hi64)(x < -750), splat_hf64(-750), select_hf64((hi64)(x > 750), splat_hf64(750), x));
  /* 2^n is applied as two factors, each of which is normal. The sum of their biased exponents is in `both`. */
  hf64 rounder = splat_hf64(ROUNDER_64 + 2 * 1023), both = fma_hf64(x, splat_hf64(0x1.71547652b82fep0), rounder);
  hf64 n = both - rounder, r = fma_hf64(n, splat_hf64(-LN2_LOW_64), fma_hf64(n, splat_hf64(-LN2_HIGH_64), x));
  hu64 first = (hu64)both >> 1 << 52, second = ((hu64)both << 52) - first;
  return (1 + fma_hf64(HORNER(hf64, EXP_TAIL_64, r), r * r, r)) * (hf64)first * (hf64)second;
}

INLINE hf64 log_hf64(hf64 x) {
  /* x = (1 + f) * 2^n, with 1 + f between the square roots of 1/2 and 2. */
  hi64 tiny = (hi64)(x < 0x1p-1022);
  x = select_hf64(tiny, x * 0x1p52, x);
  hu64 bits = (hu64)x, one = (hu64)splat_hf64(1);
  hu64 biased = (bits + one - (hu64)splat_hf64(0x1.6a09e667f3bcdp-1)) >> 52;
  hf64 n = (hf64)((hu64)splat_hf64(ROUNDER_64) + biased - ((hu64)tiny & 52)) - (ROUNDER_64 + 1023);
  hf64 f = (hf64)(bits + one - (biased << 52)) - 1, s = f / (2 + f);
  /* 2 s is f - s f, which leaves the rounding of s to the smaller term. */
  hf64 shortfall = s * fma_hf64(-(s * s), HORNER(hf64, LOG_TAIL_64, s * s), f);
  hf64 y = fma_hf64(n, splat_hf64(LN2_HIGH_64), f - fma_hf64(n, splat_hf64(-LN2_LOW_64), shortfall));
  hf64 special = select_hf64((hi64)(x == 0), splat_hf64(-INFINITE), (hf64)((hi64)x | (hi64)(x < 0)));
  return select_hf64((hi64)(x > 0) & (hi64)(x < splat_hf64(INFINITE)), y, special);
}

DEFINE_BY_HALVES(OUTLINE, exp) DEFINE_BY_HALVES(OUTLINE, log)
INLINE vf64 logistic_vf64(vf64 x) { return 1 / (1 + exp_vf64(-x)); }

#define DEFINE_LIBM_1(name) \
  OUTLINE vf64 name##_vf64(vf64 x) { FOR_LANES(l) x[l] = __builtin_##name(x[l]); return x; }
#define DEFINE_LIBM_2(name, c_name) \
  OUTLINE vf64 name##_vf64(vf64 x, vf64 y) { FOR_LANES(l) x[l] = __builtin_##c_name(x[l], y[l]); return x; }
DEFINE_LIBM_1(cbrt) DEFINE_LIBM_1(exp2) DEFINE_LIBM_1(expm1) DEFINE_LIBM_1(log1p) DEFINE_LIBM_1(erf) DEFINE_LIBM_1(erfc)
DEFINE_LIBM_1(sin) DEFINE_LIBM_1(cos) DEFINE_LIBM_1(tan) DEFINE_LIBM_1(asin) DEFINE_LIBM_1(acos) DEFINE_LIBM_1(atan)
DEFINE_LIBM_1(sinh) DEFINE_LIBM_1(cosh) DEFINE_LIBM_1(tanh) DEFINE_LIBM_1(asinh) DEFINE_LIBM_1(atanh)
DEFINE_LIBM_2(pow, pow) DEFINE_LIBM_2(atan2, atan2) DEFINE_LIBM_2(rem, fmod)

/* musl's acosh returns numbers for some negative arguments. */
OUTLINE vf64 acosh_vf64(vf64 x) { FOR_LANES(l) x[l] = x[l] < 1 ? NOT_A_NUMBER : __builtin_acosh(x[l]); return x; }
