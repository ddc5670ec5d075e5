// One of the backward pass's two passes on mma.sync, for fp16 and bf16: see gradients.cuh. SUMS_FIRST and SUMS_SECOND
// say which gradients it sums, since a wide head has registers for only one. The block copies the next step while it
// works on this one.
#include "gradients.cuh"
#include "products.cuh"
#include "redo_row.cuh"

static_assert(STRIPS == 1);

constexpr int V_BYTES = round_up(VALUE_DIM * ITEM, 32);
constexpr int FIRST_STEP = matrix_bytes(STEP, K_BYTES), STAGE = FIRST_STEP + matrix_bytes(STEP, V_BYTES);
using ValueSource = Source<VALUE_DIM, V_BYTES>;

// The probabilities of a long row would be subnormal in fp16, and lose their bits.
constexpr float WEIGHT_SCALE = KIND == Kind::fp16 ? 1 << 14 : 1;

// A warp's 16 rows of one gradient. Lane 4g + t holds columns 8j + 2t + i of row g + 8h as sum 4j + 2h + i.
template <int WIDTH, int BYTES>
struct Sums {
  float at[BYTES / 4] = {};

  DEVICE void add(const Scores& weights, u32 walked) {
    Words<16> narrowed[1][STEP / 16];
    narrow<KIND>(weights, narrowed[0]);
    accumulate_values<BYTES>([&](int) { return at; }, narrowed, walked);
  }

  // NaN unless this lane's sums for row g + 8h are all finite.
  DEVICE float probe(int h) const {
    float sum = 0;
#pragma unroll
    for (int n = 0; n < BYTES / 8; n++) sum += at[n / 2 * 4 + 2 * h + n % 2] * 0;
    return sum;
  }

  DEVICE void write(int h, const Pass& pass, const Gradient& gradient, int row, i64 slot, float factor) const {
#pragma unroll
    for (int n = 0; n < BYTES / 8; n += OUT_WIDE) {
      const int column = n / 2 * 8 + threadIdx.x % 4 * 2 + n % 2;
      if (n / 2 * 8 + 8 <= WIDTH || column < WIDTH)
        pass.write<WIDTH, OUT_WIDE>(gradient, row, slot, column, at + n / 2 * 4 + 2 * h + n % 2, factor);
    }
  }
};

