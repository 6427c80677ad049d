"""The backward pass of docs/training.md, in NumPy."""

import itertools

import numpy as np

from support import oracle
from support.checks import relative_error


def bounds(sizes, m):
    ends = np.minimum(np.cumsum(np.clip(sizes, 0, m)), m)
    return list(itertools.pairwise([0, *map(int, ends)]))


def backward_codes(matrix, scheme, of_weight=False):
    """Scales run along the rows, with no floor."""
    if scheme == "fp8-block":
        group = (128 if of_weight else 1, 128)
        return oracle.quantize(matrix, "fp8", group=group, amax_floor=0)
    # A whole row, by the rule of groups.
    whole = oracle.quantize(matrix, scheme, group=(1, max(matrix.shape[1], 1)), amax_floor=0)
    return whole._replace(group=(1, -1))


def _product(a, b):
    return oracle.scaled_matmul(a, b).exact


def dense_gradients(x, w, dy, scheme):
    """`dx` and `dw`, in float64, from the rounded operands."""
    tokens, dy = x.reshape(-1, x.shape[-1]), dy.reshape(-1, dy.shape[-1])
    dx = _product(backward_codes(dy, scheme), backward_codes(w.T, scheme, of_weight=True))
    dw = _product(backward_codes(dy.T, scheme), backward_codes(tokens.T, scheme))
    return dx.reshape(x.shape), dw


def ragged_gradients(x, w, sizes, dy, scheme):
    dx, dw = np.zeros(x.shape), np.zeros(w.shape)
    for expert, (start, end) in enumerate(bounds(sizes, len(x))):
        if end > start:
            rows = slice(start, end)
            dx[rows], dw[expert] = dense_gradients(x[rows], w[expert], dy[rows], scheme)
    return dx, dw


def assert_product_of_codes(on, got, like, exact, scheme):
    """`got` is `exact`, but for the roundings of its sums and of its dtype."""
    assert (got.shape, got.dtype) == (like.shape, like.dtype)
    narrow_sums = on.platform == "cuda" and scheme != "int8"  # see docs/numerics.md
    limit = 2**-8 if like.dtype != np.float32 else 1e-3 if narrow_sums else 1e-6
    assert relative_error(got, exact) < limit
