/* Access to the private contents of a group's ID, whose headers conflict with the harness's. */
#pragma once
#include "ferry.h"

/* Inverts one bit of the secret. */
void corrupt_id_secret(ferryGroupId_t *id);
