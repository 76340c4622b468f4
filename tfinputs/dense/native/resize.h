/* One pass from RGB bytes to floats: resize, flip, jitter and scale. The resize does the arithmetic
 * of TensorFlow's bilinear one, in the same order, and so gives the same floats. */

/* What to make of one image. `compiled.py` has the same columns. */
typedef struct {
  i32 kind;        /* JPEG, PIXELS or RESIZED. */
  i32 stride;      /* The pixels in a line of PIXELS. */
  Box box;
  i32 sides[2];    /* What the box is resized to. */
  i32 corner[2];   /* Where in that the result starts. */
  i32 flips[2];
} Job;

enum { JPEG, PIXELS, RESIZED };

/* Colours become matrix * colour + offset + weight * the image's mean luma, within low and high. */
typedef struct { float matrix[3][3], offset, weight, low, high; } Jitter;

/* An output lies `weight` of the way from the input `lower` to the next. */
typedef struct { i32 lower; float weight; } Tap;

INLINE Tap tap_of(const Job *job, int axis, int place, int count) {
  int size = axis ? job->box.width : job->box.height;
  int index = job->corner[axis] + (job->flips[axis] ? count - 1 - place : place);
  float at = ((float)index + 0.5f) * ((float)size / (float)job->sides[axis]) - 0.5f;
  if (at <= 0) return (Tap){0, 0};
  return (int)at >= size - 1 ? (Tap){size - 1, 0} : (Tap){(int)at, at - (float)(int)at};
}

/* Resizes a line. For each pixel, `starts` has its first byte and `weights` has its weight 4 times.
 * Both are filled up to an even number of pixels, and `line` and `out` have SLACK. */
static void resize_line(const u8 *line, const i32 *starts, const float *weights, size_t count,
                        float *restrict out) {
  for (size_t x = 0; x < count; x++) {
    const u8 *left = line + starts[x];
    float pixel[4];
    for (int c = 0; c < 4; c++) pixel[c] = left[c] + (left[c + 3] - left[c]) * weights[4 * x + c];
    memcpy(out + 3 * x, pixel, sizeof pixel);
  }
}

#ifdef __x86_64__
WIDE void resize_line_wide(const u8 *line, const i32 *starts, const float *weights, size_t count,
                           float *out) {
#define SPREAD(n) V(setr_epi32, n, n + 1, n + 2, -1, n, n + 1, n + 2, -1) | V(set1_epi32, -256)
  const __m256i lefts = SPREAD(0), rights = SPREAD(3);
  for (size_t x = 0; x < count; x += 2, out += 6) {
    int64_t first, second;
    memcpy(&first, line + starts[x], 8), memcpy(&second, line + starts[x + 1], 8);
    __m256i both = V(blend_epi32, V(set1_epi64x, first), V(set1_epi64x, second), 0xF0);
    __m256i left = V(shuffle_epi8, both, lefts), right = V(shuffle_epi8, both, rights);
    __m256 rise = V(cvtepi32_ps, V(sub_epi32, right, left)) * V(loadu_ps, weights + 4 * x);
    __m256 pixels = V(cvtepi32_ps, left) + rise;
    _mm_storeu_ps(out, V(castps256_ps128, pixels));
    _mm_storeu_ps(out + 3, V(extractf128_ps, pixels, 1));
  }
}
#endif

