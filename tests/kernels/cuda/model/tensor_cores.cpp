// mma, wgmma, and the 16-bit types.
#include "machine.h"

namespace model {
namespace {

constexpr unsigned NOT_YET = 0x7fc0dead;  // a NaN, which an accumulator holds until its wgmma is waited for

int size_of(Type type) { return type == Type::tf32 ? 4 : type == Type::f16 || type == Type::bf16 ? 2 : 1; }

double decode(Type type, const void* row, int i) {
  unsigned x = 0;
  memcpy(&x, static_cast<const char*>(row) + i * size_of(type), size_of(type));
  switch (type) {
    case Type::f16: return from_fp16(x);
    case Type::bf16: return bits<float>(x << 16);
    case Type::tf32: return bits<float>(x & 0xffffe000);
    case Type::s8: return static_cast<signed char>(x);
    default: return x;
  }
}

// A row of an operand is always 32 bytes.
using Row = double[32];

void decode_bytes(Type type, Row& row, int first_byte, const void* from, int bytes) {
  for (int i = 0; i < bytes / size_of(type); i++) row[first_byte / size_of(type) + i] = decode(type, from, i);
}

void decode_fragment(Type type, Row* a, int lane, const unsigned* words) {
  for (int w = 0; w < 4; w++) decode_bytes(type, a[lane / 4 + w % 2 * 8], w / 2 * 16 + lane % 4 * 4, words + w, 4);
}

// Add a lane's part of A B^T to its accumulators. A float sum is rounded towards zero, as tensor cores do.
void accumulate(Type type, unsigned* c, int columns, int lane, const Row* a, const Row* b) {
  for (int e = 0; e < columns / 2; e++) {
    const Row &x = a[lane / 4 + e / 2 % 2 * 8], &y = b[e / 4 * 8 + lane % 4 * 2 + e % 2];
    double sum = 0;
    for (int i = 0; i < 32 / size_of(type); i++) sum += x[i] * y[i];
    if (size_of(type) == 1) {
      c[e] += int(sum);
    } else {
      sum += bits<float>(c[e]);
      c[e] = bits<unsigned>(float(sum)) - (fabs(float(sum)) > fabs(sum));
    }
  }
}

struct Descriptor {
  unsigned start, leading, stride, width;

  explicit Descriptor(unsigned long long x)
      : start((x & 0x3fff) << 4),
        leading((x >> 16 & 0x3fff) << 4),
        stride((x >> 32 & 0x3fff) << 4),
        width(256 >> (x >> 62)) {
    if (width != 128 && width != 64) fail("only the 128-byte and 64-byte swizzles were recorded");
    if (x & 0x3fffc000c000c000) fail("a descriptor has reserved bits or a base offset");
  }

