/* The host's interface to the kernels. A kernel takes a struct kernel_params for each call. */
#pragma once
#include "kernels/common/params.h"
#include "kernels/common/router.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { KERNEL_MAX_WARPS = 16, KERNEL_WARP_SIZE = 32 };

/* Small batches are bound by instruction issue, mostly of branches. Calls whose kernel_options are
 * all false therefore have specialised kernels, the fast variants. Those with
 * extended_features have the extended variants. */
enum kernel_variant {
    VARIANT_VECTOR,
    VARIANT_EXTENDED_VECTOR,
    VARIANT_BULK, /* this and all later ones use bulk copies */
    VARIANT_EXTENDED_BULK,
    VARIANT_FAST,
    VARIANT_FAST_EAGER,
    VARIANT_COUNT
};

/* The kernels of one operation, as [variant][by_expert]. Each .cu file defines one set. */
typedef void (*kernel_set[VARIANT_COUNT][2])(struct kernel_params);

extern const kernel_set intranode_count_kernels, internode_count_kernels;
extern const kernel_set intranode_dispatch_kernels, internode_dispatch_kernels;
extern const kernel_set intranode_combine_kernels, internode_combine_kernels;
extern const kernel_set intranode_barrier_kernels, internode_barrier_kernels;
extern const kernel_set apply_weights_kernels;

/* The low-latency protocol has no variants. Its kernels are by [by_expert]. */
typedef void (*layout_kernels[2])(struct kernel_params);
typedef void (*two_call_kernel)(struct kernel_params, struct kernel_params);

extern const layout_kernels low_latency_dispatch_kernels, low_latency_combine_kernels;
extern const layout_kernels low_latency_placed_dispatch_kernels;
extern const two_call_kernel low_latency_combine_with_weights_kernel;

/* By [by_expert]. The second argument is the recovery parameters; see common/elastic.h. */
typedef two_call_kernel elastic_kernels[2];

extern const elastic_kernels elastic_dispatch_kernels, elastic_combine_kernels;
extern const layout_kernels gate_kernels, elastic_count_kernels, elastic_barrier_kernels;

/* For the operations up to OP_BARRIER. Each has a struct kernel_params in static shared memory. */
static inline const void *get_elastic_kernel(uint32_t op, bool by_expert) {
    if (op == OP_DISPATCH) return (const void *)elastic_dispatch_kernels[by_expert];
    if (op == OP_COMBINE) return (const void *)elastic_combine_kernels[by_expert];
    return (const void *)(op == OP_COUNT ? elastic_count_kernels
                                         : elastic_barrier_kernels)[by_expert];
}

static inline const void *get_low_latency_kernel(uint32_t op, bool by_expert,
                                                 bool replaces_weights) {
    if (replaces_weights) return (const void *)low_latency_combine_with_weights_kernel;
    return (const void *)(op == OP_DISPATCH ? low_latency_dispatch_kernels
                                            : low_latency_combine_kernels)[by_expert];
}

static inline const void *get_kernel(uint32_t op, enum kernel_variant variant, bool by_expert,
                                     bool is_internode) {
    /* [op][is_internode], in the order of enum operation. */
    static const kernel_set *const kernel_sets[][2] = {
        {&intranode_count_kernels, &internode_count_kernels},
        {&intranode_dispatch_kernels, &internode_dispatch_kernels},
        {&intranode_combine_kernels, &internode_combine_kernels},
        {&intranode_barrier_kernels, &internode_barrier_kernels},
        {&apply_weights_kernels, &apply_weights_kernels},
    };
    static_assert(sizeof kernel_sets / sizeof *kernel_sets == OPERATION_COUNT);
    return (const void *)(*kernel_sets[op][is_internode])[variant][by_expert];
}

/* Whether the call uses none of the optional branches that the fast variants omit. */
static inline bool is_fast_path_call(const struct kernel_params *params) {
    const struct kernel_options no_options = {};
    return memcmp(&params->options, &no_options, sizeof no_options) == 0;
}

static inline enum kernel_variant select_variant(const struct kernel_params *params,
                                                 bool use_bulk_copies) {
    const struct extended_features no_features = {};
    if (memcmp(&params->options.extended, &no_features, sizeof no_features) != 0)
        return use_bulk_copies ? VARIANT_EXTENDED_BULK : VARIANT_EXTENDED_VECTOR;
    if (!use_bulk_copies) return VARIANT_VECTOR;
    if (!is_fast_path_call(params)) return VARIANT_BULK;
    return params->header.eager_send ? VARIANT_FAST_EAGER : VARIANT_FAST;
}

static inline const void *select_kernel(const struct kernel_params *params, bool use_bulk_copies) {
    if (params->low_latency.is_enabled && params->options.extended.has_placement)
        return (const void *)low_latency_placed_dispatch_kernels[params->shape.by_expert];
    if (params->elastic.is_gate) return (const void *)*gate_kernels;
    if (params->elastic.state)
        return get_elastic_kernel(params->header.op, params->shape.by_expert);
    if (params->low_latency.is_enabled)
        return get_low_latency_kernel(params->header.op, params->shape.by_expert,
                                      params->low_latency.replaces_weights);
    return get_kernel(params->header.op, select_variant(params, use_bulk_copies),
                      params->shape.by_expert, is_internode(params));
}

/* By [tile][whether the type is FP16]. */
typedef void (*router_kernel)(struct router_params);
extern const router_kernel router_kernels[TILE_KIND_COUNT][2];

static inline router_kernel select_router_kernel(const struct router_params *params) {
    return router_kernels[params->tile][params->data_type == ferryFloat16];
}

#ifdef __cplusplus
}
#endif
