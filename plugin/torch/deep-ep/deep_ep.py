"""Ferry under DeepEP's name. It is one file, so that it shares none with an installed DeepEP."""

import sys

from ferry.deep_ep import *  # noqa: F403
from ferry.deep_ep import __version__ as __version__
from ferry.deep_ep import hybrid_ep_buffer as hybrid_ep_buffer
from ferry.deep_ep import utils as utils

__path__: list[str] = []
sys.modules[f"{__name__}.utils"] = utils
sys.modules[f"{__name__}.hybrid_ep_buffer"] = hybrid_ep_buffer
sys.modules["hybrid_ep_cpp"] = hybrid_ep_buffer  # Megatron looks there for support of topk_idx
