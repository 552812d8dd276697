/* The runner: it detects the instruction sets, and walks a plan's steps, stages, blocks and calls on the pool. */
#include "kernels/instructions.h"
#include "runtime/kernel.h"
#include "runtime/pace.h"
#include "runtime/pool.h"
#include "runtime/system.h"

#ifdef __x86_64__
#include <xmmintrin.h>

#include "runtime/x86_features.h"

extern const Isa tn_avx512vnni, tn_avx512, tn_avx2;
static const Isa *const ISAS[] = {&tn_avx512vnni, &tn_avx512, &tn_avx2};

int tn_isa_supported(int isa) {
    if (ISAS[isa] == &tn_avx512vnni) return has_avx512_vnni();
    return ISAS[isa] == &tn_avx512 ? has_avx512() : has_avx2_and_fma();
}

#define HAS_BFLOAT16(isa) (ISAS[isa] == &tn_avx512vnni && has_avx512_bfloat16())
#define IS_AMD is_amd()

enum { FLUSH_DENORMALS = 0x8040 }; /* the FTZ and DAZ bits of MXCSR */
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

enum { FLUSH_DENORMALS = 1 << 24 }; /* the FZ bit of FPCR */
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

#ifndef __x86_64__
#define HAS_BFLOAT16(isa) ((void)(isa), false)
#define IS_AMD false
#endif

int tn_has_bfloat16(int isa) { return HAS_BFLOAT16(isa); }
int tn_is_amd(void) { return IS_AMD; }

const IsaInfo *tn_isa(int isa) {
    return isa < (int)(sizeof ISAS / sizeof *ISAS) && ISAS[isa] ? &ISAS[isa]->info : NULL;
}

const InstructionInfo *tn_instruction(int opcode) {
#define DESCRIBE(name, cost, hoisted, result) {#name, cost},
    static const InstructionInfo table[] = {INSTRUCTIONS(DESCRIBE){"adam", ADAM_COST}};
    return opcode <= OPCODE_adam ? table + opcode : NULL;
}

/* One step of a tn_run, and the state that its threads share. */
typedef struct {
    const Plan *plan;
    void *const *bases;
    const int64_t *order;
    int64_t number, row, samples; /* `row` is the number of its first sample in the run */
    bool setup;
    int threads; /* those of the plan, or 1 if the caller does the work of them all */
    _Atomic int64_t failed, blocks_taken;
} Step;

/* Aligned here, because not every loader honours the alignment of thread-local storage. */
static void *thread_scratch(void) {
    static _Thread_local char bytes[SCRATCH_BYTES + SCRATCH_ALIGNMENT];
    return bytes + -(uintptr_t)bytes % SCRATCH_ALIGNMENT;
}

static Team all_threads(const Step *step) { return (Team){MAX_THREADS, 0, step->threads}; }

/* The shards of a call, and of those chained to it, that one thread owns. The context names the first. */
typedef struct {
    const Isa *isa;
    const Call *call;
    const Context *context;
} OwnedShards;

static void run_owned_shard(const void *argument, int item, int thread) {
    const OwnedShards *owned = argument;
    Context context = *owned->context;
    context.shard += item, context.thread = thread, context.scratch = thread_scratch();
    for (const Call *call = owned->call; call <= owned->call + owned->call->chained; call++)
        owned->isa->kernels[call->kernel](call->arguments, &context);
}

/* Runs the shards of a call that this thread owns. If it has several, waiting threads may steal some of them. */
static void run_call(const Step *step, const Call *call, Context *context) {
    const Isa *isa = ISAS[step->plan->isa];
    const int threads = step->threads > 1 ? call->threads : 1;
    context->shards = call->shards;
    if (call->shards <= threads && !call->chained) {
        context->shard = call->shards > 1 ? context->owner : 0;
        isa->kernels[call->kernel](call->arguments, context);
        return;
    }
    const Range shards = shard_range(call->shards, context->owner, threads);
    const OwnedShards owned = {isa, call, context};
    context->shard = (int)shards.start;
    if (step->threads > 1)
        pool_share(context->thread, (int)(shards.stop - shards.start), run_owned_shard, &owned);
    else
        for (int item = 0; item < call->shards; item++) run_owned_shard(&owned, item, 0);
}

/* The two parts of a step's samples, as indices of their contexts. */
enum { WHOLE_BLOCKS, REMAINDER, PARTS };

/* Runs one thread's shards of the calls from `first` up to `stop`, together with the rest of its team. */
static void run_calls(const Step *step, const Call *first, const Call *stop, Context *parts, Team team) {
    for (const Call *end; first != stop; first = end) {
        end = first + max_i64(first->loop_calls, 1 + first->chained);
        Context *context = parts + first->for_remainder;
        context->owner = context->thread - team.first;
        for (context->iteration = 0; context->iteration < max_i64(first->iterations, 1); context->iteration++)
            for (const Call *call = first; call != end; call += 1 + call->chained) {
                if (call->barrier) pool_barrier(team, context->thread);
                const int place = step->threads > 1 ? context->owner - call->first_thread : 0;
                if (place >= 0 && place < call->threads && context->samples) run_call(step, call, context);
            }
    }
}

