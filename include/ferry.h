/* Ferry: Mixture-of-Experts dispatch and combine over NVLink and RDMA.
 *
 * Concepts:
 *   group   ranks that exchange tokens, created from an ncclComm_t or an allgather callback
 *   arena   a rank's peer-visible memory; rows there are transferred with no staging copy
 *   route   the destinations of a batch's tokens: a table in your memory, written by dispatch
 *   row     a token's payload, with its auxiliary arrays (scales, indices, weights)
 *
 * Structs begin with their size and only ever grow. Zero is every field's default, so write
 *   ferryRoute_t route = {.size = sizeof route, .tokens = 128, ...};
 *
 * Arrays are dense and reside in the backend's memory: on the group's GPU (or in pinned host
 * memory), or in ordinary memory on the host backend. Rows are 16-byte aligned, other arrays to
 * their element. An array with no elements may be NULL. Inputs are never modified and must not
 * overlap outputs.
 *
 * CUDA calls are enqueued on their stream and can be captured in graphs. Host calls are complete
 * when they return, and ignore stream and events. Every rank makes a group's collective calls in
 * the same order; they then run in that order, whatever their streams. Ferry does not see a graph
 * being launched, so order each replay against the group's other calls yourself. All calls are
 * thread-safe. */
#ifndef FERRY_H
#define FERRY_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FERRY_VERSION 100 /* major * 10000 + minor * 100 + patch */

#define FERRY_MAX_RANKS 1024
#define FERRY_MAX_NODE_RANKS 72 /* more ranks with peer access count as several nodes */
#define FERRY_MAX_TOPK 32
#define FERRY_MAX_EXPERTS 4096
#define FERRY_MAX_TOKENS (1 << 24) /* of one rank, in one call */
#define FERRY_MAX_ROW_BYTES (1 << 28)
#define FERRY_MAX_SPLIT_DEPTH 16
#define FERRY_MAX_REPLICAS 32 /* of one expert */
#define FERRY_MAX_REPLICA_WEIGHT 65535

typedef struct ferryGroup *ferryGroup_t;
typedef struct CUstream_st *ferryStream_t; /* cudaStream_t */
typedef struct CUevent_st *ferryEvent_t;   /* cudaEvent_t */
struct ncclComm;                           /* ncclComm_t points to one */

/* ---- Errors ----
 *
 * Arguments are checked before anything is launched. An error that only the running call can find
 * is written to stderr within 50 ms, with no further call, and leaves no output that could be
 * mistaken for a result.
 *
 * ferryOverflow and ferryInvalidIndex are recoverable, and concern one batch. Every rank gets them,
 * once, from the same call: ferryGroupGetAsyncError, ferryGroupDestroy, or a collective call that
 * has run when it returns (any on the host backend; ferryCount with hostCapacity on a GPU).
 *
 * Any other such error is fatal. The failing call and all later ones leave counts of zero, and NaN
 * in combine's outputs; every call that starts after the failure returns the error. Destroy the
 * group, after ferryGroupReset if the other ranks are to continue. A graph replay cannot return an
 * error, so unless config.faultTolerant is set its kernel traps once the message is written, and
 * the stream's next synchronisation fails. */

typedef enum {
    ferrySuccess = 0,
    ferryInvalidArgument = 1, /* an argument or setting is invalid; nothing was launched */
    ferryInvalidUsage = 2,    /* ranks' arguments differ, or the order of calls is invalid */
    ferryOutOfMemory = 3,     /* the arena, the device or the host is full */
    ferryOverflow = 4,        /* an output has too few rows; the message gives the number needed */
    ferryTimeout = 5,         /* a wait timed out; the message names the peer and the phase */
    ferryRemoteError = 6,     /* another rank failed or exited */
    ferryUnsupported = 7,     /* this build or machine does not support the request */
    ferrySystemError = 8,
    ferryCudaError = 9,
    ferryNcclError = 10,
    ferryInvalidIndex = 11, /* an index on some rank was out of range, and was treated as -1 */
    ferryMaskChanged = 12,  /* an elastic group has masked a rank itself, or discarded a call */
} ferryResult_t;

/* A short name for a result. */
const char *ferryGetErrorString(ferryResult_t result);

/* The message of this thread's latest failed call. Valid until its next failure. */
const char *ferryGetLastError(void);

/* FERRY_VERSION of the loaded library. */
int ferryGetVersion(void);

/* ---- Groups ---- */

typedef enum {
    ferryBackendAuto = 0, /* FERRY_BACKEND, else CUDA where there is a GPU, else the host */
    ferryBackendCuda = 1,
    ferryBackendHost = 2,
} ferryBackend_t;

/* See "Elastic groups" below. */
typedef enum {
    ferryElasticNone = 0,
    ferryElasticManual = 1,    /* the mask changes only on request */
    ferryElasticAutomatic = 2, /* a call also masks ranks that have exited or miss its timeout */
} ferryElasticity_t;

/* Ranks must agree on backend, mailboxBytes, and the split and elastic fields. Ranks that share one
 * GPU fill it by default, so those with calls of several groups at once must set sms. */
