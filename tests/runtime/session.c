/* Run the small module through onnxruntime's C API: session FOLDER ROWS, with x and then ids on the standard input.
 * The outputs go to the standard output. */
#include <onnxruntime_c_api.h>
#include <stdio.h>

enum { FEATURES = 48 };
static const OrtApi* ort;

static void check(OrtStatus* status) {
  if (!status) return;
  fprintf(stderr, "error %d: %s\n", ort->GetErrorCode(status), ort->GetErrorMessage(status));
  exit(1);
}

static OrtValue* read_tensor(OrtAllocator* allocator, int64_t* shape, size_t rank, int type, size_t bytes) {
  OrtValue* value;
  void* data;
  check(ort->CreateTensorAsOrtValue(allocator, shape, rank, type, &value));
  check(ort->GetTensorMutableData(value, &data));
  if (fread(data, 1, bytes, stdin) != bytes) exit(2);
  return value;
}

int main(int count, char** arguments) {
  ort = OrtGetApiBase()->GetApi(16);
  char library[4096], file[4096];
  snprintf(library, sizeof library, "%s/lib/libsparsec.so", arguments[1]);
  snprintf(file, sizeof file, "%s/model.onnx", arguments[1]);
  OrtEnv* env;
  OrtSessionOptions* options;
  OrtSession* session;
  OrtAllocator* allocator;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_FATAL, "test", &env));
  check(ort->DisableTelemetryEvents(env));
  check(ort->CreateSessionOptions(&options));
  check(ort->AddSessionConfigEntry(options, "sparsec.threads", "2"));
  check(ort->RegisterCustomOpsLibrary_V2(options, library));
  check(ort->CreateSession(env, file, options, &session));
  ort->ReleaseSessionOptions(options);
  check(ort->GetAllocatorWithDefaultOptions(&allocator));

  int64_t shape[] = {atoi(arguments[2]), FEATURES};
  const char* input_names[] = {"x", "ids"};
  char* output_names[2];
  OrtValue *inputs[2], *outputs[2] = {NULL, NULL};
  inputs[0] = read_tensor(allocator, shape, 2, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, shape[0] * FEATURES * 4);
  inputs[1] = read_tensor(allocator, shape, 1, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, shape[0] * 8);
  for (int at = 0; at < 2; at++) check(ort->SessionGetOutputName(session, at, allocator, &output_names[at]));
  check(ort->Run(session, NULL, input_names, (const OrtValue**)inputs, 2, (const char**)output_names, 2, outputs));
  ort->ReleaseSession(session); /* which closes the library; the outputs are onnxruntime's own */
  for (int at = 0; at < 2; at++) {
    OrtTensorTypeAndShapeInfo* info;
    size_t values;
    void* data;
    check(ort->GetTensorTypeAndShape(outputs[at], &info));
    check(ort->GetTensorShapeElementCount(info, &values));
    check(ort->GetTensorMutableData(outputs[at], &data));
    fwrite(data, sizeof(float), values, stdout);
  }
  ort->ReleaseEnv(env);
  return 0;
}
