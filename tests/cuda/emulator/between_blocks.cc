// Races in global memory. A thread may touch what another block of its launch wrote only after this chain:
// the write, a fence, a count on a counter, and an acquiring load of that counter which has seen that count.
// Within each of the two blocks, barriers must order the steps. A write after another thread's read is not checked.
#include <map>

#include "emulator.h"

namespace emu {
namespace {
constexpr uint32_t kNever = 0;

struct Write { size_t block; Mark mark; };
struct Fence { bool made; Mark mark; };
struct Count { size_t block; Fence fence; };
struct Sight { Fence fence; Mark mark; };  // another block's fence, and when this block saw its count

std::vector<Write> writes;  // of this launch
uint32_t first_write = kNever + 1;
size_t block;
std::map<const unsigned*, std::vector<Count>> counts;  // since each counter was last zero
std::map<unsigned, Fence> fences;                      // by thread
std::map<size_t, Sight> sights;                        // by the other block
std::map<const unsigned*, unsigned> polls;

bool is_visible(const Write& write, const Thread& thread) {
  if (write.block == block) return ordered(write.mark, thread);
  const auto sight = sights.find(write.block);
  if (sight == sights.end() || !ordered(sight->second.mark, thread)) return false;
  const Fence& fence = sight->second.fence;
  return fence.made && (write.mark.barrier < fence.mark.barrier ||
                        (write.mark.barrier == fence.mark.barrier && write.mark.thread == fence.mark.thread));
}

void need_counter(const unsigned* counter) {
  if (!is_device(counter, sizeof *counter)) fault("a counter is out of bounds");
}
}  // namespace

void begin_launch() { first_write += writes.size(), writes.clear(), counts.clear(); }
void next_block() { ++block, fences.clear(), sights.clear(), polls.clear(); }

void access_global(const Thread& thread, uint32_t* writers, size_t bytes, bool write) {
  for (size_t at = 0; at < bytes; ++at)
    if (writers[at] >= first_write && !is_visible(writes[writers[at] - first_write], thread))
      fault("race in global memory: nothing orders this after another thread's write");
  if (!write) return;
  for (size_t at = 0; at < bytes; ++at) writers[at] = first_write + writes.size();
  writes.push_back({block, mark_of(thread)});
}
}  // namespace emu

using namespace emu;

void __threadfence() { fences[self->id] = {true, mark_of(*self)}; }

unsigned atomicInc(unsigned* counter, unsigned last) {
  need_counter(counter);
  const unsigned before = *counter;
  if (before != counts[counter].size()) fault("a counter did not start at zero");
  counts[counter].push_back({block, fences[self->id]});
  if (before >= last) counts[counter].clear();
  *counter = counts[counter].size();
  return before;
}

// Each load sees one more count than the one before, so a thread that stops waiting early has not seen the rest.
extern "C" void ptx_ld_acquire_gpu_global_s32(Operand* o) {
  const unsigned* counter = reinterpret_cast<const unsigned*>(o[1].bits);
  need_counter(counter);
  const unsigned seen = polls[counter]++;
  if (seen > counts[counter].size()) fault("deadlock: a block waits for one that may not have started");
  if (seen) sights[counts[counter][seen - 1].block] = {counts[counter][seen - 1].fence, mark_of(*self)};
  *static_cast<int*>(o[0].target) = seen;
}
