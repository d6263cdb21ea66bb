/* A batch of synthetic tokens. Every value is a pure function of the workload and of its position,
 * so that a rank computes its expected outputs without communication. */
#pragma once
#include <stdint.h>

#include "ferry.h"

enum routing { ROUTING_UNIFORM, ROUTING_GROUPED, ROUTING_SKEWED, ROUTING_ONE_RANK };

enum memory_policy {
    MEMORY_ARENA,     /* dispatch's outputs and combine's inputs are in the arena */
    MEMORY_MIXED,     /* only dispatch's outputs are */
    MEMORY_USER,      /* nothing is */
    MEMORY_BY_RANK,   /* ranks use the above three round-robin */
    MEMORY_SCATTERED, /* a random memory kind for each array, with minimum alignment */
    MEMORY_PINNED,    /* all in pinned host memory */
};

enum weights { WEIGHTS_GIVEN, WEIGHTS_ALL_ONE, WEIGHTS_CACHED };

enum outputs {
    OUTPUTS_ALL,
    OUTPUTS_TYPICAL, /* no sources, segment ends or totals */
    OUTPUTS_RANDOM,  /* each rank omits a random subset */
};

/* These are null-terminated. */
extern const char *const routing_names[],
    *const memory_names[], *const layout_names[], *const type_names[], *const quantize_names[];

/* The logical expert (-1 for none) and the weight of each of workload.expert_count slots. */
struct placement {
    int expert_count;
    int32_t slot_experts[FERRY_MAX_EXPERTS], slot_weights[FERRY_MAX_EXPERTS];
    /* The slots in order of expert, and each expert's first index there; see index_placement. */
    int16_t slots_by_expert[FERRY_MAX_EXPERTS], first_replicas[FERRY_MAX_EXPERTS + 1];
};

/* Zero is a valid default for every field but hidden, expert_count and topk. */
struct workload { /* NOLINT(clang-analyzer-optin.performance.Padding): grouped by meaning */
    uint64_t seed;
    int token_count;
    bool has_uneven_tokens;     /* ranks have from 0 to token_count tokens */
    const int *tokens_per_rank; /* [rank_count]; overrides both of the above */
    int hidden, expert_count, topk;
    const struct placement *placement; /* or null; with one, expert_count counts slots */

    enum routing routing;
    int unused_percent;           /* of top-k entries that are -1 */
    bool has_duplicates;          /* tokens often select an expert twice */
    uint64_t invalid_index_ranks; /* a mask of ranks whose first token has an invalid index */
    ferryIndexType_t index_type;

    ferryLayout_t layout;
    bool merges_duplicates; /* by expert: the route's layout is ferryByDistinctExpert */
    ferryClear_t clear_unused;
    bool strided;
    int alignment;
    bool skips_padding;
    int64_t capacity;        /* 0 for the minimum */
    bool has_extra_capacity; /* about twice the minimum instead */

    ferryDataType_t type;
    bool special_values; /* zeros, subnormals, infinities, NaN, and words that need an escape */
    int scale_bytes;
    bool sends_scale_columns, column_major_scales;
    ferryQuantize_t quantize;
    bool global_scale;
    bool backward; /* a weighted dispatch, with the weights' gradients */
    enum weights weights;
    int row_set, weight_set; /* select other rows or weights for the same routing */

    bool weights_only; /* combine returns no rows */
    ferryWeighting_t weighting;
    bool bias[2], sum_weights, single_reduction;
    ferryQuantize_t combine_quantize;
    bool is_combine_split; /* which changes the bits only with combine_quantize */
    bool skips_entries;    /* with ferryGivenWeights: combine's indices leave out some entries */

    bool omits_sources; /* which frameworks do not request */
    bool calls_count;   /* has the outputs of ferryCount */
    enum outputs outputs;
    enum memory_policy memory;
};

/* Independent streams of data. */
enum data_source {
    SOURCE_TOKENS,
    SOURCE_SCALES,
    SOURCE_EXPERT_ROWS,
    SOURCE_FORWARD_ROWS,
    SOURCE_BIAS,
    SOURCE_ROW_WEIGHTS,
};

/* Identifies a row of data. `variant` distinguishes the rows of one token. */
struct row_id {
    enum data_source source;
    int rank, token, variant;
};

uint64_t hash_combine(uint64_t key, uint64_t value);

/* Advances `state` and returns a number in [0, limit). */
uint32_t random_below(uint64_t *state, uint32_t limit);

int get_first_expert(int expert_count, int rank_count, int rank);
int get_expert_rank(int expert_count, int rank_count, int expert);

/* The number of experts that indices name. */
int workload_get_logical_expert_count(const struct workload *workload);

int workload_get_token_count(const struct workload *workload, int rank);

/* A token's [topk] indices as passed to Ferry, including invalid ones. */
void workload_generate_indices(const struct workload *workload, int rank_count, int rank, int token,
                               int64_t *indices);

/* The weights that dispatch stores in the route, and those that combine applies. */
float workload_get_route_weight(const struct workload *workload, int rank, int token, int entry);
float workload_get_combine_weight(const struct workload *workload, int rank, int token, int entry);

bool workload_is_entry_skipped(const struct workload *workload, int rank, int token, int entry);

float workload_get_row_weight(const struct workload *workload, struct row_id id, int entry);
float workload_get_global_scale(const struct workload *workload, int rank);

void workload_generate_row(const struct workload *workload, struct row_id id, ferryDataType_t type,
                           size_t bytes, void *row);

/* The sizes of a received row and of its scales. */
size_t workload_get_payload_bytes(const struct workload *workload);
int workload_get_scale_bytes(const struct workload *workload);

ferryDataType_t workload_get_combine_type(const struct workload *workload);
int workload_get_combine_hidden(const struct workload *workload);
size_t workload_get_combine_bytes(const struct workload *workload);

/* Of a row as combine transfers it. */
size_t workload_get_returned_bytes(const struct workload *workload);

/* Raises the split limits in `config` to fit this workload. */
void workload_configure_split(const struct workload *workload, int depth, ferryConfig_t *config);
