/* Every kernel, compiled once for each instruction set by the file that includes this and defines ISA. */
#pragma once

#include "kernels/elementwise.h"
#include "kernels/batch_norm.h"
#include "kernels/copy.h"
#include "kernels/polyphase.h"
#include "kernels/igemm.h"

static void combine(const void *arguments, const Context *at) {
    enum { RUN = 128 * LANES }; /* stays in cache from one copy to the next */
    const Combine *c = arguments;
    const Range mine = share_words(c->count, LANES, at);
    vec alarm = splat(0);
    for (int64_t start = mine.start; start < mine.stop; start += RUN) {
        float *sum = locate(&c->sum, at) + start;
        const int64_t count = least(RUN, mine.stop - start);
        for (int copy = 1; copy < at->busy_teams * c->copies_per_team; copy++) {
            const float *other = sum + copy * c->stride;
            for (int64_t i = 0; i < count; i += LANES) store(sum + i, load(sum + i) + load(other + i)); /* padded */
        }
        if (c->check) alarm += alarm_of(sum, count);
    }
    if (total(alarm) != 0) fail(at);
}

INLINE uvec mix(uvec bits) {
    bits = (bits ^ bits >> 16) * 0x7FEB352Du;
    bits = (bits ^ bits >> 15) * 0x846CA68Bu;
    return bits ^ bits >> 16;
}

static void randomize(const void *arguments, const Context *at) {
    const Random *r = arguments;
    const uvec stream = (uvec){0} + (uint32_t)*locate(&r->stream, at);
    const uvec key = mix(mix(mix(stream) + (uint32_t)*locate(&r->step, at)) + r->salt);
    const int lanes = r->batched ? at->lanes : 1;
    const uint32_t size = (uint32_t)(r->channels * r->cells), first = (uint32_t)(at->block * lanes) * size;
    const uvec spread = (uvec)lane_numbers() * (lanes > 1 ? size : 1);
    const Range mine = share(r->channels, at->part, at->parts);
    for (int64_t c = mine.start; c < mine.stop; c++) {
        float *to = locate(&r->to, at) + c * r->channel_stride;
        for (int64_t i = 0, cell = 0, lane = 0; i < r->cells * lanes; i += LANES) {
            const uvec bits =
                mix(mix(spread + (first + (uint32_t)lane * size + (uint32_t)(c * r->cells + cell))) ^ key);
            store_upto(to + i, (__builtin_convertvector((ivec)(bits >> 9), vec) + 0.5f) * 0x1p-23f,
                       r->cells * lanes - i);
            if ((lane += LANES) >= lanes) lane = 0, cell += lanes > 1 ? 1 : LANES;
        }
    }
}

static void count_samples(const void *arguments, const Context *at) { *locate(arguments, at) = (float)at->samples; }

const Isa ISA = {
    .info = {ISA_NAME,
             LANES,
             QUADS,
             {{EVERY_ROW(WIDEST, COUNT_FLOAT)}, {EVERY_ROW(WIDEST, COUNT_INTEGER)}},
             INSTRUCTIONS(NAME) "adam"},
    .kernels = {product, map, copy, clear, phases, feed, emit, combine, randomize, quantize, moments, merge_moments,
                count_samples},
    .burn = burn,
};
