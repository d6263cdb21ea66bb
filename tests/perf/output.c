/* Formats ferry-perf's results as a table or as JSON lines. */
#include "output.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/support/report.h"

enum { LINE_BYTES = 512, NAME_BYTES = 128, LINK_KIND_COUNT = 16 };

static bool is_multi_node(const struct rank *rank) {
    return rank_get_group_info(rank).nodes > 1;
}

static void describe_rank(const struct rank *rank, char line[LINE_BYTES]) {
    int peer_counts[LINK_KIND_COUNT] = {};
    for (int peer = 0; peer < rank->rank_count; peer++) {
        ferryLink_t link;
        CHECK_SUCCESS(ferryGroupGetLink(rank->group, peer, &link));
        peer_counts[link % LINK_KIND_COUNT]++;
    }
    char host[NAME_BYTES] = "", device[NAME_BYTES];
    gethostname(host, sizeof host - 1);
    rank->device->describe(rank->gpu, device, sizeof device);
    int length = snprintf(line, LINE_BYTES, "node %d, pid %d on %s: %s",
                          rank_get_group_info(rank).node, getpid(), host, device);
    for (int link = ferryLinkSelf + 1; link < LINK_KIND_COUNT && length < LINE_BYTES; link++)
        if (peer_counts[link])
            length += snprintf(line + length, LINE_BYTES - length, "; %d by %s", peer_counts[link],
                               ferryGetLinkString(link));
}

static void print_job(const struct rank *rank) {
    const struct job *job = rank->job;
    printf("# ferry-perf %d.%d.%d: %d rank%s as %s, ", ferryGetVersion() / 10000,
           ferryGetVersion() / 100 % 100, ferryGetVersion() % 100, rank->rank_count,
           rank->rank_count > 1 ? "s" : "", job->use_processes ? "processes" : "threads");
    if (!job->gpu_count)
        printf("on the host backend");
    else if (has_shared_gpus(rank))
        printf("sharing %d GPU%s", rank->distinct_gpu_count,
               rank->distinct_gpu_count > 1 ? "s" : "");
    else
        printf("each with its own GPU");
    printf(", grouped by %s\n", rank->comm ? "NCCL communicators" : "an allgather callback");
    if (has_shared_gpus(rank))
        puts(job->use_processes
                 ? "# Processes are time-sliced on a GPU, so these times are not meaningful."
                 : "# Between ranks on one GPU, transfers use local memory, not a link.");
}

static void print_method(const struct rank *rank, const struct options *options, double copy_rate) {
    const struct workload *workload = &options->workload;
    printf("# Hidden %d, top-%d of %d experts, %s routing, seed %" PRIu64 "\n", workload->hidden,
           workload->topk, workload->expert_count, routing_names[workload->routing],
           workload->seed);
    printf("# Dispatch %s%s%s, combine %s%s%s; rows by %s, %s", type_names[workload->type],
           workload->quantize ? " to " : "",
           workload->quantize ? quantize_names[workload->quantize] : "",
           type_names[workload_get_combine_type(workload)],
           workload->combine_quantize ? " as " : "",
           workload->combine_quantize ? quantize_names[workload->combine_quantize] : "",
           layout_names[workload->layout], workload->strided ? "strided" : "packed");
    if (workload->alignment > 1) printf(" to %d", workload->alignment);
    printf(", in %s memory", memory_names[workload->memory]);
    if (workload->weighting == ferryGivenWeights) printf("; weights given at combine");
    if (options->spare_slot_count >= 0) printf("; %d spare slots", options->spare_slot_count);
    if (options->split_calls) printf("; split calls: %s", split_names[options->split_calls]);
    puts(options->cold ? "; caches evicted before each call" : "");
    ferryGroupInfo_t info = rank_get_group_info(rank);
    if (rank->job->gpu_count)
        printf("# %d SMs a rank, %s movers, %s\n", info.sms, info.bulkCopies ? "bulk" : "vector",
               options->eager ? "direct launches" : "CUDA graphs");
    printf("# Times are medians of %d loops. algbw: a rank's tokens; busbw: what it sends to or "
           "gets from others.\n",
           options->replay_count);
    if (is_multi_node(rank))
        puts("# network: rows of one dispatch, a rank's rate in each operation, and the time of a "
             "barrier.");
    printf(
        "# floor: the minimum memory traffic at the %.0f GB/s of a local copy (read plus written), "
        "over the time.\n",
        copy_rate / 1e3);
}

void print_ranks(struct rank *rank) {
    char local_line[LINE_BYTES] = "",
         (*lines)[LINE_BYTES] = allocate_zeroed(rank->rank_count, LINE_BYTES);
    describe_rank(rank, local_line);
    rank_allgather(rank, local_line, lines, LINE_BYTES);
    if (!rank->id) {
        print_job(rank);
        for (int peer = 0; peer < rank->rank_count; peer++)
            printf("#   rank %2d, %s\n", peer, lines[peer]);
    }
    free(lines);
}

void print_header(struct rank *rank, const struct options *options, double copy_rate) {
    if (options->json) return;
    print_ranks(rank);
    if (!rank->id) {
        print_method(rank, options, copy_rate);
        bool is_internode = is_multi_node(rank);
        printf("#\n"
               "#                    ------------- dispatch ------------"
               "  ------------- combine -------------%s%s\n"
               "#  tokens      rows        time    algbw    busbw  floor"
               "        time    algbw    busbw  floor%s%s   #wrong\n"
               "#  a rank    in all        (us)   (GB/s)   (GB/s)    (%%)"
               "        (us)   (GB/s)   (GB/s)    (%%)%s%s\n",
               options->round_trip ? "  round trip" : "",
               is_internode ? "  ------------- network -------------" : "",
               options->round_trip ? "        time" : "",
               is_internode ? "      rows dispatch  combine  barrier" : "",
               options->round_trip ? "        (us)" : "",
               is_internode ? "    in all   (GB/s)   (GB/s)     (us)" : "");
    }
}

