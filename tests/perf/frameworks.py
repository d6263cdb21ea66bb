"""Times and checks each framework's calls through the DeepEP drop-in, for each model.

Ranks are threads that share one GPU, or the CPU. A time is the median microseconds of one
iteration on the slowest rank: a dispatch and a combine, and in training their backward passes.
On a GPU, calls that a framework captures run in a graph. The other times include Python's, for
which the ranks' threads contend. The exit status is 1 after a mismatch.
"""

import argparse
import contextlib
import json
import os
import statistics
import sys
import time
from pathlib import Path

import torch
from framework_patterns import PATTERNS, Batch, run_backward
from sweep import MODELS
from thread_ranks import ThreadRanks, measure_graph_microseconds

from ferry import deep_ep

TOKEN_COUNTS = 1, 3, 7, 24, 50, 96, 200
SAMPLE_COUNT = 5


class RankState:
    """One rank's tensors in one measurement."""

    def __init__(self, case, rank, token_count):
        self.pattern, self.rank, self.buffer = case.pattern, rank, case.buffers[rank]
        self.max_token_count = case.max_token_count
        self.batch = Batch(case.model, token_count, case.device, seed=rank)
        self.received = self.expert_rows = self.combined = self.gradients = None

    def dispatch(self):
        self.received = None  # so that this dispatch can reuse the memory
        self.received = self.pattern.dispatch(self.buffer, self.batch, self.max_token_count)

    def run_experts(self):
        self.expert_rows = None
        self.expert_rows = self.pattern.run_experts(self.rank, self.received)

    def combine(self):
        self.combined = self.pattern.combine(
            self.buffer, self.batch, self.received, self.expert_rows
        )

    def run_iteration(self):
        """Routing is constant, so the experts' earlier output is still valid."""
        self.dispatch()
        self.combine()
        if self.pattern.has_backward:
            self.gradients = run_backward(self.buffer, self.batch, self.received)

    def count_mismatches(self, rank_count):
        pattern, batch = self.pattern, self.batch
        expected = batch.compute_expected(rank_count, pattern.is_by_expert, pattern.is_weighted)
        pairs = [(self.combined, expected)]
        if pattern.has_backward:
            expected = batch.compute_expected(rank_count, pattern.is_by_expert, has_gain=False)
            pairs += zip(self.gradients, (expected, batch.weights), strict=True)
        return sum(int((actual != expected).sum()) for actual, expected in pairs)


class Case:
    """One pattern and model. As in a framework, one buffer serves every token count."""

    def __init__(self, ranks, streams, pattern, model, max_token_count):
        self.ranks, self.streams, self.pattern, self.model = ranks, streams, pattern, model
        self.max_token_count = max_token_count
        self.device = "cuda" if streams else "cpu"
        self.uses_graph = bool(streams) and pattern.is_capturable
        self.buffers = ranks.run_on_all(
            lambda rank: pattern.create_buffer(ranks.get_peers(rank), model, max_token_count)
        )

    def destroy(self):
        for buffer in self.buffers:
            buffer.destroy()

    def run_step(self, states, step):
        """Returns the slowest rank's microseconds. Every rank is idle before and after, since
        PyTorch's allocations can wait for a peer's running kernel."""

        def run_rank(rank):
            stream = self.streams[rank] if self.streams else None
            with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
                self.ranks.barrier.wait()
                start = time.perf_counter()
                step(states[rank])
                self.buffers[rank].synchronize()
                return (time.perf_counter() - start) * 1e6

        if self.streams:
            torch.cuda.synchronize()
        return max(self.ranks.run_on_all(run_rank))

    def time_iterations(self, states, iteration_count):
        if self.uses_graph:
            return measure_graph_microseconds(
                self.streams, iteration_count, lambda rank, _: states[rank].run_iteration()
            )

        def run_iterations(state):
            for _ in range(iteration_count):
                state.run_iteration()

        samples = [self.run_step(states, run_iterations) for _ in range(SAMPLE_COUNT)]
        return statistics.median(samples) / iteration_count

    def measure(self, token_count, iteration_count):
        """Returns microseconds and mismatched elements."""
        rank_count = self.ranks.rank_count
        states = [RankState(self, rank, token_count) for rank in range(rank_count)]
        for step in (RankState.dispatch, RankState.run_experts, RankState.run_iteration):
            self.run_step(states, step)
        microseconds = self.time_iterations(states, iteration_count)
        mismatch_count = sum(state.count_mismatches(rank_count) for state in states)
        # The rows of the last timed dispatch are checked through the experts and another combine.
        for step in (RankState.run_experts, RankState.combine):
            self.run_step(states, step)
        mismatch_count += sum(state.count_mismatches(rank_count) for state in states)
        return microseconds, mismatch_count


