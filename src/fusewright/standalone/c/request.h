/* The types of a call of a language model. */
#ifndef FUSEWRIGHT_REQUEST_H
#define FUSEWRIGHT_REQUEST_H

#define FW_END_OF_PHRASE (-1)

/* A setting, named as in transformers' GenerationConfig. A number or a flag is one value, as in
 * {"min_p", (double[]){0.1}, 1}, and None is no value. In bad_words_ids, FW_END_OF_PHRASE follows each phrase. */
typedef struct {
  const char *name;
  const double *values;
  size_t count;
} fw_setting;

/* What to generate from. A field that is zero is not given. */
typedef struct {
  const DLTensor *source; /* for an encoder-decoder: one row of int64 tokens, or the features of one input */
  const int64_t *prompt;  /* for an encoder-decoder it is the decoder's, which by default is its start tokens */
  size_t prompt_length;
  const fw_setting *settings; /* each replaces the one that the library was built with */
  size_t setting_count;
  const uint64_t *seed; /* with one, sampling draws the tokens that a Generator does with it */
} fw_request;

#endif
