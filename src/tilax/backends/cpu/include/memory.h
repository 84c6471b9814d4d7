/* Loads and stores of raw bits, by element width. A lane whose mask is 0 touches no memory, and loads 0. */

#define UNALIGNED(T, p) (((struct __attribute__((packed, may_alias)) { T value; } *)(p))->value)
#define MEMORY(WIDTH, p) UNALIGNED(vu##WIDTH, p)
#define ANY_ELEMENT(WIDTH, p, offset) UNALIGNED(u##WIDTH, (const u##WIDTH *)(p) + (offset))
#define EVERY_LANE(l) _Pragma("GCC unroll 16") FOR_LANES(l)
#define EACH_ACTIVE(l, m) for (u32 todo = lane_bits(m), l; todo && (l = __builtin_ctz(todo), 1); todo &= todo - 1)

/* Whether `count` elements from `start` lie in [low, high). If so, lanes that are off may be read all the same. */
#define WITHIN(start, count, low, high) __builtin_expect((start) >= (low) && (start) <= (high) - (count), 1)

/* Whole vectors. */

typedef u64 two_u64 __attribute__((vector_size(16)));
#define DEFINE_LOAD(WIDTH, R) INLINE R load_##WIDTH(const void *p) { return CONVERT(UNALIGNED(vu##WIDTH, p), R); }
#define DEFINE_STORE(WIDTH, R) INLINE void store_##WIDTH(void *p, R x) { UNALIGNED(vu##WIDTH, p) = narrow_##WIDTH(x); }
#define narrow_32(x) (x)
#define narrow_64(x) (x)
DEFINE_LOAD(32, vu32) DEFINE_STORE(32, vu32) DEFINE_LOAD(64, vu64)

/* GCC copies a vector wider than a register through the stack. GCC 12 can crash if a union cuts it in halves. */
#if defined(HAS_AVX2)
INLINE void store_64(void *p, vu64 x) {
  UNALIGNED(hu64, p) = (hu64){x[0], x[1], x[2], x[3]};
  UNALIGNED(hu64, (u64 *)p + 4) = (hu64){x[4], x[5], x[6], x[7]};
}
#else
DEFINE_STORE(64, vu64)
#endif

#if defined(HAS_AVX512) || defined(HAS_AVX2) /* GCC widens in two halves. */
#define DEFINE_WIDENING_LOAD(WIDTH, instruction)                          \
  INLINE vu32 load_##WIDTH(const void *p) {                               \
    vu32 x;                                                               \
    __asm__(instruction " %1, %0" : "=v"(x) : "m"(MEMORY(WIDTH, p)));     \
    return x;                                                             \
  }
