/* Outputs that stay on the GPU. Once its owner has let go of one, a later call may take its memory.
 *
 * That keeps the addresses in a CUDA graph right, and spares the call an allocation. The owner's own kernels may still
 * be waiting to read it, so an event marks each of the owner's streams, and the next writer's stream waits for those.
 */
#include "cuda_state.h"

#include <stdlib.h>

enum { MOST_READERS = 8, IDLE_FOR_EACH_OUTPUT = 4, ANY_STREAM = -1 };
enum { UNTOLD_STREAM = -1, DEFAULT_STREAM = 1, THREADS_STREAM = 2 }; /* as DLPack numbers them */

struct Loan {
  Loan* next;
  Block block;
  bool held;
  int readers; /* events that are recorded, or ANY_STREAM */
  CUevent events[MOST_READERS];
};

void free_loans(Gpu* gpu, bool held_too) {
  for (Loan** place = &gpu->loans; *place;) {
    Loan* loan = *place;
    if (loan->held && !held_too) {
      place = &loan->next;
      continue;
    }
    *place = loan->next;
    if (loan->readers == ANY_STREAM) gpu->driver.cuCtxSynchronize();
    for (int at = 0; at < MOST_READERS && loan->events[at]; at++) {
      if (at < loan->readers) gpu->driver.cuEventSynchronize(loan->events[at]);
      gpu->driver.cuEventDestroy_v2(loan->events[at]);
    }
    gpu->driver.cuStreamSynchronize(NULL);
    gpu_free(gpu, &loan->block);
    free(loan);
  }
}

/* Freeing makes the driver wait for the whole context, so idle memory stays until there is much of it. */
static Loan* new_loan(Frame* frame, size_t bytes, int64_t idle) {
  Gpu* gpu = gpu_of(frame);
  CUdeviceptr data;
  if (idle > IDLE_FOR_EACH_OUTPUT * frame->module->layout.outputs) free_loans(gpu, false);
  if (gpu->driver.cuMemAlloc_v2(&data, bytes)) {
    free_loans(gpu, false);
    if (!CUDA(frame, cuMemAlloc_v2, &data, bytes)) return NULL;
  }
  Loan* loan = malloc(sizeof(Loan));
  if (!loan) {
    gpu->driver.cuMemFree_v2(data);
    return NULL;
  }
  *loan = (Loan){gpu->loans, {(void*)data, bytes}};
  return gpu->loans = loan;
}

void* lend(Frame* frame, size_t bytes) {
  Gpu* gpu = gpu_of(frame);
  int64_t idle = 0;
  bytes = bytes ? bytes : 1;
  pthread_mutex_lock(&gpu->loans_lock);
  Loan* loan = gpu->loans;
  for (; loan && (loan->held || loan->block.bytes < bytes || loan->block.bytes > 2 * bytes); loan = loan->next) {
    idle += !loan->held;
  }
  if (!loan) loan = new_loan(frame, bytes + bytes / 8, idle);
  if (loan) loan->held = true;
  pthread_mutex_unlock(&gpu->loans_lock);
  if (!loan) return NULL;
  if (loan->readers == ANY_STREAM) CUDA(frame, cuCtxSynchronize);
  for (int at = 0; at < loan->readers; at++) CUDA(frame, cuStreamWaitEvent, lane_of(frame)->stream, loan->events[at], 0);
  return loan->block.data;
}

/* A module's streams wait for the default one anyway, and that one waits for every thread's own. */
static int mark_readers(Gpu* gpu, Loan* loan, const int64_t* streams, int64_t count) {
  int readers = 0;
  for (int64_t at = 0; at < count; at++) {
    if (streams[at] == DEFAULT_STREAM) continue;
    if (streams[at] == UNTOLD_STREAM || readers == MOST_READERS) return ANY_STREAM;
    CUevent* event = &loan->events[readers++];
    if ((!*event && gpu->driver.cuEventCreate(event, CU_EVENT_DISABLE_TIMING)) ||
        gpu->driver.cuEventRecord(*event, streams[at] == THREADS_STREAM ? NULL : (CUstream)streams[at])) {
      return ANY_STREAM;
    }
  }
  return readers;
}

/* Give back an output, which only the work that is queued on these streams may still use. */
void sparsec_module_release_after(Module* module, void* output, const int64_t* streams, int64_t count) {
  Gpu* gpu = module->device;
  if (enter_context(gpu)) return; /* after a fork, the lock may have been held */
  pthread_mutex_lock(&gpu->loans_lock);
  for (Loan* loan = gpu->loans; loan; loan = loan->next) {
    if (loan->block.data != output) continue;
    loan->readers = mark_readers(gpu, loan, streams, count);
    loan->held = false;
  }
  pthread_mutex_unlock(&gpu->loans_lock);
  leave_context(gpu);
}

void sparsec_module_release(Module* module, void* output) {
  sparsec_module_release_after(module, output, &(int64_t){UNTOLD_STREAM}, 1);
}

/* Copy an output to the host. The result is the driver's. */
int sparsec_module_fetch(Module* module, void* host, const void* output, int64_t bytes) {
  Gpu* gpu = module->device;
  CUresult result = enter_context(gpu);
  if (result) return (int)result;
  result = gpu->driver.cuMemcpyDtoHAsync_v2(host, (CUdeviceptr)output, bytes, NULL);
  if (!result) result = gpu->driver.cuStreamSynchronize(NULL);
  leave_context(gpu);
  return (int)result;
}