typedef struct {
    size_t size;
    ferryBackend_t backend;
    int sms;             /* SMs that a call occupies; 0 computes it from the GPU and its links */
    int timeoutMs;       /* of every wait, less any suspension; 0 uses FERRY_TIMEOUT_MS */
    size_t arenaBytes;   /* capacity for ferryMemAlloc, below 64 GiB */
    size_t mailboxBytes; /* to each peer, 16 KiB to 256 MiB, rounded down to a power of two */

    /* Split calls. Their slots are reserved here, so that sending never waits for a finish. A batch
     * of fewer tokens may have a larger top-k or row; see ferryGroupGetSplitTokens. */
    int splitDepth;       /* batches in flight at once; 0 allows none */
    int splitTokens;      /* maximum tokens of one rank in a batch */
    int splitTopk;        /* top-k of such a batch */
    size_t splitRowBytes; /* its row size as transferred, scales included */

    /* Ranks form a node, and share memory, if they are on one host, give the same name here and
     * have peer access. NULL uses FERRY_NODE_ID, else NCCL_HOSTID, else the host's name. A node
     * also spans the hosts of an NVLink clique, unless this or FERRY_NODE_ID differs. */
    const char *nodeId;

    /* A fatal error in a graph replay never traps, so the CUDA context survives it. The caller then
     * polls ferryGroupGetAsyncError, since NaN outputs and a log line are the only other
     * indications. */
    int faultTolerant;

    ferryElasticity_t elasticity; /* other than none, it implies faultTolerant */
    /* An elastic group has maxRanks ranks, of which all but the first `ranks` start masked. */
    int maxRanks; /* 0 means `ranks` */
    int maxNodes; /* 0 means the initial nodes, and enough of their size for the masked ranks */
} ferryConfig_t;

/* Gathers `bytes` from every rank into `all`, in rank order. Both buffers are host memory.
 * Returns 0 on success, and must enforce its own timeout. */
typedef int (*ferryAllgather_t)(void *context, const void *send, void *all, size_t bytes);

/* Collective; ranks that are threads call it concurrently. The group has the communicator's
 * ranks and GPU, and uses the communicator only during this call, whose timeout is at least
 * 10 s regardless of timeoutMs. `config` may be NULL. */
ferryResult_t ferryGroupCreate(struct ncclComm *comm, const ferryConfig_t *config,
                               ferryGroup_t *group);

/* The same from a callback, on the current CUDA device. */
ferryResult_t ferryGroupCreateWithAllgather(int rank, int ranks, ferryAllgather_t allgather,
                                            void *context, const ferryConfig_t *config,
                                            ferryGroup_t *group);

/* Not collective. Waits for the device, then frees the group and its arena, whatever it returns;
 * that is an asynchronous error if one has never been returned. NULL is accepted. Every call
 * rejects the handle from then on. So does every call in a forked child, where this one frees
 * nothing. */
ferryResult_t ferryGroupDestroy(ferryGroup_t group);

/* Collects the error of calls that have run so far, without waiting for any. For all ranks to get a
 * recoverable error together, each synchronises its stream and calls this after the same call. */
ferryResult_t ferryGroupGetAsyncError(ferryGroup_t group);

typedef enum {
    ferryLinkSelf = 0,
    ferryLinkSameGpu = 1,
    ferryLinkNvlink = 2,
    ferryLinkPcie = 3,
    ferryLinkSharedMemory = 4,
    ferryLinkNetwork = 5, /* the peer is on another node */
    ferryLinkMasked = 6,
} ferryLink_t;

typedef struct {
    size_t size;
    int rank, ranks;
    int node, nodes; /* nodes are numbered by their lowest rank */
    ferryBackend_t backend;
    int device;     /* CUDA ordinal; -1 on the host backend */
    int sms;        /* that a call occupies by default */
    int bulkCopies; /* 1 with SM90 bulk copies (TMA), 0 with vector loads and stores */
    int timeoutMs;
    size_t memoryBytes;    /* the group's total on this rank, arena and pinned memory included */
    size_t arenaFreeBytes; /* not currently allocated */
} ferryGroupInfo_t;

/* Set info->size first. */
ferryResult_t ferryGroupGetInfo(ferryGroup_t group, ferryGroupInfo_t *info);

ferryResult_t ferryGroupGetLink(ferryGroup_t group, int peer, ferryLink_t *link);

const char *ferryGetLinkString(ferryLink_t link);

/* Paths that are slower than the hardware permits. Unless a setting selects the path, group
 * creation logs a warning with the cause and the fix. */
typedef enum {
    ferrySlowPathHostStaging = 1,     /* rows pass through host memory to an RDMA NIC */
    ferrySlowPathTcp = 2,             /* TCP, although the host has an RDMA device */
    ferrySlowPathNetworkInHost = 4,   /* the network, to another GPU of the same host */
    ferrySlowPathNetworkInClique = 8, /* the network, to a host that NVLink reaches */
} ferrySlowPath_t;

/* The bitwise OR of this rank's ferrySlowPath_t values. */
ferryResult_t ferryGroupGetSlowPaths(ferryGroup_t group, int *paths);

