/* Checks a call's settings by the rules that the Generator handed down, and lays them over the library's own. */
#include <string.h>

#include "generate.h"

/* Beyond this, every double is an integer and no length. */
#define LARGEST 0x1p60

static bool is_allowed(const fw_rule *rule, double value) {
  if (!(value >= rule->least && value <= rule->most)) return false;
  return !rule->is_integer || value > LARGEST || value < -LARGEST || value == (double)(int64_t)value;
}

static fw_status check_setting(const fw_rule *rule, const fw_setting *given) {
  if (given->count && !given->values) return fw_fail(FW_BAD_ARGUMENT, "the values of %s are a null pointer", rule->name);
  if (rule->form == FW_ONE && given->count > 1)
    return fw_fail(FW_BAD_ARGUMENT, "%s%llu values", rule->complaint, (unsigned long long)given->count);
  bool is_in_phrase = false;
  for (size_t at = 0; at < given->count; at++) {
    double value = given->values[at];
    bool ends_phrase = is_in_phrase && value == FW_END_OF_PHRASE;
    if (!ends_phrase && !is_allowed(rule, value)) return fw_fail(FW_BAD_ARGUMENT, "%s%.15g", rule->complaint, value);
    is_in_phrase = rule->form == FW_PHRASES && !ends_phrase;
  }
  return is_in_phrase ? fw_fail(FW_BAD_ARGUMENT, "%sa list with no end of a phrase", rule->complaint) : FW_OK;
}

static const fw_rule *rule_for(const char *name) {
  for (size_t at = 0; at < fw_the_language_model.rule_count; at++)
    if (!strcmp(fw_the_language_model.rules[at].name, name)) return &fw_the_language_model.rules[at];
  return NULL;
}

/* The result points into the request. */
fw_status fw_choose_settings(const fw_request *request, fw_settings *chosen) {
  const fw_settings *built = &fw_the_language_model.settings;
  *chosen = *built;
  if (request->setting_count && !request->settings) return fw_fail(FW_BAD_ARGUMENT, "the settings are a null pointer");
  bool has_max_length = false, has_max_new_tokens = false, has_min_length = false, has_min_new_tokens = false;
  for (size_t at = 0; at < request->setting_count; at++) {
    const fw_setting *given = &request->settings[at];
    if (!given->name) return fw_fail(FW_BAD_ARGUMENT, "the name of a setting is a null pointer");
    const fw_rule *rule = rule_for(given->name);
    if (!rule && given->count) return fw_fail(FW_BAD_ARGUMENT, "a built library does not support %s", given->name);
    if (!rule) continue;
    fw_status status = check_setting(rule, given);
    if (status) return status;
    if (rule->offset < 0) continue;
    fw_values *place = (fw_values *)((char *)chosen + rule->offset);
    *place = given->count ? (fw_values){given->values, given->count} : rule->if_none;
    if (!given->count) continue;
    has_max_length |= place == &chosen->max_length;
    has_max_new_tokens |= place == &chosen->max_new_tokens;
    has_min_length |= place == &chosen->min_length;
    has_min_new_tokens |= place == &chosen->min_new_tokens;
  }
  /* A length that the call gives wins over a count of new tokens that the library was built with. */
  if (has_max_length && !has_max_new_tokens) chosen->max_new_tokens.count = 0;
  if (has_min_length && !has_min_new_tokens) chosen->min_new_tokens.count = 0;
  if (*chosen->do_sample.values && !*chosen->temperature.values)
    return fw_fail(FW_BAD_ARGUMENT, "temperature must be above 0 for sampling, but got 0");
  return FW_OK;
}

/* How many tokens the text may reach, as `Settings.longest` has it. */
fw_status fw_find_longest(const fw_settings *settings, size_t prompt_length, int64_t *longest) {
  double prompt = (double)prompt_length;
  double limit = (double)fw_the_language_model.max_length;
  double length = prompt + FW_DEFAULT_NEW_TOKENS <= limit ? prompt + FW_DEFAULT_NEW_TOKENS : prompt < limit ? limit : prompt + 1;
  char asked[64] = "one new token";
  if (settings->max_new_tokens.count) {
    length = prompt + *settings->max_new_tokens.values;
    fw_format(asked, sizeof asked, "max_new_tokens=%.15g", *settings->max_new_tokens.values);
  } else if (settings->max_length.count) {
    length = *settings->max_length.values;
    fw_format(asked, sizeof asked, "max_length=%.15g", length);
  }
  if (length > limit)
    return fw_fail(FW_BAD_ARGUMENT,
                   "a prompt of %.15g tokens with %s needs room for %.15g, but the Generator's max_length is %.15g; "
                   "shorten the prompt, lower max_new_tokens, or compile with a larger max_length",
                   prompt, asked, length, limit);
  if (length <= prompt)
    return fw_fail(FW_BAD_ARGUMENT, "the prompt has %.15g tokens, so %s leaves room for none; set max_new_tokens", prompt, asked);
  *longest = (int64_t)length;
  return FW_OK;
}
