/* The ABI between NCCL and a net plugin, declared here so that the build does not need NCCL's
 * headers. NCCL defines it: a published version never changes, and the assertions below check its
 * size. */
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef enum {
    NCCL_OK = 0,
    NCCL_SYSTEM_ERROR = 2,
    NCCL_INVALID_ARGUMENT = 4,
    NCCL_INVALID_USAGE = 5,
    NCCL_REMOTE_ERROR = 6,
} nccl_status;

enum { NCCL_HANDLE_BYTES = 128 };
enum { NCCL_HOST_MEMORY = 1, NCCL_GPU_MEMORY = 2, NCCL_DMA_BUF = 4 };
enum { NCCL_LEVEL_WARN = 2, NCCL_LEVEL_INFO = 3 };
enum { NCCL_SUBSYS_INIT = 0x1, NCCL_SUBSYS_NET = 0x10 };

typedef void nccl_logger(int level, unsigned long subsystems, const char *file, int line,
                         const char *format, ...);

struct nccl_config {
    int traffic_class; /* -1 if the communicator has none */
};

/* The physical devices that form a virtual device (ncclNetVDeviceProps). */
struct nccl_vdevice_props_v10 {
    int count;
    int devices[4];
};

struct nccl_vdevice_props_v12 {
    int count;
    int devices[8];
};

/* Field sequences that several versions share. */
#define NCCL_IDENTITY_FIELDS \
    char *name;              \
    char *pci_path;          \
    uint64_t guid;           \
    int memory_types;        \
    int regions_are_global

#define NCCL_CAPABILITY_FIELDS                         \
    int speed_mbps;                                    \
    int port;                                          \
    float latency_us;                                  \
    int max_connections;                               \
    int max_recvs;                                     \
    int net_device_type; /* 0: NCCL_NET_DEVICE_HOST */ \
    int net_device_version

struct nccl_properties_v8 {
    NCCL_IDENTITY_FIELDS;
    NCCL_CAPABILITY_FIELDS;
};

#define NCCL_PROPERTY_FIELDS(members_type) \
    NCCL_IDENTITY_FIELDS;                  \
    int force_flush;                       \
    NCCL_CAPABILITY_FIELDS;                \
    struct members_type vdevice_props;     \
    size_t max_message_bytes;              \
    size_t max_collective_bytes

struct nccl_properties_v10 {
    NCCL_PROPERTY_FIELDS(nccl_vdevice_props_v10);
};

struct nccl_properties_v11 {
    NCCL_PROPERTY_FIELDS(nccl_vdevice_props_v10);
    int max_multi_request;
};

struct nccl_properties_v12 {
    NCCL_PROPERTY_FIELDS(nccl_vdevice_props_v12);
    int max_multi_request;
    int16_t rail, plane; /* -1 if unknown */
};

/* A `connection` is a sendComm or a recvComm. `device_handle` and `profile` may be NULL. */
#define NCCL_ACCEPT_AND_MEMORY_OPS                                                               \
    nccl_status (*accept)(void *listener, void **connection, void **device_handle);              \
    nccl_status (*register_memory)(void *connection, void *data, size_t bytes, int memory_type,  \
                                   void **region);                                               \
    nccl_status (*register_dma_buf)(void *connection, void *data, size_t bytes, int memory_type, \
                                    uint64_t offset, int fd, void **region);                     \
    nccl_status (*deregister)(void *connection, void *region)

#define NCCL_TRANSFER_OPS                                                                      \
    nccl_status (*send)(void *connection, void *data, size_t bytes, int tag, void *region,     \
                        void *profile, void **request);                                        \
    nccl_status (*receive)(void *connection, int count, void **data, size_t *bytes, int *tags, \
                           void **regions, void **profiles, void **request)

