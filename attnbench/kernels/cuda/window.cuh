// How a block of either tensor-core kernel walks its window: the job, its tiles of 64 keys, and the copies into
// shared memory. Needs HEIGHT (rows in a window), THREADS and STEP (keys in shared memory at a time).
#ifndef ATTNBENCH_WINDOW_CUH
#define ATTNBENCH_WINDOW_CUH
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

  DEVICE Source(const Tensor& tensor, int batch, int head)
      : mine(tensor.row(batch, head, 0) + threadIdx.x % 8 * 16), stride(tensor.row_stride) {}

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

DEVICE void gather_queries(u32 to, const Operands& operands, const Plan& plan, const Place& place) {
  int rows[HEIGHT / PASS_ROWS];
#pragma unroll
  for (int p = 0; p < HEIGHT / PASS_ROWS; p++)
    rows[p] = max(load(plan.rows + i64(place.window) * HEIGHT + p * PASS_ROWS + threadIdx.x / 8), 0);
  KeySource(operands.q, place.batch, place.head).gather(to, rows);
}

// The keys that this thread copies at one step. Where the next step's keys are listed is read a step early, so that
// neither load is waited for.
struct KeyReader {
  int keys[STEP / PASS_ROWS], start;

  DEVICE KeyReader(const Plan& plan, int step) : start(load(plan.starts + step / STEPS_IN_TILE)) { read(plan, step); }

  // Steps must come in order.
  DEVICE void read(const Plan& plan, u32 step) {
    const int* listed = plan.keys + (start + step % STEPS_IN_TILE * STEP + threadIdx.x / 8);
#pragma unroll
    for (int p = 0; p < STEP / PASS_ROWS; p++) keys[p] = load_ahead(listed + p * PASS_ROWS);
    start = load_ahead(plan.starts + (step + 1) / STEPS_IN_TILE);
  }
};

// This thread's bits for one step of the window's rows 16 * strip onwards; see `Strip::mask`.
DEVICE u32 read_bitmap(const Plan& plan, const Walk& walk, u32 step, int strip) {
  const int tile = step / STEPS_IN_TILE;
  if (tile >= walk.masked_end) return ~0u;
  const u32 word =
      load_ahead(plan.bitmaps + i64(tile + walk.bitmap_offset) * (HEIGHT * 2) + (strip * 32 + threadIdx.x % 32));
  return word >> step % STEPS_IN_TILE * (STEP / 4);
}

#endif
