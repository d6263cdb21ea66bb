/* Selects the backend from the settings and the available NICs, and opens it. */
#include <stdlib.h>

#include "ops.h"

enum { TRANSPORT_AUTO, TRANSPORT_VERBS, TRANSPORT_TCP }; /* FERRY_TRANSPORT */

/* Leaves `*out` unchanged if the backend finds no NIC. */
static ferryResult_t open_backend(const struct transport_ops *ops, const int64_t *nccl_values,
                                  struct transport **out) {
    struct transport *transport = calloc(1, ops->transport_size);
    if (!transport) return OUT_OF_MEMORY();
    transport->ops = ops;
    transport->reference_count = 1;
    transport->timeout_ms = setting_get_or_default(SETTING_TIMEOUT_MS);
    memcpy(transport->nccl_values, nccl_values, sizeof transport->nccl_values);

    ferryResult_t result = ops->open(transport);
    if (result == ferrySuccess && transport->physical_nic_count)
        *out = transport;
    else
        transport_release(transport);
    return result;
}

static ferryResult_t open_verbs(const int64_t *nccl_values,
                                [[maybe_unused]] struct transport **out) {
    if (nccl_values[IB_DISABLE]) {
        report_no_rdma("NCCL_IB_DISABLE is set; unset it to use RDMA");
        return ferrySuccess;
    }
#if FERRY_VERBS
    return open_backend(&verbs_ops, nccl_values, out);
#else
    report_no_rdma("Ferry was built without infiniband/verbs.h; install libibverbs-dev, rebuild");
    return ferrySuccess;
#endif
}

ferryResult_t transport_open(struct transport **out) {
    int64_t nccl_values[NCCL_SETTING_COUNT];
    TRY(settings_check());
    TRY(nccl_settings_read(nccl_values));

    *out = nullptr;
    int64_t choice = setting_get_or_default(SETTING_TRANSPORT);
    if (choice != TRANSPORT_TCP) TRY(open_verbs(nccl_values, out));
    if (*out) return ferrySuccess;
    if (choice == TRANSPORT_VERBS)
        return FAIL(
            ferryUnsupported,
            "FERRY_TRANSPORT is verbs, but no RDMA port is usable; run ferry-info for the reason");
    return open_backend(&tcp_ops, nccl_values, out);
}