/* -1 for a masked rank. */
ferryResult_t ferryGroupGetNode(ferryGroup_t group, int peer, int *node);

/* This rank's traffic with one peer since the group was created, in calls that have run so far. */
typedef struct {
    size_t size;
    uint64_t sentBytes, receivedBytes; /* of rows and scales, over any transfer path */
    /* A rank has a network link to one rank of each other node, and only those have these two. */
    uint64_t networkBytes; /* all bytes sent on that link, by any call */
    uint64_t networkRows;  /* rows sent on that link by dispatch */
    uint64_t waitedNs;     /* time spent waiting for the peer; may omit waits under 50 us */
} ferryCounters_t;

/* Set counters->size first. Not collective, and waits for no call. */
ferryResult_t ferryGroupGetCounters(ferryGroup_t group, int peer, ferryCounters_t *counters);

/* The maximum token count of a rank in a split call with this top-k and row size; 0 if none fits.
 * It is config.splitTokens within config.splitTopk and config.splitRowBytes, and is the same on
 * all ranks. */
ferryResult_t ferryGroupGetSplitTokens(ferryGroup_t group, int topk, size_t rowBytes, int *tokens);

/* The memoryBytes that a group would have with this config: on one node, and on several. */
ferryResult_t ferryGroupGetBytes(const ferryConfig_t *config, int ranks, size_t *bytes);
ferryResult_t ferryGroupGetBytesOnNodes(const ferryConfig_t *config, int nodes, int nodeRanks,
                                        size_t *bytes);

/* ---- Suspending a group ----
 *
 * Both calls are collective, need no communicator, and do nothing if the group is in that state
 * already. If one fails, as when a rank has too little memory to resume, it can be repeated. */

/* Waits for the device, then frees the group's GPU memory, NIC registrations and connections. No
 * split call may be in flight. Arena blocks keep their addresses and lose their contents. Until the
 * group resumes, calls are rejected, and neither may a graph of it run nor its arena be accessed.
 */
ferryResult_t ferryGroupSuspend(ferryGroup_t group);

/* Graphs are valid again afterwards. So are routes outside the arena, unless the group is elastic.
 */
ferryResult_t ferryGroupResume(ferryGroup_t group);

/* ---- Recovery from rank failures ----
 *
 * These two are collective among the surviving ranks, work on a group that has failed, and need
 * no communicator. The rank that an error names may only have been waiting for the one that failed.
 */

/* Sets failed[ranks] to 1 for each rank that is masked, has exited or destroyed the group, or does
 * not make this call within twice timeoutMs; to 0 for the others. */
ferryResult_t ferryGroupFindFailed(ferryGroup_t group, uint8_t *failed);

/* Creates a new group without the ranks that are set in mask[ranks] or were masked before. `mask`
 * may be NULL, and so may `config`, which keeps this group's; its nodeId is ignored. Ranks and
 * experts keep their numbers: a masked rank sends no tokens, and indices of its experts count as
 * -1. With any masked, the rules for several nodes apply even on one.
 *
 * The old group is unchanged, and is yours to destroy. Until then its arena stays valid, though a
 * masked rank that still runs may write there. Routes and graphs are not valid in the new group. If
 * this fails, as when another rank exits meanwhile, restart from ferryGroupFindFailed. */
ferryResult_t ferryGroupReset(ferryGroup_t group, const uint8_t *mask, const ferryConfig_t *config,
                              ferryGroup_t *fresh);

/* ---- Elastic groups ----
 *
 * With config.elasticity, the mask changes in place: the handle, arena blocks and graphs stay
 * valid. A masked rank sends no tokens, indices of its experts count as -1, and nothing that it
 * still writes is read. The rules for several nodes always apply, with `nodes` equal to maxNodes,
 * and rows in the arena take the same path as any others.
 *
 * ferryGroupSetMask invalidates routes. A call along an invalid route is discarded: its counts are
 * zero, its combine outputs are NaN, and it gives the recoverable ferryMaskChanged.
 *
 * With ferryElasticAutomatic, a call that finds a rank exited or late runs again once the survivors
 * have agreed on a mask, also in a replay. It gives the exact result without the masked ranks, and
 * so does a combine along an earlier route. Where that is impossible, as when another survivor has
 * completed the call, it is discarded; docs/elastic.md lists the cases. Either way every survivor
 * gets ferryMaskChanged, though not from the same call, so all must continue with the same sequence
 * of calls. A split combine's send phase waits until every rank has begun it. The calls of a rank
 * that has been masked fail with ferryRemoteError. */

/* Waits for the device, and makes mask[ranks] the mask from this rank's next call or replay on;
 * NULL masks none. Every rank that is not in it makes this call before that same next call, which
 * connects them. That also recovers from a fatal error, and unmasks ranks that still have the
 * group. A rank stays masked if it has never joined, or was masked when the group last resumed or
 * admitted ranks. If others do not take part, an automatic group masks them, and a manual one
 * fails. */
ferryResult_t ferryGroupSetMask(ferryGroup_t group, const uint8_t *mask);

