/* Uses and misuses two libraries in one process. test_c_interface.py builds them, and runs this under Valgrind.
 *
 *   first(x: float32[rows, 64], picks: int64[2], count: int) -> (x @ ones(64, 512))[picks], zeros(count)
 *   second(x: float32[4]) adds x to its state, and returns that
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "first.h"
#include "second.h"

#define CHECK(condition) ((condition) || (fprintf(stderr, "line %d, after: %s\n", __LINE__, first_last_error()), exit(1), 0))
#define FAILS(call, status, words) CHECK((call) == (status) && strstr(first_last_error(), words))
#define ROWS 96

static const DLDataType FLOAT = {kDLFloat, 32, 1}, LONG = {kDLInt, 64, 1};
static fw_model *first, *second;

static DLTensor tensor(void *data, DLDataType dtype, int32_t rank, int64_t *shape) {
  return (DLTensor){data, {kDLCPU, 0}, rank, dtype, shape, NULL, 0};
}

/* Each tensor has a block of its exact size, so that Valgrind sees any access beyond it. */
typedef struct { int64_t x_shape[2], picks_shape[1], *picks, *count; DLTensor arguments[3]; } call;

static void prepare(call *it) {
  float *x = malloc(ROWS * 64 * sizeof *x);
  for (int at = 0; at < ROWS * 64; at++) x[at] = (float)(at / 64);
  *it = (call){{ROWS, 64}, {2}, malloc(2 * sizeof(int64_t)), malloc(sizeof(int64_t)), {{0}}};
  it->picks[0] = 3, it->picks[1] = ROWS - 1, *it->count = 5;
  it->arguments[0] = tensor(x, FLOAT, 2, it->x_shape);
  it->arguments[1] = tensor(it->picks, LONG, 1, it->picks_shape);
  it->arguments[2] = tensor(it->count, LONG, 0, NULL);
}

static void release(call *it) {
  for (int at = 0; at < 3; at++) free(it->arguments[at].data);
}

static void *good_call(void *unused) {
  call it;
  DLManagedTensor *results[2];
  prepare(&it);
  CHECK(first_run(first, it.arguments, 3, results, 2) == FW_OK);
  const DLTensor *picked = &results[0]->dl_tensor;
  CHECK(picked->ndim == 2 && picked->shape[1] == 512 && picked->strides[0] == 512 && results[1]->dl_tensor.shape[0] == 5);
  CHECK(((float *)picked->data)[0] == 3 * 64 && ((float *)picked->data)[1023] == (ROWS - 1) * 64);
  for (int at = 0; at < 2; at++) results[at]->deleter(results[at]);
  release(&it);
  return unused;
}

static void refused(const call *it, int argument, DLTensor instead, fw_status status, const char *words) {
  DLTensor arguments[3] = {it->arguments[0], it->arguments[1], it->arguments[2]};
  DLManagedTensor *results[2] = {(void *)1, (void *)1};
  arguments[argument] = instead;
  FAILS(first_run(first, arguments, 3, results, 2), status, words);
  CHECK(!results[0] && !results[1]);
}

