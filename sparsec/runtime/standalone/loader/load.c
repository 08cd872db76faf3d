/* Open a module, describe it and close it. */
#include "loader.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static _Thread_local char last_error[2048];

bool fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(last_error, sizeof last_error, format, arguments);
  va_end(arguments);
  return false;
}

const char* sparsec_last_error(void) { return last_error; }

/* The first number in a type's name is its bits; "bool" has none. */
static size_t element_bytes(const char* dtype) {
  size_t bits = strtoul(dtype + strcspn(dtype, "0123456789"), NULL, 10);
  return bits > 8 ? bits / 8 : 1;
}

static bool read_port(const char* entry, sparsec_port* port) {
  const char *sizes = json_member(entry, "shape"), *sparse = json_member(entry, "sparse");
  port->name = json_string(json_member(entry, "name"));
  port->dtype = json_string(json_member(entry, "dtype"));
  port->rank = json_length(sizes);
  port->sparse = sparse && *sparse == 't';
  int64_t* shape = calloc(port->rank + 1, sizeof(int64_t));
  port->shape = shape;
  if (!port->name || !port->dtype || !shape) return false;
  port->element_bytes = element_bytes(port->dtype);
  for (const char* size = json_first(sizes); size; size = json_next(size)) *shape++ = json_integer(size);
  return true;
}

static bool read_ports(const char* entries, Ports* list) {
  list->ports = calloc(json_length(entries) + 1, sizeof(sparsec_port));
  if (!list->ports) return fail("out of memory");
  for (const char* entry = json_first(entries); entry; entry = json_next(entry)) {
    sparsec_port* port = &list->ports[list->count++];
    if (!read_port(entry, port)) return fail("cannot read the module's inputs and outputs");
    list->words += 2 + port->rank;
  }
  return true;
}

static void free_ports(Ports* list) {
  for (size_t at = 0; at < list->count; at++) {
    free((void*)list->ports[at].name);
    free((void*)list->ports[at].dtype);
    free((void*)list->ports[at].shape);
  }
  free(list->ports);
}

static bool read_cache(const char* entry, const Ports* inputs, Cache* cache) {
  cache->input = json_integer(json_member(entry, "input"));
  cache->output = json_integer(json_member(entry, "output"));
  cache->axis = json_integer(json_member(entry, "axis"));
  const sparsec_port* port = &inputs->ports[cache->input];
  const char *stored = json_member(entry, "stored"), *size = json_first(json_member(entry, "shape"));
  cache->in_place = stored && *stored == '"';
  cache->token_bytes = cache->in_place ? element_bytes(stored) : port->element_bytes;
  cache->runs = 1;
  cache->shape = calloc(port->rank, sizeof(int64_t));
  for (int64_t axis = 0; cache->shape && size; axis++, size = json_next(size)) {
    cache->shape[axis] = json_integer(size);
    if (axis != cache->axis) *(axis < cache->axis ? &cache->runs : &cache->token_bytes) *= cache->shape[axis];
  }
  return cache->shape || fail("out of memory");
}

static bool read_decoder(const char* entry, const Ports* inputs, Decoder* decoder) {
  const char* caches = json_member(entry, "caches");
  *decoder = (Decoder){.tokens = json_integer(json_member(entry, "tokens")),
                       .logits = json_integer(json_member(entry, "logits")),
                       .mask = json_integer(json_member(entry, "mask")),
                       .positions = json_integer(json_member(entry, "positions")),
                       .has_past = json_integer(json_member(entry, "has_past")),
                       .limit = json_integer(json_member(entry, "limit")),
                       .caches = calloc(json_length(caches) + 1, sizeof(Cache))};
  if (!decoder->caches) return fail("out of memory");
  for (const char* cache = json_first(caches); cache; cache = json_next(cache)) {
    if (!read_cache(cache, inputs, &decoder->caches[decoder->cache_count++])) return false;
  }
  return true;
}

static void append(char* text, size_t room, const char* separator, const char* json) {
  char* word = json_string(json);
  size_t length = strlen(text);
  snprintf(text + length, room - length, "%s%s", length ? separator : "", word ? word : "?");
  free(word);
}

/* The first that this machine can run. Otherwise the error is about the last, which asks least. */
static const char* choose_variant(const char* folder, const char* variants) {
  char wanted[64] = "", missing[512] = "";
  for (const char* variant = json_first(variants); variant; variant = json_next(variant)) {
    *wanted = *missing = 0;
    append(wanted, sizeof wanted, "", json_member(variant, "arch"));
    if (!json_equals(json_member(variant, "triple"), TRIPLE)) continue;
    for (const char* feature = json_first(json_member(variant, "features")); feature; feature = json_next(feature)) {
      char name[64] = "";
      append(name, sizeof name, "", feature);
      if (!has_feature(name)) append(missing, sizeof missing, ", ", feature);
    }
    if (!*missing) return variant;
  }
  fail("cannot run %s: it was compiled for %s, and this %s %s; compile it for this machine", folder, wanted,
       *missing ? "processor lacks" : "machine is", *missing ? missing : TRIPLE);
  return NULL;
}

