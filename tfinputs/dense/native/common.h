/* Types and scratch memory for the compiled module, which is one translation unit: module.c. */

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int16_t i16;
typedef int32_t i32;

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The module needs a little-endian machine."
#endif

/* An INLINE function is compiled into each of two callers: one for any processor, and a WIDE one
 * for AVX2. Its argument `wide` says which, and is a constant there. */
#define INLINE static inline __attribute__((always_inline))
#ifdef __x86_64__
#include <immintrin.h>
#define WIDE static __attribute__((target("avx2,bmi2")))
#define PICK(wide, name, ...) ((wide) ? name##_wide(__VA_ARGS__) : name(__VA_ARGS__))
#else
#define WIDE static
#define PICK(wide, name, ...) name(__VA_ARGS__)
#endif

#define RARE(condition) __builtin_expect(!!(condition), 0)
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define MOST(a, b) ((a) > (b) ? (a) : (b))
#define CEILING(a, b) (((a) + (b) - 1) / (b))

/* Vector loops may pass the end of a line by less than this many bytes. */
enum { SLACK = 128 };

typedef struct { i32 top, left, height, width; } Box;

/* Memory that one image after another uses. */
typedef struct { void *data; size_t size; } Buffer;

/* Returns at least `size` bytes, which are zero if they are new, or NULL. */
static void *reserve(Buffer *buffer, size_t size) {
#ifdef __SANITIZE_ADDRESS__
  buffer->size = 0; /* Room left by a larger image would hide an overrun. */
#endif
  if (size > buffer->size) {
    free(buffer->data);
    buffer->data = calloc(size, 1);
    buffer->size = buffer->data ? size : 0;
  }
  return buffer->data;
}

/* Tells files apart, and finds damage to their notes. Indexes store it, so it must never change.
 * The rounds are those of XXH64. */
static u64 checksum(const u8 *data, size_t size, u64 seed) {
  const u64 first = 0x9E3779B185EBCA87, second = 0xC2B2AE3D27D4EB4F;
  u64 lanes[4] = {seed + first, seed + second, seed, seed - first}, sum = size;
  for (size_t at = 0; at < size; at += 32) {
    u64 words[4] = {0};
    if (RARE(size - at < 32)) memcpy(words, data + at, size - at);
    else memcpy(words, data + at, 32);
    for (int i = 0; i < 4; i++) {
      u64 lane = lanes[i] + words[i] * second;
      lanes[i] = (lane << 31 | lane >> 33) * first;
    }
  }
  for (int i = 0; i < 4; i++) {
    sum = (sum ^ lanes[i]) * first;
    sum ^= sum >> 32;
  }
  return sum;
}
