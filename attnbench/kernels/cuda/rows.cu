// Attention on CUDA cores. Of a wide head, a block reads every part of K and one part of V.
#include "pieces.cuh"

using Key = Held<K_CHUNKS, K_HELD, K_PARTS>;
using Value = Held<V_CHUNKS, V_HELD, V_PARTS>;

// The online softmax of one piece, and a lane's columns of its weighted sum.
struct Accumulator {
  Sum out[Value::COUNT] = {}, top = LOWEST, total = 0;

  DEVICE void add(const Sum (&scores)[UNROLL], const Value (&values)[UNROLL]) {
    Sum next = top;
#pragma unroll
    for (Sum score : scores) next = larger(next, score);
    const Sum shrink = exponential(top - next);
    top = next;
    total *= shrink;
#pragma unroll
    for (Sum& sum : out) sum *= shrink;
#pragma unroll
    for (int u = 0; u < UNROLL; u++) {
      const Sum weight = exponential(scores[u] - top);
      total += weight;
      values[u].add_to(out, weight);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) rows(const Operands operands, const Plan plan) {
  const Work<V_PARTS> work(plan);
  const Piece& piece = work.piece;
  const int row = max(piece.row, 0);
  const char* q = operands.q.row(work.batch, work.head, row);
  const Head k = operands.keys_of(work.batch, work.head), v = operands.values_of(work.batch, work.head);
  const HeadTerms terms(operands.terms, work.batch, work.head);

  OwnRow<Key> query(q, 0, operands.scale);
  Accumulator sums;
  for_each_turn(plan, piece.first, piece.end, [&](const Turn& turn, int half) {
    Sum added[UNROLL], scores[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; u++) added[u] = terms.added(row, turn.keys[u], turn.entries[u]);
    Value values[UNROLL];
    Dot dots[UNROLL] = {};
#pragma unroll 1
    for (int part = 0; part < K_PARTS; part++) {
      if constexpr (K_PARTS > 1) query = OwnRow<Key>(q, part, operands.scale);
      Key keys[UNROLL];
#pragma unroll
      for (int u = 0; u < UNROLL; u++)
        if (turn.has(u)) {
          keys[u].read(k.row(turn.keys[u]), part);
          if (part == 0) values[u].read(v.row(turn.keys[u]), work.slice);
        }
#pragma unroll
      for (int u = 0; u < UNROLL; u++) dots[u] += query.dot(keys[u]);
    }
    sum_dots(dots, half);
#pragma unroll
    for (int u = 0; u < UNROLL; u++) {
      const Sum scaled = KIND == Kind::int8 ? rounded_product(Sum(dots[u]), operands.scale) : Sum(dots[u]);
      scores[u] = turn.has(u) ? terms.score(scaled, added[u]).value : minus_infinity();
      if (terms.drops(added[u])) values[u] = {};
    }
    sums.add(scores, values);
  });

  if (piece.row < 0) return;
  const RowWriter writer(operands, work.batch, work.head, row, work.slot(operands, plan), sums.top, sums.total,
                         work.slice == 0 && work.lane == 0);
  Value::for_each_chunk(work.slice, sums.out, [&](i64 column, const Sum* x) { writer.write<WIDE>(column, x); });
}
