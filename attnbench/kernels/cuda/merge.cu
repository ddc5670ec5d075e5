// Joins the pieces of cut rows, always in the same order.
#include "cuts.cuh"
#include "terms.cuh"

extern "C" __global__ void __launch_bounds__(128, 4) merge(const Operands operands, const Words<16>* cuts, i64 count) {
  const i64 warp = i64(blockIdx.x) * 4 + threadIdx.x / 32;
  if (warp >= count * SLICES) return;
  const Cut cut = load_cut(cuts, warp / SLICES);
  const int lane = threadIdx.x % 32, column = warp % SLICES * 32 + lane;
  auto piece = [&](int i) { return operands.partial(cut.slot(i)); };

  Sum top = LOWEST;
  for (int i = lane; i < cut.pieces; i += 32) top = larger(top, load(piece(i) + VALUE_DIM));
  top = largest_across<32>(top);
  if (column >= VALUE_DIM) return;

  Sum sum = 0, total = 0;
#pragma unroll 8
  for (int i = 0; i < cut.pieces; i++) {
    const Sum weight = exponential(load(piece(i) + VALUE_DIM) - top);
    total += weight * load(piece(i) + VALUE_DIM + 1);
    sum += weight * load(piece(i) + column);
  }
  RowWriter(operands, cut.batch, cut.head, cut.row, -1, top, total, column == 0).write<1>(column, &sum);
}
