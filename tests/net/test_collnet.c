/* Conformance tests of the CollNet plugin. */
#include <math.h>

#include "collnet/reduce.h"
#include "group_fixture.h"
#include "tests/support/reference_math.h"

enum { MAX_TEST_RANKS = 5, MAX_CALLS = 16 };

/* A NIC registers GPU and host memory alike, so host memory can substitute for GPU memory. */
static int buffer_kind = NCCL_HOST_MEMORY;
static size_t output_offset; /* a rank's buffer holds inputs, then outputs */
static char *buffers[MAX_TEST_RANKS];
static void *regions[MAX_TEST_RANKS];

/* A copy of each rank's inputs. */
static char *inputs[MAX_TEST_RANKS];

static void set_up_rank(int rank) {
    buffers[rank] = calloc(2, output_offset);
    inputs[rank] = calloc(1, output_offset);
    CHECK_OK(group_plugin.collnet->register_memory(members[rank].group, buffers[rank],
                                                   2 * output_offset, buffer_kind, &regions[rank]));
}

static void open_ranks(int version, int rank_count, size_t bytes) {
    open_group_plugin("CollNet", version);
    open_group(rank_count);
    output_offset = roundup(bytes, sizeof(uint64_t));
    for (int rank = 0; rank < rank_count; rank++) set_up_rank(rank);
}

static void close_ranks(void) {
    for (int rank = 0; rank < group_size; rank++) {
        if (!members[rank].group) continue;
        CHECK_OK(group_plugin.collnet->deregister(members[rank].group, regions[rank]));
        free(buffers[rank]);
        free(inputs[rank]);
        CHECK_OK(member_close(&members[rank]));
    }
}

static size_t get_type_bytes(int type) {
    static const size_t sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
    return sizes[type];
}

static bool is_16_bit_float(int type) {
    return type == ELEMENT_FLOAT16 || type == ELEMENT_BFLOAT16;
}

static ferryDataType_t get_float_type(int type) {
    return type == ELEMENT_FLOAT32   ? ferryFloat32
           : type == ELEMENT_FLOAT16 ? ferryFloat16
                                     : ferryBfloat16;
}

/* Floats vary in magnitude, so that a different summation order changes the result's bits. */
static void fill_inputs(int type, size_t bytes) {
    for (int rank = 0; rank < group_size; rank++) {
        fill_pattern(inputs[rank], bytes, rank + 1);
        unsigned seed = rank;
        size_t period = MIN(bytes, 1021 * get_type_bytes(type));
        for (size_t offset = 0; type >= ELEMENT_FLOAT16 && offset < period;
             offset += get_type_bytes(type)) {
            float value = ldexpf((float)rand_r(&seed) / 0x1p30f - 1, rand_r(&seed) % 6 - 3);
            if (type == ELEMENT_FLOAT64)
                memcpy(inputs[rank] + offset, &(double){value / 3.0}, sizeof(double));
            else
                reference_narrow(get_float_type(type), &value, inputs[rank] + offset, 1);
        }
        for (size_t offset = period; type >= ELEMENT_FLOAT16 && offset < bytes; offset += period)
            memcpy(inputs[rank] + offset, inputs[rank], MIN(period, bytes - offset));
        memcpy(buffers[rank], inputs[rank], bytes);
    }
}

#define REDUCE_PAIR(a, b, operation)             \
    ((operation) == REDUCE_SUM       ? (a) + (b) \
     : (operation) == REDUCE_PRODUCT ? (a) * (b) \
     : (operation) == REDUCE_MAX     ? MAX(a, b) \
                                     : MIN(a, b))

/* Reference reduction of one element. Signed integers are compared with the sign bit flipped. */
static void reduce_element(char *dst, size_t offset, int type, int operation) {
    size_t element_bytes = get_type_bytes(type);
    bool flips_sign = type < ELEMENT_FLOAT16 && type % 2 == 0 && operation >= REDUCE_MAX;
    uint64_t integer = 0, sign = (uint64_t)flips_sign << (8 * element_bytes - 1);
    float fp32 = 0;
    double fp64 = 0;
    for (int rank = 0; rank < group_size; rank++) {
        union {
            uint64_t integer;
            float fp32;
            double fp64;
        } input = {};
        memcpy(&input, inputs[rank] + offset, element_bytes);
        if (is_16_bit_float(type))
            reference_widen(get_float_type(type), inputs[rank] + offset, &input.fp32, 1);
        integer =
            rank ? REDUCE_PAIR(integer, input.integer ^ sign, operation) : input.integer ^ sign;
        fp32 = rank ? REDUCE_PAIR(fp32, input.fp32, operation) : input.fp32;
        fp64 = rank ? REDUCE_PAIR(fp64, input.fp64, operation) : input.fp64;
    }
    integer ^= sign;
    if (type == ELEMENT_FLOAT32 || is_16_bit_float(type))
        reference_narrow(get_float_type(type), &fp32, dst, 1);
    else
        memcpy(dst, type == ELEMENT_FLOAT64 ? (void *)&fp64 : &integer, element_bytes);
}

