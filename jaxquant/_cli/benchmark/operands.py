"""Recipes for random inputs. Equal recipes share their arrays."""

import math
from dataclasses import dataclass
from typing import TypeAlias

import jax
import numpy as np

from jaxquant._api.quantized import Quantized
from jaxquant._basics.groups import Group
from jaxquant._basics.types import Array, Shape
from jaxquant._cli.benchmark import reference

SEED = jax.ShapeDtypeStruct((4,), "uint32")


@dataclass(frozen=True)
class Floats:
    """Normally distributed values."""

    shape: Shape
    mean: float = 0.0
    spread: float = 1.0
    dtype: str = "bfloat16"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * jax.numpy.dtype(self.dtype).itemsize

    def make(self, seed: Array) -> Array:
        key = jax.random.wrap_key_data(seed, impl="rbg")  # much quicker to trace than the default
        return (self.mean + self.spread * jax.random.normal(key, self.shape)).astype(self.dtype)


@dataclass(frozen=True)
class Codes:
    """Normally distributed values, quantised by the framework's own operations. May be a stack."""

    shape: Shape
    dtype: str
    group: Group
    spread: float = 1.0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape)

    def make(self, seed: Array) -> Quantized:
        values = Floats(self.shape, spread=self.spread, dtype="float32").make(seed)
        return Quantized(*reference.quantize(values, self.dtype, self.group), group=self.group)


@dataclass(frozen=True)
class Repeated:
    """One row of int8 values over and over. Read as float32 they are normal numbers."""

    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape)

    def make(self, seed: Array) -> Array:
        key = jax.random.wrap_key_data(seed, impl="rbg")
        row = jax.random.randint(key, self.shape[-1:], 48, 64).astype("int8")
        return jax.numpy.broadcast_to(row, self.shape)


@dataclass(frozen=True, eq=False)
class Fixed:
    """The same values for every call, such as a routing."""

    values: np.ndarray

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def make(self, seed: Array) -> Array:
        return jax.numpy.asarray(self.values)


Operand: TypeAlias = Floats | Codes | Repeated | Fixed
