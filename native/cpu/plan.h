/* The plan: everything that Python hands to the kernels. cffi parses this file too, so it holds plain declarations.
 *
 * Data layout. A batch is cut into blocks of `lanes` samples. A block of a tensor is stored as
 * [channel][row][column][lane] (CHWN); `lanes` is 1 or a whole number of SIMD vectors. Sizes, strides and offsets count
 * 32-bit words unless they say otherwise.
 *
 * Threads. The threads form thread groups. A group processes whole blocks, one in each round, and its threads divide
 * each call into shards. A long call has several for each thread, which a waiting thread of any group may steal.
 *
 * Remainder. The samples that would leave a last block mostly empty may instead be blocks of one sample, with calls and
 * thread groups of their own. Their sums over the batch are then added to those of the other blocks.
 *
 * Kernels check nothing: the planner guarantees that every address in a plan is valid. */

enum {
    MAX_DIMS = 8,          /* of a loop nest */
    MAX_OPERANDS = 16,     /* of an elementwise call */
    MAX_REGISTERS = 128,   /* of the elementwise interpreter: operands, constants and temporaries */
    MAX_TEMPORARIES = 32,  /* among those registers */
    MAX_INPUTS = 12,       /* the source registers of one instruction */
    MAX_TILE = 8,          /* the largest MR and the largest NR of a register tile */
    MAX_EMULATED_TILE = 2, /* the same for UKERNEL_BFLOAT16X2_EMULATED */
    MAX_SPLIT_TILE = 4,    /* the elements of the largest tile that keeps several sums of each */
    ELEMENTWISE_SCRATCH_VECTORS = 2048
};

/* An address in bytes: bases[base] + offset, plus each stride times the counter that it is named for.
 * Base 0 is null, so that `offset` is absolute. Base 1 is the workspace, and the caller's arrays follow. */
typedef struct {
    int64_t offset, per_slot, per_thread_group, per_shard, per_step, per_iteration;
    int64_t per_owner;  /* by the index in its group of the thread that the shard belongs to */
    int64_t per_thread; /* by the index in the plan of the thread that runs the shard */
    int base;
} Ref;

/* The trip counts of nested loops, outermost first. */
typedef struct {
    int rank;
    int64_t size[MAX_DIMS];
} LoopNest;

/* The indirection entry of one M or N index: its offsets into its operand (A for M, B for N), into C, and into the bias
 * and scale vectors. */
typedef struct {
    int32_t operand, result, bias;
} MnOffsets;

/* The indirection entry of one K index: its offsets into A and B. */
typedef struct {
    int32_t a, b;
} KOffsets;

/* What a tile's accumulators start from. */
typedef enum {
    INIT_ZERO,
    INIT_M_BIAS,                  /* one bias for each M index, broadcast */
    INIT_N_BIAS,                  /* a vector of biases for each N index */
    INIT_RESULT,                  /* the present value of C */
    INIT_RESULT_AFTER_FIRST_BLOCK /* zero in the thread group's first round, and C in later ones */
} AccumulatorInit;

/* One indirect GEMM. For every entry m of the M table and n of the N table:
 *
 *     C[m.result + n.result] = init + the sum over the K table of A[m.operand + k.a] * B[n.operand + k.b]
 *
 * The M and N tables are padded to whole tiles by repeating their last entries, so there are no edge tiles. */
typedef struct {
    int64_t m_table, n_table, k_table; /* where each starts in the call's `indirection` */
    int m_tiles, n_tiles, mr, nr;      /* how many register tiles there are, and their shape */
    int k_count;                       /* entries of the K table for each unit of the call's depth */
    /* The task's interval in the call's work, which runs from 0 to 1. Shard s of S takes the part of the task that
     * falls between s / S and (s + 1) / S, so that a thread keeps to the same image rows in every task. */
    float interval[2];
    AccumulatorInit init;
} GemmTask;

/* The micro-kernels. The order matters: float GEMMs, then integer GEMMs, then pooling. */
typedef enum {
    UKERNEL_BROADCAST,  /* an element of A is a scalar, and elements of B and C are vectors */
    UKERNEL_DOT,        /* A and B hold vectors; C holds scalars, which also sum over the lanes */
    UKERNEL_LANEWISE,   /* A, B and C all hold vectors */
    UKERNEL_BFLOAT16X2, /* as UKERNEL_BROADCAST on words of two bfloat16, with float sums; see tn_has_bfloat16 */
    UKERNEL_BFLOAT16X2_EMULATED, /* the same on any processor, slowly, in tiles up to MAX_EMULATED_TILE */
    UKERNEL_INT16X2,             /* as UKERNEL_BROADCAST on words of two int16; the int32 sums are rescaled to floats */
    UKERNEL_INT8X4,              /* the same on words of four int8, with the activations in B */
    UKERNEL_INT8X4_SWAPPED,      /* the same with the activations in A */
    /* Pooling walks the same tables. B and C hold vectors, and m.operand + k.a is the number of the window's tap. */
    UKERNEL_POOL_MAX,    /* C = the largest B of the window */
    UKERNEL_POOL_ARGMAX, /* C = the number of its tap */
    UKERNEL_POOL_PICK,   /* C = the B at the tap that A names; A is laid out like C */
    UKERNEL_POOL_PLACE   /* C = the sum of each B whose tap in A leads here; A is laid out like B */
} MicroKernel;

