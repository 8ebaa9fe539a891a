// A matmul on a CPU that reads its weights as they are stored, and computes in float32.
// It is a handler for XLA's foreign function interface, whose arguments are:
//
//   x        float32 [rows, inputs]; the result is [rows, outputs]
//   weights  [outputs, inputs]: float32, bfloat16, int8, or else FP8 (e4m3) or int4 with
//   scales   float32 [outputs, groups], and for int4 also
//   zeros    int4 [outputs, groups]: a weight stands for (weight - zero) * scale
//
// A group, or a row that has none, must be a multiple of 16 inputs.

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "vectors.h"

#if LANES == 16
#define ZIPPED(n) n, n + 16, n + 1, n + 17, n + 2, n + 18, n + 3, n + 19, \
                  n + 4, n + 20, n + 5, n + 21, n + 6, n + 22, n + 7, n + 23
#else
#define ZIPPED(n) n, n + 8, n + 1, n + 9, n + 2, n + 10, n + 3, n + 11
#endif
#define ROWS 6
#define OUTPUTS (VECTORS * LANES)  // of one task
#define DEPTH 512                  // the inputs of a tile
#define FEW_ROWS 8                 // up to so many, it is faster to make no tile

typedef int16_t Ints16 __attribute__((vector_size(2 * LANES), aligned(2)));
typedef int8_t Ints8 __attribute__((vector_size(LANES), aligned(1)));

// `LANES` integers of so many bits. On x86, GCC needs to be told the one instruction for this.
#if defined(__AVX512F__)
#define WIDENED(stored, bits) ((Ints)_mm512_cvtepi##bits##_epi32(LOADED_##bits(stored)))
#define LOADED_16(stored) _mm256_loadu_si256((const void *)(stored))
#define LOADED_8(stored) _mm_loadu_si128((const void *)(stored))
#elif defined(__AVX2__)
#define WIDENED(stored, bits) ((Ints)_mm256_cvtepi##bits##_epi32(LOADED_##bits(stored)))
#define LOADED_16(stored) _mm_loadu_si128((const void *)(stored))
#define LOADED_8(stored) _mm_loadl_epi64((const void *)(stored))
#else
#define WIDENED(stored, bits) __builtin_convertvector(*(const Ints##bits *)(stored), Ints)
#endif

typedef enum { FLOAT32, BFLOAT16, INT8, FP8, INT4 } Kind;
static const int BITS[] = {32, 16, 8, 8, 4};

typedef struct {
  const float *x, *scales;
  const uint8_t *weights, *zeros;
  float *y;
  int64_t rows, inputs, outputs, groups;
} Job;

// What turns a group's stored numbers into its weights.
typedef struct {
  float scale, offset;
} Affine;

INLINE Affine affine(const Job *job, Kind kind, int64_t output, int64_t group) {
  static const float NEGATED[] = {0, -1, -2, -3, -4, -5, -6, -7, 8, 7, 6, 5, 4, 3, 2, 1};
  if (kind < FP8) return (Affine){1, 0};
  const int64_t index = output * job->groups + group;
  const float scale = job->scales[index];
  if (kind == FP8) return (Affine){scale, 0};
  return (Affine){scale, scale * NEGATED[job->zeros[index >> 1] >> 4 * (index & 1) & 15]};
}

INLINE Floats as_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// `LANES` weights, widened to float32.
INLINE Floats load(const uint8_t *stored, Kind kind, Affine group) {
  if (kind == FLOAT32) return *(const Floats *)stored;
  const Ints lanes = LANE_NUMBERS, zeros = {0};
#ifdef __AVX512VBMI__
  if (kind == INT4) {  // each lane takes its own four bits, and looks up what they stand for
    const Floats levels = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
    const __m512i bits = _mm512_set1_epi64(*(const int64_t *)stored);
    const __m512i indices = _mm512_multishift_epi64_epi8((__m512i)(4 * lanes), bits);
    return _mm512_permutexvar_ps(indices, levels * group.scale + group.offset);
  }
#endif
  if (kind == INT4) {  // each lane moves its own four bits to the top, and back with their sign
    const int32_t *words = (const int32_t *)stored;
    const Ints word = where(lanes < 8, zeros + words[0], zeros + words[LANES / 8 - 1]);
    return as_floats(word << (28 - 4 * (lanes & 7)) >> 28) * group.scale + group.offset;
  }
  if (kind == BFLOAT16) return (Floats)(WIDENED(stored, 16) << 16);
  const Ints x = WIDENED(stored, 8);
  if (kind == INT8) return as_floats(x);
  // FP8's subnormal numbers are made apart, because XLA's threads flush float32's to zero.
  const Ints size = x & 127, normal = (size << 20) + (120 << 23);
  const Ints magnitude = where(size < 8, (Ints)(as_floats(size) * 0x1p-9f), normal);
  return (Floats)(magnitude | (size == 127) | (x & INT32_MIN)) * group.scale;  // 127 is NaN
}

