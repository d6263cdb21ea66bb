"""tests/perf/frameworks.py, on a small case."""

import json
import subprocess
import sys
from pathlib import Path

PERF_DIRECTORY = Path(__file__).parents[1] / "perf"

CORRUPT_DISPATCH = """
import sys, frameworks
dispatch = frameworks.RankState.dispatch
def dispatch_and_corrupt(state):
    dispatch(state)
    if state.expert_rows is not None:
        state.received[0][1].mul_(2)
frameworks.RankState.dispatch = dispatch_and_corrupt
sys.exit(frameworks.main())
"""


def run_benchmark(program, output_path, *options):
    options = "--model", "gpt-oss 20B", "--iterations", "1", "--out", str(output_path), *options
    result = subprocess.run(
        [sys.executable, "-B", *program, *options], cwd=PERF_DIRECTORY, timeout=300, check=False
    )
    return result.returncode, [json.loads(line) for line in output_path.read_text().splitlines()]


def test_every_pattern_is_exact(tmp_path):
    status, rows = run_benchmark(["frameworks.py"], tmp_path / "out.json", "--tokens", "1,7")
    assert status == 0
    frameworks = {row["pattern"].split()[0] for row in rows}
    assert frameworks == {"vLLM", "SGLang", "Megatron", "torchtitan"}
    assert all(row["wrong"] == 0 and row["round_trip_us"] > 0 for row in rows)


def test_corrupt_scales_of_a_timed_dispatch_are_detected(tmp_path):
    options = "--tokens", "3", "--pattern", "SGLang normal"
    status, rows = run_benchmark(["-c", CORRUPT_DISPATCH], tmp_path / "out.json", *options)
    assert status == 1
    assert rows[0]["wrong"] > 0
