/* Makes bad requests of a language model with no encoder, and then a good one, whose tokens it prints. */
#include <stdio.h>
#include <string.h>

#include "model.h"

static fw_model *model;
static const int64_t prompt[] = {5, 9, 4};

static int print(int64_t token, void *file) { return fprintf(file, "%lld\n", (long long)token) < 0; }

static int is_refused(const fw_request *request, const char *words) {
  if (model_generate_from(model, request, print, stdout) == FW_BAD_ARGUMENT && strstr(model_last_error(), words)) return 1;
  fprintf(stderr, "no error with: %s\n", words);
  return 0;
}

static int is_setting_refused(fw_setting setting, const char *words) {
  return is_refused(&(fw_request){.prompt = prompt, .prompt_length = 3, .settings = &setting, .setting_count = 1}, words);
}

int main(void) {
  if (model_open(NULL, 0, &model) || model_describe_source()) return 1;
  DLTensor source = {0};
  int is_fine = is_refused(NULL, "the request is a null pointer") &&
                is_refused(&(fw_request){.prompt_length = 1}, "the prompt is a null pointer") &&
                is_refused(&(fw_request){.prompt = prompt, .prompt_length = SIZE_MAX}, "needs room") &&
                is_refused(&(fw_request){.prompt = prompt, .prompt_length = 1, .source = &source}, "no encoder") &&
                is_refused(&(fw_request){.setting_count = 1}, "the settings are a null pointer") &&
                is_setting_refused((fw_setting){NULL, NULL, 0}, "the name of a setting is a null pointer") &&
                is_setting_refused((fw_setting){"top_k", NULL, 1}, "the values of top_k are a null pointer") &&
                is_setting_refused((fw_setting){"bad_words_ids", (double[]){3, 4}, 2}, "no end of a phrase");
  fw_setting settings[] = {
      {"do_sample", (double[]){1}, 1}, {"temperature", (double[]){3}, 1}, {"top_p", (double[]){0.9}, 1},
      {"min_p", (double[]){0.1}, 1},   {"bad_words_ids", (double[]){4, 7, FW_END_OF_PHRASE}, 3},
  };
  fw_request request = {.prompt = prompt, .prompt_length = 3, .settings = settings, .setting_count = 5, .seed = &(uint64_t){8}};
  is_fine = is_fine && model_generate_from(model, &request, print, stdout) == FW_OK;
  model_close(model);
  return !is_fine;
}
