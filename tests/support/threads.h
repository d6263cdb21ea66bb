/* Runs one function on several threads at once. */
#pragma once

/* Calls body(index, argument) for each index in [0, thread_count), each on a new thread, and joins
 * the threads. Returns the nonzero result of the lowest index, or 0. Terminates the process if a
 * thread cannot be created. */
int run_on_threads(int thread_count, int (*body)(int index, void *argument), void *argument);
