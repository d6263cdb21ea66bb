/* Selects IP interfaces from NCCL_SOCKET_IFNAME, NCCL_COMM_ID or NCCL's default order. */
#include "interfaces.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>

#include "ops.h"
#include "selectors.h"
#include "util/environment.h"

struct interface_search {
    struct ifaddrs *addresses;
    int64_t family;
    struct interface_list *selected;
};

static bool is_usable(const struct interface_search *search, const struct ifaddrs *entry) {
    if (!entry->ifa_addr || !(entry->ifa_flags & IFF_RUNNING)) return false;
    if (entry->ifa_addr->sa_family == AF_INET) return search->family != FAMILY_IPV6;
    return entry->ifa_addr->sa_family == AF_INET6 && search->family != FAMILY_IPV4;
}

/* Keeps an interface's first address: the kernel lists IPv4, global IPv6, then link-local. */
static void add_interface(struct interface_list *selected, const struct ifaddrs *entry) {
    for (int i = 0; i < selected->count; i++)
        if (!strcmp(selected->entries[i].name, entry->ifa_name)) return;
    if (selected->count == INTERFACES_MAX) return;
    struct interface *interface = &selected->entries[selected->count++];
    snprintf(interface->name, sizeof interface->name, "%s", entry->ifa_name);
    memcpy(&interface->address, entry->ifa_addr, socket_get_address_size((void *)entry->ifa_addr));
}

static bool select_by_list(const struct interface_search *search, const struct name_list *list) {
    for (const struct ifaddrs *entry = search->addresses; entry; entry = entry->ifa_next)
        if (is_usable(search, entry) && name_list_selects(list, entry->ifa_name, ANY_PORT))
            add_interface(search->selected, entry);
    return search->selected->count;
}

static bool select_by_names(const struct interface_search *search, const char *names) {
    struct name_list list;
    return name_list_parse("", names, &list) == ferrySuccess && select_by_list(search, &list);
}

static const uint8_t *get_address_bytes(const struct sockaddr *address) {
    const union socket_address *typed_address = (const void *)address;
    return address->sa_family == AF_INET ? (const uint8_t *)&typed_address->v4.sin_addr
                                         : typed_address->v6.sin6_addr.s6_addr;
}

static bool is_in_subnet(const struct ifaddrs *entry, const struct sockaddr *address) {
    if (entry->ifa_addr->sa_family != address->sa_family || !entry->ifa_netmask) return false;
    const uint8_t *interface_address = get_address_bytes(entry->ifa_addr),
                  *mask = get_address_bytes(entry->ifa_netmask);
    for (int i = 0; i < (address->sa_family == AF_INET ? 4 : 16); i++)
        if ((interface_address[i] ^ get_address_bytes(address)[i]) & mask[i]) return false;
    return true;
}

/* NCCL_COMM_ID is host:port or [address]:port. */
static bool select_by_root_subnet(const struct interface_search *search) {
    const char *root = get_environment_value("NCCL_COMM_ID");
    char host[256];
    struct addrinfo *resolved;
    if (!root || sscanf(root, *root == '[' ? "[%255[^]]" : "%255[^:]", host) != 1 ||
        getaddrinfo(host, nullptr, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &resolved))
        return false;
    for (struct ifaddrs *entry = search->addresses; entry && !search->selected->count;
         entry = entry->ifa_next)
        if (is_usable(search, entry) && is_in_subnet(entry, resolved->ai_addr))
            add_interface(search->selected, entry);
    freeaddrinfo(resolved);
    return search->selected->count;
}

static bool select_default(const struct interface_search *search) {
    return select_by_names(search, "ib") || select_by_root_subnet(search) ||
           select_by_names(search, "^docker,lo,virbr") || select_by_names(search, "docker") ||
           select_by_names(search, "lo") || select_by_names(search, "virbr");
}

static ferryResult_t report_no_match(const struct interface_search *search,
                                     const char *ifname_setting) {
    if (!select_by_names(search, ""))
        return FAIL(ferrySystemError, "no network interface is up with an address%s",
                    search->family == FAMILY_ANY ? "" : " of NCCL_SOCKET_FAMILY");
    char names[INTERFACES_MAX * (IF_NAMESIZE + 2)];
    for (int i = 0, length = 0; i < search->selected->count; i++)
        length += snprintf(names + length, sizeof names - length, "%s%s", i ? ", " : "",
                           search->selected->entries[i].name);
    return FAIL(ferryInvalidArgument,
                "NCCL_SOCKET_IFNAME is '%.100s', which selects none of the usable interfaces: %s",
                ifname_setting, names);
}

ferryResult_t find_interfaces(const struct transport *transport, struct interface_list *selected) {
    const char *ifname_setting = get_environment_value("NCCL_SOCKET_IFNAME");
    struct name_list list;
    TRY(name_list_parse("NCCL_SOCKET_IFNAME", ifname_setting, &list));

    *selected = (struct interface_list){};
    struct interface_search search = {.family = transport->nccl_values[SOCKET_FAMILY],
                                      .selected = selected};
    if (getifaddrs(&search.addresses)) return SYSTEM_FAILURE("getifaddrs");
    bool has_match = list.count ? select_by_list(&search, &list) : select_default(&search);
    ferryResult_t result = has_match ? ferrySuccess : report_no_match(&search, ifname_setting);
    freeifaddrs(search.addresses);
    return result;
}