def parse_positive_integer(text):
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def parse_token_counts(text):
    return [parse_positive_integer(item) for item in text.split(",")]


def parse_arguments():
    has_gpu = torch.cuda.is_available() and os.environ.get("FERRY_BACKEND") != "host"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pattern", default="", help="run the patterns whose names have this text")
    parser.add_argument("--model", default="", help="run the models whose names have this text")
    parser.add_argument(
        "--tokens", type=parse_token_counts, default=TOKEN_COUNTS, help="of each rank: N[,N...]"
    )
    parser.add_argument("--ranks", type=parse_positive_integer, default=8 if has_gpu else 2)
    parser.add_argument(
        "--iterations", type=parse_positive_integer, default=12 if has_gpu else 2, help="per sample"
    )
    parser.add_argument("--out", type=Path, default=os.devnull, help="JSON output file")
    arguments = parser.parse_args()
    arguments.has_gpu = has_gpu
    for option, table in (("pattern", PATTERNS), ("model", MODELS)):
        text = getattr(arguments, option)
        names = [name for name in table if text.lower() in name.lower()]
        if not names:
            parser.error(f"--{option} is {text!r}; it must be part of one of: {', '.join(table)}")
        setattr(arguments, f"{option}_names", names)
    for name in arguments.model_names:
        if MODELS[name][1] % arguments.ranks:
            parser.error(f"--ranks is {arguments.ranks}, but {name} has {MODELS[name][1]} experts")
    return arguments


def create_streams(rank_count):
    """Also divides the GPU's SMs, since the kernels of all ranks must be resident at once."""
    sm_count = torch.cuda.get_device_properties().multi_processor_count // rank_count
    deep_ep.Buffer.set_num_sms(min(sm_count, deep_ep.Buffer.num_sms))
    return [torch.cuda.Stream() for _ in range(rank_count)]


def measure_case(case, names, arguments, output_file):
    """Prints one line, and returns the mismatch count."""
    total_mismatch_count = 0
    print(f"{names['model']:20}", end="")
    for token_count in arguments.tokens:
        microseconds, mismatch_count = case.measure(token_count, arguments.iterations)
        total_mismatch_count += mismatch_count
        print(f"{microseconds:10.1f}", end="", flush=True)
        row = {"tokens": token_count, "round_trip_us": round(microseconds, 2)}
        row |= {"wrong": mismatch_count, "graph": case.uses_graph, "ranks": arguments.ranks}
        print(json.dumps(names | row), file=output_file, flush=True)
    print(f"{total_mismatch_count:8}")
    return total_mismatch_count


def main():
    # Ranks wait for each other's streams, and a lazy module load can wait for a running kernel.
    os.environ.update(CUDA_DEVICE_MAX_CONNECTIONS="32", CUDA_MODULE_LOADING="EAGER")
    arguments = parse_arguments()
    torch.set_num_threads(1)  # PyTorch's idle threads spin, and would delay the ranks
    ranks = ThreadRanks(arguments.ranks)
    streams = create_streams(arguments.ranks) if arguments.has_gpu else []
    device_name = torch.cuda.get_device_name() if streams else "the CPU"
    print(
        f"Microseconds per iteration, by tokens per rank: {arguments.ranks} ranks on {device_name}"
    )
    mismatch_count = 0
    with arguments.out.open("w") as output_file:
        for pattern_name in arguments.pattern_names:
            pattern = PATTERNS[pattern_name]
            print(f"\n{pattern_name}, {'graph' if streams and pattern.is_capturable else 'eager'}")
            print(" " * 20, *(f"{count:10}" for count in arguments.tokens), "  #wrong", sep="")
            for model_name in arguments.model_names:
                case = Case(ranks, streams, pattern, MODELS[model_name], max(arguments.tokens))
                names = {"pattern": pattern_name, "model": model_name, "device": device_name}
                mismatch_count += measure_case(case, names, arguments, output_file)
                case.destroy()
    return mismatch_count != 0


if __name__ == "__main__":
    sys.exit(main())
