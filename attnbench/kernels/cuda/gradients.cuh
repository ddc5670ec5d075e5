// What the backward kernels share. They go over the mask twice, so that every sum has one owner and a fixed order:
// by queries for dQ, and BY_KEYS, over the transposed mask, for dK and dV. The two passes mirror each other:
//
//                  owned rows    walked rows    first gradient     second gradient
//   by queries     Q, dO         K, V           dQ += dS K
//   by keys        K, V          Q, dO          dK += dS Q         dV += P dO
//
// With GROUPED, each query head writes its own dK and dV as sums, which a later step adds up for the KV head.
#include "statistics.cuh"

// backward.py packs these two.
struct Gradient {
  Tensor rows;    // by query head
  Sum* partials;  // for each piece of a cut row
};

struct Backward {
  Tensor grad;
  const Statistics* statistics;
  const char* padding;  // (batch, n) booleans, or null; the plan by keys leaves it to the kernel
  Gradient first, second;
  Gradient key_bias;  // for a bias that all queries share
  Tensor bias;        // for one that has a value for each query and key
  Sum* edge_bias;
  Sum scale;  // the problem's own
};

struct Derivatives {
  Sum weight;  // the probability
  Sum score;   // the gradient of the score, and so of all that was added to it
  Sum dot;     // the gradient of the scaled dot product
};

// One query head's part of a pass.
struct Pass {
  const Operands& operands;
  const Backward& backward;
  int batch, head;
  HeadTerms terms;
  Head owned_first, owned_second, walked_first, walked_second;
  const Statistics* statistics;

  DEVICE Pass(const Operands& operands, const Backward& backward, int batch, int head)
      : operands(operands), backward(backward), batch(batch), head(head), terms(operands.terms, batch, head) {
    const Head q = operands.q.head(batch, head), grad = backward.grad.head(batch, head);
    const Head k = operands.keys_of(batch, head), v = operands.values_of(batch, head);
    owned_first = BY_KEYS ? k : q, owned_second = BY_KEYS ? v : grad;
    walked_first = BY_KEYS ? q : k, walked_second = BY_KEYS ? grad : v;
    statistics = backward.statistics + (i64(batch) * operands.heads + head) * operands.terms.m;
  }

  struct Owned {
    int row;
    Statistics statistics;  // of a query
    bool padded;            // of a key
  };

  DEVICE Owned own(int row) const {
    const i64 place = i64(batch) * operands.terms.n + row;
    if constexpr (BY_KEYS) return {row, {}, backward.padding && load_global<1>(backward.padding + place).at[0]};
    else return {row, load(statistics + row), false};
  }

  // All that an entry needs beside its two dot products.
  struct Entry {
    Statistics row;
    Sum added;
  };

  DEVICE Entry entry(const Owned& owned, int walked, int index = 0) const {
    if constexpr (BY_KEYS) return {load(statistics + walked), terms.added(walked, owned.row, index)};
    else return {owned.statistics, terms.added(owned.row, walked, index)};
  }

  // From scale q . k and dO . v. An entry that is not kept gives zeros, whatever its rows hold.
  DEVICE Derivatives differentiate(const Entry& entry, bool kept, Sum scaled_dot, Sum second_dot) const {
    const Score score = terms.score(scaled_dot, entry.added);
    const Sum exponent = score.value - entry.row.lse;  // rounding can leave a huge score far above the lse
    const Sum weight = exponential(exponent > 0 ? 0 : exponent), of_score = weight * (second_dot - entry.row.delta);
    return kept && !terms.drops(entry.added) ? Derivatives{weight, of_score, of_score * score.slope} : Derivatives{};
  }

  // Write COUNT sums times `factor` into a row of WIDTH columns, or into its partial result if `slot` is not -1.
  template <int WIDTH, int COUNT, bool AS_SUMS = GROUPED>
  DEVICE void write(const Gradient& gradient, int row, i64 slot, i64 column, const Sum* sums, Sum factor) const {
    char* whole = gradient.rows.row(batch, head, row);
    if (!AS_SUMS && slot < 0) return store_elements<COUNT>(whole + column * ITEM, sums, factor);
    Sum* to = (slot < 0 ? reinterpret_cast<Sum*>(whole) : gradient.partials + slot * WIDTH) + column;
#pragma unroll
    for (int i = 0; i < COUNT; i++) store(to + i, sums[i] * factor);
  }
};
