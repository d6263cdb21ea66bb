/* The contents of a ferryGroupId_t. */
#pragma once
#include "bootstrap/socket_bootstrap.h"

struct group_id {
    char magic[8];
    int version;
    struct topology_limits limits;
    struct bootstrap_address address; /* of the member that exported it */
    ferryConfig_t config;
};

static_assert(sizeof(struct group_id) <= sizeof(ferryGroupId_t));
