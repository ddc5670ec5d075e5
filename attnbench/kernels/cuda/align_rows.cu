// Copies a tensor of HEAD_DIM channels into rows of whole, aligned 16-byte chunks, filled out with zeros.
#include "operands.cuh"

constexpr int WIDE = 16 / ITEM, CHUNKS = ceil_div(HEAD_DIM, WIDE);

extern "C" __global__ void __launch_bounds__(128)
align_rows(const Tensor from, Words<16>* to, i64 chunks, int heads, int length) {
  const i64 chunk = i64(blockIdx.x) * 128 + threadIdx.x, row = chunk / CHUNKS, head = row / length;
  if (chunk >= chunks) return;
  const char* source = from.row(head / heads, head % heads, row % length);
  const int first = chunk % CHUNKS * WIDE;
  Words<16> packed = {};
#pragma unroll
  for (int i = 0; i < WIDE; i++)
    if (first + i < HEAD_DIM)
      packed.at[i * ITEM / 4] |= load_global<ITEM>(source + (first + i) * ITEM).at[0] << i * ITEM % 4 * 8;
  store(to + chunk, packed);
}
