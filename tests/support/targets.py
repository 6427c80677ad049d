"""A target is a framework and a device. Tests keep their data in NumPy and move it with these."""

import contextlib
import functools
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from jaxquant import _core

from support.oracle import Codes

NAMES = ("jax-cpu", "torch-cpu", "jax-cuda", "torch-cuda")
HAS_TORCH = importlib.util.find_spec("torch") is not None

if HAS_TORCH:
    import torch


class Target:
    def put(self, value):
        """Moves the NumPy arrays in `value` to the device; `Codes` become a `Quantized`."""
        if isinstance(value, Codes):
            values, scale, zero_point, group = self.put(tuple(value))
            return jq.Quantized(values, scale, zero_point=zero_point, group=group)
        if isinstance(value, dict):
            return {key: self.put(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self.put(item) for item in value)
        return self._from_numpy(value) if isinstance(value, np.ndarray) else value

    def get(self, value):
        """The reverse of `put`. Every array must belong to this framework and device."""
        if isinstance(value, jq.Quantized):
            return Codes(*self.get((value.values, value.scale, value.zero_point)), value.group)
        if isinstance(value, list | tuple):
            return type(value)(self.get(item) for item in value)
        return None if value is None else self._to_numpy(value)

    def call(self, function, /, *args, **kwargs):
        """Calls `function` on the device, from NumPy and to NumPy."""
        return self.get(function(*self.put(args), **self.put(kwargs)))

    def as_default(self):
        return contextlib.nullcontext()

    def release_memory(self):
        pass


class JaxTarget(Target):
    framework = "jax"

    def __init__(self, platform):
        self.platform = platform
        self.device = jax.devices(platform)[0]

    def _from_numpy(self, array):
        return jax.device_put(array, self.device)

    def _to_numpy(self, array):
        assert isinstance(array, jax.Array)
        assert array.devices() == {self.device}
        return np.asarray(array)

    def as_default(self):
        return jax.default_device(self.device)

    def dtype(self, name):
        return jnp.dtype(name)

    def jit(self, function):
        return jax.jit(function)

    def repeat_rows(self, pattern, rows):
        """`rows` rows that cycle through those of `pattern`, made on the device."""
        return jax.jit(lambda p: _repeat_rows(jnp, p, rows))(self.put(pattern))

    def repeats_rows(self, array, pattern):
        """Whether `array` has the bits of `repeat_rows(pattern)`, compared on the device."""

        def compare(array, pattern):
            bits = jax.lax.bitcast_convert_type(array, pattern.dtype)
            return (bits == _repeat_rows(jnp, pattern, len(array))).all()

        return bool(jax.jit(compare)(array, self.put(_as_integers(pattern))))


class Portable(JaxTarget):
    """Lowers for a TPU, which has no kernels, and runs that on the CPU."""

    def jit(self, function):
        anywhere = [jax.export.DisabledSafetyCheck.platform()]

        def run(*arguments):
            # The export would refuse any custom call of ours.
            export = jax.export.export(
                jax.jit(function), platforms=["tpu"], disabled_checks=anywhere
            )
            return export(*arguments).call(*arguments)

        return run


class TorchTarget(Target):
    framework = "torch"

    def __init__(self, platform):
        self.platform = platform
        self.device = torch.device("cpu") if platform == "cpu" else torch.device("cuda", 0)

    def _from_numpy(self, array):
        bits = torch.from_numpy(_as_integers(array).copy())
        return bits.to(self.device).view(self.dtype(array.dtype.name))

    def _to_numpy(self, tensor):
        assert isinstance(tensor, torch.Tensor)
        assert tensor.device == self.device
        bits = tensor.detach().view(self.dtype(f"int{8 * tensor.element_size()}"))
        return bits.cpu().numpy().view(str(tensor.dtype).removeprefix("torch."))

    def release_memory(self):
        torch.cuda.empty_cache()

    def dtype(self, name):
        return getattr(torch, name)

    def jit(self, function):
        return function

    def repeat_rows(self, pattern, rows):
        bits = _repeat_rows(torch, self.put(_as_integers(pattern)), rows)
        return bits.view(self.dtype(pattern.dtype.name))

    def repeats_rows(self, tensor, pattern):
        expected = self.repeat_rows(_as_integers(pattern), len(tensor))
        return torch.equal(tensor.view(expected.dtype), expected)


def _as_integers(array):
    return array.view(f"i{array.itemsize}")


def _repeat_rows(module, pattern, rows):
    return module.tile(pattern, (-(-rows // len(pattern)), 1))[:rows]


@functools.cache
def find(name):
    """The target of this name, or `None` if it needs a GPU that is not there."""
    framework, platform = name.split("-")
    if platform == "cuda" and _core.cuda_version is None:
        return None
    if framework == "torch":
        return TorchTarget(platform) if platform == "cpu" or torch.cuda.is_available() else None
    try:
        return JaxTarget(platform)
    except RuntimeError:
        return None
