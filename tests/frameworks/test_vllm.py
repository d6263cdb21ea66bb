"""vLLM's modular MoE kernel with each DeepEP backend and its manager, against one process."""

import contextlib
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from cpu_stubs import mock_unused_packages, on_cpu_ranks, replace_cuda_with_cpu
from serving_reference import (
    INTERMEDIATE,
    LOCAL_EXPERT_COUNT,
    MAX_TOKENS,
    TOPK,
    ServingBatch,
    dequantize,
)

import ferry.deep_ep

HIDDEN = 2048  # the smallest that vLLM accepts for low-latency calls
MANAGERS = {
    "deepep_high_throughput": "DeepEPHTAll2AllManager",
    "deepep_low_latency": "DeepEPLLAll2AllManager",
    "deepep_v2": "DeepEPV2All2AllManager",
}


def globalize_indices(indices, row_ends, first_expert, expert_count):
    """A Triton kernel, which vLLM disables where there is no GPU."""
    is_used = (indices >= 0) & (torch.arange(len(indices))[:, None] < row_ends[-1])
    return indices.copy_(torch.where(is_used, indices + first_expert, -1))


@contextlib.contextmanager
def configure_vllm(rank, environment, is_expanded=False, nccl_version=23004):
    """Replaces the engine's state, and imports what vLLM imports only if it finds a GPU."""
    mock_unused_packages()
    from vllm import plugins
    from vllm.distributed import parallel_state
    from vllm.distributed.device_communicators import all2all
    from vllm.model_executor.layers.fused_moe import all2all_utils, modular_kernel
    from vllm.model_executor.layers.fused_moe.prepare_finalize import (
        deepep_ht,
        deepep_ll,
        deepep_v2,
    )
    from vllm.utils import import_utils

    config = SimpleNamespace(
        parallel_config=SimpleNamespace(enable_fault_tolerance=False, all2all_timeout_seconds=None),
        kernel_config=SimpleNamespace(deepep_v2_do_expand=is_expanded, deepep_v2_do_cpu_sync=False),
    )
    ranks = SimpleNamespace(rank_in_group=rank.index, world_size=rank.world_size)
    workspaces = SimpleNamespace(
        get_simultaneous=lambda *specs: [torch.empty(shape, dtype=dtype) for shape, dtype in specs]
    )
    with contextlib.ExitStack() as stack:
        for context in (
            mock.patch.dict(os.environ, environment),
            mock.patch.object(plugins, "plugins_loaded", False),
            mock.patch.multiple(
                parallel_state,
                get_dp_group=lambda: ranks,
                get_tp_group=lambda: None,
                in_the_same_node_as=lambda group, source_rank: [rank.node_count == 1],
            ),
            mock.patch.multiple(
                import_utils,
                _get_runtime_nccl_version=lambda: nccl_version,
                deep_ep_v2_unavailable_reason=import_utils.deep_ep_v2_unavailable_reason,
            ),
            mock.patch.object(deepep_v2, "_globalize_recv_topk_idx", globalize_indices),
            mock.patch.object(all2all, "get_current_vllm_config", return_value=config),
            mock.patch.object(modular_kernel, "current_workspace_manager", return_value=workspaces),
            mock.patch.multiple(
                all2all_utils,
                create=True,
                get_current_vllm_config=lambda: config,
                DEEPEP_QUANT_BLOCK_SHAPE=deepep_ll.DEEPEP_QUANT_BLOCK_SHAPE,
                DeepEPHTPrepareAndFinalize=deepep_ht.DeepEPHTPrepareAndFinalize,
                DeepEPLLPrepareAndFinalize=deepep_ll.DeepEPLLPrepareAndFinalize,
                DeepEPV2PrepareAndFinalize=deepep_v2.DeepEPV2PrepareAndFinalize,
            ),
        ):
            stack.enter_context(context)
        plugins.load_general_plugins()
        with replace_cuda_with_cpu(), torch.inference_mode():
            yield


def create_experts(batch, moe_config, quant_config):
    """PyTorch experts, in place of vLLM's GPU kernels."""
    from vllm.model_executor.layers.fused_moe import topk_weight_and_reduce

    is_batched = moe_config.use_deepep_ll_kernels

    def apply(output, hidden_states, a1q_scale, topk_ids, topk_weights, expert_tokens_meta, **_):
        rows = dequantize(hidden_states, a1q_scale)
        if is_batched:
            output.copy_(batch.run_masked_experts(rows, expert_tokens_meta.expert_num_tokens))
        else:
            output.copy_(batch.sum_local_experts(rows, topk_ids, topk_weights))

    def get_workspace_shapes(row_count, *_):
        return (1,), (1,), (*[LOCAL_EXPERT_COUNT] * is_batched, row_count, HIDDEN)

    experts = mock.Mock(moe_config=moe_config, quant_config=quant_config, _lora_context=None)
    experts.expects_unquantized_inputs = False
    experts.apply.side_effect = apply
    experts.workspace_shapes = get_workspace_shapes
    experts.workspace_dtype = experts.output_hidden_dim = lambda value: value
    experts.moe_problem_size = lambda rows, *_: (0, rows.shape[-2], 0, HIDDEN, TOPK)
    experts.finalize_weight_and_reduce_impl = (
        topk_weight_and_reduce.TopKWeightAndReduceDelegate
        if is_batched
        else topk_weight_and_reduce.TopKWeightAndReduceNoOP
    )
    return experts


