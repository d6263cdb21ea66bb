/* The shape of each array of a batch, and the row writers that generate its contents. */
#include "reference.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "placement.h"
#include "reference_math.h"
#include "report.h"

#define WRITER(name) static void name(struct reference *ref, int64_t row, void *out)

static bool is_by_expert(const struct plan *plan) {
    return plan->workload.layout == ferryByExpert;
}

static size_t get_index_bytes(const struct plan *plan) {
    return plan->workload.index_type == ferryInt64 ? sizeof(int64_t) : sizeof(int32_t);
}

static void store_index(const struct plan *plan, void *indices, int entry, int64_t index) {
    if (plan->workload.index_type == ferryInt64)
        ((int64_t *)indices)[entry] = index;
    else
        ((int32_t *)indices)[entry] = index;
}

static void generate_row(const struct workload *workload, struct row_id id, void *out) {
    bool is_combine_input = id.source == SOURCE_EXPERT_ROWS || id.source == SOURCE_BIAS;
    ferryDataType_t type = is_combine_input ? workload_get_combine_type(workload) : workload->type;
    workload_generate_row(workload, id, type, get_row_byte_count(type, workload->hidden), out);
}

/* Supports only combine's data types, since the reference computes with no others. */
static void generate_values(struct reference *ref, struct row_id id, float *values) {
    const struct workload *workload = &ref->plan.workload;
    generate_row(workload, id, ref->scratch_row);
    reference_widen(workload_get_combine_type(workload), ref->scratch_row, values,
                    workload->hidden);
}

static struct row_id get_token_row_id(struct row_origin origin) {
    return (struct row_id){SOURCE_TOKENS, origin.src_rank, origin.token, 0};
}

/* The experts' output for a token: one row for each top-k entry, or one for each rank. */
static struct row_id get_result_row_id(const struct plan *plan, enum data_source source,
                                       int64_t row) {
    struct row_origin origin = plan->row_origins[row];
    int variant = is_by_expert(plan) ? origin.topk_index : plan->rank;
    return (struct row_id){source, origin.src_rank, origin.token, variant};
}

static bool has_token(const struct plan *plan, int64_t row) {
    return plan->row_origins[row].src_rank >= 0;
}

static bool has_payload(const struct plan *plan, int64_t row) {
    return plan->row_origins[row].src_rank >= ROW_PADDING;
}

/* Writes the routing metadata of a row that holds no token, and returns whether `row` is one. */
static bool write_padding(const struct plan *plan, int64_t row, void *out, int byte, size_t bytes) {
    if (plan->row_origins[row].src_rank != ROW_UNUSED) memset(out, byte, bytes);
    return !has_token(plan, row);
}

/* ---- Inputs ---- */

WRITER(write_indices) {
    const struct plan *plan = &ref->plan;
    int64_t experts[FERRY_MAX_TOPK];
    workload_generate_indices(&plan->workload, plan->rank_count, plan->rank, row, experts);
    for (int entry = 0; entry < plan->workload.topk; entry++)
        store_index(plan, out, entry, experts[entry]);
}

WRITER(write_placement_table) {
    *(uint32_t *)out = get_placement_word(ref->plan.workload.placement, row);
}

WRITER(write_weights) {
    for (int entry = 0; entry < ref->plan.workload.topk; entry++)
        ((float *)out)[entry] =
            workload_get_route_weight(&ref->plan.workload, ref->plan.rank, row, entry);
}

WRITER(write_given_weights) {
    for (int entry = 0; entry < ref->plan.workload.topk; entry++)
        ((float *)out)[entry] =
            workload_get_combine_weight(&ref->plan.workload, ref->plan.rank, row, entry);
}

WRITER(write_combine_indices) {
    const struct plan *plan = &ref->plan;
    for (int entry = 0; entry < plan->workload.topk; entry++)
        store_index(plan, out, entry,
                    workload_is_entry_skipped(&plan->workload, plan->rank, row, entry) ? -1
                                                                                       : entry);
}

