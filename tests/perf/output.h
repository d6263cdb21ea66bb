/* ferry-perf's table and JSON. Only rank 0 prints. */
#pragma once
#include "options.h"
#include "tests/support/job.h"

enum { DISPATCH, COMBINE, OPERATION_COUNT };

/* Byte counts are summed over all ranks. token_bytes and link_bytes count payload and scales. */
struct operation_result {
    double time_us;
    double token_bytes;         /* each token once */
    double link_bytes;          /* each token once per remote destination rank */
    double min_bytes;           /* minimum bytes read plus written */
    double staged_bytes;        /* additional bytes for the transfer path's staging */
    double net_bytes, net_rows; /* from the library's counters, including metadata */
};

struct result {
    int token_count, iterations;
    double row_count;          /* received on all ranks, without padding */
    double max_rank_row_count; /* on the busiest rank of each batch */
    struct operation_result operations[OPERATION_COUNT];
    double round_trip_us; /* a dispatch and a combine, alternating */
    double barrier_us;
    double copy_rate;    /* bytes read plus written in a microsecond */
    int64_t creation_ms; /* of the group, on rank 0 */
    int64_t mismatch_count;
};

/* These two are collective, and require rank->group. The header includes the ranks. */
void print_ranks(struct rank *rank);
void print_header(struct rank *rank, const struct options *options, double copy_rate);

/* Continues a JSON object with the fields that describe the run. */
void print_setup_fields(const struct rank *rank, const struct options *options);

void print_result(const struct rank *rank, const struct options *options,
                  const struct result *result);
