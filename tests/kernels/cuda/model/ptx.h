// Takes the place of ptx.cuh, whose guard it sets: the same wrappers, on the model.
#define ATTNBENCH_PTX_CUH
#include "cuda.h"
#include "types.cuh"

template <int BYTES>
Words<BYTES> load_global(const void* from) {
  Words<BYTES> x = {};
  model::read_global(&x, from, BYTES);
  return x;
}

inline u32 load_ahead(const void* from) { return load_global<4>(from).at[0]; }

template <int BYTES>
void store_global(void* to, const Words<BYTES>& x) {
  model::write_global(to, &x, BYTES);
}

template <class Value>
void add_to_global(Value* to, Value x) {
  model::claim_for_addition(to);
  x += __ldg(to);
  model::write_global(to, &x, sizeof x);
}

inline const char* step_address(const char* base, int index, int stride) { return base + i64(index) * stride; }
inline u32 thread_afresh() { return threadIdx.x; }
inline u32 block_afresh() { return blockIdx.x; }

using model::shared_base;
using model::wait_for_copies;

inline u32 load_shared_word(u32 from) {
  u32 x;
  model::read_shared(&x, from, 4);
  return x;
}

inline Words<16> load_shared_chunk(u32 from) {
  Words<16> x;
  model::read_shared(&x, from, 16);
  return x;
}

inline void store_shared_word(u32 to, u32 x) { model::write_shared(to, x); }
inline void copy_async(u32 to, const void* from) { model::copy_async(to, from, true); }
inline void copy_async_or_zero(u32 to, const void* from, bool real) { model::copy_async(to, from, real); }

inline Words<16> load_matrices(u32 row) {
  Words<16> x;
  model::ldmatrix(x.at, row, false);
  return x;
}

inline Words<16> load_matrices_transposed(u32 row) {
  Words<16> x;
  model::ldmatrix(x.at, row, true);
  return x;
}

inline float power_of_two(float x) { return x < -126 ? 0 : exp2f(x); }
inline float widen_fp16(unsigned short x) { return model::from_fp16(x); }

template <Kind KIND>
u32 narrow_pair(float low, float high) {
  const auto narrow = KIND == Kind::fp16 ? model::to_fp16 : model::to_bf16;
  return narrow(low) | u32(narrow(high)) << 16;
}

inline u32 subtract_fp16_pair(u32 a, u32 b) {
  return narrow_pair<Kind::fp16>(widen_fp16(a) - widen_fp16(b), widen_fp16(a >> 16) - widen_fp16(b >> 16));
}

inline int dot_bytes(u32 a, u32 b, int sum) {
  for (int shift = 0; shift < 32; shift += 8)
    sum += static_cast<signed char>(a >> shift) * static_cast<signed char>(b >> shift);
  return sum;
}

template <Kind KIND>
constexpr model::Type TYPE_OF = KIND == Kind::fp16   ? model::Type::f16
                                : KIND == Kind::bf16 ? model::Type::bf16
                                                     : model::Type::tf32;

template <Kind KIND>
void mma(float* c, const Words<16>& a, u32 b0, u32 b1) {
  model::mma(TYPE_OF<KIND>, TYPE_OF<KIND>, c, a.at, b0, b1);
}

inline void mma_bytes(int* c, const Words<16>& a, u32 b0, u32 b1) {
  model::mma(model::Type::s8, model::Type::s8, c, a.at, b0, b1);
}

template <Kind KIND>
void wgmma_shared(float* c, u64 a, u64 b, bool accumulate) {
  model::wgmma(TYPE_OF<KIND>, TYPE_OF<KIND>, 64, c, nullptr, a, b, false, accumulate);
}

template <Kind KIND>
void wgmma_registers(float* c, const Words<16>& a, u64 b) {
  model::wgmma(TYPE_OF<KIND>, TYPE_OF<KIND>, 64, c, a.at, 0, b, true, true);
}

inline void wgmma_begin() { model::wgmma_fence(); }
using model::wgmma_commit;
inline void wgmma_finish() { model::wgmma_wait(); }
inline void pin(float*) {}
inline void publish_to_wgmma() { model::fence_proxy(); }
