/* Moving Winograd's tiles between an image and registers. See WinogradArgs in plan.h.
 *
 * With samples across the lanes, each cell of a tile is a vector in memory. In a block of one sample, a tile vector is
 * instead made of m strips, each of them LANES columns or LANES / m tiles wide, whose columns are deinterleaved. Strips
 * are counted along the rows of tiles, so the lanes are full even if the image is narrow. */
#pragma once

#include "kernels/activation.h"
#include "kernels/winograd_transforms.h"

/* A rectangle of cells, which may reach outside the image. */
typedef struct {
    int64_t offset;         /* of its first cell in a channel */
    uint32_t rows, columns; /* a bit for each that lies inside the image */
} Patch;

/* Where a tile vector lies in an image. */
typedef struct {
    Patch patches[MAX_OUTPUTS]; /* one for a tile of samples, or one for each strip */
    int64_t row_stride, column_stride;
    bool strips;
} TileVector;

/* A bit for each of `count` cells of the call, from the axis's cell `first` on, that lies inside the axis. */
static uint32_t bits_inside(const WinogradAxis *axis, int64_t first, int count) {
    uint32_t bits = (1u << count) - 1;
    for (int i = 0; i < count && first + i * axis->step < 0; i++) bits &= ~(1u << i);
    for (int i = count - 1; i >= 0 && first + i * axis->step >= axis->size; i--) bits &= ~(1u << i);
    return bits;
}

/* Locates tile vector number `index`. Its tiles are m cells apart, and `size` cells wide. */
static TileVector locate_tiles(const WinogradArgs *args, const WinogradImage *image, int size, int64_t index,
                               int lanes) {
    const WinogradAxis *y = &image->rows, *x = &image->columns;
    const bool strips = lanes == 1, flat = args->form.flat;
    const int m = args->form.m;
    const int vectors = (lanes + LANES - 1) / LANES, width = strips ? LANES : m;
    TileVector tiles = {.row_stride = y->step * x->size * lanes, .column_stride = x->step * lanes, .strips = strips};
    for (int i = 0; i < (strips ? m : 1); i++) {
        const int64_t number = strips ? index * m + i : index / vectors;
        const int64_t top = y->start + number / args->per_row * height(flat, m) * y->step;
        const int64_t left = x->start + number % args->per_row * width * x->step;
        tiles.patches[i] = (Patch){(top * x->size + left) * lanes + index % vectors * LANES,
                                   bits_inside(y, top, height(flat, size)), bits_inside(x, left, width + size - m)};
    }
    return tiles;
}

enum { ALL_LANES = (1 << LANES) - 1 };

/* Loads row i of the tiles, which are `size` cells wide. Cells of samples are normalized, unless `by` is null. */
INLINE void load_tile_row(int m, int size, bool strips, const float *channel, const TileVector *tiles, int i,
                          const Normalizer *by, vec *row) {
    if (!strips) {
        const Patch *patch = tiles->patches;
        const uint32_t columns = patch->rows >> i & 1 ? patch->columns : 0;
        const float *cell = channel + patch->offset + i * tiles->row_stride;
        UNROLL for (int j = 0; j < size; j++) {
            row[j] = splat(0);
            if (__builtin_expect(!(columns >> j & 1), false)) continue;
            row[j] =
                by ? normalized(*by, load(cell + j * tiles->column_stride)) : load(cell + j * tiles->column_stride);
        }
        return;
    }
    /* Deinterleaving gives m columns of each tile. The others come from the same strips, shifted to the right. */
    UNROLL for (int done = 0; done < size; done += m) {
        const int shift = done + m <= size ? done : size - m;
        vec shifted[MAX_OUTPUTS];
        UNROLL for (int s = 0; s < m; s++) {
            const Patch *patch = tiles->patches + s;
            const uint32_t columns = patch->columns & -(patch->rows >> i & 1);
            shifted[s] =
                load_lanes(channel + patch->offset + i * tiles->row_stride + shift, columns >> shift & ALL_LANES);
        }
        interleave(shifted, m, true);
        UNROLL for (int j = done; j < shift + m; j++) row[j] = shifted[j - shift];
    }
}

/* Requests row i of a tile of samples, into L1. */
INLINE void prefetch_tile_row(int size, const float *channel, const TileVector *tiles, int i) {
    const float *cell = channel + tiles->patches->offset + i * tiles->row_stride;
    UNROLL for (int j = 0; j < size; j++) __builtin_prefetch(cell + j * tiles->column_stride);
}

