/* NCCL_IB_RAIL_POLICY: the rails and planes of ConnectX-9 adapters, from their order on the PCI
 * bus. A host has two sockets, each with half of the adapters and two rails. */
#pragma once
#include "verbs.h"

/* The setting's values. The comments give the rails of one socket's adapters. */
enum rail_policy {
    RAIL_POLICY_CX9,         /* the same as RAIL_POLICY_FLIP */
    RAIL_POLICY_FLIP,        /* 0 1 1 0 */
    RAIL_POLICY_ALTERNATING, /* 0 1 0 1 */
    RAIL_POLICY_BLOCK,       /* 0 0 1 1 */
    RAIL_POLICY_NONE,
};

/* Sets the rails and planes that NCCL_IB_HCA has not. As in NCCL, it does nothing unless the number
 * of ConnectX-9 adapters is a positive multiple of 8. */
void assign_rails_and_planes(struct verbs_transport *transport, enum rail_policy policy);
