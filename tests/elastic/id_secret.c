/* See id_secret.h. */
#include "id_secret.h"

#include "group/group_id.h"

void corrupt_id_secret(ferryGroupId_t *id) {
    id->internal[offsetof(struct group_id, address.secret)] ^= 1;
}
