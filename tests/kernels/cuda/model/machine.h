// The model's state, shared by its three parts: threads, memory and tensor cores.
#pragma once
#include <setjmp.h>

#include <cmath>
#include <cstring>
#include <vector>

#define MODEL_HAS_MATH
#include "cuda.h"

namespace model {

// One wgmma accumulator whose result the thread may not see yet.
struct Product {
  unsigned* registers;
  std::vector<unsigned> values;
};

struct Copy {
  unsigned to;
  char bytes[16];
};

struct HeldOperand {
  const unsigned* registers;
  unsigned values[4];
};

struct Thread {
  int id;
  jmp_buf context;
  enum { running, at_barrier, in_warp, finished } state;
  // The warp instruction at which it waits.
  const char* instruction;
  unsigned mask;
  void* operands;

  std::vector<Copy> copies;
  std::vector<unsigned> unpublished;  // shared words that it wrote, and that wgmma cannot see yet
  std::vector<Product> products;
  std::vector<HeldOperand> held;
  std::vector<unsigned> wgmma_chunks;  // in shared memory; its warp's first thread keeps them
  bool fenced, committed;
};

extern Thread* self;
extern unsigned epoch;  // the barriers that the block has passed

// Wait for the lanes in `mask`. The last to come gets them all, with null for the others, and must do the work for
// all; the rest get null when that is done.
Thread** meet(const char* instruction, unsigned mask, void* operands);

void reset_shared(unsigned bytes);
const char* shared_chunk_for_wgmma(unsigned address, Thread& keeper);
void release_wgmma_chunks(Thread& keeper);

}  // namespace model
