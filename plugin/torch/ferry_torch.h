/* The private entry points that the Python package calls. They are not part of the public ABI.
 * generate_abi.py reads this header; run `make python-abi` after changing it. */
#pragma once
#include "ferry.h"

/* ---- options.c ---- */

/* The package checks each tensor's device, so the driver need not be queried for each pointer. */
void ferryTorchDisablePointerChecks(ferryGroup_t handle);

/* Whether a graph has captured a call of the group. */
int ferryTorchWasCaptured(ferryGroup_t handle);

typedef int (*ferryTorchInterruptCheck_t)(void);

/* Python runs signal handlers only between bytecodes, so long waits on the calling thread poll
 * `isInterrupted`, and fail if it returns nonzero. */
void ferryTorchSetInterruptCheck(ferryGroup_t handle, ferryTorchInterruptCheck_t isInterrupted);

/* ---- route_arrays.c ---- */

/* With the route table as an array of int32_t, element [i][j] is
 * table[offset + i * stride + j * columnStride] & mask. */
typedef struct {
    int64_t offset, stride, columnStride;
    int32_t mask;
} ferryTorchArray_t;

/* By expert, a rank has one receive record for each token that it receives. */
typedef struct {
    ferryTorchArray_t recvTokenCounts; /* [ranks] tokens received from each source rank */
    ferryTorchArray_t firstRecords;    /* [ranks] index of each source rank's first record */
    ferryTorchArray_t recordTokens;    /* [records] token index on the source rank */
    ferryTorchArray_t recordRows; /* [records, topk] output rows; -1 for other ranks' experts */
    ferryTorchArray_t experts;    /* [tokens * topk] expert of each top-k entry sent */
    ferryTorchArray_t unusedBits; /* [tokens * topk] equals `mask` where the index was -1 */
} ferryTorchRouteArrays_t;

ferryResult_t ferryTorchGetRouteArrays(ferryGroup_t handle, const ferryRoute_t *route,
                                       ferryTorchRouteArrays_t *arrays);

/* ---- allocator.c, which only CUDA builds have ---- */

/* Selects the group whose arena serves this thread's next ferryTorchAlloc calls. Returns the ID of
 * the graph capture that `stream` is in, or 0. The next group call reports an invalid stream. */
uint64_t ferryTorchSetAllocatorGroup(ferryGroup_t handle, ferryStream_t stream);

/* The callbacks of a CUDAPluggableAllocator. */
void *ferryTorchAlloc(size_t bytes, int device, ferryStream_t stream);
void ferryTorchFree(void *pointer, size_t bytes, int device, ferryStream_t stream);

typedef struct {
    void *base;
    size_t bytes;
} ferryTorchRange_t;

/* Frees the arena of a destroyed group, except for the pages of `liveRanges`: all of its tensors,
 * in address order. Overwrites that array. No other thread may use those tensors during the call.
 * Does nothing while another rank of this process maps the arena. */
ferryResult_t ferryTorchTrimArena(int device, ferryTorchRange_t *liveRanges, size_t rangeCount);

/* Whether [pointer, pointer + bytes) is nonempty and inside the group's arena. */
int ferryTorchIsInArena(ferryGroup_t handle, const void *pointer, size_t bytes);