/* Jitters and scales an image in place. `memory` has 6 lines of `room` floats. */
INLINE void jitter_image(float *restrict image, int height, size_t values, const Jitter *jitter,
                         const float *shifts, const float *factors, float *restrict memory,
                         size_t room) {
  float *restrict line = memset(memory + 5 * room, 0, room * sizeof(float));
  double total = 0;
  if (jitter->weight) {
    for (int y = 0; y < height; y++)
      for (size_t i = 0; i < values; i++) line[i + 2] += image[(size_t)y * values + i];
    for (size_t i = 2; i < values + 2; i += 3)
      total += 0.299 * line[i] + 0.587 * line[i + 1] + 0.114 * line[i + 2];
  }
  const float offset = jitter->offset + jitter->weight * (float)(3 * total / height / values);
  const float low = jitter->low, high = jitter->high;
  /* A value is a sum over its neighbours up to 2 away, with the weight 0 for other pixels' values.
   * So the channels need not be taken apart. */
  for (int j = 0; j < 5; j++)
    for (int channel = 0, from = j - 2; channel < 3; channel++, from++)
      for (size_t i = channel; i < values; i += 3)
        memory[j * room + i] = from >= 0 && from < 3 ? jitter->matrix[channel][from] : 0;
  for (int y = 0; y < height; y++, image += values) {
    memcpy(line + 2, image, values * sizeof(float));
    for (size_t i = 0; i < values; i++) {
      float value = offset;
      for (size_t j = 0; j < 5; j++) value += memory[j * room + i] * line[i + j];
      value = MOST(value, low);
      image[i] = LEAST(value, high);
    }
    for (size_t i = 0; i < values; i++) image[i] = (image[i] + shifts[i]) * factors[i];
  }
}

/* Makes an image of `height` x `width` from a box that `d` has decoded, or else from `pixels`,
 * which end at `end`. `scale` has a shift for each channel, and then a factor for each. */
INLINE bool resize(const Decoder *d, const u8 *pixels, const u8 *end, const Job *job,
                   const Jitter *jitter, const float *scale, float *out, int height, int width,
                   Buffer *memory, bool wide) {
  const size_t values = 3 * width;
  const size_t room = CEILING(values, 8) * 8 + SLACK, line_bytes = 3 * (size_t)job->box.width;
  float *shifts = reserve(memory, 8 * room * sizeof(float) + line_bytes + SLACK);
  if (!shifts) return false;
  float *factors = shifts + room, *lines[2] = {factors + room, factors + 2 * room};
  float *weights = factors + 3 * room;
  i32 *starts = (i32 *)(weights + 2 * room), held[2] = {-1, -1};
  u8 *rgb = (u8 *)(starts + 2 * room);
  for (size_t i = 0; i < values; i += 3) memcpy(shifts + i, scale, 12), memcpy(factors + i, scale + 3, 12);
  for (int x = 0; x <= width; x++) {
    Tap tap = tap_of(job, 1, LEAST(x, width - 1), width);
    starts[x] = 3 * tap.lower;
    for (int c = 0; c < 4; c++) weights[4 * x + c] = tap.weight;
  }
  for (int y = 0; y < height; y++) {
    float *restrict to = out + (size_t)y * values;
    if (job->kind == RESIZED) {
      if (!jitter)
        for (size_t i = 0; i < values; i++) to[i] = (to[i] + shifts[i]) * factors[i];
      continue;
    }
    Tap tap = tap_of(job, 0, y, height);
    int upper = tap.lower + (tap.weight > 0);
    for (int line = tap.lower; line <= upper; line++) {
      if (held[line % 2] == line) continue;
      const u8 *from = rgb;
      if (job->kind == JPEG) {
        rgb_line(d, job->box, line, rgb, wide);
      } else {
        from = pixels + 3 * ((size_t)(job->box.top + line) * job->stride + job->box.left);
        if ((size_t)(end - from) < line_bytes + SLACK) from = memcpy(rgb, from, line_bytes);
      }
      PICK(wide, resize_line, from, starts, weights, width, lines[line % 2]);
      held[line % 2] = line;
    }
    const float *above = lines[tap.lower % 2], *below = lines[upper % 2], weight = tap.weight;
    if (jitter)
      for (size_t i = 0; i < values; i++) to[i] = above[i] + (below[i] - above[i]) * weight;
    else
      for (size_t i = 0; i < values; i++)
        to[i] = (above[i] + (below[i] - above[i]) * weight + shifts[i]) * factors[i];
  }
  if (jitter) jitter_image(out, height, values, jitter, shifts, factors, lines[0], room);
  return true;
}
