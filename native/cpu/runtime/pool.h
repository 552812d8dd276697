/* One pool of threads for the process. Waiting threads spin briefly and then sleep, so an idle pool uses no CPU. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

enum { MAX_THREADS = 256 };

/* Runs task(argument, 0..threads-1) at once, number 0 on the caller. Calls from several threads take turns.
 * Returns false, having run nothing, if the threads cannot be started. */
bool pool_run(int threads, void (*task)(void *argument, int thread), void *argument);

/* Inside a task: waits until `threads` threads have called this with the same barrier, from 0 to MAX_THREADS. */
void pool_meet(int barrier, int threads);
