/* The table of environment variables, and its parser. */
#include "settings.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "environment.h"
#include "log.h"

const struct setting settings[SETTING_COUNT] = {
    [SETTING_DEBUG] = {"FERRY_DEBUG", "log level of messages on stderr", LOG_WARN,
                       CHOICES("none", "warn", "info")},
    [SETTING_BACKEND] = {"FERRY_BACKEND", "backend of groups whose config.backend is auto", 0,
                         CHOICES("auto", "cuda", "host")},
    [SETTING_MOVERS] = {"FERRY_MOVERS",
                        "'vector' forces the SM80 copy primitives, and the Simple protocol", 0,
                        CHOICES("auto", "vector")},
    [SETTING_PROTOCOL] = {"FERRY_PROTOCOL", "'simple' turns the low-latency protocol off", 0,
                          CHOICES("auto", "simple")},
    [SETTING_TIMEOUT_MS] = {"FERRY_TIMEOUT_MS", "timeout of each wait for a peer", 100000, .min = 1,
                            .max = INT32_MAX},
    [SETTING_TRANSPORT] = {"FERRY_TRANSPORT",
                           "'auto' selects verbs if an RDMA port is up, else TCP", 0,
                           CHOICES("auto", "verbs", "tcp")},
    [SETTING_IB_EAGER_BYTES] = {"FERRY_IB_EAGER_BYTES",
                                "smaller messages are sent before their receive is posted", 1024,
                                .max = 1024},
    [SETTING_IB_QPS_PER_PORT] = {"FERRY_IB_QPS_PER_PORT",
                                 "a group's queue pairs per peer and port; 0 is automatic", 0,
                                 .max = 128},
    [SETTING_TCP_STRIPE_BYTES] = {"FERRY_TCP_STRIPE_BYTES",
                                  "messages of at least this size use the TCP I/O threads", 65536,
                                  .min = 1024, .max = INT32_MAX},
    [SETTING_TCP_SPIN_US] = {"FERRY_TCP_SPIN_US",
                             "time that a TCP I/O thread polls before it sleeps", 200,
                             .max = 1000000},
    [SETTING_GIN_PATH] = {"FERRY_GIN_PATH",
                          "'auto' selects direct if every NIC supports GPUDirect RDMA", 0,
                          CHOICES("auto", "direct", "staged")},
    [SETTING_LINK_MEMORY] = {"FERRY_LINK_MEMORY", "memory type of a group's network buffers", 0,
                             CHOICES("auto", "device", "host", "shared")},
    [SETTING_FORCE_FLUSH] = {"NCCL_NET_FORCE_FLUSH",
                             "flush a group's received RDMA writes on every GPU", 0, .max = 1,
                             .clamps_to_max = true},
    [SETTING_MNNVL_ENABLE] = {"NCCL_MNNVL_ENABLE", "use NVLink between hosts", 1, .max = 1,
                              .clamps_to_max = true},
    [SETTING_MNNVL_CLIQUE_ID] = {"NCCL_MNNVL_CLIQUE_ID",
                                 "if not negative, replaces the ID of the GPU's NVLink clique", -1,
                                 .min = -2, .max = UINT32_MAX, .allows_base_prefix = true},
    [SETTING_MEM_SYNC_DOMAIN] = {"NCCL_MEM_SYNC_DOMAIN",
                                 "1 launches in the remote memory synchronization domain", 1,
                                 .max = 1, .clamps_to_max = true},
};

static bool parse_setting(const struct setting *setting, const char *text, int64_t *value) {
    static const char whitespace[] = " \t\r\n";
    text += strspn(text, whitespace);
    size_t length = strlen(text);
    while (length && (text[length - 1] == ',' || strchr(whitespace, text[length - 1]))) length--;
    if (!length) {
        *value = setting->default_value;
        return true;
    }
    if (setting->choices) {
        for (*value = 0; setting->choices[*value]; ++*value) {
            const char *choice = setting->choices[*value];
            if (strlen(choice) == length && !strncasecmp(choice, text, length)) return true;
        }
        return false;
    }
    char *end;
    errno = 0;
    *value = strtoll(text, &end, setting->allows_base_prefix ? 0 : 10);
    if (setting->clamps_to_max && *value > setting->max) *value = setting->max;
    return !errno && end == text + length && *value >= setting->min && *value <= setting->max;
}

ferryResult_t setting_get(enum setting_id id, int64_t *value) {
    return setting_read(&settings[id], value);
}

ferryResult_t setting_read(const struct setting *setting, int64_t *value) {
    const char *text = get_environment_value(setting->name);
    if (parse_setting(setting, text ? text : "", value)) return ferrySuccess;
    if (!setting->choices)
        return FAIL(ferryInvalidArgument,
                    "%s is '%.64s'; it must be an integer from %" PRId64 " to %" PRId64,
                    setting->name, text, setting->min, setting->max);
    char list[128];
    int list_length = 0;
    for (const char *const *choice = setting->choices; *choice; choice++)
        list_length += snprintf(list + list_length, sizeof list - list_length, "%s%s",
                                list_length ? ", " : "", *choice);
    return FAIL(ferryInvalidArgument, "%s is '%.64s'; it must be one of %s", setting->name, text,
                list);
}

static int64_t parse_or_get_default(enum setting_id id, const char *text) {
    int64_t value;
    return text && parse_setting(&settings[id], text, &value) ? value : settings[id].default_value;
}

int64_t setting_get_or_default(enum setting_id id) {
    return parse_or_get_default(id, get_environment_value(settings[id].name));
}

/* For errors that precede the first group or transport. It reads no configuration file, since the
 * program may set NCCL_CONF_FILE after it has loaded Ferry. */
[[gnu::constructor]] static void apply_initial_log_level(void) {
    log_set_level(parse_or_get_default(SETTING_DEBUG, getenv(settings[SETTING_DEBUG].name)));
}

ferryResult_t settings_check(void) {
    log_set_level(setting_get_or_default(SETTING_DEBUG));
    int64_t value;
    for (int id = 0; id < SETTING_COUNT; id++) TRY(setting_get(id, &value));
    return ferrySuccess;
}
