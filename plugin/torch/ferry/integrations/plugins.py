"""The entry points that SGLang and vLLM call at startup. Each does nothing without its setting."""

import os
from typing import Any

from ..errors import InvalidArgumentError


def _is_enabled(setting: str) -> bool:
    value = os.environ.get(setting) or "0"
    if value not in ("0", "1"):
        raise InvalidArgumentError(f"{setting} is {value!r}; it must be 0 or 1")
    return value == "1"


def _replace_sglang_dispatcher(dispatcher: Any, moe_runner_config: Any, *_: Any, **__: Any) -> Any:
    from .sglang import replace_dispatcher  # SGLang loads plugins before it configures its layers

    return replace_dispatcher(dispatcher, moe_runner_config)


def register_sglang() -> None:
    if _is_enabled("FERRY_SGLANG"):
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        target = "sglang.srt.layers.moe.fused_moe_triton.layer.create_moe_dispatcher"
        HookRegistry.register(target, _replace_sglang_dispatcher, HookType.AFTER)


def register_vllm() -> None:
    if _is_enabled("FERRY_VLLM"):
        from .vllm import replace_backend

        replace_backend()
