/* Conformance tests of the GIN and RMA plugins. */
#include <dlfcn.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

#include "group_fixture.h"

enum { MAX_TEST_RANKS = 3, SIGNAL_COUNT = 8 };

/* On the direct path a NIC registers GPU and host memory alike, so host memory can substitute for
 * GPU memory. */
static bool is_direct;
static int allocated_kind, registered_kind;

static struct gin_memory data[MAX_TEST_RANKS], signals[MAX_TEST_RANKS];

static void select_path(bool use_direct_path, int kind) {
    is_direct = use_direct_path;
    setenv("FERRY_GIN_PATH", is_direct ? "direct" : is_verbs() ? "staged" : "auto", true);
    registered_kind = kind;
    allocated_kind = is_direct ? NCCL_HOST_MEMORY : kind;
}

struct variant {
    const char *family;
    int version;
};

/* The GIN plugins use the direct path where it exists. RMA v13, which has the interface of GIN
 * v13, covers the other paths: staged over verbs, and host memory over TCP. */
static struct variant select_variant(const char *family, int version) {
    bool is_rma_v13 = !strcmp(family, "Rma") && version == 13;
    select_path(is_verbs() && !is_rma_v13,
                is_rma_v13 && !is_verbs() ? NCCL_HOST_MEMORY : NCCL_GPU_MEMORY);
    return (struct variant){family, version};
}

#define TEST_VARIANT(suite, family, version, name) \
    Test(suite, name, .timeout = 120) {            \
        name(select_variant(family, version));     \
    }

#define TEST_V13_VARIANTS(name)               \
    static void name(struct variant variant); \
    TEST_VARIANT(gin_v13, "Gin", 13, name)    \
    TEST_VARIANT(rma_v13, "Rma", 13, name)    \
    static void name(struct variant variant)

/* Versions 14 to 17 only adapt arguments, so they run the tests that pass all of them. */
#define TEST_RMA_ADAPTERS(name)               \
    static void name(struct variant variant); \
    TEST_VARIANT(rma_v14, "Rma", 14, name)    \
    TEST_VARIANT(rma_v15, "Rma", 15, name)    \
    TEST_VARIANT(rma_v16, "Rma", 16, name)    \
    TEST_VARIANT(rma_v17, "Rma", 17, name)

#define TEST_ALL_VARIANTS(name)               \
    static void name(struct variant variant); \
    TEST_VARIANT(gin_v11, "Gin", 11, name)    \
    TEST_V13_VARIANTS(name)

static struct gin_memory allocate_window(size_t bytes, uint64_t flags) {
    return (struct gin_memory){.base = memory_allocate(bytes, allocated_kind),
                               .bytes = bytes,
                               .kind = registered_kind,
                               .flags = flags};
}

static void open_ranks(struct variant variant, int rank_count, size_t bytes) {
    if (allocated_kind == NCCL_GPU_MEMORY) use_gpu();
    open_group_plugin(variant.family, variant.version);
    open_group(rank_count);
    CHECK(strstr(get_info_log(), is_direct ? ", direct" : ", staged") != nullptr);
    for (int rank = 0; rank < rank_count; rank++) {
        data[rank] = allocate_window(bytes, 0);
        signals[rank] = allocate_window(SIGNAL_COUNT * sizeof(uint64_t), NCCL_WINDOW_IS_ORDERED);
    }
    CHECK_OK(gin_register_windows(members, rank_count, data));
    CHECK_OK(gin_register_windows(members, rank_count, signals));
}

static void deregister_window(int rank, struct gin_memory *memory) {
    CHECK_OK(GET_GIN_OP(&group_plugin, deregister)(members[rank].group, memory->window));
    memory->window = nullptr;
}

/* In NCCL's order: deregister, free, close. */
static void close_rank(int rank) {
    if (!members[rank].group) return;
    deregister_window(rank, &data[rank]);
    deregister_window(rank, &signals[rank]);
    memory_free(data[rank].base, allocated_kind);
    memory_free(signals[rank].base, allocated_kind);
    CHECK_OK(member_close(&members[rank]));
}

