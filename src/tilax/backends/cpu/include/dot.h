/* One step of a dot, for operands that are packed several to a 32-bit word: c + the products of a and b in each lane. */

#define DEFINE_STEP(name, T, instruction, constraint)                                  \
  INLINE T name(vu32 a, vu32 b, T c) {                                                 \
    __asm__(instruction : "+" constraint(c) : constraint(a), constraint(b));           \
    return c;                                                                          \
  }

#ifdef __x86_64__
#if LANES == 16
#define VNNI_PREFIX ""
#define VECTOR_REGISTER "v"
#else
#define VNNI_PREFIX "%{vex%} "
#define VECTOR_REGISTER "x"
#endif
#if defined(__AVX512BF16__) && LANES == 16
DEFINE_STEP(dot_bf16, vf32, "vdpbf16ps %2, %1, %0", "v")
#endif
#if (defined(__AVX512VNNI__) && LANES == 16) || (defined(__AVXVNNI__) && LANES == 8)
DEFINE_STEP(dot_s8_u8, vi32, VNNI_PREFIX "vpdpbusd %1, %2, %0", VECTOR_REGISTER)
DEFINE_STEP(dot_u8_s8, vi32, VNNI_PREFIX "vpdpbusd %2, %1, %0", VECTOR_REGISTER)
#endif
#if defined(__AVX2__) && LANES >= 8
INLINE vi32 dot_s16(vu32 a, vu32 b, vi32 c) {
  vi32 products;
  __asm__("vpmaddwd %2, %1, %0" : "=" VECTOR_REGISTER(products) : VECTOR_REGISTER(a), VECTOR_REGISTER(b));
  return c + products;
}
#endif
#endif

#ifdef __ARM_FEATURE_DOTPROD
DEFINE_STEP(dot_s8, vi32, "sdot %0.4s, %1.16b, %2.16b", "w")
DEFINE_STEP(dot_u8, vi32, "udot %0.4s, %1.16b, %2.16b", "w")
#endif
#ifdef __ARM_FEATURE_BF16_VECTOR_ARITHMETIC
DEFINE_STEP(dot_bf16, vf32, "bfdot %0.4s, %1.8h, %2.8h", "w")
#endif

INLINE vi32 dot_i32(vu32 a, vu32 b, vi32 c) { return c + (vi32)(a * b); }
INLINE vf32 dot_f32(vu32 a, vu32 b, vf32 c) { return fma_vf32((vf32)a, (vf32)b, c); }
INLINE hf64 dot_f64(hu64 a, hu64 b, hf64 c) { return fma_hf64((hf64)a, (hf64)b, c); }

INLINE vu32 broadcast_32(const void *p) { return splat_u32(UNALIGNED(u32, p)); }
INLINE hu64 broadcast_64(const void *p) { return (hu64){0} + UNALIGNED(u64, p); }

/* x86 multiplies signed bytes only by unsigned ones, so the right operand is packed with its top bits flipped. That
   adds the product of each row with a column of flipped zeros, which this computes. */
#define FLIP_ERROR(step, row, words)                                                                  \
  ({                                                                                                  \
    vi32 sum = {0};                                                                                   \
    i64 w = 0;                                                                                        \
    for (; w + LANES <= (words); w += LANES) sum = step(load_32((const u32 *)(row) + w), splat_u32(0x80808080), sum); \
    if (w < (words)) sum = step(load_if_32((const u32 *)(row) + w, first_lanes((words) - w)), splat_u32(0x80808080), sum); \
    FOLD_32(ADD, sum);                                                                                \
  })

/* How many words of these rows are left once whole vectors of zeros are dropped from their ends. */
INLINE i64 before_zeros(const char *lhs, i64 stride, int rows, i64 words) {
  for (; words >= LANES; words -= LANES) {
    vu32 bits = {0};
    for (int r = 0; r < rows; r++) bits |= load_32(lhs + r * stride + 4 * (words - LANES));
    if (any_lane(bits != 0)) break;
  }
  return words;
}

/* Whether a right operand of float32, or of pairs of bfloat16, has no infinity or NaN. */
OUTLINE int all_finite(const char *rhs, i64 stride, i64 panel_stride, i64 words, i64 columns, i64 panel, int pairs) {
  vmask found = {0};
  for (i64 column = 0; column < columns; column += LANES) {
    const char *top = rhs + column / panel * panel_stride + column % panel * 4;
    vmask here = {0};
    for (i64 k = 0; k < words; k++) {
      vu32 missing = ~load_32(top + k * stride);
      here |= ((missing & 0x7f800000) == 0) | (((missing & 0x7f80) == 0) & -pairs);
    }
    found |= here & first_lanes(columns - column);
  }
  return !any_lane(found);
}
