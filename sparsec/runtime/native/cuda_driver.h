/* The part of the CUDA driver API that modules use, declared here so that building one needs no cuda.h. */
#ifndef SPARSEC_CUDA_DRIVER_H
#define SPARSEC_CUDA_DRIVER_H

#include <stddef.h>

#ifndef CUDA_VERSION /* a test includes the real header first, and compares the functions below with it */
typedef unsigned CUresult;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st* CUcontext;
typedef struct CUmod_st* CUmodule;
typedef struct CUfunc_st* CUfunction;
typedef struct CUstream_st* CUstream;
typedef struct CUevent_st* CUevent;
typedef struct CUgraph_st* CUgraph;
typedef struct CUgraphNode_st* CUgraphNode;
typedef struct CUgraphExec_st* CUgraphExec;

typedef struct {
  CUfunction func;
  unsigned gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes;
  void **kernelParams, **extra;
  void *kern, *ctx;
} CUDA_KERNEL_NODE_PARAMS_v2;

enum {
  CUDA_ERROR_OUT_OF_MEMORY = 2,
  CUDA_ERROR_NOT_INITIALIZED = 3,
  CUDA_ERROR_NO_DEVICE = 100,
  CUDA_ERROR_NO_BINARY_FOR_GPU = 209,
  CUDA_ERROR_UNSUPPORTED_PTX_VERSION = 222,
  CU_STREAM_DEFAULT = 0,
  CU_EVENT_DEFAULT = 0,
  CU_EVENT_DISABLE_TIMING = 2,
  CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE = 38,
  CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
  CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
  CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
};
#endif

/* Each is the symbol that the driver exports, and has done since CUDA 12.0 at the latest. */
#define DRIVER_FUNCTIONS(X)                                                                                   \
  X(cuInit, unsigned)                                                                                         \
  X(cuGetErrorString, CUresult, const char**)                                                                 \
  X(cuDeviceGet, int*, int)                                                                                   \
  X(cuDeviceGetName, char*, int, int)                                                                         \
  X(cuDeviceGetAttribute, int*, unsigned, int)                                                                \
  X(cuDevicePrimaryCtxRetain, CUcontext*, int)                                                                \
  X(cuDevicePrimaryCtxRelease_v2, int)                                                                        \
  X(cuCtxPushCurrent_v2, CUcontext)                                                                           \
  X(cuCtxPopCurrent_v2, CUcontext*)                                                                           \
  X(cuCtxSynchronize, void)                                                                                   \
  X(cuModuleLoadData, CUmodule*, const void*)                                                                 \
  X(cuModuleUnload, CUmodule)                                                                                 \
  X(cuModuleGetFunction, CUfunction*, CUmodule, const char*)                                                  \
  X(cuFuncSetAttribute, CUfunction, unsigned, int)                                                            \
  X(cuMemAlloc_v2, CUdeviceptr*, size_t)                                                                      \
  X(cuMemFree_v2, CUdeviceptr)                                                                                \
  X(cuMemcpyHtoDAsync_v2, CUdeviceptr, const void*, size_t, CUstream)                                         \
  X(cuMemcpyDtoHAsync_v2, void*, CUdeviceptr, size_t, CUstream)                                               \
  X(cuMemcpyDtoDAsync_v2, CUdeviceptr, CUdeviceptr, size_t, CUstream)                                         \
  X(cuMemsetD8Async, CUdeviceptr, unsigned char, size_t, CUstream)                                            \
  X(cuStreamCreate, CUstream*, unsigned)                                                                      \
  X(cuStreamDestroy_v2, CUstream)                                                                             \
  X(cuStreamSynchronize, CUstream)                                                                            \
  X(cuStreamWaitEvent, CUstream, CUevent, unsigned)                                                           \
  X(cuEventCreate, CUevent*, unsigned)                                                                        \
  X(cuEventDestroy_v2, CUevent)                                                                               \
  X(cuEventRecord, CUevent, CUstream)                                                                         \
  X(cuEventSynchronize, CUevent)                                                                              \
  X(cuEventElapsedTime, float*, CUevent, CUevent)                                                             \
  X(cuLaunchKernel, CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,         \
    CUstream, void**, void**)                                                                                 \
  X(cuGraphCreate, CUgraph*, unsigned)                                                                        \
  X(cuGraphDestroy, CUgraph)                                                                                  \
  X(cuGraphAddKernelNode_v2, CUgraphNode*, CUgraph, const CUgraphNode*, size_t,                               \
    const CUDA_KERNEL_NODE_PARAMS_v2*)                                                                        \
  X(cuGraphInstantiateWithFlags, CUgraphExec*, CUgraph, unsigned long long)                                   \
  X(cuGraphExecKernelNodeSetParams_v2, CUgraphExec, CUgraphNode, const CUDA_KERNEL_NODE_PARAMS_v2*)           \
  X(cuGraphExecDestroy, CUgraphExec)                                                                          \
  X(cuGraphLaunch, CUgraphExec, CUstream)

typedef struct {
#define FIELD(name, ...) CUresult (*name)(__VA_ARGS__);
  DRIVER_FUNCTIONS(FIELD)
#undef FIELD
} Driver;

#endif
