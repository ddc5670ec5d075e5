// A block's threads as fibres, which run one at a time until each must wait.
#include <ucontext.h>

#include <cstdarg>
#include <cstdio>
#include <memory>

#include "machine.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace model {

Thread* self;
unsigned epoch;

namespace {

constexpr size_t STACK = 256 << 10;
constexpr int MOST_THREADS = 1024;

Thread threads[MOST_THREADS];
jmp_buf idle[MOST_THREADS], scheduler;
int count, fibres;
void (*body)(void**);
void** arguments;
char message[400];

// swapcontext makes a system call each time, so it only starts a fibre, and _longjmp does the switching.
void wait_turn() {
  if (!_setjmp(self->context)) _longjmp(scheduler, 1);
}

void fibre() {
  if (!_setjmp(idle[fibres])) _longjmp(scheduler, 1);
  body(arguments);
  if (!self->copies.empty()) fail("the thread ends while its cp.async is in flight");
  if (!self->products.empty()) fail("the thread ends while its wgmma is in flight");
  self->state = Thread::finished;
  _longjmp(scheduler, 1);
}

void add_fibre() {
  static std::unique_ptr<char[]> stacks[MOST_THREADS];
  static ucontext_t context;
  stacks[fibres].reset(new char[STACK]);
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[fibres].get();
  context.uc_stack.ss_size = STACK;
  makecontext(&context, fibre, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
  fibres++;
}

void resume(Thread& thread) {
  self = &thread;
  threadIdx = {thread.id % blockDim.x, thread.id / blockDim.x % blockDim.y, thread.id / blockDim.x / blockDim.y};
  if (!_setjmp(scheduler)) _longjmp(thread.context, 1);
}

void run_block() {
  for (int id = 0; id < count; id++) {
    threads[id] = {};
    threads[id].id = id;
    memcpy(threads[id].context, idle[id], sizeof(jmp_buf));
  }
  while (true) {
    int finished = 0;
    // One warp goes as far as it can before the next starts, which is the order that shows most races.
    for (int first = 0; first < count; first += 32)
      for (bool moved = true; moved;) {
        moved = false;
        for (int id = first; id < min(count, first + 32); id++)
          if (threads[id].state == Thread::running) {
            resume(threads[id]);
            if (*message) return;
            moved = true;
          }
      }
    for (int id = 0; id < count; id++) {
      finished += threads[id].state == Thread::finished;
      if (threads[id].state == Thread::in_warp) {
        snprintf(message, sizeof message, "thread %d waits at %s for lanes that never come", id,
                 threads[id].instruction);
        return;
      }
    }
    if (finished == count) return;
    epoch++;
    for (int id = 0; id < count; id++)
      if (threads[id].state == Thread::at_barrier) threads[id].state = Thread::running;
  }
}

}  // namespace

void fail(const char* format, ...) {
  const int used = snprintf(message, sizeof message, "block %u, thread %d: ", blockIdx.x, self->id);
  va_list values;
  va_start(values, format);
  vsnprintf(message + used, sizeof message - used, format, values);
  va_end(values);
  _longjmp(scheduler, 1);
}

void barrier() {
  self->state = Thread::at_barrier;
  wait_turn();
}

Thread** meet(const char* instruction, unsigned mask, void* operands) {
  static Thread* lanes[32];
  if (!(mask >> self->id % 32 & 1)) fail("%s by a lane that is not in its mask", instruction);
  self->state = Thread::in_warp, self->instruction = instruction, self->mask = mask, self->operands = operands;
  // From the top, because the lanes come from the bottom.
  for (int lane = 31, first = self->id / 32 * 32; lane >= 0; lane--) {
    Thread& other = threads[first + lane];
    lanes[lane] = mask >> lane & 1 && first + lane < count ? &other : nullptr;
    if (lanes[lane] && (other.state != Thread::in_warp || other.mask != mask)) {
      wait_turn();
      return nullptr;
    }
  }
  for (Thread* lane : lanes) {
    if (!lane) continue;
    if (strcmp(lane->instruction, instruction))
      fail("%s, while thread %d is at %s", instruction, lane->id, lane->instruction);
    lane->state = Thread::running;
  }
  return lanes;
}

const unsigned long long* exchange(const char* instruction, unsigned mask, unsigned long long value) {
  static unsigned long long received[MOST_THREADS][32];
  if (Thread** lanes = meet(instruction, mask, &value)) {
    unsigned long long values[32];
    for (int i = 0; i < 32; i++) values[i] = lanes[i] ? *static_cast<unsigned long long*>(lanes[i]->operands) : 0;
    for (int i = 0; i < 32; i++)
      if (lanes[i]) memcpy(received[lanes[i]->id], values, sizeof values);
  }
  return received[self->id];
}

// `shape` is the grid and then the block. Returns what went wrong, or an empty string.
const char* launch(void (*thread)(void**), void** values, const unsigned* shape, unsigned shared_bytes) {
  gridDim = {shape[0], shape[1], shape[2]}, blockDim = {shape[3], shape[4], shape[5]};
  count = blockDim.x * blockDim.y * blockDim.z;
  if (count > MOST_THREADS || gridDim.y > 65535 || gridDim.z > 65535)
    return "the launch has too many threads or blocks";
  while (fibres < count) add_fibre();
  body = thread, arguments = values, *message = 0;
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
      for (blockIdx.x = 0; blockIdx.x < gridDim.x && !*message; blockIdx.x++) {
        epoch = 1;
        reset_shared(shared_bytes);
        run_block();
      }
  return message;
}

}  // namespace model
