"""What lets code that was written for CUDA run on CPU ranks."""

import contextlib
import functools
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest import mock

import torch
from process_pool import on_ranks
from torch.overrides import TorchFunctionMode

on_cpu_ranks = functools.partial(on_ranks, devices=("cpu",))


class _CudaToCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.cuda:
            return args[0]
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)


@contextlib.contextmanager
def replace_cuda_with_cpu():
    """Tensors that are created on the GPU are on the CPU, and queries of the GPU get an answer."""
    queries = mock.patch.multiple(
        torch.cuda,
        Stream=mock.Mock,
        current_device=lambda: "cpu",
        get_device_properties=lambda device: SimpleNamespace(multi_processor_count=32),
        is_current_stream_capturing=lambda: False,
    )
    with queries, _CudaToCpu():
        yield


class _MockPackageFinder:
    """SGLang and vLLM import these packages for features that no test uses."""

    PACKAGES = ("compressed_tensors", "gguf", "torchvision", "xgrammar")

    @classmethod
    def find_spec(cls, name, path, target=None):
        return (
            ModuleSpec(name, cls, is_package=True) if name.split(".")[0] in cls.PACKAGES else None
        )

    @staticmethod
    def create_module(spec):
        # SGLang uses xgrammar's StructuralTag as the type of a pydantic field.
        return mock.MagicMock(__name__=spec.name, __path__=[], __spec__=spec, StructuralTag=dict)

    @staticmethod
    def exec_module(module):
        pass


@functools.cache
def mock_unused_packages():
    import transformers.modeling_utils  # noqa: F401 (it must not find torchvision)

    sys.meta_path.append(_MockPackageFinder)
