// Checks every load and store of a kernel: its bounds, its alignment, and races in shared memory.
// Kernels are compiled with -fsanitize=thread, and these hooks stand in for the sanitiser's library.
#include <cstdlib>
#include <cstring>
#include <map>

#include "emulator.h"

namespace emu {
namespace {
constexpr unsigned kSharedBytes = 512 << 10, kGap = 1024, kGranule = 2;
constexpr int kSeveral = -1;

struct Allocation { size_t bytes; Writers writers; };
std::map<const char*, Allocation> device;
alignas(1024) char shared[kSharedBytes];
unsigned shared_end;
std::map<int, unsigned> static_arrays;

struct Cell {
  Mark write, read;
  enum { kOutside, kUnwritten, kInFlight, kWritten, kFenced } state;
};
Cell cells[kSharedBytes / kGranule];
uint64_t barriers = 1, warp_barriers[32];

unsigned add_shared(unsigned bytes) {
  const unsigned start = shared_end + kGap;
  shared_end = (start + bytes + kGap - 1) / kGap * kGap;
  if (shared_end + kGap > kSharedBytes) fault("too much shared memory");
  for (unsigned at = start; at < start + bytes; at += kGranule) cells[at / kGranule].state = Cell::kUnwritten;
  std::memset(shared + start, 0xff, bytes);
  return start;
}

void access_shared(const Thread& thread, size_t start, size_t bytes, bool write) {
  const int warp = thread.id / 32;
  for (size_t at = start; at < start + bytes; at += kGranule) {
    Cell& cell = cells[at / kGranule];
    if (cell.state == Cell::kOutside) fault(write ? "shared write out of bounds" : "shared read out of bounds");
    if (!ordered(cell.write, thread) || (write && !ordered(cell.read, thread)))
      fault("race in shared memory: no barrier since another thread's access");
    if (!write && cell.state == Cell::kInFlight) fault("race in shared memory: read before the copy was awaited");
    if (!write && cell.state == Cell::kUnwritten) fault("race in shared memory: read before any write");
    Mark now = mark_of(thread);
    if (write) {
      cell.write = now, cell.state = Cell::kWritten;
      continue;
    }
    if (cell.read.barrier == barriers && cell.read.warp != warp) now.warp = now.thread = kSeveral;
    else if (!ordered(cell.read, thread)) now.thread = kSeveral;
    cell.read = now;
  }
}
}  // namespace

Mark mark_of(const Thread& thread) {
  return {barriers, warp_barriers[thread.id / 32], int(thread.id), int(thread.id / 32)};
}

bool ordered(const Mark& mark, const Thread& thread) {
  const int warp = thread.id / 32;
  return mark.barrier != barriers || mark.thread == int(thread.id) ||
         (mark.warp == warp && mark.warp_barrier != warp_barriers[warp]);
}

void* allocate(size_t bytes) {
  char* memory = static_cast<char*>(std::aligned_alloc(256, (bytes + 2 * kGap) / 256 * 256));
  std::memset(memory, 0xff, bytes);  // what nobody wrote reads as NaN
  device[memory] = {bytes, {}};
  return memory;
}

bool release(void* pointer) { return device.erase(static_cast<char*>(pointer)) && (std::free(pointer), true); }

bool is_device(const void* pointer, size_t bytes) {
  const char* start = static_cast<const char*>(pointer);
  auto next = device.upper_bound(start);
  return next != device.begin() && (--next, start + bytes <= next->first + next->second.bytes);
}

void begin_block(unsigned dynamic_bytes) {
  for (unsigned at = 0; at < shared_end; at += kGranule) cells[at / kGranule].state = Cell::kOutside;
  shared_end = 0;
  pass_barrier();
  next_block();
  static_arrays.clear();
  add_shared(dynamic_bytes);
}

void pass_barrier() { ++barriers; }
void pass_warp_barrier(unsigned warp) { ++warp_barriers[warp]; }

char* shared_pointer(uint64_t address) {
  if (address >= shared_end) fault("shared address out of bounds");
  return shared + address;
}

void access(const Thread& thread, const void* pointer, size_t bytes, bool write) {
  const char* start = static_cast<const char*>(pointer);
  if (size_t(start - thread.stack) < kStackBytes) return;
  if (size_t(start) % (bytes < 16 ? bytes : 16)) fault("misaligned access");
  if (size_t(start - shared) < kSharedBytes - bytes) return access_shared(thread, start - shared, bytes, write);
  if (!is_device(start, bytes)) fault(write ? "global write out of bounds" : "global read out of bounds");
  auto& [first, allocation] = *--device.upper_bound(start);
  if (write) allocation.writers.resize(allocation.bytes);
  if (!allocation.writers.empty()) access_global(thread, &allocation.writers[start - first], bytes, write);
}

void set_fenced(const void* pointer, size_t bytes) {
  const size_t start = static_cast<const char*>(pointer) - shared;
  for (size_t at = start; at < start + bytes; at += kGranule) cells[at / kGranule].state = Cell::kFenced;
}

bool is_fenced(const void* pointer) {
  return cells[(static_cast<const char*>(pointer) - shared) / kGranule].state == Cell::kFenced;
}

void begin_copy(const void* pointer, size_t bytes) {
  access(*self, pointer, bytes, true);
  const size_t start = static_cast<const char*>(pointer) - shared;
  for (size_t at = start; at < start + bytes; at += kGranule) cells[at / kGranule].state = Cell::kInFlight;
}
}  // namespace emu

using namespace emu;

void* emu_dynamic_shared(unsigned alignment) {
  if (alignment < kGap) fault("dynamic shared memory is not aligned for the swizzle");
  return shared + kGap;
}

uint64_t __cvta_generic_to_shared(const void* pointer) { return static_cast<const char*>(pointer) - shared; }

void* emu_static_shared(int id, unsigned bytes) {
  if (!static_arrays.count(id)) static_arrays[id] = add_shared(bytes);
  return shared + static_arrays[id];
}

extern "C" {
#define HOOKS(bytes)                                                                         \
  void __tsan_read##bytes(void* at) { access(*self, at, bytes, false); }                     \
  void __tsan_write##bytes(void* at) { access(*self, at, bytes, true); }                     \
  void __tsan_unaligned_read##bytes(void* at) { access(*self, at, bytes, false); }           \
  void __tsan_unaligned_write##bytes(void* at) { access(*self, at, bytes, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* at, size_t bytes) { access(*self, at, bytes, false); }
void __tsan_write_range(void* at, size_t bytes) { access(*self, at, bytes, true); }
void __tsan_init() {}
}
