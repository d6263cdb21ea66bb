/* Wrappers of operating system services. */
#include "system.h"

#include <glob.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

ferryResult_t fill_random_bytes(void *data, size_t bytes) {
    return getentropy(data, bytes) ? SYSTEM_FAILURE("getentropy") : ferrySuccess;
}

bool read_first_line(char *line, int capacity, const char *path_format, ...) {
    char path[PATH_MAX];
    va_list arguments;
    va_start(arguments, path_format);
    vsnprintf(path, sizeof path, path_format, arguments);
    va_end(arguments);

    FILE *file = fopen(path, "re");
    if (!file) return false;
    bool has_line = fgets(line, capacity, file);
    fclose(file);
    return has_line;
}

bool find_rdma_device(char name[NAME_MAX + 1]) {
    glob_t devices;
    if (glob("/sys/class/infiniband/*", 0, nullptr, &devices)) return false;
    snprintf(name, NAME_MAX + 1, "%s", basename(devices.gl_pathv[0]));
    globfree(&devices);
    return true;
}

int thread_start(pthread_t *thread, const cpu_set_t *cores, void *(*start_routine)(void *),
                 void *argument) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    if (cores && CPU_COUNT(cores)) pthread_attr_setaffinity_np(&attributes, sizeof *cores, cores);
    sigset_t all_signals, previous_mask;
    sigfillset(&all_signals);
    pthread_sigmask(SIG_SETMASK, &all_signals, &previous_mask);
    int error = pthread_create(thread, &attributes, start_routine, argument);
    pthread_sigmask(SIG_SETMASK, &previous_mask, nullptr);
    pthread_attr_destroy(&attributes);
    return error;
}
