// Adds up the pieces of a gradient's cut rows, always in the same order. A row has VALUE_DIM columns.
#include "cuts.cuh"

extern "C" __global__ void __launch_bounds__(128, 4)
add_pieces(const Tensor gradient, const Sum* partials, const Words<16>* cuts, i64 count) {
  const i64 warp = i64(blockIdx.x) * 4 + threadIdx.x / 32, column = warp % SLICES * 32 + threadIdx.x % 32;
  if (warp >= count * SLICES || column >= VALUE_DIM) return;
  const Cut cut = load_cut(cuts, warp / SLICES);
  Sum sum = 0;
#pragma unroll 8
  for (int i = 0; i < cut.pieces; i++) sum += load(partials + cut.slot(i) * VALUE_DIM + column);
  store_elements<1>(gradient.row(cut.batch, cut.head, cut.row) + column * ITEM, &sum, 1);
}
