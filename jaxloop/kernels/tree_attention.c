// Attention under a `TreeMask` on a CPU, with an online softmax, and its gradient.
// They are handlers for XLA's foreign function interface, whose first arguments are:
//
//   queries                     float32 [batch, heads, time, head_dim]
//   keys, values                float32 [batch, kv_heads, time, head_dim]
//   cached keys, cached values  float32 [batch, kv_heads, cached, head_dim]
//   starts, ends, positions     int32 [batch, time + cached]
//   window                      int32 []
//   softcap                     float32 []: 0 for none
//
// Attention returns its output in the queries' shape, and the log of each query's denominator.
// The gradient takes those two and the output's gradient, and no cached keys. It returns the
// gradients of the queries, the keys and the values, each in the queries' shape.
//
// head_dim must be a multiple of 16. Each lane of a vector is a query, so that the softmax never
// works across lanes.

#include <float.h>
#include <math.h>

#include "vectors.h"

#define QUERIES (VECTORS * LANES)  // that are taken at once
#define KEYS 64                    // of one block
#define ROWS 4                     // of a product at once
#define ALIGNED __attribute__((aligned(64)))

typedef Floats ByQuery[VECTORS];

typedef struct {
  const float *queries, *keys[2], *values[2];
  const int32_t *starts, *ends, *positions;
  float softcap, *output, *log_weights;
  const float *of_output;
  float *of_queries, *of_keys, *of_values;  // the gradients
  int64_t heads, kv_heads, time, cached, head_dim;
  int32_t window;
} Job;

// Some adjacent queries of one head.
typedef struct {
  int64_t head, first, count;  // `head` counts through all the rows
  Ints indices[VECTORS], positions[VECTORS];
  int32_t earliest;  // of the positions
  int64_t next_key;  // that `next_block` looks at
} Queries;

// Keys that some of those queries see.
typedef struct {
  const float *keys[KEYS], *values[KEYS];
  int64_t places[KEYS];  // in the mask
  int count;
} Block;

// The queries from `first` on. Spare lanes repeat the last of them.
static Queries queries_at(const Job *job, int64_t head, int64_t first) {
  Queries queries = {head, first, LEAST(QUERIES, job->time - first), .earliest = INT32_MAX};
  const int32_t *positions = job->positions + head / job->heads * (job->time + job->cached);
  for (int at = 0; at < QUERIES; at++) {
    const int64_t index = first + LEAST(at, queries.count - 1);
    ((int32_t *)queries.indices)[at] = index;
    ((int32_t *)queries.positions)[at] = positions[index];
    queries.earliest = LEAST(queries.earliest, positions[index]);
  }
  return queries;
}

// These queries' rows of an array [batch, heads, time, width], as `width` times `ByQuery`.
static void read_lanes(const Job *job, const Queries *queries, const float *array, int64_t width, ByQuery *lanes) {
  for (int at = 0; at < QUERIES; at++) {
    const float *row = array + (queries->head * job->time + ((const int32_t *)queries->indices)[at]) * width;
    for (int64_t channel = 0; channel < width; channel++) ((float *)lanes[channel])[at] = row[channel];
  }
}

static void write_lanes(const Job *job, const Queries *queries, ByQuery *lanes, float *array) {
  for (int at = 0; at < queries->count; at++) {
    float *row = array + (queries->head * job->time + queries->first + at) * job->head_dim;
    for (int64_t channel = 0; channel < job->head_dim; channel++) row[channel] = ((float *)lanes[channel])[at];
  }
}

// Gathers the next keys that any of the queries may see, and returns whether there were some.
static bool next_block(const Job *job, Queries *queries, Block *block) {
  const int64_t time = job->time, width = time + job->cached;
  const int64_t kv_head = queries->head / (job->heads / job->kv_heads);
  for (block->count = 0; block->count < KEYS && queries->next_key < width;) {
    const int64_t key = queries->next_key++, place = queries->head / job->heads * width + key;
    if (job->ends[place] <= queries->first || queries->first + queries->count <= job->starts[place]) continue;
    if (queries->earliest - job->positions[place] >= job->window) continue;
    const bool is_cached = key >= time;
    const int64_t token = is_cached ? kv_head * job->cached + key - time : kv_head * time + key;
    block->keys[block->count] = job->keys[is_cached] + token * job->head_dim;
    block->values[block->count] = job->values[is_cached] + token * job->head_dim;
    block->places[block->count++] = place;
  }
  return block->count;
}

