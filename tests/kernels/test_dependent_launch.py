"""Which kernels let the next one start early. docs/architecture.md has the rule."""

import jax
import numpy as np
import pytest

import jaxquant as jq
from jaxquant import _core

from support import data

# A call, and how many kernels it launches.
CALLS = {
    "one kernel": (lambda x, w: jq.quantize(x, "int8"), 1),
    "two passes": (lambda x, w: jq.quantize(x, "int8", group=jq.PER_TENSOR), 4),
    "dequantize": (lambda x, w: jq.dequantize(w), 1),
    "linear": (jq.linear, None),
    "gated_linear": (jq.gated_linear, None),
}


@pytest.mark.only("cuda")
@pytest.mark.parametrize("name", CALLS)
def test_only_the_last_kernel_before_xlas_holds_the_next_one_back(on, name):
    call, kernels = CALLS[name]
    x, w = on.put((data.floats((512, 1024)), data.operand((256, 1024), "int8")))
    jax.block_until_ready((x, w))
    before = _core.cuda_launch_counts()
    on.get(call(x, w))
    late, early = np.subtract(_core.cuda_launch_counts(), before)
    assert late == (1 if on.framework == "jax" else 0)
    assert late + early == kernels if kernels else early >= 1
