/* Scalar and vector types, and their arithmetic. The kernel defines LANES, the number of 32-bit lanes in a register.

   Every vector has LANES lanes, so a 64-bit one takes two registers. A mask is 0 or -1. A storage type is held as its
   raw bits in a u32. Instructions are named through `asm`, as <immintrin.h> takes longer to parse than most kernels. */
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline, unused))
#define OUTLINE static __attribute__((noinline, unused))
#define ROUTINE __attribute__((noinline, visibility("hidden"))) /* May be in another file than its callers. */

typedef uint8_t u8;
typedef uint16_t u16;
typedef int32_t i32, mask;
typedef uint32_t u32;
typedef int64_t i64;
typedef uint64_t u64;
typedef float f32;
typedef double f64;

#define EACH_OF_4(f, x, n) f(n, x), f(n + 1, x), f(n + 2, x), f(n + 3, x)
#if LANES == 16
#define EACH_LANE(f, x) EACH_OF_4(f, x, 0), EACH_OF_4(f, x, 4), EACH_OF_4(f, x, 8), EACH_OF_4(f, x, 12)
#elif LANES == 8
#define EACH_LANE(f, x) EACH_OF_4(f, x, 0), EACH_OF_4(f, x, 4)
#else
#define EACH_LANE(f, x) EACH_OF_4(f, x, 0)
#endif
#define FOR_LANES(l) for (int l = 0; l < LANES; l++)
#define LANE_SAME(l, x) (x)
#define LANE_XOR(l, x) ((l) ^ (x))

#define DEFINE_VECTOR(T)                                          \
  typedef T v##T __attribute__((vector_size(LANES * sizeof(T)))); \
  INLINE v##T splat_##T(T x) { return (v##T){EACH_LANE(LANE_SAME, x)}; }
DEFINE_VECTOR(u8) DEFINE_VECTOR(u16) DEFINE_VECTOR(mask) DEFINE_VECTOR(i32) DEFINE_VECTOR(u32) DEFINE_VECTOR(f32)
DEFINE_VECTOR(i64) DEFINE_VECTOR(u64) DEFINE_VECTOR(f64)

/* One register of a 64-bit vector. */
typedef i64 hi64 __attribute__((vector_size(LANES * 4)));
typedef u64 hu64 __attribute__((vector_size(LANES * 4)));
typedef f64 hf64 __attribute__((vector_size(LANES * 4)));

#define IOTA ((vi32){EACH_LANE(LANE_XOR, 0)})
#define CONVERT(x, T) __builtin_convertvector(x, T)
#define BITS_AS(T, x) (((union { __typeof__(x) from; T to; }){.from = (x)}).to)

/* Lane l of SHUFFLE is lane f(l, x) of a followed by b. Both are vu32. PICK and PERMUTE list the lanes. */
#ifdef __clang__
#define SHUFFLE(a, b, f, x) __builtin_shufflevector(a, b, EACH_LANE(f, x))
#define PICK(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#define PERMUTE(a, ...) __builtin_shufflevector(a, (vu32){0}, __VA_ARGS__)
#else
#define SHUFFLE(a, b, f, x) __builtin_shuffle(a, b, (vi32){EACH_LANE(f, x)})
#define PICK(a, b, ...) __builtin_shuffle(a, b, (vi32){__VA_ARGS__})
#define PERMUTE(a, ...) __builtin_shuffle(a, (vi32){__VA_ARGS__})
#endif

#if defined(__AVX512F__) && LANES == 16
#define HAS_AVX512 1
#elif defined(__AVX2__) && LANES == 8
#define HAS_AVX2 1
#endif

