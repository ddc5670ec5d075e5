// The terms of a score, each written once for every kernel. Needs the flags BIAS (with BIAS_IS_SUM if it does not have
// the elements' type), EDGE_BIAS, ALIBI, SOFTCAP, SINKS and LSE.
#include "operands.cuh"

constexpr bool SCORE_TERMS = BIAS || EDGE_BIAS || ALIBI || SOFTCAP;

// Plain scores are exponents of two, which saves a product for each. With terms they are exponents of e: a bias may
// be the lowest finite float, and would overflow in the other unit.
constexpr Sum LOG2_E = 1.4426950408889634;
[[maybe_unused]] constexpr Sum FROM_NATURAL = SCORE_TERMS ? 1 : LOG2_E;

DEVICE Sum exponential(Sum x) { return power_of_two(SCORE_TERMS ? x * LOG2_E : x); }

struct Score {
  Sum value;
  Sum slope;  // against the scaled dot product
};

struct HeadTerms {
  const Terms& terms;
  const char* bias;
  const Sum* edge_bias;
  Sum alibi_slope;

  DEVICE HeadTerms(const Terms& terms, int batch, int head)
      : terms(terms),
        bias(terms.bias.row(batch, head, 0)),
        edge_bias(terms.edge_bias + head * terms.edge_head_step),
        alibi_slope(ALIBI ? load(terms.slopes + head) : 0) {}

  // All that is added to a score. It does not need the dot product, so its loads can start early.
  DEVICE Sum added(int query, int key, int entry = 0) const {
    Sum sum = 0;
    if constexpr (BIAS) {
      const char* from = step_address(bias + query * terms.bias.row_stride, key, terms.bias_key_stride);
      sum = BIAS_IS_SUM ? load(reinterpret_cast<const Sum*>(from)) : load_element(from, 0);
    }
    if constexpr (EDGE_BIAS) sum += load(edge_bias + entry);
    if constexpr (ALIBI) {
      const int diagonal = query + (terms.n - terms.m);
      sum -= alibi_slope * (key > diagonal ? u32(key) - u32(diagonal) : u32(diagonal) - u32(key));
    }
    return sum;
  }

  DEVICE Score score(Sum scaled_dot, Sum added) const {
    Score score = {scaled_dot, 1};
    if constexpr (SOFTCAP) {
      const Sum squashed = hyperbolic_tangent(scaled_dot * terms.inverse_softcap);
      score = {rounded_product(terms.softcap, squashed), 1 - squashed * squashed};
    }
    if constexpr (BIAS || EDGE_BIAS || ALIBI) score.value += added;
    if (drops(added)) score.value = added;
    return score;
  }

  // A bias of -infinity drops its entry, whatever the key holds.
  static DEVICE bool drops(Sum added) { return (BIAS || EDGE_BIAS) && added == minus_infinity(); }
};

DEVICE Sum sink_of(const Terms& terms, int head) { return load(terms.sinks + head) * FROM_NATURAL; }

// Writes a row's weighted sums: to the output, or as they are to a partial result if `slot` is not -1. Of the threads
// that share the row, the one that `leads` also writes what belongs to the whole of it.
struct RowWriter {
  char* out = nullptr;
  Sum* partial = nullptr;
  Sum factor = 0;

  DEVICE RowWriter(const Operands& operands, int batch, int head, int row, i64 slot, Sum top, Sum total, bool leads) {
    if (slot >= 0) {
      partial = operands.partial(slot);
      if (leads) store(partial + VALUE_DIM, top), store(partial + VALUE_DIM + 1, total);
      return;
    }
    Sum shrink = 1;
    if constexpr (SINKS) {
      const Sum sink = sink_of(operands.terms, head), highest = larger(top, sink);
      shrink = exponential(top - highest);
      total = total * shrink + exponential(sink - highest);
      top = highest;
    }
    if (LSE && leads) {
      const i64 place = (i64(batch) * operands.heads + head) * operands.terms.m + row;
      store(operands.terms.lse + place, top * (1 / FROM_NATURAL) + logarithm(total));
    }
    out = operands.out.row(batch, head, row);
    factor = total == 0 ? 0 : operands.out_scale * shrink / total;
  }

  template <int COUNT>
  DEVICE void write(i64 column, const Sum* sums) const {
    if (!partial) return store_elements<COUNT>(out + column * ITEM, sums, factor);
#pragma unroll
    for (int i = 0; i < COUNT; i++) store(partial + column + i, sums[i]);
  }
};