WRITER(write_tokens) {
    generate_row(&ref->plan.workload, (struct row_id){SOURCE_TOKENS, ref->plan.rank, row, 0}, out);
}

static void generate_scales(const struct workload *workload, int rank, int token, void *out) {
    struct row_id id = {SOURCE_SCALES, rank, token, 0};
    workload_generate_row(workload, id, ferryFloat8, workload->scale_bytes, out);
}

WRITER(write_scale_rows) {
    generate_scales(&ref->plan.workload, ref->plan.rank, row, out);
}

WRITER(write_scale_columns) {
    for (int token = 0; token < ref->plan.token_count; token++) {
        generate_scales(&ref->plan.workload, ref->plan.rank, token, ref->scratch_row);
        memcpy((uint32_t *)out + token, (uint32_t *)ref->scratch_row + row, 4);
    }
}

WRITER(write_forward_rows) {
    if (has_token(&ref->plan, row))
        generate_row(&ref->plan.workload, get_result_row_id(&ref->plan, SOURCE_FORWARD_ROWS, row),
                     out);
}

WRITER(write_expert_rows) {
    if (has_token(&ref->plan, row))
        generate_row(&ref->plan.workload, get_result_row_id(&ref->plan, SOURCE_EXPERT_ROWS, row),
                     out);
}

static int get_weights_per_row(const struct plan *plan) {
    return is_by_expert(plan) ? 1 : plan->workload.topk;
}

WRITER(write_row_weights) {
    const struct plan *plan = &ref->plan;
    for (int i = 0; has_token(plan, row) && i < get_weights_per_row(plan); i++)
        ((float *)out)[i] = workload_get_row_weight(
            &plan->workload, get_result_row_id(plan, SOURCE_ROW_WEIGHTS, row), i);
}

WRITER(write_bias_0) {
    generate_row(&ref->plan.workload, (struct row_id){SOURCE_BIAS, ref->plan.rank, row, 0}, out);
}

WRITER(write_bias_1) {
    generate_row(&ref->plan.workload, (struct row_id){SOURCE_BIAS, ref->plan.rank, row, 1}, out);
}

/* ---- Counts and scalars ---- */

#define LIST_WRITER(name, list)                  \
    WRITER(name) {                               \
        *(int32_t *)out = (ref->plan.list)[row]; \
    }

#define SCALAR_WRITER(name, type, number) \
    WRITER(name) {                        \
        (void)row;                        \
        *(type *)out = (number);          \
    }

LIST_WRITER(write_tokens_per_rank, sent_per_rank)
LIST_WRITER(write_tokens_per_expert, sent_per_expert)
LIST_WRITER(write_recv_per_rank, received_per_rank)
LIST_WRITER(write_recv_per_expert, received_per_expert)
LIST_WRITER(write_recv_counts, counts)
LIST_WRITER(write_recv_offsets, offsets)
LIST_WRITER(write_tokens_per_node, sent_per_node)
SCALAR_WRITER(write_recv_capacity, int32_t, ref->plan.min_capacity)
SCALAR_WRITER(write_global_scale, float,
              workload_get_global_scale(&ref->plan.workload, ref->plan.rank))

WRITER(write_token_in_rank) {
    struct topk_entries entries = plan_get_topk_entries(&ref->plan, ref->plan.rank, row);
    for (int rank = 0; rank < ref->plan.rank_count; rank++)
        ((uint8_t *)out)[rank] = has_entry_on_rank(&entries, ref->plan.workload.topk, rank);
}

/* Adding to these carries into the high word. */
WRITER(write_initial_totals) {
    *(int64_t *)out = (int64_t)UINT32_MAX * (ref->plan.first_expert + row + 1);
}

WRITER(write_final_totals) {
    write_initial_totals(ref, row, out);
    *(int64_t *)out += ref->plan.counts[row];
}

SCALAR_WRITER(write_recv_ends, int32_t, ref->plan.offsets[row] + ref->plan.counts[row])
SCALAR_WRITER(write_initial_totals_int32, int32_t, ref->plan.first_expert + row)
SCALAR_WRITER(write_final_totals_int32, int32_t,
              ref->plan.first_expert + row + ref->plan.counts[row])

