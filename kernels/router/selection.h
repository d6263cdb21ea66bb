/* Selects the experts of a block's tokens from their logits, on both backends.
 *
 *  1. The block loads the biases, which do not depend on the logits.
 *  2. It adds each token's partial logits.
 *  3. With softmax, a warp for each token finds the largest logit and the divisor.
 *  4. The block computes each expert's key, an integer in the order of selection.
 *  5. With groups, a warp for each group ranks it, and clears its keys unless it is selected.
 *  6. A warp for each token extracts the largest keys, and writes indices and weights.
 *
 * No step's result depends on the number of lanes or warps. */
#pragma once
#include "kernels/common/io.h"
#include "kernels/common/router.h"
#include "scores.h"

struct selector {
    const struct router_params *params;
    uint32_t first_token, token_count, warp_index;
    float *biases, *selection_biases, *logits;
    uint32_t *keys, *group_keys;
    struct selector_token *tokens;
};

#define FOR_EACH_BLOCK_THREAD(i, count) \
    ROLLED_FOR (uint32_t i = get_thread_index(); i < (count); i += get_thread_count())
#define FOR_EACH_WARP(i, selector, count) \
    ROLLED_FOR (uint32_t i = (selector)->warp_index; i < (count); i += get_thread_count() / LANES)

DEVICE_INLINE struct selector make_selector(const struct router_params *params,
                                            uint32_t selector_index, char *smem_base) {
    struct selector_layout layout = get_selector_layout(params);
    uint32_t first_token = selector_index << params->selector_tokens_log2;
    return (struct selector){
        params,
        first_token,
        min_u32(1u << params->selector_tokens_log2, params->token_count - first_token),
        get_warp_index(),
        (float *)(smem_base + layout.biases),
        (float *)(smem_base + layout.selection_biases),
        (float *)(smem_base + layout.logits),
        (uint32_t *)(smem_base + layout.keys),
        (uint32_t *)(smem_base + layout.group_keys),
        (struct selector_token *)(smem_base + layout.tokens)};
}

DEVICE_INLINE float load_bias(struct typed_array bias, uint32_t expert) {
    return bias.data ? load_value(bias.data, expert, bias.data_type) : 0;
}

/* Step 1. A block barrier must follow. */
DEVICE_INLINE void load_selector_constants(const struct selector *selector) {
    const struct router_params *params = selector->params;
    FOR_EACH_BLOCK_THREAD (expert, params->expert_count) {
        float bias = load_bias(params->bias, expert);
        selector->selection_biases[expert] = load_bias(params->selection_bias, expert);
        selector->biases[expert] = bias;
    }
    FOR_EACH_BLOCK_THREAD (i, selector->token_count)
        selector->tokens[i].is_excluded =
            params->valid_token_count &&
            (int32_t)(selector->first_token + i) >= *params->valid_token_count;
}

/* Adds one expert's partial logits of every token to `sums`, with many loads in flight. */
DEVICE_INLINE void add_partial_logits(const struct selector *selector, uint32_t expert,
                                      uint32_t max_token_count, float sums[MAX_SELECTOR_TOKENS]) {
    enum { SLICE_BATCH_SIZE = 4 };
    const struct router_params *params = selector->params;
    const struct typed_array partials = params->partial_logits;
    size_t token_pitch = (size_t)params->slice_count * params->partial_pitch;
    size_t first_element = selector->first_token * token_pitch + expert;
    if (partials.data_type != ferryFloat32) { /* the caller's logits, which are one slice */
        uint32_t codes[MAX_SELECTOR_TOKENS] = {};
        UNROLLED_FOR (uint32_t i = 0; i < max_token_count; i++)
            if (i < selector->token_count)
                codes[i] = ((const uint16_t *)partials.data)[first_element + i * token_pitch];
        UNROLLED_FOR (uint32_t i = 0; i < max_token_count; i++)
            sums[i] += decode_16_bits(codes[i], partials.data_type);
        return;
    }
    ROLLED_FOR (uint32_t first = 0; first < params->slice_count; first += SLICE_BATCH_SIZE) {
        const float *src_ptr =
            (const float *)partials.data + first_element + (size_t)first * params->partial_pitch;
        float terms[MAX_SELECTOR_TOKENS][SLICE_BATCH_SIZE] = {};
        UNROLLED_FOR (uint32_t i = 0; i < max_token_count; i++) {
            if (i == selector->token_count) break;
            UNROLLED_FOR (size_t slice = 0; slice < SLICE_BATCH_SIZE; slice++)
                if (first + slice < params->slice_count)
                    terms[i][slice] = src_ptr[i * token_pitch + slice * params->partial_pitch];
        }
        UNROLLED_FOR (uint32_t i = 0; i < max_token_count; i++)
            UNROLLED_FOR (uint32_t slice = 0; slice < SLICE_BATCH_SIZE; slice++)
                sums[i] += terms[i][slice];
    }
}

