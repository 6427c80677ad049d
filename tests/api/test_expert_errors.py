"""Bad input to `ragged_linear` and `moe` is refused by name."""

import numpy as np
import pytest

import jaxquant as jq

from support import data, experts
from support.checks import case
from support.oracle import F32

LAYER = experts.layer("int8", 4, 2, 3, 32, 16)
HALF = experts.weight("int8", 3, 16, 32)
PRODUCT = {"x": LAYER["x"], "w": HALF, "group_sizes": np.ones(3, np.int32)}


def check_refusals(on, function, arguments, refusals):
    for changes, error, message in refusals:
        with case(message), pytest.raises(error, match=message):
            on.call(function, **arguments | changes)


def test_ragged_linear(on):
    refusals = [
        ({"x": data.floats((4, 31))}, ValueError, r"x must be \[M, K\]"),
        ({"x": data.floats((2, 2, 32))}, ValueError, r"x must be \[M, K\]"),
        ({"x": np.ones((4, 32), np.int8)}, TypeError, "x must be float32"),
        ({"x": data.operand((4, 32), "fp8")}, TypeError, "x is float8_e4m3fn but w is int8"),
        ({"x": data.operand((4, 32), "int8"), "scale": 1}, ValueError, "scale would be ignored"),
        ({"w": data.floats((3, 16, 32))}, TypeError, "w must be a Quantized"),
        ({"w": experts.weight("int8", 16, 32)}, ValueError, r"w must be \[E, N, K\]"),
        ({"w": experts.weight("int8", 0, 16, 32)}, ValueError, "w must be .* E > 0"),
        ({"w": data.operand((3, 16, 32), "int8", (-1, 1))}, ValueError, "w has group"),
        ({"index": 0}, ValueError, r"w must be a stack \[L, E, N, K\]"),
        ({"group_sizes": np.ones(4, np.int32)}, ValueError, r"group_sizes must have shape \(3,\)"),
        ({"group_sizes": np.ones(3, F32)}, TypeError, "group_sizes must be int8"),
        ({"group_sizes": [1, 1, 2]}, TypeError, "group_sizes must be a JAX array"),
        ({"group_sizes": None}, TypeError, "group_sizes must be a JAX array"),
        ({"bias": data.floats((16,))}, ValueError, r"bias must have shape \(3, 16\)"),
        ({"out_dtype": "int8"}, TypeError, "out_dtype must be"),
        ({"group": jq.PER_TENSOR}, ValueError, "group must be PER_ROW"),
        ({"groups": 1}, TypeError, r"ragged_linear\(\) got an unexpected keyword"),
    ]
    check_refusals(on, jq.ragged_linear, PRODUCT, refusals)


def test_moe(on):
    ids, weights = LAYER["expert_ids"], LAYER["expert_weights"]
    refusals = [
        ({"x": data.floats((4, 31))}, ValueError, "x .* and gate_up .* the same D"),
        ({"x": data.operand((4, 32), "int8")}, TypeError, "x must be a JAX array.*Quantized"),
        ({"gate_up": data.floats((3, 32, 32))}, TypeError, "gate_up must be a Quantized"),
        ({"gate_up": experts.weight("int8", 3, 33, 32)}, ValueError, "gate_up must be .*2H"),
        ({"gate_up": (HALF,) * 3}, ValueError, "gate_up must be one weight or a pair"),
        ({"gate_up": (HALF, LAYER["gate_up"])}, ValueError, r"gate_up\[1\] must .* same shape"),
        ({"gate_up": (HALF, experts.weight("fp8", 3, 16, 32))}, ValueError, "same dtype"),
        ({"down": HALF}, ValueError, r"down must be .* \(3, 32, 16\)"),
        ({"down": experts.weight("int8", 2, 32, 16)}, ValueError, r"down must be"),
        ({"expert_ids": ids[:3]}, ValueError, "expert_ids must be"),
        ({"expert_ids": ids[:, 0]}, ValueError, "expert_ids must be"),
        ({"expert_ids": ids[:, :0]}, ValueError, "expert_ids must be .* top_k > 0"),
        ({"expert_ids": weights}, TypeError, "expert_ids must be int8"),
        ({"expert_weights": ids}, TypeError, "expert_weights must be float32"),
        ({"expert_weights": weights[:, :1]}, ValueError, "expert_weights must have shape"),
        ({"activation": "relu"}, ValueError, "activation must be"),
        ({"first_expert": 0.0}, TypeError, "first_expert must be an integer"),
        ({"first_expert": 2**31}, ValueError, "first_expert must fit"),
        ({"first_expert": ids[0]}, ValueError, r"first_expert must have shape \(\)"),
        ({"index": 0}, ValueError, "gate_up must be a stack"),
        ({"scale": 0.1}, ValueError, "takes no scale"),
        ({"group": jq.PER_TENSOR}, ValueError, "group must be PER_ROW"),
        ({"power_of_two": True}, ValueError, "power_of_two"),
        ({"groups": 1}, TypeError, r"moe\(\) got an unexpected keyword"),
    ]
    check_refusals(on, jq.moe, LAYER, refusals)