/* The dimension that shards divide. With SPLIT_K, each shard needs its own copy of C. */
typedef enum { SPLIT_GROUPS, SPLIT_M, SPLIT_N, SPLIT_K } Split;

/* Before a tile, the words of A that lie `distance` beyond those of its every `m_step`-th M entry and every
 * `k_step`-th K entry are requested from memory. A distance of 0 turns that off. */
typedef struct {
    int64_t distance;
    int m_step, k_step;
} PrefetchPattern;

/* What happens to complete sums, after their scale and their bias. */
typedef struct {
    float low, high; /* the bounds of a clamp; if the result is quantized, they bound the integers */
    /* If 2 or 4, so many consecutive channels are quantized into each word of the result. If 0, it holds floats. */
    int channels_per_word;
    float inverse_scale; /* the reciprocal of the quantization step */
    int zero;            /* is added to the integers, to make them unsigned */
} Epilogue;

/* Depths that are known only at run time: the blocks in the step, and the samples in the block. */
enum { DEPTH_OF_STEP = 0, DEPTH_OF_BLOCK = -1 };

/* KERNEL_IGEMM runs every task, in order, for each convolution group. */
typedef struct {
    Ref a, b, c, bias;
    /* These are laid out like the biases. Integer sums start from `initial_sums` unless that is null, and are
     * multiplied by `scale`. On floats, `scale` is null or has the slopes of a leaky ReLU, which comes before the
     * clamp. */
    Ref scale, initial_sums;
    int64_t a_group, b_group, c_group, bias_group; /* strides between convolution groups */
    const int32_t *indirection;                    /* the M, N and K tables of all tasks */
    const GemmTask *tasks;
    /* K is blocked for the L1 cache: `depth` input channels are taken in passes of `pass_depth`. The K tables describe
     * the first pass, and each later pass moves A and B on by `a_pass` and `b_pass`. */
    int64_t a_pass, b_pass;
    int depth, pass_depth;
    /* N is blocked for the L2 cache: so many N entries, or all if it is 0, go through all passes together. */
    int n_block;
    PrefetchPattern prefetch;
    int groups, task_count;
    int clamps;         /* whether the last pass clamps floats */
    int adjacent_cells; /* C is quantized in NCHWc layout, and runs of M entries are cells that fill vectors */
    Epilogue epilogue;
    MicroKernel ukernel;
    Split split;
} IgemmArgs;

/* Output cell i reads the input cells from i * stride - offset on, of which those outside the axis count as zero. */
typedef struct {
    int64_t input_size, output_size, kernel, stride, offset;
} WindowAxis;

/* KERNEL_SLIDING_WINDOW writes one sample in NCHWc layout. Weights are [channel block][input channel][tap][lane].
 * - With UKERNEL_LANEWISE or UKERNEL_POOL_MAX, each channel reads its own channel of an input in NCHWc layout.
 * - With UKERNEL_INT16X2 or UKERNEL_INT8X4_SWAPPED, that input holds integers, and KERNEL_WINDOW_FILTERS makes weights.
 * - With UKERNEL_BROADCAST, it reads all `input_channels` of a plain input, which are `input_stride` apart. */
typedef struct {
    Ref input, output, weights, bias, scale; /* the last three are null if there are none */
    int64_t channel_blocks, input_channels, input_stride, output_stride, weight_stride;
    WindowAxis rows, columns;
    Epilogue epilogue;
    MicroKernel ukernel;
    int split_rows;
} SlidingWindowArgs;

enum { WINDOW_TILE = 8, WINDOW_MAX_WIDTH = 7 };

/* KERNEL_WINDOW_FILTERS reads integer filters as [channel block][row][column][lane], in words of n channels of which
 * only the lane's own counts. For each row it writes columns + n - 1 vectors, whose words hold n adjacent taps. */
typedef struct {
    Ref from, to;
    int64_t channel_blocks, from_stride, to_stride, rows, columns;
    MicroKernel ukernel;
} WindowFiltersArgs;

/* KERNEL_COLUMN_PAIRS is max pooling or a depthwise convolution on one plain sample, with a kernel and a stride of two
 * columns. The bias may be null. */
typedef struct {
    Ref input, output, weights, bias;
    int64_t channels, input_stride, output_stride;
    WindowAxis rows, columns;
    float low, high; /* the bounds to which the output is clamped */
    int pools, split_rows;
} ColumnPairsArgs;

/* A tensor whose channels may be padded apart. */
typedef struct {
    Ref ref;
    int64_t stride; /* from one channel to the next */
} ChannelsRef;

