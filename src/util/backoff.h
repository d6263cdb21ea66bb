/* Exponential backoff for loops that poll. */
#pragma once
#include <stdint.h>
#include <unistd.h>

struct backoff {
    uint32_t delay_us; /* of the next sleep */
    uint32_t max_delay_us;
};

static inline void sleep_with_backoff(struct backoff *backoff) {
    usleep(backoff->delay_us);
    uint32_t next_delay_us = backoff->delay_us + backoff->delay_us / 2 + 1;
    backoff->delay_us =
        next_delay_us < backoff->max_delay_us ? next_delay_us : backoff->max_delay_us;
}
