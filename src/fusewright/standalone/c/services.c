/* What generated host code calls. services.py emits the calls. After an error, the call's status says which. */
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

/* As `Fault` in ir/ops.py. */
#define FAULT_BAD_INDEX 1
/* In a message, as `_PLACEHOLDER` in services.py. */
#define PLACEHOLDER '\x01'
#define LONGEST_NUMBER 21

/* The memory follows, a cache line further on. */
struct fw_arena { size_t capacity; };

static void *allocate(fw_call *call, size_t nbytes) {
  void *memory = fw_aligned_alloc(nbytes);
  if (!memory) call->status = fw_fail_memory(nbytes);
  return memory;
}

/* Gives a call its arena. A model keeps one for each call that has run at once. */
void *fw_take_arena(fw_call *call, int64_t nbytes) {
  fw_arena *arena = NULL;
  for (_Atomic(fw_arena *) *idle = call->model->idle_arenas, *end = idle + FW_IDLE_ARENAS; !arena && idle < end; idle++)
    if (atomic_load_explicit(idle, memory_order_relaxed)) arena = atomic_exchange(idle, NULL);
  if (!arena || arena->capacity < (size_t)nbytes) {
    /* Sizes that have grown once are likely to go on, as a text does. */
    size_t capacity = (size_t)nbytes + (arena ? (size_t)nbytes / 4 : 0);
    fw_aligned_free(arena);
    if (!(arena = allocate(call, FW_CACHE_LINE + capacity))) return NULL;
    arena->capacity = capacity;
  }
  call->arena = arena;
  return (char *)arena + FW_CACHE_LINE;
}

void fw_return_arena(fw_model *model, fw_arena *arena) {
  for (int at = 0; arena && at < FW_IDLE_ARENAS; at++) arena = atomic_exchange(&model->idle_arenas[at], arena);
  if (arena) fw_aligned_free(arena);
}

void fw_free_arenas(fw_model *model) {
  for (int at = 0; at < FW_IDLE_ARENAS; at++) fw_aligned_free(atomic_exchange(&model->idle_arenas[at], NULL));
}

void fw_release(fw_call *call, int64_t slot) {
  if (call->slots[slot]) fw_aligned_free(call->slots[slot]);
  call->slots[slot] = NULL;
}

void *fw_allocate(fw_call *call, int64_t slot, int64_t nbytes) {
  fw_release(call, slot);
  return call->slots[slot] = allocate(call, (size_t)nbytes);
}

static const DLTensor *result(fw_call *call, int64_t number) {
  return call->given ? &call->given[number] : &call->made[number]->dl_tensor;
}

/* Makes a result, or checks the caller's. */
int32_t fw_declare_result(fw_call *call, int64_t number, int64_t rank, const int64_t *shape) {
  const fw_tensor_info *info = &fw_the_program.description.results[number];
  size_t nbytes = 0;
  if (call->given) {
    const DLTensor *given = result(call, number);
    if (given->ndim != rank || (rank && memcmp(given->shape, shape, (size_t)rank * sizeof *shape)))
      call->status = fw_fail(FW_BAD_ARGUMENT, "the output for %s must have shape %s, but got %s", info->name,
                             fw_shape_text((int32_t)rank, shape).text, fw_shape_text(given->ndim, given->shape).text);
  } else if (!fw_count_bytes(info->dtype, (int32_t)rank, shape, &nbytes)) {
    call->status = fw_fail(FW_NO_MEMORY, "%s is larger than any memory, with shape %s", info->name,
                           fw_shape_text((int32_t)rank, shape).text);
  } else if (!(call->made[number] = fw_new_tensor(info->dtype, (int32_t)rank, shape, nbytes))) {
    call->status = fw_fail_memory(nbytes);
  }
  return call->status == FW_OK;
}

/* Memory for a buffer that is all of a declared result: the result's own, if that has these strides. */
void *fw_place_result(fw_call *call, int64_t number, const int64_t *strides, int64_t slot, int64_t nbytes) {
  const DLTensor *tensor = result(call, number);
  return nbytes && fw_is_laid_out(tensor, strides) ? fw_data(tensor) : fw_allocate(call, slot, nbytes);
}

void fw_deliver_result(fw_call *call, int64_t number, void *data, int64_t *strides) {
  const DLTensor *tensor = result(call, number);
  if (data != fw_data(tensor))
    fw_copy(tensor, &(DLTensor){data, tensor->device, tensor->ndim, tensor->dtype, tensor->shape, strides, 0});
}

/* Gives a random op its seed. */
uint64_t fw_draw_seed(fw_call *call) { return fw_model_random(call->model); }

int32_t fw_is_interrupted(fw_call *call) {
  if (atomic_load_explicit(&call->model->interrupts, memory_order_relaxed) == call->interrupts) return false;
  call->status = fw_fail(FW_INTERRUPTED, "the call was interrupted");
  return true;
}

static fw_status fail_with_numbers(fw_status status, const char *pattern, const int64_t *values, int64_t count) {
  char *message = malloc(strlen(pattern) + (size_t)count * LONGEST_NUMBER + 1);
  char *end = message;
  for (const char *next = pattern; message && *next; next++) {
    if (*next == PLACEHOLDER) end += fw_format(end, LONGEST_NUMBER + 1, "%lld", (long long)*values++);
    else *end++ = *next;
  }
  if (message) *end = 0;
  fw_fail(status, "%s", message ? message : pattern);
  free(message);
  return status;
}

void fw_fail_sizes(fw_call *call, const char *pattern, const int64_t *values, int64_t count) {
  call->status = fail_with_numbers(FW_BAD_SIZES, pattern, values, count);
}

/* These three serve the function that size_checks.py emits. */
fw_status fw_refuse_sizes(const char *pattern, const int64_t *values, int64_t count) {
  return fail_with_numbers(FW_BAD_SIZES, pattern, values, count);
}

fw_status fw_refuse_argument(const char *pattern, const int64_t *values, int64_t count) {
  return fail_with_numbers(FW_BAD_ARGUMENT, pattern, values, count);
}

/* One size of an argument, or if `dim` is negative, the integer that it holds. */
int64_t fw_given_size(const DLTensor *arguments, int64_t at, int64_t dim) {
  if (dim >= 0) return arguments[at].shape[dim];
  int64_t integer;
  memcpy(&integer, fw_data(&arguments[at]), sizeof integer);
  return integer;
}

/* Reports a kernel's error. The fault has the launch's number in its upper half, and the kernel's status in its lower. */
void fw_fail_launch(fw_call *call, int64_t first_launch, int64_t fault) {
  const fw_launch_errors *errors = &fw_the_program.launch_errors[first_launch + (fault >> 32)];
  call->status = fault & FAULT_BAD_INDEX ? fw_fail(FW_BAD_INDEX, "%s", errors->bad_index)
                                         : fw_fail(FW_DIVISION_BY_ZERO, "%s", errors->division_by_zero);
}
