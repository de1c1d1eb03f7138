/* One call: checks its tensors, lays them out as the kernels expect, runs a version and frees what that leaves. */
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

/* A call's own tables lie on the stack if they fit this many words. */
#define WORDS_ON_STACK 512

/* Appends to a text that has room for `capacity` bytes, and cuts what does not fit. */
static void append(char *text, size_t capacity, const char *more) { strncat(text, more, capacity - strlen(text) - 1); }

static void list_names(char *text, size_t capacity, const fw_tensor_info *first, const fw_tensor_info *end) {
  for (*text = 0; first < end; first++) {
    append(text, capacity, first->name);
    append(text, capacity, first + 1 < end ? ", " : "");
  }
}

static fw_status refuse_count(size_t count) {
  const fw_tensor_info *all = fw_the_program.description.arguments;
  size_t wanted = fw_the_program.description.argument_count;
  char names[1024], missing[1024] = "";
  list_names(names, sizeof names, all, all + wanted);
  if (count < wanted) list_names(missing, sizeof missing, all + count, all + wanted);
  return fw_fail(FW_BAD_ARGUMENT, "the program takes %llu argument%s (%s), but got %llu%s%s%s", (unsigned long long)wanted,
                 wanted == 1 ? "" : "s", names, (unsigned long long)count, count < wanted ? ": " : " by position", missing,
                 count > wanted ? "" : count + 1 == wanted ? " is missing" : " are missing");
}

static fw_status check_tensors(const fw_tensor_info *infos, const DLTensor *tensors, size_t count, bool are_results) {
  for (size_t at = 0; at < count; at++) {
    const fw_tensor_info *info = &infos[at];
    fw_status status = fw_check_tensor(info->name, &tensors[at], info->dtype, info->ndim);
    if (status) return status;
    if ((are_results || info->is_updated) && fw_repeats_elements(&tensors[at]))
      return fw_fail(FW_BAD_ARGUMENT, "%s is written to, but several of its elements share memory", info->name);
  }
  return FW_OK;
}

/* Refuses a tensor that is written and overlaps another, since kernels read every argument before they write any.
 * `extents` has those of the arguments, and then of the given results. */
static fw_status check_overlaps(const DLTensor *arguments, const DLTensor *given, const fw_extent *extents, size_t given_count) {
  const fw_description *about = &fw_the_program.description;
  size_t first_result = about->argument_count;
  size_t count = first_result + given_count;
  for (size_t written = 0; written < count; written++) {
    bool is_result = written >= first_result;
    if (!is_result && !about->arguments[written].is_updated) continue;
    /* An argument that is only read may share memory with a result. It is copied first. */
    for (size_t other = is_result ? written + 1 : 0; other < count; other++) {
      if (other == written || !fw_overlap(extents[written], extents[other])) continue;
      if (fw_interleave(is_result ? &given[written - first_result] : &arguments[written],
                        other >= first_result ? &given[other - first_result] : &arguments[other])) continue;
      return fw_fail(FW_BAD_ARGUMENT, "%s is written to, so it must not share memory with %s",
                     is_result ? about->results[written - first_result].name : about->arguments[written].name,
                     other >= first_result ? about->results[other - first_result].name : about->arguments[other].name);
    }
  }
  return FW_OK;
}

/* The argument as it lies in a copy. */
static DLTensor as_expected(const DLTensor *argument, size_t number, void *data, int64_t *strides) {
  fw_dense_strides(argument->ndim, argument->shape, fw_the_program.orders[number], strides);
  return (DLTensor){data, argument->device, argument->ndim, argument->dtype, argument->shape, strides, 0};
}

static fw_status lay_out(fw_call *call, const DLTensor *arguments, const fw_extent *extents, size_t given_count,
                         void **copies) {
  size_t count = fw_the_program.description.argument_count, nbytes;
  for (size_t at = 0; at < count; at++) {
    const DLTensor *argument = &arguments[at];
    call->addresses[at] = fw_data(argument);
    call->shapes[at] = argument->shape;
    bool is_written_over = false;
    for (size_t result = 0; result < given_count; result++) is_written_over |= fw_overlap(extents[at], extents[count + result]);
    if (!is_written_over && !argument->strides && !fw_the_program.orders[at] && fw_is_aligned(argument)) continue;
    int64_t strides[FW_MOST_RANK];
    DLTensor copy = as_expected(argument, at, NULL, strides);
    if (!is_written_over && fw_is_laid_out(argument, strides)) continue;
    DLTensor aligned = *argument;
    aligned.data = NULL;
    aligned.byte_offset = 0;
    if (fw_the_program.fixed_layouts[at] && !fw_is_laid_out(&aligned, strides))
      return fw_fail(FW_BAD_ARGUMENT, "%s", fw_the_program.fixed_layouts[at]);
    fw_count_bytes(argument->dtype, argument->ndim, argument->shape, &nbytes);
    copies[at] = fw_aligned_alloc(nbytes);
    if (!copies[at]) return fw_fail_memory(nbytes);
    copy.data = copies[at];
    call->addresses[at] = copies[at];
    fw_copy(&copy, argument);
  }
  return FW_OK;
}