def create_moe_config(rank, backend):
    from vllm.model_executor.layers.fused_moe import config
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation

    parallel_config = config.FusedMoEParallelConfig.make_no_parallel()
    parallel_config.use_ep, parallel_config.all2all_backend = True, backend
    parallel_config.dp_size = parallel_config.ep_size = rank.world_size
    parallel_config.dp_rank = parallel_config.ep_rank = rank.index
    return config.FusedMoEConfig(
        num_experts=LOCAL_EXPERT_COUNT * rank.world_size,
        experts_per_token=TOPK,
        hidden_dim=HIDDEN,
        intermediate_size=INTERMEDIATE,
        num_local_experts=LOCAL_EXPERT_COUNT,
        num_logical_experts=LOCAL_EXPERT_COUNT * rank.world_size,
        activation=MoEActivation.SILU,
        device="cpu",
        routing_method=config.RoutingMethodType.Default,
        moe_parallel_config=parallel_config,
        in_dtype=torch.bfloat16,
        max_num_tokens=MAX_TOKENS,
    )


def check_kernel(rank, backend, has_idle_rank=False, is_fp8=False):
    """Returns the kernel, after its buffer is destroyed."""
    from vllm.distributed.device_communicators import all2all
    from vllm.model_executor.layers.fused_moe import all2all_utils, config, modular_kernel
    from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_v2

    batch, moe_config = ServingBatch(rank, HIDDEN, has_idle_rank), create_moe_config(rank, backend)
    quant_config = config.FUSED_MOE_UNQUANTIZED_CONFIG
    if is_fp8:
        quant_config = config.FusedMoEQuantConfig.make(torch.float8_e4m3fn, block_shape=[128, 128])
    manager = getattr(all2all, MANAGERS[backend])(dist.group.WORLD)
    kernel = modular_kernel.FusedMoEKernelModularImpl(
        all2all_utils.maybe_make_prepare_finalize(
            moe_config, quant_config, all2all_manager=manager
        ),
        create_experts(batch, moe_config, quant_config),
    )
    context = SimpleNamespace(
        dp_metadata=SimpleNamespace(num_tokens_across_dp_cpu=torch.tensor(batch.token_counts))
    )
    x, indices, weights = batch.get_inputs()
    with mock.patch.multiple(
        deepep_v2, is_forward_context_available=lambda: True, get_forward_context=lambda: context
    ):
        output = kernel.apply(
            x,
            batch.local_w13,
            batch.local_w2,
            indices,
            weights,
            global_num_experts=batch.expert_count,
        )
    batch.check_output(output, is_fp8)
    manager.destroy()
    return kernel


batches = pytest.mark.parametrize("has_idle_rank", [False, True], ids=["busy", "idle"])
layouts = pytest.mark.parametrize("is_expanded", [False, True], ids=["compact", "expanded"])


@batches
@pytest.mark.parametrize("backend", ["deepep_high_throughput", "deepep_low_latency"])
@on_cpu_ranks("2")
def test_drop_in_v1(rank, backend, has_idle_rank):
    with configure_vllm(rank, {}):
        check_kernel(rank, backend, has_idle_rank)


@on_cpu_ranks("2")
def test_drop_in_low_latency_fp8(rank):
    with configure_vllm(rank, {}):
        assert check_kernel(
            rank, "deepep_low_latency", is_fp8=True
        ).prepare_finalize.use_fp8_dispatch


@batches
@layouts
@on_cpu_ranks("2")
def test_drop_in_v2(rank, is_expanded, has_idle_rank):
    with configure_vllm(rank, {"EP_DISABLE_GIN": "1"}, is_expanded):
        kernel = check_kernel(rank, "deepep_v2", has_idle_rank)
    assert type(kernel.prepare_finalize).__name__ == "DeepEPV2PrepareAndFinalize"


@batches
@layouts
@on_cpu_ranks("2")
def test_adapter_combines_the_tensor_that_it_allocates(rank, is_expanded, has_idle_rank):
    def spy_on(owner, name):
        return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))

    with (
        configure_vllm(rank, {"FERRY_VLLM": "1"}, is_expanded, nccl_version=22800),
        spy_on(ferry.deep_ep.ElasticBuffer, "combine") as combine,
    ):
        kernel = check_kernel(rank, "deepep_v2", has_idle_rank)
    assert type(kernel.prepare_finalize).__name__ == "FerryPrepareAndFinalize"
    rows = combine.call_args.kwargs["x"]
    assert rows is kernel.fused_experts.apply.call_args.kwargs["output"]
    assert rows.data_ptr() != kernel.fused_experts.apply.call_args.kwargs["workspace13"].data_ptr()


@on_cpu_ranks("2")
def test_adapter_rejects_another_deep_ep(rank):
    with (
        mock.patch("deep_ep.ElasticBuffer"),
        pytest.raises(ferry.InvalidUsageError, match="install ferry-deep-ep"),
        configure_vllm(rank, {"FERRY_VLLM": "1"}),
    ):
        pass
