/* Graphs on the CPU backend. The linker redirects the library's launches, so that a capture can
 * record them with their parameters, as a CUDA graph does. A replay runs those same bytes, and
 * calls nothing else of the library. */
#pragma once
#include "tests/support/job.h"

/* Gives rank->device these graphs, unless it has a GPU's. */
void enable_graphs(struct rank *rank);

/* The bytes that this process maps of the memory files with this name. */
size_t get_mapped_file_bytes(const char *name);
