/* Kernels that move values: strided copies, stride phases, and samples into and out of blocks. */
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

INLINE void fill_run(float *to, float value, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) store_upto(to + i, splat(value), count - i);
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
    const int64_t rows = c->nest.size[outer], count = c->nest.size[outer + 1];
    const int64_t from_row = c->from_stride[outer], from_step = c->from_stride[outer + 1];
    const int64_t to_row = c->to_stride[outer], to_step = c->to_stride[outer + 1];
    int64_t size[MAX_DIMS], position[MAX_DIMS], units = 1;
    memcpy(size, c->nest.size, sizeof size);
    const Range region = c->by_region ? share_words(rows, LANES, at) : (Range){0, rows};
    size[outer] = pieces(region.stop - region.start, LANES);
    for (int d = 0; d <= outer; d++) units *= size[d];
    const Range mine = c->by_region ? (Range){0, units} : share(units, at->part, at->parts);
    const float *source = locate(&c->from, at);
    float *target = locate(&c->to, at);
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
    if (at->first_block || !c->first_block_only)
        memset(locate(&c->to, at) + mine.start, 0, (size_t)(mine.stop - mine.start) * sizeof(float));
}

/* Deals a row's cells out to `count` phases, `apart` words from each other, or collects them again. */
INLINE void deal(float *row, float *phased, int64_t apart, int count, int64_t cells, bool back) {
    const int64_t width = least(cells, LANES);
    for (int64_t q = 0; q < cells; q += LANES) {
        q = least(q, cells - width);
        vec v[4];
        UNROLL for (int r = 0; r < count; r++) {
            const int64_t first = least(r * LANES, width * count);
            v[r] = back ? load_upto(phased + r * apart + q, width)
                        : load_upto(row + q * count + first, width * count - first);
        }
        interleave(v, count, !back);
        UNROLL for (int r = 0; r < count; r++) {
            const int64_t first = least(r * LANES, width * count);
            if (back)
                store_upto(row + q * count + first, v[r], width * count - first);
            else
                store_upto(phased + r * apart + q, v[r], width);
        }
    }
}

/* The cells q of a phase that lie inside the axis. */
static Range inside(const Phasing *axis, int64_t phase) {
    const int64_t start = least(axis->count, pieces(most(axis->offset - phase, 0), axis->stride));
    return (Range){start,
                   most(start, least(axis->count, pieces(most(axis->size + axis->offset - phase, 0), axis->stride)))};
}

/* Cells `cells` of one column phase, down the rows. */
INLINE void phase_cells(const Phases *p, float *row, float *phased, int64_t rows, int64_t phase, Range cells) {
    const int64_t stride = p->columns.stride, row_step = p->rows.stride * p->columns.size, pitch = p->columns.count;
    phased += phase * p->phase_stride;
    for (int64_t q = cells.start; q < cells.stop; q++) {
        float *cell = row + q * stride + phase - p->columns.offset;
        if (p->back)
            copy_strided(cell, row_step, phased + q, pitch, rows);
        else
            copy_strided(phased + q, pitch, cell, row_step, rows);
    }
}

/* One row phase of one channel. Strides of 1, 2 and 4 move whole vectors where all their phases have a cell. */
static void phase_rows(const Phases *p, float *row, float *phased, int64_t rows, Range common, const Range *known) {
    const Phasing *x = &p->columns;
    const int64_t cells = common.stop - common.start, row_step = p->rows.stride * x->size;
    for (int64_t y = 0; y < rows && cells; y++) {
        float *here = row + y * row_step + common.start * x->stride - x->offset;
        float *there = phased + y * x->count + common.start;
        if (x->stride == 1)
            copy_run(p->back ? here : there, p->back ? there : here, cells);
        else if (x->stride == 2)
            p->back ? deal(here, there, p->phase_stride, 2, cells, true)
                    : deal(here, there, p->phase_stride, 2, cells, false);
        else
            p->back ? deal(here, there, p->phase_stride, 4, cells, true)
                    : deal(here, there, p->phase_stride, 4, cells, false);
    }
    for (int64_t phase = 0; phase < x->phases; phase++) {
        const Range all = phase < 4 ? known[phase] : inside(x, phase);
        phase_cells(p, row, phased, rows, phase, (Range){all.start, cells ? common.start : all.stop});
        if (cells) phase_cells(p, row, phased, rows, phase, (Range){common.stop, all.stop});
    }
}

static void phases(const void *arguments, const Context *at) {
    const Phases *p = arguments;
    const Phasing *y = &p->rows, *x = &p->columns;
    Range known[4], common = {0, 0};
    for (int phase = 0; phase < 4; phase++) known[phase] = inside(x, phase);
    if (x->phases == x->stride && x->stride <= 4 && x->stride != 3) {
        common = (Range){known[0].start, most(known[0].start, known[x->stride - 1].stop)};
        if (common.stop - common.start < 3) common.stop = common.start;
    }
    /* Rows go a few at a time, to be filled while in cache. */
    const bool by_channel = !p->by_region;
    const Range channels = by_channel ? share(p->channels, at->part, at->parts) : (Range){0, p->channels};
    const Range mine = by_channel ? (Range){0, y->count} : share(y->count, at->part, at->parts);
    const int64_t band = pieces(2048, x->count * x->phases);
    float *planes = locate(&p->planes, at), *phased = locate(&p->phased, at);
    for (int64_t phase = 0; phase < y->phases; phase++) {
        const Range valid = inside(y, phase);
        for (int64_t c = channels.start; c < channels.stop; c++) {
            float *first = phased + c * p->channel_stride + phase * x->phases * p->phase_stride;
            for (int64_t top = mine.start; top < mine.stop; top += band) {
                const int64_t bottom = least(top + band, mine.stop), start = most(top, valid.start);
                const int64_t end = bottom == y->count ? p->phase_stride : bottom * x->count;
                for (int64_t r = 0; r < x->phases && !p->back; r++)
                    fill_run(first + r * p->phase_stride + top * x->count, p->fill, end - top * x->count);
                if (start < least(bottom, valid.stop))
                    phase_rows(p, planes + c * p->plane_stride + (start * y->stride + phase - y->offset) * x->size,
                               first + start * x->count, least(bottom, valid.stop) - start, common, known);
            }
        }
    }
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
    for (int64_t i = 0; i < count; i += LANES) alarm |= ~(magnitude(load_upto(values + i, count - i)) < INFINITY);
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
