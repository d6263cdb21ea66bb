/* How the CPU backend runs a launch. tests/simt has a second implementation. */
#pragma once
#include "backend/backend.h"

enum { HOST_SMEM_BYTES = 1024 * 1024 };

struct device get_host_device(void);

void run_host_launch(const struct launch *launch, char *smem_base);
void run_host_router(const struct router_launch *launch, char *smem_base);
