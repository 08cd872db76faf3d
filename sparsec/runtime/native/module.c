/* What a module's library exports: open, run, step, feed, watch, recycle, trim, close and the last error. */
#include "module.h"

#include <malloc.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static const double POLL_EVERY = 0.2; /* seconds; a poll may have to wait for Python's lock */

_Thread_local Current current;
static _Thread_local char last_error[MESSAGE_BYTES];

bool fail(Frame* frame, Status status, const char* format, ...) {
  Status none = OK;
  if (!atomic_compare_exchange_strong(&frame->status, &none, status)) return false;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(frame->message, MESSAGE_BYTES, format, arguments);
  va_end(arguments);
  return true;
}

double seconds_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static double coarse_seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

bool may_go_on(Frame* frame) {
  if (frame->next_poll && frame->status == OK && coarse_seconds() > frame->next_poll) {
    Current ours = current; /* a signal's handler may run a module too */
    if (frame->module->poll()) fail(frame, STOPPED, "the call was stopped");
    current = ours;
    frame->next_poll = coarse_seconds() + POLL_EVERY;
  }
  return frame->status == OK;
}

static void empty_frame(Frame* frame) {
  device_forget(frame);
  frame->device = NULL;
  scratch_free(&frame->scratch);
}

static Status report(Status status, const char* message) {
  snprintf(last_error, MESSAGE_BYTES, "%s", message);
  return status;
}

/* Takes no lock, so that a fork can never leave one held. */
static Frame* take_frame(Module* module) {
  for (Frame* frame = module->frames; frame; frame = frame->next) {
    if (!atomic_exchange(&frame->busy, true)) return frame;
  }
  const Layout* layout = &module->layout;
  Frame* frame = calloc(1, sizeof(Frame) + layout->cells * sizeof(int64_t) + layout->slots * sizeof(Block) +
                               layout->outputs * sizeof(void*));
  if (!frame) return NULL;
  frame->module = module;
  frame->busy = true;
  frame->cells = (int64_t*)(frame + 1);
  frame->slots = (Block*)(frame->cells + layout->cells);
  frame->outputs = (void**)(frame->slots + layout->slots);
  frame->next = module->frames;
  while (!atomic_compare_exchange_weak(&module->frames, &frame->next, frame)) continue;
  return frame;
}

/* Free what is kept between calls. Calls that are running keep their own. */
void sparsec_module_trim(Module* module) {
  for (Frame* frame = module->frames; frame; frame = frame->next) {
    if (atomic_exchange(&frame->busy, true)) continue;
    empty_frame(frame);
    frame->busy = false;
  }
  for (int64_t output = 0; output < module->layout.outputs; output++) {
    free(atomic_exchange(&module->spares[output], NULL));
  }
  pool_trim(module);
  device_trim(module);
  malloc_trim(0);
}

/* Between kernels, a call on that thread asks `poll` now and then, and stops if it is not 0. */
void sparsec_module_watch(Module* module, pthread_t thread, int (*poll)(void)) {
  module->watcher = thread;
  module->poll = poll;
}

Module* sparsec_module_open(const void* weights, int64_t weight_bytes, int threads) {
  Layout layout;
  sparsec_layout(&layout);
  Module* module = calloc(1, sizeof(Module) + layout.outputs * sizeof(void*));
  if (!module) {
    report(NO_MEMORY, "out of memory");
    return NULL;
  }
  module->layout = layout;
  module->spares = (_Atomic(void*)*)(module + 1);
  module->weights = weights;
  module->weight_bytes = (size_t)weight_bytes;
  module->threads = threads;
  Frame opening = {.module = module};
  device_open(module, &opening);
  if (opening.status == OK) return module;
  report(opening.status, opening.message);
  free(module);
  return NULL;
}

static int call(Module* module, const int64_t* request, int64_t* reply, double* marks, int64_t last,
                const int64_t* overrides, const Destination* into) {
  const Layout* layout = &module->layout;
  Frame* frame = take_frame(module);
  if (!frame) return report(NO_MEMORY, "out of memory");
  frame->status = OK;
  frame->marks = marks;
  frame->last = last;
  frame->overrides = overrides;
  frame->into = into;
  frame->misfit = frame->retried = false;
  frame->draw = 0;
  bool watched = module->poll && pthread_equal(module->watcher, pthread_self());
  frame->next_poll = watched ? coarse_seconds() + POLL_EVERY : 0;
  frame->scratch.taken = 0;
  frame->cells[0] = (int64_t)module->weights;
  memcpy(frame->cells + 1, request, layout->request_words * sizeof(int64_t));
  memset(frame->cells + 1 + layout->request_words, 0, layout->reply_words * sizeof(int64_t));
  memset(frame->outputs, 0, layout->outputs * sizeof(void*));
  current = (Current){.frame = frame, .scratch = &frame->scratch};

  device_run(frame);

  Status status = frame->status;
  if (status == OK) {
    memcpy(reply, frame->cells + 1 + layout->request_words, layout->reply_words * sizeof(int64_t));
  } else {
    report(status, frame->message);
    for (int64_t output = 0; output < layout->outputs; output++) device_discard(frame, frame->outputs[output]);
  }
  frame->busy = false;
  if (status == NO_MEMORY) sparsec_module_trim(module);
  return status;
}

int sparsec_module_run(Module* module, const int64_t* request, int64_t* reply, double* marks) {
  return call(module, request, reply, marks, INT64_MAX, NULL, NULL);
}

int run_into(Module* module, const int64_t* request, int64_t* reply, const Destination* into) {
  return call(module, request, reply, NULL, INT64_MAX, NULL, into);
}

int sparsec_module_step(Module* module, const int64_t* request, int64_t* reply, double* marks, int64_t last) {
  return call(module, request, reply, marks, last, NULL, NULL);
}

int sparsec_module_feed(Module* module, const int64_t* request, int64_t* reply, double* marks, const int64_t* overrides) {
  return call(module, request, reply, marks, INT64_MAX, overrides, NULL);
}

/* Instead of `free`: the next call may write that output into the same memory. */
void sparsec_module_recycle(Module* module, int64_t output, void* data) {
  free(atomic_exchange(&module->spares[output], data));
}

void sparsec_module_close(Module* module) {
  pool_stop(module);
  for (Frame *frame = module->frames, *next; frame; frame = next) {
    next = frame->next;
    empty_frame(frame);
    free(frame);
  }
  for (int64_t output = 0; output < module->layout.outputs; output++) free(module->spares[output]);
  device_close(module);
  free(module);
}

const char* sparsec_module_error(void) { return last_error; }
