/* Loaded by a TVM RPC server, to time the tuner's trials there. It follows tvm-ffi's C calling convention. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { LINE = 64, MOST_WORDS = 256, TENSOR_OBJECT = 70, OBJECT_HEADER_BYTES = 24 };

/* DLTensor */
typedef struct {
  char* data;
  int32_t device_type, device_id, rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t offset;
} Tensor;

/* TVMFFIAny */
typedef struct {
  int32_t type, padding;
  union {
    int64_t integer;
    char* pointer;
  };
} Value;

static Tensor* tensor_of(const Value* value) {
  return (Tensor*)(value->pointer + (value->type == TENSOR_OBJECT ? OBJECT_HEADER_BYTES : 0));
}

/* (text): fills it with the start of /proc/cpuinfo. */
int __tvm_ffi_describe(void* self, const Value* arguments, int32_t count, Value* result) {
  Tensor* text = tensor_of(arguments);
  FILE* file = fopen("/proc/cpuinfo", "r");
  if (!file) return 0;
  if (!fread(text->data, 1, text->shape[0], file)) text->data[0] = 0;
  fclose(file);
  return 0;
}

static void time_runs(void* library, const Tensor* weights, const int64_t* request, Tensor* marks, int64_t evicted) {
  void* (*open_module)(const void*, int64_t, int) = dlsym(library, "sparsec_module_open");
  int (*run_module)(void*, const int64_t*, int64_t*, double*) = dlsym(library, "sparsec_module_run");
  void (*close_module)(void*) = dlsym(library, "sparsec_module_close");
  void* module = open_module(weights->data, weights->shape[0], 1);
  if (!module) return;
  char* others = malloc(evicted + 1);
  if (others) memset(others, 1, evicted);
  int64_t reply[MOST_WORDS];
  for (int64_t run = -1; others && run < marks->shape[0]; run++) { /* the first only warms up */
    for (int64_t at = 0; at < evicted; at += LINE) (void)((volatile char*)others)[at];
    double* own = run < 0 ? NULL : (double*)marks->data + run * marks->shape[1] * 2;
    if (run_module(module, request, reply, own) != 0) break;
    free((void*)reply[0]);
  }
  free(others);
  close_module(module);
}

/* (marks, bytes to read before each run, library, weights, inputs...). After a failure the marks stay zero. */
int __tvm_ffi_time_trial(void* self, const Value* arguments, int32_t count, Value* result) {
  int64_t request[MOST_WORDS], words = 0;
  for (int at = 4; at < count; at++) {
    const Tensor* input = tensor_of(arguments + at);
    if (words + 2 + input->rank > MOST_WORDS) return 0;
    request[words++] = (int64_t)input->data;
    request[words++] = 0; /* on the host */
    for (int axis = 0; axis < input->rank; axis++) request[words++] = input->shape[axis];
  }
  const Tensor* code = tensor_of(arguments + 2);
  int file = memfd_create("sparsec-trial", MFD_CLOEXEC);
  if (file < 0) return 0;
  char path[32];
  snprintf(path, sizeof path, "/proc/self/fd/%d", file);
  void* library = write(file, code->data, code->shape[0]) == code->shape[0] ? dlopen(path, RTLD_NOW) : NULL;
  if (library) {
    time_runs(library, tensor_of(arguments + 3), request, tensor_of(arguments), arguments[1].integer);
    dlclose(library);
  }
  close(file);
  return 0;
}
