/* Fault injection in group creation: after a failure on one rank, every rank returns an error
 * promptly and nothing leaks. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "cases.h"
#include "resource_snapshot.h"
#include "util/clock.h"

/* Half of the minimum timeout of group creation. */
enum { MAX_CREATION_MS = 5000 };

/* This rank has a peer on its node and, with several nodes, both connects and accepts. */
enum { FAULTY_RANK = 1 };

static const ferryConfig_t small_config = {.arenaBytes = MIB, .mailboxBytes = (size_t)16 * KIB};

static void use_and_destroy_group(struct rank *rank) {
    struct workload workload = get_default_workload();
    workload.token_count = 4;
    run_round_trip(rank, workload);
    rank_destroy_group(rank);
}

/* The first group loads shared libraries, which stay loaded. */
static struct resource_snapshot warm_up(struct rank *rank) {
    begin_resource_tracking(rank);
    create_test_group(rank, small_config);
    EXPECT(get_allocation_counts().heap_blocks > 0 && get_allocation_counts().mapped_bytes > 0);
    use_and_destroy_group(rank);
    return take_resource_snapshot(rank);
}

struct attempt {
    ferryResult_t result;
    int64_t elapsed_ms;
    bool was_injected;
};

static struct attempt try_create_group(struct rank *rank) {
    int64_t start_ms = get_time_ms();
    ferryResult_t result = rank_create_group(rank, small_config);
    return (struct attempt){result, get_time_ms() - start_ms, false};
}

/* Returns the attempt of FAULTY_RANK. Creation may tolerate a fault, but then on every rank. */
static struct attempt check_attempt(struct rank *rank, struct attempt local,
                                    const struct resource_snapshot *before) {
    struct attempt gathered[rank->rank_count];
    rank_allgather(rank, &local, gathered, sizeof local);
    for (int peer = 0; peer < rank->rank_count; peer++)
        if (!gathered[peer].result != !local.result)
            exit_with_error("group creation returned %d, but %d on rank %d", local.result,
                            gathered[peer].result, peer);
    if (local.elapsed_ms > MAX_CREATION_MS)
        exit_with_error("group creation took %d ms; the limit is %d ms", (int)local.elapsed_ms,
                        MAX_CREATION_MS);
    char name[32];
    snprintf(name, sizeof name, "rank %d", FAULTY_RANK);
    if (!local.result) use_and_destroy_group(rank);
    if (local.result && rank->id != FAULTY_RANK) EXPECT_ERROR(local.result, ferryRemoteError, name);
    expect_no_leak(rank, before);
    return gathered[FAULTY_RANK];
}

struct creation_counts {
    int failure_count, success_count; /* of group creations */
};

/* Injects a failure into each successive invocation of fault.call. */
static struct creation_counts fail_each_call(struct rank *rank, struct fault fault,
                                             const struct resource_snapshot *before) {
    for (struct creation_counts counts = {};; fault.skip_count++) {
        char text[96];
        snprintf(text, sizeof text, "%s fails after %d calls%s", fault.call, fault.skip_count,
                 fault.is_persistent ? ", and all calls after it" : "");
        set_test_context(rank, text);
        if (rank->id == FAULTY_RANK) arm_fault(fault);
        struct attempt attempt = try_create_group(rank);
        attempt.was_injected = disarm_fault();
        attempt = check_attempt(rank, attempt, before);
        EXPECT(attempt.was_injected || attempt.result == ferrySuccess);
        if (!attempt.was_injected) return counts;
        ++*(attempt.result ? &counts.failure_count : &counts.success_count);
    }
}

/* Calls that creation must make in this job, so that the test cannot pass without reaching any. */
static bool is_required_call(const struct job *job, const char *call) {
    return strstr("malloc calloc aligned_alloc mmap memfd_create ftruncate socket bind listen",
                  call) ||
           (job->use_processes && strstr("connect sendmsg accept4 recvmsg", call)) ||
           (job->rank_nodes && strstr("connect accept4 epoll_ctl eventfd pthread_create", call));
}

static void test_libc_call_failures(struct rank *rank) {
    struct resource_snapshot before = warm_up(rank);
    for (const char *const *call = libc_calls; *call; call++)
        for (int is_persistent = 0; is_persistent < 2; is_persistent++)
            if (!fail_each_call(rank, (struct fault){*call, 0, is_persistent}, &before)
                     .failure_count &&
                is_required_call(rank->job, *call))
                report_failure("no injected failure of %s made group creation fail", *call);
}

/* No fault injection: the kernel enforces RLIMIT_NOFILE, also by dropping a descriptor that a local
 * peer has sent. */
static void test_descriptor_exhaustion(struct rank *rank) {
    enum { MAX_DESCRIPTORS = 100 };
    struct resource_snapshot before = warm_up(rank);
    struct rlimit original_limit;
    getrlimit(RLIMIT_NOFILE, &original_limit);
    int limit = 0;
    for (struct attempt attempt = {.result = ferrySystemError}; attempt.result; limit++) {
        if (limit == MAX_DESCRIPTORS)
            exit_with_error("group creation still fails with RLIMIT_NOFILE=%d", limit);
        set_test_context(rank, "");
        if (rank->id == FAULTY_RANK)
            setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit, original_limit.rlim_max});
        attempt = try_create_group(rank);
        setrlimit(RLIMIT_NOFILE, &original_limit);
        if (attempt.result) EXPECT(strstr(ferryGetLastError(), "Too many open files"));
        attempt = check_attempt(rank, attempt, &before);
    }
    EXPECT(limit > 1);
}

static const struct test_case creation[] = {
    TEST_CASE(test_libc_call_failures, 3),
    TEST_CASE(test_libc_call_failures, 4, .nodes = "abbc"),
    TEST_CASE(test_descriptor_exhaustion, 3, .backend_mask = BACKEND_shm),
    TEST_CASE(test_descriptor_exhaustion, 4, .nodes = "abbc", .backend_mask = BACKEND_shm),
};

RUN_ON(host, creation)
RUN_ON(shm, creation)

/* With a forced flush, a rank also connects to itself. */
static void test_verbs_call_failures(struct rank *rank) {
    choose_soft_roce_port(rank);
    setenv("FERRY_LINK_MEMORY", "device", 1);
    setenv("NCCL_NET_FORCE_FLUSH", "1", 1);
    setenv("FERRY_IB_QPS_PER_PORT", "2", 1);
    struct resource_snapshot before = warm_up(rank);
    for (const char *const *call = verbs_calls; *call; call++) {
        struct creation_counts counts =
            fail_each_call(rank, (struct fault){.call = *call}, &before);
        EXPECT(counts.failure_count);
        /* Address resolution of a peer's port is retried after a timeout. */
        if (!strcmp(*call, "ibv_modify_qp")) EXPECT(counts.success_count);
    }
}

Test(verbs, creation) {
    static const struct test_case faults[] = {
        TEST_CASE(test_verbs_call_failures, 2, .ranks_per_node = 1)};
    skip_unless_on_soft_roce();
    assert_suite_passes(SUITE(shm, faults));
}
