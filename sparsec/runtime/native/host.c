/* What the generated host function and the kernels call.
 *
 * The host function has no early return. Once a call has failed, these functions do nothing and no kernel runs.
 */
#include "module.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static const int64_t TOO_LARGE = INT64_C(1) << 56;

/* A product of sizes that cannot overflow, and is negative if either is. */
int64_t sparsec_times(int64_t first, int64_t second) {
  int64_t product;
  if (first < 0 || second < 0) return -1;
  return __builtin_mul_overflow(first, second, &product) || product > TOO_LARGE ? TOO_LARGE : product;
}

static bool can_hold(Frame* frame, int64_t bytes) {
  if (bytes < 0) fail(frame, BAD_INPUT, "the inputs are too small for this model: a tensor would have a negative size");
  return frame->status == OK;
}

static void* checked(Frame* frame, void* data, int64_t bytes) {
  if (!data) fail(frame, NO_MEMORY, "out of memory for a tensor of %" PRId64 " bytes; try smaller inputs", bytes);
  return data;
}

void* reserve_slot(Frame* frame, int64_t slot, int64_t bytes) {
  if (!can_hold(frame, bytes)) return NULL;
  Block* block = &frame->slots[slot];
  if (block->bytes >= (size_t)bytes + SLACK) return block->data;
  return checked(frame, device_grow(frame, block, bytes) ? block->data : NULL, bytes);
}

void* sparsec_reserve(int64_t slot, int64_t bytes) { return reserve_slot(current.frame, slot, bytes); }

void* sparsec_input(int64_t slot, void* data, int64_t location, int64_t bytes) {
  Frame* frame = current.frame;
  return can_hold(frame, bytes) ? device_input(frame, slot, data, (Location)location, bytes) : NULL;
}

void* sparsec_output(int64_t output, int64_t bytes) {
  Frame* frame = current.frame;
  return can_hold(frame, bytes) ? checked(frame, device_output(frame, output, bytes), bytes) : NULL;
}

/* For an output whose sizes are in the reply, which starts at the given cell, before its kernel runs. */
void* sparsec_sized_output(int64_t output, int64_t cell, int64_t bytes) {
  Frame* frame = current.frame;
  const Destination* into = frame->into;
  void* data = into && can_hold(frame, bytes) ? into->provide(into->context, output, frame->cells + cell + 2) : NULL;
  if (!data || (uintptr_t)data % ALIGNMENT || !has_slack(data, bytes)) return sparsec_output(output, bytes);
  frame->cells[cell] = (int64_t)data;
  frame->cells[cell + 1] = PROVIDED;
  return data;
}

/* Write an output's address and location into the reply, which starts at the given cell. */
int64_t sparsec_deliver(int64_t output, int64_t cell, const void* data, int64_t bytes) {
  Frame* frame = current.frame;
  if (!can_hold(frame, bytes)) return 0;
  if (frame->cells[cell + 1] == PROVIDED && frame->cells[cell] == (int64_t)data) return 0;
  Location location = ON_HOST;
  frame->cells[cell] = (int64_t)checked(frame, device_deliver(frame, output, data, bytes, &location), bytes);
  frame->cells[cell + 1] = location;
  return 0;
}

int64_t sparsec_copy(void* to, const void* from, int64_t bytes) {
  if (current.frame->status == OK) device_copy(current.frame, to, from, bytes);
  return 0;
}

/* An integer or a bool of a tensor. Every supported processor is little-endian. */
int64_t sparsec_read(const void* from, int64_t bytes) {
  int64_t value = 0;
  if (may_go_on(current.frame)) device_read(current.frame, &value, from, bytes);
  return value;
}

/* Of so many positions, how many of the last the caller wants logits for. */
int64_t sparsec_wanted(int64_t positions) { return positions < current.frame->last ? positions : current.frame->last; }

/* Whether a loop may take another step. */
int64_t sparsec_running(void) { return may_go_on(current.frame); }

/* What a random operator hashes. Seeded draws are numbered by call, so that concurrent calls cannot mix theirs. */
int64_t sparsec_draw(int64_t seeded) {
  Frame* frame = current.frame;
  uint64_t draw = 0;
  if (frame->module->draws_held || frame->status != OK) return 0;
  if (seeded) {
    if (!frame->draw) frame->draw = ++frame->module->seeded_calls << 26;
    draw = ++frame->draw;
  } else if (getentropy(&draw, sizeof draw)) {
    fail(frame, DEVICE_FAULT, "the system gives no random numbers");
  }
  return (int64_t)(draw % (UINT64_C(1) << 62));
}

/* Every draw is 0 from now on, so that verification can give onnxruntime the same numbers. */
void sparsec_module_hold_draws(Module* module) { module->draws_held = true; }

/* A word of the fed initializers. The address of one that is not fed is 0. */
int64_t sparsec_override(int64_t word) { return current.frame->overrides ? current.frame->overrides[word] : 0; }

/* Whether to run this program. The first is for calls that feed no initializer, and each other follows a misfit. */
int64_t sparsec_attempt(int64_t program) {
  Frame* frame = current.frame;
  Status refused = BAD_INPUT;
  if (program == (frame->overrides != NULL)) return 1;
  if (!frame->misfit || !atomic_compare_exchange_strong(&frame->status, &refused, OK)) return 0;
  frame->misfit = false;
  frame->retried = true;
  for (int64_t output = 0; output < frame->module->layout.outputs; output++) {
    device_discard(frame, frame->outputs[output]);
    frame->outputs[output] = NULL;
  }
  return 1;
}

/* Whether to run the next kernel. */
int64_t sparsec_begin(int64_t kernel, int64_t result_bytes) {
  Frame* frame = current.frame;
  if (!may_go_on(frame) || result_bytes == 0) return 0;
  if (frame->marks) frame->kernel_began = device_clock(frame);
  return 1;
}

int64_t sparsec_end(int64_t kernel, int result) {
  Frame* frame = current.frame;
  if (result != 0) fail(frame, DEVICE_FAULT, "kernel %" PRId64 " failed", kernel);
  if (!frame->marks) return 0;
  double* mark = &frame->marks[2 * kernel];
  if (mark[1] == 0) mark[0] = mark[1] = frame->kernel_began; /* in a loop, later runs only add their time */
  mark[1] += device_clock(frame) - frame->kernel_began;
  return 0;
}

/* A condition on sizes does not hold. If the result is true, sparsec_explain may add to the message.
 * The first program's message stays, as it speaks of the sizes by their names in the file. */
int64_t sparsec_refuse(const char* message) {
  Frame* frame = current.frame;
  Status none = OK;
  bool first = frame->retried ? atomic_compare_exchange_strong(&frame->status, &none, BAD_INPUT)
                              : fail(frame, BAD_INPUT, "%s", message);
  frame->misfit |= first;
  return first && !frame->retried;
}

int64_t sparsec_explain(const char* before, int64_t value, const char* after) {
  char* message = current.frame->message;
  size_t length = strlen(message);
  snprintf(message + length, MESSAGE_BYTES - length, "%s%" PRId64 "%s", before, value, after);
  return 0;
}

/* A kernel met a value that it cannot use. "{}" in the message stands for the value. */
int sparsec_fail(const char* message, int64_t value) {
  const char* place = strstr(message, "{}");
  if (place) {
    fail(current.frame, BAD_INPUT, "%.*s%" PRId64 "%s", (int)(place - message), message, value, place + 2);
  } else {
    fail(current.frame, BAD_INPUT, "%s", message);
  }
  return 0;
}
