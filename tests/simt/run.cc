/* Implements src/backend/host/run.h with the emulated kernels; see simt.h. A violation of CUDA's
 * rules aborts the test. */
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <deque>
#include <functional>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include "kernels/cuda/kernels.h"
#include "simt.h"
extern "C" {
#include "backend/host/run.h"
#include "meter.h"
#include "util/settings.h"
}

constexpr int BLOCK_COUNT = 2, WARP_COUNT = 3, STACK_BYTES = 64 * 1024, SMEM_BYTES = 160 * 1024;
static_assert(WARP_COUNT <= ROUTER_WARP_COUNT);

thread_local uint3 threadIdx, blockIdx, blockDim, gridDim;
alignas(128) thread_local char dynamic_smem[SMEM_BYTES];

/* A barrier that also exchanges values. Generations alternate between two sets of values, since a
 * lane can be one generation ahead. */
struct barrier_state {
    uint32_t arrived_count, generation;
    int line;
    uint64_t values[2][ROUTER_THREAD_COUNT];
};

struct warp {
    barrier_state barrier;
    std::vector<simt_copy> loads;
    uint32_t loaded_bytes, expected_bytes, parity;
    bool has_arrived;
};

struct fiber {
    jmp_buf context;
    const uint32_t *barrier_generation; /* blocked while this equals wait_generation */
    uint32_t wait_generation;
    bool has_started, has_ended;
    std::vector<simt_copy> queues[SIMT_QUEUE_COUNT];
    std::deque<std::vector<simt_copy>> load_groups;
};

struct grid {
    uint32_t block_count, warp_count, smem_bytes, seed;
    const kernel_params *params; /* null for a router */
    std::function<void()> run_kernel;
};

struct block {
    const grid *kernel_grid;
    jmp_buf scheduler;
    barrier_state block_barrier, named_barrier;
    warp warps[ROUTER_WARP_COUNT];
    fiber fibers[ROUTER_THREAD_COUNT];
    bool has_progressed;
};

static thread_local block *current_block;

static void check_rule(bool condition, const char *rule) {
    if (condition) return;
    fprintf(stderr, "simt: block %u, thread %u: %s\n", blockIdx.x, threadIdx.x, rule);
    abort();
}

void simt_yield() {
    if (!_setjmp(current_block->fibers[threadIdx.x].context)) _longjmp(current_block->scheduler, 1);
}

static const uint64_t *wait_at_barrier(barrier_state *barrier, uint32_t member_count,
                                       uint32_t member, uint64_t value, int line) {
    uint32_t generation = barrier->generation;
    if (!barrier->arrived_count) barrier->line = line;
    check_rule(barrier->line == line, "the lanes of a warp called different collectives");
    barrier->values[generation % 2][member] = value;
    if (++barrier->arrived_count == member_count) barrier->arrived_count = 0, barrier->generation++;
    current_block->fibers[threadIdx.x].barrier_generation = &barrier->generation;
    current_block->fibers[threadIdx.x].wait_generation = generation;
    simt_yield();
    return barrier->values[generation % 2];
}

static warp &get_current_warp() {
    return current_block->warps[threadIdx.x / KERNEL_WARP_SIZE];
}

const uint64_t *simt_exchange_values(uint64_t value, int line) {
    return wait_at_barrier(&get_current_warp().barrier, KERNEL_WARP_SIZE, SIMT_LANE, value, line);
}

bool simt_block_vote_all(bool value) {
    const uint64_t *values =
        wait_at_barrier(&current_block->block_barrier, blockDim.x, threadIdx.x, value, 0);
    return !std::count(values, values + blockDim.x, 0);
}

bool simt_named_barrier_vote_all(uint32_t thread_count, bool value) {
    const uint64_t *values = wait_at_barrier(&current_block->named_barrier, thread_count,
                                             current_block->named_barrier.arrived_count, value, 0);
    return !std::count(values, values + thread_count, 0);
}

static std::atomic<uint64_t> peer_bytes;

static std::atomic<size_t> region_bytes;

uint64_t ferrySimtResetPeerBytes(size_t bytes_per_region) {
    region_bytes = bytes_per_region;
    return peer_bytes.exchange(0);
}

