/* How a dispatch or a combine divides its rows into chunks, and whether it sends them eagerly.
 *
 * `sm_count` is the group's default, never a single call's: the source and the destination must
 * compute the same, also in a later combine along the route. */
#pragma once
#include "backend/backend.h"

/* Across nodes, a small dispatch has fewer slices than its chunk policy by this log2. */
enum { INTERNODE_DISPATCH_COARSENING_LOG2 = 2 };

/* See kernels/common/chunk_layout.h. */
uint32_t compute_chunk_policy(const struct shape *shape, uint32_t sm_count, bool is_internode);

/* Whether the call uses the mailboxes without waiting for the destinations' headers. */
bool is_eager_send(const struct kernel_params *params, uint32_t chunk_policy);

struct chunking compute_chunking(const struct kernel_params *params, uint32_t chunk_policy,
                                 const struct device *device, uint32_t sm_count);

/* The bytes of a dispatch's chunk in the source's staging buffer, before quantisation. */
uint32_t compute_staged_bytes(const struct kernel_params *params,
                              const struct chunk_layout *layout);

/* The largest slice_count_log2 that rows of this size require in any call. */
uint32_t compute_max_slice_count_log2(uint32_t row_bytes);
