"""What importing jaxquant does, and what it offers."""

import pytest

import jaxquant as jq

from support.processes import run_python

JAX_USER = """
import sys
import jaxquant, jaxquant.vllm_ops
from jax._src import xla_bridge

print("back end started:", xla_bridge.backends_are_initialized())
import numpy as np
x = np.ones((2, 16), np.float32)
jaxquant.linear(x, jaxquant.quantize_weight(x, "int8", contract_axes=1))
jaxquant.vllm_ops.scaled_fp8_quant(x)
print("torch imported:", "torch" in sys.modules)
"""

TORCH_USER = """
import jaxquant, torch
from jax._src import xla_bridge

x = torch.ones(2, 16)
jaxquant.linear(x, jaxquant.quantize_weight(x, "int8", contract_axes=1), scale=0.5)
import jaxquant.torch
torch.ops.jaxquant.dynamic_scaled_int8_quant(x.to(torch.int8), x, torch.ones(2, 1))
print("back end started:", xla_bridge.backends_are_initialized())
"""


def test_import_starts_no_back_end_and_a_jax_user_never_gets_torch():
    printed = run_python(JAX_USER, JAX_PLATFORMS="cpu")
    assert printed.splitlines() == ["back end started: False", "torch imported: False"]


def test_a_torch_user_never_starts_a_jax_back_end():
    pytest.importorskip("torch")
    assert run_python(TORCH_USER) == "back end started: False"


@pytest.mark.parametrize("module", [jq, jq.vllm_ops], ids=lambda module: module.__name__)
def test_every_public_name_is_declared(module):
    public = {name for name in vars(module) if not name.startswith("_")}
    assert public - {"checkpoint", "decoder", "flax", "llama", "torch"} == set(module.__all__)
