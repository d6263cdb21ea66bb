"""Loads the C library, and declares the prototypes of its functions."""

import ctypes
from pathlib import Path

from ._abi import PROTOTYPES

LIBRARY_PATH = Path(__file__).absolute().with_name("libnccl-net-ferry.so")

# CDLL releases the GIL. Ranks that are threads need that, since a call may wait for another rank's.
library = ctypes.CDLL(str(LIBRARY_PATH))
# For calls during which no other thread may run. It has no prototypes.
locking_library = ctypes.PyDLL(str(LIBRARY_PATH))

for _name, (_result_type, *_parameter_types) in PROTOTYPES.items():
    if _function := getattr(library, _name, None):  # a build without CUDA has no allocator
        _function.restype, _function.argtypes = _result_type, _parameter_types