static void close_ranks(void) {
    for (int rank = 0; rank < group_size; rank++) close_rank(rank);
}

static char *get_data_address(int rank, size_t offset) {
    return (char *)data[rank].base + offset;
}

static uint64_t read_signal(int rank, int index) {
    uint64_t *address = (uint64_t *)signals[rank].base + index, value;
    if (allocated_kind == NCCL_HOST_MEMORY) return __atomic_load_n(address, __ATOMIC_ACQUIRE);
    memory_copy(&value, address, sizeof value, allocated_kind);
    return value;
}

/* A put to the same offset on dst_rank, which increments the signal with index src_rank. */
static struct gin_put make_put(int src_rank, int dst_rank, size_t offset, size_t bytes) {
    return (struct gin_put){.rank = dst_rank,
                            .bytes = bytes,
                            .source = bytes ? data[src_rank].window : nullptr,
                            .target = bytes ? data[src_rank].window : nullptr,
                            .signals = signals[src_rank].window,
                            .source_offset = offset,
                            .target_offset = offset,
                            .signal_offset = src_rank * sizeof(uint64_t),
                            .operation = NCCL_SIGNAL_INCREMENT};
}

static void *post_put(int src_rank, struct gin_put put) {
    void *request = nullptr;
    CHECK_OK(gin_put(&members[src_rank], &put, &request));
    CHECK(request != nullptr);
    return request;
}

static void progress_all_ranks(void) {
    for (int rank = 0; rank < group_size; rank++)
        if (members[rank].group) CHECK_OK(gin_progress(&members[rank], group_size));
}

static nccl_status wait_for_request(int rank, void *request) {
    nccl_status status = NCCL_OK;
    int done = 0;
    POLL_UNTIL(done) {
        progress_all_ranks();
        status = gin_test(&members[rank], request, &done);
    }
    return status;
}

static bool has_failed(int rank) {
    bool failed;
    CHECK_OK(GET_GIN_OP(&group_plugin, has_failed)(members[rank].queues, &failed));
    return failed;
}

enum { ROW_COUNT = 600 };
static size_t row_offsets[ROW_COUNT + 1];

/* Every third row carries a signal, which also covers the two rows before it. */
static void *post_row(int src_rank, int dst_rank, int row) {
    struct gin_put put =
        make_put(src_rank, dst_rank, row_offsets[row], row_offsets[row + 1] - row_offsets[row]);
    put.target_offset += (1 + src_rank) * row_offsets[ROW_COUNT];
    put.operation = row % 3 == 2 ? NCCL_SIGNAL_ADD : 0;
    put.addend = 3;
    return post_put(src_rank, put);
}

/* Each rank sends to every rank, including itself, more puts than any queue holds and more bytes
 * than a staging ring holds. Puts are posted in bursts, and the ranks progress in random order. */
