/* Load and run a module that sparsec compiled. For C99 and C++. */
#ifndef SPARSEC_H
#define SPARSEC_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct sparsec_model sparsec_model;

typedef enum {
  SPARSEC_OK = 0,
  SPARSEC_BAD_INPUT = 1, /* a wrong count, type, shape or value; the model can still be used */
  SPARSEC_NO_MEMORY = 2,
  SPARSEC_DEVICE_FAULT = 3
} sparsec_status;

/* An input or output, as the ONNX file declares it. It lives as long as its model. */
typedef struct {
  const char* name;
  const char* dtype; /* as numpy spells it: "float32", "int64", "bool", ... */
  size_t element_bytes;
  size_t rank;
  const int64_t* shape; /* -1 for a dynamic size */
  int sparse;           /* the input's data is a sparsec_csr */
} sparsec_port;

/* An array in the host's memory: contiguous, row-major, and aligned for its type. */
typedef struct {
  const char* dtype;
  size_t rank;
  const int64_t* shape;
  const void* data;
} sparsec_tensor;

/* A sparse float32 matrix. A row's columns may be unsorted, and repeated ones add up. */
typedef struct {
  const int32_t* starts; /* rows + 1 of them, rising from 0 to the number of entries */
  const int32_t* columns;
  const float* values;
} sparsec_csr;

/* Check the module's files and open it. 0 threads means the cores that this process may use. NULL on failure.
 * A module is native code: load only those that you trust. */
sparsec_model* sparsec_load(const char* folder, int threads);

/* No call may be running on the model. Its outputs stay valid. NULL is ignored. */
void sparsec_free(sparsec_model* model);

/* Give back the memory that is kept between calls. Calls may be running, and keep theirs. */
void sparsec_trim(sparsec_model* model);

size_t sparsec_input_count(const sparsec_model* model);
size_t sparsec_output_count(const sparsec_model* model);

/* NULL when the position is past the end. */
const sparsec_port* sparsec_get_input(const sparsec_model* model, size_t position);
const sparsec_port* sparsec_get_output(const sparsec_model* model, size_t position);

/* Both arrays are in the order of the ports. On success the caller owns the outputs; on failure they are zeroed.
 * Any number of threads may run one model at once, and so may a forked child. */
sparsec_status sparsec_run(sparsec_model* model, const sparsec_tensor* inputs, size_t input_count,
                           sparsec_tensor* outputs, size_t output_count);

/* Free what sparsec_run put into the array, and zero it. */
void sparsec_free_outputs(sparsec_tensor* outputs, size_t count);

/* One sequence of tokens that a decoder has read. Its key/value cache stays in place from call to call.
 * Any number may share a model, each on a thread of its own. End them before the model is freed. */
typedef struct sparsec_conversation sparsec_conversation;

/* NULL if the model is no decoder. */
sparsec_conversation* sparsec_start_conversation(sparsec_model* model);

/* Add the tokens, and give the last one's logits, which are valid until the next call. A failure adds none. */
sparsec_status sparsec_read_tokens(sparsec_conversation* conversation, const int64_t* tokens, size_t count,
                                   const float** logits, size_t* vocabulary);

size_t sparsec_conversation_length(const sparsec_conversation* conversation);

/* Forget all but the first `length` tokens. */
void sparsec_rewind(sparsec_conversation* conversation, size_t length);

/* NULL is ignored. */
void sparsec_end_conversation(sparsec_conversation* conversation);

/* Why this thread's last failed call failed. Valid until its next failure. */
const char* sparsec_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
