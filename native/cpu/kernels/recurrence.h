/* Recurrent layers and their gradients, with the units across the lanes. See RecurrenceArgs in plan.h.
 *
 * Each shard takes its share of the block's samples through all steps, so no thread waits for another and empty lanes
 * cost nothing. Only the product with the state is done step by step. The others take a chunk of steps at a time. */
#pragma once

#include "kernels/strided_gemm.h"

/* One shard's part of a StepRows. */
typedef struct {
    float *data; /* null if the call has no such operand */
    int64_t slots, samples, width;
} Rows;

INLINE Range own_samples(const Context *context) {
    return shard_range(context->valid_lanes, context->shard, context->shards);
}

INLINE Rows rows_of(const StepRows *rows, Range samples, const Context *context) {
    float *data = rows->slots ? address_of(&rows->ref, context) + samples.start * rows->slots * rows->width : NULL;
    return (Rows){data, rows->slots, samples.stop - samples.start, rows->width};
}

/* The first row of a step. */
INLINE float *step_of(Rows rows, int64_t step) {
    if (!rows.data) return NULL;
    return rows.data + (step < rows.slots ? step : rows.slots == 1 ? 0 : step % rows.slots) * rows.samples * rows.width;
}

/* The gates of all steps outgrow the L2 cache, so each step fetches those of a later one. */
INLINE Upcoming upcoming_step(Rows rows, int64_t step) {
    const float *first = step_of(rows, step);
    return (Upcoming){first, first + rows.samples * rows.width};
}

INLINE Matrix packed_matrix(const Projection *projection, const Context *context) {
    return (Matrix){address_of(&projection->weight, context), LANES, projection->vector_stride};
}

INLINE Matrix bias_row(const Projection *projection, const Context *context) {
    return vector_rows(address_of(&projection->bias, context), 0);
}

INLINE int64_t gate_words(const RecurrenceArgs *args) {
    return args->units * (args->cell == CELL_LSTM ? 4 : args->cell == CELL_GRU ? 3 : 1);
}

/* A step's mask, from the first of `samples` on, or null if all steps are real. */
INLINE const float *mask_of(const RecurrenceArgs *args, int64_t step, Range samples, const Context *context) {
    return args->mask_step ? address_of(&args->mask, context) + step * args->mask_step + samples.start : NULL;
}

/* One step's rows in each operand. Those of the states are `width` words apart, and those of gates `gate_width`. */
typedef struct {
    float *gates, *recurrent_gates, *old_h, *h, *old_c, *c;
    float *dy, *dh, *dc, *d_gates;
    const float *mask;
    int64_t samples, units, width, gate_width;
} CellStep;

/* The gates of a row follow each other without padding, so only `count` lanes of a vector may belong to one. */
#define LOAD_GATE(rows, number) load_upto(step->rows + gate + (number) * step->units, count)
#define STORE_GATE(rows, number, value) store_upto(step->rows + gate + (number) * step->units, value, count)

/* Advances one vector of units, which lies at `state` in the states and at `gate` in the first gate. The gates are
 * replaced by their activations. */
INLINE void advance_units(Cell cell, const CellStep *step, int64_t state, int64_t gate, int64_t count) {
    if (cell == CELL_LSTM) {
        const vec input = vec_sigmoid(LOAD_GATE(gates, 0)), forget = vec_sigmoid(LOAD_GATE(gates, 1));
        const vec candidate = vec_tanh(LOAD_GATE(gates, 2)), output = vec_sigmoid(LOAD_GATE(gates, 3));
        STORE_GATE(gates, 0, input), STORE_GATE(gates, 1, forget);
        STORE_GATE(gates, 2, candidate), STORE_GATE(gates, 3, output);
        store(step->c + state, mul_add(forget, load(step->old_c + state), input * candidate));
        store(step->h + state, output); /* for `finish_lstm_outputs` */
    } else if (cell == CELL_GRU) {
        const vec reset = vec_sigmoid(LOAD_GATE(gates, 0) + LOAD_GATE(recurrent_gates, 0));
        const vec update = vec_sigmoid(LOAD_GATE(gates, 1) + LOAD_GATE(recurrent_gates, 1));
        const vec recalled = LOAD_GATE(recurrent_gates, 2);
        const vec candidate = vec_tanh(mul_add(reset, recalled, LOAD_GATE(gates, 2)));
        STORE_GATE(gates, 0, reset), STORE_GATE(gates, 1, update), STORE_GATE(gates, 2, candidate);
        store(step->c + state, recalled);
        store(step->h + state, mul_add(update, load(step->old_h + state) - candidate, candidate));
    } else {
        const vec sum = LOAD_GATE(gates, 0);
        store(step->h + state, cell == CELL_TANH ? vec_tanh(sum) : vec_max(splat(0), sum));
    }
}