/* Returns the reduction of the first `bytes` of the inputs. Float inputs are periodic. */
static char *compute_reference(size_t bytes, int type, int operation) {
    char *expected = malloc(bytes + 1);
    size_t period = type >= ELEMENT_FLOAT16 ? MIN(bytes, 1021 * get_type_bytes(type)) : bytes;
    for (size_t offset = 0; offset < period; offset += get_type_bytes(type))
        reduce_element(expected + offset, offset, type, operation);
    for (size_t offset = period; offset < bytes; offset += period)
        memcpy(expected + offset, expected, MIN(period, bytes - offset));
    return expected;
}

static bool is_equal(const char *memory, const char *expected, size_t bytes) {
    return !memcmp(memory, expected, bytes);
}

static struct collnet_call make_all_reduce(int rank, size_t offset, size_t bytes, int type,
                                           int operation) {
    return (struct collnet_call){.type = type,
                                 .operation = operation,
                                 .count = bytes / get_type_bytes(type),
                                 .input = buffers[rank] + offset,
                                 .output = buffers[rank] + output_offset + offset,
                                 .input_region = regions[rank],
                                 .output_region = regions[rank]};
}

static void *start_call(int rank, struct collnet_call call) {
    void *request = nullptr;
    CHECK_OK(collnet_start(&members[rank], &call, &request));
    CHECK(request != nullptr);
    return request;
}

static struct collnet_call calls[MAX_TEST_RANKS][MAX_CALLS];

/* Interleaves the ranks at random. As in NCCL, a rank with no pending request is not polled. */
static void run_calls(int call_count) {
    static unsigned seed;
    void *requests[MAX_TEST_RANKS][MAX_CALLS];
    int started_counts[MAX_TEST_RANKS] = {}, completed_counts[MAX_TEST_RANKS] = {},
        remaining_count = group_size * call_count;
    POLL_UNTIL(!remaining_count) {
        int rank = rand_r(&seed) % group_size, done = 0;
        if (started_counts[rank] < call_count && rand_r(&seed) % 2) {
            requests[rank][started_counts[rank]] =
                start_call(rank, calls[rank][started_counts[rank]]);
            started_counts[rank]++;
        } else if (completed_counts[rank] < started_counts[rank]) {
            CHECK_OK(
                group_plugin.collnet->test(requests[rank][completed_counts[rank]], &done, nullptr));
        }
        completed_counts[rank] += done;
        remaining_count -= done;
    }
}

/* Runs `call_count` concurrent allreduces on adjacent ranges of the given sizes. */
static void check_all_reduces(const size_t *sizes, int call_count, int type, int operation,
                              bool in_place) {
    size_t total_bytes = 0;
    for (int i = 0; i < call_count; total_bytes += sizes[i++])
        for (int rank = 0; rank < group_size; rank++) {
            calls[rank][i] = make_all_reduce(rank, total_bytes, sizes[i], type, operation);
            if (in_place) calls[rank][i].output = calls[rank][i].input;
        }
    fill_inputs(type, total_bytes);
    run_calls(call_count);
    char *expected = compute_reference(total_bytes, type, operation);
    for (int rank = 0; rank < group_size; rank++)
        cr_assert(is_equal(calls[rank]->output, expected, total_bytes),
                  "type %d, operation %d, rank %d", type, operation, rank);
    free(expected);
}