/* An instruction on 32-bit lanes, by its names on x86 and on Arm. */
#if defined(HAS_AVX512) || defined(HAS_AVX2)
#define UNARY(x86, arm, T, a) ({ T made; __asm__(x86 " %1, %0" : "=v"(made) : "v"(a)); made; })
#define BINARY(x86, arm, a, b) ({ __typeof__(a) made; __asm__(x86 " %2, %1, %0" : "=v"(made) : "v"(a), "v"(b)); made; })
#define PICK_PAIRS(a, b, code) BINARY("vshufps $" #code ",", , a, b) /* GCC uses it only for floats. */
#elif defined(__aarch64__) && LANES == 4
#define UNARY(x86, arm, T, a) ({ T made; __asm__(arm " %0.4s, %1.4s" : "=w"(made) : "w"(a)); made; })
#define BINARY(x86, arm, a, b) \
  ({ __typeof__(a) made; __asm__(arm " %0.4s, %1.4s, %2.4s" : "=w"(made) : "w"(a), "w"(b)); made; })
#endif

/* Selection and comparison. */

#define DEFINE_COMPARISONS(DEFINE, T) DEFINE(T, eq, ==) DEFINE(T, ne, !=) DEFINE(T, lt, <) DEFINE(T, le, <=)
#define DEFINE_COMPARE_32(T, name, op)                       \
  INLINE mask name##_##T(T a, T b) { return -(a op b); }     \
  INLINE vmask name##_v##T(v##T a, v##T b) { return a op b; }
#define DEFINE_COMPARE_64(T, name, op) /* GCC compares a vector wider than a register lane by lane. */ \
  INLINE mask name##_##T(T a, T b) { return -(a op b); }                                               \
  INLINE vmask name##_v##T(v##T a, v##T b) {                                                           \
    union { v##T whole; h##T half[2]; } x = {a}, y = {b};                                              \
    union { hi64 half[2]; vi64 whole; } r = {{(hi64)(x.half[0] op y.half[0]), (hi64)(x.half[1] op y.half[1])}}; \
    return CONVERT(r.whole, vmask);                                                                    \
  }
