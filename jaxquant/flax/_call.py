"""Calls a model as a function of its state, with floats in the place of its 8-bit weights."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import nnx

from jaxquant._transform import function
from jaxquant._transform.program import Program, is_array, is_weight, trace
from jaxquant.flax import _graph
from jaxquant.flax._edits import Edits
from jaxquant.flax._kernel import QuantizedVariable
from jaxquant.flax._stand_in import READ_ONLY_MESSAGE
from jaxquant.flax._variable import QuantizedParam

Path = tuple[Any, ...]  # in the state of a list of the model and the nodes among its arguments


class Traced(NamedTuple):
    """Its result is the call's, the variables that the call has changed, and its other edits."""

    program: Program
    paths: list[Path]  # of the program's parameters
    nodes: list[Any]
    edits: Edits


def _is_parameter(path: Path, value: Any) -> bool:
    return path[0] == 0 and _graph.is_parameter(value) and is_array(value.get_raw_value())


def trace_call(call: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Traced:
    """Of `call(model, *args, **kwargs)`, on a copy of the model."""
    leaves, structure = jax.tree.flatten((args, kwargs), _graph.is_node)
    nodes = [model, *filter(_graph.is_node, leaves)]
    graph, state = nnx.split(nodes)
    flat = dict(nnx.to_flat_state(state))
    owners = dict.fromkeys(
        path[:-1] for path, v in flat.items() if isinstance(v, QuantizedVariable)
    )
    found = {path: _graph.node_at(nodes, path) for path in owners}
    weights = {
        path: own._weight() for path, own in found.items() if isinstance(own, QuantizedParam)
    }
    floats = [path for path, value in flat.items() if _is_parameter(path, value)]
    others = [path for path, value in flat.items() if not _is_parameter(path, value)]
    edits: list[Edits] = []

    def pure(params: Any, rest: list[Any], plain: list[Any]) -> tuple[Any, list[Any], Any]:
        given = dict(zip([*floats, *others], params[1] + rest, strict=True))
        copies = nnx.merge(graph, nnx.from_flat_state(given))
        holders = _graph.holders_in(copies)
        stand_ins = [_graph.node_at(copies, path) for path in weights]
        for stand_in, array in zip(stand_ins, params[0], strict=True):
            _graph.replace(stand_in, stand_in._variable(array), holders)
        before = {path: jax.tree.leaves(value) for path, value in given.items()}
        before |= {path: [array] for path, array in zip(weights, params[0], strict=True)}

        remaining = iter(copies[1:])
        filled = (
            next(remaining) if _graph.is_node(a) else b for a, b in zip(leaves, plain, strict=True)
        )
        own_args, own_kwargs = jax.tree.unflatten(structure, filled)
        edits.append(Edits((model, args, kwargs), (copies[0], own_args, own_kwargs)))
        result = call(copies[0], *own_args, **own_kwargs)

        after = _graph.flat_state(copies)
        if lost := [path for path in weights if path not in after]:
            raise ValueError(f"{_graph.name_of(lost[0][1:])}: {READ_ONLY_MESSAGE}")
        changes = [
            (path, value)
            for path, value in after.items()
            if not _same(jax.tree.leaves(value), before.get(path))
        ]
        return result, changes, edits[0].find()

    params = list(weights.values()), [flat[path] for path in floats]
    plain = [None if _graph.is_node(leaf) else leaf for leaf in leaves]
    program = trace(pure, params, ([flat[path] for path in others], plain), {})
    return Traced(program, [*weights, *floats], nodes, edits[0])


def _same(leaves: list[Any], before: list[Any] | None) -> bool:
    return (
        before is not None and len(leaves) == len(before) and all(map(operator.is_, leaves, before))
    )


def call_in_8_bits(call: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
    program, paths, nodes, edits = trace_call(call, model, args, kwargs)
    result, changes, assigned = function.run(program, lambda i: _graph.name_of(paths[i][1:]))
    weights = {paths[i]: leaf for i, leaf in enumerate(program.inputs) if is_weight(leaf)}
    updates = {}
    for path, value in changes:
        if path not in weights:
            updates[path] = value
        elif value.get_raw_value() is not weights[path]:  # NNX's transformations write it back
            raise ValueError(f"{_graph.name_of(path[1:])}: {READ_ONLY_MESSAGE}")
    edits.apply(assigned)
    nnx.update(nodes, nnx.from_flat_state(updates))
    return result


def _rebuild(float_class: type) -> Any:
    cls = class_in_8_bits(float_class)
    return cls.__new__(cls)


@functools.cache
def class_in_8_bits(cls: Any) -> Any:
    """A subclass whose `__call__` runs the products of each `QuantizedParam` in 8 bits."""

    @functools.wraps(cls.__call__)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call_in_8_bits(cls.__call__, self, args, kwargs)

    def reduce(self: Any, protocol: int) -> Any:
        """This class is in no module, so a pickle says how to make it."""
        parts = cls.__reduce_ex__(self, protocol)
        return (_rebuild, (cls,), *parts[2:]) if type(self).__base__ is cls else parts

    fields = {"__call__": call, "__reduce_ex__": reduce, "__module__": cls.__module__}
    fields["_calls_in_8_bits"] = True
    # Flax does not hand `pytree=False` down to a subclass.
    options = {} if jax.tree_util.is_tree_node(cls) else {"pytree": False}
    return type(cls)(cls.__name__, (cls,), fields, **options)
