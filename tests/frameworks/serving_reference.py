"""Gated experts for every rank's tokens, and their one-process result."""

import torch
from reference import GlobalBatch, assert_near
from torch.nn.functional import silu

MAX_TOKENS, TOPK, LOCAL_EXPERT_COUNT, INTERMEDIATE = 128, 4, 4, 128


def apply_activation(gate_up):
    gate, up = gate_up.float().chunk(2, -1)
    return silu(gate) * up


def dequantize(rows, scales):
    """One scale for 128 values: an FP32 one, or an exponent byte of an int32."""
    if scales is None:
        return rows.float()
    if scales.dtype == torch.int32:
        exponents = scales[..., None] >> torch.arange(0, 32, 8) & 255
        scales = 2.0 ** (exponents.flatten(-2) - 127)
    return rows.float() * scales.repeat_interleave(128, -1)


class ServingBatch(GlobalBatch):
    def __init__(self, rank, hidden, has_idle_rank=False):
        token_counts = [0] + [9] * (rank.world_size - 1) if has_idle_rank else None
        super().__init__(rank, token_counts, hidden, TOPK, LOCAL_EXPERT_COUNT)
        torch.manual_seed(0)
        self.x = torch.randn_like(self.x) * (1 + torch.arange(hidden) // 128 % 4).bfloat16()
        self.w13 = torch.randn(self.expert_count, 2 * INTERMEDIATE, hidden).bfloat16() / 64
        self.w2 = torch.randn(self.expert_count, hidden, INTERMEDIATE).bfloat16() / 8
        self.first_expert = rank.index * LOCAL_EXPERT_COUNT
        self.local_w13 = self.w13.chunk(rank.world_size)[rank.index]
        self.local_w2 = self.w2.chunk(rank.world_size)[rank.index]

    def run_expert(self, expert, rows):
        return (
            apply_activation(rows.float() @ self.w13[expert].float().T) @ self.w2[expert].float().T
        )

    def sum_experts(self, rows, indices, weights, experts):
        """The weighted sum of each row's entries that name one of `experts`."""
        output = torch.zeros(rows.shape)
        for expert in experts:
            row_indices, columns = (indices == expert).nonzero().unbind(1)
            expert_output = self.run_expert(expert, rows[row_indices])
            output[row_indices] += weights[row_indices, columns, None] * expert_output
        return output.bfloat16()

    def sum_local_experts(self, rows, indices, weights):
        experts = range(self.first_expert, self.first_expert + LOCAL_EXPERT_COUNT)
        return self.sum_experts(rows, indices, weights, experts)

    def run_masked_experts(self, rows, counts):
        """`rows` is `[local experts, capacity, hidden]`. Rows past the counts become NaN."""
        output = torch.full(rows.shape, torch.nan, dtype=torch.bfloat16)
        for index, count in enumerate(counts.tolist()):
            output[index, :count] = self.run_expert(self.first_expert + index, rows[index, :count])
        return output

    def check_output(self, output, is_fp8=False):
        expected = self.sum_experts(*self.get_inputs(), range(self.expert_count))
        assert_near(output, expected, 8e-2 if is_fp8 else 2e-2)
