"""Times the package on one GPU: the host's time for eager calls, and graphs against ferry-perf."""

import argparse
import json
import os
import statistics
import subprocess
import time
from functools import partial

import torch
from thread_ranks import ThreadRanks, measure_graph_microseconds

import ferry
from ferry import deep_ep

HIDDEN, EXPERT_COUNT, TOPK, RANK_COUNT, SM_COUNT = 7168, 256, 8, 8, 16
SINGLE_RANK = ferry.Peers(0, 1, lambda local_data: [local_data])


def create_batch(token_count):
    x = torch.randn(token_count, HIDDEN, device="cuda", dtype=torch.bfloat16)
    weights, indices = torch.rand(token_count, EXPERT_COUNT, device="cuda").topk(TOPK)
    return x, indices, weights


def quantise_rows(x):
    return x.to(torch.float8_e4m3fn), torch.ones(len(x), HIDDEN // 128, device="cuda")


def measure_host_microseconds(calls):
    """Short samples keep the launch queue from filling. Calls are interleaved to share noise."""
    samples = {name: [] for name in calls}
    for _ in range(31):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(100):
                call()
            samples[name].append((time.perf_counter() - start) * 1e6 / 100)
    return {name: statistics.median(times) for name, times in samples.items()}


def create_native_calls(token_count):
    group = ferry.Group(SINGLE_RANK, split=ferry.SplitLimits(token_count, TOPK, 2 * HIDDEN))
    x, indices, weights = create_batch(token_count)
    fp8, scales = quantise_rows(x)
    capacity = token_count * TOPK
    received = group.dispatch(x, indices, weights, experts=EXPERT_COUNT, capacity=capacity)
    leaves = x.clone().requires_grad_(), indices, weights.clone().requires_grad_()
    tracked, batch = group.dispatch(*leaves, experts=EXPERT_COUNT, capacity=capacity), ferry.Batch()
    return {
        "for scale: torch.add": lambda: torch.add(weights, weights),
        "dispatch by expert": lambda: group.dispatch(
            x, indices, weights, experts=EXPERT_COUNT, capacity=capacity
        ),
        "dispatch by expert, quantising": lambda: group.dispatch(
            x, indices, weights, experts=EXPERT_COUNT, capacity=capacity, quantize="fp8"
        ),
        "dispatch by rank, FP8 and scales": lambda: group.dispatch(
            fp8,
            indices,
            weights,
            experts=EXPERT_COUNT,
            capacity=token_count,
            layout="rank",
            scales=scales,
        ),
        "combine": lambda: group.combine(received.rows, received.route),
        "dispatch, recording gradients": lambda: group.dispatch(
            *leaves, experts=EXPERT_COUNT, capacity=capacity
        ),
        "combine, recording gradients": lambda: group.combine(tracked.rows, tracked.route),
        "split dispatch, and its finish": lambda: (
            group.dispatch(
                x, indices, weights, experts=EXPERT_COUNT, capacity=capacity, split=batch
            ),
            batch.finish(),
        ),
    }


def create_deep_ep_calls(token_count):
    x, indices, weights = create_batch(token_count)
    v1 = deep_ep.Buffer(SINGLE_RANK, 1 << 28, 1 << 28, low_latency_mode=True)
    low_dispatch = partial(v1.low_latency_dispatch, x, indices, token_count, EXPERT_COUNT)
    low_rows, _, low_handle, _, _ = low_dispatch(use_fp8=False)
    low_combine = partial(v1.low_latency_combine, low_rows, indices, weights, low_handle)
    per_expert = v1.get_dispatch_layout(indices, EXPERT_COUNT)[2]
    rows, *_, handle, _ = v1.dispatch(x, topk_idx=indices, num_tokens_per_expert=per_expert)
    v2 = deep_ep.ElasticBuffer(SINGLE_RANK, num_max_tokens_per_rank=token_count, hidden=HIDDEN)
    v2_dispatch = partial(
        v2.dispatch, x, indices, weights, num_experts=EXPERT_COUNT, do_cpu_sync=False
    )
    v2_rows, _, _, v2_handle, _ = v2_dispatch()
    return {
        "V1 low_latency_dispatch": low_dispatch,
        "V1 low_latency_combine": low_combine,
        "V1 low_latency_dispatch and its hook": lambda: low_dispatch(return_recv_hook=True)[-1](),
        "V1 dispatch with a handle": partial(v1.dispatch, x, handle),
        "V1 combine": partial(v1.combine, rows, handle),
        "V1 combine, asynchronous": partial(v1.combine, rows, handle, async_finish=True),
        "V2 dispatch": v2_dispatch,
        "V2 combine": partial(v2.combine, v2_rows, v2_handle),
    }


def time_host():
    small_times, large_times = (
        measure_host_microseconds(create_native_calls(n) | create_deep_ep_calls(n))
        for n in (1, 128)
    )
    print(f"{'host time in us':40} {'1 token':>10} {'128 tokens':>10}")
    for name in small_times:
        print(f"{name:40} {small_times[name]:10.1f} {large_times[name]:10.1f}")


def create_thread_groups():
    ranks = ThreadRanks(RANK_COUNT)
    options = {"device": "cuda:0", "sms": SM_COUNT, "arena_bytes": 4 << 30, "timeout": 10}
    return ranks.run_on_all(lambda rank: ferry.Group(ranks.get_peers(rank), **options))


def time_round_trip(groups, streams, layout, token_count, step_count):
    set_count = 8 if token_count <= 128 else 1
    batches = [[create_batch(token_count) for _ in range(set_count)] for _ in groups]
    payloads = [[quantise_rows(x) for x, _, _ in rank_batches] for rank_batches in batches]
    capacity = (
        min(token_count, 16 + token_count * 3 // 4) * RANK_COUNT
        if layout == "rank"
        else token_count * 9 + 64
    )
    options = {"experts": EXPERT_COUNT, "layout": layout, "capacity": capacity}
    received, rows, sums = {}, {}, {}

    def dispatch(rank, step):
        key = rank, step % set_count
        fp8, scales = payloads[rank][step % set_count]
        _, indices, weights = batches[rank][step % set_count]
        received[key] = None  # so that the next dispatch reuses its memory
        received[key] = groups[rank].dispatch(fp8, indices, weights, scales=scales, **options)

    def combine(rank, step):
        key = rank, step % set_count
        sums[key] = None
        sums[key] = groups[rank].combine(rows[key], received[key].route)

    times = [measure_graph_microseconds(streams, step_count, dispatch)]
    for (rank, index), result in received.items():
        with groups[rank].arena():
            rows[rank, index] = torch.empty_like(result.rows, dtype=torch.bfloat16)
        rows[rank, index].copy_(result.rows)
    times.append(measure_graph_microseconds(streams, step_count, combine))
    for group in groups:
        group.synchronize()  # raises if a batch overflowed
    return times


def run_ferry_perf(path, layout):
    command = [path, "--ranks", str(RANK_COUNT), "--sms", str(SM_COUNT), "--layout", layout]
    command += ["--tokens", "1,16,128,4096", "--json", "--no-check"]
    return list(map(json.loads, subprocess.check_output(command, timeout=300).splitlines()))


def time_graphs(ferry_perf):
    results = {layout: run_ferry_perf(ferry_perf, layout) for layout in ("rank", "expert")}
    # One set of groups serves all cases: calls run slower for a while after gigabytes are freed.
    groups, streams = create_thread_groups(), [torch.cuda.Stream() for _ in range(RANK_COUNT)]
    print(f"\n{'graph time in us':18} {'Python':>17} {'ferry-perf':>17}  ratio of sums")
    for layout in results:
        for result in results[layout]:
            native_times = result["dispatch_us"], result["combine_us"]
            python_times = time_round_trip(
                groups, streams, layout, result["tokens"], result["iterations"]
            )
            columns = [
                f"{dispatch:7.1f} + {combine:7.1f}"
                for dispatch, combine in (python_times, native_times)
            ]
            print(
                f"by {layout:7} {result['tokens']:7}",
                *columns,
                f" {sum(python_times) / sum(native_times):.3f}",
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ferry_perf", help="the path of ferry-perf")
    path = parser.parse_args().ferry_perf
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"  # ranks wait for each other's streams
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    time_host()
    time_graphs(path)
