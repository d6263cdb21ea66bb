/* ferry-net-perf: compares NCCL network plugins. Plugins read their settings once per process, so
 * each measurement runs in a child process. */
#include <ctype.h>
#include <dlfcn.h>
#include <err.h>
#include <getopt.h>
#include <link.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "net_measure.h"
#include "net_nodes.h"

static const char usage[] =
    "usage: ferry-net-perf [OPTION...] [PLUGIN [NAME=VALUE...]]...\n"
    "\n"
    "Measures NCCL plugins on this host, with a thread per endpoint. PLUGIN is a name or path,\n"
    "as in NCCL_NET_PLUGIN, or 'socket' for NCCL's own. Settings apply to the preceding PLUGIN.\n"
    "The default is ferry, and socket with and without threads where libnccl_static.a is "
    "installed.\n"
    "\n"
    "  --latency SIZES     ping-pong messages (8,8K)\n"
    "  --stream SIZES      streamed messages, eight in flight (1K,128K,512K,4M)\n"
    "  --put SIZES         GIN puts of host memory with a signal, one at a time\n"
    "  --put-stream SIZES  the same, 64 in flight\n"
    "  --collnet SIZES     allreduces of floats by the CollNet plugin, one at a time\n"
    "  --allreduce SIZES   ncclAllReduce of floats, with each rank a node on the same GPU\n"
    "  --nccl PATH         the libnccl.so.2 for --allreduce\n"
    "  --ranks N           ranks in an allreduce (2)\n"
    "  --seconds S         duration of one measurement (0.2)\n"
    "  --rounds N          measurements per median, alternating between plugins (5)\n"
    "  --devices A,B       device indices of the two endpoints (0,0)\n";

static const struct {
    const char *name;
    bool is_rate;
} case_kinds[CASE_KIND_COUNT] = {
    [CASE_MESSAGE] = {"one-way", false}, [CASE_STREAM] = {"stream", true},
    [CASE_PUT] = {"put", false},         [CASE_PUT_STREAM] = {"put-stream", true},
    [CASE_COLLNET] = {"collnet", false}, [CASE_NCCL] = {"allreduce", false},
};

enum { MAX_CASES = 32, MAX_PLUGINS = 16, MAX_ROUNDS = 99 };

/* A plugin's name, followed by its NAME=VALUE settings. */
struct plugin_under_test {
    char **args;
    int arg_count;
};

struct benchmark_plan {
    struct benchmark_config config;
    int round_count, case_count, plugin_count;
    struct benchmark_case cases[MAX_CASES];
    struct plugin_under_test plugins[MAX_PLUGINS];
};

typedef double result_table[MAX_CASES][MAX_PLUGINS][MAX_ROUNDS];

#ifdef NCCL_SOCKET_TABLE_VERSION
extern const char ncclNetSocket[];

/* NCCL's socket plugin calls cudaGetDevice only to name its threads. The linker redirects the
 * call. */
int __wrap_cudaGetDevice(int *device) { /* NOLINT(bugprone-reserved-identifier) */
    *device = 0;
    return 0;
}

static void load_socket_plugin(struct net_plugin *plugin) {
    plugin_set_ops(plugin, ncclNetSocket, NCCL_SOCKET_TABLE_VERSION);
}

static char *default_args[] = {
    "ferry", "socket", "socket", "NCCL_SOCKET_NTHREADS=4", "NCCL_NSOCKS_PERTHREAD=2", nullptr};
#else
static void load_socket_plugin(struct net_plugin *) {
    errx(1, "'socket' needs libnccl_static.a of NCCL 2.26 or later when Ferry is built");
}

static char *default_args[] = {"ferry", nullptr};
#endif

/* Also sets the environment so that NCCL selects this plugin. */
static void *load_plugin(struct net_plugin *plugin, const char *name) {
    char file[256];
    snprintf(file, sizeof file, "libnccl-net-%s.so", name);
    void *library = dlopen(strchr(name, '/') || strstr(name, ".so") ? name : file, RTLD_NOW);
    if (!library) errx(1, "%s", dlerror());
    if (!plugin_find(plugin, library, 0))
        errx(1, "%s exports no ncclNetPlugin_v8, v10, v11 or v12", name);
    struct link_map *loaded;
    dlinfo(library, RTLD_DI_LINKMAP, &loaded);
    setenv("NCCL_NET_PLUGIN", loaded->l_name, true);
    setenv("NCCL_NET", plugin->common->name, true);
    return library;
}

