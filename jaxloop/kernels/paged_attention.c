// Attention for one decoding step on a CPU, which reads each row's pages of the KV cache in place.
// It is a handler for XLA's foreign function interface, whose arguments are:
//
//   queries       float32 [kv_heads, rows, group, head_dim], and so is the result
//   keys, values  float32, or bfloat16 as uint16: [1, kv_heads, pages, page, head_dim]
//   tables        int32 [rows, width]: each row's pages in order, with -1 for one that it lacks
//   positions     int32 [rows]: of the new tokens, whose keys and values are already stored
//   window        int32 []
//   softcap       float32 []: 0 for none
//
// The page and head_dim must be multiples of LANES.

#include <math.h>

#define LANES 8
#include "vectors.h"

#define AHEAD 16  // tokens to prefetch by, since the processor cannot foresee the next page

typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(2)));

typedef struct {
  const float *queries;
  const char *keys, *values;
  const int32_t *tables, *positions;
  float *output, softcap;
  int64_t heads, rows, group, head_dim, pages, page, width, window;
  bool is_bfloat16;
} Job;

INLINE Floats load(const char *array, int64_t index, bool is_bfloat16) {
  if (!is_bfloat16) return *(const Floats *)(array + 4 * index);
  return (Floats)(__builtin_convertvector(*(const Halves *)(array + 2 * index), Ints) << 16);
}

// LANES * LANES numbers from this index on.
INLINE void prefetch(const char *array, int64_t index, bool is_bfloat16) {
  const int size = is_bfloat16 ? 2 : 4;
  for (int at = 0; at < LANES * LANES * size; at += 64) __builtin_prefetch(array + index * size + at);
}

