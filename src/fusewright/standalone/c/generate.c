/* Generates text with a program that is a language model's step, as generation/step.py defines that:
 *
 *     step(tokens, positions, mask, cache...) -> logits
 */
#include <math.h>
#include <string.h>

#include "runtime.h"

enum { TOKENS, POSITIONS, MASK, FIRST_CACHE };
#define CACHE_RANK 4
#define DEFAULT_NEW_TOKENS 20

/* The head of one block, which holds all that it points to. The cache has the keys and values of `text[:known]`. */
typedef struct {
  int64_t known, *text, *tokens, *positions;
  uint8_t *mask;
  float *logits;
  fw_candidate *candidates;
  DLTensor *arguments;
  int64_t (*shapes)[CACHE_RANK];
} conversation;

typedef struct { uintptr_t start; size_t used; } block;

static void *take(block *from, size_t nbytes) {
  void *taken = (void *)(from->start + from->used);
  from->used += (nbytes + FW_CACHE_LINE - 1) / FW_CACHE_LINE * FW_CACHE_LINE;
  return taken;
}

/* Lays out a conversation in its block, and returns the block's size. With NULL, it only measures. */
static size_t lay_out_conversation(conversation *into) {
  const fw_description *about = &fw_the_program.description;
  size_t length = (size_t)fw_the_language_model.max_length;
  size_t logits = (size_t)fw_the_language_model.logit_count;
  block from = {(uintptr_t)into, 0};
  take(&from, sizeof *into);
  conversation made = {0};
  made.text = take(&from, length * sizeof *made.text);
  made.tokens = take(&from, length * sizeof *made.tokens);
  made.positions = take(&from, length * sizeof *made.positions);
  made.mask = take(&from, length);
  made.logits = take(&from, logits * sizeof *made.logits);
  made.candidates = take(&from, (logits + length) * sizeof *made.candidates);
  made.arguments = take(&from, about->argument_count * sizeof *made.arguments);
  made.shapes = take(&from, about->argument_count * sizeof *made.shapes);
  for (size_t at = 0, nbytes; at < about->argument_count; at++) {
    const fw_tensor_info *info = &about->arguments[at];
    int64_t shape[CACHE_RANK] = {1}; /* one row */
    for (int32_t dim = 1; dim < info->ndim; dim++) shape[dim] = info->shape[dim];
    void *data = at >= FIRST_CACHE && fw_count_bytes(info->dtype, info->ndim, shape, &nbytes) ? take(&from, nbytes) : NULL;
    if (into)
      made.arguments[at] = (DLTensor){data, {kDLCPU, 0}, info->ndim, info->dtype, memcpy(made.shapes[at], shape, sizeof shape), NULL, 0};
  }
  if (!into) return from.used;
  for (size_t at = 0; at < length; at++) {
    made.positions[at] = (int64_t)at;
    made.mask[at] = true;
  }
  *into = made;
  return from.used;
}

/* Takes in the part of the text that the cache lacks, and leaves the logits of the next token. */
static fw_status read_text(fw_model *model, conversation *own, int64_t length) {
  const fw_language_model *facts = &fw_the_language_model;
  DLTensor logits = {own->logits, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, (int64_t[]){1, facts->logit_count}, NULL, 0};
  DLTensor *arguments = own->arguments;
  while (own->known < length) {
    int64_t start = own->known;
    int64_t count = length - start < facts->chunk ? length - start : facts->chunk;
    /* A model may have more logits than embeddings. */
    for (int64_t at = 0; at < count; at++) own->tokens[at] = own->text[start + at] % facts->vocabulary;
    arguments[TOKENS].data = own->tokens;
    arguments[TOKENS].shape[1] = count;
    arguments[POSITIONS].data = own->positions + start;
    arguments[POSITIONS].shape[1] = count;
    arguments[MASK].data = own->mask;
    arguments[MASK].shape[1] = start + count;
    fw_status status = fw_run(model, arguments, fw_the_program.description.argument_count, &logits, NULL, 1);
    if (status) return status;
    own->known += count;
  }
  return FW_OK;
}

static fw_status refuse_setting(const char *name, const char *wanted, double got) {
  return fw_fail(FW_BAD_ARGUMENT, "%s must be %s, but got %g", name, wanted, got);
}

static fw_status check_settings(const fw_generation *settings) {
  if (settings->max_new_tokens < 0) return refuse_setting("max_new_tokens", "an integer of at least 1", (double)settings->max_new_tokens);
  if (settings->min_new_tokens < -1) return refuse_setting("min_new_tokens", "an integer of at least 0", (double)settings->min_new_tokens);
  if (settings->top_k < 0) return refuse_setting("top_k", "an integer of at least 0", (double)settings->top_k);
  if (!(settings->top_p >= 0 && settings->top_p <= 1)) return refuse_setting("top_p", "a number of at least 0 and at most 1", settings->top_p);
  if (!(settings->repetition_penalty > 0)) return refuse_setting("repetition_penalty", "a number above 0", settings->repetition_penalty);
  if (settings->do_sample && !(settings->temperature > 0)) return refuse_setting("temperature", "above 0 for sampling", settings->temperature);
  if (settings->eos_token_count && !settings->eos_token_ids) return fw_fail(FW_BAD_ARGUMENT, "eos_token_ids is a null pointer");
  for (size_t at = 0; at < settings->eos_token_count; at++)
    if (settings->eos_token_ids[at] < 0) return refuse_setting("eos_token_id", "an integer of at least 0", (double)settings->eos_token_ids[at]);
  return FW_OK;
}