/* A batch norm, (value - mean) * scale + shift. Each vector has an entry for each channel, or all are null. */
typedef struct {
    Ref mean, scale, shift;
} NormRefs;

/* A batch norm, if there is one, and then a clamp. */
typedef struct {
    NormRefs norm;
    float low, high;
} ActivationRefs;

/* The gradient of a ReLU, fused into the call that computes the gradient of the ReLU's output. `x` is null if there is
 * none, and otherwise is laid out like the call's results. The call stores zeros where `activation` clamps `x`, and in
 * lanes without a sample. It adds what it stores to each channel's `sums`, and the products with x - mean to its
 * `centred_sums`. Either may be null, and each shard needs its own. */
typedef struct {
    ChannelsRef x;
    ActivationRefs activation;
    Ref sums, centred_sums;
} ClampGradientRefs;

typedef enum { PANELS_PLAIN, PANELS_FLOAT, PANELS_INT16 } PanelType;

/* How a GEMM multiplies its packed operands: as plain floats, or as the balanced panels of kernels/panels.h. Only those
 * allow the fast inner product. */
typedef struct {
    PanelType panels;
    int fast_inner_product;
} Arithmetic;

enum { PANEL_HEADER_VECTORS = 2, MAX_PANEL_DEPTH = 512 };

/* Winograd's F(m x m, r x r), which computes a tile of m x m outputs of a filter with r x r taps. (m, r) is (4, 3),
 * (2, 3), (4, 2) or (2, 5). If `flat`, it is F(1 x m, 1 x r), and (m, r) is (4, 2), (4, 3) or (4, 5). */
typedef struct {
    int m, r, flat;
} WinogradForm;

/* Cell i of a Winograd call is cell start + i * step of an axis of `size` cells. */
typedef struct {
    int64_t size, start, step;
} WinogradAxis;

/* The part of an image that a Winograd call uses. Cells outside the image are read as zero, and are not written. */
typedef struct {
    Ref ref;
    int64_t channels, channel_stride;
    WinogradAxis rows, columns;
    ActivationRefs activation; /* if it has a batch norm, tiles of samples go through it as they are read */
} WinogradImage;

/* The filters of a Winograd call, which may read `taps` consecutive taps of each. Tap (i, j) of the call is the
 * filter's tap first_tap + i * row_step + j * column_step if i < rows and j < columns, and otherwise zero. */
typedef struct {
    Ref ref;
    int64_t input_stride, output_stride;
    int taps, rows, columns, first_tap, row_step, column_step;
    int packed; /* each tap is a vector of input channels, and the next channel block is LANES * input_stride on */
} WinogradFilters;

/* A convolution of stride 1: output(i, j) = the sum over input channels and taps of input(i + s, j + t) * filter(s, t).
 * KERNEL_WINOGRAD_FILTERS fills `transformed` from `filters`, and KERNEL_WINOGRAD then computes the output.
 * KERNEL_WINOGRAD_GRADIENT reads both images, of which the output holds gradients, and adds to `filters`.
 *
 * The work is counted in tile vectors. One holds the same tile of LANES samples or, in blocks of one sample, LANES
 * tiles of the image. In the latter case all steps must be 1. For the two NCHWC kernels, it is one tile. */
typedef struct {
    WinogradImage input, output;
    WinogradFilters filters;
    Ref transformed, bias;
    Ref slopes;              /* multiply the negative outputs of each channel before the clamp, unless this is null */
    ClampGradientRefs clamp; /* only for tiles of samples, and with no bias, slopes or bounds */
    Ref scratch;             /* each thread's own; the kernels say how large it must be */
    int64_t tile_vectors;    /* in a block */
    int64_t per_row;   /* the tiles in a row of tiles or, in blocks of one sample, the strips of LANES columns in it */
    int mr, nr;        /* the register tile, of which MR is even */
    int group;         /* so many tile vectors are transformed together */
    int split_tiles;   /* shards take runs of so many tile vectors or, if 0, divide the channels that MR counts */
    int fuses_filters; /* KERNEL_WINOGRAD itself transforms a panel of filters each time that it needs one */
    float low, high;   /* the bounds to which the output is clamped */
    WinogradForm form;
    Arithmetic arithmetic; /* with balanced panels, MR is theirs, and NR may span several register tiles */
    AccumulatorInit init;  /* INIT_ZERO, INIT_M_BIAS or INIT_RESULT */
} WinogradArgs;

enum { WINOGRAD_MAX_FILTER_TAPS = 48, WINOGRAD_MAX_MR = 12, WINOGRAD_MAX_NR = 4, WINOGRAD_MAX_GROUP = 16 };

/* One M index of a one-dimensional Winograd call: an output channel, in one stride phase of a deconvolution. */
typedef struct {
    int32_t channel, row, column; /* its first output's cell, which may lie outside the image */
    int32_t weight;               /* the offset of its filters */
} PhaseChannel;