void simt_count_peer_bytes(const void *address, uint32_t byte_count) {
    if (!current_block->kernel_grid->params) return;
    const kernel_params &params = *current_block->kernel_grid->params;
    for (uint32_t rank = 0; rank < params.shape.rank_count; rank++)
        if (rank != params.group.rank &&
            (uintptr_t)address - (uintptr_t)params.group.regions[rank] < region_bytes)
            peer_bytes += byte_count;
}

static void check_copy(simt_copy copy) {
    check_rule(copy.byte_count &&
                   ((uintptr_t)copy.dst_ptr | (uintptr_t)copy.src_ptr | copy.byte_count) % 16 == 0,
               "a copy is empty or not 16-byte aligned");
    uintptr_t smem_offset = std::min((uintptr_t)copy.dst_ptr - (uintptr_t)dynamic_smem,
                                     (uintptr_t)copy.src_ptr - (uintptr_t)dynamic_smem);
    check_rule(smem_offset + copy.byte_count <= current_block->kernel_grid->smem_bytes,
               "a copy exceeds the launch's shared memory");
    simt_count_peer_bytes(copy.dst_ptr, copy.byte_count);
    simt_count_peer_bytes(copy.src_ptr, copy.byte_count);
}

static void complete_copies(std::vector<simt_copy> &copies) {
    for (simt_copy copy : copies) memcpy(copy.dst_ptr, copy.src_ptr, copy.byte_count);
    current_block->has_progressed |= !copies.empty();
    copies.clear();
}

void simt_defer_copy(simt_queue queue, simt_copy copy) {
    check_copy(copy);
    current_block->fibers[threadIdx.x].queues[queue].push_back(copy);
}

void simt_complete_copies(simt_queue queue) {
    complete_copies(current_block->fibers[threadIdx.x].queues[queue]);
}

/* The destinations are overwritten at once, in case another warp still reads them. */
void simt_commit_vector_loads() {
    fiber &lane = current_block->fibers[threadIdx.x];
    for (simt_copy copy : lane.queues[SIMT_VECTOR_LOADS])
        memset(copy.dst_ptr, 0xEE, copy.byte_count);
    lane.load_groups.push_back(std::exchange(lane.queues[SIMT_VECTOR_LOADS], {}));
}

void simt_complete_load_groups(size_t pending_count) {
    auto &groups = current_block->fibers[threadIdx.x].load_groups;
    for (; groups.size() > pending_count; groups.pop_front()) complete_copies(groups.front());
}

void simt_bulk_load(simt_copy copy) {
    check_copy(copy);
    memset(copy.dst_ptr, 0xEE, copy.byte_count);
    get_current_warp().loads.push_back(copy);
    get_current_warp().loaded_bytes += copy.byte_count;
}

void simt_expect_bytes(uint32_t byte_count) {
    check_rule(!get_current_warp().has_arrived, "an mbarrier phase has two arrivals");
    get_current_warp().has_arrived = true;
    get_current_warp().expected_bytes = byte_count;
}

bool simt_mbarrier_try_wait(uint32_t parity) {
    warp &current_warp = get_current_warp();
    simt_yield();
    if (current_warp.has_arrived && current_warp.loaded_bytes == current_warp.expected_bytes) {
        complete_copies(current_warp.loads);
        current_warp.has_arrived = false, current_warp.loaded_bytes = 0, current_warp.parity ^= 1;
    }
    return current_warp.parity != parity;
}

void simt_invalidate_mbarrier() {
    warp &current_warp = get_current_warp();
    check_rule(current_warp.loads.empty() && !current_warp.has_arrived,
               "an mbarrier is invalidated with a load in flight");
    current_warp.parity = 0;
}

static void run_lane() {
    current_block->kernel_grid->run_kernel();
    fiber &current_fiber = current_block->fibers[threadIdx.x];
    check_rule(current_fiber.queues[SIMT_BULK_STORES].empty(),
               "a lane exited with a bulk store in flight");
    check_rule(get_current_warp().loads.empty() &&
                   current_fiber.queues[SIMT_VECTOR_LOADS].empty() &&
                   std::ranges::all_of(current_fiber.load_groups, &std::vector<simt_copy>::empty),
               "a lane exited with a load in flight");
    current_fiber.has_ended = true;
    simt_yield();
}

