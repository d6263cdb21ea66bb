/* The monotonic clock. */
#pragma once
#include <stdint.h>
#include <time.h>

static inline uint64_t get_time_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

static inline int64_t get_time_ms(void) {
    return get_time_ns() / 1000000;
}
