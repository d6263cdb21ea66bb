/* Interposes on the built library's imports from libc and libibverbs, to inject failures and count
 * allocations. Calls from other modules are unaffected, so sanitizers still work. */
#pragma once
#include <stdint.h>

/* Lasts until the process exits. No thread may be inside the library during this call. */
void intercept_imports(void);

/* The names of the calls that support fault injection. Both lists are null-terminated. */
extern const char *const libc_calls[], *const verbs_calls[];

/* This thread's first `skip_count` invocations of `call` succeed, and the next fails. With
 * `is_persistent`, all later intercepted calls of any name fail too. */
struct fault {
    const char *call;
    int skip_count;
    bool is_persistent;
};

void arm_fault(struct fault fault);

/* Returns whether a failure was injected. */
bool disarm_fault(void);

/* What the library has allocated and not freed since intercept_imports. */
struct allocation_counts {
    int64_t heap_blocks, mapped_bytes, verbs_objects;
};

struct allocation_counts get_allocation_counts(void);
