"""Gives deep_ep.py precedence over a deep_ep/ directory, such as that of sgl-deep-ep.

ferry_deep_ep.pth imports this module whenever Python starts, so it imports nothing slow.
"""

import os
import sys
from importlib.machinery import ModuleSpec


class DeepEpFinder:
    @staticmethod
    def find_spec(name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != "deep_ep" or os.environ.get("FERRY_DEEP_EP") == "0":
            return None
        from importlib.util import spec_from_file_location

        return spec_from_file_location(name, os.path.join(os.path.dirname(__file__), "deep_ep.py"))


sys.meta_path.insert(0, DeepEpFinder)
