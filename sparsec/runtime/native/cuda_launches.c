/* Runs a call on the GPU.
 *
 * The host function only writes its launches down. A list whose kernels and grids have come before is run as one CUDA
 * graph, and any other launch by launch. Nodes whose arguments differ are updated first, so a graph is never stale.
 */
#include "cuda_state.h"

#include <stdlib.h>
#include <string.h>

enum { KERNEL, BLOCKS, ARGUMENT_COUNT, ARGUMENTS }; /* the words of a launch */

int sparsec_fail(const char* message, int64_t value);

int sparsec_cuda_grid(int64_t blocks) {
  Lane* lane = lane_of(current.frame);
  lane->blocks = blocks;
  lane->argument_count = 0;
  if (blocks < 0 || blocks > INT32_MAX) fail(current.frame, BAD_INPUT, "the inputs are too large for one launch on a GPU");
  return 0;
}

int sparsec_cuda_argument(int64_t word) {
  Lane* lane = lane_of(current.frame);
  lane->arguments[lane->argument_count++] = word;
  return 0;
}

int sparsec_cuda_launch(int64_t kernel) {
  Frame* frame = current.frame;
  Lane* lane = lane_of(frame);
  Program* program = &lane->pending;
  if (frame->status != OK || lane->blocks == 0) return 0;
  size_t length = program->length + ARGUMENTS + lane->argument_count;
  if (length > program->capacity) {
    int64_t* words = realloc(program->words, 2 * length * sizeof(int64_t));
    if (!words) return fail(frame, NO_MEMORY, "out of memory");
    program->words = words;
    program->capacity = 2 * length;
  }
  int64_t* launch = program->words + program->length;
  launch[KERNEL] = kernel;
  launch[BLOCKS] = lane->blocks;
  launch[ARGUMENT_COUNT] = lane->argument_count;
  memcpy(launch + ARGUMENTS, lane->arguments, lane->argument_count * sizeof(int64_t));
  program->length = length;
  program->launches++;
  return 0;
}

/* Where a kernel reports a value that it cannot use. */
void* sparsec_cuda_refusal(void) {
  Frame* frame = current.frame;
  Lane* lane = lane_of(frame);
  if (!lane->may_refuse && gpu_reserve(frame, &lane->refusal, 2 * sizeof(int64_t))) {
    lane->may_refuse = CUDA(frame, cuMemsetD8Async, (CUdeviceptr)lane->refusal.data, 0, 2 * sizeof(int64_t), lane->stream);
  }
  return lane->refusal.data;
}

static size_t words_of(const int64_t* launch) { return ARGUMENTS + launch[ARGUMENT_COUNT]; }

/* The result points into `pointers`, and they into the launch. */
static CUDA_KERNEL_NODE_PARAMS_v2 describe(Frame* frame, int64_t* launch, void** pointers) {
  const KernelEntry* kernel = &sparsec_cuda_image.kernels[launch[KERNEL]];
  /* The driver reads as many bytes as the parameter has, and a word's low bytes come first. */
  for (int64_t number = 0; number < launch[ARGUMENT_COUNT]; number++) pointers[number] = launch + ARGUMENTS + number;
  return (CUDA_KERNEL_NODE_PARAMS_v2){gpu_of(frame)->functions[launch[KERNEL]], (unsigned)launch[BLOCKS], 1, 1,
                                      kernel->threads, 1, 1, kernel->shared_bytes, pointers};
}

static bool launch_each(Frame* frame, const Program* program) {
  void* pointers[MOST_ARGUMENTS];
  for (size_t at = 0; at < program->length; at += words_of(program->words + at)) {
    CUDA_KERNEL_NODE_PARAMS_v2 node = describe(frame, program->words + at, pointers);
    if (!CUDA(frame, cuLaunchKernel, node.func, node.gridDimX, 1, 1, node.blockDimX, 1, 1, node.sharedMemBytes,
              lane_of(frame)->stream, pointers, NULL)) {
      return false;
    }
  }
  return true;
}

/* Each launch comes after the one before. */
static bool build_graph(Frame* frame, Program* program) {
  void* pointers[MOST_ARGUMENTS];
  CUgraphNode* next = program->nodes = calloc(program->launches, sizeof(CUgraphNode));
  if (!next) fail(frame, NO_MEMORY, "out of memory");
  if (!next || !CUDA(frame, cuGraphCreate, &program->graph, 0)) return false;
  for (size_t at = 0; at < program->length; at += words_of(program->words + at), next++) {
    CUDA_KERNEL_NODE_PARAMS_v2 node = describe(frame, program->words + at, pointers);
    if (!CUDA(frame, cuGraphAddKernelNode_v2, next, program->graph, at ? next - 1 : NULL, at > 0, &node)) return false;
  }
  return CUDA(frame, cuGraphInstantiateWithFlags, &program->executable, program->graph, 0);
}

