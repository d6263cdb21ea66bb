/* See environment.h. It does not call setenv, which is unsafe while other threads run. */
#include "environment.h"

#include <argz.h>
#include <envz.h>
#include <glob.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "log.h"

/* The NAME=VALUE lines of all files, in order, as an envz vector. */
static char *entries;
static size_t entries_bytes;

static void load_file(const char *path) {
    FILE *file = fopen(path, "re");
    if (!file) return;
    char *line = nullptr;
    for (size_t capacity = 0; getline(&line, &capacity, file) > 0;) {
        line[strcspn(line, "\r\n")] = '\0';
        if (*line != '#' && strchr(line, '=') && argz_add(&entries, &entries_bytes, line))
            log_warn("cannot allocate memory for the setting '%.64s' in %s", line, path);
    }
    free(line);
    fclose(file);
}

static void load_files(void) {
    const char *user_path = getenv("NCCL_CONF_FILE");
    glob_t matches;
    if (user_path && *user_path) {
        load_file(user_path);
    } else if (!glob("~/.nccl.conf", GLOB_TILDE_CHECK, nullptr, &matches)) {
        load_file(matches.gl_pathv[0]);
        globfree(&matches);
    }
    load_file("/etc/nccl.conf");
}

const char *get_environment_value(const char *name) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_files);
    const char *value = getenv(name);
    return value ? value : envz_get(entries, entries_bytes, name);
}
