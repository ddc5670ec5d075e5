// The window plan on Hopper's wgmma, for fp16 and bf16. Each 128 threads take 64 rows, and the block copies the next
// tile of K and V while it works on this one.
#include "strip.cuh"

static_assert(STEP == TILE_KEYS && THREADS == 2 * HEIGHT);

constexpr int V_PANELS = ceil_div(VALUE_DIM, 64), PANEL = STEP * 128;
constexpr int K_TILE = matrix_bytes(STEP, K_BYTES), STAGE = K_TILE + V_PANELS * PANEL;

// A matrix with the 128-byte swizzle, whose groups of eight rows lie 1024 bytes apart. Its low bits count 16 bytes.
DEVICE u64 descriptor(u32 address) {
  return (address & 0x3FFFF) >> 4 | 1ull << 16 | u64(1024 >> 4) << 32 | 1ull << 62;
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) hopper(const Operands operands, const Plan plan) {
  const Walk walk = load(&plan.jobs[blockIdx.x].walk);
  const Place place = load(&plan.jobs[blockIdx.x].place);
  const u32 base = shared_base();
  const KeySource k(operands.keys_of(place.batch, place.head));
  const Source<VALUE_DIM, V_PANELS * 128> v(operands.values_of(place.batch, place.head));
  KeyReader reader(plan, walk.first);
  u32 next_keep = 0;
  int next_listed_at = 0;
  auto stage_of = [&](int tile) { return base + (tile & 1) * STAGE; };
  auto gather = [&](int tile) {
    k.gather(stage_of(tile), reader.keys);
    v.gather(stage_of(tile) + K_TILE, reader.keys);
    next_listed_at = reader.listed_at;
    reader.read(plan, tile + 1);
    next_keep = read_bitmap(plan, walk, tile, threadIdx.x / 32);
  };

  // Q stays in shared memory: held in registers across the loop, ptxas 13.0 overwrote it with P at d = 64.
  gather_window(base + 2 * STAGE, KeySource(operands.q.head(place.batch, place.head)), plan, place);
  // The shuffle shows the compiler that a warp agrees, so the descriptors stay out of the threads' own registers.
  const u64 query = descriptor(base + 2 * STAGE + __shfl_sync(WHOLE_WARP, threadIdx.x / 128, 0) * 64 * 128);
  if (walk.first < walk.end) gather(walk.first);

  Strip<V_PANELS * 64> strips[1], &strip = strips[0];
  auto pin_output = [&] {
#pragma unroll
    for (int panel = 0; panel < V_PANELS; panel++) pin(strip.out + 32 * panel);
  };
  for (int tile = walk.first; tile < walk.end; tile++) {
    const u32 keep = next_keep;
    const int* listed = plan.keys + next_listed_at;
    const u64 stage = descriptor(stage_of(tile));
    wait_for_copies();
    publish_to_wgmma();
    __syncthreads();

    Scores s;
    wgmma_begin();
#pragma unroll
    for (int c = 0; c < K_STEPS; c++)
      wgmma_shared<KIND>(s, query + (c / 4 * HEIGHT * 128 + c % 4 * 32) / 16,
                         stage + (c / 4 * PANEL + c % 4 * 32) / 16, c > 0);
    wgmma_commit();
    if (tile + 1 < walk.end) gather(tile + 1);
    wgmma_finish();
    pin(s);

    Words<16> p[STEP / 16];
    float shrink[2];
    apply_terms(s, operands, plan, place, threadIdx.x / 32, listed);
    mask(s, keep);
    strip.weigh(s, operands.scale, shrink);
    strip.rescale(shrink);
    narrow<KIND>(s, p);

    pin_output();
    wgmma_begin();
#pragma unroll
    for (int c = 0; c < STEP / 16; c++)
#pragma unroll
      for (int panel = 0; panel < V_PANELS; panel++)
        wgmma_registers<KIND>(strip.out + 32 * panel, p[c], stage + (K_TILE + panel * PANEL + c * 16 * 128) / 16);
    wgmma_commit();
    wgmma_finish();
    pin_output();
  }
  wait_for_copies();  // a window with no keys has not waited for Q
  finish(strips, operands, plan, threadIdx.x / 32);
}
