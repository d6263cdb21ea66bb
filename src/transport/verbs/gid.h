/* Selection of a port's GID. */
#pragma once
#include <infiniband/verbs.h>

#include "transport/nccl_settings.h"
#include "transport/selectors.h"

/* Selects among the entries of `port` in a device's GID table, which may have gaps. Returns nullptr
 * if none is usable. */
const struct ibv_gid_entry *gid_choose(const struct ibv_gid_entry *table, int count, uint32_t port,
                                       const int64_t nccl_values[NCCL_SETTING_COUNT],
                                       const struct address_range *range);

/* Between InfiniBand subnets, bytes 4 and 5 of a GID hold the LID that routers forward on, and
 * bytes 6 and 7 the subnet. */
static inline uint16_t gid_get_routable_lid(const union ibv_gid *gid) {
    return gid->raw[4] << 8 | gid->raw[5];
}

static inline uint16_t gid_get_subnet(const union ibv_gid *gid) {
    return gid->raw[6] << 8 | gid->raw[7];
}
