/* Scores the entries of a GID table and selects the best. */
#include "gid.h"

#include <netinet/in.h>
#include <string.h>
#include <unistd.h>

#include "transport/socket.h"

/* Containers that share a NIC share its GID table, in which only one address is this
 * container's. */
static bool is_local_address(const struct in6_addr *raw, bool is_ipv4) {
    union socket_address address = {.v6 = {.sin6_family = AF_INET6, .sin6_addr = *raw}};
    if (is_ipv4)
        address.v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {raw->s6_addr32[3]}};
    int fd = socket(address.any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0) return false;
    bool is_bound = !bind(fd, &address.any, socket_get_address_size(&address));
    close(fd);
    return is_bound;
}

/* A higher score is better; 0 excludes the entry. */
static int score_infiniband_gid(const struct ibv_gid_entry *entry, const int64_t *nccl_values) {
    if (entry->gid_index == nccl_values[IB_ROUTABLE_FLID_GID_INDEX] &&
        gid_get_routable_lid(&entry->gid))
        return 2;
    return entry->gid_index == 0;
}

static int score_roce_gid(const struct ibv_gid_entry *entry, const int64_t *nccl_values,
                          const struct address_range *range) {
    if (nccl_values[IB_GID_INDEX] >= 0) return entry->gid_index == nccl_values[IB_GID_INDEX];
    if (!address_range_contains(range, entry->gid.raw)) return 0;

    struct in6_addr address;
    memcpy(&address, entry->gid.raw, sizeof address);
    bool is_ipv4 = IN6_IS_ADDR_V4MAPPED(&address);
    bool is_link_local = is_ipv4 ? address.s6_addr[12] == 169 && address.s6_addr[13] == 254
                                 : IN6_IS_ADDR_LINKLOCAL(&address);
    int version = entry->gid_type == IBV_GID_TYPE_ROCE_V2 ? 2 : 1;
    return 1 + 8 * (version == nccl_values[IB_ROCE_VERSION_NUM]) + 4 * !is_link_local +
           2 * (is_ipv4 != (nccl_values[IB_ADDR_FAMILY] == FAMILY_IPV6)) +
           is_local_address(&address, is_ipv4);
}

const struct ibv_gid_entry *gid_choose(const struct ibv_gid_entry *table, int count, uint32_t port,
                                       const int64_t nccl_values[NCCL_SETTING_COUNT],
                                       const struct address_range *range) {
    const struct ibv_gid_entry *best = nullptr;
    int best_score = 0;
    for (const struct ibv_gid_entry *entry = table; entry < table + count; entry++) {
        if (entry->port_num != port) continue;
        int score = entry->gid_type == IBV_GID_TYPE_IB ? score_infiniband_gid(entry, nccl_values)
                                                       : score_roce_gid(entry, nccl_values, range);
        if (score > best_score) {
            best = entry;
            best_score = score;
        }
    }
    return best;
}
