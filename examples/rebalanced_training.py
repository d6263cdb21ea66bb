"""Trains a Mixture-of-Experts layer, and rebalances its experts over the ranks as it trains.

    torchrun --standalone --nproc-per-node 2 examples/rebalanced_training.py

Parameters and optimizer state stay on each expert's owner. Every step copies the weights to the
experts' slots, and the backward pass adds the slots' gradients on the owner again.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.distributed.nn  # must precede init_process_group; see moe_layer.py
from torch import Tensor, nn

import ferry

HIDDEN, TOKEN_COUNT, TOPK, EXPERTS_PER_RANK = 32, 256, 2, 4


class MoE(nn.Module):
    def __init__(self, group: ferry.Group) -> None:
        super().__init__()
        expert_count = EXPERTS_PER_RANK * group.ranks
        self.group = group
        self.placement = ferry.Placement(group, expert_count, slots=expert_count + group.ranks)
        self.router = nn.Linear(HIDDEN, expert_count)
        with torch.no_grad():  # the first experts are the most popular
            self.router.bias.copy_(torch.linspace(1, -1, expert_count))
        owned = group.local_experts(expert_count)
        matrices = torch.randn(expert_count, 2, HIDDEN, HIDDEN) / HIDDEN**0.5
        self.matrices = nn.Parameter(matrices[owned.start : owned.stop].clone())
        self.loads = torch.zeros(expert_count, dtype=torch.int64, device=group.device)
        self.row_count = 0

    def forward(self, x: Tensor) -> Tensor:
        scores, indices = self.router(x).topk(TOPK)
        self.loads += indices.flatten().bincount(minlength=len(self.loads))
        received = self.group.dispatch(
            x, indices, scores.softmax(-1), experts=len(self.loads), placement=self.placement
        )
        self.row_count = len(received.rows)
        segments = received.rows.split(received.counts.tolist())
        slot_matrices = self.placement.replicate(self.matrices)
        results = [
            nn.functional.gelu(rows @ up) @ down
            for rows, (up, down) in zip(segments, slot_matrices, strict=True)
        ]
        return self.group.combine(torch.cat(results), received.route, single_reduction=True)

    def rebalance(self) -> None:
        dist.all_reduce(self.loads)
        self.placement.rebalance(self.loads)
        self.loads.zero_()


def train(group: ferry.Group, step_count: int, interval: int) -> MoE:
    """Rebalances after every `interval` steps."""
    torch.manual_seed(0)  # every rank starts with the same model, and the same task
    target_matrix = torch.randn(HIDDEN, HIDDEN, device=group.device) / HIDDEN**0.5
    layer = MoE(group).to(group.device)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.5, momentum=0.9)
    torch.manual_seed(1 + group.rank)
    for step in range(1, step_count + 1):
        x = torch.randn(TOKEN_COUNT, HIDDEN, device=group.device)
        loss = nn.functional.mse_loss(layer(x), torch.tanh(x @ target_matrix))
        optimizer.zero_grad()
        loss.backward()
        for parameter in layer.router.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()
        if step % interval == 0:
            max_row_count = torch.tensor(layer.row_count, device=group.device)
            dist.all_reduce(max_row_count, dist.ReduceOp.MAX)
            imbalance = max_row_count.item() / (TOKEN_COUNT * TOPK)
            if group.rank == 0:
                print(
                    f"step {step}: loss {loss.item():.4f}, busiest rank {imbalance:.2f}x the mean"
                )
            layer.rebalance()
    return layer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--interval", type=int, default=10, help="steps between rebalancings")
    options = parser.parse_args()

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    with ferry.Group(device="cuda" if on_gpus else "cpu", arena_bytes=64 << 20) as group:
        train(group, options.steps, options.interval)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
