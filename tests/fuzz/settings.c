/* Fuzzes the parsers of environment settings. A value must be rejected with an error that names the
 * setting, or else be in range and parse to the same value after formatting. */
#include <inttypes.h>
#include <stdio.h>

#include "fuzz.h"
#include "transport/selectors.h"

enum { TEXT_BYTES = 8192 };

static bool is_named_in_error(const char *setting) {
    return !strncmp(ferryGetLastError(), setting, strlen(setting));
}

static void expect_in_range(const struct setting *setting, int64_t value) {
    int64_t choice_count = 0;
    while (setting->choices && setting->choices[choice_count]) choice_count++;
    CHECK(choice_count ? value >= 0 && value < choice_count
                       : value >= setting->min && value <= setting->max);
}

/* A transport must open with any valid value. It sends nothing. */
static void check_setting(const struct setting *setting, const char *text) {
    int64_t value, reparsed_value;
    struct transport *transport = nullptr;
    setenv(setting->name, text, 1);
    bool is_valid = !setting_read(setting, &value);
    CHECK(is_valid || is_named_in_error(setting->name));
    if (setting != &settings[SETTING_TRANSPORT] && setting != &nccl_settings[SOCKET_FAMILY])
        CHECK(is_valid == !transport_open(&transport));
    transport_release(transport);
    if (is_valid) {
        char formatted[64];
        expect_in_range(setting, value);
        if (setting->choices)
            snprintf(formatted, sizeof formatted, " %s,", setting->choices[value]);
        else
            snprintf(formatted, sizeof formatted, " %" PRId64 ",", value);
        setenv(setting->name, formatted, 1);
        CHECK(!setting_read(setting, &reparsed_value) && reparsed_value == value);
    }
    unsetenv(setting->name);
}

static void format_name_list(const struct name_list *list, char *text) {
    text += sprintf(text, "%s%s", list->is_exclusion ? "^" : "", list->is_exact ? "=" : "");
    for (const struct name_entry *entry = list->entries; entry < list->entries + list->count;
         entry++)
        text += sprintf(text, "%s:%d:%d:%d,", entry->name, entry->port, entry->rail, entry->plane);
}

static void check_name_list(const char *text) {
    static char formatted[TEXT_BYTES], reformatted[TEXT_BYTES];
    struct name_list list;
    if (name_list_parse("NCCL_IB_HCA", text, &list)) {
        CHECK(is_named_in_error("NCCL_IB_HCA"));
        return;
    }
    for (const struct name_entry *entry = list.entries; entry < list.entries + list.count;
         entry++) {
        CHECK(*entry->name && strstr(text, entry->name));
        CHECK(MIN(MIN(entry->port, entry->rail), entry->plane) >= -1);
        CHECK(name_list_selects(&list, entry->name, entry->port) == !list.is_exclusion);
    }
    format_name_list(&list, formatted);
    CHECK_OK(name_list_parse("NCCL_IB_HCA", formatted, &list));
    format_name_list(&list, reformatted);
    CHECK_OK(strcmp(formatted, reformatted));
}

/* Flipping a bit must move an address out of the range if and only if the bit is in the prefix. */
static void check_address_range(const char *text) {
    struct address_range range;
    if (address_range_parse(text, &range)) {
        CHECK(is_named_in_error("NCCL_IB_ADDR_RANGE"));
        return;
    }
    CHECK(range.prefix_bits >= 0 && range.prefix_bits <= 128);
    for (int bit = 0; bit < 128; bit++) {
        uint8_t address[16];
        memcpy(address, range.prefix, sizeof address);
        address[bit / 8] ^= 128 >> bit % 8;
        CHECK(address_range_contains(&range, address) == (bit >= range.prefix_bits));
    }
}

/* Bytes from 224 expand to keywords that a fuzzer would be slow to find. */
static char *consume_text(struct fuzz_input *input) {
    static const char *const words[] = {"10.1.0.0/",  "fd00::/",    "mlx5_0:1,", "0x",
                                        "2147483647", "4294967296", "AF_INET",   "auto"};
    static char text[TEXT_BYTES];
    char *end = text;
    for (*end = 0; input->remaining_bytes && end < text + TEXT_BYTES / 2;) {
        uint8_t byte = consume_byte(input);
        end = stpcpy(end, byte >= 224 ? words[byte % 8] : (char[]){(char)byte, 0});
    }
    return strdup(text); /* so that ASan detects reads past its end */
}

void run_fuzz_target(struct fuzz_input *input) {
    int id = consume_byte(input) % (SETTING_COUNT + NCCL_SETTING_COUNT);
    char *text = consume_text(input);
    check_name_list(text);
    check_address_range(text);
    check_setting(id < SETTING_COUNT ? &settings[id] : &nccl_settings[id - SETTING_COUNT], text);
    free(text);
}
