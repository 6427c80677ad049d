"""Finds out what a layer computes, by running its `forward` on a copy that has made-up weights."""

import contextlib
import copy
import functools
import inspect
import itertools
import math
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from jaxquant._models.conversion import class_name
from jaxquant._torch import private
from jaxquant.torch._extended import DOWN, GATE_UP, Form

_F32, _BF16 = torch.float32, torch.bfloat16
_MOST_DRAWN = 100_003  # and then repeated, which is faster. A prime, so that rows differ.
# Beside views, these are all that a linear layer needs. A clamp or a branch could hide in values.
_LINEAR_OPERATORS = {
    *("mm", "bmm", "mv", "addmm", "addmv", "baddbmm", "add", "add_"),
    *("clone", "_to_copy", "_unsafe_view", "squeeze_"),
}
# The input's leading axes and dtype, the weight's dtype, and whether the layer is training.
_CALLS = (
    ((3,), _F32, _F32, False),
    ((2, 3), _F32, _F32, True),
    ((2, 1, 3), _F32, _F32, False),
    ((2, 3), _BF16, _BF16, False),
    ((2, 3), _BF16, _F32, False),
)
_OF_EVERY_MODULE = set(vars(nn.Module()))
_ACTIVATIONS: dict[str, Any] = {
    "silu": nn.functional.silu,
    "gelu_tanh": functools.partial(nn.functional.gelu, approximate="tanh"),
}


