"""Prints the error of combine in each format, as the table in docs/api.md.

    PYTHONPATH=build/site python tests/perf/combine_error.py

Eight CPU ranks, as threads, return rows of 7168 BF16 values by expert, for top-8 of 256 experts.
"""

import os

import torch
from thread_ranks import ThreadRanks

import ferry

RANK_COUNT, TOKEN_COUNT, HIDDEN, TOPK = 8, 64, 7168, 8


def measure_errors(peers, node_count):
    generator, errors = torch.Generator().manual_seed(peers.rank), []
    scores, indices = torch.randn(TOKEN_COUNT, 256, generator=generator).topk(TOPK)
    node_id = str(peers.rank * node_count // RANK_COUNT)
    with ferry.Group(peers, device="cpu", arena_bytes=0, node_id=node_id) as group:
        x = torch.zeros(TOKEN_COUNT, 8, dtype=torch.bfloat16)
        received = group.dispatch(x, indices, scores.softmax(-1), experts=256)
        rows = torch.randn(len(received.rows), HIDDEN, generator=generator).bfloat16()
        exact = group.combine(rows.float(), received.route)
        for quantize in None, "fp8", "mxfp8":
            result = group.combine(rows, received.route, quantize=quantize)
            errors.append(((result - exact).norm() / exact.norm()).item())
    return errors


def print_row(node_count):
    ranks = ThreadRanks(RANK_COUNT)
    errors = ranks.run_on_all(lambda rank: measure_errors(ranks.get_peers(rank), node_count))
    print(f"| {node_count} |", *(f"{mean:.2%} |" for mean in torch.tensor(errors).mean(0).tolist()))


if __name__ == "__main__":
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    print("| Nodes | BF16 | FP8 | MXFP8 |\n|---|---|---|---|")
    for node_count in 1, 2, 4:
        print_row(node_count)
