// A CUDA driver whose GPU is the emulator. It is built against the real cuda.h, so names, constants and layouts are
// NVIDIA's. A stream does its work as late as it may, when someone waits for it, so a missing wait gives wrong values.
#include <cuda.h>
#include <dlfcn.h>

#include <cstring>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <set>

#include "emulator.h"

using Work = std::function<std::string()>;  // gives the fault, or nothing

struct CUfunc_st { void (*thread)(void**); int arguments; unsigned shared_limit = 48 << 10; };
struct CUmod_st { void* library; std::list<CUfunc_st> functions; };
struct CUstream_st { std::deque<Work> queue; size_t done = 0; bool blocking = true; };
struct CUevent_st { long threads = -1; bool timed; Work await; };
struct CUgraph_st { std::vector<Work> nodes; std::shared_ptr<bool> life = std::make_shared<bool>(); };
struct CUgraphExec_st { std::vector<Work> nodes; std::weak_ptr<bool> source; };

// What tests set and read.
extern "C" {
long emu_version = CUDA_VERSION, emu_devices = 1, emu_major = 9, emu_free_bytes = 1L << 30, emu_has_binary = 1;
long emu_kernels_run, emu_launches, emu_graph_launches, emu_graph_updates, emu_copied_bytes, emu_objects;
long emu_context_waits;
}

namespace {
std::recursive_mutex lock;
thread_local int contexts;
CUstream_st default_stream;
std::set<CUstream> streams;
std::string last_fault;
long threads_run;

#define NEED(condition, error) if (!(condition)) return CUDA_ERROR_##error
#define IN_CONTEXT std::lock_guard guard(lock); NEED(contexts > 0, INVALID_CONTEXT)

template <class T> CUresult create(T** handle) { return ++emu_objects, *handle = new T, CUDA_SUCCESS; }
template <class T> CUresult destroy(T* handle) { return --emu_objects, delete handle, CUDA_SUCCESS; }
char* at(CUdeviceptr address) { return reinterpret_cast<char*>(address); }
CUstream_st& named(CUstream stream) { return stream && stream != CU_STREAM_LEGACY ? *stream : default_stream; }

// Does what the stream has been given so far, and nothing that it is given later.
Work work_so_far(CUstream_st& stream) {
  return [&stream, end = stream.done + stream.queue.size()] {
    std::string fault;
    for (; stream.done < end; stream.queue.pop_front(), ++stream.done)
      if (fault.empty()) fault = stream.queue.front()();
    return fault;
  };
}

// A blocking stream waits for the default one.
CUresult queue(CUstream handle, Work work) {
  CUstream_st& stream = named(handle);
  if (stream.blocking && &stream != &default_stream) stream.queue.push_back(work_so_far(default_stream));
  return stream.queue.push_back(work), CUDA_SUCCESS;
}

CUresult on_memory(CUstream stream, std::vector<CUdeviceptr> ranges, size_t bytes, std::function<void()> action) {
  return queue(stream, [=]() -> std::string {
    for (CUdeviceptr start : ranges)
      if (!emu::is_device(at(start), bytes)) return "copy out of bounds";
    return action(), "";
  });
}

CUresult prepare(const CUDA_KERNEL_NODE_PARAMS& launch, Work& work) {
  const dim3 grid{launch.gridDimX, launch.gridDimY, launch.gridDimZ};
  const dim3 block{launch.blockDimX, launch.blockDimY, launch.blockDimZ};
  NEED(grid.x && grid.y && grid.z && block.x && block.x * block.y * block.z <= 1024, INVALID_VALUE);
  NEED(launch.sharedMemBytes <= launch.func->shared_limit && !launch.extra && !launch.kern, INVALID_VALUE);
  std::vector<uint64_t> words;
  for (int i = 0; i < launch.func->arguments; ++i) words.push_back(*static_cast<uint64_t*>(launch.kernelParams[i]));
  work = [=]() mutable {
    std::vector<void*> arguments;
    for (uint64_t& word : words) arguments.push_back(&word);
    ++emu_kernels_run, threads_run += long(grid.x) * block.x;
    return emu::launch(launch.func->thread, arguments.data(), grid, block, launch.sharedMemBytes);
  };
  return CUDA_SUCCESS;
}
}  // namespace

