/* Loads and stores of raw bits, by element width. A lane whose mask is 0 touches no memory, and loads 0. */

#define UNALIGNED(T, p) (((struct __attribute__((packed, may_alias)) { T value; } *)(p))->value)

/* `offsets` is a vector of element counts, of either width. Lanes store in order, so the last one wins. */
#define GATHER(R, T, base, offsets, m)                       \
  ({                                                         \
    __typeof__(offsets) at = (offsets);                      \
    vmask on = (m);                                          \
    R got = {0};                                             \
    FOR_LANES(l) if (on[l]) got[l] = UNALIGNED(T, (const T *)(base) + at[l]); \
    got;                                                     \
  })
#define SCATTER(T, base, offsets, x, m)                      \
  ({                                                         \
    __typeof__(offsets) at = (offsets);                      \
    __typeof__(x) put = (x);                                 \
    vmask on = (m);                                          \
    FOR_LANES(l) if (on[l]) UNALIGNED(T, (T *)(base) + at[l]) = (T)put[l]; \
  })

#define DEFINE_GATHER(WIDTH, R) \
  OUTLINE R gather_##WIDTH(const void *p, vi32 offsets, vmask m) { return GATHER(R, u##WIDTH, p, offsets, m); }
#define DEFINE_LANEWISE(WIDTH, R)                                                                                \
  OUTLINE R gather_far_##WIDTH(const void *p, vi64 offsets, vmask m) { return GATHER(R, u##WIDTH, p, offsets, m); } \
  OUTLINE void scatter_##WIDTH(void *p, vi32 offsets, R x, vmask m) { SCATTER(u##WIDTH, p, offsets, x, m); }     \
  OUTLINE void scatter_far_##WIDTH(void *p, vi64 offsets, R x, vmask m) { SCATTER(u##WIDTH, p, offsets, x, m); }
DEFINE_LANEWISE(8, vu32) DEFINE_LANEWISE(16, vu32) DEFINE_LANEWISE(32, vu32) DEFINE_LANEWISE(64, vu64)
DEFINE_GATHER(8, vu32) DEFINE_GATHER(16, vu32) DEFINE_GATHER(64, vu64)

#define DEFINE_LOAD(WIDTH, R) INLINE R load_##WIDTH(const void *p) { return CONVERT(UNALIGNED(vu##WIDTH, p), R); }
#define DEFINE_STORE(WIDTH, R) INLINE void store_##WIDTH(void *p, R x) { UNALIGNED(vu##WIDTH, p) = CONVERT(x, vu##WIDTH); }
#define DEFINE_MASKED(WIDTH, R)                                                          \
  INLINE R load_if_##WIDTH(const void *p, vmask m) { return gather_##WIDTH(p, IOTA, m); } \
  INLINE void store_if_##WIDTH(void *p, R x, vmask m) { scatter_##WIDTH(p, IOTA, x, m); }
DEFINE_LOAD(32, vu32) DEFINE_STORE(32, vu32) DEFINE_LOAD(64, vu64) DEFINE_STORE(64, vu64)

#define MEMORY(WIDTH, p) (*(char(*)[LANES * WIDTH / 8])(p))
#if defined(__AVX2__) && LANES >= 8 /* GCC widens in two halves. */
#define DEFINE_WIDENING_LOAD(WIDTH, instruction)                          \
  INLINE vu32 load_##WIDTH(const void *p) {                               \
    vu32 x;                                                               \
    __asm__(instruction " %1, %0" : "=v"(x) : "m"(MEMORY(WIDTH, p)));     \
    return x;                                                             \
  }
DEFINE_WIDENING_LOAD(8, "vpmovzxbd") DEFINE_WIDENING_LOAD(16, "vpmovzxwd")
#else
DEFINE_LOAD(8, vu32) DEFINE_LOAD(16, vu32)
#endif

#if defined(HAS_AVX512)
#define DEFINE_NARROWING_STORE(WIDTH, instruction) \
  INLINE void store_##WIDTH(void *p, vu32 x) { __asm__(instruction " %1, %0" : "=m"(MEMORY(WIDTH, p)) : "v"(x)); }
