/* Memory registration and its cache. NCCL registers a buffer once for each connection that uses it,
 * so a region inside an already registered region shares its registration. Only regions that are
 * still registered are matched, since their memory cannot have been unmapped. */
#include <stdlib.h>
#include <unistd.h>

#include "verbs.h"

struct registration {
    int reference_count;
    struct ibv_mr *mrs[NET_MEMBERS_MAX];
};

/* The flush reads GPU memory through the NIC. The peer of a message connection cannot, since those
 * queue pairs do not allow remote reads. */
static unsigned compute_access_flags(const struct memory_region *region,
                                     const struct verbs_device *device) {
    const struct net_memory *memory = &region->memory;
    unsigned flags = 0;
    if (memory->access != NET_SOURCE_ONLY)
        flags |= IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                 (memory->is_on_gpu || memory->is_readable ? IBV_ACCESS_REMOTE_READ : 0);
    if (memory->access == NET_SIGNAL_TARGET && device->attributes.atomic_cap != IBV_ATOMIC_NONE)
        flags |= IBV_ACCESS_REMOTE_ATOMIC;
    if (memory->access <= NET_TARGET &&
        region->nic->transport->nccl_values[IB_PCI_RELAXED_ORDERING])
        flags |= IBV_ACCESS_RELAXED_ORDERING;
    return flags;
}

static struct ibv_mr *register_on_port(const struct memory_region *region,
                                       const struct verbs_port *port) {
    const struct net_memory *memory = &region->memory;
    struct ibv_pd *pd = port->device->pd;
    unsigned flags = compute_access_flags(region, port->device);
    uint64_t address = (uintptr_t)memory->base, page_bytes = sysconf(_SC_PAGESIZE);
    if (!memory->is_dma_buf)
        return verbs.ibv_reg_mr_iova2(pd, memory->base, memory->bytes, address, flags);
    uint64_t offset = memory->dma_buf_offset / page_bytes * page_bytes + address % page_bytes;
    return verbs.ibv_reg_dmabuf_mr(pd, offset, memory->bytes, address, memory->dma_buf_fd,
                                   (int)flags);
}

static ferryResult_t report_registration_error(const struct memory_region *region) {
    const struct net_memory *memory = &region->memory;
    return FAIL(ferrySystemError, "cannot register %zu bytes on %s: %m; %s", memory->bytes,
                region->nic->name,
                memory->is_dma_buf  ? "the NIC's driver rejected the dma-buf"
                : memory->is_on_gpu ? "GPU memory needs the nvidia_peermem module, or a dma-buf"
                                    : "check the limit on locked memory (ulimit -l)");
}

static struct registration *find_cached_registration(const struct memory_region *region) {
    const struct net_memory *memory = &region->memory;
    const struct memory_region *candidate = LIST_FIRST(&get_verbs_transport(region->nic)->regions);
    for (; candidate; candidate = LIST_NEXT(candidate, list_entry))
        if (candidate->nic == region->nic && candidate->memory.access == memory->access &&
            candidate->memory.is_on_gpu == memory->is_on_gpu &&
            candidate->memory.is_readable == memory->is_readable &&
            region_contains(candidate, (uintptr_t)memory->base, memory->bytes))
            return get_verbs_region(candidate)->registration;
    return nullptr;
}

static void free_registration(struct registration *registration) {
    for (int i = 0; i < NET_MEMBERS_MAX; i++)
        if (registration->mrs[i]) verbs.ibv_dereg_mr(registration->mrs[i]);
    free(registration);
}

static ferryResult_t register_locked(struct verbs_region *region) {
    const struct net_nic *nic = region->base.nic;
    struct registration *registration = find_cached_registration(&region->base);
    if (!registration) registration = calloc(1, sizeof *registration);
    if (!registration) return OUT_OF_MEMORY();
    for (int i = 0; i < nic->member_count; i++) {
        struct ibv_mr **mr = &registration->mrs[i];
        if (!*mr) *mr = register_on_port(&region->base, get_member_port(nic, i));
        if (!*mr) {
            ferryResult_t result = report_registration_error(&region->base);
            free_registration(registration);
            return result;
        }
        region->local_keys[i] = (*mr)->lkey;
        region->remote_keys[i] = (*mr)->rkey;
    }
    registration->reference_count++;
    region->registration = registration;
    region->base.key = region->remote_keys[0];
    LIST_INSERT_HEAD(&get_verbs_transport(nic)->regions, &region->base, list_entry);
    return ferrySuccess;
}

ferryResult_t verbs_register_memory(struct memory_region *base) {
    if (!base->memory.bytes) return ferrySuccess;
    pthread_mutex_t *lock = &get_verbs_transport(base->nic)->regions_lock;
    pthread_mutex_lock(lock);
    ferryResult_t result = register_locked((struct verbs_region *)base);
    pthread_mutex_unlock(lock);
    return result;
}

void verbs_deregister_memory(struct memory_region *base) {
    struct registration *registration = get_verbs_region(base)->registration;
    if (!registration) return;
    pthread_mutex_t *lock = &get_verbs_transport(base->nic)->regions_lock;
    pthread_mutex_lock(lock);
    LIST_REMOVE(base, list_entry);
    bool was_last = !--registration->reference_count;
    pthread_mutex_unlock(lock);
    if (was_last) free_registration(registration);
}
