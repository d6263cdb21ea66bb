/* Selection of IP interfaces, by NCCL's rules. */
#pragma once
#include <net/if.h>

#include "socket.h"

enum { INTERFACES_MAX = 16 };

struct interface_list {
    int count;
    struct interface {
        char name[IF_NAMESIZE];
        union socket_address address;
    } entries[INTERFACES_MAX];
};

/* Fails unless it finds at least one interface. */
ferryResult_t find_interfaces(const struct transport *transport, struct interface_list *selected);