/* Stores row i of the tiles. It first adds the present values if `adds`, applies a leaky ReLU if there is a `slope`,
 * and clamps to [low, high]. */
INLINE void store_tile_row(int m, bool strips, float *channel, const TileVector *tiles, int i, vec *row, bool adds,
                           const vec *slope, vec low, vec high) {
    if (strips) interleave(row, m, false);
    UNROLL for (int j = 0; j < m; j++) {
        const Patch *patch = tiles->patches + (strips ? j : 0);
        if (!(patch->rows >> i & 1) || !(strips || patch->columns >> j & 1)) continue;
        float *cell = channel + patch->offset + i * tiles->row_stride + (strips ? 0 : j * tiles->column_stride);
        const int count = strips ? __builtin_ctz(~patch->columns) : LANES; /* a strip starts inside the image */
        const vec sum = adds ? row[j] + load_upto(cell, count) : row[j];
        store_upto(cell, vec_min(high, vec_max(low, slope ? leaky_relu(sum, *slope) : sum)), count);
    }
}

/* Stores row i of a tile of samples as the gradient before a clamp of `x`, after adding the present values if `adds`.
 */
INLINE void store_through_clamp(int m, float *channel, const float *x, const TileVector *tiles, int i, const vec *row,
                                bool adds, Normalizer by, GradientSums *sums) {
    const Patch *patch = tiles->patches;
    UNROLL for (int j = 0; j < m; j++) {
        if (!(patch->rows >> i & 1 && patch->columns >> j & 1)) continue;
        const int64_t cell = patch->offset + i * tiles->row_stride + j * tiles->column_stride;
        store(channel + cell, through_clamp(by, load(x + cell), adds ? row[j] + load(channel + cell) : row[j], sums));
    }
}

/* Transposes each of `count` squares of LANES vectors in place. */
static __attribute__((noinline)) void transpose_squares(vec *squares, int count) {
    for (; count > 0; count--, squares += LANES) {
        vec rows[LANES];
        UNROLL for (int i = 0; i < LANES; i++) rows[i] = squares[i];
        transpose(rows);
        UNROLL for (int i = 0; i < LANES; i++) squares[i] = rows[i];
    }
}

/* The cache lines that some tile vectors occupy in each channel of an image.
 * Their runs are too short for hardware prefetchers, so they are requested a few at a time during the GEMMs. */
typedef struct {
    int count;
    int32_t offsets[WINOGRAD_MAX_GROUP * MAX_TILE_POINTS];
} TileLines;

/* Locates the tile vectors in `range`, and lists their cache lines. Input tiles overlap, so the columns that one
 * shares with its left neighbour are skipped. */
static void locate_group(const WinogradArgs *args, const WinogradImage *image, int size, Range range, int lanes,
                         TileVector *group, TileLines *lines) {
    const int m = args->form.m;
    lines->count = 0;
    for (int64_t index = range.start; index < range.stop; index++) {
        const TileVector *tiles = group + (index - range.start);
        group[index - range.start] = locate_tiles(args, image, size, index, lanes);
        for (int i = 0; i < height(args->form.flat, size); i++) {
            for (int j = 0; j < (tiles->strips ? m : size); j++) {
                const Patch *patch = tiles->patches + (tiles->strips ? j : 0);
                const bool is_listed = index > range.start && j < size - m && patch->columns & 1;
                const bool is_new = tiles->strips || (patch->columns >> j & 1 && !is_listed);
                const int64_t column = tiles->strips ? LANES - 1 + size - m : j * tiles->column_stride;
                if (patch->rows >> i & 1 && is_new)
                    lines->offsets[lines->count++] = (int32_t)(patch->offset + i * tiles->row_stride + column);
            }
        }
    }
}

/* The lines of some channels that are wanted soon. */
typedef struct {
    const TileLines *lines;
    const float *image;
    int64_t channel_stride;
    Range channels;
} Prefetch;

/* Requests part number `part` of `parts`, into L2. */
INLINE void prefetch_part(const Prefetch *prefetch, int part, int parts) {
    if (prefetch->channels.start == prefetch->channels.stop) return;
    for (int line = part; line < prefetch->lines->count; line += parts)
        for (int64_t c = prefetch->channels.start; c < prefetch->channels.stop; c++)
            __builtin_prefetch(prefetch->image + prefetch->lines->offsets[line] + c * prefetch->channel_stride, 0, 2);
}