/* (*mask)[ranks] is 1 for each masked rank, and 0 for the others. The array is in pinned host
 * memory, where both the device and the host can read it until the group is destroyed. */
ferryResult_t ferryGroupGetMask(ferryGroup_t group, const int32_t **mask);

/* Plain data that lets a process join a group, for as long as the rank that exported it is a
 * member. It contains a secret: anyone who can read it can ask to join. */
typedef struct {
    char internal[256];
} ferryGroupId_t;

/* Not collective. */
ferryResult_t ferryGroupGetId(ferryGroup_t group, ferryGroupId_t *id);

/* Collective among the unmasked ranks, which pass the same joining[ranks]. Waits for the device,
 * then for a ferryGroupJoin as each rank that is set there, and allocates new mailboxes and
 * connections. An earlier process of such a rank is masked. `joining` may be NULL, to reallocate
 * only. If a rank does not join, this returns the error, and the group continues without all that
 * were joining. */
ferryResult_t ferryGroupAdmit(ferryGroup_t group, const uint8_t *joining);

/* Joins as `rank` on the current CUDA device, while the members call ferryGroupAdmit. The fields of
 * `config` that ranks must agree on are taken from `id`; if it is NULL, all but nodeId are. */
ferryResult_t ferryGroupJoin(const ferryGroupId_t *id, int rank, const ferryConfig_t *config,
                             ferryGroup_t *group);

/* ---- The arena ----
 *
 * Local and immediate, not stream-ordered: free a block only after the calls that use it have
 * run. Blocks are 256-byte aligned and take a multiple of 256 bytes; 0 bytes gives NULL. Any
 * other memory works in every call too, with the same results, at the cost of one more copy. */

ferryResult_t ferryMemAlloc(ferryGroup_t group, size_t bytes, void **pointer);
ferryResult_t ferryMemFree(ferryGroup_t group, void *pointer);

/* ---- Routes ----
 *
 * Experts are assigned in rank order. Each rank has experts / ranks of them, and the first
 * experts % ranks ranks have one more.
 *
 * Received rows form contiguous segments: one per source rank, with a row per token; or one per
 * local expert, with a row per top-k entry that selects it. A segment is ordered by source rank,
 * token, then top-k position. Packed segments are adjacent, each padded to a multiple of
 * `alignment` rows; padding has zero payload, scales and weights, and -1 for indices and sources.
 * Strided segments begin every `capacity` rows. Rows outside any segment are not modified, unless
 * dispatch's clearUnused is set. With its skipPadding, padding is not modified either. */

typedef enum {
    ferryByRank = 0,
    ferryByExpert = 1,
    /* By expert, but a token that selects an expert several times has one row there, which combine
     * reads once per top-k entry. No segment then has more rows than there are tokens. A shared
     * row has no single weight, so recvWeights, `weighted` and sumWeights are rejected. */
    ferryByDistinctExpert = 2,
} ferryLayout_t;

/* Pass the same values to every call that uses the table. Ranks may differ in tokens and
 * capacity, and must agree on the rest of the shape. */
typedef struct {
    size_t size;
    int tokens; /* that this rank sends; may be 0 */
    int topk;
    int experts; /* on all ranks together */
    ferryLayout_t layout;
    int strided;
    int alignment;    /* packed only, up to 65,536; 0 means 1 */
    int64_t capacity; /* rows per output if packed, per segment if strided; < 2^31 in all */
    void *table;      /* 16-byte aligned; yours to keep, reuse or free; needs no clearing */
    size_t tableBytes;
} ferryRoute_t;

/* The tableBytes that a route of this shape needs. */
ferryResult_t ferryRouteGetBytes(ferryGroup_t group, const ferryRoute_t *route, size_t *bytes);

/* ---- Types common to all calls ---- */

typedef struct {
    const ferryEvent_t *wait; /* the call starts after these */
    int waitCount;
    ferryEvent_t done; /* recorded when it ends; may be NULL */
} ferryEvents_t;

/* Identifies a split call between its send phase and its finish phase. */
typedef uint64_t ferryBatch_t;

typedef enum { ferryInt64 = 0, ferryInt32 = 1 } ferryIndexType_t;

typedef enum {
    ferryBfloat16 = 0,
    ferryFloat16 = 1,
    ferryFloat32 = 2,
    ferryFloat8 = 3, /* dispatch only: any format of one byte a value */
    ferryFloat4 = 4, /* dispatch only: two values a byte */
} ferryDataType_t;

