// Masking, online softmax and output for a warp's 16 rows, the same for mma.sync and wgmma. Needs SIGN (of the scale,
// whose size is in the operands) and OUT_WIDE (the elements that one store may write).
#include "redo_row.cuh"
#include "terms.cuh"

// The output's accumulators are laid out as scores are, but V's columns reach the tensor cores in the order that is
// cheapest to load, which leaves each lane RUN neighbouring columns out of every 4 * RUN.
constexpr int RUN = KIND == Kind::fp32 ? 8 : KIND == Kind::int8 ? 4 : 2;

// Beyond this, rounding a score can change its weight by a large factor.
[[maybe_unused]] constexpr float HUGE_SCORE = 1 << 22;
// int8's weights are fp16, and reach 2^14 rather than 1 so that those far below a row's largest keep their bits.
constexpr float HEADROOM = KIND == Kind::int8 ? 14 : 0;

// Where there are terms, turn dot products into whole scores. Otherwise `Strip::weigh` scales them, at no cost.
DEVICE void apply_terms(Scores& s, const Operands& operands, const Plan& plan, const Place& place, int strip,
                        const int* listed) {
  if constexpr (SCORE_TERMS) {
    const HeadTerms terms(operands.terms, place.batch, place.head);
    const int rows[] = {max(row_of(plan, place, lane_in_window(strip, 0)), 0),
                        max(row_of(plan, place, lane_in_window(strip, 1)), 0)};
    for_each_score(listed, [&](int e, int h, int key) {
      s[e] = terms.score(s[e] * operands.scale, terms.added(rows[h], key)).value;
    });
  }
}

// After this the scores need a positive scale.
DEVICE void mask(Scores& s, u32 keep) {
  if constexpr (SIGN != 1) {
#pragma unroll
    for (float& score : s) score *= SIGN;
  }
  if (__any_sync(WHOLE_WARP, (keep & STEP_BITS) != STEP_BITS)) {
#pragma unroll
    for (int e = 0; e < STEP / 2; e++) s[e] = is_kept(keep, e) ? s[e] : minus_infinity();
  }
}

template <int COLUMNS>
struct Strip {
  float out[COLUMNS / 2] = {};
  float top[2] = {LOWEST, LOWEST};  // scaled
  float total[2] = {};              // over this lane's keys only

  static DEVICE float row_maximum(const Scores& s, int h) {
    float high = fmaxf(s[2 * h], s[2 * h + 1]);
#pragma unroll
    for (int j = 1; j < STEP / 8; j++) high = fmaxf(high, fmaxf(s[4 * j + 2 * h], s[4 * j + 2 * h + 1]));
    return largest_across<4>(high);
  }

  // Let the row's maximum rise to `high`. Returns the factor by which its sums in `out` must shrink.
  DEVICE float raise(int h, float high) {
    high = fmaxf(top[h], high);
    const float shrink = exponential(top[h] - high);
    top[h] = high;
    total[h] *= shrink;
    return shrink;
  }

  DEVICE void rescale(const float (&shrink)[2]) {
#pragma unroll
    for (int e = 0; e < COLUMNS / 2; e++) out[e] *= shrink[e / 2 % 2];
  }

  // Late in a window, few tiles raise a maximum.
  DEVICE void rescale_if_needed(const float (&shrink)[2]) {
    if (__any_sync(WHOLE_WARP, shrink[0] != 1 || shrink[1] != 1)) rescale(shrink);
  }

  // Turn scores into weights against the running maximum.
  DEVICE void weigh(Scores& s, float scale, float (&shrink)[2]) {
    if constexpr (SCORE_TERMS) scale = 1;
    bool any_huge = false;
#pragma unroll
    for (int h = 0; h < 2; h++) {
      const float high = rounded_product(row_maximum(s, h), scale);
      const bool huge = fabsf(high) > HUGE_SCORE && high != minus_infinity();
      shrink[h] = raise(h, huge ? high : high - HEADROOM);
      any_huge |= huge;
    }
    // Scaling and subtracting are one instruction below, which does not round the score as the maximum was rounded.
    if (!SCORE_TERMS && __any_sync(WHOLE_WARP, any_huge)) {
#pragma unroll
      for (float& score : s) score = rounded_product(score, scale);
      scale = 1;
    }
#pragma unroll
    for (int h = 0; h < 2; h++) {
      float sum = 0;
#pragma unroll
      for (int e = 2 * h; e < STEP / 2; e += 4) {
        s[e] = exponential(s[e] * scale - top[h]);
        s[e + 1] = exponential(s[e + 1] * scale - top[h]);
        sum += s[e] + s[e + 1];
      }
      total[h] += sum;
    }
  }

