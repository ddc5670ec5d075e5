// Global and shared memory, with every access checked. A race is found from the barriers between two accesses, so it
// is found whichever thread happens to run first.
#include <cstdint>
#include <map>
#include <unordered_set>

#include "machine.h"

namespace model {
namespace {

constexpr unsigned BASE = 1024;  // the driver keeps the first kilobyte
constexpr int SEVERAL = -1;

struct History {
  unsigned written = 0, read = 0;  // the epochs of the last write and read; 0 is never
  int writer = 0, reader = 0;
  int wgmma_readers = 0;
  bool in_flight = false, published = false;
};

std::map<uintptr_t, uintptr_t> arrays;  // from the first byte to the end
std::unordered_set<const void*> added_to;  // by this launch
alignas(1024) char shared[256 << 10];
std::vector<History> words;

void check_global(const void* pointer, int bytes) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  if (address % bytes) fail("a global access of %d bytes is misaligned", bytes);
  for (auto array = arrays.upper_bound(address); array != arrays.begin();)
    if (address + bytes <= (--array)->second) return;
  fail("a global access of %d bytes is outside every array", bytes);
}

History* history(unsigned address, int bytes) {
  if (address % bytes) fail("a shared access of %d bytes is misaligned", bytes);
  if (address < BASE || address - BASE + bytes > 4 * words.size()) fail("shared address %u is out of bounds", address);
  return &words[(address - BASE) / 4];
}

void note_read(History& word, int reader) {
  word.reader = word.read == epoch && word.reader != reader ? SEVERAL : reader;
  word.read = epoch;
}

const char* checked_read(unsigned address, int bytes, int reader) {
  History* word = history(address, bytes);
  for (History* end = word + bytes / 4; word < end; word++) {
    if (word->in_flight) fail("shared address %u is read before its cp.async was waited for", address);
    if (!word->written) fail("shared address %u is read before it is written", address);
    if (word->written == epoch && word->writer != reader)
      fail("race: shared address %u is read with no barrier since thread %d wrote it", address, word->writer);
    note_read(*word, reader);
  }
  return shared + address - BASE;
}

void check_write(const History& word, unsigned address) {
  if (word.in_flight) fail("shared address %u is written while a cp.async to it is in flight", address);
  if (word.wgmma_readers) fail("shared address %u is written while a wgmma reads it", address);
  if ((word.read == epoch && word.reader != self->id) || (word.written == epoch && word.writer != self->id))
    fail("race: shared address %u is written with no barrier since another thread used it", address);
}

void complete_write(unsigned address, const void* from, int bytes) {
  memcpy(shared + address - BASE, from, bytes);
  for (unsigned w = (address - BASE) / 4; w < (address - BASE + bytes) / 4; w++) {
    words[w].written = epoch, words[w].writer = self->id, words[w].in_flight = words[w].published = false;
    self->unpublished.push_back(w);
  }
}

}  // namespace

// The arrays that the next launch may touch, as pairs of first byte and end.
extern "C" void allow_arrays(const uintptr_t* bounds, int count) {
  arrays.clear(), added_to.clear();
  for (int i = 0; i < count; i++) arrays[bounds[2 * i]] = max(arrays[bounds[2 * i]], bounds[2 * i + 1]);
}

void read_global(void* to, const void* from, int bytes) {
  check_global(from, bytes);
  memcpy(to, from, bytes);
}

void write_global(void* to, const void* from, int bytes) {
  check_global(to, bytes);
  memcpy(to, from, bytes);
}

void claim_for_addition(const void* address) {
  if (!added_to.insert(address).second) fail("one launch adds to an address twice, and a GPU would do so in any order");
}

void reset_shared(unsigned bytes) {
  words.assign(bytes / 4, History());
  memset(shared, 0xff, bytes);
}

unsigned shared_base() { return BASE; }
void* shared_pointer() { return shared; }
void read_shared(void* to, unsigned from, int bytes) { memcpy(to, checked_read(from, bytes, self->id), bytes); }

void write_shared(unsigned to, unsigned word) {
  check_write(*history(to, 4), to);
  complete_write(to, &word, 4);
}

void copy_async(unsigned to, const void* from, bool real) {
  Copy copy = {to, {}};
  check_global(from, 16);  // even if it is not read: the address must be valid
  if (real) memcpy(copy.bytes, from, 16);
  History* word = history(to, 16);
  for (int i = 0; i < 4; i++) {
    check_write(word[i], to);
    word[i].in_flight = true;
  }
  self->copies.push_back(copy);
}

void wait_for_copies() {
  for (const Copy& copy : self->copies) complete_write(copy.to, copy.bytes, 16);
  self->copies.clear();
}

// The fence counts as part of the write: others need a barrier after it.
void fence_proxy() {
  for (unsigned w : self->unpublished)
    if (words[w].writer == self->id && !words[w].in_flight) words[w].published = true, words[w].written = epoch;
  self->unpublished.clear();
}

const char* shared_chunk_for_wgmma(unsigned address, Thread& keeper) {
  const char* chunk = checked_read(address, 16, SEVERAL);
  History* word = history(address, 16);
  for (int i = 0; i < 4; i++) {
    if (!word[i].published) fail("wgmma reads shared address %u, written with no proxy fence after it", address);
    word[i].wgmma_readers++;
  }
  keeper.wgmma_chunks.push_back(address);
  return chunk;
}

// wgmma may read at any time up to its wait.
void release_wgmma_chunks(Thread& keeper) {
  for (unsigned address : keeper.wgmma_chunks) {
    History* word = history(address, 16);
    for (int i = 0; i < 4; i++) word[i].wgmma_readers--, note_read(word[i], SEVERAL);
  }
  keeper.wgmma_chunks.clear();
}

void ldmatrix(unsigned* to, unsigned row, bool transposed) {
  struct Operands {
    unsigned *to, row;
  } mine = {to, row};
  Thread** lanes = meet(transposed ? "ldmatrix.trans" : "ldmatrix", ~0u, &mine);
  if (!lanes) return;
  auto of = [&](int lane) { return *static_cast<Operands*>(lanes[lane]->operands); };
  for (int matrix = 0; matrix < 4; matrix++) {
    unsigned short x[8][8];
    for (int r = 0; r < 8; r++) memcpy(x[r], checked_read(of(8 * matrix + r).row, 16, SEVERAL), 16);
    for (int lane = 0; lane < 32; lane++) {
      const int g = lane / 4, t = lane % 4;
      of(lane).to[matrix] =
          transposed ? x[2 * t][g] | unsigned(x[2 * t + 1][g]) << 16 : x[g][2 * t] | unsigned(x[g][2 * t + 1]) << 16;
    }
  }
}

}  // namespace model
