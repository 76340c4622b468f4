/* Huffman decoding, which is most of a photograph's cost. Each look-up waits for the one before,
 * so a look-up takes two symbols where it can. Blocks outside the box are only stepped over. */

enum {
  PEEK = 11,           /* The bits that one look-up sees. */
  END_OF_BLOCK = 128,  /* As an advance, it passes any place that a coefficient can have. */
  /* Two blocks lie side by side, as 8 rows of 16, and after them a row for stores that are void. */
  PAIR = 9 * 16,
  MCU_BYTES = 2048,    /* More than the 6 blocks of an MCU can take, at 26 bits a coefficient. */
};

/* What some bits stand for: perhaps a first coefficient that lies wholly within them, and then a
 * symbol whose value's bits may lie beyond. */
typedef struct {
  u8 bits, advance;  /* Of both together. No bits: the code is longer than PEEK, or invalid. */
  u8 first_bits, first_advance;
  i16 first_value;
  u16 mask;          /* Of the last value's bits. */
} Step;

typedef struct {
  u8 given[16 + 256];     /* As in the file. The next image often has the same. */
  bool built;
  i32 limits[17];         /* By length: the first 16 bits that start with a longer code. */
  i32 offsets[17];        /* By length: from a code to its symbol's place in `given`. */
  u16 symbols[1 << PEEK]; /* A code's length times 256 plus its symbol, or 0. */
  Step steps[1 << PEEK];
} Table;

#define Z(n) ((n) / 8 * 16 + (n) % 8)
#define Z8(a, b, c, d, e, f, g, h) Z(a), Z(b), Z(c), Z(d), Z(e), Z(f), Z(g), Z(h)
static const u8 ZIGZAG[256] = {
    Z8(0, 1, 8, 16, 9, 2, 3, 10),       Z8(17, 24, 32, 25, 18, 11, 4, 5),
    Z8(12, 19, 26, 33, 40, 48, 41, 34), Z8(27, 20, 13, 6, 7, 14, 21, 28),
    Z8(35, 42, 49, 56, 57, 50, 43, 36), Z8(29, 22, 15, 23, 30, 37, 44, 51),
    Z8(58, 59, 52, 45, 38, 31, 39, 46), Z8(53, 60, 61, 54, 47, 55, 62, 63),
    [64 ... 255] = 8 * 16};

/* Returns the signed value that the last bits stand for. */
INLINE int extended(u32 bits, u32 mask) {
  bits &= mask;
  return (int)bits - (int)(mask & -(u32)(2 * bits < mask));
}

INLINE Step step_of(int code) {
  int size = code & 15, run = code >> 4 & 15;
  if (!code || size > 10) return (Step){0};
  /* Without a first coefficient, a zero is stored at the next place, which is still empty. */
  return (Step){(code >> 8) + size, size || run == 15 ? run + 1 : END_OF_BLOCK, 0, 1, 0,
                (1 << size) - 1};
}

static bool build_table(Table *table, const u8 *given, bool ac) {
  int size = 16 + symbol_count(given), code = 0, at = 16;
  if (table->built && !memcmp(table->given, given, size)) return true;
  table->built = false;
  memcpy(table->given, given, size);
  memset(table->symbols, 0, sizeof table->symbols);
  for (int length = 1; length <= 16; length++, code *= 2) {
    if (code + given[length - 1] >= 1 << length) return false;
    table->offsets[length] = at - code;
    for (int i = 0; i < given[length - 1]; i++, code++, at++) {
      if (!ac && given[at] > 11) return false;
      if (length > PEEK) continue;
      u16 *same = table->symbols + (code << (PEEK - length)), both = length << 8 | given[at];
      for (int j = 0; j < 1 << (PEEK - length); j++) same[j] = both;
    }
    table->limits[length] = code << (16 - length);
  }
  for (int i = 0; ac && i < 1 << PEEK;) {
    Step first = step_of(table->symbols[i]);
    int left = PEEK - first.bits;
    if (!first.bits || left <= 0 || first.advance == END_OF_BLOCK) {
      table->steps[i++] = first;
      continue;
    }
    i16 value = extended(i >> left, first.mask);
    for (int rest = 0; rest < 1 << left; rest++) {
      int next = table->symbols[rest << first.bits];
      Step last = step_of(next);
      if (last.bits && next >> 8 <= left)
        table->steps[i++] = (Step){first.bits + last.bits, first.advance + last.advance,
                                   first.bits, first.advance, value, last.mask};
      else
        table->steps[i++] = first;
    }
  }
  return table->built = true;
}

/* Returns what `symbols` would hold for a code that is too long for it. */
INLINE int long_code(const Table *table, u64 bits) {
  int start = bits >> 48;
  if (start < table->limits[PEEK]) return 0;
  for (int length = PEEK + 1; length <= 16; length++)
    if (start < table->limits[length])
      return length << 8 | table->given[(start >> (16 - length)) + table->offsets[length]];
  return 0;
}

/* Returns at least 57 bits from a place, in the top of a word. */
INLINE u64 bits_at(const u8 *data, size_t place) {
  u64 word;
  memcpy(&word, data + (place >> 3), 8);
  return __builtin_bswap64(word) << (place & 7);
}

/* Reads one block, into the zeros of `block` if `keep`. `ahead` holds at least 31 bits from
 * `place`: the look-up uses those, and so need not wait for the load of a fresh word. */
INLINE bool read_block(const u8 *data, size_t *place, u64 *ahead, const Table *dc, const Table *ac,
                       i16 *predictor, i16 *block, bool keep) {
  size_t at = *place, k = 0;
  u64 bits = *ahead, word = bits_at(data, at);
  int code = dc->symbols[bits >> (64 - PEEK)];
  if (RARE(!code) && !(code = long_code(dc, word))) return false;
  int length = (code >> 8) + (code & 15);
  *predictor += extended(word >> (64 - length), (1 << (code & 15)) - 1);
  if (keep) block[0] = *predictor;
  bits = word << length, at += length;
  const Step *step;
  Step rare;
  do {
    step = &ac->steps[bits >> (64 - PEEK)];
    word = bits_at(data, at);
    if (RARE(!step->bits)) {
      rare = step_of(long_code(ac, word)), step = &rare;
      if (!rare.bits) return false;
    }
    size_t used = step->bits;
    bits = word << used, at += used;
    if (keep) block[ZIGZAG[k + step->first_advance]] = step->first_value;
    k += step->advance;
    if (keep) block[ZIGZAG[k]] = extended(word >> (-used & 63), step->mask);
  } while (k < 63);
  size_t first = k - step->advance + step->first_advance;
  if (RARE(first >= 63) && step->first_bits) {
    /* The block was full after the first coefficient. What followed is the next block's. */
    at -= step->bits - step->first_bits, bits = word << step->first_bits, k = first;
  }
  *place = at, *ahead = bits;
  return k - 64 >= END_OF_BLOCK - 64;  /* Not if a run of zeros has left the block. */
}
