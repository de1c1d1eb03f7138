/* Checks, compares, copies and makes DLPack tensors. All but `fw_check_tensor` take ones that have passed it. */
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

/* As in ir/safety/accesses.py. Sums of a few such counts cannot overflow. */
#define MOST_BYTES ((int64_t)1 << 61)

static bool is_empty(int32_t rank, const int64_t *shape) {
  for (int32_t dim = 0; dim < rank; dim++)
    if (shape[dim] == 0) return true;
  return false;
}

bool fw_count_bytes(DLDataType dtype, int32_t rank, const int64_t *shape, size_t *nbytes) {
  int64_t count = (int64_t)fw_itemsize(dtype);
  for (int32_t dim = 0; dim < rank; dim++)
    if (shape[dim] && (__builtin_mul_overflow(count, shape[dim], &count) || count > MOST_BYTES)) return false;
  *nbytes = is_empty(rank, shape) ? 0 : (size_t)count;
  return true;
}

/* Fills in the strides of a tensor without gaps. With no order, it is row-major. */
void fw_dense_strides(int32_t rank, const int64_t *shape, const int32_t *order, int64_t *strides) {
  int64_t step = 1;
  while (rank--) {
    int32_t dim = order ? order[rank] : rank;
    strides[dim] = step;
    step *= shape[dim];
  }
}

static const int64_t *strides_of(const DLTensor *tensor, int64_t *room) {
  if (tensor->strides) return tensor->strides;
  fw_dense_strides(tensor->ndim, tensor->shape, NULL, room);
  return room;
}

static bool has_bounded_reach(const DLTensor *tensor) {
  if (!tensor->strides) return true;
  int64_t most = MOST_BYTES / (int64_t)fw_itemsize(tensor->dtype);
  int64_t reach = 0;
  for (int32_t dim = 0; dim < tensor->ndim; dim++) {
    int64_t step;
    if (__builtin_mul_overflow(tensor->strides[dim], tensor->shape[dim] - 1, &step)) return false;
    if (step > most || step < -most || (reach += llabs(step)) > most) return false;
  }
  return true;
}

/* Refuses a tensor of another dtype or rank, or one that no memory could hold. A rank of -1 admits any. */
fw_status fw_check_tensor(const char *name, const DLTensor *tensor, DLDataType dtype, int32_t rank) {
  if (tensor->device.device_type != kDLCPU)
    return fw_fail(FW_BAD_ARGUMENT, "%s must be on cpu (kDLCPU), but got a tensor on device type %d", name,
                   (int)tensor->device.device_type);
  if (memcmp(&tensor->dtype, &dtype, sizeof dtype))
    return fw_fail(FW_BAD_ARGUMENT, "%s must be %s, but got %s", name, fw_dtype_text(dtype).text,
                   fw_dtype_text(tensor->dtype).text);
  if (tensor->ndim < 0 || tensor->ndim > FW_MOST_RANK)
    return fw_fail(FW_BAD_ARGUMENT, "%s cannot be of rank %d", name, tensor->ndim);
  if (tensor->ndim && !tensor->shape) return fw_fail(FW_BAD_ARGUMENT, "the shape of %s is a null pointer", name);
  if (rank >= 0 && tensor->ndim != rank)
    return fw_fail(FW_BAD_ARGUMENT, "%s must be of rank %d, but got rank %d, with shape %s", name, rank, tensor->ndim,
                   fw_shape_text(tensor->ndim, tensor->shape).text);
  for (int32_t dim = 0; dim < tensor->ndim; dim++)
    if (tensor->shape[dim] < 0)
      return fw_fail(FW_BAD_ARGUMENT, "size %d of %s is negative, in shape %s", dim, name,
                     fw_shape_text(tensor->ndim, tensor->shape).text);
  size_t nbytes;
  if (!fw_count_bytes(dtype, tensor->ndim, tensor->shape, &nbytes) || (nbytes && !has_bounded_reach(tensor)))
    return fw_fail(FW_BAD_ARGUMENT, "%s is larger than any memory, with shape %s", name,
                   fw_shape_text(tensor->ndim, tensor->shape).text);
  if (nbytes && !tensor->data) return fw_fail(FW_BAD_ARGUMENT, "the data of %s is a null pointer", name);
  return FW_OK;
}

/* Whether a kernel that expects these strides can use the tensor as it is. */
bool fw_is_laid_out(const DLTensor *tensor, const int64_t *strides) {
  int64_t room[FW_MOST_RANK];
  const int64_t *own = strides_of(tensor, room);
  bool fits = fw_is_aligned(tensor);
  for (int32_t dim = 0; dim < tensor->ndim; dim++) fits &= tensor->shape[dim] < 2 || own[dim] == strides[dim];
  return fits || is_empty(tensor->ndim, tensor->shape);
}

bool fw_repeats_elements(const DLTensor *tensor) {
  for (int32_t dim = 0; tensor->strides && dim < tensor->ndim; dim++)
    if (tensor->shape[dim] > 1 && !tensor->strides[dim]) return !is_empty(tensor->ndim, tensor->shape);
  return false;
}