  // Write one of this lane's two rows: to the output, or as a partial result if the window was cut. Returns whether
  // it may have met a NaN or an infinity that is not its own, and then leaves it unwritten.
  DEVICE bool write(int h, const Operands& operands, const Plan& plan, const Place& place, int lane) const {
    // This lane's n-th column, and its weighted sum.
    const int t = threadIdx.x % 4;
    auto column = [&](int n) { return n / RUN * 4 * RUN + t * RUN + n % RUN; };
    auto exists = [&](int n) { return (n / RUN + 1) * 4 * RUN <= VALUE_DIM || column(n) < VALUE_DIM; };
    auto value = [&](int n) { return out[4 * (n / RUN * (RUN / 2) + n % (RUN / 2)) + 2 * h + n % RUN / (RUN / 2)]; };

    float probe = 0;  // NaN unless every sum is finite
    if constexpr (KIND != Kind::int8) {
#pragma unroll
      for (int n = 0; n < COLUMNS / 4; n++) probe += value(n) * 0;
      probe = sum_across<4>(probe);
    }
    const float sum = sum_across<4>(total[h]);
    const int row = row_of(plan, place, lane);
    if (row < 0) return false;
    if (probe != probe && sum == sum) return true;  // weights that are NaN come from the row's own keys

    const RowWriter writer(operands, place.batch, place.head, row, slot_of(place, lane), top[h], sum, t == 0);
#pragma unroll
    for (int n = 0; n < COLUMNS / 4; n += OUT_WIDE) {
      float sums[OUT_WIDE];
#pragma unroll
      for (int i = 0; i < OUT_WIDE; i++) sums[i] = value(n + i);
      if (exists(n)) writer.write<OUT_WIDE>(column(n), sums);
    }
    return false;
  }
};

DEVICE void redo_row(const Operands& operands, const Plan& plan, const Place& place, int lane) {
  const int row = row_of(plan, place, lane);
  const Head k = operands.keys_of(place.batch, place.head), v = operands.values_of(place.batch, place.head);
  const HeadTerms terms(operands.terms, place.batch, place.head);
  WarpRow<HEAD_DIM> query;
  WarpRow<VALUE_DIM> sums;
  query.add(operands.scale * SIGN, operands.q.row(place.batch, place.head, row));
  float top = LOWEST, total = 0;
  for_each_key(plan, lane, [&](int key) {
    const float added = terms.added(row, key);
    if (terms.drops(added)) return false;
    const float score = terms.score(query.dot(k.row(key)), added).value;
    const float next = fmaxf(top, score), shrink = exponential(top - next), weight = exponential(score - next);
    top = next, total = total * shrink + weight;
#pragma unroll
    for (float& sum : sums.at) sum *= shrink;
    sums.add(weight, v.row(key));
    return false;
  });
  const bool leads = threadIdx.x % 32 == 0;
  const RowWriter writer(operands, place.batch, place.head, row, slot_of(place, lane), top, total, leads);
  sums.for_each_column([&](int column, const float* sum) { writer.write<1>(column, sum); });
}

// Write a warp's rows, the window's rows 16 * first_strip onwards.
template <int COLUMNS, int COUNT>
DEVICE void finish(const Strip<COLUMNS> (&strips)[COUNT], const Operands& operands, const Plan& plan, int first_strip) {
  const Place place = load(&plan.jobs[block_afresh()].place);
  write_or_redo<COUNT>(
      first_strip, [&](int r, int h, int lane) { return strips[r].write(h, operands, plan, place, lane); },
      [&](int lane) { redo_row(operands, plan, place, lane); });
}
