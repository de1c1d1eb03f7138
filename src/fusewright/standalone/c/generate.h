/* What the files that only a language model's library has ask of each other. */
#ifndef FW_GENERATE_H
#define FW_GENERATE_H

#include "runtime.h"

#include "request.h"

typedef struct { const double *values; size_t count; } fw_values;

/* It is written for each build, from the Generator's table of settings and the contract of its step. */
#include "language-model.h"

/* As `Rule` in language_model.py. */
typedef struct {
  const char *name, *complaint;
  double least, most;
  bool is_integer;
  enum { FW_ONE, FW_SEVERAL, FW_PHRASES } form;
  ptrdiff_t offset; /* in fw_settings, or -1 if it changes no token */
  fw_values if_none;
} fw_rule;

typedef struct {
  fw_tensor_info info;  /* of a call's source */
  bool takes_tokens;
  int64_t most_results; /* an encoder of tokens has one for each */
  int64_t vocabulary;
  fw_values start;      /* the decoder's first tokens, in which FW_LANGUAGE stands for the likeliest of `languages` */
  fw_values languages;
  bool needs_start;     /* whether a caller's prompt for the decoder must begin as `start` does */
} fw_encoder;
#define FW_LANGUAGE (-1)

typedef struct {
  int64_t max_length, vocabulary, logit_count;
  int64_t chunk;                       /* the most tokens in a step */
  size_t cache_tensors, state_tensors; /* how many of the step's arguments each are */
  const int64_t *const *least_shapes;  /* of each argument */
  int64_t rescales_after;              /* the length beyond which positions are rescaled */
  bool rereads;                        /* whether a text that grows beyond that is read again */
  const fw_encoder *encoder;           /* or NULL */
  const fw_rule *rules;
  size_t rule_count;
  fw_settings settings;
  fw_generation defaults;
} fw_language_model;

extern const fw_language_model fw_the_language_model;

/* Generated from generation/search/kernels/, where they are described. */
const char *fw_process(int64_t stages, const fw_settings *settings, float *scores, int64_t words, float *room,
                       const int64_t *text, int64_t length, int64_t padding, int64_t prompt, int64_t longest,
                       int64_t fewest);
int64_t fw_likeliest(const float *scores, int64_t words);
int64_t fw_draw(const float *scores, int64_t words, const int64_t *noise);
void fw_seed_noise(uint32_t *state, uint64_t seed);
void fw_fill_noise(uint32_t *state, int64_t *noise, int64_t count);

/* settings.c */
fw_status fw_choose_settings(const fw_request *request, fw_settings *chosen);
fw_status fw_find_longest(const fw_settings *settings, size_t prompt_length, int64_t *longest);

/* step.c. A conversation is the head of one block of memory, which holds all that it points to. */
typedef struct {
  int64_t *text;
  int64_t known;          /* the cache and the states are those of text[:known] */
  bool is_all_rescaled;   /* whether those tokens were read as part of a long text */
  float *logits, *room;
  DLTensor *arguments;
} fw_conversation;

fw_status fw_open_conversation(fw_model *model);
void fw_start_text(fw_conversation *own, const DLTensor *source, const int64_t *prompt, int64_t length);
fw_status fw_read_text(fw_model *model, int64_t length, int64_t prompt_length);

/* generate.c */
fw_status fw_generate_from(fw_model *model, const fw_request *request, fw_token_callback on_token, void *context);
fw_status fw_generate(fw_model *model, const int64_t *prompt, size_t prompt_length, const fw_generation *settings,
                      fw_token_callback on_token, void *context);

#endif
