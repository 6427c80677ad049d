"""A JAX primitive for each operation, lowered to its XLA FFI handler."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from jaxquant import _core
from jaxquant._frameworks.base import NO_CUDA_MESSAGE, NO_GRADIENT_MESSAGE
from jaxquant._ops import OPERATIONS
from jaxquant._ops.operation import Operation, Outputs, Spec

T = TypeVar("T")

# Part of every target's name. It changes when an operand or option changes its meaning.
_TARGET_VERSION = 1


def spread(values: Iterable[T], present: Iterable[bool]) -> list[T | None]:
    """Puts `None` back where an absent array was left out."""
    remaining = iter(values)
    return [next(remaining) if is_present else None for is_present in present]


def apply_rule(
    operation: Operation, arrays: Sequence[Any], present: Sequence[bool], options: Any
) -> Outputs:
    specs = (Spec(tuple(array.shape), array.dtype.name) for array in arrays)
    return operation.rule(options, *spread(specs, present))


def _avals(specs: Iterable[Spec | None], like: Any) -> list[Any]:
    # `update` keeps what `shard_map` knows about the input.
    sharding = like.sharding.update(spec=jax.P())
    return [
        like.update(shape=s.shape, dtype=jnp.dtype(s.dtype), weak_type=False, sharding=sharding)
        for s in specs
        if s is not None
    ]


def _attribute(value: bool | int | float | str) -> Any:
    if isinstance(value, str):
        return value
    return np.float64(value) if isinstance(value, float) else np.int64(value)


def _lowering(operation: Operation, target: str) -> Callable[..., Any]:
    def lower(ctx: Any, *operands: Any, present: tuple[bool, ...], options: Any) -> Any:
        outputs = apply_rule(operation, ctx.avals_in, present, options)
        written = outputs.results + outputs.scratch
        slots = (*present, *(spec is not None for spec in written))
        attributes = {**options._asdict(), "present": sum(bit << i for i, bit in enumerate(slots))}
        results = jax.ffi.ffi_lowering(target)(
            ctx.replace(avals_out=_avals(written, ctx.avals_in[0])),
            *operands,
            **{name: _attribute(value) for name, value in attributes.items()},
        )
        return results[: len(ctx.avals_out)]

    return lower


def _refuse_gpu(*args: Any, **params: Any) -> Any:
    raise ValueError(NO_CUDA_MESSAGE)


def _define(operation: Operation, handlers: dict[str, Any]) -> Primitive:
    primitive = Primitive(f"jaxquant_{operation.name}")
    primitive.multiple_results = True
    target = f"{primitive.name}_v{_TARGET_VERSION}"
    for platform, handler in handlers.items():
        jax.ffi.register_ffi_target(target, handler, platform=platform)

    def abstract_eval(*avals: Any, present: tuple[bool, ...], options: Any) -> list[Any]:
        return _avals(apply_rule(operation, avals, present, options).results, avals[0])

    compiled = jax.jit(primitive.bind, static_argnames=("present", "options"))

    def run_eagerly(*arrays: Any, **params: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(*arrays, **params)

    def refuse_gradient(*args: Any, **params: Any) -> Any:
        raise TypeError(NO_GRADIENT_MESSAGE.format(operation.name))

    primitive.def_abstract_eval(abstract_eval)
    primitive.def_impl(run_eagerly)
    ad.primitive_jvps[primitive] = refuse_gradient
    lower = _lowering(operation, target)
    register = functools.partial(mlir.register_lowering, primitive)
    register(lower, platform="cpu")
    register(lower if "CUDA" in handlers else _refuse_gpu, platform="cuda")
    return primitive


_HANDLERS = _core.xla_handlers()
PRIMITIVES = {operation: _define(operation, _HANDLERS[operation.name]) for operation in OPERATIONS}
