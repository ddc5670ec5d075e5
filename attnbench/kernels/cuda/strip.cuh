// Masking, online softmax and output for a warp's 16 rows, the same for mma.sync and wgmma. Needs SIGN (of the scale,
// whose size is in the operands) and OUT_WIDE (the elements that one store may write).
#ifndef ATTNBENCH_STRIP_CUH
#define ATTNBENCH_STRIP_CUH
#include "window.cuh"

// Lane 4g + t holds rows g + 8h for h = 0, 1. Its score 4j + 2h + i is for key 8j + 2t + i.
using Scores = float[STEP / 2];

// The output's accumulators have that layout too, but V's columns reach the tensor cores in the order that is cheapest
// to load, which leaves each lane RUN neighbouring columns out of every 4 * RUN.
constexpr int RUN = KIND == Kind::fp32 ? 8 : KIND == Kind::int8 ? 4 : 2;

template <int COLUMNS>
struct Strip {
  float out[COLUMNS / 2] = {};
  float top[2] = {LOWEST, LOWEST};  // scaled
  float total[2] = {};              // over this lane's keys only

  // Bit 16h + 2j + i of `keep` keeps score 4j + 2h + i. After this the scores need a positive scale.
  static DEVICE void mask(Scores& s, u32 keep) {
    if constexpr (SIGN != 1) {
#pragma unroll
      for (float& score : s) score *= SIGN;
    }
    constexpr u32 USED = ((1u << STEP / 4) - 1) * 0x10001;
    if (__any_sync(WHOLE_WARP, (keep & USED) != USED)) {
#pragma unroll
      for (int e = 0; e < STEP / 2; e++)
        s[e] = keep >> (e / 2 % 2 * 16 + e / 4 * 2 + e % 2) & 1 ? s[e] : minus_infinity();
    }
  }

  static DEVICE float row_maximum(const Scores& s, int h) {
    float high = fmaxf(s[2 * h], s[2 * h + 1]);
#pragma unroll
    for (int j = 1; j < STEP / 8; j++) high = fmaxf(high, fmaxf(s[4 * j + 2 * h], s[4 * j + 2 * h + 1]));
    return largest_across<4>(high);
  }

  // Let the row's maximum rise to `high`. Returns the factor by which its sums in `out` must shrink.
  DEVICE float raise(int h, float high) {
    high = fmaxf(top[h], high);
    const float shrink = power_of_two(top[h] - high);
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
#pragma unroll
    for (int h = 0; h < 2; h++) {
      shrink[h] = raise(h, row_maximum(s, h) * scale);
      float sum = 0;
#pragma unroll
      for (int e = 2 * h; e < STEP / 2; e += 4) {
        s[e] = power_of_two(s[e] * scale - top[h]);
        s[e + 1] = power_of_two(s[e + 1] * scale - top[h]);
        sum += s[e] + s[e + 1];
      }
      total[h] += sum;
    }
  }

  // Weights as 16-bit operands, one for each 16 keys.
  static DEVICE void narrow(const Scores& s, Words<16>* p) {
#pragma unroll
    for (int w = 0; w < STEP / 4; w++) p[w / 4].at[w % 4] = narrow_pair<KIND>(s[2 * w], s[2 * w + 1]);
  }

  // Turn scores into bytes, one operand for each 32 keys. They are measured against the
  // row's maximum in this tile, or the tail of a peaked row would round to zero; `weight` is what one is worth.
  DEVICE void weigh_bytes(const Scores& s, float scale, Words<16>* p, float (&shrink)[2], float (&weight)[2]) {
#pragma unroll
    for (int h = 0; h < 2; h++) {
      const float high = fmaxf(row_maximum(s, h), LOWEST), scaled = __fmul_rn(high, scale);
      shrink[h] = raise(h, scaled);
      weight[h] = power_of_two(scaled - top[h]);
      auto probability = [&](int e) { return power_of_two((s[e] - high) * scale + LOG2_255); };
      int sum = 0;
#pragma unroll
      for (int c = 0; c < STEP / 16; c++) {
        const int e = 8 * c + 2 * h;
        const u32 bytes = round_to_bytes(probability(e), probability(e + 1), probability(e + 4), probability(e + 5));
        p[c / 2].at[c % 2 * 2 + h] = bytes;
        sum = dot_bytes<false>(bytes, 0x01010101, sum);
      }
      total[h] += weight[h] * sum;
    }
  }

  // Write the window's rows 16 * strip onwards: to the output, or as partial results if the window was cut.
  DEVICE void finish(const Operands& operands, const Plan& plan, int strip) {
    const Place place = load(&plan.jobs[block_afresh()].place);
    const int t = threadIdx.x % 4;
#pragma unroll
    for (int h = 0; h < 2; h++) {
      const int lane = strip * 16 + h * 8 + threadIdx.x % 32 / 4,
                row = load(plan.rows + i64(place.window) * HEIGHT + lane);
      const float sum = sum_across<4>(total[h]);
      if (row < 0) continue;
      // This lane's n-th column, and its weighted sum.
      auto column = [&](int n) { return n / RUN * 4 * RUN + t * RUN + n % RUN; };
      auto exists = [&](int n) { return (n / RUN + 1) * 4 * RUN <= VALUE_DIM || column(n) < VALUE_DIM; };
      auto value = [&](int n) { return out[4 * (n / RUN * (RUN / 2) + n % (RUN / 2)) + 2 * h + n % RUN / (RUN / 2)]; };
      if (place.slot < 0) {
        char* to = operands.out.row(place.batch, place.head, row);
#pragma unroll
        for (int n = 0; n < COLUMNS / 4; n += OUT_WIDE) {
          float sums[OUT_WIDE];
#pragma unroll
          for (int i = 0; i < OUT_WIDE; i++) sums[i] = value(n + i);
          if (exists(n)) store_output<OUT_WIDE>(operands, to + column(n) * ITEM, sums, sum);
        }
      } else {
        float* to = operands.partial(place.slot + lane);
#pragma unroll
        for (int n = 0; n < COLUMNS / 4; n++)
          if (exists(n)) store(to + column(n), value(n));
        if (t == 0) store(to + VALUE_DIM, top[h]), store(to + VALUE_DIM + 1, sum);
      }
    }
  }
};

#endif
