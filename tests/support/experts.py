"""Inputs for `ragged_linear` and `moe`, and both functions in NumPy."""

import itertools

import numpy as np

from support import data, oracle
from support.checks import relative_error
from support.oracle import F32, Codes


def expert_of(w, expert):
    """One matrix of `Codes` whose scales may be shared."""
    return w._replace(values=w.values[expert], scale=w.scale[expert % len(w.scale)])


def _rows_of(a, rows):
    def cut(table):
        return table if table is None or len(table) < len(a.values) else table[rows]

    return Codes(a.values[rows], cut(a.scale), cut(a.zero_point), a.group)


def groups(group_sizes, m):
    """A slice of the rows for each expert."""
    ends = [min(end, m) for end in itertools.accumulate(max(int(n), 0) for n in group_sizes)]
    return [slice(*pair) for pair in itertools.pairwise([0, *ends])]


def quantize_for(x, w, **keywords):
    group = (1, 128) if w.group == (128, 128) else None
    dtype = "int8" if w.values.dtype == np.int8 else "fp8"
    return oracle.quantize(x, dtype, **{"group": group} | keywords)


def ragged_linear(x, w, group_sizes, bias=None, **keywords):
    a = x if isinstance(x, Codes) else quantize_for(x, w, **keywords)
    exact, slack = np.zeros((2, len(a.values), w.values.shape[1]))
    for expert, rows in enumerate(groups(group_sizes, len(exact))):
        if rows.start < rows.stop:
            own = _rows_of(a, rows), expert_of(w, expert), None if bias is None else bias[expert]
            exact[rows], slack[rows] = oracle.scaled_matmul(*own)
    return oracle.Product(exact, slack)


def moe(
    x, gate_up, down, expert_ids, expert_weights, activation="silu", first_expert=0, **keywords
):
    """The sum in float64, of terms that are rounded as the result's dtype asks."""
    dtype = keywords.pop("out_dtype", x.dtype)

    def linear(x, w, expert):
        product = oracle.scaled_matmul(quantize_for(x, w, **keywords), expert_of(w, expert))
        return product.exact.astype(F32).astype(dtype)

    total = np.zeros(x.shape)
    chosen = expert_ids.astype(object) - first_expert
    for expert in set(chosen.flat) & set(range(len(down.values))):
        slots = np.nonzero(chosen == expert)
        halves = [gate_up] if isinstance(gate_up, Codes) else gate_up
        gates = (linear(x[slots[:-1]], w, expert) for w in halves)
        terms = linear(oracle.gated(*gates, activation=activation), down, expert)
        np.add.at(total, slots[:-1], expert_weights[slots].astype(np.float64)[:, None] * terms)
    return total


def assert_moe(got, exact, scheme):
    """A last bit of a gate can change a hidden code, which moves a token by a part of one step."""
    assert got.shape == exact.shape
    rounding = 0 if got.dtype == F32 else 2.0**-8
    assert relative_error(got, exact) < rounding + (1e-3 if scheme == "int8" else 1e-2)
    errors = np.linalg.norm(got.astype(np.float64) - exact, axis=-1)
    assert (errors <= (0.02 if scheme == "int8" else 0.08) * np.linalg.norm(exact, axis=-1)).all()


def weight(scheme, *shape, seed=0):
    group = (128, 128) if scheme == "fp8-block" else (1, -1)
    w = data.operand(shape, scheme.removesuffix("-block"), group, seed=seed)
    return w._replace(scale=w.scale * F32(4 / np.sqrt(shape[-1])))


def layer(scheme, tokens, top_k, experts, d, h, *, pair=False, stack=(), dtype="bfloat16", seed=0):
    """The arguments of `moe`, by name."""
    rng = np.random.default_rng([seed, top_k, experts])
    rows = tokens if isinstance(tokens, tuple) else (tokens,)
    halves = [
        weight(scheme, *stack, experts, h if pair else 2 * h, d, seed=seed + i)
        for i in range(1 + pair)
    ]
    return {
        "x": data.floats((*rows, d), dtype, seed),
        "gate_up": tuple(halves) if pair else halves[0],
        "down": weight(scheme, *stack, experts, d, h, seed=seed + 2),
        "expert_ids": rng.integers(0, experts, (*rows, top_k), np.int32),
        "expert_weights": rng.uniform(0.1, 1, (*rows, top_k)).astype(F32),
    }


def layer_at(arguments, index):
    """Those arguments, with one layer of their stacked weights."""

    def pick(w):
        return expert_of(w, index) if isinstance(w, Codes) else tuple(map(pick, w))

    return arguments | {name: pick(arguments[name]) for name in ("gate_up", "down")}
