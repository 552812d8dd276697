/* Deciding whether a plan's threads share a step, or the calling thread runs all their shards alone.
 *
 * Threads that share short steps lose to one thread when values cross slowly between their cores, or when other
 * processes take those cores, and both change from minute to minute. So steps are timed, and now and then a few are run
 * the other way, as a trial. The shards and their partial sums are the same either way, and so are the results. */
#pragma once

#include "runtime/kernel.h"

enum {
    PACE_WARM_UP_STEPS = 2,    /* after a change, while the data moves to other caches; they do not count */
    PACE_AVERAGED_STEPS = 16,  /* the time constant of the moving average */
    PACE_MAX_STEP_NS = 2000000 /* a longer step has too much work between its barriers to lose by sharing */
};

/* The steps between two trials are PACE_MIN_PATIENCE times those that a trial is expected to lose. The factor doubles
 * with each trial that changes nothing, so a mistaken change is soon undone, and steady running spends 0.4% of its time
 * on trials. */
enum { PACE_MIN_PATIENCE = 64, PACE_MAX_DOUBLINGS = 2 };

static const float PACE_MAX_OUTLIER = 3;        /* a step that was interrupted counts as at most so many others */
static const float PACE_MIN_GAIN_ALONE = 0.03f; /* a smaller one may be noise */

/* Whether the next step runs alone. Steps of another size than the last start the measurements afresh. */
static inline bool pace_runs_alone(Pace *pace, int64_t batch) {
    if (pace->batch != batch) *pace = (Pace){.batch = batch};
    return pace->alone != pace->in_trial;
}

static inline void pace_end_trial(Pace *pace) {
    _Static_assert(PACE_TRIAL_STEPS == 3, "this is the median of three");
    const float *ns = pace->trial_ns, usual = pace->usual_ns;
    const float tried = fmaxf(fminf(ns[0], ns[1]), fminf(fmaxf(ns[0], ns[1]), ns[2]));
    const bool changes =
        pace->alone ? tried * (1 - PACE_MIN_GAIN_ALONE) < usual : tried < usual * (1 - PACE_MIN_GAIN_ALONE);
    if (changes)
        pace->alone = !pace->alone, pace->doublings = 0;
    else if (pace->doublings < PACE_MAX_DOUBLINGS)
        pace->doublings++;
    pace->usual_ns = changes ? tried : usual;
    pace->other_ns = changes ? usual : tried;
    pace->in_trial = false, pace->steps = 0;
}

/* Takes note that a whole step took `ns`. */
static inline void pace_record(Pace *pace, float ns) {
    const int64_t counted = ++pace->steps - PACE_WARM_UP_STEPS;
    if (counted <= 0) return;
    if (pace->in_trial) {
        pace->trial_ns[counted - 1] = ns;
        if (counted == PACE_TRIAL_STEPS) pace_end_trial(pace);
        return;
    }
    if (!pace->usual_ns) pace->usual_ns = ns;
    pace->usual_ns += (fminf(ns, PACE_MAX_OUTLIER * pace->usual_ns) - pace->usual_ns) / PACE_AVERAGED_STEPS;
    /* Moving the data there and back costs about one step. As the usual time nears the other, a trial becomes due. */
    const float lost_steps =
        1 + (PACE_WARM_UP_STEPS + PACE_TRIAL_STEPS) * fmaxf(0, pace->other_ns / pace->usual_ns - 1);
    const bool is_due = (float)counted >= (float)(PACE_MIN_PATIENCE << pace->doublings) * lost_steps;
    if (is_due && (pace->alone || pace->usual_ns < PACE_MAX_STEP_NS)) pace->in_trial = true, pace->steps = 0;
}
