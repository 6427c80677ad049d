"""A mixture of experts, with its router."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp

import jaxquant as jq
from jaxquant._basics.groups import BLOCK
from jaxquant._basics.types import CODES, Array, dtype_name
from jaxquant._jax.rules.ragged import map_groups
from jaxquant._ops.operation import spec_of
from jaxquant.decoder._config import Routing
from jaxquant.decoder._linear import Linear


def _float_moe(x: Array, gate_up: Array, down: Array, ids: Array, weights: Array) -> Array:
    """Reads only the experts that are used. XLA's `ragged_dot` would give every token to each."""

    def mlp(expert: Array, rows: Array) -> Array:
        return Linear(down[expert]).of_silu(Linear(gate_up[expert])(rows))

    order = jnp.argsort(ids.ravel())
    rows = x.reshape(-1, x.shape[-1])[order // ids.shape[-1]]
    sizes = jnp.bincount(ids.ravel(), length=len(down))
    terms = map_groups(mlp, sizes, {"rows": rows}, spec_of(rows))[jnp.argsort(order)]
    return (terms.reshape(*ids.shape, -1) * weights[..., None]).sum(axis=-2).astype(x.dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Experts:
    """`gate_up` and `down` are floats, or as `moe` takes them with the items in `keywords`."""

    router: Linear
    gate_up: Any
    down: Any
    keywords: tuple[tuple[str, Any], ...] = field(default=(), metadata={"static": True})

    @property
    def is_float(self) -> bool:
        return dtype_name(self.down.dtype) not in CODES

    def laid_out(self, lay_out: Callable[[Any], Any]) -> "Experts":
        if self.is_float:  # XLA multiplies these, as they are
            return self
        is_pair = isinstance(self.gate_up, tuple)
        gate_up = tuple(map(lay_out, self.gate_up)) if is_pair else lay_out(self.gate_up)
        return replace(self, gate_up=gate_up, down=lay_out(self.down))

    def quantized(self, scheme: str) -> "Experts":
        def codes(weight: Array) -> jq.Quantized:
            return jq.quantize_weight(weight, scheme, contract_axes=2, batch_axes=0)

        if scheme == "fp8-block" and self.down.shape[2] % BLOCK:  # no block may hold rows of both
            gate_up: Any = tuple(map(codes, jnp.split(self.gate_up, 2, axis=1)))
        else:
            gate_up = codes(self.gate_up)
        return replace(self, gate_up=gate_up, down=codes(self.down))

    def __call__(self, x: Array, routing: Routing) -> tuple[Array, Array]:
        """The result, and the ids `[..., top_k]` of each token's experts."""
        logits = self.router(x, "float32")
        best, ids = jax.lax.top_k(logits, routing.top_k)
        total = jax.nn.logsumexp(best if routing.normalised else logits, axis=-1, keepdims=True)
        operands = x, self.gate_up, self.down, ids, jnp.exp(best - total)
        if self.is_float:
            return _float_moe(*operands), ids
        return jq.moe(*operands, **dict(self.keywords)), ids
