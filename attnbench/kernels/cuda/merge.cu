// Joins the pieces of cut rows, always in the same order. A warp takes 32 columns of one row.
#include "operands.cuh"

struct Cut {
  int batch, head, row, pieces;
  i64 first_slot, slot_step;
};

constexpr int SLICES = ceil_div(VALUE_DIM, 32);

extern "C" __global__ void __launch_bounds__(128, 4) merge(const Operands operands, const Words<16>* cuts, i64 count) {
  const i64 warp = i64(blockIdx.x) * 4 + threadIdx.x / 32;
  if (warp >= count * SLICES) return;
  const Words<16> halves[] = {load(cuts + warp / SLICES * 2), load(cuts + warp / SLICES * 2 + 1)};
  const Cut cut = bits_as<Cut>(halves);
  const int lane = threadIdx.x % 32, column = warp % SLICES * 32 + lane;
  auto piece = [&](int i) { return operands.partial(cut.first_slot + i * cut.slot_step); };

  Sum top = LOWEST;
  for (int i = lane; i < cut.pieces; i += 32) top = larger(top, load(piece(i) + VALUE_DIM));
  top = largest_across<32>(top);
  if (column >= VALUE_DIM) return;

  Sum sum = 0, total = 0;
#pragma unroll 8
  for (int i = 0; i < cut.pieces; i++) {
    const Sum weight = power_of_two(load(piece(i) + VALUE_DIM) - top);
    total += weight * load(piece(i) + VALUE_DIM + 1);
    sum += weight * load(piece(i) + column);
  }
  store_output<1>(operands, operands.out.row(cut.batch, cut.head, cut.row) + i64(column) * ITEM, &sum, total);
}
