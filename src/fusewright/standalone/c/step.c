/* Calls a language model's step, as generation/contract.py defines that, for one text at a time:
 *
 *     step(tokens, tables, mask, wanted, cache..., states...[, sources...]) -> logits
 *
 * The text has the first blocks of the cache, in order, and the first slot of the states. Its source has the blocks
 * after those.
 */
#include <string.h>

#include "generate.h"

enum { TOKENS, TABLES, MASK, WANTED, FIRST_CACHE };
enum { SOURCE_TABLES, SOURCE_MASK, INPUTS, INPUT_MASK, KEPT };
enum { KEPT_RESULT, KEPT_PLACE, KEPT_COLUMNS };

static const fw_language_model *const facts = &fw_the_language_model;

static int64_t blocks_for(int64_t tokens) { return (tokens + FW_BLOCK - 1) / FW_BLOCK; }
static int64_t first_source_block(void) { return blocks_for(facts->max_length); }
static size_t first_state(void) { return FIRST_CACHE + facts->cache_tensors; }
static size_t first_source(void) { return first_state() + facts->state_tensors; }

/* Sets an argument's first two sizes. Each size is raised to the least that the step takes, so 0 asks for that. */
static void resize(DLTensor *arguments, size_t at, int64_t first, int64_t second) {
  for (int32_t dim = 0; dim < arguments[at].ndim; dim++) {
    int64_t size = dim == 0 ? first : dim == 1 ? second : 0;
    int64_t least = facts->least_shapes[at][dim];
    arguments[at].shape[dim] = size > least ? size : least;
  }
}

/* Resizes an argument, and returns its elements, all of them zero. */
static void *zeroed(DLTensor *arguments, size_t at, int64_t first, int64_t second) {
  size_t nbytes = 0;
  resize(arguments, at, first, second);
  fw_count_bytes(arguments[at].dtype, arguments[at].ndim, arguments[at].shape, &nbytes);
  return memset(arguments[at].data, 0, nbytes);
}

/* Gives every argument the largest shape that it ever has. */
static void resize_to_largest(DLTensor *arguments) {
  int64_t results = facts->encoder ? facts->encoder->most_results : 0;
  resize(arguments, TOKENS, 1, facts->chunk);
  resize(arguments, MASK, 1, facts->max_length);
  resize(arguments, TABLES, 1, blocks_for(facts->max_length));
  resize(arguments, WANTED, 1, 0);
  for (size_t at = FIRST_CACHE; at < first_state(); at++) resize(arguments, at, first_source_block() + blocks_for(results), 0);
  for (size_t at = first_state(); at < first_source(); at++) resize(arguments, at, 1, 0);
  if (!facts->encoder) return;
  resize(arguments, first_source() + SOURCE_TABLES, 1, blocks_for(results));
  resize(arguments, first_source() + SOURCE_MASK, 1, results);
  resize(arguments, first_source() + INPUTS, 1, facts->encoder->takes_tokens ? results : 0);
  resize(arguments, first_source() + INPUT_MASK, 1, results);
  resize(arguments, first_source() + KEPT, results > FW_LEAST_SIZE ? results : FW_LEAST_SIZE, KEPT_COLUMNS);
}

/* Parts of one block of memory. With no `start`, it only measures, and stops at more than any memory. */
typedef struct { uintptr_t start; size_t used; } block;
#define TOO_MANY_BYTES ((size_t)1 << 62)

static void *take(block *from, size_t nbytes) {
  void *taken = (void *)(from->start + from->used);
  from->used += (nbytes + FW_CACHE_LINE - 1) / FW_CACHE_LINE * FW_CACHE_LINE;
  if (from->used > TOO_MANY_BYTES) from->used = TOO_MANY_BYTES;
  return taken;
}

/* Takes the conversation itself and its arguments, which have their largest shapes and no data. */
static fw_conversation *take_head(block *from) {
  const fw_description *about = &fw_the_program.description;
  fw_conversation *own = take(from, sizeof *own);
  DLTensor *arguments = take(from, about->argument_count * sizeof *arguments);
  for (size_t at = 0; at < about->argument_count; at++) {
    const fw_tensor_info *info = &about->arguments[at];
    int64_t *shape = take(from, (size_t)info->ndim * sizeof *shape);
    if (from->start) arguments[at] = (DLTensor){NULL, {kDLCPU, 0}, info->ndim, info->dtype, shape, NULL, 0};
  }
  if (!from->start) return NULL;
  resize_to_largest(arguments);
  *own = (fw_conversation){.arguments = arguments};
  return own;
}

static void take_data(block *from, fw_conversation *own) {
  own->text = take(from, (size_t)facts->max_length * sizeof *own->text);
  own->logits = take(from, (size_t)facts->logit_count * sizeof *own->logits);
  own->room = take(from, (size_t)facts->logit_count * FW_ROOM_PER_WORD * sizeof *own->room);
  for (size_t at = 0; at < fw_the_program.description.argument_count; at++) {
    DLTensor *argument = &own->arguments[at];
    size_t nbytes = TOO_MANY_BYTES;
    fw_count_bytes(argument->dtype, argument->ndim, argument->shape, &nbytes);
    argument->data = take(from, nbytes);
  }
}

