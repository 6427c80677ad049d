"""`requantize` for a model."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

import jaxquant as jq
from jaxquant._transform import refresh
from jaxquant._transform.program import dotted, is_array
from jaxquant._transform.weight import STATE_KEYS
from jaxquant.flax import _graph
from jaxquant.flax._call import Path
from jaxquant.flax._kernel import QuantizedVariable
from jaxquant.flax._stand_in import StandIn


def _raw(value: Any) -> Any:
    return value.get_raw_value() if isinstance(value, nnx.Variable) else value


def _values_in(source: Any) -> dict[str, Any]:
    if not isinstance(source, nnx.Module | Mapping):
        raise TypeError(
            f"source must be a flax.nnx.Module or its state, got {type(source).__name__}"
        )
    state = nnx.state(source) if isinstance(source, nnx.Module) else source
    pairs = jax.tree.leaves_with_path(
        state, lambda node: isinstance(node, nnx.Variable | jq.Quantized)
    )
    if coded := [path for path, value in pairs if isinstance(value, QuantizedVariable)]:
        raise ValueError(f"source must be in float, but {dotted(coded[0][:-1])} is quantised")
    return {dotted(path): _raw(v) for path, v in pairs if not isinstance(v, _graph.RUNNING_STATE)}


def _refresh(weights: list[StandIn], floats: list[Any], news: list[Any]) -> list[Any]:
    """The arrays of the new weights, and then the new floats."""
    results = []
    for old, new in zip(weights, news, strict=False):
        tables = jax.tree.leaves(refresh.refreshed(old._weight(), new))
        for table, like in zip(tables, old._arrays(), strict=True):
            results.append(refresh.in_place_of(like, table.reshape(like.shape)))
    return [*results, *map(refresh.refreshed, floats, news[len(weights) :])]


@functools.cache
def _jitted(shardings: tuple[Any, ...]) -> Any:
    # A float may be the source's own array, as after `nnx.clone`, and so is not donated.
    return jax.jit(_refresh, donate_argnums=0, out_shardings=list(shardings))


def _write(model: nnx.Module, paths: list[Path], arrays: list[Any]) -> None:
    nnx.update(model, nnx.from_flat_state(dict(zip(paths, arrays, strict=True))))


def _refresh_in_turn(
    model: nnx.Module, weights: dict[Path, StandIn], floats: dict[Path, Any], news: dict[str, Any]
) -> None:
    """Each weight is quantised where its floats lie, and only its codes are sent."""
    for path, weight in weights.items():
        paths = [(*path, key) for key in STATE_KEYS[weight.scheme]]
        _write(model, paths, _refresh([weight], [], [news[_graph.name_of(path)]]))
    sources = [news[_graph.name_of(path)] for path in floats]
    _write(model, list(floats), _refresh([], list(floats.values()), sources))


def _is_missing(array: Any) -> bool:
    """A clone of a trainer loses the arrays that they share when the trainer is donated."""
    if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer):
        return array.is_deleted()
    return isinstance(array, jax.ShapeDtypeStruct)


def _spans_meshes(tree: Any) -> bool:
    arrays = jax.tree.leaves(tree)
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        return False
    return len({getattr(own, "mesh", own) for own in map(refresh.placement, arrays) if own}) > 1


def requantize(model: nnx.Module, source: Any) -> None:
    """Gives a quantised `model` the weights of `source`, in place and in one jitted call.

    The new codes take the memory of the old, and `model` keeps its structure and its shardings.
    An abstract `model`, or one on another mesh than `source`, is filled one weight at a time.

    Args:
        source: the float model, or its state. A weight in a state may be a `Quantized`
            `[*batch, N, K]`, whose codes and scales are taken as they are.
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model must be a flax.nnx.Module, got {type(model).__name__}")
    state, news = _graph.flat_state(model), _values_in(source)
    weights: dict[Path, StandIn] = {}
    floats = {}
    for path, value in state.items():
        if isinstance(value, QuantizedVariable):
            weights[path[:-1]] = _graph.node_at(model, path[:-1])
        elif isinstance(value, _graph.RUNNING_STATE):
            news.pop(_graph.name_of(path), None)
        elif isinstance(value, nnx.Param) or _graph.name_of(path) in news:
            floats[path] = _raw(value)
    if not weights:
        raise ValueError("model holds no 8-bit weight: call quantize_model first")
    floats = {path: value for path, value in floats.items() if is_array(value)}

    names = [_graph.name_of(path) for path in (*weights, *floats)]
    refresh.check_paths("source", names, [name for name, new in news.items() if new is not None])
    olds = [*(weight._weight() for weight in weights.values()), *floats.values()]
    for name, old in zip(names, olds, strict=True):
        refresh.check_leaf(name, old, news[name])

    paths = [(*path, key) for path, weight in weights.items() for key in STATE_KEYS[weight.scheme]]
    paths += floats
    olds, sources = [_raw(state[path]) for path in paths], [news[name] for name in names]
    is_missing = any(map(_is_missing, olds))
    if is_missing or _spans_meshes((olds, sources)):
        del olds  # so that each old weight is freed in its turn
        with contextlib.nullcontext() if is_missing else jax.set_mesh(None):
            _refresh_in_turn(model, weights, floats, news)
    else:
        run = _jitted(tuple(map(refresh.placement, olds)))
        _write(model, paths, run(list(weights.values()), list(floats.values()), sources))
