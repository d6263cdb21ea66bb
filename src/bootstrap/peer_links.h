/* Selects the link between two ranks: peer access where NCCL would use it, else the network. */
#pragma once
#include "peer_info.h"
#include "util/host_description.h"

/* The maximum distance for peer access, from NCCL_P2P_DISABLE and NCCL_P2P_LEVEL. */
enum distance read_max_p2p_distance(enum distance default_distance);

/* Sets links[peer] for every unmasked peer of `self`. Warns once if two GPUs of one host get
 * ferryLinkNetwork. By default it excludes paths through a CPU, where peer access is slow or loses
 * stores on some systems, unless that is an AMD CPU and the group has at most two GPUs on the host.
 */
ferryResult_t find_peer_links(const struct host_description *host, const struct backend *backend,
                              void *backend_state, const struct peer_info *self,
                              const struct peer_info *infos, int rank_count,
                              const struct rank_set *masked, ferryLink_t *links);