#define BLEND_BITS(I, m, a, b) ((CONVERT(m, I) & (I)a) | (~CONVERT(m, I) & (I)b))
#define BLEND_64(m, a, b) BLEND_BITS(vi64, m, a, b)
#ifdef HAS_AVX2
#define BLEND_32(m, a, b) __builtin_ia32_blendvps256((vf32)b, (vf32)a, (vf32)m)
#else
#define BLEND_32(m, a, b) BLEND_BITS(vi32, m, a, b)
#endif
#define DEFINE_CHOICES(T, WIDTH)                              \
  DEFINE_COMPARISONS(DEFINE_COMPARE_##WIDTH, T)               \
  INLINE T select_##T(mask m, T a, T b) { return m ? a : b; } \
  INLINE v##T select_v##T(vmask m, v##T a, v##T b) { return (v##T)BLEND_##WIDTH(m, a, b); }
DEFINE_CHOICES(mask, 32) DEFINE_CHOICES(i32, 32) DEFINE_CHOICES(u32, 32) DEFINE_CHOICES(f32, 32)
DEFINE_CHOICES(i64, 64) DEFINE_CHOICES(u64, 64) DEFINE_CHOICES(f64, 64)

/* The first `count` lanes. */
INLINE vmask first_lanes(i64 count) { return IOTA < (i32)(count < 0 ? 0 : count < LANES ? count : LANES); }

/* x >= bound and x <= bound, for a bound of any size. */
INLINE vmask at_least(vi32 x, i64 bound) {
  return bound > INT32_MAX ? splat_mask(0) : x >= (i32)(bound < INT32_MIN ? INT32_MIN : bound);
}
INLINE vmask at_most(vi32 x, i64 bound) { return ~at_least(x, bound + 1); }

/* a - b, or 2^62 with its sign where it is larger. Adding a lane's small part to that cannot change the sign. */
INLINE i64 clamped_difference(i64 a, i64 b) {
  i64 gap, far = (i64)1 << 62;
  return __builtin_sub_overflow(a, b, &gap) || gap > far || gap < -far ? (a < b ? -far : far) : gap;
}

INLINE i64 floor_div(i64 a, i64 positive) { return a / positive - (a % positive < 0); }

/* Integers, with XLA's results where C has none. T is scalar or vector, U and S its unsigned and signed twins. */

#define DEFINE_ORDER(T)                                                 \
  INLINE T max_##T(T a, T b) { return select_##T(lt_##T(a, b), b, a); } \
  INLINE T min_##T(T a, T b) { return select_##T(lt_##T(a, b), a, b); } \
  INLINE T abs_##T(T a) { return select_##T(lt_##T(a, (T){0}), -a, a); }
DEFINE_ORDER(u32) DEFINE_ORDER(i32) DEFINE_ORDER(u64) DEFINE_ORDER(i64) DEFINE_ORDER(vu64) DEFINE_ORDER(vi64)

#if defined(BINARY) && !defined(__clang__) /* Clang finds these instructions by itself. */
#define DEFINE_BINARY(name, T, x86, arm) INLINE T name##_##T(T a, T b) { return BINARY(x86, arm, a, b); }
DEFINE_BINARY(max, vi32, "vpmaxsd", "smax") DEFINE_BINARY(min, vi32, "vpminsd", "smin")
DEFINE_BINARY(max, vu32, "vpmaxud", "umax") DEFINE_BINARY(min, vu32, "vpminud", "umin")
INLINE vi32 abs_vi32(vi32 a) { return UNARY("vpabsd", "abs", vi32, a); }
INLINE vu32 abs_vu32(vu32 a) { return a; }
#else
DEFINE_ORDER(vu32) DEFINE_ORDER(vi32)
#endif

#define DEFINE_INTEGER(T, U, S, WIDTH, IS_SIGNED, QUOTIENT)                                             \
  INLINE T divisor_##T(T b) {                                                                           \
    return select_##T(eq_##T(b, (T){0}) | (eq_##T(b, ~(T){0}) & -IS_SIGNED), (T){0} + 1, b);            \
  }                                                                                                     \
  INLINE T div_##T(T a, T b) {                                                                          \
    T quotient = select_##T(eq_##T(b, ~(T){0}) & -IS_SIGNED, -a, QUOTIENT(T, a, divisor_##T(b)));       \
    return select_##T(eq_##T(b, (T){0}), ~(T){0}, quotient);                                            \
  }                                                                                                     \
  INLINE T rem_##T(T a, T b) { return a - div_##T(a, b) * b; }                                          \
  INLINE T shl_##T(T a, T n) {                                                                          \
    return select_##T(lt_##U((U)n, (U){0} + WIDTH), (T)((U)a << ((U)n & (WIDTH - 1))), (T){0});         \
  }                                                                                                     \
  INLINE T shr_##T(T a, T n) {                                                                          \
    return select_##T(lt_##U((U)n, (U){0} + WIDTH), (T)((U)a >> ((U)n & (WIDTH - 1))), (T){0});         \
  }                                                                                                     \
  INLINE T sar_##T(T a, T n) { return (T)((S)a >> (S)min_##U((U)n, (U){0} + (WIDTH - 1))); }            \
  INLINE T popcount_##T(T a) {                                                                          \
    U ones = ~(U){0}, x = (U)a - ((U)a >> 1 & ones / 3);                                                \
    x = (x & ones / 5) + (x >> 2 & ones / 5);                                                           \
    return (T)(((x + (x >> 4)) & ones / 17) * (ones / 255) >> (WIDTH - 8));                             \
  }                                                                                                     \
  INLINE T clz_##T(T a) {                                                                               \
    U x = (U)a;                                                                                         \
    for (int shift = 1; shift < WIDTH; shift *= 2) x |= x >> shift;                                     \
    return popcount_##T((T)~x);                                                                         \
  }
