/* Ranks as processes, groups from NCCL communicators, and small tests for compute-sanitizer. */
#include "cases.h"

/* Few calls of each kind, since a call takes milliseconds when processes share a GPU. */
static void test_smoke(struct rank *rank) {
    struct workload_list workloads = {};
    struct workload workload = get_default_workload();
    workload.calls_count = workload.sum_weights = workload.bias[0] = workload.has_duplicates = true;
    workload.expert_count = 1024;
    workload.token_count = 57;
    add_workload_variants(&workloads, workload);

    workload.expert_count = 8;
    add_backward_and_quantized_workloads(&workloads, workload);
    run_unsplit_and_split(rank, workloads, 0);
}

static const struct test_case processes[] = {
    TEST_CASE(test_smoke, 2),
    TEST_CASE(test_smoke, 5),
};

RUN_ON(shm, processes)
RUN_INTERNODE(shm, processes)

static const struct test_case blocking[] = {TEST_CASE(test_smoke, 3, .bootstrap = BOOTSTRAP_NCCL)};
static const struct test_case nonblocking[] = {
    TEST_CASE(test_smoke, 2, .bootstrap = BOOTSTRAP_NCCL_NONBLOCKING)};
static const struct test_case comm_init_all[] = {
    TEST_CASE(test_smoke, RANK_PER_GPU, .bootstrap = BOOTSTRAP_NCCL)};

RUN_ON(nccl, blocking)
RUN_ON(nccl, nonblocking)
RUN_ON(cuda, comm_init_all)

static void test_many_experts_on_few_sms(struct rank *rank) {
    struct workload_list workloads = {};
    struct workload workload = get_default_workload();
    workload.expert_count = 1024;
    workload.calls_count = true;
    add_workload(&workloads, apply_layout(workload, 1));
    run_workloads(rank, (ferryConfig_t){.sms = (const int[]){1, 2, 7}[rank->id]}, &workloads);
}

/* Short enough for compute-sanitizer, which cannot follow forked ranks. */
static const struct test_case memcheck[] = {TEST_CASE(test_smoke, 1), TEST_CASE(test_smoke, 3),
                                            TEST_CASE(test_many_experts_on_few_sms, 3)};

RUN_ON(cuda, memcheck)
RUN_INTERNODE(cuda, memcheck)
