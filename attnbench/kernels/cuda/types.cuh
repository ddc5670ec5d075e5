// The basic types. NVRTC has no standard library, so nothing here or in the kernels includes one.
#ifndef ATTNBENCH_TYPES_CUH
#define ATTNBENCH_TYPES_CUH

#define DEVICE __device__ __forceinline__

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

enum class Kind { fp64, fp32, fp16, bf16, int8 };

// BYTES of memory in registers. Fewer than four fill the low end of one word, and the rest of it is zero.
template <int BYTES>
struct Words {
  u32 at[(BYTES + 3) / 4];
};

template <bool FIRST, class A, class B>
struct Choose {
  using type = A;
};
template <class A, class B>
struct Choose<false, A, B> {
  using type = B;
};

[[maybe_unused]] constexpr u32 WHOLE_WARP = ~0u;

__device__ constexpr int ceil_div(int x, int step) { return (x + step - 1) / step; }
__device__ constexpr int round_up(int x, int step) { return ceil_div(x, step) * step; }

#endif
