/* Tensors in the GPU's memory: intermediate ones, inputs and outputs. */
#include "cuda_state.h"

#include <stdlib.h>

enum { WIDEST_LOAD = 16 };
static const size_t LARGEST_TENSOR = (size_t)8 << 30; /* kernels count blocks and tokens in 32 bits */

static bool fits(Frame* frame, size_t bytes) {
  if (bytes >= LARGEST_TENSOR) {
    fail(frame, BAD_INPUT, "a tensor would take %zu bytes, and on a GPU one must stay under 8 GiB; try smaller inputs", bytes);
  }
  return frame->status == OK;
}

/* GPU kernels never read past a tensor, so the slack that every block counts is not allocated. */
static bool allocate(Frame* frame, Block* block, size_t bytes) {
  CUdeviceptr data;
  if (!CUDA(frame, cuMemAlloc_v2, &data, bytes ? bytes : 1)) return false;
  *block = (Block){(void*)data, bytes + SLACK};
  return true;
}

void gpu_free(Gpu* gpu, Block* block) {
  if (block->data) gpu->driver.cuMemFree_v2((CUdeviceptr)block->data);
  *block = (Block){0};
}

bool device_grow(Frame* frame, Block* block, size_t bytes) {
  if (!fits(frame, bytes) || (block->data && !finish(frame))) return false; /* launches may still need the old one */
  size_t headroom = block->data ? (block->bytes - SLACK) / 4 * 5 : 0;       /* a decoder's tensors keep growing */
  gpu_free(gpu_of(frame), block);
  return allocate(frame, block, bytes > headroom || headroom >= LARGEST_TENSOR ? bytes : headroom);
}

void* gpu_reserve(Frame* frame, Block* block, size_t bytes) {
  return block->bytes >= bytes + SLACK || device_grow(frame, block, bytes) ? block->data : NULL;
}

void* sparsec_cuda_scratch(int64_t slot, int64_t bytes) {
  return gpu_reserve(current.frame, &lane_of(current.frame)->scratch[slot], bytes);
}

/* Kernels put them back to zero, so only new memory is cleared, and a graph needs no node for it. */
void* sparsec_cuda_counters(int64_t count) {
  Frame* frame = current.frame;
  Lane* lane = lane_of(frame);
  Block* block = &lane->counters;
  size_t bytes = count * sizeof(uint32_t);
  if (block->bytes < bytes + SLACK && device_grow(frame, block, bytes) &&
      !CUDA(frame, cuMemsetD8Async, (CUdeviceptr)block->data, 0, block->bytes - SLACK, lane->stream)) {
    gpu_free(gpu_of(frame), block);
  }
  return block->data;
}

void device_copy(Frame* frame, void* to, const void* from, size_t bytes) {
  if (bytes && flush(frame)) {
    CUDA(frame, cuMemcpyDtoDAsync_v2, (CUdeviceptr)to, (CUdeviceptr)from, bytes, lane_of(frame)->stream);
  }
}

static bool start_reading(Frame* frame, void* host, const void* from, size_t bytes) {
  return flush(frame) && (!bytes || CUDA(frame, cuMemcpyDtoHAsync_v2, host, (CUdeviceptr)from, bytes, lane_of(frame)->stream));
}

void device_read(Frame* frame, void* host, const void* from, size_t bytes) {
  if (start_reading(frame, host, from, bytes)) finish(frame);
}

void* device_input(Frame* frame, int64_t slot, void* data, Location location, size_t bytes) {
  if (!fits(frame, bytes)) return NULL;
  if (location == ON_DEVICE) lane_of(frame)->outputs_stay = true;
  if (location == ON_DEVICE && bytes && (uintptr_t)data % WIDEST_LOAD == 0) return data;
  void* copy = reserve_slot(frame, slot, bytes);
  if (!copy || !bytes) return copy;
  if (location == ON_DEVICE) {
    device_copy(frame, copy, data, bytes);
  } else {
    CUDA(frame, cuMemcpyHtoDAsync_v2, (CUdeviceptr)copy, data, bytes, lane_of(frame)->stream);
  }
  return copy;
}

void* device_output(Frame* frame, int64_t output, size_t bytes) {
  Lane* lane = lane_of(frame);
  if (!lane->outputs_stay) return gpu_reserve(frame, &lane->outputs[output], bytes);
  if (fits(frame, bytes)) succeeded(frame, "cuMemAlloc", lend(frame->module, bytes, lane->stream, &frame->outputs[output]));
  return frame->outputs[output];
}

void* device_deliver(Frame* frame, int64_t output, const void* data, size_t bytes, Location* location) {
  if (lane_of(frame)->outputs_stay) {
    *location = ON_DEVICE;
    if (!frame->outputs[output] && device_output(frame, output, bytes)) device_copy(frame, frame->outputs[output], data, bytes);
  } else if ((frame->outputs[output] = allocate_output(frame->module, output, bytes))) {
    start_reading(frame, frame->outputs[output], data, bytes);
  }
  return frame->outputs[output];
}

void device_discard(Frame* frame, void* output) {
  if (output && lane_of(frame)->outputs_stay) {
    sparsec_module_release_after(frame->module, output, NULL, 0);
  } else {
    free(output);
  }
}
