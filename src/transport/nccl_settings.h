/* The numeric and enumerated NCCL_* settings that Ferry supports, with NCCL's meaning and
 * syntax. */
#pragma once
#include "util/settings.h"

enum nccl_setting_id {
    IB_DISABLE,
    IB_GID_INDEX,
    IB_ROCE_VERSION_NUM,
    IB_ADDR_FAMILY,
    IB_ROUTABLE_FLID_GID_INDEX,
    IB_TC,
    IB_SL,
    IB_FIFO_TC,
    IB_TIMEOUT,
    IB_RETRY_CNT,
    IB_MQP_RETRY_CNT,
    IB_MQP_RETRY_SLEEP_MSEC,
    IB_PKEY,
    IB_PKEY_VALUE,
    IB_RAIL_POLICY,
    IB_QPS_PER_CONNECTION,
    IB_SPLIT_DATA_ON_QPS,
    IB_PCI_RELAXED_ORDERING,
    IB_ADAPTIVE_ROUTING,
    IB_AR_THRESHOLD,
    IB_USE_INLINE,
    IB_DEVICE_PCI_ORDER,
    IB_MERGE_NICS,
    IB_MERGE_VFS,
    IB_DATA_DIRECT,
    IB_ECE_ENABLE,
    IB_RETURN_ASYNC_EVENTS,
    GDR_FLUSH_DISABLE,
    DMABUF_ENABLE,
    SOCKET_FAMILY,
    SOCKET_RETRY_CNT,
    SOCKET_RETRY_SLEEP_MSEC,
    SOCKET_SNDBUF,
    SOCKET_RCVBUF,
    SOCKET_NTHREADS,
    SOCKET_NSOCKS_PERTHREAD,
    COLLNET_ENABLE,
    GIN_TYPE,
    NCCL_SETTING_COUNT,
};

/* Values of the two address family settings. In other settings, a negative value means
 * automatic. */
enum { FAMILY_ANY, FAMILY_IPV4, FAMILY_IPV6 };

extern const struct setting nccl_settings[NCCL_SETTING_COUNT];

ferryResult_t nccl_settings_read(int64_t values[NCCL_SETTING_COUNT]);
