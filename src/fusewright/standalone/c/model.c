/* Opens and closes models, and keeps the list of them that a fork needs. */
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

/* The file starts with this and the identity of its contents, as weights_file.py writes it. */
#define MAGIC "FWEIGHTS"
#define MAGIC_BYTES (sizeof MAGIC - 1)

static fw_mutex open_lock = FW_MUTEX_INITIALISER;
static fw_model *open_models;

static void init_locks(fw_model *model) {
  fw_mutex_init(&model->state_lock);
  fw_mutex_init(&model->conversation_lock);
}

static void before_fork(void) { fw_lock(&open_lock); }
static void after_fork(void) { fw_unlock(&open_lock); }

/* A thread that held a model's lock is not there to release it. */
static void in_forked_child(void) {
  for (fw_model *each = open_models; each; each = each->next_open) init_locks(each);
  fw_forget_pool();
  fw_unlock(&open_lock);
}

__attribute__((constructor)) static void on_load(void) { fw_at_fork(before_fork, after_fork, in_forked_child); }

/* Reading all of the file would cost more than the first answer. No other damage can lead a kernel out of it. */
static fw_status check_weights(const char *path, const char *data, size_t nbytes) {
  const fw_program *program = &fw_the_program;
  if (nbytes >= MAGIC_BYTES && memcmp(data, MAGIC, MAGIC_BYTES))
    return fw_fail(FW_BAD_WEIGHTS, "%s is not a file of weights from fusewright build", path);
  if (nbytes >= MAGIC_BYTES + FW_IDENTITY_BYTES && memcmp(data + MAGIC_BYTES, program->weights_identity, FW_IDENTITY_BYTES))
    return fw_fail(FW_BAD_WEIGHTS, "the weights in %s are from another build than this library. A process keeps a "
                   "library that it has loaded, so a new build needs a new process or another folder", path);
  if (nbytes != program->weights_bytes)
    return fw_fail(FW_BAD_WEIGHTS, "the weights in %s are %s: the file has %llu bytes, not %llu", path,
                   nbytes < program->weights_bytes ? "cut short" : "damaged", (unsigned long long)nbytes,
                   (unsigned long long)program->weights_bytes);
  for (size_t at = 0; at < program->known_word_count; at++)
    if (*(const int64_t *)(data + program->known_words[at].offset) != program->known_words[at].value)
      return fw_fail(FW_BAD_WEIGHTS, "the weights in %s are damaged", path);
  return FW_OK;
}

static fw_status map_weights(const char *given_path, const char **weights) {
  char *own_path = given_path ? NULL : fw_path_beside_library(fw_the_program.weights_name);
  const char *path = given_path ? given_path : own_path, *data = NULL, *problem;
  size_t nbytes = 0;
  fw_status status;
  if (!path) status = fw_fail(FW_NO_MEMORY, "not enough memory for the path of the weights");
  else if ((problem = fw_map_file(path, &data, &nbytes)))
    status = fw_fail(FW_BAD_WEIGHTS, "cannot open the weights in %s: %s", path, problem);
  else status = check_weights(path, data, nbytes);
  if (status) fw_unmap_file(data, nbytes);
  else *weights = data;
  free(own_path);
  return status;
}

static void free_model(fw_model *model) {
  fw_free_arenas(model);
  fw_aligned_free(model->conversation);
  fw_aligned_free(model->state);
  fw_unmap_file(model->weights, fw_the_program.weights_bytes);
  free(model);
}

fw_status fw_open(const char *weights, int32_t threads, fw_model **opened) {
  const fw_program *program = &fw_the_program;
  if (!opened) return fw_fail(FW_BAD_ARGUMENT, "the place for the model is a null pointer");
  *opened = NULL;
  if (threads < 0) return fw_fail(FW_BAD_ARGUMENT, "threads must be a positive integer or 0, not %d", threads);
  fw_model *model = calloc(1, sizeof *model);
  if (!model) return fw_fail_memory(sizeof *model);
  fw_status status = fw_choose_variant(&model->variant);
  if (!status) status = map_weights(weights, &model->weights);
  if (!status && !(model->state = fw_aligned_alloc(program->state_bytes))) status = fw_fail_memory(program->state_bytes);
  if (status) {
    free_model(model);
    return status;
  }
  if (!threads) {
    threads = fw_core_count();
    if (program->most_threads && program->most_threads < threads) threads = program->most_threads;
  }
  model->threads = threads < 1 ? 1 : threads > FW_MOST_THREADS ? FW_MOST_THREADS : threads;
  model->program = program;
  init_locks(model);
  fw_lock(&open_lock);
  model->next_open = open_models, open_models = model;
  fw_unlock(&open_lock);
  return fw_reset(*opened = model);
}

fw_status fw_check_model(const fw_model *model) {
  if (!model) return fw_fail(FW_BAD_ARGUMENT, "the model is a null pointer");
  return model->program == &fw_the_program ? FW_OK : fw_fail(FW_BAD_ARGUMENT, "the model was opened by another library");
}

fw_status fw_reset(fw_model *model) {
  fw_status status = fw_check_model(model);
  if (status) return status;
  fw_lock(&model->state_lock);
  memcpy(model->state, model->weights + fw_the_program.state_offset, fw_the_program.state_bytes);
  model->seeds_drawn = 0;
  fw_unlock(&model->state_lock);
  return FW_OK;
}

/* Safe in a signal handler. */
void fw_interrupt(fw_model *model) {
  if (model && model->program == &fw_the_program) model->interrupts++;
}

const char *fw_instruction_set(const fw_model *model) { return fw_check_model(model) ? "" : model->variant->name; }

void fw_close(fw_model *model) {
  fw_lock(&open_lock);
  fw_model **link = &open_models;
  while (*link && *link != model) link = &(*link)->next_open;
  if (*link) {
    *link = model->next_open;
    free_model(model);
    if (!open_models) fw_stop_pool();
  }
  fw_unlock(&open_lock);
}
