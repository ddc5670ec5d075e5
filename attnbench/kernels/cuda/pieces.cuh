// How the kernels on CUDA cores walk a row. LANES threads share one piece of it, and take UNROLL of its keys at a time.
// A row of a tensor is read in chunks of WIDE elements, of which a lane holds K_HELD of K's and V_HELD of V's.
#include "terms.cuh"

constexpr int THREADS = LANES > 32 ? LANES : 128, BYTES = WIDE * ITEM;
constexpr int K_CHUNKS = HEAD_DIM / WIDE, V_CHUNKS = VALUE_DIM / WIDE;
// Heads too wide for a whole block's registers are read in several parts.
constexpr int K_PARTS = ceil_div(K_CHUNKS, LANES * K_HELD), V_PARTS = ceil_div(V_CHUNKS, LANES * V_HELD);

using Chunk = Words<BYTES>;
using Dot = Choose<KIND == Kind::int8, int, Sum>::type;

struct Piece {
  int row;         // -1 if there is nothing to do
  int first, end;  // in the key table
  int slot;        // among this head's partial results, or -1 if the piece is the whole row
};

// row_launch.py packs this.
struct Plan {
  const Piece* pieces;
  const int* keys;            // with an edge bias, each is followed by its entry's index
  i64 batch_step, head_step;  // in `pieces`; 0 where items or heads share theirs
  u32 count, blocks, slots;   // for each head
  u32 first_batch, first_head, heads;  // those that this launch takes
};

// A thread's piece. Each of SLICES parts of the result's columns has blocks of its own.
template <int SLICES>
struct Work {
  u32 batch, head, slice, lane;
  Piece piece;

  DEVICE explicit Work(const Plan& plan) {
    const u32 id = blockIdx.x % plan.blocks * (THREADS / LANES) + threadIdx.x / LANES;
    const u32 unit = blockIdx.x / plan.blocks / SLICES;
    batch = plan.first_batch + unit / plan.heads, head = plan.first_head + unit % plan.heads;
    slice = blockIdx.x / plan.blocks % SLICES, lane = threadIdx.x % LANES;
    piece = id < plan.count ? load(plan.pieces + batch * plan.batch_step + head * plan.head_step + id)
                            : Piece{-1, 0, 0, -1};
  }

  DEVICE i64 slot(const Operands& operands, const Plan& plan) const {
    return piece.slot < 0 ? -1 : (i64(batch) * operands.heads + head) * plan.slots + piece.slot;
  }
};

// The keys of one turn.
struct Turn {
  int keys[UNROLL] = {}, entries[UNROLL] = {};
  int left;  // in the piece, from this turn's first key on

  DEVICE Turn(const Plan& plan, int first, int end) : left(end - first) {
    constexpr int WIDTH = EDGE_BIAS ? 2 : 1;
    const int* listed = plan.keys + i64(first) * WIDTH;
#pragma unroll
    for (int u = 0; u < UNROLL; u++) {
      if (has(u)) keys[u] = load(listed + u * WIDTH);
      if (has(u) && EDGE_BIAS) entries[u] = load(listed + u * WIDTH + 1);
    }
  }

  DEVICE bool has(int u) const { return u < left; }
};

// Call `take(turn, half)` until all the pieces in the warp have ended; `half` alternates. Keys are read a turn ahead,
// so that the loads of their rows can all start at once.
template <class Take>
DEVICE void for_each_turn(const Plan& plan, int first, int end, Take take) {
  Turn next(plan, first, end);
  for (int half = 0; __any_sync(WHOLE_WARP, next.has(0)); half ^= 1) {
    const Turn turn = next;
    next = Turn(plan, first += UNROLL, end);
    take(turn, half);
  }
}

// A lane's chunks of one of the PARTS parts of a row of CHUNKS. Those past the row's end are zeros.
template <int CHUNKS, int HELD, int PARTS>
struct Held {
  static constexpr int COUNT = HELD * WIDE;
  Chunk chunks[HELD] = {};

