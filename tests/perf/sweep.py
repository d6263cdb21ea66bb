"""Times dispatch and combine over many shapes, and lists the least efficient measurements.

Each case changes one option of the default case. A measurement is a case at one token count. Its
efficiency is its memory-bandwidth bound (floor_us, plus staging_us) divided by its time.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

MODELS = {  # hidden, experts, top-k
    "DeepSeek-V3": (7168, 256, 8),
    "DeepSeek-V4-Flash": (4096, 256, 6),
    "Kimi K2": (7168, 384, 8),
    "Kimi K3": (3584, 896, 16),
    "Qwen3 30B": (2048, 128, 8),
    "Qwen3 235B": (4096, 128, 8),
    "Qwen3.5-397B": (4096, 512, 10),
    "gpt-oss 20B": (2880, 32, 4),
    "gpt-oss 120B": (2880, 128, 4),
    "Llama 4 Scout": (5120, 16, 1),
    "Llama 4 Maverick": (5120, 128, 1),
    "Mixtral 8x7B": (4096, 8, 2),
    "GLM-4.5": (5120, 160, 8),
    "GLM-5": (6144, 256, 8),
    "Gemma 4 26B": (2816, 128, 8),
    "Nemotron 3 Nano": (2688, 128, 6),
    "Nemotron 3 Super": (1024, 512, 22),
    "Nemotron 3 Ultra": (2048, 512, 22),
}
DECODE_TOKEN_COUNTS, DEFAULT_TOKEN_COUNTS = (1, 7, 128), (1, 7, 128, 3001)
ALL_TOKEN_COUNTS = (1, 2, 3, 16, 17, 48, 49, 100, 257, 1025, 8191, 32768)
TUNED_CASES = ("DeepSeek-V4-Flash by rank", "Qwen3 30B by expert", "--memory user by rank")
MANUAL_SETTINGS = ("--sms 8", "--mailbox 256K", "--mailbox 1M")
CPU_MAX_TOKENS = 3001
LARGE_BYTES = 256e6  # smaller measurements are bound by latency, not by memory bandwidth
HEADING = " own least   dispatch + combine us tokens case"  # efficiency with and without staging


@dataclass(frozen=True)
class Case:
    name: str
    options: str
    token_counts: tuple[int, ...] = DEFAULT_TOKEN_COUNTS
    movers: str = "auto"
    manual_setting: str = ""


def generate_default_cases() -> Iterator[Case]:
    for layout in ("rank", "expert"):
        layout_option = f"--layout {layout}"
        all_counts = ALL_TOKEN_COUNTS if layout == "rank" else ALL_TOKEN_COUNTS[:-1]
        for name, (hidden, experts, topk) in MODELS.items():
            shape = f"--hidden {hidden} --experts {experts} --topk {topk}"
            token_counts = all_counts if name == "DeepSeek-V3" else DEFAULT_TOKEN_COUNTS
            yield Case(f"{name} by {layout}", f"{layout_option} {shape}", token_counts)
        for option in (
            *(f"--ranks {ranks}" for ranks in (2, 3, 16)),
            *(f"--routing {routing}" for routing in ("grouped", "skewed", "one-rank")),
            *(f"--memory {memory}" for memory in ("mixed", "user")),
            "--backward",
        ):
            yield Case(f"{option} by {layout}", f"{layout_option} {option}")
        for option in ("--strided", "--split"):
            yield Case(f"{option} by {layout}", f"{layout_option} {option}", DECODE_TOKEN_COUNTS)
        yield Case(f"SM80 movers by {layout}", layout_option, movers="vector")
    yield Case("--align 128", "--layout expert --align 128")
    for dtype in ("bf16", "fp16", "fp32"):
        yield Case(f"--dtype {dtype}", f"--dtype {dtype}")
    for quantize in ("fp8", "fp8-pow2", "fp8-ue8m0", "mxfp8", "nvfp4"):
        yield Case(f"--quantize {quantize}", f"--quantize {quantize}")


def generate_cases() -> Iterator[Case]:
    for case in generate_default_cases():
        yield case
        for setting in MANUAL_SETTINGS if case.name in TUNED_CASES else ():
            yield replace(case, options=f"{case.options} {setting}", manual_setting=setting)


@dataclass(frozen=True)
class Measurement:
    case: Case
    row: dict[str, Any]

    @property
    def microseconds(self) -> float:
        return float(self.row["dispatch_us"] + self.row["combine_us"])

    @property
    def bound_microseconds(self) -> float:
        """Includes staging: rows that pass through a mailbox are written and read once more."""
        return float(self.row["floor_us"] + self.row["staging_us"])

    @property
    def is_large(self) -> bool:
        return bool(self.bound_microseconds * self.row["copy_gb_per_s"] * 1e3 > LARGE_BYTES)

    @property
    def efficiency(self) -> float:
        return self.bound_microseconds / self.microseconds

    def __str__(self) -> str:
        return (
            f"{self.efficiency:4.0%} {self.row['floor_us'] / self.microseconds:5.0%}"
            f" {self.row['dispatch_us']:10.1f} + {self.row['combine_us']:<10.1f}"
            f" {self.row['tokens']:6}"
            f" {self.case.name} {self.case.manual_setting}"
        )


def run_case(
    perf_path: Path, case: Case, on_gpu: bool, extra_options: list[str]
) -> list[Measurement]:
    tokens = ",".join(
        str(count) for count in case.token_counts if on_gpu or count <= CPU_MAX_TOKENS
    )
    command = [str(perf_path), "--json", "--tokens", tokens, *extra_options, *case.options.split()]
    environment = os.environ | {"FERRY_MOVERS": case.movers}
    lines = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return [Measurement(case, json.loads(line)) for line in lines.splitlines()]


def report_efficiency(results: list[Measurement], max_count: int) -> None:
    large = sorted(
        (result for result in results if result.is_large), key=lambda result: result.efficiency
    )
    print(f"\nLeast efficient of the {len(large)} measurements that move over 256 MB:")
    print(HEADING, *large[:max_count], sep="\n")


def report_scaling(results: list[Measurement]) -> None:
    print("\nSlower than the same case with more tokens, by over 2%:")
    for smaller, larger in itertools.pairwise(results):
        if smaller.case == larger.case and smaller.microseconds > 1.02 * larger.microseconds:
            print(smaller, larger, sep="\n")
    print("\nWith ten times the tokens or more, slower for each token:")
    for smaller, larger in itertools.combinations(results, 2):
        growth = larger.row["tokens"] / smaller.row["tokens"]
        if (
            smaller.case == larger.case
            and 10 <= growth < larger.microseconds / smaller.microseconds
        ):
            print(smaller, larger, sep="\n")
    slowest = max(results, key=lambda result: result.row["create_ms"])
    print(f"\nThe slowest group took {slowest.row['create_ms']:.0f} ms to create:\n{slowest}")


def report_manual_settings(defaults: list[Measurement], tuned: list[Measurement]) -> None:
    default_times = {
        (result.case.name, result.row["tokens"]): result.microseconds for result in defaults
    }
    print("\nManual settings that outperform the defaults by over 2%:")
    for result in tuned:
        gain = default_times[result.case.name, result.row["tokens"]] / result.microseconds - 1
        if gain > 0.02:
            print(f"{result}: by {gain:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="ferry-perf gets other options.")
    parser.add_argument("perf", type=Path, help="the path of ferry-perf")
    parser.add_argument("--only", default="", help="run the cases whose names have this text")
    parser.add_argument("--most", type=int, default=25, help="measurements to list")
    parser.add_argument("--out", type=Path, default=os.devnull, help="JSON output file")
    arguments, extra_options = parser.parse_known_args()
    selected_cases = [
        case for case in generate_cases() if arguments.only.lower() in case.name.lower()
    ]
    if not selected_cases:
        parser.error(f"no case has {arguments.only!r} in its name")
    results: list[Measurement] = []
    try:
        probe = run_case(arguments.perf, Case("", "", (1,)), True, extra_options)[0].row
        print(
            f"{len(selected_cases)} cases on {probe['device']}, {probe['ranks']} ranks unless named"
        )
        print(HEADING)
        with arguments.out.open("w") as out:
            for case in selected_cases:
                names = {"case": case.name, "hand_setting": case.manual_setting}
                for result in run_case(
                    arguments.perf, case, probe["backend"] == "cuda", extra_options
                ):
                    results.append(result)
                    print(result, flush=True)
                    print(json.dumps(names | result.row), file=out, flush=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"sweep: {error}")
    defaults = [result for result in results if not result.case.manual_setting]
    report_efficiency(defaults, arguments.most)
    report_scaling(defaults)
    report_manual_settings(defaults, [result for result in results if result.case.manual_setting])


if __name__ == "__main__":
    main()
