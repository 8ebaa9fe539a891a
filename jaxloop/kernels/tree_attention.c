// Attention for a prefill on a CPU, under a `TreeMask`, with an online softmax.
// It is a handler for XLA's foreign function interface, whose arguments are:
//
//   queries                     float32 [batch, heads, time, head_dim], and so is the result
//   keys, values                float32 [batch, kv_heads, time, head_dim]
//   cached keys, cached values  float32 [batch, kv_heads, cached, head_dim]
//   starts, ends, positions     int32 [batch, time + cached]
//   window                      int32 []
//   softcap                     float32 []: 0 for none
//
// Each lane of a vector is a query, so the softmax never works across lanes.

#include <float.h>
#include <math.h>

#include "vectors.h"

#define QUERIES (VECTORS * LANES)  // of one task
#define KEYS 64                    // of one block
#define ROWS 4                     // of a product at once; head_dim must be a multiple of it

typedef Floats ByQuery[VECTORS];

typedef struct {
  const float *queries, *keys[2], *values[2];
  const int32_t *starts, *ends, *positions;
  float *output, softcap;
  int64_t heads, kv_heads, time, cached, head_dim, blocks;
  int32_t window;
} Job;

// The keys that some query of a task sees, gathered until there are `KEYS` of them.
typedef struct {
  const float *keys[KEYS], *values[KEYS];
  int64_t places[KEYS];  // in the mask
  int count;
} Block;

// A task's queries, and the running sums of their softmax.
typedef struct {
  Ints indices[VECTORS], positions[VECTORS];
  ByQuery peak, weight;
  ByQuery *queries, *output;  // by channel
} Softmax;

// The scaled dot products of the queries with each key.
INLINE void score(const Job *job, const Softmax *softmax, const Block *block, ByQuery scores[]) {
  const float scale = 1 / sqrtf(job->head_dim), cap = job->softcap;
  for (int first = 0; first < block->count; first += ROWS) {
    const float *keys[ROWS];
    ByQuery sums[ROWS] = {0};
    UNROLLED for (int r = 0; r < ROWS; r++) keys[r] = block->keys[LEAST(first + r, block->count - 1)];
    for (int64_t channel = 0; channel < job->head_dim; channel++) {
      UNROLLED for (int r = 0; r < ROWS; r++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] += keys[r][channel] * softmax->queries[channel][v];
      }
    }
    UNROLLED for (int r = 0; r < ROWS; r++) {
      UNROLLED for (int v = 0; v < VECTORS; v++) scores[first + r][v] = scale * sums[r][v];
    }
  }
  float *flat = (float *)scores;
  for (int at = 0; cap && at < block->count * QUERIES; at++) flat[at] = cap * tanhf(flat[at] / cap);
}

// Masks the scores and turns them into the softmax's numerators. The sums so far are to be
// multiplied by `kept`, since the peak may have risen.
INLINE void exponentiate(const Job *job, Softmax *softmax, const Block *block, ByQuery scores[], ByQuery kept) {
  for (int v = 0; v < VECTORS; v++) {
    const Ints indices = softmax->indices[v], hidden = (Ints)((Floats){0} - INFINITY);
    Floats peak = softmax->peak[v], weight = {0};
    for (int key = 0; key < block->count; key++) {
      const int64_t place = block->places[key];
      Ints seen = (job->starts[place] <= indices) & (indices < job->ends[place]);
      seen &= softmax->positions[v] - job->positions[place] < job->window;
      scores[key][v] = (Floats)where(seen, (Ints)scores[key][v], hidden);
      peak = (Floats)where(scores[key][v] > peak, (Ints)scores[key][v], (Ints)peak);
    }
    for (int key = 0; key < block->count; key++) weight += scores[key][v] = exponential(scores[key][v] - peak);
    kept[v] = exponential(softmax->peak[v] - peak);
    softmax->weight[v] = kept[v] * softmax->weight[v] + weight;
    softmax->peak[v] = peak;
  }
}

