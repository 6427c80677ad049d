"""Seeded random calls of every public function give the oracle's answer, or a documented error."""

import re
import traceback
from pathlib import Path

import numpy as np
import pytest

import jaxquant as jq

from support import data, oracle
from support.checks import case, check_matmul
from support.fuzz import draws
from support.fuzz.calls import call
from support.fuzz.draws import Draws
from support.fuzz.running import assert_answers, run
from support.fuzz.spoilers import spoil

# For each function and round. JAX compiles every call.
VALID_CALLS = {"jax": 6, "torch": 30}
SPOILT_CALLS = {"jax": 15, "torch": 120}


def check_valid_calls(on, dice, function, count, guard_bands_are_intact):
    for _ in range(count):
        drawn = Draws(dice, on.framework)(function)
        with case(drawn):
            assert_answers(on, drawn, run(on, dice, drawn))
            assert guard_bands_are_intact()


def assert_is_a_refusal(error, spoilt):
    """jaxquant's Python raised it on purpose, and it names an argument."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    if not (Path(frame.filename).is_relative_to(*jq.__path__) and frame.line.startswith("raise")):
        raise error
    names = {name for path in spoilt.leaves() for name in path}
    if not names & set(re.findall(r"\w+", re.sub(r"\ba (?!is|has|must)(?=\w)", "", str(error)))):
        raise AssertionError("the message names no argument") from error


def check_spoilt_calls(on, dice, function, guard_bands_are_intact):
    valid, arrays_only = Draws(dice, on.framework, small=True), function in draws.TORCH_OPERATORS
    for turn in range(SPOILT_CALLS[on.framework]):
        if turn % 5 == 0:
            drawn = valid(function)
        spoilt, path = spoil(dice, drawn, arrays_only=arrays_only)
        with case(f"{spoilt}, with {'.'.join(path)} spoilt"):
            try:
                got = run(on, dice, spoilt, may_jit=False)
            except (TypeError, ValueError) as error:
                assert_is_a_refusal(error, spoilt)
            else:
                assert_answers(on, spoilt, got)
            assert guard_bands_are_intact()
    with case(f"{drawn}, after the refusals"):
        assert_answers(on, drawn, run(on, dice, drawn))


class EveryFunction:
    def test_valid_calls(self, on, dice, function, guard_bands_are_intact):
        check_valid_calls(on, dice, function, VALID_CALLS[on.framework], guard_bands_are_intact)

    def test_spoilt_calls(self, on, dice, function, guard_bands_are_intact):
        check_spoilt_calls(on, dice, function, guard_bands_are_intact)


@pytest.mark.only("jax")
@pytest.mark.parametrize("function", draws.FUNCTIONS + draws.JAX_FUNCTIONS)
class TestJax(EveryFunction):
    pass


@pytest.mark.only("torch")
@pytest.mark.parametrize("function", draws.FUNCTIONS + draws.TORCH_OPERATORS)
class TestTorch(EveryFunction):
    pass


@pytest.mark.sanitize
@pytest.mark.only("torch", "cuda")
@pytest.mark.parametrize(
    "function", [*data.PRODUCERS, *draws.WEIGHTS, "scaled_matmul", "linear", *draws.EXPERTS]
)
def test_valid_calls_with_no_room_around_their_results(on, dice, function):
    """Guard bands would hide a stray read from compute-sanitizer."""
    check_valid_calls(on, dice, function, 10, lambda: True)


def test_every_public_function_is_drawn():
    public = {name for name in (*jq.__all__, *jq.vllm_ops.__all__) if name.islower()}
    inner = {"pack", "create_onednn_mm", "create_onednn_scaled_mm", "to_jax", "to_torch"}
    drawn = {*draws.FUNCTIONS, *draws.JAX_FUNCTIONS, *inner}
    without_arrays = {"export_checks", "products_saveable", "vllm_ops"}
    of_functions = {"quantize_fn", "quantize_params", "requantize"}  # tests/in_jax has these
    assert public - drawn == without_arrays | of_functions


def test_there_and_back_between_the_frameworks(on, dice, find_target):
    other = "torch" if on.framework == "jax" else "jax"
    find_target(f"{other}-{on.platform}")
    for _ in range(10):
        q = Draws(dice, on.framework, small=True).dequantize()["q"]
        drawn = call(f"to_{on.framework}", q=call(f"to_{other}", q=q))
        with case(drawn):
            assert_answers(on, drawn, run(on, dice, drawn, may_jit=False))


@pytest.mark.only("torch", "cuda")
@pytest.mark.parametrize(
    "plan",
    ["portable", "portable widen=1", "portable m=32 n=32", "hopper m=128 n=256 share_b=2"],
)
def test_plans_that_the_random_shapes_miss(on, dice, plan, guard_bands_are_intact):
    """These are for other GPUs, or for products too large for the oracle."""
    size = Draws(dice, on.framework).size
    for maths in data.MATHS:
        m, n, k = (max(size(most), 1) for most in (300, 300, 600))
        own = plan.replace("n=256", "n=80") if maths == "fp8_fast" else plan  # its widest
        check_matmul(on, maths, m, n, k, [dice.pick(*data.FLOATS)], plan=own)
        assert guard_bands_are_intact()


def test_int8_comes_back_within_a_step(on, dice):
    """Half a step, and another half where the zero point was rounded."""
    draw = Draws(dice, on.framework)
    for _ in range(VALID_CALLS[on.framework]):
        x, group, symmetric = data.floats(draw.shape(), "float32"), draw.group(), dice.chance(0.5)
        q = jq.quantize(on.put(x), "int8", group=group, symmetric=symmetric)
        scale, back = on.get((q.scale, jq.dequantize(q)))
        steps = 0.5 if symmetric else 1
        bound = steps * oracle.spread(scale, x.shape, group) + 4 * np.spacing(np.abs(x))
        with case((x.shape, group, symmetric)):
            assert (np.abs(back - x) <= bound).all()