/* ---- Expert placement ----
 *
 * With a placement, route.experts counts slots. They are assigned to ranks as experts otherwise
 * are, and every output refers to them. Indices name logical experts, and the table gives each one
 * or more slots, its replicas. A slot may be unused, and so may all slots of a rank.
 *
 * The table has experts + 1 + slots words. Expert e has replicas table[e] to table[e + 1] - 1, and
 * replica i is the word table[experts + 1 + i] = weight << 16 | slot. A call reads the table when
 * it runs, so it may change between graph replays. Every rank should have the same table.
 *
 * With W the sum of the weights of expert e's replicas, they divide [0, W) in table order. Those on
 * masked ranks have weight 0. Token t of rank r has two candidates, the replicas at positions p and
 * (p + W / 2) % W. With m = 0x9E3779B9, products with m modulo 2^32, and integer divisions:
 *
 *   h = ((1024 * t + r) * m + e) * m;  h = (h ^ h >> 16) * m;  p = h * W / 2^32
 *
 * A rank is reached if it has the first candidate of another of the token's experts. The token
 * takes the earlier candidate on a reached rank; else on the node of one, or of r; else the first.
 *
 * An index counts as -1 if masks alone make W zero. It gives ferryInvalidIndex if W is otherwise
 * zero, or if its expert's offsets, replica count or slots are out of range. */
typedef struct {
    const uint32_t *table; /* NULL for no placement */
    int experts;           /* logical */
} ferryPlacement_t;

/* Writes a table from each slot's expert (-1 for none) and weight, all in host memory. That is the
 * physical_to_logical_map of vLLM's and SGLang's EPLB. A NULL slotWeights gives equal weights. */
ferryResult_t ferryPlacementEncode(int experts, int slots, const int32_t *slotExperts,
                                   const int32_t *slotWeights, uint32_t *table);

/* All arrays are in host memory. */
typedef struct {
    size_t size;
    int ranks, experts, slots;
    float tolerance;            /* of the busiest rank's load over the mean; 0 means 0.01 */
    const int64_t *loads;       /* [experts] top-k entries that select each, on all ranks */
    const int32_t *usableSlots; /* [ranks] use only each rank's first so many; NULL for all */
    /* [slots] or NULL: each expert on the rank that has it without a placement. */
    const int32_t *previousSlotExperts;
    int32_t *slotExperts, *slotWeights; /* [slots] out, as ferryPlacementEncode takes them */
} ferryPlacementPlanArgs_t;

/* Lowers the busiest rank's load until it is within the tolerance or no step helps, and changes few
 * slots of the previous placement. Not collective: equal arguments give equal results. */
ferryResult_t ferryPlacementPlan(const ferryPlacementPlanArgs_t *args);

/* Sets the shape and tableBytes of a route for the next two calls, on which this rank supplies the
 * weights of `sources` experts. Set route->size first, and route->table afterwards. */
ferryResult_t ferryReplicaRouteInit(ferryGroup_t group, int sources, int slots,
                                    ferryRoute_t *route);

typedef struct {
    size_t size;
    ferryPlacement_t placement;
    int hidden; /* values of one expert, which fill a multiple of 16 bytes */
    ferryDataType_t dataType;
    const int32_t *sourceExperts; /* [sources] logical experts; -1 for none */
    const void *sources;          /* [sources, hidden] */
    void *slots;                  /* [local slots, hidden] out */
    int sms;
    ferryEvents_t events;
} ferryReplicaCopyArgs_t;

/* Collective. Copies each source to all replicas of its expert, of any weight, and writes the
 * route. Other slots are not modified. Two sources of one expert give ferryOverflow. */
ferryResult_t ferryCopyToReplicas(ferryGroup_t group, const ferryRoute_t *route,
                                  const ferryReplicaCopyArgs_t *args, ferryStream_t stream);

typedef struct {
    size_t size;
    int hidden;
    ferryDataType_t dataType;
    const void *rows; /* [local slots, hidden], such as the replicas' gradients */
    void *tokens;     /* [sources, hidden] out */
    int sms;
    ferryEvents_t events;
} ferryReplicaSumArgs_t;

/* Collective. For each source of the copy that wrote the route, adds the rows of its replicas in
 * table order, in FP32 from +0, and rounds once. */
ferryResult_t ferrySumReplicas(ferryGroup_t group, const ferryRoute_t *route,
                               const ferryReplicaSumArgs_t *args, ferryStream_t stream);

/* ---- Counting ---- */

/* Every output may be NULL. */
typedef struct {
    size_t size;
    const void *indices; /* [tokens, topk] experts; -1 for none */
    ferryIndexType_t indexType;
    int local; /* count only what this rank sends; the call is then not collective */

    int32_t *tokensPerRank;   /* [ranks] */
    int32_t *tokensPerNode;   /* [nodes] */
    int32_t *tokensPerExpert; /* [experts] top-k entries that select each */
    uint8_t *tokenInRank;     /* [tokens, ranks] 1 or 0 */

    /* Not with `local`. */
    int32_t *recvPerRank;   /* [ranks] tokens from each */
    int32_t *recvPerExpert; /* [local experts] */
    int32_t *recvCapacity;  /* [1] the minimum sufficient route.capacity */
    int64_t *hostCapacity;  /* the same in host memory; the call then waits for its stream */

    ferryEvents_t events;
    ferryPlacement_t placement;
} ferryCountArgs_t;

/* Collective. Optional, since dispatch also counts. Ignores the route's capacity and table. */
ferryResult_t ferryCount(ferryGroup_t group, const ferryRoute_t *route,
                         const ferryCountArgs_t *args, ferryStream_t stream);

/* ---- The router ---- */

