/* Parses and matches name lists and address ranges. */
#include "selectors.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "util/log.h"

#define WHITESPACE " \t\r\n"

static bool skip_character(const char **text, char expected) {
    *text += strspn(*text, WHITESPACE);
    if (**text != expected) return false;
    ++*text;
    return true;
}

/* Parses ":number". Returns -1 if the number or the whole field is missing. */
static int parse_field(const char **text) {
    if (**text != ':') return -1;
    const char *digits = *text + 1;
    *text = digits + strspn(digits, "-0123456789");
    return isdigit((unsigned char)*digits) ? (int)MIN(strtol(digits, nullptr, 10), INT16_MAX) : -1;
}

static bool parse_entry(const char *text, size_t length, struct name_entry *entry) {
    size_t name_length = strcspn(text, "^=;:," WHITESPACE);
    if (!name_length || name_length >= sizeof entry->name) return false;
    memcpy(entry->name, text, name_length);
    entry->name[name_length] = '\0';
    const char *rest = text + name_length;
    entry->port = parse_field(&rest);
    entry->rail = parse_field(&rest);
    entry->plane = parse_field(&rest);
    return rest == text + length;
}

ferryResult_t name_list_parse(const char *setting, const char *text, struct name_list *list) {
    *list = (struct name_list){};
    if (!text) return ferrySuccess;
    const char *rest = text;
    list->is_exclusion = skip_character(&rest, '^');
    list->is_exact = skip_character(&rest, '=');
    for (;;) {
        rest += strspn(rest, "," WHITESPACE);
        if (!*rest) return ferrySuccess;
        size_t length = strcspn(rest, "," WHITESPACE);
        if (list->count == sizeof list->entries / sizeof *list->entries)
            return FAIL(ferryInvalidArgument, "%s has more than %d names", setting, list->count);
        if (!parse_entry(rest, length, &list->entries[list->count++]))
            return FAIL(ferryInvalidArgument,
                        "%s is '%.200s'; the expected format is [^][=]name[:port],name[:port]",
                        setting, text);
        rest += length;
    }
}

const struct name_entry *name_list_find(const struct name_list *list, const char *name, int port) {
    for (int i = 0; i < list->count; i++) {
        const struct name_entry *entry = &list->entries[i];
        if (!strncmp(name, entry->name, strlen(entry->name) + list->is_exact) &&
            (port == ANY_PORT || entry->port == ANY_PORT || port == entry->port))
            return entry;
    }
    return nullptr;
}

bool name_list_selects(const struct name_list *list, const char *name, int port) {
    return !list->count || list->is_exclusion == !name_list_find(list, name, port);
}

static bool parse_range(const char *text, struct address_range *range) {
    char address[INET6_ADDRSTRLEN] = "";
    size_t length = strcspn(text, "/" WHITESPACE);
    if (length >= sizeof address) return false;
    memcpy(address, text, length);
    text += length;
    if (!skip_character(&text, '/')) return false;

    char *end;
    long prefix_bits = strtol(text, &end, 10);
    if (end == text || end[strspn(end, "," WHITESPACE)] || prefix_bits < 0 || prefix_bits > 128)
        return false;
    range->prefix_bits = (int)prefix_bits;
    if (inet_pton(AF_INET6, address, range->prefix) == 1) return true;
    range->prefix[10] = range->prefix[11] = 0xff;
    range->prefix_bits += 96;
    return prefix_bits <= 32 && inet_pton(AF_INET, address, range->prefix + 12) == 1;
}

ferryResult_t address_range_parse(const char *text, struct address_range *range) {
    *range = (struct address_range){};
    const char *start = text ? text + strspn(text, WHITESPACE) : "";
    if (!*start || parse_range(start, range)) return ferrySuccess;
    return FAIL(ferryInvalidArgument,
                "NCCL_IB_ADDR_RANGE is '%.64s'; expected a range such as 10.1.0.0/16 or fd00::/64",
                text);
}

bool address_range_contains(const struct address_range *range, const uint8_t address[16]) {
    int full_bytes = range->prefix_bits / CHAR_BIT, extra_bits = range->prefix_bits % CHAR_BIT;
    return !memcmp(range->prefix, address, full_bytes) &&
           (!extra_bits ||
            !((range->prefix[full_bytes] ^ address[full_bytes]) >> (CHAR_BIT - extra_bits)));
}