// Adds a block's keys to the softmax, and empties it.
static void add_block(const Job *job, Softmax *softmax, Block *block) {
  ByQuery weights[KEYS] __attribute__((aligned(64))), kept;
  score(job, softmax, block, weights);
  exponentiate(job, softmax, block, weights, kept);
  for (int64_t channel = 0; channel < job->head_dim; channel += ROWS) {
    ByQuery sums[ROWS] = {0}, *output = softmax->output + channel;
    for (int key = 0; key < block->count; key++) {
      const float *value = block->values[key] + channel;
      UNROLLED for (int r = 0; r < ROWS; r++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] += value[r] * weights[key][v];
      }
    }
    UNROLLED for (int r = 0; r < ROWS; r++) {
      UNROLLED for (int v = 0; v < VECTORS; v++) output[r][v] = kept[v] * output[r][v] + sums[r][v];
    }
  }
  block->count = 0;
}

// One task: `QUERIES` queries of one head of one row.
static void attend(const void *data, int64_t task) {
  const Job *job = data;
  const int64_t dim = job->head_dim, time = job->time, width = time + job->cached;
  const int64_t head = task / job->blocks, row = head / job->heads;
  const int64_t kv_head = head / (job->heads / job->kv_heads);  // both count through all the rows
  const int64_t first = task % job->blocks * QUERIES, count = LEAST(QUERIES, time - first);

  ByQuery queries[dim] __attribute__((aligned(64))), output[dim] __attribute__((aligned(64)));
  Softmax softmax = {.queries = queries, .output = memset(output, 0, sizeof output)};
  int32_t earliest = INT32_MAX;
  for (int at = 0; at < QUERIES; at++) {
    const int64_t index = first + LEAST(at, count - 1);  // spare lanes repeat the last query
    const int32_t position = job->positions[row * width + index];
    ((int32_t *)softmax.indices)[at] = index;
    ((int32_t *)softmax.positions)[at] = position;
    ((float *)softmax.peak)[at] = -FLT_MAX;
    earliest = LEAST(earliest, position);
    const float *query = job->queries + (head * time + index) * dim;
    for (int64_t channel = 0; channel < dim; channel++) ((float *)queries[channel])[at] = query[channel];
  }

  Block block = {0};
  for (int64_t key = 0; key < width; key++) {
    const int64_t place = row * width + key;
    if (job->ends[place] <= first || first + count <= job->starts[place]) continue;
    if (earliest - job->positions[place] >= job->window) continue;
    const bool is_cached = key >= time;
    const int64_t token = is_cached ? kv_head * job->cached + key - time : kv_head * time + key;
    block.keys[block.count] = job->keys[is_cached] + token * dim;
    block.values[block.count] = job->values[is_cached] + token * dim;
    block.places[block.count++] = place;
    if (block.count == KEYS) add_block(job, &softmax, &block);
  }
  add_block(job, &softmax, &block);

  for (int at = 0; at < count; at++) {
    const float weight = ((float *)softmax.weight)[at], share = weight == 0 ? 0 : 1 / weight;
    float *result = job->output + (head * time + first + at) * dim;
    for (int64_t channel = 0; channel < dim; channel++) result[channel] = share * ((float *)output[channel])[at];
  }
}

XLA_FFI_Error *jaxloop_tree_attention(XLA_FFI_CallFrame *frame) {
  if (is_greeting(frame)) return NULL;
  XLA_FFI_Buffer **arguments = (XLA_FFI_Buffer **)frame->args.args;
  const int64_t *shape = arguments[0]->dims, *cached_shape = arguments[3]->dims;
  const Job job = {
      .queries = arguments[0]->data,
      .keys = {arguments[1]->data, arguments[3]->data},
      .values = {arguments[2]->data, arguments[4]->data},
      .starts = arguments[5]->data, .ends = arguments[6]->data, .positions = arguments[7]->data,
      .window = *(const int32_t *)arguments[8]->data,
      .softcap = *(const float *)arguments[9]->data,
      .output = ((XLA_FFI_Buffer *)frame->rets.rets[0])->data,
      .heads = shape[1], .time = shape[2], .head_dim = shape[3],
      .kv_heads = cached_shape[1], .cached = cached_shape[2],
      .blocks = (shape[2] + QUERIES - 1) / QUERIES,
  };
  run_tasks(frame, attend, &job, shape[0] * job.heads * job.blocks);
  return NULL;
}
