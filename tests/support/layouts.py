"""torch tensors that are views into a larger buffer."""

import math

import pytest

torch = pytest.importorskip("torch")

# For a matrix of `r` rows and `c` columns: its strides, and where it starts.
LAYOUTS = {
    "contiguous": lambda r, c: ((c, 1), 256),
    "odd_address": lambda r, c: ((c, 1), 257),
    "transposed": lambda r, c: ((1, r), 256),
    "transposed_slice": lambda r, c: ((1, r + 3), 259),
    "column_slice": lambda r, c: ((c + 32, 1), 272),
    "odd_column_slice": lambda r, c: ((c + 7, 1), 259),
    "every_other_row": lambda r, c: ((2 * c, 1), 256),
    "every_other_column": lambda r, c: ((2 * c, 2), 256),
}


class View:
    """`tensor` lies among bytes of 0xff, which are NaNs to a kernel that reads past it."""

    def __init__(self, on, layout, shape, dtype):
        strides, start = LAYOUTS[layout](*shape)
        size = start + shape[0] * strides[0] + shape[1] * strides[1] + 256
        bits = on.dtype(f"int{8 * on.dtype(dtype).itemsize}")
        self._buffer = torch.full((size,), -1, dtype=bits, device=on.device)
        self._bits = self._buffer.as_strided(shape, strides, start)
        self.tensor = self._bits.view(on.dtype(dtype))

    def surroundings_are_intact(self):
        rest = self._buffer.clone()
        rest.as_strided(self._bits.shape, self._bits.stride(), self._bits.storage_offset()).fill_(
            -1
        )
        return bool((rest == -1).all())


def view_of(on, layout, matrix):
    tensor = View(on, layout, matrix.shape, matrix.dtype.name).tensor
    bits = f"int{8 * matrix.itemsize}"
    tensor.view(on.dtype(bits)).copy_(on.put(matrix.view(bits)))
    return tensor


class GuardBands:
    WIDTH = 4096

    def __init__(self):
        self._bands = []

    def allocate(self, specs, like):
        return [spec and self._allocate(spec, like) for spec in specs]

    def _allocate(self, spec, like):
        dtype = getattr(torch, spec.dtype)
        size = math.prod(spec.shape) * dtype.itemsize
        buffer = like.new_full((size + 2 * self.WIDTH,), -1, dtype=torch.int8)
        self._bands += [buffer[: self.WIDTH], buffer[-self.WIDTH :]]
        return buffer[self.WIDTH : -self.WIDTH].view(dtype).view(spec.shape)

    def are_intact(self):
        """Those that were made since the last time."""
        bands, self._bands = self._bands, []
        return not bands or bool((torch.cat(bands) == -1).all())
