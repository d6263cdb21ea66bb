/* The rounds of the socket bootstrap; socket_bootstrap.h describes the protocol. */
#include "socket_bootstrap.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "transport/accept_table.h"
#include "util/backoff.h"
#include "util/clock.h"
#include "util/system.h"

enum { ROUNDS_PER_GENERATION = 1 << 24, SPARE_SOCKET_COUNT = 32, INITIAL_PROBE_MS = 100 };

enum message_kind { MESSAGE_ROUND, MESSAGE_STOPPED, MESSAGE_ADDRESS };

struct bootstrap_message {
    uint64_t secret[2]; /* of the receiver */
    uint64_t kind, round, rank;
    struct bootstrap_address address; /* of `rank`; tells it from an earlier process of that rank */
    struct rank_set masked;
    char payload[BOOTSTRAP_PAYLOAD_BYTES];
};

/* A message that is being sent. */
struct socket_transfer {
    int fd;
    size_t done_bytes;
};

struct bootstrap_peer {
    struct socket_transfer outgoing;
    /* The last two, since no rank gets more than one round ahead. */
    struct bootstrap_message received[2];
    uint64_t stopped_generation;
    struct bootstrap_address join_request; /* zero if there is none */
};

struct round_state {
    struct rank_set delivered, refused; /* the destination ranks, by result */
    int64_t start_ms, waited_ms, probe_ms;
};

struct socket_bootstrap {
    int listen_fd, rank, rank_count;
    const struct host_status *host_status;
    struct bootstrap_address *addresses;
    struct bootstrap_peer *peers; /* indexed by rank */
    struct accept_table incoming;
    const atomic_bool *stop_flag;
    bool is_joining;

    struct bootstrap_message send_message;
    int64_t timeout_ms;
    struct round_state round;
};

