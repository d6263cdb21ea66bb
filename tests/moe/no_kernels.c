/* Stubs for kernels.cu in a build without CUDA, where every test that needs it is skipped. */
#include "kernels.h"

#if !FERRY_CUDA
void load_test_kernels(void) {}

bool launch_delayed_copy(void *, const void *, int, size_t, int, ferryStream_t) {
    return false;
}

bool launch_grid_barrier(unsigned *, ferryStream_t) {
    return false;
}

bool launch_verify_ranges(const struct verify_list *, int, struct verify_counters *,
                          ferryStream_t) {
    return false;
}

bool launch_store_stress(void *, size_t, ferryStream_t) {
    return false;
}

bool has_stream_failed(ferryStream_t) {
    return false;
}

size_t get_free_gpu_bytes(void) {
    return 0;
}

bool convert_with_cuda(float, struct cuda_conversions *) {
    return false;
}
#endif
