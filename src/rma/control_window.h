/* The functions of control_window.c that mesh_connect.c uses. mesh.h declares the others. */
#pragma once
#include "mesh.h"

ferryResult_t control_window_open(struct mesh *mesh);

/* Returns the local flag that `rank` sets before an orderly close. */
const uint64_t *control_window_get_disconnect_flag(const struct mesh *mesh, int rank);

/* Sets this rank's disconnect flag on all ranks, and waits for at most MESH_TEARDOWN_TIMEOUT_MS. */
void control_window_send_disconnect(struct mesh *mesh);
