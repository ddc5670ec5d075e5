// What every kernel is given, and how elements of each type are read and written.
// Needs ELEMENT (a Kind), HEAD_DIM and VALUE_DIM.
#include "ptx.cuh"

constexpr Kind KIND = Kind::ELEMENT;
constexpr int ITEM = KIND == Kind::fp64 ? 8 : KIND == Kind::fp32 ? 4 : KIND == Kind::int8 ? 1 : 2;
using Sum = Choose<KIND == Kind::fp64, double, float>::type;

// A row's maximum before its first key. It is finite so that a masked score less it is -infinity, never NaN.
[[maybe_unused]] constexpr Sum LOWEST = Sum(KIND == Kind::fp64 ? -1.7976931348623157e308 : -3.4028234663852886e38);
DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }

// The rows of one head of a tensor.
struct Head {
  const char* first;
  i64 stride;

  DEVICE const char* row(u32 position) const { return first + position * stride; }
};

struct Tensor {
  char* data;
  i64 batch_stride, head_stride, row_stride;  // in bytes

  DEVICE char* row(int batch, int head, int position) const {
    return data + batch * batch_stride + head * head_stride + position * row_stride;
  }
  DEVICE Head head(int batch, int head) const { return {row(batch, head, 0), row_stride}; }
};

// launches.py packs these two. A kernel reads only the terms that it was compiled for.
struct Terms {
  Tensor bias;  // a stride is 0 along an axis that broadcasts
  int bias_key_stride;
  const Sum* edge_bias;
  i64 edge_head_step;
  const Sum *slopes, *sinks;
  Sum* lse;
  Sum softcap, inverse_softcap;
  int m, n;
};

struct Operands {
  Tensor q, k, v, out;
  Sum* partials;  // for each piece of a cut row: VALUE_DIM weighted sums, the maximum, and the sum of the weights
  Sum scale;      // from a dot product to a score, in the unit that terms.cuh gives
  Sum out_scale;  // from a step of V to a step of the output; 1 unless the type is int8
  u32 heads, group;
  Terms terms;

  DEVICE Head keys_of(int batch, int head) const { return k.head(batch, head / group); }
  DEVICE Head values_of(int batch, int head) const { return v.head(batch, head / group); }
  DEVICE Sum* partial(i64 slot) const { return partials + slot * (VALUE_DIM + 2); }
};

template <class To, class From>
DEVICE To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class Value>
DEVICE Value load(const Value* from) {
  return bits_as<Value>(load_global<sizeof(Value)>(from));
}

template <class Value>
DEVICE void store(Value* to, Value x) {
  store_global<sizeof(Value)>(to, bits_as<Words<sizeof(Value)>>(x));
}

DEVICE double power_of_two(double x) { return exp2(x); }
DEVICE float larger(float a, float b) { return fmaxf(a, b); }
DEVICE double larger(double a, double b) { return fmax(a, b); }
DEVICE float logarithm(float x) { return logf(x); }
DEVICE double logarithm(double x) { return log(x); }
DEVICE float hyperbolic_tangent(float x) { return tanhf(x); }
DEVICE double hyperbolic_tangent(double x) { return tanh(x); }

// Never fused into a later subtraction. A row's maximum is rounded, so a huge score that is not would land far from it.
DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
DEVICE double rounded_product(double a, double b) { return __dmul_rn(a, b); }

// The sum, or the maximum, over each aligned group of WIDTH lanes.
template <int WIDTH, class Value>
DEVICE Value sum_across(Value x) {
#pragma unroll
  for (int other = 1; other < WIDTH; other *= 2) x += __shfl_xor_sync(WHOLE_WARP, x, other);
  return x;
}

template <int WIDTH, class Value>
DEVICE Value largest_across(Value x) {
#pragma unroll
  for (int other = 1; other < WIDTH; other *= 2) x = larger(x, __shfl_xor_sync(WHOLE_WARP, x, other));
  return x;
}

// Within 2^22 of this float, a step of its bits is a step of 1. So adding it rounds a float into the low bits, and a
// byte put into those bits can be read as a float: both are far quicker than a conversion.
constexpr float ROUNDER = 12582912.f;
[[maybe_unused]] constexpr u32 ROUNDER_BITS = 0x4b400000;

// Element i of a chunk.
template <int BYTES>
DEVICE Sum element(const Words<BYTES>& x, int i) {
  if constexpr (KIND == Kind::fp64) return bits_as<double>(Words<8>{{x.at[2 * i], x.at[2 * i + 1]}});
  else if constexpr (KIND == Kind::fp32) return __uint_as_float(x.at[i]);
  else if constexpr (KIND == Kind::fp16) return widen_fp16(x.at[i / 2] >> i % 2 * 16);
  else if constexpr (KIND == Kind::bf16) return __uint_as_float(i % 2 ? x.at[i / 2] & 0xffff0000 : x.at[i / 2] << 16);
  else return __uint_as_float(__byte_perm(x.at[i / 4] ^ 0x80808080, ROUNDER_BITS, 0x7650 + i % 4)) - (ROUNDER + 128);
}

DEVICE Sum load_element(const char* row, i64 column) { return element(load_global<ITEM>(row + column * ITEM), 0); }

// Four floats rounded to bytes, in one word.
DEVICE u32 round_to_bytes(float a, float b, float c, float d) {
  auto pair = [](float low, float high) {
    return __byte_perm(__float_as_uint(low + ROUNDER), __float_as_uint(high + ROUNDER), 0x0040);
  };
  return __byte_perm(pair(a, b), pair(c, d), 0x5410);
}

// Store COUNT sums times `factor` as neighbouring elements. A factor of 0 gives zeros, even from NaN.
template <int COUNT>
DEVICE void store_elements(char* to, const Sum* sums, Sum factor) {
  Sum x[round_up(COUNT, 4)] = {};
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    x[i] = factor == 0 ? 0 : sums[i] * factor;
    if constexpr (KIND == Kind::int8) x[i] = fminf(fmaxf(x[i], -127), 127);
  }
  Words<COUNT * ITEM> packed;
#pragma unroll
  for (int w = 0; w < ceil_div(COUNT * ITEM, 4); w++) {
    if constexpr (KIND == Kind::fp64) packed.at[w] = bits_as<Words<8>>(double(x[w / 2])).at[w % 2];
    else if constexpr (KIND == Kind::fp32) packed.at[w] = __float_as_uint(x[w]);
    else if constexpr (ITEM == 2) packed.at[w] = narrow_pair<KIND>(x[2 * w], x[2 * w + 1]);
    else packed.at[w] = round_to_bytes(x[4 * w], x[4 * w + 1], x[4 * w + 2], x[4 * w + 3]);
  }
  store_global<COUNT * ITEM>(to, packed);
}
