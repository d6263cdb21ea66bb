"""Each framework gets new processes, since importing one changes PyTorch's global state."""

import os

import pytest
from process_pool import process_pools

os.environ.update(
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    SGLANG_HOST_IP="127.0.0.1",
    TRITON_INTERPRET="1",  # runs Triton kernels on the CPU
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    WANDB_MODE="disabled",
)


@pytest.fixture(autouse=True, scope="module")
def terminate_process_pools():
    yield
    while process_pools:
        process_pools.popitem()[1].terminate()
