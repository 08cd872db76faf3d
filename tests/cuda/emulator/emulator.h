// What the parts of the emulator share: threads.cc, memory.cc, between_blocks.cc and ptx.cc, under driver.cc.
#pragma once
#define EMULATOR_ITSELF
#include <csetjmp>
#include <deque>
#include <string>
#include <unordered_map>
#include <vector>

#include "cuda_on_cpu.h"

namespace emu {
constexpr unsigned kStackBytes = 128 << 10;

struct Copy { char* to; const char* from; unsigned bytes; };
struct Product { float* to; float value; };

struct Thread {
  enum State { kReady, kWarp, kBarrier, kDone } state;
  unsigned id;
  dim3 index;
  char* stack;
  jmp_buf context;
  // The warp-wide instruction at which the thread waits.
  void (*instruction)(Thread** lanes);
  unsigned mask;
  Operand* operands;
  // Asynchronous work lands as late as the manual allows: at the wait.
  std::deque<std::vector<Copy>> copies;
  std::vector<Copy> open_copies;
  std::vector<Product> products, open_products;
  std::unordered_map<float*, float> running_sums;  // of wgmma, which the registers do not show yet
  std::vector<const char*> wgmma_reads;  // chunks of shared memory, which are in use until the wait
  bool wgmma_fenced;
  std::vector<Copy> unfenced;  // landed, but not yet visible to wgmma
};

extern Thread* self;

[[noreturn]] void fault(const std::string& what);
void with_warp(void (*instruction)(Thread** lanes), Operand* operands, unsigned mask = ~0u);
// Returns the fault, or nothing.
std::string launch(void (*kernel)(void**), void** arguments, dim3 grid, dim3 block, unsigned shared_bytes);

// Two accesses of a block are ordered by a block barrier between them, or by a warp barrier if one warp made both.
struct Mark {
  uint64_t barrier, warp_barrier;
  int thread, warp;
};
Mark mark_of(const Thread& thread);
bool ordered(const Mark& mark, const Thread& thread);

using Writers = std::vector<uint32_t>;  // for each byte of an allocation, the number of its last write
void access_global(const Thread& thread, uint32_t* writers, size_t bytes, bool write);
void next_block();

void* allocate(size_t bytes);
bool release(void* pointer);
bool is_device(const void* pointer, size_t bytes);
void begin_launch();
void begin_block(unsigned dynamic_bytes);
void pass_barrier();
void pass_warp_barrier(unsigned warp);
char* shared_pointer(uint64_t address);
void access(const Thread& thread, const void* pointer, size_t bytes, bool write);
void set_fenced(const void* pointer, size_t bytes);
bool is_fenced(const void* pointer);
void begin_copy(const void* pointer, size_t bytes);
}  // namespace emu
