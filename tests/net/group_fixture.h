/* Fixture for the GIN and CollNet plugins. All ranks run in the test's process, and on its thread
 * except in blocking calls. */
#pragma once
#include "fixture.h"
#include "tests/perf/net_groups.h"
#include "tests/perf/net_memory.h"

extern struct group_plugin group_plugin;
extern struct group_member members[MAX_GROUP_RANKS];
extern int group_size;

/* Selects the real GPU for later allocations, or the driver in fake_gpu/ if there is none. */
void use_gpu(void);
void *use_fake_gpu(void); /* returns the dlopen handle */

/* Initializes the net plugin and then the plugin of `family`, in NCCL's order. */
void open_group_plugin(const char *family, int version);

void open_group(int rank_count);

/* Opens a two-rank group whose rank 1 is a child process. Both ranks call `prepare`; then the child
 * is killed. */
void open_group_and_kill_peer(const char *family, int version, void (*prepare)(int rank));

/* Like fill_pattern and has_pattern, for host or GPU memory. */
void write_pattern(char *data, size_t bytes, unsigned seed, int memory_kind);
bool contains_pattern(const char *data, size_t bytes, unsigned seed, int memory_kind);
bool contains_zeros(const char *data, size_t bytes, int memory_kind);