/* An expert's score s, from its logit z. */
typedef enum {
    ferrySoftmax = 0,      /* over all experts */
    ferrySigmoid = 1,      /* 1 / (1 + exp(-z)) */
    ferrySqrtSoftplus = 2, /* sqrt(log(1 + exp(z))) */
} ferryScoring_t;

/* What ranks a group: the sum of its experts' two largest keys, or the largest. */
typedef enum { ferryGroupTop2Sum = 0, ferryGroupMax = 1 } ferryGroupScore_t;

typedef struct { /* NOLINT(clang-analyzer-optin.performance.Padding): the order is ABI */
    size_t size;
    int tokens, experts, topk;
    int hidden;               /* a multiple of 8; 0 if `input` holds the logits */
    ferryDataType_t dataType; /* BF16 or FP16; given logits may be FP32 too */
    const void *input;        /* [tokens, hidden], or logits as [tokens, experts] */
    const void *weight;       /* [experts, hidden] */

    const void *bias, *selectionBias;            /* [experts] each, or NULL */
    int biasInDataType, selectionBiasInDataType; /* that array has dataType, and not FP32 */
    ferryScoring_t scoring;
    int groups, topkGroups; /* equal ranges of experts, and how many a token may use; 0 for all */
    ferryGroupScore_t groupScore;
    int renormalize;
    float scale; /* 0 means 1 */

    /* [1], or NULL. It is read when the call runs, and tokens from this index on are padding. */
    const int32_t *validTokens;
    /* [tokens, topk], or NULL. They replace the selection, and are copied to `indices`. One that is
     * out of range has a score of 0. */
    const void *givenIndices;

    ferryIndexType_t indexType;
    void *indices;  /* [tokens, topk] out, best first */
    float *weights; /* [tokens, topk] out */
    float *logits;  /* [tokens, experts] out, with the bias; may be NULL */

    void *workspace; /* 16-byte aligned; needs no clearing; in use until the call has run */
    size_t workspaceBytes;
    int sms; /* that the tiles are sized for; 0 for all */
} ferryRouter_t;

/* The workspaceBytes for router.tokens or fewer, with this router.hidden and router.experts. */
ferryResult_t ferryRouterGetWorkspaceBytes(const ferryRouter_t *router, size_t *bytes);

/* Selects each token's experts in one launch, on the current CUDA device or on the host. In FP32:
 *
 *   z      = input . weight + bias
 *   key    = s + selectionBias; or z, with neither a selection bias nor a limit on groups
 *   index  = the topk experts with the largest keys, within the best topkGroups groups
 *   weight = s * scale; or with `renormalize`, s / (sum of the selected s + 1e-20) * scale
 *
 * The lowest index wins a tie, among groups too. A token that is padding, or has a NaN among its
 * logits, keys or weights, gets indices of -1 and weights of 0.
 *
 * A token's results have the same bits in any batch and on any number of SMs. From the same logits,
 * they have the same bits on every backend. The logits themselves are summed in an order that
 * depends on the backend, and tensor cores round in a way that depends on the architecture; each is
 * within 2^-16 * sum(|input * weight|) of the exact product for a hidden size up to 16,384. */
ferryResult_t ferrySelectExperts(ferryBackend_t backend, const ferryRouter_t *router,
                                 ferryStream_t stream);

/* ---- Dispatch ---- */

/* Quantisation of BF16 or FP16 rows as they are sent. A row's last block may be partial. With
 * amax the largest finite magnitude in a block, in FP32 arithmetic that rounds to nearest even:
 *
 *   Fp8       128 values: a = max(amax, 1e-4); scale = a / 448 (FP32); q = e4m3(x * (448 / a))
 *   Fp8Pow2   the same, but scale = a / 448 rounded up to a power of two; q = e4m3(x / scale)
 *   Fp8Ue8m0  as Fp8Pow2, with each scale as its exponent byte
 *   Mxfp8     32 values: scale = amax / 448 rounded up to a power of two, at least 2^-126, as its
 *             exponent byte; q = e4m3(x / scale)
 *   Nvfp4     16 values, with g = *globalScale: scale = e4m3(amax * (g / 6));
 *             q = e2m1(x * (scale ? g / scale : 0)), the even value in the low four bits
 *
 * Conversions saturate, so an infinity becomes the largest value of its sign. NaN, and an infinity
 * in a block whose scale is 0, become 0x7F in E4M3 and +6 in E2M1, which has no NaN. Zeros keep
 * their sign. A row's scales are padded with zeros to a multiple of four bytes in Fp8Ue8m0, and in
 * any format when column-major. */
typedef enum {
    ferryQuantizeNone = 0,
    ferryQuantizeFp8 = 1,
    ferryQuantizeFp8Pow2 = 2,
    ferryQuantizeFp8Ue8m0 = 3,
    ferryQuantizeMxfp8 = 4,
    ferryQuantizeNvfp4 = 5,
} ferryQuantize_t;

/* What dispatch writes to the rows outside any segment, which after an error are all rows. */
typedef enum {
    ferryClearNothing = 0,
    ferryClearRouting = 1, /* -1 in recvIndices and recvSources, and 0 in recvWeights */
    ferryClearAll = 2,     /* and zeros in recvRows and recvScales */
} ferryClear_t;

