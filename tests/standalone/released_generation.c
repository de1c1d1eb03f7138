/* Generates through the declarations of the first released header, which must never be changed here. */
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

typedef struct {
  int64_t max_new_tokens;
  int64_t min_new_tokens;
  const int64_t *eos_token_ids;
  size_t eos_token_count;
  int32_t do_sample;
  int64_t top_k;
  double top_p;
  double temperature;
  double repetition_penalty;
  uint64_t seed;
} fw_generation;

int32_t model_abi_version(void);
int model_open(const char *weights, int32_t threads, void **model);
const fw_generation *model_default_generation(void);
int model_generate(void *model, const int64_t *prompt, size_t prompt_length, const fw_generation *settings,
                   int (*on_token)(int64_t token, void *context), void *context);
void model_close(void *model);

static int print(int64_t token, void *file) { return fprintf(file, "%lld\n", (long long)token) < 0; }

int main(void) {
  const fw_generation *built = model_default_generation();
  if (model_abi_version() != 1 || built->repetition_penalty != 1.1 || built->seed != UINT64_MAX) return 1;
  if (built->eos_token_count != 2 || built->eos_token_ids[1] != 50 || built->min_new_tokens != -1) return 2;
  fw_generation settings = {12, 9, (const int64_t[]){7, 8}, 2, 1, 9, 0.9, 2.0, 1.5, 3};
  void *model;
  if (model_open(NULL, 0, &model)) return 3;
  int status = model_generate(model, (const int64_t[]){5, 9, 4}, 3, &settings, print, stdout);
  model_close(model);
  return status;
}