TEST_RMA_ADAPTERS(signal_is_ordered_after_data)
TEST_ALL_VARIANTS(signal_is_ordered_after_data) {
    enum { PAIR_COUNT = MAX_TEST_RANKS * MAX_TEST_RANKS };
    unsigned seed = 1;
    for (int row = 0; row < ROW_COUNT; row++)
        row_offsets[row + 1] =
            row_offsets[row] + (row % 550 == 9 ? 1400 * KIB : (size_t)rand_r(&seed) % 300);
    size_t section_bytes = row_offsets[ROW_COUNT];
    setenv("NCCL_SOCKET_SNDBUF", "65536", true); /* forces partial reads */
    open_ranks(variant, MAX_TEST_RANKS, (1 + MAX_TEST_RANKS) * section_bytes);
    for (int src_rank = 0; src_rank < MAX_TEST_RANKS; src_rank++)
        for (int row = 0; row < ROW_COUNT; row++)
            write_pattern(get_data_address(src_rank, row_offsets[row]),
                          row_offsets[row + 1] - row_offsets[row], src_rank + row, allocated_kind);

    static void *requests[PAIR_COUNT][ROW_COUNT];
    int posted_counts[PAIR_COUNT] = {}, checked_counts[PAIR_COUNT] = {},
        remaining_count = PAIR_COUNT * ROW_COUNT;
    POLL_UNTIL(!remaining_count) {
        int next_pair = rand_r(&seed) % PAIR_COUNT, *posted_count = &posted_counts[next_pair];
        int end_row = checked_counts[next_pair] < *posted_count ? 0
                      : *posted_count                           ? ROW_COUNT
                                                                : 12;
        for (; *posted_count < end_row; ++*posted_count)
            requests[next_pair][*posted_count] =
                post_row(next_pair / MAX_TEST_RANKS, next_pair % MAX_TEST_RANKS, *posted_count);
        CHECK_OK(gin_progress(&members[rand_r(&seed) % MAX_TEST_RANKS], MAX_TEST_RANKS));
        for (int pair = 0; pair < PAIR_COUNT; pair++) {
            int src_rank = pair / MAX_TEST_RANKS, dst_rank = pair % MAX_TEST_RANKS;
            uint64_t signaled_count = read_signal(dst_rank, src_rank);
            CHECK(signaled_count <= ROW_COUNT);
            for (int *row = &checked_counts[pair]; *row < (int)signaled_count;
                 ++*row, remaining_count--)
                CHECK(contains_pattern(
                    get_data_address(dst_rank, (1 + src_rank) * section_bytes + row_offsets[*row]),
                    row_offsets[*row + 1] - row_offsets[*row], src_rank + *row, allocated_kind));
        }
    }
    for (int pair = 0; pair < PAIR_COUNT; pair++)
        for (int row = ROW_COUNT; row--;)
            CHECK_OK(wait_for_request(pair / MAX_TEST_RANKS, requests[pair][row]));
    close_ranks();
    cr_assert_str_empty(get_warning_log());
}

/* NCCL registers a window with each of its groups, and kernels reset signals by storing to them. */
TEST_V13_VARIANTS(signals_accumulate_across_groups_and_after_reset) {
    enum { ITERATION_COUNT = 40 };
    open_ranks(variant, 2, KIB);
    struct group_member second_group[2];
    struct gin_memory shared_signals[] = {signals[0], signals[1]};
    CHECK_OK(connect_group(second_group, 2, &group_plugin, (int[]){0, get_peer_device()}));
    CHECK_OK(gin_register_windows(second_group, 2, shared_signals));
    uint64_t initial_value = -5;
    for (int iteration = 0; iteration < ITERATION_COUNT; iteration++) {
        memory_copy(signals[1].base, &initial_value, sizeof initial_value, allocated_kind);
        struct gin_put put = make_put(0, 1, 0, 0), other_signal_put = put;
        other_signal_put.signal_offset = sizeof(uint64_t);
        void *requests[] = {post_put(0, put), post_put(0, other_signal_put), post_put(0, put),
                            nullptr};
        put.signals = shared_signals[0].window;
        put.operation = NCCL_SIGNAL_ADD;
        put.addend = 1ULL << 40;
        CHECK_OK(gin_put(second_group, &put, &requests[3]));
        int done = 0;
        POLL_UNTIL(done) {
            progress_all_ranks();
            for (int rank = 0; rank < 2; rank++) CHECK_OK(gin_progress(&second_group[rank], 2));
            CHECK_OK(gin_test(second_group, requests[3], &done));
        }
        for (int i = 0; i < 3; i++) CHECK_OK(wait_for_request(0, requests[i]));
        CHECK(read_signal(1, 0) == initial_value + 2 + put.addend);
        initial_value = iteration;
    }
    cr_assert_eq(read_signal(1, 1), ITERATION_COUNT);
    for (int rank = 0; rank < 2; rank++) CHECK_OK(member_close(&second_group[rank]));
    close_ranks();
}

