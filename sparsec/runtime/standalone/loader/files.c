/* Check a module's files against its manifest, before any of its code runs. */
#include "loader.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { FORMAT_VERSION = 2, CHUNK_BYTES = 256 << 10 };
static const char MANIFEST[] = "manifest.json", WEIGHTS[] = "weights.bin";

bool damaged(const char* folder, const char* file, const char* fault) {
  return fail("%s is damaged: %s %s; copy or compile the module again", folder, file, fault);
}

/* The descriptor, or -1. It does not wait, as it would for a pipe. */
static int open_file(const char* folder, const char* name, size_t* bytes) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  struct stat status;
  if (file >= 0 && fstat(file, &status) == 0) {
    *bytes = (size_t)status.st_size;
    return file;
  }
  if (errno != ENOENT) {
    fail("cannot read %s: %m", path);
  } else if (name == MANIFEST) {
    fail("%s is not a compiled module: it has no %s", folder, MANIFEST);
  } else {
    damaged(folder, name, "is missing");
  }
  if (file >= 0) close(file);
  return -1;
}

static bool read_exactly(int file, char* buffer, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    ssize_t got = read(file, buffer + done, bytes - done);
    if (got == 0 || (got < 0 && errno != EINTR)) return false;
    if (got > 0) done += (size_t)got;
  }
  return true;
}

/* The checksum is that of the text with its own digits written as zeros. */
static bool check_manifest(const char* folder, char* text, size_t bytes) {
  int64_t version = json_integer(json_member(text, "format_version"));
  if (version > FORMAT_VERSION) {
    return fail("%s has format version %" PRId64 ", and this library reads up to %d; use a newer libsparsec.so",
                folder, version, FORMAT_VERSION);
  }
  char* checksum = (char*)json_member(text, "checksum");
  if (!checksum || strnlen(checksum, SHA256_DIGITS + 1) <= SHA256_DIGITS) {
    return damaged(folder, MANIFEST, "cannot be read");
  }
  char stated[SHA256_DIGITS], digits[SHA256_DIGITS + 1];
  memcpy(stated, checksum + 1, SHA256_DIGITS);
  memset(checksum + 1, '0', SHA256_DIGITS);
  Sha256 hash = sha256_start();
  sha256_finish(&hash, text, bytes, digits);
  return !memcmp(stated, digits, SHA256_DIGITS) || damaged(folder, MANIFEST, "has been altered");
}

char* read_manifest(const char* folder) {
  size_t bytes;
  int file = open_file(folder, MANIFEST, &bytes);
  if (file < 0) return NULL;
  char* text = calloc(bytes + 1, 1);
  bool whole = text && read_exactly(file, text, bytes);
  close(file);
  if (whole ? check_manifest(folder, text, bytes) : damaged(folder, MANIFEST, "cannot be read")) return text;
  free(text);
  return NULL;
}

/* Read, not mapped: pages that no call touches stay out of this process. */
static bool hash_file(int file, size_t bytes, char* digits) {
  char* chunk = malloc(CHUNK_BYTES);
  Sha256 hash = sha256_start();
  for (; chunk && bytes > CHUNK_BYTES && read_exactly(file, chunk, CHUNK_BYTES); bytes -= CHUNK_BYTES) {
    sha256_add(&hash, chunk, CHUNK_BYTES);
  }
  bool whole = chunk && bytes <= CHUNK_BYTES && read_exactly(file, chunk, bytes);
  if (whole) sha256_finish(&hash, chunk, bytes, digits);
  free(chunk);
  return whole;
}

static bool map_weights(const char* folder, int file, size_t bytes, Mapping* weights) {
  void* data = mmap(NULL, bytes, PROT_READ, MAP_SHARED, file, 0);
  if (data == MAP_FAILED) return fail("cannot map %s/%s: %m", folder, WEIGHTS);
  *weights = (Mapping){data, bytes};
  return true;
}

static bool check_file(const char* folder, const char* name, const char* digest, Mapping* weights) {
  size_t bytes;
  int file = open_file(folder, name, &bytes);
  if (file < 0) return false;
  int64_t expected = json_integer(json_member(digest, "bytes"));
  char digits[SHA256_DIGITS + 1], fault[80];
  bool good;
  if ((int64_t)bytes != expected) {
    snprintf(fault, sizeof fault, "has %zu bytes instead of %" PRId64, bytes, expected);
    good = damaged(folder, name, fault);
  } else if (!hash_file(file, bytes, digits)) {
    good = damaged(folder, name, "cannot be read");
  } else if (!json_equals(json_member(digest, "sha256"), digits)) {
    good = damaged(folder, name, "has been altered");
  } else {
    good = strcmp(name, WEIGHTS) || weights->data || map_weights(folder, file, bytes, weights);
  }
  close(file);
  return good;
}

bool check_files(const char* folder, const char* manifest, Mapping* weights) {
  for (const char* key = json_first(json_member(manifest, "files")); key; key = json_next(json_next(key))) {
    char* name = json_string(key);
    bool good = name ? check_file(folder, name, json_next(key), weights) : damaged(folder, MANIFEST, "cannot be read");
    free(name);
    if (!good) return false;
  }
  return weights->data || damaged(folder, MANIFEST, "lists no weights");
}