  // The chunk at this byte of this row, where rows are `width` bytes and come in groups of eight.
  const char* chunk(int row, int byte, Thread& keeper) const {
    const unsigned address = start + row / 8 * stride + row % 8 * width + byte / width * leading + byte % width;
    return shared_chunk_for_wgmma(address ^ (address >> 7) % (width / 16) * 16, keeper);
  }
};

}  // namespace

void mma(Type a_type, Type b_type, void* c, const unsigned* a, unsigned b0, unsigned b1) {
  struct Operands {
    unsigned* c;
    const unsigned* a;
    unsigned b[2];
  } mine = {static_cast<unsigned*>(c), a, {b0, b1}};
  Thread** lanes = meet("mma", ~0u, &mine);
  if (!lanes) return;
  Row x[16], y[8];
  for (int lane = 0; lane < 32; lane++) {
    const Operands& of = *static_cast<Operands*>(lanes[lane]->operands);
    decode_fragment(a_type, x, lane, of.a);
    for (int w = 0; w < 2; w++) decode_bytes(b_type, y[lane / 4], w * 16 + lane % 4 * 4, of.b + w, 4);
  }
  for (int lane = 0; lane < 32; lane++)
    accumulate(a_type, static_cast<Operands*>(lanes[lane]->operands)->c, 8, lane, x, y);
}

void wgmma(Type a_type, Type b_type, int n, void* c, const unsigned* a_registers, unsigned long long a,
           unsigned long long b, bool transposed_b, bool add) {
  if (!self->fenced) fail("wgmma with no wgmma.fence before it");
  if (blockDim.x % 128) fail("wgmma needs whole groups of four warps");
  self->committed = false;
  Product* product = nullptr;
  for (Product& earlier : self->products)
    if (earlier.registers == c) product = &earlier;
  if (!product) {
    unsigned* registers = static_cast<unsigned*>(c);
    product = &self->products.emplace_back(Product{registers, {registers, registers + n / 2}});
    for (int e = 0; e < n / 2; e++) registers[e] = NOT_YET;
  }
  if (!add) product->values.assign(n / 2, 0);
  if (a_registers)
    self->held.push_back({a_registers, {a_registers[0], a_registers[1], a_registers[2], a_registers[3]}});

  struct Operands {
    unsigned* c;
    const unsigned* a_registers;
    unsigned long long a, b;
  } mine = {product->values.data(), a_registers, a, b};
  Thread** lanes = meet("wgmma", ~0u, &mine);
  if (!lanes) return;
  auto of = [&](int lane) { return *static_cast<Operands*>(lanes[lane]->operands); };
  static Row x[16], y[256];
  for (int lane = 0; lane < 32; lane++) {
    if (of(lane).a != a || of(lane).b != b) fail("the lanes of a warp give wgmma different descriptors");
    if (a_registers) decode_fragment(a_type, x, lane, of(lane).a_registers);
    else
      decode_bytes(a_type, x[lane / 2], lane % 2 * 16,
                   Descriptor(a).chunk(self->id / 32 % 4 * 16 + lane / 2, lane % 2 * 16, *lanes[0]), 16);
  }
  const Descriptor matrix(b);
  for (int i = 0; i < 2 * n; i++) {
    if (transposed_b) {
      const char* chunk = matrix.chunk(i % 16, i / 16 * 16, *lanes[0]);
      for (int column = 0; column < 8; column++) y[i / 16 * 8 + column][i % 16] = decode(b_type, chunk, column);
    } else {
      decode_bytes(b_type, y[i / 2], i % 2 * 16, matrix.chunk(i / 2, i % 2 * 16, *lanes[0]), 16);
    }
  }
  for (int lane = 0; lane < 32; lane++) accumulate(a_type, of(lane).c, n, lane, x, y);
}

void wgmma_fence() {
  meet("wgmma.fence", ~0u, nullptr);
  self->fenced = true;
}

void wgmma_commit() {
  meet("wgmma.commit_group", ~0u, nullptr);
  self->committed = true;
}

void wgmma_wait() {
  meet("wgmma.wait_group", ~0u, nullptr);
  if (!self->committed) fail("a wait for a wgmma that was not committed");
  for (const HeldOperand& operand : self->held)
    if (memcmp(operand.registers, operand.values, 16)) fail("an operand of wgmma changed before the wait");
  for (const Product& product : self->products)
    for (size_t e = 0; e < product.values.size(); e++) {
      if (product.registers[e] != NOT_YET) fail("an accumulator of wgmma was written before the wait");
      product.registers[e] = product.values[e];
    }
  self->products.clear(), self->held.clear(), self->fenced = false;
  release_wgmma_chunks(*self);
}

float from_fp16(unsigned short x) {
  const unsigned size = x & 0x7fff;
  const float value = size >= 0x7c00 ? bits<float>(size << 13 | 0x7f800000)
                      : size < 0x400 ? size * 0x1p-24f
                                     : bits<float>((size << 13) + (112 << 23));
  return x >> 15 ? -value : value;
}

unsigned short to_fp16(float x) {
  const unsigned sign = bits<unsigned>(x) >> 31 << 15;
  if (x != x) return 0x7fff;
  if (fabsf(x) >= 65520) return sign | 0x7c00;
  const int exponent = max(int(bits<unsigned>(x) >> 23 & 0xff) - 127, -14);
  return sign | (((exponent + 14) << 10) + int(nearbyint(ldexp(fabsf(x), 10 - exponent))));
}

unsigned short to_bf16(float x) {
  const unsigned word = bits<unsigned>(x);
  return x == x ? (word + 0x7fff + (word >> 16 & 1)) >> 16 : 0x7fff;
}

}  // namespace model
