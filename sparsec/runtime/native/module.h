/* The C runtime that is linked into every module's library. docs/module-format.md describes what it exports. */
#ifndef SPARSEC_MODULE_H
#define SPARSEC_MODULE_H

#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
  ALIGNMENT = 64, /* of every buffer that the runtime allocates */
  SLACK = 64,     /* bytes that a kernel may read past the end of any buffer */
  SMALLEST_PAGE = 4096,
  MESSAGE_BYTES = 1024,
  SCRATCH_BLOCKS = 64,
};

typedef enum { OK, BAD_INPUT, NO_MEMORY, DEVICE_FAULT, STOPPED } Status;
typedef enum { ON_HOST, ON_DEVICE, PROVIDED } Location;

typedef struct {
  void* data;
  size_t bytes;
} Block;

/* One thread's temporary memory, kept from call to call. */
typedef struct {
  Block blocks[SCRATCH_BLOCKS];
  uint64_t taken; /* one bit for each block */
} Scratch;

/* The generated function sparsec_layout fills this in. */
typedef struct {
  int64_t request_words, reply_words, cells, slots, outputs;
} Layout;

/* A caller's own memory for outputs. `provide` may decline with NULL. */
typedef struct {
  void* (*provide)(void* context, int64_t output, const int64_t* sizes);
  void* context;
} Destination;

typedef struct Pool Pool;
typedef struct Frame Frame;

typedef struct {
  Layout layout;
  const void* weights; /* where kernels read them: device_open may move them */
  size_t weight_bytes;
  int threads;
  _Atomic(Pool*) pool;
  _Atomic(Frame*) frames;
  _Atomic uint64_t seeded_calls; /* those that drew seeded random numbers */
  bool draws_held;
  _Atomic(void*)* spares; /* for each output, memory that a caller has given back */
  pthread_t watcher; /* the thread whose calls ask `poll` whether to stop */
  int (*poll)(void);
  void* device; /* the device file's own state */
} Module;

/* The state of one call. Each concurrent caller has a frame, which later calls reuse. */
struct Frame {
  Module* module;
  Frame* next;
  atomic_bool busy;
  int64_t* cells; /* the weights' address, the request, the reply, then the host function's variables */
  Block* slots;   /* intermediate tensors */
  void** outputs; /* the caller's, if the call succeeds */
  Scratch scratch;
  double* marks; /* the start and end of each kernel, when the call is timed */
  double kernel_began;
  double next_poll; /* 0 if the call is not watched */
  const int64_t* overrides; /* the words of the initializers that the caller feeds, or NULL */
  bool misfit, retried;     /* whether the program refused the inputs' sizes, and whether an earlier one did */
  const Destination* into;  /* or NULL */
  uint64_t draw;            /* the last seeded one of this call, or 0 */
  int64_t last; /* positions that a decoder gives logits for */
  _Atomic Status status;
  char message[MESSAGE_BYTES];
  void* device; /* the device file's own state */
};

/* What this thread is doing. Generated code takes no context, so it finds its call here. */
typedef struct {
  Frame* frame;
  Scratch* scratch;
  int64_t expected_tasks;
  bool in_task;
} Current;
extern _Thread_local Current current;

/* Generated. */
int sparsec_layout(Layout* layout);
int sparsec_main(int64_t* cells);

/* module.c. Only a call's first failure is kept; the result says whether this was it. */
bool fail(Frame* frame, Status status, const char* format, ...) __attribute__((format(printf, 3, 4)));
int run_into(Module* module, const int64_t* request, int64_t* reply, const Destination* into);
double seconds_now(void);
bool may_go_on(Frame* frame); /* false once the call has failed, or its watcher has stopped it */

/* host.c */
void* reserve_slot(Frame* frame, int64_t slot, int64_t bytes);

/* memory.c. A block grows to hold the bytes and the slack, and then loses its contents. */
bool block_grow(Block* block, size_t bytes);
void block_free(Block* block);
void scratch_free(Scratch* scratch);
void* allocate_output(Module* module, int64_t output, size_t bytes); /* the caller may `free` it */

bool has_slack(const void* data, size_t bytes); /* reading past the end is harmless within the last page */

/* threads.c */
void pool_stop(Module* module);
void pool_trim(Module* module);

/* The device that kernels run on: cpu.c, or another target's file. Failures are reported through `fail`. */
void device_open(Module* module, Frame* report);
void device_close(Module* module);
void device_trim(Module* module); /* free what is kept for no frame in particular */
void device_forget(Frame* frame); /* free the frame's slots and device state */
void device_run(Frame* frame);    /* call sparsec_main, and wait for its results */
bool device_grow(Frame* frame, Block* slot, size_t bytes);
void* device_input(Frame* frame, int64_t slot, void* data, Location location, size_t bytes);
void* device_output(Frame* frame, int64_t output, size_t bytes); /* where kernels write it */
void* device_deliver(Frame* frame, int64_t output, const void* data, size_t bytes, Location* location);
void device_discard(Frame* frame, void* output); /* of a call that failed */
void device_copy(Frame* frame, void* to, const void* from, size_t bytes);
void device_read(Frame* frame, void* host, const void* from, size_t bytes);
double device_clock(Frame* frame); /* in seconds, once the kernels so far have ended */

#endif