/* Splits the array into windows that, like NCCL's, are not aligned to the ranks' shards. */
static void check_windows(enum collnet_kind kind, size_t rank_bytes, int window_count) {
    size_t total_bytes = rank_bytes * group_size,
           window_bytes = roundup(total_bytes / window_count + 1, 4);
    for (int rank = 0; rank < group_size; rank++)
        for (int i = 0; i < window_count; i++) {
            size_t offset = MIN(i * window_bytes, total_bytes), shard_start = rank * rank_bytes;
            size_t shard_offset = MIN(MAX(offset, shard_start) - shard_start, rank_bytes);
            struct collnet_call *call = &calls[rank][i];
            *call = make_all_reduce(rank, offset, 0, ELEMENT_FLOAT32, REDUCE_SUM);
            call->kind = kind;
            call->rank_bytes = rank_bytes;
            call->offset = offset;
            call->bytes = MIN(window_bytes, total_bytes - offset);
            if (kind == COLLNET_ALL_GATHER)
                call->input = buffers[rank] + shard_offset;
            else
                call->output = buffers[rank] + output_offset + shard_offset;
        }
    fill_inputs(ELEMENT_FLOAT32, total_bytes);
    run_calls(window_count);
    char *sums = compute_reference(total_bytes, ELEMENT_FLOAT32, REDUCE_SUM);
    for (int rank = 0; rank < group_size; rank++) {
        const char *output = buffers[rank] + output_offset;
        if (kind == COLLNET_REDUCE_SCATTER)
            CHECK(is_equal(output, sums + rank * rank_bytes, rank_bytes));
        for (int src_rank = 0; kind == COLLNET_ALL_GATHER && src_rank < group_size; src_rank++)
            CHECK(is_equal(output + src_rank * rank_bytes, inputs[src_rank], rank_bytes));
    }
    free(sums);
}

/* The sizes straddle the thresholds at which a collective needs a second round and a second
 * step. */
static void check_collectives(void) {
    static const size_t sizes[] = {4, 0, 100, 20 * KIB, 4, 60 * KIB + 4, 12, 540 * KIB + 36, 8, 8};
    check_all_reduces(sizes, 10, ELEMENT_FLOAT32, REDUCE_SUM, false);
    for (enum collnet_kind kind = COLLNET_ALL_GATHER; kind <= COLLNET_REDUCE_SCATTER; kind++) {
        check_windows(kind, 12, 1);
        check_windows(kind, 1000, 11);
        check_windows(kind, 180 * KIB + 4, 1);
    }
}

TEST_ALL_VERSIONS(collectives_match_reference_bitwise) {
    open_ranks(version, version == 8 ? 1 : version == 10 ? 2 : version == 11 ? 3 : 5, MIB);
    check_collectives();
    close_ranks();
    cr_assert_str_empty(get_warning_log());
}

Test(collnet, collectives_on_gpu_memory_use_gpudirect, .timeout = 120) {
    require_verbs();
    buffer_kind = NCCL_GPU_MEMORY;
    open_ranks(12, 3, MIB);
    check_collectives();
    check_all_reduces((size_t[]){16, 100 * KIB}, 2, ELEMENT_BFLOAT16, REDUCE_SUM, true);
    void *flush = calls;
    CHECK_OK(group_plugin.collnet->flush(members->group, buffers[0], 4, regions[0], &flush));
    cr_assert_null(flush);
    close_ranks();
}

Test(collnet, all_types_and_operations_match_reference, .timeout = 120) {
    require_tcp(); /* independent of the transport */
    open_ranks(11, 3, 64 * KIB);
    for (int type = 0; type < 12; type++)
        for (int operation = 0; operation < 5; operation++) {
            int is_supported;
            CHECK_OK(group_plugin.collnet->can_reduce(type, operation, &is_supported));
            CHECK(is_supported == (type < 10 && operation < 4));
            if (is_supported)
                check_all_reduces((size_t[]){get_type_bytes(type), 1030 * get_type_bytes(type)}, 2,
                                  type, operation, operation % 2);
        }
    check_all_reduces((size_t[]){60 * KIB + 1}, 1, ELEMENT_UINT8, REDUCE_SUM, true);

    const float values[][3] = {{NAN, 1, NAN}, {-2, NAN, NAN}, {NAN, 3, NAN}};
    for (int rank = 0; rank < 3; rank++) {
        memcpy(buffers[rank], values[rank], sizeof *values);
        calls[rank][0] = make_all_reduce(rank, 0, sizeof *values, ELEMENT_FLOAT32, REDUCE_MAX);
    }
    run_calls(1);
    const float *maxima = calls[0]->output;
    cr_assert(maxima[0] == -2 && maxima[1] == 3 && isnan(maxima[2]));
    close_ranks();
}

