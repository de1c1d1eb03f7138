/* Maps a file of weights, checks all of it, and finds its parts. weights_file.py writes it. */
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

#define MAGIC "FWEIGHTS"
#define MAGIC_BYTES (sizeof MAGIC - 1)
/* A thread that has less to check than this costs more to wake than it saves. */
#define LEAST_BYTES_PER_THREAD (4 << 20)

typedef struct {
  char magic[MAGIC_BYTES];
  unsigned char identity[FW_IDENTITY_BYTES];
  uint64_t nbytes;
  uint64_t part_count;
  uint64_t checksum;
} header;

/* checksum.py generates it. */
uint64_t fw_block_checksum(const char *block, int64_t nbytes, int64_t number);

typedef struct {
  const char *data;
  size_t nbytes;
  atomic_size_t next_block;
  atomic_uint_fast64_t sum;
} checksum_job;

static void sum_blocks(int64_t begin, int64_t end, void *context) {
  (void)begin, (void)end;
  checksum_job *job = context;
  size_t block_bytes = fw_the_program.block_bytes;
  for (size_t number = job->next_block++; number * block_bytes < job->nbytes; number = job->next_block++) {
    const char *block = job->data + number * block_bytes;
    size_t left = job->nbytes - number * block_bytes;
    size_t nbytes = left < block_bytes ? left : block_bytes;
    job->sum += fw_block_checksum(block, (int64_t)nbytes, (int64_t)number);
    /* Most of a table of embeddings may never be read again, and should not count as the process's memory. */
    fw_release_pages(block, nbytes);
  }
}

static uint64_t checksum_of(const char *data, size_t nbytes, int64_t most_threads) {
  checksum_job job = {.data = data, .nbytes = nbytes};
  int64_t threads = (int64_t)(nbytes / LEAST_BYTES_PER_THREAD);
  fw_parallel_for(threads < 1 ? 1 : threads < most_threads ? threads : most_threads, sum_blocks, &job);
  return job.sum;
}

static fw_status refuse_damage(const char *path, const char *how) {
  return fw_fail(FW_BAD_WEIGHTS, "the weights in %s are damaged: %s", path, how);
}

static fw_status check_header(const char *path, const char *data, size_t nbytes) {
  const fw_program *program = &fw_the_program;
  const header *head = (const header *)data;
  if (nbytes >= MAGIC_BYTES && memcmp(data, MAGIC, MAGIC_BYTES))
    return fw_fail(FW_BAD_WEIGHTS, "%s is not a file of weights from fusewright build", path);
  if (nbytes < sizeof *head)
    return fw_fail(FW_BAD_WEIGHTS, "the weights in %s are cut short: the file has %llu bytes", path, (unsigned long long)nbytes);
  if (memcmp(head->identity, program->weights_identity, FW_IDENTITY_BYTES))
    return fw_fail(FW_BAD_WEIGHTS, "the weights in %s are from another build than this library: their model, formats, "
                   "options or compiler differ. A process keeps a library that it has loaded, so a new build needs a "
                   "new process or another folder", path);
  if (nbytes != head->nbytes)
    return fw_fail(FW_BAD_WEIGHTS, "the weights in %s are %s: the file has %llu bytes, not %llu", path,
                   nbytes < head->nbytes ? "cut short or damaged" : "damaged", (unsigned long long)nbytes,
                   (unsigned long long)head->nbytes);
  size_t body_bytes = nbytes - sizeof *head;
  bool has_table = head->part_count == program->part_count && program->part_count <= body_bytes / sizeof(uint64_t);
  if (!has_table || body_bytes % program->stripe_bytes) return refuse_damage(path, "the header does not fit the library");
  return FW_OK;
}

/* Finds each part, if it fits. Anyone can give a file the right checksum, so it is this that keeps kernels within it. */
static bool find_parts(const char *data, size_t nbytes, const char **parts) {
  const fw_program *program = &fw_the_program;
  size_t table_start = nbytes - program->part_count * sizeof(uint64_t);
  const uint64_t *offsets = (const uint64_t *)(data + table_start);
  for (const fw_form *form = program->forms; form < program->forms + program->form_count; form++) {
    uint64_t offset = offsets[form->part];
    if (offset % FW_CACHE_LINE || offset > table_start || form->nbytes > table_start - offset) continue;
    if (form->tag == FW_UNTAGGED || form->tag == *(const int64_t *)(data + offset)) parts[form->part] = data + offset;
  }
  for (size_t part = 0; part < program->part_count; part++)
    if (!parts[part]) return false;
  return true;
}

static fw_status check_file(const char *path, fw_weights *weights, int64_t threads) {
  const char *data = weights->data;
  size_t nbytes = weights->nbytes;
  fw_status status = check_header(path, data, nbytes);
  if (status) return status;
  if (checksum_of(data + sizeof(header), nbytes - sizeof(header), threads) != ((const header *)data)->checksum)
    return refuse_damage(path, "their checksum does not match");
  weights->parts = calloc(fw_the_program.part_count, sizeof *weights->parts);
  if (!weights->parts) return fw_fail_memory(fw_the_program.part_count * sizeof *weights->parts);
  if (!find_parts(data, nbytes, weights->parts)) return refuse_damage(path, "a part does not fit in the file");
  return FW_OK;
}

static fw_status open_path(const char *path, fw_weights *weights, int64_t threads) {
  const char *problem = fw_map_file(path, &weights->data, &weights->nbytes);
  if (problem) return fw_fail(FW_BAD_WEIGHTS, "cannot open the weights in %s: %s", path, problem);
  return check_file(path, weights, threads);
}

/* Maps and checks a file, by default the one beside the library. `weights` starts as zeros, and is closed even after a failure. */
fw_status fw_open_weights(const char *path, fw_weights *weights, int64_t threads) {
  if (path) return open_path(path, weights, threads);
  char *own_path = fw_path_beside_library(fw_the_program.weights_name);
  if (!own_path) return fw_fail(FW_NO_MEMORY, "not enough memory for the path of the weights");
  fw_status status = open_path(own_path, weights, threads);
  free(own_path);
  return status;
}

void fw_close_weights(fw_weights *weights) {
  fw_unmap_file(weights->data, weights->nbytes);
  free(weights->parts);
}
