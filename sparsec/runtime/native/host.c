/* What the generated host function and the kernels call.
 *
 * The host function has no early return. Once a call has failed, these functions do nothing and no kernel runs.
 */
#include "module.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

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

/* Write an output's address and location into the reply, which starts at the given cell. */
int64_t sparsec_deliver(int64_t output, int64_t cell, const void* data, int64_t bytes) {
  Frame* frame = current.frame;
  if (!can_hold(frame, bytes)) return 0;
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
  if (current.frame->status == OK) device_read(current.frame, &value, from, bytes);
  return value;
}

/* Of so many positions, how many of the last the caller wants logits for. */
int64_t sparsec_wanted(int64_t positions) { return positions < current.frame->last ? positions : current.frame->last; }

/* Whether a loop may take another step. */
int64_t sparsec_running(void) { return current.frame->status == OK; }

/* Whether to run the next kernel. */
int64_t sparsec_begin(int64_t kernel, int64_t result_bytes) {
  Frame* frame = current.frame;
  if (frame->status != OK || result_bytes == 0) return 0;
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

/* A condition on sizes does not hold. If the result is true, sparsec_explain may add to the message. */
int64_t sparsec_refuse(const char* message) { return fail(current.frame, BAD_INPUT, "%s", message); }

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