// products[row] = scale * the dot products of `rows[row]` with each query's `lanes`.
static void dot(const float *const rows[], int count, int64_t dim, ByQuery lanes[], float scale, ByQuery products[]) {
  for (int first = 0; first < count; first += ROWS) {
    const float *own[ROWS];
    ByQuery sums[ROWS] = {0};
    UNROLLED for (int r = 0; r < ROWS; r++) own[r] = rows[LEAST(first + r, count - 1)];
    for (int64_t channel = 0; channel < dim; channel++) {
      UNROLLED for (int r = 0; r < ROWS; r++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] += own[r][channel] * lanes[channel][v];
      }
    }
    UNROLLED for (int r = 0; r < ROWS; r++) {
      UNROLLED for (int v = 0; v < VECTORS; v++) products[first + r][v] = scale * sums[r][v];
    }
  }
}

// Adds to each query's `lanes` the rows, each times its weight for that query.
static void add_to_lanes(const float *const rows[], int count, int64_t dim, ByQuery weights[], ByQuery lanes[]) {
  for (int64_t channel = 0; channel < dim; channel += ROWS) {
    ByQuery sums[ROWS] = {0};
    for (int row = 0; row < count; row++) {
      UNROLLED for (int r = 0; r < ROWS; r++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] += rows[row][channel + r] * weights[row][v];
      }
    }
    UNROLLED for (int r = 0; r < ROWS; r++) {
      UNROLLED for (int v = 0; v < VECTORS; v++) lanes[channel + r][v] += sums[r][v];
    }
  }
}

// The scores of a block's keys, with minus infinity where a query does not see one.
static void score(const Job *job, const Queries *queries, ByQuery lanes[], const Block *block, ByQuery scores[]) {
  dot(block->keys, block->count, job->head_dim, lanes, 1 / sqrtf(job->head_dim), scores);
  float *flat = (float *)scores;
  const float cap = job->softcap;
  for (int at = 0; cap && at < block->count * QUERIES; at++) flat[at] = cap * tanhf(flat[at] / cap);
  for (int key = 0; key < block->count; key++) {
    const int64_t place = block->places[key];
    UNROLLED for (int v = 0; v < VECTORS; v++) {
      Ints seen = (job->starts[place] <= queries->indices[v]) & (queries->indices[v] < job->ends[place]);
      seen &= queries->positions[v] - job->positions[place] < job->window;
      scores[key][v] = (Floats)where(seen, (Ints)scores[key][v], (Ints)((Floats){0} - INFINITY));
    }
  }
}

// One task: `QUERIES` queries of one head.
static void attend(const void *data, int64_t task) {
  const Job *job = data;
  const int64_t dim = job->head_dim, parts = (job->time + QUERIES - 1) / QUERIES;
  Queries queries = queries_at(job, task / parts, task % parts * QUERIES);
  ByQuery lanes[dim] ALIGNED, output[dim] ALIGNED, scores[KEYS] ALIGNED, peaks, weights = {0};
  read_lanes(job, &queries, job->queries, dim, lanes);
  memset(output, 0, sizeof output);
  for (int v = 0; v < VECTORS; v++) peaks[v] = (Floats){0} - FLT_MAX;

  for (Block block; next_block(job, &queries, &block);) {
    score(job, &queries, lanes, &block, scores);
    for (int v = 0; v < VECTORS; v++) {
      Floats peak = peaks[v], weight = {0};
      for (int key = 0; key < block.count; key++) {
        peak = (Floats)where(scores[key][v] > peak, (Ints)scores[key][v], (Ints)peak);
      }
      for (int key = 0; key < block.count; key++) weight += scores[key][v] = exponential(scores[key][v] - peak);
      const Floats kept = exponential(peaks[v] - peak);  // of the sums so far, as the peak rises
      for (int64_t channel = 0; channel < dim; channel++) output[channel][v] *= kept;
      weights[v] = kept * weights[v] + weight;
      peaks[v] = peak;
    }
    add_to_lanes(block.values, block.count, dim, scores, output);
  }

  for (int v = 0; v < VECTORS; v++) {  // a query that sees nothing gets zeros
    weights[v] = (Floats)where(weights[v] == 0, (Ints)((Floats){0} + 1), (Ints)weights[v]);
    for (int64_t channel = 0; channel < dim; channel++) output[channel][v] /= weights[v];
  }
  write_lanes(job, &queries, output, job->output);
  float *logs = job->log_weights + queries.head * job->time + queries.first;
  for (int at = 0; at < queries.count; at++) logs[at] = ((float *)peaks)[at] + logf(((float *)weights)[at]);
}

// Adds to each key's row of `sums` the queries' rows of `array`, each times its weight for that key.
static void add_to_keys(const Job *job, const Queries *queries, const Block *block, ByQuery weights[], const float *array, float *sums) {
  const int64_t dim = job->head_dim, head = queries->head * job->time;
  const float *rows = array + (head + queries->first) * dim;
  for (int first = 0; first < block->count; first += 2 * ROWS) {
    for (int64_t channel = 0; channel < dim; channel += LANES) {
      Floats parts[2 * ROWS] = {0};
      for (int at = 0; at < queries->count; at++) {
        const Floats row = *(const Floats *)(rows + at * dim + channel);
        UNROLLED for (int r = 0; r < 2 * ROWS; r++) parts[r] += ((float *)weights[first + r])[at] * row;
      }
      UNROLLED for (int r = 0; r < 2 * ROWS; r++) {
        if (first + r >= block->count) break;
        *(Floats *)(sums + (head + block->places[first + r] % job->time) * dim + channel) += parts[r];
      }
    }
  }
}

