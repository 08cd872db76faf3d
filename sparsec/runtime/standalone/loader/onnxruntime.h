/* The little of onnxruntime's C API that a custom operator needs, so that building one needs no header of its own.
 * The API only ever grows at its end. A test checks every place and type here against onnxruntime_c_api.h. */
#ifndef SPARSEC_ONNXRUNTIME_H
#define SPARSEC_ONNXRUNTIME_H

#include <stddef.h>
#include <stdint.h>

typedef struct OrtApi OrtApi;
typedef struct OrtCustomOp OrtCustomOp;
typedef struct OrtCustomOpDomain OrtCustomOpDomain;
typedef struct OrtKernelContext OrtKernelContext;
typedef struct OrtKernelInfo OrtKernelInfo;
typedef struct OrtSessionOptions OrtSessionOptions;
typedef struct OrtStatus OrtStatus;
typedef struct OrtTensorTypeAndShapeInfo OrtShape;
typedef struct OrtValue OrtValue;

enum { API_VERSION = 16, FAILED = 1, INVALID_ARGUMENT = 2, ANY_TYPE = 0, DEFAULT_MEMORY = 0, VARIADIC = 2 };

typedef struct {
  const OrtApi* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)(void);
} ApiBase;

/* Each with its place in OrtApi. */
#define API_FUNCTIONS(F)                                                                                        \
  F(0, OrtStatus*, CreateStatus, unsigned code, const char* message)                                            \
  F(26, OrtStatus*, CreateCustomOpDomain, const char* name, OrtCustomOpDomain** domain)                         \
  F(27, OrtStatus*, CustomOpDomain_Add, OrtCustomOpDomain*, const OrtCustomOp*)                                 \
  F(28, OrtStatus*, AddCustomOpDomain, OrtSessionOptions*, OrtCustomOpDomain*)                                  \
  F(51, OrtStatus*, GetTensorMutableData, OrtValue*, void** data)                                               \
  F(60, OrtStatus*, GetTensorElementType, const OrtShape*, unsigned* type)                                      \
  F(61, OrtStatus*, GetDimensionsCount, const OrtShape*, size_t* rank)                                          \
  F(62, OrtStatus*, GetDimensions, const OrtShape*, int64_t* sizes, size_t rank)                                \
  F(65, OrtStatus*, GetTensorTypeAndShape, const OrtValue*, OrtShape**)                                         \
  F(87, OrtStatus*, KernelInfoGetAttribute_string, const OrtKernelInfo*, const char* name, char*, size_t* room) \
  F(88, OrtStatus*, KernelContext_GetInputCount, const OrtKernelContext*, size_t*)                              \
  F(89, OrtStatus*, KernelContext_GetOutputCount, const OrtKernelContext*, size_t*)                             \
  F(90, OrtStatus*, KernelContext_GetInput, const OrtKernelContext*, size_t at, const OrtValue**)               \
  F(91, OrtStatus*, KernelContext_GetOutput, OrtKernelContext*, size_t at, const int64_t*, size_t, OrtValue**)  \
  F(93, void, ReleaseStatus, OrtStatus*)                                                                        \
  F(99, void, ReleaseTensorTypeAndShapeInfo, OrtShape*)                                                         \
  F(237, OrtStatus*, HasSessionConfigEntry, const OrtSessionOptions*, const char* key, int* found)              \
  F(238, OrtStatus*, GetSessionConfigEntry, const OrtSessionOptions*, const char* key, char*, size_t* room)

/* OrtCustomOp's members after its version, as far as API_VERSION has them. */
#define OPERATOR_FUNCTIONS(F)                                                                            \
  F(void*, CreateKernel, const OrtCustomOp*, const OrtApi*, const OrtKernelInfo*)                        \
  F(const char*, GetName, const OrtCustomOp*)                                                            \
  F(const char*, GetExecutionProviderType, const OrtCustomOp*)                                           \
  F(unsigned, GetInputType, const OrtCustomOp*, size_t)                                                  \
  F(size_t, GetInputTypeCount, const OrtCustomOp*)                                                       \
  F(unsigned, GetOutputType, const OrtCustomOp*, size_t)                                                 \
  F(size_t, GetOutputTypeCount, const OrtCustomOp*)                                                      \
  F(void, KernelCompute, void*, OrtKernelContext*)                                                       \
  F(void, KernelDestroy, void*)                                                                          \
  F(unsigned, GetInputCharacteristic, const OrtCustomOp*, size_t)                                        \
  F(unsigned, GetOutputCharacteristic, const OrtCustomOp*, size_t)                                       \
  F(int, GetInputMemoryType, const OrtCustomOp*, size_t)                                                 \
  F(int, GetVariadicInputMinArity, const OrtCustomOp*)                                                   \
  F(int, GetVariadicInputHomogeneity, const OrtCustomOp*)                                                \
  F(int, GetVariadicOutputMinArity, const OrtCustomOp*)                                                  \
  F(int, GetVariadicOutputHomogeneity, const OrtCustomOp*)                                               \
  F(OrtStatus*, CreateKernelV2, const OrtCustomOp*, const OrtApi*, const OrtKernelInfo*, void** kernel)  \
  F(OrtStatus*, KernelComputeV2, void* kernel, OrtKernelContext*)

/* Each with its number in ONNX, and its names in onnxruntime and numpy. */
#define ELEMENT_TYPES(F)                                                                                       \
  F(1, FLOAT, "float32") F(2, UINT8, "uint8") F(3, INT8, "int8") F(4, UINT16, "uint16") F(5, INT16, "int16")   \
  F(6, INT32, "int32") F(7, INT64, "int64") F(9, BOOL, "bool") F(10, FLOAT16, "float16")                       \
  F(11, DOUBLE, "float64") F(12, UINT32, "uint32") F(13, UINT64, "uint64") F(16, BFLOAT16, "bfloat16")         \
  F(17, FLOAT8E4M3FN, "float8_e4m3fn") F(18, FLOAT8E4M3FNUZ, "float8_e4m3fnuz") F(19, FLOAT8E5M2, "float8_e5m2") \
  F(20, FLOAT8E5M2FNUZ, "float8_e5m2fnuz")

typedef struct {
#define MEMBER(place, result, name, ...) result (*name)(__VA_ARGS__);
  API_FUNCTIONS(MEMBER)
#undef MEMBER
} Api;

typedef struct {
  uint32_t version;
#define MEMBER(result, name, ...) result (*name)(__VA_ARGS__);
  OPERATOR_FUNCTIONS(MEMBER)
#undef MEMBER
} Operator;

#endif