/* The adjoint of `advance_units`. It leaves in `dh` what reaches the old state other than through the weights. */
INLINE void differentiate_units(Cell cell, const CellStep *step, int64_t state, int64_t gate, int64_t count) {
    const vec dh = step->dy ? load(step->dh + state) + load(step->dy + state) : load(step->dh + state);
    vec direct = splat(0);
    if (cell == CELL_LSTM) {
        const vec input = LOAD_GATE(gates, 0), forget = LOAD_GATE(gates, 1), candidate = LOAD_GATE(gates, 2);
        const vec output = LOAD_GATE(gates, 3), squashed = vec_tanh(load(step->c + state));
        const vec dc = mul_add(dh * output, tanh_slope(squashed), load(step->dc + state));
        STORE_GATE(d_gates, 0, dc * candidate * sigmoid_slope(input));
        STORE_GATE(d_gates, 1, dc * load(step->old_c + state) * sigmoid_slope(forget));
        STORE_GATE(d_gates, 2, dc * input * tanh_slope(candidate));
        STORE_GATE(d_gates, 3, dh * squashed * sigmoid_slope(output));
        store(step->dc + state, dc * forget);
    } else if (cell == CELL_GRU) {
        const vec reset = LOAD_GATE(gates, 0), update = LOAD_GATE(gates, 1), candidate = LOAD_GATE(gates, 2);
        direct = dh * update;
        const vec d_candidate = (dh - direct) * tanh_slope(candidate);
        const vec d_reset = d_candidate * load(step->c + state) * sigmoid_slope(reset);
        const vec d_update = dh * (load(step->old_h + state) - candidate) * sigmoid_slope(update);
        STORE_GATE(d_gates, 0, d_reset), STORE_GATE(d_gates, 1, d_update), STORE_GATE(d_gates, 2, d_candidate);
        STORE_GATE(recurrent_gates, 0, d_reset), STORE_GATE(recurrent_gates, 1, d_update);
        STORE_GATE(recurrent_gates, 2, d_candidate * reset);
    } else {
        const vec h = load(step->h + state);
        STORE_GATE(d_gates, 0, cell == CELL_TANH ? dh * tanh_slope(h) : zero_unless(h > 0, dh));
    }
    store(step->dh + state, direct);
}

#undef LOAD_GATE
#undef STORE_GATE

INLINE bool is_padding(const CellStep *step, int64_t sample) { return step->mask && !(step->mask[sample] > 0); }

/* A step of padding keeps the states, and so passes their gradients on and gives the gates none. */
static void skip_sample(Cell cell, bool backward, const CellStep *step, int64_t sample) {
    const int64_t state = sample * step->width, gate = sample * step->gate_width;
    if (backward) {
        memset(step->d_gates + gate, 0, (size_t)step->gate_width * sizeof(float));
        if (cell == CELL_GRU) memset(step->recurrent_gates + gate, 0, (size_t)step->gate_width * sizeof(float));
    } else {
        copy_run(step->h + state, step->old_h + state, step->units);
        if (cell == CELL_LSTM) copy_run(step->c + state, step->old_c + state, step->units);
    }
}

INLINE void run_cell_as(Cell cell, bool backward, const CellStep *original) {
    const CellStep step = *original; /* a local copy, which stores cannot alias */
    for (int64_t sample = 0; sample < step.samples; sample++) {
        if (is_padding(&step, sample)) {
            skip_sample(cell, backward, original, sample);
            continue;
        }
        int64_t state = sample * step.width, gate = sample * step.gate_width, left = step.units;
        for (; left >= LANES; left -= LANES, state += LANES, gate += LANES)
            (backward ? differentiate_units : advance_units)(cell, &step, state, gate, LANES);
        if (left) (backward ? differentiate_units : advance_units)(cell, &step, state, gate, left);
    }
}

/* Multiplies an LSTM's output gates, which wait in `h`, by tanh(c). In a loop of its own, the long chains of dependent
 * operations overlap much better. */