// One task: all the queries of one head, since they add to the same keys' gradients.
static void differentiate(const void *data, int64_t head) {
  const Job *job = data;
  const int64_t dim = job->head_dim, size = job->time * dim;
  const float scale = 1 / sqrtf(dim), inverse_cap = job->softcap ? 1 / job->softcap : 0;
  memset(job->of_keys + head * size, 0, size * sizeof(float));
  memset(job->of_values + head * size, 0, size * sizeof(float));
  ByQuery lanes[dim] ALIGNED, of_output[dim] ALIGNED, of_queries[dim] ALIGNED;
  ByQuery weights[KEYS] ALIGNED = {0}, of_scores[KEYS] ALIGNED = {0};

  for (int64_t first = 0; first < job->time; first += QUERIES) {
    Queries queries = queries_at(job, head, first);
    ByQuery log_weight, mean = {0};  // of the weights' gradients, under the softmax
    read_lanes(job, &queries, job->log_weights, 1, &log_weight);
    read_lanes(job, &queries, job->of_output, dim, of_output);
    read_lanes(job, &queries, job->output, dim, lanes);
    for (int64_t channel = 0; channel < dim; channel++) {
      for (int v = 0; v < VECTORS; v++) mean[v] += lanes[channel][v] * of_output[channel][v];
    }
    read_lanes(job, &queries, job->queries, dim, lanes);
    memset(of_queries, 0, sizeof of_queries);

    for (Block block; next_block(job, &queries, &block);) {
      score(job, &queries, lanes, &block, weights);
      dot(block.values, block.count, dim, of_output, 1, of_scores);
      for (int key = 0; key < block.count; key++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
          const Floats scores = weights[key][v];
          const Floats capped = (Floats)((Ints)(scores * inverse_cap) & (scores != -INFINITY));
          weights[key][v] = exponential(scores - log_weight[v]);
          of_scores[key][v] = scale * (1 - capped * capped) * weights[key][v] * (of_scores[key][v] - mean[v]);
        }
      }
      add_to_lanes(block.keys, block.count, dim, of_scores, of_queries);
      add_to_keys(job, &queries, &block, of_scores, job->queries, job->of_keys);
      add_to_keys(job, &queries, &block, weights, job->of_output, job->of_values);
    }
    write_lanes(job, &queries, of_queries, job->of_queries);
  }
}

static Job job_of(XLA_FFI_Buffer **arguments) {
  const int64_t *shape = arguments[0]->dims, *cached_shape = arguments[3]->dims;
  return (Job){
      .queries = arguments[0]->data,
      .keys = {arguments[1]->data, arguments[3]->data},
      .values = {arguments[2]->data, arguments[4]->data},
      .starts = arguments[5]->data, .ends = arguments[6]->data, .positions = arguments[7]->data,
      .window = *(const int32_t *)arguments[8]->data,
      .softcap = *(const float *)arguments[9]->data,
      .heads = shape[1], .time = shape[2], .head_dim = shape[3],
      .kv_heads = cached_shape[1], .cached = cached_shape[2],
  };
}

XLA_FFI_Error *jaxloop_tree_attention(XLA_FFI_CallFrame *frame) {
  if (is_greeting(frame)) return NULL;
  XLA_FFI_Buffer **arguments = (XLA_FFI_Buffer **)frame->args.args;
  XLA_FFI_Buffer **results = (XLA_FFI_Buffer **)frame->rets.rets;
  Job job = job_of(arguments);
  job.output = results[0]->data, job.log_weights = results[1]->data;
  run_tasks(frame, attend, &job, arguments[0]->dims[0] * job.heads * ((job.time + QUERIES - 1) / QUERIES));
  return NULL;
}

XLA_FFI_Error *jaxloop_tree_attention_gradient(XLA_FFI_CallFrame *frame) {
  if (is_greeting(frame)) return NULL;
  XLA_FFI_Buffer **arguments = (XLA_FFI_Buffer **)frame->args.args;
  XLA_FFI_Buffer **results = (XLA_FFI_Buffer **)frame->rets.rets;
  Job job = job_of(arguments);
  job.output = arguments[10]->data, job.log_weights = arguments[11]->data, job.of_output = arguments[12]->data;
  job.of_queries = results[0]->data, job.of_keys = results[1]->data, job.of_values = results[2]->data;
  run_tasks(frame, differentiate, &job, arguments[0]->dims[0] * job.heads);
  return NULL;
}
