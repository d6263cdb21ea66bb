/* Validates a caller's route and row format, and stores them in a launch's parameters. */
#pragma once
#include "request.h"

/* The route's shape, without its capacity and table. */
ferryResult_t parse_shape(struct kernel_params *params, const ferryRoute_t *route);

/* The whole route, for the request's last launch. */
ferryResult_t parse_route(struct request *request, const struct group *group,
                          const ferryRoute_t *route);

/* Rows of `hidden` values of `value_bits` bits each. */
ferryResult_t parse_row_format(struct kernel_params *params, int hidden, int value_bits);

static inline int get_value_bits(ferryDataType_t type) {
    return type == ferryFloat32 ? 32 : type == ferryFloat8 ? 8 : type == ferryFloat4 ? 4 : 16;
}
