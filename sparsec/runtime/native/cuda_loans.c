/* Outputs and caches that stay on the GPU. Once its owner has let go of one, a later call may take its memory.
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
static CUresult add_loan(Module* module, size_t bytes, int64_t idle) {
  Gpu* gpu = module->device;
  CUdeviceptr data;
  Loan* loan = malloc(sizeof(Loan));
  if (!loan) return CUDA_ERROR_OUT_OF_MEMORY;
  if (idle > IDLE_FOR_EACH_OUTPUT * module->layout.outputs) free_loans(gpu, false);
  CUresult result = gpu->driver.cuMemAlloc_v2(&data, bytes);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    free_loans(gpu, false);
    result = gpu->driver.cuMemAlloc_v2(&data, bytes);
  }
  if (result) return free(loan), result;
  *loan = (Loan){gpu->loans, {(void*)data, bytes}};
  gpu->loans = loan;
  return 0;
}

CUresult lend(Module* module, size_t bytes, CUstream writer, void** data) {
  Gpu* gpu = module->device;
  int64_t idle = 0;
  bytes = bytes ? bytes : 1;
  pthread_mutex_lock(&gpu->loans_lock);
  Loan* loan = gpu->loans;
  for (; loan && (loan->held || loan->block.bytes < bytes || loan->block.bytes > 2 * bytes); loan = loan->next) {
    idle += !loan->held;
  }
  CUresult result = loan ? 0 : add_loan(module, bytes + bytes / 8, idle);
  if (!result) (loan = loan ? loan : gpu->loans)->held = true;
  pthread_mutex_unlock(&gpu->loans_lock);
  if (result) return result;
  *data = loan->block.data;
  if (loan->readers == ANY_STREAM) result = gpu->driver.cuCtxSynchronize();
  for (int at = 0; !result && at < loan->readers; at++) result = gpu->driver.cuStreamWaitEvent(writer, loan->events[at], 0);
  return result;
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

/* Memory for a cache of `runs` runs of `pitch` bytes, or NULL. Each begins with `kept` bytes of the old cache's.
 * It is given back like an output. */
void* sparsec_module_grow_cache(Module* module, const char* old, int64_t old_pitch, int64_t pitch, int64_t runs, int64_t kept) {
  Gpu* gpu = module->device;
  void* data = NULL;
  if (enter_context(gpu)) return NULL;
  CUresult result = lend(module, runs * pitch, NULL, &data);
  for (int64_t run = 0; !result && kept && run < runs; run++) {
    result = gpu->driver.cuMemcpyDtoDAsync_v2((CUdeviceptr)data + run * pitch, (CUdeviceptr)old + run * old_pitch, kept, NULL);
  }
  if (!result) result = gpu->driver.cuStreamSynchronize(NULL);
  leave_context(gpu);
  if (result) sparsec_module_release_after(module, data, NULL, 0);
  return result ? NULL : data;
}

void device_trim(Module* module) {
  Gpu* gpu = module->device;
  if (enter_context(gpu)) return;
  pthread_mutex_lock(&gpu->loans_lock);
  free_loans(gpu, false);
  pthread_mutex_unlock(&gpu->loans_lock);
  leave_context(gpu);
}