static void bad_calls(void) {
  call it;
  DLManagedTensor *results[2];
  prepare(&it);
  FAILS(first_run(NULL, it.arguments, 3, results, 2), FW_BAD_ARGUMENT, "the model is a null pointer");
  FAILS(first_run(second, it.arguments, 3, results, 2), FW_BAD_ARGUMENT, "another library");
  FAILS(first_run(first, NULL, 3, results, 2), FW_BAD_ARGUMENT, "the arguments are a null pointer");
  FAILS(first_run(first, it.arguments, 3, NULL, 2), FW_BAD_ARGUMENT, "the results are a null pointer");
  FAILS(first_run_into(first, it.arguments, 3, NULL, 2), FW_BAD_ARGUMENT, "the results are a null pointer");
  FAILS(first_run(first, it.arguments, 1, results, 2), FW_BAD_ARGUMENT, "but got 1: picks, count are missing");
  FAILS(first_run(first, it.arguments, 3, results, (size_t)-1), FW_BAD_ARGUMENT, "has 2 results");
  FAILS(first_reset(NULL), FW_BAD_ARGUMENT, "null pointer");

  DLTensor x = it.arguments[0], on_gpu = x, far = x;
  on_gpu.device.device_type = (DLDeviceType)2, far.strides = (int64_t[]){INT64_MAX, 1};
  refused(&it, 0, on_gpu, FW_BAD_ARGUMENT, "x must be on cpu");
  refused(&it, 0, far, FW_BAD_ARGUMENT, "larger than any memory");
  refused(&it, 0, tensor(NULL, FLOAT, 2, x.shape), FW_BAD_ARGUMENT, "the data of x is a null pointer");
  refused(&it, 0, tensor(x.data, FLOAT, 2, NULL), FW_BAD_ARGUMENT, "the shape of x is a null pointer");
  refused(&it, 0, tensor(x.data, FLOAT, -3, x.shape), FW_BAD_ARGUMENT, "rank -3");
  refused(&it, 0, tensor(x.data, (DLDataType){99, 0, 7}, 2, x.shape), FW_BAD_ARGUMENT, "code 99");
  refused(&it, 0, tensor(x.data, FLOAT, 2, (int64_t[]){-1, 64}), FW_BAD_ARGUMENT, "size 0 of x is negative");
  refused(&it, 0, tensor(x.data, FLOAT, 2, (int64_t[]){INT64_MAX, 64}), FW_BAD_ARGUMENT, "larger than any memory");
  refused(&it, 0, tensor(x.data, FLOAT, 2, (int64_t[]){4, 63}), FW_BAD_ARGUMENT, "size 1 of x must be 64");
  refused(&it, 1, tensor((int64_t[]){0, ROWS}, LONG, 1, it.picks_shape), FW_BAD_INDEX, "index out of range");
  refused(&it, 2, tensor(&(int64_t){INT64_C(1) << 50}, LONG, 0, NULL), FW_NO_MEMORY, "not enough memory");
  refused(&it, 2, tensor(&(int64_t){INT64_C(1) << 61}, LONG, 0, NULL), FW_BAD_SIZES, "too large");
  /* A row that repeats takes no memory, but its copy would. */
  DLTensor repeated = tensor(x.data, FLOAT, 2, (int64_t[]){INT64_C(1) << 42, 64});
  repeated.strides = (int64_t[]){0, 1};
  refused(&it, 0, repeated, FW_NO_MEMORY, "not enough memory");
  release(&it);
}

static void bad_opens(void) {
  fw_model *none = first;
  FAILS(first_open(NULL, 0, NULL), FW_BAD_ARGUMENT, "null pointer");
  FAILS(first_open(NULL, -1, &none), FW_BAD_ARGUMENT, "threads");
  FAILS(first_open("nowhere", 0, &none), FW_BAD_WEIGHTS, "nowhere: No such file");
  FAILS(first_open("second.weights", 0, &none), FW_BAD_WEIGHTS, "another build");
  CHECK(!none);
  first_close(NULL), first_interrupt(NULL);
}

/* The result takes the argument's own place. */
static float add_ones(void) {
  float x[4] = {1, 1, 1, 1};
  DLTensor both = tensor(x, FLOAT, 1, (int64_t[]){4});
  CHECK(second_run_into(second, &both, 1, &both, 1) == FW_OK);
  return x[3];
}

static void *calls_of_a_thread(void *unused) {
  CHECK(!*first_last_error());
  for (int at = 0; at < 3; at++) good_call(NULL), add_ones();
  FAILS(first_reset(NULL), FW_BAD_ARGUMENT, "null pointer");
  return unused;
}

int main(void) {
  const fw_description *about = first_describe();
  CHECK(first_abi_version() == FW_ABI_VERSION && about->argument_count == 3 && about->result_count == 2);
  CHECK(!strcmp(about->arguments[0].text, "float32[rows, 64]") && !strcmp(about->results[1].name, "result[1]"));
  CHECK(about->arguments[0].shape[0] == -1 && about->arguments[0].shape[1] == 64 && about->arguments[2].ndim == 0);
  CHECK(first_open(NULL, 3, &first) == FW_OK && second_open("second.weights", 0, &second) == FW_OK);
  bad_opens(), bad_calls(), good_call(NULL);
  CHECK(!*second_last_error());

  pthread_t threads[3];
  for (int at = 0; at < 3; at++) CHECK(!pthread_create(&threads[at], NULL, calls_of_a_thread, NULL));
  for (int at = 0; at < 3; at++) pthread_join(threads[at], NULL);
  CHECK(add_ones() == 10 && second_reset(second) == FW_OK && add_ones() == 1);

  int status;
  pid_t child = fork();
  good_call(NULL);
  first_close(first), second_close(second);
  return child && (waitpid(child, &status, 0) != child || status);
}
