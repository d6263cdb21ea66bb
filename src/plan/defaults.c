/* See defaults.h. */
#include "defaults.h"

#include <math.h>

enum {
    /* Link bytes that an SM moves by expert: about 20 in rows of 7 KB, and 6 in rows of 2 KB. */
    SM_GB_PER_S = 14,
    /* Reads over PCIe have a higher latency, which takes more SMs to hide. */
    PCIE_GB_PER_S = 48,
    SM_PCIE_GB_PER_S = 6,
    /* For the only rank of a node, which moves just its own rows and the network's. */
    SINGLE_RANK_SM_COUNT = 32,
    /* What NVLink carries during a slot's round trip. */
    BYTES_IN_FLIGHT = 4 << 20,
    /* Sending a token is about as much work as receiving so many. */
    RECEIVES_PER_SEND = 3,
    /* Of all inputs of a reduction, which should fit a staging buffer together. */
    REDUCE_INPUT_BYTES = 16384,
    MAX_COMBINE_SLICE_BYTES = 8192,
};

uint32_t compute_default_sm_count(ferryLink_t link, const struct device *device) {
    if (link == ferryLinkSelf) return SINGLE_RANK_SM_COUNT;
    if (link == ferryLinkSameGpu || link == ferryLinkSharedMemory) return device->sm_count;
    if (link == ferryLinkPcie) return PCIE_GB_PER_S / SM_PCIE_GB_PER_S;
    return device->nvlink_gb_per_s / SM_GB_PER_S;
}

uint32_t get_link_gb_per_s(ferryLink_t link, const struct device *device) {
    enum { SHARED_MEMORY_GB_PER_S = 450 }; /* as NVLink, so that the CPU backend tests the same */
    if (link == ferryLinkPcie) return PCIE_GB_PER_S;
    return device->nvlink_gb_per_s ? device->nvlink_gb_per_s : SHARED_MEMORY_GB_PER_S;
}

float compute_mean_dst_rank_count(const struct shape *shape) {
    float rank_count = (float)shape->rank_count;
    return rank_count * (1 - powf(1 - 1 / rank_count, (float)shape->topk));
}

uint32_t compute_default_ring_bytes_log2(uint32_t rank_count, bool is_internode) {
    /* Across nodes, combine's chunks are larger. */
    if (is_internode)
        return ceil_log2(max_u32(2 * BYTES_IN_FLIGHT >> ceil_log2(rank_count), 32 << 10));
    return ceil_log2(max_u32(BYTES_IN_FLIGHT >> ceil_log2(max_u32(rank_count - 1, 1)), 128 << 10));
}

uint32_t compute_in_band_src_bytes(uint32_t rank_count) {
    /* A source's part holds a full batch of 14 KB rows, up to 32 ranks. With fewer than 8 it is
     * larger, so that the whole buffer holds a row for each top-8 entry of such a batch. */
    enum { SRC_BYTES = 512 << 10, MIN_BYTES = 8 * SRC_BYTES, MAX_BYTES = 32 * SRC_BYTES };
    uint32_t buffer_bytes = min_u32(max_u32(rank_count * SRC_BYTES, MIN_BYTES), MAX_BYTES);
    return buffer_bytes / rank_count / LINE_BYTES * LINE_BYTES;
}

uint32_t compute_send_warp_count(const struct shape *shape, uint32_t warp_count) {
    float send_fraction =
        RECEIVES_PER_SEND / (RECEIVES_PER_SEND + compute_mean_dst_rank_count(shape));
    return max_u32((uint32_t)((float)warp_count * send_fraction + 0.5f), 1);
}

/* Small slices free their slots early, but a reduction of few inputs then has too few bytes in
 * flight. */
uint32_t compute_combine_slice_bytes(const struct shape *shape, const struct device *device) {
    if (device->max_warp_count == 1)
        return REDUCE_INPUT_BYTES; /* a CPU does not stage the inputs */
    uint32_t self_input_count =
        shape->by_expert ? (shape->topk + shape->rank_count - 1) / shape->rank_count : 1;
    uint32_t input_count = min_u32(shape->topk, shape->rank_count - 1 + self_input_count);
    return min_u32(max_u32(REDUCE_INPUT_BYTES >> ceil_log2(input_count), MIN_COMBINE_SLICE_BYTES),
                   MAX_COMBINE_SLICE_BYTES);
}
