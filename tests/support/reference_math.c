/* The reference's arithmetic. Loops are branch-free so that they vectorize: a large batch has 10^9
 * values. */
#include "reference_math.h"

#include <math.h>
#include <string.h>
#include <sys/param.h>

/* ThreadSanitizer cannot run the ifunc resolver that selects a clone. */
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define TARGET_CLONES(extension) __attribute__((target_clones(extension, "default")))
#else
#define TARGET_CLONES(extension)
#endif

enum {
    MAGNITUDE_MASK = 0x7FFFFFFF,
    INFINITY_BITS = 0x7F800000,
    FP32_MANTISSA = 23,
    FP32_BIAS = 127
};

static inline uint32_t float_to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float bits_to_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline int32_t get_magnitude_bits(float value) {
    return float_to_bits(value) & MAGNITUDE_MASK;
}

static inline bool is_nan(float value) {
    return get_magnitude_bits(value) > INFINITY_BITS;
}

/* Rounds to a narrow floating-point format. Adding a float whose ULP equals that format's ULP makes
 * the processor round to nearest even, and leaves the number of ULPs in the low bits. */
static inline uint32_t encode_minifloat(float value, int exponent_bits, int mantissa_bits,
                                        float max_value) {
    int32_t min_exponent = FP32_BIAS + 2 - (1 << (exponent_bits - 1));
    int32_t magnitude = MIN(get_magnitude_bits(value), get_magnitude_bits(max_value));
    int32_t exponent = MAX(magnitude >> FP32_MANTISSA, min_exponent);
    uint32_t pivot = (uint32_t)(exponent + FP32_MANTISSA - mantissa_bits) << FP32_MANTISSA;
    uint32_t steps = float_to_bits(bits_to_float(magnitude) + bits_to_float(pivot)) - pivot;
    uint32_t sign = float_to_bits(value) >> 31 << (exponent_bits + mantissa_bits);
    return sign | (((exponent - min_exponent) << mantissa_bits) + steps);
}

static inline uint8_t round_e4m3(float value) {
    uint32_t code = encode_minifloat(value, 4, 3, 448);
    return is_nan(value) ? 0x7F : code;
}

static inline uint8_t round_e2m1(float value) {
    uint32_t code = encode_minifloat(value, 2, 1, 6);
    return is_nan(value) ? 0x7 : code;
}

static inline uint16_t round_fp16(float value) {
    uint32_t code = encode_minifloat(value, 5, 10, 65536); /* encodes as infinity */
    return is_nan(value) ? 0x7FFF : code;
}

