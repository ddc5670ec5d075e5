// The window plan on mma.sync, for Ampere and later. Each of four warps takes STRIPS x 16 rows. Shared memory holds Q
// and one step of K and V: V arrives while the scores are computed, and the next K while V is weighed.
#include "strip.cuh"

static_assert(THREADS == 128);

constexpr int STRIPS = HEIGHT / 64;
constexpr int V_BYTES = round_up(VALUE_DIM * ITEM, KIND == Kind::fp32 ? 128 : KIND == Kind::int8 ? 16 : 32);
constexpr int Q_SIZE = matrix_bytes(HEIGHT, K_BYTES), K_SIZE = matrix_bytes(STEP, K_BYTES);
using Rows = Strip<V_BYTES / ITEM>;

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

// s += Q K^T.
DEVICE void score(Scores (&s)[STRIPS], u32 queries, u32 keys) {
  const u32 thread = thread_afresh(), lane = thread % 32;
  const u32 q = queries + swizzled(thread / 32 * STRIPS * 16 + lane % 16, lane / 16);
  const u32 k = keys + swizzled(lane / 16 * 8 + lane % 8, lane / 8 % 2);
  Scores correction[STRIPS] = {};
  int whole[STRIPS][STEP / 2] = {};

  constexpr int UNROLLED = KIND == Kind::fp32 ? 4 : K_STEPS;  // more splits than that at once run out of registers
#pragma unroll UNROLLED
  for (int c = 0; c < K_STEPS; c++) {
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
          if constexpr (KIND == Kind::int8) mma_bytes<true>(whole[r] + e, a[r], b.at[w], b.at[w + 1]);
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

DEVICE void add_values_narrow(Rows (&rows)[STRIPS], Scores (&s)[STRIPS], float scale, u32 values) {
  Words<16> p[STRIPS][STEP / 16];
  float shrink[STRIPS][2];
#pragma unroll
  for (int r = 0; r < STRIPS; r++) rows[r].weigh(s[r], scale, shrink[r]), Rows::narrow(s[r], p[r]);
#pragma unroll
  for (int r = 0; r < STRIPS; r++) rows[r].rescale_if_needed(shrink[r]);
  const u32 lane = thread_afresh() % 32, v = values + swizzled(lane % 16, lane / 16);
#pragma unroll
  for (int c = 0; c < STEP / 16; c++)
#pragma unroll
    for (int j = 0; j < V_BYTES / 32; j++) {
      const Words<16> b = load_matrices_transposed(moved<STEP>(v, 16 * c, 2 * j));
#pragma unroll
      for (int r = 0; r < STRIPS; r++) {
        mma<KIND>(rows[r].out + 8 * j, p[r][c], b.at[0], b.at[1]);
        mma<KIND>(rows[r].out + 8 * j + 4, p[r][c], b.at[2], b.at[3]);
      }
    }
}

// ldmatrix transposes pairs of bytes. Parting its words into even and odd columns then gives each lane the very keys
// whose scores it holds, so V needs no repacking and P no shuffle.
DEVICE void add_values_bytes(Rows (&rows)[STRIPS], Scores (&s)[STRIPS], float scale, u32 values) {
  Words<16> p[STRIPS][ceil_div(STEP, 32)];
  float weight[STRIPS][2], shrink[STRIPS][2];
#pragma unroll
  for (int r = 0; r < STRIPS; r++) rows[r].weigh_bytes(s[r], scale, p[r], shrink[r], weight[r]);
#pragma unroll
  for (int r = 0; r < STRIPS; r++) rows[r].rescale_if_needed(shrink[r]);
  const u32 v = values + swizzled(thread_afresh() % 32, 0);
#pragma unroll
  for (int j = 0; j < V_BYTES / 16; j++) {
    int sums[STRIPS][8] = {};
#pragma unroll
    for (int c = 0; c < STEP / 32; c++) {
      const Words<16> b = load_matrices_transposed(moved<STEP>(v, 32 * c, j));
#pragma unroll
      for (int odd = 0; odd < 2; odd++) {
        const u32 pick = odd ? 0x7531 : 0x6420;
        const u32 b0 = __byte_perm(b.at[0], b.at[1], pick), b1 = __byte_perm(b.at[2], b.at[3], pick);
#pragma unroll
        for (int r = 0; r < STRIPS; r++) mma_bytes<false>(sums[r] + 4 * odd, p[r][c], b0, b1);
      }
    }
#pragma unroll
    for (int r = 0; r < STRIPS; r++)
#pragma unroll
      for (int e = 0; e < 8; e++) rows[r].out[8 * j + e] += weight[r][e / 2 % 2] * sums[r][e];
    keep_loads_in_place();
  }
}

// A lane loads four neighbouring columns of the two keys whose scores it holds. Each step is summed from zero and
// joins `out` on CUDA cores, or the tensor cores' truncation would build up along a row.
DEVICE void add_values_split(Rows& rows, Scores& s, u32 keep, float scale, u32 values) {
  float shrink[2];
  rows.weigh(s, scale, shrink);
  rows.rescale_if_needed(shrink);
  const u32 lane = thread_afresh() % 32, key = lane % 4 * 2, chunk = lane / 4;
  const u32 even = values + swizzled(key, chunk), odd = values + swizzled(key + 1, chunk);
#pragma unroll
  for (int panel = 0; panel < V_BYTES / 128; panel++) {
    // Rows with no key here are done. Asking again also makes ptxas finish these sums before it starts the next ones.
    if (panel % 2 == 0 && !__any_sync(WHOLE_WARP, keep)) return;
    float sums[16] = {};
#pragma unroll
    for (int j = 0; j < STEP / 8; j++) {
      const float weights[] = {s[4 * j], s[4 * j + 2], s[4 * j + 1], s[4 * j + 3]};
      const Split p(bits_as<Words<16>>(weights));
      const Split top(load_shared_chunk(moved<STEP>(even, 8 * j, 8 * panel)));
      const Split bottom(load_shared_chunk(moved<STEP>(odd, 8 * j, 8 * panel)));
#pragma unroll
      for (int i = 0; i < 4; i++) mma_split(sums + 4 * i, sums + 4 * i, p, top, i, bottom, i);
    }
#pragma unroll
    for (int e = 0; e < 16; e++) rows.out[16 * panel + e] += sums[e];
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) tile(const Operands operands, const Plan plan) {
  const Walk walk = load(&plan.jobs[blockIdx.x].walk);
  const Place place = load(&plan.jobs[blockIdx.x].place);
  const u32 queries = shared_base(), keys = queries + Q_SIZE, values = keys + K_SIZE;
  const int first = walk.first * STEPS_IN_TILE, end = walk.end * STEPS_IN_TILE, strip = threadIdx.x / 32 * STRIPS;
  const KeySource k(operands.k, place.batch, place.head / operands.group);
  const Source<VALUE_DIM, V_BYTES> v(operands.v, place.batch, place.head / operands.group);
  KeyReader reader(plan, first);
  gather_queries(queries, operands, plan, place);
  if (first < end) k.gather(keys, reader.keys);

  Rows rows[STRIPS];
  for (int step = first; step < end; step++) {
    wait_for_copies();
    __syncthreads();
    v.gather(values, reader.keys);
    reader.read(plan, step + 1);
    u32 keep[STRIPS];
#pragma unroll
    for (int r = 0; r < STRIPS; r++) keep[r] = read_bitmap(plan, walk, step, strip + r);
    keep_loads_in_place();
    Scores s[STRIPS] = {};
    score(s, queries, keys);
#pragma unroll
    for (int r = 0; r < STRIPS; r++) Rows::mask(s[r], keep[r]);

    wait_for_copies();
    __syncthreads();
    if (step + 1 < end) k.gather(keys, reader.keys);
    if constexpr (KIND == Kind::int8) {
      add_values_bytes(rows, s, operands.scale, values);
    } else if constexpr (KIND == Kind::fp32) {
#pragma unroll
      for (int r = 0; r < STRIPS; r++) add_values_split(rows[r], s[r], keep[r], operands.scale, values);
    } else {
      add_values_narrow(rows, s, operands.scale, values);
    }
  }
  wait_for_copies();  // a window with no keys has not waited for Q
#pragma unroll
  for (int r = 0; r < STRIPS; r++) rows[r].finish(operands, plan, strip + r);
}
