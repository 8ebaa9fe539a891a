// Vectors of `LANES` numbers, in the form that GCC and Clang compile for any processor.
// They are the processor's widest, unless the file that includes this has defined `LANES`.

#include "handler.h"

#ifndef LANES
#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif
#endif

#if LANES == 16
#define LANE_NUMBERS {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}
#define VECTORS 4  // with 32 registers, so many sums fit for each of a few rows
#else
#define LANE_NUMBERS {0, 1, 2, 3, 4, 5, 6, 7}
#define VECTORS 2
#endif

#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else  // GCC has that only from version 12
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Ints){__VA_ARGS__})
#endif
#define UNROLLED _Pragma("GCC unroll 16")
#define LEAST(a, b) ((a) < (b) ? (a) : (b))

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4)));

INLINE Ints where(Ints mask, Ints if_true, Ints if_false) {
  return (if_true & mask) | (if_false & ~mask);
}

// exp(x) for x <= 0, as 2^n times a Taylor series. It is 0 below -87, and keeps a NaN.
INLINE Floats exponential(Floats x) {
  const float rounder = 0x1.8p23f;
  Floats n = (x * 1.44269504f + rounder) - rounder;
  Floats r = (x - n * 0.693145752f) - n * 1.42860677e-6f;  // ln 2, in two parts
  Floats series = 1.0f / 720 + r * (1.0f / 5040);
  series = 1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * series));
  series = 1 + r * (1 + r * (0.5f + r * series));
  Floats power = (Floats)((__builtin_convertvector(n, Ints) + 127) << 23);
  return (Floats)((Ints)(series * power) & ~(x < -87.0f));
}
