/* Each thread's last error, and the words that errors are made of. */
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

/* Set when a message could not be kept, which is itself for lack of memory. */
static atomic_bool has_lost_message;

int fw_format(char *text, size_t capacity, const char *format, ...) {
  va_list values;
  va_start(values, format);
  int length = fw_vformat(text, capacity, format, values);
  va_end(values);
  return length;
}

fw_status fw_fail(fw_status status, const char *format, ...) {
  va_list values, again;
  va_start(values, format);
  va_copy(again, values);
  size_t nbytes = (size_t)fw_vformat(NULL, 0, format, values) + 1;
  char *earlier = fw_thread_value();
  char *message = malloc(nbytes);
  if (message) fw_vformat(message, nbytes, format, again);
  va_end(again);
  va_end(values);
  bool is_kept = fw_set_thread_value(message);
  free(is_kept ? earlier : message);
  if (!message || !is_kept) has_lost_message = true;
  return status;
}

fw_status fw_fail_memory(size_t nbytes) {
  return fw_fail(FW_NO_MEMORY, "not enough memory: cannot allocate %llu bytes", (unsigned long long)nbytes);
}

const char *fw_last_error(void) {
  const char *message = fw_thread_value();
  return message ? message : has_lost_message ? "not enough memory" : "";
}

fw_text fw_shape_text(int32_t rank, const int64_t *shape) {
  fw_text shown = {"["};
  const size_t longest_size = 24;
  size_t length = 1;
  for (int32_t dim = 0; dim < rank; dim++) {
    if (length + longest_size + sizeof ", ...]" > sizeof shown.text) {
      strcat(shown.text, ", ...");
      break;
    }
    length += (size_t)fw_format(shown.text + length, longest_size, dim ? ", %lld" : "%lld", (long long)shape[dim]);
  }
  strcat(shown.text, "]");
  return shown;
}

/* Spells a dtype as PyTorch does, since the model's author will know it by that name. */
fw_text fw_dtype_text(DLDataType dtype) {
  static const char *const kinds[] = {
      [kDLInt] = "int", [kDLUInt] = "uint", [kDLFloat] = "float", [kDLBfloat] = "bfloat", [kDLComplex] = "complex"};
  fw_text shown = {"torch.bool"};
  if (dtype.lanes == 1 && dtype.code <= kDLComplex && kinds[dtype.code])
    fw_format(shown.text, sizeof shown.text, "torch.%s%d", kinds[dtype.code], dtype.bits);
  else if (dtype.code != kDLBool || dtype.bits != 8 || dtype.lanes != 1)
    fw_format(shown.text, sizeof shown.text, "code %d with %d bits and %d lanes", dtype.code, dtype.bits, dtype.lanes);
  return shown;
}
