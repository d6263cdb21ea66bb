/* Values that users need not tune. Each comes from a model of the link or the shape;
 * docs/performance.md has the measurements behind the constants. */
#pragma once
#include "backend/backend.h"

/* The SMs that saturate a link of this kind. The GPU may have fewer. */
uint32_t compute_default_sm_count(ferryLink_t link, const struct device *device);

/* The rate of a link between local ranks, per direction. Ranks on one GPU count as on NVLink, so
 * that they make the same choices. */
uint32_t get_link_gb_per_s(ferryLink_t link, const struct device *device);

/* The expected number of destination ranks of a token under uniform routing. */
float compute_mean_dst_rank_count(const struct shape *shape);

/* Of the ring to each peer. */
uint32_t compute_default_ring_bytes_log2(uint32_t rank_count, bool is_internode);

/* Of a buffer set's in-band buffer, for each source rank. */
uint32_t compute_in_band_src_bytes(uint32_t rank_count);

/* Of a block's warps, those that send in a long dispatch, while the others receive. */
uint32_t compute_send_warp_count(const struct shape *shape, uint32_t warp_count);

/* The maximum size of an intranode combine's slice. */
uint32_t compute_combine_slice_bytes(const struct shape *shape, const struct device *device);

enum { MIN_COMBINE_SLICE_BYTES = 2048 };