/* For CASE_NCCL, NCCL initializes the plugin. */
static double measure_case(struct benchmark_config *config, struct benchmark_case bench_case) {
    if (bench_case.kind == CASE_NCCL) return measure_nccl(config, bench_case);
    if (bench_case.kind != CASE_MESSAGE && bench_case.kind != CASE_STREAM)
        return measure_group(config, bench_case);
    static bool is_initialized;
    if (!config->plugin.ops) load_socket_plugin(&config->plugin);
    if (!is_initialized) check_nccl(plugin_init(&config->plugin, print_warning), "init");
    is_initialized = true;
    return measure_messages(config, bench_case);
}

static void measure_in_child(struct benchmark_plan *plan, int index, int round,
                             result_table results) {
    const struct plugin_under_test *plugin = &plan->plugins[index];
    pid_t child = fork();
    if (child < 0) err(1, "fork");
    if (child) {
        int status;
        if (waitpid(child, &status, 0) < 0 || status)
            errx(1, "measurement of %s failed", plugin->args[0]);
        return;
    }
    for (int i = 1; i < plugin->arg_count; i++) putenv(plugin->args[i]);
    if (strcmp(plugin->args[0], "socket") != 0) {
        plan->config.library = load_plugin(&plan->config.plugin, plugin->args[0]);
    } else {
        setenv("NCCL_NET_PLUGIN", "none", true);
        setenv("NCCL_NET", "Socket", true);
    }
    for (int i = 0; i < plan->case_count; i++) {
        struct benchmark_case bench_case = plan->cases[i];
        double seconds = measure_case(&plan->config, bench_case);
        results[i][index][round] = case_kinds[bench_case.kind].is_rate
                                       ? (double)bench_case.bytes / seconds * 1e-9
                                       : seconds * 1e6;
    }
    _exit(0);
}

static void add_cases(struct benchmark_plan *plan, const char *sizes, enum case_kind kind) {
    for (const char *rest = sizes; *(rest += strspn(rest, ", "));) {
        char *end;
        long long bytes = strtoll(rest, &end, 10);
        const char *units = "KMG",
                   *unit = *end ? strchr(units, toupper((unsigned char)*end)) : nullptr;
        int shift = unit ? 10 * (int)(unit - units + 1) : 0;
        end += unit != nullptr;
        end += strspn(end, "iBb");
        if (bytes < 1 || bytes > (1 << 30) >> shift || !strchr(", ", *end))
            errx(2, "'%s' is not a list of sizes from 1 to 1G, such as 8,128K,4M", sizes);
        if (plan->case_count == MAX_CASES) errx(2, "too many sizes; the maximum is %d", MAX_CASES);
        plan->cases[plan->case_count++] = (struct benchmark_case){kind, (size_t)bytes << shift};
        rest = end;
    }
}

static void add_plugins(struct benchmark_plan *plan, char **args) {
    for (; *args; args++) {
        if (!strchr(*args, '=')) {
            if (plan->plugin_count == MAX_PLUGINS)
                errx(2, "too many plugins; the maximum is %d", MAX_PLUGINS);
            plan->plugins[plan->plugin_count++].args = args;
        }
        if (!plan->plugin_count) errx(2, "setting '%s' must follow a plugin name", *args);
        plan->plugins[plan->plugin_count - 1].arg_count++;
    }
}

static double parse_number(const char *option, const char *text, double min, double max) {
    char *end;
    double value = strtod(text, &end);
    if (end == text || *end || !(value >= min && value <= max))
        errx(2, "%s is '%s'; it must be from %g to %g", option, text, min, max);
    return value;
}

static void parse_devices(char *text, int devices[2]) {
    char *second = strchr(text, ',');
    if (second) *second++ = '\0';
    devices[0] = (int)parse_number("--devices", text, 0, 1023);
    devices[1] = second ? (int)parse_number("--devices", second, 0, 1023) : devices[0];
}

