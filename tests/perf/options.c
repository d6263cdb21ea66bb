/* Parses and validates ferry-perf's options. */
#include "options.h"

#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/param.h>

#include "tests/support/reference_math.h"
#include "tests/support/report.h"
#include "tests/support/router_batch.h"
#include "timing.h"

static const char usage[] =
    "usage: ferry-perf [options]\n"
    "Times Ferry's dispatch and combine, and checks their results.\n"
    "\n"
    "Ranks\n"
    "  --backend cuda|host    default: FERRY_BACKEND, else cuda where there is a GPU\n"
    "  --ranks N              default: one for each GPU; 8 on a single GPU; 4 on the host\n"
    "  -g GPUS -t THREADS     as in nccl-tests: GPUS x THREADS ranks in this process\n"
    "  --procs                ranks are processes, not threads\n"
    "  --nodes N|N,N[,N...]   simulate this many nodes, or nodes of these sizes\n"
    "  --transport tcp|verbs|none\n"
    "                         between nodes; with none, threads share rows and send only signals\n"
    "Shape\n"
    "  --tokens N[,N...]      of each rank (1,16,128,1024,4096; up to 128 on the host)\n"
    "  -b MIN -e MAX -f N     or from MIN (1) to MAX (4096), by a factor of N (2)\n"
    "  -i N                   or in steps of N\n"
    "  --hidden N             values in a row (7168)\n"
    "  --experts N            on all ranks together (256)\n"
    "  --topk N               experts of each token (8)\n"
    "  --dtype bf16|fp16|fp32|fp8\n"
    "                         fp8 (the default) has an FP32 scale for 128 values, and returns "
    "bf16\n"
    "  -d bfloat16|half|float|f8e4m3|f8e5m2\n"
    "                         the same, by nccl-tests' names\n"
    "  --quantize fp8|fp8-pow2|fp8-ue8m0|mxfp8|nvfp4\n"
    "                         inside dispatch, from bf16 unless --dtype is fp16\n"
    "  --combine-quantize fp8|mxfp8\n"
    "                         the format in which combine transfers bf16 or fp16 rows\n"
    "  --routing uniform|grouped|skewed|one-rank\n"
    "  --replicas N           spare slots in all; the placement is planned from another batch\n"
    "  --seed N\n"
    "Received rows\n"
    "  --layout rank|expert   by expert, combine applies the weights\n"
    "  --strided              at a fixed stride; scales from --quantize are then column-major\n"
    "  --align N              packed, with each row segment padded to a multiple of N rows\n"
    "  --memory arena|mixed|user\n"
    "                         in the arena for both calls (the default), for dispatch, or never\n"
    "Calls\n"
    "  --sms N                that each rank's calls occupy\n"
    "  --mailbox BYTES        of the ring to each peer\n"
    "  -T SECONDS             timeout of every wait\n"
    "  --split[=dispatch|combine]\n"
    "                         separate send and finish launches, in both calls or in one\n"
    "  --weights-at dispatch|combine\n"
    "                         the call that is given the weights; combine needs --layout expert\n"
    "  --backward             gradients in bf16 along a cached route, including weight gradients\n"
    "Measuring\n"
    "  --round-trip           also time alternating dispatch and combine, as a model calls them\n"
    "  --cold                 read 128 MiB on each device before every call, outside its time\n"
    "  -n ITERS               operations in a timed loop\n"
    "  -w WARMUP              operations before timing, rounded up to whole loops\n"
    "  --eager                direct launches instead of CUDA graphs\n"
    "  -G N                   timed launches of each graph (7); 0 is --eager\n"
    "  -c N                   checked runs of each loop (1); 0 is --no-check\n"
    "  --no-check             do not compare results with the reference\n"
    "  --json                 one object a line\n"
    "The router\n"
    "  --router MODEL         time this model's router instead, alone and with a dispatch of its\n"
    "                         input, on one rank for each GPU. --hidden, --experts and --topk "
    "after\n"
    "                         it change the shape. MODEL is deepseek-v3, deepseek-v4-flash,\n"
    "                         deepseek-v4-pro, glm-5, kimi-k2, minimax-m2, qwen3, qwen3.5,\n"
    "                         gpt-oss or llama-4\n"
    "Accepting a cluster\n"
    "  --check-cluster        instead of timing: verify every transfer path, measure every link "
    "with\n"
    "                         --tokens BF16 rows, and fail on a slow path or a slow link\n"
    "  --min-rate PERCENT     of the median link of the same kind (50 with a GPU for each rank)\n"
    "\n"
    "Numbers may end in K, M or G. Exits with 1 after a failed check, and 2 after an invalid "
    "option.\n";

