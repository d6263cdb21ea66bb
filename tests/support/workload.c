/* Generates a workload's indices, weights and rows by hashing its seed. */
#include "workload.h"

#include <string.h>
#include <sys/param.h>

#include "kernels/common/low_latency.h"
#include "reference_math.h"

const char *const routing_names[] = {"uniform", "grouped", "skewed", "one-rank", nullptr};
const char *const memory_names[] = {"arena",     "mixed",  "user", "by-rank",
                                    "scattered", "pinned", nullptr};
const char *const layout_names[] = {"rank", "expert", nullptr};
const char *const type_names[] = {"bf16", "fp16", "fp32", "fp8", "fp4", nullptr};
const char *const quantize_names[] = {"none",  "fp8",   "fp8-pow2", "fp8-ue8m0",
                                      "mxfp8", "nvfp4", nullptr};

/* Salts that make these random streams independent of each other and of the rows. */
enum { SALT_TOKENS = 100, SALT_ROUTING, SALT_WEIGHTS, SALT_SKIPS };

enum { GROUP_COUNT = 8, SELECTED_GROUP_COUNT = 4 };

static inline uint64_t mix_bits(uint64_t x) {
    x *= 0x9E3779B97F4A7C15;
    x = (x ^ x >> 32) * 0xD6E8FEB86659FD93;
    return x ^ x >> 32;
}

uint64_t hash_combine(uint64_t key, uint64_t value) {
    return mix_bits(mix_bits(key + 1) + value);
}

uint32_t random_below(uint64_t *state, uint32_t limit) {
    *state = hash_combine(*state, 0);
    return (*state >> 32) * limit >> 32;
}

static uint64_t get_token_key(const struct workload *workload, int salt, int rank, int token) {
    return hash_combine(hash_combine(hash_combine(workload->seed, salt), rank), token);
}

int get_first_expert(int expert_count, int rank_count, int rank) {
    return rank * (expert_count / rank_count) + MIN(rank, expert_count % rank_count);
}

int get_expert_rank(int expert_count, int rank_count, int expert) {
    int base_count = expert_count / rank_count, remainder = expert_count % rank_count;
    return expert < remainder * (base_count + 1) ? expert / (base_count + 1)
                                                 : (expert - remainder) / base_count;
}

int workload_get_logical_expert_count(const struct workload *workload) {
    return workload->placement ? workload->placement->expert_count : workload->expert_count;
}

int workload_get_token_count(const struct workload *workload, int rank) {
    if (workload->tokens_per_rank) return workload->tokens_per_rank[rank];
    if (!workload->has_uneven_tokens) return workload->token_count;
    uint64_t state = get_token_key(workload, SALT_TOKENS, rank, 0);
    switch (random_below(&state, 6)) {
    case 0: return 0;
    case 1: return MIN(1, workload->token_count);
    case 2: return workload->token_count;
    default: return random_below(&state, workload->token_count + 1);
    }
}

/* The experts that a token may select: `count` of them, in groups of `group_size`. */
struct candidates {
    int count, group_size;
    int groups[GROUP_COUNT];
};

static struct candidates select_candidates(const struct workload *workload, int rank_count,
                                           uint64_t *state) {
    int expert_count = workload_get_logical_expert_count(workload);
    struct candidates pool = {expert_count, expert_count, {0, 1, 2, 3, 4, 5, 6, 7}};
    if (workload->routing == ROUTING_ONE_RANK)
        pool.count = get_first_expert(expert_count, rank_count, 1);
    if (workload->routing != ROUTING_GROUPED || expert_count < GROUP_COUNT) return pool;
    pool.group_size = expert_count / GROUP_COUNT;
    pool.count = SELECTED_GROUP_COUNT * pool.group_size;
    for (int i = 0; i < SELECTED_GROUP_COUNT; i++) {
        int other = i + random_below(state, GROUP_COUNT - i), group = pool.groups[other];
        pool.groups[other] = pool.groups[i];
        pool.groups[i] = group;
    }
    return pool;
}

static int sample_expert(const struct workload *workload, const struct candidates *pool,
                         uint64_t *state) {
    int choice = random_below(state, pool->count);
    if (workload->routing == ROUTING_SKEWED) choice = random_below(state, choice + 1);
    return pool->groups[choice / pool->group_size] * pool->group_size + choice % pool->group_size;
}