TEST_RMA_ADAPTERS(out_of_range_arguments_are_rejected)
TEST_ALL_VARIANTS(out_of_range_arguments_are_rejected) {
    open_ranks(variant, 2, 2 * KIB);
    struct gin_memory unequal_windows[] = {data[0], data[1]};
    unequal_windows[1].bytes = KIB;
    CHECK_OK(gin_register_windows(members, 2, unequal_windows));
    write_pattern(get_data_address(0, 0), 2 * KIB, 1, allocated_kind);

    struct gin_put valid_put = make_put(0, 1, 0, KIB), invalid_puts[12];
    valid_put.target = unequal_windows[0].window;
    for (int i = 0; i < 12; i++) invalid_puts[i] = valid_put;
    invalid_puts[0].target_offset = 1;
    invalid_puts[1].target_offset = -1;
    invalid_puts[2].source_offset = KIB + 1;
    invalid_puts[3].bytes = -1;
    invalid_puts[4].signal_offset = SIGNAL_COUNT * sizeof(uint64_t);
    invalid_puts[5].signal_offset = 4;
    invalid_puts[6].signals = data[0].window;
    invalid_puts[7].signals = nullptr;
    invalid_puts[8].target = nullptr;
    invalid_puts[9].rank = 2;
    invalid_puts[10].rank = -1;
    invalid_puts[11].operation = 3;
    for (int i = 0; i < 12; i++) {
        void *request = &valid_put;
        cr_assert_eq(gin_put(members, &invalid_puts[i], &request), NCCL_INVALID_ARGUMENT, "case %d",
                     i);
        cr_assert_null(request);
    }
    cr_assert_not_null(strstr(get_warning_log(), "which has 1024 on rank 1"), "%s",
                       get_warning_log());
    cr_assert_not_null(strstr(get_warning_log(), "NCCL_WIN_STRICT_ORDERING"), "%s",
                       get_warning_log());
    const struct gin_put invalid_get = {.rank = 1,
                                        .bytes = KIB,
                                        .source = valid_put.target,
                                        .source_offset = 1,
                                        .target = valid_put.source};
    if (variant.version >= 13)
        cr_assert_eq(gin_get(members, &invalid_get, &(void *){nullptr}), NCCL_INVALID_ARGUMENT);

    CHECK_OK(wait_for_request(0, post_put(0, valid_put)));
    cr_assert(contains_pattern(get_data_address(1, 0), KIB, 1, allocated_kind) &&
              read_signal(1, 0) == 1);
    cr_assert(contains_zeros(get_data_address(1, KIB), KIB, allocated_kind) && !has_failed(0));
    for (int rank = 0; rank < 2; rank++) deregister_window(rank, &unequal_windows[rank]);
    close_ranks();
}

TEST_V13_VARIANTS(put_to_deregistered_window_fails_without_writing) {
    open_ranks(variant, 2, KIB);
    write_pattern(get_data_address(0, 0), KIB, 1, allocated_kind);
    deregister_window(1, &data[1]);
    cr_assert_eq(wait_for_request(0, post_put(0, make_put(0, 1, 0, KIB))), NCCL_REMOTE_ERROR);
    cr_assert(contains_zeros(get_data_address(1, 0), KIB, allocated_kind) && !read_signal(1, 0) &&
              has_failed(0));
    close_ranks();
}

static void *post_get(int rank, int peer_rank, size_t remote_offset, size_t local_offset,
                      size_t bytes) {
    void *request = nullptr, *window = data[rank].window;
    const struct gin_put get = {.rank = peer_rank,
                                .bytes = bytes,
                                .source = window,
                                .target = window,
                                .source_offset = remote_offset,
                                .target_offset = local_offset};
    CHECK_OK(gin_get(&members[rank], &get, &request));
    CHECK(request != nullptr);
    return request;
}