enum {
    OPTION_BACKEND = 256,
    OPTION_RANKS,
    OPTION_PROCS,
    OPTION_NODES,
    OPTION_TRANSPORT,
    OPTION_TOKENS,
    OPTION_HIDDEN,
    OPTION_EXPERTS,
    OPTION_TOPK,
    OPTION_DTYPE,
    OPTION_QUANTIZE,
    OPTION_COMBINE_QUANTIZE,
    OPTION_ROUTING,
    OPTION_REPLICAS,
    OPTION_SEED,
    OPTION_LAYOUT,
    OPTION_STRIDED,
    OPTION_ALIGN,
    OPTION_MEMORY,
    OPTION_SMS,
    OPTION_MAILBOX,
    OPTION_SPLIT,
    OPTION_WEIGHTS_AT,
    OPTION_BACKWARD,
    OPTION_ROUND_TRIP,
    OPTION_COLD,
    OPTION_EAGER,
    OPTION_NO_CHECK,
    OPTION_JSON,
    OPTION_CHECK_CLUSTER,
    OPTION_MIN_RATE,
    OPTION_ROUTER,
};

static const struct option long_options[] = {
    {"backend", required_argument, nullptr, OPTION_BACKEND},
    {"ranks", required_argument, nullptr, OPTION_RANKS},
    {"procs", no_argument, nullptr, OPTION_PROCS},
    {"nodes", required_argument, nullptr, OPTION_NODES},
    {"transport", required_argument, nullptr, OPTION_TRANSPORT},
    {"tokens", required_argument, nullptr, OPTION_TOKENS},
    {"hidden", required_argument, nullptr, OPTION_HIDDEN},
    {"experts", required_argument, nullptr, OPTION_EXPERTS},
    {"topk", required_argument, nullptr, OPTION_TOPK},
    {"dtype", required_argument, nullptr, OPTION_DTYPE},
    {"quantize", required_argument, nullptr, OPTION_QUANTIZE},
    {"combine-quantize", required_argument, nullptr, OPTION_COMBINE_QUANTIZE},
    {"routing", required_argument, nullptr, OPTION_ROUTING},
    {"replicas", required_argument, nullptr, OPTION_REPLICAS},
    {"seed", required_argument, nullptr, OPTION_SEED},
    {"layout", required_argument, nullptr, OPTION_LAYOUT},
    {"strided", no_argument, nullptr, OPTION_STRIDED},
    {"align", required_argument, nullptr, OPTION_ALIGN},
    {"memory", required_argument, nullptr, OPTION_MEMORY},
    {"sms", required_argument, nullptr, OPTION_SMS},
    {"mailbox", required_argument, nullptr, OPTION_MAILBOX},
    {"split", optional_argument, nullptr, OPTION_SPLIT},
    {"weights-at", required_argument, nullptr, OPTION_WEIGHTS_AT},
    {"round-trip", no_argument, nullptr, OPTION_ROUND_TRIP},
    {"cold", no_argument, nullptr, OPTION_COLD},
    {"backward", no_argument, nullptr, OPTION_BACKWARD},
    {"eager", no_argument, nullptr, OPTION_EAGER},
    {"no-check", no_argument, nullptr, OPTION_NO_CHECK},
    {"json", no_argument, nullptr, OPTION_JSON},
    {"check-cluster", no_argument, nullptr, OPTION_CHECK_CLUSTER},
    {"min-rate", required_argument, nullptr, OPTION_MIN_RATE},
    {"router", required_argument, nullptr, OPTION_ROUTER},
    {"help", no_argument, nullptr, 'h'},
    {},
};

static const char *const backend_names[] = {"auto", "cuda", "host", nullptr};

const char *const split_names[] = {"none", "dispatch", "combine", "both", nullptr};
const char *const weights_at_names[] = {"dispatch", "combine", nullptr};

enum { EXIT_USAGE = 2 };

