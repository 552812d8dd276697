/* One pool of threads for the process. Waiting threads spin briefly and then sleep, so an idle pool uses no CPU. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

enum { MAX_THREADS = 256 };

/* Runs task(argument, thread) concurrently for each thread from 0 to threads - 1; thread 0 is the caller.
 * Calls from several threads take turns. Returns false, having run nothing, if the threads cannot be started. */
bool pool_run(int threads, void (*task)(void *argument, int thread), void *argument);

/* Inside a task: waits until `threads` threads have called this with the same barrier, from 0 to MAX_THREADS. */
void pool_barrier(int barrier, int threads);