/* Gives the model its conversation, unless it has one. The cache's pages are touched only as it fills. */
fw_status fw_open_conversation(fw_model *model) {
  if (model->conversation) return FW_OK;
  block measured = {0, 0};
  take_head(&measured);
  void *head = fw_aligned_alloc(measured.used);
  if (!head) return fw_fail_memory(measured.used);
  take_data(&measured, take_head(&(block){(uintptr_t)head, 0}));
  fw_aligned_free(head);

  model->conversation = fw_aligned_alloc(measured.used);
  if (!model->conversation) return fw_fail_memory(measured.used);
  block whole = {(uintptr_t)model->conversation, 0};
  take_data(&whole, take_head(&whole));
  return FW_OK;
}

/* Writes a table of consecutive blocks and a mask, for `length` places. They are the arguments `at` and the next. */
static void describe_blocks(DLTensor *arguments, size_t at, int64_t first_block, int64_t length) {
  int64_t *table = zeroed(arguments, at, 1, blocks_for(length));
  for (int64_t each = 0; each < blocks_for(length); each++) table[each] = first_block + each;
  memset(zeroed(arguments, at + 1, 1, length), true, (size_t)length);
}

/* Has the next step encode a source that has passed its checks. */
static void start_source(fw_conversation *own, const DLTensor *source) {
  DLTensor *arguments = own->arguments;
  bool takes_tokens = facts->encoder->takes_tokens;
  int64_t results = takes_tokens ? source->shape[0] : facts->encoder->most_results;
  DLTensor copy = {.device = source->device, .ndim = source->ndim, .dtype = source->dtype, .shape = source->shape};
  copy.data = zeroed(arguments, first_source() + INPUTS, 1, takes_tokens ? results : 0);
  fw_copy(&copy, source);
  memset(zeroed(arguments, first_source() + INPUT_MASK, 1, results), true, (size_t)results);
  describe_blocks(arguments, first_source() + SOURCE_TABLES, first_source_block(), results);
  /* A single result is listed twice, since one row means that there is nothing to encode. */
  int64_t rows = results > FW_LEAST_SIZE ? results : FW_LEAST_SIZE;
  int64_t (*kept)[KEPT_COLUMNS] = zeroed(arguments, first_source() + KEPT, rows, KEPT_COLUMNS);
  for (int64_t row = 0; row < rows; row++) {
    kept[row][KEPT_RESULT] = row % results;
    kept[row][KEPT_PLACE] = first_source_block() * FW_BLOCK + row % results;
  }
}

/* Starts a text, and keeps what it can of the last one. Its last token is always read, since its logits are needed. */
void fw_start_text(fw_conversation *own, const DLTensor *source, const int64_t *prompt, int64_t length) {
  int64_t shared = 0;
  while (shared < own->known && shared < length - 1 && own->text[shared] == prompt[shared]) shared++;
  /* Keys depend on their source, and a recurrent state cannot be wound back. */
  own->known = source || (facts->state_tensors && shared < own->known) ? 0 : shared;
  if (length) memcpy(own->text, prompt, (size_t)length * sizeof *prompt);
  if (source) start_source(own, source);
}

/* A model may have more logits than embeddings. */
static int64_t token_at(const fw_conversation *own, int64_t place) { return own->text[place] % facts->vocabulary; }

/* Writes the arguments for the next `count` tokens. */
static void describe_chunk(fw_conversation *own, int64_t count) {
  DLTensor *arguments = own->arguments;
  int64_t (*tokens)[FW_COLUMNS] = zeroed(arguments, TOKENS, 1, count);
  for (int64_t at = 0; at < count; at++) {
    int64_t place = own->known + at;
    tokens[at][FW_COLUMN_TOKEN] = token_at(own, place);
    tokens[at][FW_COLUMN_POSITION] = place;
    tokens[at][FW_COLUMN_PLACE] = place;
    tokens[at][FW_COLUMN_IS_RESCALED] = own->is_all_rescaled || place >= facts->rescales_after;
  }
  describe_blocks(arguments, TABLES, 0, own->known + count);
  *(int64_t *)zeroed(arguments, WANTED, 1, 0) = count - 1;
}

static fw_status read_chunk(fw_model *model, fw_conversation *own, int64_t count) {
  DLTensor *arguments = own->arguments;
  describe_chunk(own, count);
  DLTensor logits = {own->logits, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, (int64_t[]){1, facts->logit_count}, NULL, 0};
  fw_status status = fw_run(model, arguments, fw_the_program.description.argument_count, &logits, NULL, 1);
  /* A step that failed may have changed some of the states. */
  own->known = status ? 0 : own->known + count;
  if (facts->encoder) resize(arguments, first_source() + KEPT, 1, KEPT_COLUMNS);
  return status;
}

/* Takes in the part of text[:length] that the cache lacks, and leaves the logits of the next token. */
fw_status fw_read_text(fw_model *model, int64_t length, int64_t prompt_length) {
  fw_conversation *own = model->conversation;
  bool is_all_rescaled = (facts->rereads ? length : prompt_length) > facts->rescales_after;
  if (is_all_rescaled != own->is_all_rescaled) own->known = 0;
  own->is_all_rescaled = is_all_rescaled;
  fw_status status = FW_OK;
  while (!status && own->known < length)
    status = read_chunk(model, own, length - own->known < facts->chunk ? length - own->known : facts->chunk);
  return status;
}
