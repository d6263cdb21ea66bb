/* Tests of the build's outputs: the library's exports and dependencies, and ferry-perf. */
#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fixture.h"

static char output[1 << 16];

/* Runs a command, in which $BUILT is the build directory, and returns its exit status. */
static int run_command(const char *command, const char *arguments) {
    char self[PATH_MAX] = "", line[512];
    cr_assert_gt(readlink("/proc/self/exe", self, sizeof self - 1), 0);
    setenv("BUILT", dirname(self), 1);
    snprintf(line, sizeof line, "%s %s 2>&1", command, arguments);
    FILE *pipe = popen(line, "r");
    cr_assert_not_null(pipe);
    output[fread(output, 1, sizeof output - 1, pipe)] = 0;
    int status = pclose(pipe);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

#define LIBRARY "\"$BUILT/libnccl-net-ferry.so\""

Test(plain, exports_only_the_api) {
    cr_assert_eq(run_command("nm -D --defined-only --format=just-symbols", LIBRARY), 0, "%s",
                 output);
    cr_expect(strstr(output, "ferryDispatch"));
    for (char *rest, *name = strtok_r(output, "\n", &rest); name;
         name = strtok_r(nullptr, "\n", &rest))
        cr_expect(!strncasecmp(name, "ferry", 5) ||
                      (!strncmp(name, "nccl", 4) && strstr(name, "Plugin_v")),
                  "%s is exported", name);
}

Test(plain, loads_without_driver_nccl_or_verbs) {
    static const char *const optional[] = {"[libcuda", "[libnccl.", "[libibverbs", "[libnvidia"};
    cr_assert_eq(run_command("readelf -d \"$BUILT/ferry-perf\"", LIBRARY), 0, "%s", output);
    cr_expect(strstr(output, "[libc.so"));
    for (int i = 0; i < ARRAY_SIZE(optional); i++)
        cr_expect(!strstr(output, optional[i]), "%s is needed at load time", optional[i] + 1);
}

static int allgather_single_rank(void *, const void *local_data, void *gathered, size_t bytes) {
    memcpy(gathered, local_data, bytes);
    return 0;
}

Test(plain, falls_back_to_the_host_without_a_gpu) {
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    setenv("FERRY_DEBUG", "none", 1);
    unsetenv("FERRY_BACKEND");
    ferryGroup_t group;
    ferryGroupInfo_t info = {.size = sizeof info};
    cr_assert_eq(
        ferryGroupCreateWithAllgather(0, 1, allgather_single_rank, nullptr, nullptr, &group),
        ferrySuccess);
    cr_expect_eq(ferryGroupGetInfo(group, &info), ferrySuccess);
    cr_expect_eq(info.backend, ferryBackendHost);
    cr_expect_eq(ferryGroupDestroy(group), ferrySuccess);
    cr_expect_null(dlopen("libnccl.so.2", RTLD_LAZY | RTLD_NOLOAD));

    ferryConfig_t config = {.size = sizeof config, .backend = ferryBackendCuda};
    cr_expect_eq(
        ferryGroupCreateWithAllgather(0, 1, allgather_single_rank, nullptr, &config, &group),
        ferryUnsupported, "%s", ferryGetLastError());
}

Test(plain, names_and_version) {
    cr_expect_eq(ferryGetVersion(), FERRY_VERSION);
    for (int result = ferrySuccess; result <= ferryInvalidIndex; result++)
        for (int other = result + 1; other <= ferryInvalidIndex + 1; other++)
            cr_expect_str_neq(ferryGetErrorString(result), ferryGetErrorString(other));
    for (int link = ferryLinkSelf; link < ferryLinkSharedMemory; link++)
        cr_expect_str_neq(ferryGetLinkString(link), ferryGetLinkString(link + 1));
}

static int run_perf(const char *arguments) {
    return run_command("\"$BUILT/ferry-perf\" --backend host --ranks 3 --hidden 256 -n 2",
                       arguments);
}

static double get_first_json_field(const char *name) {
    char key[32];
    snprintf(key, sizeof key, "\"%s\": ", name);
    const char *match = strstr(output, key);
    cr_assert_not_null(match, "no %s in %s", name, output);
    return match ? strtod(match + strlen(key), nullptr) : 0;
}

Test(plain, perf_prints_a_checked_table) {
    cr_assert_eq(run_perf("-b 2 -e 8 -f 4 --procs --memory ' User,' --split"), 0, "%s", output);
    static const char *const expected[] = {"3 ranks as processes", "host backend", "#wrong",
                                           "\n        2 ",         "\n        8 ", " 0\n"};
    for (int i = 0; i < ARRAY_SIZE(expected); i++)
        cr_expect(strstr(output, expected[i]), "no '%s' in %s", expected[i], output);
}

Test(plain, perf_counts_rows_and_link_bytes) {
    /* Every token goes to eight experts of rank 0, and two of the three ranks are remote. */
    cr_assert_eq(run_perf("--json --tokens 10, 20, --dtype BF16 --routing one-rank"), 0, "%s",
                 output);
    cr_expect(strstr(output, "}\n{\"tokens\": 20,"), "%s", output);
    cr_expect_eq(get_first_json_field("tokens"), 10);
    cr_expect_eq(get_first_json_field("rows"), 30);
    cr_expect_eq(get_first_json_field("link_bytes"), 20 * 2 * 512);
    cr_expect_eq(get_first_json_field("wrong"), 0);
    cr_expect(get_first_json_field("dispatch_us") > 0 && get_first_json_field("combine_us") > 0);

    cr_assert_eq(run_perf("--json --tokens 10 --dtype bf16 --routing one-rank --layout expert"), 0);
    cr_expect_eq(get_first_json_field("rows"), 240);
    cr_expect_eq(get_first_json_field("link_bytes"), 20 * 2 * 512);
}

Test(plain, perf_balances_ranks_with_replicas) {
    cr_assert_eq(run_perf("--json --tokens 200 --routing one-rank --layout expert"), 0);
    cr_expect_eq(get_first_json_field("max_rank_rows"), 4800);
    cr_assert_eq(run_perf("--json --tokens 200 --routing one-rank --layout expert --replicas 6"), 0,
                 "%s", output);
    cr_expect_eq(get_first_json_field("wrong"), 0);
    cr_expect_geq(get_first_json_field("max_rank_rows"), 1600);
    cr_expect_lt(get_first_json_field("max_rank_rows"), 1750);
}

/* Measured by the proxies, so headers and metadata are included. */
static double measure_combine_net_bytes(const char *options) {
    char arguments[256];
    snprintf(arguments, sizeof arguments, "--json --nodes 3 --hidden 7168 -G 1 -w 0 %s", options);
    cr_assert_eq(run_perf(arguments), 0, "%s", output);
    return get_first_json_field("net_bytes") - get_first_json_field("dispatch_net_bytes");
}

Test(plain, perf_quantized_combine_halves_network_bytes) {
    cr_expect_leq(measure_combine_net_bytes("--tokens 16 --combine-quantize fp8"),
                  0.53 * measure_combine_net_bytes("--tokens 16"));
    cr_expect_leq(
        measure_combine_net_bytes("--tokens 8 --layout expert --weights-at combine --split "
                                  "--combine-quantize mxfp8"),
        0.53 *
            measure_combine_net_bytes("--tokens 8 --layout expert --weights-at combine --split"));
}

Test(plain, perf_times_checked_round_trips) {
    cr_assert_eq(run_perf("--json --tokens 3 --round-trip --cold -G 1 -w 0 --layout expert "
                          "--strided --quantize fp8 --weights-at combine --split=dispatch"),
                 0, "%s", output);
    cr_expect_gt(get_first_json_field("round_trip_us"), 0);
    cr_expect_eq(get_first_json_field("wrong"), 0);
    cr_expect(strstr(output, "\"weights_at\": \"combine\", \"split_calls\": \"dispatch\""), "%s",
              output);

    cr_assert_eq(run_perf("--tokens 3 --round-trip --backward --layout expert --nodes 2"), 0, "%s",
                 output);
    cr_expect(strstr(output, "round trip"), "%s", output);
}

Test(plain, perf_times_a_checked_router) {
    cr_assert_eq(run_perf("--router DeepSeek-V3 --hidden 256 --json --tokens 3,40 -G 1"), 0, "%s",
                 output);
    cr_expect(strstr(output, "\"wrong\": 0, \"router\": \"deepseek-v3\""), "%s", output);
    cr_assert_eq(run_perf("--router llama-4 --tokens 2 --layout expert --align 8 --dtype bf16"), 0,
                 "%s", output);
    cr_expect(strstr(output, "hidden 5120, top-1 of 16 experts"), "%s", output);
    cr_expect_eq(run_perf("--router qwen3 --split"), 2, "%s", output);
    cr_expect_eq(run_perf("--router unknown"), 2, "%s", output);
    cr_expect(strstr(output, "gpt-oss, llama-4"), "%s", output);
}

Test(plain, perf_accepts_nccl_tests_options) {
    cr_assert_eq(run_command("\"$BUILT/ferry-perf\" --backend host --hidden 256 --json",
                             "-g 3 -t 2 -b 2 -e 9 -i 7 -d half -c 2 -G 0 -T 50 -n 2"),
                 0, "%s", output);
    cr_expect_eq(get_first_json_field("ranks"), 6);
    cr_expect(strstr(output, "}\n{\"tokens\": 9,") && strstr(output, "\"dtype\": \"fp16\""), "%s",
              output);
    cr_assert_eq(run_perf("--json --tokens 1 -c 0"), 0, "%s", output);
    cr_expect(strstr(output, "\"wrong\": null"), "%s", output);
    cr_expect_eq(run_perf("-g 2"), 1, "%s", output);
}

static int count_occurrences(const char *text) {
    int count = 0;
    for (const char *match = output; (match = strstr(match, text)); match++) count++;
    return count;
}

static int run_cluster_check(const char *environment, const char *arguments) {
    char command[256];
    snprintf(command, sizeof command,
             "%s \"$BUILT/ferry-perf\" --check-cluster --backend host --hidden 64 --experts 16",
             environment);
    return run_command(command, arguments);
}

Test(plain, cluster_check_lists_every_link) {
    cr_assert_eq(run_cluster_check("", "--nodes 3,2 --transport none"), 0, "%s", output);
    /* 3 x 2 and 2 x 1 links within the nodes, and one forwarder for each rank. */
    cr_expect_eq(count_occurrences("  shared memory "), 8, "%s", output);
    cr_expect_eq(count_occurrences("  network "), 5, "%s", output);
    cr_expect(strstr(output, "     4     1  network") && strstr(output, "check passed"), "%s",
              output);
}

Test(plain, cluster_check_fails_on_links_below_the_minimum_rate) {
    cr_assert_eq(run_cluster_check("", "--ranks 4 --procs --min-rate 100"), 1, "%s", output);
    int slow_link_count = count_occurrences("SLOW LINK");
    cr_expect(slow_link_count > 0 && slow_link_count <= 6 && strstr(output, "FAILED"), "%s",
              output);
}

Test(verbs, cluster_check) {
    skip_unless_on_soft_roce();
    static const char *const cases[][2] = {
        {"FERRY_LINK_MEMORY=device", "check passed"},
        {"FERRY_LINK_MEMORY=host", "SLOW PATH: rows are staged in host memory"},
        {"FERRY_TRANSPORT=auto NCCL_IB_DISABLE=1", "SLOW PATH: TCP"},
    };
    for (int i = 0; i < ARRAY_SIZE(cases); i++) {
        cr_expect_eq(run_cluster_check(cases[i][0], "--nodes 1,1"), i > 0, "%s", output);
        cr_expect(strstr(output, cases[i][1]), "%s: %s", cases[i][0], output);
    }
}

Test(plain, perf_reports_invalid_options) {
    static const char *const invalid_options[][2] = {
        {"--tokens 1,x", "--tokens"},
        {"--tokens ,", "--tokens"},
        {"--topk 33", "--topk"},
        {"--hidden 100", "--hidden"},
        {"--layout ranks", "--layout"},
        {"--mailbox 1K", "--mailbox"},
        {"--strided --align 8", "--align"},
        {"-b 8 -e 4", "-b"},
        {"--frobnicate", "--frobnicate"},
        {"--dtype fp32 --quantize fp8", "--quantize"},
        {"--seed 99999999999G", "--seed"},
        {"--weights-at combine", "--layout expert"},
        {"--split=finish", "--split"},
        {"-f 2 -i 2", "-i"},
        {"-d int8", "-d"},
        {"-g 2 --procs", "--procs"},
        {"--min-rate 50", "--check-cluster"},
        {"--check-cluster --tokens 1,2", "--tokens"},
        {"stray", "stray"},
    };
    for (int i = 0; i < ARRAY_SIZE(invalid_options); i++) {
        cr_expect_eq(run_perf(invalid_options[i][0]), 2, "%s: %s", invalid_options[i][0], output);
        cr_expect(strstr(output, invalid_options[i][1]), "%s: %s", invalid_options[i][0], output);
    }
}
