// One wrapper for each PTX instruction, and for each access to memory. No other file holds assembly or follows a
// pointer, so the tests can run the kernels on a host by putting a model in this header's place.
#ifndef ATTNBENCH_PTX_CUH
#define ATTNBENCH_PTX_CUH
#include "types.cuh"

// Global memory. An address is a multiple of BYTES, and what is loaded is not written by the same launch.

template <int BYTES>
DEVICE Words<BYTES> load_global(const void* from) {
  if constexpr (BYTES == 16) {
    const uint4 x = __ldg(static_cast<const uint4*>(from));
    return {{x.x, x.y, x.z, x.w}};
  } else if constexpr (BYTES == 8) {
    const uint2 x = __ldg(static_cast<const uint2*>(from));
    return {{x.x, x.y}};
  } else if constexpr (BYTES == 4) {
    return {{__ldg(static_cast<const u32*>(from))}};
  } else if constexpr (BYTES == 2) {
    return {{__ldg(static_cast<const unsigned short*>(from))}};
  } else {
    return {{__ldg(static_cast<const unsigned char*>(from))}};
  }
}

// A load that is meant to be early. The compiler would move an ordinary one down to its use, and wait for it there.
DEVICE u32 load_ahead(const void* from) {
  u32 x;
  asm volatile("ld.global.b32 %0, [%1];" : "=r"(x) : "l"(from) : "memory");
  return x;
}

template <int BYTES>
DEVICE void store_global(void* to, const Words<BYTES>& x) {
  if constexpr (BYTES == 16) *static_cast<uint4*>(to) = {x.at[0], x.at[1], x.at[2], x.at[3]};
  else if constexpr (BYTES == 8) *static_cast<uint2*>(to) = {x.at[0], x.at[1]};
  else if constexpr (BYTES == 4) *static_cast<u32*>(to) = x.at[0];
  else if constexpr (BYTES == 2) *static_cast<unsigned short*>(to) = x.at[0];
  else *static_cast<unsigned char*>(to) = x.at[0];
}

// The order of two additions to one address is not fixed, so a launch may make only one.
template <class Value>
DEVICE void add_to_global(Value* to, Value x) {
  atomicAdd(to, x);
}

// `base + index * stride` in one instruction. Left to itself the compiler takes five, and more registers.
DEVICE const char* step_address(const char* base, int index, int stride) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(base) : "r"(index), "r"(stride));
  return base;
}

// threadIdx.x and blockIdx.x, read anew. What follows from them is then computed where it is used, and does not take up
// registers all through a loop.
DEVICE u32 thread_afresh() {
  u32 x;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(x));
  return x;
}

DEVICE u32 block_afresh() {
  u32 x;
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(x));
  return x;
}

// Shared memory, by its 32-bit addresses.

// The start of the block's dynamic shared memory. Swizzling works on address bits, hence the alignment.
DEVICE u32 shared_base() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return __cvta_generic_to_shared(dynamic_shared);
}

DEVICE u32 load_shared_word(u32 from) {
  u32 x;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(x) : "r"(from) : "memory");
  return x;
}

DEVICE Words<16> load_shared_chunk(u32 from) {
  Words<16> x;
  asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(x.at[0]), "=r"(x.at[1]), "=r"(x.at[2]), "=r"(x.at[3]) : "r"(from) : "memory");
  return x;
}

DEVICE void store_shared_word(u32 to, u32 x) { asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(x) : "memory"); }

// Start to copy 16 bytes. They are there for this thread after wait_for_copies, and for others after a barrier too.
DEVICE void copy_async(u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from));
}

// The same if `real`. If not, it writes zeros and reads nothing.
DEVICE void copy_async_or_zero(u32 to, const void* from, bool real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(real ? 16 : 0));
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Four matrices of 8 rows x 16 bytes; lane 8i + r gives the address of row r of matrix i. Word i of lane 4g + t
// receives word t of row g of matrix i.
DEVICE Words<16> load_matrices(u32 row) {
  Words<16> x;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(x.at[0]), "=r"(x.at[1]), "=r"(x.at[2]), "=r"(x.at[3]) : "r"(row) : "memory");
  return x;
}

