// A row that was cut into pieces, each with a slot for its partial result. A warp joins 32 columns of one such row.
#include "operands.cuh"

constexpr int SLICES = ceil_div(VALUE_DIM, 32);

struct Cut {
  int batch, head, row, pieces;
  i64 first_slot, slot_step;

  DEVICE i64 slot(int piece) const { return first_slot + piece * slot_step; }
};

DEVICE Cut load_cut(const Words<16>* cuts, i64 index) {
  const Words<16> halves[] = {load(cuts + 2 * index), load(cuts + 2 * index + 1)};
  return bits_as<Cut>(halves);
}
