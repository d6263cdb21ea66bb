/* The quantize primitive. A lane takes 16 values, so a scale block spans 8, 2 or 1 lanes. */
#pragma once
#include "staging.cuh"
#include "vector.cuh"

enum { VALUES_PER_LANE = 16 };

DEVICE_INLINE uint32_t to_e4m3_pair(float low, float high) {
#ifdef HAS_E4M3_CONVERSION
    return convert_e4m3_pair(low, high);
#else
    return to_e4m3(low) | to_e4m3(high) << 8;
#endif
}

DEVICE_INLINE uint2 to_e4m3_vector(struct values values, float factor) {
    uint32_t pairs[4];
    UNROLLED_FOR (int i = 0; i < 4; i++)
        pairs[i] =
            to_e4m3_pair(values.elements[2 * i] * factor, values.elements[2 * i + 1] * factor);
    return make_uint2(pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16);
}

DEVICE_INLINE uint32_t to_e2m1_vector(struct values values, float factor) {
    uint32_t word = 0;
    UNROLLED_FOR (int i = 0; i < 8; i++) word |= to_e2m1(values.elements[i] * factor) << 4 * i;
    return word;
}

/* Magnitudes are ordered like their bit patterns, so one instruction compares two. */
DEVICE_INLINE float compute_amax(uint4 low, uint4 high, uint32_t data_type) {
    const uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    uint32_t pair = 0;
    UNROLLED_FOR (int i = 0; i < 8; i++) pair = __vmaxu2(pair, words[i] & 0x7FFF7FFF);
    float amax = decode_vector(make_uint4(max_u32(pair >> 16, pair & 0xFFFF), 0, 0, 0), data_type)
                     .elements[0];
    if (amax < INFINITY) return amax;
    amax = 0;
    UNROLLED_FOR (int i = 0; i < 8; i++)
        amax = fmaxf(amax, fmaxf(get_finite_magnitude(decode_vector(low, data_type).elements[i]),
                                 get_finite_magnitude(decode_vector(high, data_type).elements[i])));
    return amax;
}

DEVICE_INLINE void store_codes(char *payload, uint32_t unit, bool is_active, struct values low,
                               struct values high, float factor, uint32_t quantize) {
    if (quantize == ferryQuantizeNvfp4) {
        uint2 codes = make_uint2(to_e2m1_vector(low, factor), to_e2m1_vector(high, factor));
        if (is_active) ((uint2 *)payload)[unit] = codes;
    } else {
        uint2 left = to_e4m3_vector(low, factor), right = to_e4m3_vector(high, factor);
        if (is_active) ((uint4 *)payload)[unit] = make_uint4(left.x, left.y, right.x, right.y);
    }
}

DEVICE_INLINE void quantize_typed(char *payload, uint32_t unit_count, char *scales,
                                  uint32_t data_type, uint32_t quantize, float global_scale) {
    constexpr int BATCH_SIZE = 2; /* units, whose long dependency chains then overlap */
    uint32_t lanes_per_block = get_quantize_block_size(quantize) / VALUES_PER_LANE;
    ROLLED_FOR (uint32_t first = 0; first < unit_count; first += BATCH_SIZE * LANES) {
        uint4 low[BATCH_SIZE], high[BATCH_SIZE];
        float amax[BATCH_SIZE];
        UNROLLED_FOR (uint32_t i = 0, unit = first + get_lane_index(); i < BATCH_SIZE;
                      i++, unit += LANES) {
            const uint4 *src_ptr = (const uint4 *)payload + 2 * unit;
            low[i] = unit < unit_count ? src_ptr[0] : uint4{};
            high[i] = unit < unit_count ? src_ptr[1] : uint4{};
        }
        sync_warp(); /* the codes will overwrite other lanes' values */
        UNROLLED_FOR (int i = 0; i < BATCH_SIZE; i++)
            amax[i] = compute_amax(low[i], high[i], data_type);
        UNROLLED_FOR (uint32_t lane_delta = 1; lane_delta < lanes_per_block; lane_delta *= 2)
            UNROLLED_FOR (int i = 0; i < BATCH_SIZE; i++)
                amax[i] = fmaxf(amax[i], __shfl_xor_sync(FULL_WARP_MASK, amax[i], lane_delta));
        struct block_scale scale[BATCH_SIZE];
        UNROLLED_FOR (int i = 0; i < BATCH_SIZE; i++)
            scale[i] = compute_block_scale(amax[i], quantize, global_scale);
        UNROLLED_FOR (uint32_t i = 0, unit = first + get_lane_index(); i < BATCH_SIZE;
                      i++, unit += LANES) {
            store_codes(payload, unit, unit < unit_count, decode_vector(low[i], data_type),
                        decode_vector(high[i], data_type), scale[i].factor, quantize);
            if (unit % lanes_per_block || unit >= unit_count) continue;
            if (get_quantize_scale_bytes(quantize) == 4)
                ((uint32_t *)scales)[unit / lanes_per_block] = scale[i].stored;
            else
                scales[unit / lanes_per_block] = (char)scale[i].stored;
        }
    }
    uint32_t scale_bytes =
        (unit_count + lanes_per_block - 1) / lanes_per_block * get_quantize_scale_bytes(quantize);
    if (get_lane_index() < -scale_bytes % 4) scales[scale_bytes + get_lane_index()] = 0;
}

/* Quantises byte_count bytes of 16-bit values in place, and pads their scales to a word. */
DEVICE_NOINLINE void quantize_in_place(char *payload, uint32_t byte_count, char *scales,
                                       uint32_t data_type, uint32_t quantize,
                                       const float *global_scale) {
    ASSUME_SHARED(payload), ASSUME_SHARED(scales);
    uint32_t unit_count = byte_count / (2 * VALUES_PER_LANE);
    UNROLLED_FOR (uint32_t format = ferryQuantizeFp8; format <= ferryQuantizeNvfp4; format++)
        UNROLLED_FOR (uint32_t input_type = ferryBfloat16; input_type <= ferryFloat16; input_type++)
            if (quantize == format &&
                data_type == input_type) /* constants in each copy of the loop */
                quantize_typed(payload, unit_count, scales, input_type, format,
                               format == ferryQuantizeNvfp4 && global_scale ? *global_scale : 1);
}

/* quantize_in_place is not inlined, so passing it `staging` would force that struct into memory. */
DEVICE_INLINE void quantize_staged(struct staging_buffer *staging, uint32_t offset,
                                   uint32_t byte_count, char *scales, uint32_t data_type,
                                   uint32_t quantize, const float *global_scale) {
    quantize_in_place(staging->data + offset, byte_count, scales, data_type, quantize,
                      global_scale);
}
