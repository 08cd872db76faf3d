/* One sequence of tokens that a decoder has read, and its cache. runtime/conversation.py does the same for Python. */
#include "loader.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { PIECE = 192, LEAST_ROOM = 256, ALIGNMENT = 64, SLACK = 64 };

typedef struct {
  char* data;
  int64_t length; /* in tokens: a lent cache's room, or all that another holds */
} Held;

struct sparsec_conversation {
  sparsec_model* model;
  int64_t length;
  int64_t* words; /* the request, then the reply */
  float* logits;
  Held caches[];
};

/* Where a port's address, location and sizes lie in the request or the reply. */
static int64_t* words_of(const Ports* list, int64_t* words, int64_t position) {
  for (int64_t at = 0; at < position; at++) words += 2 + list->ports[at].rank;
  return words;
}

static void* allocate(size_t bytes) { return aligned_alloc(ALIGNMENT, (bytes / ALIGNMENT + 1) * ALIGNMENT + SLACK); }

static bool is_on_gpu(const sparsec_model* model, const Cache* cache) { return cache->in_place && model->grow_cache; }

static void release(const sparsec_model* model, const Cache* cache, char* data) {
  if (is_on_gpu(model, cache)) {
    model->release(model->module, data, NULL, 0);
  } else {
    free(data);
  }
}

/* Move the first tokens into memory that has room for `length`. */
static bool resize(const sparsec_model* model, const Cache* cache, Held* held, int64_t tokens, int64_t length) {
  size_t old_pitch = held->length * cache->token_bytes, pitch = length * cache->token_bytes, kept = tokens * cache->token_bytes;
  bool on_gpu = is_on_gpu(model, cache);
  char* data = on_gpu ? model->grow_cache(model->module, held->data, old_pitch, pitch, cache->runs, kept)
                      : allocate(cache->runs * pitch);
  if (!data) return false;
  for (size_t run = 0; kept && !on_gpu && run < cache->runs; run++) memcpy(data + run * pitch, held->data + run * old_pitch, kept);
  release(model, cache, held->data);
  *held = (Held){data, length};
  return true;
}

static bool lend_caches(sparsec_conversation* self, int64_t count) {
  const Decoder* decoder = &self->model->decoder;
  for (size_t at = 0; at < decoder->cache_count; at++) {
    const Cache* cache = &decoder->caches[at];
    Held* held = &self->caches[at];
    int64_t total = self->length + count, room = 2 * total > LEAST_ROOM ? 2 * total : LEAST_ROOM;
    bool fits = cache->in_place ? total <= held->length : held->data && self->length == held->length;
    if (!fits && !resize(self->model, cache, held, self->length, cache->in_place ? room : self->length)) return false;
    int64_t* words = words_of(&self->model->inputs, self->words, cache->input);
    words[0] = (int64_t)held->data;
    words[1] = cache->in_place ? -held->length : 0;
    memcpy(words + 2, cache->shape, self->model->inputs.ports[cache->input].rank * sizeof(int64_t));
    words[2 + cache->axis] = self->length;
  }
  return true;
}

/* Give an input `count` numbers: those of `values`, or else first, first + step and so on. */
static bool feed(sparsec_conversation* self, int64_t input, const int64_t* values, int64_t first, int64_t step,
                 int64_t count) {
  if (input < 0) return true;
  const sparsec_port* port = &self->model->inputs.ports[input];
  int64_t* words = words_of(&self->model->inputs, self->words, input);
  char* data = allocate(count * port->element_bytes);
  for (int64_t at = 0; data && at < count; at++) {
    int64_t value = values ? values[at] : first + at * step;
    float real = (float)value; /* every supported processor is little-endian */
    memcpy(data + at * port->element_bytes, *port->dtype == 'f' ? (void*)&real : (void*)&value, port->element_bytes);
  }
  free((void*)words[0]);
  words[0] = (int64_t)data;
  for (size_t axis = 0; axis < port->rank; axis++) words[2 + axis] = axis + 1 < port->rank ? 1 : count;
  return data != NULL;
}

/* Keep the last position's logits and the caches that were not lent, and free the other outputs. */
static void take_outputs(sparsec_conversation* self, int64_t* reply, size_t* vocabulary) {
  const Decoder* decoder = &self->model->decoder;
  const Ports* outputs = &self->model->outputs;
  for (size_t at = 0; at < decoder->cache_count; at++) {
    const Cache* cache = &decoder->caches[at];
    int64_t* words = words_of(outputs, reply, cache->output);
    if (!cache->in_place) {
      free(self->caches[at].data);
      self->caches[at] = (Held){(char*)words[0], words[2 + cache->axis]};
    }
    words[0] = 0;
  }
  int64_t* words = words_of(outputs, reply, decoder->logits);
  size_t rank = outputs->ports[decoder->logits].rank, rows = rank == 3 ? words[3] : words[2];
  *vocabulary = words[1 + rank];
  free(self->logits);
  self->logits = memmove((float*)words[0], (float*)words[0] + (rows - 1) * *vocabulary, *vocabulary * sizeof(float));
  words[0] = 0;
  for (size_t at = 0; at < outputs->count; reply += 2 + outputs->ports[at++].rank) free((void*)reply[0]);
}

