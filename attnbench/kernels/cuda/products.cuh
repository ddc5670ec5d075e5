// The two matrix products of attention on mma.sync, for the forward and the backward pass. Each of four warps takes
// STRIPS x 16 rows.
#include "window.cuh"

static_assert(THREADS == 128);

constexpr int STRIPS = HEIGHT / 64;

// From a lane's address in a matrix of ROWS rows, the address `down` rows and `along` chunks further on. `down` must
// be a multiple of 8, and `along` share no bit with the lane's own chunk.
template <int ROWS>
DEVICE u32 moved(u32 address, int down, int along) {
  return (address ^ along % 8 * 16) + (along / 8 * ROWS + down) * 128;
}

// No load moves across this. ptxas would read shared memory so far ahead that it ran out of registers, and read the
// plan so late that it had to wait.
DEVICE void keep_loads_in_place() { __syncwarp(); }

// An fp32 operand as a TF32 number and the remainder. Three products of such parts have fp32's accuracy.
struct Split {
  Words<16> big, small;

  DEVICE explicit Split(const Words<16>& x) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      big.at[i] = (x.at[i] + 0x1000) & 0xffffe000;
      small.at[i] = __float_as_uint(__uint_as_float(x.at[i]) - __uint_as_float(big.at[i]));
    }
  }
};

// c += A B, where B is word i of `top` and word j of `bottom`. Tensor cores truncate at every addition, so a long
// sum keeps the two small products apart, in `correction`.
DEVICE void mma_split(float* c, float* correction, const Split& a, const Split& top, int i, const Split& bottom,
                      int j) {
  mma<Kind::fp32>(correction, a.small, top.big.at[i], bottom.big.at[j]);
  mma<Kind::fp32>(c, a.big, top.big.at[i], bottom.big.at[j]);
  mma<Kind::fp32>(correction, a.big, top.small.at[i], bottom.small.at[j]);
}

// s += Q K^T, over STEPS x 32 bytes of each row. Q is a window and K a step, both in shared memory.
template <int STEPS>
DEVICE void score(Scores (&s)[STRIPS], u32 queries, u32 keys) {
  const u32 thread = thread_afresh(), lane = thread % 32;
  const u32 q = queries + swizzled(thread / 32 * STRIPS * 16 + lane % 16, lane / 16);
  const u32 k = keys + swizzled(lane / 16 * 8 + lane % 8, lane / 8 % 2);
  Scores correction[STRIPS] = {};
  int whole[STRIPS][STEP / 2] = {};

  constexpr int UNROLLED = KIND == Kind::fp32 ? 4 : STEPS;  // more splits than that at once run out of registers
#pragma unroll UNROLLED
  for (int c = 0; c < STEPS; c++) {
    Words<16> a[STRIPS];
#pragma unroll
    for (int r = 0; r < STRIPS; r++) a[r] = load_matrices(moved<HEIGHT>(q, 16 * r, 2 * c));
#pragma unroll
    for (int j = 0; j < STEP / 16; j++) {
      const Words<16> b = load_matrices(moved<STEP>(k, 16 * j, 2 * c));
#pragma unroll
      for (int r = 0; r < STRIPS; r++)
#pragma unroll
        for (int w = 0; w < 4; w += 2) {
          const int e = 8 * j + 2 * w;
          if constexpr (KIND == Kind::int8) mma_bytes(whole[r] + e, a[r], b.at[w], b.at[w + 1]);
          else if constexpr (KIND == Kind::fp32)
            mma_split(s[r] + e, correction[r] + e, Split(a[r]), Split(b), w, Split(b), w + 1);
          else mma<KIND>(s[r] + e, a[r], b.at[w], b.at[w + 1]);
        }
    }
  }

#pragma unroll
  for (int r = 0; r < STRIPS; r++)
#pragma unroll
    for (int e = 0; e < STEP / 2; e++) {
      if constexpr (KIND == Kind::int8) s[r][e] = whole[r][e];
      if constexpr (KIND == Kind::fp32) s[r][e] += correction[r][e];
    }
}

// Bytes 0 and 2 of a word as two fp16 numbers. In the low bits of 1024, an unsigned byte counts ones.
DEVICE u32 widen_even_bytes(u32 x) { return subtract_fp16_pair((x & 0x00ff00ff) ^ 0x64806480, 0x64806480); }

// out_of(strip) += P V, for a 16-bit P and a step of V with rows of BYTES in shared memory.
template <int BYTES, class OutOf>
DEVICE void accumulate_values(OutOf out_of, const Words<16> (&p)[STRIPS][STEP / 16], u32 values) {
  const u32 lane = thread_afresh() % 32, v = values + swizzled(lane % 16, lane / 16);
#pragma unroll
  for (int c = 0; c < STEP / 16; c++)
#pragma unroll
    for (int j = 0; j < BYTES / 32; j++) {
      const Words<16> b = load_matrices_transposed(moved<STEP>(v, 16 * c, 2 * j));
#pragma unroll
      for (int r = 0; r < STRIPS; r++)
#pragma unroll
        for (int w = 0; w < 4; w += 2) {
          if constexpr (KIND == Kind::int8) {
            // ldmatrix transposes pairs of bytes, so a word holds an even and an odd column of two keys.
#pragma unroll
            for (int odd = 0; odd < 2; odd++)
              mma<Kind::fp16>(out_of(r) + 16 * j + 4 * (w + odd), p[r][c], widen_even_bytes(b.at[w] >> 8 * odd),
                              widen_even_bytes(b.at[w + 1] >> 8 * odd));
          } else {
            mma<KIND>(out_of(r) + 8 * j + 2 * w, p[r][c], b.at[w], b.at[w + 1]);
          }
        }
    }
}
