"""Every private name of torch that jaxquant uses. Look here first when a release breaks it."""

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _get_tracing_state,
    _is_torch_function_mode_enabled,
    _len_torch_dispatch_stack,
)
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch.autograd import forward_ad
from torch.utils import _pytree

pytree = _pytree
scaled_mm, int_mm = torch._scaled_mm, torch._int_mm  # what the benchmark compares with


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def is_observed() -> bool:
    """Whether a tracer, a mode or a transformation wants to see the operators."""
    return bool(
        _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _get_tracing_state()
    )


def set_recompile_limit(limit: int) -> None:
    torch._dynamo.config.recompile_limit = limit
