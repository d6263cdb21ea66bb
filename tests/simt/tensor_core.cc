/* The emulator's tensor core instructions, with the fragment layouts of the PTX manual. */
#include <cmath>
#include <cstring>

#include "kernels/common/formats.h"
#include "simt.h"

uint4 simt_load_matrices(const void *row) {
    const uint64_t *rows = simt_exchange_values((uintptr_t)row, __LINE__);
    auto load_word = [&](int matrix) {
        return ((const uint32_t *)rows[8 * matrix + SIMT_LANE / 4])[SIMT_LANE % 4];
    };
    return {load_word(0), load_word(1), load_word(2), load_word(3)};
}

void simt_multiply_accumulate(float sums[4], uint4 left, uint2 right, bool is_bfloat16) {
    struct fragments {
        uint16_t left[8], right[4];
    } local;
    memcpy(local.left, &left, sizeof left);
    memcpy(local.right, &right, sizeof right);
    const uint64_t *addresses = simt_exchange_values((uintptr_t)&local, __LINE__);
    auto get_lane = [&](int group, int k) {
        return (const fragments *)addresses[4 * group + k % 8 / 2];
    };
    uint32_t data_type = is_bfloat16 ? ferryBfloat16 : ferryFloat16;
    for (int i = 0; i < 4; i++) {
        int row = SIMT_LANE / 4 + i / 2 * 8, column = SIMT_LANE % 4 * 2 + i % 2;
        double sum = sums[i];
        for (int k = 0; k < 16; k++) {
            uint16_t a = get_lane(row % 8, k)->left[k / 8 * 4 + row / 8 * 2 + k % 2];
            uint16_t b = get_lane(column, k)->right[k / 8 * 2 + k % 2];
            sum += (double)decode_16_bits(a, data_type) * decode_16_bits(b, data_type);
        }
        sums[i] = (float)sum;
        if (std::abs(sums[i]) > std::abs(sum)) sums[i] = std::nextafter(sums[i], 0.0f);
    }
    __syncwarp(); /* `local` stays valid until every lane has read it */
}