#define NCCL_TEST_AND_CLOSE_OPS                                                                \
    nccl_status (*flush)(void *connection, int count, void **data, int *bytes, void **regions, \
                         void **request);                                                      \
    nccl_status (*test)(void *request, int *done, int *bytes);                                 \
    nccl_status (*close_sender)(void *connection);                                             \
    nccl_status (*close_receiver)(void *connection);                                           \
    nccl_status (*close_listener)(void *listener);                                             \
    void *net_device_ops[2] /* NULL without device offload */

/* NCCL 2.21 to 2.25 */
struct nccl_net_v8 {
    const char *name;
    nccl_status (*init)(nccl_logger *logger);
    nccl_status (*devices)(int *count);
    nccl_status (*get_properties)(int device, struct nccl_properties_v8 *properties);
    nccl_status (*listen)(int device, void *handle, void **listener);
    nccl_status (*connect)(int device, void *handle, void **connection, void **device_handle);
    NCCL_ACCEPT_AND_MEMORY_OPS;
    nccl_status (*send)(void *connection, void *data, int bytes, int tag, void *region,
                        void **request);
    nccl_status (*receive)(void *connection, int count, void **data, int *bytes, int *tags,
                           void **regions, void **request);
    NCCL_TEST_AND_CLOSE_OPS;
};

/* NCCL 2.26 and 2.27 */
struct nccl_net_v10 {
    const char *name;
    nccl_status (*init)(nccl_logger *logger, void *profiler);
    nccl_status (*devices)(int *count);
    nccl_status (*get_properties)(int device, struct nccl_properties_v10 *properties);
    nccl_status (*listen)(int device, void *handle, void **listener);
    nccl_status (*connect)(int device, struct nccl_config *config, void *handle, void **connection,
                           void **device_handle);
    NCCL_ACCEPT_AND_MEMORY_OPS;
    NCCL_TRANSFER_OPS;
    NCCL_TEST_AND_CLOSE_OPS;
    nccl_status (*make_vdevice)(int *device, struct nccl_vdevice_props_v10 *vdevice_props);
};

/* Since v11, each communicator has a context. */
#define NCCL_NET_OPS_V11(properties_type, members_type)                                    \
    const char *name;                                                                      \
    nccl_status (*init)(void **context, uint64_t communicator, struct nccl_config *config, \
                        nccl_logger *logger, void *profiler);                              \
    nccl_status (*devices)(int *count);                                                    \
    nccl_status (*get_properties)(int device, struct properties_type *properties);         \
    nccl_status (*listen)(void *context, int device, void *handle, void **listener);       \
    nccl_status (*connect)(void *context, int device, void *handle, void **connection,     \
                           void **device_handle);                                          \
    NCCL_ACCEPT_AND_MEMORY_OPS;                                                            \
    NCCL_TRANSFER_OPS;                                                                     \
    NCCL_TEST_AND_CLOSE_OPS;                                                               \
    nccl_status (*make_vdevice)(int *device, struct members_type *vdevice_props);          \
    nccl_status (*finalize)(void *context);                                                \
    nccl_status (*set_net_attr)(void *context, void *traffic_pattern)

/* NCCL 2.28 and 2.29 */
struct nccl_net_v11 {
    NCCL_NET_OPS_V11(nccl_properties_v11, nccl_vdevice_props_v10);
};

/* NCCL 2.30 and later */
struct nccl_net_v12 {
    NCCL_NET_OPS_V11(nccl_properties_v12, nccl_vdevice_props_v12);
};

static_assert(sizeof(struct nccl_properties_v8) == 64 && sizeof(struct nccl_net_v8) == 152, "v8");
static_assert(sizeof(struct nccl_properties_v10) == 104 && sizeof(struct nccl_net_v10) == 160,
              "v10");
static_assert(sizeof(struct nccl_properties_v11) == 112 && sizeof(struct nccl_net_v11) == 176,
              "v11");
static_assert(sizeof(struct nccl_properties_v12) == 128 && sizeof(struct nccl_net_v12) == 176,
              "v12");
