/* Reads the header of a plain JPEG: 8 bits, one sequential Huffman scan, and grey, or YCbCr whose
 * chroma is at most halved either way. Whatever is unusual or wrong is declined, never mended, so
 * that TensorFlow's decoder alone decides what such a file means. */

typedef struct {
  int across, down;          /* Its blocks in one MCU. */
  const u8 *quantisers;      /* From the byte that gives their precision. */
  const u8 *dc, *ac;         /* 16 counts of codes, and then the symbols. */
} Component;

typedef struct {
  int height, width, count;
  int columns, rows;         /* Of MCUs. */
  int interval;              /* The MCUs between restart markers, or 0. */
  Component components[3];
  const u8 *scan, *end;
} Header;

INLINE int word_at(const u8 *at) { return at[0] << 8 | at[1]; }

static int symbol_count(const u8 *counts) {
  int total = 0;
  for (int i = 0; i < 16; i++) total += counts[i];
  return total;
}

static bool read_header(const u8 *file, size_t size, Header *header) {
  const u8 *at = file + 2, *end = file + size, *frame = NULL;
  const u8 *quantisers[4] = {0}, *codes[2][4] = {{0}};
  bool jfif = false;
  int transform = -1, length;
  /* Places in the scan count bits, in 32 of them. */
  if (size < 4 || size >= 1 << 28 || word_at(file) != 0xFFD8) return false;
  *header = (Header){.end = end};
  for (;; at += length) {
    while (end - at > 4 && word_at(at) == 0xFFFF) at++;
    if (end - at < 4 || at[0] != 0xFF) return false;
    int marker = at[1];
    length = word_at(at + 2) - 2;
    at += 4;
    if (length < 0 || length > end - at) return false;
    if (marker == 0xDA) break;
    if (marker == 0xC0 || marker == 0xC1) {
      if (frame || length < 6 || length != 6 + 3 * at[5]) return false;
      frame = at;
    } else if (marker == 0xC4) {
      for (int i = 0, count; i < length; i += 17 + count) {
        if (length - i < 17 || at[i] & ~0x13) return false;
        count = symbol_count(at + i + 1);
        if (count > 256 || count > length - i - 17) return false;
        codes[at[i] >> 4][at[i] & 3] = at + i + 1;
      }
    } else if (marker == 0xDB) {
      for (int i = 0, bytes; i < length; i += 1 + bytes) {
        bytes = at[i] >> 4 ? 128 : 64;
        if (at[i] & ~0x13 || bytes > length - i - 1) return false;
        quantisers[at[i] & 3] = at + i;
      }
    } else if (marker == 0xDD && length == 2) {
      header->interval = word_at(at);
    } else if (marker == 0xE0) {
      jfif |= length >= 14 && !memcmp(at, "JFIF", 5);
    } else if (marker == 0xEE) {
      if (length >= 12 && !memcmp(at, "Adobe", 5)) transform = at[11];
    } else if ((marker & 0xF0) != 0xE0 && marker != 0xFE) {
      return false;
    }
  }
  if (!frame || frame[0] != 8) return false;
  int height = word_at(frame + 1), width = word_at(frame + 3), count = frame[5];
  if ((count != 1 && count != 3) || length != 4 + 2 * count || at[0] != count) return false;
  if (memcmp(at + 1 + 2 * count, "\0\77\0", 3)) return false;
  /* These are the limits of libjpeg and of TensorFlow. */
  if (!height || !width || MOST(height, width) > 65500) return false;
  if ((u64)height * width * 3 >= 1 << 29) return false;
  for (int i = 0; i < count; i++) {
    const u8 *declared = frame + 6 + 3 * i, *scanned = at + 1 + 2 * i;
    int across = declared[1] >> 4, down = declared[1] & 15;
    if (declared[0] != scanned[0] || declared[2] > 3 || scanned[1] & ~0x33) return false;
    if (!across || !down || MOST(across, down) > (i ? 1 : 2)) return false;
    /* A scan of one component has one block in each MCU, whatever its factors say. */
    Component *own = &header->components[i];
    *own = (Component){count > 1 ? across : 1, count > 1 ? down : 1, quantisers[declared[2]],
                       codes[0][scanned[1] >> 4], codes[1][scanned[1] & 3]};
    if (!own->quantisers || !own->dc || !own->ac) return false;
  }
  if (count == 3) {
    u8 names[3] = {frame[6], frame[9], frame[12]};
    if (names[0] == names[1] || names[1] == names[2] || names[0] == names[2]) return false;
    if (!jfif && (transform < 0 ? !memcmp(names, "RGB", 3) : transform != 1)) return false;
  }
  header->height = height, header->width = width, header->count = count;
  header->columns = CEILING(width, 8 * header->components[0].across);
  header->rows = CEILING(height, 8 * header->components[0].down);
  header->scan = at + length;
  /* A block takes 2 bits or more. A small file that claims a vast picture gets no memory. */
  return (int64_t)header->columns * header->rows * count <= 4 * (end - header->scan);
}