static inline uint16_t round_bf16(float value) {
    uint32_t bits = float_to_bits(value);
    return is_nan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

static inline float decode_fp16(uint16_t code) {
    uint32_t magnitude = float_to_bits(bits_to_float((code & 0x7FFFu) << 13) * 0x1p112f);
    uint32_t special_exponent = (code & 0x7C00) == 0x7C00 ? INFINITY_BITS : 0;
    return bits_to_float((code & 0x8000u) << 16 | magnitude | special_exponent);
}

static float decode_positive_e4m3(uint8_t code) {
    int exponent = code >> 3, mantissa = code & 7;
    return exponent ? ldexpf(8 + mantissa, exponent - 10) : ldexpf(mantissa, -9);
}

uint8_t reference_encode_e4m3(float value) {
    return round_e4m3(value);
}

uint8_t reference_encode_e2m1(float value) {
    return round_e2m1(value);
}

uint8_t reference_encode_ue8m0(float value) {
    uint32_t exponent = (float_to_bits(value) + (1u << FP32_MANTISSA) - 1) >> FP32_MANTISSA;
    return MAX(exponent, 1);
}

size_t get_row_byte_count(ferryDataType_t type, int value_count) {
    static const size_t bits[] = {[ferryBfloat16] = 16,
                                  [ferryFloat16] = 16,
                                  [ferryFloat32] = 32,
                                  [ferryFloat8] = 8,
                                  [ferryFloat4] = 4};
    return value_count * bits[type] / 8;
}

TARGET_CLONES("avx2")
void reference_widen(ferryDataType_t type, const void *src, float *dst, int count) {
    const uint16_t *halves = src;
    if (type == ferryBfloat16)
        for (int i = 0; i < count; i++) dst[i] = bits_to_float((uint32_t)halves[i] << 16);
    else if (type == ferryFloat16)
        for (int i = 0; i < count; i++) dst[i] = decode_fp16(halves[i]);
    else
        memcpy(dst, src, count * sizeof *dst);
}

TARGET_CLONES("avx2")
void reference_narrow(ferryDataType_t type, const float *src, void *dst, int count) {
    uint16_t *halves = dst;
    uint32_t *words = dst;
    if (type == ferryBfloat16)
        for (int i = 0; i < count; i++) halves[i] = round_bf16(src[i]);
    else if (type == ferryFloat16)
        for (int i = 0; i < count; i++) halves[i] = round_fp16(src[i]);
    else
        for (int i = 0; i < count; i++)
            words[i] = is_nan(src[i]) ? MAGNITUDE_MASK : float_to_bits(src[i]);
}

TARGET_CLONES("fma")
void reference_accumulate(float *sums, float weight, const float *values, int count) {
    for (int i = 0; i < count; i++) sums[i] = fmaf(weight, values[i], sums[i]);
}

float compute_ordered_dot(ferryDataType_t type, const float *left, const float *right, int count) {
    float sums[32] = {};
    int values_per_vector = 16 / get_row_byte_count(type, 1);
    for (int i = 0; i < count; i++) {
        float *sum = &sums[i / values_per_vector % 32];
        *sum = fmaf(left[i], right[i], *sum);
    }
    for (int distance = 16; distance; distance /= 2)
        for (int i = 0; i < distance; i++) sums[i] += sums[i + distance];
    return sums[0];
}

static int get_block_size(ferryQuantize_t format) {
    return format == ferryQuantizeNvfp4 ? 16 : format == ferryQuantizeMxfp8 ? 32 : 128;
}

static bool has_fp32_scales(ferryQuantize_t format) {
    return format == ferryQuantizeFp8 || format == ferryQuantizeFp8Pow2;
}

ferryDataType_t get_quantized_type(ferryQuantize_t format) {
    return format == ferryQuantizeNvfp4 ? ferryFloat4 : ferryFloat8;
}

int get_quantized_scale_bytes(ferryQuantize_t format, int value_count) {
    int block_count = howmany(value_count, get_block_size(format));
    if (has_fp32_scales(format)) return 4 * block_count;
    return format == ferryQuantizeFp8Ue8m0 ? roundup(block_count, 4) : block_count;
}

static inline float find_finite_amax(const float *values, int count) {
    int32_t max_value = 0;
    for (int i = 0; i < count; i++) {
        int32_t magnitude = get_magnitude_bits(values[i]);
        int32_t finite = magnitude & -(magnitude < INFINITY_BITS);
        max_value = MAX(max_value, finite);
    }
    return bits_to_float(max_value);
}

struct block_scale {
    float value;      /* for formats with FP32 scales */
    uint8_t code;     /* for formats with 8-bit scales */
    float multiplier; /* applied to the block's values */
};

static struct block_scale choose_e4m3_scale(ferryQuantize_t format, float amax) {
    if (format == ferryQuantizeFp8) return (struct block_scale){amax / 448, 0, 448 / amax};
    uint8_t code = reference_encode_ue8m0(amax / 448);
    float value = bits_to_float((uint32_t)code << FP32_MANTISSA);
    return (struct block_scale){value, code, 1 / value};
}

static struct block_scale choose_scale(ferryQuantize_t format, float global_scale, float amax) {
    if (format == ferryQuantizeNvfp4) {
        uint8_t code = round_e4m3(amax * (global_scale / 6));
        float value = decode_positive_e4m3(code);
        return (struct block_scale){value, code, code ? global_scale / value : 0};
    }
    return choose_e4m3_scale(format, format == ferryQuantizeMxfp8 ? amax : MAX(amax, 1e-4f));
}

void accumulate_quantized(ferryQuantize_t format, float *sums, float weight, const float *values,
                          int count) {
    float decoded[256];
    for (int code = 0; code < 128; code++)
        decoded[128 + code] = -(decoded[code] = decode_positive_e4m3(code));
    for (int first = 0, end; first < count; first = end) {
        end = MIN(first + get_block_size(format), count);
        bool is_finite = true;
        for (int i = first; i < end; i++)
            is_finite &= get_magnitude_bits(values[i]) < INFINITY_BITS;
        float amax = find_finite_amax(values + first, end - first);
        struct block_scale scale = choose_e4m3_scale(format, MAX(amax, 0x1p-100f));
        for (int i = first; i < end; i++)
            sums[i] = is_finite ? fmaf(weight * scale.value,
                                       decoded[round_e4m3(values[i] * scale.multiplier)], sums[i])
                                : NAN;
    }
}

TARGET_CLONES("avx2")
void quantize_row(ferryQuantize_t format, float global_scale, const float *restrict values,
                  int count, uint8_t *restrict payload, uint8_t *restrict scales) {
    size_t size = get_block_size(format);
    for (size_t block = 0, first = 0; first < (size_t)count; block++, first += size) {
        size_t end = MIN(first + size, (size_t)count);
        struct block_scale scale =
            choose_scale(format, global_scale, find_finite_amax(values + first, end - first));

        if (scales && has_fp32_scales(format))
            memcpy(scales + 4 * block, &scale.value, 4);
        else if (scales)
            scales[block] = scale.code;

        if (payload && format == ferryQuantizeNvfp4)
            for (size_t i = first / 2; i < end / 2; i++)
                payload[i] = round_e2m1(values[2 * i] * scale.multiplier) |
                             round_e2m1(values[2 * i + 1] * scale.multiplier) << 4;
        else if (payload)
            for (size_t i = first; i < end; i++)
                payload[i] = round_e4m3(values[i] * scale.multiplier);
    }
}
