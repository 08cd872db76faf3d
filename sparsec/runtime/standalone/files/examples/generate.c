/* Print the likeliest tokens after a prompt: generate FOLDER COUNT TOKEN... */
#include <inttypes.h>
#include <sparsec.h>
#include <stdio.h>
#include <stdlib.h>

static int generate(sparsec_conversation* conversation, int64_t* tokens, size_t count, long wanted) {
  for (; wanted > 0; wanted--, count = 1) {
    const float* logits;
    size_t vocabulary, best = 0;
    if (sparsec_read_tokens(conversation, tokens, count, &logits, &vocabulary) != SPARSEC_OK) return 1;
    for (size_t token = 1; token < vocabulary; token++) best = logits[token] > logits[best] ? token : best;
    tokens[0] = (int64_t)best;
    printf("%" PRId64 "\n", tokens[0]);
  }
  return 0;
}

int main(int argc, char** argv) {
  if (argc < 4) return fprintf(stderr, "usage: %s FOLDER COUNT TOKEN...\n", argv[0]), 2;
  size_t count = (size_t)argc - 3;
  int64_t* tokens = (int64_t*)malloc(count * sizeof(int64_t));
  if (!tokens) return 1;
  for (size_t at = 0; at < count; at++) tokens[at] = atoll(argv[3 + at]);
  sparsec_model* model = sparsec_load(argv[1], 0);
  sparsec_conversation* conversation = model ? sparsec_start_conversation(model) : NULL;
  int failed = !conversation || generate(conversation, tokens, count, atol(argv[2]));
  if (failed) fprintf(stderr, "%s\n", sparsec_last_error());
  sparsec_end_conversation(conversation);
  sparsec_free(model);
  free(tokens);
  return failed;
}
