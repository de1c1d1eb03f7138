/* Opens and closes models, and keeps the list of them that a fork needs. */
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

static fw_mutex open_lock = FW_MUTEX_INITIALISER;
static fw_model *open_models;

static void init_locks(fw_model *model) {
  fw_mutex_init(&model->state_lock);
  fw_mutex_init(&model->conversation_lock);
}

static void before_fork(void) { fw_lock(&open_lock); }
static void after_fork(void) { fw_unlock(&open_lock); }

/* A thread that held a model's lock is not there to release it, and the child must not draw what its parent will. */
static void in_forked_child(void) {
  for (fw_model *each = open_models; each; each = each->next_open) {
    init_locks(each);
    if (!each->is_seeded) each->random_state = fw_entropy();
  }
  fw_forget_pool();
  fw_unlock(&open_lock);
}

__attribute__((constructor)) static void on_load(void) { fw_at_fork(before_fork, after_fork, in_forked_child); }

static void free_model(fw_model *model) {
  fw_free_arenas(model);
  fw_aligned_free(model->conversation);
  fw_aligned_free(model->state);
  fw_close_weights(&model->weights);
  free(model);
}

/* How many threads a call may use, if the caller asks for so many or for 0. */
static int64_t thread_count(int32_t asked) {
  int32_t most = fw_the_program.most_threads;
  int32_t threads = asked ? asked : fw_core_count();
  if (!asked && most && most < threads) threads = most;
  return threads < 1 ? 1 : threads > FW_MOST_THREADS ? FW_MOST_THREADS : threads;
}

fw_status fw_open(const char *weights, int32_t threads, fw_model **opened) {
  const fw_program *program = &fw_the_program;
  if (!opened) return fw_fail(FW_BAD_ARGUMENT, "the place for the model is a null pointer");
  *opened = NULL;
  if (threads < 0) return fw_fail(FW_BAD_ARGUMENT, "threads must be a positive integer or 0, not %d", threads);
  fw_model *model = calloc(1, sizeof *model);
  if (!model) return fw_fail_memory(sizeof *model);
  model->program = program;
  model->threads = thread_count(threads);
  model->random_state = fw_entropy();
  init_locks(model);

  /* It counts as open from here on, since checking the weights uses the pool, which the last model to close stops. */
  fw_lock(&open_lock);
  model->next_open = open_models;
  open_models = model;
  fw_unlock(&open_lock);

  fw_status status = fw_choose_variant(&model->variant);
  if (!status) status = fw_open_weights(weights, &model->weights, model->threads);
  if (!status) {
    model->state = fw_aligned_alloc(program->state_bytes);
    status = model->state ? fw_reset(model) : fw_fail_memory(program->state_bytes);
  }
  if (status) fw_close(model);
  else *opened = model;
  return status;
}

fw_status fw_check_model(const fw_model *model) {
  if (!model) return fw_fail(FW_BAD_ARGUMENT, "the model is a null pointer");
  return model->program == &fw_the_program ? FW_OK : fw_fail(FW_BAD_ARGUMENT, "the model was opened by another library");
}

fw_status fw_reset(fw_model *model) {
  fw_status status = fw_check_model(model);
  if (status) return status;
  fw_lock(&model->state_lock);
  memcpy(model->state, model->weights.parts[FW_STATE_PART], fw_the_program.state_bytes);
  if (model->is_seeded) model->random_state = model->seed;
  fw_unlock(&model->state_lock);
  return FW_OK;
}

fw_status fw_seed(fw_model *model, uint64_t seed) {
  fw_status status = fw_check_model(model);
  if (status) return status;
  fw_lock(&model->state_lock);
  model->is_seeded = true;
  model->seed = seed;
  model->random_state = seed;
  fw_unlock(&model->state_lock);
  return FW_OK;
}

/* The model's next random bits. Calls that run at once each get their own. */
uint64_t fw_model_random(fw_model *model) {
  uint64_t state = atomic_fetch_add(&model->random_state, FW_RANDOM_STEP);
  return fw_next_random(&state);
}

/* Asks the running calls to end. It is safe in a signal handler. */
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
