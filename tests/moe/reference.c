/* Tests of the reference implementation, on which all other tests depend. */
#include <criterion/criterion.h>
#include <criterion/redirect.h>
#include <math.h>
#include <string.h>

#include "cases.h"
#include "kernels.h"
#include "tests/support/reference_math.h"

static void compare_with_cuda(uint32_t bits) {
    float value, widened;
    memcpy(&value, &bits, sizeof value);
    struct cuda_conversions cuda;
    if (!convert_with_cuda(value, &cuda)) skip_test("this build has no cuda_fp4.h");
    uint16_t bf16, fp16;
    reference_narrow(ferryBfloat16, &value, &bf16, 1);
    reference_narrow(ferryFloat16, &value, &fp16, 1);
    reference_widen(ferryFloat16, &fp16, &widened, 1);
    bool has_scale = value >= 0x1p-126f && value <= 0x1p127f;
    const char *mismatched_format =
        bf16 != cuda.bf16                                              ? "BF16"
        : fp16 != cuda.fp16                                            ? "FP16"
        : (isnan(value) ? !isnan(widened) : widened != cuda.from_fp16) ? "widened FP16"
        : reference_encode_e4m3(value) != cuda.e4m3                    ? "E4M3"
        : reference_encode_e2m1(value) != cuda.e2m1                    ? "E2M1"
        : has_scale && reference_encode_ue8m0(value) != cuda.ue8m0     ? "UE8M0"
                                                                       : nullptr;
    if (mismatched_format)
        cr_assert_fail("0x%08x (%g) differs from CUDA's %s", bits, value, mismatched_format);
}

/* Every value that any of the formats holds, every tie between two, and their neighbours. */
Test(plain, conversions_match_cuda) {
    for (uint32_t high = 0; high < 1 << 20; high++)
        for (int ulp_offset = -1; ulp_offset <= 1; ulp_offset++)
            compare_with_cuda((high << 12) + ulp_offset);
}

Test(plain, quantization_matches_known_values) {
    float values[32] = {7, -3.5f, 0.875f, -0.0f, INFINITY, NAN};
    uint8_t payload[32], scales[4];
    float scale;

    quantize_row(ferryQuantizeFp8, 1, values, 32, payload, (uint8_t *)&scale);
    cr_expect_eq(scale, 0x1p-6f);
    cr_expect_arr_eq(payload, ((uint8_t[]){0x7E, 0xF6, 0x66, 0x80, 0x7E, 0x7F, 0}), 7);

    values[0] = 8; /* 8 / 448 rounds up to 2^-5 */
    quantize_row(ferryQuantizeMxfp8, 1, values, 32, payload, scales);
    cr_expect_eq(scales[0], 127 - 5);
    cr_expect_arr_eq(payload, ((uint8_t[]){0x78, 0xEE, 0x5E, 0x80, 0x7E, 0x7F, 0}), 7);

    /* The scale is 8 * 3 / 6 = 4, so the values become 6, -2.625, 0.656, -0, 6 and 6. */
    quantize_row(ferryQuantizeNvfp4, 3, values, 32, payload, scales);
    cr_expect_arr_eq(scales, ((uint8_t[]){0x48, 0}), 2);
    cr_expect_arr_eq(payload, ((uint8_t[]){0xD7, 0x81, 0x77, 0}), 4);
}

Test(plain, buffer_check_detects_misplaced_bytes, .init = cr_redirect_stderr) {
    struct rank rank = {.device = &host_device, .rank_count = 2};
    struct workload workload = get_default_workload();
    struct reference reference;
    reference_create(&reference, &workload, 0, rank.rank_count, rank.rank_nodes);
    struct buffer buffer = buffer_create(&rank, reference.arrays[TOKENS], MEMORY_KIND_USER, false);
    char *rows = buffer.data;
    ptrdiff_t row = buffer.array.row_bytes, end = array_get_bytes(&buffer.array);
    /* Destination and source offsets: another row, another column, and both guards. */
    const ptrdiff_t copies[][2] = {{32, row + 32}, {end - 16, end - 32}, {-16, 0}, {end, 0}};
    for (int i = 0; i < ARRAY_SIZE(copies); i++) {
        buffer_reset(&rank, &buffer, &reference);
        cr_expect_eq(buffer_check(&rank, &buffer, &reference), 0);
        memcpy(rows + copies[i][0], rows + copies[i][1], 16);
        cr_expect_geq(buffer_check(&rank, &buffer, &reference), 7);
    }
    cr_expect_eq(get_failure_count(), ARRAY_SIZE(copies));
    buffer_destroy(&rank, &buffer);
    reference_destroy(&reference);
}