// The sums of neighbouring lanes: those of `a` and then of `b`, within each half.
INLINE Floats pair_sums(Floats a, Floats b) {
  return SHUFFLE(a, b, 0, 2, 8, 10, 4, 6, 12, 14) + SHUFFLE(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
}

// Lane i of the result is the sum of all lanes of `x[i]`.
INLINE Floats lane_sums(const Floats x[LANES]) {
  Floats low = pair_sums(pair_sums(x[0], x[1]), pair_sums(x[2], x[3]));
  Floats high = pair_sums(pair_sums(x[4], x[5]), pair_sums(x[6], x[7]));
  return SHUFFLE(low, high, 0, 1, 2, 3, 8, 9, 10, 11) + SHUFFLE(low, high, 4, 5, 6, 7, 12, 13, 14, 15);
}

// Turns scores into the softmax's numerators, and returns their sum.
INLINE float exponentiate(float *scores, int64_t count, float softcap) {
  float peak = -INFINITY;
  for (int64_t at = 0; softcap && at < count; at++) {
    if (scores[at] != -INFINITY) scores[at] = softcap * tanhf(scores[at] / softcap);
  }
  for (int64_t at = 0; at < count; at++) peak = scores[at] > peak ? scores[at] : peak;
  Floats sums = {0};
  for (int64_t at = 0; at < count; at += LANES) {
    sums += *(Floats *)(scores + at) = exponential(*(Floats *)(scores + at) - peak);
  }
  float sum = 0;
  for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
  return sum;
}

// One key/value head of one row. `scores` has room for the whole table, for each query of a group.
INLINE void attend(const Job *job, int64_t task, float *scores, bool is_bfloat16) {
  const int64_t head = task / job->rows, row = task % job->rows;
  const int64_t dim = job->head_dim, page = job->page, group = job->group;
  const int32_t *table = job->tables + row * job->width;
  const int64_t last = job->positions[row], first = last < job->window ? 0 : last - job->window + 1;
  const float *queries = job->queries + task * group * dim, scale = 1 / sqrtf(dim);
  float *output = memset(job->output + task * group * dim, 0, group * dim * sizeof(float));
  if (last / page >= job->width || table[last / page] < 0) return;  // the row is not in use

  // The keys are taken LANES at a time, from `start` to `start + count`.
  const int64_t start = first - first % LANES, count = last - last % LANES + LANES - start;
#define BLOCK(at) (((head * job->pages + table[(start + (at)) / page]) * page + (start + (at)) % page) * dim)
  for (int64_t at = 0; at < count; at += LANES) {
    const int64_t block = BLOCK(at), ahead = BLOCK(at + AHEAD < count ? at + AHEAD : at);
    for (int64_t query = 0; query < group; query++) {
      Floats products[LANES] = {0};
      for (int64_t channel = 0; channel < dim; channel += LANES) {
        Floats q = *(const Floats *)(queries + query * dim + channel);
        if (query == 0) prefetch(job->keys, ahead + channel * LANES, is_bfloat16);
        for (int key = 0; key < LANES; key++) {
          products[key] += q * load(job->keys, block + key * dim + channel, is_bfloat16);
        }
      }
      *(Floats *)(scores + query * count + at) = scale * lane_sums(products);
    }
  }

  float sums[group];
  for (int64_t query = 0; query < group; query++) {
    float *own = scores + query * count;
    for (int64_t at = start; at < first; at++) own[at - start] = -INFINITY;
    for (int64_t at = last + 1; at < start + count; at++) own[at - start] = -INFINITY;
    sums[query] = exponentiate(own, count, job->softcap);
  }

  for (int64_t at = 0; at < count; at += LANES) {
    const int64_t block = BLOCK(at), ahead = BLOCK(at + AHEAD < count ? at + AHEAD : at);
    for (int64_t channel = 0; channel < dim; channel += LANES) {
      prefetch(job->values, ahead + channel * LANES, is_bfloat16);
      Floats values[LANES];
      for (int key = 0; key < LANES; key++) {
        values[key] = load(job->values, block + key * dim + channel, is_bfloat16);
      }
      for (int64_t query = 0; query < group; query++) {
        const float *weights = scores + query * count + at;
        Floats *sum = (Floats *)(output + query * dim + channel), part = weights[0] * values[0];
        for (int key = 1; key < LANES; key++) part += weights[key] * values[key];
        *sum += part;
      }
    }
  }
  for (int64_t at = 0; at < group * dim; at++) output[at] /= sums[at / dim];
}

// There is a task for each head of each row.
static void attend_once(const void *data, int64_t task) {
  const Job *job = data;
  float *scores = malloc(job->group * job->width * job->page * sizeof(float));
  if (!scores) abort();
  if (job->is_bfloat16) {
    attend(job, task, scores, true);
  } else {
    attend(job, task, scores, false);
  }
  free(scores);
}

XLA_FFI_Error *jaxloop_paged_attention(XLA_FFI_CallFrame *frame) {
  if (is_greeting(frame)) return NULL;
  XLA_FFI_Buffer **arguments = (XLA_FFI_Buffer **)frame->args.args;
  const XLA_FFI_Buffer *queries = arguments[0], *keys = arguments[1], *tables = arguments[3];
  const bool is_bfloat16 = keys->dtype != XLA_FFI_DataType_F32;
  const int64_t *shape = keys->dims + 1;

  const Job job = {
      .queries = queries->data,
      .keys = keys->data,
      .values = arguments[2]->data,
      .tables = tables->data,
      .positions = arguments[4]->data,
      .output = ((XLA_FFI_Buffer *)frame->rets.rets[0])->data,
      .softcap = *(const float *)arguments[6]->data,
      .heads = queries->dims[0], .rows = queries->dims[1], .group = queries->dims[2],
      .pages = shape[1], .page = shape[2], .head_dim = shape[3],
      .width = tables->dims[1], .is_bfloat16 = is_bfloat16,
      .window = *(const int32_t *)arguments[5]->data,
  };
  run_tasks(frame, attend_once, &job, job.heads * job.rows);
  return NULL;
}
