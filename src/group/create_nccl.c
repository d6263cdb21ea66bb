/* ferryGroupCreate: creates a group with an NCCL communicator as its allgather. */
#include "group.h"
#include "util/check.h"

#if FERRY_CUDA
#include "backend/cuda/gpu.h"
#include "bootstrap/nccl.h"

static ferryResult_t create_from_comm(struct ncclComm *comm, const ferryConfig_t *config,
                                      ferryGroup_t *group) {
    struct nccl_bootstrap nccl;
    TRY(nccl_bootstrap_attach(&nccl, comm, get_creation_timeout_ms(config)));
    TRY(bind_driver());
    ON_DEVICE(nccl.ordinal);
    ferryResult_t result = nccl_bootstrap_open(&nccl);
    if (result == ferrySuccess)
        result = group_create(nccl.rank, nccl.rank_count, nccl_bootstrap_allgather, &nccl,
                              nccl.ordinal, config, group);
    /* group_create reports only the status code of a failed allgather. */
    if (nccl.result) result = FAIL(nccl.result, "%s", nccl.message);
    nccl_bootstrap_close(&nccl);
    return result;
}
#else
static ferryResult_t create_from_comm(struct ncclComm *, const ferryConfig_t *, ferryGroup_t *) {
    return FAIL(ferryUnsupported,
                "ferryGroupCreate requires a Ferry library that was built with the CUDA toolkit");
}
#endif

ferryResult_t ferryGroupCreate(struct ncclComm *comm, const ferryConfig_t *config,
                               ferryGroup_t *group) {
    TRY(check_not_null("comm", comm));
    TRY(check_not_null("group", group));
    return create_from_comm(comm, config, group);
}