static void print_row(const struct rank *rank, const struct options *options,
                      const struct result *result) {
    int rank_count = rank->rank_count;
    printf("%9d %9.0f", result->token_count, result->row_count);
    for (int i = 0; i < OPERATION_COUNT; i++) {
        const struct operation_result *operation = &result->operations[i];
        double to_gb_per_s = 1e-3 / rank_count / operation->time_us;
        printf(" %11.1f %8.2f %8.2f %6.1f", operation->time_us,
               operation->token_bytes * to_gb_per_s, operation->link_bytes * to_gb_per_s,
               100 * operation->min_bytes / result->copy_rate / operation->time_us);
    }
    if (options->round_trip) printf(" %11.1f", result->round_trip_us);
    if (is_multi_node(rank)) {
        printf(" %9.0f", result->operations[DISPATCH].net_rows);
        for (int i = 0; i < OPERATION_COUNT; i++)
            printf(" %8.2f", 1e-3 * result->operations[i].net_bytes / rank_count /
                                 result->operations[i].time_us);
        printf(" %8.1f", result->barrier_us);
    }
    if (options->check_count)
        printf(" %8" PRId64 "\n", result->mismatch_count);
    else
        printf(" %8s\n", "N/A");
}

static void print_text_field(const char *name, const char *text) {
    printf(", \"%s\": \"", name);
    for (const unsigned char *c = (const unsigned char *)text; *c; c++) {
        if (*c < ' ' || *c == '"' || *c == '\\')
            printf("\\u%04x", *c);
        else
            putchar(*c);
    }
    putchar('"');
}

static void print_flag_field(const char *name, bool flag) {
    printf(", \"%s\": %s", name, flag ? "true" : "false");
}

void print_setup_fields(const struct rank *rank, const struct options *options) {
    const struct workload *workload = &options->workload;
    char device[NAME_BYTES];
    rank->device->describe(rank->gpu, device, sizeof device);
    printf(", \"ranks\": %d, \"sms\": %d, \"hidden\": %d, \"experts\": %d, \"topk\": %d"
           ", \"align\": %d, \"seed\": %" PRIu64,
           rank->rank_count, rank_get_group_info(rank).sms, workload->hidden,
           workload->expert_count, workload->topk, workload->alignment ? workload->alignment : 1,
           workload->seed);
    if (options->spare_slot_count >= 0) printf(", \"replicas\": %d", options->spare_slot_count);
    print_text_field("dtype", type_names[workload->type]);
    print_text_field("quantize", quantize_names[workload->quantize]);
    print_text_field("combine_quantize", quantize_names[workload->combine_quantize]);
    print_text_field("layout", layout_names[workload->layout]);
    print_text_field("memory", memory_names[workload->memory]);
    print_text_field("routing", routing_names[workload->routing]);
    print_flag_field("strided", workload->strided);
    print_text_field("weights_at", weights_at_names[workload->weighting == ferryGivenWeights]);
    print_text_field("split_calls", split_names[options->split_calls]);
    print_flag_field("split", options->split_calls);
    print_flag_field("cold", options->cold);
    print_flag_field("backward", options->backward);
    print_flag_field("eager", options->eager);
    print_flag_field("procs", rank->job->use_processes);
    print_text_field("backend", rank->job->gpu_count ? "cuda" : "host");
    print_text_field("device", device);
}

static void print_json_object(const struct rank *rank, const struct options *options,
                              const struct result *result) {
    const struct operation_result *dispatch = &result->operations[DISPATCH];
    const struct operation_result *combine = &result->operations[COMBINE];
    printf("{\"tokens\": %d, \"dispatch_us\": %.2f, \"combine_us\": %.2f, \"floor_us\": %.2f"
           ", \"rows\": %.0f, \"link_bytes\": %.0f",
           result->token_count, dispatch->time_us, combine->time_us,
           (dispatch->min_bytes + combine->min_bytes) / result->copy_rate, result->row_count,
           dispatch->link_bytes + combine->link_bytes);
    printf(", \"max_rank_rows\": %.0f", result->max_rank_row_count);
    printf(", \"staging_us\": %.2f",
           (dispatch->staged_bytes + combine->staged_bytes) / result->copy_rate);
    printf(", \"nodes\": %d, \"net_rows\": %.0f, \"net_bytes\": %.0f, \"dispatch_net_bytes\": %.0f",
           rank_get_group_info(rank).nodes, dispatch->net_rows,
           dispatch->net_bytes + combine->net_bytes, dispatch->net_bytes);
    printf(", \"dispatch_link_bytes\": %.0f, \"barrier_us\": %.2f", dispatch->link_bytes,
           result->barrier_us);
    if (options->round_trip) printf(", \"round_trip_us\": %.2f", result->round_trip_us);
    if (options->check_count)
        printf(", \"wrong\": %" PRId64, result->mismatch_count);
    else
        printf(", \"wrong\": null");
    printf(", \"copy_gb_per_s\": %.1f, \"iterations\": %d", result->copy_rate / 1e3,
           result->iterations);
    printf(", \"create_ms\": %" PRId64, result->creation_ms);
    print_setup_fields(rank, options);
    puts("}");
}

void print_result(const struct rank *rank, const struct options *options,
                  const struct result *result) {
    if (rank->id) return;
    if (options->json)
        print_json_object(rank, options, result);
    else
        print_row(rank, options, result);
    fflush(stdout);
}
