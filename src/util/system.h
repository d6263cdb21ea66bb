/* Operating system services that groups and the transport share: entropy, files and threads. */
#pragma once
#include <limits.h>
#include <pthread.h>
#include <stddef.h>

#include "log.h"

#define SYSTEM_FAILURE(call) FAIL(ferrySystemError, call " failed: %m")

ferryResult_t fill_random_bytes(void *data, size_t bytes);

/* Returns false if the file is unreadable or empty. */
PRINTF_LIKE(3) bool read_first_line(char *line, int capacity, const char *path_format, ...);

/* Stores the name of this host's first RDMA device. Returns false if it has none. */
bool find_rdma_device(char name[NAME_MAX + 1]);

/* Starts a thread with all signals blocked. Its CPU affinity is `cores`, unless that is nullptr or
 * empty. Returns 0 or an errno. */
int thread_start(pthread_t *thread, const cpu_set_t *cores, void *(*start_routine)(void *),
                 void *argument);
