// How a block of either tensor-core kernel walks its window: the job, its tiles of 64 keys, and the copies into
// shared memory. Needs HEIGHT (rows in a window), THREADS and STEP (keys in shared memory at a time).
#include "operands.cuh"

constexpr int TILE_KEYS = 64, STEPS_IN_TILE = TILE_KEYS / STEP;

// A block's work: tiles `first` to `end` of one window of one head. tile_plan.py builds these.
struct Walk {
  int first, end;
  int masked_end;     // the tiles before this one are partly full, and the rest keep every row
  int bitmap_offset;  // from such a tile to its bitmap
};
struct Place {
  int window, batch, head;
  int slot;  // the first of HEIGHT partial results, or -1 if the job is the whole window
};
struct Job {
  Walk walk;
  Place place;
};

struct Plan {
  const Job* jobs;
  const int* rows;     // HEIGHT for each window; -1 marks an unused lane
  const int* starts;   // a tile's keys are keys[start : start + 64]; there are spare entries for reading ahead
  const int* keys;
  const u32* bitmaps;  // for each masked tile, for each 16 rows, a word for each lane
};

// The row in one lane of a window, or -1.
DEVICE int row_of(const Plan& plan, const Place& place, int lane) {
  return load(plan.rows + i64(place.window) * HEIGHT + lane);
}

DEVICE i64 slot_of(const Place& place, int lane) { return place.slot < 0 ? -1 : place.slot + lane; }

// A matrix in shared memory is a series of panels, each 128 bytes of every row. Chunk c (16 bytes) of row r lies at
// chunk c ^ (r % 8), which is wgmma's 128-byte swizzle and leaves ldmatrix no bank conflict.
__device__ constexpr int matrix_bytes(int rows, int row_bytes) { return rows * round_up(row_bytes, 128); }

DEVICE u32 swizzled(u32 row, u32 chunk) { return row * 128 + (chunk ^ row % 8) * 16; }

// Eight threads copy a row, so the block takes this many rows in one pass.
constexpr int PASS_ROWS = THREADS / 8;

// One head of a tensor whose rows are whole aligned chunks. FILLED bytes of each row are copied, zeros after the
// first CHANNELS elements.
template <int CHANNELS, int FILLED>
struct Source {
  static constexpr int REAL_CHUNKS = ceil_div(CHANNELS * ITEM, 16), CHUNKS = FILLED / 16;
  const char* mine;  // this thread's chunk of row 0
  int stride;        // a tensor whose stride needs more bits is copied first

  DEVICE explicit Source(const Head& head) : mine(head.first + threadIdx.x % 8 * 16), stride(head.stride) {}

  // Start to copy into the matrix at `to`. Its row `p * PASS_ROWS + threadIdx.x / 8` is the tensor's row index[p].
  template <int PASSES>
  DEVICE void gather(u32 to, const int (&index)[PASSES]) const {
    const int chunk = threadIdx.x % 8;
    to += swizzled(threadIdx.x / 8, chunk);
#pragma unroll
    for (int p = 0; p < PASSES; p++) {
      const char* from = step_address(mine, index[p], stride);
#pragma unroll
      for (int panel = 0; panel < ceil_div(CHUNKS, 8); panel++) {
        const u32 place = to + (panel * PASSES + p) * PASS_ROWS * 128;
        const bool real = panel * 8 + chunk < REAL_CHUNKS;
        if (panel * 8 + 8 <= REAL_CHUNKS) copy_async(place, from + panel * 128);
        else if (panel * 8 + chunk < CHUNKS)
          copy_async_or_zero(place, real ? from + panel * 128 : from - chunk * 16, real);
      }
    }
  }
};

// Tensor cores sum over 32 bytes of a row at a time.
constexpr int K_BYTES = round_up(HEAD_DIM * ITEM, 32), K_STEPS = K_BYTES / 32;
using KeySource = Source<HEAD_DIM, K_BYTES>;

// Start to copy the window's own rows of a tensor.
template <class AnySource>
DEVICE void gather_window(u32 to, const AnySource& source, const Plan& plan, const Place& place) {
  int rows[HEIGHT / PASS_ROWS];
#pragma unroll
  for (int p = 0; p < HEIGHT / PASS_ROWS; p++) rows[p] = max(row_of(plan, place, p * PASS_ROWS + threadIdx.x / 8), 0);
  source.gather(to, rows);
}

// The keys that this thread copies at one step. Where the next step's keys are listed is read a step early, so that
// neither load is waited for.
struct KeyReader {
  int keys[STEP / PASS_ROWS];
  int listed_at;  // the place in `Plan::keys` of the step that was read last
  int start;      // of the next step's tile

  DEVICE KeyReader(const Plan& plan, int step) : start(load(plan.starts + step / STEPS_IN_TILE)) { read(plan, step); }

  // Steps must come in order.
  DEVICE void read(const Plan& plan, u32 step) {
    listed_at = start + step % STEPS_IN_TILE * STEP;
    const int* listed = plan.keys + (listed_at + threadIdx.x / 8);
#pragma unroll
    for (int p = 0; p < STEP / PASS_ROWS; p++) keys[p] = load_ahead(listed + p * PASS_ROWS);
    start = load_ahead(plan.starts + (step + 1) / STEPS_IN_TILE);
  }
};

DEVICE const u32* bitmap_of(const Plan& plan, const Walk& walk, int tile) {
  return plan.bitmaps + i64(tile + walk.bitmap_offset) * (HEIGHT * 2);
}

// This thread's bits for one step of the window's rows 16 * strip onwards; see `is_kept`.
DEVICE u32 read_bitmap(const Plan& plan, const Walk& walk, u32 step, int strip) {
  const int tile = step / STEPS_IN_TILE;
  if (tile >= walk.masked_end) return ~0u;
  const u32 word = load_ahead(bitmap_of(plan, walk, tile) + (strip * 32 + threadIdx.x % 32));
  return word >> step % STEPS_IN_TILE * (STEP / 4);
}

// A warp's scores for 16 rows at one step. Lane 4g + t holds rows g + 8h for h = 0, 1. Its score 4j + 2h + i is for
// key 8j + 2t + i, and bit 16h + 2j + i of its bitmap keeps that score.
using Scores = float[STEP / 2];
constexpr u32 STEP_BITS = ((1u << STEP / 4) - 1) * 0x10001;

DEVICE bool is_kept(u32 keep, int score) { return keep >> (score / 2 % 2 * 16 + score / 4 * 2 + score % 2) & 1; }
DEVICE int lane_in_window(int strip, int h) { return strip * 16 + h * 8 + threadIdx.x % 32 / 4; }

// Call `visit(score, h, key)` for each of this lane's scores, at a step whose keys are listed from `listed` on.
template <class Visit>
DEVICE void for_each_score(const int* listed, Visit visit) {
  listed += threadIdx.x % 4 * 2;
#pragma unroll
  for (int c = 0; c < STEP / 4; c++) {
    const int key = load(listed + c / 2 * 8 + c % 2);
#pragma unroll
    for (int h = 0; h < 2; h++) visit(c / 2 * 4 + 2 * h + c % 2, h, key);
  }
}

// Scores as 16-bit operands, one for each 16 keys.
template <Kind NARROW>
DEVICE void narrow(const Scores& s, Words<16>* operands) {
#pragma unroll
  for (int w = 0; w < STEP / 4; w++) operands[w / 4].at[w % 4] = narrow_pair<NARROW>(s[2 * w], s[2 * w + 1]);
}