static bool contains_index(const int64_t *indices, int count, int64_t index) {
    for (int i = 0; i < count; i++)
        if (indices[i] == index) return true;
    return false;
}

static int64_t get_invalid_index(const struct workload *workload) {
    /* The last would be a valid expert if it were truncated to 32 bits. */
    int64_t choices[] = {workload_get_logical_expert_count(workload), -2,
                         workload->index_type == ferryInt64 ? 1LL << 32 : INT32_MAX};
    return choices[workload->seed % 3];
}

void workload_generate_indices(const struct workload *workload, int rank_count, int rank, int token,
                               int64_t *indices) {
    uint64_t state = get_token_key(workload, SALT_ROUTING, rank, token);
    struct candidates pool = select_candidates(workload, rank_count, &state);
    for (int entry = 0; entry < workload->topk; entry++) {
        do indices[entry] = sample_expert(workload, &pool, &state);
        while (entry < pool.count && contains_index(indices, entry, indices[entry]));
    }
    for (int entry = 0; entry < workload->topk; entry++) {
        if (workload->has_duplicates && entry && !random_below(&state, 3))
            indices[entry] = indices[random_below(&state, entry)];
        if ((int)random_below(&state, 100) < workload->unused_percent) indices[entry] = -1;
    }
    if (!token && rank < 64 && workload->invalid_index_ranks >> rank & 1)
        indices[workload->topk - 1] = get_invalid_index(workload);
}

/* From -0.25 to 1.75, with all mantissa bits random. */
static float key_to_weight(uint64_t key) {
    return (key >> 11) * 0x1p-52 - 0.25;
}

static float generate_weight(const struct workload *workload, int set, int rank, int token,
                             int entry) {
    return key_to_weight(
        hash_combine(hash_combine(get_token_key(workload, SALT_WEIGHTS, rank, token), set), entry));
}

float workload_get_route_weight(const struct workload *workload, int rank, int token, int entry) {
    if (workload->weights == WEIGHTS_ALL_ONE) return 1;
    return generate_weight(workload, workload->weight_set, rank, token, entry);
}

float workload_get_combine_weight(const struct workload *workload, int rank, int token, int entry) {
    if (workload->weighting == ferryUnweighted) return 1;
    if (workload->weighting == ferryRouteWeights)
        return workload_get_route_weight(workload, rank, token, entry);
    return generate_weight(workload, workload->weight_set + 1, rank, token, entry);
}

bool workload_is_entry_skipped(const struct workload *workload, int rank, int token, int entry) {
    return workload->skips_entries && workload->weighting == ferryGivenWeights &&
           hash_combine(get_token_key(workload, SALT_SKIPS, rank, token), entry) % 3 == 0;
}

static uint64_t get_row_key(const struct workload *workload, struct row_id id) {
    return hash_combine(
        hash_combine(get_token_key(workload, id.source, id.rank, id.token), id.variant),
        workload->row_set);
}

float workload_get_row_weight(const struct workload *workload, struct row_id id, int entry) {
    return key_to_weight(hash_combine(get_row_key(workload, id), entry));
}

float workload_get_global_scale(const struct workload *workload, int rank) {
    return workload->global_scale ? 11.3f + rank : 1;
}

/* Masks over 64 bits of values. */
struct value_bits {
    uint64_t signs, mantissas, exponent_one, min_exponent, max_exponent;
};

static const struct value_bits value_bits[] = {
    [ferryBfloat16] = {0x8000800080008000, 0x007F007F007F007F, 0x0080008000800080, 114, 255},
    [ferryFloat16] = {0x8000800080008000, 0x03FF03FF03FF03FF, 0x0400040004000400, 2, 31},
    [ferryFloat32] = {0x8000000080000000, 0x007FFFFF007FFFFF, 0x0080000000800000, 114, 255},
};

enum { BLOCK_WORDS = 8, BLOCK_BYTES = 8 * BLOCK_WORDS };

/* A word is (random bits & mask) + addend. */
struct bit_pattern {
    uint64_t mask, addend;
};

