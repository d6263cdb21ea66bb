/* The environment, extended by NCCL's configuration files. NCCL copies those into the environment
 * when it initializes, but a group that is created over Gloo or MPI may come first. */
#pragma once

/* Returns the first value that `name` has in the environment, in $NCCL_CONF_FILE (or without that
 * ~/.nccl.conf) and in /etc/nccl.conf, or nullptr. The first call reads the files. */
const char *get_environment_value(const char *name);
