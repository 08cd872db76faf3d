/* A module's thread pool.
 *
 * Each thread works through a contiguous share of a loop's tasks, then takes what is left of the others' shares.
 * The caller never waits for a worker that has not joined, so one that sleeps or has lost its core costs nothing.
 * The pool serves one loop at a time; a caller that finds it busy runs its loop alone.
 */
#include "module.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
  MOST_TASKS_A_THREAD = 64,
  DEFAULT_TASKS_A_THREAD = 4,
  SPINS_A_CLOCK_READING = 64,
  WORKER_STACK_BYTES = 4 << 20,
};
static const double YIELD_AFTER = 20e-6, SLEEP_AFTER = 500e-6;
static const uint32_t OPEN = UINT32_C(1) << 31;

/* TVM's TVMParallelGroupEnv and its parallel lambda, which runs one of `tasks` equal parts of the loop. */
typedef struct {
  void* barrier;
  int32_t tasks;
} Group;
typedef int (*Body)(int task, Group* group, void* closure);

typedef struct {
  _Alignas(ALIGNMENT) atomic_int next;
  int end;
  _Alignas(ALIGNMENT) Pool* pool;
  pthread_t thread;
  Scratch scratch;
} Worker;

struct Pool {
  _Alignas(ALIGNMENT) _Atomic uint32_t round; /* counts the loops; workers sleep on it */
  Body body;
  Group group;
  void* closure;
  Frame* frame;
  int size, forks;
  atomic_bool stopping;
  /* Apart, so that workers who come and go do not disturb those who spin on `round` or read the loop. */
  _Alignas(ALIGNMENT) _Atomic uint32_t door; /* OPEN, plus the number of workers inside the loop */
  atomic_int sleepers, result;
  _Alignas(ALIGNMENT) atomic_bool busy;
  Worker workers[]; /* the first stands for the caller */
};

/* A forked child has none of its parent's threads, so it makes a pool of its own. */
static atomic_int forks;
static void count_fork(void) { forks++; }
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, count_fork); }

static void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

/* False if the word still holds the value when it is time to sleep. */
static bool spin_while(_Atomic uint32_t* word, uint32_t value) {
  for (double start = 0;;) {
    for (int spin = 0; spin < SPINS_A_CLOCK_READING; spin++) {
      if (*word != value) return true;
      relax();
    }
    double now = seconds_now();
    if (start == 0) start = now;
    if (now - start > SLEEP_AFTER) return false;
    if (now - start > YIELD_AFTER) sched_yield();
  }
}

static void wait_while(Pool* pool, _Atomic uint32_t* word, uint32_t value) {
  if (spin_while(word, value)) return;
  pool->sleepers++;
  while (*word == value) syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, NULL, NULL, 0);
  pool->sleepers--;
}

