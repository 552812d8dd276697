/* What Python hands to the kernels. cffi reads this file too, so it holds plain declarations only.
 *
 * A batch is cut into blocks of `lanes` samples, each stored as [channel][row][column][lane]; `lanes` is 1 or a whole
 * number of vectors. Threads form teams: a team takes whole blocks, and its members split each call into parts.
 * Sizes, strides and offsets count 32-bit words unless they say otherwise. */

enum {
    MAX_DIMS = 8,
    MAX_OPERANDS = 16,
    MAX_REGISTERS = 128,
    MAX_TEMPORARIES = 32,
    MAX_INPUTS = 12,
    MAX_TILE = 8,
    MAP_SPACE = 2048
};

/* The address bases[base] + offset + the strides below, all in bytes. Base 0 is null and base 1 the workspace. */
typedef struct {
    int64_t offset, round, team, part, step;
    int base;
} Ref;

/* Nested loops, outermost first. */
typedef struct {
    int rank;
    int64_t size[MAX_DIMS];
} Nest;

/* A row or column of a job: offsets into its operand, the result and the bias. */
typedef struct {
    int32_t from, to, bias;
} Line;

typedef struct {
    int32_t a, b;
} Term;

typedef enum { START_ZERO, START_ROW_BIAS, START_COLUMN_BIAS, START_RESULT, START_RESULT_AFTER_FIRST_BLOCK } Start;

/* c[row.to + column.to] = start + the sum over terms of a[row.from + term.a] * b[column.from + term.b].
 * Rows and columns fill whole tiles; the last of each may repeat to that end. */
typedef struct {
    int64_t rows, columns, terms; /* positions in the call's index */
    int row_tiles, column_tiles, tile_rows, tile_columns;
    int term_count; /* for each unit of the call's depth */
    float band[2];  /* where the job lies in a whole from 0 to 1, of which each part takes an equal stretch */
    Start start;
} GemmTask;

typedef enum {
    FORM_SCALED,   /* a is one number; b and c are vectors */
    FORM_DOT,      /* a and b are vectors; c is one number, summed over their lanes */
    FORM_LANEWISE, /* all three are vectors; tiles have one column */
    FORM_PAIRS,    /* like FORM_SCALED, on words of two int16; the int32 sums are then scaled and biased as floats */
    FORM_QUADS,    /* the same on words of four int8; b holds the inputs */
    FORM_QUADS_TURNED, /* a holds the inputs */
    FORM_MAX,          /* from here on, the window ops: b and c are vectors, and a's offset is the tap's number */
    FORM_ARGMAX,
    FORM_PICK, /* a holds taps, laid out like c */
    FORM_PLACE /* a holds taps, laid out like b */
} Form;

/* Parts that share out terms need a result each. */
typedef enum { SPLIT_GROUPS, SPLIT_ROWS, SPLIT_COLUMNS, SPLIT_TERMS } Split;

typedef struct {
    Ref a, b, c, bias, scale; /* scales lie as biases do */
    int64_t a_group, b_group, c_group, bias_group;
    const int32_t *index;
    const GemmTask *jobs;
    /* The sums run over `depth` input channels in passes of `pass_depth`, whose values stay in cache. Jobs list the
     * terms of the first pass. A depth of 0 stands for the number of blocks in the step. */
    int64_t a_pass, b_pass;
    int depth, pass_depth;
    int groups, job_count, clamps;
    float low, high;
    int packs;     /* 2 or 4 to quantize so many rows into each word of c; `low` and `high` are then in steps */
    float inverse; /* of the step */
    Form form;
    Split split;
} Product;

typedef enum { ROLE_LOAD, ROLE_STORE, ROLE_SUM, ROLE_MAX } Role;

typedef struct {
    Ref ref;
    int64_t stride[MAX_DIMS]; /* the last is 0 or 1 */
    int64_t extent;           /* of a reduction's result, which the kernel clears */
    int source, factor;       /* registers that a reduction reads; a sum multiplies them unless factor is -1 */
    Role role;
} Operand;

/* Registers are numbered: operands, then constants, then temporaries. */
typedef struct {
    uint8_t code, to, from[MAX_INPUTS];
} Instruction;

typedef struct {
    Nest nest; /* of rank 2 or more */
    const Operand *operands;
    const float *constants;
    const Instruction *code;
    int operand_count, constant_count, temporary_count, length;
    /* A tile is `tile_rows` whole runs of the innermost loop or, if that is 0, up to `tile_vectors` of one run. There
     * must be MAP_SPACE for a tile and two vectors for each operand and temporary, and one more; but a part of one run
     * needs none unless there are temporaries or reductions. */
    int tile_rows, tile_vectors;
    int by_region;   /* parts share out the innermost loop, not the outermost */
    int batched;     /* lanes past the block's last sample are stored as zero and left out of sums */
    int over_blocks; /* sums go on from the team's previous block */
} Map;

