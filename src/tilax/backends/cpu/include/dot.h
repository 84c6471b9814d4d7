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

/* GCC would load a vector anew for each product that it is in. */
INLINE vf32 in_register(vf32 x) {
#if defined(VECTOR_REGISTER) && defined(__AVX2__)
  __asm__("" : "+" VECTOR_REGISTER(x));
#endif
  return x;
}

INLINE void prefetch_lines(const char *p, int count) {
  _Pragma("GCC unroll 8") for (int n = 0; n < count; n++) __builtin_prefetch(p + 64 * n, 0, 2);
}

/* Lane l of the result is the sum of the lanes of x[l]. Every lane adds its terms in the same order.

   Each round halves the vectors. Those that stay within 128 bits come first, where they are many, as they cost less. */
#define LANE_OF_PAIR(l, odd) ((l) / 4 * 4 + (l) % 2 * 2 + (odd) + (l) % 4 / 2 * LANES)
#define QUAD_OF_PAIR(l, odd) ((l) / 4 * 8 + (odd) * 4 + (l) % 4)
#define ADD_PAIRS(a, b, f) (SHUFFLE(a, b, f, 0) + SHUFFLE(a, b, f, 1))
INLINE vf32 sum_each(const vf32 x[LANES]) {
  vf32 quads[LANES / 4];
  _Pragma("GCC unroll 4") for (int q = 0; q < LANES / 4; q++) {
    vf32 low = ADD_PAIRS(x[4 * q], x[4 * q + 1], LANE_OF_PAIR), high = ADD_PAIRS(x[4 * q + 2], x[4 * q + 3], LANE_OF_PAIR);
    quads[q] = ADD_PAIRS(low, high, LANE_OF_PAIR);
  }
#if LANES == 16
  quads[0] = ADD_PAIRS(quads[0], quads[1], QUAD_OF_PAIR);
  quads[1] = ADD_PAIRS(quads[2], quads[3], QUAD_OF_PAIR);
#endif
#if LANES >= 8
  quads[0] = ADD_PAIRS(quads[0], quads[1], QUAD_OF_PAIR);
#endif
  return quads[0];
}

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

/* Transposes 32-bit words, inverting the bits of `flip`. Strides count bytes.

   Shuffles within 128 bits are the cheap ones, so loads move the quads: a vector takes one from every fourth row. Four
   such vectors then give four columns of a square. */

#define INSERT_QUAD(instruction, q) \
  __asm__(instruction " $" #q ", %1, %0, %0" : "+" VECTOR_REGISTER(x) : "m"(*(const char(*)[16])(p + q * stride)))
INLINE vf32 load_quads(const char *p, i64 stride) {
  vf32 x;
#if defined(__AVX512F__) && LANES == 16
  __asm__("vbroadcastf32x4 %1, %0" : "=v"(x) : "m"(*(const char(*)[16])p));
  INSERT_QUAD("vinsertf32x4", 1); INSERT_QUAD("vinsertf32x4", 2); INSERT_QUAD("vinsertf32x4", 3);
#elif defined(__AVX2__) && LANES == 8
  __asm__("vmovups %1, %x0" : "=x"(x) : "m"(*(const char(*)[16])p));
  INSERT_QUAD("vinsertf128", 1);
#else
  for (int q = 0; q < LANES / 4; q++) __builtin_memcpy((char *)&x + 16 * q, p + q * stride, 16);
#endif
  return x;
}
#define LANE_OF_HALVES(l, high) ((l) / 4 * 4 + (l) % 2 + (high) * 2 + (l) % 4 / 2 * LANES)
INLINE void transpose_quads(char *to, i64 to_stride, const char *from, i64 from_stride, u32 flip) {
  vf32 a = load_quads(from, 4 * from_stride), b = load_quads(from + from_stride, 4 * from_stride);
  vf32 c = load_quads(from + 2 * from_stride, 4 * from_stride), d = load_quads(from + 3 * from_stride, 4 * from_stride);
  vf32 low_ab = SHUFFLE(a, b, LANE_OF_HALVES, 0), high_ab = SHUFFLE(a, b, LANE_OF_HALVES, 1);
  vf32 low_cd = SHUFFLE(c, d, LANE_OF_HALVES, 0), high_cd = SHUFFLE(c, d, LANE_OF_HALVES, 1);
  store_32(to, (vu32)SHUFFLE(low_ab, low_cd, LANE_OF_PAIR, 0) ^ flip);
  store_32(to + to_stride, (vu32)SHUFFLE(low_ab, low_cd, LANE_OF_PAIR, 1) ^ flip);
  store_32(to + 2 * to_stride, (vu32)SHUFFLE(high_ab, high_cd, LANE_OF_PAIR, 0) ^ flip);
  store_32(to + 3 * to_stride, (vu32)SHUFFLE(high_ab, high_cd, LANE_OF_PAIR, 1) ^ flip);
}
/* LANES rows, and a multiple of four columns. The next such rows are prefetched. */
OUTLINE void transpose_band(char *to, i64 to_stride, const char *from, i64 from_stride, i64 columns, u32 flip) {
  for (i64 c = 0; c < columns; c += 4) {
    const char *ahead = from + (LANES + c / 4 % 4 * (LANES / 4)) * from_stride + c / 16 * 64;
    _Pragma("GCC unroll 4") for (int r = 0; r < LANES / 4; r++) __builtin_prefetch(ahead + r * from_stride, 0, 2);
    transpose_quads(to + c * to_stride, to_stride, from + 4 * c, from_stride, flip);
  }
}
/* The last band and its last quad overlap those before, so only a side that is too short for one needs masks. */
OUTLINE void transpose_matrix(void *to, i64 to_stride, const void *from, i64 from_stride, i64 rows, i64 columns, u32 flip) {
  for (i64 top = 0; top < rows; top += LANES) {
    i64 r = max_i64(0, min_i64(top, rows - LANES));
    const char *source = (const char *)from + r * from_stride;
    char *target = (char *)to + 4 * r;
    i64 whole = r + LANES <= rows ? columns / 4 * 4 : 0;
    transpose_band(target, to_stride, source, from_stride, whole, flip);
    if (whole && whole < columns) transpose_band(target + (columns - 4) * to_stride, to_stride, source + 4 * (columns - 4), from_stride, 4, flip);
    for (i64 c = 0; !whole && c < columns; c += LANES) {
      vu32 edge[LANES] = {{0}}, turned[LANES];
      for (i64 i = 0; i < min_i64(LANES, rows - r); i++) edge[i] = load_if_32(source + i * from_stride + 4 * c, first_lanes(columns - c));
      transpose_band((char *)turned, sizeof(vu32), (char *)edge, sizeof(vu32), LANES, flip);
      for (i64 i = 0; i < min_i64(LANES, columns - c); i++) store_if_32(target + (c + i) * to_stride, turned[i], first_lanes(rows - r));
    }
  }
}
