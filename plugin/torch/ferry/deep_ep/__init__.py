"""DeepEP's interface, on Ferry. The distribution `ferry-deep-ep` gives it the name `deep_ep`."""

import torch

from .buffer import Buffer, Config
from .elastic import ElasticBuffer
from .ep_buffer import EPBuffer
from .events import EventHandle, EventOverlap
from .handles import EPHandle
from .hybrid_ep_buffer import HybridEPBuffer

__all__ = [
    "Buffer",
    "Config",
    "EPBuffer",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "HybridEPBuffer",
    "topk_idx_t",
]

# The DeepEP version whose interface this implements.
__version__ = "2.1.0"

topk_idx_t = torch.int64
