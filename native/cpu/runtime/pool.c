#include "runtime/pool.h"

#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <time.h>

/* A counter that threads can wait on. */
typedef struct {
    _Alignas(64) atomic_uint value;
    atomic_int sleepers, arrived;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
} Signal;

static struct {
    pthread_mutex_t turn;
    int workers; /* started so far; they are threads 1..workers */
    void (*task)(void *, int);
    void *argument;
    int threads;
    Signal start[MAX_THREADS], barriers[MAX_THREADS + 1], done;
} pool;

static pthread_once_t once = PTHREAD_ONCE_INIT;

/* Waking a sleeper takes tens of microseconds, so spinning pays. But the awaited thread may need this very core, as in
 * a pool of processes, so a longer wait offers it up. */
enum { YIELD_NS = 10000, SPIN_NS = 300000 };

static int64_t now_ns(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * INT64_C(1000000000) + t.tv_nsec;
}

static bool spin(Signal *s, unsigned seen) {
    for (int i = 0; i < 32; i++) {
        if (atomic_load_explicit(&s->value, memory_order_acquire) != seen) return true;
#ifdef __x86_64__
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
    }
    return false;
}

static void await_change(Signal *s, unsigned seen) {
    if (spin(s, seen)) return;
    const int64_t began = now_ns();
    for (int64_t waited = 0; waited < SPIN_NS; waited = now_ns() - began) {
        if (spin(s, seen)) return;
        if (waited > YIELD_NS) sched_yield();
    }
    pthread_mutex_lock(&s->mutex);
    atomic_fetch_add(&s->sleepers, 1);
    while (atomic_load(&s->value) == seen) pthread_cond_wait(&s->changed, &s->mutex);
    atomic_fetch_sub(&s->sleepers, 1);
    pthread_mutex_unlock(&s->mutex);
}

static void change(Signal *s) {
    atomic_fetch_add(&s->value, 1);
    if (atomic_load(&s->sleepers)) {
        pthread_mutex_lock(&s->mutex);
        pthread_cond_broadcast(&s->changed);
        pthread_mutex_unlock(&s->mutex);
    }
}

static void arrive(Signal *s, int threads, bool waits) {
    const unsigned seen = atomic_load(&s->value);
    if (atomic_fetch_add(&s->arrived, 1) == threads - 1) {
        atomic_store_explicit(&s->arrived, 0, memory_order_relaxed);
        change(s);
    } else if (waits) {
        await_change(s, seen);
    }
}

void pool_meet(int barrier, int threads) {
    if (threads > 1) arrive(&pool.barriers[barrier], threads, true);
}

static void *work(void *argument) {
    const int thread = (int)(intptr_t)argument;
    for (unsigned seen = 0;; seen++) {
        await_change(&pool.start[thread], seen);
        pool.task(pool.argument, thread);
        arrive(&pool.done, pool.threads, false);
    }
    return NULL;
}

static void reset_signals(Signal *s, int count) {
    for (int i = 0; i < count; i++)
        s[i] = (Signal){.mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
}

/* Also after a fork, which leaves the child no workers and locks in any state. */
static void reset(void) {
    pool.turn = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    pool.workers = 0;
    reset_signals(pool.start, MAX_THREADS);
    reset_signals(pool.barriers, MAX_THREADS + 1);
    reset_signals(&pool.done, 1);
}

static void initialize(void) {
    reset();
    pthread_atfork(NULL, NULL, reset);
}

static bool start_worker(void) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, 1 << 20);
    sigset_t all, before; /* signals are the interpreter's business */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    const bool started = !pthread_create(&thread, &attributes, work, (void *)(intptr_t)(pool.workers + 1));
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    pool.workers += started;
    return started;
}

bool pool_run(int threads, void (*task)(void *, int), void *argument) {
    if (threads == 1) {
        task(argument, 0);
        return true;
    }
    pthread_once(&once, initialize);
    pthread_mutex_lock(&pool.turn);
    bool ready = threads <= MAX_THREADS;
    while (ready && pool.workers < threads - 1) ready = start_worker();
    if (ready) {
        pool.task = task, pool.argument = argument, pool.threads = threads;
        for (int thread = 1; thread < threads; thread++) change(&pool.start[thread]);
        task(argument, 0);
        arrive(&pool.done, threads, true);
    }
    pthread_mutex_unlock(&pool.turn);
    return ready;
}
