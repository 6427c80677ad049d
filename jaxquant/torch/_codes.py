"""Reads and writes a quantised layer's codes and scales as a matrix of floats."""

import warnings
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

import jaxquant as jq
from jaxquant._api.weights import SCHEMES
from jaxquant._torch import private


def refuse(reason: str) -> NoReturn:
    raise RuntimeError(f"cannot write to the weight of a quantised layer: {reason}")


class Layout(NamedTuple):
    """How a float parameter lies, beside its codes, which are always `[..., N, K]`."""

    transposed: bool = False  # the floats are `[..., K, N]`
    halves: bool = False  # `[E, 2H, D]` is held as `[2, E, H, D]`, so that no block spans both

    def as_codes(self, floats: Tensor) -> Tensor:
        rows = floats.mT if self.transposed else floats
        return rows.unflatten(1, (2, -1)).movedim(1, 0) if self.halves else rows

    def as_floats(self, codes: Tensor) -> Tensor:
        rows = codes.movedim(0, 1).flatten(1, 2) if self.halves else codes
        return rows.mT.contiguous() if self.transposed else rows

    def float_shape(self, codes: Tensor) -> tuple[int, ...]:
        *stack, n, k = codes.shape
        if self.halves:
            stack, n = stack[1:], 2 * n
        return (*stack, k, n) if self.transposed else (*stack, n, k)

    def quantize(self, floats: Tensor, scheme: str) -> jq.Quantized:
        rows = self.as_codes(floats)
        return jq.quantize_weight(rows, scheme, contract_axes=-1, batch_axes=range(rows.ndim - 2))


AS_LINEAR = Layout()


class Codes:
    """A layer's codes and scales, as the memory that a weight and its views share."""

    def __init__(
        self, values: Tensor, scale: Tensor, scheme: str, dtype: torch.dtype, layout: Layout
    ) -> None:
        self.values, self.scale, self.scheme, self.dtype = values, scale, scheme, dtype
        self.layout, self.shape = layout, layout.float_shape(values)
        self.layer: Any = None  # it stays so in compiled code
        self.name = ""  # in that layer
        self._last_write: tuple[object, Tensor] | None = None
        self._continues = False

    def read(self) -> Tensor:
        weight = jq.Quantized(self.values, self.scale, group=SCHEMES[self.scheme][1])
        return self.layout.as_floats(jq.dequantize(weight, self.dtype))

    def read_for_writing(self) -> Tensor:
        """Continues from the last write before it was rounded, as `trunc_normal_` needs."""
        last, self._last_write = self._last_write, None
        self._continues = last is not None and last[0] == self.version()
        return last[1] if last and self._continues else self.read()

    def write(self, floats: Tensor) -> None:
        if self.layer is not None and getattr(self.layer, f"{self.name}_codes") is not self.values:
            refuse(f"its layer has been moved or reloaded since: take `{self.name}` from it again")
        weight = self.layout.quantize(floats, self.scheme)
        if self.layer is not None and not self._continues:
            self._warn_if_rounded_away(floats, weight)
        self.values.copy_(weight.values)
        self.scale.copy_(weight.scale)
        # For backward passes that saved the old codes. Below autograd, `copy_` does not tell them.
        torch.autograd.graph.increment_version((self.values, self.scale))

    def write_and_keep(self, floats: Tensor) -> None:
        self.write(floats)
        if self.layer is not None:
            self._last_write = self.version(), floats

    def version(self) -> object:
        if self.values.is_inference() or self.scale.is_inference():  # these do not count writes
            return object()
        return private.version(self.values), private.version(self.scale)

    def _warn_if_rounded_away(self, floats: Tensor, weight: jq.Quantized) -> None:
        if floats.is_meta or private.is_observed():
            return
        if floats.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        before = self.read().float()
        wanted = floats.float() - before
        made = self.layout.as_floats(jq.dequantize(weight, self.dtype)).float().sub_(before)
        if made.mul_(wanted).sum() < wanted.square_().sum() / 2:
            warnings.warn(
                f"most of a change to a quantised layer's weight is too small for {self.scheme}, "
                "and was rounded away. Keep such an adapter unmerged, or merge it before "
                "quantize_model",
                stacklevel=1,
            )
