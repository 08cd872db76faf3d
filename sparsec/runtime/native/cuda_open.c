/* Finds the driver, puts a module's code and weights on the GPU, and takes them off again. */
#include "cuda_state.h"

#include <dlfcn.h>
#include <stdlib.h>

bool succeeded(Frame* frame, const char* function, CUresult result) {
  if (result == 0) return true;
  const char* text = NULL;
  gpu_of(frame)->driver.cuGetErrorString(result, &text);
  const char* hint = "";
  if (result == CUDA_ERROR_OUT_OF_MEMORY) hint = "; free some of the GPU's memory, or try smaller inputs";
  if (result == CUDA_ERROR_NOT_INITIALIZED) hint = "; CUDA does not survive fork, so start workers with spawn";
  fail(frame, result == CUDA_ERROR_OUT_OF_MEMORY ? NO_MEMORY : DEVICE_FAULT, "the GPU's driver said \"%s\" (%s, error %u)%s",
       text ? text : "unknown error", function, result, hint);
  return false;
}

CUresult enter_context(Gpu* gpu) {
  return is_forked(gpu) ? CUDA_ERROR_NOT_INITIALIZED : gpu->driver.cuCtxPushCurrent_v2(gpu->context);
}

void leave_context(Gpu* gpu) { gpu->driver.cuCtxPopCurrent_v2(&(CUcontext){0}); }

/* The driver is never unloaded, as it has threads of its own. */
static bool load_driver(Driver* driver, Frame* report) {
  const char* chosen = secure_getenv("SPARSEC_CUDA_DRIVER");
  const char* name = chosen && *chosen ? chosen : "libcuda.so.1";
  void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
  if (!library) {
    fail(report, DEVICE_FAULT,
         "this module needs an NVIDIA GPU, and no CUDA driver was found (%s); install the driver, or compile for the CPU",
         dlerror());
    return false;
  }
  CUresult (*get_version)(int*) = dlsym(library, "cuDriverGetVersion");
  int version = 0, needed = sparsec_cuda_image.toolkit / 1000;
  if (get_version && get_version(&version) == 0 && version / 1000 < needed) {
    fail(report, DEVICE_FAULT,
         "the GPU's driver is too old: it supports CUDA %d.%d, and this module needs CUDA %d; "
         "update the driver, or compile with an older nvcc",
         version / 1000, version % 1000 / 10, needed);
    return false;
  }
#define FIND(function, ...)                                                                    \
  if (!(driver->function = dlsym(library, #function))) {                                       \
    fail(report, DEVICE_FAULT, "%s lacks " #function "; install a current CUDA driver", name); \
    return false;                                                                              \
  }
  DRIVER_FUNCTIONS(FIND)
#undef FIND
  return true;
}

static bool find_device(Gpu* gpu, Frame* report) {
  CUresult result = gpu->driver.cuInit(0);
  if (result == CUDA_ERROR_NO_DEVICE) {
    fail(report, DEVICE_FAULT, "this module needs an NVIDIA GPU, and the CUDA driver finds none; check CUDA_VISIBLE_DEVICES");
  }
  return succeeded(report, "cuInit", result) && CUDA(report, cuDeviceGet, &gpu->device, 0) &&
         CUDA(report, cuDevicePrimaryCtxRetain, &gpu->context, gpu->device);
}

static void explain_mismatch(Gpu* gpu, Frame* report, CUresult result) {
  char name[128] = "GPU";
  int major = 0, minor = 0;
  gpu->driver.cuDeviceGetName(name, sizeof name, gpu->device);
  gpu->driver.cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, gpu->device);
  gpu->driver.cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, gpu->device);
  const char* why = result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION ? ", whose driver is too old to translate the PTX" : "";
  const char* way = major < 8 ? "sparsec needs sm_80 or later" : "compile it again for that architecture";
  fail(report, DEVICE_FAULT, "this module was compiled for %s, and the %s is sm_%d%d%s; %s",
       sparsec_cuda_image.architectures, name, major, minor, why, way);
}

static bool load_code(Gpu* gpu, Frame* report) {
  const Image* image = &sparsec_cuda_image;
  CUresult result = gpu->driver.cuModuleLoadData(&gpu->code, image->fatbin);
  if (result == CUDA_ERROR_NO_BINARY_FOR_GPU || result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION) {
    explain_mismatch(gpu, report, result);
  }
  bool loaded = succeeded(report, "cuModuleLoadData", result);
  for (int at = 0; loaded && at < image->kernel_count; at++) {
    const KernelEntry* kernel = &image->kernels[at];
    loaded = CUDA(report, cuModuleGetFunction, &gpu->functions[at], gpu->code, kernel->name) &&
             (!kernel->shared_bytes || CUDA(report, cuFuncSetAttribute, gpu->functions[at],
                                            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel->shared_bytes));
  }
  return loaded;
}

static void load_weights(Module* module, Frame* report) {
  Gpu* gpu = module->device;
  if (CUDA(report, cuMemAlloc_v2, &gpu->weights, module->weight_bytes) &&
      CUDA(report, cuMemcpyHtoDAsync_v2, gpu->weights, module->weights, module->weight_bytes, NULL) &&
      CUDA(report, cuStreamSynchronize, NULL)) {
    module->weights = (const void*)gpu->weights;
  }
}

void device_open(Module* module, Frame* report) {
  Gpu* gpu = module->device = calloc(1, sizeof(Gpu) + sparsec_cuda_image.kernel_count * sizeof(CUfunction));
  if (!gpu) {
    fail(report, NO_MEMORY, "out of memory");
    return;
  }
  gpu->process = getpid();
  pthread_mutex_init(&gpu->loans_lock, NULL);
  if (load_driver(&gpu->driver, report) && find_device(gpu, report) && CUDA(report, cuCtxPushCurrent_v2, gpu->context)) {
    if (load_code(gpu, report)) load_weights(module, report);
    leave_context(gpu);
  }
  if (report->status != OK) device_close(module);
}

void device_close(Module* module) {
  Gpu* gpu = module->device;
  if (gpu->context && enter_context(gpu) == 0) {
    free_loans(gpu, true);
    if (gpu->weights) gpu->driver.cuMemFree_v2(gpu->weights);
    if (gpu->code) gpu->driver.cuModuleUnload(gpu->code);
    leave_context(gpu);
  }
  if (gpu->context && !is_forked(gpu)) gpu->driver.cuDevicePrimaryCtxRelease_v2(gpu->device);
  free(gpu);
}

void device_forget(Frame* frame) {
  Gpu* gpu = gpu_of(frame);
  Lane* lane = lane_of(frame);
  if (lane && enter_context(gpu) == 0) {
    for (int64_t at = 0; at < frame->module->layout.slots; at++) gpu_free(gpu, &frame->slots[at]);
    for (int64_t at = 0; at < frame->module->layout.outputs; at++) gpu_free(gpu, &lane->outputs[at]);
    for (int at = 0; at < GPU_SCRATCH_BLOCKS; at++) gpu_free(gpu, &lane->scratch[at]);
    for (int at = 0; at < KEPT_PROGRAMS; at++) forget_program(gpu, &lane->kept[at]);
    forget_program(gpu, &lane->pending);
    gpu_free(gpu, &lane->counters);
    gpu_free(gpu, &lane->refusal);
    gpu_free(gpu, &lane->cache_filler);
    for (int at = 0; at < 2; at++) {
      if (lane->events[at]) gpu->driver.cuEventDestroy_v2(lane->events[at]);
    }
    if (lane->stream) gpu->driver.cuStreamDestroy_v2(lane->stream);
    leave_context(gpu);
  }
  free(lane);
}
