// CUDA's built-ins for a host compiler. It includes nothing, so that a kernel compiles in a moment.
#pragma once

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static  // blocks run one after another
using size_t = decltype(sizeof 0);

struct uint3 {
  unsigned x, y, z;
};
extern uint3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

namespace model {

enum class Type { f16, bf16, tf32, s8, u8 };

// Each of these ends the launch with a message if it is used as no GPU would allow.
void read_global(void* to, const void* from, int bytes);
void write_global(void* to, const void* from, int bytes);
void claim_for_addition(const void* address);
unsigned shared_base();
void* shared_pointer();  // for kernels that follow pointers into shared memory; nothing checks those
void read_shared(void* to, unsigned from, int bytes);
void write_shared(unsigned to, unsigned word);
void copy_async(unsigned to, const void* from, bool real);
void wait_for_copies();
void barrier();
// Every lane in `mask` gives a value and gets all 32, of which those of the other lanes are zero.
const unsigned long long* exchange(const char* instruction, unsigned mask, unsigned long long value);
void ldmatrix(unsigned* to, unsigned row, bool transposed);
void mma(Type a_type, Type b_type, void* c, const unsigned* a, unsigned b0, unsigned b1);
// A is in `a_registers`, or behind its descriptor if that is null.
void wgmma(Type a_type, Type b_type, int n, void* c, const unsigned* a_registers, unsigned long long a,
           unsigned long long b, bool transposed_b, bool accumulate);
void wgmma_fence();
void wgmma_commit();
void wgmma_wait();
void fence_proxy();
float from_fp16(unsigned short);
unsigned short to_fp16(float);
unsigned short to_bf16(float);
[[noreturn]] void fail(const char* format, ...);
const char* launch(void (*thread)(void**), void** arguments, const unsigned* shape, unsigned shared_bytes);

template <class To, class From>
To bits(From from) {
  To to{};
  __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

inline unsigned lane() { return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32; }

template <class Value>
Value shuffle(unsigned mask, Value x, unsigned source) {
  return bits<Value>(exchange("shfl", mask, bits<unsigned long long>(x))[source]);
}

// Calls a kernel as the driver does, from the address and size of each argument.
template <class... Parameters>
void call(void (*kernel)(Parameters...), void** arguments) {
  const size_t sizes[] = {sizeof(Parameters)...};
  size_t i = 0;
  for (; arguments[2 * i]; i++)
    if (i < sizeof...(Parameters) && size_t(arguments[2 * i + 1]) != sizes[i])
      fail("argument %zu has %zu bytes, and its parameter %zu", i, size_t(arguments[2 * i + 1]), sizes[i]);
  if (i != sizeof...(Parameters)) fail("%zu arguments for %zu parameters", i, sizeof...(Parameters));
  struct InOrder {  // braces evaluate from left to right, and a plain call does not
    InOrder(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };
  i = 0;
  InOrder{kernel, *static_cast<Parameters*>(arguments[2 * i++])...};
}

}  // namespace model

inline void __syncthreads() { model::barrier(); }
inline void __syncwarp(unsigned mask = ~0u) { model::exchange("syncwarp", mask, 0); }

template <class Value>
Value __shfl_sync(unsigned mask, Value x, int source, int width = 32) {
  return model::shuffle(mask, x, model::lane() / width * width + source % width);
}
template <class Value>
Value __shfl_xor_sync(unsigned mask, Value x, int other) {
  return model::shuffle(mask, x, model::lane() ^ other);
}
template <class Value>
Value __shfl_down_sync(unsigned mask, Value x, unsigned by, unsigned width = 32) {
  return model::shuffle(mask, x, model::lane() + (model::lane() % width + by < width ? by : 0));
}
inline unsigned __ballot_sync(unsigned mask, bool yes) {
  const unsigned long long* votes = model::exchange("vote", mask, yes);
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; lane++) ballot |= votes[lane] << lane;
  return ballot;
}
inline bool __any_sync(unsigned mask, bool yes) { return __ballot_sync(mask, yes); }
inline bool __all_sync(unsigned mask, bool yes) { return !__ballot_sync(mask, !yes); }

template <class Value>
Value __ldg(const Value* from) {
  Value x;
  model::read_global(&x, from, sizeof x);
  return x;
}

inline float __uint_as_float(unsigned x) { return model::bits<float>(x); }
inline float __int_as_float(int x) { return model::bits<float>(x); }
inline unsigned __float_as_uint(float x) { return model::bits<unsigned>(x); }
inline float __fmul_rn(float a, float b) {
  volatile float product = a * b;
  return product;
}
inline double __dmul_rn(double a, double b) {
  volatile double product = a * b;
  return product;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = low | static_cast<unsigned long long>(high) << 32;
  unsigned picked = 0;
  for (int i = 0; i < 4; i++) picked |= (bytes >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return picked;
}
template <class Value>
Value max(Value a, Value b) {
  return a > b ? a : b;
}
template <class Value>
Value min(Value a, Value b) {
  return a < b ? a : b;
}

#ifndef MODEL_HAS_MATH
#define memcpy __builtin_memcpy
extern "C" {
float fmaxf(float, float), fminf(float, float), expf(float), exp2f(float), logf(float), sqrtf(float), fabsf(float);
double fmax(double, double), fmin(double, double), exp(double), exp2(double), log(double), sqrt(double), fabs(double);
float tanhf(float);
double tanh(double);
}
#define __expf expf
#endif
