"""The code that other GPUs get, compiled from its PTX and run on this one.

torch and XLA may have no PTX of their own, so the scripts use nothing but copies and jaxquant.
"""

import pytest

from support.processes import run_python

pytestmark = pytest.mark.only("cuda")

PRELUDE = """
import numpy as np
import torch
from jaxquant import _core
from support import checks, data, oracle, targets

on = targets.find("torch-cuda")
assert _core.cuda_matmul_plan(0, 4096, 4096, 4096, True).startswith("portable")
"""

PRODUCTS = """
for maths in data.MATHS:
    for plan in ["", "portable m=128 n=128", "portable widen=1"]:
        a, b = data.operands(maths, 33, 131, 275)
        got = on.call(checks.matmul_with_plan, a, b, plan=plan, fast_accum=maths == "fp8_fast")
        checks.assert_product(got, oracle.scaled_matmul(a, b), "bfloat16")
"""

# Without clusters, a row that is wider than a block takes two passes.
QUANTISERS = """
for producer in data.PRODUCERS:
    for width in [37, 4096, 40000]:
        inputs = data.producer_inputs(producer, (3, width))
        modes = [*data.dynamic_modes((1, -1)), {"dtype": "fp8", "group": (1, 128)}]
        checks.check_producer(on, producer, inputs, modes)

gate = data.every_value("bfloat16")
gate = gate[np.abs(gate.astype(np.float32)) > 1e-30][:, None].repeat(8, 1)
inputs = {"x": gate, "up": np.ones_like(gate)}
checks.check_producer(on, "silu_mul_quantize", inputs, [{"dtype": "fp8", "group": (1, 8)}])
"""


@pytest.mark.only("torch")
@pytest.mark.parametrize("script", [PRODUCTS, QUANTISERS], ids=["products", "quantisers"])
def test_kernels_run_from_their_ptx(on, script):
    script = f"{PRELUDE}{script}print('checked')"
    assert run_python(script, CUDA_FORCE_PTX_JIT="1", JAX_PLATFORMS="cpu") == "checked"
