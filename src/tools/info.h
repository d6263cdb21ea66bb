/* The sections of ferry-info. */
#pragma once
#include "util/log.h"

/* Adds a line to the final "To fix" list, unless it is a duplicate. */
PRINTF_LIKE(1) void add_recommendation(const char *format, ...);

/* Prints the GPUs and the links between them, and returns the GPU count. */
int print_gpus(void);
