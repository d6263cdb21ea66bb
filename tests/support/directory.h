/* Counts directory entries, to detect leaks in /proc/self/fd and /proc/self/task. */
#pragma once
#include <dirent.h>
#include <err.h>
#include <stdlib.h>
#include <unistd.h>

/* The count includes "." and "..". Terminates the process if `path` cannot be opened. */
static inline int count_directory_entries(const char *path) {
    DIR *directory = opendir(path);
    if (!directory) {
        warn("cannot open directory %s", path);
        _exit(EXIT_FAILURE);
    }
    int entry_count = 0;
    while (readdir(directory)) entry_count++;
    closedir(directory);
    return entry_count;
}
