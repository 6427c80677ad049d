"""Flax's three linear layers, with a `QuantizedKernel` in the place of the kernel."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxquant._api.weights import check_scheme
from jaxquant._basics.types import Array
from jaxquant._jax.flatten import explicit_mesh, shard_like_floats
from jaxquant.flax._kernel import KernelAxes, QuantizedKernel, multiply
from jaxquant.flax._overrides import check_no_override
from jaxquant.flax._stand_in import READ_ONLY_MESSAGE


class _Equation(NamedTuple):
    """An einsum that is a product of matrices. `.` stands for an ellipsis."""

    x: str
    kernel: str
    out: str

    @classmethod
    def parse(cls, text: str) -> "_Equation":
        operands, _, out = text.replace(" ", "").replace("...", ".").partition("->")
        x, _, kernel = operands.partition(",")
        terms = x, kernel, out
        if (
            "." in kernel
            or any(len(set(term)) != len(term) for term in terms)
            or any("".join(terms).count(letter) < 2 for letter in "".join(terms))
            or set(kernel) <= set(out)
        ):
            raise ValueError(f"{text!r} is not a product of matrices")
        return cls(*terms)

    def letters(self) -> tuple[list[str], list[str], list[str]]:
        """The kernel's batch, output and contracted letters."""
        return (
            [c for c in self.kernel if c in self.x and c in self.out],
            [c for c in self.kernel if c not in self.x],
            [c for c in self.kernel if c not in self.out],
        )

    def axes(self) -> KernelAxes:
        rank = len(self.kernel)
        return KernelAxes(
            *(tuple(self.kernel.index(c) - rank for c in role) for role in self.letters())
        )


def kernel_axes(layer: Any) -> KernelAxes:
    """Raises a `ValueError` for an `Einsum` that is not a product of matrices."""
    if isinstance(layer, nnx.Einsum):
        return _Equation.parse(layer.einsum_str).axes()
    if isinstance(layer, nnx.Linear):
        return KernelAxes((), (-1,), (-2,))
    outputs = len(layer.out_features)
    inputs = outputs + len(layer.in_features)
    batch = tuple(range(-inputs - len(layer.batch_axis), -inputs))
    return KernelAxes(batch, tuple(range(-outputs, 0)), tuple(range(-inputs, -outputs)))


def _promoted(layer: Any, inputs: Array) -> tuple[Array, Array | None, Any]:
    """The inputs, the bias and the output's dtype, as the float layer would have them."""
    bias = None if layer.bias is None else layer.bias[...]
    dtype = layer.dtype
    if dtype is None:
        dtype = jnp.result_type(inputs, layer.kernel.dtype, *(() if bias is None else (bias,)))
    out_dtype = layer.preferred_element_type or dtype
    if bias is not None:
        bias, out_dtype = bias.astype(dtype), jnp.result_type(out_dtype, dtype)
    return jnp.asarray(inputs, dtype), bias, out_dtype


def _reshard(out: Array, sharding: Any, layer: Any, base: Any, x: Array, *arguments: Any) -> Array:
    """Shards the result as the caller asks, or else as the float layer of class `base` would."""
    if sharding is not None:
        return jax.sharding.reshard(out, sharding)
    codes, bias = layer.kernel._arrays()[0], None if layer.bias is None else layer.bias[...]
    if explicit_mesh(x, codes, bias) is None:
        return out

    def float_call() -> Array:
        twin = object.__new__(base)
        kernel = layer.kernel._in_float_layout(codes).astype(layer.kernel.dtype)
        vars(twin).update(vars(layer), kernel=kernel)
        return twin(x, *arguments)

    return shard_like_floats(out, float_call)


class _QuantizedLayer(nnx.Module):
    kernel: Any

    def __init__(self, *args: Any, scheme: str, **kwargs: Any) -> None:
        check_scheme(scheme)
        super().__init__(*args, **kwargs)
        self.kernel = QuantizedKernel(self.kernel, scheme, kernel_axes(self))

    def __setattr__(self, name: str, value: Any) -> None:
        is_quantized = name == "kernel" and isinstance(vars(self).get(name), QuantizedKernel)
        if is_quantized and not isinstance(value, QuantizedKernel):
            raise AttributeError(READ_ONLY_MESSAGE)
        super().__setattr__(name, value)


class QuantizedLinear(_QuantizedLayer, nnx.Linear):
    """An `nnx.Linear` that multiplies in 8 bits. It takes the same arguments, and a `scheme`."""

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        check_no_override(self)
        x, bias, out_dtype = _promoted(self, inputs)
        out = multiply(self.kernel, x, (), (-1,), bias, out_dtype)
        return _reshard(out, out_sharding, self, nnx.Linear, x)


class QuantizedLinearGeneral(_QuantizedLayer, nnx.LinearGeneral):
    """An `nnx.LinearGeneral` in 8 bits. It takes the same arguments, and a `scheme`."""

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        check_no_override(self)
        x, bias, out_dtype = _promoted(self, inputs)
        # Flax pairs the kernel's axes with the input's in ascending order, however they are listed.
        batch, contract = (
            sorted(a % x.ndim for a in axes) for axes in (self.batch_axis, self.axis)
        )
        out = multiply(self.kernel, x, batch, contract, bias, out_dtype)
        return _reshard(out, out_sharding, self, nnx.LinearGeneral, x)


class QuantizedEinsum(_QuantizedLayer, nnx.Einsum):
    """An `nnx.Einsum` that multiplies in 8 bits. It takes the same arguments, and a `scheme`."""

    def __call__(
        self, inputs: Array, einsum_str: str | None = None, out_sharding: Any = None
    ) -> Array:
        text = einsum_str or self.einsum_str
        equation = _Equation.parse(text)
        if equation.axes() != self.kernel._axes:
            raise ValueError(
                f"einsum_str {text!r} uses the kernel's axes in another way than they were "
                "quantised for: name this layer in quantize_model's skip"
            )
        check_no_override(self)
        x, bias, out_dtype = _promoted(self, inputs)
        hidden = [str(axis) for axis in range(x.ndim - len(equation.x) + 1)]
        x_axes, out_axes = (
            [axis for letter in term for axis in (hidden if letter == "." else letter)]
            for term in (equation.x, equation.out)
        )
        if len(x_axes) != x.ndim:
            raise ValueError(f"inputs has shape {x.shape}, which does not fit {text!r}")

        batch, outputs, contract = equation.letters()
        if bias is not None:  # Flax lays the bias out in the order of the result's axes
            stored = [c for c in out_axes if c in equation.kernel]
            bias = bias.reshape([self.kernel.shape[equation.kernel.index(c)] for c in stored])
            bias = bias.transpose([stored.index(c) for c in batch + outputs])
        positions = ([x_axes.index(c) for c in role] for role in (batch, contract))
        out = multiply(self.kernel, x, *positions, bias, out_dtype)  # type: ignore[call-arg]
        found = batch + [axis for axis in x_axes if axis not in equation.kernel] + outputs
        out = out.transpose([found.index(axis) for axis in out_axes])
        return _reshard(out, out_sharding, self, nnx.Einsum, x, text)
