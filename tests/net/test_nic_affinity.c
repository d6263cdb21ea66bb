/* Tests of core selection, on a synthetic sysfs directory. */
#include <stdio.h>
#include <unistd.h>

#include "fixture.h"
#include "proxy/nic_affinity.h"
#include "transport/ops.h"

static const struct transport_ops mock_ops;
static struct transport mock_transport = {.ops = &mock_ops};

static int count_local_cores(const char *cpu_list) {
    char directory[] = "/tmp/ferry-nic-XXXXXX", path[64];
    CHECK(mkdtemp(directory) != nullptr);
    snprintf(path, sizeof path, "%s/local_cpulist", directory);
    FILE *file = fopen(path, "w");
    CHECK(file && fprintf(file, "%s\n", cpu_list) > 0 && !fclose(file));
    mock_transport.nics->pci_path = directory;
    struct nic_affinity affinity =
        find_nic_affinity(&mock_transport, &(struct device){.ordinal = -1}, 0);
    mock_transport.nics->pci_path = nullptr;
    CHECK(!unlink(path) && !rmdir(directory));
    return CPU_COUNT(&affinity.cores);
}

/* The list is empty for a device in a NUMA node that has only memory. */
Test(nic_affinity, cores_follow_local_cpulist_or_fall_back_to_allowed_set) {
    cpu_set_t allowed;
    CHECK_OK(sched_getaffinity(0, sizeof allowed, &allowed));
    char one_core_list[32];
    snprintf(one_core_list, sizeof one_core_list, "%d,5000-5001", sched_getcpu());
    transport_add_nic(&mock_transport);
    cr_assert_eq(count_local_cores(one_core_list), 1);
    cr_assert_eq(count_local_cores("0-1023"), CPU_COUNT(&allowed));
    cr_assert_eq(count_local_cores("5000-5001"), CPU_COUNT(&allowed));
    cr_assert_eq(count_local_cores(""), CPU_COUNT(&allowed));
}
