/* A background thread for each group, needed since a program that replays graphs makes no API
 * calls. It logs reported errors, advances the timeout clock, and detects local ranks that have
 * exited.
 *
 * Each rank holds a POSIX record lock on a file of its own, its liveness file, and gives its local
 * peers a descriptor. The kernel releases the lock when the process ends or closes the file. Unlike
 * a socket or a pipe, it is not inherited by forked children; unlike a process ID, it works across
 * PID namespaces. */
#pragma once
#include "errors.h"

struct monitor;

/* Call destroy_monitor even if this fails. */
ferryResult_t create_monitor(struct error_state *errors, int timeout_ms, struct monitor **monitor);

int get_liveness_descriptor(const struct monitor *monitor);

/* For a local rank in another process. Takes ownership of the descriptor, which replaces any
 * earlier one of that rank. */
void add_monitored_rank(struct monitor *monitor, int rank, int liveness_descriptor);

/* Also forgets which ranks have exited. */
void remove_monitored_ranks(struct monitor *monitor);

/* Does nothing if the thread is running. */
ferryResult_t start_monitor(struct monitor *monitor);

/* Accepts nullptr. */
void destroy_monitor(struct monitor *monitor);
