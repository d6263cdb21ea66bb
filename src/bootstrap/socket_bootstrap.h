/* A socket allgather that tolerates dead ranks. The surviving ranks of a group use it to find
 * each other without the group's connections or the communicator that created it.
 *
 * Each rank has a listening socket whose address and secret all ranks know. In a round, every
 * rank sends one message to every other: it connects, writes and closes. The kernel buffers a
 * message until it is read, and refuses the connection if the process has exited. A hung rank
 * sends no message.
 *
 * Rounds are numbered, and a liveness check or a reset begins a generation of rounds. A rank
 * ends a round only once it has the message of every live rank, so no rank gets more than one
 * round ahead, and a buffer of two messages per rank suffices. A rank that begins a later
 * generation without having replied counts as unresponsive. */
#pragma once
#include <stdatomic.h>

#include "kernels/common/host_status.h"
#include "plan/topology.h"
#include "transport/socket.h"

enum { BOOTSTRAP_PAYLOAD_BYTES = 512 };

/* The initializer of a struct backoff, for loops that wait for messages. */
#define BOOTSTRAP_BACKOFF {.delay_us = 50, .max_delay_us = 5000}

/* A generation's number modulo PURPOSE_COUNT. All but the first begin with agree_on_mask. */
enum purpose { PURPOSE_CALL, PURPOSE_SET_MASK, PURPOSE_RECONNECT, PURPOSE_RECOVERY, PURPOSE_COUNT };

/* The first generation after `generation` that has this purpose. */
static inline uint64_t get_next_generation(uint64_t generation, enum purpose purpose) {
    return generation + 1 +
           (purpose + PURPOSE_COUNT - 1 - generation % PURPOSE_COUNT) % PURPOSE_COUNT;
}

/* Plain data, sent to all ranks. */
struct bootstrap_address {
    union socket_address socket;
    socklen_t socket_bytes;
    uint64_t secret[2];
};

struct socket_bootstrap;

/* Listens on `interface` or, if it is NULL, on a Unix socket. Call bootstrap_close even on
 * failure. Rounds read their clock, the set of exited local ranks and the interrupt check from
 * `host_status`. */
ferryResult_t bootstrap_open(int rank, int rank_count, const union socket_address *interface,
                             const struct host_status *host_status,
                             struct socket_bootstrap **opened,
                             struct bootstrap_address *self_address);

/* Accepts NULL. */
void bootstrap_close(struct socket_bootstrap *bootstrap);

/* Returns the address array, indexed by rank, which the caller fills in. */
struct bootstrap_address *bootstrap_get_addresses(struct socket_bootstrap *bootstrap);

/* Begins a generation among the ranks that are not in `masked`. `timeout_ms` applies to each
 * round. */
void bootstrap_begin_generation(struct socket_bootstrap *bootstrap, const struct rank_set *masked,
                                int64_t timeout_ms);

/* Runs one round, and adds the ranks that do not reply to `unresponsive`. */
ferryResult_t bootstrap_check_liveness(struct socket_bootstrap *bootstrap,
                                       struct rank_set *unresponsive);

/* Runs one round, which fails if an unmasked rank does not reply. The elements of masked ranks
 * in `recv_data` are not written. */
ferryResult_t bootstrap_allgather(struct socket_bootstrap *bootstrap, const void *send_data,
                                  void *recv_data, size_t bytes);

/* ---- For elastic groups ---- */

/* While `flag` is not NULL, rounds end when it is set, and do not call the interrupt check. */
void bootstrap_set_stop_flag(struct socket_bootstrap *bootstrap, const atomic_bool *flag);

/* Fails if a wait is to end for either reason. */
ferryResult_t bootstrap_check_interrupt(const struct socket_bootstrap *bootstrap);

uint64_t bootstrap_get_generation(const struct socket_bootstrap *bootstrap);

/* Like bootstrap_begin_generation, for a given generation after the current one. */
void bootstrap_enter_generation(struct socket_bootstrap *bootstrap, uint64_t generation,
                                const struct rank_set *masked, int64_t timeout_ms);

/* Stores the messages that have arrived. */
ferryResult_t bootstrap_receive(struct socket_bootstrap *bootstrap);

/* Returns the generation of a rank's latest message, or 0, and sets *masked to its mask. */
uint64_t bootstrap_get_peer_generation(const struct socket_bootstrap *bootstrap, int rank,
                                       const struct rank_set **masked);

/* A round in steps: begin it, then alternate between the next two functions, and end it. */
ferryResult_t bootstrap_begin_round(struct socket_bootstrap *bootstrap, const void *send_data,
                                    size_t bytes);
ferryResult_t bootstrap_progress_round(struct socket_bootstrap *bootstrap);

enum exchange_state { EXCHANGE_PENDING, EXCHANGE_COMPLETE, EXCHANGE_REFUSED, EXCHANGE_TIMED_OUT };
enum exchange_state bootstrap_get_exchange_state(const struct socket_bootstrap *bootstrap,
                                                 int rank);

void bootstrap_end_round(struct socket_bootstrap *bootstrap);

/* Copies the payloads of a round that is complete with every unmasked rank. */
void bootstrap_copy_payloads(const struct socket_bootstrap *bootstrap, void *recv_data,
                             size_t bytes);

/* Tells `rank`, with one attempt, that this rank writes to no memory of the generations so far. */
void bootstrap_send_stop_notice(struct socket_bootstrap *bootstrap, int rank, uint64_t generation);

/* Whether `rank` has sent that notice for `generation` or a later one, or has left the group. */
bool bootstrap_has_stopped(const struct socket_bootstrap *bootstrap, int rank, uint64_t generation);

/* ---- For ranks that join ----
 *
 * A process sends its address to one member, with that member's secret. The members gather such
 * requests and adopt their addresses, and one of them sends the process every rank's address. */

/* Makes this a joining rank's bootstrap, which adopts the addresses that it is sent until it enters
 * a generation, and sends its request. */
ferryResult_t bootstrap_request_join(struct socket_bootstrap *bootstrap,
                                     const struct bootstrap_address *member_address);

/* Removes the latest request to join as `rank`. Returns false if there is none. */
bool bootstrap_pop_join_request(struct socket_bootstrap *bootstrap, int rank,
                                struct bootstrap_address *address);

/* Also forgets the messages of that rank's earlier process. */
void bootstrap_adopt_address(struct socket_bootstrap *bootstrap, int rank,
                             const struct bootstrap_address *address);

/* Sends the address of `rank` to `joining_rank`. */
ferryResult_t bootstrap_send_address(struct socket_bootstrap *bootstrap, int joining_rank,
                                     int rank);
