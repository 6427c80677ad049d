"""A private torch operator for each operation, so that torch's dispatcher sees every call."""

from typing import Any

import torch

from jaxquant._frameworks import torch_bridge
from jaxquant._frameworks.base import NO_GRADIENT_MESSAGE
from jaxquant._ops import OPERATIONS
from jaxquant._ops.operation import Operation

LIBRARY = torch.library.Library("jaxquant", "FRAGMENT")


class NoGradient(torch.autograd.Function):
    """Keeps results attached to the graph, so that a gradient through them is an error."""

    @staticmethod
    def forward(ctx: Any, operation: Operation, *arguments: Any) -> tuple[torch.Tensor, ...]:
        ctx.name = operation.name
        return tuple(OPERATORS[operation](*arguments))

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise TypeError(NO_GRADIENT_MESSAGE.format(ctx.name))


def _define(operation: Operation) -> Any:
    name = f"_{operation.name}"
    count = len(operation.inputs)
    parameters = [f"Tensor? {input_name}" for input_name in operation.inputs]
    parameters += [f"{t.__name__} {key}" for key, t in operation.options.__annotations__.items()]

    def run(*arguments: Any) -> list[torch.Tensor]:
        return torch_bridge.run(operation, operation.options(*arguments[count:]), arguments[:count])

    def run_fake(*arguments: Any) -> list[torch.Tensor]:
        options = operation.options(*arguments[count:])
        specs = torch_bridge.apply_rule(operation, options, arguments[:count]).results
        return [t for t in torch_bridge.allocate(specs, arguments[0]) if t is not None]

    LIBRARY.define(f"{name}({', '.join(parameters)}) -> Tensor[]")
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"jaxquant::{name}", run_fake, lib=LIBRARY)
    return getattr(torch.ops.jaxquant, name).default


OPERATORS = {operation: _define(operation) for operation in OPERATIONS}
