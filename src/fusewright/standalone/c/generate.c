/* Generates text: checks a request, and then reads and chooses tokens in turn. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "generate.h"

static const fw_language_model *const facts = &fw_the_language_model;

/* One call, whose request has passed its checks. */
typedef struct {
  fw_model *model;
  const fw_request *request;
  fw_token_callback on_token;
  void *context;
  fw_settings settings;
  int64_t prompt_length; /* with the start tokens, if the library supplies them */
  int64_t longest;
  uint32_t noise_state[FW_NOISE_STATE_WORDS];
} generation;

static fw_status check_token(const char *name, int64_t token, int64_t vocabulary) {
  if (token >= 0 && token < vocabulary) return FW_OK;
  return fw_fail(FW_BAD_INDEX, "%s has the token %lld, but the vocabulary has only %lld", name, (long long)token, (long long)vocabulary);
}

static fw_status check_prompt(const int64_t *prompt, size_t length) {
  const fw_encoder *encoder = facts->encoder;
  if (!length) return encoder ? FW_OK : fw_fail(FW_BAD_ARGUMENT, "the prompt must have at least one token");
  if (!prompt) return fw_fail(FW_BAD_ARGUMENT, "the prompt is a null pointer");
  if (encoder && encoder->needs_start && *prompt != (int64_t)*encoder->start.values)
    return fw_fail(FW_BAD_ARGUMENT, "the decoder's prompt must begin with its start token, %.15g", *encoder->start.values);
  fw_status status = FW_OK;
  for (size_t at = 0; !status && at < length; at++) status = check_token("the prompt", prompt[at], facts->vocabulary);
  return status;
}

static fw_status check_source_tokens(const DLTensor *source) {
  const fw_encoder *encoder = facts->encoder;
  int64_t length = source->shape[0];
  if (length < 1 || length > encoder->most_results)
    return fw_fail(FW_BAD_ARGUMENT, "the source has %lld tokens, but the Generator's encoder takes from 1 to %lld",
                   (long long)length, (long long)encoder->most_results);
  fw_status status = FW_OK;
  for (int64_t at = 0, token; !status && at < length; at++) {
    memcpy(&token, fw_data(source) + at * (source->strides ? *source->strides : 1) * (int64_t)sizeof token, sizeof token);
    status = check_token("the source", token, encoder->vocabulary);
  }
  return status;
}

static fw_status check_source(const DLTensor *source) {
  if (!facts->encoder) return source ? fw_fail(FW_BAD_ARGUMENT, "the model has no encoder, so it takes no source") : FW_OK;
  const fw_tensor_info *info = &facts->encoder->info;
  if (!source) return fw_fail(FW_BAD_ARGUMENT, "the model has an encoder, so a request needs a source: %s", info->text);
  fw_status status = fw_check_tensor(info->name, source, info->dtype, info->ndim);
  if (status) return status;
  if (facts->encoder->takes_tokens) return check_source_tokens(source);
  for (int32_t dim = 0; dim < info->ndim; dim++)
    if (source->shape[dim] != info->shape[dim])
      return fw_fail(FW_BAD_ARGUMENT, "the source must be %s, but has shape %s", info->text, fw_shape_text(source->ndim, source->shape).text);
  return FW_OK;
}

static bool is_among(int64_t token, fw_values tokens) {
  for (size_t at = 0; at < tokens.count; at++)
    if (tokens.values[at] == (double)token) return true;
  return false;
}

static int64_t likeliest_language(const float *logits) {
  fw_values languages = facts->encoder->languages;
  int64_t best = 0;
  float highest = -INFINITY;
  for (size_t at = 0; at < languages.count; at++) {
    int64_t token = (int64_t)languages.values[at];
    if (token < facts->logit_count && logits[token] > highest) highest = logits[best = token];
  }
  return best;
}

/* Chooses the token after text[:length], whose logits the conversation has. */
static fw_status choose(generation *call, int64_t length, int64_t *token) {
  fw_conversation *own = call->model->conversation;
  int64_t words = facts->logit_count;
  const char *complaint = fw_process(FW_STAGES, &call->settings, own->logits, words, own->room, own->text, length, 0,
                                     call->prompt_length, call->longest, 1);
  if (complaint) return fw_fail(FW_BAD_INDEX, "%s", complaint);
  if (*call->settings.do_sample.values) {
    int64_t *noise = (int64_t *)own->room;
    fw_fill_noise(call->noise_state, noise, words);
    *token = fw_draw(own->logits, words, noise);
  } else {
    *token = fw_likeliest(own->logits, words);
  }
  return *token < 0 ? fw_fail(FW_BAD_ARGUMENT, FW_NO_DISTRIBUTION) : FW_OK;
}