/* Out of line, so that the scheduler's variables do not live across a setjmp. */
[[gnu::noinline]] static void resume_fiber(fiber &lane, char *stack) {
    if (_setjmp(current_block->scheduler)) return;
    if (lane.has_started) _longjmp(lane.context, 1);
    lane.has_started = true;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stack, 0, STACK_BYTES};
    makecontext(&context, run_lane, 0);
    setcontext(&context);
}

static void run_block(const grid *kernel_grid, uint32_t index) {
    enum { PASSES_PER_SHUFFLE = 16 };
    std::vector<block> storage(1);
    current_block = &storage[0];
    current_block->kernel_grid = kernel_grid;
    blockIdx.x = index, gridDim.x = kernel_grid->block_count;
    blockDim.x = kernel_grid->warp_count * KERNEL_WARP_SIZE;
    memset(dynamic_smem, 0xDD, kernel_grid->smem_bytes);
    size_t stack_bytes = (size_t)blockDim.x * STACK_BYTES;
    char *stacks = (char *)mmap(nullptr, stack_bytes, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    check_rule(stacks != MAP_FAILED, "cannot map the fiber stacks");
    std::vector<uint32_t> lanes(blockDim.x);
    std::iota(lanes.begin(), lanes.end(), 0);
    std::minstd_rand random(kernel_grid->seed * BLOCK_COUNT + index + 1);
    for (uint32_t pass = 0; !lanes.empty(); pass++) {
        if (pass % PASSES_PER_SHUFFLE == 0) {
            std::shuffle(lanes.begin(), lanes.end(), random);
            if (!current_block->has_progressed) std::this_thread::yield();
            current_block->has_progressed = false;
        }
        bool has_run = false;
        for (uint32_t lane : lanes) {
            fiber &next = current_block->fibers[threadIdx.x = lane];
            if (next.barrier_generation && *next.barrier_generation == next.wait_generation)
                continue;
            next.barrier_generation = nullptr;
            resume_fiber(next, stacks + (size_t)lane * STACK_BYTES);
            has_run = true;
        }
        check_rule(has_run, "deadlock: all remaining lanes are blocked at barriers");
        std::erase_if(lanes, [](uint32_t lane) { return current_block->fibers[lane].has_ended; });
    }
    munmap(stacks, stack_bytes);
}

device get_host_device(void) {
    return {.ordinal = -1,
            .sm_count = MAX_BLOCKS,
            .nvlink_gb_per_s = 0,
            .max_block_count = BLOCK_COUNT,
            .max_warp_count = WARP_COUNT,
            .max_smem_bytes = SMEM_BYTES,
            .elastic_smem_bytes = 0,
            .has_bulk_copies = !setting_get_or_default(SETTING_MOVERS),
            .has_c2c_link = false,
            .reorders_nic_writes = false,
            .uuid = "",
            .bus_id = ""};
}

/* Blocks start in order, and BLOCK_COUNT of them are resident. */
static void run_grid(const grid &kernel_grid) {
    std::atomic<uint32_t> next_index = BLOCK_COUNT;
    std::vector<std::jthread> threads;
    for (uint32_t first = 0; first < min_u32(BLOCK_COUNT, kernel_grid.block_count); first++)
        threads.emplace_back([&, first] {
            for (uint32_t index = first; index < kernel_grid.block_count; index = next_index++)
                run_block(&kernel_grid, index);
        });
}

void run_host_launch(const launch *kernel_launch, char *) {
    const kernel_params &params = kernel_launch->params;
    const void *kernel = select_kernel(&params, get_host_device().has_bulk_copies);
    bool takes_recovery_params =
        params.elastic.state && !params.elastic.is_gate &&
        (params.header.op == OP_DISPATCH || params.header.op == OP_COMBINE);
    run_grid({kernel_launch->block_count, params.roles.warp_count, kernel_launch->smem_bytes,
              params.group.rank, &params, [&] {
                  if (params.low_latency.replaces_weights || takes_recovery_params)
                      ((two_call_kernel)kernel)(params, kernel_launch->weights_params);
                  else
                      ((void (*)(kernel_params))kernel)(params);
              }});
}

void run_host_router(const router_launch *router, char *) {
    run_grid({router->block_count, ROUTER_WARP_COUNT, router->smem_bytes, 0, nullptr,
              [&] { select_router_kernel (&router->params)(router->params); }});
}
