/* The runner: it detects the instruction sets, and walks a plan's steps, stages, blocks and calls on the thread pool.
 */
#include "kernels/instructions.h"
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

#define HAS_BFLOAT16(isa) (ISAS[isa] == &tn_avx512vnni && __builtin_cpu_supports("avx512bf16"))
#define IS_AMD __builtin_cpu_is("amd")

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

/* The arguments of one tn_run, and the state that its threads share. */
typedef struct {
    const Plan *plan;
    void *const *bases;
    const int64_t *order;
    int64_t first, last, batch;
    bool setup;
    _Atomic int64_t failed, blocks_taken;
} Run;

/* Aligned here, because not every loader honours the alignment of thread-local storage. */
static void *thread_scratch(void) {
    static _Thread_local char bytes[SCRATCH_BYTES + SCRATCH_ALIGNMENT];
    return bytes + -(uintptr_t)bytes % SCRATCH_ALIGNMENT;
}

static Team all_threads(const Plan *plan) { return (Team){MAX_THREADS, 0, plan->thread_groups * plan->group_size}; }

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

static void run_call(const Plan *plan, const Call *call, Context *context) {
    const Isa *isa = ISAS[plan->isa];
    context->shards = call->shards;
    if (call->shards <= call->threads && !call->chained) {
        context->shard = call->shards > 1 ? context->owner : 0;
        isa->kernels[call->kernel](call->arguments, context);
        return;
    }
    const Range shards = shard_range(call->shards, context->owner, call->threads);
    const OwnedShards owned = {isa, call, context};
    context->shard = (int)shards.start;
    if (all_threads(plan).count > 1)
        pool_share(context->thread, (int)(shards.stop - shards.start), run_owned_shard, &owned);
    else
        for (int item = 0; item < call->shards; item++) run_owned_shard(&owned, item, 0);
}

/* Runs one thread's shards of each call of a stage, together with the rest of its team. */
static void run_calls(const Plan *plan, const Stage *stage, Context *context, Team team) {
    context->owner = context->thread - team.first;
    for (const Call *first = stage->calls, *end; first != stage->calls + stage->count; first = end) {
        end = first + max_i64(first->loop_calls, 1 + first->chained);
        for (context->iteration = 0; context->iteration < max_i64(first->iterations, 1); context->iteration++)
            for (const Call *call = first; call != end; call += 1 + call->chained) {
                if (call->barrier) pool_barrier(team, context->thread);
                if (context->owner < call->threads) run_call(plan, call, context);
            }
    }
}

static void run_stage(Run *run, const Stage *stage, Context context) {
    const Plan *plan = run->plan;
    if (!stage->batched) {
        run_calls(plan, stage, &context, all_threads(plan));
        return;
    }
    const int64_t first_row = context.row;
    context.block = context.thread_group = context.thread / plan->group_size;
    const Team group = {context.thread_group, context.thread_group * plan->group_size, plan->group_size};
    for (; context.block * context.lanes < context.samples; context.round++) {
        if (context.round) pool_barrier(group, context.thread); /* the next block reuses this one's memory */
        context.row = first_row + context.block * context.lanes;
        context.valid_lanes = (int)min_i64(context.lanes, context.samples - context.block * context.lanes);
        run_calls(plan, stage, &context, group);
        if (plan->work_stealing)
            context.block = plan->thread_groups + atomic_fetch_add(&run->blocks_taken, 1);
        else
            context.block += plan->thread_groups;
    }
}

static void run_steps(Run *run, int thread) {
    const Plan *plan = run->plan;
    Context context = {.bases = run->bases, .order = run->order, .failed = &run->failed, .lanes = plan->lanes};
    context.thread = thread, context.scratch = thread_scratch();
    const Stage *stage = plan->stages + (run->setup ? 0 : plan->setup_count), *end = plan->stages + plan->stage_count;
    for (context.row = run->first; context.row < run->last;
         context.row += run->batch, stage = plan->stages + plan->setup_count) {
        context.step = context.row / run->batch;
        context.samples = min_i64(run->batch, run->last - context.row);
        context.busy_thread_groups = (int)min_i64(plan->thread_groups, ceil_div(context.samples, plan->lanes));
        for (; stage != end; stage++) {
            run_stage(run, stage, context);
            if (stage + 1 == end && context.row + run->batch >= run->last) return; /* pool_run is the last barrier */
            pool_barrier(all_threads(plan), thread);
            if (stage->stops_on_failure && atomic_load(&run->failed) == context.step) return;
        }
    }
}

static void run_thread(void *run, int thread) {
    const uint64_t mode = float_mode(); /* arithmetic on denormals is about a hundred times slower */
    set_float_mode(mode | FLUSH_DENORMALS);
    run_steps(run, thread);
    set_float_mode(mode);
}

int64_t tn_run(const Plan *plan, void *const *bases, const int64_t *order, int64_t first, int64_t last, int64_t batch,
               int setup) {
    Run run = {plan, bases, order, first, last, batch, setup, RUN_OK, 0};
    return pool_run(all_threads(plan).count, run_thread, &run) ? atomic_load(&run.failed) : RUN_NO_THREADS;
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