DEVICE void redo_row(const Pass& pass, const Plan& plan, const Place& place, int lane) {
  const int row = row_of(plan, place, lane);
  WarpRow<HEAD_DIM> first, first_sums;
  WarpRow<VALUE_DIM> second, second_sums;
  first.add(pass.operands.scale, pass.owned_first.row(row));
  second.add(1, pass.owned_second.row(row));
  const Pass::Owned owned = pass.own(row);
  if (!owned.padded)
    for_each_key(plan, lane, [&](int walked) {
      const Pass::Entry entry = pass.entry(owned, walked);
      if (pass.terms.drops(entry.added)) return false;
      const char *x = pass.walked_first.row(walked), *y = pass.walked_second.row(walked);
      const float scaled_dot = first.dot(x), second_dot = second.dot(y);
      const Derivatives found = pass.differentiate(entry, true, scaled_dot, second_dot);
      first_sums.add(found.dot, x);
      second_sums.add(found.weight, y);
      // In training with a scaled loss, a whole gradient is NaN now and then. That must not take long.
      return (!SUMS_FIRST || first_sums.is_all_nan()) && (!SUMS_SECOND || second_sums.is_all_nan());
    });
  const i64 slot = slot_of(place, lane);
  if constexpr (SUMS_FIRST)
    first_sums.for_each_column([&](int column, const float* sum) {
      pass.write<HEAD_DIM, 1>(pass.backward.first, row, slot, column, sum, pass.backward.scale);
    });
  if constexpr (SUMS_SECOND)
    second_sums.for_each_column([&](int column, const float* sum) {
      pass.write<VALUE_DIM, 1>(pass.backward.second, row, slot, column, sum, 1);
    });
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
tile_backward(const Operands operands, const Backward backward, const Plan plan) {
  const Walk walk = load(&plan.jobs[blockIdx.x].walk);
  const Place place = load(&plan.jobs[blockIdx.x].place);
  const Pass pass(operands, backward, place.batch, place.head);
  const int first = walk.first * STEPS_IN_TILE, end = walk.end * STEPS_IN_TILE, strip = threadIdx.x / 32;
  const u32 own_first = shared_base() + 2 * STAGE, own_second = own_first + matrix_bytes(HEIGHT, K_BYTES);
  const KeySource firsts(pass.walked_first);
  const ValueSource seconds(pass.walked_second);
  KeyReader reader(plan, first);
  u32 next_keep = 0;
  int next_listed_at = 0;
  auto stage_of = [&](int step) { return shared_base() + (step & 1) * STAGE; };
  auto gather = [&](int step) {
    firsts.gather(stage_of(step), reader.keys);
    seconds.gather(stage_of(step) + FIRST_STEP, reader.keys);
    next_listed_at = reader.listed_at;
    reader.read(plan, step + 1);
    next_keep = read_bitmap(plan, walk, step, strip);
  };
  gather_window(own_first, KeySource(pass.owned_first), plan, place);
  if constexpr (SUMS_FIRST) gather_window(own_second, ValueSource(pass.owned_second), plan, place);
  if (first < end) gather(first);

  Pass::Owned owned[2];
  u32 live = STEP_BITS;
#pragma unroll
  for (int h = 0; h < 2; h++) {
    owned[h] = pass.own(max(row_of(plan, place, lane_in_window(strip, h)), 0));
    if (owned[h].padded) live &= ~(0xffffu << 16 * h);
  }

  Sums<HEAD_DIM, K_BYTES> first_sums;
  Sums<VALUE_DIM, V_BYTES> second_sums;
  for (int step = first; step < end; step++) {
    const u32 keep = next_keep & live, stage = stage_of(step);
    const int* listed = plan.keys + next_listed_at;
    wait_for_copies();
    __syncthreads();
    if (step + 1 < end) gather(step + 1);
    if (!__any_sync(WHOLE_WARP, keep)) continue;

    Scores first_dots[1] = {}, second_dots[1] = {}, weights, dot_gradients;
    score<K_STEPS>(first_dots, own_first, stage);
    if constexpr (SUMS_FIRST) score<V_BYTES / 32>(second_dots, own_second, stage + FIRST_STEP);
    for_each_score(listed, [&](int e, int h, int walked) {
      const Derivatives found = pass.differentiate(pass.entry(owned[h], walked), is_kept(keep, e),
                                                   first_dots[0][e] * operands.scale, second_dots[0][e]);
      weights[e] = found.weight * WEIGHT_SCALE, dot_gradients[e] = found.dot;
    });
    if constexpr (SUMS_SECOND) second_sums.add(weights, stage + FIRST_STEP);
    if constexpr (SUMS_FIRST) first_sums.add(dot_gradients, stage);
  }
  wait_for_copies();  // a window with no keys has not waited for its own rows

  auto write = [&](int, int h, int lane) {
    const float probe = sum_across<4>(first_sums.probe(h) + second_sums.probe(h));
    const int row = row_of(plan, place, lane);
    if (row < 0) return false;
    if (probe != probe) return true;
    if constexpr (SUMS_FIRST) first_sums.write(h, pass, backward.first, row, slot_of(place, lane), backward.scale);
    if constexpr (SUMS_SECOND) second_sums.write(h, pass, backward.second, row, slot_of(place, lane), 1 / WEIGHT_SCALE);
    return false;
  };
  write_or_redo<1>(strip, write, [&](int lane) { redo_row(pass, plan, place, lane); });
}
