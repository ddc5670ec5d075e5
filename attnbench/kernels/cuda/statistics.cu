// The start of a backward pass: each query's `Statistics`. A warp takes one row.
#include "statistics.cuh"

// With sinks, `sunk` gets what the row's sink takes of the gradient of its scores.
extern "C" __global__ void __launch_bounds__(128)
statistics(const Operands operands, const Tensor grad, Statistics* found, Sum* sunk, i64 rows) {
  const i64 place = i64(blockIdx.x) * 4 + threadIdx.x / 32, unit = place / operands.terms.m;
  if (place >= rows) return;
  const int batch = unit / operands.heads, head = unit % operands.heads, row = place % operands.terms.m;
  const char *out = operands.out.row(batch, head, row), *upstream = grad.row(batch, head, row);
  Sum delta = 0;
#pragma unroll 4
  for (int column = threadIdx.x % 32; column < VALUE_DIM; column += 32)
    delta += load_element(out, column) * load_element(upstream, column);
  delta = sum_across<32>(delta);
  if (threadIdx.x % 32) return;

  Sum lse = load(operands.terms.lse + place) * FROM_NATURAL;
  if (lse == minus_infinity()) lse = -lse;  // a row with no weight at all: this makes each one 0 and not NaN
  store(found + place, {lse, delta});
  if constexpr (SINKS) store(sunk + place, exponential(sink_of(operands.terms, head) - lse) * delta);
}