/* A convolution by Winograd's F(m, r) along the rows and directly along the columns.
 * Position (i, j) reads `rows.kernel` rows from row i * rows.stride - rows.offset on. In each of them, and for each
 * term, it reads r cells that are `columns.stride` apart, from column j * columns.stride + term_starts[term] on. For
 * each M index, it writes the cell that lies i * row_step and j * column_step beyond the first.
 *
 * K is [row tap][input channel][term]. KERNEL_WINOGRAD_1D_FILTERS fills `transformed`, as [M / MR][point][K][MR]. */
typedef struct {
    Ref input, output, weights, transformed, bias, slopes; /* the last two may be null */
    Ref scratch;                                           /* [point][tile vector][input row][channel][term] */
    const int32_t *channels; /* a PhaseChannel for each M index, in the order of their rows */
    const int32_t *term_starts;
    const int32_t *taps;      /* [K][r]: the offset of each weight from the M index's filters, or -1 for a zero */
    WindowAxis rows, columns; /* their `output_size` counts positions */
    int64_t input_channels, terms, m_count, input_stride, output_stride;
    int64_t output_rows, output_columns, row_step, column_step;
    int64_t strip;        /* so many tile vectors of each row are transformed together */
    int64_t point_stride; /* in the scratch space */
    int m, r, mr, nr, split_rows;
    /* The images are one sample in NCHWc layout, and K is [row tap][channel block][term][lane]. An M index is then a
     * channel block, except to KERNEL_WINOGRAD_1D_FILTERS, which counts its lanes singly. */
    int nchwc;
    float low, high; /* the bounds to which the output is clamped */
} Winograd1dArgs;

enum { WINOGRAD_1D_MAX_POINTS = 8, WINOGRAD_1D_MAX_MR = 8, WINOGRAD_1D_MAX_NR = 8, WINOGRAD_1D_MAX_STRIP = 16 };

typedef enum { ROLE_LOAD, ROLE_STORE, ROLE_SUM, ROLE_MAX } Role;

/* A tensor that an elementwise call reads, writes or reduces into. */
typedef struct {
    Ref ref;
    int64_t stride[MAX_DIMS]; /* for each loop of the nest; the last is 0 or 1 */
    int64_t extent;           /* the words of a reduction's result, which the kernel initializes */
    int source, factor;       /* the registers that a reduction reads; a sum multiplies them unless `factor` is -1 */
    Role role;
} Operand;

/* Registers are numbered with the operands first, then the constants, then the temporaries. */
typedef struct {
    uint8_t opcode, to, from[MAX_INPUTS];
} Instruction;

/* KERNEL_ELEMENTWISE interprets `code` on each tile of a loop nest. */
typedef struct {
    LoopNest nest; /* of rank 2 or more; one trip through the innermost loop is called a run */
    const Operand *operands;
    const float *constants;
    const Instruction *code;
    int operand_count, constant_count, temporary_count, instruction_count;
    /* A tile is `tile_rows` whole runs or, if that is 0, up to `tile_vectors` vectors of one run. The scratch space
     * must hold tile_vectors + 2 vectors for each operand, each temporary and one spare register. A tile within one run
     * needs no scratch space unless there are temporaries or reductions. */
    int tile_rows, tile_vectors;
    int by_channels; /* shards divide the outermost loop, which no reduction sums over, and need no partial results */
    int row_ranges;  /* the innermost loop is cut into so many parts, and the shards of each divide its tiles */
    int batched;     /* lanes past the block's last sample are stored as zero and left out of sums */
    int over_blocks; /* reductions continue from the thread group's previous block */
} ElementwiseArgs;

/* KERNEL_PACK_PANELS packs the rows of A or the columns of B. Each has `depth` entries, at most MAX_PANEL_DEPTH. */
typedef struct {
    Ref from, to;
    int64_t lines, depth, line_stride, depth_stride, panel_words;
    Arithmetic arithmetic;
    int is_a;
} PackPanelsArgs;

/* A matrix as balanced panels, which follow each other. */
typedef struct {
    Ref ref;
    int64_t panel_words;
    int64_t block_words; /* in a product over the blocks of the step, from each one's panels to the next one's */
} PackedMatrix;

enum { ROWS_PACKED_IN_PASSING = 16 };

/* KERNEL_PACKED_GEMM computes C = init + A B, where C has `m` contiguous rows of `n` floats.
 * KERNEL_CHECK_PACKED_GEMM fails the step if that might not be finite. */
