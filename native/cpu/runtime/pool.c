#include "runtime/pool.h"

#include <stdint.h>
#include <string.h>

#include "runtime/system.h"

/* An event count: a counter that threads can wait on. Each event adds ONE_EVENT to `value`. The bits below that count
 * the arrivals at a barrier, so that the last arrival is itself the event, and the cache line moves only once for it.
 */
typedef struct {
    _Alignas(64) atomic_uint value;
    atomic_int sleepers;
    Mutex mutex;
    Condition changed;
} EventCount;

enum { ONE_EVENT = MAX_THREADS };

static unsigned last_event(unsigned value) { return value - value % ONE_EVENT; }
static unsigned events_of(EventCount *event) { return last_event(atomic_load(&event->value)); }

/* What pool_run asks of its workers. */
typedef struct {
    _Alignas(64) void (*task)(void *, int);
    void *argument;
} Job;

/* The items that nobody has taken yet. Both ends share a word, so that one atomic operation takes an item. */
typedef struct {
    _Alignas(4) uint16_t start;
    uint16_t stop;
} Items;

/* A work-stealing deque of one thread's pool_share. */
typedef struct {
    _Alignas(64) _Atomic Items left;
    SharedWork *work; /* valid from when an item is taken until it is finished */
    const void *argument;
} Deque;

static struct {
    Mutex run_lock; /* held for the whole of a pool_run */
    int workers;    /* started so far; they are threads 1..workers */
    Job job;
    EventCount start[MAX_THREADS], barriers[MAX_THREADS + 1], done;
    Deque deques[MAX_THREADS];
    EventCount stolen[MAX_THREADS]; /* counts the items of each thread that others have finished */
} pool;

static Once once = ONCE_INITIALIZER;

/* Waking a sleeping thread takes tens of microseconds, so a waiting thread spins for up to SPIN_NS before it sleeps.
 * The awaited thread may need this very core, as when several processes share the machine, so after YIELD_NS the
 * waiting thread yields between polls. A sleeping thread cannot steal, so at a barrier it spins for THIEF_SPIN_NS. */
enum { YIELD_NS = 10000, SPIN_NS = 300000, THIEF_SPIN_NS = 3000000, POLLS_PER_SPIN = 32 };
enum { WORKER_STACK_BYTES = 1 << 20 };

static void wake_sleepers(EventCount *event) {
    if (atomic_load(&event->sleepers)) {
        mutex_lock(&event->mutex);
        condition_wake_all(&event->changed);
        mutex_unlock(&event->mutex);
    }
}

static void notify(EventCount *event) {
    atomic_fetch_add(&event->value, ONE_EVENT);
    wake_sleepers(event);
}

/* Takes the first or the last item of a deque, or returns -1 if it is empty. */
static int take(Deque *deque, bool last) {
    Items left = atomic_load_explicit(&deque->left, memory_order_relaxed);
    while (left.start < left.stop) {
        const Items rest = {(uint16_t)(left.start + !last), (uint16_t)(left.stop - last)};
        if (atomic_compare_exchange_weak(&deque->left, &left, rest)) return last ? rest.stop : left.start;
    }
    return -1;
}

/* A waiting thread that steals from its team, and the member that it looks at next. */
typedef struct {
    Team team;
    int thread, victim;
} Thief;

/* Runs one item of the next victim, if it has any. */
static bool steal(Thief *thief) {
    const int victim = thief->team.first + thief->victim, item = take(&pool.deques[victim], true);
    if (item < 0) {
        if (++thief->victim == thief->team.count) thief->victim = 0;
        return false;
    }
    pool.deques[victim].work(pool.deques[victim].argument, item, thief->thread);
    notify(&pool.stolen[victim]);
    return true;
}

/* Polls briefly, and returns whether the count has moved on from `seen` or the thief, if any, has found work. */
static bool spin(EventCount *event, unsigned seen, Thief *thief) {
    for (int i = 0; i < POLLS_PER_SPIN; i++) {
        if (events_of(event) != seen || (thief && steal(thief))) return true;
#ifdef __x86_64__
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
    }
    return false;
}

