"""The package as it is installed, against the header, and running the example."""

import ctypes
import importlib.metadata
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from process_pool import LOOPBACK_ENVIRONMENT

import deep_ep
import ferry
import ferry.deep_ep
from ferry import _abi, _outputs, errors

ROOT = Path(__file__).parents[2]


def test_generated_bindings_are_current():
    pytest.importorskip("pycparser")
    generator = runpy.run_path(str(ROOT / "plugin/torch/generate_abi.py"))
    assert Path(_abi.__file__).read_text() == generator["generate_module"](), "run make python-abi"


def list_expected_values():
    """C expressions, and the values that the package assumes for them."""
    for name, quantizer in _outputs.QUANTIZERS.items():
        yield "ferryQuantize" + "".join(map(str.capitalize, name.split("_"))), quantizer.code
    result_names = {
        errors.CapacityError: "Overflow",
        errors.DeadlineError: "Timeout",
        errors.RemoteError: "RemoteError",
    }
    for result, error in errors.ERROR_TYPES.items():
        yield "ferry" + result_names.get(error, error.__name__.removesuffix("Error")), result
    for name, value in vars(_abi).items():
        if name == "VERSION" or name.startswith("MAX_"):
            yield f"FERRY_{name}", value
        elif isinstance(value, int):
            yield "ferry" + "".join(map(str.capitalize, name.split("_"))), value
        elif isinstance(value, type) and issubclass(value, ctypes.Structure):
            c_name = f"ferry{name}_t"
            yield f"sizeof({c_name})", ctypes.sizeof(value)
            for field, _ in value._fields_:
                yield f"offsetof({c_name}, {field})", getattr(value, field).offset
                yield f"sizeof(({c_name} *)0)->{field}", getattr(value, field).size


def test_ctypes_match_the_header():
    lines = [
        f'_Static_assert({expression} == {value}, "Python has {value}");'
        for expression, value in list_expected_values()
    ]
    assert len(lines) > 150
    compiler = subprocess.run(
        ["cc", "-fsyntax-only", "-Iinclude", "-xc", "-"],
        input="\n".join(['#include "plugin/torch/ferry_torch.h"', *lines]),
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert compiler.returncode == 0, compiler.stderr


def test_versions_match():
    assert importlib.metadata.version("ferry-moe") == ferry.__version__
    assert importlib.metadata.requires("ferry-deep-ep") == [f"ferry-moe=={ferry.__version__}"]


def test_deep_ep_reexports_ferry():
    for name in ferry.deep_ep.__all__:
        assert getattr(deep_ep, name) is getattr(ferry.deep_ep, name)
    assert deep_ep.utils.EventOverlap is deep_ep.EventOverlap
    assert deep_ep.utils.EventHandle is deep_ep.EventHandle


@pytest.mark.parametrize(("setting", "expected"), [("", "Ferry: "), ("0", "not Ferry: ")])
def test_drop_in_coexists_with_another_deep_ep(tmp_path, setting, expected):
    """The other package is earlier on the path. site.addsitedir stands for site-packages."""
    distribution = importlib.metadata.distribution("ferry-deep-ep")
    assert not any(file.parts[0] == "deep_ep" for file in distribution.files)
    (tmp_path / "deep_ep").mkdir()
    (tmp_path / "deep_ep/__init__.py").touch()
    script = f"""
import runpy, site, sys
site.addsitedir({str(distribution.locate_file(""))!r})
sys.argv[1:] = ["--deep-ep"]
runpy.run_module("ferry", run_name="__main__")
import deep_ep
if hasattr(deep_ep, "Buffer"):
    from deep_ep.utils import EventOverlap
    print(EventOverlap.__module__)
"""
    environment = os.environ | {"FERRY_DEEP_EP": setting}
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True, timeout=120
    )
    assert output.startswith(expected)
    assert ("ferry.deep_ep.events" in output) == (setting != "0")


def test_settings_name_a_net_plugin():
    script = f'eval "$({sys.executable} -m ferry)" && printenv NCCL_NET_PLUGIN NCCL_NET'
    path, name = subprocess.check_output(["sh", "-c", script], text=True, timeout=120).split()
    assert ferry.nccl_environment() == {"NCCL_NET_PLUGIN": path, "NCCL_NET": name}
    assert ctypes.CDLL(path).ncclNetPlugin_v11
    assert Path(path).with_name("ferry-reload.so").exists()


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_example_reduces_its_loss(device_type):
    if device_type == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--standalone", "--local-addr=127.0.0.1"]
    example = ["examples/moe_layer.py", "--steps=20", *["--cpu"] * (device_type == "cpu")]
    output = subprocess.check_output(
        launcher + example, cwd=ROOT, env=os.environ | LOOPBACK_ENVIRONMENT, text=True, timeout=240
    )
    first, _, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first / 3
