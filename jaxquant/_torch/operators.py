"""A private torch operator for each operation, so that torch's dispatcher sees every call."""

import json
import math
from typing import Any

import torch

from jaxquant._ops.framework import no_gradient_message
from jaxquant._ops.matmul import MatmulOptions
from jaxquant._ops.operation import OPERATIONS, Operation
from jaxquant._torch import bridge

LIBRARY = torch.library.Library("jaxquant", "FRAGMENT")


def _refuse(gradient: torch.Tensor, shape: list[int], dtype: torch.dtype, message: str) -> Any:
    raise TypeError(message)


# An operator, so that the error comes when a backward pass runs, and not when one is compiled.
LIBRARY.define(
    "_no_gradient(Tensor gradient, SymInt[] shape, ScalarType dtype, str message) -> Tensor"
)
LIBRARY.impl("_no_gradient", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake(
    "jaxquant::_no_gradient",
    lambda gradient, shape, dtype, message: gradient.new_empty(shape, dtype=dtype),
    lib=LIBRARY,
)


def _refuse_gradients(operation: Operation) -> None:
    """Keeps results attached to the graph, so that a gradient through them is an error."""

    def note_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.wanted = [
            (x.shape, x.dtype) if isinstance(x, torch.Tensor) and x.requires_grad else None
            for x in inputs
        ]

    def backward(ctx: Any, gradients: list[torch.Tensor | None]) -> tuple[Any, ...]:
        gradient = next(each for each in reversed(gradients) if each is not None)
        refuse = torch.ops.jaxquant._no_gradient
        wanted = ctx.wanted[: len(ctx.needs_input_grad)]  # torch drops trailing defaults
        names = [name for name, like in zip(operation.inputs, wanted, strict=False) if like]
        message = no_gradient_message(operation, names)
        return tuple(like and refuse(gradient, *like, message) for like in wanted)

    torch.library.register_autograd(
        f"jaxquant::_{operation.name}", backward, setup_context=note_inputs, lib=LIBRARY
    )


def _option_parameters(options: Any) -> list[str]:
    """Defaults let a stored program omit the options that were added after it."""
    parameters: list[str] = []
    trailing = True  # only the last parameters may have defaults
    for name, kind in reversed(options.__annotations__.items()):
        default = options._field_defaults.get(name)
        trailing &= default not in (None, math.inf)  # a schema cannot spell infinity
        text = json.dumps(default) if kind is str else str(default)
        parameters.insert(0, f"{kind.__name__} {name}" + (f"={text}" if trailing else ""))
    return parameters


def _define(operation: Operation) -> Any:
    name = f"_{operation.name}"
    count = len(operation.inputs)
    parameters = [f"Tensor? {input_name}" for input_name in operation.inputs]
    parameters += _option_parameters(operation.options)

    def run(*arguments: Any) -> list[torch.Tensor]:
        return bridge.run(operation, operation.options(*arguments[count:]), arguments[:count])

    def run_fake(*arguments: Any) -> list[torch.Tensor]:
        options = operation.options(*arguments[count:])
        specs = bridge.apply_rule(operation, options, arguments[:count]).results
        return [t for t in bridge.allocate(specs, arguments[0]) if t is not None]

    LIBRARY.define(f"{name}({', '.join(parameters)}) -> Tensor[]")
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"jaxquant::{name}", run_fake, lib=LIBRARY)
    _refuse_gradients(operation)
    return getattr(torch.ops.jaxquant, name).default


OPERATORS = {name: _define(operation) for name, operation in OPERATIONS.items()}


def _panel_matmul(a: Any, a_scale: Any, a_zero_point: Any, *others: Any) -> Any:
    """Programs that the first release exported call this for a weight in the CPU's panels."""
    b, b_scale, b_sums, bias, index, out_dtype, n, cache_size, block_scaled = others
    options = MatmulOptions(out_dtype, block_scaled, False, "", "panels", n, cache_size)
    if a_scale is None:
        return OPERATORS["linear"](a, b, b_scale, bias, index, *options)
    inputs = a, a_scale, a_zero_point, b, b_scale, b_sums, bias, index
    return OPERATORS["scaled_matmul"](*inputs, *options)


LIBRARY.define(
    "_panel_matmul(Tensor? a, Tensor? a_scale, Tensor? a_zero_point, Tensor? panels, "
    "Tensor? b_scale, Tensor? b_sums, Tensor? bias, Tensor? index, str out_dtype, int n, "
    "int cache_size, bool block_scaled) -> Tensor[]"
)
LIBRARY.impl("_panel_matmul", _panel_matmul, "CompositeImplicitAutograd")
