// On tensor cores a weight of zero does not hide a NaN or an infinity, so one key can spoil every row of its window.
// A row that comes out so is computed again on CUDA cores, slowly, from its own keys alone.
#include "window.cuh"

// Finish a warp's COUNT strips. `write(strip, h, lane)` writes one of a thread's rows, or returns true if it is
// spoiled. The whole warp then calls `redo(lane)` for that lane of the window.
template <int COUNT, class Write, class Redo>
DEVICE void write_or_redo(int first_strip, Write write, Redo redo) {
  u32 spoiled = 0;  // a bit for each row
#pragma unroll
  for (int i = 0; i < 2 * COUNT; i++) {
    const int lane = lane_in_window(first_strip + i / 2, i % 2);
    if (write(i / 2, i % 2, lane)) spoiled |= 1u << (lane - 16 * first_strip);
  }
  if (!__any_sync(WHOLE_WARP, spoiled)) return;
#pragma unroll 1
  for (int i = 0; i < 16 * COUNT; i++)
    if (__any_sync(WHOLE_WARP, spoiled >> i & 1)) redo(16 * first_strip + i);
}

// Call `visit(key)` for each key in the block's job that one lane of its window attends to, until it returns true.
template <class Visit>
DEVICE void for_each_key(const Plan& plan, int lane, Visit visit) {
  const Walk walk = load(&plan.jobs[block_afresh()].walk);
#pragma unroll 1
  for (int tile = walk.first; tile < walk.end; tile++) {
    const int* listed = plan.keys + load(plan.starts + tile);
    const u32* words = bitmap_of(plan, walk, tile) + lane / 16 * 32 + lane % 8 * 4;
#pragma unroll 1
    for (int i = 0; i < TILE_KEYS; i++)
      if (tile >= walk.masked_end || is_kept(load(words + i % 8 / 2), i / 8 * 4 + lane / 8 % 2 * 2 + i % 2))
        if (visit(load(listed + i))) return;
  }
}

// The lanes of a warp take the columns of a row in turn.
template <int COLUMNS>
struct WarpRow {
  static constexpr int HELD = ceil_div(COLUMNS, 32);
  float at[HELD] = {};

  static DEVICE int column(int i) { return 32 * i + threadIdx.x % 32; }

  DEVICE void add(float weight, const char* row) {
#pragma unroll
    for (int i = 0; i < HELD; i++)
      if (column(i) < COLUMNS) at[i] += weight * load_element(row, column(i));
  }

  DEVICE float dot(const char* row) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < HELD; i++)
      if (column(i) < COLUMNS) sum += at[i] * load_element(row, column(i));
    return sum_across<32>(sum);
  }

  DEVICE bool is_all_nan() const {
    bool all = true;
    for_each_column([&](int, const float* x) { all &= *x != *x; });
    return __all_sync(WHOLE_WARP, all);
  }

  template <class Write>
  DEVICE void for_each_column(Write write) const {
#pragma unroll
    for (int i = 0; i < HELD; i++)
      if (column(i) < COLUMNS) write(column(i), at + i);
  }
};