typedef struct {
    PackedMatrix a, b;
    Ref c, bias;
    int64_t m, n, depth;
    int64_t n_block; /* so many columns of B, in whole vectors, stay in L2 */
    int over_blocks; /* the product is summed over the blocks of the step, and has no epilogue */
    /* Unless this is null, the call packs A itself, ROWS_PACKED_IN_PASSING rows at a time. `a` is then scratch space of
     * the thread's own, which holds those rows. */
    const PackPanelsArgs *unpacked_a;
    /* Unless this is null, C is never stored whole: each strip of it goes through this elementwise code, which is the
     * optimizer's update. Its two loops go over the rows and the columns of the strip. It runs with the strip's offset
     * in C as its iteration, so `per_iteration` is one word for the operands that have the shape of C. */
    const ElementwiseArgs *update;
    ClampGradientRefs clamp; /* only of a plain ReLU, where the columns are a block's lanes */
    int has_weights;         /* A is a layer's weights, so the precision of int16 results is checked */
    int prefetches, clamps;
    Epilogue epilogue;
    Arithmetic arithmetic;
    AccumulatorInit init; /* any but INIT_N_BIAS */
} PackedGemmArgs;

/* KERNEL_COPY copies between two strided views. */
typedef struct {
    Ref from, to;
    LoopNest nest; /* of rank 2 or more */
    int64_t from_stride[MAX_DIMS], to_stride[MAX_DIMS];
    int split_rows; /* shards divide the last loop but one instead of the outermost */
    /* If not 0, each word that is written holds two bfloat16: the float at the source, in the low half, and the one
     * that is so many words after it. */
    int64_t pair_distance;
} CopyArgs;

/* KERNEL_CLEAR writes zeros. */
typedef struct {
    Ref to;
    int64_t count;
    int first_block_only; /* does nothing after the thread group's first round */
} ClearArgs;

/* The polyphase decomposition of an axis of `size` cells: cell q of phase r is cell q * stride + r - offset of the
 * axis, for r below `phases` and q below `length`. */
typedef struct {
    int64_t size, stride, offset, phases, length;
} PolyphaseAxis;

/* KERNEL_POLYPHASE copies an image to [channel][row phase][column phase][row][column], or back. */
typedef struct {
    Ref image, buffer;
    int64_t channels, image_channel_stride, buffer_channel_stride, phase_stride;
    PolyphaseAxis rows, columns;
    float fill;     /* for cells of the buffer that lie outside the image */
    int to_image;   /* copies from the buffer to the image */
    int split_rows; /* shards divide the rows instead of the channels */
} PolyphaseArgs;

/* KERNEL_PACK_INPUT fills a block from its samples' rows in an array of the caller's. KERNEL_UNPACK_OUTPUT is the
 * reverse. */
typedef struct {
    Ref block;
    int64_t channels, cells, channel_stride;
    int array;        /* its index in `bases` */
    int check_finite; /* fails the step if a value is NaN or infinite */
} TransferArgs;

/* KERNEL_REDUCE_PARTIALS adds to the first partial sum those of the other shards and thread groups that had a block. */
typedef struct {
    Ref sum;
    Ref remainder;         /* the remainder's sum or null; it is added too if the step has a remainder */
    int64_t count, stride; /* the words in one partial sum, and from one to the next */
    int partials_per_thread_group, check_finite;
} ReducePartialsArgs;

/* KERNEL_TAKE_ROWS copies the rows of `table` that `indices` name into `values`. KERNEL_ADD_ROWS is its adjoint. An
 * operand has 1 lane if it is not batched, and `values` has as many as the wider of the other two. */
typedef struct {
    Ref table, indices, values;
    int64_t rows, columns, count;       /* the table's shape, and the number of indices in a sample */
    int64_t table_stride, value_stride; /* from one row to the next */
    int table_lanes, index_lanes;
    int integer_indices;            /* the indices are int32, and not floats */
    int over_blocks, thread_groups; /* the call runs once and adds all blocks, which so many groups have made */
} RowsArgs;

/* KERNEL_WARP computes the op `warp` from images of `height` x `width` to images of `rows` x `columns`. */
typedef struct {
    Ref from, transform, to;
    Ref tables; /* scratch space */
    int array;  /* if not 0, the index in `bases` of the caller's array, which is read in place of `from` */
    int64_t channels, from_stride, to_stride;
    int64_t transform_stride; /* from one row of the matrix to the next */
    int height, width, rows, columns;
    /* The words in a row of a table, which are whole vectors and at least 2 * (width + 3), and in a whole table, which
     * has height + 2 rows and three spare vectors. */
    int table_row, table_words;
    float fill;
    int nearest;
} WarpArgs;

/* KERNEL_ROLL_LANES and then KERNEL_ROLL_EDGE write sample i + step of `from` as sample i of `to`. The step is 1 or -1,
 * and the batch wraps around. `edge` holds one sample for each block. */
typedef struct {
    Ref from, edge, to;
    int64_t channels, cells, from_stride, to_stride;
    int step, thread_groups;
} RollArgs;

/* A sequence with its channels across the lanes, stored as [shard][slot][sample][width], where shards divide the
 * samples that a block holds. Step t is in slot t % slots. No slots means that a call lacks the operand. */
typedef struct {
    Ref ref;
    int64_t slots, width;
} StepRows;

/* KERNEL_STEP_ROWS copies step t of a tensor to slot first_slot + t * slot_step of `rows`, or back. */
typedef struct {
    Ref tensor;
    StepRows rows;
    int64_t channels, channel_stride, steps, first_slot, slot_step;
    int to_rows;
} StepRowsArgs;

