/* The runtime's own types, and what its files ask of each other. Only `fw_the_program` differs from model to model. */
#ifndef FW_RUNTIME_H
#define FW_RUNTIME_H

#include <stdatomic.h>

#include "interface.h"
#include "system.h"

#define FW_MOST_THREADS 256
#define FW_MOST_RANK 64
#define FW_IDLE_ARENAS 64
#define FW_IDENTITY_BYTES 32

typedef struct fw_call fw_call;

/* Named as LLVM names them. */
enum fw_feature {
  FW_AVX2 = 1, FW_AVXVNNI = 2, FW_AVX512F = 4, FW_AVX512VNNI = 8, FW_NEON = 16, FW_DOTPROD = 32, FW_I8MM = 64
};

/* The model's code for one instruction set. */
typedef struct {
  const char *name;
  unsigned features;
  int32_t (*passes_trial)(void);    /* NULL unless it has micro-kernels that have never run on real hardware */
  void (*const *versions)(fw_call *);
} fw_variant;

/* A form that a part of the weights may have, as `Part` in layout.py: its first word, and how much kernels then read. */
typedef struct { int32_t part, tag; uint64_t nbytes; } fw_form;
#define FW_UNTAGGED (-1)
#define FW_STATE_PART 0

typedef struct { const char *bad_index, *division_by_zero; } fw_launch_errors;

typedef struct {
  fw_description description;
  /* Each argument's dimensions as kernels expect them, from the outermost in memory to the innermost.
   * NULL is row-major order. */
  const int32_t *const *orders;
  /* For each argument, null, or why a copy with the expected strides will not do in its place. */
  const char *const *fixed_layouts;
  bool updates_arguments;
  size_t symbol_count, slot_count;
  int32_t most_threads; /* the limit that it was compiled with, or 0 */
  /* Learns the symbols from arguments of the right dtypes and ranks, and finds the version that serves them. */
  fw_status (*choose_version)(const DLTensor *arguments, int64_t *symbols, size_t *version);
  const fw_variant *variants; /* the best comes first */
  size_t variant_count;
  const char *least_cpu;
  const fw_launch_errors *launch_errors;
  const char *weights_name;
  unsigned char weights_identity[FW_IDENTITY_BYTES];
  size_t part_count;
  const fw_form *forms;
  size_t form_count;
  size_t state_bytes;
  size_t block_bytes, stripe_bytes; /* as in checksum.py */
} fw_program;

extern const fw_program fw_the_program;

typedef struct fw_arena fw_arena;

/* A mapped file, and where each of its parts lies. */
typedef struct {
  const char *data;
  size_t nbytes;
  const char **parts;
} fw_weights;

struct fw_model {
  const fw_program *program; /* tells a model of another library from one of this */
  const fw_variant *variant;
  fw_weights weights;
  char *state;
  int64_t threads;
  fw_mutex state_lock, conversation_lock;
  void *conversation;
  atomic_uint_fast64_t interrupts;
  atomic_uint_fast64_t random_state;
  bool is_seeded;
  uint64_t seed;
  _Atomic(fw_arena *) idle_arenas[FW_IDLE_ARENAS];
  fw_model *next_open;
};

struct fw_call {
  /* Generated code reads these, as `CallRecord` in services.py. */
  void **addresses;
  const int64_t **shapes;
  const int64_t *symbols;
  const char **parts;
  char *state;
  int64_t threads;

  fw_model *model;
  fw_status status;
  uint64_t interrupts;
  fw_arena *arena;
  void **slots; /* memory that the call frees however it ends */
  const DLTensor *given;
  DLManagedTensor **made; /* a call has either these results, or the `given` ones */
};

/* errors.c */
int fw_format(char *text, size_t capacity, const char *format, ...) __attribute__((format(printf, 3, 4)));
fw_status fw_fail(fw_status status, const char *format, ...) __attribute__((format(printf, 2, 3)));
fw_status fw_fail_memory(size_t nbytes);
const char *fw_last_error(void);
typedef struct { char text[256]; } fw_text;
fw_text fw_shape_text(int32_t rank, const int64_t *shape);
fw_text fw_dtype_text(DLDataType dtype);

/* cpu.c */
fw_status fw_choose_variant(const fw_variant **variant);

/* pool.c */
void fw_parallel_for(int64_t count, void (*body)(int64_t begin, int64_t end, void *context), void *context);
void fw_stop_pool(void);
void fw_forget_pool(void);

/* tensors.c */
static inline char *fw_data(const DLTensor *tensor) { return (char *)((uintptr_t)tensor->data + tensor->byte_offset); }
static inline size_t fw_itemsize(DLDataType dtype) { return dtype.bits / 8; }
static inline bool fw_is_aligned(const DLTensor *tensor) { return !((uintptr_t)fw_data(tensor) & (fw_itemsize(tensor->dtype) - 1)); }
bool fw_count_bytes(DLDataType dtype, int32_t rank, const int64_t *shape, size_t *nbytes);
void fw_dense_strides(int32_t rank, const int64_t *shape, const int32_t *order, int64_t *strides);
fw_status fw_check_tensor(const char *name, const DLTensor *tensor, DLDataType dtype, int32_t rank);
bool fw_is_laid_out(const DLTensor *tensor, const int64_t *strides);
bool fw_repeats_elements(const DLTensor *tensor);
typedef struct { uintptr_t start, end; } fw_extent;
fw_extent fw_extent_of(const DLTensor *tensor);
static inline bool fw_overlap(fw_extent a, fw_extent b) { return a.start < b.end && b.start < a.end; }
bool fw_interleave(const DLTensor *a, const DLTensor *b);
void fw_copy(const DLTensor *into, const DLTensor *from);
DLManagedTensor *fw_new_tensor(DLDataType dtype, int32_t rank, const int64_t *shape, size_t nbytes);

/* services.c */
void fw_return_arena(fw_model *model, fw_arena *arena);
void fw_free_arenas(fw_model *model);

/* weights.c */
fw_status fw_open_weights(const char *path, fw_weights *weights, int64_t threads);
void fw_close_weights(fw_weights *weights);

/* model.c */
fw_status fw_open(const char *weights, int32_t threads, fw_model **model);
fw_status fw_check_model(const fw_model *model);
fw_status fw_reset(fw_model *model);
fw_status fw_seed(fw_model *model, uint64_t seed);
uint64_t fw_model_random(fw_model *model);
void fw_interrupt(fw_model *model);
const char *fw_instruction_set(const fw_model *model);
void fw_close(fw_model *model);

/* call.c */
fw_status fw_run(fw_model *model, const DLTensor *arguments, size_t argument_count, const DLTensor *given,
                 DLManagedTensor **made, size_t result_count);

/* SplitMix64. */
#define FW_RANDOM_STEP 0x9E3779B97F4A7C15u
static inline uint64_t fw_next_random(uint64_t *state) {
  uint64_t bits = *state += FW_RANDOM_STEP;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9u;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBu;
  return bits ^ bits >> 31;
}

#endif