/* Below, `rows` is route.capacity if packed, else segments * route.capacity. Outputs other than
 * recvRows may be NULL. Ranks must agree on hidden, dataType, scaleBytes, quantize and maxTokens.
 */
typedef struct { /* NOLINT(clang-analyzer-optin.performance.Padding): the order is ABI */
    size_t size;
    int hidden; /* values in a row, which fill a multiple of 16 bytes, also once quantised */
    ferryDataType_t dataType;
    const void *tokens;         /* [tokens, hidden] */
    const void *indices;        /* [tokens, topk] experts; -1 for none. NULL with keptRoute */
    ferryIndexType_t indexType; /* of recvIndices too */
    const float *weights; /* [tokens, topk], stored in the route. NULL: 1, or the cached weights */
    int keptRoute;        /* reuse the cached route that an earlier dispatch wrote to the table */

    const void *scales;        /* [tokens, scaleBytes] of rows that are already quantised */
    int scaleBytes;            /* 0 for none, and with quantize */
    int64_t scaleColumnStride; /* if not 0, scales are 4-byte words, [words, scaleColumnStride] */
    ferryQuantize_t quantize;
    const float *globalScale; /* [1] for Nvfp4; NULL means 1 */

    void *recvRows;   /* [rows, hidden] */
    void *recvScales; /* [rows, scale bytes] */
    /* recvScales as DeepGEMM reads them: 4-byte words, [words, pitch] if packed, else
     * [segments, words, pitch], where pitch is route.capacity rounded up to a multiple of 4. */
    int columnMajorScales;
    void *recvIndices;     /* by rank only: [rows, topk] local experts; -1 for all others */
    float *recvWeights;    /* by rank [rows, topk], 0 where the index is -1; by expert [rows] */
    int32_t *recvSources;  /* [rows, 2] source rank and token; 8-byte aligned */
    int32_t *recvCounts;   /* [segments] rows in each, without padding */
    int32_t *recvOffsets;  /* [segments + 1] first row of each, then the end of the last one's
                            * space */
    int64_t *expertTotals; /* by expert only: [local experts], to which recvCounts is added */

    /* The backward pass of a weighted combine, by expert, for BF16, FP16 and FP32 rows. */
    int weighted;            /* each row arrives as round(weight * x) */
    const void *forwardRows; /* [rows, hidden] that the combine read; needed for weightGrads */
    /* [rows] dot products of x and forwardRows; padding gets none. The row's 16-byte unit u is
     * added to accumulator u % 32 by fmaf, value by value; then accumulator i adds accumulator
     * i + 16, 8, 4, 2 and 1. */
    float *weightGrads;

    int sms;             /* for this call; 0 uses the group's */
    ferryBatch_t *split; /* if not NULL, only send, and store the batch here for ferryFinish */
    ferryEvents_t events;

    ferryClear_t clearUnused;
    int maxTokens; /* if not 0, the bound on every rank's route.tokens that sized the outputs */

    int skipPadding;            /* padding rows are not modified, in any output */
    int32_t *recvEnds;          /* [segments] recvOffsets + recvCounts */
    int32_t *expertTotalsInt32; /* as expertTotals; these wrap around */

    ferryPlacement_t placement; /* zero with keptRoute */

    /* Runs first, as ferrySelectExperts does, while dispatch loads and quantises its rows. Its
     * outputs replace `indices` and `weights`, which must be NULL. */
    const ferryRouter_t *router;
} ferryDispatchArgs_t;

/* Collective. Sends each token once to every rank that has one of its experts, and writes the
 * route's table. If any rank's capacity is too small, no rank receives anything: recvCounts,
 * recvOffsets and recvEnds are zero, and all get ferryOverflow. So does a combine along that route,
 * whose outputs are NaN. */
ferryResult_t ferryDispatch(ferryGroup_t group, const ferryRoute_t *route,
                            const ferryDispatchArgs_t *args, ferryStream_t stream);

/* ---- Combine ---- */

typedef enum {
    ferryUnweighted = 0,
    ferryRouteWeights = 1, /* by expert only: the weights that dispatch was given */
    /* By expert only: args.weights. Unless the call is split or has singleReduction, they also
       replace the route's. */
    ferryGivenWeights = 2,
} ferryWeighting_t;