extern "C" {
void* emu_allocate(size_t bytes) { return ++emu_objects, emu::allocate(bytes); }
void emu_release(void* pointer) { emu_objects -= emu::release(pointer); }

// Another library's use of the GPU: a stream like PyTorch's, and a late read on it.
CUstream emu_other_stream() { return *streams.insert(new CUstream_st{.blocking = false}).first; }
void emu_read_later(CUstream stream, void* to, const void* from, size_t bytes) {
  on_memory(stream, {CUdeviceptr(from)}, bytes, [=] { std::memcpy(to, from, bytes); });
}

CUresult cuDriverGetVersion(int* version) { return *version = emu_version, CUDA_SUCCESS; }
CUresult cuInit(unsigned) { return emu_devices ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
CUresult cuDeviceGet(CUdevice* device, int number) { return *device = number, CUDA_SUCCESS; }
CUresult cuDeviceGetName(char* name, int size, CUdevice) { return std::strncpy(name, "emulator", size), CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_ILLEGAL_ADDRESS ? last_fault.c_str()
          : error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "refused";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return *value = emu_major, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return *value = 0, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return *value = 1024, CUDA_SUCCESS;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  return ++emu_objects, *context = reinterpret_cast<CUcontext>(&lock), CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return --emu_objects, CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext) { return ++contexts, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext*) { IN_CONTEXT; return --contexts, CUDA_SUCCESS; }

// The image is the path of the kernels as g++ compiled them.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  IN_CONTEXT;
  NEED(emu_has_binary, NO_BINARY_FOR_GPU);
  void* library = dlopen(static_cast<const char*>(image), RTLD_NOW);
  NEED(library, INVALID_IMAGE);
  return create(module), (*module)->library = library, CUDA_SUCCESS;
}
CUresult cuModuleUnload(CUmodule module) { IN_CONTEXT; return dlclose(module->library), destroy(module); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  IN_CONTEXT;
  void* thread = dlsym(module->library, (std::string(name) + "_thread").c_str());
  NEED(thread, NOT_FOUND);
  const int arguments = *static_cast<int*>(dlsym(module->library, (std::string(name) + "_arguments").c_str()));
  *function = &module->functions.emplace_back(CUfunc_st{reinterpret_cast<void (*)(void**)>(thread), arguments});
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  NEED(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= 227 << 10, INVALID_VALUE);
  return function->shared_limit = value, CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  IN_CONTEXT;
  NEED(bytes, INVALID_VALUE);
  NEED(bytes <= size_t(emu_free_bytes), OUT_OF_MEMORY);
  return *address = reinterpret_cast<CUdeviceptr>(emu_allocate(bytes)), CUDA_SUCCESS;
}
// The driver waits for the whole context first. That is counted, but not done: its manual does not promise it.
CUresult cuMemFree(CUdeviceptr address) { IN_CONTEXT; return ++emu_context_waits, emu_release(at(address)), CUDA_SUCCESS; }

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  IN_CONTEXT;
  emu_copied_bytes += bytes;
  return on_memory(stream, {to}, bytes, [=] { std::memcpy(at(to), from, bytes); });
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  IN_CONTEXT;
  emu_copied_bytes += bytes;
  return on_memory(stream, {from}, bytes, [=] { std::memcpy(to, at(from), bytes); });
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  IN_CONTEXT;
  emu_copied_bytes += bytes;
  return on_memory(stream, {to, from}, bytes, [=] { std::memcpy(at(to), at(from), bytes); });
}
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
  IN_CONTEXT;
  return on_memory(stream, {to}, bytes, [=] { std::memset(at(to), value, bytes); });
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  IN_CONTEXT;
  NEED(flags == CU_STREAM_DEFAULT, INVALID_VALUE);
  return create(stream), streams.insert(*stream), CUDA_SUCCESS;
}
CUresult cuStreamDestroy(CUstream stream) { IN_CONTEXT; return streams.erase(stream), destroy(stream); }

