/* A module as one custom operator of onnxruntime. */
#ifndef SPARSEC_OPERATOR_H
#define SPARSEC_OPERATOR_H

#include "loader.h"
#include "onnxruntime.h"

#define TRY(call)                 \
  do {                            \
    OrtStatus* failure = (call);  \
    if (failure) return failure;  \
  } while (0)

/* One for each SessionOptions that this library was registered with. */
typedef struct {
  Operator operator; /* first, so that a pointer to it is one to the whole */
  Api api;
  int threads;
  sparsec_model* borrowed; /* or NULL, for the module in the folder that holds this library */
} Registration;

typedef struct {
  const Registration* registration;
  sparsec_model* model;
} Kernel;

/* operator_run.c */
OrtStatus* compute(void* kernel, OrtKernelContext* context);

#endif
