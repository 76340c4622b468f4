/* From coefficients to RGB. The arithmetic is that of TensorFlow's decoder, bit for bit: libjpeg's
 * fast integer IDCT, its triangle filter for chroma, and its colour conversion in 16 bits. */

/* Sets the quantisers of a pair of blocks, times the factors that the fast IDCT leaves out. */
static void scale_quantisers(const u8 *given, i16 *scaled) {
  static const double factors[8] = {1, 1.387039845, 1.306562965, 1.175875602,
                                    1, 0.785694958, 0.541196100, 0.275899379};
  for (int k = 0; k < 64; k++) {
    int at = ZIGZAG[k], value = given[0] >> 4 ? word_at(given + 1 + 2 * k) : given[1 + k];
    int factor = factors[at / 16] * factors[at % 16] * 16384 + 0.5;
    scaled[at] = scaled[at + 8] = ((int64_t)value * factor + 2048) >> 12;
  }
}

/* The IDCT of Arai, Agui and Nakajima along one axis. TIMES multiplies by a number of 256ths. */
#define IDCT(T, TIMES, v)                                                          \
  do {                                                                             \
    T a = v[0] + v[4], b = v[0] - v[4], c = v[2] + v[6];                           \
    T d = TIMES(v[2] - v[6], 362) - c;                                             \
    T p = v[5] + v[3], q = v[5] - v[3], r = v[1] + v[7], s = v[1] - v[7];          \
    T shared = TIMES(q + s, 473), odd0 = r + p;                                    \
    T odd1 = TIMES(q, -413) - q + shared - odd0;                                   \
    T odd2 = TIMES(r - p, 362) - odd1, odd3 = TIMES(s, 277) - shared + odd2;       \
    v[0] = a + c + odd0, v[7] = a + c - odd0, v[1] = b + d + odd1;                 \
    v[6] = b + d - odd1, v[2] = b - d + odd2, v[5] = b - d - odd2;                 \
    v[4] = a - c + odd3, v[3] = a - c - odd3;                                      \
  } while (0)

/* libjpeg-turbo's code for x86 shifts first, which overflows at sharp edges. So must ours. */
#ifdef __x86_64__
#define TIMES(x, n) ((i16)((x) * 4) * (i16)((n) * 64) >> 16)
#else
#define TIMES(x, n) ((i16)(x) * (n) >> 8)
#endif

INLINE u8 clamped(int value) { return LEAST(MOST(value, 0), 255); }

/* Turns pairs of blocks into 8 lines of samples, and leaves the blocks zero. */
static void to_samples(i16 *restrict blocks, int pairs, const i16 *restrict quantisers,
                       u8 *restrict out, size_t stride) {
  for (; pairs--; blocks += PAIR, out += 16) {
    i16 v[8], columns[8][16];
    for (int x = 0; x < 16; x++) {
      for (int y = 0; y < 8; y++) v[y] = blocks[16 * y + x] * quantisers[16 * y + x];
      IDCT(i16, TIMES, v);
      for (int y = 0; y < 8; y++) columns[y][x] = v[y];
    }
    u8 samples[16][8];
    for (int half = 0; half < 16; half++) {
      for (int x = 0; x < 8; x++) v[x] = ((i16 *)columns)[8 * half + x];
      IDCT(i16, TIMES, v);
      for (int x = 0; x < 8; x++) samples[half][x] = clamped((v[x] >> 5) + 128);
    }
    for (int y = 0; y < 8; y++) memcpy(out + y * stride, (u8 *)samples + 16 * y, 16);
    memset(blocks, 0, 256);
  }
}

static void to_rgb(const u8 *luma, const u8 *cb, const u8 *cr, size_t count, u8 *restrict out) {
  for (size_t x = 0; x < count; x++) {
    int blue = cb[x] - 128, red = cr[x] - 128;
    out[3 * x] = clamped(luma[x] + ((91881 * red + 32768) >> 16));
    out[3 * x + 1] = clamped(luma[x] + ((32768 - 22554 * blue - 46802 * red) >> 16));
    out[3 * x + 2] = clamped(luma[x] + ((116130 * blue + 32768) >> 16));
  }
}

#ifdef __x86_64__
typedef u16 Words __attribute__((vector_size(32)));
#define V(name, ...) _mm256_##name(__VA_ARGS__)
#define TIMES_WIDE(x, n) (Words) V(mulhi_epi16, (__m256i)((x) << 2), V(set1_epi16, (n) * 64))

/* Transposes each of the two blocks. */
WIDE inline void transpose(Words *v) {
  __m256i a[8], b[8];
  for (int i = 0; i < 8; i += 2) {
    a[i] = V(unpacklo_epi16, (__m256i)v[i], (__m256i)v[i + 1]);
    a[i + 1] = V(unpackhi_epi16, (__m256i)v[i], (__m256i)v[i + 1]);
  }
  for (int i = 0; i < 4; i++) {
    int from = i / 2 * 4 + i % 2;
    b[2 * i] = V(unpacklo_epi32, a[from], a[from + 2]);
    b[2 * i + 1] = V(unpackhi_epi32, a[from], a[from + 2]);
  }
  for (int i = 0; i < 4; i++) {
    v[2 * i] = (Words)V(unpacklo_epi64, b[i], b[i + 4]);
    v[2 * i + 1] = (Words)V(unpackhi_epi64, b[i], b[i + 4]);
  }
}

