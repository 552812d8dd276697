/* Copying on several threads. One core cannot fill the bus to a GPU's memory. */
#include <stdint.h>
#include <string.h>

#include "plan.h"
#include "runtime/pool.h"

enum { CHUNK_BYTES = 1 << 15 };

typedef struct {
    char *target;
    const char *source;
    int64_t bytes;
    _Atomic int64_t claimed; /* threads claim chunks as they go, so one that wakes late holds up nothing */
} Transfer;

static void copy_chunks(void *argument, int thread) {
    (void)thread;
    Transfer *transfer = argument;
    for (int64_t start; (start = atomic_fetch_add(&transfer->claimed, CHUNK_BYTES)) < transfer->bytes;) {
        const int64_t left = transfer->bytes - start;
        memcpy(transfer->target + start, transfer->source + start, left < CHUNK_BYTES ? left : CHUNK_BYTES);
    }
}

int tn_copy(void *target, const void *source, int64_t bytes, int threads) {
    Transfer transfer = {target, source, bytes, 0};
    return pool_run(threads, copy_chunks, &transfer);
}
