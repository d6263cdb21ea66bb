/* Defaults, ranges and descriptions of the NCCL_* settings. */
#include "nccl_settings.h"

#include "util/log.h"

#define NUMBER(low, high) .min = (low), .max = (high), .allows_base_prefix = true
#define SATURATING(low, high) NUMBER(low, high), .clamps_to_max = true
#define BOOLEAN SATURATING(0, 1)
#define FAMILIES CHOICES("auto", "AF_INET", "AF_INET6")

const struct setting nccl_settings[NCCL_SETTING_COUNT] = {
    [IB_DISABLE] = {"NCCL_IB_DISABLE", "use TCP even where RDMA works", 0, BOOLEAN},
    [IB_GID_INDEX] = {"NCCL_IB_GID_INDEX", "the RoCE GID; -1 selects it automatically", -1,
                      NUMBER(-1, 255)},
    [IB_ROCE_VERSION_NUM] = {"NCCL_IB_ROCE_VERSION_NUM",
                             "the RoCE version that GID selection prefers", 2, NUMBER(1, 2)},
    [IB_ADDR_FAMILY] = {"NCCL_IB_ADDR_FAMILY", "the address family that GID selection prefers",
                        FAMILY_IPV4, FAMILIES},
    [IB_ROUTABLE_FLID_GID_INDEX] = {"NCCL_IB_ROUTABLE_FLID_GID_INDEX",
                                    "the GID that crosses InfiniBand routers", 1, NUMBER(0, 255)},
    [IB_TC] = {"NCCL_IB_TC", "traffic class; -1 is the communicator's", -1, NUMBER(-1, 255)},
    [IB_SL] = {"NCCL_IB_SL", "service level; -1 is the communicator's", -1, NUMBER(-1, 15)},
    [IB_FIFO_TC] = {"NCCL_IB_FIFO_TC", "traffic class of control messages; -1 is the data's", -1,
                    NUMBER(-1, 255)},
    [IB_TIMEOUT] = {"NCCL_IB_TIMEOUT", "retransmit after 4.096 us x 2^n", 20, SATURATING(0, 31)},
    [IB_RETRY_CNT] = {"NCCL_IB_RETRY_CNT", "retransmissions before a connection fails", 7,
                      SATURATING(0, 7)},
    [IB_MQP_RETRY_CNT] = {"NCCL_IB_MQP_RETRY_CNT",
                          "retries when resolving a peer's address times out", 34,
                          SATURATING(0, INT32_MAX)},
    [IB_MQP_RETRY_SLEEP_MSEC] = {"NCCL_IB_MQP_RETRY_SLEEP_MSEC",
                                 "increase of the delay with each retry", 100,
                                 SATURATING(0, INT32_MAX)},
    [IB_PKEY] = {"NCCL_IB_PKEY", "index of the partition key", 0, NUMBER(0, UINT16_MAX)},
    [IB_PKEY_VALUE] = {"NCCL_IB_PKEY_VALUE", "the partition key; -1 uses NCCL_IB_PKEY", -1,
                       NUMBER(-1, UINT16_MAX)},
    [IB_RAIL_POLICY] = {"NCCL_IB_RAIL_POLICY", "the rail layout of ConnectX-9 on an Arm host", 0,
                        CHOICES("CX9", "CX9:FLIP", "CX9:ALT", "CX9:BLOCK", "NONE")},
    [IB_QPS_PER_CONNECTION] = {"NCCL_IB_QPS_PER_CONNECTION", "queue pairs per port of a connection",
                               1, NUMBER(1, 128)},
    [IB_SPLIT_DATA_ON_QPS] = {"NCCL_IB_SPLIT_DATA_ON_QPS",
                              "stripe each message over the queue pairs instead of round-robin", 0,
                              BOOLEAN},
    [IB_PCI_RELAXED_ORDERING] = {"NCCL_IB_PCI_RELAXED_ORDERING",
                                 "relax PCIe ordering for data if the NIC supports it", 2,
                                 NUMBER(0, 2)},
    [IB_ADAPTIVE_ROUTING] = {"NCCL_IB_ADAPTIVE_ROUTING",
                             "use adaptive routing; -2 enables it on InfiniBand", -2,
                             SATURATING(-2, 1)},
    [IB_AR_THRESHOLD] = {"NCCL_IB_AR_THRESHOLD", "bytes above which data is routed adaptively",
                         8192, SATURATING(0, INT32_MAX)},
    [IB_USE_INLINE] = {"NCCL_IB_USE_INLINE", "inline small messages in the work request", 1,
                       BOOLEAN},
    [IB_DEVICE_PCI_ORDER] = {"NCCL_IB_DEVICE_PCI_ORDER", "number devices by their PCI addresses", 1,
                             BOOLEAN},
    [IB_MERGE_NICS] = {"NCCL_IB_MERGE_NICS", "let NCCL fuse ports", 1, BOOLEAN},
    [IB_MERGE_VFS] = {"NCCL_IB_MERGE_VFS", "treat virtual functions as ports of one adapter", 1,
                      BOOLEAN},
    [IB_DATA_DIRECT] = {"NCCL_IB_DATA_DIRECT",
                        "pair a NIC with the GPU beside its Data Direct function", 1, BOOLEAN},
    [IB_ECE_ENABLE] = {"NCCL_IB_ECE_ENABLE", "negotiate the vendor's connection options", 1,
                       BOOLEAN},
    [IB_RETURN_ASYNC_EVENTS] = {"NCCL_IB_RETURN_ASYNC_EVENTS", "fail connections on fatal events",
                                1, BOOLEAN},
    [GDR_FLUSH_DISABLE] = {"NCCL_GDR_FLUSH_DISABLE", "skip the flush of GPU memory", 0, BOOLEAN},
    [DMABUF_ENABLE] = {"NCCL_DMABUF_ENABLE", "register GPU memory through dma-buf", 1, BOOLEAN},
    [SOCKET_FAMILY] = {"NCCL_SOCKET_FAMILY", "the address family of sockets", FAMILY_ANY, FAMILIES},
    [SOCKET_RETRY_CNT] = {"NCCL_SOCKET_RETRY_CNT", "retries of a refused connection", 34,
                          SATURATING(0, INT32_MAX)},
    [SOCKET_RETRY_SLEEP_MSEC] = {"NCCL_SOCKET_RETRY_SLEEP_MSEC",
                                 "increase of the delay with each retry", 100,
                                 SATURATING(0, INT32_MAX)},
    [SOCKET_SNDBUF] = {"NCCL_SOCKET_SNDBUF", "bytes of send buffer; -1 is the kernel's", -1,
                       SATURATING(-1, INT32_MAX)},
    [SOCKET_RCVBUF] = {"NCCL_SOCKET_RCVBUF", "bytes of receive buffer; -1 is the kernel's", -1,
                       SATURATING(-1, INT32_MAX)},
    [SOCKET_NTHREADS] = {"NCCL_SOCKET_NTHREADS",
                         "TCP I/O threads per direction; -2 derives it from the core count", -2,
                         SATURATING(-2, 16)},
    [SOCKET_NSOCKS_PERTHREAD] = {"NCCL_NSOCKS_PERTHREAD",
                                 "sockets per I/O thread of a connection; -2 is 1", -2,
                                 SATURATING(-2, 64)},
    [COLLNET_ENABLE] = {"NCCL_COLLNET_ENABLE", "1 enables Ferry's CollNet", 0,
                        NUMBER(INT32_MIN, INT32_MAX)},
    [GIN_TYPE] = {"NCCL_GIN_TYPE", "any value but -1 and 2 (proxy) disables Ferry's GIN", -1,
                  SATURATING(-1, INT32_MAX)},
};

ferryResult_t nccl_settings_read(int64_t values[NCCL_SETTING_COUNT]) {
    for (int id = 0; id < NCCL_SETTING_COUNT; id++)
        TRY(setting_read(&nccl_settings[id], &values[id]));
    return ferrySuccess;
}
