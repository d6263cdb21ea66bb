/* The table of accepted sockets whose first message is incomplete (see accept_table.h). */
#include "accept_table.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "util/system.h"

ferryResult_t accept_table_open(struct accept_table *table, const struct accept_options *options) {
    struct accepted_socket *sockets = calloc(options->capacity + 1, sizeof *sockets);
    char *messages = calloc(options->capacity + 1, options->message_bytes);
    if (!sockets || !messages) {
        free(sockets);
        free(messages);
        return FAIL(ferryOutOfMemory, "cannot allocate a table of %d accepted sockets",
                    options->capacity);
    }
    for (int slot = 0; slot < options->capacity; slot++) sockets[slot].fd = -1;
    *table = (struct accept_table){.options = *options, .sockets = sockets, .messages = messages};
    return ferrySuccess;
}

void accept_table_close(struct accept_table *table) {
    for (int slot = 0; slot < table->options.capacity; slot++)
        socket_close(&table->sockets[slot].fd);
    free(table->sockets);
    free(table->messages);
}

static char *get_slot_message(const struct accept_table *table, int slot) {
    return table->messages + slot * table->options.message_bytes;
}

/* Leaves the slot's socket open only if its message is still incomplete. */
static ferryResult_t read_slot(struct accept_table *table, int slot) {
    const struct accept_options *options = &table->options;
    struct accepted_socket *accepted = &table->sockets[slot];
    char *message = get_slot_message(table, slot);
    int error =
        socket_receive(accepted->fd, message, options->message_bytes, &accepted->received_bytes);
    if (!error && accepted->received_bytes < options->message_bytes) return ferrySuccess;
    ferryResult_t result =
        options->handle_message(options->context, accepted, error ? nullptr : message);
    socket_close(&accepted->fd);
    return result;
}

static ferryResult_t accept_sockets(struct accept_table *table) {
    const struct accept_options *options = &table->options;
    int new_slot = options->capacity;
    struct accepted_socket *newest = &table->sockets[new_slot];
    for (int i = 0; i < options->batch_size; i++) {
        *newest = (struct accepted_socket){};
        newest->fd = accept4(options->listen_fd, &newest->address.any,
                             &(socklen_t){sizeof newest->address}, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (newest->fd < 0) {
            /* Other errors concern only the incoming connection, which is unauthenticated. */
            bool is_exhausted =
                errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS;
            return is_exhausted && !options->retries_when_exhausted ? SYSTEM_FAILURE("accept")
                                                                    : ferrySuccess;
        }
        TRY(read_slot(table, new_slot));
        if (newest->fd < 0) continue;
        int slot = (int)(table->insert_count++ % options->capacity);
        socket_close(&table->sockets[slot].fd);
        table->sockets[slot] = *newest;
        memcpy(get_slot_message(table, slot), get_slot_message(table, new_slot),
               newest->received_bytes);
    }
    return ferrySuccess;
}

ferryResult_t accept_table_poll(struct accept_table *table) {
    for (int slot = 0; slot < table->options.capacity; slot++)
        if (table->sockets[slot].fd >= 0) TRY(read_slot(table, slot));
    return accept_sockets(table);
}
