"""Builds the library with make, and adds it to the wheel."""

import os
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class LibraryHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise RuntimeError("an editable install would lack the library; use `make site`")
        jobs = len(os.sched_getaffinity(0))
        subprocess.run(["make", f"-j{jobs}", "wheel-libraries"], cwd=self.root, check=True)
        for library in Path(self.root, os.environ.get("BUILD", "build"), "wheel").glob("*.so"):
            build_data["force_include"][str(library)] = f"ferry/{library.name}"
        # Nothing links against Python or PyTorch, so one wheel serves them all.
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_")
