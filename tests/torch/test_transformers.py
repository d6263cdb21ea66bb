"""Small models of transformers with Ferry as their expert parallelism, against one process."""

import os
import subprocess
import sys
import tempfile

import pytest
import torch
import torch.distributed as dist
from process_pool import on_ranks
from reference import assert_near
from torch.distributed.tensor import DTensor

import ferry

pytest.importorskip("transformers", minversion="5.27")

VOCABULARY_SIZE = 96
COMMON_CONFIG = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "initializer_range": 0.3,
}
MODEL_CONFIGS = {
    "qwen3_moe": {"num_experts": 8, "head_dim": 8},
    "deepseek_v3": {
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
}


def load_models(rank, model_type, **parallelism):
    """Returns a model of one process, and the same weights spread over the ranks."""
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    from ferry.integrations.transformers import register

    os.environ["LOCAL_RANK"] = str(torch.device(rank.device).index or 0)
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **COMMON_CONFIG, **MODEL_CONFIGS[model_type])
    reference = AutoModelForCausalLM.from_config(config)
    distributed_config = DistributedConfig(
        **parallelism, ep_size=rank.world_size, ep_implementation=register(arena_bytes=64 << 20)
    )
    with tempfile.TemporaryDirectory() as directory:
        directories = [directory]
        dist.broadcast_object_list(directories, 0, rank.gloo, torch.device("cpu"))
        reference.save_pretrained(directories[0])
        rank.barrier()
        model = AutoModelForCausalLM.from_pretrained(
            directories[0], distributed_config=distributed_config
        )
        rank.barrier()
    return reference.to(rank.device), model


def count_sent_bytes():
    groups = [group for group in ferry.group._shared_groups.values() if group._endpoint.handle]
    return sum(group.counters(peer).sent_bytes for group in groups for peer in range(group.ranks))


def create_tokens(rank, *sizes):
    generator = torch.Generator().manual_seed(1)
    return torch.randint(VOCABULARY_SIZE, sizes, generator=generator).to(rank.device)


@pytest.mark.parametrize("model_type", MODEL_CONFIGS)
@on_ranks("2", "4")
def test_training_under_fsdp(rank, model_type):
    reference, model = load_models(rank, model_type, fsdp_size=rank.world_size)
    if model_type == "deepseek_v3":  # in one layer, only rank 0 receives rows
        for candidate in reference, model:
            candidate.model.layers[1].mlp.gate.e_score_correction_bias[:2] = 10
    tokens, initial_bytes = create_tokens(rank, rank.world_size, 9), count_sent_bytes()
    reference.train()(tokens).logits.square().mean().backward()
    model.train()(tokens[rank.index, None]).logits.square().mean().backward()
    assert count_sent_bytes() > initial_bytes
    for name, parameter in model.named_parameters():
        gradient = parameter.grad
        gradient = gradient.full_tensor() if isinstance(gradient, DTensor) else gradient
        assert_near(gradient, reference.get_parameter(name).grad, 1e-4)


@pytest.mark.parametrize("model_type", MODEL_CONFIGS)
@on_ranks("2", "4")
def test_decoding_a_shared_batch(rank, model_type):
    reference, model = load_models(rank, model_type, tp_size=rank.world_size)
    prompt, initial_bytes = create_tokens(rank, 1, 5), count_sent_bytes()
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    actual, expected = (
        torch.stack(candidate.eval().generate(prompt, do_sample=False, **options).logits)
        for candidate in (model, reference)
    )
    assert count_sent_bytes() > initial_bytes
    assert_near(actual, expected, 1e-4)


def test_importing_ferry_imports_no_framework():
    """Neither do the plugins of SGLang and vLLM, unless they are enabled."""
    script = """
import sys
from importlib.metadata import entry_points

for group in "sglang.srt.plugins", "vllm.general_plugins":
    entry_points(group=group)["ferry"].load()()
assert not sys.modules.keys() & {"megatron", "sglang", "torchtitan", "transformers", "vllm"}
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
