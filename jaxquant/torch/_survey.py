"""Decides which layers of a torch model can run in 8 bits, and why each other one cannot."""

import re

from torch import nn

from jaxquant._basics.types import FLOATS, dtype_name
from jaxquant._models import conversion
from jaxquant.torch._extended import Form
from jaxquant.torch._module import QuantizedModule
from jaxquant.torch._probes import Prober, is_experts

LINEAR = Form()
_ROUTER = re.compile(r"router|gating|(^|_)gate$")


def calls_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) and not conversion.bypasses(
        type(layer), nn.Linear, "forward"
    )


def routers(modules: dict[str, nn.Module]) -> set[str]:
    """The paths of all that is named like a router and lies beside experts."""
    found: set[str] = set()
    for path, module in modules.items():
        children = dict(module.named_children())
        if any("expert" in name or is_experts(child) for name, child in children.items()):
            gates = [name for name in children if _ROUTER.search(name)]
        else:
            gates = [name for name in children if "router" in name]
        for name in gates:
            found |= dict(children[name].named_modules(prefix=f"{path}.{name}".lstrip("."))).keys()
    return found


def _matrices(module: nn.Module) -> list[str]:
    parameters = module.named_parameters(recurse=False)
    return [name for name, each in parameters if nn.parameter.is_lazy(each) or each.ndim > 1]


def _obstacle_in(name: str, weight: nn.Parameter | None) -> str | None:
    if weight is None:
        return f"its {name} is computed, by a parametrisation or a hook"
    if type(weight) is not nn.Parameter:
        return f"its {name} is a {type(weight).__name__}, not a plain parameter"
    if dtype_name(weight.dtype) not in FLOATS or not weight.ndim > 1:
        return f"its {name} is {dtype_name(weight.dtype)} {list(weight.shape)}"
    if weight.device.type not in ("cpu", "cuda", "meta"):
        return f"there are no kernels for {weight.device.type}"
    return None


def _form_of(layer: nn.Module, parent: nn.Module | None, prober: Prober | None) -> Form | str:
    is_linear = isinstance(layer, nn.Linear)
    if isinstance(layer, QuantizedModule):
        return conversion.ALREADY
    if not (is_linear or prober):
        return f"{conversion.class_name(layer)} is not a Linear"
    for name in ["weight"] if is_linear else _matrices(layer):
        if obstacle := _obstacle_in(name, layer._parameters.get(name)):
            return obstacle
    if isinstance(parent, nn.MultiheadAttention):
        return "MultiheadAttention reads its weight, and never calls it"
    if "forward" not in vars(layer):
        if calls_linear(layer):
            shape = list(layer.get_parameter("weight").shape)
            return LINEAR if len(shape) == 2 else f"its weight has shape {shape}"
        if prober and hasattr(parent, "parameter_name"):  # as PEFT's `target_parameters` has
            return "an adapter replaces its parameters while it runs"
        if prober:
            return prober.form_of(layer)
    return "it has its own forward, which does not call super().forward"


def survey(
    modules: dict[str, nn.Module], unwanted: dict[str, str], *, extended: bool
) -> tuple[dict[str, Form], dict[str, str]]:
    """The form of each layer to convert, and the reason for each other one that has a matrix."""
    forms, left = {}, {}
    prober = Prober() if extended else None
    for path, module in modules.items():
        if isinstance(module, nn.Linear | QuantizedModule) or _matrices(module):
            parent = modules[path.rpartition(".")[0]] if path else None
            found = unwanted.get(path) or _form_of(module, parent, prober)
            if isinstance(found, Form):
                forms[path] = found
            else:
                left[path] = found

    owners: dict[int, list[str]] = {}
    for path, module in modules.items():
        weights = forms.get(path, LINEAR).layouts
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None:
                owner = path if name in weights else f"{path}.{name}".lstrip(".")
                owners.setdefault(id(tensor), []).append(owner)
    for paths in owners.values():
        if len({forms[path].transposed for path in paths if path in forms}) > 1:
            left |= {path: "its weight is also used transposed" for path in paths if path in forms}
    conversion.leave_tied_layers(left, owners.values(), set(forms))
    return {path: form for path, form in forms.items() if path not in left}, left