static void wake(Pool* pool, _Atomic uint32_t* word) {
  if (pool->sleepers > 0) syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static void run_tasks(Pool* pool, int first) {
  for (int turn = 0; turn < pool->size; turn++) {
    Worker* share = &pool->workers[(first + turn) % pool->size];
    for (int task; share->next < share->end && (task = share->next++) < share->end;) {
      if (pool->body(task, &pool->group, pool->closure) != 0) pool->result = -1;
    }
  }
}

static bool enter(Pool* pool) {
  for (uint32_t door = pool->door; door & OPEN;) {
    if (atomic_compare_exchange_weak(&pool->door, &door, door + 1)) return true;
  }
  return false;
}

static void* work(void* argument) {
  Worker* self = argument;
  Pool* pool = self->pool;
  for (uint32_t seen = 0;;) {
    wait_while(pool, &pool->round, seen);
    seen = pool->round;
    if (pool->stopping) return NULL;
    if (!enter(pool)) continue;
    self->scratch.taken = 0;
    current = (Current){.frame = pool->frame, .scratch = &self->scratch, .in_task = true};
    run_tasks(pool, (int)(self - pool->workers));
    if (--pool->door == 0) wake(pool, &pool->door);
  }
}

/* Where the system refuses more threads, the pool is smaller. */
static Pool* start(int threads) {
  size_t bytes = sizeof(Pool) + threads * sizeof(Worker);
  Pool* pool = aligned_alloc(ALIGNMENT, bytes);
  if (!pool) return NULL;
  memset(pool, 0, bytes);
  pool->forks = forks;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, WORKER_STACK_BYTES);
  sigset_t all, before; /* signals belong to the host's own threads */
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (pool->size = 1; pool->size < threads; pool->size++) {
    Worker* worker = &pool->workers[pool->size];
    worker->pool = pool;
    if (pthread_create(&worker->thread, &attributes, work, worker) != 0) break;
    pthread_setname_np(worker->thread, "sparsec");
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pthread_attr_destroy(&attributes);
  return pool;
}

static void stop(Pool* pool) {
  if (!pool || pool->forks != forks) return;
  pool->stopping = true;
  pool->round++;
  wake(pool, &pool->round);
  for (int at = 1; at < pool->size; at++) {
    pthread_join(pool->workers[at].thread, NULL);
    scratch_free(&pool->workers[at].scratch);
  }
  free(pool);
}

void pool_stop(Module* module) { stop(module->pool); }

void pool_trim(Module* module) {
  Pool* pool = module->pool;
  if (!pool || pool->forks != forks || atomic_exchange(&pool->busy, true)) return;
  for (int at = 1; at < pool->size; at++) scratch_free(&pool->workers[at].scratch);
  pool->busy = false;
}

static Pool* take_pool(Module* module) {
  Pool* pool = module->pool;
  if (!pool || pool->forks != forks) {
    Pool* fresh = start(module->threads);
    if (!fresh) return NULL;
    if (atomic_compare_exchange_strong(&module->pool, &pool, fresh)) {
      pool = fresh;
    } else {
      stop(fresh);
    }
  }
  return atomic_exchange(&pool->busy, true) ? NULL : pool;
}

static int share_out(Pool* pool, Body body, void* closure, int tasks) {
  pool->body = body;
  pool->group.tasks = tasks;
  pool->closure = closure;
  pool->frame = current.frame;
  atomic_store_explicit(&pool->result, 0, memory_order_relaxed);
  for (int64_t at = 0; at < pool->size; at++) {
    atomic_store_explicit(&pool->workers[at].next, (at * tasks + pool->size - 1) / pool->size, memory_order_relaxed);
    pool->workers[at].end = (int)(((at + 1) * tasks + pool->size - 1) / pool->size);
  }
  pool->door = OPEN;
  pool->round++;
  wake(pool, &pool->round);
  current.in_task = true;
  run_tasks(pool, 0);
  current.in_task = false;
  for (uint32_t inside = (pool->door &= ~OPEN); inside > 0; inside = pool->door) wait_while(pool, &pool->door, inside);
  return pool->result;
}

static int launch(Body body, void* closure, int unused) {
  Module* module = current.frame->module;
  int64_t threads = module->threads;
  int64_t tasks = current.expected_tasks ? current.expected_tasks : threads * DEFAULT_TASKS_A_THREAD;
  current.expected_tasks = 0;
  if (tasks > threads * MOST_TASKS_A_THREAD) tasks = threads * MOST_TASKS_A_THREAD;
  Pool* pool = threads > 1 && tasks > 1 && !current.in_task ? take_pool(module) : NULL;
  if (!pool) return body(0, &(Group){.tasks = 1}, closure);
  int result = share_out(pool, body, closure, (int)tasks);
  pool->busy = false;
  return result;
}

/* TVM's generated code calls through this. */
int (*__TVMBackendParallelLaunch)(Body, void*, int) = launch;

/* TVM does not tell the launcher how long a loop is, so kernels do. */
int sparsec_expect_tasks(int64_t tasks) {
  current.expected_tasks = tasks > 1 ? tasks : 1;
  return 0;
}

int64_t sparsec_thread_count(void) { return current.frame->module->threads; }