typedef enum { CELL_TANH, CELL_RELU, CELL_GRU, CELL_LSTM } Cell;

/* A matrix that is stored as [vector of columns][row][lane], and a bias that is padded to whole vectors. */
typedef struct {
    Ref weight, bias;
    int64_t vector_stride;
} Projection;

/* KERNEL_RECURRENCE takes a block through all steps of a recurrent layer, and KERNEL_RECURRENCE_GRADIENT back. */
typedef struct {
    /* Step t reads the states in slot t, and writes those in slot t + 1. A GRU keeps the recurrent part of its
     * candidate in `c`. `gates` holds all steps or one chunk, and the states all steps or one. */
    StepRows x, h, c, gates;
    StepRows dy, dx, dh, dc, d_gates; /* `d_gates` holds a chunk, and `dh` and `dc` one step */
    StepRows recurrent_gates;         /* a GRU's product with its state for one step, or its gradient for a chunk */
    /* The columns are the gates in the forward pass and in the weights' gradients, and the inputs in the backward pass.
     * Only a GRU has a recurrent bias. A gradient that is null is not computed. */
    Projection input, recurrent, d_input, d_recurrent;
    Ref mask;          /* the first step's cell in a tensor that is above zero at real steps */
    int64_t mask_step; /* to the next step's cell, or 0 without a mask */
    int64_t steps, chunk_steps, features, units;
    Cell cell;
} RecurrenceArgs;

typedef enum {
    ATTENTION_QUERY,
    ATTENTION_KEY,
    ATTENTION_VALUE,
    ATTENTION_RESULT,
    ATTENTION_D_QUERY,
    ATTENTION_D_KEY,
    ATTENTION_D_VALUE,
    ATTENTION_TENSORS
} AttentionTensor;

enum { ATTENTION_TILE_VECTORS = 2, ATTENTION_TILES = 3 };

/* KERNEL_ATTENTION computes the op `attention` on tensors of (heads * head_size, steps), and KERNEL_ATTENTION_GRADIENT
 * its gradients. The `scratch` space holds ATTENTION_TILES tiles of `stride` rows of ATTENTION_TILE_VECTORS vectors.
 * Then follows, for each sample in a vector, one head of each tensor that the call uses. */
typedef struct {
    Ref tensors[ATTENTION_TENSORS], mask, scratch; /* the mask may be null */
    int64_t channel_strides[ATTENTION_TENSORS];
    int64_t heads, head_size, queries, keys;
    int64_t stride;        /* of a row in the scratch space: whole vectors that hold all queries, or all keys */
    int64_t sample_stride; /* in the scratch space */
    float scale;           /* of the scores */
    int causal;
} AttentionArgs;

/* KERNEL_LAYER_NORM normalizes each cell of `x` over the channels. KERNEL_LAYER_NORM_GRADIENT writes the gradient of
 * `x` as its result. It needs no shift, but `scratch` space of two vectors for each channel. */
typedef struct {
    Ref x, scale, shift, result;
    Ref dy, d_scale, d_shift, scratch;
    int64_t channels, count; /* `count` is the words of one channel in a block */
    int64_t x_stride, result_stride, dy_stride;
    float epsilon;
} LayerNormArgs;

/* KERNEL_RANDOM writes uniform numbers. */
typedef struct {
    Ref stream, step, to;
    int64_t channels, cells, channel_stride;
    uint32_t salt;
    int batched;
} RandomArgs;

/* Each channel's mean and variance over the batch. KERNEL_MOMENTS adds a block to the thread group's `partials`, and
 * KERNEL_MERGE_MOMENTS then leaves their total in the first, and writes `mean` and `variance`. */
typedef struct {
    Ref from, partials, mean, variance;
    Ref earlier;                          /* for the remainder, the total of the other blocks; otherwise null */
    int64_t channels, count, from_stride; /* `count` is the words of one channel in a block */
    int64_t partial_stride;               /* in doubles, of which a channel has MOMENT_DOUBLES */
    int row_ranges; /* shards that divide the image and have a partial result each; if 1, shards divide the channels */
    int nchwc;      /* `from` has that layout, and `count` and `from_stride` are those of a channel block */
} MomentsArgs;

enum { MOMENT_DOUBLES = 3 };

enum { MAX_STENCIL_TAPS = 9, POINTWISE_INPUT_MULTIPLE = 4 };

/* One channel of an image with zeros around it, and one vector in each cell. `origin` is the image's first cell. */
typedef struct {
    int64_t rows, columns, origin, row_stride, words;
} PaddedPlane;

/* A grid of results of a depthwise op, and some of their taps: each tap's number in the filter, and where in the plane
 * it reads for the first result. The stencils of one grid follow each other, and each adds to the one before it. */
typedef struct {
    int64_t first_result, rows, columns;
    int64_t offsets[MAX_STENCIL_TAPS];
    int taps[MAX_STENCIL_TAPS], tap_count, is_first, is_last;
} Stencil;