/* Both ranks get concurrently, and more bytes than a staging ring holds. */
TEST_RMA_ADAPTERS(gets_are_ordered_after_puts_and_can_be_flushed)
TEST_V13_VARIANTS(gets_are_ordered_after_puts_and_can_be_flushed) {
    size_t large_bytes = 4 * MIB + 77, small_bytes = 40;
    open_ranks(variant, 2, 2 * large_bytes + 3 * small_bytes);
    void *requests[2][5];
    for (int rank = 0; rank < 2; rank++)
        write_pattern(get_data_address(rank, 0), large_bytes, rank, allocated_kind);
    for (int rank = 0; rank < 2; rank++) {
        struct gin_put put = make_put(rank, !rank, 0, small_bytes);
        put.target_offset = 2 * large_bytes;
        requests[rank][0] = post_get(rank, !rank, 0, large_bytes, large_bytes);
        requests[rank][1] = post_put(rank, put);
        requests[rank][2] =
            post_get(rank, !rank, 2 * large_bytes, 2 * large_bytes + small_bytes, small_bytes);
        requests[rank][3] = post_get(rank, rank, 0, 2 * large_bytes + 2 * small_bytes, small_bytes);
        requests[rank][4] = post_get(rank, !rank, 0, 0, 0);
    }
    for (int rank = 0; rank < 2; rank++) {
        CHECK_OK(wait_for_request(rank, requests[rank][0]));
        CHECK(contains_pattern(get_data_address(rank, large_bytes), large_bytes, !rank,
                               allocated_kind));
        for (int i = 1; i < 5; i++) CHECK_OK(wait_for_request(rank, requests[rank][i]));
        for (int i = 1; i <= 2; i++)
            CHECK(contains_pattern(get_data_address(rank, 2 * large_bytes + i * small_bytes),
                                   small_bytes, rank, allocated_kind));

        void *flush = requests, *window = rank ? signals[rank].window : nullptr;
        CHECK_OK(GET_RMA_OP(&group_plugin, flush)(members[rank].queues, 0, window, !rank, &flush));
        cr_assert_eq(flush != nullptr, is_direct,
                     "only the direct path must return a flush request");
        if (flush) CHECK_OK(wait_for_request(rank, flush));
    }
    close_ranks();
}

/* The RMA proxy of NCCL 2.30.4 never calls progress. */
Test(rma_v13, put_completes_without_progress_calls, .timeout = 120) {
    open_ranks(select_variant("Rma", 13), 2, MIB);
    write_pattern(get_data_address(0, 0), MIB, 3, allocated_kind);
    void *request = post_put(0, make_put(0, 1, 0, MIB));
    int done = 0;
    POLL_UNTIL(done) CHECK_OK(gin_test(members, request, &done));
    cr_assert(read_signal(1, 0) == 1 &&
              contains_pattern(get_data_address(1, 0), MIB, 3, allocated_kind));
    close_ranks();
}

/* A program that calls sigwait blocks the signal only in the threads that it created. */
Test(rma_v13, progress_thread_blocks_posix_signals, .timeout = 120) {
    require_tcp(); /* otherwise CUDA would also start threads */
    open_ranks(select_variant("Rma", 13), 2, KIB);
    sigset_t signal_set;
    sigemptyset(&signal_set);
    sigaddset(&signal_set, SIGUSR1);
    CHECK_OK(pthread_sigmask(SIG_BLOCK, &signal_set, nullptr));
    CHECK_OK(kill(getpid(), SIGUSR1));
    usleep(100000); /* time for delivery to a thread that does not block it */
    cr_assert_eq(sigwaitinfo(&signal_set, nullptr), SIGUSR1);
    close_ranks();
}