static struct bit_pattern get_special_pattern(const struct value_bits *bits, int kind) {
    uint64_t max_exponent_bits = bits->max_exponent * bits->exponent_one,
             fraction = bits->signs | bits->mantissas;
    switch (kind) {
    case 0: return (struct bit_pattern){bits->signs, 0}; /* zeros */
    case 1: return (struct bit_pattern){fraction, 0};    /* subnormals */
    case 2:
        return (struct bit_pattern){fraction,
                                    max_exponent_bits - bits->exponent_one}; /* largest finite */
    case 3: return (struct bit_pattern){bits->signs, max_exponent_bits};     /* infinities */
    case 4: return (struct bit_pattern){fraction, max_exponent_bits};        /* NaN */
    default: return (struct bit_pattern){UINT64_MAX, 0};                     /* any bits */
    }
}

/* Magnitudes change from block to block, so that a row's scales differ from each other. */
static struct bit_pattern choose_bit_pattern(const struct workload *workload, ferryDataType_t type,
                                             uint64_t key, size_t block) {
    uint64_t choice = mix_bits(~key + block);
    /* Every second word is one of the two that the low-latency protocol must escape. */
    if (workload->special_values && key % 8 == 0 && (choice >> 32) % 4 == 0)
        return (struct bit_pattern){(2ull << 32) - 1, (uint64_t)(IN_BAND_KEY & ~1u) << 32};
    if (type > ferryFloat32) return (struct bit_pattern){UINT64_MAX, 0};
    const struct value_bits *bits = &value_bits[type];
    if (workload->special_values) {
        /* In half of the rows, whole blocks of 128 values are of one kind. */
        uint64_t kind = (key & 1 ? mix_bits(key ^ block / 4) : choice >> 8) % 12;
        if (kind < 6) return get_special_pattern(bits, kind);
    }
    return (struct bit_pattern){bits->signs | bits->mantissas | 3 * bits->exponent_one,
                                (bits->min_exponent + choice % 16) * bits->exponent_one};
}

void workload_generate_row(const struct workload *workload, struct row_id id, ferryDataType_t type,
                           size_t bytes, void *row) {
    uint64_t key = get_row_key(workload, id);
    for (size_t block = 0, offset = 0; offset < bytes; block++, offset += BLOCK_BYTES) {
        struct bit_pattern pattern = choose_bit_pattern(workload, type, key, block);
        uint64_t words[BLOCK_WORDS];
        for (size_t i = 0; i < BLOCK_WORDS; i++)
            words[i] = (mix_bits(key + offset + i) & pattern.mask) + pattern.addend;
        if (bytes - offset >= BLOCK_BYTES)
            memcpy((char *)row + offset, words, BLOCK_BYTES);
        else
            memcpy((char *)row + offset, words, bytes - offset);
    }
}

size_t workload_get_payload_bytes(const struct workload *workload) {
    return get_row_byte_count(workload->quantize ? get_quantized_type(workload->quantize)
                                                 : workload->type,
                              workload->hidden);
}

int workload_get_scale_bytes(const struct workload *workload) {
    int bytes = workload->quantize ? get_quantized_scale_bytes(workload->quantize, workload->hidden)
                                   : workload->scale_bytes;
    return workload->column_major_scales ? roundup(bytes, 4) : bytes;
}

ferryDataType_t workload_get_combine_type(const struct workload *workload) {
    return workload->type > ferryFloat32 ? ferryBfloat16 : workload->type;
}

int workload_get_combine_hidden(const struct workload *workload) {
    return workload->weights_only ? 0 : workload->hidden;
}

size_t workload_get_combine_bytes(const struct workload *workload) {
    return get_row_byte_count(workload_get_combine_type(workload),
                              workload_get_combine_hidden(workload));
}

size_t workload_get_returned_bytes(const struct workload *workload) {
    int hidden = workload_get_combine_hidden(workload);
    return workload->combine_quantize ? (size_t)hidden + 16 * (size_t)howmany(hidden, 512)
                                      : workload_get_combine_bytes(workload);
}

void workload_configure_split(const struct workload *workload, int depth, ferryConfig_t *config) {
    size_t dispatch_bytes =
        workload_get_payload_bytes(workload) + workload_get_scale_bytes(workload);
    size_t max_row_bytes = MAX(dispatch_bytes, workload_get_combine_bytes(workload));
    config->splitDepth = MAX(config->splitDepth, depth);
    config->splitTokens = MAX(config->splitTokens, MAX(workload->token_count, 1));
    config->splitTopk = MAX(config->splitTopk, workload->topk);
    config->splitRowBytes = MAX(config->splitRowBytes, max_row_bytes);
}
