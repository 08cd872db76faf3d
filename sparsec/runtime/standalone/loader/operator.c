/* Register the operator with onnxruntime, and open its module for each session. */
#include "operator.h"

#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static char folder[PATH_MAX];

/* Now, since the path may be relative to a working directory that changes. */
__attribute__((constructor)) static void find_folder(void) {
  Dl_info library;
  char path[PATH_MAX];
  if (!dladdr(folder, &library) || !realpath(library.dli_fname, path)) return;
  snprintf(folder, sizeof folder, "%s", dirname(dirname(path)));
}

static OrtStatus* open_model(const Registration* registration, const OrtKernelInfo* node, sparsec_model** model) {
  const Api* api = &registration->api;
  char weights[SHA256_DIGITS + 1];
  size_t room = sizeof weights;
  TRY(api->KernelInfoGetAttribute_string(node, "weights", weights, &room));
  *model = registration->borrowed ?: sparsec_load(folder, registration->threads);
  if (!*model) return api->CreateStatus(FAILED, sparsec_last_error());
  if (!strcmp(weights, (*model)->weights_digest)) return NULL;
  return api->CreateStatus(FAILED, "this ONNX file is of another module; register the lib/libsparsec.so beside it");
}

static void destroy_kernel(void* opaque) {
  Kernel* kernel = opaque;
  if (kernel && !kernel->registration->borrowed) sparsec_free(kernel->model);
  free(kernel);
}

static OrtStatus* create_kernel(const OrtCustomOp* operator, const OrtApi* api, const OrtKernelInfo* node, void** made) {
  const Registration* registration = (const Registration*)operator;
  Kernel* kernel = calloc(1, sizeof *kernel);
  if (!kernel) return registration->api.CreateStatus(FAILED, "out of memory");
  kernel->registration = registration;
  OrtStatus* failure = open_model(registration, node, &kernel->model);
  if (failure) destroy_kernel(kernel);
  *made = failure ? NULL : kernel;
  return failure;
}

static const char* name(const OrtCustomOp* operator) { return "Module"; }
static const char* provider(const OrtCustomOp* operator) { return "CPUExecutionProvider"; }
static size_t one(const OrtCustomOp* operator) { return 1; }
static int zero(const OrtCustomOp* operator) { return 0; }
static unsigned any_type(const OrtCustomOp* operator, size_t at) { return ANY_TYPE; }
static unsigned variadic(const OrtCustomOp* operator, size_t at) { return VARIADIC; }
static int default_memory(const OrtCustomOp* operator, size_t at) { return DEFAULT_MEMORY; }

/* Any number of inputs and outputs, of any types. */
static const Operator OPERATOR = {
    .version = API_VERSION,
    .GetName = name,
    .GetExecutionProviderType = provider,
    .GetInputTypeCount = one,
    .GetOutputTypeCount = one,
    .GetInputType = any_type,
    .GetOutputType = any_type,
    .GetInputCharacteristic = variadic,
    .GetOutputCharacteristic = variadic,
    .GetInputMemoryType = default_memory,
    .GetVariadicInputMinArity = zero,
    .GetVariadicOutputMinArity = zero,
    .GetVariadicInputHomogeneity = zero,
    .GetVariadicOutputHomogeneity = zero,
    .CreateKernelV2 = create_kernel,
    .KernelComputeV2 = compute,
    .KernelDestroy = destroy_kernel,
};

/* 0 if the options have no such entry. */
static OrtStatus* read_number(const Api* api, const OrtSessionOptions* options, const char* key, long long* number) {
  char text[64], message[160], *end;
  size_t room = sizeof text;
  int found;
  *number = 0;
  TRY(api->HasSessionConfigEntry(options, key, &found));
  if (!found) return NULL;
  TRY(api->GetSessionConfigEntry(options, key, text, &room));
  *number = strtoll(text, &end, 10);
  if (end != text && !*end && *number >= 0) return NULL;
  snprintf(message, sizeof message, "%s must be a whole number, not '%s'", key, text);
  return api->CreateStatus(INVALID_ARGUMENT, message);
}

OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const ApiBase* base) {
  void* const* table = (void* const*)base->GetApi(API_VERSION);
  if (!table) {
    Api oldest = {.CreateStatus = *(void* const*)base->GetApi(1)};
    return oldest.CreateStatus(FAILED, "a sparsec module needs onnxruntime 1.16 or later");
  }
#define LOOK_UP(place, result, name, ...) .name = table[place],
  const Api api = {API_FUNCTIONS(LOOK_UP)};
  long long threads, borrowed;
  TRY(read_number(&api, options, "sparsec.threads", &threads));
  TRY(read_number(&api, options, "sparsec.borrowed", &borrowed));
  /* This and the domain are never freed: onnxruntime does not tell when its last session is done with them. */
  Registration* registration = malloc(sizeof *registration);
  if (!registration) return api.CreateStatus(FAILED, "out of memory");
  *registration = (Registration){OPERATOR, api, threads > INT_MAX ? INT_MAX : threads, (sparsec_model*)borrowed};
  OrtCustomOpDomain* domain;
  TRY(api.CreateCustomOpDomain("sparsec", &domain));
  TRY(api.CustomOpDomain_Add(domain, (const OrtCustomOp*)registration));
  return api.AddCustomOpDomain(options, domain);
}
