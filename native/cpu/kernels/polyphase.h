/* Images to their stride phases with borders, and back. Strides of 1, 2 and 4 move whole vectors. See Phases. */
#pragma once

#include "kernels/copy.h"

INLINE void fill_run(float *to, float value, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) store_upto(to + i, splat(value), count - i);
}

/* The cells q of a phase that lie inside the axis. */
static Range inside(const PolyphaseAxis *axis, int64_t phase) {
    const int64_t start = least(axis->count, ceil_div(most(axis->offset - phase, 0), axis->stride));
    const int64_t stop = ceil_div(most(axis->size + axis->offset - phase, 0), axis->stride);
    return (Range){start, most(start, least(axis->count, stop))};
}

/* Some rows of one row phase of one channel. */
typedef struct {
    float *plane, *phased;
    int64_t count, plane_step;
} Rows;

/* The cells of one column phase, one by one. */
static void move_cells(const Phases *p, Rows rows, int64_t phase, Range cells) {
    const PolyphaseAxis *x = &p->columns;
    for (int64_t q = cells.start; q < cells.stop; q++) {
        float *cell = rows.plane + q * x->stride + phase - x->offset, *copy = rows.phased + phase * p->phase_stride + q;
        if (p->back)
            copy_strided(cell, rows.plane_step, copy, x->count, rows.count);
        else
            copy_strided(copy, x->count, cell, rows.plane_step, rows.count);
    }
}

/* Goes from right to left, so that a last vector may run on into the next row, which is written afterwards. */
INLINE void deal(const Phases *p, Rows rows, int stride) {
    const PolyphaseAxis x = p->columns;
    const int64_t apart = p->phase_stride;
    for (int64_t q = (x.count - 1) / LANES * LANES; q >= 0; q -= LANES) {
        const int64_t first = q * stride - x.offset;
        ivec masks[4];
        vec fills[4], v[4];
        UNROLL for (int r = 0; r < stride; r++) {
            masks[r] = first_lanes(x.size - first - r * LANES) & ~first_lanes(-first - r * LANES);
            fills[r] = keep(~masks[r], splat(p->fill));
        }
        for (int64_t y = 0; y < rows.count; y++) {
            const float *from = rows.plane + y * rows.plane_step + first;
            UNROLL for (int r = 0; r < stride; r++) v[r] =
                (vec)((ivec)load_lanes(from + r * LANES, masks[r]) | (ivec)fills[r]);
            interleave(v, stride, true);
            UNROLL for (int r = 0; r < stride; r++) if (r < x.phases)
                store_upto(rows.phased + r * apart + y * x.count + q, v[r], (rows.count - y) * x.count - q);
        }
    }
}

/* The `cells` that every phase has. */
INLINE void collect(const Phases *p, Rows rows, int stride, Range cells) {
    const int64_t width = least(cells.stop - cells.start, LANES), apart = p->phase_stride, pitch = p->columns.count;
    float *plane = rows.plane - p->columns.offset;
    for (int64_t y = 0; y < rows.count; y++, plane += rows.plane_step) {
        for (int64_t q = cells.start; q < cells.stop; q += LANES) {
            q = least(q, cells.stop - width);
            vec v[4];
            UNROLL for (int r = 0; r < stride; r++) v[r] = load_upto(rows.phased + r * apart + y * pitch + q, width);
            interleave(v, stride, false);
            UNROLL for (int r = 0; r < stride; r++) if (r * LANES < width * stride)
                store_upto(plane + q * stride + r * LANES, v[r], width * stride - r * LANES);
        }
    }
}

INLINE void move_vectors(const Phases *p, Rows rows, int stride, const Range *cells) {
    if (!p->back) return deal(p, rows, stride);
    const Range common = {cells[0].start, most(cells[0].start, cells[stride - 1].stop)};
    collect(p, rows, stride, common);
    UNROLL for (int phase = 0; phase < stride; phase++) {
        if (cells[phase].start < common.start)
            move_cells(p, rows, phase, (Range){cells[phase].start, least(common.start, cells[phase].stop)});
        if (common.stop < cells[phase].stop) move_cells(p, rows, phase, (Range){common.stop, cells[phase].stop});
    }
}

static void move_rows(const Phases *p, Rows rows, const Range *cells) {
    const PolyphaseAxis *x = &p->columns;
    switch (p->back && x->phases < x->stride ? 0 : x->stride) {
    case 1: return move_vectors(p, rows, 1, cells);
    case 2: return move_vectors(p, rows, 2, cells);
    case 4: return move_vectors(p, rows, 4, cells);
    }
    for (int64_t phase = 0; phase < x->phases; phase++) {
        if (!p->back) fill_run(rows.phased + phase * p->phase_stride, p->fill, rows.count * x->count);
        move_cells(p, rows, phase, inside(x, phase));
    }
}

static void phases(const void *arguments, const Context *at) {
    const Phases *p = arguments;
    const PolyphaseAxis *y = &p->rows, *x = &p->columns;
    Range cells[4];
    for (int phase = 0; phase < least(x->phases, 4); phase++) cells[phase] = inside(x, phase);
    const Range channels = p->by_region ? (Range){0, p->channels} : share(p->channels, at->part, at->parts);
    const Range mine = p->by_region ? share(y->count, at->part, at->parts) : (Range){0, y->count};
    const int64_t band = ceil_div(2048, x->count * x->phases); /* rows that stay in cache while their columns pass */
    const int64_t end = mine.stop == y->count && mine.start < mine.stop ? p->phase_stride : mine.stop * x->count;
    float *planes = locate(&p->planes, at), *phased = locate(&p->phased, at);
    for (int64_t phase = 0; phase < y->phases; phase++) {
        const Range valid = inside(y, phase);
        const int64_t start = least(most(mine.start, valid.start), mine.stop),
                      stop = most(start, least(mine.stop, valid.stop));
        for (int64_t c = channels.start; c < channels.stop; c++) {
            float *first = phased + c * p->channel_stride + phase * x->phases * p->phase_stride;
            for (int64_t r = 0; r < x->phases && !p->back; r++) {
                fill_run(first + r * p->phase_stride + mine.start * x->count, p->fill, (start - mine.start) * x->count);
                fill_run(first + r * p->phase_stride + stop * x->count, p->fill, end - stop * x->count);
            }
            for (int64_t top = start; top < stop; top += band) {
                float *plane = planes + c * p->plane_stride + (top * y->stride + phase - y->offset) * x->size;
                move_rows(p, (Rows){plane, first + top * x->count, least(band, stop - top), y->stride * x->size},
                          cells);
            }
        }
    }
}
