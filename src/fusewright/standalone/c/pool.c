/* The threads that all calls share. They start when first needed, and sleep when there has been no work for a while.
 *
 * A caller takes whichever workers are idle, and does the rest itself. So no call ever waits for another, and none
 * fails for want of a thread.
 */
#include "runtime.h"

/* Longer than the gap between two calls in a loop, since waking a thread takes as long as a small call. */
#define SPIN_NANOSECONDS 1000000
#define PAUSES_PER_YIELD 256

/*  IDLE -> CLAIMED -> POSTED -> RUNNING -> DONE -> IDLE     The worker makes the third and fourth moves.
 *                       '---------------------------^       The caller has finished before the worker woke. */
enum { IDLE, CLAIMED, POSTED, RUNNING, DONE, STOPPING };

typedef struct {
  _Alignas(2 * FW_CACHE_LINE) atomic_int state;
  atomic_bool is_asleep;
  void (*body)(int64_t begin, int64_t end, void *context);
  void *context;
  int64_t share;
  fw_mutex lock;
  fw_condition wake;
  fw_thread thread;
} worker;

static worker workers[FW_MOST_THREADS - 1];
static atomic_int started;
static atomic_bool is_starting;

/* Waits a moment. Now and then it gives the core away, in case another thread needs it, and then returns true. */
static bool pause_once(unsigned count) {
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  __asm__ volatile("isb");
#endif
  if (count % PAUSES_PER_YIELD) return false;
  fw_yield();
  return true;
}

static bool move(worker *self, int from, int to) {
  return self->state == from && atomic_compare_exchange_strong(&self->state, &from, to);
}

static bool is_called(worker *self) {
  int state = self->state;
  return state == POSTED || state == STOPPING;
}

/* Spins and then sleeps. It may return without a call, and the worker then spins anew, as more work is likely to follow. */
static void wait_for_call(worker *self) {
  int64_t deadline = fw_nanoseconds() + SPIN_NANOSECONDS;
  for (unsigned count = 1; !pause_once(count) || fw_nanoseconds() < deadline; count++)
    if (is_called(self)) return;
  fw_lock(&self->lock);
  self->is_asleep = true;
  if (!is_called(self)) fw_wait(&self->wake, &self->lock);
  self->is_asleep = false;
  fw_unlock(&self->lock);
}

static void call(worker *self, int state) {
  self->state = state;
  if (!self->is_asleep) return;
  fw_lock(&self->lock);
  fw_signal(&self->wake);
  fw_unlock(&self->lock);
}

void fw_work(void *record) {
  worker *self = record;
  for (wait_for_call(self); self->state != STOPPING; wait_for_call(self)) {
    if (!move(self, POSTED, RUNNING)) continue;
    self->body(self->share, self->share + 1, self->context);
    self->state = DONE;
  }
}

static void start_workers(int64_t count) {
  if (atomic_exchange(&is_starting, true)) return;
  for (; started < count; started++) {
    worker *next = &workers[started];
    next->state = IDLE;
    next->is_asleep = false;
    fw_mutex_init(&next->lock);
    fw_condition_init(&next->wake);
    if (!fw_start_thread(&next->thread, next, (unsigned)started + 1)) break;
  }
  is_starting = false;
}

/* Runs the body on up to `count` threads. In it, as in host/emit/team.py, any thread must finish what others have not begun. */
void fw_parallel_for(int64_t count, void (*body)(int64_t begin, int64_t end, void *context), void *context) {
  if (started < count - 1) start_workers(count - 1);
  worker *helpers[FW_MOST_THREADS];
  int64_t helper_count = 0;
  for (worker *each = workers, *end = workers + started; each < end && helper_count < count - 1; each++) {
    if (!move(each, IDLE, CLAIMED)) continue;
    helpers[helper_count++] = each;
    each->body = body;
    each->context = context;
    each->share = count - helper_count;
    call(each, POSTED);
  }
  body(0, count - helper_count, context);
  while (helper_count--) {
    worker *each = helpers[helper_count];
    if (move(each, POSTED, IDLE)) continue;
    for (unsigned pauses = 1; each->state != DONE; pauses++) pause_once(pauses);
    each->state = IDLE;
  }
}

/* Ends the threads. No call may be running. */
void fw_stop_pool(void) {
  for (int at = 0; at < started; at++) call(&workers[at], STOPPING);
  for (int at = 0; at < started; at++) fw_join_thread(workers[at].thread);
  started = 0;
}

/* Empties the pool in a forked child, which has none of its threads. */
void fw_forget_pool(void) {
  started = 0;
  is_starting = false;
}
