// What every shader shares: settings, buffers and the numbering of workgroups.

#extension GL_EXT_control_flow_attributes : require

// A specialization constant. Python sets it by name, so its number only has to be unique: one setting a line.
#define SETTING(type, name) layout(constant_id = FIRST_ID + __LINE__) const type name = type(1)
#define FIRST_ID 0

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const int THREADS = 1;

SETTING(int, WORKGROUPS);
SETTING(int, INPUTS);
SETTING(int, OUTPUTS);
// A tensor that is larger than one descriptor may cover takes several in a row, each a page of it.
SETTING(int, PAGES); // the most that any tensor of this dispatch takes
SETTING(int, PAGE_WORDS);

#undef FIRST_ID
#define FIRST_ID 100

// Values are float32, or int32 in tensors of integers.
layout(binding = 0) readonly buffer InputWords { uint at[]; } input_words[INPUTS];
layout(binding = 0) readonly buffer InputQuads { uvec4 at[]; } input_quads[INPUTS];
layout(binding = 1) buffer OutputWords { uint at[]; } output_words[OUTPUTS];
layout(binding = 1) buffer OutputQuads { uvec4 at[]; } output_quads[OUTPUTS];

// Runs `statement` with `page` and `offset` set for an element. Descriptors may only be indexed uniformly, so the
// pages are tried in turn.
#define ON_PAGE(slot, index, descriptors, words, statement)                                                            \
    if (PAGES == 1) {                                                                                                  \
        int page = slot, offset = index;                                                                               \
        statement;                                                                                                     \
    } else {                                                                                                           \
        [[unroll]] for (int p = 0; p < PAGES; p++) {                                                                   \
            int page = min(slot + p, descriptors - 1), offset = index - p * (PAGE_WORDS / words);                      \
            if (uint(offset) < uint(PAGE_WORDS / words)) statement;                                                    \
        }                                                                                                              \
    }

uint load(int slot, int index) {
    uint value = 0u;
    ON_PAGE(slot, index, INPUTS, 1, value = input_words[page].at[offset])
    return value;
}

// The index of a quad counts quads.
uvec4 load_quad(int slot, int index) {
    uvec4 value = uvec4(0u);
    ON_PAGE(slot, index, INPUTS, 4, value = input_quads[page].at[offset])
    return value;
}

void store(int slot, int index, uint value) {
    ON_PAGE(slot, index, OUTPUTS, 1, output_words[page].at[offset] = value)
}

void store_quad(int slot, int index, uvec4 value) {
    ON_PAGE(slot, index, OUTPUTS, 4, output_quads[page].at[offset] = value)
}

// Division of numbers that are not negative; unsigned, it takes fewer instructions.
int quotient(int a, int b) { return int(uint(a) / uint(b)); }
int remainder(int a, int b) { return int(uint(a) % uint(b)); }

// Workgroups are laid over as many axes as the device's limits need, so the last few may be surplus.
int workgroup() {
    return int(gl_WorkGroupID.x + gl_NumWorkGroups.x * (gl_WorkGroupID.y + gl_NumWorkGroups.y * gl_WorkGroupID.z));
}
int thread() { return int(gl_LocalInvocationID.x); }
