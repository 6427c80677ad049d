"""Runs the frameworks' pages, and the example of sharding."""

import re
from pathlib import Path

import pytest

from support.processes import run_python

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(("page", "needs"), [("jax", "flax"), ("torch", "torch")])
def test_examples_of_a_page(page, needs):
    pytest.importorskip(needs)
    text = (ROOT / "docs" / f"{page}.md").read_text()
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert len(blocks) >= 5
    run_python("\n".join(blocks), JAX_NUM_CPU_DEVICES="4")


def test_tensor_parallel_mlp():
    script = (ROOT / "examples" / "tensor_parallel_mlp.py").read_text()
    devices, difference, *sent = run_python(script, JAX_PLATFORMS="cpu").splitlines()
    assert devices == "8 x cpu"
    assert float(re.search(r"([\d.]+)%", difference)[1]) < 100 * 2**-7  # one step of bfloat16
    assert sent == ["all-reduce of s32[1,16,1]", "all-reduce of f32[16,512]"]
