"""A quantiser as this package does it, as XLA does it, and as it is checked."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxquant as jq
from jaxquant._basics.groups import Group, group_counts
from jaxquant._basics.types import Array, Shape, dtype_name
from jaxquant._cli.benchmark import reference
from jaxquant._cli.benchmark.cases import Problem
from jaxquant._cli.benchmark.operands import Floats

GROUPS: dict[str, Group] = {
    "static": jq.PER_TENSOR,
    "row": jq.PER_ROW,
    "1x128": (1, 128),
    "tensor": jq.PER_TENSOR,
    "128x128": (128, 128),
    "column": jq.PER_COLUMN,
}
# For each element of a bfloat16 input. A copy moves 4.
BYTES_MOVED = {"plain": 3.0, "silu": 2.5, "rms": 3.0, "add-rms": 7.0, "weight": 3.0}


class Quantizer(NamedTuple):
    """Its operands are `x`, any that the producer takes, and the scale if that is static.

    Its result is the codes, the scale if that is dynamic, and `x + residual` if there is one.
    """

    producer: str
    mode: str
    dtype: str

    def problem(self, shape: Shape) -> Problem:
        rows, columns = shape
        operands = [Floats(shape)]
        if self.producer == "add-rms":
            operands.append(Floats(shape, spread=0.5))
        if self.producer in ("rms", "add-rms"):
            operands.append(Floats((columns,), mean=1.0, spread=0.1))
        if self.mode == "static":
            operands.append(Floats((1, 1), mean=0.05, spread=0.001, dtype="float32"))
        codes = {"silu": (rows, columns // 2), "weight": (columns, rows)}.get(self.producer, shape)
        result = self._result(
            jax.ShapeDtypeStruct(codes, dtype_name(self.dtype)),
            jax.ShapeDtypeStruct(group_counts(codes, GROUPS[self.mode]), "float32"),
            jax.ShapeDtypeStruct(shape, "bfloat16"),
        )
        return Problem(tuple(operands), result, self.error, tolerance=1.0)

    def _result(self, codes: Any, scale: Any, total: Any) -> tuple[Any, ...]:
        # A static scale is left out, since XLA would copy an input that is also an output.
        result = (codes,) if self.mode == "static" else (codes, scale)
        return (*result, total) if self.producer == "add-rms" else result

    def ours(self, *operands: Array) -> tuple[Array, ...]:
        options: dict[str, Any] = {"dtype": self.dtype, "group": GROUPS[self.mode]}
        if self.mode == "static":
            operands, options["scale"] = operands[:-1], operands[-1]
        total = None
        if self.producer == "weight":
            scheme = self.dtype if self.mode == "row" else "fp8-block"
            q = jq.quantize_weight(operands[0], scheme, contract_axes=0)
        elif self.producer == "add-rms":
            q, total = jq.add_rms_norm_quantize(*operands, **options)
        elif self.producer == "rms":
            q = jq.rms_norm_quantize(*operands, **options)
        elif self.producer == "silu":
            q = jq.silu_mul_quantize(*operands, **options)
        else:
            q = jq.quantize(*operands, **options)
        return self._result(q.values, q.scale, total)

    def _produce(self, x: Array, *others: Array) -> tuple[Array, Array]:
        """The values to quantise, and `x` with any residual added, in float32."""
        x = x.astype("float32")
        if self.producer == "add-rms":
            x, others = x + others[0], others[1:]
        if self.producer in ("rms", "add-rms"):
            return x * jax.lax.rsqrt((x * x).mean(axis=1, keepdims=True) + 1e-6) * others[0], x
        if self.producer == "silu":
            gate, up = jnp.split(x, 2, axis=1)
            return jax.nn.silu(gate) * up, x
        return x.T if self.producer == "weight" else x, x

    def _scale(self, values: Array, operands: tuple[Array, ...]) -> Array:
        if self.mode == "static":
            return operands[-1]
        return reference.dynamic_scale(values, self.dtype, GROUPS[self.mode])

    def xla(self, *operands: Array) -> tuple[Array, ...]:
        values, total = self._produce(*operands)
        scale = self._scale(values, operands)
        codes = reference.encode(values, scale, self.dtype)
        return self._result(codes, scale, total.astype("bfloat16"))

    def error(self, result: tuple[Array, ...], *operands: Array) -> Array:
        values, total = self._produce(*operands)
        scale, errors = self._scale(values, operands), []
        if self.mode != "static":
            errors.append(reference.floats_error(result[1], scale))
            scale = result[1]
        if self.producer == "add-rms":
            errors.append(reference.floats_error(result[-1], total))
        errors.append(reference.codes_error(result[0], scale, values, self.dtype))
        return jnp.stack(errors).max()