static void run_version(fw_call *call, size_t version) {
  fw_model *model = call->model;
  bool has_state = fw_the_program.state_bytes != 0;
  if (has_state) fw_lock(&model->state_lock);
  model->variant->versions[version](call);
  if (has_state) fw_unlock(&model->state_lock);
  fw_return_arena(model, call->arena);
}

/* Runs a call whose tensors have passed their checks. `tables` is zeroed memory, of as many words as `fw_run` counts. */
static fw_status run_checked(fw_model *model, const DLTensor *arguments, const DLTensor *given, DLManagedTensor **made,
                             void *tables) {
  const fw_program *program = &fw_the_program;
  size_t count = program->description.argument_count, given_count = given ? program->description.result_count : 0;
  void **addresses = tables, **copies = addresses + count, **slots = copies + count;
  const int64_t **shapes = (const int64_t **)(slots + program->slot_count);
  int64_t *symbols = (int64_t *)(shapes + count);
  fw_extent *extents = (fw_extent *)(symbols + program->symbol_count);
  fw_call call = {addresses, shapes, symbols, model->weights.parts, model->state, model->threads, .model = model,
                  .interrupts = model->interrupts, .slots = slots, .given = given, .made = made};

  size_t version;
  call.status = program->choose_version(arguments, symbols, &version);
  if (!call.status && (given_count || program->updates_arguments)) {
    for (size_t at = 0; at < count + given_count; at++)
      extents[at] = fw_extent_of(at < count ? &arguments[at] : &given[at - count]);
    call.status = check_overlaps(arguments, given, extents, given_count);
  }
  if (!call.status) call.status = lay_out(&call, arguments, extents, given_count, copies);
  if (!call.status) run_version(&call, version);

  for (size_t at = 0; at < count; at++) {
    if (!copies[at]) continue;
    int64_t strides[FW_MOST_RANK];
    DLTensor copy = as_expected(&arguments[at], at, copies[at], strides);
    if (!call.status && program->description.arguments[at].is_updated) fw_copy(&arguments[at], &copy);
    fw_aligned_free(copies[at]);
  }
  for (size_t at = 0; at < program->slot_count; at++)
    if (slots[at]) fw_aligned_free(slots[at]);
  return call.status;
}

static fw_status check_call(const DLTensor *arguments, size_t argument_count, const DLTensor *given, bool has_results,
                            size_t result_count) {
  const fw_description *about = &fw_the_program.description;
  if (argument_count != about->argument_count) return refuse_count(argument_count);
  if (result_count != about->result_count)
    return fw_fail(FW_BAD_ARGUMENT, "the program has %llu result%s, but got room for %llu", (unsigned long long)about->result_count,
                   about->result_count == 1 ? "" : "s", (unsigned long long)result_count);
  if (argument_count && !arguments) return fw_fail(FW_BAD_ARGUMENT, "the arguments are a null pointer");
  if (result_count && !has_results) return fw_fail(FW_BAD_ARGUMENT, "the results are a null pointer");
  fw_status status = check_tensors(about->arguments, arguments, argument_count, false);
  return status || !given ? status : check_tensors(about->results, given, result_count, true);
}

/* Makes one call. Results are written into `given`, or else `made`. */
fw_status fw_run(fw_model *model, const DLTensor *arguments, size_t argument_count, const DLTensor *given,
                 DLManagedTensor **made, size_t result_count) {
  const fw_program *program = &fw_the_program;
  size_t made_count = !made ? 0 : result_count < program->description.result_count ? result_count : program->description.result_count;
  for (size_t at = 0; at < made_count; at++) made[at] = NULL;
  fw_status status = fw_check_model(model);
  if (!status) status = check_call(arguments, argument_count, given, given || made, result_count);
  if (status) return status;

  size_t words = 3 * argument_count + program->slot_count + program->symbol_count + 2 * (argument_count + result_count);
  int64_t on_stack[WORDS_ON_STACK];
  void *tables = words <= WORDS_ON_STACK ? on_stack : malloc(words * sizeof *on_stack);
  if (!tables) return fw_fail_memory(words * sizeof *on_stack);
  status = run_checked(model, arguments, given, made, memset(tables, 0, words * sizeof *on_stack));
  if (tables != on_stack) free(tables);
  for (size_t at = 0; status && at < made_count; at++) {
    free(made[at]);
    made[at] = NULL;
  }
  return status;
}