static fw_status go_on(generation *call) {
  fw_model *model = call->model;
  fw_conversation *own = model->conversation;
  const fw_request *request = call->request;
  uint64_t interrupts = model->interrupts;
  if (*call->settings.do_sample.values) {
    uint64_t seed = request->seed ? *request->seed : facts->defaults.seed;
    fw_seed_noise(call->noise_state, seed == FW_NO_SEED && !request->seed ? fw_model_random(model) : seed);
  }
  fw_start_text(own, request->source, request->prompt, (int64_t)request->prompt_length);
  for (int64_t length = (int64_t)request->prompt_length; length < call->longest; length++) {
    bool is_start = length < call->prompt_length;
    int64_t *token = &own->text[length];
    if (is_start) *token = (int64_t)facts->encoder->start.values[length];
    if (!is_start || *token == FW_LANGUAGE) {
      fw_status status = fw_read_text(model, length, call->prompt_length);
      if (!status && model->interrupts != interrupts) status = fw_fail(FW_INTERRUPTED, "the call was interrupted");
      if (!status && is_start) *token = likeliest_language(own->logits);
      if (!status && !is_start) status = choose(call, length, token);
      if (status) return status;
    }
    if (call->on_token(*token, call->context) || (!is_start && is_among(*token, call->settings.eos_token_id))) break;
  }
  return FW_OK;
}

fw_status fw_generate_from(fw_model *model, const fw_request *request, fw_token_callback on_token, void *context) {
  fw_status status = fw_check_model(model);
  if (status) return status;
  if (!request) return fw_fail(FW_BAD_ARGUMENT, "the request is a null pointer");
  if (!on_token) return fw_fail(FW_BAD_ARGUMENT, "the callback is a null pointer");
  /* The count is -1 if the graph gives it another value in some version. */
  if (facts->logit_count < 1) return fw_fail(FW_BAD_SIZES, "the model has no fixed number of logits");
  generation call = {.model = model, .request = request, .on_token = on_token, .context = context};
  size_t prompt_length = request->prompt_length || !facts->encoder ? request->prompt_length : facts->encoder->start.count;
  status = fw_choose_settings(request, &call.settings);
  if (!status) status = fw_find_longest(&call.settings, prompt_length, &call.longest);
  if (!status) status = check_prompt(request->prompt, request->prompt_length);
  if (!status) status = check_source(request->source);
  if (status) return status;
  call.prompt_length = (int64_t)prompt_length;
  fw_lock(&model->conversation_lock);
  status = fw_open_conversation(model);
  if (!status) status = go_on(&call);
  fw_unlock(&model->conversation_lock);
  return status;
}

/* Makes a request of the short form of a call. */
fw_status fw_generate(fw_model *model, const int64_t *prompt, size_t prompt_length, const fw_generation *given,
                      fw_token_callback on_token, void *context) {
  given = given ? given : &facts->defaults;
  if (facts->encoder && !facts->encoder->takes_tokens)
    return fw_fail(FW_BAD_ARGUMENT, "the model's source is %s, which only generate_from takes", facts->encoder->info.text);
  size_t end_count = given->eos_token_count;
  if (end_count && !given->eos_token_ids) return fw_fail(FW_BAD_ARGUMENT, "eos_token_ids is a null pointer");
  double *ends = calloc(end_count ? end_count : 1, sizeof *ends);
  if (!ends) return fw_fail_memory(end_count * sizeof *ends);
  for (size_t at = 0; at < end_count; at++) ends[at] = (double)given->eos_token_ids[at];
  const fw_setting settings[] = {
      {"max_new_tokens", (double[]){(double)given->max_new_tokens}, given->max_new_tokens != 0},
      {"min_new_tokens", (double[]){(double)given->min_new_tokens}, given->min_new_tokens != -1},
      {"eos_token_id", ends, end_count},
      {"do_sample", (double[]){given->do_sample != 0}, 1},
      {"top_k", (double[]){(double)given->top_k}, 1},
      {"top_p", &given->top_p, 1},
      {"temperature", &given->temperature, 1},
      {"repetition_penalty", &given->repetition_penalty, 1},
  };
  fw_request request = {.settings = settings, .setting_count = sizeof settings / sizeof *settings};
  request.seed = given->seed == FW_NO_SEED ? NULL : &given->seed;
  DLTensor source = {(void *)prompt, {kDLCPU, 0}, 1, {kDLInt, 64, 1}, (int64_t[]){(int64_t)prompt_length}, NULL, 0};
  if (facts->encoder) {
    request.source = &source;
  } else {
    request.prompt = prompt;
    request.prompt_length = prompt_length;
  }
  fw_status status = fw_generate_from(model, &request, on_token, context);
  free(ends);
  return status;
}
