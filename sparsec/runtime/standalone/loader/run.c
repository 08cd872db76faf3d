/* Check a caller's tensors, and hand them to the module's library. The library itself checks their sizes. */
#include "loader.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { ON_HOST = 0, PROVIDED = 2, SLACK = 64 };

static bool check_csr(const char* name, const sparsec_csr* csr, int64_t rows, int64_t columns) {
  if (!csr || !csr->starts || csr->starts[0] != 0) return fail("input '%s' needs a sparsec_csr that starts at 0", name);
  for (int64_t row = 0; row < rows; row++) {
    if (csr->starts[row + 1] < csr->starts[row]) return fail("input '%s' has starts that fall", name);
  }
  if (csr->starts[rows] && (!csr->columns || !csr->values)) return fail("input '%s' has no columns or values", name);
  for (int32_t at = 0; at < csr->starts[rows]; at++) {
    if (csr->columns[at] < 0 || csr->columns[at] >= columns) {
      return fail("input '%s': index %" PRId32 " is out of range for a dimension of %" PRId64, name, csr->columns[at],
                  columns);
    }
  }
  return true;
}

static bool check_input(const sparsec_port* port, const sparsec_tensor* tensor) {
  const char* name = port->name;
  if (!tensor->dtype || strcmp(tensor->dtype, port->dtype)) {
    return fail("input '%s' has type %s, but the model takes %s", name, tensor->dtype ?: "NULL", port->dtype);
  }
  if (tensor->rank != port->rank) {
    return fail("input '%s' has rank %zu, but the model takes %zu", name, tensor->rank, port->rank);
  }
  if (tensor->rank && !tensor->shape) return fail("input '%s' has no shape", name);
  bool empty = false;
  for (size_t axis = 0; axis < tensor->rank; axis++) {
    if (tensor->shape[axis] < 0) return fail("input '%s' has a negative size on axis %zu", name, axis);
    empty |= tensor->shape[axis] == 0;
  }
  if (port->sparse) return check_csr(name, tensor->data, tensor->shape[0], tensor->shape[1]);
  if (!tensor->data && !empty) return fail("input '%s' has no data", name);
  return (uintptr_t)tensor->data % port->element_bytes == 0 || fail("input '%s' is not aligned for its type", name);
}

static bool check_call(const sparsec_model* model, const sparsec_tensor* inputs, size_t input_count,
                       const sparsec_tensor* outputs, size_t output_count) {
  if (!model || (input_count && !inputs) || (output_count && !outputs)) return fail("sparsec_run was given NULL");
  if (input_count != model->inputs.count || output_count != model->outputs.count) {
    return fail("the model has %zu inputs and %zu outputs, but sparsec_run was given %zu and %zu", model->inputs.count,
                model->outputs.count, input_count, output_count);
  }
  for (size_t at = 0; at < input_count; at++) {
    if (!check_input(&model->inputs.ports[at], &inputs[at])) return false;
  }
  return true;
}

/* Kernels read one array: the starts, the columns, then the values. */
static void* join_csr(const sparsec_csr* csr, int64_t rows) {
  size_t entries = (size_t)csr->starts[rows];
  int32_t* joined = calloc(rows + 1 + 2 * entries + SLACK / sizeof(int32_t), sizeof(int32_t));
  if (!joined) return NULL;
  memcpy(joined, csr->starts, (rows + 1) * sizeof(int32_t));
  if (entries) {
    memcpy(joined + rows + 1, csr->columns, entries * sizeof(int32_t));
    memcpy(joined + rows + 1 + entries, csr->values, entries * sizeof(float));
  }
  return joined;
}

static bool write_request(const Ports* list, const sparsec_tensor* inputs, int64_t* words) {
  for (size_t at = 0; at < list->count; words += 2 + inputs[at++].rank) {
    const sparsec_tensor* input = &inputs[at];
    words[0] = (int64_t)(list->ports[at].sparse ? join_csr(input->data, input->shape[0]) : input->data);
    if (list->ports[at].sparse && !words[0]) return false;
    words[1] = ON_HOST;
    for (size_t axis = 0; axis < input->rank; axis++) words[2 + axis] = input->shape[axis];
  }
  return true;
}

static void free_request(const Ports* list, int64_t* words) {
  for (size_t at = 0; words && at < list->count; words += 2 + list->ports[at++].rank) {
    if (list->ports[at].sparse) free((void*)words[0]);
  }
}

/* An output's shape and type share one allocation, so that they outlive the model. */
static bool prepare_outputs(const Ports* list, sparsec_tensor* outputs) {
  for (size_t at = 0; at < list->count; at++) {
    const sparsec_port* port = &list->ports[at];
    int64_t* shape = malloc(port->rank * sizeof(int64_t) + strlen(port->dtype) + 1);
    if (!shape) return false;
    outputs[at] = (sparsec_tensor){strcpy((char*)(shape + port->rank), port->dtype), port->rank, shape, NULL};
  }
  return true;
}

static void read_reply(const int64_t* words, sparsec_tensor* outputs, size_t count) {
  for (sparsec_tensor* output = outputs; output < outputs + count; output++) {
    output->data = words[1] == PROVIDED ? NULL : (const void*)words[0];
    memcpy((void*)output->shape, words + 2, output->rank * sizeof(int64_t));
    words += 2 + output->rank;
    while (output->rank && output->shape[output->rank - 1] < 0) output->rank--; /* it depends on the inputs */
  }
}

sparsec_status sparsec_run(sparsec_model* model, const sparsec_tensor* inputs, size_t input_count,
                           sparsec_tensor* outputs, size_t output_count) {
  return run_into(model, inputs, input_count, outputs, output_count, NULL);
}

sparsec_status run_into(sparsec_model* model, const sparsec_tensor* inputs, size_t input_count, sparsec_tensor* outputs,
                        size_t output_count, const Destination* into) {
  if (outputs) memset(outputs, 0, output_count * sizeof *outputs);
  if (!check_call(model, inputs, input_count, outputs, output_count)) return SPARSEC_BAD_INPUT;
  sparsec_status status = SPARSEC_NO_MEMORY;
  int64_t* request = calloc(model->inputs.words + model->outputs.words + 1, sizeof(int64_t));
  if (request && write_request(&model->inputs, inputs, request) && prepare_outputs(&model->outputs, outputs)) {
    int64_t* reply = request + model->inputs.words;
    status = into && model->run_into ? model->run_into(model->module, request, reply, into)
                                     : model->run(model->module, request, reply, NULL);
    if (status == SPARSEC_OK) {
      read_reply(reply, outputs, output_count);
    } else {
      fail("%s", model->error());
    }
  } else {
    fail("out of memory");
  }
  if (status != SPARSEC_OK) sparsec_free_outputs(outputs, output_count);
  free_request(&model->inputs, request);
  free(request);
  return status;
}

void sparsec_free_outputs(sparsec_tensor* outputs, size_t count) {
  for (size_t at = 0; outputs && at < count; at++) {
    free((void*)outputs[at].shape);
    free((void*)outputs[at].data);
    outputs[at] = (sparsec_tensor){0};
  }
}
