/* Chooses a language model's next token from its logits, by the steps of generation/sampling.py. */
#include <math.h>
#include <stdlib.h>

#include "runtime.h"

/* Penalises each token of the text once, however often it occurs. So all new scores are found before any is stored. */
static void penalise(float *scores, const int64_t *text, int64_t length, float penalty, fw_candidate *room) {
  int64_t count = 0;
  for (int64_t at = 0; at < length; at++) {
    if (text[at] >= fw_the_language_model.logit_count) continue;
    float score = scores[text[at]];
    room[count++] = (fw_candidate){score < 0 ? score * penalty : score / penalty, (int32_t)text[at]};
  }
  while (count--) scores[room[count].token] = room[count].score;
}

static int64_t likeliest(const float *scores, int64_t count) {
  int64_t best = 0;
  float highest = scores[0];
  for (int64_t token = 1; token < count; token++)
    if (__builtin_expect(scores[token] > highest, false)) highest = scores[best = token];
  return best;
}

/* Finds the k-th highest score by a heap of the k highest so far, with the lowest of them on top. */
static float kth_highest(const float *scores, int64_t count, int64_t k, fw_candidate *heap) {
  for (int64_t at = 0; at < k; at++) heap[at].score = -INFINITY;
  for (const float *score = scores; score < scores + count; score++) {
    if (!(*score > heap[0].score)) continue;
    int64_t at = 0;
    for (int64_t child; (child = 2 * at + 1) < k; at = child) {
      child += child + 1 < k && heap[child + 1].score < heap[child].score;
      if (heap[child].score >= *score) break;
      heap[at] = heap[child];
    }
    heap[at].score = *score;
  }
  return heap[0].score;
}

static int likelier_first(const void *left, const void *right) {
  const fw_candidate *a = left, *b = right;
  return a->score > b->score ? -1 : a->score < b->score ? 1 : a->token - b->token;
}

static int64_t sample(const float *scores, int64_t count, const fw_generation *settings, uint64_t *random_state,
                      fw_candidate *kept) {
  int64_t best = likeliest(scores, count);
  int64_t kept_count = 0;
  bool has_top_k = settings->top_k > 0 && settings->top_k < count;
  float least = has_top_k ? kth_highest(scores, count, settings->top_k, kept) : -INFINITY;
  double total = 0;
  for (int32_t token = 0; token < count; token++) {
    float weight = scores[token] >= least ? expf((scores[token] - scores[best]) / (float)settings->temperature) : 0;
    if (!(weight > 0)) continue;
    kept[kept_count++] = (fw_candidate){weight, token};
    total += weight;
  }
  if (settings->top_p < 1) {
    qsort(kept, (size_t)kept_count, sizeof *kept, likelier_first);
    double spare = total * (1 - settings->top_p);
    while (kept_count > 1 && (spare -= kept[kept_count - 1].score) >= 0) total -= kept[--kept_count].score;
  }
  double left = (double)(fw_next_random(random_state) >> 11) * 0x1p-53 * total;
  for (int64_t at = 0; at < kept_count; at++)
    if ((left -= kept[at].score) < 0) return kept[at].token;
  return best;
}

/* Chooses a token, and overwrites the logits. `room` has a place for each of them, and for each token of the text. */
int64_t fw_choose_token(float *logits, const int64_t *text, int64_t length, bool may_end,
                        const fw_generation *settings, uint64_t *random_state, fw_candidate *room) {
  int64_t count = fw_the_language_model.logit_count;
  if (settings->repetition_penalty != 1) penalise(logits, text, length, (float)settings->repetition_penalty, room);
  for (size_t at = 0; !may_end && at < settings->eos_token_count; at++)
    if (settings->eos_token_ids[at] < count) logits[settings->eos_token_ids[at]] = -INFINITY;
  return settings->do_sample ? sample(logits, count, settings, random_state, room) : likeliest(logits, count);
}