/* Ranks must agree on hidden, dataType, weighting, sumWeights, singleReduction and quantize. */
typedef struct {
    size_t size;
    int hidden; /* may be 0, to return only weights */
    ferryDataType_t dataType;
    const void *rows;    /* [rows, hidden], laid out as dispatch's recvRows */
    void *tokens;        /* [tokens, hidden] out */
    const void *bias[2]; /* [tokens, hidden] each, or NULL */
    ferryWeighting_t weighting;
    const float *weights; /* [tokens, topk] with ferryGivenWeights */

    /* Returns weights as well, as the router's gradient needs. By expert, each row's goes to its
     * top-k entry. By rank, a token's rows of top-k weights are added up, in every column. */
    int sumWeights;
    const float *rowWeights; /* laid out as dispatch's recvWeights */
    float *tokenWeights;     /* [tokens, topk] out: FP32 sums from +0, by rank, then by node */

    int sms;
    ferryBatch_t *split;
    ferryEvents_t events;

    int singleReduction; /* round each token once, with no partial sums; see ferryCombine */

    /* [tokens, topk] with ferryGivenWeights, or NULL. An entry that is negative here is left out of
     * its token's sum, whatever its row and weight; if the route's weights are replaced, its weight
     * there becomes NaN. Other values have no effect: the route alone locates the rows. */
    const void *indices;
    ferryIndexType_t indexType;

    /* None, Fp8 or Mxfp8: the format in which BF16 or FP16 rows are transferred; see ferryCombine.
     * hidden must be a multiple of 16. */
    ferryQuantize_t quantize;

    /* If readyValue is not 0, the call may start while work on another stream still writes `rows`
     * and rowWeights. It reads a row once the row's counter is at least readyValue; the writer
     * releases the row with that counter. Each counter covers readyBlockRows rows, from row 0 if
     * packed. If strided, counters are [segments, ceil(capacity / readyBlockRows)], and a
     * readyBlockRows of 0 means capacity. Ranks must agree on whether readyValue is 0. In a split
     * call, `sms` then applies to the send phase only. Results do not change. */
    const uint32_t *readyCounters;
    uint32_t readyValue;
    int readyBlockRows;
} ferryCombineArgs_t;

/* Collective. Returns rows along the route and sums them per token, in FP32:
 *
 *   partial = round(fmaf(weight, x, partial) from +0, over one rank's rows in top-k order)
 *   token   = round(+0 + bias[0] + bias[1] + each rank's partial, in rank order)
 *
 * In a group of several nodes, each node reduces its partial sums before it sends them:
 *
 *   sum   = round(+0 + the partial of each of one node's ranks, in rank order)
 *   token = round(+0 + bias[0] + bias[1] + each node's sum, in node order)
 *
 * With singleReduction, every row is returned as it is, and the source alone sums them:
 *
 *   sum   = +0 + bias[0] + bias[1]
 *   sum   = fmaf(weight, x, sum), for each top-k entry other than -1, in top-k order
 *   token = round(sum)
 *
 * By expert, those bits do not depend on rank count, topology or expert placement. By rank, a
 * rank's row is added once, with weight 1, at the position of the token's first entry on that rank.
 *
 * With quantize, Q converts FP32 values to codes q and scales as dispatch does, but with
 * amax = max(amax, 2^-100) as the only minimum. A block with an infinity or NaN becomes all NaN.
 * Adding such a row is sum = fmaf(scale, q, sum), and no row is rounded to dataType on the way:
 *
 *   partial = Q(fmaf(weight, x, partial) from +0, over one rank's rows in top-k order)
 *   sum     = Q(+0 + the partial of each of one node's ranks, in rank order)
 *   token   = round(+0 + bias[0] + bias[1] + in node order: each other node's sum, and each partial
 *                   of the token's own node in rank order)
 *
 * With singleReduction too, every row is Q(x), and sum = fmaf(weight * scale, q, sum). A quantised
 * split call with ferryGivenWeights always has singleReduction.
 *
 * `round` is to dataType, to nearest even; a NaN becomes the one with all bits set but the sign.
 * The bits depend on nothing else: not on timing, SM count, memory, backend or other tokens. */
ferryResult_t ferryCombine(ferryGroup_t group, const ferryRoute_t *route,
                           const ferryCombineArgs_t *args, ferryStream_t stream);

/* ---- Split calls and ordering ---- */

/* The finish phase of a split call; no SM is occupied between the phases. It first finishes every
 * earlier batch, and does nothing for one that is already finished. The call's inputs may be reused
 * once its send phase has run; its outputs, forwardRows and table stay in use until this phase has.
 * Ranks must agree on which calls are split. A graph contains both phases or neither, and is
 * replayed only while no other batch is in flight. `events` may be NULL.
 *
 * Across nodes, ranks forward for each other. A combine's send phase then waits for the ranks of
 * its own node, and this call is collective: it has the same position in every rank's call order.
 */
ferryResult_t ferryFinish(ferryGroup_t group, ferryBatch_t batch, const ferryEvents_t *events,
                          ferryStream_t stream);

/* Orders the group's calls so far, and all work so far on `stream` and on the added streams, before
 * all later work on them. Under capture, added streams count if they are in the same capture. With
 * `acrossRanks` it is collective, and later work also follows every rank's earlier work. */
ferryResult_t ferryBarrier(ferryGroup_t group, int acrossRanks, const ferryEvents_t *events,
                           ferryStream_t stream);

/* These add a stream to later barriers, and remove it. The group holds an added stream's handle, so
 * remove it before destroying it. Any other stream may be destroyed at any time. */
ferryResult_t ferryGroupAddStream(ferryGroup_t group, ferryStream_t stream);
ferryResult_t ferryGroupForgetStream(ferryGroup_t group, ferryStream_t stream);

#ifdef __cplusplus
}
#endif
#endif
