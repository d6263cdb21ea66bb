/* A workaround for NCCL releases that lose the plugin's name when they unload it. */
#pragma once

/* Loads ferry-reload.so, once for each process; see reload.c. */
void plugin_load_reload_alias(void);