static void register_rank_windows(int rank) {
    struct gin_memory *memories[] = {&data[rank], &signals[rank]};
    for (int i = 0; i < 2; i++) {
        struct gin_memory *memory = memories[i];
        *memory = allocate_window(MIB, NCCL_WINDOW_IS_ORDERED);
        CHECK_OK(gin_register_window(&members[rank], memory));
    }
}

TEST_ALL_VARIANTS(killed_peer_returns_remote_error) {
    select_path(is_direct, NCCL_HOST_MEMORY);
    open_group_and_kill_peer(variant.family, variant.version, register_rank_windows);
    struct gin_put put = make_put(0, 1, 0, MIB);
    void *request;
    nccl_status status = gin_put(members, &put, &request);
    cr_assert_eq(status ? status : wait_for_request(0, request), NCCL_REMOTE_ERROR);
    cr_assert_eq(gin_put(members, &put, &request), NCCL_REMOTE_ERROR, "the error must persist");
    cr_assert(has_failed(0) && strstr(get_warning_log(), "the peer at "), "%s", get_warning_log());
    cr_assert_eq(gin_register_windows(members, 1, (struct gin_memory[]){data[0]}),
                 NCCL_REMOTE_ERROR);
    CHECK_OK(wait_for_request(0, post_put(0, make_put(0, 0, 0, 0))));
    close_ranks();
}

/* Ranks destroy a communicator at different times, and NCCL never tests a kernel's last signal. */
TEST_V13_VARIANTS(orderly_close_does_not_fail_peers) {
    open_ranks(variant, 3, KIB);
    post_put(2, make_put(2, 0, 0, 0));
    close_rank(2);
    for (int64_t deadline_ms = get_time_ms() + (is_verbs() ? 500 : 20);
         get_time_ms() < deadline_ms;)
        progress_all_ranks();
    CHECK_OK(wait_for_request(1, post_put(1, make_put(1, 0, 0, KIB))));
    cr_assert(read_signal(0, 2) == 1 && !has_failed(0) && !has_failed(1));
    cr_assert_str_empty(get_warning_log());

    struct gin_put put = make_put(0, 2, 0, 0);
    void *request;
    nccl_status status = gin_put(members, &put, &request);
    cr_assert_eq(status ? status : wait_for_request(0, request), NCCL_REMOTE_ERROR);
    cr_assert(has_failed(0) && strstr(get_warning_log(), "rank 2 has closed"), "%s",
              get_warning_log());
    close_ranks();
}

/* Rank 1 stops making progress, so rank 0's deregistration must time out; its memory is then
 * freed. */
Test(gin_v11, teardown_with_puts_pending, .timeout = 120) {
    select_path(false, NCCL_GPU_MEMORY);
    open_ranks((struct variant){"Gin", 11}, 2, 12 * MIB);
    for (int rank = 0; rank < 2; rank++) {
        post_put(rank, make_put(rank, !rank, 0, 12 * MIB));
        progress_all_ranks();
    }
    close_rank(0);
    POLL_UNTIL(has_failed(1)) progress_all_ranks();
    cr_assert_eq(read_signal(1, 0), 0);
    close_ranks();
}

Test(gin_v11, gpu_fault_fails_put_without_signal, .timeout = 120) {
    require_tcp(); /* independent of the transport */
    select_path(false, NCCL_GPU_MEMORY);
    atomic_bool *has_crashed = dlsym(use_fake_gpu(), "fake_gpu_has_crashed");
    open_ranks((struct variant){"Gin", 11}, 2, KIB);
    *has_crashed = true;
    cr_assert_eq(wait_for_request(0, post_put(0, make_put(0, 1, 0, KIB))), NCCL_SYSTEM_ERROR);
    cr_assert(!read_signal(1, 0) && strstr(get_warning_log(), "a kernel crashed"), "%s",
              get_warning_log());
    close_ranks();
}

