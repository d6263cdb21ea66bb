"""All ranks' inputs, generated identically on each rank, and their expected results."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class GlobalBatch:
    """Values are small integers and weights are sixteenths, so that sums are exact in any order."""

    def __init__(
        self,
        rank,
        token_counts=None,
        hidden=256,
        topk=4,
        experts_per_rank=4,
        seed=0,
        dtype=torch.bfloat16,
    ):
        generator = torch.Generator().manual_seed(seed)
        self.rank, self.experts_per_rank = rank, experts_per_rank
        self.expert_count = experts_per_rank * rank.world_size
        self.token_counts = token_counts or [
            24 + 3 * src_rank for src_rank in range(rank.world_size)
        ]
        token_count = sum(self.token_counts)
        self.x = torch.randint(-3, 4, (token_count, hidden), generator=generator).to(dtype)
        self.indices = (
            torch.rand(token_count, self.expert_count, generator=generator).topk(topk).indices
        )
        self.indices[torch.rand(token_count, topk, generator=generator) < 0.15] = -1
        self.weights = torch.randint(1, 17, (token_count, topk), generator=generator) / 16
        self.src_ranks = torch.repeat_interleave(torch.tensor(self.token_counts))
        self.token_indices = torch.cat([torch.arange(count) for count in self.token_counts])

    def get_shard(self, tensor):
        return tensor.split(self.token_counts)[self.rank.index].to(self.rank.device)

    def get_inputs(self):
        return self.get_shard(self.x), self.get_shard(self.indices), self.get_shard(self.weights)

    def get_local_indices(self):
        local = self.indices - self.rank.index * self.experts_per_rank
        return torch.where((local >= 0) & (local < self.experts_per_rank), local, -1)

    def get_recv_tokens(self):
        """The global indices of the tokens that this rank receives."""
        return (self.get_local_indices() >= 0).any(1).nonzero().flatten()

    def get_expert_entries(self, local_expert):
        """The tokens that an expert receives, and their top-k positions."""
        return (self.get_local_indices() == local_expert).nonzero().unbind(1)

    def get_expert_counts(self):
        return [len(self.get_expert_entries(expert)[0]) for expert in range(self.experts_per_rank)]

    def get_token_in_rank(self):
        dst_ranks = self.indices // self.experts_per_rank
        return (dst_ranks[:, :, None] == torch.arange(self.rank.world_size)).any(1)

    def get_used_weights(self):
        return self.weights * (self.indices >= 0)

    def compute_weighted_sum(self):
        weight_sums = self.get_used_weights().sum(1, keepdim=True)
        return self.get_shard(self.x * weight_sums).to(self.x.dtype)


class ForbidKernels(TorchDispatchMode):
    """Fails on any PyTorch operator other than an allocation or a view."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator.is_view or "empty" in operator.name(), f"{operator} runs a kernel"
        return operator(*args, **(kwargs or {}))


def assert_equal(actual, expected):
    torch.testing.assert_close(actual.cpu(), torch.as_tensor(expected).cpu(), rtol=0, atol=0)


def copy_to_odd_offset(tensor):
    """A contiguous copy that begins one element into its storage."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def assert_near(actual, expected, tolerance):
    """Relative to the largest value, which is what rounding errors scale with."""
    scale = expected.abs().max().item() if expected.numel() else 0
    actual, expected = actual.detach().cpu().float(), expected.detach().cpu().float()
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale)