  static DEVICE int chunk(int part, int c) { return (part * HELD + c) * LANES + threadIdx.x % LANES; }
  // Where the chunks divide evenly the test costs nothing.
  static DEVICE bool exists(int part, int c) { return CHUNKS == PARTS * HELD * LANES || chunk(part, c) < CHUNKS; }

  DEVICE void read(const char* row, int part) {
#pragma unroll
    for (int c = 0; c < HELD; c++)
      if (exists(part, c)) chunks[c] = load_global<BYTES>(row + i64(chunk(part, c)) * BYTES);
  }

  DEVICE Sum operator[](int i) const { return element(chunks[i / WIDE], i % WIDE); }

  DEVICE void add_to(Sum (&sums)[COUNT], Sum weight) const {
#pragma unroll
    for (int i = 0; i < COUNT; i++) sums[i] += weight * (*this)[i];
  }

  // Call `write(column, sums)` for each chunk's WIDE sums.
  template <class Write>
  static DEVICE void for_each_chunk(int part, const Sum (&sums)[COUNT], Write write) {
#pragma unroll
    for (int c = 0; c < HELD; c++)
      if (exists(part, c)) write(i64(chunk(part, c)) * WIDE, sums + c * WIDE);
  }
};

// A lane's part of the row that meets every key of the piece: bytes as they are, or floats already scaled.
template <class Part>
struct OwnRow {
  Part part;
  Sum scaled[Part::COUNT];

  DEVICE OwnRow(const char* row, int index, Sum scale) {
    part.read(row, index);
    if constexpr (KIND != Kind::int8) {
#pragma unroll
      for (int i = 0; i < Part::COUNT; i++) scaled[i] = part[i] * scale;
    }
  }

  DEVICE Dot dot(const Part& other) const {
    Dot sum = 0;
    if constexpr (KIND == Kind::int8) {
      constexpr int WORDS = ceil_div(BYTES, 4);
#pragma unroll
      for (int i = 0; i < Part::COUNT / WIDE * WORDS; i++)
        sum = dot_bytes(part.chunks[i / WORDS].at[i % WORDS], other.chunks[i / WORDS].at[i % WORDS], sum);
    } else {
#pragma unroll
      for (int i = 0; i < Part::COUNT; i++) sum += scaled[i] * other[i];
    }
    return sum;
  }
};

// Add up each dot product over the piece's lanes. Warps meet in shared memory, whose two halves take turns so that
// one barrier is enough.
template <int COUNT>
DEVICE void sum_dots(Dot (&dots)[COUNT], int half) {
#pragma unroll
  for (Dot& dot : dots) dot = sum_across<(LANES < 32 ? LANES : 32)>(dot);
  if constexpr (LANES > 32) {
    constexpr int WARPS = ceil_div(LANES, 32), DOT_WORDS = sizeof(Dot) / 4;
    using DotWords = Words<sizeof(Dot)>;
    auto place = [&](int u, int warp, int w) {
      return shared_base() + (((half * COUNT + u) * WARPS + warp) * DOT_WORDS + w) * 4;
    };
    if (threadIdx.x % 32 == 0) {
#pragma unroll
      for (int i = 0; i < COUNT * DOT_WORDS; i++) {
        const int u = i / DOT_WORDS, w = i % DOT_WORDS;
        store_shared_word(place(u, threadIdx.x / 32, w), bits_as<DotWords>(dots[u]).at[w]);
      }
    }
    __syncthreads();
#pragma unroll
    for (int u = 0; u < COUNT; u++) {
      DotWords part;
#pragma unroll
      for (int w = 0; w < DOT_WORDS; w++) part.at[w] = load_shared_word(place(u, threadIdx.x % WARPS, w));
      dots[u] = sum_across<WARPS>(bits_as<Dot>(part));
    }
  }
}