/* Takes each block of thread group number `group` through the calls of one part of a batched stage. */
static void run_blocks(Step *step, const Stage *stage, const Context *parts, int part, int group, Team team) {
    const Plan *plan = step->plan;
    const int groups = part == REMAINDER ? plan->remainder_thread_groups : plan->thread_groups;
    const Call *end = stage->calls + stage->count, *middle = end - stage->remainder_count;
    Context copies[PARTS], *context = copies + part;
    *context = parts[part];
    context->thread_group = group;
    const int64_t blocks = ceil_div(context->samples, context->lanes), rounds = ceil_div(blocks - group, groups);
    for (;; context->round++) {
        context->slot = stage->reverses ? rounds - 1 - context->round : context->round;
        context->block = group + context->slot * groups;
        if (plan->work_stealing && context->round) context->block = groups + atomic_fetch_add(&step->blocks_taken, 1);
        if (context->block < 0 || context->block >= blocks) return;
        if (context->round) pool_barrier(team, context->thread); /* the next block reuses this one's memory */
        context->sample = parts[part].sample + context->block * context->lanes;
        context->row = step->row + context->sample;
        context->valid_lanes = (int)min_i64(context->lanes, context->samples - context->block * context->lanes);
        run_calls(step, part == REMAINDER ? middle : stage->calls, part == REMAINDER ? end : middle, copies, team);
    }
}

/* Runs one thread's part of a stage. A thread that runs the step alone takes each thread group's blocks in turn. */
static void run_stage(Step *step, const Stage *stage, Context *parts, int thread) {
    const Plan *plan = step->plan;
    const Team single = {0, thread, 1};
    if (!stage->batched) {
        run_calls(step, stage->calls, stage->calls + stage->count, parts, all_threads(step));
    } else if (step->threads == 1) {
        for (int group = 0; group < plan->thread_groups; group++)
            run_blocks(step, stage, parts, WHOLE_BLOCKS, group, single);
        for (int group = 0; group < plan->remainder_thread_groups; group++)
            run_blocks(step, stage, parts, REMAINDER, group, single);
    } else {
        const int group = thread / plan->group_size, from_last = step->threads - 1 - thread;
        run_blocks(step, stage, parts, WHOLE_BLOCKS, group, (Team){group, group * plan->group_size, plan->group_size});
        if (from_last < plan->remainder_thread_groups) run_blocks(step, stage, parts, REMAINDER, from_last, single);
    }
}

/* A thread's context for the `samples` of a step from number `first` on, which `groups` take in blocks of `lanes`. */
static Context part_context(Step *step, int thread, int64_t first, int64_t samples, int lanes, int groups) {
    Context context = {.bases = step->bases, .order = step->order, .failed = &step->failed};
    context.thread = thread, context.scratch = thread_scratch();
    context.step = step->number, context.batch = step->samples;
    context.sample = first, context.samples = samples, context.lanes = lanes;
    context.busy_thread_groups = (int)min_i64(groups, ceil_div(samples, lanes));
    return context;
}

static void run_stages(Step *step, int thread) {
    const Plan *plan = step->plan;
    const int64_t start = plan->remainder_thread_groups ? min_i64(plan->remainder_start, step->samples) : step->samples;
    Context parts[PARTS] = {
        [WHOLE_BLOCKS] = part_context(step, thread, 0, start, plan->lanes, plan->thread_groups),
        [REMAINDER] = part_context(step, thread, start, step->samples - start, 1, plan->remainder_thread_groups)};
    const Stage *end = plan->stages + plan->stage_count;
    for (const Stage *stage = plan->stages + (step->setup ? 0 : plan->setup_count); stage != end; stage++) {
        run_stage(step, stage, parts, thread);
        if (stage + 1 == end && !stage->has_spare_shards) return; /* pool_run waits too, but does not steal */
        pool_barrier(all_threads(step), thread);
        if (stage->stops_on_failure && atomic_load(&step->failed) != RUN_OK) return;
    }
}

static void run_thread(void *step, int thread) {
    const uint64_t mode = float_mode(); /* arithmetic on denormals is about a hundred times slower */
    set_float_mode(mode | FLUSH_DENORMALS);
    run_stages(step, thread);
    set_float_mode(mode);
}

int64_t tn_run(const Plan *plan, Pace *pace, void *const *bases, const int64_t *order, int64_t first, int64_t last,
               int64_t batch, int setup) {
    const int threads = plan->sharing == SHARING_NEVER ? 1 : plan->thread_groups * plan->group_size;
    for (int64_t row = first; row < last; row += batch, setup = false) {
        Step step = {plan, bases, order, row / batch, row, min_i64(batch, last - row), setup, threads, RUN_OK, 0};
        const bool is_paced = threads > 1 && plan->sharing == SHARING_IF_FASTER;
        if (is_paced && pace_runs_alone(pace, batch)) step.threads = 1;
        const int64_t began = is_paced ? now_ns() : 0;
        if (!pool_run(step.threads, run_thread, &step)) return RUN_NO_THREADS;
        if (step.failed != RUN_OK) return step.failed;
        if (is_paced && step.samples == batch) pace_record(pace, (float)(now_ns() - began));
    }
    return RUN_OK;
}

int tn_rows_in_range(const int64_t *rows, int64_t count, int64_t limit) {
    while (count && rows[count - 1] >= 0 && rows[count - 1] < limit) count--;
    return !count;
}

typedef struct {
    const Isa *isa;
    int64_t iterations;
    double operations[MAX_THREADS];
} FmaLoop;

static void fma_loop_thread(void *argument, int thread) {
    FmaLoop *fma_loop = argument;
    fma_loop->operations[thread] = fma_loop->isa->fma_loop(fma_loop->iterations);
}

double tn_fma_loop(int isa, int threads, int64_t iterations) {
    FmaLoop fma_loop = {ISAS[isa], iterations, {0}};
    return pool_run(threads, fma_loop_thread, &fma_loop) ? threads * fma_loop.operations[0] : 0;
}
