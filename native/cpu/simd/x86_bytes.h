/* The vocabulary for bytes on x86, whose packs and byte shuffles work within each quad of words. A permutation of whole
 * words therefore comes after or before them. */
#pragma once

enum { QUADS = LANES / 4 };

INLINE vec permute(vec x, ivec lanes);
INLINE vec pack_quads(const ivec *x, int count); /* narrow_in_order, on each quad by itself */
INLINE vec shuffle_quads(vec x, __m128i bytes);  /* the same shuffle of each quad's bytes */

INLINE vec interleave_within_quads(vec x, int runs) {
    return shuffle_quads(x, (__m128i)(runs == 4 ? (__v16qi){INTERLEAVE_4_RUNS} : (__v16qi){INTERLEAVE_2_RUNS}));
}

INLINE vec narrow_to_words(const ivec *x) { return interleave_within_quads(pack_quads(x, 4), 4); }

INLINE vec narrow_in_order(const ivec *x, int count) {
    const int share = 4 / count; /* the words of each vector in a quad */
    const ivec vector = lane_numbers() / (QUADS * share), quad = lane_numbers() / share % QUADS;
    return permute(pack_quads(x, count), quad * 4 + vector * share + lane_numbers() % share);
}

INLINE vec interleave_runs(vec x, int runs) {
    const int share = 4 / runs; /* the words of each run in a quad */
    const ivec quad = lane_numbers() / 4, run = lane_numbers() % 4 / share;
    return interleave_within_quads(permute(x, (run * QUADS + quad) * share + lane_numbers() % share), runs);
}
