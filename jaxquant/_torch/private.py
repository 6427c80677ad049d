"""Every private name of torch that jaxquant uses. Look here first when a release breaks it."""

from typing import Any

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _get_tracing_state,
    _is_torch_function_mode_enabled,
    _len_torch_dispatch_stack,
)
from torch._compile import _disable_dynamo
from torch._guards import active_fake_mode as active_fake_mode
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch.autograd import forward_ad
from torch.utils import _pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

pytree = _pytree
# What the benchmark compares with.
scaled_mm, int_mm = torch._scaled_mm, torch._int_mm
scaled_grouped_mm, grouped_mm = torch._scaled_grouped_mm, torch._grouped_mm

make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
without_torch_function = torch._C.DisableTorchFunction
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
disable_dynamo = _disable_dynamo  # unlike the public one, it does not slow our import
is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]
PARAMETER_FLAG = "_is_param"  # which `Parameter` sets on a subclass, in place of wrapping it
CHECKS_DATA_ASSIGNMENT = torch.ops.aten._has_compatible_shallow_copy_type.default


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


def only_default_device_is_set() -> bool:
    """Whether all that `is_observed` sees is `set_default_device` or `with torch.device(...)`."""
    modes = torch.overrides._get_current_function_mode_stack()
    with without_torch_function():
        return all(type(mode) is DeviceContext for mode in modes) and not is_observed()


def native_apply(function: type[torch.autograd.Function]) -> Any:
    """`function.apply`, without the Python in front of it that serves `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def is_tracing_for_export() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_included(torch.DispatchKey.PreDispatch)


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def written_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator's schema says it writes to."""
    return [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(operator._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]


def set_recompile_limit(limit: int) -> None:
    torch._dynamo.config.recompile_limit = limit
