/* Many threads, bad inputs and a fork on one model of tests/modules.py. Prints "right" if all is. */
#include <pthread.h>
#include <sparsec.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { FEATURES = 48, MOST_ROWS = 200, THREADS = 4, CALLS = 40, SHAPES = 5 };
static const int64_t ROWS[SHAPES] = {0, 1, 17, 64, MOST_ROWS};
static float x[MOST_ROWS * FEATURES];
static int64_t ids[MOST_ROWS];
static sparsec_model* model;
static sparsec_tensor expected[SHAPES][2];

static void check(int holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "%s: %s\n", what, sparsec_last_error());
  exit(1);
}

static sparsec_status run(int64_t rows, const int64_t* tokens, sparsec_tensor* outputs) {
  int64_t shape[] = {rows, FEATURES};
  sparsec_tensor inputs[] = {{"float32", 2, shape, x}, {"int64", 1, shape, tokens}};
  return sparsec_run(model, inputs, 2, outputs, 2);
}

static void* call_often(void* first) {
  for (size_t call = (size_t)first; call < CALLS; call++) {
    sparsec_tensor outputs[2], *right = expected[call % SHAPES];
    check(run(ROWS[call % SHAPES], ids, outputs) == SPARSEC_OK, "run");
    check(!memcmp(outputs[0].data, right->data, right->shape[0] * right->shape[1] * sizeof(float)), "answer");
    sparsec_free_outputs(outputs, 2);
    if (rand() % 8 == 0) sparsec_trim(model);
    check(run(1, &(int64_t){777}, outputs) == SPARSEC_BAD_INPUT && strstr(sparsec_last_error(), "777"), "bad id");
  }
  return NULL;
}

int main(int argc, char** argv) {
  for (int at = 0; at < MOST_ROWS * FEATURES; at++) x[at] = (float)(at % 23) / 11 - 1;
  for (int at = 0; at < MOST_ROWS; at++) ids[at] = at % 50;
  check((model = sparsec_load(argv[1], 1)) != NULL, "load");
  for (int at = 0; at < SHAPES; at++) check(run(ROWS[at], ids, expected[at]) == SPARSEC_OK, "first run");
  sparsec_free(model);
  for (int threads = 2; threads <= 4; threads++) {
    check((model = sparsec_load(argv[1], threads)) != NULL, "load");
    pthread_t callers[THREADS];
    for (size_t at = 0; at < THREADS; at++) pthread_create(&callers[at], NULL, call_often, (void*)at);
    for (size_t at = 0; at < THREADS; at++) pthread_join(callers[at], NULL);
    if (argc > 2) {
      int status;
      if (fork() == 0) _exit(call_often(NULL) != NULL);
      check(wait(&status) > 0 && status == 0, "child");
    }
    sparsec_free(model);
  }
  for (int at = 0; at < SHAPES; at++) sparsec_free_outputs(expected[at], 2);
  puts("right");
}
