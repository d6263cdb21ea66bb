/* Patches the library's global offset table with wrappers that fail calls and count allocations. */
#include "fault_injection.h"

#include <dlfcn.h>
#include <errno.h>
#include <ifaddrs.h>
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tests/support/report.h"

static thread_local struct fault armed_fault;
static thread_local bool was_injected;
static _Atomic int64_t heap_blocks, mapped_bytes, verbs_objects;

void arm_fault(struct fault fault) {
    armed_fault = fault;
    was_injected = false;
}

bool disarm_fault(void) {
    armed_fault.call = nullptr;
    return was_injected;
}

struct allocation_counts get_allocation_counts(void) {
    return (struct allocation_counts){heap_blocks, mapped_bytes, verbs_objects};
}

static bool should_fail(const char *name, int error) {
    if (!armed_fault.call) return false;
    if (was_injected ? !armed_fault.is_persistent
                     : strcmp(name, armed_fault.call) != 0 || armed_fault.skip_count-- > 0)
        return false;
    was_injected = true;
    errno = error;
    return true;
}

/* Each row describes a call that can fail: return type, name, parameters, arguments, return value
 * on failure, errno, and the counter update on success. */
/* clang-format off */
#define LIBC_CALLS(X)                                                                              \
    X(void *, malloc, (size_t a), (a), nullptr, ENOMEM, heap_blocks++)                                \
    X(void *, calloc, (size_t a, size_t b), (a, b), nullptr, ENOMEM, heap_blocks++)                   \
    X(void *, aligned_alloc, (size_t a, size_t b), (a, b), nullptr, ENOMEM, heap_blocks++)            \
    X(void *, reallocarray, (void *a, size_t b, size_t c), (a, b, c), nullptr, ENOMEM,                \
      heap_blocks += !a)                                                                           \
    X(char *, realpath, (const char *a, char *b), (a, b), nullptr, ENOMEM, heap_blocks += !b)         \
    X(int, getifaddrs, (struct ifaddrs **a), (a), -1, ENOMEM, heap_blocks++)                       \
    X(void *, mmap, (void *a, size_t b, int c, int d, int e, off_t f), (a, b, c, d, e, f),         \
      MAP_FAILED, ENOMEM, mapped_bytes += b)                                                       \
    X(int, memfd_create, (const char *a, unsigned b), (a, b), -1, EMFILE, 0)                       \
    X(int, ftruncate, (int a, off_t b), (a, b), -1, EFBIG, 0)                                      \
    X(FILE *, fopen, (const char *a, const char *b), (a, b), nullptr, EMFILE, 0)                      \
    X(int, getentropy, (void *a, size_t b), (a, b), -1, EIO, 0)                                    \
    X(int, socket, (int a, int b, int c), (a, b, c), -1, EMFILE, 0)                                \
    X(int, bind, (int a, const struct sockaddr *b, socklen_t c), (a, b, c), -1, EADDRINUSE, 0)     \
    X(int, listen, (int a, int b), (a, b), -1, EADDRINUSE, 0)                                      \
    X(int, connect, (int a, const struct sockaddr *b, socklen_t c), (a, b, c), -1, ENETUNREACH, 0) \
    X(ssize_t, sendmsg, (int a, const struct msghdr *b, int c), (a, b, c), -1, ENOBUFS, 0)         \
    X(ssize_t, recvmsg, (int a, struct msghdr *b, int c), (a, b, c), -1, ENOMEM, 0)                \
    X(int, eventfd, (unsigned a, int b), (a, b), -1, EMFILE, 0)                                    \
    X(int, epoll_create1, (int a), (a), -1, EMFILE, 0)                                             \
    X(int, epoll_ctl, (int a, int b, int c, struct epoll_event *d), (a, b, c, d), -1, ENOSPC, 0)   \
    X(int, pthread_create, (pthread_t *a, const pthread_attr_t *b, void *(*c)(void *), void *d),   \
      (a, b, c, d), EAGAIN, EAGAIN, 0)

#define VERBS_CALLS(X)                                                                             \
    X(void *, ibv_open_device, (void *a), (a), nullptr, EMFILE, verbs_objects++)                      \
    X(void *, ibv_alloc_pd, (void *a), (a), nullptr, ENOMEM, verbs_objects++)                         \
    X(void *, ibv_reg_mr_iova2, (void *a, void *b, size_t c, uint64_t d, unsigned e),              \
      (a, b, c, d, e), nullptr, ENOMEM, verbs_objects++)                                              \
    X(void *, ibv_create_cq, (void *a, int b, void *c, void *d, int e), (a, b, c, d, e), nullptr,     \
      ENOMEM, verbs_objects++)                                                                     \
    X(void *, ibv_create_qp, (void *a, void *b), (a, b), nullptr, ENOMEM, verbs_objects++)            \
    X(int, ibv_modify_qp, (void *a, void *b, int c), (a, b, c), ETIMEDOUT, ETIMEDOUT, 0)

