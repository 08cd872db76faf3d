/* One call of the operator: onnxruntime's inputs go to the module as they are. */
#include "operator.h"

#include <string.h>

#define NUMPY_NAME(number, name, numpy) [number] = numpy,
static const char* const DTYPES[] = {ELEMENT_TYPES(NUMPY_NAME)};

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

static OrtStatus* write_output(const Api* api, OrtKernelContext* context, size_t at, const sparsec_port* port,
                               const sparsec_tensor* tensor) {
  OrtValue* value;
  void* data;
  size_t bytes = port->element_bytes;
  for (size_t axis = 0; axis < tensor->rank; axis++) bytes *= tensor->shape[axis];
  TRY(api->KernelContext_GetOutput(context, at, tensor->shape, tensor->rank, &value));
  if (!value) return NULL;
  TRY(api->GetTensorMutableData(value, &data));
  if (bytes) memcpy(data, tensor->data, bytes);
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
  sparsec_status status = sparsec_run(model, inputs, input_count, outputs, output_count);
  if (status) return api->CreateStatus(status == SPARSEC_BAD_INPUT ? INVALID_ARGUMENT : FAILED, sparsec_last_error());
  OrtStatus* failure = NULL;
  for (size_t at = 0; !failure && at < output_count; at++) {
    failure = write_output(api, context, at, &model->outputs.ports[at], &outputs[at]);
  }
  sparsec_free_outputs(outputs, output_count);
  return failure;
}
