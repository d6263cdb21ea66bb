"""Draws the README's chart: ferry-perf --json --sms 16 --tokens 1,16,128,4096 | chart.py"""

import json
import sys

# Round trips in microseconds by tokens per rank, on the test system of docs/performance.md.
BASELINES = {
    "TensorRT-LLM": {1: 13.9, 16: 19.7, 128: 67.0, 4096: 1705},
    "DeepEP": {1: 30.5, 16: 39.4, 128: 141.9, 4096: 4337},
}
COLOURS = "#0969da", "#8c959f", "#c4ccd4"
WIDTH, LEFT_MARGIN, MAX_BAR_LENGTH, BAR_HEIGHT, GROUP_GAP, TOP_MARGIN = 640, 100, 380, 18, 12, 40


def main() -> None:
    rows = [json.loads(line) for line in sys.stdin]
    ferry = {row["tokens"]: row["dispatch_us"] + row["combine_us"] for row in rows}
    libraries = {"Ferry": ferry, **BASELINES}
    title = "Dispatch plus combine, 8 ranks on one H100; shorter is faster"
    elements, y = [f'<text x="10" y="22" font-weight="bold">{title}</text>'], TOP_MARGIN
    for token_count in BASELINES["DeepEP"]:
        heading = f"{token_count} token{'s' * (token_count > 1)}"
        max_time = max(times[token_count] for times in libraries.values())
        elements.append(f'<text x="10" y="{y + 32}">{heading}</text>')
        for (name, times), colour in zip(libraries.items(), COLOURS, strict=True):
            time, length = times[token_count], round(MAX_BAR_LENGTH * times[token_count] / max_time)
            label = f"{name} {time:.{int(time < 1000)}f} us"
            size = f'width="{length}" height="{BAR_HEIGHT - 2}"'
            elements += (
                f'<rect x="{LEFT_MARGIN}" y="{y}" {size} fill="{colour}"/>',
                f'<text x="{LEFT_MARGIN + length + 6}" y="{y + 13}">{label}</text>',
            )
            y += BAR_HEIGHT
        y += GROUP_GAP
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}"', end=" ")
    print('font-family="sans-serif" font-size="13">')
    print('<rect width="100%" height="100%" fill="white"/>', *elements, "</svg>", sep="\n")


if __name__ == "__main__":
    main()
