/* Host memory that grows on demand and is then kept, so that a call in the steady state allocates nothing. */
#include "module.h"

#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MAPPED_FROM = 64 << 10, HUGE_PAGE = 2 << 20 };

static size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

bool has_slack(const void* data, size_t bytes) {
  uintptr_t last = (uintptr_t)data + bytes - 1;
  return bytes > 0 && last / SMALLEST_PAGE == (last + SLACK) / SMALLEST_PAGE;
}

void block_free(Block* block) {
  if (block->bytes >= MAPPED_FROM) {
    munmap(block->data, block->bytes);
  } else {
    free(block->data);
  }
  *block = (Block){0};
}

/* Large blocks are mapped, so that closing a module gives them back to the system. */
static void* allocate_zeros(size_t bytes) {
  if (bytes < MAPPED_FROM) {
    void* data = aligned_alloc(ALIGNMENT, bytes);
    return data ? memset(data, 0, bytes) : NULL;
  }
  void* data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return NULL;
  if (bytes >= HUGE_PAGE) madvise(data, bytes, MADV_HUGEPAGE);
  return data;
}

bool block_grow(Block* block, size_t bytes) {
  if (bytes > SIZE_MAX / 2) return false;
  if (block->bytes >= bytes + SLACK) return true;
  /* A decoder's tensors grow a little with every call. */
  size_t headroom = block->bytes + block->bytes / 4;
  size_t wanted = bytes + SLACK > headroom ? bytes + SLACK : headroom;
  wanted = round_up(wanted, ALIGNMENT);
  block_free(block);
  void* data = allocate_zeros(wanted);
  if (data) *block = (Block){data, wanted};
  return data != NULL;
}

/* malloc returns large blocks to the system, and faulting them in again can cost as much as computing them. */
void* allocate_output(Module* module, int64_t output, size_t bytes) {
  size_t wanted = bytes + SLACK;
  void* spare = bytes < MAPPED_FROM ? NULL : atomic_exchange(&module->spares[output], NULL);
  if (spare) {
    size_t room = malloc_usable_size(spare);
    if (wanted <= room && room <= 4 * wanted) return spare;
    if (room < wanted) wanted += wanted / 4;
    free(spare);
  }
  char* data = aligned_alloc(ALIGNMENT, round_up(wanted, ALIGNMENT));
  if (data && bytes >= 2 * HUGE_PAGE) {
    char* first_page = (char*)round_up((uintptr_t)data, getpagesize());
    madvise(first_page, data + bytes - first_page, MADV_HUGEPAGE);
  }
  return data;
}

void scratch_free(Scratch* scratch) {
  for (int at = 0; at < SCRATCH_BLOCKS; at++) block_free(&scratch->blocks[at]);
}

static void* take_scratch(int device_type, int device_id, uint64_t bytes, int type_code, int type_bits) {
  Scratch* scratch = current.scratch;
  int at = __builtin_ffsll((long long)~scratch->taken) - 1;
  if (at < 0 || !block_grow(&scratch->blocks[at], bytes)) {
    fail(current.frame, NO_MEMORY, "out of memory for %zu bytes of a kernel's scratch", (size_t)bytes);
    return NULL;
  }
  scratch->taken |= UINT64_C(1) << at;
  return scratch->blocks[at].data;
}

static int return_scratch(int device_type, int device_id, void* data) {
  Scratch* scratch = current.scratch;
  for (int at = 0; at < SCRATCH_BLOCKS; at++) {
    if (scratch->blocks[at].data == data) {
      scratch->taken &= ~(UINT64_C(1) << at);
      return 0;
    }
  }
  return -1;
}

/* TVM's generated code calls through these. */
void* (*__TVMBackendAllocWorkspace)(int, int, uint64_t, int, int) = take_scratch;
int (*__TVMBackendFreeWorkspace)(int, int, void*) = return_scratch;
