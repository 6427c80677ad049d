"""Reads and writes a quantised layer's codes and scales as a matrix of floats."""

import warnings
from typing import Any, NoReturn

import torch
from torch import Tensor

import jaxquant as jq
from jaxquant._api.weights import SCHEMES
from jaxquant._torch import private


def refuse(reason: str) -> NoReturn:
    raise RuntimeError(f"cannot write to the weight of a quantised layer: {reason}")


class Codes:
    """A layer's codes and scales, as the memory that a weight and its views share."""

    def __init__(self, values: Tensor, scale: Tensor, scheme: str, dtype: torch.dtype) -> None:
        self.values, self.scale, self.scheme, self.dtype = values, scale, scheme, dtype
        self.layer: Any = None  # it stays so in compiled code
        self._last_write: tuple[object, Tensor] | None = None
        self._continues = False

    def read(self) -> Tensor:
        weight = jq.Quantized(self.values, self.scale, group=SCHEMES[self.scheme][1])
        floats: Tensor = jq.dequantize(weight, self.dtype)
        return floats

    def read_for_writing(self) -> Tensor:
        """Continues from the last write before it was rounded, as `trunc_normal_` needs."""
        last, self._last_write = self._last_write, None
        self._continues = last is not None and last[0] == self.version()
        return last[1] if last and self._continues else self.read()

    def write(self, floats: Tensor) -> None:
        if self.layer is not None and self.layer.weight_codes is not self.values:
            refuse("its layer has been moved or reloaded since: take `weight` from it again")
        weight = jq.quantize_weight(floats, self.scheme, contract_axes=1)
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
        made = jq.dequantize(weight, self.dtype).float().sub_(before)
        if made.mul_(wanted).sum() < wanted.square_().sum() / 2:
            warnings.warn(
                f"most of a change to a quantised layer's weight is too small for {self.scheme}, "
                "and was rounded away. Keep such an adapter unmerged, or merge it before "
                "quantize_model",
                stacklevel=1,
            )
