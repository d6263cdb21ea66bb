"""The DeepEP calls of each framework, as one rank makes them.

Every expert multiplies its rows by a gain that depends on its rank. Token values, scales and
weights are powers of two, so every sum is exact in BF16 and outputs must equal the expected ones.
"""

from dataclasses import dataclass

import torch

from ferry import deep_ep

SCALE_BLOCK_SIZE = 128


def get_expert_gain(rank):
    return 1 + rank % 4


def dequantize_rows(rows, scales):
    """Returns FP32."""
    if scales is None:
        return rows.float()
    return rows.float() * scales.repeat_interleave(SCALE_BLOCK_SIZE, -1)[..., : rows.shape[-1]]


def split_payload(payload):
    return payload if isinstance(payload, tuple) else (payload, None)


class Batch:
    """One rank's inputs."""

    def __init__(self, model, token_count, device, seed):
        hidden, self.expert_count, topk = model
        generator = torch.Generator().manual_seed(seed)

        def sample_values(values, *sizes):
            choices = torch.randint(len(values), sizes, generator=generator)
            return torch.tensor(values)[choices].to(device)

        rows = sample_values([-4.0, -2.0, -1.0, 1.0, 2.0, 4.0], token_count, hidden)
        scales = sample_values([1.0, 2.0], token_count, -(-hidden // SCALE_BLOCK_SIZE))
        self.fp8_tokens = rows.to(torch.float8_e4m3fn), scales
        self.tokens = dequantize_rows(rows, scales).bfloat16()
        scores = torch.rand(token_count, self.expert_count, generator=generator)
        self.indices = scores.topk(topk).indices.to(device)
        self.weights = sample_values([0.5, 1.0], token_count, topk)

    def compute_expected(self, rank_count, is_by_expert, is_weighted=False, has_gain=True):
        dst_ranks = self.indices // (self.expert_count // rank_count)
        gains = self.weights if is_weighted else torch.ones_like(self.weights)
        if has_gain:
            gains = gains * get_expert_gain(dst_ranks)
        if not is_by_expert:
            gains = gains.new_zeros(len(gains), rank_count).scatter(1, dst_ranks, gains)
        return self.tokens * gains.sum(1, keepdim=True)


@dataclass(frozen=True)
class Pattern:
    """`dispatch` returns the received payload first, and `combine` the combined tokens."""

    is_by_expert = is_weighted = has_backward = False
    is_capturable = True

    def run_experts(self, rank, received):
        return (dequantize_rows(*split_payload(received[0])) * get_expert_gain(rank)).bfloat16()


@dataclass(frozen=True)
class LowLatency(Pattern):
    has_combine_hook: bool = False
    passes_output: bool = False

    is_by_expert = is_weighted = True

    def create_buffer(self, peers, model, max_token_count):
        hidden, expert_count, _ = model
        byte_count = deep_ep.Buffer.get_low_latency_rdma_size_hint(
            max_token_count, hidden, peers.ranks, expert_count
        )
        return deep_ep.Buffer(peers, 0, byte_count, low_latency_mode=True)

    def dispatch(self, buffer, batch, max_token_count):
        payload, counts, handle, _, hook = buffer.low_latency_dispatch(
            batch.tokens, batch.indices, max_token_count, batch.expert_count, return_recv_hook=True
        )
        hook()
        return payload, counts, handle

    def run_experts(self, rank, received):
        """Reads only the valid rows, which are few of the capacity."""
        (rows, scales), counts, _ = received
        outputs = torch.empty_like(rows, dtype=torch.bfloat16)
        for expert, count in enumerate(counts.tolist()):
            payload = rows[expert, :count], scales[expert, :count]
            outputs[expert, :count] = super().run_experts(rank, (payload,))
        return outputs

    def combine(self, buffer, batch, received, expert_rows):
        tokens, _, hook = buffer.low_latency_combine(
            expert_rows,
            batch.indices,
            batch.weights,
            received[-1],
            return_recv_hook=self.has_combine_hook,
            out=torch.empty_like(batch.tokens) if self.passes_output else None,
        )
        if hook:
            hook()
        return tokens


@dataclass(frozen=True)
class Normal(Pattern):
    """DeepEP V1's high-throughput calls, in which the host waits for the counts."""

    alignment: int = 1
    has_backward: bool = False

    is_capturable = False

    def create_buffer(self, peers, model, max_token_count):
        config = deep_ep.Buffer.get_dispatch_config(peers.ranks)
        return deep_ep.Buffer(peers, config.get_nvl_buffer_size_hint(2 * model[0], peers.ranks))

    def dispatch(self, buffer, batch, max_token_count):
        per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(
            batch.indices, batch.expert_count
        )
        payload, _, weights, _, handle, _ = buffer.dispatch(
            batch.tokens if self.has_backward else batch.fp8_tokens,
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=per_node,
            is_token_in_rank=in_rank,
            num_tokens_per_expert=per_expert,
            topk_idx=batch.indices,
            topk_weights=batch.weights,
            expert_alignment=self.alignment,
        )
        return payload, weights, handle

    def combine(self, buffer, batch, received, expert_rows):
        return buffer.combine(expert_rows, received[-1])[0]


@dataclass(frozen=True)
class Elastic(Pattern):
    """DeepEP V2's calls."""

    is_by_expert: bool = False
    is_capturable: bool = True  # otherwise the host waits for the counts
    has_backward: bool = False
    alignment: int = 1
    uses_fp8: bool = True
    has_scale_columns: bool = False
    allows_multiple_reduction: bool = True
    has_per_call_bound: bool = False
    has_async_combine: bool = False

    def create_buffer(self, peers, model, max_token_count):
        return deep_ep.ElasticBuffer(
            peers,
            num_max_tokens_per_rank=max_token_count,
            hidden=model[0],
            num_topk=model[2],
            use_fp8_dispatch=self.uses_fp8,
            allow_multiple_reduction=self.allows_multiple_reduction,
        )

    def dispatch(self, buffer, batch, max_token_count):
        payload, _, weights, handle, _ = buffer.dispatch(
            batch.fp8_tokens if self.uses_fp8 else batch.tokens,
            batch.indices,
            batch.weights,
            num_experts=batch.expert_count,
            num_max_tokens_per_rank=len(batch.tokens) if self.has_per_call_bound else None,
            expert_alignment=self.alignment,
            do_cpu_sync=not self.is_capturable,
            do_expand=self.is_by_expert,
            use_tma_aligned_col_major_sf=self.has_scale_columns,
        )
        return payload, weights, handle

    def combine(self, buffer, batch, received, expert_rows):
        tokens, _, event = buffer.combine(
            expert_rows, received[-1], async_with_compute_stream=self.has_async_combine
        )
        if self.has_async_combine:
            event.current_stream_wait()
        return tokens


def run_backward(buffer, batch, received):
    """Both buffer classes have these calls. Returns the gradients of tokens and weights."""
    _, row_weights, handle = received
    row_gradients = buffer.dispatch(batch.tokens, handle=handle)[0]
    return buffer.combine(row_gradients, handle, topk_weights=row_weights)[:2]


VLLM_V2 = {"allows_multiple_reduction": False, "has_per_call_bound": True}
SGLANG_V2 = {"alignment": 128, "has_scale_columns": True}
TORCHTITAN = {"uses_fp8": False, "has_async_combine": True}
PATTERNS = {
    "vLLM low-latency": LowLatency(passes_output=True),
    "vLLM low-latency overlap": LowLatency(has_combine_hook=True, passes_output=True),
    "vLLM normal": Normal(),
    "vLLM V2 decode": Elastic(**VLLM_V2),
    "vLLM V2 expanded decode": Elastic(is_by_expert=True, alignment=128, **VLLM_V2),
    "vLLM V2 prefill": Elastic(is_by_expert=True, is_capturable=False, alignment=128, **VLLM_V2),
    "SGLang low-latency": LowLatency(has_combine_hook=True),
    "SGLang normal": Normal(alignment=128),
    "SGLang V2 decode": Elastic(is_by_expert=True, **SGLANG_V2),
    "SGLang V2 prefill": Elastic(is_capturable=False, **SGLANG_V2),
    "Megatron training": Normal(has_backward=True),
    "torchtitan training": Elastic(is_capturable=False, has_backward=True, **TORCHTITAN),
    "torchtitan inference": Elastic(is_by_expert=True, **TORCHTITAN),
}