static void finish_lstm_outputs(const CellStep *step) {
    float *h = step->h;
    const float *c = step->c;
    for (int64_t sample = 0; sample < step->samples; sample++, h += step->width, c += step->width)
        for (int64_t i = 0; i < step->units && !is_padding(step, sample); i += LANES)
            store(h + i, load(h + i) * vec_tanh(load(c + i)));
}

INLINE void run_cell(Cell cell, bool backward, const CellStep *step) {
    switch (cell) {
    case CELL_LSTM: run_cell_as(CELL_LSTM, backward, step); break;
    case CELL_GRU: run_cell_as(CELL_GRU, backward, step); break;
    case CELL_TANH: run_cell_as(CELL_TANH, backward, step); break;
    default: run_cell_as(CELL_RELU, backward, step);
    }
}

/* A shard's part of every operand. */
typedef struct {
    Range samples;
    Rows x, h, c, gates, recurrent_gates, dy, dh, dc, dx, d_gates;
} RecurrenceShard;

INLINE RecurrenceShard recurrence_shard(const RecurrenceArgs *args, const Context *context) {
    const Range own = own_samples(context);
#define ROWS(name) .name = rows_of(&args->name, own, context)
    return (RecurrenceShard){own,      ROWS(x),  ROWS(h),  ROWS(c),  ROWS(gates),  ROWS(recurrent_gates),
                             ROWS(dy), ROWS(dh), ROWS(dc), ROWS(dx), ROWS(d_gates)};
#undef ROWS
}

INLINE CellStep cell_step(const RecurrenceArgs *args, const RecurrenceShard *own, int64_t t, const Context *context) {
    return (CellStep){
        .gates = step_of(own->gates, t),
        .recurrent_gates = step_of(own->recurrent_gates, t),
        .old_h = step_of(own->h, t),
        .h = step_of(own->h, t + 1),
        .old_c = step_of(own->c, t),
        .c = step_of(own->c, t + 1),
        .dy = step_of(own->dy, t),
        .dh = own->dh.data,
        .dc = own->dc.data,
        .d_gates = step_of(own->d_gates, t),
        .mask = mask_of(args, t, own->samples, context),
        .samples = own->h.samples,
        .units = args->units,
        .width = own->h.width,
        .gate_width = own->gates.width,
    };
}

/* Computes the states after each step from those in slot 0. Shards divide the samples. */
static void recurrence_kernel(const void *arguments, const Context *context) {
    const RecurrenceArgs *args = arguments;
    const RecurrenceShard own = recurrence_shard(args, context);
    const Matrix weight_ih = packed_matrix(&args->input, context), weight_hh = packed_matrix(&args->recurrent, context);
    const int64_t samples = own.h.samples, columns = gate_words(args);
    for (int64_t first = 0; first < args->steps; first += args->chunk_steps) {
        const int64_t steps = min_i64(args->chunk_steps, args->steps - first);
        multiply(vector_rows(step_of(own.gates, first), own.gates.width), bias_row(&args->input, context),
                 scalar_rows(step_of(own.x, first), own.x.width), weight_ih, steps * samples, columns, args->features);
        for (int64_t t = first; t < first + steps; t++) {
            const CellStep step = cell_step(args, &own, t, context);
            const Matrix sums =
                vector_rows(args->cell == CELL_GRU ? step.recurrent_gates : step.gates, step.gate_width);
            const Matrix start = args->cell == CELL_GRU ? bias_row(&args->recurrent, context) : sums;
            run_gemm(&(Gemm){sums, start, scalar_rows(step.old_h, step.width), weight_hh, samples,
                             ceil_div(columns, LANES), args->units, upcoming_step(own.gates, t + args->chunk_steps)});
            run_cell(args->cell, false, &step);
            if (args->cell == CELL_LSTM) finish_lstm_outputs(&step);
        }
    }
}

/* Adds `rows` rows to the gradients of a projection's weights and, if it has one, its bias. */
static void add_projection_gradient(const Projection *sums, Matrix inputs, int64_t input_count, Matrix d_gates,
                                    int64_t columns, int64_t rows, const Context *context) {
    const Matrix weight = packed_matrix(sums, context), bias = bias_row(sums, context);
    float one = 1;
    if (weight.data) multiply(weight, weight, inputs, d_gates, input_count, columns, rows);
    if (bias.data) multiply(bias, bias, (Matrix){&one, 0, 0}, d_gates, 1, columns, rows);
}