/* From one result of a stencil to the next in its row and in its column, in the plane and in the result's channel. */
typedef struct {
    int64_t source, source_row, result, result_row;
} StencilSteps;

/* A layer y = weights * a + bias, whose input `a` is x after `x_norm`, clamped to `low` and `high`.
 * - The forward pass writes y, and adds it to `moments`, which are as the `partials` of MomentsArgs.
 * - The backward pass takes dy * gain + y after `y_norm` as the gradient of y, or just dy if `gain` is null. It adds to
 *   `d_weights` and `d_bias`, and writes the gradient of `a` to dx. With `dx_sums`, dx is instead zero where `a` was
 *   clamped, and it adds dx to each channel's `dx_sums`, and dx * (x - mean) to its `dx_products`.
 * The bias and all sums but `d_weights` may be null. Sums start afresh in the thread group's first round.
 * Channel c of dx may lie where channel c of dy does. */
typedef struct {
    ChannelsRef x, y, dx, dy;
    NormRefs x_norm, y_norm;
    Ref weights, bias, gain, moments, d_weights, d_bias, dx_sums, dx_products, scratch;
    int64_t inputs, outputs, x_cells, y_cells;
    float low, high;
    /* KERNEL_DEPTHWISE. The scratch space holds the plane. */
    const Stencil *stencils;
    int stencil_count, taps;
    PaddedPlane plane;
    StencilSteps steps;
    /* KERNEL_POINTWISE. The scratch space holds a band of each input, up to a POINTWISE_INPUT_MULTIPLE, and each
     * output. */
    int bands;
    int64_t band_stride;
} SeparableArgs;

/* An axis of `size` elements, which gets `before` zeros in front, and then zeros up to `padded_size`. */
typedef struct {
    int64_t size, before, padded_size;
} PaddedAxis;

/* KERNEL_QUANTIZE pads floats, and turns them into words of two int16 or four int8 channels. */
typedef struct {
    Ref from, to;
    int64_t channels, from_stride, to_stride;
    PaddedAxis rows, columns; /* the columns are counted in words */
    /* With one of these, a word takes several floats of one channel instead. */
    int adjacent;  /* each float goes into one word, as in a vector or in NCHWc layout; there is one unpadded row */
    int neighbour; /* the words in a cell, if each cell gets a word that holds it and those to its right */
    Epilogue epilogue;
} QuantizeArgs;

/* KERNEL_QUANTIZE_INPUT does KERNEL_PACK_INPUT and then KERNEL_QUANTIZE, to a block of vectors of words. */
typedef struct {
    Ref to;
    int64_t count;           /* the floats in a sample */
    int array, check_finite; /* as in TransferArgs */
    Epilogue epilogue;
} QuantizeInputArgs;

typedef enum {
    KERNEL_IGEMM,
    KERNEL_PACK_PANELS,
    KERNEL_PACKED_GEMM,
    KERNEL_CHECK_PACKED_GEMM,
    KERNEL_WINOGRAD_FILTERS,
    KERNEL_WINOGRAD,
    KERNEL_WINOGRAD_GRADIENT,
    KERNEL_WINOGRAD_NCHWC_FILTERS,
    KERNEL_WINOGRAD_NCHWC,
    KERNEL_WINOGRAD_1D_FILTERS,
    KERNEL_WINOGRAD_1D,
    KERNEL_SLIDING_WINDOW,
    KERNEL_WINDOW_FILTERS,
    KERNEL_COLUMN_PAIRS,
    KERNEL_ELEMENTWISE,
    KERNEL_COPY,
    KERNEL_CLEAR,
    KERNEL_POLYPHASE,
    KERNEL_PACK_INPUT,
    KERNEL_QUANTIZE_INPUT,
    KERNEL_UNPACK_OUTPUT,
    KERNEL_REDUCE_PARTIALS,
    KERNEL_TAKE_ROWS,
    KERNEL_ADD_ROWS,
    KERNEL_WARP,
    KERNEL_ROLL_LANES,
    KERNEL_ROLL_EDGE,
    KERNEL_STEP_ROWS,
    KERNEL_RECURRENCE,
    KERNEL_RECURRENCE_GRADIENT,
    KERNEL_ATTENTION,
    KERNEL_ATTENTION_GRADIENT,
    KERNEL_LAYER_NORM,
    KERNEL_LAYER_NORM_GRADIENT,
    KERNEL_RANDOM,
    KERNEL_QUANTIZE,
    KERNEL_MOMENTS,
    KERNEL_MERGE_MOMENTS,
    KERNEL_DEPTHWISE,
    KERNEL_POINTWISE,
    KERNEL_BATCH_SIZE, /* its argument is a Ref, where it writes the number of samples in the step */
    KERNELS
} Kernel;

