"""Runs a call on a target, with its arrays in random layouts, and checks all that it did."""

import jax
import numpy as np

import jaxquant as jq

from support import oracle, targets
from support.checks import assert_product, assert_same_bits, assert_same_floats
from support.fuzz import expert_reference, reference
from support.fuzz.draws import TORCH_OPERATORS
from support.oracle import Codes

if targets.HAS_TORCH:
    import torch

    import jaxquant.torch


def random_layout(dice, array):
    """Strides and a start. Only an array that repeats a slice gets elements that coincide."""
    plain = dice.chance(0.5)
    axes = list(range(array.ndim))
    if not plain and dice.chance(0.3):
        axes = dice.shuffled(axes)
    strides, step = [0] * array.ndim, 1 if plain else dice.pick(1, 1, 1, 1, 2)
    for axis in reversed(axes):
        if array.strides[axis] or not array.size:
            strides[axis] = step
            step = max(step * array.shape[axis], 1) + (0 if plain else dice.pick(0, 0, 1, 8, 16))
    return strides, 0 if plain else dice.pick(0, 16, 256, dice.between(1, 17))


class Placed:
    """An array among bytes of one value. Those of 0xff are NaNs to a kernel that reads them."""

    def __init__(self, array, strides, start, *, after=0, fill=0xFF):
        self.array, self.strides, self.start = array, strides, start
        span = sum((size - 1) * step for size, step in zip(array.shape, strides, strict=True))
        size = start + (span + 1 if array.size else 0) + after
        self.memory = np.full(size * array.itemsize, fill, np.uint8).view(array.dtype)
        self.view(self.memory)[...] = array

    def view(self, memory):
        bits = memory[self.start :].view(f"u{memory.itemsize}")
        strides = [step * memory.itemsize for step in self.strides]
        return np.lib.stride_tricks.as_strided(bits, self.array.shape, strides).view(memory.dtype)

    def tensor(self, on):
        self.buffer = on.put(self.memory)
        return self.buffer.as_strided(self.array.shape, self.strides, self.start)

    def read_back(self, on, *, written):
        """The elements, once it is clear that nothing else has changed."""
        memory, expected = on.get(self.buffer), self.memory.copy()
        if written:
            self.view(expected)[...] = self.view(memory)
        assert_same_bits(memory, expected, "surroundings" if written else "an input")
        return self.view(memory)


def find_function(name):
    if name == "pair":
        return lambda gate, up: (gate, up)
    if name in TORCH_OPERATORS:
        return getattr(torch.ops.jaxquant, name)
    return getattr(jq, name, None) or getattr(jq.vllm_ops, name)


def _arrays(call):
    return {path: x for path, x in call.leaves().items() if isinstance(x, np.ndarray)}


def _outputs(call):
    dynamic = call.name in TORCH_OPERATORS and call.name.startswith("dynamic")
    return {("out",), ("output",), *([("scale",), ("azp",)] if dynamic else [])}


def _run_in_torch(on, dice, call):
    placed = {
        path: Placed(array, *random_layout(dice, array), after=dice.pick(0, 64))
        for path, array in _arrays(call).items()
    }
    bound = call.replace({path: each.tensor(on) for path, each in placed.items()})
    written = set()
    try:
        for _ in range(dice.pick(1, 1, 2)):  # a repeated product takes a shorter path
            result = bound.evaluate(find_function)
        written = _outputs(call)
    finally:  # a refused call has written nothing
        after = {path: each.read_back(on, written=path in written) for path, each in placed.items()}
    if call.name in TORCH_OPERATORS:
        return {path[0]: after[path] for path in written if path in after}
    return on.get(result)


def _run_in_jax(on, dice, call, may_jit):
    on_device, in_numpy = {}, {}
    for path, array in _arrays(call).items():
        if array.itemsize == 8 or (array.size < 1000 and dice.chance(0.15)):  # JAX narrows 64 bits
            placed = Placed(array, *random_layout(dice, array))
            in_numpy[path] = placed.view(placed.memory)
        else:
            on_device[path] = on.put(array)

    def run(on_device):
        return call.replace(in_numpy | on_device).evaluate(find_function)

    return on.get((jax.jit(run) if may_jit and dice.chance(0.8) else run)(on_device))


def run(on, dice, call, *, may_jit=True):
    if on.framework == "torch":
        return _run_in_torch(on, dice, call)
    return _run_in_jax(on, dice, call, may_jit)


def _error_of_sums(on, expected):
    """As a fraction of the spread. A GPU's fp8 accumulator keeps 14 bits, and a CPU's 24."""
    if expected.sums == "float16":  # the framework's own product may round partial sums
        return 2**-6
    if on.platform == "cpu" or expected.sums == "float":
        return 2**-14
    return 2**-7 + (expected.depth * 2**-15 if expected.sums == "fp8_fast" else 0)


@oracle.quiet
def _assert_rounded(on, got, expected):
    exact, slack = expected.product
    assert (got.shape, got.dtype) == (exact.shape, np.dtype(expected.dtype))
    # Whether an infinity turns into a NaN depends on the order of the steps, which is free.
    special = ~np.isfinite(exact)
    assert not np.isfinite(got[special].astype(np.float32)).any(), "a NaN or an infinity is lost"
    slack = slack + _error_of_sums(on, expected) * expected.spread
    got, exact, slack = (np.where(special, x.dtype.type(0), x) for x in (got, exact, slack))
    assert_product(got, oracle.Product(exact, slack), expected.dtype)


def _assert_matches(on, got, expected, name="result"):
    if isinstance(expected, reference.Rounded):
        _assert_rounded(on, got, expected)
    elif isinstance(expected, Codes):
        _assert_matches(on, got._asdict(), expected._asdict())
    elif isinstance(expected, dict):
        assert got.keys() == expected.keys()
        for key in expected:
            _assert_matches(on, got[key], expected[key], key)
    elif isinstance(expected, tuple):
        _assert_matches(on, dict(enumerate(got)), dict(enumerate(expected)))
    elif isinstance(expected, np.ndarray | np.generic):
        assert_same_floats(got, np.asarray(expected), name)
    else:
        assert got == expected, name


def assert_answers(on, call, got):
    _assert_matches(on, got, call.evaluate((vars(reference) | vars(expert_reference)).get))