/* ---- Dispatch ---- */

static void quantize_token(struct reference *ref, struct row_origin origin, void *payload,
                           void *scales) {
    const struct workload *workload = &ref->plan.workload;
    generate_values(ref, get_token_row_id(origin), ref->values);
    quantize_row(workload->quantize, workload_get_global_scale(workload, origin.src_rank),
                 ref->values, workload->hidden, payload, scales);
}

WRITER(write_recv_rows) {
    const struct workload *workload = &ref->plan.workload;
    if (ref->plan.row_origins[row].src_rank == ROW_PADDING)
        memset(out, 0, workload_get_payload_bytes(workload));
    if (!has_token(&ref->plan, row)) return;
    struct row_origin origin = ref->plan.row_origins[row];
    if (workload->quantize) {
        quantize_token(ref, origin, out, nullptr);
    } else if (workload->backward) {
        float weight =
            workload_get_route_weight(workload, origin.src_rank, origin.token, origin.topk_index);
        generate_values(ref, get_token_row_id(origin), ref->values);
        for (int i = 0; i < workload->hidden; i++) ref->values[i] *= weight;
        reference_narrow(workload->type, ref->values, out, workload->hidden);
    } else {
        generate_row(workload, get_token_row_id(origin), out);
    }
}

WRITER(write_recv_scale_rows) {
    const struct workload *workload = &ref->plan.workload;
    struct row_origin origin = ref->plan.row_origins[row];
    if (has_payload(&ref->plan, row)) memset(out, 0, workload_get_scale_bytes(workload));
    if (!has_token(&ref->plan, row)) return;
    if (workload->quantize)
        quantize_token(ref, origin, nullptr, out);
    else
        generate_scales(workload, origin.src_rank, origin.token, out);
}

/* A row of this array is one 32-bit word of every row in a segment, or in the whole packed
 * output. */
WRITER(write_recv_scale_columns) {
    const struct plan *plan = &ref->plan;
    size_t bytes = workload_get_scale_bytes(&plan->workload), word_count = bytes / 4;
    if (!ref->received_scales) {
        ref->received_scales = allocate_zeroed(plan->row_count, bytes);
        for (int64_t i = 0; i < plan->row_count; i++)
            write_recv_scale_rows(ref, i, ref->received_scales + i * bytes);
    }
    int64_t first_row = row / word_count * plan->capacity;
    for (int64_t i = first_row; i < first_row + plan->capacity; i++)
        if (has_payload(plan, i))
            memcpy((uint32_t *)out + (i - first_row),
                   ref->received_scales + i * bytes + row % word_count * 4, 4);
}

WRITER(write_recv_indices) {
    const struct plan *plan = &ref->plan;
    if (write_padding(plan, row, out, 0xFF, plan->workload.topk * get_index_bytes(plan))) return;
    struct topk_entries entries =
        plan_get_topk_entries(plan, plan->row_origins[row].src_rank, plan->row_origins[row].token);
    for (int entry = 0; entry < plan->workload.topk; entry++)
        store_index(plan, out, entry,
                    entries.ranks[entry] == plan->rank ? entries.experts[entry] - plan->first_expert
                                                       : -1);
}

WRITER(write_recv_weights) {
    const struct plan *plan = &ref->plan;
    if (write_padding(plan, row, out, 0, get_weights_per_row(plan) * sizeof(float))) return;
    struct row_origin origin = plan->row_origins[row];
    struct topk_entries entries = plan_get_topk_entries(plan, origin.src_rank, origin.token);
    for (int i = 0; i < get_weights_per_row(plan); i++) {
        int entry = is_by_expert(plan) ? origin.topk_index : i;
        float weight =
            workload_get_route_weight(&plan->workload, origin.src_rank, origin.token, entry);
        ((float *)out)[i] = entries.ranks[entry] == plan->rank ? weight : 0;
    }
}

