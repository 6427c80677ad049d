"""A JAX primitive for each operation, with its rules for types, `vmap` and lowering.

`vmap` only notes its axis in the call. Lowering first partitions the call over the devices, and
then gives each device's batch to its kernels; so the batch axis can be sharded too.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxquant._basics.types import Array
from jaxquant._jax import private, sharding
from jaxquant._jax.call import Call, Results, as_call, present, with_absent
from jaxquant._jax.kernels import run_kernel
from jaxquant._jax.rules.common import RULES, run_reference
from jaxquant._ops.framework import no_gradient_message
from jaxquant._ops.operation import Operation

_NO_EXPORT_MESSAGE = (
    "JAX cannot export a jaxquant call that is sharded automatically: use a mesh with explicit "
    "axes, or shard_map"
)


def run(operation: Operation, options: Any, **inputs: Array | None) -> Results:
    call, arrays = as_call(operation, options, inputs)
    outputs = call.outputs(arrays)  # checked before JAX silently narrows a NumPy float64
    return with_absent(bind(call, arrays), outputs)


def bind(call: Call, arrays: Sequence[Array]) -> list[Array]:
    results: list[Array] = PRIMITIVES[call.operation].bind(*vary_alike(*arrays), call=call)
    return results


def vary_alike(*arrays: Array) -> Sequence[Array]:
    """Inside `shard_map`, makes each array vary over every mesh axis that any of them does."""
    mesh_axes = jax.sharding.get_abstract_mesh().manual_axes
    if not mesh_axes:
        return arrays
    own = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    varying = [name for name in mesh_axes if any(name in each for each in own)]
    return [
        jax.lax.pcast(array, tuple(name for name in varying if name not in each), to="varying")
        for array, each in zip(arrays, own, strict=True)
    ]


def _mesh_of(avals: Sequence[Any]) -> Any:
    meshes = (aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty)
    return next(meshes, jax.sharding.get_abstract_mesh())


def _abstract_eval(*avals: Any, call: Call) -> list[Any]:
    results = present(call.outputs(avals).results)
    batch, mesh = call.batch_shape(avals), _mesh_of(avals)
    specs = [jax.P()] * len(results)
    if mesh.explicit_axes:
        specs = sharding.explicit_partition(run, call, avals, mesh).results
    return [
        avals[0].update(  # keeps the input's varying axes under `shard_map`
            shape=batch + result.shape,
            dtype=jnp.dtype(result.dtype),
            weak_type=False,
            sharding=jax.NamedSharding(mesh, spec),
        )
        for result, spec in zip(results, specs, strict=True)
    ]


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], *, call: Call) -> Any:
    names = tuple(name for name, axis in zip(call.names, axes, strict=True) if axis is not None)
    in_front = [
        array if axis is None else jnp.moveaxis(array, axis, 0)
        for array, axis in zip(arrays, axes, strict=True)
    ]
    results = bind(call._replace(mapped=(names, *call.mapped)), in_front)
    return results, [0] * len(results)


def on_one_device(call: Call, platform: str | None) -> Callable[..., list[Array]]:
    run_here = run_kernel if platform else run_reference
    if expand := RULES[call.operation].expand:
        return expand(run_here, call, platform)
    return call.for_each_example(functools.partial(run_here, call.operation, call.options))


def _lower(platform: str | None, ctx: Any, *operands: Any, call: Call) -> Any:
    """`platform` is `None` for those with no kernels, where XLA partitions jax.numpy itself."""
    mesh = _mesh_of(ctx.avals_in)
    avals = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in ctx.avals_in]
    context = ctx.module_context.axis_context
    function = on_one_device(call, platform)
    if mesh.explicit_axes:
        function = sharding.over_explicit_axes(run, call, ctx.avals_in, mesh, context)
        avals = [
            new.update(sharding=old.sharding) for new, old in zip(avals, ctx.avals_in, strict=True)
        ]
    elif platform and sharding.is_partitioned_by_xla(context):
        if ctx.module_context.lowering_parameters.for_export:
            raise ValueError(_NO_EXPORT_MESSAGE)
        function = sharding.over_automatic_axes(run, call, avals, function, context)
    with jax.sharding.use_abstract_mesh(mesh):
        return mlir.lower_fun(function)(ctx.replace(avals_in=avals), *operands)


def refuse_gradient(primals: Sequence[Array], tangents: Sequence[Any], *, call: Call) -> NoReturn:
    wanted = (n for n, t in zip(call.names, tangents, strict=True) if not isinstance(t, ad.Zero))
    raise TypeError(no_gradient_message(call.operation, wanted))


def _define(operation: Operation) -> Primitive:
    primitive = Primitive(f"jaxquant_{operation.name}")
    primitive.multiple_results = True
    compiled = jax.jit(primitive.bind, static_argnames="call")

    def run_eagerly(*arrays: Any, call: Call) -> Any:
        with jax.disable_jit(False):
            return compiled(*arrays, call=call)

    primitive.def_abstract_eval(_abstract_eval)
    primitive.def_impl(run_eagerly)
    ad.primitive_jvps[primitive] = refuse_gradient
    batching.primitive_batchers[primitive] = _batch
    mlir.register_lowering(primitive, functools.partial(_lower, None))
    for platform in ("cpu", "cuda"):
        mlir.register_lowering(primitive, functools.partial(_lower, platform), platform=platform)
    # `custom_partitioning` needs the devices, and JAX cannot tell that lowering will call it.
    private.require_devices_during_lowering(primitive)
    return primitive


PRIMITIVES = {operation: _define(operation) for operation in RULES}