/* One use of a kernel. `arguments` points at the struct that the kernel takes. */
typedef struct {
    const void *arguments;
    Kernel kernel;
    /* Each of `threads` threads owns a range of the shards. If there is one shard, each repeats it into a private
     * buffer. `first_thread` is 0, except that an unbatched stage may give a call of one thread to any of them. */
    int first_thread, threads, shards;
    int chained; /* so many further calls have the same shards, and each shard goes through them all at once */
    int barrier; /* the threads wait for each other before this call */
    /* Unless they are 0, a loop begins here: this call and the next `loop_calls` - 1 run `iterations` times. Loops do
     * not nest. */
    int loop_calls, iterations;
    int for_remainder; /* it works on the remainder, and is skipped in a step that has none */
} Call;

/* In a batched stage, each thread group runs all the calls on one block before it takes the next. In an unbatched
 * stage, all threads share the calls, which run once. A barrier of all threads follows every stage. */
typedef struct {
    const Call *calls;
    int count, batched;
    int remainder_count;  /* in a batched stage, so many of the calls are the remainder's, which come last */
    int reverses;         /* each thread group takes its blocks from the last to the first */
    int has_spare_shards; /* some call has more shards than threads, so a thread that is done may steal */
    int stops_on_failure; /* the run ends after this stage if a check has failed */
} Stage;

/* Whether a plan's threads share a step, or the calling thread runs all their shards. The results are the same. */
typedef enum { SHARING_IF_FASTER, SHARING_ALWAYS, SHARING_NEVER } Sharing;

typedef struct {
    const Stage *stages;
    int stage_count;
    int setup_count; /* the first stages, which run only on request */
    int isa, lanes, thread_groups, group_size;
    int work_stealing; /* blocks are independent and groups are single threads, so each takes the next free block */
    /* Unless `remainder_thread_groups` is 0, the samples of a step from `remainder_start` on are its remainder. Its
     * groups are single threads, counted from the last, because the first have the most blocks. */
    int remainder_thread_groups;
    int64_t remainder_start;
    Sharing sharing;
} Plan;

enum { PACE_TRIAL_STEPS = 3 };

/* What runtime/pace.h remembers of a plan's steps, from one run to the next. It starts as zeros. */
typedef struct {
    int64_t batch, steps;     /* the samples in each step, and the steps since a trial last began or ended */
    float usual_ns, other_ns; /* of a step as it now runs, and as it last ran the other way */
    float trial_ns[PACE_TRIAL_STEPS];
    int alone, in_trial, doublings;
} Pace;

/* The activations for which an instruction set has UKERNEL_INT8X4. */
typedef enum {
    INT8X4_NEVER,
    INT8X4_EMULATED, /* those that are not negative; it is faster than UKERNEL_INT16X2 only if the words are full */
    INT8X4_NOT_NEGATIVE,
    INT8X4_ALWAYS
} Int8x4Support;

typedef struct {
    const char *name;
    int lanes;     /* floats in a vector */
    int registers; /* for vectors */
    Int8x4Support int8x4;
    int max_nr[2][MAX_TILE]; /* for floats and for integers, the largest NR that fits the registers at MR = 1, 2, ... */
} IsaInfo;

/* The instruction sets of this build, fastest first, and null past the last. */
const IsaInfo *tn_isa(int isa);
int tn_isa_supported(int isa);

typedef struct {
    const char *name;
    int cost; /* relative to an addition */
} InstructionInfo;

/* The elementwise interpreter's instructions, and null past the last. */
const InstructionInfo *tn_instruction(int opcode);

/* Whether this processor can run an instruction set's UKERNEL_BFLOAT16X2. */
int tn_has_bfloat16(int isa);

/* Whether the processor is AMD's. The cost model's default latencies depend on it. */
int tn_is_amd(void);

enum { RUN_OK = -1, RUN_NO_THREADS = -2, RUN_IMPRECISE = -3 };

/* Runs the samples from `first` up to `last` of `order` (or of the arrays, if it is null), `batch` in each step.
 * The setup stages run first if `setup` is not zero.
 * Returns RUN_OK, RUN_NO_THREADS, or the step whose check failed, counted from sample 0. If int16 panels were too
 * coarse for the values of a step, it returns RUN_IMPRECISE minus that step. Neither kind of step is committed. */
int64_t tn_run(const Plan *plan, Pace *pace, void *const *bases, const int64_t *order, int64_t first, int64_t last,
               int64_t batch, int setup);

/* What python/buffers.c passes to tn_run. `arrays` points at the caller's arrays among the bases. */
typedef struct {
    const Plan *plan;
    Pace *pace;
    void **bases, **arrays;
} RunContext;

/* A memcpy on so many threads. Returns zero, having copied nothing, if they cannot be started. */
int tn_copy(void *target, const void *source, int64_t bytes, int threads);

/* Whether each of `count` rows is from 0 to limit - 1. */
int tn_rows_in_range(const int64_t *rows, int64_t count, int64_t limit);

/* Does nothing but multiply-adds on so many threads, and returns the number of floating-point operations. */
double tn_fma_loop(int isa, int threads, int64_t iterations);