DEFINE_WIDENING_LOAD(8, "vpmovzxbd") DEFINE_WIDENING_LOAD(16, "vpmovzxwd")
#elif defined(__aarch64__)
#define DEFINE_WIDENING_LOAD(WIDTH, instructions)                         \
  INLINE vu32 load_##WIDTH(const void *p) {                               \
    vu32 x = (vu32)(hu64){UNALIGNED(NARROW_BITS_##WIDTH, p)};             \
    __asm__(instructions "uxtl %0.4s, %0.4h" : "+w"(x));                  \
    return x;                                                             \
  }
#define NARROW_BITS_8 u32
#define NARROW_BITS_16 u64
DEFINE_WIDENING_LOAD(8, "uxtl %0.8h, %0.8b\n\t") DEFINE_WIDENING_LOAD(16, "")
#else
DEFINE_LOAD(8, vu32) DEFINE_LOAD(16, vu32)
#endif

/* Each lane must fit in the narrow type. GCC would mask them first, and make bytes one at a time. */
#if defined(HAS_AVX2)
INLINE vu16 narrow_16(vu32 x) {
  vu16 packed;
  __asm__("vextracti128 $1, %1, %0\n\tvpackusdw %0, %x1, %0" : "=&x"(packed) : "x"(x));
  return packed;
}
INLINE vu8 narrow_8(vu32 x) {
  two_u64 packed = (two_u64)narrow_16(x);
  __asm__("vpackuswb %0, %0, %0" : "+x"(packed));
  return (vu8)packed[0];
}
#else
INLINE vu16 narrow_16(vu32 x) { return CONVERT(x, vu16); }
INLINE vu8 narrow_8(vu32 x) {
#ifdef __aarch64__
  __asm__("xtn %0.4h, %0.4s\n\txtn %0.8b, %0.8h" : "+w"(x));
  return (vu8)x[0];
#else
  return CONVERT(x, vu8);
#endif
}
#endif

#if defined(HAS_AVX512)
#define DEFINE_NARROWING_STORE(WIDTH, instruction) \
  INLINE void store_##WIDTH(void *p, vu32 x) { __asm__(instruction " %1, %0" : "=m"(MEMORY(WIDTH, p)) : "v"(x)); }
DEFINE_NARROWING_STORE(8, "vpmovdb") DEFINE_NARROWING_STORE(16, "vpmovdw")
#else
DEFINE_STORE(8, vu32) DEFINE_STORE(16, vu32)
#endif

#define LANE_BACKWARDS(l, x) (LANES - 1 - (l))
#define REVERSE(x) ({ vu32 forwards = (vu32)(x); SHUFFLE(forwards, forwards, LANE_BACKWARDS, 0); })

/* Gathers and scatters of every lane, by scalar accesses. Lanes store in order, so the last one wins.

   `offsets` count elements, and none is negative. They leave their register two at a time, which on AVX2 is faster
   than `vpgatherdd`. `R` is the type of the vector. */

#define LANE_OFFSET(l, pairs) ((u32)((pairs)[(l) / 2] >> (l) % 2 * 32))
#define LANE_GATHERED(l, WIDTH) ANY_ELEMENT(WIDTH, base, LANE_OFFSET(l, pairs))
#define LANE_SCATTERED(l, WIDTH) (LANE_GATHERED(l, WIDTH) = put[l])
#define LANE_STRIDED(l, WIDTH) ANY_ELEMENT(WIDTH, base, (l) * apart)
#define LANE_SPREAD(l, WIDTH) (LANE_STRIDED(l, WIDTH) = put[l])
#define gather_all(WIDTH, p, offsets) \
  ({ const void *base = (p); hu64 pairs = (hu64)(offsets); (vu32){EACH_LANE(LANE_GATHERED, WIDTH)}; })
#define scatter_all(WIDTH, R, p, offsets, x) \
  ({ void *base = (p); hu64 pairs = (hu64)(offsets); R put = (x); EACH_LANE(LANE_SCATTERED, WIDTH); })
#define gather_every(WIDTH, p, stride) \
  ({ const void *base = (p); i64 apart = (stride); (vu32){EACH_LANE(LANE_STRIDED, WIDTH)}; })
#define scatter_every(WIDTH, R, p, stride, x) \
  ({ void *base = (p); i64 apart = (stride); R put = (x); EACH_LANE(LANE_SPREAD, WIDTH); })

/* The same under a mask, with offsets of any sign. */

#define DEFINE_GATHER(name, WIDTH, R, Offsets)                     \
  OUTLINE R name##WIDTH(const void *p, Offsets offsets, vmask m) { \
    R got = {0};                                                   \
    EACH_ACTIVE(l, m) got[l] = ANY_ELEMENT(WIDTH, p, offsets[l]);  \
    return got;                                                    \
  }
#define DEFINE_SCATTER(name, WIDTH, R, Offsets)                      \
  OUTLINE void name##WIDTH(void *p, Offsets offsets, R x, vmask m) { \
    EACH_ACTIVE(l, m) ANY_ELEMENT(WIDTH, p, offsets[l]) = x[l];      \
  }
#define DEFINE_LANEWISE(WIDTH, R) \
  DEFINE_GATHER(gather_far_, WIDTH, R, vi64) DEFINE_SCATTER(scatter_, WIDTH, R, vi32) DEFINE_SCATTER(scatter_far_, WIDTH, R, vi64)
DEFINE_LANEWISE(8, vu32) DEFINE_LANEWISE(16, vu32) DEFINE_LANEWISE(32, vu32) DEFINE_LANEWISE(64, vu64)
DEFINE_GATHER(gather_, 8, vu32, vi32) DEFINE_GATHER(gather_, 16, vu32, vi32) DEFINE_GATHER(gather_, 64, vu64, vi32)

#if defined(HAS_AVX512)
INLINE vu32 gather_32(const void *p, vi32 offsets, vmask m) {
  vu32 x = {0};
  u16 bits = lane_bits(m);
  /* Volatile, since a clobber says only that memory is written, and GCC would reuse an earlier result. */
  __asm__ volatile("vpgatherdd (%2,%3,4), %0%{%1%}" : "+&v"(x), "+Yk"(bits) : "r"(p), "v"(offsets) : "memory");
  return x;
}
#else
DEFINE_GATHER(gather_, 32, vu32, vi32)
#endif

#define load_apart_if(WIDTH, p, stride, m) gather_##WIDTH(p, IOTA * (stride), m)

/* Lane l is lane `index[l] % LANES` of `table`. */
#if defined(HAS_AVX512) || defined(HAS_AVX2)
#define LOOK_UP(table, index) \
  ({ vu32 found; __asm__("vpermd %1, %2, %0" : "=v"(found) : "v"(table), "v"(index)); found; })
