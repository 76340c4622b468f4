/* Decodes a box of a JPEG, entering its scan at the last known place before each row of the box.
 *
 * Known places are restart markers, and the notes that `scan` makes for an index. Users store
 * those for ever. In little-endian, a file's notes are: the checksum of the rest, seeded with the
 * file's own (8 bytes); the MCUs from one note to the next (4); and then each `Note`. */

typedef struct __attribute__((packed)) {
  u32 place;  /* In bits, from the start of the scan without its stuffed zeros and its markers. */
  i16 predictors[3];
} Note;

enum { NOTES_START = 12, BYTES_PER_NOTE = 320 };  /* So notes take 3% of a file. */

typedef struct { size_t place; int mcu; i16 predictors[3]; } Cursor;

typedef struct {
  Header header;
  const Table *dc[3], *ac[3];
  Table tables[2][3];
  const u8 *data;
  size_t bits;
  const u32 *restarts;  /* Where each interval ends. */
  const Note *notes;
  size_t note_count, note_step;
  /* The decoded MCUs: where they start in the picture, and each component's samples. */
  int top, left;
  u8 *planes[3];
  size_t strides[3];
  i16 *blocks[3];
  Buffer data_memory, restart_memory, block_memory, plane_memory, line_memory;
} Decoder;

/* Copies the scan without stuffed zeros and markers. It must have every marker, and its end. */
static bool unstuff(Decoder *d) {
  const Header *h = &d->header;
  size_t count = h->interval ? CEILING(h->columns * h->rows, h->interval) : 1, found = 0;
  u8 *data = reserve(&d->data_memory, h->end - h->scan + MCU_BYTES), *to = data;
  u32 *restarts = reserve(&d->restart_memory, count * sizeof(u32));
  if (!data || !restarts) return false;
  for (const u8 *at = h->scan, *mark; found < count; at = mark + 2) {
    mark = memchr(at, 0xFF, h->end - at);
    if (!mark || h->end - mark < 2) return false;
    memcpy(to, at, mark + 1 - at);
    to += mark - at + !mark[1];
    if (!mark[1]) continue;
    if (mark[1] != (found + 1 == count ? 0xD9 : 0xD0 + found % 8)) return false;
    restarts[found++] = 8 * (to - data);
  }
  memset(to, 0, MCU_BYTES);
  d->data = data, d->bits = 8 * (to - data), d->restarts = restarts;
  return true;
}

static bool open_file(Decoder *d, const u8 *file, size_t size) {
  if (!read_header(file, size, &d->header)) return false;
  for (int i = 0; i < d->header.count; i++) {
    const Component *own = &d->header.components[i];
    bool shared = i && own->dc == own[-1].dc && own->ac == own[-1].ac;
    d->dc[i] = &d->tables[0][i], d->ac[i] = &d->tables[1][i];
    if (shared) d->dc[i] = d->dc[i - 1], d->ac[i] = d->ac[i - 1];
    else if (!build_table(&d->tables[0][i], own->dc, false)) return false;
    else if (!build_table(&d->tables[1][i], own->ac, true)) return false;
  }
  d->note_count = 0, d->note_step = 1;
  return unstuff(d);
}

/* Takes the notes, if they are whole and were made for the file that has this checksum. */
static bool use_notes(Decoder *d, const u8 *notes, size_t size, u64 key) {
  u64 sum;
  u32 step;
  if (size < NOTES_START) return false;
  memcpy(&sum, notes, 8), memcpy(&step, notes + 8, 4);
  if (!step || sum != checksum(notes + 8, size - 8, key)) return false;
  d->notes = (const Note *)(notes + NOTES_START), d->note_step = step;
  d->note_count = (size - NOTES_START) / sizeof(Note);
  return true;
}

/* Returns where a block lies among those of one row of MCUs. */
INLINE i16 *block_at(const Decoder *d, int component, int row, int column) {
  return d->blocks[component] + (row * (d->strides[component] / 16) + column / 2) * PAIR +
         column % 2 * 8;
}

/* Reads up to the MCU `end`. With `keep`, the first that it reads is the first of `blocks`. */
INLINE bool advance(const Decoder *d, Cursor *cursor, int end, bool keep) {
  const Header *h = &d->header;
  const u8 *data = d->data;
  const int across = h->components[0].across, down = h->components[0].down;
  Cursor c = *cursor;
  if (c.place > d->bits) return false;
  u64 ahead = bits_at(data, c.place);
  int until = h->interval ? h->interval - c.mcu % h->interval : -1;
  for (unsigned column = 0; c.mcu < end; column++) {
    for (int y = 0; y < down; y++)
      for (int x = 0; x < across; x++)
        if (!read_block(data, &c.place, &ahead, d->dc[0], d->ac[0], &c.predictors[0],
                        keep ? block_at(d, 0, y, column * across + x) : NULL, keep))
          return false;
    if (h->count == 3) {
#pragma GCC unroll 2
      for (int i = 1; i < 3; i++)
        if (!read_block(data, &c.place, &ahead, d->dc[i], d->ac[i], &c.predictors[i],
                        keep ? block_at(d, i, 0, column) : NULL, keep))
          return false;
    }
    if (RARE(c.place > d->bits)) return false;
    c.mcu++;
    if (RARE(!--until)) {
      size_t marker = d->restarts[c.mcu / h->interval - 1];
      if (marker - c.place > 7) return false;
      c = (Cursor){marker, c.mcu, {0}}, until = h->interval, ahead = bits_at(data, marker);
    }
  }
  /* libjpeg would have met the interval's marker, and gone on with zeros. */
  if (h->interval && until != h->interval && c.place > d->restarts[c.mcu / h->interval])
    return false;
  *cursor = c;
  return true;
}

