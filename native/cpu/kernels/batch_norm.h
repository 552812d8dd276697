/* Batch statistics in one trip through memory: distances from a rough mean in each run, merged in double. */
#pragma once

typedef struct {
    double count, mean, squares; /* squares: of the distances from the mean */
} Moment;

/* The pairwise update of Chan, Golub and LeVeque. */
static inline Moment merged(Moment a, Moment b) {
    const double count = a.count + b.count, gap = b.mean - a.mean, weight = b.count ? b.count / count : 0;
    return (Moment){count, a.mean + gap * weight, a.squares + b.squares + gap * gap * a.count * weight};
}

/* Adds the distances from `centre` and their squares, over the lanes that hold samples. */
INLINE void add_distances(const float *x, int64_t count, float centre, vec *sum, vec *squares, const Context *at) {
    vec sums[BURST] = {{0}}, powers[BURST] = {{0}};
    int64_t i = 0;
    for (; at->valid == at->lanes && i + BURST * LANES <= count; i += BURST * LANES) {
        UNROLL for (int k = 0; k < BURST; k++) {
            const vec d = load(x + i + k * LANES) - centre;
            sums[k] += d, powers[k] = mul_add(d, d, powers[k]);
        }
    }
    for (int lane = (int)(i % at->lanes); i < count; i += LANES, lane = lane + LANES < at->lanes ? lane + LANES : 0) {
        const ivec mask = first_lanes(at->lanes > 1 ? at->valid - lane : count - i);
        const vec d = keep(mask, load_upto(x + i, count - i) - centre);
        sums[0] += d, powers[0] = mul_add(d, d, powers[0]);
    }
    *sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    *squares = (powers[0] + powers[1]) + (powers[2] + powers[3]);
}

static void moments(const void *arguments, const Context *at) {
    const Moments *m = arguments;
    const Range mine = m->regions > 1 ? (Range){0, m->channels} : share(m->channels, at->part, at->parts);
    const Range region = m->regions > 1 ? share_words(m->count, at->lanes, at) : (Range){0, m->count};
    const int64_t run = ceil_div(4096, at->lanes) * at->lanes;
    Moment *gathered = (Moment *)locate(&m->gathered, at);
    for (int64_t c = mine.start; c < mine.stop; c++) {
        const float *plane = locate(&m->from, at) + c * m->from_stride;
        Moment all = !at->round ? (Moment){0, 0, 0} : gathered[c];
        for (int64_t start = region.start; start < region.stop; start += run) {
            const int64_t words = least(run, region.stop - start);
            const double count = (double)(words / at->lanes * at->valid);
            vec sum, squares;
            /* The mean of an eighth is within three deviations of the whole's, so little cancels below. */
            const int64_t cells = ceil_div(words / at->lanes, 8);
            add_distances(plane + start, cells * at->lanes, 0, &sum, &squares, at);
            const float centre = total(sum) / (float)(cells * at->valid);
            add_distances(plane + start, words, centre, &sum, &squares, at);
            const quad both = totals(sum, squares, sum, squares);
            all = merged(all, (Moment){count, centre + both[0] / count, both[1] - (double)both[0] * both[0] / count});
        }
        gathered[c] = all;
    }
}

static void merge_moments(const void *arguments, const Context *at) {
    const Moments *m = arguments;
    const double *gathered = (const double *)locate(&m->gathered, at);
    float *mean = locate(&m->mean, at), *variance = locate(&m->variance, at);
    for (int64_t c = 0; c < m->channels; c++) {
        Moment all = {0, 0, 0};
        for (int copy = 0; copy < at->busy_teams * m->regions; copy++)
            all = merged(all, ((const Moment *)(gathered + copy * m->copy_stride))[c]);
        mean[c] = (float)all.mean;
        variance[c] = all.squares < 0 ? 0 : (float)(all.squares / all.count);
    }
}