INLINE const uint8_t *row_of(const Job *job, Kind kind, int64_t output) {
  return job->weights + output * job->inputs * BITS[kind] / 8;
}

// The dot products of some rows of x with some of the weights', which stream from memory once.
// Here and below, an index past the end stands for the last, and its result is dropped.
INLINE void dots(const Job *job, Kind kind, int64_t row, int rows, int64_t output, int outputs) {
  const int64_t size = job->inputs / job->groups, ahead = outputs * job->inputs * BITS[kind] / 8;
  const float *x[4];
  const uint8_t *weights[4];
  Floats sums[4][4] = {0};
  UNROLLED for (int r = 0; r < rows; r++) x[r] = job->x + LEAST(row + r, job->rows - 1) * job->inputs;
  UNROLLED for (int o = 0; o < outputs; o++) weights[o] = row_of(job, kind, LEAST(output + o, job->outputs - 1));
  for (int64_t group = 0; group < job->groups; group++) {
    Affine of[4];
    UNROLLED for (int o = 0; o < outputs; o++) of[o] = affine(job, kind, LEAST(output + o, job->outputs - 1), group);
    if (kind == INT4) {  // once a group is often enough
      UNROLLED for (int o = 0; o < outputs; o++) __builtin_prefetch(weights[o] + group * size / 2 + ahead, 0, 2);
    }
    for (uint64_t input = group * size; input < (uint64_t)(group + 1) * size; input += LANES) {
      UNROLLED for (int o = 0; o < outputs; o++) {
        const uint8_t *stored = weights[o] + input * BITS[kind] / 8;
        if (kind != INT4) __builtin_prefetch(stored + ahead, 0, 2);
        const Floats wide = load(stored, kind, of[o]);
        UNROLLED for (int r = 0; r < rows; r++) sums[r][o] += wide * *(const Floats *)(x[r] + input);
      }
    }
  }
  UNROLLED for (int r = 0; r < rows; r++) {
    UNROLLED for (int o = 0; o < outputs; o++) {
      Floats sum = sums[r][o];
      UNROLLED for (int half = LANES / 2; half; half /= 2) {
        sum = SHUFFLE(sum, sum, ZIPPED(0)) + SHUFFLE(sum, sum, ZIPPED(LANES / 2));
      }
      if (row + r < job->rows && output + o < job->outputs) {
        job->y[(row + r) * job->outputs + output + o] = sum[0];
      }
    }
  }
}

// Widens the weights of `depth` inputs from `first` on, and transposes them into a tile.
INLINE void fill(const Job *job, Kind kind, int64_t output, int64_t first, int64_t depth,
                 Floats tile[][VECTORS]) {
  const int64_t size = job->inputs / job->groups;
  for (int vector = 0; vector < VECTORS; vector++) {
    for (int64_t input = first; input < first + depth; input += LANES) {
      const int64_t group = kind < FP8 ? 0 : input / size;
      Floats square[LANES], zipped[LANES];
      UNROLLED for (int lane = 0; lane < LANES; lane++) {
        const int64_t own = LEAST(output + vector * LANES + lane, job->outputs - 1);
        const uint8_t *stored = row_of(job, kind, own) + input * BITS[kind] / 8;
        __builtin_prefetch(stored + DEPTH * BITS[kind] / 8, 0, 2);
        square[lane] = load(stored, kind, affine(job, kind, own, group));
      }
      UNROLLED for (int round = 1; round < LANES; round *= 2) {
        UNROLLED for (int at = 0; at < LANES / 2; at++) {
          zipped[2 * at] = SHUFFLE(square[at], square[at + LANES / 2], ZIPPED(0));
          zipped[2 * at + 1] = SHUFFLE(square[at], square[at + LANES / 2], ZIPPED(LANES / 2));
        }
        UNROLLED for (int at = 0; at < LANES; at++) square[at] = zipped[at];
      }
      UNROLLED for (int at = 0; at < LANES; at++) tile[input - first + at][vector] = square[at];
    }
  }
}

