/* The CPU as a device: kernels read the caller's inputs and write its outputs in place. */
#include "module.h"

#include <stdlib.h>
#include <string.h>

/* Here, since only a CPU's kernels can write the caller's memory. */
int sparsec_module_run_into(Module* module, const int64_t* request, int64_t* reply, const Destination* into) {
  return run_into(module, request, reply, into);
}

void device_open(Module* module, Frame* report) {}

void device_close(Module* module) {}

void device_trim(Module* module) {}

void device_forget(Frame* frame) {
  for (int64_t slot = 0; slot < frame->module->layout.slots; slot++) block_free(&frame->slots[slot]);
}

void device_run(Frame* frame) { sparsec_main(frame->cells); }

bool device_grow(Frame* frame, Block* slot, size_t bytes) { return block_grow(slot, bytes); }

/* Only an input that ends too near a page's edge is copied. */
void* device_input(Frame* frame, int64_t slot, void* data, Location location, size_t bytes) {
  if (location != ON_HOST) {
    fail(frame, BAD_INPUT, "this module runs on the CPU, but an input is on another device");
    return NULL;
  }
  if (has_slack(data, bytes)) return data;
  void* copy = reserve_slot(frame, slot, bytes);
  return copy && bytes > 0 ? memcpy(copy, data, bytes) : copy;
}

void* device_output(Frame* frame, int64_t output, size_t bytes) {
  return frame->outputs[output] = allocate_output(frame->module, output, bytes);
}

void* device_deliver(Frame* frame, int64_t output, const void* data, size_t bytes, Location* location) {
  if (frame->outputs[output]) return frame->outputs[output];
  void* copy = device_output(frame, output, bytes);
  return copy ? memcpy(copy, data, bytes) : NULL;
}

void device_discard(Frame* frame, void* output) { free(output); }

void device_copy(Frame* frame, void* to, const void* from, size_t bytes) { memcpy(to, from, bytes); }

void device_read(Frame* frame, void* host, const void* from, size_t bytes) { memcpy(host, from, bytes); }

double device_clock(Frame* frame) { return seconds_now(); }