WRITER(write_recv_sources) {
    int32_t source[] = {ref->plan.row_origins[row].src_rank, ref->plan.row_origins[row].token};
    if (!write_padding(&ref->plan, row, out, 0xFF, sizeof source))
        memcpy(out, source, sizeof source);
}

WRITER(write_weight_grads) {
    const struct plan *plan = &ref->plan;
    if (!has_token(plan, row)) return;
    generate_values(ref, get_token_row_id(plan->row_origins[row]), ref->values);
    generate_values(ref, get_result_row_id(plan, SOURCE_FORWARD_ROWS, row), ref->partial_sum);
    *(float *)out = compute_ordered_dot(plan->workload.type, ref->values, ref->partial_sum,
                                        plan->workload.hidden);
}

/* ---- Combine ---- */

static void add_row(struct reference *ref, float *sums, float weight, struct row_id id) {
    generate_values(ref, id, ref->values);
    reference_accumulate(sums, weight, ref->values, ref->plan.workload.hidden);
}

/* Adds an expert's row that is transferred as it is. */
static void add_returned_row(struct reference *ref, float *sums, float weight, struct row_id id) {
    const struct workload *workload = &ref->plan.workload;
    if (!workload->combine_quantize) {
        add_row(ref, sums, weight, id);
        return;
    }
    generate_values(ref, id, ref->values);
    accumulate_quantized(workload->combine_quantize, sums, weight, ref->values, workload->hidden);
}

#define FOR_EACH_DST_RANK(dst_rank, plan, entries, node) \
    for (int dst_rank = -1;                              \
         (dst_rank = find_next_dst_rank(plan, entries, node, dst_rank + 1)) >= 0;)

static void add_rounded(struct reference *ref, float *sums, float *values) {
    const struct workload *workload = &ref->plan.workload;
    if (workload->combine_quantize) {
        accumulate_quantized(workload->combine_quantize, sums, 1, values, workload->hidden);
        return;
    }
    reference_narrow(workload_get_combine_type(workload), values, ref->scratch_row,
                     workload->hidden);
    reference_widen(workload_get_combine_type(workload), ref->scratch_row, values,
                    workload->hidden);
    reference_accumulate(sums, 1, values, workload->hidden);
}

static void add_partial_sum(struct reference *ref, float *sums, int dst_rank, int token,
                            const struct topk_entries *entries) {
    const struct plan *plan = &ref->plan;
    const struct workload *workload = &plan->workload;
    struct row_id id = {SOURCE_EXPERT_ROWS, plan->rank, token, dst_rank};
    if (!is_by_expert(plan)) { /* a single row needs no rounding */
        add_returned_row(ref, sums, 1, id);
        return;
    }
    memset(ref->partial_sum, 0, workload->hidden * sizeof(float));
    for (int entry = 0; entry < workload->topk; entry++) {
        id.variant = find_row_entry(plan, entries, entry);
        if (entries->ranks[entry] == dst_rank &&
            !workload_is_entry_skipped(workload, plan->rank, token, entry))
            add_row(ref, ref->partial_sum,
                    workload_get_combine_weight(workload, plan->rank, token, entry), id);
    }
    add_rounded(ref, sums, ref->partial_sum);
}

static void add_node_sum(struct reference *ref, int node, int token,
                         const struct topk_entries *entries) {
    const struct plan *plan = &ref->plan;
    bool has_node_sum =
        plan->workload.combine_quantize ? node != plan->rank_nodes[plan->rank] : plan->sums_by_node;
    float *sums = has_node_sum ? ref->node_sum : ref->total;
    if (has_node_sum) memset(sums, 0, plan->workload.hidden * sizeof(float));
    FOR_EACH_DST_RANK (dst_rank, plan, entries, node) {
        add_partial_sum(ref, sums, dst_rank, token, entries);
    }
    if (has_node_sum) add_rounded(ref, ref->total, sums);
}

