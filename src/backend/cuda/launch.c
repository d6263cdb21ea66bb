/* Loads and launches the CUDA kernels. */
#include "gpu.h"
#include "kernels/cuda/kernels.h"

static ferryResult_t load_kernel(struct gpu *gpu, const void *kernel, int smem_bytes) {
    struct cudaFuncAttributes attributes;
    TRY(CUDA(cudaFuncGetAttributes, &attributes, kernel));
    int dynamic_smem_bytes = smem_bytes - (int)attributes.sharedSizeBytes;
    gpu->device.max_smem_bytes = min_u32(gpu->device.max_smem_bytes, dynamic_smem_bytes);
    return CUDA(cudaFuncSetAttribute, kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                dynamic_smem_bytes);
}

/* A router has no group to keep its state, so each launch loads its kernel if that is needed. */
static ferryResult_t load_router_kernel(const void *kernel, bool *has_dependent_launch) {
    struct cudaFuncAttributes attributes;
    TRY(CUDA(cudaFuncGetAttributes, &attributes, kernel));
    *has_dependent_launch = attributes.ptxVersion >= 90;
    if (attributes.maxDynamicSharedSizeBytes >= MAX_ROUTER_SMEM_BYTES) return ferrySuccess;
    return CUDA(cudaFuncSetAttribute, kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                MAX_ROUTER_SMEM_BYTES);
}

/* Their static shared memory must not lower the limit of other groups. */
static ferryResult_t load_elastic_kernels(struct gpu *gpu, int smem_bytes) {
    uint32_t max_smem_bytes = gpu->device.max_smem_bytes;
    TRY(load_kernel(gpu, *gate_kernels, smem_bytes));
    for (int op = 0; op <= OP_BARRIER; op++)
        for (int by_expert = 0; by_expert < 2; by_expert++)
            TRY(load_kernel(gpu, get_elastic_kernel(op, by_expert), smem_bytes));
    gpu->device.elastic_smem_bytes = gpu->device.max_smem_bytes;
    gpu->device.max_smem_bytes = max_smem_bytes;
    return ferrySuccess;
}

/* Loads all kernels. Lazy loading at the first launch could wait for a peer's running kernel, which
 * in turn waits for that launch. */
ferryResult_t gpu_load_kernels(struct gpu *gpu) {
    struct cudaFuncAttributes attributes;
    TRY(CUDA(cudaFuncGetAttributes, &attributes,
             get_kernel(OP_BARRIER, VARIANT_VECTOR, false, false)));
    gpu->has_dependent_launch = attributes.ptxVersion >= 90;
    gpu->device.has_bulk_copies = gpu->device.has_bulk_copies && attributes.ptxVersion >= 90;
    for (int tile = 0; tile < TILE_KIND_COUNT; tile++)
        for (int type = 0; type < 2; type++)
            TRY(load_router_kernel(router_kernels[tile][type], &gpu->has_dependent_launch));
    int smem_bytes = gpu->device.max_smem_bytes;
    for (int op = 0; op < OPERATION_COUNT; op++)
        for (int variant = 0;
             variant < (gpu->device.has_bulk_copies ? VARIANT_COUNT : VARIANT_BULK); variant++)
            for (int by_expert = 0; by_expert < 2; by_expert++)
                for (int internode = 0; internode < 2; internode++)
                    TRY(load_kernel(gpu, get_kernel(op, variant, by_expert, internode),
                                    smem_bytes));
    for (int op = OP_DISPATCH; op <= OP_COMBINE; op++)
        for (int by_expert = 0; by_expert < 2; by_expert++)
            TRY(load_kernel(gpu, get_low_latency_kernel(op, by_expert, false), smem_bytes));
    for (int by_expert = 0; by_expert < 2; by_expert++)
        TRY(load_kernel(gpu, low_latency_placed_dispatch_kernels[by_expert], smem_bytes));
    TRY(load_kernel(gpu, get_low_latency_kernel(OP_COMBINE, true, true), smem_bytes));
    return load_elastic_kernels(gpu, smem_bytes);
}

static ferryResult_t launch_kernel(const struct gpu *gpu, const void *kernel,
                                   cudaLaunchConfig_t config, void **arguments) {
    cudaLaunchAttribute attributes[MAX_LAUNCH_ATTRIBUTES];
    config.attrs = attributes;
    config.numAttrs = get_launch_attributes(gpu, attributes);
    return CUDA(cudaLaunchKernelExC, &config, kernel, arguments);
}

ferryResult_t gpu_launch(const struct gpu *gpu, struct launch *launch, cudaStream_t stream) {
    launch->params.group.host_status = launch->weights_params.group.host_status =
        gpu->host_status_on_device;
    const cudaLaunchConfig_t config = {
        .gridDim = {launch->block_count, 1, 1},
        .blockDim = {launch->params.roles.warp_count * KERNEL_WARP_SIZE, 1, 1},
        .dynamicSmemBytes = launch->smem_bytes,
        .stream = stream,
    };
    return launch_kernel(gpu, select_kernel(&launch->params, gpu->device.has_bulk_copies), config,
                         (void *[]){&launch->params, &launch->weights_params});
}

ferryResult_t gpu_launch_router(const struct router_launch *launch, cudaStream_t stream) {
    const void *kernel = select_router_kernel(&launch->params);
    struct gpu gpu = {}; /* in the default memory synchronization domain */
    TRY(load_router_kernel(kernel, &gpu.has_dependent_launch));
    const cudaLaunchConfig_t config = {
        .gridDim = {launch->block_count, 1, 1},
        .blockDim = {ROUTER_THREAD_COUNT, 1, 1},
        .dynamicSmemBytes = launch->smem_bytes,
        .stream = stream,
    };
    return launch_kernel(&gpu, kernel, config, (void *[]){(void *)&launch->params});
}

ferryResult_t gpu_submit_router(const struct device *device, const struct request *request) {
    enum cudaStreamCaptureStatus status;
    TRY(CUDA(cudaStreamIsCapturing, request->stream, &status));
    if (status == cudaStreamCaptureStatusNone)
        TRY(gpu_check_arrays(&(struct gpu){.device = *device}, request));
    return gpu_launch_router(&request->router, request->stream);
}
