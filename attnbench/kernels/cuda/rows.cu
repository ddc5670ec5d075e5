// Attention on CUDA cores. LANES threads share one piece of a row, and take UNROLL of its keys at a time.
// A row of a tensor is read in chunks of WIDE elements, of which a lane holds K_HELD of K's and V_HELD of V's.
#include "operands.cuh"

constexpr int THREADS = LANES > 32 ? LANES : 128, BYTES = WIDE * ITEM, WORDS = ceil_div(BYTES, 4);
constexpr int K_CHUNKS = HEAD_DIM / WIDE, V_CHUNKS = VALUE_DIM / WIDE;
// Heads too wide for a whole block's registers: K is read in several passes, and each slice of V has its own blocks.
constexpr int PASSES = ceil_div(K_CHUNKS, LANES * K_HELD), SLICES = ceil_div(V_CHUNKS, LANES * V_HELD);
constexpr bool INT8 = KIND == Kind::int8;

using Chunk = Words<BYTES>;
using Dot = Choose<INT8, int, Sum>::type;

struct Piece {
  int row;         // -1 if there is nothing to do
  int first, end;  // in the key table
  int slot;        // among this head's partial results, or -1 if the piece is the whole row
};

// Chunk `held` of a lane that starts at chunk `first`. Where the chunks divide evenly the test costs nothing.
template <int CHUNKS, int HELD>
DEVICE bool exists(int first, int held) {
  return CHUNKS % (LANES * HELD) == 0 || first + held * LANES < CHUNKS;
}

template <int CHUNKS, int HELD>
DEVICE void load_chunks(Chunk (&chunks)[HELD], const char* row, int first) {
#pragma unroll
  for (int c = 0; c < HELD; c++)
    if (exists<CHUNKS, HELD>(first, c)) chunks[c] = load_global<BYTES>(row + i64(first + c * LANES) * BYTES);
}

// A lane's part of the query: bytes as they are, or floats already scaled.
struct Query {
  Chunk chunks[K_HELD] = {};
  Sum scaled[K_HELD][WIDE];

  DEVICE Query(const char* row, int first, Sum scale) {
    load_chunks<K_CHUNKS>(chunks, row, first);
    if constexpr (!INT8) {
#pragma unroll
      for (int i = 0; i < K_HELD * WIDE; i++) scaled[i / WIDE][i % WIDE] = element(chunks[i / WIDE], i % WIDE) * scale;
    }
  }

  DEVICE Dot dot(const Chunk (&key)[K_HELD]) const {
    Dot sum = 0;
    if constexpr (INT8) {
#pragma unroll
      for (int i = 0; i < K_HELD * WORDS; i++)
        sum = dot_bytes<true>(chunks[i / WORDS].at[i % WORDS], key[i / WORDS].at[i % WORDS], sum);
    } else {
#pragma unroll
      for (int i = 0; i < K_HELD * WIDE; i++) sum += scaled[i / WIDE][i % WIDE] * element(key[i / WIDE], i % WIDE);
    }
    return sum;
  }
};

// Add up each dot product over the piece's lanes. Warps meet in shared memory, whose two halves take turns so that
// one barrier is enough.
DEVICE void sum_dots(Dot (&dots)[UNROLL], int turn) {
#pragma unroll
  for (Dot& dot : dots) dot = sum_across<(LANES < 32 ? LANES : 32)>(dot);
  if constexpr (LANES > 32) {
    constexpr int WARPS = ceil_div(LANES, 32), DOT_WORDS = sizeof(Dot) / 4;
    using DotWords = Words<sizeof(Dot)>;
    auto place = [&](int u, int warp, int w) {
      return shared_base() + (((turn * UNROLL + u) * WARPS + warp) * DOT_WORDS + w) * 4;
    };
    if (threadIdx.x % 32 == 0) {
#pragma unroll
      for (int i = 0; i < UNROLL * DOT_WORDS; i++) {
        const int u = i / DOT_WORDS, w = i % DOT_WORDS;
        store_shared_word(place(u, threadIdx.x / 32, w), bits_as<DotWords>(dots[u]).at[w]);
      }
    }
    __syncthreads();
#pragma unroll
    for (int u = 0; u < UNROLL; u++) {
      DotWords part;
#pragma unroll
      for (int w = 0; w < DOT_WORDS; w++) part.at[w] = load_shared_word(place(u, threadIdx.x % WARPS, w));
      dots[u] = sum_across<WARPS>(bits_as<Dot>(part));
    }
  }
}

// The online softmax of one piece, and a lane's columns of its weighted sum.
struct Accumulator {
  Sum out[V_HELD][WIDE] = {}, top = LOWEST, total = 0;

  DEVICE void add(const Sum (&scores)[UNROLL], const Chunk (&values)[UNROLL][V_HELD]) {
    Sum high = LOWEST;
#pragma unroll
    for (Sum score : scores) high = larger(high, score);
    const Sum next = larger(top, high), shrink = power_of_two(top - next);
    top = next;
    total *= shrink;
#pragma unroll
    for (int i = 0; i < V_HELD * WIDE; i++) out[i / WIDE][i % WIDE] *= shrink;
    if constexpr (INT8) add_bytes(scores, values, high);
    else add_floats(scores, values);
  }