static void add_rows_in_topk_order(struct reference *ref, int token,
                                   const struct topk_entries *entries) {
    const struct plan *plan = &ref->plan;
    for (int entry = 0; entry < plan->workload.topk; entry++) {
        int dst_rank = entries->ranks[entry];
        if (dst_rank < 0 || workload_is_entry_skipped(&plan->workload, plan->rank, token, entry) ||
            (!is_by_expert(plan) && has_entry_on_rank(entries, entry, dst_rank)))
            continue;
        int variant = is_by_expert(plan) ? find_row_entry(plan, entries, entry) : dst_rank;
        add_returned_row(ref, ref->total,
                         workload_get_combine_weight(&plan->workload, plan->rank, token, entry),
                         (struct row_id){SOURCE_EXPERT_ROWS, plan->rank, token, variant});
    }
}

WRITER(write_combined) {
    const struct plan *plan = &ref->plan;
    const struct workload *workload = &plan->workload;
    struct topk_entries entries = plan_get_topk_entries(plan, plan->rank, row);
    memset(ref->total, 0, workload->hidden * sizeof(float));
    for (int i = 0; i < ARRAY_SIZE(workload->bias); i++)
        if (workload->bias[i])
            add_row(ref, ref->total, 1, (struct row_id){SOURCE_BIAS, plan->rank, row, i});
    if (workload->single_reduction || (workload->combine_quantize && workload->is_combine_split &&
                                       workload->weighting == ferryGivenWeights))
        add_rows_in_topk_order(ref, row, &entries);
    else
        for (int node = 0; node < plan->node_count; node++) add_node_sum(ref, node, row, &entries);
    for (int i = 0; plan->has_failed && i < workload->hidden; i++) ref->total[i] = NAN;
    reference_narrow(workload_get_combine_type(workload), ref->total, out, workload->hidden);
}

WRITER(write_token_weights) {
    const struct plan *plan = &ref->plan;
    const struct workload *workload = &plan->workload;
    struct topk_entries entries = plan_get_topk_entries(plan, plan->rank, row);
    for (int entry = 0; entry < workload->topk; entry++) {
        float sum = 0;
        for (int node = 0; node < plan->node_count; node++) {
            float node_sum = 0;
            FOR_EACH_DST_RANK (dst_rank, plan, &entries, node) {
                struct row_id id = {SOURCE_ROW_WEIGHTS, plan->rank, row,
                                    is_by_expert(plan) ? entry : dst_rank};
                if (!is_by_expert(plan) || entries.ranks[entry] == dst_rank)
                    node_sum +=
                        workload_get_row_weight(workload, id, is_by_expert(plan) ? 0 : entry);
            }
            sum += node_sum;
        }
        ((float *)out)[entry] = sum;
        if (plan->has_failed) ((int32_t *)out)[entry] = INT32_MAX; /* the canonical NaN */
    }
}

/* ---- Array shapes ---- */

int64_t get_scale_column_stride(const struct plan *plan) {
    return plan->workload.sends_scale_columns ? plan->token_count + 3 : 0;
}

static struct array make_scalar_array(const char *name, int64_t row_count, size_t column_count,
                                      size_t element_bytes, row_writer *writer) {
    return (struct array){name,          row_count,     column_count * element_bytes,
                          element_bytes, element_bytes, .write_expected = writer};
}

static struct array make_payload_array(const char *name, int64_t row_count, size_t bytes,
                                       ferryDataType_t type, row_writer *writer) {
    return (struct array){
        name, row_count, bytes, MAX(get_row_byte_count(type, 1), 1), 16, .write_expected = writer};
}

static struct array make_scale_array(const char *name, int64_t row_count, size_t bytes,
                                     row_writer *writer) {
    size_t element_bytes = bytes % 4 ? 1 : 4;
    return make_scalar_array(name, row_count, bytes / element_bytes, element_bytes, writer);
}

