/* What the runtime needs of the operating system: threads, waiting and the clock, for POSIX and for Windows. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

static const int64_t NS_PER_SECOND = 1000000000;

/* The monotonic clock. */
static inline int64_t now_ns(void);

/* Lets another thread have this core, if one is waiting for it. */
static inline void yield_core(void);

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#define NOMINMAX
#include <process.h>
#include <windows.h>

typedef SRWLOCK Mutex;
typedef CONDITION_VARIABLE Condition;
typedef INIT_ONCE Once;
typedef unsigned ThreadResult;
#define MUTEX_INITIALIZER SRWLOCK_INIT
#define CONDITION_INITIALIZER CONDITION_VARIABLE_INIT
#define ONCE_INITIALIZER INIT_ONCE_STATIC_INIT

static inline int64_t now_ns(void) {
    LARGE_INTEGER counter, frequency;
    QueryPerformanceCounter(&counter);
    QueryPerformanceFrequency(&frequency);
    /* The whole seconds are converted apart, because the product would overflow within an hour of booting. */
    const int64_t ticks = counter.QuadPart, per_second = frequency.QuadPart;
    return ticks / per_second * NS_PER_SECOND + ticks % per_second * NS_PER_SECOND / per_second;
}

static inline void yield_core(void) { SwitchToThread(); }
static inline void mutex_lock(Mutex *mutex) { AcquireSRWLockExclusive(mutex); }
static inline void mutex_unlock(Mutex *mutex) { ReleaseSRWLockExclusive(mutex); }
static inline void condition_wake_all(Condition *condition) { WakeAllConditionVariable(condition); }
static inline void condition_wait(Condition *condition, Mutex *mutex) {
    SleepConditionVariableSRW(condition, mutex, INFINITE, 0);
}

static inline void run_once(Once *once, void (*function)(void)) {
    BOOL is_first;
    if (InitOnceBeginInitialize(once, 0, &is_first, NULL) && is_first) {
        function();
        InitOnceComplete(once, 0, NULL);
    }
}

/* Windows has no fork. */
static inline void run_in_forked_children(void (*function)(void)) { (void)function; }

static inline bool start_detached_thread(ThreadResult (*function)(void *), void *argument, unsigned stack_bytes) {
    const uintptr_t thread =
        _beginthreadex(NULL, stack_bytes, function, argument, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    if (thread) CloseHandle((HANDLE)thread);
    return thread;
}

#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

typedef pthread_mutex_t Mutex;
typedef pthread_cond_t Condition;
typedef pthread_once_t Once;
typedef void *ThreadResult;
#define MUTEX_INITIALIZER PTHREAD_MUTEX_INITIALIZER
#define CONDITION_INITIALIZER PTHREAD_COND_INITIALIZER
#define ONCE_INITIALIZER PTHREAD_ONCE_INIT

static inline int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * NS_PER_SECOND + now.tv_nsec;
}

static inline void yield_core(void) { sched_yield(); }
static inline void mutex_lock(Mutex *mutex) { pthread_mutex_lock(mutex); }
static inline void mutex_unlock(Mutex *mutex) { pthread_mutex_unlock(mutex); }
static inline void condition_wake_all(Condition *condition) { pthread_cond_broadcast(condition); }
static inline void condition_wait(Condition *condition, Mutex *mutex) { pthread_cond_wait(condition, mutex); }
static inline void run_once(Once *once, void (*function)(void)) { pthread_once(once, function); }
static inline void run_in_forked_children(void (*function)(void)) { pthread_atfork(NULL, NULL, function); }

static inline bool start_detached_thread(ThreadResult (*function)(void *), void *argument, unsigned stack_bytes) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, stack_bytes);
    sigset_t all, before; /* the new thread blocks all signals, so that Python's threads receive them */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    const bool started = !pthread_create(&thread, &attributes, function, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return started;
}
#endif