WIDE void to_samples_wide(i16 *blocks, int pairs, const i16 *quantisers, u8 *out, size_t stride) {
  for (; pairs--; blocks += PAIR, out += 16) {
    Words v[8];
    for (int y = 0; y < 8; y++) {
      __m256i *line = (__m256i *)blocks + y, factors = V(loadu_si256, (__m256i *)quantisers + y);
      v[y] = (Words)V(mullo_epi16, V(loadu_si256, line), factors);
      V(storeu_si256, line, _mm256_setzero_si256());
    }
    IDCT(Words, TIMES_WIDE, v);
    transpose(v);
    IDCT(Words, TIMES_WIDE, v);
    transpose(v);
    for (int y = 0; y < 8; y += 2) {
      __m256i upper = V(srai_epi16, (__m256i)v[y], 5), lower = V(srai_epi16, (__m256i)v[y + 1], 5);
      __m256i two = V(permute4x64_epi64, V(packs_epi16, upper, lower), 0xD8) ^ V(set1_epi8, -128);
      V(storeu2_m128i, (__m128i *)(out + (y + 1) * stride), (__m128i *)(out + y * stride), two);
    }
  }
}

WIDE inline Words widened(const u8 *bytes) {
  return (Words)V(cvtepu8_epi16, _mm_loadu_si128((const __m128i *)bytes));
}

/* Returns x times a number of 65,536ths, rounded. */
WIDE inline Words share(Words x, i16 factor) {
  Words twice = (Words)V(mulhi_epi16, (__m256i)(x + x), V(set1_epi16, factor));
  return (Words)V(srai_epi16, (__m256i)(twice + 1), 1);
}

WIDE void to_rgb_wide(const u8 *luma, const u8 *cb, const u8 *cr, size_t count, u8 *out) {
#define LANES(...) V(setr_epi8, __VA_ARGS__, __VA_ARGS__)
  const __m256i weights = V(set1_epi32, 18734 << 16 | (u16)-22554), half = V(set1_epi32, 32768);
  for (size_t x = 0; x < count; x += 16, out += 48) {
    Words y = widened(luma + x), blue = widened(cb + x) - 128, red = widened(cr + x) - 128;
    __m256i low = V(madd_epi16, V(unpacklo_epi16, (__m256i)blue, (__m256i)red), weights);
    __m256i high = V(madd_epi16, V(unpackhi_epi16, (__m256i)blue, (__m256i)red), weights);
    low = V(srai_epi32, V(add_epi32, low, half), 16);
    high = V(srai_epi32, V(add_epi32, high, half), 16);
    Words r = y + red + share(red, 26345), g = y - red + (Words)V(packs_epi32, low, high);
    Words b = y + blue + blue + share(blue, -14942);
    /* Each half of a vector has 8 pixels, which become 16 bytes and 8 more. */
    __m256i rg = V(packus_epi16, (__m256i)r, (__m256i)g), bb = V(packus_epi16, (__m256i)b, (__m256i)b);
    __m256i head =
        V(shuffle_epi8, rg, LANES(0, 8, -1, 1, 9, -1, 2, 10, -1, 3, 11, -1, 4, 12, -1, 5)) |
        V(shuffle_epi8, bb, LANES(-1, -1, 0, -1, -1, 1, -1, -1, 2, -1, -1, 3, -1, -1, 4, -1));
    __m256i tail =
        V(shuffle_epi8, rg, LANES(13, -1, 6, 14, -1, 7, 15, -1, 0, 0, 0, 0, 0, 0, 0, 0)) |
        V(shuffle_epi8, bb, LANES(-1, 5, -1, -1, 6, -1, -1, 7, 0, 0, 0, 0, 0, 0, 0, 0));
    _mm_storeu_si128((__m128i *)out, V(castsi256_si128, head));
    _mm_storel_epi64((__m128i *)(out + 16), V(castsi256_si128, tail));
    _mm_storeu_si128((__m128i *)(out + 24), V(extracti128_si256, head, 1));
    _mm_storel_epi64((__m128i *)(out + 40), V(extracti128_si256, tail, 1));
  }
}
#endif

/* Makes a line of chroma from the `count` samples of the nearest line and of the next nearest,
 * which is above for an `even` line. `sums` has room for two more. */
INLINE void upsample(const u8 *near, const u8 *far, size_t count, const Component *luma, bool even,
                     u16 *restrict sums, u8 *restrict out) {
  if (luma->across == 1) {
    for (size_t x = 0; x < count; x++) out[x] = (u16)(3 * near[x] + far[x] + 2 - even) >> 2;
    return;
  }
  u16 left = luma->down == 2 ? 8 : 4, right = luma->down == 2 ? 7 : 8;
  for (size_t x = 0; x < count; x++) sums[x + 1] = 3 * near[x] + far[x];
  sums[0] = sums[1], sums[count + 1] = sums[count];
  for (size_t x = 0; x < count; x++) {
    out[2 * x] = (u16)(3 * sums[x + 1] + sums[x] + left) >> 4;
    out[2 * x + 1] = (u16)(3 * sums[x + 1] + sums[x + 2] + right) >> 4;
  }
}
