"""Prints the settings that load Ferry's net plugin. Use it as: eval "$(python -m ferry)" """

import argparse
import importlib.util
import shlex

from . import nccl_environment

parser = argparse.ArgumentParser(prog="python -m ferry", description=__doc__)
parser.add_argument(
    "--deep-ep", action="store_true", help="instead, print what `import deep_ep` loads"
)
if not parser.parse_args().deep_ep:
    for name, value in nccl_environment().items():
        print(f"export {name}={shlex.quote(value)}")
elif (spec := importlib.util.find_spec("deep_ep")) and spec.origin:
    print("Ferry" if spec.origin.endswith("deep_ep.py") else "not Ferry", spec.origin, sep=": ")
else:
    parser.exit(1, "deep_ep is not installed; pip install ferry-deep-ep\n")
