/* One call of the operator: the module reads onnxruntime's inputs and writes its outputs in place. */
#include "operator.h"

#include <string.h>

#define NUMPY_NAME(number, name, numpy) [number] = numpy,
static const char* const DTYPES[] = {ELEMENT_TYPES(NUMPY_NAME)};

typedef struct {
  const Api* api;
  OrtKernelContext* context;
  const sparsec_model* model;
  const sparsec_tensor* inputs;
} Call;

/* `shape` has room for the port's rank. A tensor of another rank is left for sparsec_run to refuse. */
static OrtStatus* describe(const Api* api, const OrtShape* info, size_t rank, int64_t* shape, sparsec_tensor* tensor) {
  unsigned type;
  TRY(api->GetTensorElementType(info, &type));
  TRY(api->GetDimensionsCount(info, &tensor->rank));
  tensor->dtype = type < sizeof DTYPES / sizeof *DTYPES ? DTYPES[type] : NULL;
  tensor->shape = shape;
  return tensor->rank == rank ? api->GetDimensions(info, shape, rank) : NULL;
}

static OrtStatus* read_input(const Api* api, OrtKernelContext* context, size_t at, const sparsec_port* port,
                             int64_t* shape, sparsec_tensor* tensor) {
  const OrtValue* value;
  OrtShape* info;
  if (port->sparse) return api->CreateStatus(FAILED, "a session cannot feed sparse inputs; compile without them");
  TRY(api->KernelContext_GetInput(context, at, &value));
  if (!value) return api->CreateStatus(INVALID_ARGUMENT, "an input of the module is missing");
  TRY(api->GetTensorMutableData((OrtValue*)value, (void**)&tensor->data));
  TRY(api->GetTensorTypeAndShape(value, &info));
  OrtStatus* failure = describe(api, info, port->rank, shape, tensor);
  api->ReleaseTensorTypeAndShapeInfo(info);
  return failure;
}

static size_t bytes_of(const sparsec_port* port, const sparsec_tensor* tensor) {
  size_t bytes = port->element_bytes;
  for (size_t axis = 0; axis < tensor->rank; axis++) bytes *= tensor->shape[axis];
  return bytes;
}

/* The first request for an output allocates it, unless the caller has bound one, and later ones give the same. */
static OrtStatus* find_output(const Call* call, size_t at, const sparsec_tensor* tensor, void** data) {
  OrtValue* value;
  TRY(call->api->KernelContext_GetOutput(call->context, at, tensor->shape, tensor->rank, &value));
  *data = NULL;
  return value ? call->api->GetTensorMutableData(value, data) : NULL;
}

/* What is declined here is copied after the run, which also reports any failure. */
static void* provide(void* opaque, int64_t at, const int64_t* sizes) {
  const Call* call = opaque;
  const sparsec_port* port = &call->model->outputs.ports[at];
  sparsec_tensor output = {.rank = port->rank, .shape = sizes};
  while (output.rank && sizes[output.rank - 1] < 0) output.rank--;
  void* data;
  OrtStatus* failure = find_output(call, at, &output, &data);
  if (failure) {
    call->api->ReleaseStatus(failure);
    return NULL;
  }
  uintptr_t start = (uintptr_t)data, end = start + bytes_of(port, &output);
  for (size_t input = 0; input < call->model->inputs.count; input++) { /* a caller may bind one buffer as both */
    uintptr_t read = (uintptr_t)call->inputs[input].data;
    if (read < end && start < read + bytes_of(&call->model->inputs.ports[input], &call->inputs[input])) return NULL;
  }
  return data;
}

static OrtStatus* copy_output(const Call* call, size_t at, const sparsec_tensor* tensor) {
  void* data;
  TRY(find_output(call, at, tensor, &data));
  if (data) memcpy(data, tensor->data, bytes_of(&call->model->outputs.ports[at], tensor));
  return NULL;
}

OrtStatus* compute(void* opaque, OrtKernelContext* context) {
  const Kernel* kernel = opaque;
  const Api* api = &kernel->registration->api;
  sparsec_model* model = kernel->model;
  size_t input_count, output_count;
  TRY(api->KernelContext_GetInputCount(context, &input_count));
  TRY(api->KernelContext_GetOutputCount(context, &output_count));
  if (input_count != model->inputs.count || output_count != model->outputs.count) {
    return api->CreateStatus(FAILED, "the ONNX file has other inputs or outputs than the module");
  }
  sparsec_tensor inputs[input_count + 1], outputs[output_count + 1];
  int64_t sizes[model->inputs.words + 1], *shape = sizes;
  for (size_t at = 0; at < input_count; shape += model->inputs.ports[at++].rank) {
    TRY(read_input(api, context, at, &model->inputs.ports[at], shape, &inputs[at]));
  }
  Call call = {api, context, model, inputs};
  sparsec_status status = run_into(model, inputs, input_count, outputs, output_count, &(Destination){provide, &call});
  if (status) return api->CreateStatus(status == SPARSEC_BAD_INPUT ? INVALID_ARGUMENT : FAILED, sparsec_last_error());
  OrtStatus* failure = NULL;
  for (size_t at = 0; !failure && at < output_count; at++) {
    if (outputs[at].data) failure = copy_output(&call, at, &outputs[at]);
  }
  sparsec_free_outputs(outputs, output_count);
  return failure;
}