#define DEFINE_PREDICATED(WIDTH, load, store)                                                    \
  INLINE vu32 load_if_##WIDTH(const void *p, vmask m) {                                          \
    vu32 x;                                                                                      \
    __asm__(load " %1, %0%{%2%}%{z%}" : "=v"(x) : "m"(MEMORY(WIDTH, p)), "Yk"(lane_bits(m)));    \
    return x;                                                                                    \
  }                                                                                              \
  INLINE void store_if_##WIDTH(void *p, vu32 x, vmask m) {                                       \
    __asm__(store " %1, %0%{%2%}" : "+m"(MEMORY(WIDTH, p)) : "v"(x), "Yk"(lane_bits(m)));        \
  }
DEFINE_NARROWING_STORE(8, "vpmovdb") DEFINE_NARROWING_STORE(16, "vpmovdw")
DEFINE_PREDICATED(8, "vpmovzxbd", "vpmovdb") DEFINE_PREDICATED(16, "vpmovzxwd", "vpmovdw")
DEFINE_PREDICATED(32, "vmovdqu32", "vmovdqu32") DEFINE_MASKED(64, vu64)
INLINE vu32 gather_32(const void *p, vi32 offsets, vmask m) {
  vu32 x = {0};
  u16 bits = lane_bits(m);
  /* Volatile, since a clobber says only that memory is written, and GCC would reuse an earlier result. */
  __asm__ volatile("vpgatherdd (%2,%3,4), %0%{%1%}" : "+&v"(x), "+Yk"(bits) : "r"(p), "v"(offsets) : "memory");
  return x;
}
#else
DEFINE_STORE(8, vu32) DEFINE_STORE(16, vu32) DEFINE_GATHER(32, vu32)
DEFINE_MASKED(8, vu32) DEFINE_MASKED(16, vu32) DEFINE_MASKED(64, vu64)
#if defined(__AVX2__) && LANES == 8
INLINE vu32 load_if_32(const void *p, vmask m) {
  vu32 x;
  __asm__("vpmaskmovd %1, %2, %0" : "=x"(x) : "m"(MEMORY(32, p)), "x"(m));
  return x;
}
INLINE void store_if_32(void *p, vu32 x, vmask m) {
  __asm__("vpmaskmovd %1, %2, %0" : "+m"(MEMORY(32, p)) : "x"(x), "x"(m));
}
#else
DEFINE_MASKED(32, vu32)
#endif
#endif

/* Elements 2 to 4 apart, as that many masked vectors and shuffles. `stride` is a literal. */

#define LANE_TIMES(l, stride) ((l) * (stride) % LANES)
#define LANE_OWNER(l, code) (((l) + (code) / 8 * LANES) / ((code) % 8) % LANES)
#define SPREAD(x, stride, part) SHUFFLE((vu32)(x), (vu32)(x), LANE_OWNER, (part) * 8 + (stride))
#define SPREAD_MASK(m, stride, part) ((vmask)SPREAD(m, stride, part) & ((IOTA + (part) * LANES) % (stride) == 0))
#define LOAD_PART(WIDTH, stride, part)                                                        \
  if (part < stride) {                                                                        \
    vu32 loaded = load_if_##WIDTH(start + part * LANES, SPREAD_MASK(on, stride, part));       \
    got |= SHUFFLE(loaded, loaded, LANE_TIMES, stride) & (vu32)(IOTA * stride / LANES == part); \
  }
#define STORE_PART(WIDTH, stride, part) \
  if (part < stride) store_if_##WIDTH(start + part * LANES, SPREAD(put, stride, part), SPREAD_MASK(on, stride, part));