// Adds a tile's part of the product to every row of the result. The first tile sets it.
static void add_tile(const Job *job, int64_t output, int64_t first, int64_t depth,
                     Floats tile[][VECTORS]) {
  const int64_t outputs = LEAST(OUTPUTS, job->outputs - output);
  for (int64_t row = 0; row < job->rows; row += ROWS) {
    const float *x[ROWS];
    Floats sums[ROWS][VECTORS] = {0};
    UNROLLED for (int r = 0; r < ROWS; r++) x[r] = job->x + LEAST(row + r, job->rows - 1) * job->inputs + first;
    for (int64_t input = 0; input < depth; input++) {
      UNROLLED for (int r = 0; r < ROWS; r++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] += x[r][input] * tile[input][v];
      }
    }
    float parts[ROWS][OUTPUTS];
    UNROLLED for (int r = 0; r < ROWS; r++) {
      UNROLLED for (int v = 0; v < VECTORS; v++) ((Floats *)parts[r])[v] = sums[r][v];
    }
    for (int r = 0; r < LEAST(ROWS, job->rows - row); r++) {
      float *y = job->y + (row + r) * job->outputs + output;
      for (int at = 0; at < outputs; at++) y[at] = (first ? y[at] : 0) + parts[r][at];
    }
  }
}

// One task: `OUTPUTS` columns of the result.
INLINE void multiply(const Job *job, Kind kind, int64_t task) {
  const int64_t start = task * OUTPUTS, stop = LEAST(start + OUTPUTS, job->outputs);
  if (job->rows == 1) {
    for (int64_t output = start; output < stop; output += 4) dots(job, kind, 0, 1, output, 4);
  } else if (job->rows <= FEW_ROWS) {
    for (int64_t output = start; output < stop; output += VECTORS) {
      for (int64_t row = 0; row < job->rows; row += 4) dots(job, kind, row, 4, output, VECTORS);
    }
  } else {
    Floats tile[DEPTH][VECTORS] __attribute__((aligned(64)));
    for (int64_t first = 0; first < job->inputs; first += DEPTH) {
      const int64_t depth = LEAST(DEPTH, job->inputs - first);
      fill(job, kind, start, first, depth, tile);
      add_tile(job, start, first, depth, tile);
    }
  }
}

static void of_float32(const void *job, int64_t task) { multiply(job, FLOAT32, task); }
static void of_bfloat16(const void *job, int64_t task) { multiply(job, BFLOAT16, task); }
static void of_int8(const void *job, int64_t task) { multiply(job, INT8, task); }
static void of_fp8(const void *job, int64_t task) { multiply(job, FP8, task); }
static void of_int4(const void *job, int64_t task) { multiply(job, INT4, task); }

#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
const bool jaxloop_has_bfloat16_instructions = true;
#else
const bool jaxloop_has_bfloat16_instructions = false;
#endif

XLA_FFI_Error *jaxloop_matmul(XLA_FFI_CallFrame *frame) {
  if (is_greeting(frame)) return NULL;
  XLA_FFI_Buffer **arguments = (XLA_FFI_Buffer **)frame->args.args;
  const XLA_FFI_Buffer *x = arguments[0], *weights = arguments[1];
  const int64_t given = frame->args.size;
  const Job job = {
      .x = x->data,
      .weights = weights->data,
      .scales = given > 2 ? arguments[2]->data : NULL,
      .zeros = given > 3 ? arguments[3]->data : NULL,
      .y = ((XLA_FFI_Buffer *)frame->rets.rets[0])->data,
      .rows = x->dims[0], .inputs = x->dims[1], .outputs = weights->dims[0],
      .groups = given > 2 ? arguments[2]->dims[1] : 1,
  };
  Task *task = given == 4                                ? of_int4
               : given == 3                              ? of_fp8
               : weights->dtype == XLA_FFI_DataType_S8   ? of_int8
               : weights->dtype == XLA_FFI_DataType_BF16 ? of_bfloat16
                                                         : of_float32;
  run_tasks(frame, task, &job, (job.outputs + OUTPUTS - 1) / OUTPUTS);
  return NULL;
}