/* Backpropagation through time. `dh` and `dc` come as the gradients of the final states, and leave as those of the
 * initial ones. Requires: the forward call kept all steps, and had as many shards. Each shard adds to weight gradients
 * of its own. */
static void recurrence_gradient_kernel(const void *arguments, const Context *context) {
    const RecurrenceArgs *args = arguments;
    const RecurrenceShard own = recurrence_shard(args, context);
    const Matrix weight_ih = packed_matrix(&args->input, context), weight_hh = packed_matrix(&args->recurrent, context);
    const Matrix dh = vector_rows(own.dh.data, own.dh.width);
    const Rows d_recurrent = args->cell == CELL_GRU ? own.recurrent_gates : own.d_gates;
    const int64_t samples = own.h.samples, columns = gate_words(args), width = own.gates.width;
    for (int64_t chunk = ceil_div(args->steps, args->chunk_steps) - 1; chunk >= 0; chunk--) {
        const int64_t first = chunk * args->chunk_steps, steps = min_i64(args->chunk_steps, args->steps - first);
        for (int64_t t = first + steps - 1; t >= first; t--) {
            const CellStep step = cell_step(args, &own, t, context);
            run_cell(args->cell, true, &step);
            run_gemm(&(Gemm){dh, dh, scalar_rows(step_of(d_recurrent, t), width), weight_hh, samples,
                             ceil_div(args->units, LANES), columns, upcoming_step(own.gates, max_i64(t - 1, 0))});
        }
        const int64_t rows = steps * samples;
        add_projection_gradient(&args->d_recurrent, scalar_columns(step_of(own.h, first), own.h.width), args->units,
                                vector_rows(d_recurrent.data, width), columns, rows, context);
        add_projection_gradient(&args->d_input, scalar_columns(step_of(own.x, first), own.x.width), args->features,
                                vector_rows(own.d_gates.data, width), columns, rows, context);
        if (own.dx.data)
            multiply(vector_rows(step_of(own.dx, first), own.dx.width), ZERO_MATRIX,
                     scalar_rows(own.d_gates.data, width), weight_ih, rows, args->features, columns);
    }
}

/* Transposes some steps of some samples between a tensor and their rows. */
static void move_step_rows(const StepRowsArgs *args, Range samples, Range steps, const Context *context) {
    const Rows rows = rows_of(&args->rows, samples, context);
    float *tensor = address_of(&args->tensor, context) + samples.start;
    const int64_t slot_stride = args->slot_step * rows.samples * rows.width;
    /* The neighbours in a tensor are the samples of one step or, in blocks of one sample, its steps. */
    const bool single = context->lanes == 1;
    const int64_t count = single ? steps.stop - steps.start : rows.samples, stride = single ? slot_stride : rows.width;
    for (int64_t channel = 0; channel < args->channels; channel += LANES) {
        const int64_t channels = min_i64(LANES, args->channels - channel);
        for (int64_t t = steps.start; t < steps.stop; t += single ? count : 1) {
            float *row = step_of(rows, args->first_slot) + t * slot_stride + channel;
            float *cells = tensor + channel * args->channel_stride + t * context->lanes;
            if (args->to_rows)
                transpose_matrix(row, stride, cells, args->channel_stride, channels, count);
            else
                transpose_matrix(cells, args->channel_stride, row, stride, count, channels);
        }
    }
}

/* Copies a tensor to rows, of which each shard writes its own, or back. Shards then divide the steps, so that they do
 * not share cache lines, and lanes without a sample become zero. Requires: as many shards as the recurrence has. */
static void step_rows_kernel(const void *arguments, const Context *context) {
    const StepRowsArgs *args = arguments;
    if (args->to_rows) return move_step_rows(args, own_samples(context), (Range){0, args->steps}, context);
    const Range steps = shard_range(args->steps, context->shard, context->shards);
    for (int owner = 0; owner < context->shards; owner++)
        move_step_rows(args, shard_range(context->valid_lanes, owner, context->shards), steps, context);
    float *first = address_of(&args->tensor, context) + steps.start * context->lanes;
    for (int64_t channel = 0; channel < args->channels; channel++)
        clear_empty_lanes(first + channel * args->channel_stride, steps.stop - steps.start, context);
}
