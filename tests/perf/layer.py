"""Times ferry.nn.MoE beside a layer from PyTorch's own operators, with the same expert GEMMs.

Run it with torchrun, with one rank for each GPU. Without a GPU it uses the CPU, and small experts.
Times are those of the slowest rank, in eager mode, and include the host's time. "Outside" is the
same layer with no expert GEMMs: its routed experts return their input, and it has no shared one.
"""

import argparse
import copy
import functools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from layer_baseline import run_baseline_layer
from torch import Tensor

import ferry

MODELS: dict[str, dict[str, Any]] = {
    "deepseek-v3": {
        "hidden": 7168,
        "intermediate": 2048,
        "shared_intermediate": 2048,
        "experts": 256,
        "topk": 8,
        "scoring": "sigmoid",
        "selection_bias": True,
        "group_count": 8,
        "topk_groups": 4,
        "scale": 2.5,
    },
    "qwen3": {"hidden": 2048, "intermediate": 768, "experts": 128, "topk": 8},
    "gpt-oss": {
        "hidden": 2880,
        "intermediate": 2880,
        "experts": 128,
        "topk": 4,
        "router_bias": True,
    },
}
CPU_INTERMEDIATE = 8
Layer = Callable[[Tensor], Tensor]


class IdentityExperts(torch.nn.Module):
    def __init__(self, local_experts: range) -> None:
        super().__init__()
        self.local_experts = local_experts

    def forward(self, rows: Tensor, offsets: Tensor) -> Tensor:
        return rows


def remove_expert_gemms(layer: ferry.nn.MoE) -> ferry.nn.MoE:
    replacements = {
        id(layer.experts): IdentityExperts(layer.experts.local_experts),
        id(layer.shared_expert): None,
    }
    return copy.deepcopy(layer, replacements)


def time_step_us(step: Callable[[], object], device: torch.device, duration_s: float) -> float:
    """The median of five loops, which together take about `duration_s`."""

    def time_loop(step_count: int) -> float:
        dist.barrier()
        start_s = time.perf_counter()
        for _ in range(step_count):
            step()
        if device.type == "cuda":
            torch.cuda.synchronize()
        elapsed_s = torch.tensor(time.perf_counter() - start_s, device=device)
        dist.all_reduce(elapsed_s, dist.ReduceOp.MAX)
        return elapsed_s.item() / step_count

    time_loop(1)
    step_count = max(1, int(duration_s / 5 / time_loop(1)))
    return 1e6 * statistics.median(time_loop(step_count) for _ in range(5))


def run_step(function: Layer, layer: ferry.nn.MoE, x: Tensor, has_backward: bool) -> None:
    with torch.set_grad_enabled(has_backward):
        output = function(x)
    if has_backward:
        torch.autograd.grad(output, [x, *layer.parameters()], x.detach())


@torch.no_grad()
def check_outputs(layer: ferry.nn.MoE, x: Tensor) -> None:
    """The baseline rounds its logits to BF16, which changes some tokens' experts."""
    actual, expected = layer(x).float(), run_baseline_layer(layer, x).float()
    error = ((actual - expected).norm(dim=1) / expected.norm(dim=1)).median().item()
    if not error < 0.02:
        raise SystemExit(f"the layers' outputs differ by a median relative error of {error:.3f}")


def measure_model(name: str, group: ferry.Group, options: argparse.Namespace) -> None:
    arguments, device = dict(MODELS[name]), group.device
    if arguments["experts"] % group.ranks:
        raise SystemExit(f"{name} has {arguments['experts']} experts, for {group.ranks} ranks")
    if device.type == "cpu":
        arguments |= {key: CPU_INTERMEDIATE for key in arguments if key.endswith("intermediate")}
    torch.manual_seed(0)
    whole_layer = ferry.nn.MoE(**arguments, group=group, device=device, dtype=torch.bfloat16)
    layers = whole_layer, remove_expert_gemms(whole_layer)
    torch.manual_seed(1 + group.rank)
    create_tokens = functools.partial(torch.randn, device=device, dtype=torch.bfloat16)
    check_outputs(whole_layer, create_tokens(32, arguments["hidden"]))
    for token_count in options.tokens:
        x = create_tokens(token_count, arguments["hidden"], requires_grad=True)
        for has_backward in False, True:
            cells = []
            for layer in layers:
                # Twice the mean, and at least 256 rows, covers random routing.
                row_count = token_count * layer.topk
                layer.capacity = min(max(2 * row_count, 256), group.ranks * row_count)
                baseline_us, ferry_us = (
                    time_step_us(
                        functools.partial(run_step, function, layer, x, has_backward),
                        device,
                        options.seconds,
                    )
                    for function in (functools.partial(run_baseline_layer, layer), layer)
                )
                cells.append(f"{baseline_us:11.0f} {ferry_us:11.0f} {ferry_us / baseline_us:6.2f}")
            group.synchronize()
            if group.rank == 0:
                passes = "both" if has_backward else "forward"
                print(f"{name:12} {token_count:6} {passes:>8}", *cells, flush=True)


def main() -> None:
    on_gpus = torch.cuda.is_available()
    default_tokens = [1, 16, 128, 1024, 8192] if on_gpus else [1, 16, 128]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, nargs="+", default=list(MODELS))
    parser.add_argument("--tokens", type=int, nargs="+", default=default_tokens, help="of a rank")
    parser.add_argument("--seconds", type=float, default=0.2, help="of each measurement")
    options = parser.parse_args()
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    with ferry.Group() as group:
        if group.rank == 0:
            device_name = torch.cuda.get_device_name() if on_gpus else "the CPU"
            print(f"# {group.ranks} ranks on {device_name}; microseconds")
            print(f"#{'':27} {' whole layer ':-^30} {' outside the expert GEMMs ':-^30}")
            print(f"{'# model':12} tokens   passes", *["   baseline       Ferry  ratio"] * 2)
        for name in options.model:
            measure_model(name, group, options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
