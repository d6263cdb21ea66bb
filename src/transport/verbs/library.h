/* libibverbs, bound at run time so that Ferry loads on machines without it. Posting and polling
 * are inline in its header and need no binding. */
#pragma once
#include <infiniband/verbs.h>

/* The newest, ibv_reg_dmabuf_mr, was added in rdma-core 34. */
/* clang-format off */
#define VERBS_FUNCTIONS(X)                                                                     \
    X(ibv_fork_init) X(ibv_get_device_list) X(ibv_free_device_list) X(ibv_open_device)         \
    X(ibv_close_device) X(ibv_query_device) X(ibv_query_port) X(_ibv_query_gid_table)          \
    X(ibv_alloc_pd) X(ibv_dealloc_pd) X(ibv_reg_mr_iova2) X(ibv_reg_dmabuf_mr) X(ibv_dereg_mr) \
    X(ibv_create_cq) X(ibv_destroy_cq) X(ibv_create_qp) X(ibv_modify_qp) X(ibv_destroy_qp)     \
    X(ibv_query_ece) X(ibv_set_ece) X(ibv_get_async_event) X(ibv_ack_async_event)              \
    X(ibv_event_type_str) X(ibv_wc_status_str) X(ibv_port_state_str) X(ibv_query_pkey)
/* clang-format on */

#undef ibv_query_port /* a macro that would call the library directly */

#define VERBS_POINTER(name) typeof(name) *name; /* NOLINT(bugprone-macro-parentheses) */
extern struct verbs_library {
    VERBS_FUNCTIONS(VERBS_POINTER)
} verbs;

/* Fills `verbs`. On failure, logs the reason and returns false. */
bool verbs_load_library(void);

/* Stores the sysfs path of the device's Data Direct function, or an empty string if it has none. */
void query_data_direct_path(struct ibv_context *context, char *path, size_t capacity);