#define DEFINE_INTEGERS(U, S, WIDTH, QUOTIENT) DEFINE_INTEGER(U, U, S, WIDTH, 0, QUOTIENT) DEFINE_INTEGER(S, U, S, WIDTH, 1, QUOTIENT)
#define DIVIDE(T, a, b) (a / b)
/* No vector instruction divides integers. A quotient of f64 is near enough never to round up to the next integer. */
#define DIVIDE_AS_F64(T, a, b) CONVERT(CONVERT(a, vf64) / CONVERT(b, vf64), T)
DEFINE_INTEGERS(u32, i32, 32, DIVIDE) DEFINE_INTEGERS(vu32, vi32, 32, DIVIDE_AS_F64)
DEFINE_INTEGERS(u64, i64, 64, DIVIDE) DEFINE_INTEGERS(vu64, vi64, 64, DIVIDE)

/* Floats. */

#define DEFINE_FLOAT_ORDER(T)                                                            \
  INLINE T max_##T(T a, T b) { return select_##T(lt_##T(a, b) | ne_##T(b, b), b, a); }   \
  INLINE T min_##T(T a, T b) { return select_##T(lt_##T(b, a) | ne_##T(b, b), b, a); }
DEFINE_FLOAT_ORDER(f64) DEFINE_FLOAT_ORDER(vf64)
#if !defined(__aarch64__) || LANES != 4
DEFINE_FLOAT_ORDER(f32)
#endif

#if defined(HAS_AVX512)
/* The instruction returns `a` if either is NaN, so only a NaN in `b` needs care. */
#define DEFINE_EXTREME(name)                                                                           \
  INLINE vf32 name##_vf32(vf32 a, vf32 b) {                                                            \
    u16 ordered;                                                                                       \
    __asm__("vcmpordps %1, %1, %0" : "=k"(ordered) : "v"(b));                                          \
    __asm__("v" #name "ps %1, %0, %0%{%2%}" : "+v"(b) : "v"(a), "Yk"(ordered));                        \
    return b;                                                                                          \
  }
DEFINE_EXTREME(max) DEFINE_EXTREME(min)
#elif defined(HAS_AVX2)
INLINE vf32 max_vf32(vf32 a, vf32 b) { return select_vf32(b != b, b, BINARY("vmaxps", , b, a)); }
INLINE vf32 min_vf32(vf32 a, vf32 b) { return select_vf32(b != b, b, BINARY("vminps", , b, a)); }
#elif defined(BINARY)
/* These keep a NaN. Scalars use them too, as they tell the zeros apart. */
#define DEFINE_EXTREME(name)                                                      \
  INLINE vf32 name##_vf32(vf32 a, vf32 b) { return BINARY(, "f" #name, a, b); }   \
  INLINE f32 name##_f32(f32 a, f32 b) { return name##_vf32(splat_f32(a), splat_f32(b))[0]; }
DEFINE_EXTREME(max) DEFINE_EXTREME(min)
#else
DEFINE_FLOAT_ORDER(vf32)
#endif

INLINE f32 abs_f32(f32 x) { return __builtin_fabsf(x); }
INLINE f64 abs_f64(f64 x) { return __builtin_fabs(x); }
INLINE vf32 abs_vf32(vf32 x) { return (vf32)((vi32)x & INT32_MAX); }
INLINE vf64 abs_vf64(vf64 x) { return (vf64)((vi64)x & INT64_MAX); }

/* a * b + c, fused where the machine can. Nothing else is contracted, so a value has the same bits wherever it is
   computed. */
#if defined(__clang__)
#define DEFINE_FMA(T, builtin) \
  INLINE T fma_##T(T a, T b, T c) { _Pragma("STDC FP_CONTRACT ON") return a * b + c; }
DEFINE_FMA(vf32, ) DEFINE_FMA(hf64, )
#else
#define DEFINE_FMA(T, result) INLINE T fma_##T(T a, T b, T c) { return result; }
#if defined(HAS_AVX512)
DEFINE_FMA(vf32, __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4))
DEFINE_FMA(hf64, __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4))
#elif defined(__FMA__) && LANES == 8
DEFINE_FMA(vf32, __builtin_ia32_vfmaddps256(a, b, c)) DEFINE_FMA(hf64, __builtin_ia32_vfmaddpd256(a, b, c))
#elif defined(__aarch64__)
DEFINE_FMA(vf32, ({ __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b)); c; }))
DEFINE_FMA(hf64, ({ __asm__("fmla %0.2d, %1.2d, %2.2d" : "+w"(c) : "w"(a), "w"(b)); c; }))
#else
DEFINE_FMA(vf32, a * b + c) DEFINE_FMA(hf64, a * b + c)
#endif
#endif