/* Waits for what `spin` looks for. */
static void await_change_or_work(EventCount *event, unsigned seen, Thief *thief) {
    if (spin(event, seen, thief)) return;
    const int64_t began = now_ns();
    for (int64_t waited = 0; waited < (thief ? THIEF_SPIN_NS : SPIN_NS); waited = now_ns() - began) {
        if (spin(event, seen, thief)) return;
        if (waited > YIELD_NS) yield_core();
    }
    mutex_lock(&event->mutex);
    atomic_fetch_add(&event->sleepers, 1);
    while (events_of(event) == seen) condition_wait(&event->changed, &event->mutex);
    atomic_fetch_sub(&event->sleepers, 1);
    mutex_unlock(&event->mutex);
}

static void await_change(EventCount *event, unsigned seen, Thief *thief) {
    while (events_of(event) == seen) await_change_or_work(event, seen, thief);
}

/* Each thread adds 1 at a barrier of `threads`, except the first, which adds the rest of ONE_EVENT. */
static unsigned first_weight(int threads) { return ONE_EVENT - (unsigned)(threads - 1); }

/* Counts this thread in at a barrier. The last to arrive releases those that wait. */
static void arrive(EventCount *event, unsigned weight, bool waits, Thief *thief) {
    const unsigned before = atomic_fetch_add(&event->value, weight);
    if (last_event(before + weight) != last_event(before))
        wake_sleepers(event);
    else if (waits)
        await_change(event, last_event(before), thief);
}

void pool_barrier(Team team, int thread) {
    const unsigned weight = thread == team.first ? first_weight(team.count) : 1;
    if (team.count > 1) arrive(&pool.barriers[team.barrier], weight, true, &(Thief){team, thread, thread - team.first});
}

void pool_share(int thread, int count, SharedWork *work, const void *argument) {
    Deque *deque = &pool.deques[thread];
    EventCount *stolen = &pool.stolen[thread];
    unsigned stolen_at_end = events_of(stolen) + (unsigned)count * ONE_EVENT;
    deque->work = work, deque->argument = argument;
    atomic_store_explicit(&deque->left, ((Items){1, (uint16_t)count}), memory_order_release);
    for (int item = 0; item >= 0; item = take(deque, false), stolen_at_end -= ONE_EVENT) work(argument, item, thread);
    for (unsigned seen; (seen = events_of(stolen)) != stolen_at_end;) await_change(stolen, seen, NULL);
}

static ThreadResult worker_main(void *argument) {
    const int thread = (int)(intptr_t)argument;
    for (unsigned seen = 0;; seen += ONE_EVENT) {
        await_change(&pool.start[thread], seen, NULL);
        pool.job.task(pool.job.argument, thread);
        arrive(&pool.done, 1, false, NULL);
    }
    return 0;
}

static void reset_events(EventCount *event, int count) {
    for (int i = 0; i < count; i++)
        event[i] = (EventCount){.mutex = MUTEX_INITIALIZER, .changed = CONDITION_INITIALIZER};
}

/* Also runs in the child of a fork, which inherits no workers, and locks in an unknown state. */
static void reset(void) {
    pool.run_lock = (Mutex)MUTEX_INITIALIZER;
    pool.workers = 0;
    reset_events(pool.start, MAX_THREADS);
    reset_events(pool.barriers, MAX_THREADS + 1);
    reset_events(&pool.done, 1);
    reset_events(pool.stolen, MAX_THREADS);
    memset(pool.deques, 0, sizeof pool.deques);
}

static void initialize(void) {
    reset();
    run_in_forked_children(reset);
}

static bool start_worker(void) {
    const bool started = start_detached_thread(worker_main, (void *)(intptr_t)(pool.workers + 1), WORKER_STACK_BYTES);
    pool.workers += started;
    return started;
}

bool pool_run(int threads, void (*task)(void *, int), void *argument) {
    if (threads == 1) {
        task(argument, 0);
        return true;
    }
    run_once(&once, initialize);
    mutex_lock(&pool.run_lock);
    bool ready = threads <= MAX_THREADS;
    while (ready && pool.workers < threads - 1) ready = start_worker();
    if (ready) {
        /* Writing the same again would take the cache line from the workers. */
        if (pool.job.task != task || pool.job.argument != argument) pool.job = (Job){task, argument};
        for (int thread = 1; thread < threads; thread++) notify(&pool.start[thread]);
        task(argument, 0);
        arrive(&pool.done, first_weight(threads), true, NULL);
    }
    mutex_unlock(&pool.run_lock);
    return ready;
}
