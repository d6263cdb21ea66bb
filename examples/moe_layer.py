"""Trains a small Mixture-of-Experts layer whose experts are spread over the ranks.

    torchrun --standalone --nproc-per-node 2 examples/moe_layer.py

It uses a GPU for each rank if there are any, and otherwise runs on CPUs.
"""

import argparse
import os

import torch
import torch.distributed as dist

# Optimizers import this. If that comes after init_process_group, it keeps the group alive, and
# Gloo's threads then sometimes abort the process as it exits.
import torch.distributed.nn
from torch import nn

import ferry


def train(group: ferry.Group, step_count: int) -> None:
    hidden, token_count = 64, 256
    torch.manual_seed(0)  # every rank starts with the same router, and the same task
    target_matrix = torch.randn(hidden, hidden, device=group.device) / hidden**0.5
    layer = ferry.nn.MoE(
        hidden, 2 * hidden, 4 * group.ranks, topk=2, group=group, device=group.device
    )
    optimizer = torch.optim.Adam(layer.parameters(), lr=1e-2)
    torch.manual_seed(1 + group.rank)
    for step in range(1, step_count + 1):
        x = torch.rand(token_count, hidden, device=group.device)
        loss = nn.functional.mse_loss(layer(x), torch.tanh(x @ target_matrix))
        optimizer.zero_grad()
        loss.backward()
        # Experts have already had the gradients of every rank's tokens; the router has not.
        dist.all_reduce(layer.router.weight.grad)
        optimizer.step()
        if group.rank == 0 and (step == 1 or step % 10 == 0):
            print(f"step {step}: loss {loss.item():.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--cpu", action="store_true", help="even if there are GPUs")
    options = parser.parse_args()

    on_gpus = torch.cuda.is_available() and not options.cpu
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    # NCCL requires a GPU for each rank. Ferry does not.
    shares_gpus = int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count()
    dist.init_process_group("nccl" if on_gpus and not shares_gpus else "gloo")
    with ferry.Group(device="cuda" if on_gpus else "cpu", arena_bytes=64 << 20) as group:
        train(group, options.steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
