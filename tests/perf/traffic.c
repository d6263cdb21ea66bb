/* Derives a timed loop's memory and link traffic from the routing plans of its batches. */
#include "traffic.h"

#include <sys/param.h>

/* A rank token is a token counted once per destination rank. A multi-entry token is a rank token
 * with several rows on that rank. */
struct row_counts {
    int64_t row_count, padding_count, rank_tokens, multi_entry_tokens;
    int64_t remote_rank_tokens, remote_multi_entry_tokens;
};

static void count_multi_entry_tokens(const struct plan *plan, struct row_counts *counts) {
    for (int token = 0; token < plan->token_count; token++) {
        struct topk_entries entries = plan_get_topk_entries(plan, plan->rank, token);
        for (int entry = 0; entry < plan->workload.topk; entry++) {
            int dst_rank = entries.ranks[entry], earlier_count = 0;
            for (int i = 0; i < entry; i++) earlier_count += entries.ranks[i] == dst_rank;
            if (dst_rank < 0 || earlier_count != 1) continue;
            counts->multi_entry_tokens++;
            counts->remote_multi_entry_tokens += dst_rank != plan->rank;
        }
    }
}

static void count_rows(const struct plan *plan, struct row_counts *counts) {
    for (int64_t row = 0; row < plan->row_count; row++) {
        counts->row_count += plan->row_origins[row].src_rank >= 0;
        counts->padding_count += plan->row_origins[row].src_rank == ROW_PADDING;
    }
    for (int peer = 0; peer < plan->rank_count; peer++) {
        counts->rank_tokens += plan->sent_per_rank[peer];
        if (peer != plan->rank) counts->remote_rank_tokens += plan->sent_per_rank[peer];
    }
    if (plan->workload.layout == ferryByExpert) count_multi_entry_tokens(plan, counts);
}

static double get_batch_mean(const struct timed_loop *loop, int64_t local_count) {
    return (double)rank_sum(loop->rank, local_count) / loop->batch_count;
}

static int64_t get_max_count(struct rank *rank, int64_t count) {
    int64_t counts[FERRY_MAX_RANKS];
    rank_allgather(rank, &count, counts, sizeof count);
    for (int peer = 0; peer < rank->rank_count; peer++) count = MAX(count, counts[peer]);
    return count;
}

void count_traffic(const struct timed_loop *loop, struct result *result) {
    struct row_counts local = {};
    for (int set = 0; set < loop->batch_count; set++) {
        int64_t earlier_row_count = local.row_count;
        count_rows(&loop->batches[set]->reference.plan, &local);
        result->max_rank_row_count +=
            (double)get_max_count(loop->rank, local.row_count - earlier_row_count) /
            loop->batch_count;
    }
    double row_count = get_batch_mean(loop, local.row_count),
           padding_count = get_batch_mean(loop, local.padding_count);
    double rank_tokens = get_batch_mean(loop, local.rank_tokens),
           multi_entry_tokens = get_batch_mean(loop, local.multi_entry_tokens);
    double remote_rank_tokens = get_batch_mean(loop, local.remote_rank_tokens);
    double remote_multi_entry_tokens = get_batch_mean(loop, local.remote_multi_entry_tokens);

    const struct reference *reference = &loop->batches[0]->reference;
    const struct array *arrays = reference->arrays;
    const struct workload *workload = &reference->plan.workload;
    double token_count = (double)workload->token_count * loop->rank->rank_count;
    double input_bytes = arrays[TOKENS].row_bytes + workload->scale_bytes +
                         arrays[INDICES].row_bytes + arrays[WEIGHTS].row_bytes;
    double sent_bytes = workload_get_payload_bytes(workload) + workload_get_scale_bytes(workload);
    double recv_bytes =
        sent_bytes + arrays[RECV_INDICES].row_bytes + arrays[RECV_WEIGHTS].row_bytes;
    double combine_bytes = workload_get_combine_bytes(workload),
           returned_bytes = workload_get_returned_bytes(workload);

    /* A row that passes through a mailbox is written and read once more, and so is one that waits
     * for its weight. A multi-entry token that was sent directly is read once more, to be copied.
     * Eager sends and forwarders stage more than this, so their estimate is too low. */
    enum memory_policy memory =
        loop->split_outputs & DISPATCH_OUTPUTS ? MEMORY_USER : workload->memory;
    bool is_combine_direct = workload->memory == MEMORY_ARENA &&
                             !(loop->split_outputs & COMBINE_OUTPUTS) &&
                             !workload->combine_quantize;
    double dispatch_staged_rows = (memory == MEMORY_USER ? 2 * remote_rank_tokens : 0) +
                                  (workload->backward      ? 2 * rank_tokens
                                   : memory == MEMORY_USER ? 0
                                                           : multi_entry_tokens);
    double combine_staged_rows =
        2 * (is_combine_direct ? remote_multi_entry_tokens : remote_rank_tokens);
    result->row_count = row_count;
    result->operations[DISPATCH] = (struct operation_result){
        .token_bytes = token_count * sent_bytes,
        .link_bytes = remote_rank_tokens * sent_bytes,
        .min_bytes = token_count * input_bytes + (row_count + padding_count) * recv_bytes +
                     row_count * arrays[FORWARD_ROWS].row_bytes,
        .staged_bytes = dispatch_staged_rows * sent_bytes,
    };
    result->operations[COMBINE] = (struct operation_result){
        .token_bytes = token_count * returned_bytes,
        .link_bytes = remote_rank_tokens * returned_bytes,
        .min_bytes = (token_count + row_count) * combine_bytes,
        .staged_bytes = combine_staged_rows * returned_bytes,
    };
}
