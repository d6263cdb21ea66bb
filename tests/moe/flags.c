/* Unit tests of protocol limits that would take billions of calls to reach through the API. */
#include <criterion/criterion.h>

#include "kernels/common/region.h"
#include "kernels/common/wire.h"

Test(plain, epochs_wrap_and_are_never_zero) {
    cr_assert_gt(compute_epoch(63), compute_epoch(64));
    for (uint32_t call_count = UINT32_MAX - 100; call_count != 200; call_count++) {
        cr_assert_neq(compute_epoch(call_count), 0);
        cr_assert_neq(compute_epoch(call_count), compute_epoch(call_count + 1));
    }
}

Test(plain, only_stale_flags_are_cleared) {
    static const uint32_t call_counts[] = {0, 63, 64, 1u << 30, INT32_MAX, UINT32_MAX};
    for (size_t i = 0; i < sizeof call_counts / sizeof *call_counts; i++) {
        uint32_t call_count = call_counts[i], epoch = compute_epoch(call_count);
        cr_assert_not(is_stale_flag(0, epoch));
        for (int age = -2 * FERRY_MAX_SPLIT_DEPTH; age < 1000; age++)
            cr_assert_not(is_stale_flag(make_flag(compute_epoch(call_count - age), 5), epoch),
                          "age %d", age);
        for (uint32_t age = 1u << 24; age <= 1u << 30; age *= 2)
            cr_assert(is_stale_flag(make_flag(compute_epoch(call_count - age), 5), epoch), "age %u",
                      age);
    }
}

Test(plain, packed_fields_hold_their_largest_values) {
    const struct topk_entry entries[] = {{FERRY_MAX_EXPERTS - 1, MAX_RANKS - 1, FERRY_MAX_TOPK, 1,
                                          FERRY_MAX_TOKENS - 1, INT32_MAX, 2},
                                         {0, INVALID_RANK, 0, 0, 0, 0, 0}};
    for (size_t i = 0; i < sizeof entries / sizeof *entries; i++) {
        struct topk_entry unpacked = unpack_entry(pack_entry(entries[i]));
        cr_assert_arr_eq(&unpacked, &entries[i], sizeof unpacked);
    }
    const struct proxy_op op = {MAX_RANKS - 2,
                                1 + 2 * FERRY_MAX_SPLIT_DEPTH,
                                CHANNEL_COUNT - 1,
                                MAX_NET_CHUNK_BYTES,
                                MAX_NET_CHUNK_BYTES,
                                WHOLE_BATCH_LOG2,
                                31};
    struct proxy_op unpacked = unpack_proxy_op(pack_proxy_op(op));
    cr_assert_arr_eq(&unpacked, &op, sizeof unpacked);
    cr_assert_neq(pack_proxy_op((struct proxy_op){}), 0);
}
