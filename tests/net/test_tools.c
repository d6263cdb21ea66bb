/* Command-line tests of ferry-info and ferry-net-perf. */
#include <stdio.h>

#include "fixture.h"

/* Runs `command` from the build directory, captures its output, and returns its exit status. */
static int run_tool(const char *environment, const char *command, char *output, size_t capacity) {
    char line[8192];
    snprintf(line, sizeof line, "%s %s 2>&1", environment, get_build_path(command));
    FILE *pipe = popen(line, "r");
    cr_assert_not_null(pipe);
    output[fread(output, 1, capacity - 1, pipe)] = '\0';
    return WEXITSTATUS(pclose(pipe));
}

Test(tools, ferry_info_lists_nics_and_recommendations, .timeout = 120) {
    char output[16384];
    cr_assert_eq(run_tool("NCCL_IB_TC=0x6a", "ferry-info", output, sizeof output), 0, "%s", output);
    cr_assert_not_null(strstr(output, is_verbs() ? "GID" : "[0] lo"), "%s", output);
    cr_assert_not_null(strstr(output, is_verbs() ? "GIN: " : "GIN: staged"), "%s", output);
    cr_assert_not_null(strstr(output, "NCCL_IB_TC=0x6a"), "%s", output);

    cr_assert_eq(run_tool("NCCL_IB_TC=high FERRY_TIMEOUT=1", "ferry-info", output, sizeof output),
                 1);
    const char *recommendations = strstr(output, "To fix");
    cr_assert(recommendations && strstr(recommendations, "NCCL_IB_TC is 'high'") &&
                  strstr(recommendations, "FERRY_TIMEOUT is not a setting"),
              "%s", output);
}

Test(tools, ferry_net_perf_reports_each_case, .timeout = 120) {
    char output[4096];
    cr_assert_eq(run_tool("",
                          "ferry-net-perf --rounds 1 --seconds 0.01 --latency 8 --stream 64k, "
                          "--put 9 --put-stream 1K --collnet 100 ferry",
                          output, sizeof output),
                 0, "%s", output);
    cr_assert(strstr(output, "8    us") && strstr(output, "65536  GB/s"), "%s", output);
    cr_assert(strstr(output, "1024  GB/s") && strstr(output, "100    us") && !strstr(output, " -"),
              "%s", output);
    cr_assert_eq(run_tool("", "ferry-net-perf --stream 4X", output, sizeof output), 2);
}
