"""The dispatchers that SGLang's `create_moe_dispatcher` returns, against one process."""

import contextlib
import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from cpu_stubs import mock_unused_packages, on_cpu_ranks, replace_cuda_with_cpu
from serving_reference import LOCAL_EXPERT_COUNT, TOPK, ServingBatch, apply_activation, dequantize

HIDDEN = 512


def run_contiguous_gemm(rows, weights, output, experts):
    for expert, weight in enumerate(weights):
        output[experts == expert] = (rows[experts == expert].float() @ weight.float().T).bfloat16()


def run_masked_gemm(rows, weights, output, counts, expected_count):
    output.fill_(torch.nan)
    for expert, count in enumerate(counts.tolist()):
        output[expert, :count] = rows[expert, :count].float() @ weights[expert].float().T


def run_activation(gate_up, output, *arguments, **named_arguments):
    output.copy_(apply_activation(gate_up))


def get_expert_rows(ends, alignment):
    starts = [0, *(-(-ends[:-1] // alignment) * alignment).tolist()]
    return [range(start, end) for start, end in zip(starts, ends.tolist(), strict=True)]


def copy_to_masked_layout(rows, scales, ends, expert_count, capacity, alignment):
    output = rows.new_empty((expert_count, capacity, rows.shape[1]))
    expert_rows = get_expert_rows(ends, alignment)
    for expert, row_range in enumerate(expert_rows):
        output[expert, : len(row_range)] = rows[row_range]
    return output, None, torch.tensor([len(row_range) for row_range in expert_rows])


def copy_from_masked_layout(rows, ends, capacity, alignment, topk_weights):
    output = rows.new_empty((capacity, rows.shape[2]))
    for expert, row_range in enumerate(get_expert_rows(ends, alignment)):
        weighted_rows = rows[expert, : len(row_range)] * topk_weights[row_range, None]
        output[row_range] = weighted_rows.bfloat16()
    return output


def scatter_rows(rows, _, indices, padded_counts, *arguments, **named_arguments):
    output, _, output_experts, output_rows = arguments[2:]
    output_experts.fill_(-1)
    for expert, end in enumerate(padded_counts.cumsum(0)):
        tokens, columns = (indices == expert).nonzero().unbind(1)
        expert_rows = end - padded_counts[expert] + torch.arange(len(tokens))
        output[expert_rows], output_experts[expert_rows] = rows[tokens], expert
        output_rows[tokens, columns] = expert_rows


def gather_rows(rows, indices, weights, entry_rows, output, **named_arguments):
    weighted_rows = rows[entry_rows.where(indices >= 0, 0)] * weights[..., None]
    output.copy_(weighted_rows.where(indices[..., None] >= 0, 0).sum(1))


@contextlib.contextmanager
def configure_sglang(rank, backend, is_prefill, uses_plugin=False, uses_ue8m0=False):
    """Replaces the engine's state, DeepGEMM, and kernels that Triton cannot interpret."""
    mock_unused_packages()
    sys.modules["vllm"] = None  # SGLang uses its kernels if it can be imported
    from sglang.kernels.ops.moe import ep_moe_kernels
    from sglang.srt import plugins, runtime_context
    from sglang.srt.layers import deep_gemm_wrapper
    from sglang.srt.layers.dp_attention import set_is_extend_in_batch
    from sglang.srt.layers.moe import utils
    from sglang.srt.layers.moe.fused_moe_triton import layer
    from sglang.srt.layers.moe.moe_runner import deep_gemm

    tp_group = SimpleNamespace(device_group=dist.group.WORLD, cpu_group=None)
    server_args = runtime_context.get_context().override_server_args(
        moe_a2a_backend=backend, moe_runner_backend="deep_gemm", deepep_v2_mode="hybrid"
    )
    with contextlib.ExitStack() as stack:
        for context in (
            server_args,
            runtime_context.get_parallel().override(tp_group=tp_group),
            mock.patch.dict(os.environ, FERRY_SGLANG=str(int(uses_plugin))),
            mock.patch.object(layer, "create_moe_dispatcher", layer.create_moe_dispatcher),
            mock.patch.object(plugins, "_plugins_loaded", False),
            mock.patch.multiple(
                deep_gemm_wrapper,
                ENABLE_JIT_DEEPGEMM=True,
                DEEPGEMM_SCALE_UE8M0=uses_ue8m0,
                grouped_gemm_nt_bf16_contig=run_contiguous_gemm,
                grouped_gemm_nt_bf16_masked=run_masked_gemm,
            ),
            mock.patch.object(deep_gemm, "_legacy_silu_and_mul", run_activation, create=True),
            mock.patch.multiple(
                ep_moe_kernels,
                ep_gather=gather_rows,
                ep_scatter=scatter_rows,
                expand_to_masked_slab=copy_to_masked_layout,
                masked_slab_to_expand=copy_from_masked_layout,
                silu_and_mul_masked_fwd=run_activation,
            ),
        ):
            stack.enter_context(context)
        stack.callback(plugins.HookRegistry.reset)
        plugins.load_plugins()
        utils.initialize_moe_config()
        set_is_extend_in_batch(is_prefill)
        with replace_cuda_with_cpu(), torch.inference_mode():
            yield


def create_runner_config(batch, **options):
    from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig
    from sglang.srt.layers.moe.utils import MoeRunnerBackend

    return MoeRunnerConfig(
        num_experts=batch.expert_count,
        num_local_experts=LOCAL_EXPERT_COUNT,
        hidden_size=HIDDEN,
        top_k=TOPK,
        params_dtype=torch.bfloat16,
        runner_backend=MoeRunnerBackend.DEEP_GEMM,
        **options,
    )


def create_dispatcher(config, is_fp8=False):
    from sglang.srt.layers.moe.fused_moe_triton import layer

    quant_method = mock.Mock() if is_fp8 else mock.Mock(spec=layer.UnquantizedFusedMoEMethod)
    dispatcher = layer.create_moe_dispatcher(config, quant_method)
    dispatcher.set_quant_config({"dispatcher_output_dtype": "fp8" if is_fp8 else "bf16"})
    return dispatcher


def run_layer(batch, dispatcher, config):
    """The steps of `FusedMoE.forward_impl`, with SGLang's runner and permutations."""
    from sglang.srt.layers.moe.moe_runner.deep_gemm import DeepGemmMoeQuantInfo
    from sglang.srt.layers.moe.moe_runner.runner import MoeRunner
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    x, indices, weights = batch.get_inputs()
    topk_output = StandardTopKOutput(weights, indices.int(), None)
    dispatched = dispatcher.dispatch(hidden_states=x.clone(), topk_output=topk_output)
    scales = dispatched.hidden_states_scale
    assert (scales is not None) == getattr(dispatcher, "use_fp8_dispatch", False)
    if scales is not None:
        is_column_major = scales.dim() == 3 or scales.dtype == torch.int32  # as from DeepEP
        assert scales.stride(-2 if is_column_major else -1) == 1
        rows = dequantize(dispatched.hidden_states, scales).bfloat16()  # the experts here are BF16
        dispatched = dispatched._replace(hidden_states=rows, hidden_states_scale=None)
    quant_info = DeepGemmMoeQuantInfo(batch.local_w13, batch.local_w2)
    combine_input = MoeRunner(config.runner_backend, config).run(dispatched, quant_info)
    return dispatcher.combine(combine_input=combine_input)


phases = pytest.mark.parametrize("is_prefill", [True, False], ids=["prefill", "decode"])
batches = pytest.mark.parametrize("has_idle_rank", [False, True], ids=["busy", "idle"])


@phases
@batches
@pytest.mark.parametrize("row_format", ["bf16", "fp8", "ue8m0"])
@on_cpu_ranks("2")
def test_adapter(rank, is_prefill, has_idle_rank, row_format):
    batch, is_fp8 = ServingBatch(rank, HIDDEN, has_idle_rank), row_format != "bf16"
    with configure_sglang(rank, "deepep_v2", is_prefill, True, row_format == "ue8m0"):
        config = create_runner_config(batch)
        dispatcher = create_dispatcher(config, is_fp8)
        assert type(dispatcher).__name__ == "FerryDispatcher"
        assert dispatcher.prebuild_pending
        dispatcher.prebuild()
        assert not dispatcher.prebuild_pending
        batch.check_output(run_layer(batch, dispatcher, config), is_fp8)


@phases
@batches
@pytest.mark.parametrize("backend", ["deepep", "deepep_v2"])
@on_cpu_ranks("2")
def test_drop_in(rank, is_prefill, has_idle_rank, backend):
    batch = ServingBatch(rank, HIDDEN, has_idle_rank)
    with configure_sglang(rank, backend, is_prefill):
        config = create_runner_config(batch)
        dispatcher = create_dispatcher(config)
        assert type(dispatcher).__module__.startswith("sglang")
        batch.check_output(run_layer(batch, dispatcher, config))


@on_cpu_ranks("2")
def test_plugin_keeps_the_dispatchers_that_it_cannot_replace(rank):
    batch = ServingBatch(rank, HIDDEN)
    for backend, options in ("deepep", {}), ("deepep_v2", {"no_combine": True}):
        with configure_sglang(rank, backend, True, True):
            dispatcher = create_dispatcher(create_runner_config(batch, **options))
            assert type(dispatcher).__module__.startswith("sglang")