class _OnlyLinear(private.TorchDispatchMode):
    """Stops at the first operator that a linear layer would not run."""

    other: str | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        narrows = (kwargs or {}).get("dtype", _F32) not in (_F32, _BF16, torch.float64)
        if narrows or name == "detach" or not (op.is_view or name in _LINEAR_OPERATORS):
            self.other = name
            raise NotImplementedError(name)
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def _in_plain_torch() -> Iterator[None]:
    """On the CPU, apart from the caller's modes and random numbers."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
    ):
        torch.default_generator.manual_seed(0)
        yield


def _made_up(*shape: int, dtype: torch.dtype = _F32) -> Tensor:
    """Random values. A stack's matrices overlap in memory, so it costs little more than one."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if len(shape) == 3:
        strides[0] = 17
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    drawn = torch.randn(min(span, _MOST_DRAWN)).to(dtype)
    return drawn.repeat(-(-span // len(drawn))).as_strided(shape, strides)


def _call(layer: nn.Module, tensors: dict[str, Tensor], training: bool, *inputs: Tensor) -> Any:
    """The result of the layer's own `forward`, or the error that it raised."""
    twin = copy.copy(layer)
    twin._parameters = layer._parameters | tensors  # type: ignore[assignment]
    twin._modules = copy.deepcopy(layer._modules)
    twin.train(training)
    before = dict(vars(twin))
    try:
        # transformers' decorator would choose among kernels that all do what this does.
        forward = type(layer).forward
        result = (inspect.unwrap(forward) if len(inputs) > 1 else forward)(twin, *inputs)
    except Exception as error:  # anything: this is not our code, nor an input that it expects
        return error
    keeps_something = any(before.get(key) is not value for key, value in vars(twin).items())
    return None if keeps_something else result


def _agree(found: Any, expected: Tensor, dtype: torch.dtype) -> bool:
    if not isinstance(found, Tensor) or (found.shape, found.dtype) != (expected.shape, dtype):
        return False
    tolerance = 2e-5 if dtype == _F32 else 2e-2
    return bool((found - expected).norm() <= tolerance * expected.norm())


def _arguments(layer: nn.Module) -> tuple[str, ...]:
    """The names of the arguments of `forward`, or none if it takes any number of them."""
    parameters = inspect.signature(layer.forward).parameters.values()
    named = all(each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)
    return tuple(each.name for each in parameters) if named else ()


def _is_linear(layer: nn.Module, form: Form) -> bool:
    shapes = {name: parameter.shape for name, parameter in layer.named_parameters()}
    n, k = reversed(shapes[form.weight]) if form.transposed else shapes[form.weight]
    if shapes.get(form.bias, (n,)) != (n,):
        return False
    agreed = False
    # On shapes first, which rules out an embedding before any floats are made for it.
    for device, (rows, x_dtype, dtype, training) in itertools.product(("meta", "cpu"), _CALLS):
        with torch.device(device):
            x = _made_up(math.prod(rows), k, dtype=x_dtype).view(*rows, k)
            tensors = {name: _made_up(*shape, dtype=dtype) for name, shape in shapes.items()}
        with _OnlyLinear() as operators:  # type: ignore[no-untyped-call]
            found = _call(layer, tensors, training, x)
        if operators.other:
            return False
        if device == "cpu" and not isinstance(found, Exception):
            weight = tensors[form.weight].float()
            expected = x.float() @ (weight if form.transposed else weight.T)
            if not (agreed := _agree(found, expected + tensors.get(form.bias, 0), x_dtype)):
                return False
    return agreed


def _linear_form(layer: nn.Module) -> Form | str:
    ranks = {name: parameter.ndim for name, parameter in layer.named_parameters()}
    if sorted(ranks.values()) not in ([2], [1, 2]) or [*layer.children(), *layer.buffers()]:
        return f"{class_name(layer)} holds something other than a matrix and a bias"
    no_bias = "bias" if getattr(layer, "bias", None) is None else ""  # it may be a flag
    weight, bias, *_ = *sorted(ranks, key=ranks.__getitem__, reverse=True), no_bias
    if len(arguments := _arguments(layer)) != 1:
        return "its forward does not take exactly one argument"
    forms = (Form(weight, bias, transposed, arguments) for transposed in (False, True))
    other = f"{class_name(layer)} does not do a plain linear layer's work"
    return next((form for form in forms if _is_linear(layer, form)), other)


def _experts_form(layer: nn.Module) -> Form | str:
    shapes = {name: parameter.shape for name, parameter in layer.named_parameters()}
    if shapes.keys() != {GATE_UP, DOWN} or [*layer.buffers()]:
        return f"its experts hold more than {GATE_UP} and {DOWN}, such as biases"
    count, width, hidden = shapes[DOWN]
    if transposed := shapes[GATE_UP] == (count, hidden, 2 * width):
        width, hidden = hidden, width
    elif shapes[GATE_UP] != (count, 2 * hidden, width):
        return f"its {GATE_UP} and {DOWN} do not have the shapes of gated experts"
    if len(arguments := _arguments(layer)) != 3:
        return "its forward does not take just the tokens, their experts and those experts' weights"

    tensors = {name: _made_up(*shape) for name, shape in shapes.items()}
    gate_up, down = (tensors[name] if transposed else tensors[name].mT for name in (GATE_UP, DOWN))
    ids, weights = torch.tensor([[0, count - 1], [count // 2, 0]]), torch.rand(2, 2)

    def expected(x: Tensor, activation: str) -> Tensor:
        out = torch.zeros_like(x)
        for token, slot in itertools.product(range(2), range(2)):
            gate, up = (x[token] @ gate_up[int(ids[token, slot])]).chunk(2)
            term = (_ACTIVATIONS[activation](gate) * up) @ down[int(ids[token, slot])]
            out[token] += weights[token, slot] * term
        return out

    # Small values tell the activations apart, and large ones show a clamp.
    x = _made_up(2, width) / width**0.5
    results = [
        (x * size, _call(layer, tensors, training, x * size, ids.clone(), weights.clone()))
        for size, training in ((1, False), (1e5, True))
    ]
    for activation in _ACTIVATIONS:
        if all(_agree(found, expected(x, activation), _F32) for x, found in results):
            return Form(transposed=transposed, arguments=arguments, activation=activation)
    return "its experts are not plain gated ones with SiLU or tanh GELU, which is what moe computes"


def is_experts(layer: nn.Module) -> bool:
    return all(getattr(layer._parameters.get(name), "ndim", 0) == 3 for name in (GATE_UP, DOWN))


def _settings(layer: nn.Module) -> Iterator[Hashable]:
    """All that its `forward` could depend on, apart from the values of its parameters."""
    for module in layer.modules():
        yield type(module), *[(name, each.shape) for name, each in module.named_parameters()]
        yield tuple(dict(module.named_buffers()))
        for name, value in vars(module).items():
            if name not in _OF_EVERY_MODULE:
                yield name, value if isinstance(value, int | float | str) else id(value)


class Prober:
    """Runs one of the layers that are alike in class, shapes and attributes."""

    def __init__(self) -> None:
        self._found: dict[Hashable, Form | str] = {}

    def form_of(self, layer: nn.Module) -> Form | str:
        """How to run this layer in 8 bits, or why that is not certain."""
        key = tuple(_settings(layer))
        if key not in self._found:
            with _in_plain_torch():
                self._found[key] = (_experts_form if is_experts(layer) else _linear_form)(layer)
        return self._found[key]
