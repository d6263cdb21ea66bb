/* The timeouts of calls that connect ranks. */
#include "group.h"
#include "util/settings.h"

int64_t get_creation_timeout_ms(const ferryConfig_t *config) {
    /* Loading kernels and NCCL's first connections can take seconds. */
    enum { MIN_TIMEOUT_MS = 10000 };
    bool has_timeout = config && config->size >= MIN_CONFIG_BYTES && config->timeoutMs > 0;
    return max_u32(has_timeout ? config->timeoutMs : setting_get_or_default(SETTING_TIMEOUT_MS),
                   MIN_TIMEOUT_MS);
}

/* Surviving ranks detect a failure up to 1.25 * timeoutMs apart. */
int64_t get_liveness_timeout_ms(const struct group *group) {
    return 2 * (int64_t)group->config.timeoutMs;
}

int64_t get_collective_timeout_ms(const struct group *group) {
    return get_liveness_timeout_ms(group) + get_creation_timeout_ms(&group->config);
}