// The same, but it receives the 16-bit element g of rows 2t and 2t + 1.
DEVICE Words<16> load_matrices_transposed(u32 row) {
  Words<16> x;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(x.at[0]), "=r"(x.at[1]), "=r"(x.at[2]), "=r"(x.at[3]) : "r"(row) : "memory");
  return x;
}

// Arithmetic.

DEVICE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float widen_fp16(unsigned short x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
  return wide;
}

// Two floats rounded to fp16 or bf16, in one word.
template <Kind KIND>
DEVICE u32 narrow_pair(float low, float high) {
  u32 pair;
#if __CUDA_ARCH__ >= 800
  if constexpr (KIND == Kind::fp16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
  if constexpr (KIND == Kind::fp16) {
    asm("{.reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
        : "=r"(pair) : "f"(low), "f"(high));
  } else {
    auto rounded = [](float x) {
      const u32 bits = __float_as_uint(x);
      return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
    };
    pair = rounded(low) | rounded(high) << 16;
  }
#endif
  return pair;
}

// Each of two fp16 numbers in a word, less another.
DEVICE u32 subtract_fp16_pair(u32 a, u32 b) {
  asm("sub.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// `sum` plus the dot product of four signed bytes with four.
DEVICE int dot_bytes(u32 a, u32 b, int sum) {
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}

// Tensor cores, a warp at a time: c (16 x 8) += A (16 rows of 32 bytes) B^T (8 rows of 32 bytes). Lane 4g + t holds
//   a[0], a[1]: word t of rows g and g + 8;   a[2], a[3]: word t + 4 of those rows;
//   b0, b1: words t and t + 4 of row g;       c[2h + i]: row g + 8h, column 2t + i.

#define MMA(form, constraint)                                                                  \
  asm volatile("mma.sync.aligned." form " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : constraint(c[0]), constraint(c[1]), constraint(c[2]), constraint(c[3])        \
               : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1))

// Of an fp32 operand it reads the top 19 bits only (TF32).
template <Kind KIND>
DEVICE void mma(float* c, const Words<16>& a, u32 b0, u32 b1) {
  if constexpr (KIND == Kind::fp16) MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  else if constexpr (KIND == Kind::bf16) MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  else MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
}

DEVICE void mma_bytes(int* c, const Words<16>& a, u32 b0, u32 b1) { MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r"); }

// Hopper's tensor cores, four warps at a time: c (64 x 64) += A (64 x 16) B. Each warp holds 16 rows of c as eight
// `mma` accumulators. The order is wgmma_begin, products, wgmma_commit, wgmma_finish, pin; until then c and the
// operands must be left alone.

#define EIGHT(i) \
  "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3]), \
  "+f"(c[i + 4]), "+f"(c[i + 5]), "+f"(c[i + 6]), "+f"(c[i + 7])
#define ACCUMULATORS EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24)
#define WGMMA(type)                                                                                                \
  "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14," \
  "%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, "
#define WGMMA_SHARED(type)                                                                    \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %34, 0; " WGMMA(type) "%32, %33, p, 1, 1, 0, 0;}" \
               : ACCUMULATORS : "l"(a), "l"(b), "r"(int(accumulate)))
#define WGMMA_REGISTERS(type)                                    \
  asm volatile(WGMMA(type) "{%32,%33,%34,%35}, %36, 1, 1, 1, 1;" \
               : ACCUMULATORS : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "l"(b))

// c (+)= A B^T, from the descriptors of two matrices in shared memory with the summed axis along their rows.
template <Kind KIND>
DEVICE void wgmma_shared(float* c, u64 a, u64 b, bool accumulate) {
  if constexpr (KIND == Kind::fp16) WGMMA_SHARED("f16");
  else WGMMA_SHARED("bf16");
}

// c += A B, with A in registers as for `mma`, and B in shared memory with the summed axis down its columns.
template <Kind KIND>
DEVICE void wgmma_registers(float* c, const Words<16>& a, u64 b) {
  if constexpr (KIND == Kind::fp16) WGMMA_REGISTERS("f16");
  else WGMMA_REGISTERS("bf16");
}

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_finish() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// Keeps the compiler from moving any use of 32 accumulators across this point.
DEVICE void pin(float* c) { asm volatile("" : ACCUMULATORS::"memory"); }

// Lets wgmma see what this thread has written to shared memory.
DEVICE void publish_to_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

#endif
