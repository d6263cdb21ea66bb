/* The thread launcher of the tests and benchmarks. */
#include "threads.h"

#include <err.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct thread_task {
    int (*body)(int index, void *argument);
    void *argument;
    pthread_t thread;
    int index, result;
};

static void *run_task(void *argument) {
    struct thread_task *task = argument;
    task->result = task->body(task->index, task->argument);
    return nullptr;
}

int run_on_threads(int thread_count, int (*body)(int index, void *argument), void *argument) {
    struct thread_task tasks[thread_count];
    for (int i = 0; i < thread_count; i++) {
        tasks[i] = (struct thread_task){.body = body, .argument = argument, .index = i};
        int error = pthread_create(&tasks[i].thread, nullptr, run_task, &tasks[i]);
        if (!error) continue;
        warnx("cannot create thread %d of %d: %s", i, thread_count, strerror(error));
        _exit(EXIT_FAILURE); /* exit handlers could block on the threads already running */
    }
    int result = 0;
    for (int i = 0; i < thread_count; i++) {
        pthread_join(tasks[i].thread, nullptr);
        if (!result) result = tasks[i].result;
    }
    return result;
}