/* A launch of the graph that is already queued keeps the arguments that it had. */
static bool take_arguments(Frame* frame, Program* kept, const Program* from) {
  void* pointers[MOST_ARGUMENTS];
  for (size_t at = 0, number = 0; at < kept->length; at += words_of(kept->words + at), number++) {
    size_t bytes = words_of(kept->words + at) * sizeof(int64_t);
    if (!memcmp(kept->words + at, from->words + at, bytes)) continue;
    CUDA_KERNEL_NODE_PARAMS_v2 node = describe(frame, memcpy(kept->words + at, from->words + at, bytes), pointers);
    if (kept->executable && !CUDA(frame, cuGraphExecKernelNodeSetParams_v2, kept->executable, kept->nodes[number], &node)) {
      return false;
    }
  }
  return true;
}

static bool run_as_graph(Frame* frame, Program* kept, const Program* pending) {
  if (take_arguments(frame, kept, pending) && (kept->executable || build_graph(frame, kept))) {
    return CUDA(frame, cuGraphLaunch, kept->executable, lane_of(frame)->stream);
  }
  forget_program(gpu_of(frame), kept);
  return false;
}

static bool have_same_grids(const Program* one, const Program* other) {
  if (one->length != other->length) return false;
  for (size_t at = 0; at < one->length; at += words_of(one->words + at)) {
    if (memcmp(one->words + at, other->words + at, ARGUMENTS * sizeof(int64_t))) return false;
  }
  return true;
}

void forget_program(Gpu* gpu, Program* program) {
  if (program->executable) gpu->driver.cuGraphExecDestroy(program->executable);
  if (program->graph) gpu->driver.cuGraphDestroy(program->graph);
  free(program->nodes);
  free(program->words);
  *program = (Program){0};
}

static void drop_pending(Lane* lane) { lane->pending.length = lane->pending.launches = 0; }

bool flush(Frame* frame) {
  Lane* lane = lane_of(frame);
  Program *pending = &lane->pending, *oldest = lane->kept;
  if (frame->status != OK || pending->launches < 2) {
    bool issued = frame->status == OK && launch_each(frame, pending);
    drop_pending(lane);
    return issued;
  }
  for (Program* kept = lane->kept; kept < lane->kept + KEPT_PROGRAMS; kept++) {
    if (have_same_grids(kept, pending)) {
      kept->last_run = ++lane->runs;
      bool launched = run_as_graph(frame, kept, pending);
      drop_pending(lane);
      return launched;
    }
    if (kept->last_run < oldest->last_run) oldest = kept;
  }
  forget_program(gpu_of(frame), oldest);
  *oldest = *pending;
  *pending = (Program){0};
  oldest->last_run = ++lane->runs;
  return launch_each(frame, oldest);
}

bool finish(Frame* frame) {
  bool flushed = flush(frame);
  return CUDA(frame, cuStreamSynchronize, lane_of(frame)->stream) && flushed;
}

/* Counts only the time that kernels take. Filling the L2 cache first makes their weights cold, and keeps the GPU
 * busy while the launches are queued. */
double device_clock(Frame* frame) {
  Lane* lane = lane_of(frame);
  int cache_bytes;
  float milliseconds;
  if (!lane->pending.launches || frame->status != OK ||
      !CUDA(frame, cuDeviceGetAttribute, &cache_bytes, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, gpu_of(frame)->device)) {
    return lane->clock;
  }
  size_t bytes = 4 * (size_t)cache_bytes;
  for (int at = 0; at < 2; at++) {
    if (!lane->events[at] && !CUDA(frame, cuEventCreate, &lane->events[at], CU_EVENT_DEFAULT)) return lane->clock;
  }
  if (gpu_reserve(frame, &lane->cache_filler, bytes) &&
      CUDA(frame, cuMemsetD8Async, (CUdeviceptr)lane->cache_filler.data, 0, bytes, lane->stream) &&
      CUDA(frame, cuEventRecord, lane->events[0], lane->stream) && flush(frame) &&
      CUDA(frame, cuEventRecord, lane->events[1], lane->stream) && finish(frame) &&
      CUDA(frame, cuEventElapsedTime, &milliseconds, lane->events[0], lane->events[1])) {
    lane->clock += 1e-3 * milliseconds;
  }
  return lane->clock;
}

static void run_in_context(Frame* frame, Lane* lane) {
  /* Such a stream waits for the default stream, on which DLPack producers order their tensors. */
  if (!lane->stream && !CUDA(frame, cuStreamCreate, &lane->stream, CU_STREAM_DEFAULT)) return;
  lane->may_refuse = lane->outputs_stay = false;
  lane->clock = 1; /* a mark of zero means that a kernel did not run */
  sparsec_main(frame->cells);
  int64_t refusal[2] = {0};
  if (lane->may_refuse) device_read(frame, refusal, lane->refusal.data, sizeof refusal);
  finish(frame);
  if (refusal[0]) sparsec_fail(sparsec_cuda_image.messages[refusal[0] - 1], refusal[1]);
}

void device_run(Frame* frame) {
  if (!frame->device) frame->device = calloc(1, sizeof(Lane) + frame->module->layout.outputs * sizeof(Block));
  if (!frame->device) {
    fail(frame, NO_MEMORY, "out of memory");
  } else if (is_forked(gpu_of(frame))) {
    fail(frame, DEVICE_FAULT, "this module was opened before a fork, which CUDA does not survive; start workers with spawn");
  } else if (succeeded(frame, "cuCtxPushCurrent", enter_context(gpu_of(frame)))) {
    run_in_context(frame, lane_of(frame));
    leave_context(gpu_of(frame));
  }
}
