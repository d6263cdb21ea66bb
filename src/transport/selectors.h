/* The NCCL_* settings that select ports, interfaces and addresses. */
#pragma once
#include <stdint.h>

#include "ferry.h"

/* NCCL_IB_HCA or NCCL_SOCKET_IFNAME: [^][=]name[:port[:rail[:plane]]],... where ^ excludes, and
 * names are prefixes unless = is present. An empty list selects everything. */
struct name_list {
    bool is_exclusion, is_exact;
    int count;
    struct name_entry {
        char name[64];
        int port, rail, plane; /* -1 if omitted */
    } entries[64];
};

enum { ANY_PORT = -1 };

/* `text` may be null. `setting` is the name to use in error messages. */
ferryResult_t name_list_parse(const char *setting, const char *text, struct name_list *list);
const struct name_entry *name_list_find(const struct name_list *list, const char *name, int port);
bool name_list_selects(const struct name_list *list, const char *name, int port);

/* NCCL_IB_ADDR_RANGE: address/bits. An IPv4 range is kept in its IPv6-mapped form. */
struct address_range {
    uint8_t prefix[16];
    int prefix_bits; /* 0 if unset */
};

ferryResult_t address_range_parse(const char *text, struct address_range *range);
bool address_range_contains(const struct address_range *range, const uint8_t address[16]);