  DEVICE void add_floats(const Sum* scores, const Chunk (*values)[V_HELD]) {
#pragma unroll
    for (int u = 0; u < UNROLL; u++) {
      const Sum p = power_of_two(scores[u] - top);
      total += p;
#pragma unroll
      for (int i = 0; i < V_HELD * WIDE; i++) out[i / WIDE][i % WIDE] += p * element(values[u][i / WIDE], i % WIDE);
    }
  }

  // The four keys are the tile: their probabilities are bytes against their own maximum, and join the rest in fp32.
  DEVICE void add_bytes(const Sum* scores, const Chunk (*values)[V_HELD], float high) {
    auto probability = [&](int u) { return power_of_two(float(scores[u] - high) + LOG2_255); };
    const u32 p = round_to_bytes(probability(0), probability(1), probability(2), probability(3));
    const float weight = power_of_two(high - top);
    total += weight * sum_of_bytes(p);
#pragma unroll
    for (int i = 0; i < V_HELD * WIDE; i++) {
      const int c = i / WIDE, w = i % WIDE / 4, byte = i % WIDE % 4;
      const u32 interleave = byte < 2 ? 0x5140 : 0x7362;
      const u32 column = __byte_perm(__byte_perm(values[0][c].at[w], values[1][c].at[w], interleave),
                                     __byte_perm(values[2][c].at[w], values[3][c].at[w], interleave),
                                     byte % 2 ? 0x7632 : 0x5410);
      out[c][i % WIDE] += weight * (__int_as_float(dot_bytes<false>(p, column, ROUNDER_BITS)) - ROUNDER);
    }
  }
};

// Each head has `count` pieces and `slots` partial results. The steps are 0 where items or heads share their pieces.
extern "C" __global__ void __launch_bounds__(THREADS)
rows(const Operands operands, const Piece* pieces, const int* keys, i64 batch_step, i64 head_step, u32 count,
     u32 blocks, u32 slots) {
  const u32 id = blockIdx.x % blocks * (THREADS / LANES) + threadIdx.x / LANES, lane = threadIdx.x % LANES;
  const u32 slice = blockIdx.x / blocks % SLICES, unit = blockIdx.x / blocks / SLICES;
  const u32 batch = unit / operands.heads, head = unit % operands.heads, kv_head = head / operands.group;
  const Piece piece = id < count ? load(pieces + batch * batch_step + head * head_step + id) : Piece{-1, 0, 0, -1};
  const int v_first = slice * LANES * V_HELD + lane;
  const char* q = operands.q.row(batch, head, piece.row < 0 ? 0 : piece.row);
  const char* k = operands.k.row(batch, kv_head, 0);
  const char* v = operands.v.row(batch, kv_head, 0);

  Query query(q, lane, operands.scale);
  Accumulator sums;
  for (int j = piece.first, turn = 0; __any_sync(WHOLE_WARP, j < piece.end); j += UNROLL, turn ^= 1) {
    Chunk values[UNROLL][V_HELD] = {};
    Dot dots[UNROLL] = {};
#pragma unroll 1
    for (int pass = 0; pass < PASSES; pass++) {
      const int k_first = pass * LANES * K_HELD + lane;
      if constexpr (PASSES > 1) query = Query(q, k_first, operands.scale);
      Chunk chunks[UNROLL][K_HELD] = {};
#pragma unroll
      for (int u = 0; u < UNROLL; u++)
        if (j + u < piece.end) {
          const u32 key = load(keys + j + u);
          load_chunks<K_CHUNKS>(chunks[u], k + key * operands.k.row_stride, k_first);
          if (pass == 0) load_chunks<V_CHUNKS>(values[u], v + key * operands.v.row_stride, v_first);
        }
#pragma unroll
      for (int u = 0; u < UNROLL; u++) dots[u] += query.dot(chunks[u]);
    }
    sum_dots(dots, turn);
    Sum scores[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; u++) {
      // Rounded here and not fused into the subtraction of the maximum, which could then leave a probability of 256.
      const Sum score = INT8 ? __fmul_rn(dots[u], operands.scale) : Sum(dots[u]);
      scores[u] = j + u < piece.end ? score : minus_infinity();
    }
    sums.add(scores, values);
  }

  if (piece.row < 0) return;
  Sum* partial = operands.partial(i64(unit) * slots + piece.slot);
#pragma unroll
  for (int c = 0; c < V_HELD; c++) {
    if (!exists<V_CHUNKS, V_HELD>(v_first, c)) continue;
    const i64 column = i64(v_first + c * LANES) * WIDE;
    if (piece.slot < 0) {
      store_output<WIDE>(operands, operands.out.row(batch, head, piece.row) + column * ITEM, sums.out[c], sums.total);
    } else {
#pragma unroll
      for (int i = 0; i < WIDE; i++) store(partial + column + i, sums.out[c][i]);
    }
  }
  if (piece.slot >= 0 && v_first == 0) {
    store(partial + VALUE_DIM, sums.top);
    store(partial + VALUE_DIM + 1, sums.total);
  }
}
