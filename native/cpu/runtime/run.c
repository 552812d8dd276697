/* Runs a plan: steps, stages, blocks and calls. */
#include "runtime/kernel.h"
#include "runtime/pool.h"

#ifdef __x86_64__
#include <xmmintrin.h>

extern const Isa tn_avx512vnni, tn_avx512, tn_avx2;
static const Isa *const ISAS[] = {&tn_avx512vnni, &tn_avx512, &tn_avx2};

int tn_isa_supported(int isa) {
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
    if (ISAS[isa] == &tn_avx512vnni) return avx512 && __builtin_cpu_supports("avx512vnni");
    return ISAS[isa] == &tn_avx2 ? avx2 : avx512;
}

#define IS_AMD __builtin_cpu_is("amd")

enum { FLUSH_DENORMALS = 0x8040 };
static uint64_t float_mode(void) { return _mm_getcsr(); }
static void set_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }

#elif defined(__aarch64__)
#ifdef __linux__
#include <sys/auxv.h>
#define HAS_DOT_PRODUCTS (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
#elif defined(__APPLE__)
#define HAS_DOT_PRODUCTS true /* as every Mac's Arm processor does */
#else
#define HAS_DOT_PRODUCTS false
#endif

extern const Isa tn_neondot, tn_neon;
static const Isa *const ISAS[] = {&tn_neondot, &tn_neon};

int tn_isa_supported(int isa) { return ISAS[isa] == &tn_neon || HAS_DOT_PRODUCTS; }

enum { FLUSH_DENORMALS = 1 << 24 };
static uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }

#else /* no kernels: the package installs, and computes with NumPy */
static const Isa *const ISAS[] = {NULL};

int tn_isa_supported(int isa) { return ISAS[isa] != NULL; }

enum { FLUSH_DENORMALS };
static uint64_t float_mode(void) { return 0; }
static void set_float_mode(uint64_t mode) { (void)mode; }
#endif

#ifndef IS_AMD
#define IS_AMD false
#endif

int tn_is_amd(void) { return IS_AMD; }

const IsaInfo *tn_isa(int isa) {
    return isa < (int)(sizeof ISAS / sizeof *ISAS) && ISAS[isa] ? &ISAS[isa]->info : NULL;
}

typedef struct {
    const Plan *plan;
    void *const *bases;
    const int64_t *order;
    int64_t first, last, batch;
    bool setup;
    _Atomic int64_t failed, blocks_taken;
} Run;

enum { EVERYONE = MAX_THREADS }; /* the barrier after the teams' own */

static void run_calls(const Isa *isa, const Stage *stage, Context *at, int barrier, int member, int members) {
    at->part = member;
    for (const Call *call = stage->calls; call != stage->calls + stage->count; call++) {
        if (call->barrier) pool_meet(barrier, members);
        at->parts = call->parts;
        if (member < call->threads) isa->kernels[call->kernel](call->arguments, at);
    }
}

static void run_stage(Run *run, const Stage *stage, Context at, int thread) {
    const Plan *plan = run->plan;
    const Isa *isa = ISAS[plan->isa];
    if (!stage->batched) {
        run_calls(isa, stage, &at, EVERYONE, thread, plan->teams * plan->members);
        return;
    }
    const int64_t first_row = at.row;
    for (at.block = at.team = thread / plan->members; at.block * at.lanes < at.samples; at.round++) {
        if (at.round) pool_meet(at.team, plan->members); /* the next block uses the same memory */
        at.row = first_row + at.block * at.lanes;
        at.valid = (int)least(at.lanes, at.samples - at.block * at.lanes);
        run_calls(isa, stage, &at, at.team, thread % plan->members, plan->members);
        at.block = plan->teams + (plan->races ? atomic_fetch_add(&run->blocks_taken, 1) : at.block);
    }
}

/* Aligned here, because not every loader honours the alignment of thread-local storage. */
static void *thread_scratch(void) {
    static _Thread_local char bytes[SCRATCH_BYTES + SCRATCH_ALIGNMENT];
    return bytes + -(uintptr_t)bytes % SCRATCH_ALIGNMENT;
}

static void run_steps(Run *run, int thread) {
    const Plan *plan = run->plan;
    Context at = {.bases = run->bases, .order = run->order, .failed = &run->failed, .lanes = plan->lanes};
    at.scratch = thread_scratch();
    const Stage *stage = plan->stages + (run->setup ? 0 : plan->setup_count), *end = plan->stages + plan->stage_count;
    for (at.row = run->first; at.row < run->last; at.row += run->batch, stage = plan->stages + plan->setup_count) {
        at.step = at.row / run->batch;
        at.samples = least(run->batch, run->last - at.row);
        at.busy_teams = (int)least(plan->teams, ceil_div(at.samples, plan->lanes));
        for (; stage != end; stage++) {
            run_stage(run, stage, at, thread);
            if (stage + 1 == end && at.row + run->batch >= run->last) return; /* the pool waits for everyone */
            pool_meet(EVERYONE, plan->teams * plan->members);
            if (stage->gate && atomic_load(&run->failed) == at.step) return;
        }
    }
}

static void run_thread(void *run, int thread) {
    const uint64_t mode = float_mode(); /* denormals would make decaying values a hundred times slower */
    set_float_mode(mode | FLUSH_DENORMALS);
    run_steps(run, thread);
    set_float_mode(mode);
}

int64_t tn_run(const Plan *plan, void *const *bases, const int64_t *order, int64_t first, int64_t last, int64_t batch,
               int setup) {
    Run run = {plan, bases, order, first, last, batch, setup, RUN_OK, 0};
    return pool_run(plan->teams * plan->members, run_thread, &run) ? atomic_load(&run.failed) : RUN_NO_THREADS;
}

int tn_within(const int64_t *rows, int64_t count, int64_t limit) {
    while (count && rows[count - 1] >= 0 && rows[count - 1] < limit) count--;
    return !count;
}

typedef struct {
    const Isa *isa;
    int64_t rounds;
    double operations[MAX_THREADS];
} Burn;

static void burn_thread(void *argument, int thread) {
    Burn *burn = argument;
    burn->operations[thread] = burn->isa->burn(burn->rounds);
}

double tn_burn(int isa, int threads, int64_t rounds) {
    Burn burn = {ISAS[isa], rounds, {0}};
    return pool_run(threads, burn_thread, &burn) ? threads * burn.operations[0] : 0;
}