static void parse_arguments(int argc, char **argv, struct benchmark_plan *plan) {
    static const struct option options[] = {
        {"latency", required_argument, nullptr, CASE_MESSAGE},
        {"stream", required_argument, nullptr, CASE_STREAM},
        {"put", required_argument, nullptr, CASE_PUT},
        {"put-stream", required_argument, nullptr, CASE_PUT_STREAM},
        {"collnet", required_argument, nullptr, CASE_COLLNET},
        {"allreduce", required_argument, nullptr, CASE_NCCL},
        {"nccl", required_argument, nullptr, 'c'},
        {"ranks", required_argument, nullptr, 'n'},
        {"seconds", required_argument, nullptr, 't'},
        {"rounds", required_argument, nullptr, 'r'},
        {"devices", required_argument, nullptr, 'd'},
        {"help", no_argument, nullptr, 'h'},
        {0}};
    for (int option; (option = getopt_long(argc, argv, "h", options, nullptr)) != -1;) {
        switch (option) {
        case CASE_MESSAGE ... CASE_NCCL: add_cases(plan, optarg, option); break;
        case 'c': plan->config.nccl_path = optarg; break;
        case 'n':
            plan->config.rank_count = (int)parse_number("--ranks", optarg, 2, MAX_GROUP_RANKS);
            break;
        case 't': plan->config.seconds = parse_number("--seconds", optarg, 0.001, 600); break;
        case 'r': plan->round_count = (int)parse_number("--rounds", optarg, 1, MAX_ROUNDS); break;
        case 'd': parse_devices(optarg, plan->config.devices); break;
        case 'h': fputs(usage, stdout); exit(0);
        default: fputs(usage, stderr); exit(2);
        }
    }
    if (!plan->case_count) {
        add_cases(plan, "8,8K", CASE_MESSAGE);
        add_cases(plan, "1K,128K,512K,4M", CASE_STREAM);
    }
    for (int i = 0; i < plan->case_count; i++)
        if (plan->cases[i].kind == CASE_NCCL && !plan->config.nccl_path)
            errx(2, "--allreduce requires --nccl");
    add_plugins(plan, optind < argc ? argv + optind : default_args);
}

static int compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void print_results(const struct benchmark_plan *plan, result_table results) {
    for (int i = 0; i < plan->plugin_count; i++) {
        printf("# %c:", 'A' + i);
        for (int arg_index = 0; arg_index < plan->plugins[i].arg_count; arg_index++)
            printf(" %s", plan->plugins[i].args[arg_index]);
        putchar('\n');
    }
    printf("# medians of %d\n%-10s %10s %5s", plan->round_count, "case", "bytes", "unit");
    for (int i = 0; i < plan->plugin_count; i++) printf(" %9c", 'A' + i);
    for (int case_index = 0; case_index < plan->case_count; case_index++) {
        enum case_kind kind = plan->cases[case_index].kind;
        printf("\n%-10s %10zu %5s", case_kinds[kind].name, plan->cases[case_index].bytes,
               case_kinds[kind].is_rate ? "GB/s" : "us");
        for (int i = 0; i < plan->plugin_count; i++) {
            qsort(results[case_index][i], plan->round_count, sizeof(double), compare_doubles);
            double median = results[case_index][i][plan->round_count / 2];
            if (isnan(median))
                printf(" %9s", "-");
            else
                printf(median < 100 ? " %#9.3g" : " %9.0f", median);
        }
    }
    putchar('\n');
}

int main(int argc, char **argv) {
    struct benchmark_plan plan = {.config = {.rank_count = 2, .seconds = 0.2}, .round_count = 5};
    parse_arguments(argc, argv, &plan);
    set_node_environment();
    void *results = mmap(nullptr, sizeof(result_table), PROT_READ | PROT_WRITE,
                         MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (results == MAP_FAILED) err(1, "mmap");
    for (int round = 0; round < plan.round_count; round++)
        for (int i = 0; i < plan.plugin_count; i++) measure_in_child(&plan, i, round, results);
    print_results(&plan, results);
    return 0;
}