#define VERBS_RELEASES(X) \
    X(ibv_close_device) X(ibv_dealloc_pd) X(ibv_dereg_mr) X(ibv_destroy_cq) X(ibv_destroy_qp)
/* clang-format on */

#define NAME_ROW(type, name, ...) #name,
const char *const libc_calls[] = {LIBC_CALLS(NAME_ROW) "accept4", nullptr};
const char *const verbs_calls[] = {VERBS_CALLS(NAME_ROW) nullptr};

#define DEFINE_WRAPPER(real, type, name, parameters, arguments, failure, error, count) \
    static type wrap_##name parameters {                                               \
        if (should_fail(#name, error)) return failure;                                 \
        type result = real arguments;                                                  \
        if (result != failure) (void)(count);                                          \
        return result;                                                                 \
    }

#define DEFINE_LIBC_CALL(type, name, ...) DEFINE_WRAPPER(name, type, name, __VA_ARGS__)
LIBC_CALLS(DEFINE_LIBC_CALL)

#define DEFINE_VERBS_CALL(type, name, parameters, ...) \
    static void *real_##name;                          \
    DEFINE_WRAPPER(((type(*) parameters)real_##name), type, name, parameters, __VA_ARGS__)
VERBS_CALLS(DEFINE_VERBS_CALL)

/* These functions fail if another object still uses the one to be released. */
#define DEFINE_VERBS_RELEASE(name)                          \
    static void *real_##name;                               \
    static int wrap_##name(void *object) {                  \
        int error = ((int (*)(void *))real_##name)(object); \
        verbs_objects -= !error;                            \
        return error;                                       \
    }
VERBS_RELEASES(DEFINE_VERBS_RELEASE)

/* The listener is polled, so only calls that return a connection are counted. */
static int wrap_accept4(int listener, struct sockaddr *address, socklen_t *size, int flags) {
    int connection = accept4(listener, address, size, flags);
    if (connection < 0 || !should_fail("accept4", ENOBUFS)) return connection;
    close(connection);
    return -1;
}

static void wrap_free(void *block) {
    heap_blocks -= block != nullptr;
    free(block);
}

static void wrap_freeifaddrs(struct ifaddrs *list) {
    heap_blocks--;
    freeifaddrs(list);
}

static int wrap_munmap(void *base, size_t bytes) {
    int error = munmap(base, bytes);
    if (!error) mapped_bytes -= bytes;
    return error;
}

static void *wrap_dlsym(void *library, const char *symbol) {
    void *address = dlsym(library, symbol);
#define REPLACE(name) \
    if (address && !strcmp(symbol, #name)) return real_##name = address, wrap_##name;
#define REPLACE_ROW(type, name, ...) REPLACE(name)
    VERBS_CALLS(REPLACE_ROW)
    VERBS_RELEASES(REPLACE)
    return address;
}

static void *find_wrapper(const char *symbol) {
#define FIND(name) \
    if (!strcmp(symbol, #name)) return wrap_##name;
#define FIND_ROW(type, name, ...) FIND(name)
    LIBC_CALLS(FIND_ROW)
    FIND(accept4) FIND(free) FIND(freeifaddrs) FIND(munmap) FIND(dlsym) return nullptr;
}

static uintptr_t get_dynamic_entry(const struct link_map *library, int tag) {
    const Elf64_Dyn *entry = library->l_ld;
    while (entry->d_tag != DT_NULL && entry->d_tag != tag) entry++;
    return entry->d_un.d_ptr;
}

static void patch_relocations(const struct link_map *library, int table_tag, int size_tag) {
    const Elf64_Rela *relocations = (const void *)get_dynamic_entry(library, table_tag);
    const Elf64_Sym *symbols = (const void *)get_dynamic_entry(library, DT_SYMTAB);
    const char *names = (const void *)get_dynamic_entry(library, DT_STRTAB);
    uintptr_t page_bytes = sysconf(_SC_PAGESIZE);
    for (size_t i = 0; i < get_dynamic_entry(library, size_tag) / sizeof *relocations; i++) {
        void *wrapper = find_wrapper(names + symbols[ELF64_R_SYM(relocations[i].r_info)].st_name);
        if (!wrapper) continue;
        uintptr_t got_address = library->l_addr + relocations[i].r_offset;
        if (mprotect((void *)(got_address / page_bytes * page_bytes), page_bytes,
                     PROT_READ | PROT_WRITE))
            exit_with_error("cannot write to the library's global offset table: %m");
        *(void **)got_address = wrapper;
    }
}

static void patch_all_relocations(void) {
    Dl_info unused;
    struct link_map *library;
    if (!dladdr1(ferryGetErrorString(ferrySuccess), &unused, (void **)&library, RTLD_DL_LINKMAP))
        exit_with_error("dladdr1 cannot find the library's link map");
    patch_relocations(library, DT_JMPREL, DT_PLTRELSZ);
    patch_relocations(library, DT_RELA, DT_RELASZ);
}

void intercept_imports(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, patch_all_relocations);
}
