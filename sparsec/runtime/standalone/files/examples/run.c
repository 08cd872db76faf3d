/* Run a module once.
 *
 *     run MODULE [-o OUTPUTS.bin] [SHAPE INPUT.bin]...
 *
 * Give a shape, such as 1x128, and a file of raw values for each input. An input that is left out is zeros, with 1
 * for each dynamic size. -o writes the outputs' raw values one after another.
 */
#include <inttypes.h>
#include <sparsec.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void quit(const char* message, const char* subject) {
  fprintf(stderr, "%s%s\n", message, subject);
  exit(1);
}

static void* zeros(size_t count, size_t bytes) {
  void* memory = calloc(count ? count : 1, bytes);
  if (!memory) quit("out of memory", "");
  return memory;
}

static size_t elements(const sparsec_tensor* tensor) {
  size_t count = 1;
  for (size_t axis = 0; axis < tensor->rank; axis++) count *= (size_t)tensor->shape[axis];
  return count;
}

static void describe(const char* role, const char* name, const sparsec_tensor* tensor) {
  printf("%s %s %s [", role, name, tensor->dtype);
  for (size_t axis = 0; axis < tensor->rank; axis++) printf("%s%" PRId64, axis ? ", " : "", tensor->shape[axis]);
  printf("]");
  for (size_t at = 0; !strcmp(tensor->dtype, "float32") && at < elements(tensor) && at < 8; at++) {
    printf(" %g", ((const float*)tensor->data)[at]);
  }
  printf("\n");
}

static sparsec_tensor read_input(const sparsec_port* port, char* sizes, const char* path) {
  if (port->sparse) quit("this example reads no sparse input: ", port->name);
  int64_t* shape = (int64_t*)zeros(port->rank, sizeof(int64_t));
  for (size_t axis = 0; axis < port->rank; axis++) {
    shape[axis] = port->shape[axis] < 0 ? 1 : port->shape[axis];
    if (!sizes) continue;
    if (*sizes < '0' || *sizes > '9') quit("the shape has too few sizes for ", port->name);
    shape[axis] = strtoll(sizes, &sizes, 10);
    if (*sizes == 'x') sizes++;
  }
  if (sizes && port->rank && *sizes) quit("the shape has too many sizes for ", port->name);
  sparsec_tensor tensor = {port->dtype, port->rank, shape, NULL};
  size_t count = elements(&tensor);
  void* data = zeros(count, port->element_bytes);
  if (path) {
    FILE* file = fopen(path, "rb");
    if (!file || fread(data, port->element_bytes, count, file) != count) quit("cannot read enough values from ", path);
    fclose(file);
  }
  tensor.data = data;
  return tensor;
}

int main(int argc, char** argv) {
  if (argc < 2) quit("usage: run MODULE [-o OUTPUTS.bin] [SHAPE INPUT.bin]...", "");
  sparsec_model* model = sparsec_load(argv[1], 0);
  if (!model) quit(sparsec_last_error(), "");
  const char* destination = argc > 3 && !strcmp(argv[2], "-o") ? argv[3] : NULL;

  size_t input_count = sparsec_input_count(model), output_count = sparsec_output_count(model);
  sparsec_tensor* inputs = (sparsec_tensor*)zeros(input_count, sizeof(sparsec_tensor));
  sparsec_tensor* outputs = (sparsec_tensor*)zeros(output_count, sizeof(sparsec_tensor));
  for (size_t at = 0, next = destination ? 4 : 2; at < input_count; at++, next += 2) {
    const sparsec_port* port = sparsec_get_input(model, at);
    inputs[at] = next + 1 < (size_t)argc ? read_input(port, argv[next], argv[next + 1]) : read_input(port, NULL, NULL);
    describe("input", port->name, &inputs[at]);
  }

  if (sparsec_run(model, inputs, input_count, outputs, output_count) != SPARSEC_OK) quit(sparsec_last_error(), "");

  FILE* file = destination ? fopen(destination, "wb") : NULL;
  if (destination && !file) quit("cannot write ", destination);
  for (size_t at = 0; at < output_count; at++) {
    const sparsec_port* port = sparsec_get_output(model, at);
    describe("output", port->name, &outputs[at]);
    size_t count = elements(&outputs[at]);
    if (file && fwrite(outputs[at].data, port->element_bytes, count, file) != count) quit("cannot write ", destination);
  }
  if (file && fclose(file) != 0) quit("cannot write ", destination);

  sparsec_free_outputs(outputs, output_count);
  sparsec_free(model);
  for (size_t at = 0; at < input_count; at++) {
    free((void*)inputs[at].shape);
    free((void*)inputs[at].data);
  }
  free(inputs);
  free(outputs);
  return 0;
}