static int open_socket(const struct bootstrap_address *address) {
    return socket(address->socket.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

ferryResult_t bootstrap_open(int rank, int rank_count, const union socket_address *interface,
                             const struct host_status *host_status,
                             struct socket_bootstrap **opened,
                             struct bootstrap_address *self_address) {
    struct socket_bootstrap *bootstrap = *opened = calloc(1, sizeof *bootstrap);
    if (!bootstrap)
        return FAIL(ferryOutOfMemory, "cannot allocate %zu bytes for the socket bootstrap",
                    sizeof *bootstrap);
    *bootstrap = (struct socket_bootstrap){.listen_fd = -1,
                                           .rank = rank,
                                           .rank_count = rank_count,
                                           .host_status = host_status,
                                           .send_message.rank = rank};
    if (!(bootstrap->addresses = calloc(rank_count, sizeof *bootstrap->addresses)))
        return FAIL(ferryOutOfMemory, "cannot allocate the bootstrap addresses of %d ranks",
                    rank_count);

    /* If bound with only its address family, a Unix socket gets a short abstract name. */
    self_address->socket =
        interface ? *interface : (union socket_address){.any.sa_family = AF_UNIX};
    socklen_t address_bytes = interface ? socket_get_address_size(interface) : sizeof(sa_family_t);
    self_address->socket_bytes = sizeof self_address->socket;
    bootstrap->listen_fd = open_socket(self_address);
    if (bootstrap->listen_fd < 0 ||
        bind(bootstrap->listen_fd, &self_address->socket.any, address_bytes) ||
        listen(bootstrap->listen_fd, SOMAXCONN) ||
        getsockname(bootstrap->listen_fd, &self_address->socket.any, &self_address->socket_bytes))
        return FAIL(ferrySystemError, "cannot listen on the bootstrap socket: %m");
    return fill_random_bytes(self_address->secret, sizeof self_address->secret);
}

void bootstrap_close(struct socket_bootstrap *bootstrap) {
    if (!bootstrap) return;
    socket_close(&bootstrap->listen_fd);
    accept_table_close(&bootstrap->incoming);
    free(bootstrap->addresses);
    free(bootstrap->peers);
    free(bootstrap);
}

struct bootstrap_address *bootstrap_get_addresses(struct socket_bootstrap *bootstrap) {
    return bootstrap->addresses;
}

uint64_t bootstrap_get_generation(const struct socket_bootstrap *bootstrap) {
    return bootstrap->send_message.round / ROUNDS_PER_GENERATION;
}

void bootstrap_enter_generation(struct socket_bootstrap *bootstrap, uint64_t generation,
                                const struct rank_set *masked, int64_t timeout_ms) {
    bootstrap->is_joining = false;
    bootstrap->send_message.round = generation * ROUNDS_PER_GENERATION;
    bootstrap->send_message.address = bootstrap->addresses[bootstrap->rank];
    bootstrap->send_message.masked = *masked;
    bootstrap->timeout_ms = timeout_ms;
}

void bootstrap_begin_generation(struct socket_bootstrap *bootstrap, const struct rank_set *masked,
                                int64_t timeout_ms) {
    bootstrap_enter_generation(
        bootstrap, get_next_generation(bootstrap_get_generation(bootstrap), PURPOSE_CALL), masked,
        timeout_ms);
}

static bool is_same_secret(const uint64_t secret[2], const uint64_t other[2]) {
    return !((secret[0] ^ other[0]) | (secret[1] ^ other[1]));
}

/* Stores an authenticated message in place of the older of the two from its rank. */
static ferryResult_t store_message(void *context, struct accepted_socket *, const void *data) {
    struct socket_bootstrap *bootstrap = context;
    const struct bootstrap_message *message = data;
    const uint64_t *secret = bootstrap->addresses[bootstrap->rank].secret;
    if (!message || message->rank >= (uint64_t)bootstrap->rank_count ||
        !is_same_secret(message->secret, secret))
        return ferrySuccess;
    struct bootstrap_peer *peer = &bootstrap->peers[message->rank];
    if (message->kind == MESSAGE_ADDRESS) {
        if (message->address.socket_bytes <= sizeof message->address.socket)
            *(bootstrap->is_joining ? &bootstrap->addresses[message->rank] : &peer->join_request) =
                message->address;
        return ferrySuccess;
    }
    if (!is_same_secret(message->address.secret, bootstrap->addresses[message->rank].secret))
        return ferrySuccess;
    if (message->kind == MESSAGE_STOPPED) {
        if (message->round > peer->stopped_generation) peer->stopped_generation = message->round;
        return ferrySuccess;
    }
    struct bootstrap_message *received = peer->received;
    struct bootstrap_message *older = received + (received[1].round < received[0].round);
    /* A probe repeats a message, which must not replace that of the round before. */
    bool is_repeated = message->round == received[0].round || message->round == received[1].round;
    if (!is_repeated && message->round > older->round) *older = *message;
    return ferrySuccess;
}

/* Allocates on first use, since most groups never run a round. */
static ferryResult_t allocate_round_buffers(struct socket_bootstrap *bootstrap) {
    int rank_count = bootstrap->rank_count;
    if (bootstrap->incoming.sockets) return ferrySuccess;
    if (!bootstrap->peers) bootstrap->peers = calloc(rank_count, sizeof *bootstrap->peers);
    if (!bootstrap->peers)
        return FAIL(ferryOutOfMemory, "cannot allocate the bootstrap buffers for %d ranks",
                    rank_count);
    for (int rank = 0; rank < rank_count; rank++) bootstrap->peers[rank].outgoing.fd = -1;
    int capacity = 2 * rank_count + SPARE_SOCKET_COUNT;
    const struct accept_options options = {.listen_fd = bootstrap->listen_fd,
                                           .capacity = capacity,
                                           .batch_size = capacity,
                                           .message_bytes = sizeof(struct bootstrap_message),
                                           .retries_when_exhausted = true,
                                           .handle_message = store_message,
                                           .context = bootstrap};
    return accept_table_open(&bootstrap->incoming, &options);
}

/* Sends as much of this round's message to `rank` as is possible without blocking. */
static ferryResult_t send_message(struct socket_bootstrap *bootstrap, int rank) {
    struct round_state *round = &bootstrap->round;
    struct socket_transfer *transfer = &bootstrap->peers[rank].outgoing;
    const struct bootstrap_address *address = &bootstrap->addresses[rank];
    int error = 0;
    if (transfer->done_bytes == sizeof bootstrap->send_message || has_rank(&round->refused, rank))
        return ferrySuccess;
    if (transfer->fd < 0) {
        if ((transfer->fd = open_socket(address)) < 0) return SYSTEM_FAILURE("socket");
        error = socket_connect(transfer->fd, address->socket, address->socket_bytes,
                               &bootstrap->addresses[bootstrap->rank].socket);
    }
    memcpy(bootstrap->send_message.secret, address->secret, sizeof address->secret);
    if (!error)
        error = socket_send(transfer->fd, &bootstrap->send_message, sizeof bootstrap->send_message,
                            &transfer->done_bytes);
    /* EAGAIN means that the listen backlog of the peer is full. */
    if (error && error != EAGAIN) add_rank(&round->refused, rank);
    if (error == ECONNREFUSED) bootstrap->peers[rank].stopped_generation = UINT64_MAX;
    if (transfer->done_bytes == sizeof bootstrap->send_message) add_rank(&round->delivered, rank);
    if (error || transfer->done_bytes == sizeof bootstrap->send_message)
        socket_close(&transfer->fd);
    return ferrySuccess;
}

static const struct bootstrap_message *find_message(const struct socket_bootstrap *bootstrap,
                                                    int rank) {
    for (int i = 0; i < 2; i++)
        if (bootstrap->peers[rank].received[i].round == bootstrap->send_message.round)
            return &bootstrap->peers[rank].received[i];
    return nullptr;
}

/* Whether `rank` has begun a later generation, either without replying in this round or with
 * this rank masked. */
static bool has_left_generation(const struct socket_bootstrap *bootstrap, int rank) {
    for (const struct bootstrap_message *received = bootstrap->peers[rank].received;
         received < bootstrap->peers[rank].received + 2; received++)
        if (received->round / ROUNDS_PER_GENERATION >
                bootstrap->send_message.round / ROUNDS_PER_GENERATION &&
            (!find_message(bootstrap, rank) || has_rank(&received->masked, bootstrap->rank)))
            return true;
    return false;
}

/* The first round of a generation also notifies the masked ranks, in case they are only delayed.
 * If `is_probe`, the message is sent again to ranks that have not replied, to detect whether
 * they have exited since. */
static ferryResult_t send_messages(struct socket_bootstrap *bootstrap, bool is_probe) {
    for (int rank = 0; rank < bootstrap->rank_count; rank++) {
        bool is_masked = has_rank(&bootstrap->send_message.masked, rank);
        if (rank == bootstrap->rank || !bootstrap->addresses[rank].socket_bytes ||
            (is_masked && bootstrap->send_message.round % ROUNDS_PER_GENERATION != 1))
            continue;
        if (is_probe && !is_masked && bootstrap->peers[rank].outgoing.fd < 0 &&
            !find_message(bootstrap, rank))
            bootstrap->peers[rank].outgoing.done_bytes = 0;
        TRY(send_message(bootstrap, rank));
    }
    return ferrySuccess;
}

static int64_t get_running_ms(const struct socket_bootstrap *bootstrap) {
    return __atomic_load_n(&bootstrap->host_status->running_ms, __ATOMIC_RELAXED);
}

/* A forked child process can keep the socket of an exited rank listening. */
static void mark_exited_ranks(struct socket_bootstrap *bootstrap) {
    for (int i = 0; i < MAX_RANKS / 64; i++)
        bootstrap->round.refused.bits[i] |=
            __atomic_load_n(&bootstrap->host_status->exited[i], __ATOMIC_ACQUIRE);
}

void bootstrap_set_stop_flag(struct socket_bootstrap *bootstrap, const atomic_bool *flag) {
    bootstrap->stop_flag = flag;
}

ferryResult_t bootstrap_check_interrupt(const struct socket_bootstrap *bootstrap) {
    bool is_interrupted = bootstrap->stop_flag ? *bootstrap->stop_flag
                                               : bootstrap->host_status->is_interrupted &&
                                                     bootstrap->host_status->is_interrupted();
    if (!is_interrupted) return ferrySuccess;
    return FAIL(ferrySystemError, "rank %d was interrupted while waiting for the other ranks",
                bootstrap->rank);
}

ferryResult_t bootstrap_receive(struct socket_bootstrap *bootstrap) {
    TRY(allocate_round_buffers(bootstrap));
    return accept_table_poll(&bootstrap->incoming);
}

uint64_t bootstrap_get_peer_generation(const struct socket_bootstrap *bootstrap, int rank,
                                       const struct rank_set **masked) {
    const struct bootstrap_message *received = bootstrap->peers[rank].received;
    const struct bootstrap_message *latest = received + (received[1].round > received[0].round);
    *masked = &latest->masked;
    return latest->round / ROUNDS_PER_GENERATION;
}

ferryResult_t bootstrap_begin_round(struct socket_bootstrap *bootstrap, const void *send_data,
                                    size_t bytes) {
    if (bytes) memcpy(bootstrap->send_message.payload, send_data, bytes);
    bootstrap->send_message.round++;
    bootstrap->round =
        (struct round_state){.start_ms = get_running_ms(bootstrap), .probe_ms = INITIAL_PROBE_MS};
    TRY(allocate_round_buffers(bootstrap));
    for (int rank = 0; rank < bootstrap->rank_count; rank++)
        bootstrap->peers[rank].outgoing.done_bytes = 0;
    return ferrySuccess;
}

ferryResult_t bootstrap_progress_round(struct socket_bootstrap *bootstrap) {
    struct round_state *round = &bootstrap->round;
    TRY(bootstrap_check_interrupt(bootstrap));
    round->waited_ms = get_running_ms(bootstrap) - round->start_ms;
    mark_exited_ranks(bootstrap);
    TRY(send_messages(bootstrap, round->waited_ms >= round->probe_ms));
    if (round->waited_ms >= round->probe_ms) round->probe_ms *= 2;
    return bootstrap_receive(bootstrap);
}

enum exchange_state bootstrap_get_exchange_state(const struct socket_bootstrap *bootstrap,
                                                 int rank) {
    const struct round_state *round = &bootstrap->round;
    if (find_message(bootstrap, rank) && has_rank(&round->delivered, rank))
        return EXCHANGE_COMPLETE;
    if (has_rank(&round->refused, rank)) return EXCHANGE_REFUSED;
    return round->waited_ms >= bootstrap->timeout_ms ? EXCHANGE_TIMED_OUT : EXCHANGE_PENDING;
}

void bootstrap_end_round(struct socket_bootstrap *bootstrap) {
    for (int rank = 0; bootstrap->peers && rank < bootstrap->rank_count; rank++)
        socket_close(&bootstrap->peers[rank].outgoing.fd);
}

void bootstrap_copy_payloads(const struct socket_bootstrap *bootstrap, void *recv_data,
                             size_t bytes) {
    FOR_EACH_UNMASKED (rank, &bootstrap->send_message.masked, bootstrap->rank_count) {
        const struct bootstrap_message *message =
            rank == bootstrap->rank ? &bootstrap->send_message : find_message(bootstrap, rank);
        if (message) memcpy((char *)recv_data + rank * bytes, message->payload, bytes);
    }
}

/* Returns when every rank has exchanged messages with this rank or is in `unresponsive`. If
 * `requires_all`, it returns at the first unresponsive rank. */
static ferryResult_t exchange_messages(struct socket_bootstrap *bootstrap, bool requires_all,
                                       struct rank_set *unresponsive) {
    for (struct backoff backoff = BOOTSTRAP_BACKOFF;; sleep_with_backoff(&backoff)) {
        TRY(bootstrap_progress_round(bootstrap));
        bool is_waiting = false, has_unresponsive = false;
        FOR_EACH_UNMASKED (rank, &bootstrap->send_message.masked, bootstrap->rank_count) {
            if (rank == bootstrap->rank || has_rank(unresponsive, rank)) continue;
            const struct bootstrap_message *message = find_message(bootstrap, rank);
            if (message && !is_same_set(&message->masked, &bootstrap->send_message.masked))
                return FAIL(ferryInvalidUsage, "ranks %d and %d disagree on which ranks are masked",
                            bootstrap->rank, rank);
            enum exchange_state state = bootstrap_get_exchange_state(bootstrap, rank);
            if (has_left_generation(bootstrap, rank) || state > EXCHANGE_COMPLETE)
                add_rank(unresponsive, rank), has_unresponsive = true;
            else
                is_waiting |= state == EXCHANGE_PENDING;
        }
        if (!is_waiting || (requires_all && has_unresponsive)) return ferrySuccess;
    }
}

static ferryResult_t run_round(struct socket_bootstrap *bootstrap, const void *send_data,
                               size_t bytes, bool requires_all, struct rank_set *unresponsive) {
    TRY(bootstrap_begin_round(bootstrap, send_data, bytes));
    ferryResult_t result = exchange_messages(bootstrap, requires_all, unresponsive);
    bootstrap_end_round(bootstrap);
    return result;
}

ferryResult_t bootstrap_check_liveness(struct socket_bootstrap *bootstrap,
                                       struct rank_set *unresponsive) {
    return run_round(bootstrap, nullptr, 0, false, unresponsive);
}

ferryResult_t bootstrap_allgather(struct socket_bootstrap *bootstrap, const void *send_data,
                                  void *recv_data, size_t bytes) {
    struct rank_set unresponsive = {};
    TRY(run_round(bootstrap, send_data, bytes, true, &unresponsive));
    for (int rank = 0; rank < bootstrap->rank_count; rank++)
        if (has_rank(&unresponsive, rank))
            return FAIL(ferryRemoteError,
                        "rank %d is not masked, but has exited, timed out or not replied", rank);
    bootstrap_copy_payloads(bootstrap, recv_data, bytes);
    return ferrySuccess;
}

/* Sends a message outside any round. Returns 0 or an errno value. */
static int send_notice(const struct socket_bootstrap *bootstrap,
                       const struct bootstrap_address *address, struct bootstrap_message *message) {
    enum { NOTICE_TIMEOUT_MS = 3000 };
    memcpy(message->secret, address->secret, sizeof address->secret);
    int fd = open_socket(address);
    if (fd < 0) return errno;
    int error = socket_connect(fd, address->socket, address->socket_bytes,
                               &bootstrap->addresses[bootstrap->rank].socket);
    size_t done_bytes = 0;
    int64_t deadline_ms = get_time_ms() + NOTICE_TIMEOUT_MS;
    for (struct backoff backoff = BOOTSTRAP_BACKOFF; !error; sleep_with_backoff(&backoff)) {
        error = socket_send(fd, message, sizeof *message, &done_bytes);
        if (done_bytes == sizeof *message) break;
        if (!error && get_time_ms() > deadline_ms) error = ETIMEDOUT;
    }
    socket_close(&fd);
    return error;
}

void bootstrap_send_stop_notice(struct socket_bootstrap *bootstrap, int rank, uint64_t generation) {
    struct bootstrap_message message = {.kind = MESSAGE_STOPPED,
                                        .round = generation,
                                        .rank = bootstrap->rank,
                                        .address = bootstrap->addresses[bootstrap->rank]};
    send_notice(bootstrap, &bootstrap->addresses[rank], &message);
}

bool bootstrap_has_stopped(const struct socket_bootstrap *bootstrap, int rank,
                           uint64_t generation) {
    const uint64_t *exited = bootstrap->host_status->exited;
    return __atomic_load_n(&exited[rank / 64], __ATOMIC_ACQUIRE) >> rank % 64 & 1 ||
           bootstrap->peers[rank].stopped_generation >= generation;
}

static int send_address(const struct socket_bootstrap *bootstrap,
                        const struct bootstrap_address *destination, int rank) {
    struct bootstrap_message message = {
        .kind = MESSAGE_ADDRESS, .rank = rank, .address = bootstrap->addresses[rank]};
    return send_notice(bootstrap, destination, &message);
}

ferryResult_t bootstrap_request_join(struct socket_bootstrap *bootstrap,
                                     const struct bootstrap_address *member_address) {
    bootstrap->is_joining = true;
    int error = send_address(bootstrap, member_address, bootstrap->rank);
    if (!error) return ferrySuccess;
    return FAIL(ferryRemoteError, "cannot reach the rank that exported the group's ID: %s",
                strerror(error));
}

bool bootstrap_pop_join_request(struct socket_bootstrap *bootstrap, int rank,
                                struct bootstrap_address *address) {
    *address = bootstrap->peers[rank].join_request;
    bootstrap->peers[rank].join_request = (struct bootstrap_address){};
    return address->socket_bytes;
}

void bootstrap_adopt_address(struct socket_bootstrap *bootstrap, int rank,
                             const struct bootstrap_address *address) {
    bootstrap->addresses[rank] = *address;
    bootstrap->peers[rank] = (struct bootstrap_peer){.outgoing.fd = -1};
}

ferryResult_t bootstrap_send_address(struct socket_bootstrap *bootstrap, int joining_rank,
                                     int rank) {
    int error = send_address(bootstrap, &bootstrap->addresses[joining_rank], rank);
    if (!error) return ferrySuccess;
    return FAIL(ferryRemoteError, "cannot reach the process that asked to join as rank %d: %s",
                joining_rank, strerror(error));
}
