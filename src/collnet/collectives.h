/* Allreduce, allgather and reduce-scatter among the ranks of a mesh, reduced by the CPU.
 *
 * A collective is split into steps. In a step, every rank writes to every other in one or two
 * rounds:
 *
 * 1. It sends each rank that rank's shard, which the receiver reduces in rank order. In a small
 *    (one-shot) allreduce every shard is the whole step, and there is no second round.
 * 2. It sends its own shard, or that shard's reduced value, to all ranks.
 *
 * The result's bits therefore depend on neither timing nor size. Each message ends in a signal that
 * holds the step's number and a hash of the collective's arguments, which detects a mismatch
 * between ranks.
 *
 * Steps use slots round-robin, and there are twice as many slots as steps in flight. A rank that
 * has completed step n has received from every rank in that step, so all ranks have finished with
 * the slot that it uses next: no credits are needed.
 *
 * All ranks start collectives in the same order. The functions are thread-safe. The first failure
 * is fatal. */
#pragma once
#include "arguments.h"
#include "rma/mesh.h"

struct collnet;
struct collective_request;

/* Collective. Takes ownership of a connected mesh, even on failure. */
ferryResult_t collnet_open_group(struct mesh *mesh, struct collnet **collnet_out);
void collnet_close_group(struct collnet *collnet);

/* Not collective. Overrides `memory.access`. GPU memory needs a NIC with GPUDirect, which then
 * copies it to and from the host. Deregistering a region that is in use is a fatal error. */
ferryResult_t collnet_register_region(struct collnet *collnet, struct net_memory memory,
                                      struct collective_region **region_out);
void collnet_deregister_region(struct collnet *collnet, struct collective_region *region);

ferryResult_t collnet_start_collective(struct collnet *collnet, const struct collective *collective,
                                       struct collective_request **request);

/* Progresses all collectives. Frees the request when it sets `done`. */
ferryResult_t collnet_test_request(struct collective_request *request, bool *done, size_t *bytes);