typedef struct {
    Ref from, to;
    Nest nest; /* of rank 2 or more */
    int64_t from_stride[MAX_DIMS], to_stride[MAX_DIMS];
    int by_region; /* parts share out the last loop but one, not the outermost */
} Copy;

typedef struct {
    Ref to;
    int64_t count;
    int first_block_only;
} Clear;

/* Cell q of phase r is cell q * stride + r - offset of an axis of `size`. */
typedef struct {
    int64_t size, stride, offset, phases, count;
} PolyphaseAxis;

/* Between planes and [channel][row phase][column phase][row][column], with `fill` where the planes have no cell. */
typedef struct {
    Ref planes, phased;
    int64_t channels, plane_stride, channel_stride, phase_stride;
    PolyphaseAxis rows, columns;
    float fill;
    int back, by_region; /* parts share out rows, not channels */
} Phases;

/* Between a block and its samples' rows in an array of the caller's. */
typedef struct {
    Ref block;
    int64_t channels, cells, channel_stride;
    int array, check;
} Transfer;

/* Adds to the first copy of a sum those of the other teams (and parts) that had a block. */
typedef struct {
    Ref sum;
    int64_t count, stride;
    int copies_per_team, check;
} Combine;

typedef struct {
    Ref stream, step, to;
    int64_t channels, cells, channel_stride;
    uint32_t salt;
    int batched;
} Random;

/* Each channel's mean and variance. Teams gather theirs block by block; KERNEL_MERGE then writes the two vectors. */
typedef struct {
    Ref from, gathered, mean, variance;
    int64_t channels, count, from_stride;
    int64_t copy_stride; /* in doubles, of which a channel has MOMENT_DOUBLES */
    int regions;         /* parts that share out each plane and have a copy each; if 1, they share out channels */
} Moments;

enum { MOMENT_DOUBLES = 3 };

/* From floats to words of `packs` channels. */
typedef struct {
    Ref from, to;
    int64_t channels, count, from_stride, to_stride;
    int packs;
    float inverse;
} Quantize;

typedef enum {
    KERNEL_PRODUCT,
    KERNEL_MAP,
    KERNEL_COPY,
    KERNEL_CLEAR,
    KERNEL_PHASES,
    KERNEL_FEED,
    KERNEL_EMIT,
    KERNEL_COMBINE,
    KERNEL_RANDOM,
    KERNEL_QUANTIZE,
    KERNEL_MOMENTS,
    KERNEL_MERGE,
    KERNEL_COUNT, /* takes a Ref, and writes the number of samples there */
    KERNELS
} Kernel;

typedef struct {
    const void *arguments;
    Kernel kernel;
    int threads, parts; /* the same, or else one part, which each thread does for itself */
    int barrier;        /* wait for the earlier calls first */
} Call;

/* A batched stage runs all its calls on one block before the next. All threads meet after each stage. */
typedef struct {
    const Call *calls;
    int count, batched;
    int gate; /* stop here if a check has failed */
} Stage;

typedef struct {
    const Stage *stages;
    int stage_count;
    int setup_count; /* the first stages, which only run when asked */
    int isa, lanes, teams, members;
    int races; /* blocks are independent and teams are single threads, so each may take whichever block is next */
} Plan;

/* For which inputs FORM_QUADS exists. QUADS_SLOW takes none that are negative either, and beats pairs only on full
 * words. */
typedef enum { QUADS_NEVER, QUADS_SLOW, QUADS_NOT_NEGATIVE, QUADS_ALWAYS } Quads;

typedef struct {
    const char *name;
    int lanes;
    Quads quads;
    int widest[2][MAX_TILE];  /* for floats and for integers, the most columns in a tile of 1, 2, ... rows */
    const char *instructions; /* the names of the map's codes in order, between spaces */
} IsaInfo;

/* The instruction sets of this build, best first: null past the last. */
const IsaInfo *tn_isa(int isa);
int tn_isa_supported(int isa);

/* Whether the processor is AMD's, whose third-level cache is quick even in servers. */
int tn_is_amd(void);

enum { RUN_OK = -1, RUN_NO_THREADS = -2 };

/* Runs the samples first..last of `order` (or of the arrays, if it is null), `batch` to a step.
 * Returns RUN_OK, RUN_NO_THREADS, or the step whose check failed, counted from sample 0. */
int64_t tn_run(const Plan *plan, void *const *bases, const int64_t *order, int64_t first, int64_t last, int64_t batch,
               int setup);

/* Whether every row is from 0 to limit - 1. */
int tn_within(const int64_t *rows, int64_t count, int64_t limit);

/* Does nothing but multiply-adds on so many threads, and returns how many operations that was. */
double tn_burn(int isa, int threads, int64_t rounds);