/* How many tokens the text may reach, as `Settings.longest` has it. */
static fw_status find_longest(uint64_t prompt, const fw_generation *settings, int64_t *longest) {
  const fw_language_model *facts = &fw_the_language_model;
  uint64_t limit = (uint64_t)facts->max_length;
  uint64_t new_tokens = (uint64_t)settings->max_new_tokens;
  if (!new_tokens) new_tokens = (uint64_t)facts->defaults.max_new_tokens;
  if (!new_tokens && facts->config_max_length && (uint64_t)facts->config_max_length <= prompt)
    return fw_fail(FW_BAD_ARGUMENT, "the prompt has %llu tokens, so max_length=%lld leaves room for none; set max_new_tokens",
                   (unsigned long long)prompt, (long long)facts->config_max_length);
  if (!new_tokens && facts->config_max_length) new_tokens = (uint64_t)facts->config_max_length - prompt;
  if (!new_tokens) new_tokens = prompt >= limit ? 1 : limit - prompt < DEFAULT_NEW_TOKENS ? limit - prompt : DEFAULT_NEW_TOKENS;
  if (prompt > limit || new_tokens > limit - prompt)
    return fw_fail(FW_BAD_ARGUMENT,
                   "a prompt of %llu tokens with max_new_tokens=%llu needs room for %llu, but the Generator's max_length is "
                   "%llu; shorten the prompt, lower max_new_tokens, or compile with a larger max_length",
                   (unsigned long long)prompt, (unsigned long long)new_tokens, (unsigned long long)(prompt + new_tokens),
                   (unsigned long long)limit);
  *longest = (int64_t)(prompt + new_tokens);
  return FW_OK;
}

static fw_status check_prompt(const int64_t *prompt, size_t length) {
  if (!length) return fw_fail(FW_BAD_ARGUMENT, "the prompt must have at least one token");
  if (!prompt) return fw_fail(FW_BAD_ARGUMENT, "the prompt is a null pointer");
  for (size_t at = 0; at < length; at++)
    if (prompt[at] < 0 || prompt[at] >= fw_the_language_model.vocabulary)
      return fw_fail(FW_BAD_INDEX, "the prompt has the token %lld, but the vocabulary has only %lld", (long long)prompt[at],
                     (long long)fw_the_language_model.vocabulary);
  return FW_OK;
}

static bool is_end(int64_t token, const fw_generation *settings) {
  for (size_t at = 0; at < settings->eos_token_count; at++)
    if (settings->eos_token_ids[at] == token) return true;
  return false;
}

static fw_status go_on(fw_model *model, const int64_t *prompt, int64_t length, int64_t longest,
                       const fw_generation *settings, fw_token_callback on_token, void *context) {
  const fw_language_model *facts = &fw_the_language_model;
  conversation *own = model->conversation;
  /* The last token is always read, since its logits are needed. */
  int64_t shared = 0;
  while (shared < own->known && shared < length - 1 && own->text[shared] == prompt[shared]) shared++;
  own->known = shared;
  memcpy(own->text, prompt, (size_t)length * sizeof *prompt);

  int64_t fewest = settings->min_new_tokens < 0 ? facts->defaults.min_new_tokens : settings->min_new_tokens;
  uint64_t random_state = settings->seed == FW_NO_SEED ? fw_model_random(model) : settings->seed;
  uint64_t interrupts = model->interrupts;
  for (int64_t made = 0; length < longest; length++, made++) {
    fw_status status = read_text(model, own, length);
    if (status) return status;
    if (model->interrupts != interrupts) return fw_fail(FW_INTERRUPTED, "the call was interrupted");
    bool may_end = fewest < 0 ? length >= facts->config_min_length : made >= fewest;
    int64_t token = fw_choose_token(own->logits, own->text, length, may_end, settings, &random_state, own->candidates);
    own->text[length] = token;
    if (on_token(token, context) || is_end(token, settings)) break;
  }
  return FW_OK;
}

fw_status fw_generate(fw_model *model, const int64_t *prompt, size_t prompt_length, const fw_generation *settings,
                      fw_token_callback on_token, void *context) {
  int64_t longest = 0;
  settings = settings ? settings : &fw_the_language_model.defaults;
  fw_status status = fw_check_model(model);
  if (!status && !on_token) status = fw_fail(FW_BAD_ARGUMENT, "the callback is a null pointer");
  /* The count is -1 if the graph gives it another value in some version. */
  if (!status && fw_the_language_model.logit_count < 1) status = fw_fail(FW_BAD_SIZES, "the model has no fixed number of logits");
  if (!status) status = check_settings(settings);
  if (!status) status = find_longest(prompt_length, settings, &longest);
  if (!status) status = check_prompt(prompt, prompt_length);
  if (status) return status;
  fw_lock(&model->conversation_lock);
  size_t nbytes = model->conversation ? 0 : lay_out_conversation(NULL);
  if (nbytes && (model->conversation = fw_aligned_alloc(nbytes))) lay_out_conversation(model->conversation);
  status = model->conversation ? go_on(model, prompt, (int64_t)prompt_length, longest, settings, on_token, context)
                               : fw_fail_memory(nbytes);
  fw_unlock(&model->conversation_lock);
  return status;
}
