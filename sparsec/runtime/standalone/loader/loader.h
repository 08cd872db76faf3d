/* The parts of libsparsec.so. It reads what docs/module-format.md describes, as runtime/storage.py does. */
#ifndef SPARSEC_LOADER_H
#define SPARSEC_LOADER_H

#define _GNU_SOURCE
#include <sparsec.h>
#include <stdbool.h>

enum { SHA256_BLOCK = 64, SHA256_DIGITS = 64 };

typedef struct {
  sparsec_port* ports;
  size_t count;
  size_t words; /* of the request or the reply */
} Ports;

typedef struct {
  void* data;
  size_t bytes;
} Mapping;

/* As in runtime/manifest.py. */
typedef struct {
  int64_t input, output, axis;
  int64_t* shape;
  bool in_place;
  size_t runs, token_bytes; /* of the axes before the tokens', and of those after it */
} Cache;

typedef struct {
  int64_t tokens, logits, mask, positions, has_past, limit; /* -1 for none */
  Cache* caches;
  size_t cache_count;
} Decoder;

/* As in native/module.h. */
typedef struct {
  void* (*provide)(void* context, int64_t output, const int64_t* sizes);
  void* context;
} Destination;

struct sparsec_model {
  Ports inputs, outputs;
  Decoder decoder;
  Mapping weights;
  char weights_digest[SHA256_DIGITS + 1];
  bool borrowed; /* the library and the module are another loader's */
  void* library;
  void* module;
  int (*run)(void* module, const int64_t* request, int64_t* reply, double* marks);
  int (*step)(void* module, const int64_t* request, int64_t* reply, double* marks, int64_t last);
  void (*trim)(void* module); /* NULL in format 1 */
  int (*run_into)(void* module, const int64_t* request, int64_t* reply, const Destination* into); /* or NULL */
  void (*close)(void* module);
  const char* (*error)(void);
  /* Only a CUDA module has these, and its lent caches lie on the GPU. */
  void* (*grow_cache)(void* module, const void* old, int64_t old_pitch, int64_t pitch, int64_t runs, int64_t kept);
  void (*release)(void* module, void* data, const int64_t* streams, int64_t count);
};

/* load.c. It sets this thread's last error, and is always false. */
bool fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

/* For Python, which has opened the library and the module, and closes them after sparsec_free. Not in the C API. */
sparsec_model* sparsec_borrow(const char* manifest, void* library, void* module);

/* run.c. As sparsec_run, but the data of an output that went where `into` provided is NULL. */
sparsec_status run_into(sparsec_model* model, const sparsec_tensor* inputs, size_t input_count, sparsec_tensor* outputs,
                        size_t output_count, const Destination* into);

/* files.c. The manifest's text, or NULL. The caller frees it. */
char* read_manifest(const char* folder);
/* Check every file that the manifest lists, and map the weights. */
bool check_files(const char* folder, const char* manifest, Mapping* weights);
bool damaged(const char* folder, const char* file, const char* fault);

/* json.c. A value is a pointer into text that ends with a zero byte. Every function takes NULL for "none". */
const char* json_member(const char* object, const char* key);
const char* json_first(const char* container); /* an array's element, or an object's key */
const char* json_next(const char* item);       /* the next element or key; from a key, its value */
size_t json_length(const char* array);
int64_t json_integer(const char* value); /* -1 for anything but a whole number */
bool json_equals(const char* value, const char* plain);
char* json_string(const char* value); /* the caller frees it */

/* sha256.c */
typedef struct {
  uint32_t state[8];
  uint64_t bytes;
  void (*compress)(uint32_t state[8], const uint8_t* block);
} Sha256;
Sha256 sha256_start(void);
void sha256_add(Sha256* hash, const void* data, size_t bytes); /* whole blocks */
void sha256_finish(Sha256* hash, const void* data, size_t bytes, char digits[SHA256_DIGITS + 1]);

/* machine.c */
enum { MOST_THREADS = 1024 };
extern const char TRIPLE[];
bool has_feature(const char* name); /* as /proc/cpuinfo spells it */
int usable_cores(void);

#endif