static void describe_count(const struct plan *plan, struct array *arrays) {
    arrays[TOKENS_PER_RANK] =
        make_scalar_array("tokensPerRank", plan->rank_count, 1, 4, write_tokens_per_rank);
    arrays[TOKENS_PER_NODE] =
        make_scalar_array("tokensPerNode", plan->node_count, 1, 4, write_tokens_per_node);
    arrays[TOKENS_PER_EXPERT] = make_scalar_array("tokensPerExpert", plan->workload.expert_count, 1,
                                                  4, write_tokens_per_expert);
    arrays[TOKEN_IN_RANK] = make_scalar_array("tokenInRank", plan->token_count, plan->rank_count, 1,
                                              write_token_in_rank);
    arrays[RECV_PER_RANK] =
        make_scalar_array("recvPerRank", plan->rank_count, 1, 4, write_recv_per_rank);
    arrays[RECV_PER_EXPERT] =
        make_scalar_array("recvPerExpert", plan->local_expert_count, 1, 4, write_recv_per_expert);
    arrays[RECV_CAPACITY] = make_scalar_array("recvCapacity", 1, 1, 4, write_recv_capacity);
}

static void describe_scales(const struct plan *plan, struct array *arrays) {
    const struct workload *workload = &plan->workload;
    int recv_scale_bytes = workload_get_scale_bytes(workload);
    if (workload->sends_scale_columns && plan->token_count)
        arrays[SCALES] = make_scalar_array("scales", workload->scale_bytes / 4,
                                           get_scale_column_stride(plan), 4, write_scale_columns);
    else
        arrays[SCALES] =
            make_scale_array("scales", plan->token_count, workload->scale_bytes, write_scale_rows);
    if (workload->global_scale)
        arrays[GLOBAL_SCALE] = make_scalar_array("globalScale", 1, 1, 4, write_global_scale);
    if (workload->column_major_scales)
        arrays[RECV_SCALES] = make_scalar_array(
            "recvScales",
            (int64_t)(workload->strided ? plan->segment_count : 1) * (recv_scale_bytes / 4),
            roundup(plan->capacity, 4), 4, write_recv_scale_columns);
    else
        arrays[RECV_SCALES] = make_scale_array("recvScales", plan->row_count, recv_scale_bytes,
                                               write_recv_scale_rows);
}

static void describe_dispatch(const struct plan *plan, struct array *arrays) {
    const struct workload *workload = &plan->workload;
    size_t token_bytes = get_row_byte_count(workload->type, workload->hidden);
    arrays[INDICES] = make_scalar_array("indices", plan->token_count, workload->topk,
                                        get_index_bytes(plan), write_indices);
    if (workload->placement)
        arrays[PLACEMENT_TABLE] = make_scalar_array(
            "placement.table", workload->placement->expert_count + 1 + workload->expert_count, 1, 4,
            write_placement_table);
    if (workload->weights == WEIGHTS_GIVEN)
        arrays[WEIGHTS] =
            make_scalar_array("weights", plan->token_count, workload->topk, 4, write_weights);
    arrays[TOKENS] = make_payload_array("dispatch's tokens", plan->token_count, token_bytes,
                                        workload->type, write_tokens);
    arrays[RECV_ROWS] =
        make_payload_array("recvRows", plan->row_count, workload_get_payload_bytes(workload),
                           workload->quantize ? ferryFloat8 : workload->type, write_recv_rows);
    if (!workload->merges_duplicates)
        arrays[RECV_WEIGHTS] = make_scalar_array("recvWeights", plan->row_count,
                                                 get_weights_per_row(plan), 4, write_recv_weights);
    if (!workload->omits_sources) {
        arrays[RECV_SOURCES] =
            make_scalar_array("recvSources", plan->row_count, 2, 4, write_recv_sources);
        arrays[RECV_SOURCES].alignment = 8;
    }
    arrays[RECV_COUNTS] =
        make_scalar_array("recvCounts", plan->segment_count, 1, 4, write_recv_counts);
    arrays[RECV_OFFSETS] =
        make_scalar_array("recvOffsets", plan->segment_count + 1, 1, 4, write_recv_offsets);
    arrays[RECV_ENDS] = make_scalar_array("recvEnds", plan->segment_count, 1, 4, write_recv_ends);
    if (is_by_expert(plan)) {
        arrays[EXPERT_TOTALS_INT32] = make_scalar_array(
            "expertTotalsInt32", plan->local_expert_count, 1, 4, write_final_totals_int32);
        arrays[EXPERT_TOTALS_INT32].write_initial = write_initial_totals_int32;
        arrays[EXPERT_TOTALS] =
            make_scalar_array("expertTotals", plan->local_expert_count, 1, 8, write_final_totals);
        arrays[EXPERT_TOTALS].write_initial = write_initial_totals;
    } else {
        arrays[RECV_INDICES] = make_scalar_array("recvIndices", plan->row_count, workload->topk,
                                                 get_index_bytes(plan), write_recv_indices);
    }
    if (workload->backward) {
        arrays[FORWARD_ROWS] = make_payload_array("forwardRows", plan->row_count, token_bytes,
                                                  workload->type, write_forward_rows);
        arrays[WEIGHT_GRADS] =
            make_scalar_array("weightGrads", plan->row_count, 1, 4, write_weight_grads);
        arrays[WEIGHT_GRADS].accepts_any_nan = true;
    }
}

