// Runs the blocks of a launch one after another, last first since a GPU promises no order, each thread of a block as a fiber.
#include <ucontext.h>

#include <memory>

#include "emulator.h"

namespace emu {
Thread* self;

namespace {
std::vector<std::unique_ptr<Thread>> threads;
unsigned count;
dim3 block_index;
jmp_buf scheduler;
void (*body)(void**);
void** body_arguments;
std::string failure;

// swapcontext makes a system call each time, so it only starts a fiber, and jumps do the rest.
void pause(Thread::State state) {
  self->state = state;
  if (!_setjmp(self->context)) _longjmp(scheduler, 1);
}

void resume(Thread& thread) {
  self = &thread;
  if (!_setjmp(scheduler)) _longjmp(thread.context, 1);
}

void fiber() {
  for (;;) {
    pause(Thread::kDone);
    body(body_arguments);
  }
}

void add_thread() {
  self = threads.emplace_back(new Thread{}).get();
  self->id = threads.size() - 1;
  self->stack = new char[kStackBytes];
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {.ss_sp = self->stack, .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&start, fiber, 0);
  if (!_setjmp(scheduler)) setcontext(&start);
}

// Runs a warp until each of its threads is done or at a block barrier.
void run_warp(unsigned first) {
  Thread* lanes[32] = {};
  for (unsigned i = 0; i < 32 && first + i < count; ++i) lanes[i] = threads[first + i].get();
  for (;;) {
    unsigned waiting = 0, live = 0;
    for (unsigned i = 0; i < 32 && lanes[i]; ++i) {
      if (lanes[i]->state == Thread::kReady) resume(*lanes[i]);
      waiting |= unsigned(lanes[i]->state == Thread::kWarp) << i;
      live |= unsigned(lanes[i]->state != Thread::kDone) << i;
    }
    if (!waiting) return;
    self = lanes[__builtin_ctz(waiting)];
    Thread* taking_part[32] = {};
    for (unsigned i = 0; i < 32; ++i) {
      if (!((self->mask & live) >> i & 1)) continue;
      if (!(waiting >> i & 1) || lanes[i]->instruction != self->instruction)
        fault("divergence: lane " + std::to_string(i) + " did not reach a warp-wide instruction");
      taking_part[i] = lanes[i];
    }
    self->instruction(taking_part);
    for (Thread* lane : taking_part)
      if (lane) lane->state = Thread::kReady;
  }
}

void run_block(dim3 block) {
  for (unsigned t = 0; t < count; ++t) {
    Thread& thread = *threads[t];
    thread.state = Thread::kReady;
    thread.index = {t % block.x, t / block.x % block.y, t / block.x / block.y};
    thread.copies.clear(), thread.open_copies.clear(), thread.products.clear(), thread.open_products.clear();
    thread.wgmma_fenced = false, thread.unfenced.clear(), thread.wgmma_reads.clear(), thread.running_sums.clear();
  }
  for (bool more = true; more;) {
    for (unsigned t = 0; t < count; t += 32) run_warp(t);
    more = false;
    for (unsigned t = 0; t < count; ++t)
      if (threads[t]->state == Thread::kBarrier) threads[t]->state = Thread::kReady, more = true;
    pass_barrier();
  }
}

jmp_buf abandon;

void shuffle(Thread** lanes) {
  for (int i = 0; i < 32; ++i) {
    if (!lanes[i]) continue;
    Operand* operands = lanes[i]->operands;  // result, value, source lane
    const Thread* source = lanes[operands[2].bits];
    if (!source) fault("divergence: a shuffle reads a lane that has left");
    operands[0].bits = source->operands[1].bits;
  }
}

void warp_barrier(Thread**) { pass_warp_barrier(self->id / 32); }
}  // namespace

void fault(const std::string& what) {
  failure = what + " (block " + std::to_string(block_index.x) + ", thread " + std::to_string(self->id) + ")";
  _longjmp(abandon, 1);
}

void with_warp(void (*instruction)(Thread**), Operand* operands, unsigned mask) {
  self->instruction = instruction, self->operands = operands, self->mask = mask;
  pause(Thread::kWarp);
}

std::string launch(void (*kernel)(void**), void** arguments, dim3 grid, dim3 block, unsigned shared_bytes) {
  body = kernel, body_arguments = arguments, count = block.x * block.y * block.z;
  while (threads.size() < count) add_thread();
  if (_setjmp(abandon)) {
    for (auto& thread : threads) delete[] thread->stack;  // they stopped in the middle of the kernel
    threads.clear();
    return failure;
  }
  begin_launch();
  for (block_index.z = 0; block_index.z < grid.z; ++block_index.z)
    for (block_index.y = 0; block_index.y < grid.y; ++block_index.y)
      for (block_index.x = grid.x; block_index.x-- > 0;) begin_block(shared_bytes), run_block(block);
  return {};
}
}  // namespace emu

using namespace emu;

dim3 emu_index(int which) { return which ? block_index : self->index; }
void __syncthreads() { pause(Thread::kBarrier); }
void __syncwarp() { with_warp(warp_barrier, nullptr); }

uint64_t emu_shuffle(unsigned mask, uint64_t bits, Shuffle kind, int operand) {
  const int lane = self->id % 32;
  const int source = kind == kIndex ? operand % 32 : kind == kXor ? lane ^ operand : lane < operand ? lane : lane - operand;
  Operand operands[] = {{}, {nullptr, bits}, {nullptr, uint64_t(source)}};
  with_warp(shuffle, operands, mask);
  return operands[0].bits;
}