INLINE bool seek(const Decoder *d, Cursor *cursor, int mcu) {
  int interval = d->header.interval;
  size_t note = LEAST(mcu / d->note_step, d->note_count);
  if (note * d->note_step > (size_t)cursor->mcu) {
    Note found = d->notes[note - 1];
    *cursor = (Cursor){found.place, note * d->note_step,
                       {found.predictors[0], found.predictors[1], found.predictors[2]}};
  }
  if (interval && mcu - mcu % interval > cursor->mcu)
    *cursor = (Cursor){d->restarts[mcu / interval - 1], mcu - mcu % interval, {0}};
  return advance(d, cursor, mcu, false);
}

/* Writes the notes of the open file, for which `notes` has room. Returns their size, or 0 unless
 * the scan ends cleanly: notes must not lead past damage. */
INLINE size_t scan(Decoder *d, u8 *notes, u64 key) {
  int total = d->header.columns * d->header.rows;
  u32 step = CEILING(total, d->bits / 8 / BYTES_PER_NOTE + 1);
  size_t size = NOTES_START;
  for (Cursor c = {0};; size += sizeof(Note)) {
    if (!advance(d, &c, LEAST(c.mcu + (int)step, total), false)) return 0;
    if (c.mcu == total) {
      if (d->bits - c.place > 7) return 0;
      break;
    }
    Note note = {c.place, {c.predictors[0], c.predictors[1], c.predictors[2]}};
    memcpy(notes + size, &note, sizeof note);
  }
  memcpy(notes + 8, &step, 4);
  u64 sum = checksum(notes + 8, size - 8, key);
  memcpy(notes, &sum, 8);
  return size;
}

/* The samples of chroma that the filter sees in a line. As in libjpeg's own crop, the picture
 * seems to start with the box's first MCU, and to end with the box. */
INLINE int chroma_width(const Decoder *d, Box box) {
  return CEILING(box.left + box.width - d->left, d->header.components[0].across);
}

/* Decodes the MCUs under a box of the open file into `planes`. */
INLINE bool decode(Decoder *d, Box box, bool wide) {
  const Header *h = &d->header;
  int across = h->components[0].across, down = h->components[0].down;
  if (box.top + box.height > h->height || box.left + box.width > h->width) return false;
  /* Halved chroma is filtered with the line above or below. */
  int first = MOST(box.top - (down - 1), 0) / (8 * down), start = box.left / (8 * across);
  int rows = LEAST(CEILING(box.top + box.height + down - 1, 8 * down), h->rows) - first;
  int columns = CEILING(box.left + box.width, 8 * across) - start;
  d->top = first * 8 * down, d->left = start * 8 * across;
  if (across == 2 && chroma_width(d, box) <= 2) return false; /* libjpeg has other filters here. */

  size_t samples[4] = {0}, pairs[4] = {0};
  i16 quantisers[3][128];
  for (int i = 0; i < h->count; i++) {
    const Component *own = &h->components[i];
    d->strides[i] = 16 * CEILING(columns * own->across, 2);
    samples[i + 1] = samples[i] + d->strides[i] * rows * 8 * own->down;
    pairs[i + 1] = pairs[i] + d->strides[i] / 16 * own->down;
    scale_quantisers(own->quantisers, quantisers[i]);
  }
  size_t block_bytes = pairs[h->count] * PAIR * sizeof(i16);
  u8 *planes = reserve(&d->plane_memory, samples[h->count] + SLACK);
  u8 *blocks = reserve(&d->block_memory, block_bytes + 32);
  if (!planes || !blocks || !reserve(&d->line_memory, 4 * (d->strides[0] + SLACK))) return false;
  blocks = memset(blocks + (-(uintptr_t)blocks & 31), 0, block_bytes);
  for (int i = 0; i < h->count; i++)
    d->planes[i] = planes + samples[i], d->blocks[i] = (i16 *)blocks + pairs[i] * PAIR;

  Cursor cursor = {0};
  for (int row = 0; row < rows; row++) {
    int mcu = (first + row) * h->columns + start;
    if (!seek(d, &cursor, mcu) || !advance(d, &cursor, mcu + columns, true)) return false;
    for (int i = 0; i < h->count; i++)
      for (int y = 0, each = h->components[i].down; y < each; y++)
        PICK(wide, to_samples, block_at(d, i, y, 0), d->strides[i] / 16, quantisers[i],
             d->planes[i] + (row * each + y) * 8 * d->strides[i], d->strides[i]);
  }
  return true;
}

/* Writes a line of the decoded box as RGB. `out` has SLACK. */
INLINE void rgb_line(const Decoder *d, Box box, int line, u8 *out, bool wide) {
  const Component *own = d->header.components;
  int y = box.top + line - d->top, x = box.left - d->left;
  size_t room = d->strides[0] + SLACK;
  const u8 *chroma[2];
  u8 *memory = d->line_memory.data;
  for (int i = 0; i < 2; i++) {
    chroma[i] = memory + i * room;
    if (d->header.count == 1) {
      memset(memory + i * room, 128, room);
      continue;
    }
    const u8 *plane = d->planes[i + 1], *near = plane + y / own->down * d->strides[1], *far = near;
    if (own->down == 2) {
      int last = (d->header.height - 1 - d->top) / 2;
      far = plane + (y % 2 ? LEAST(y / 2 + 1, last) : MOST(y / 2 - 1, 0)) * d->strides[1];
    }
    if (own->across * own->down == 1) chroma[i] = near;
    else upsample(near, far, chroma_width(d, box), own, y % 2 == 0, (u16 *)(memory + 2 * room),
                  memory + i * room);
  }
  PICK(wide, to_rgb, d->planes[0] + y * d->strides[0] + x, chroma[0] + x, chroma[1] + x, box.width,
       out);
}
