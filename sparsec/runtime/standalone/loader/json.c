/* Finds values in JSON text without building a tree. Broken text gives NULL, and is never read past its end. */
#include "loader.h"

#include <stdlib.h>
#include <string.h>

static const char* after_space(const char* at) { return at + strspn(at, " \t\r\n"); }

static const char* after_string(const char* at) {
  for (at++; *at != '"'; at++) {
    if (*at == '\\') at++;
    if (!*at) return NULL;
  }
  return at + 1;
}

static const char* after_value(const char* at) {
  if (!*at || !strchr("\"[{", *at)) return at + strcspn(at, ",:]} \t\r\n");
  size_t depth = 0;
  do {
    if (*at == '"') {
      at = after_string(at);
      continue;
    }
    depth += (*at == '[' || *at == '{') - (*at == ']' || *at == '}');
    at = *at ? at + 1 : NULL;
  } while (at && depth > 0);
  return at;
}

const char* json_first(const char* container) {
  if (!container) return NULL;
  container = after_space(container);
  if (*container != '[' && *container != '{') return NULL;
  const char* at = after_space(container + 1);
  return *at == ']' || *at == '}' ? NULL : at;
}

const char* json_next(const char* item) {
  const char* at = item ? after_value(item) : NULL;
  if (!at) return NULL;
  at = after_space(at);
  return *at == ',' || *at == ':' ? after_space(at + 1) : NULL;
}

size_t json_length(const char* array) {
  size_t length = 0;
  for (const char* item = json_first(array); item; item = json_next(item)) length++;
  return length;
}

bool json_equals(const char* value, const char* plain) {
  size_t length = strlen(plain);
  return value && *value == '"' && !strncmp(value + 1, plain, length) && value[1 + length] == '"';
}

const char* json_member(const char* object, const char* key) {
  for (const char* at = json_first(object); at; at = json_next(json_next(at))) {
    if (json_equals(at, key)) return json_next(at);
  }
  return NULL;
}

int64_t json_integer(const char* value) {
  return value && *value >= '0' && *value <= '9' ? strtoll(value, NULL, 10) : -1;
}

/* The four digits after "\u", or -1. */
static long code_unit(const char* escape) {
  if (strncmp(escape, "\\u", 2) || strspn(escape + 2, "0123456789abcdefABCDEF") < 4) return -1;
  char digits[5] = {0};
  return strtol(memcpy(digits, escape + 2, 4), NULL, 16);
}

static char* put_utf8(char* out, long code) {
  static const unsigned char LEADS[] = {0x00, 0xC0, 0xE0, 0xF0};
  int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
  *out++ = (char)(LEADS[more] | code >> 6 * more);
  while (more--) *out++ = (char)(0x80 | (code >> 6 * more & 0x3F));
  return out;
}

char* json_string(const char* value) {
  static const char LETTERS[] = "bfnrt", CONTROLS[] = "\b\f\n\r\t";
  const char* end = value && *value == '"' ? after_string(value) : NULL;
  char* text = end ? malloc(end - value) : NULL;
  if (!text) return NULL;
  char* out = text;
  for (const char* at = value + 1; at < end - 1;) {
    long code = code_unit(at);
    if (code >= 0) {
      at += 6;
      if (code >> 10 == 0x36 && code_unit(at) >> 10 == 0x37) { /* a surrogate pair */
        code = 0x10000 + ((code & 0x3FF) << 10 | (code_unit(at) & 0x3FF));
        at += 6;
      }
      out = put_utf8(out, code);
    } else if (*at == '\\') {
      const char* letter = strchr(LETTERS, at[1]);
      *out++ = letter ? CONTROLS[letter - LETTERS] : at[1];
      at += 2;
    } else {
      *out++ = *at++;
    }
  }
  *out = 0;
  return text;
}