[[noreturn]] PRINTF_LIKE static void exit_with_usage_error(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("ferry-perf: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs("\n", stderr);
    va_end(arguments);
    exit(EXIT_USAGE);
}

#define SEPARATORS ", \t\r\n"

static bool is_blank(const char *text) {
    return strspn(text, SEPARATORS) == strlen(text);
}

static int64_t parse_integer(const char *option, const char *text, int64_t min, int64_t max) {
    static const char suffixes[] = "KMG";
    char *end;
    errno = 0;
    int64_t value = strtoll(text, &end, 10);
    bool valid = !errno && end != text;
    const char *suffix = *end ? strchr(suffixes, toupper((unsigned char)*end)) : nullptr;
    if (suffix) {
        valid &= !__builtin_mul_overflow(value, 1LL << 10 * (suffix - suffixes + 1), &value);
        end++;
    }
    if (!valid || !is_blank(end) || value < min || value > max)
        exit_with_usage_error("%s is '%s'; it must be an integer from %" PRId64 " to %" PRId64,
                              option, text, min, max);
    return value;
}

static int parse_enum(const char *option, const char *text, const char *const *names) {
    const char *word = text + strspn(text, SEPARATORS);
    char list[256];
    for (int i = 0, used = 0; names[i]; i++) {
        size_t length = strlen(names[i]);
        if (!strncasecmp(word, names[i], length) && is_blank(word + length)) return i;
        used += snprintf(list + used, sizeof list - used, "%s%s", i ? ", " : "", names[i]);
    }
    exit_with_usage_error("%s is '%s'; it must be one of %s", option, text, list);
}

static void add_size(struct options *options, int token_count) {
    if (options->size_count == MAX_SIZE_COUNT)
        exit_with_usage_error("at most %d sizes fit in one run", MAX_SIZE_COUNT);
    options->sizes[options->size_count++] = token_count;
}

static void add_listed_sizes(struct options *options, char *list) {
    if (is_blank(list)) exit_with_usage_error("--tokens needs at least one number");
    for (char *rest, *item = strtok_r(list, SEPARATORS, &rest); item;
         item = strtok_r(nullptr, SEPARATORS, &rest))
        add_size(options, parse_integer("--tokens", item, 0, FERRY_MAX_TOKENS));
}

static void add_node_sizes(struct options *options, char *list) {
    if (is_blank(list)) exit_with_usage_error("--nodes needs at least one number");
    for (char *rest, *item = strtok_r(list, SEPARATORS, &rest); item;
         item = strtok_r(nullptr, SEPARATORS, &rest)) {
        if (options->node_count == FERRY_MAX_RANKS)
            exit_with_usage_error("--nodes lists more than %d", FERRY_MAX_RANKS);
        options->node_sizes[options->node_count++] =
            parse_integer("--nodes", item, 1, FERRY_MAX_RANKS);
    }
}

static void complete_nodes(struct options *options) {
    if (options->node_count == 1)
        options->node_count = options->node_sizes[0], options->node_sizes[0] = 0;
    int rank_count = 0;
    for (int node = 0; node < options->node_count; node++) rank_count += options->node_sizes[node];
    if (rank_count > FERRY_MAX_RANKS)
        exit_with_usage_error("--nodes has more than %d ranks", FERRY_MAX_RANKS);
    if (rank_count && options->rank_count && rank_count != options->rank_count)
        exit_with_usage_error("--nodes has %d ranks, but --ranks is %d", rank_count,
                              options->rank_count);
    if (rank_count) options->rank_count = rank_count;
}

static void choose_transport(const char *text) {
    static const char *const names[] = {"none", "tcp", "verbs", nullptr};
    int chosen = parse_enum("--transport", text, names);
    setenv(chosen ? "FERRY_TRANSPORT" : "FERRY_LINK_MEMORY", chosen ? names[chosen] : "shared", 1);
}

static ferryDataType_t parse_nccl_type(const char *text) {
    static const char *const names[] = {"bfloat16", "half", "float", "f8e4m3", "f8e5m2", nullptr};
    static const ferryDataType_t types[] = {ferryBfloat16, ferryFloat16, ferryFloat32, ferryFloat8,
                                            ferryFloat8};
    return types[parse_enum("-d", text, names)];
}

/* Later options may change the model's shape. */
static void choose_router_model(struct options *options, const char *text) {
    const char *names[ROUTER_MODEL_COUNT + 1] = {};
    for (int i = 0; i < ROUTER_MODEL_COUNT; i++) names[i] = router_models[i].name;
    options->router_model = &router_models[parse_enum("--router", text, names)];
    options->workload.hidden = options->router_model->router.hidden;
    options->workload.expert_count = options->router_model->router.experts;
    options->workload.topk = options->router_model->router.topk;
}

static ferryQuantize_t parse_combine_format(const char *text) {
    static const char *const names[] = {"none", "fp8", "mxfp8", nullptr};
    static const ferryQuantize_t formats[] = {ferryQuantizeNone, ferryQuantizeFp8,
                                              ferryQuantizeMxfp8};
    return formats[parse_enum("--combine-quantize", text, names)];
}

/* Every rank has its own thread, so only the product of -g and -t matters. */
static void compute_ranks_per_process(struct options *options) {
    if (!options->gpus_per_thread && !options->thread_count) return;
    options->ranks_per_process = MAX(options->gpus_per_thread, 1) * MAX(options->thread_count, 1);
    if (options->ranks_per_process > FERRY_MAX_RANKS)
        exit_with_usage_error("-g times -t is %d; the limit is %d ranks",
                              options->ranks_per_process, FERRY_MAX_RANKS);
    if (options->ranks_per_process > 1 && options->use_processes)
        exit_with_usage_error("-g times -t is %d, but with --procs a process has 1 rank",
                              options->ranks_per_process);
}

struct sweep {
    int64_t first, last, factor, step;
};

static void add_swept_sizes(struct options *options, struct sweep sweep) {
    if (!sweep.first && !sweep.last && !sweep.factor && !sweep.step) return;
    if (options->size_count) exit_with_usage_error("give either --tokens or -b, -e, -f and -i");
    if (sweep.factor && sweep.step) exit_with_usage_error("give either -f or -i");
    if (!sweep.first) sweep.first = 1;
    if (!sweep.last) sweep.last = MAX(sweep.first, 4096);
    if (sweep.first > sweep.last) exit_with_usage_error("-b must not be larger than -e");
    for (int64_t token_count = sweep.first; token_count <= sweep.last;
         token_count = sweep.step ? token_count + sweep.step : token_count * MAX(sweep.factor, 2))
        add_size(options, token_count);
}

static void parse_option(struct options *options, struct sweep *sweep, int option, char *text) {
    struct workload *workload = &options->workload;
    switch (option) {
    case OPTION_BACKEND: options->backend = parse_enum("--backend", text, backend_names); break;
    case OPTION_RANKS:
        options->rank_count = parse_integer("--ranks", text, 1, FERRY_MAX_RANKS);
        break;
    case 'g': options->gpus_per_thread = parse_integer("-g", text, 1, FERRY_MAX_RANKS); break;
    case 't': options->thread_count = parse_integer("-t", text, 1, FERRY_MAX_RANKS); break;
    case OPTION_PROCS: options->use_processes = true; break;
    case OPTION_NODES: add_node_sizes(options, text); break;
    case OPTION_TRANSPORT: choose_transport(text); break;
    case OPTION_TOKENS: add_listed_sizes(options, text); break;
    case 'b': sweep->first = parse_integer("-b", text, 1, FERRY_MAX_TOKENS); break;
    case 'e': sweep->last = parse_integer("-e", text, 1, FERRY_MAX_TOKENS); break;
    case 'f': sweep->factor = parse_integer("-f", text, 2, FERRY_MAX_TOKENS); break;
    case 'i': sweep->step = parse_integer("-i", text, 1, FERRY_MAX_TOKENS); break;
    case OPTION_HIDDEN:
        workload->hidden = parse_integer("--hidden", text, 1, FERRY_MAX_ROW_BYTES);
        break;
    case OPTION_EXPERTS:
        workload->expert_count = parse_integer("--experts", text, 1, FERRY_MAX_EXPERTS);
        break;
    case OPTION_TOPK: workload->topk = parse_integer("--topk", text, 1, FERRY_MAX_TOPK); break;
    case OPTION_DTYPE: workload->type = parse_enum("--dtype", text, type_names); break;
    case 'd': workload->type = parse_nccl_type(text); break;
    case OPTION_QUANTIZE:
        workload->quantize = parse_enum("--quantize", text, quantize_names);
        break;
    case OPTION_COMBINE_QUANTIZE: workload->combine_quantize = parse_combine_format(text); break;
    case OPTION_ROUTING: workload->routing = parse_enum("--routing", text, routing_names); break;
    case OPTION_REPLICAS:
        options->spare_slot_count = parse_integer("--replicas", text, 0, FERRY_MAX_EXPERTS);
        break;
    case OPTION_SEED: workload->seed = parse_integer("--seed", text, 0, INT64_MAX); break;
    case OPTION_LAYOUT: workload->layout = parse_enum("--layout", text, layout_names); break;
    case OPTION_STRIDED: workload->strided = true; break;
    case OPTION_ALIGN: workload->alignment = parse_integer("--align", text, 1, 65536); break;
    case OPTION_MEMORY: workload->memory = parse_enum("--memory", text, memory_names); break;
    case OPTION_SMS: options->sm_count = parse_integer("--sms", text, 0, 256); break;
    case OPTION_MAILBOX:
        options->mailbox_bytes = parse_integer("--mailbox", text, 16 << 10, 256 << 20);
        break;
    case 'T': options->timeout_ms = 1000 * parse_integer("-T", text, 0, INT32_MAX / 1000); break;
    case OPTION_SPLIT:
        options->split_calls = text ? parse_enum("--split", text, split_names) : SPLIT_BOTH;
        break;
    case OPTION_WEIGHTS_AT:
        workload->weighting = parse_enum("--weights-at", text, weights_at_names) ? ferryGivenWeights
                                                                                 : ferryUnweighted;
        break;
    case OPTION_ROUND_TRIP: options->round_trip = true; break;
    case OPTION_COLD: options->cold = true; break;
    case OPTION_BACKWARD: options->backward = true; break;
    case 'n': options->iterations = parse_integer("-n", text, 1, 100000); break;
    case 'w': options->warmup = parse_integer("-w", text, 0, 100000); break;
    case OPTION_EAGER: options->eager = true; break;
    case 'G': options->replay_count = parse_integer("-G", text, 0, 10000); break;
    case 'c': options->check_count = parse_integer("-c", text, 0, 100000); break;
    case OPTION_NO_CHECK: options->check_count = 0; break;
    case OPTION_JSON: options->json = true; break;
    case OPTION_CHECK_CLUSTER: options->checks_cluster = true; break;
    case OPTION_MIN_RATE:
        options->min_rate_percent = parse_integer("--min-rate", text, 0, 100);
        break;
    case OPTION_ROUTER: choose_router_model(options, text); break;
    case 'h': fputs(usage, stdout); exit(EXIT_SUCCESS);
    default: exit_with_usage_error("--help lists the options");
    }
}

ferryConfig_t get_group_config(const struct options *options) {
    return (ferryConfig_t){.sms = options->sm_count,
                           .timeoutMs = options->timeout_ms,
                           .mailboxBytes = options->mailbox_bytes};
}

static void validate_cluster_check(const struct options *options) {
    if (!options->checks_cluster && options->min_rate_percent >= 0)
        exit_with_usage_error("--min-rate needs --check-cluster");
    if (!options->checks_cluster) return;
    if (options->json || !options->check_count)
        exit_with_usage_error("--check-cluster has no --json or --no-check");
    if (options->size_count > 1 || (options->size_count && !options->sizes[0]))
        exit_with_usage_error("with --check-cluster, --tokens must be one positive number");
    if (options->workload.hidden % 16)
        exit_with_usage_error("--hidden is %d; --check-cluster needs a multiple of 16",
                              options->workload.hidden);
}

/* The default is the usual one of decode: BF16 rows that dispatch quantises to FP8. */
static void complete_router_options(struct options *options) {
    struct workload *workload = &options->workload;
    if (options->checks_cluster || options->split_calls || options->backward || options->cold ||
        options->round_trip || workload->weighting || workload->routing ||
        options->spare_slot_count >= 0)
        exit_with_usage_error("--router has no --check-cluster, --split, --backward, --cold, "
                              "--round-trip, --weights-at combine, --routing or --replicas");
    if (workload->type != ferryFloat8 && workload->type != ferryBfloat16)
        exit_with_usage_error("--dtype is %s; --router takes bf16 or fp8",
                              type_names[workload->type]);
    if (workload->type == ferryFloat8 && !workload->quantize) workload->quantize = ferryQuantizeFp8;
}

void defer_weights_to_combine(struct workload *workload) {
    if (workload->layout != ferryByExpert)
        exit_with_usage_error("--weights-at combine needs --layout expert");
    workload->weighting = ferryGivenWeights;
    workload->weights = WEIGHTS_ALL_ONE;
    workload->merges_duplicates = true;
}

/* Derives the remaining workload fields as a framework would set them. */
static void complete_workload(struct workload *workload) {
    if (workload->quantize && workload->type == ferryFloat32)
        exit_with_usage_error("--quantize needs bf16 or fp16 rows");
    if (workload->quantize && workload->type != ferryFloat16) workload->type = ferryBfloat16;
    if (workload->type == ferryFloat8)
        workload->scale_bytes = get_quantized_scale_bytes(ferryQuantizeFp8, workload->hidden);
    if (workload->type == ferryFloat4)
        workload->scale_bytes = get_quantized_scale_bytes(ferryQuantizeNvfp4, workload->hidden);
    if (workload->weighting == ferryGivenWeights)
        defer_weights_to_combine(workload);
    else if (workload->layout == ferryByExpert)
        workload->weighting = ferryRouteWeights;
    workload->column_major_scales = workload->quantize && workload->strided;
    workload->has_extra_capacity = workload->strided;
    workload->outputs = OUTPUTS_TYPICAL;

    ferryDataType_t sent_type =
        workload->quantize ? get_quantized_type(workload->quantize) : workload->type;
    int multiple = 32 / get_row_byte_count(sent_type, 2);
    if (workload->hidden % multiple)
        exit_with_usage_error("--hidden is %d; rows of %s need a multiple of %d", workload->hidden,
                              type_names[sent_type], multiple);
    if (workload->combine_quantize && (workload->type == ferryFloat32 || workload->hidden % 16))
        exit_with_usage_error(
            "--combine-quantize needs bf16 or fp16 rows, and a --hidden that is a multiple of 16");
    if (workload->strided && workload->alignment > 1)
        exit_with_usage_error("--align is for packed rows, not --strided");
}

struct options parse_options(int argc, char **argv) {
    struct options options = {
        .workload = {.seed = 1,
                     .hidden = 7168,
                     .expert_count = 256,
                     .topk = 8,
                     .type = ferryFloat8,
                     .omits_sources = true},
        .spare_slot_count = -1,
        .warmup = -1,
        .replay_count = DEFAULT_REPLAY_COUNT,
        .check_count = 1,
        .min_rate_percent = -1,
    };
    struct sweep sweep = {};
    for (int option; (option = getopt_long(argc, argv, "b:c:d:e:f:g:G:i:n:t:T:w:h", long_options,
                                           nullptr)) >= 0;) {
        parse_option(&options, &sweep, option, optarg);
        /* The shell splits "--tokens 1, 16" at the space. */
        while ((option == OPTION_TOKENS || option == OPTION_NODES) && optind < argc &&
               isdigit((unsigned char)*argv[optind]))
            parse_option(&options, &sweep, option, argv[optind++]);
    }
    if (optind < argc)
        exit_with_usage_error("'%s' is not an option; --help lists them", argv[optind]);

    const char *backend = getenv("FERRY_BACKEND");
    if (!options.backend && backend && !is_blank(backend))
        options.backend = parse_enum("FERRY_BACKEND", backend, backend_names);
    add_swept_sizes(&options, sweep);
    complete_nodes(&options);
    compute_ranks_per_process(&options);
    validate_cluster_check(&options);
    if (options.workload.expert_count + options.spare_slot_count > FERRY_MAX_EXPERTS)
        exit_with_usage_error("--replicas is %d; with --experts %d the limit is %d",
                              options.spare_slot_count, options.workload.expert_count,
                              FERRY_MAX_EXPERTS - options.workload.expert_count);
    if (!options.replay_count) options.eager = true, options.replay_count = DEFAULT_REPLAY_COUNT;
    if (options.backward && options.workload.weighting == ferryGivenWeights)
        exit_with_usage_error("--backward has no --weights-at combine");
    if (options.backward && options.workload.quantize)
        exit_with_usage_error("--backward has no --quantize");
    if (options.backward && options.workload.type == ferryFloat8)
        options.workload.type = ferryBfloat16;
    if (options.router_model) complete_router_options(&options);
    complete_workload(&options.workload);
    options.workload.is_combine_split = options.split_calls & SPLIT_COMBINE;
    if (options.backward) {
        options.workload.backward = options.workload.layout == ferryByExpert;
        options.workload.weighting = ferryUnweighted;
        options.workload.sum_weights = true;
    }
    return options;
}