#elif defined(__aarch64__)
#define LOOK_UP(table, index)                                                                           \
  ({                                                                                                    \
    vu32 found, bytes = ((vu32)(index) & 3) * 0x04040404 + 0x03020100;                                  \
    __asm__("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(found) : "w"(table), "w"(bytes));                     \
    found;                                                                                              \
  })
#else
#define LOOK_UP(table, index) \
  ({ vu32 found, entries = (table), places = (vu32)(index); FOR_LANES(l) found[l] = entries[places[l] % LANES]; found; })
#endif

/* Adjacent elements under a mask. */

#define DEFINE_MASKED_LOAD(WIDTH, R) \
  INLINE R load_if_##WIDTH(const void *p, vmask m) { return all_lanes(m) ? load_##WIDTH(p) : gather_##WIDTH(p, IOTA, m); }
/* A mask that the compiler knows, as at the end of a row, becomes a few plain stores. */
#define DEFINE_MASKED_STORE(WIDTH, R, some_lanes)                       \
  INLINE void store_if_##WIDTH(void *p, R x, vmask m) {                 \
    u32 bits = lane_bits(m);                                            \
    if (__builtin_constant_p(bits)) {                                   \
      STORE_PAIRS_##WIDTH;                                              \
      EVERY_LANE(l) if (bits >> l & 1) ANY_ELEMENT(WIDTH, p, l) = x[l]; \
    } else if (all_lanes(m)) {                                          \
      store_##WIDTH(p, x);                                              \
    } else if (bits) {                                                  \
      some_lanes;                                                       \
    }                                                                   \
  }
#define STORE_PAIRS_8
#define STORE_PAIRS_16
#define STORE_PAIRS_64
#define STORE_PAIRS_32                                                                      \
  hu64 pairs = (hu64)x;                                                                     \
  if ((bits & 15) == 15) UNALIGNED(two_u64, p) = (two_u64){pairs[0], pairs[1]}, bits -= 15; \
  if ((bits & 3) == 3) ANY_ELEMENT(64, p, 0) = pairs[0], bits -= 3;                         \
  if ((bits & 48) == 48) ANY_ELEMENT(64, p, 2) = pairs[2 % (LANES / 2)], bits -= 48
#define DEFINE_MASKED(WIDTH, R) \
  DEFINE_MASKED_LOAD(WIDTH, R) DEFINE_MASKED_STORE(WIDTH, R, scatter_##WIDTH(p, IOTA, x, m))
DEFINE_MASKED(64, vu64)

#if defined(HAS_AVX512)
#define DEFINE_PREDICATED(WIDTH, load, store)                                                    \
  INLINE vu32 load_if_##WIDTH(const void *p, vmask m) {                                          \
    vu32 x;                                                                                      \
    __asm__(load " %1, %0%{%2%}%{z%}" : "=v"(x) : "m"(MEMORY(WIDTH, p)), "Yk"(lane_bits(m)));    \
    return x;                                                                                    \
  }                                                                                              \
  INLINE void store_if_##WIDTH(void *p, vu32 x, vmask m) {                                       \
    __asm__(store " %1, %0%{%2%}" : "+m"(MEMORY(WIDTH, p)) : "v"(x), "Yk"(lane_bits(m)));        \
  }
DEFINE_PREDICATED(8, "vpmovzxbd", "vpmovdb") DEFINE_PREDICATED(16, "vpmovzxwd", "vpmovdw")
DEFINE_PREDICATED(32, "vmovdqu32", "vmovdqu32")
#elif defined(HAS_AVX2)
DEFINE_MASKED(8, vu32) DEFINE_MASKED(16, vu32)
INLINE vu32 load_if_32(const void *p, vmask m) {
  vu32 x;
  __asm__("vpmaskmovd %1, %2, %0" : "=x"(x) : "m"(MEMORY(32, p)), "x"(m));
  return x;
}
/* On AMD's cores this store takes as long as a dozen plain ones. */
DEFINE_MASKED_STORE(32, vu32, __asm__("vpmaskmovd %1, %2, %0" : "+m"(MEMORY(32, p)) : "x"(x), "x"(m)))
#else
DEFINE_MASKED(8, vu32) DEFINE_MASKED(16, vu32) DEFINE_MASKED(32, vu32)
#endif

/* Records of three bytes, as RGB pixels are. Each is in the low bytes of a lane, and four of them fill three words. */
#if defined(HAS_AVX512) || defined(HAS_AVX2)
#define LANE_UNPACKED(l, x) ((l) / 4 * 3 + (l) % 4)
#define LANE_PACKED(l, x) (((l) / 3 * 4 + (l) % 3) % LANES)
#define BYTES_UNPACKED(l, x) (0x80020100u + (l) % 4 * 0x030303)
#define BYTES_PACKED(l, x) ((l) % 4 == 0 ? 0x04020100u : (l) % 4 == 1 ? 0x09080605u : 0x0e0d0c0au)
#define load_24(p)                                                                                        \
  ({                                                                                                      \
    vu32 words = load_if_32(p, first_lanes(LANES / 4 * 3));                                               \
    BINARY("vpshufb", , SHUFFLE(words, words, LANE_UNPACKED, 0), ((vu32){EACH_LANE(BYTES_UNPACKED, 0)})); \
  })
#define store_24(p, x)                                                                                    \
  ({                                                                                                      \
    vu32 words = BINARY("vpshufb", , x, ((vu32){EACH_LANE(BYTES_PACKED, 0)}));                            \
    store_if_32(p, SHUFFLE(words, words, LANE_PACKED, 0), first_lanes(LANES / 4 * 3));                    \
  })
#endif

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