fw_extent fw_extent_of(const DLTensor *tensor) {
  uintptr_t start = (uintptr_t)fw_data(tensor);
  uintptr_t itemsize = fw_itemsize(tensor->dtype);
  uintptr_t count = 1;
  for (int32_t dim = 0; dim < tensor->ndim; dim++) count *= (uintptr_t)tensor->shape[dim];
  if (!count) return (fw_extent){0, 0};
  if (!tensor->strides) return (fw_extent){start, start + count * itemsize};
  fw_extent extent = {start, start + itemsize};
  for (int32_t dim = 0; dim < tensor->ndim; dim++) {
    int64_t reach = (tensor->shape[dim] - 1) * tensor->strides[dim] * (int64_t)itemsize;
    *(reach < 0 ? &extent.start : &extent.end) += (uintptr_t)reach;
  }
  return extent;
}

/* Where a tensor's bytes lie within each period of memory. The end may be beyond the period, and then wraps round. */
static fw_extent extent_within(const DLTensor *tensor, uintptr_t period) {
  int64_t room[FW_MOST_RANK];
  const int64_t *strides = strides_of(tensor, room);
  uintptr_t itemsize = fw_itemsize(tensor->dtype);
  uintptr_t start = fw_extent_of(tensor).start % period;
  uintptr_t length = itemsize;
  for (int32_t dim = 0; dim < tensor->ndim; dim++)
    if (tensor->shape[dim] > 1)
      length += (uintptr_t)llabs(strides[dim]) * itemsize % period * (uintptr_t)(tensor->shape[dim] - 1);
  return (fw_extent){start, start + length};
}

static bool alternates_with(const DLTensor *tensor, const DLTensor *other) {
  for (int32_t dim = 0; tensor->strides && dim < tensor->ndim; dim++) {
    if (tensor->shape[dim] < 2 || !tensor->strides[dim]) continue;
    uintptr_t period = (uintptr_t)llabs(tensor->strides[dim]) * fw_itemsize(tensor->dtype);
    fw_extent a = extent_within(tensor, period), b = extent_within(other, period);
    if ((a.end <= b.start && b.end <= a.start + period) || (b.end <= a.start && a.end <= b.start + period)) return true;
  }
  return false;
}

/* Whether each lies in the other's gaps, as two halves of a matrix's columns do. It may miss a rarer pattern. */
bool fw_interleave(const DLTensor *a, const DLTensor *b) { return alternates_with(a, b) || alternates_with(b, a); }

/* A loop of a copy. Its steps are in bytes. */
typedef struct { int64_t count, into_step, from_step; } copy_loop;

static inline void copy_runs(char *into, const char *from, copy_loop loop, size_t run) {
  for (int64_t at = 0; at < loop.count; at++) memcpy(into + at * loop.into_step, from + at * loop.from_step, run);
}

static void copy_nest(char *into, const char *from, const copy_loop *loops, int depth, size_t run) {
  if (depth > 1)
    for (int64_t at = 0; at < loops->count; at++)
      copy_nest(into + at * loops->into_step, from + at * loops->from_step, loops + 1, depth - 1, run);
  else if (depth == 0) memcpy(into, from, run);
  /* With a constant size, memcpy is one move. */
  else if (run == 4) copy_runs(into, from, *loops, 4);
  else if (run == 8) copy_runs(into, from, *loops, 8);
  else copy_runs(into, from, *loops, run);
}

/* Copies between tensors of one dtype and shape that do not overlap. */
void fw_copy(const DLTensor *into, const DLTensor *from) {
  if (is_empty(into->ndim, into->shape)) return;
  int64_t run = (int64_t)fw_itemsize(into->dtype);
  int64_t into_room[FW_MOST_RANK], from_room[FW_MOST_RANK];
  const int64_t *into_strides = strides_of(into, into_room), *from_strides = strides_of(from, from_room);
  copy_loop loops[FW_MOST_RANK];
  int depth = 0;
  for (int32_t dim = 0; dim < into->ndim; dim++)
    if (into->shape[dim] > 1)
      loops[depth++] = (copy_loop){into->shape[dim], into_strides[dim] * run, from_strides[dim] * run};
  while (depth && loops[depth - 1].into_step == run && loops[depth - 1].from_step == run) run *= loops[--depth].count;
  copy_nest(fw_data(into), fw_data(from), loops, depth, (size_t)run);
}

/* Makes a result. It is one block, which the C library frees, so it may outlive this library. */
DLManagedTensor *fw_new_tensor(DLDataType dtype, int32_t rank, const int64_t *shape, size_t nbytes) {
  size_t head = sizeof(DLManagedTensor) + 2 * (size_t)rank * sizeof(int64_t);
  DLManagedTensor *made = malloc(head + FW_CACHE_LINE + nbytes);
  if (!made) return NULL;
  int64_t *own_shape = (int64_t *)(made + 1);
  int64_t *strides = own_shape + rank;
  for (int32_t dim = 0; dim < rank; dim++) own_shape[dim] = shape[dim];
  fw_dense_strides(rank, shape, NULL, strides);
  char *data = (char *)made + head;
  data += -(uintptr_t)data % FW_CACHE_LINE;
  *made = (DLManagedTensor){{data, {kDLCPU, 0}, rank, dtype, own_shape, strides, 0}, NULL, (void (*)(DLManagedTensor *))free};
  return made;
}
