/* An NVIDIA GPU as a device: what the cuda_*.c files share. */
#ifndef SPARSEC_CUDA_STATE_H
#define SPARSEC_CUDA_STATE_H

#include "module.h"

#include <pthread.h>
#include <unistd.h>

#include "cuda_driver.h"

enum { GPU_SCRATCH_BLOCKS = 3, KEPT_PROGRAMS = 16, MOST_ARGUMENTS = 500 };

typedef struct {
  const char* name;
  unsigned threads, shared_bytes;
} KernelEntry;

/* The compiler generates this. */
typedef struct {
  const void* fatbin;
  const char* architectures;
  int toolkit; /* as cuDriverGetVersion counts: 13000 is 13.0 */
  int kernel_count;
  const KernelEntry* kernels;
  const char* const* messages; /* for the values that kernels refuse */
} Image;
extern const Image sparsec_cuda_image;

typedef struct Loan Loan;

typedef struct {
  Driver driver;
  pid_t process; /* the one that may call it */
  int device;
  CUcontext context;
  CUmodule code;
  CUdeviceptr weights;
  pthread_mutex_t loans_lock;
  Loan* loans;
  CUfunction functions[];
} Gpu;

/* Launches in order. Each is its kernel's number, its blocks, its count of arguments, and a word for each argument. */
typedef struct {
  int64_t* words;
  size_t length, capacity, launches;
  CUgraph graph;
  CUgraphNode* nodes; /* one for each launch */
  CUgraphExec executable;
  uint64_t last_run;
} Program;

/* The GPU's side of a frame. */
typedef struct {
  CUstream stream;
  Program pending, kept[KEPT_PROGRAMS];
  uint64_t runs;
  int64_t blocks, argument_count, arguments[MOST_ARGUMENTS]; /* of the next launch */
  Block scratch[GPU_SCRATCH_BLOCKS];
  Block counters; /* all zero between launches */
  Block refusal; /* two words: 1 + a message's number, and the value */
  bool may_refuse, outputs_stay;
  Block cache_filler;
  CUevent events[2];
  double clock;
  Block outputs[];
} Lane;

static inline Gpu* gpu_of(const Frame* frame) { return frame->module->device; }
static inline Lane* lane_of(const Frame* frame) { return frame->device; }

/* The driver's threads and locks do not survive a fork, so a child never calls it. */
static inline bool is_forked(const Gpu* gpu) { return gpu->process != getpid(); }

/* Call the driver. The result says whether it worked; if not, the frame has failed. */
#define CUDA(frame, name, ...) succeeded(frame, #name, gpu_of(frame)->driver.name(__VA_ARGS__))

/* cuda_open.c */
CUresult enter_context(Gpu* gpu);
void leave_context(Gpu* gpu);
bool succeeded(Frame* frame, const char* function, CUresult result);

/* cuda_memory.c. All need the context. */
void* gpu_reserve(Frame* frame, Block* block, size_t bytes);
void gpu_free(Gpu* gpu, Block* block);

/* cuda_loans.c. The first two need the context. */
CUresult lend(Module* module, size_t bytes, CUstream writer, void** data);
void free_loans(Gpu* gpu, bool held_too);
void sparsec_module_release_after(Module* module, void* output, const int64_t* streams, int64_t count);

/* cuda_launches.c */
bool flush(Frame* frame);  /* hand the pending launches to the stream */
bool finish(Frame* frame); /* and wait for them */
void forget_program(Gpu* gpu, Program* program);

#endif