CUresult cuStreamSynchronize(CUstream stream) {
  IN_CONTEXT;
  if (std::string fault = work_so_far(named(stream))(); !fault.empty()) return last_fault = fault, CUDA_ERROR_ILLEGAL_ADDRESS;
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  IN_CONTEXT;
  ++emu_context_waits;
  for (CUstream stream : streams)
    if (CUresult error = cuStreamSynchronize(stream)) return error;
  return cuStreamSynchronize(nullptr);
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  IN_CONTEXT;
  return create(event), (*event)->timed = !(flags & CU_EVENT_DISABLE_TIMING), CUDA_SUCCESS;
}
CUresult cuEventDestroy(CUevent event) { IN_CONTEXT; return destroy(event); }
CUresult cuEventRecord(CUevent event, CUstream stream) {
  IN_CONTEXT;
  NEED(&named(stream) == &default_stream || streams.count(stream), INVALID_HANDLE);
  event->threads = -1;
  if (event->timed) queue(stream, [=] { return event->threads = threads_run, ""; });
  return event->await = work_so_far(named(stream)), CUDA_SUCCESS;
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  IN_CONTEXT;
  NEED(event->await && flags == CU_EVENT_WAIT_DEFAULT, INVALID_VALUE);
  return queue(stream, event->await);
}
CUresult cuEventSynchronize(CUevent event) {
  IN_CONTEXT;
  NEED(event->await, INVALID_VALUE);
  return (last_fault = event->await()).empty() ? CUDA_SUCCESS : CUDA_ERROR_ILLEGAL_ADDRESS;
}

// The clock ticks a microsecond for each thread that runs. Modules ask for the name that CUDA 12.0 has too.
#undef cuEventElapsedTime
CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  NEED(start->threads >= 0 && end->threads >= 0, NOT_READY);
  return *milliseconds = 1e-3f * (end->threads - start->threads), CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
                        unsigned block_z, unsigned shared, CUstream stream, void** arguments, void** extra) {
  IN_CONTEXT;
  Work work;
  if (CUresult error = prepare({function, x, y, z, block_x, block_y, block_z, shared, arguments, extra}, work)) return error;
  return ++emu_launches, queue(stream, work);
}

CUresult cuGraphCreate(CUgraph* graph, unsigned) { IN_CONTEXT; return create(graph); }
CUresult cuGraphDestroy(CUgraph graph) { IN_CONTEXT; return destroy(graph); }
CUresult cuGraphExecDestroy(CUgraphExec graph) { IN_CONTEXT; return destroy(graph); }

// A node is its place in the graph, from 1. Nodes that are not one chain would run side by side.
CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* before, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS* launch) {
  IN_CONTEXT;
  NEED(graph->nodes.empty() ? !count : count == 1 && size_t(before[0]) == graph->nodes.size(), INVALID_VALUE);
  const CUresult result = prepare(*launch, graph->nodes.emplace_back());
  return *node = reinterpret_cast<CUgraphNode>(graph->nodes.size()), result;
}

CUresult cuGraphInstantiate(CUgraphExec* made, CUgraph graph, unsigned long long) {
  IN_CONTEXT;
  return create(made), **made = {graph->nodes, graph->life}, CUDA_SUCCESS;
}

// A node's handle dies with the graph that it was added to.
CUresult cuGraphExecKernelNodeSetParams(CUgraphExec graph, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS* launch) {
  IN_CONTEXT;
  NEED(!graph->source.expired() && size_t(node) - 1 < graph->nodes.size(), INVALID_VALUE);
  return ++emu_graph_updates, prepare(*launch, graph->nodes[size_t(node) - 1]);
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  IN_CONTEXT;
  for (const Work& node : graph->nodes) queue(stream, node);
  return ++emu_graph_launches, CUDA_SUCCESS;
}
}
