/* Selects the attributes of a kernel launch. */
#include "gpu.h"

/* A fence waits for all writes of its memory synchronization domain. In the remote domain, which
 * NCCL uses too, writes to other GPUs do not delay the fences of overlapping compute kernels. */
int get_launch_attributes(const struct gpu *gpu,
                          cudaLaunchAttribute attributes[MAX_LAUNCH_ATTRIBUTES]) {
    if (!gpu->has_dependent_launch) return 0; /* both attributes need SM90 */
    int count = 0;
    attributes[count++] = (cudaLaunchAttribute){
        .id = cudaLaunchAttributeProgrammaticStreamSerialization,
        .val.programmaticStreamSerializationAllowed = 1,
    };
    if (gpu->uses_remote_domain)
        attributes[count++] = (cudaLaunchAttribute){
            .id = cudaLaunchAttributeMemSyncDomain,
            .val.memSyncDomain = cudaLaunchMemSyncDomainRemote,
        };
    return count;
}
