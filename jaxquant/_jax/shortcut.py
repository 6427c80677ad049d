"""A faster way to compute a function, for programs that run untransformed on one GPU."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxquant._basics.types import Array
from jaxquant._jax import private

Function = Callable[..., Any]

_SHORTCUT = Primitive("jaxquant_shortcut")
_SHORTCUT.multiple_results = True


def with_shortcut(usual: Function, shortcut: Function, *arguments: Any) -> Any:
    """`usual(*arguments)`, under `jit`. Gradients, `vmap`, sharding and export see only `usual`."""
    leaves, structure = jax.tree.flatten(arguments)
    jaxpr, shapes = jax.make_jaxpr(usual, return_shape=True)(*arguments)

    def flat_shortcut(*arrays: Array) -> list[Array]:
        return jax.tree.leaves(shortcut(*jax.tree.unflatten(structure, arrays)))

    results = _SHORTCUT.bind(*leaves, usual=jaxpr, shortcut=flat_shortcut)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, usual: Any, **_: Any) -> Any:
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def of_moving(arrays: dict[int, Array]) -> Any:
        return jaxpr_as_fun(usual)(*(arrays.get(i, primal) for i, primal in enumerate(primals)))

    return jax.jvp(of_moving, ({i: primals[i] for i in moving},), (moving,))


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], *, usual: Any, **_: Any) -> Any:
    results = jax.vmap(jaxpr_as_fun(usual), tuple(axes))(*arrays)
    return results, [0] * len(results)


def _lower(ctx: Any, *operands: Any, usual: Any, **_: Any) -> Any:
    return mlir.lower_fun(jaxpr_as_fun(usual))(ctx, *operands)


def _lower_for_cuda(ctx: Any, *operands: Any, usual: Any, shortcut: Function) -> Any:
    module = ctx.module_context
    alone = getattr(module.axis_context, "num_devices", None) == 1
    has_mesh = any(not aval.sharding.mesh.empty for aval in ctx.avals_in)
    if alone and not has_mesh and not module.lowering_parameters.for_export:
        return mlir.lower_fun(shortcut)(ctx, *operands)
    return _lower(ctx, *operands, usual=usual)


_SHORTCUT.def_abstract_eval(lambda *avals, usual, shortcut: usual.out_avals)
_SHORTCUT.def_impl(lambda *arrays, usual, shortcut: jaxpr_as_fun(usual)(*arrays))
ad.primitive_jvps[_SHORTCUT] = _jvp
batching.primitive_batchers[_SHORTCUT] = _batch
mlir.register_lowering(_SHORTCUT, _lower)
mlir.register_lowering(_SHORTCUT, _lower_for_cuda, platform="cuda")
private.require_devices_during_lowering(_SHORTCUT)
