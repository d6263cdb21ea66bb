"""The manual's Python blocks, run unmodified. tests/docs/run checks the other blocks."""

import re
from pathlib import Path

import pytest
import torch
from process_pool import on_ranks

import ferry

ROOT = Path(__file__).parents[2]


def find_python_blocks():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text()
        for block in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            line_offset = text.count("\n", 0, block.start(1))
            yield pytest.param(
                str(page), "\n" * line_offset + block[1], id=f"{page.name}:{line_offset + 1}"
            )


@pytest.mark.parametrize(("page", "source"), list(find_python_blocks()))
@on_ranks("2", devices=("cpu",))
def test_block_runs(rank, page, source):
    weights, indices = torch.rand(16, 256).topk(8)
    namespace = {
        "ferry": ferry,
        "x": torch.randn(16, 7168, dtype=torch.bfloat16),
        "gate": torch.randn(256, 7168, dtype=torch.bfloat16) / 85,
        "indices": indices,
        "weights": weights,
        "experts": lambda rows, counts: 2 * rows,
    }
    exec(compile(source, page, "exec"), namespace)
    for group in namespace.values():
        if isinstance(group, ferry.Group):
            group.synchronize()
            group.destroy()