/* Across lanes. `combine` is a function or macro of two vectors. */

#define SWAP_LANES(x, distance) ((__typeof__(x))SHUFFLE((vu32)(x), (vu32)(x), LANE_XOR, (distance) % LANES))
#define FOLD_32(combine, x)                               \
  ({                                                      \
    __typeof__(x) all = (x);                              \
    if (LANES > 8) all = combine(all, SWAP_LANES(all, 8)); \
    if (LANES > 4) all = combine(all, SWAP_LANES(all, 4)); \
    all = combine(all, SWAP_LANES(all, 2));               \
    combine(all, SWAP_LANES(all, 1))[0];                  \
  })
#define FOLD_64(combine, x)                                                             \
  ({                                                                                    \
    __typeof__(x) all = (x), other = all;                                               \
    for (int distance = LANES / 2; distance; distance /= 2) {                           \
      FOR_LANES(l) other[l] = all[l ^ distance];                                        \
      all = combine(all, other);                                                        \
    }                                                                                   \
    all[0];                                                                             \
  })
/* An inclusive scan that goes on from `carry`, which is left holding the last lane in every lane. */
#define LANE_SHIFTED(l, distance) ((l) < (distance) ? 0 : LANES + (l) - (distance))
#define SCAN_STEP(combine, x, identity, distance) \
  if (distance < LANES) x = combine((__typeof__(x))SHUFFLE((vu32)(identity), (vu32)x, LANE_SHIFTED, distance), x)
#define SCAN(combine, x, identity, carry)                                            \
  ({                                                                                 \
    __typeof__(x) all = (x);                                                         \
    SCAN_STEP(combine, all, identity, 1); SCAN_STEP(combine, all, identity, 2);      \
    SCAN_STEP(combine, all, identity, 4); SCAN_STEP(combine, all, identity, 8);      \
    __typeof__(x) scanned = combine(carry, all);                                     \
    carry = (__typeof__(x))SHUFFLE((vu32)scanned, (vu32)scanned, LANE_SAME, LANES - 1); \
    scanned;                                                                         \
  })
#define ADD(a, b) ((a) + (b))
#define MUL(a, b) ((a) * (b))
#define AND(a, b) ((a) & (b))
#define OR(a, b) ((a) | (b))
#define XOR(a, b) ((a) ^ (b))

/* A mask as a bit for each lane. */
#if defined(HAS_AVX512)
INLINE u16 lane_bits(vmask m) {
  u16 bits;
  __asm__("vpmovd2m %1, %0" : "=k"(bits) : "v"(m));
  return bits;
}
#elif defined(HAS_AVX2)
INLINE u32 lane_bits(vmask m) { return __builtin_ia32_movmskps256((vf32)m); }
#elif defined(__SSE__) && LANES == 4
INLINE u32 lane_bits(vmask m) { return __builtin_ia32_movmskps((vf32)m); }
#else
INLINE u32 lane_bits(vmask m) { return FOLD_32(OR, m & (1 << IOTA)); }
#endif

#if defined(__aarch64__) && LANES == 4
INLINE int any_lane(vmask m) { return (((hu64)m)[0] | ((hu64)m)[1]) != 0; }
INLINE int all_lanes(vmask m) { return (((hi64)m)[0] & ((hi64)m)[1]) == -1; }
#else
INLINE int any_lane(vmask m) { return lane_bits(m) != 0; }
INLINE int all_lanes(vmask m) { return lane_bits(m) == (1 << LANES) - 1; }
#endif
