/* See link_rates.h. Every rank is one expert, so a token's index is its destination rank. */
#include "link_rates.h"

#include <math.h>
#include <stdlib.h>
#include <sys/param.h>

#include "tests/support/report.h"
#include "timing.h"

enum { SAMPLE_COUNT = 4 };

struct transfer {
    struct rank *rank;
    int capacity; /* in rows, of every array */
    ferryRoute_t route;
    ferryDispatchArgs_t dispatch;
    int32_t *host_indices;
};

static size_t get_row_bytes(int hidden) {
    return 2 * (size_t)hidden;
}

static int get_capacity(const struct rank *rank, struct transfer_size size) {
    return MAX(size.row_count, rank->rank_count);
}

size_t get_link_arena_bytes(const struct rank *rank, struct transfer_size size) {
    return roundup(get_capacity(rank, size) * get_row_bytes(size.hidden), 256);
}

static struct transfer transfer_create(struct rank *rank, struct transfer_size size) {
    int capacity = get_capacity(rank, size);
    struct transfer transfer = {
        .rank = rank,
        .capacity = capacity,
        .route = {.size = sizeof transfer.route,
                  .tokens = capacity,
                  .topk = 1,
                  .experts = rank->rank_count,
                  .capacity = capacity},
        .dispatch = {.size = sizeof transfer.dispatch,
                     .hidden = size.hidden,
                     .indexType = ferryInt32},
        .host_indices = allocate_zeroed(capacity, sizeof(int32_t)),
    };
    size_t bytes = capacity * get_row_bytes(size.hidden);
    CHECK_SUCCESS(ferryRouteGetBytes(rank->group, &transfer.route, &transfer.route.tableBytes));
    CHECK_SUCCESS(ferryMemAlloc(rank->group, bytes, &transfer.dispatch.recvRows));
    transfer.route.table = rank->device->allocate(transfer.route.tableBytes, false);
    transfer.dispatch.indices = rank->device->allocate(capacity * sizeof(int32_t), false);
    transfer.dispatch.tokens = rank->device->allocate(bytes, false);
    rank->device->fill((void *)transfer.dispatch.tokens, POISON, bytes, rank->stream);
    return transfer;
}

static void transfer_destroy(struct transfer *transfer) {
    const struct device *device = transfer->rank->device;
    CHECK_SUCCESS(ferryMemFree(transfer->rank->group, transfer->dispatch.recvRows));
    device->release(transfer->route.table, transfer->route.tableBytes, false);
    device->release((void *)transfer->dispatch.indices, transfer->capacity * sizeof(int32_t),
                    false);
    device->release((void *)transfer->dispatch.tokens,
                    transfer->capacity * get_row_bytes(transfer->dispatch.hidden), false);
    free(transfer->host_indices);
}

/* Collective. Sends `row_count` rows along host_indices, and returns this rank's shortest time in
 * microseconds. A rank's dispatch ends with its own transfers, whatever the other ranks' do. */
static double time_transfer(struct transfer *transfer, int row_count, int sample_count) {
    struct rank *rank = transfer->rank;
    transfer->route.tokens = row_count;
    rank->device->copy((void *)transfer->dispatch.indices, transfer->host_indices,
                       transfer->capacity * sizeof(int32_t), rank->stream);
    struct event_timer timer = event_timer_create(rank);
    synchronize_ranks(rank);
    double min_time_us = INFINITY;
    for (int sample = 0; sample < sample_count; sample++) {
        CHECK_SUCCESS(ferryBarrier(rank->group, 1, nullptr, rank->stream));
        event_timer_start(&timer);
        CHECK_SUCCESS(
            ferryDispatch(rank->group, &transfer->route, &transfer->dispatch, rank->stream));
        min_time_us = fmin(min_time_us, event_timer_stop(&timer));
        CHECK_SUCCESS(ferryGroupGetAsyncError(rank->group));
    }
    event_timer_destroy(&timer);
    return min_time_us;
}

/* After a row has been sent to every rank, the counters show which remote ranks are forwarders. */
static struct link_list find_links(struct transfer *transfer) {
    struct rank *rank = transfer->rank;
    int rank_count = rank->rank_count;
    for (int peer = 0; peer < rank_count; peer++) transfer->host_indices[peer] = peer;
    time_transfer(transfer, rank_count, 1);

    uint8_t local_kinds[FERRY_MAX_RANKS], *kinds = allocate_zeroed(rank_count, rank_count);
    int link_count = 0;
    for (int peer = 0; peer < rank_count; peer++) {
        ferryLink_t kind;
        CHECK_SUCCESS(ferryGroupGetLink(rank->group, peer, &kind));
        bool is_indirect = kind == ferryLinkNetwork && !rank_get_counters(rank, peer).networkRows;
        local_kinds[peer] = is_indirect ? ferryLinkSelf : kind;
        link_count += local_kinds[peer] != ferryLinkSelf;
    }
    rank_allgather(rank, local_kinds, kinds, rank_count);
    struct link_list list = {.links =
                                 allocate_zeroed(rank_sum(rank, link_count), sizeof *list.links)};
    for (int src_rank = 0; src_rank < rank_count; src_rank++)
        for (int dst_rank = 0; dst_rank < rank_count; dst_rank++)
            if (kinds[src_rank * rank_count + dst_rank] != ferryLinkSelf)
                list.links[list.count++] = (struct link_rate){
                    src_rank, dst_rank, .kind = kinds[src_rank * rank_count + dst_rank]};
    free(kinds);
    return list;
}

/* Greedy edge coloring. A link shares a rank with fewer than 4 * rank_count others, which bounds
 * the result: the number of rounds. */
static int assign_rounds(struct link_list list, int rank_count) {
    int round_count = 0;
    bool (*is_busy)[4 * FERRY_MAX_RANKS] = allocate_zeroed(rank_count, sizeof *is_busy);
    for (struct link_rate *link = list.links; link < list.links + list.count; link++) {
        while (is_busy[link->src_rank][link->round] || is_busy[link->dst_rank][link->round])
            link->round++;
        is_busy[link->src_rank][link->round] = is_busy[link->dst_rank][link->round] = true;
        round_count = MAX(round_count, link->round + 1);
    }
    free(is_busy);
    return round_count;
}

static void measure_round(struct transfer *transfer, struct link_list list, int round,
                          int row_count) {
    struct rank *rank = transfer->rank;
    int dst_rank = -1;
    for (const struct link_rate *link = list.links; link < list.links + list.count; link++)
        if (link->round == round && link->src_rank == rank->id) dst_rank = link->dst_rank;
    for (int row = 0; row < row_count; row++) transfer->host_indices[row] = dst_rank;
    double time_us = time_transfer(transfer, dst_rank < 0 ? 0 : row_count, SAMPLE_COUNT);
    double times_us[FERRY_MAX_RANKS],
        bytes = (double)row_count * get_row_bytes(transfer->dispatch.hidden);
    rank_allgather(rank, &time_us, times_us, sizeof time_us);
    for (struct link_rate *link = list.links; link < list.links + list.count; link++)
        if (link->round == round)
            link->gb_per_s =
                1e-3 * bytes / fmax(times_us[link->src_rank], times_us[link->dst_rank]);
}

struct link_list measure_links(struct rank *rank, struct transfer_size size) {
    struct transfer transfer = transfer_create(rank, size);
    struct link_list list = find_links(&transfer);
    int round_count = assign_rounds(list, rank->rank_count);
    for (int round = 0; round < round_count; round++)
        measure_round(&transfer, list, round, size.row_count);
    transfer_destroy(&transfer);
    return list;
}