static bool find_functions(sparsec_model* model) {
  model->run = dlsym(model->library, "sparsec_module_run");
  model->step = dlsym(model->library, "sparsec_module_step");
  model->trim = dlsym(model->library, "sparsec_module_trim");
  model->run_into = dlsym(model->library, "sparsec_module_run_into");
  model->close = dlsym(model->library, "sparsec_module_close");
  model->error = dlsym(model->library, "sparsec_module_error");
  model->grow_cache = dlsym(model->library, "sparsec_module_grow_cache");
  model->release = dlsym(model->library, "sparsec_module_release_after");
  return model->run && model->close && model->error;
}

static bool open_library(sparsec_model* model, const char* folder, const char* variant, int threads) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s", folder);
  append(path, sizeof path, "/", json_member(variant, "library"));
  model->library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!model->library) return fail("cannot open the module's library: %s", dlerror());
  void* (*open_module)(const void*, int64_t, int) = dlsym(model->library, "sparsec_module_open");
  if (!open_module || !find_functions(model)) return fail("%s is not a module's library", path);
  model->module = open_module(model->weights.data, (int64_t)model->weights.bytes, threads);
  return model->module || fail("%s", model->error());
}

static bool describe(sparsec_model* model, const char* manifest) {
  const char* weights = json_member(json_member(manifest, "files"), "weights.bin");
  append(model->weights_digest, sizeof model->weights_digest, "", json_member(weights, "sha256"));
  return read_ports(json_member(manifest, "inputs"), &model->inputs) &&
         read_ports(json_member(manifest, "outputs"), &model->outputs);
}

static bool open_model(sparsec_model* model, const char* folder, const char* manifest, int threads) {
  const char* variant = choose_variant(folder, json_member(manifest, "variants"));
  return variant && check_files(folder, manifest, &model->weights) && describe(model, manifest) &&
         read_decoder(json_member(variant, "decoder"), &model->inputs, &model->decoder) &&
         open_library(model, folder, variant, threads);
}

sparsec_model* sparsec_load(const char* folder, int threads) {
  if (!folder || !*folder || threads < 0 || threads > MOST_THREADS) {
    fail("sparsec_load takes a folder's name, and from 0 to %d threads", MOST_THREADS);
    return NULL;
  }
  char* manifest = read_manifest(folder);
  if (!manifest) return NULL;
  sparsec_model* model = calloc(1, sizeof *model);
  bool opened = model ? open_model(model, folder, manifest, threads ? threads : usable_cores()) : fail("out of memory");
  free(manifest);
  if (opened) return model;
  sparsec_free(model);
  return NULL;
}

sparsec_model* sparsec_borrow(const char* manifest, void* library, void* module) {
  sparsec_model* model = malloc(sizeof *model);
  if (model) *model = (sparsec_model){.borrowed = true, .library = library, .module = module};
  if (model ? describe(model, manifest) && find_functions(model) : fail("out of memory")) return model;
  sparsec_free(model);
  return NULL;
}

void sparsec_free(sparsec_model* model) {
  if (!model) return;
  if (model->module && !model->borrowed) model->close(model->module);
  if (model->library && !model->borrowed) dlclose(model->library);
  if (model->weights.data) munmap(model->weights.data, model->weights.bytes);
  for (size_t at = 0; at < model->decoder.cache_count; at++) free(model->decoder.caches[at].shape);
  free(model->decoder.caches);
  free_ports(&model->inputs);
  free_ports(&model->outputs);
  free(model);
}

void sparsec_trim(sparsec_model* model) {
  if (model && model->trim) model->trim(model->module);
}

size_t sparsec_input_count(const sparsec_model* model) { return model ? model->inputs.count : 0; }

size_t sparsec_output_count(const sparsec_model* model) { return model ? model->outputs.count : 0; }

const sparsec_port* sparsec_get_input(const sparsec_model* model, size_t position) {
  return position < sparsec_input_count(model) ? &model->inputs.ports[position] : NULL;
}

const sparsec_port* sparsec_get_output(const sparsec_model* model, size_t position) {
  return position < sparsec_output_count(model) ? &model->outputs.ports[position] : NULL;
}
