// The window plan on mma.sync, for Ampere and later. Shared memory holds Q and one step of K and V: V arrives while
// the scores are computed, and the next K while V is weighed.
#include "products.cuh"
#include "strip.cuh"

constexpr int V_BYTES = round_up(VALUE_DIM * ITEM, KIND == Kind::fp32 ? 128 : 32);
constexpr int Q_SIZE = matrix_bytes(HEIGHT, K_BYTES), K_SIZE = matrix_bytes(STEP, K_BYTES);
using Rows = Strip<V_BYTES / ITEM>;

// int8 has fp16 weights: beside an attention sink, eight bits would round every other key's weight to nothing.
DEVICE void add_values_narrow(Rows (&rows)[STRIPS], Scores (&s)[STRIPS], float scale, u32 values) {
  Words<16> p[STRIPS][STEP / 16];
  float shrink[STRIPS][2];
#pragma unroll
  for (int r = 0; r < STRIPS; r++) {
    rows[r].weigh(s[r], scale, shrink[r]);
    narrow<KIND == Kind::int8 ? Kind::fp16 : KIND>(s[r], p[r]);
  }
#pragma unroll
  for (int r = 0; r < STRIPS; r++) rows[r].rescale_if_needed(shrink[r]);
  accumulate_values<V_BYTES>([&](int r) { return rows[r].out; }, p, values);
}

// A lane loads four neighbouring columns of the two keys whose scores it holds. Each step is summed from zero and
// joins `out` on CUDA cores, or the tensor cores' truncation would build up along a row.
DEVICE void add_values_split(Rows& rows, Scores& s, u32 keep, float scale, u32 values) {
  float shrink[2];
  rows.weigh(s, scale, shrink);
  rows.rescale_if_needed(shrink);
  const u32 lane = thread_afresh() % 32, key = lane % 4 * 2, chunk = lane / 4;
  const u32 even = values + swizzled(key, chunk), odd = values + swizzled(key + 1, chunk);
#pragma unroll
  for (int panel = 0; panel < V_BYTES / 128; panel++) {
    // Rows with no key here are done. Asking again also makes ptxas finish these sums before it starts the next ones.
    if (panel % 2 == 0 && !__any_sync(WHOLE_WARP, keep)) return;
    float sums[16] = {};
#pragma unroll
    for (int j = 0; j < STEP / 8; j++) {
      const float weights[] = {s[4 * j], s[4 * j + 2], s[4 * j + 1], s[4 * j + 3]};
      const Split p(bits_as<Words<16>>(weights));
      const Split top(load_shared_chunk(moved<STEP>(even, 8 * j, 8 * panel)));
      const Split bottom(load_shared_chunk(moved<STEP>(odd, 8 * j, 8 * panel)));
#pragma unroll
      for (int i = 0; i < 4; i++) mma_split(sums + 4 * i, sums + 4 * i, p, top, i, bottom, i);
    }
#pragma unroll
    for (int e = 0; e < 16; e++) rows.out[16 * panel + e] += sums[e];
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) tile(const Operands operands, const Plan plan) {
  const Walk walk = load(&plan.jobs[blockIdx.x].walk);
  const Place place = load(&plan.jobs[blockIdx.x].place);
  const u32 queries = shared_base(), keys = queries + Q_SIZE, values = keys + K_SIZE;
  const int first = walk.first * STEPS_IN_TILE, end = walk.end * STEPS_IN_TILE, strip = threadIdx.x / 32 * STRIPS;
  const KeySource k(operands.keys_of(place.batch, place.head));
  const Source<VALUE_DIM, V_BYTES> v(operands.values_of(place.batch, place.head));
  KeyReader reader(plan, first);
  gather_window(queries, KeySource(operands.q.head(place.batch, place.head)), plan, place);
  if (first < end) k.gather(keys, reader.keys);

  Rows rows[STRIPS];
  for (int step = first; step < end; step++) {
    wait_for_copies();
    __syncthreads();
    v.gather(values, reader.keys);
    const int* listed = plan.keys + reader.listed_at;
    reader.read(plan, step + 1);
    u32 keep[STRIPS];
#pragma unroll
    for (int r = 0; r < STRIPS; r++) keep[r] = read_bitmap(plan, walk, step, strip + r);
    keep_loads_in_place();
    Scores s[STRIPS] = {};
    score<K_STEPS>(s, queries, keys);
#pragma unroll
    for (int r = 0; r < STRIPS; r++) {
      apply_terms(s[r], operands, plan, place, strip + r, listed);
      mask(s[r], keep[r]);
    }

    wait_for_copies();
    __syncthreads();
    if (step + 1 < end) k.gather(keys, reader.keys);
    if constexpr (KIND == Kind::fp32) {
#pragma unroll
      for (int r = 0; r < STRIPS; r++) add_values_split(rows[r], s[r], keep[r], operands.scale, values);
    } else {
      add_values_narrow(rows, s, operands.scale, values);
    }
  }
  wait_for_copies();  // a window with no keys has not waited for Q
  finish(rows, operands, plan, strip);
}