static void describe_combine(const struct plan *plan, struct array *arrays) {
    const struct workload *workload = &plan->workload;
    ferryDataType_t type = workload_get_combine_type(workload);
    size_t bytes = workload_get_combine_bytes(workload);
    arrays[EXPERT_ROWS] =
        make_payload_array("combine's rows", plan->row_count, bytes, type, write_expert_rows);
    arrays[COMBINED] =
        make_payload_array("combine's tokens", plan->token_count, bytes, type, write_combined);
    if (workload->bias[0])
        arrays[BIAS_0] =
            make_payload_array("bias[0]", plan->token_count, bytes, type, write_bias_0);
    if (workload->bias[1])
        arrays[BIAS_1] =
            make_payload_array("bias[1]", plan->token_count, bytes, type, write_bias_1);
    if (workload->weighting == ferryGivenWeights)
        arrays[GIVEN_WEIGHTS] = make_scalar_array("combine's weights", plan->token_count,
                                                  workload->topk, 4, write_given_weights);
    if (workload->weighting == ferryGivenWeights && workload->skips_entries)
        arrays[COMBINE_INDICES] =
            make_scalar_array("combine's indices", plan->token_count, workload->topk,
                              get_index_bytes(plan), write_combine_indices);
    if (workload->sum_weights) {
        arrays[ROW_WEIGHTS] = make_scalar_array("rowWeights", plan->row_count,
                                                get_weights_per_row(plan), 4, write_row_weights);
        arrays[TOKEN_WEIGHTS] = make_scalar_array("tokenWeights", plan->token_count, workload->topk,
                                                  4, write_token_weights);
    }
}

void reference_create(struct reference *ref, const struct workload *workload, int rank,
                      int rank_count, const uint16_t *rank_nodes) {
    *ref = (struct reference){
        .scratch_row = allocate_zeroed(MAX(workload->hidden, workload->scale_bytes), sizeof(float)),
        .values = allocate_zeroed(workload->hidden, sizeof(float)),
        .partial_sum = allocate_zeroed(workload->hidden, sizeof(float)),
        .node_sum = allocate_zeroed(workload->hidden, sizeof(float)),
        .total = allocate_zeroed(workload->hidden, sizeof(float)),
    };
    plan_create(&ref->plan, workload, rank, rank_count, rank_nodes);
    if (workload->calls_count) describe_count(&ref->plan, ref->arrays);
    describe_dispatch(&ref->plan, ref->arrays);
    describe_scales(&ref->plan, ref->arrays);
    describe_combine(&ref->plan, ref->arrays);
    for (int input = INDICES; input <= BIAS_1; input++)
        ref->arrays[input].write_initial = ref->arrays[input].write_expected;
}

void reference_destroy(struct reference *ref) {
    plan_destroy(&ref->plan);
    free(ref->scratch_row);
    free(ref->values);
    free(ref->partial_sum);
    free(ref->node_sum);
    free(ref->total);
    free(ref->received_scales);
}
