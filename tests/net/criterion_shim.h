/* The subset of Criterion that this suite uses, implemented on tsan_runner.h for ThreadSanitizer
 * builds. Assertions print their condition instead of their message. */
#pragma once
#include <err.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/support/assertions.h"
#include "tests/support/tsan_runner.h"

#define REGISTER_TEST(id, ...)                                     \
    __attribute__((constructor)) static void register_##id(void) { \
        register_tsan_test((struct tsan_test){__VA_ARGS__});       \
    }

/* The trailing declaration consumes the caller's semicolon. */
#define TestSuite(suite, ...) REGISTER_TEST(suite, #suite "/", __VA_ARGS__) struct tsan_test

#define Test(suite, name, ...)                                                           \
    static void suite##_##name(const void *);                                            \
    REGISTER_TEST(suite##_##name, #suite "/" #name, .body = suite##_##name, __VA_ARGS__) \
    static void suite##_##name(const void *)

#define cr_skip_test(...) _exit(TEST_EXIT_SKIPPED)
#define cr_assert_fail(...) (warnx(__VA_ARGS__), _exit(EXIT_FAILURE))
#define cr_assert(condition, ...) CHECK(condition)
#define cr_assert_eq(a, b, ...) cr_assert((a) == (b))
#define cr_assert_lt(a, b, ...) cr_assert((a) < (b))
#define cr_assert_gt(a, b, ...) cr_assert((a) > (b))
#define cr_assert_geq(a, b, ...) cr_assert((a) >= (b))
#define cr_assert_null(pointer, ...) cr_assert((pointer) == nullptr)
#define cr_assert_not_null(pointer, ...) cr_assert((pointer) != nullptr)
#define cr_assert_str_eq(a, b, ...) cr_assert(!strcmp(a, b))
#define cr_assert_str_empty(text, ...) cr_assert_str_eq(text, "")
