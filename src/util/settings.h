/* Ferry's environment settings, declared in one table (settings.c). */
#pragma once
#include <stdint.h>

#include "ferry.h"

/* The values of FERRY_LINK_MEMORY. `shared` is for benchmarks: the ranks of one process write
 * directly to each other's receive buffers, and their proxies forward only the signals. */
enum link_memory { LINK_MEMORY_AUTO, LINK_MEMORY_DEVICE, LINK_MEMORY_HOST, LINK_MEMORY_SHARED };

enum setting_id {
    SETTING_DEBUG,
    SETTING_BACKEND,
    SETTING_MOVERS,
    SETTING_PROTOCOL,
    SETTING_TIMEOUT_MS,
    SETTING_TRANSPORT,
    SETTING_IB_EAGER_BYTES,
    SETTING_IB_QPS_PER_PORT,
    SETTING_TCP_STRIPE_BYTES,
    SETTING_TCP_SPIN_US,
    SETTING_GIN_PATH,
    SETTING_LINK_MEMORY,
    SETTING_FORCE_FLUSH,
    SETTING_MNNVL_ENABLE,
    SETTING_MNNVL_CLIQUE_ID,
    SETTING_MEM_SYNC_DOMAIN,
    SETTING_COUNT,
};

/* A setting is an integer in [min, max], or one of `choices`, whose index is its value. */
struct setting {
    const char *name;
    const char *help;
    int64_t default_value;
    int64_t min, max;
    const char *const *choices; /* terminated by nullptr */
    bool allows_base_prefix;    /* accepts the 0x and 0 prefixes, as NCCL does */
    bool clamps_to_max;         /* a value above `max` is read as `max` */
};

#define CHOICES(...)                   \
    .choices = (const char *const[]) { \
        __VA_ARGS__, nullptr           \
    }

extern const struct setting settings[SETTING_COUNT];

/* Reads the environment on every call. Ignores case, surrounding whitespace and a trailing comma.
 */
ferryResult_t setting_get(enum setting_id id, int64_t *value);

/* Like setting_get, for an entry of any table. */
ferryResult_t setting_read(const struct setting *setting, int64_t *value);

/* For callers that cannot return an error: an invalid value yields the default. */
int64_t setting_get_or_default(enum setting_id id);

/* Sets the log level from FERRY_DEBUG, then fails on the first setting with an invalid value.
 * Called whenever a group is created or a transport is opened. */
ferryResult_t settings_check(void);
