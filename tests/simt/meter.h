/* The emulator's counter of bytes transferred between ranks. */
#pragma once
#include <stddef.h>
#include <stdint.h>

/* Returns the bytes that all ranks' data primitives have loaded from or stored to other ranks since
 * the last call, and resets the count. Later accesses assume regions of bytes_per_region. */
uint64_t ferrySimtResetPeerBytes(size_t bytes_per_region);