/* Step 2. max_token_count is a constant, so that one token takes few instructions. */
DEVICE_INLINE void gather_logits(const struct selector *selector, uint32_t max_token_count) {
    uint32_t expert_count = selector->params->expert_count;
    FOR_EACH_BLOCK_THREAD (expert, expert_count) {
        float sums[MAX_SELECTOR_TOKENS] = {};
        add_partial_logits(selector, expert, max_token_count, sums);
        UNROLLED_FOR (uint32_t i = 0; i < max_token_count; i++)
            if (i < selector->token_count)
                selector->logits[i * expert_count + expert] = sums[i] + selector->biases[expert];
    }
}

/* Keys are in the order of their values, and above 0. The addition makes -0 equal to +0. */
DEVICE_INLINE uint32_t to_key(float value) {
    uint32_t bits = float_to_bits(value + 0.0f);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

DEVICE_INLINE float from_key(uint32_t key) {
    return bits_to_float(key >> 31 ? key & FLOAT_MAGNITUDE : ~key);
}

DEVICE_INLINE bool has_group_limit(const struct router_params *params) {
    return params->topk_group_count < params->group_count;
}

/* Otherwise the logits are the keys: they are in the same order, and do not saturate. */
DEVICE_INLINE bool selects_by_score(const struct router_params *params) {
    return params->selection_bias.data || has_group_limit(params);
}

/* The terms are added in fixed point, where their order has no effect. */
DEVICE_INLINE float sum_exponentials(const float *logits, uint32_t expert_count, float max_logit) {
    enum { FRACTION_BITS = 19 };
    static_assert((uint64_t)FERRY_MAX_EXPERTS << FRACTION_BITS <= UINT32_MAX);
    const float unit = 1 << FRACTION_BITS;
    uint32_t high_sum = 0, low_sum = 0;
    FOR_EACH_LANE (expert, expert_count) {
        float term = clamp_below(compute_exponential(logits[expert] - max_logit), 0) * unit;
        high_sum += (uint32_t)term;
        low_sum += (uint32_t)((term - (float)(uint32_t)term) * unit);
    }
    uint64_t sum =
        ((uint64_t)warp_reduce_add(high_sum) << FRACTION_BITS) + warp_reduce_add(low_sum);
    return (float)sum / (unit * unit);
}

/* Step 3. */
DEVICE_INLINE void compute_softmax_terms(const struct selector *selector, uint32_t i) {
    const struct router_params *params = selector->params;
    const float *logits = selector->logits + (size_t)i * params->expert_count;
    float lane_max = -INFINITY;
    for (uint32_t expert = get_lane_index(); expert < params->expert_count; expert += LANES)
        lane_max = clamp_below(logits[expert], lane_max);
    float max_logit = from_key(warp_reduce_max(to_key(lane_max)));
    bool divisor_cancels =
        params->renormalizes && !selects_by_score(params) && !params->given_indices;
    float divisor = divisor_cancels ? 1 : sum_exponentials(logits, params->expert_count, max_logit);
    if (get_lane_index() == 0)
        selector->tokens[i].max_logit = max_logit, selector->tokens[i].softmax_divisor = divisor;
}

DEVICE_INLINE float compute_token_score(const struct selector *selector, uint32_t i, float logit) {
    return compute_score(selector->params->scoring, logit, selector->tokens[i].max_logit,
                         selector->tokens[i].softmax_divisor);
}

/* Step 4. */
DEVICE_INLINE void compute_keys(const struct selector *selector) {
    const struct router_params *params = selector->params;
    ROLLED_FOR (uint32_t i = 0; i < selector->token_count; i++)
        FOR_EACH_BLOCK_THREAD (expert, params->expert_count) {
            float logit = selector->logits[i * params->expert_count + expert], value = logit;
            if (params->logits)
                params
                    ->logits[(size_t)(selector->first_token + i) * params->expert_count + expert] =
                    bits_to_float(to_float32(logit));
            if (selects_by_score(params))
                value =
                    compute_token_score(selector, i, logit) + selector->selection_biases[expert];
            if (is_nan(logit) || is_nan(value)) smem_fetch_or(&selector->tokens[i].is_excluded, 1);
            selector->keys[i * params->expert_count + expert] = to_key(value);
        }
}

/* The key of the group whose experts have keys[0, group_size). */
DEVICE_INLINE uint32_t compute_group_key(const uint32_t *keys, uint32_t group_size,
                                         uint32_t group_score) {
    uint32_t first = 0, second = 0;
    FOR_EACH_LANE (i, group_size) {
        second = max_u32(second, min_u32(first, keys[i]));
        first = max_u32(first, keys[i]);
    }
    uint32_t largest = warp_reduce_max(first);
    if (group_score == ferryGroupMax || group_size == 1) return largest;
    uint32_t next = warp_reduce_max(first == largest ? second : first);
    if (warp_reduce_add(first == largest) > 1) next = largest;
    return to_key(bits_to_float(to_float32(from_key(largest) + from_key(next))));
}

/* Step 5. Groups are numbered through all of the block's tokens. */
DEVICE_INLINE void apply_group_limit(const struct selector *selector) {
    const struct router_params *params = selector->params;
    uint32_t group_count = params->group_count, group_size = params->group_size;
    FOR_EACH_WARP (group, selector, selector->token_count * group_count) {
        uint32_t key = compute_group_key(selector->keys + (size_t)group * group_size, group_size,
                                         params->group_score);
        if (get_lane_index() == 0) selector->group_keys[group] = key;
    }
    sync_block();
    FOR_EACH_WARP (group, selector, selector->token_count * group_count) {
        uint32_t key = selector->group_keys[group], better_count = 0;
        uint32_t first_group = divide_by_reciprocal(group, params->group_reciprocal) * group_count;
        FOR_EACH_LANE (i, group_count) {
            uint32_t other_key = selector->group_keys[first_group + i];
            better_count += other_key > key || (other_key == key && first_group + i < group);
        }
        if (warp_reduce_add(better_count) < params->topk_group_count) continue;
        FOR_EACH_LANE (i, group_size) selector->keys[group * group_size + i] = 0;
    }
    sync_block();
}

/* A candidate is a key and then the complement of its expert, so the lowest index wins a tie. */
enum { CANDIDATES_PER_LANE = 3 };

/* Finds the lane's largest candidates below `bound`, in descending order. */
DEVICE_INLINE void find_candidates(const uint32_t *keys, uint32_t expert_count, uint64_t bound,
                                   uint64_t candidates[CANDIDATES_PER_LANE]) {
    for (uint32_t expert = get_lane_index(); expert < expert_count; expert += LANES) {
        uint64_t candidate = (uint64_t)keys[expert] << 32 | ~expert;
        if (candidate >= bound) candidate = 0;
        UNROLLED_FOR (uint32_t i = 0; i < CANDIDATES_PER_LANE; i++) {
            uint64_t previous = candidates[i];
            candidates[i] = candidate > previous ? candidate : previous;
            candidate = candidate > previous ? previous : candidate;
        }
    }
}

/* A lane scans its keys again only if it has supplied CANDIDATES_PER_LANE winners. */
DEVICE_INLINE void find_topk_experts(const struct router_params *params, const uint32_t *keys,
                                     int64_t experts[OPERANDS_PER_LANE]) {
    uint64_t candidates[CANDIDATES_PER_LANE] = {}, bound = UINT64_MAX;
    ROLLED_FOR (uint32_t position = 0; position < params->topk; position++) {
        if (!candidates[0]) find_candidates(keys, params->expert_count, bound, candidates);
        uint32_t lane_key = (uint32_t)(candidates[0] >> 32), key = warp_reduce_max(lane_key);
        uint32_t complement = warp_reduce_max(lane_key == key ? (uint32_t)candidates[0] : 0);
        bound = (uint64_t)key << 32 | complement;
        FOR_EACH_OPERAND (k, position + 1)
            if (k == position) experts[LANE_OPERAND(k)] = ~complement;
        if (candidates[0] != bound) continue;
        UNROLLED_FOR (uint32_t i = 1; i < CANDIDATES_PER_LANE; i++)
            candidates[i - 1] = candidates[i];
        candidates[CANDIDATES_PER_LANE - 1] = 0;
    }
}

/* Step 6. */
DEVICE_INLINE void write_token_selection(const struct selector *selector, uint32_t i) {
    const struct router_params *params = selector->params;
    size_t first_entry = (size_t)(selector->first_token + i) * params->topk;
    size_t first_expert = (size_t)i * params->expert_count;
    int64_t experts[OPERANDS_PER_LANE] = {};
    if (!params->given_indices) find_topk_experts(params, selector->keys + first_expert, experts);
    uint32_t score_bits[OPERANDS_PER_LANE] = {};
    FOR_EACH_OPERAND (k, params->topk) {
        if (params->given_indices)
            experts[LANE_OPERAND(k)] =
                load_typed_index(params->given_indices, params->index_type, first_entry + k);
        uint64_t expert = experts[LANE_OPERAND(k)];
        if (expert < params->expert_count)
            score_bits[LANE_OPERAND(k)] = float_to_bits(
                compute_token_score(selector, i, selector->logits[first_expert + expert]));
    }

    float score_sum = 0, weights[OPERANDS_PER_LANE] = {};
    for (uint32_t k = 0; k < params->topk; k++)
        score_sum += bits_to_float(get_operand_value(score_bits, k));
    float divisor = params->renormalizes ? score_sum + 1e-20f : 1;
    bool is_valid = !selector->tokens[i].is_excluded;
    FOR_EACH_OPERAND (k, params->topk) {
        weights[LANE_OPERAND(k)] =
            bits_to_float(score_bits[LANE_OPERAND(k)]) / divisor * params->scale;
        is_valid = is_valid && !is_nan(weights[LANE_OPERAND(k)]);
    }
    is_valid = warp_vote_all(is_valid);
    FOR_EACH_OPERAND (k, params->topk) {
        int64_t expert = is_valid ? experts[LANE_OPERAND(k)] : -1;
        if (params->index_type == ferryInt32)
            ((int32_t *)params->indices)[first_entry + k] = (int32_t)expert;
        else
            ((int64_t *)params->indices)[first_entry + k] = expert;
        params->weights[first_entry + k] = is_valid ? weights[LANE_OPERAND(k)] : 0;
    }
}

/* Steps 2 to 6. Step 4 needs no barrier before it, since a thread keeps its experts. */
DEVICE_INLINE void select_experts(const struct selector *selector) {
    if (selector->token_count == 1)
        gather_logits(selector, 1);
    else
        gather_logits(selector, MAX_SELECTOR_TOKENS);
    if (selector->params->scoring == ferrySoftmax) {
        sync_block();
        FOR_EACH_WARP (i, selector, selector->token_count) compute_softmax_terms(selector, i);
        sync_block();
    }
    compute_keys(selector);
    sync_block();
    if (has_group_limit(selector->params)) apply_group_limit(selector);
    FOR_EACH_WARP (i, selector, selector->token_count) write_token_selection(selector, i);
}
