/* Kernels that move values: strided copies, and samples into and out of blocks. */
#pragma once

INLINE void copy_strided(float *restrict to, int64_t to_stride, const float *restrict from, int64_t from_stride,
                         int64_t count) {
    for (int64_t i = 0; i < count; i++) to[i * to_stride] = from[i * from_stride];
}

INLINE void copy_run(float *to, const float *from, int64_t count) {
    if (count < LANES) {
        store_some(to, load_some(from, (int)count), (int)count);
        return;
    }
    for (int64_t i = 0; i < count - LANES; i += LANES) store(to + i, load(from + i));
    store(to + count - LANES, load(from + count - LANES));
}

/* to[j * to_stride + i] = from[i * from_stride + j], for i and j up to LANES. */
INLINE void transpose_tile(float *to, int64_t to_stride, const float *from, int64_t from_stride, int64_t is,
                           int64_t js) {
    vec tile[LANES];
    if (is >= LANES && js >= LANES) {
        UNROLL for (int i = 0; i < LANES; i++) tile[i] = load(from + i * from_stride);
        transpose(tile);
        UNROLL for (int j = 0; j < LANES; j++) store(to + j * to_stride, tile[j]);
    } else {
        UNROLL for (int i = 0; i < LANES; i++) tile[i] = i < is ? load_upto(from + i * from_stride, js) : splat(0);
        transpose(tile);
        UNROLL for (int j = 0; j < LANES; j++) if (j < js) store_upto(to + j * to_stride, tile[j], is);
    }
}

static void copy(const void *arguments, const Context *at) {
    const Copy *c = arguments;
    const int outer = c->nest.rank - 2;
    const int64_t rows = c->nest.size[outer], run = c->nest.size[outer + 1];
    const int64_t from_row = c->from_stride[outer], from_step = c->from_stride[outer + 1];
    const int64_t to_row = c->to_stride[outer], to_step = c->to_stride[outer + 1];
    int64_t size[MAX_DIMS], position[MAX_DIMS], units = 1;
    memcpy(size, c->nest.size, sizeof size);
    const Range region = c->by_region ? share_words(rows, LANES, at) : (Range){0, rows};
    size[outer] = ceil_div(region.stop - region.start, LANES);
    for (int d = 0; d <= outer; d++) units *= size[d];
    const bool few = !c->by_region && units < 2 * at->parts && run >= 16 * LANES * at->parts; /* share out the run */
    const Range mine = c->by_region || few ? (Range){0, units} : share(units, at->part, at->parts);
    const Range stretch = few ? share_words(run, LANES, at) : (Range){0, run};
    const int64_t count = stretch.stop - stretch.start;
    const float *source = locate(&c->from, at) + stretch.start * from_step;
    float *target = locate(&c->to, at) + stretch.start * to_step;
    seek(position, size, outer + 1, mine.start);
    for (int64_t unit = mine.start; unit < mine.stop; unit++, advance(position, size, outer + 1)) {
        const int64_t row = region.start + position[outer] * LANES, left = least(LANES, rows - row);
        const float *from = source + offset_of(position, c->from_stride, outer) + row * from_row;
        float *to = target + offset_of(position, c->to_stride, outer) + row * to_row;
        if (from_step == 1 && to_step == 1)
            for (int r = 0; r < left; r++) copy_run(to + r * to_row, from + r * from_row, count);
        else if (from_row == 1 && to_step == 1)
            for (int64_t i = 0; i < count; i += LANES)
                transpose_tile(to + i, to_row, from + i * from_step, from_step, count - i, left);
        else
            for (int r = 0; r < left; r++)
                copy_strided(to + r * to_row, to_step, from + r * from_row, from_step, count);
    }
}

static void clear(const void *arguments, const Context *at) {
    const Clear *c = arguments;
    const Range mine = share(c->count, at->part, at->parts);
    if (!at->round || !c->first_block_only)
        memset(locate(&c->to, at) + mine.start, 0, (size_t)(mine.stop - mine.start) * sizeof(float));
}

/* Values `cells` of up to LANES samples; `block` points at the first of them. Returns zero, or NaN if one is not
 * finite. */
INLINE vec transfer_lanes(float *const *rows, int samples, Range cells, float *block, int lanes, bool feeds) {
    vec alarm = splat(0), tile[LANES];
    for (int64_t i = cells.start; i < cells.stop; i += LANES, block += LANES * lanes) {
        const int64_t left = cells.stop - i;
        if (feeds) {
            UNROLL for (int n = 0; n < LANES; n++) tile[n] = n < samples ? load_upto(rows[n] + i, left) : splat(0);
            transpose(tile);
            vec sum = splat(0);
            UNROLL for (int k = 0; k < LANES; k++) if (k < left) store(block + k * lanes, tile[k]);
            UNROLL for (int k = 0; k < LANES; k++) sum = mul_add(tile[k], splat(0), sum);
            alarm += sum;
        } else {
            UNROLL for (int k = 0; k < LANES; k++) tile[k] = k < left ? load(block + k * lanes) : splat(0);
            transpose(tile);
            UNROLL for (int n = 0; n < LANES; n++) if (n < samples) store_upto(rows[n] + i, tile[n], left);
        }
    }
    return alarm;
}

INLINE vec alarm_of(const float *values, int64_t count) {
    ivec alarm = {0};
    int64_t i = 0;
    for (; i + BURST * LANES <= count; i += BURST * LANES) {
        vec zero = load(values + i) * 0;
        UNROLL for (int k = 1; k < BURST; k++) zero = mul_add(load(values + i + k * LANES), splat(0), zero);
        alarm |= zero != 0;
    }
    for (; i < count; i += LANES) alarm |= load_upto(values + i, count - i) * 0 != 0;
    return (vec)alarm;
}

INLINE void transfer(const Transfer *t, const Context *at, bool feeds) {
    const int64_t size = t->channels * t->cells;
    const Range mine = share_words(size, LANES, at);
    float *array = at->bases[t->array], *block = locate(&t->block, at), *rows[LANES] = {0};
    vec alarm = splat(0);
    for (int lane = 0; lane < (feeds ? at->lanes : at->valid); lane += LANES) {
        const int samples = (int)least(LANES, at->valid - lane);
        for (int n = 0; n < samples; n++)
            rows[n] = array + size * (feeds && at->order ? at->order[at->row + lane + n] : at->row + lane + n);
        for (int64_t c = mine.start / t->cells; c * t->cells < mine.stop; c++) {
            const Range cells = {most(mine.start, c * t->cells), least(mine.stop, (c + 1) * t->cells)};
            float *place = block + c * t->channel_stride + (cells.start - c * t->cells) * at->lanes + lane;
            if (at->lanes > 1) {
                alarm += samples == LANES ? transfer_lanes(rows, LANES, cells, place, at->lanes, feeds)
                                          : transfer_lanes(rows, samples, cells, place, at->lanes, feeds);
            } else if (cells.start < cells.stop) {
                float *row = rows[0] + cells.start;
                copy_run(feeds ? place : row, feeds ? row : place, cells.stop - cells.start);
                if (t->check) alarm += alarm_of(place, cells.stop - cells.start);
            }
        }
    }
    if (t->check && total(alarm) != 0) fail(at);
}

static void feed(const void *arguments, const Context *at) { transfer(arguments, at, true); }
static void emit(const void *arguments, const Context *at) { transfer(arguments, at, false); }