static sparsec_status step(sparsec_conversation* self, const int64_t* tokens, int64_t count, size_t* vocabulary) {
  sparsec_model* model = self->model;
  const Decoder* decoder = &model->decoder;
  if (!lend_caches(self, count) || !feed(self, decoder->tokens, tokens, 0, 0, count) ||
      !feed(self, decoder->mask, NULL, 1, 0, self->length + count) ||
      !feed(self, decoder->positions, NULL, self->length, 1, count) ||
      !feed(self, decoder->has_past, NULL, self->length > 0, 0, 1)) {
    return fail("out of memory"), SPARSEC_NO_MEMORY;
  }
  int64_t* reply = self->words + model->inputs.words;
  sparsec_status status = model->step(model->module, self->words, reply, NULL, 1);
  if (status != SPARSEC_OK) return fail("%s", model->error()), status;
  take_outputs(self, reply, vocabulary);
  self->length += count;
  return SPARSEC_OK;
}

static bool check_tokens(const sparsec_conversation* self, const int64_t* tokens, size_t count) {
  if (!count) return fail("the prompt is empty; give at least one token, such as the model's start token");
  int64_t limit = self->model->decoder.limit, total = self->length + (int64_t)count;
  if (limit >= 0 && total > limit) {
    return fail("a context of %" PRId64 " tokens is past the model's limit of %" PRId64, total, limit);
  }
  for (size_t at = 0; at < count; at++) {
    if (tokens[at] < 0 || tokens[at] > INT32_MAX) return fail("%" PRId64 " is no token id", tokens[at]);
  }
  return true;
}

sparsec_status sparsec_read_tokens(sparsec_conversation* self, const int64_t* tokens, size_t count,
                                   const float** logits, size_t* vocabulary) {
  if (!self || (count && !tokens) || !logits || !vocabulary) {
    return fail("sparsec_read_tokens was given NULL"), SPARSEC_BAD_INPUT;
  }
  *logits = NULL;
  if (!check_tokens(self, tokens, count)) return SPARSEC_BAD_INPUT;
  int64_t before = self->length;
  for (size_t done = 0; done < count; done += PIECE) {
    sparsec_status status = step(self, tokens + done, count - done < PIECE ? count - done : PIECE, vocabulary);
    if (status != SPARSEC_OK) return self->length = before, status;
  }
  *logits = self->logits;
  return SPARSEC_OK;
}

static bool is_plain(const Ports* list, int64_t position) {
  return position < 0 || !strstr(list->ports[position].dtype, "float") ||
         !strcmp(list->ports[position].dtype, "float32") ||
         fail("a conversation needs '%s' as float32, not %s; use sparsec_run", list->ports[position].name,
              list->ports[position].dtype);
}

sparsec_conversation* sparsec_start_conversation(sparsec_model* model) {
  if (!model || !model->step || !model->decoder.cache_count) {
    fail("this module is no decoder with a key/value cache, or it has format version 1 and must be compiled again");
    return NULL;
  }
  if (!is_plain(&model->outputs, model->decoder.logits) || !is_plain(&model->inputs, model->decoder.mask)) return NULL;
  sparsec_conversation* self = calloc(1, sizeof *self + model->decoder.cache_count * sizeof(Held));
  int64_t* words = calloc(model->inputs.words + model->outputs.words, sizeof(int64_t));
  if (self && words) return self->model = model, self->words = words, self;
  free(self);
  free(words);
  fail("out of memory");
  return NULL;
}

size_t sparsec_conversation_length(const sparsec_conversation* self) { return self ? self->length : 0; }

void sparsec_rewind(sparsec_conversation* self, size_t length) {
  if (self && length < (size_t)self->length) self->length = length;
}

void sparsec_end_conversation(sparsec_conversation* self) {
  if (!self) return;
  const Decoder* decoder = &self->model->decoder;
  int64_t fed[] = {decoder->tokens, decoder->mask, decoder->positions, decoder->has_past};
  for (size_t at = 0; at < sizeof fed / sizeof *fed; at++) {
    if (fed[at] >= 0) free((void*)*words_of(&self->model->inputs, self->words, fed[at]));
  }
  for (size_t at = 0; at < decoder->cache_count; at++) release(self->model, &decoder->caches[at], self->caches[at].data);
  free(self->logits);
  free(self->words);
  free(self);
}
