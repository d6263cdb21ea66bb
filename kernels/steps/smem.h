/* Pointers to the arrays in a block's shared memory; common/smem_layout.h describes them. */
#pragma once
#include "kernels/common/params.h"

struct smem {
    struct call_header *headers; /* [local rank] */
#define DECLARE_SMEM_POINTER(type, name) type *name;
    SMEM_ARRAYS(DECLARE_SMEM_POINTER)
};

HOST_DEVICE_INLINE struct smem map_smem(char *base, const struct kernel_params *params) {
    struct smem smem;
    smem.headers = (struct call_header *)base;
#define SET_SMEM_POINTER(type, name) smem.name = (type *)(base + params->smem.name);
    SMEM_ARRAYS(SET_SMEM_POINTER)
    return smem;
}