#define EACH_PART(PART, WIDTH, stride) PART(WIDTH, stride, 0) PART(WIDTH, stride, 1) PART(WIDTH, stride, 2) PART(WIDTH, stride, 3)
#define LOAD_STRIDED(WIDTH, p, stride, m) \
  ({ const u##WIDTH *start = (const void *)(p); vmask on = (m); vu32 got = {0}; EACH_PART(LOAD_PART, WIDTH, stride) got; })
#define STORE_STRIDED(WIDTH, p, stride, x, m) \
  ({ u##WIDTH *start = (void *)(p); vmask on = (m); vu32 put = (x); EACH_PART(STORE_PART, WIDTH, stride) })

/* Operands of 2 or 4 bits an element, packed low bits first. Offsets count elements. */

INLINE u32 read_packed(const u8 *p, i64 offset, int width) {
  return p[offset * width >> 3] >> (offset * width & 7) & ((1u << width) - 1);
}
OUTLINE vu32 gather_packed(const u8 *p, vi64 offsets, vmask m, int width) {
  vu32 x = {0};
  FOR_LANES(l) if (m[l]) x[l] = read_packed(p, offsets[l], width);
  return x;
}
INLINE vu32 load_packed(const u8 *p, i64 offset, int width) {
  if (offset * width & 7) return gather_packed(p, CONVERT(IOTA, vi64) + offset, splat_mask(-1), width);
  u64 bits = 0;
  __builtin_memcpy(&bits, p + (offset * width >> 3), LANES * width / 8);
  vu32 words = select_vu32(IOTA * width < 32, splat_u32((u32)bits), splat_u32((u32)(bits >> 32)));
  return words >> (vu32)(IOTA * width & 31) & ((1u << width) - 1);
}

/* Transposes 32-bit words, inverting the bits of `flip`. Strides count bytes. */

#define LANE_ZIP(l, half) ((l) / 2 + (l) % 2 * LANES + (half) * (LANES / 2))
INLINE void transpose_registers(vu32 rows[LANES]) {
  _Pragma("GCC unroll 4") for (int round = 1; round < LANES; round *= 2) {
    vu32 zipped[LANES];
    _Pragma("GCC unroll 8") for (int r = 0; r < LANES / 2; r++) {
      zipped[2 * r] = SHUFFLE(rows[r], rows[r + LANES / 2], LANE_ZIP, 0);
      zipped[2 * r + 1] = SHUFFLE(rows[r], rows[r + LANES / 2], LANE_ZIP, 1);
    }
    _Pragma("GCC unroll 16") FOR_LANES(r) rows[r] = zipped[r];
  }
}
OUTLINE void transpose_square(char *to, i64 to_stride, const char *from, i64 from_stride, u32 flip) {
  vu32 square[LANES];
  _Pragma("GCC unroll 16") FOR_LANES(r) square[r] = load_32(from + r * from_stride) ^ flip;
  transpose_registers(square);
  _Pragma("GCC unroll 16") FOR_LANES(c) store_32(to + c * to_stride, square[c]);
}
OUTLINE void transpose_words(void *to, i64 to_stride, const void *from, i64 from_stride, i64 rows, i64 columns, u32 flip) {
  for (i64 r = 0; r < rows; r += LANES)
    for (i64 c = 0; c < columns; c += LANES) {
      const char *source = (const char *)from + r * from_stride + 4 * c;
      char *target = (char *)to + c * to_stride + 4 * r;
      if (r + LANES <= rows && c + LANES <= columns) {
        transpose_square(target, to_stride, source, from_stride, flip);
        continue;
      }
      vu32 edge[LANES] = {{0}};
      for (i64 i = 0; i < min_i64(LANES, rows - r); i++) edge[i] = load_if_32(source + i * from_stride, first_lanes(columns - c));
      transpose_square((char *)edge, sizeof(vu32), (char *)edge, sizeof(vu32), flip);
      for (i64 i = 0; i < min_i64(LANES, columns - c); i++) store_if_32(target + i * to_stride, edge[i], first_lanes(rows - r));
    }
}

/* Updates of one element. `next` is an expression of `old`, which is also the result. */

#define UPDATE_PRIVATE(T, address, next) ({ T *place = (address), old = *place; *place = (next); old; })
#define UPDATE_SHARED(T, address, next)                                                                \
  ({                                                                                                   \
    T *place = (address), old, wanted;                                                                 \
    __atomic_load(place, &old, __ATOMIC_RELAXED);                                                      \
    do wanted = (next);                                                                                \
    while (!__atomic_compare_exchange(place, &old, &wanted, 1, __ATOMIC_ACQ_REL, __ATOMIC_RELAXED));   \
    old;                                                                                               \
  })

/* What was loaded before may have been changed by another thread. */
#define REREAD() __atomic_thread_fence(__ATOMIC_ACQUIRE)
