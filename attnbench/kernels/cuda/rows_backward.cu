// One of the backward pass's two passes on CUDA cores: see gradients.cuh. With KEY_BIAS_GRADIENT, BIAS_GRADIENT or
// EDGE_BIAS_GRADIENT it also gives that term's gradient. Of a wide head, a block reads every part and sums one.
#include "gradients.cuh"
#include "pieces.cuh"

constexpr int PARTS = K_PARTS > V_PARTS ? K_PARTS : V_PARTS, SLICES = BY_KEYS ? PARTS : K_PARTS;
using First = Held<K_CHUNKS, K_HELD, PARTS>;
using Second = Held<V_CHUNKS, V_HELD, PARTS>;

// Heads and batch items that share a bias add to its gradient in launches of their own, one after another.
DEVICE void add_term_gradients(const Pass& pass, int query, int key, int entry, Sum gradient) {
  if constexpr (BIAS_GRADIENT)
    add_to_global(reinterpret_cast<Sum*>(pass.backward.bias.row(pass.batch, pass.head, query)) + key, gradient);
  if constexpr (EDGE_BIAS_GRADIENT)
    add_to_global(pass.backward.edge_bias + pass.head * pass.operands.terms.edge_head_step + entry, gradient);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
rows_backward(const Operands operands, const Backward backward, const Plan plan) {
  const Work<SLICES> work(plan);
  const Pass pass(operands, backward, work.batch, work.head);
  const Pass::Owned owned = pass.own(max(work.piece.row, 0));
  const int row = owned.row, end = owned.padded ? work.piece.first : work.piece.end;
  const bool leads = work.slice == 0 && work.lane == 0;
  auto own_first = [&](int part) { return OwnRow<First>(pass.owned_first.row(row), part, operands.scale); };
  auto own_second = [&](int part) { return OwnRow<Second>(pass.owned_second.row(row), part, 1); };

  OwnRow<First> first = own_first(0);
  OwnRow<Second> second = own_second(0);
  Sum first_sums[First::COUNT] = {}, second_sums[Second::COUNT] = {}, bias_sum = 0;
  for_each_turn(plan, work.piece.first, end, [&](const Turn& turn, int half) {
    Pass::Entry entries[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; u++) entries[u] = pass.entry(owned, turn.keys[u], turn.entries[u]);
    First firsts[UNROLL];
    Second seconds[UNROLL];
    Dot dots[2 * UNROLL] = {};
#pragma unroll 1
    for (int i = 1; i <= PARTS; i++) {
      const int part = (work.slice + i) % PARTS;  // the block's own comes last, and stays in registers
      if constexpr (PARTS > 1) first = own_first(part), second = own_second(part);
#pragma unroll
      for (int u = 0; u < UNROLL; u++) {
        firsts[u] = {}, seconds[u] = {};
        if (!turn.has(u)) continue;
        firsts[u].read(pass.walked_first.row(turn.keys[u]), part);
        seconds[u].read(pass.walked_second.row(turn.keys[u]), part);
      }
#pragma unroll
      for (int u = 0; u < UNROLL; u++) dots[2 * u] += first.dot(firsts[u]), dots[2 * u + 1] += second.dot(seconds[u]);
    }
    sum_dots(dots, half);
#pragma unroll
    for (int u = 0; u < UNROLL; u++) {
      const Derivatives found = pass.differentiate(entries[u], turn.has(u), dots[2 * u], dots[2 * u + 1]);
      if (pass.terms.drops(entries[u].added)) firsts[u] = {}, seconds[u] = {};
      firsts[u].add_to(first_sums, found.dot);
      if constexpr (BY_KEYS) seconds[u].add_to(second_sums, found.weight);
      bias_sum += found.score;
      if (leads && turn.has(u)) add_term_gradients(pass, row, turn.keys[u], turn.entries[u], found.score);
    }
  });

  if (work.piece.row < 0) return;
  const i64 slot = work.slot(operands, plan);
  First::for_each_chunk(work.slice, first_sums, [&](i64 column, const Sum* sums) {
    pass.write<HEAD_DIM, WIDE>(backward.first, row, slot, column, sums, backward.scale);
  });
  if constexpr (BY_KEYS)
    Second::for_each_chunk(work.slice, second_sums, [&](i64 column, const Sum* sums) {
      pass.write<VALUE_DIM, WIDE>(backward.second, row, slot, column, sums, 1);
    });
  if (KEY_BIAS_GRADIENT && leads) pass.write<1, 1, true>(backward.key_bias, row, slot, 0, &bias_sum, 1);
}
