"""An expert-parallel layer from PyTorch's own operators, on the parameters of a ferry.nn.MoE.

It has the usual steps: a router, a sort by expert, all-to-all calls whose sizes the host reads, a
second sort of the received rows, and a weighted scatter. One rank copies instead of communicating.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single_autograd

import ferry

ROW_ALIGNMENT = 8  # of the grouped GEMM's backward pass


def select_experts(layer: ferry.nn.MoE, x: Tensor) -> tuple[Tensor, Tensor]:
    options, logits = layer.routing_options, layer.router(x).float()
    scores = logits.sigmoid() if options.get("scoring") == "sigmoid" else logits.softmax(1)
    keys = scores.detach() if layer.selection_bias is None else scores + layer.selection_bias
    if "group_count" in options:
        groups = keys.unflatten(1, (options["group_count"], -1))
        best_groups = groups.topk(2).values.sum(2).topk(options["topk_groups"]).indices
        is_excluded = torch.ones_like(groups[..., 0], dtype=torch.bool)
        is_excluded.scatter_(1, best_groups, False)
        keys = groups.masked_fill(is_excluded[..., None], -torch.inf).flatten(1)
    indices = keys.topk(layer.topk).indices
    weights = scores.gather(1, indices)
    return indices, options.get("scale", 1.0) * weights / weights.sum(1, keepdim=True)


def exchange_rows(rows: Tensor, recv_counts: list[int], send_counts: list[int]) -> Tensor:
    if len(recv_counts) == 1:
        return rows.clone()
    world = dist.distributed_c10d._get_default_group()
    received: Tensor = all_to_all_single_autograd(rows, recv_counts, send_counts, world)
    return received


def compute_row_positions(counts: Tensor, row_count: int, alignment: int) -> tuple[Tensor, Tensor]:
    """For [ranks, local experts] counts: each received row's index by expert, and the offsets."""
    segment_sizes = (counts.sum(0) + alignment - 1) // alignment * alignment
    offsets = torch.nn.functional.pad(segment_sizes.cumsum(0), (1, 0))
    first_positions = (offsets[:-1] + counts.cumsum(0) - counts).flatten()
    counts = counts.flatten()
    shifts = first_positions - (counts.cumsum(0) - counts)
    rows = torch.arange(row_count, device=counts.device)
    return rows + shifts.repeat_interleave(counts, output_size=row_count), offsets.int()


def run_baseline_layer(layer: ferry.nn.MoE, x: Tensor) -> Tensor:
    rank_count = layer.group.ranks
    indices, weights = select_experts(layer, x)
    entries = indices.flatten()
    order = entries.argsort(stable=True)
    tokens = order // layer.topk
    counts = entries.new_zeros(layer.expert_count).scatter_add_(0, entries, torch.ones_like(order))
    local_counts = counts.view(rank_count, -1).clone()
    if rank_count > 1:
        dist.all_to_all_single(local_counts, counts.view(rank_count, -1))
    send_counts, recv_counts = (
        torch.stack([counts.view(rank_count, -1), local_counts]).sum(2).tolist()
    )
    received = exchange_rows(x[tokens], recv_counts, send_counts)

    alignment = ROW_ALIGNMENT if torch.is_grad_enabled() else 1
    positions, offsets = compute_row_positions(local_counts, len(received), alignment)
    capacity = len(received) + (alignment - 1) * local_counts.shape[1]
    rows = received.new_zeros(capacity, x.shape[1]).index_copy_(0, positions, received)
    returned = exchange_rows(layer.experts(rows, offsets)[positions], send_counts, recv_counts)
    output = torch.zeros_like(x) if layer.shared_expert is None else layer.shared_expert(x)
    weighted = returned * weights.flatten()[order, None]
    return output.float().index_add_(0, tokens, weighted).to(x.dtype)
