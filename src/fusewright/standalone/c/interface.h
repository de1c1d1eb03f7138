/* The types that all libraries from Fusewright share, so that one file can include several of their headers. */
#ifndef FUSEWRIGHT_INTERFACE_H
#define FUSEWRIGHT_INTERFACE_H

#include <stddef.h>
#include <stdint.h>

/* Tensors are DLPack's. A program that uses dlpack.h includes that first. */
#ifndef DLPACK_DLPACK_H_
typedef enum { kDLCPU = 1 } DLDeviceType;
typedef enum { kDLInt = 0, kDLUInt = 1, kDLFloat = 2, kDLBfloat = 4, kDLComplex = 5, kDLBool = 6 } DLDataTypeCode;
typedef struct { DLDeviceType device_type; int32_t device_id; } DLDevice;
typedef struct { uint8_t code; uint8_t bits; uint16_t lanes; } DLDataType;
typedef struct {
  void *data;
  DLDevice device;
  int32_t ndim;
  DLDataType dtype;
  int64_t *shape;
  int64_t *strides; /* in elements, or NULL for row-major order without gaps */
  uint64_t byte_offset;
} DLTensor;
typedef struct DLManagedTensor {
  DLTensor dl_tensor;
  void *manager_ctx;
  void (*deleter)(struct DLManagedTensor *self);
} DLManagedTensor;
#endif

/* Raised only by a change that would break a program compiled against an older header. */
#define FW_ABI_VERSION 1

typedef enum {
  FW_OK = 0,
  FW_BAD_ARGUMENT = 1,     /* a null pointer, or a wrong count, dtype, rank or size */
  FW_BAD_SIZES = 2,        /* sizes that an op of the model refuses, or that the library has no code for */
  FW_BAD_INDEX = 3,        /* an index in the data is out of range */
  FW_DIVISION_BY_ZERO = 4, /* of integers */
  FW_NO_MEMORY = 5,
  FW_BAD_WEIGHTS = 6, /* missing, cut short, damaged, or another build's */
  FW_UNSUPPORTED_CPU = 7,
  FW_INTERRUPTED = 8
} fw_status;

/* An open model: its weights, its state and the memory that its calls reuse. */
typedef struct fw_model fw_model;

/* An argument or a result. A number is a tensor of rank 0. */
typedef struct {
  const char *name;     /* as in Python, such as input_ids or result[0] */
  const char *text;     /* the dtype and the sizes by name, such as int64[batch, 16] */
  DLDataType dtype;
  int32_t ndim;         /* -1 for a result whose rank depends on the sizes of the call */
  const int64_t *shape; /* with -1 for each size that varies */
  int32_t is_updated;   /* whether the model writes into this argument */
} fw_tensor_info;

typedef struct {
  size_t argument_count;
  const fw_tensor_info *arguments;
  size_t result_count;
  const fw_tensor_info *results;
  const char *nesting; /* JSON that says how they nest in Python */
} fw_description;

#define FW_NO_SEED UINT64_MAX

/* The commonest settings of a language model. Each field means what it does in transformers' GenerationConfig.
 * Programs copy it, so it never grows: a request takes any setting by name. */
typedef struct {
  int64_t max_new_tokens; /* or 0 for what the model's generation config says */
  int64_t min_new_tokens; /* or -1 for what it says */
  const int64_t *eos_token_ids;
  size_t eos_token_count;
  int32_t do_sample;
  int64_t top_k; /* or 0 for all tokens */
  double top_p;
  double temperature;
  double repetition_penalty;
  uint64_t seed; /* equal seeds draw equal tokens; FW_NO_SEED, the default, draws from the model's random numbers */
} fw_generation;

/* Is given each new token. Generation stops if it returns anything but 0. */
typedef int (*fw_token_callback)(int64_t token, void *context);

#endif