Test(collnet, out_of_range_arguments_are_rejected, .timeout = 120) {
    open_ranks(12, 2, KIB);
    struct collnet_call invalid_calls[9];
    for (int i = 0; i < 9; i++) {
        invalid_calls[i] = make_all_reduce(0, 0, KIB, ELEMENT_FLOAT32, REDUCE_SUM);
        invalid_calls[i].rank_bytes = KIB / 2;
        invalid_calls[i].bytes = KIB;
    }
    invalid_calls[0].count++;
    invalid_calls[1].count = (SIZE_MAX >> 2) + 2;
    invalid_calls[2].input = buffers[0] + 2;
    invalid_calls[3].input_region = nullptr;
    invalid_calls[4].type = 10;
    invalid_calls[5].operation = -1;
    invalid_calls[6].kind = invalid_calls[7].kind = COLLNET_ALL_GATHER;
    invalid_calls[6].offset = 1;
    invalid_calls[7].input = buffers[0] + 2 * KIB - 1;
    invalid_calls[8].kind = COLLNET_REDUCE_SCATTER;
    invalid_calls[8].bytes = 6;
    for (int i = 0; i < 9; i++) {
        void *request = invalid_calls;
        cr_assert_eq(collnet_start(members, &invalid_calls[i], &request), NCCL_INVALID_ARGUMENT,
                     "case %d", i);
        cr_assert_null(request);
    }
    check_all_reduces(&(size_t){KIB}, 1, ELEMENT_INT32, REDUCE_SUM, false);
    close_ranks();
}

/* Checks that every rank's call fails, when started or when tested. Returns whether any rank
 * reported `expected_status`. */
static bool wait_for_all_errors(int rank_count, nccl_status expected_status) {
    void *requests[MAX_TEST_RANKS];
    nccl_status statuses[MAX_TEST_RANKS];
    bool has_expected_status = false;
    for (int rank = 0; rank < rank_count; rank++)
        statuses[rank] = collnet_start(&members[rank], calls[rank], &requests[rank]);
    for (int rank = 0; rank < rank_count; rank++) {
        POLL_UNTIL(statuses[rank]) for (int other = 0, done = 0; other < rank_count; other++) {
            if (!statuses[other])
                statuses[other] = group_plugin.collnet->test(requests[other], &done, nullptr);
            CHECK(!done);
        }
        has_expected_status |= statuses[rank] == expected_status;
    }
    return has_expected_status;
}

Test(collnet, argument_mismatch_fails_all_ranks, .timeout = 120) {
    open_ranks(12, 3, KIB);
    for (int rank = 0; rank < 3; rank++)
        calls[rank][0] = make_all_reduce(rank, 0, rank ? 8 : 4, ELEMENT_FLOAT32, REDUCE_SUM);
    cr_assert(wait_for_all_errors(3, NCCL_INVALID_USAGE) && strstr(get_warning_log(), "disagree"),
              "%s", get_warning_log());
    close_ranks();
}

Test(collnet, killed_rank_returns_remote_error, .timeout = 120) {
    output_offset = MIB;
    open_group_and_kill_peer("CollNet", 11, set_up_rank);
    calls[0][0] = make_all_reduce(0, 0, MIB, ELEMENT_FLOAT32, REDUCE_SUM);
    cr_assert(wait_for_all_errors(1, NCCL_REMOTE_ERROR) &&
                  strstr(get_warning_log(), "the peer at "),
              "%s", get_warning_log());
    cr_assert(wait_for_all_errors(1, NCCL_REMOTE_ERROR), "the error must persist");
    close_ranks();
}

Test(collnet, teardown_with_requests_pending, .timeout = 120) {
    buffer_kind = is_verbs() ? NCCL_GPU_MEMORY : NCCL_HOST_MEMORY;
    open_ranks(11, 3, 2 * MIB);
    for (int rank = 0; rank < 2; rank++) {
        void *request =
            start_call(rank, make_all_reduce(rank, 0, 2 * MIB, ELEMENT_INT8, REDUCE_MIN));
        int done;
        CHECK_OK(group_plugin.collnet->test(request, &done, nullptr));
        CHECK(!done);
    }
    close_ranks();
}

TEST_ALL_VERSIONS(collnet_has_no_devices_unless_enabled) {
    int count, net_count;
    open_group_plugin("CollNet", version);
    CHECK_OK(group_plugin.collnet->devices(&count));
    cr_assert_eq(count, 0);
    cr_assert_null(group_plugin.context,
                   "NCCL 2.28.3 would finalize it through a null plugin pointer");
    CHECK_OK(plugin_finalize(&net_plugin));

    setenv("NCCL_COLLNET_ENABLE", "1", true);
    open_group_plugin("CollNet", version);
    CHECK_OK(group_plugin.collnet->devices(&count));
    CHECK_OK(net_plugin.common->devices(&net_count));
    cr_assert_eq(count, net_count);
    struct nccl_properties_v12 shard_offset, net; /* the largest; all versions share a prefix */
    CHECK_OK(group_plugin.collnet->get_properties(0, (void *)&shard_offset));
    CHECK_OK(net_plugin.common->get_properties(0, (void *)&net));
    cr_assert(!strcmp(shard_offset.name, net.name) &&
              shard_offset.memory_types == net.memory_types);
}
