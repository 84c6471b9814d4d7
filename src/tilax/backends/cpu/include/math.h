/* Math functions on vectors. */

#define DEFINE_UNARY(name, c_name)                                                                    \
  OUTLINE vf32 name##_vf32(vf32 x) { FOR_LANES(l) x[l] = (f32)__builtin_##c_name(x[l]); return x; }   \
  OUTLINE vf64 name##_vf64(vf64 x) { FOR_LANES(l) x[l] = __builtin_##c_name(x[l]); return x; }
#define DEFINE_BINARY(name, c_name)                                                                              \
  OUTLINE vf32 name##_vf32(vf32 x, vf32 y) { FOR_LANES(l) x[l] = (f32)__builtin_##c_name(x[l], y[l]); return x; } \
  OUTLINE vf64 name##_vf64(vf64 x, vf64 y) { FOR_LANES(l) x[l] = __builtin_##c_name(x[l], y[l]); return x; }
#define DEFINE_LIBM(name) DEFINE_UNARY(name, name)
DEFINE_UNARY(round_even, nearbyint) DEFINE_LIBM(floor) DEFINE_LIBM(ceil) DEFINE_LIBM(sqrt) DEFINE_LIBM(cbrt)
DEFINE_LIBM(exp) DEFINE_LIBM(exp2) DEFINE_LIBM(expm1) DEFINE_LIBM(log) DEFINE_LIBM(log1p) DEFINE_LIBM(erf)
DEFINE_LIBM(erfc) DEFINE_LIBM(sin) DEFINE_LIBM(cos) DEFINE_LIBM(tan) DEFINE_LIBM(asin) DEFINE_LIBM(acos)
DEFINE_LIBM(atan) DEFINE_LIBM(sinh) DEFINE_LIBM(cosh) DEFINE_LIBM(tanh) DEFINE_LIBM(asinh) DEFINE_LIBM(acosh)
DEFINE_LIBM(atanh) DEFINE_BINARY(pow, pow) DEFINE_BINARY(atan2, atan2) DEFINE_BINARY(rem, fmod)
INLINE vf32 rsqrt_vf32(vf32 x) { return 1 / sqrt_vf32(x); }
INLINE vf64 rsqrt_vf64(vf64 x) { return 1 / sqrt_vf64(x); }
INLINE vf32 logistic_vf32(vf32 x) { return 1 / (1 + exp_vf32(-x)); }
INLINE vf64 logistic_vf64(vf64 x) { return 1 / (1 + exp_vf64(-x)); }