Test(gin_v11, registration_fails_on_all_ranks_and_connect_times_out, .timeout = 120) {
    require_tcp(); /* independent of the transport */
    select_path(false, NCCL_GPU_MEMORY);
    open_ranks((struct variant){"Gin", 11}, 2, KIB);
    struct gin_memory pair[] = {data[0], data[1]};
    pair[1].base = pair;
    cr_assert_eq(gin_register_windows(members, 2, pair), NCCL_REMOTE_ERROR);
    cr_assert(pair[1].status == NCCL_INVALID_ARGUMENT && !pair[0].window && !pair[1].window);
    CHECK_OK(wait_for_request(0, post_put(0, make_put(0, 1, 0, KIB))));
    close_ranks();

    setenv("FERRY_TIMEOUT_MS", "200", true);
    CHECK_OK(plugin_finalize(&net_plugin));
    open_group_plugin("Gin", 11);
    for (int rank = 0; rank < 2; rank++) CHECK_OK(member_listen(&members[rank], &group_plugin, 0));
    cr_assert_eq(member_connect(members, 2, 0), NCCL_REMOTE_ERROR);
    cr_assert_not_null(strstr(get_warning_log(), "has not connected"), "%s", get_warning_log());
    CHECK_OK(group_plugin.gin_v11->finalize(group_plugin.context));
}

Test(rma_v17, abort_flag_ends_connect, .timeout = 60) {
    open_group_plugin("Rma", 17);
    group_plugin.abort_flag = &(uint32_t){1};
    for (int rank = 0; rank < 2; rank++) CHECK_OK(member_listen(&members[rank], &group_plugin, 0));
    cr_assert_eq(member_connect(members, 2, 0), NCCL_REMOTE_ERROR);
    cr_assert_not_null(strstr(get_warning_log(), "was aborted"), "%s", get_warning_log());
    CHECK_OK(group_plugin.rma_v17->finalize(group_plugin.context));
}

Test(rma_v17, properties_are_those_of_a_proxy, .timeout = 120) {
    for (int version = 16; version <= 17; version++) {
        open_ranks(select_variant("Rma", version), 2, KIB);
        struct nccl_properties_v12 properties;
        struct nccl_rma_properties rma_properties = {true};
        CHECK_OK(GET_RMA_OP(&group_plugin, get_properties)(0, &properties));
        CHECK_OK((version == 16
                      ? group_plugin.rma_v16->get_rma_properties
                      : group_plugin.rma_v17->get_rma_properties)(members->group, &rma_properties));
        cr_assert(properties.net_device_type == NCCL_NET_DEVICE_GIN_PROXY &&
                  !rma_properties.any_signal_flushes_all_puts);
        close_ranks();
    }
}

Test(gin_v13, devices_match_net_plugin, .timeout = 120) {
    open_group_plugin("Gin", 13);
    struct nccl_properties_v12 net, gin;
    int net_count, count;
    CHECK_OK(net_plugin.v12->devices(&net_count));
    CHECK_OK(group_plugin.gin_v13->devices(&count));
    CHECK_OK(net_plugin.v12->get_properties(0, &net));
    CHECK_OK(group_plugin.gin_v13->get_properties(0, &gin));
    cr_assert(count == net_count && gin.net_device_type == NCCL_NET_DEVICE_GIN_PROXY);
    cr_assert(!strcmp(gin.name, net.name) && gin.memory_types == net.memory_types);

    /* NCCL finalizes contexts that it never initialized, and some contexts twice. */
    for (int i = 0; i < 3; i++)
        CHECK_OK(group_plugin.gin_v13->finalize(i ? group_plugin.context : nullptr));
    CHECK_OK(net_plugin.v12->devices(&count));
    CHECK_OK(plugin_finalize(&net_plugin));

    /* With NCCL_GIN_PLUGIN, the net plugin may not be initialized. */
    setenv("NCCL_GIN_TYPE", "3", true);
    CHECK_OK(group_plugin_init(&group_plugin, record_log_line));
    CHECK_OK(group_plugin.gin_v13->devices(&count));
    cr_assert_eq(count, 0);
}
