/* One pool of threads for the process. Waiting threads spin briefly and then sleep, so an idle pool uses no CPU. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum { MAX_THREADS = 256 };

/* Runs task(argument, thread) concurrently for each thread from 0 to threads - 1; thread 0 is the caller.
 * Calls from several threads take turns. Returns false, having run nothing, if the threads cannot be started. */
bool pool_run(int threads, void (*task)(void *argument, int thread), void *argument);

/* Consecutive threads that wait for each other, at the barrier of that number, which is from 0 to MAX_THREADS. */
typedef struct {
    int barrier, first, count;
} Team;

/* Inside a task: waits until the whole team has called this. Meanwhile `thread` steals what the others share. */
void pool_barrier(Team team, int thread);

typedef void SharedWork(const void *argument, int item, int thread);

/* Inside a task of several threads: runs `work` on each item from 0 to count - 1, and returns when all are done.
 * The caller, which is `thread`, takes them from the first on, and threads that wait for it take them from the last. */
void pool_share(int thread, int count, SharedWork *work, const void *argument);
